"""The bias of smooth weights where the outcome bends sharply about a policy's dose.

Under the policy, the *offset* u of the dose from the policy's is 0. The weights spread over nearby
offsets, so a part g(u) of the outcome that the features lack biases the estimate by
mean(w g(u)) − g(0). A loss such as |dose − best dose| has its corner just there, for the best rule.
A rule that gives just enough to pass a threshold lies beside a jump.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cme.compute.averaging import averaged_posterior
from cme.compute.blocks import by_row, row_slices
from cme.compute.ridge import Ridge
from cme.data.units import design_effect
from cme.inference.scores import effective_size
from cme.nuisance.doses.curve_break import TIE
from cme.nuisance.doses.offsets import FAR, VARIANCES, OffsetShapes, columns_with_curves

FITTED_ROWS = 50_000  # over the number of amounts in a dose
MOST_PRECISION = 1e8  # of a coefficient, over the prior's; more would be lost in rounding
BLOCK_ROWS = 4_000  # whose shapes are held at once
ANY_CURVE_PENALTY = 0.01  # in rows: it only keeps the regression on all the shapes solvable
MODEL_PENALTY = 1.0  # in rows: of the ridge fit of the model's own curve


def _trust(y: np.ndarray, model: np.ndarray) -> float:
    """The share of the `model`'s variance that is signal, where both it and y are (n,) residuals
    from any curve that is common to all rows.

    Both are changes from m(x, policy), so the error of that is in both. With a signal of variance
    H, and errors of variance σ² at either dose, y's slope on the model is β = (H + σ²) / (H + 2σ²).
    That is a half even where the model knows nothing, and the share H / (H + 2σ²) is 2β − 1.
    """
    return float(np.clip(2 * (y @ model) / (model @ model or 1.0) - 1, 0, 1))


def _clustering(offset: np.ndarray, y: np.ndarray, groups: np.ndarray) -> float:
    """The groups' design effect on the size of a corner, measured beside a parabola."""
    design = np.vander(offset, 3)
    both = np.column_stack([np.abs(offset), y])
    terms = np.prod(both - design @ np.linalg.lstsq(design, both)[0], axis=1)
    return design_effect(terms, np.unique_inverse(groups).inverse_indices)


class _WeightedRows(NamedTuple):
    """The (n,) `y` and `model`, and the (k, n) `shapes`. They are centred, and scaled by the roots
    of the rows' weights, so that plain sums of products are those of `size` independent rows."""

    y: np.ndarray
    model: np.ndarray
    shapes: np.ndarray
    size: float

    @classmethod
    def of(
        cls,
        y: np.ndarray,
        *,
        model: np.ndarray,
        shapes: np.ndarray,
        counts: np.ndarray,
        clustering: float,
    ) -> _WeightedRows:
        """For rows that count by `counts`, and have the design effect `clustering`."""
        size = effective_size(counts) / clustering
        columns = np.vstack([y, model, shapes])
        columns -= np.average(columns, axis=1, weights=counts, keepdims=True)
        columns *= np.sqrt(counts * size / counts.sum())
        return cls(y=columns[0], model=columns[1], shapes=columns[2:], size=size)


