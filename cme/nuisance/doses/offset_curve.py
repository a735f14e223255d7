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
from cme.nuisance.doses.curve_break import SIDE_ROWS, TIE, CurveBreak

FITTED_ROWS = 50_000
MOST_ANCHORS = 4  # with more doses, the corner at any one of them counts for little
BUMPS = Bumps(Covariate(0), low=-2.5, high=2.5, width=11)  # in the dose's standard deviations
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
    rivals, of which g has one at most.

    Along each anchor, the rivals are a corner at each place near 0, and a corner, a cusp or a round
    peak at 0 itself. Without the last, a narrow but smooth peak would pass for a cusp.
    """
    u = offsets.T[list(breaks)].clip(-FAR, FAR)
    found = [sharpest(each) for sharpest, each in zip(breaks.values(), u, strict=True)]
    near = np.abs(u[:, None] - NEAR[:, None])
    at_zero = np.abs(u), np.exp(-2 * np.abs(u)), 1 / (1 + u**2)
    return np.vstack([*map(_smooth_shapes, u), *found, *near, *at_zero])


def _posterior(sums: np.ndarray, *, n_rows: float, n_anchors: int) -> tuple[np.ndarray, np.ndarray]:
    """The shapes' coefficients and their covariance, from the centred `sums` of the products of
    [model, shapes, y]. It is even odds that g has a rival, and then that it lies at 0."""
    is_bump = np.tile(np.arange(3 + BUMPS.width) >= 3, n_anchors)
    smooth = slice(1, 1 + len(is_bump))
    variances = np.where(np.pad(is_bump, (1, n_anchors)), VARIANCES[:, None], VARIANCES[-1])
    counts = n_anchors * np.array([len(NEAR), 3])

    # `basis` takes the columns to [model − s, shapes], and the coefficients of those back.
    basis = np.eye(len(sums) - 1)
    basis[smooth, 0] = -Ridge.factor(sums[smooth, smooth], 1.0).solve(sums[smooth, 0])
    gram, cross = basis.T @ sums[:-1, :-1] @ basis, basis.T @ sums[:-1, -1]
    total = sums[-1, -1] / n_rows
    noise = total - cross @ Ridge.factor(gram, 0.01).solve(cross) / n_rows
    mean, covariance = averaged_posterior(
        gram / noise,
        cross / noise,
        variances=total * variances,
        added_variance=total * VARIANCES[-1],
        odds=np.repeat(0.5 / counts, counts),
    )
    return basis[1:] @ mean, basis[1:] @ covariance @ basis[1:].T


def _anchors_with_curves(offsets: np.ndarray) -> list[int]:
    """Those that repeat no earlier one, and have enough rows on both sides."""
    sides = np.minimum(np.sum(offsets < -TIE, axis=0), np.sum(offsets > TIE, axis=0))
    is_new = np.append(True, np.diff(offsets, axis=1).any(axis=0))
    return np.flatnonzero(is_new & (sides >= SIDE_ROWS)).tolist()


def _independent_rows(offset: np.ndarray, y: np.ndarray, groups: np.ndarray) -> float:
    """How many rows without groups would measure a corner as well, beside a parabola."""
    design = np.vander(offset, 3)
    both = np.column_stack([np.abs(offset), y])
    terms = np.prod(both - design @ np.linalg.lstsq(design, both)[0], axis=1)
    return len(y) / design_effect(terms, np.unique_inverse(groups).inverse_indices)


@dataclass(frozen=True)
class OffsetCurve:
    """g, the sum of a curve along each anchor's offset: the `breaks` by anchor, and the shapes'
    `coefficients` with their `covariance`."""

    breaks: dict[int, CurveBreak]
    coefficients: np.ndarray
    covariance: np.ndarray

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
        """Fits y = g(u) + β · `model`, on n rows in random order that count by `counts`. Rows that
        share `groups` count for less. It is None if no anchor has rows on both sides.

        A short log cannot tell a corner from a tight bend, nor say just where it lies. So g is the
        average of all such curves, each by its posterior probability.

        The model's own smooth curve s(u) could pass for a corner which it has rounded off. So the
        prior is put on the whole curve f = g + βs, by fitting y = f(u) + β (model − s(u)).
        """
        rows = np.flatnonzero(counts)[:FITTED_ROWS]
        offsets, y, model = offsets[rows].clip(-FAR, FAR), y[rows], model[rows]
        anchors = _anchors_with_curves(offsets)
        if not anchors or not np.ptp(y):
            return None
        n_rows = float(len(y))
        if groups is not None:
            n_rows = _independent_rows(offsets[:, anchors[0]], y, groups[rows])

        breaks = {
            anchor: CurveBreak.find(u, y, beside=_smooth_shapes(u), n_rows=n_rows)
            for anchor, u in zip(anchors, offsets.T[anchors], strict=True)
        }
        columns = np.vstack([model, _shapes(offsets, breaks), y])
        sums = n_rows * np.cov(columns, aweights=counts[rows], bias=True)
        return cls(breaks, *_posterior(sums, n_rows=n_rows, n_anchors=len(anchors)))

    def __call__(self, offsets: np.ndarray) -> np.ndarray:
        """g, (n,), at (n, A) offsets."""
        parts = np.array_split(offsets, 1 + len(offsets) // FITTED_ROWS)
        return np.concatenate([self.coefficients @ _shapes(part, self.breaks) for part in parts])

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
        """The RMS distance of g from a line through g(0), over offsets of this RMS size."""
        u = spread * np.linspace(-(3**0.5), 3**0.5, 21)
        rise = self(u[:, None]) - self(np.zeros((1, 1)))
        return float(np.sqrt(np.mean((rise - u * (u @ rise) / (u @ u)) ** 2)))
