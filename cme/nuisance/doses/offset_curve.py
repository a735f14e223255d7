"""The bias of smooth weights where the outcome bends sharply about a policy's dose.

Under the policy, the *offset* u of the dose from the policy's is 0. The weights spread over nearby
offsets, so a part g(u) of the outcome that the features lack biases the estimate by
mean(w g(u)) − g(0). A loss such as |dose − best dose| has its corner just there, for the best rule.
A rule that gives just enough to pass a threshold lies beside a jump.

A policy that mixes a few doses has an offset from each of these *anchors*, and a curve along each.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.actions.targets import Target
from cme.compute.averaging import averaged_posterior
from cme.compute.blocks import by_row
from cme.compute.ridge import Ridge
from cme.data.units import design_effect
from cme.features.terms import Bumps, Covariate, Values
from cme.inference.scores import effective_size
from cme.nuisance.doses.curve_break import SIDE_ROWS, TIE, CurveBreak

FITTED_ROWS = 50_000
MOST_ANCHORS = 4  # with more doses, the corner at any one of them counts for little
BUMPS = Bumps(Covariate(0), low=-2.5, high=2.5, width=11)  # in the dose's standard deviations
N_SMOOTH = 3 + BUMPS.width  # shapes along each anchor
FAR = 20.0  # beyond this offset g stays level, so that a wild dose swamps no sum
NEAR = np.linspace(-0.5, 0.5, 21)  # the offsets at which a corner may lie, beside 0 itself
VARIANCES = 10.0 ** np.arange(-5, 1)  # of the bumps, over y's; other shapes get the last


def anchor_doses(target: Target, predicted: np.ndarray) -> np.ndarray:
    """(n, A): each row's different doses, if they are few. Otherwise all A are its likeliest dose,
    or the mean of those that are equally likely.

    Random draws do not say which rule gave them, so they are ranked by their (n, S) `predicted`
    outcomes. A rule that follows a peak then keeps to one column.
    """
    doses, chances = target.actions[:, :, 0], target.probabilities
    if doses.shape[1] <= MOST_ANCHORS:
        return doses
    central = np.mean(doses, axis=1, where=chances == chances.max(axis=1, keepdims=True))
    doses = np.take_along_axis(doses, np.lexsort([doses, predicted]), axis=1)
    ranks = np.cumsum(np.abs(np.diff(doses, axis=1, prepend=doses[:, :1])) > TIE, axis=1)
    few = [doses[np.arange(len(doses)), np.sum(ranks <= k, 1) - 1] for k in range(MOST_ANCHORS)]
    return np.where(ranks[:, -1] < MOST_ANCHORS, few, central).T


def _smooth_shapes(offset: np.ndarray) -> np.ndarray:
    """(3 + bumps, n): a cubic, and some bumps."""
    return np.vstack([offset, offset**2, offset**2 * offset, BUMPS(Values(offset[:, None]))])


def _shapes(offsets: np.ndarray, breaks: dict[int, CurveBreak]) -> np.ndarray:
    """For (n, A) offsets and the anchors in `breaks`: the smooth shapes, the breaks, and then the
    peaks, of which a curve has one at most.

    Along each anchor, the peaks are a corner at each place near 0, and a corner, a cusp or a round
    peak at 0 itself. Without the last, a narrow but smooth peak would pass for a cusp.
    """
    u = offsets.T[list(breaks)].clip(-FAR, FAR)
    found = [sharpest(each) for sharpest, each in zip(breaks.values(), u, strict=True)]
    near = np.abs(u[:, None] - NEAR[:, None])
    at_zero = np.abs(u), np.exp(-2 * np.abs(u)), 1 / (1 + u**2)
    return np.vstack([*map(_smooth_shapes, u), *found, *near, *at_zero])


def _prior(n_anchors: int) -> tuple[np.ndarray, np.ndarray]:
    """The (V, k) prior variances of the smooth shapes and the breaks, with a row for each of
    `VARIANCES`. And each peak's odds against none: even in all, and half of that at 0."""
    is_bump = np.tile(np.arange(N_SMOOTH) >= 3, n_anchors)
    is_bump = np.append(is_bump, np.zeros(n_anchors, bool))
    n_peaks = n_anchors * np.array([len(NEAR), 3])
    return np.where(is_bump, VARIANCES[:, None], VARIANCES[-1]), np.repeat(0.5 / n_peaks, n_peaks)


def _trust(y: np.ndarray, model: np.ndarray) -> float:
    """The share of the `model`'s variance that is signal, where both it and y are (n,) residuals
    from any curve that is common to all rows.

    Both are changes from m(x, policy), so the error of that is in both. With a signal of variance
    H, and errors of variance σ² at either dose, y's slope on the model is β = (H + σ²) / (H + 2σ²).
    That is a half even where the model knows nothing, and the share H / (H + 2σ²) is 2β − 1.
    """
    return float(np.clip(2 * (y @ model) / (model @ model or 1.0) - 1, 0, 1))


