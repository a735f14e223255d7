"""The offsets of a logged dose from a policy's, and the shapes that a curve along them may take.

A policy that mixes a few doses has an offset from each of these *anchors*. With A anchors and a
dose of p amounts, a row has p × A offsets: those of the first amount, and then those of the next.
"""

from __future__ import annotations

from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri
from scipy.stats import qmc

from cme.actions.targets import Target
from cme.features.terms import Bumps, Covariate, Values
from cme.nuisance.doses.curve_break import SIDE_ROWS, TIE, CurveBreak

MOST_ANCHORS = 4  # with more doses, the corner at any one of them counts for little
BUMPS = Bumps(Covariate(0), low=-2.5, high=2.5, width=11)  # in the dose's standard deviations
FAR = 20.0  # beyond this offset a curve stays level, so that a wild dose swamps no sum
NEAR = np.linspace(-0.5, 0.5, 21)  # the offsets at which a corner may lie, beside 0 itself
RADII = np.array([0.5, 1, 2])  # of the round bumps at a dose of several amounts
LANDMARKS = 30  # further round bumps about it, for each amount after the first
NEIGHBOURHOOD = 1.2  # the standard deviation of those landmarks, and of the rows that count most
VARIANCES = 10.0 ** np.arange(-5, 1)  # of the bumps, over y's; other shapes get the last


def anchor_doses(target: Target, predicted: np.ndarray) -> np.ndarray:
    """(n, p × A): each row's different doses, if they are few. Otherwise all A are its likeliest
    dose, or the mean of those that are equally likely.

    Random draws do not say which rule gave them, so they are ranked by their (n, S) `predicted`
    outcomes. A rule that follows a peak then keeps to one column.
    """
    doses, chances = np.moveaxis(target.actions, 2, 0), target.probabilities  # (p, n, S)
    if doses.shape[2] <= MOST_ANCHORS:
        return np.hstack(list(doses))
    central = np.mean(doses, axis=2, where=chances == chances.max(axis=1, keepdims=True))
    doses = np.take_along_axis(doses, np.lexsort([*doses, predicted])[None], axis=2)
    is_new = np.abs(np.diff(doses, prepend=doses[..., :1])).max(axis=0) > TIE
    ranks = np.cumsum(is_new, axis=1)
    rows = np.arange(len(ranks))
    few = [doses[:, rows, np.sum(ranks <= k, 1) - 1] for k in range(MOST_ANCHORS)]
    return np.hstack(list(np.where(ranks[:, -1] < MOST_ANCHORS, few, central).transpose(1, 2, 0)))


def columns_with_curves(offsets: np.ndarray) -> list[int]:
    """Those that repeat no earlier one, and have enough rows on both sides."""
    sides = np.minimum(np.sum(offsets < -TIE, axis=0), np.sum(offsets > TIE, axis=0))
    is_new = np.append(True, np.diff(offsets, axis=1).any(axis=0))
    return np.flatnonzero(is_new & (sides >= SIDE_ROWS)).tolist()


def _smooth_along(offset: np.ndarray) -> np.ndarray:
    """(3 + bumps, n): a cubic, and some bumps."""
    return np.vstack([offset, offset**2, offset**2 * offset, BUMPS(Values(offset[:, None]))])


@cache
def _landmarks(n_amounts: int) -> np.ndarray:
    """(k, p): the centres of round bumps, spread evenly through a normal cloud of offsets."""
    points = qmc.Halton(n_amounts, scramble=False).random(1 + LANDMARKS * (n_amounts - 1))
    return np.asarray(NEIGHBOURHOOD * ndtri(points[1:]))


def _smooth_across(amounts: np.ndarray) -> np.ndarray:
    """For (p, n) offsets from one anchor: their products, and round bumps at 0 and about it."""
    products = [first * second for first, second in combinations(amounts, 2)]
    at_zero = np.sum(amounts**2, axis=0) / RADII[:, None] ** 2
    about = cdist(_landmarks(len(amounts)), amounts.T, "sqeuclidean")
    return np.vstack([*products, np.exp(-0.5 * at_zero), np.exp(-0.5 * about)])