@dataclass(frozen=True)
class OffsetCurve:
    """The fit  y = f(u) + κ (model − s(u)),  in which f and s are sums of the `shapes`.

    s is the model's own smooth curve, and κ is the trust in what it adds to that from row to row.
    The weights balance the model, so their bias comes from the rest, g = f − κs.

    Attributes:
        shapes: Of the offsets u.
        coefficients: f's, on the shapes, with their `covariance`.
        modelled: Those of s.
        trust: κ.
        variation: The RMS of κ (model − s), or how far the rows' own curves differ from f.
    """

    shapes: OffsetShapes
    coefficients: np.ndarray
    covariance: np.ndarray
    modelled: np.ndarray
    trust: float
    variation: float

    @classmethod
    def fit(
        cls,
        offsets: np.ndarray,
        y: np.ndarray,
        *,
        model: np.ndarray,
        counts: np.ndarray,
        groups: np.ndarray | None = None,
        n_amounts: int = 1,
    ) -> OffsetCurve | None:
        """From n rows in random order that count by `counts`, and for less if they share `groups`.
        It is None if no offset has rows on both sides.

        A short log cannot tell a corner from a tight bend, nor say just where it lies. So f is the
        average of all such curves, each by its posterior probability. The prior is on f and not on
        g, since s could pass for a corner which the model has rounded off.
        """
        rows = np.flatnonzero(counts)[: FITTED_ROWS // n_amounts]
        offsets, y, counts = offsets[rows].clip(-FAR, FAR), y[rows], counts[rows]
        curved = columns_with_curves(offsets)
        if not curved or not np.ptp(y):
            return None
        clustering = 1.0 if groups is None else _clustering(offsets[:, curved[0]], y, groups[rows])
        basis = OffsetShapes.find(
            offsets, y, columns=curved, n_amounts=n_amounts, n_rows=len(y) / clustering
        )
        rows_of_fit = _WeightedRows.of(
            y,
            model=model[rows],
            shapes=basis(offsets),
            counts=counts * basis.nearness(offsets),
            clustering=clustering,
        )
        return cls._on_basis(basis, rows_of_fit)

    @classmethod
    def _on_basis(cls, basis: OffsetShapes, rows: _WeightedRows) -> OffsetCurve:
        """Fits κ, s and f in turn."""
        y, model, shapes = rows.y, rows.model, rows.shapes
        gram = shapes @ shapes.T
        y_variance = y @ y / rows.size

        # κ and the noise's variance, from what no curve explains.
        ridge = Ridge.factor(gram, penalty=ANY_CURVE_PENALTY)
        y_left = y - ridge.solve(shapes @ y) @ shapes
        model_left = model - ridge.solve(shapes @ model) @ shapes
        trust = _trust(y_left, model_left)
        noise = np.sum((y_left - trust * model_left) ** 2) / rows.size
        noise = max(noise, y_variance * gram.max() / MOST_PRECISION)

        # s: the model's regression on the smooth shapes, which come first.
        smooth = slice(len(basis.is_bump))
        ridge = Ridge.factor(gram[smooth, smooth], penalty=MODEL_PENALTY)
        modelled = np.zeros(len(shapes))
        modelled[smooth] = ridge.solve(shapes[smooth] @ model)

        # f: the posterior for y − κ (model − s), with prior variances in proportion to y's.
        by_context = trust * (model - modelled @ shapes)
        variances, odds = basis.prior()
        coefficients, covariance = averaged_posterior(
            information=gram / noise,
            signal=shapes @ (y - by_context) / noise,
            variances=y_variance * variances,
            added_variance=y_variance * VARIANCES[-1],
            odds=odds,
        )
        return cls(
            shapes=basis,
            coefficients=coefficients,
            covariance=covariance,
            modelled=modelled,
            trust=trust,
            variation=float(np.sqrt(by_context @ by_context / rows.size)),
        )

    def __call__(self, offsets: np.ndarray) -> np.ndarray:
        """g, (n,), at n rows of offsets."""
        return np.asarray(self.both(offsets) @ [1, -self.trust])

    def both(self, offsets: np.ndarray) -> np.ndarray:
        """f and s, (n, 2), at n rows of offsets."""
        blocks = row_slices(len(offsets), BLOCK_ROWS)
        coefficients = np.column_stack([self.coefficients, self.modelled])
        return np.concatenate([self.shapes(offsets[b]).T @ coefficients for b in blocks])

    def bias(
        self, offsets: np.ndarray, weights: np.ndarray, own: np.ndarray, chances: np.ndarray
    ) -> float:
        """mean(w g(u)) for (n,) weights of mean 1, less the mean of g over the policy's `own`
        offsets, which have those `chances`."""
        return float(np.mean(weights * (by_row(self, offsets) - chances @ self(own))))

    def error(
        self, offsets: np.ndarray, weights: np.ndarray, own: np.ndarray, chances: np.ndarray
    ) -> float:
        """The standard error of that bias, from some of the rows in random order."""
        at_own = self.shapes(own) @ chances
        offsets, weights = offsets[:FITTED_ROWS], weights[:FITTED_ROWS]
        blocks = row_slices(len(offsets), BLOCK_ROWS)
        means = sum((self.shapes(offsets[b]) - at_own[:, None]) @ weights[b] for b in blocks)
        means = means / len(offsets)
        return float(np.sqrt(max(means @ self.covariance @ means, 0)))

    def jumps_at(self, own: np.ndarray) -> list[tuple[float, float]]:
        """The jumps' spans, along each offset that is 0 for one of the policy's `own` doses."""
        breaks = self.shapes.breaks
        return [each.span for k, each in breaks.items() if np.any(np.abs(own[:, k]) <= TIE)]

    def bend(self, spreads: Sequence[float]) -> float:
        """The RMS distance of f from a line through f(0), where each amount in turn has offsets of
        the mean size in `spreads`. The amounts' distances are added up."""
        steps = np.linspace(-2, 2, 21)
        total = 0.0
        for direction in np.diag(spreads):
            curve = self.coefficients @ self.shapes(np.outer(steps, direction))
            rise = curve - curve[len(steps) // 2]
            total += np.sqrt(np.mean((rise - steps * (steps @ rise) / (steps @ steps)) ** 2))
        return float(total)
