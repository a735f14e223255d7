"""The search for a jump or a corner in the outcome, along the offset from a policy's dose."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.compute.ridge import Ridge

SIDE_ROWS = 30  # on each side of the dose or of a break; with fewer, neither can be measured
BREAK_CHI2 = 20.0  # that a break must show; another place is as likely within half of this
MOST_PLACES = 2_000  # at which a break is tried
TIE = 1e-9  # offsets that are closer are one


class CurveBreak(NamedTuple):
    """A jump or a corner at some `place`. A jump's `span` runs between the logged offsets next to
    it, and reaches past 0 if the jump is as likely to lie there."""

    place: float = -np.inf
    is_jump: bool = True
    span: tuple[float, float] = (-np.inf, -np.inf)

    @classmethod
    def find(
        cls, offset: np.ndarray, y: np.ndarray, *, beside: np.ndarray, n_rows: float
    ) -> CurveBreak:
        """The break that adds most to a fit of y on the (k, n) shapes `beside` it, if it is beyond
        chance. The n rows count as `n_rows` independent ones.

        With P the projection on those and a constant, a shape s has χ² = (sᵀr)² / (σ² sᵀ(I − P)s),
        for the residuals r. Running sums along the offset give that for every place at once.
        """
        order = np.argsort(offset)
        u = offset[order]
        design = np.vstack([np.ones(len(y)), beside[:, order]])
        ridge = Ridge.factor(design @ design.T, 1e-3)
        residuals = y[order] - ridge.solve(design @ y[order]) @ design
        noise = residuals @ residuals / n_rows or np.inf

        # Each place has so many rows below it. The last is the policy's own dose.
        below = np.flatnonzero(np.diff(u) > TIE) + 1
        below = below[(below >= SIDE_ROWS) & (below <= len(y) - SIDE_ROWS)]
        below = np.append(below[:: 1 + len(below) // MOST_PLACES], u.searchsorted(-TIE))
        places = (u[below - 1] + u[below]) / 2

        def sums(values: np.ndarray) -> np.ndarray:
            return np.asarray(values.cumsum(axis=-1)[..., below - 1])

        def chi2(products: np.ndarray, square: np.ndarray) -> np.ndarray:
            """From a shape's `products` with the design and then the residuals, and with itself."""
            unexplained = square - np.sum(products[:-1] * ridge.solve(products[:-1]), axis=0)
            return np.asarray(products[-1] ** 2 / (noise * np.maximum(unexplained, 1e-3)))

        columns = np.vstack([design, residuals])
        totals = sums(columns)
        jumps = chi2(totals, below)
        squares = places**2 * below - 2 * places * sums(u) + sums(u**2)
        corners = chi2(places * totals - sums(columns * u), squares)
        if max(jumps.max(), corners.max()) < BREAK_CHI2:
            return cls()
        if corners.max() > jumps.max():
            return cls(float(places[corners.argmax()]), is_jump=False)
        best = int(jumps.argmax())
        likely = below[[best, -1] if jumps[-1] > jumps[best] - BREAK_CHI2 / 2 else [best]]
        return cls(float(places[best]), span=(u[likely.min() - 1] + TIE, u[likely.max()] - TIE))

    def __call__(self, offset: np.ndarray) -> np.ndarray:
        """The break's shape, which is 0 above it."""
        return offset < self.place if self.is_jump else np.maximum(self.place - offset, 0)