def _peaks_at_zero(distance: np.ndarray) -> list[np.ndarray]:
    """A corner, a cusp and a round peak. Without the last, a narrow but smooth peak would pass for
    a cusp."""
    return [distance, np.exp(-2 * distance), 1 / (1 + distance**2)]


class OffsetShapes(NamedTuple):
    """The smooth shapes, the breaks, and then the peaks, of which a curve has one at most.

    Along each offset, the peaks are a corner at each place near 0, and three kinds at 0 itself.
    A dose of several amounts may also have those three in its distance from an anchor, or the same
    corner in every amount.

    Attributes:
        breaks: For each column of the offsets that has a curve.
        together: For each anchor of several amounts, its columns among those.
    """

    breaks: dict[int, CurveBreak]
    together: list[list[int]]

    @classmethod
    def find(
        cls,
        offsets: np.ndarray,
        y: np.ndarray,
        *,
        columns: list[int],
        n_amounts: int,
        n_rows: float,
    ) -> OffsetShapes:
        """With the break, if any, that y shows along each of the `columns` of the `offsets`. The
        rows count as `n_rows` independent ones."""
        breaks = {
            column: CurveBreak.find(u, y, beside=_smooth_along(u), n_rows=n_rows)
            for column, u in zip(columns, offsets.T[columns], strict=True)
        }
        by_anchor = np.arange(offsets.shape[1]).reshape(n_amounts, -1).T
        together = [[column for column in each if column in breaks] for each in by_anchor.tolist()]
        return cls(breaks, [each for each in together if len(each) > 1])

    def __call__(self, offsets: np.ndarray) -> np.ndarray:
        """(shapes, n), at n rows of offsets."""
        every = offsets.T.clip(-FAR, FAR)
        u = every[list(self.breaks)]
        smooth = [*map(_smooth_along, u)]
        found = [sharpest(each) for sharpest, each in zip(self.breaks.values(), u, strict=True)]
        near = np.abs(u[:, None] - NEAR[:, None])
        at_zero = _peaks_at_zero(np.abs(u))
        for columns in self.together:
            amounts = every[columns]
            smooth.append(_smooth_across(amounts))
            at_zero += [np.abs(amounts).sum(0), *_peaks_at_zero(np.linalg.norm(amounts, axis=0))]
        return np.vstack([*smooth, *found, *near, *at_zero])

    def nearness(self, offsets: np.ndarray) -> np.ndarray:
        """(n,): how much each row counts in a fit. With several amounts, the shapes cannot follow
        every surface, and what they miss far from the anchors would pass for a peak at one."""
        if not self.together:
            return np.ones(len(offsets))
        squares = np.min([np.sum(offsets[:, each] ** 2, axis=1) for each in self.together], axis=0)
        return np.asarray(np.exp(-0.5 * (squares - squares.min()) / NEIGHBOURHOOD**2))

    @property
    def is_bump(self) -> np.ndarray:
        """For each smooth shape."""
        along = [False] * 3 + [True] * BUMPS.width
        across = [True] * sum(len(_smooth_across(np.zeros((len(c), 1)))) for c in self.together)
        return np.array(along * len(self.breaks) + across)

    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        """The (V, k) prior variances of the smooth shapes and the breaks, with a row for each of
        `VARIANCES`. And each peak's odds against none: even in all, and half of that at 0."""
        is_bump = np.append(self.is_bump, np.zeros(len(self.breaks), bool))
        n_peaks = len(self.breaks) * np.array([len(NEAR), 3]) + [0, 4 * len(self.together)]
        odds = np.repeat(0.5 / n_peaks, n_peaks)
        return np.where(is_bump, VARIANCES[:, None], VARIANCES[-1]), odds