def _anchors_with_curves(offsets: np.ndarray) -> list[int]:
    """Those that repeat no earlier one, and have enough rows on both sides."""
    sides = np.minimum(np.sum(offsets < -TIE, axis=0), np.sum(offsets > TIE, axis=0))
    is_new = np.append(True, np.diff(offsets, axis=1).any(axis=0))
    return np.flatnonzero(is_new & (sides >= SIDE_ROWS)).tolist()


def _clustering(offset: np.ndarray, y: np.ndarray, groups: np.ndarray) -> float:
    """The groups' design effect on the size of a corner, measured beside a parabola."""
    design = np.vander(offset, 3)
    both = np.column_stack([np.abs(offset), y])
    terms = np.prod(both - design @ np.linalg.lstsq(design, both)[0], axis=1)
    return design_effect(terms, np.unique_inverse(groups).inverse_indices)


@dataclass(frozen=True)
class OffsetCurve:
    """The fit  y = f(u) + κ (model − s(u)),  in which f and s sum a curve along each anchor.

    s is the model's own smooth curve, and κ is the trust in what it adds to that from row to row.
    The weights balance the model, so their bias comes from the rest, g = f − κs.

    Attributes:
        breaks: By anchor.
        coefficients: f's, on the shapes, with their `covariance`.
        modelled: Those of κs.
        trust: κ.
        variation: The RMS of κ (model − s), or how far the rows' own curves differ from f.
    """

    breaks: dict[int, CurveBreak]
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
    ) -> OffsetCurve | None:
        """From n rows in random order that count by `counts`, and for less if they share `groups`.
        It is None if no anchor has rows on both sides.

        A short log cannot tell a corner from a tight bend, nor say just where it lies. So f is the
        average of all such curves, each by its posterior probability. The prior is on f and not on
        g, since s could pass for a corner which the model has rounded off.
        """
        rows = np.flatnonzero(counts)[:FITTED_ROWS]
        offsets, y, counts = offsets[rows].clip(-FAR, FAR), y[rows], counts[rows]
        anchors = _anchors_with_curves(offsets)
        if not anchors or not np.ptp(y):
            return None
        clustering = 1.0 if groups is None else _clustering(offsets[:, anchors[0]], y, groups[rows])
        breaks = {
            anchor: CurveBreak.find(u, y, beside=_smooth_shapes(u), n_rows=len(y) / clustering)
            for anchor, u in zip(anchors, offsets.T[anchors], strict=True)
        }

        # Scaled so that plain sums of products are those of n independent rows.
        n_rows = effective_size(counts) / clustering
        columns = np.vstack([y, model[rows], _shapes(offsets, breaks)])
        columns -= np.average(columns, axis=1, weights=counts, keepdims=True)
        columns *= np.sqrt(counts * n_rows / counts.sum())
        y, model, shapes = columns[0], columns[1], columns[2:]
        gram = shapes @ shapes.T

        # κ and the noise, from what no curve explains.
        ridge = Ridge.factor(gram, 0.01)
        y_left, model_left = (each - ridge.solve(shapes @ each) @ shapes for each in (y, model))
        trust = _trust(y_left, model_left)
        noise = np.sum((y_left - trust * model_left) ** 2) / n_rows

        # κs, and then f.
        smooth = slice(N_SMOOTH * len(anchors))
        modelled = np.zeros(len(shapes))
        modelled[smooth] = Ridge.factor(gram[smooth, smooth], 1.0).solve(shapes[smooth] @ model)
        by_context = trust * (model - modelled @ shapes)
        variances, odds = _prior(len(anchors))
        total = y @ y / n_rows
        coefficients, covariance = averaged_posterior(
            gram / noise,
            shapes @ (y - by_context) / noise,
            variances=total * variances,
            added_variance=total * VARIANCES[-1],
            odds=odds,
        )
        variation = float(np.sqrt(by_context @ by_context / n_rows))
        return cls(breaks, coefficients, covariance, trust * modelled, trust, variation)

    def __call__(self, offsets: np.ndarray) -> np.ndarray:
        """g, (n,), at (n, A) offsets."""
        parts = np.array_split(offsets, 1 + len(offsets) // FITTED_ROWS)
        rest = self.coefficients - self.modelled
        return np.concatenate([rest @ _shapes(part, self.breaks) for part in parts])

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
        at_own = _shapes(own, self.breaks) @ chances
        rises = _shapes(offsets[:FITTED_ROWS], self.breaks) - at_own[:, None]
        means = rises @ weights[:FITTED_ROWS] / rises.shape[1]
        return float(np.sqrt(max(means @ self.covariance @ means, 0)))

    def jumps_at(self, own: np.ndarray) -> list[tuple[float, float]]:
        """The jumps' spans, along each anchor that is itself among the policy's `own` doses."""
        return [each.span for k, each in self.breaks.items() if np.any(np.abs(own[:, k]) <= TIE)]

    def bend(self, spread: float) -> float:
        """The RMS distance of f from a line through f(0), over offsets of this mean size."""
        u = spread * np.linspace(-2, 2, 21)
        curve = self.coefficients @ _shapes(u[:, None], self.breaks)
        rise = curve - curve[len(u) // 2]
        return float(np.sqrt(np.mean((rise - u * (u @ rise) / (u @ u)) ** 2)))
