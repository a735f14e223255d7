"""The bias of smooth weights where the outcome bends sharply about a policy's dose.

Under the policy, the *offset* u of the dose from the policy's is 0. The weights spread over nearby
offsets, so a part g(u) of the outcome that the features lack biases the estimate by
mean(w g(u)) − g(0). A loss such as |dose − best dose| has its corner just there, for the best rule.
A rule that gives just enough to pass a threshold lies beside a jump.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cme.compute.blocks import by_row
from cme.compute.marginal import MarginalLikelihood
from cme.compute.ridge import Ridge
from cme.data.units import design_effect
from cme.features.terms import Bumps, Covariate, Values

SIDE_ROWS = 30  # on each side of the dose or of a break; with fewer, neither can be measured
FITTED_ROWS = 50_000
BUMPS = Bumps(Covariate(0), low=-2.5, high=2.5, width=11)  # in the dose's standard deviations
BREAK_CHI2 = 20.0  # that a break must show beside the other shapes, wherever it is tried
AS_LIKELY_CHI2 = 10.0  # within which a jump may as well lie at the policy's own dose
MOST_PLACES = 2_000  # at which a break is tried
TIE = 1e-9  # offsets that are closer are one


def _usual_shapes(offset: np.ndarray) -> np.ndarray:
    """(3 + bumps, n): a line, a parabola, a corner at 0 and some smooth bumps."""
    return np.vstack([offset, offset**2, np.abs(offset), BUMPS(Values(offset[:, None]))])


def _corner_terms(offset: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(n,): each row's part in the error of a corner's coefficient, beside a parabola."""
    design = np.vander(offset, 3)
    both = np.column_stack([np.abs(offset), y])
    return np.asarray(np.prod(both - design @ np.linalg.lstsq(design, both)[0], axis=1))


class CurveBreak(NamedTuple):
    """A jump or a corner at some `place` along the offset. `at_dose` is a jump's height if the log
    cannot tell on which side of it the policy's dose lies, and is 0 otherwise."""

    place: float = -np.inf
    is_jump: bool = True
    at_dose: float = 0.0

    @classmethod
    def find(cls, offset: np.ndarray, y: np.ndarray, *, design_effect: float) -> CurveBreak:
        """The break that adds most to a fit of y on the usual shapes, if it is beyond chance.

        With P the projection on those and a constant, a shape s has χ² = (sᵀr)² / (σ² sᵀ(I − P)s),
        for the residuals r. Running sums along the offset give that for every place at once.
        """
        order = np.argsort(offset)
        u = offset[order]
        design = np.vstack([np.ones(len(y)), _usual_shapes(u)])
        ridge = Ridge.factor(design @ design.T, 1e-3)
        residuals = y[order] - ridge.solve(design @ y[order]) @ design

        # Each place has so many rows below it. The last is the policy's own dose.
        below = np.flatnonzero(np.diff(u) > TIE) + 1
        below = below[(below >= SIDE_ROWS) & (below <= len(y) - SIDE_ROWS)]
        below = np.append(below[:: 1 + len(below) // MOST_PLACES], u.searchsorted(-TIE))
        places = (u[below - 1] + u[below]) / 2

        def sums(values: np.ndarray) -> np.ndarray:
            return np.asarray(values.cumsum(axis=-1)[..., below - 1])

        def fitted(products: np.ndarray, square: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """A shape's χ² and its coefficient, from its `products` with the design and then the
            residuals, and with itself."""
            unexplained = square - np.sum(products[:-1] * ridge.solve(products[:-1]), axis=0)
            coefficient = products[-1] / np.maximum(unexplained, 1e-3)
            noise = design_effect * residuals.var() or np.inf
            return coefficient * products[-1] / noise, coefficient

        columns = np.vstack([design, residuals])
        totals = sums(columns)
        jumps, heights = fitted(totals, below)
        squares = places**2 * below - 2 * places * sums(u) + sums(u**2)
        corners, _ = fitted(places * totals - sums(columns * u), squares)
        if max(jumps.max(), corners.max()) < BREAK_CHI2:
            return cls()
        if corners.max() > jumps.max():
            return cls(float(places[corners.argmax()]), is_jump=False)
        is_logged = np.any(np.abs(u) <= TIE)
        is_at_dose = not is_logged and jumps[-1] > jumps.max() - AS_LIKELY_CHI2
        return cls(float(places[jumps.argmax()]), at_dose=float(heights[-1] * is_at_dose))

    def shapes(self, offset: np.ndarray) -> np.ndarray:
        """The break's own shape, which is 0 above it, and then the usual ones."""
        own = offset < self.place if self.is_jump else np.maximum(self.place - offset, 0)
        return np.vstack([own, _usual_shapes(offset)])


@dataclass(frozen=True)
class OffsetCurve:
    """A curve g along the offset: its shapes' `coefficients`, and their `covariance`."""

    coefficients: np.ndarray
    covariance: np.ndarray
    sharpest: CurveBreak

    @classmethod
    def fit(
        cls,
        offset: np.ndarray,
        y: np.ndarray,
        *,
        beside: np.ndarray,
        counts: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> OffsetCurve | None:
        """Regresses y on g and a line in `beside`, on n rows in random order that count by
        `counts`. Each shape has a prior variance of its own, so one that y lacks drops out.

        Rows that share `groups` count for less. It is None if all lie to one side of the dose.
        """
        rows = np.flatnonzero(counts)[:FITTED_ROWS]
        offset, y, beside = offset[rows], y[rows], beside[rows]
        if min(np.sum(offset < -TIE), np.sum(offset > TIE)) < SIDE_ROWS:
            return None
        clusters = None if groups is None else np.unique_inverse(groups[rows]).inverse_indices
        n_rows = len(rows) / design_effect(_corner_terms(offset, y), clusters)
        sharpest = CurveBreak.find(offset, y, design_effect=len(rows) / n_rows)
        columns = np.vstack([sharpest.shapes(offset), beside, y])
        sums = n_rows * np.cov(columns, aweights=counts[rows], bias=True)
        if not sums[-1, -1]:
            return None
        sizes = np.array([1, 1, 1, 1, BUMPS.width, 1])
        posterior = MarginalLikelihood(
            gram=sums[:-1, :-1],
            cross=sums[:-1, -1],
            square=sums[-1, -1],
            n_rows=n_rows,
            sizes=sizes,
            kinds=np.arange(len(sizes)),
            prior_sizes=np.full(len(sizes), n_rows),
        ).maximise(first_logs=np.zeros(len(sizes)))
        return cls(posterior.coefficients[:-1], posterior.covariance[:-1, :-1], sharpest)

    def _rises(self, offset: np.ndarray) -> np.ndarray:
        """(shapes, n): each shape less its height at 0."""
        return np.asarray(self.sharpest.shapes(offset) - self.sharpest.shapes(np.zeros(1)))

    def __call__(self, offset: np.ndarray) -> np.ndarray:
        """g(u) − g(0)."""
        parts = np.array_split(offset, 1 + len(offset) // FITTED_ROWS)
        return np.concatenate([self.coefficients @ self._rises(part) for part in parts])

    def bias(self, offset: np.ndarray, weights: np.ndarray) -> float:
        """mean(w g(u)) − g(0), for (n,) weights of mean 1."""
        return float(np.mean(weights * by_row(self, offset)))

    def error(
        self, offset: np.ndarray, weights: np.ndarray, own: np.ndarray, chances: np.ndarray
    ) -> float:
        """The standard error of that bias, from some of the rows in random order, less the same
        mean over the policy's `own` offsets, which are weighted by their `chances`."""
        weights = weights[:FITTED_ROWS]
        means = self._rises(offset[:FITTED_ROWS]) @ weights / len(weights)
        means -= self._rises(own) @ chances / len(chances)
        return float(np.sqrt(means @ self.covariance @ means))
