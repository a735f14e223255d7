"""Summaries that can be shared, because none of them singles out fewer than `FEWEST_ROWS` rows.

These are the usual tools of statistical disclosure control: a least cell size, top-coding, rounding
and microaggregation. They are no formal guarantee, as differential privacy would be.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import scipy

FEWEST_ROWS = 10
FEWEST_VALUES = 3 * FEWEST_ROWS  # for a summary: enough for both tails and a middle
GRID_STEPS = 16  # a rounded value is known to one step, and a scale has at least this many
TAIL_LENGTHS = 5  # an exponential tail leaves 10 e⁻⁵ = 0.07 rows this far beyond its tenth value
ROUNDING = 1e-6  # of a step: a smaller difference is an error of arithmetic
MARGIN = 0.05  # of the inner range: the least by which a plausible range exceeds it


def grid_step(scale: float) -> float:
    """The greatest power of two that cuts a positive `scale` into `GRID_STEPS` steps or more."""
    return float(2 ** np.floor(np.log2(scale / GRID_STEPS)))


def rounded(value: float, scale: float) -> float:
    """`value` at the nearest point of the grid for that `scale`."""
    step = grid_step(scale)
    return float(np.round(value / step) * step)


def inner_range(values: np.ndarray) -> tuple[float, float]:
    """The tenth least and the tenth greatest of 20 values or more."""
    ordered = np.partition(values, [FEWEST_ROWS - 1, -FEWEST_ROWS])
    return float(ordered[FEWEST_ROWS - 1]), float(ordered[-FEWEST_ROWS])


def common_range(values: np.ndarray, least: float, greatest: float) -> tuple[float, float]:
    """Ends that `FEWEST_ROWS` of 20 values or more attain or pass.

    The `least` or `greatest` possible value is kept if that many have it. Any other end is the
    inner range's, rounded toward the middle.
    """
    low, high = inner_range(values)
    step = grid_step(np.std(values) or greatest - least)
    tolerance = ROUNDING * step
    low = least if low - least <= tolerance else float(np.ceil((low - tolerance) / step) * step)
    high = greatest if greatest - high <= tolerance else float((high + tolerance) // step * step)
    return min(low, high), max(low, high)


def plausible_range(values: np.ndarray) -> tuple[float, float]:
    """Round ends between which nearly all of `FEWEST_VALUES` values or more lie.

    Each end is extrapolated from the tail's 10th to 20th values, so the nine most extreme have no
    part in it. If all the other values are equal, both ends are that value.
    """
    ordered = np.sort(values)
    low, high = inner_range(ordered)
    if low == high:
        return low, high
    lower_tail = ordered[FEWEST_ROWS - 1 : 2 * FEWEST_ROWS]
    upper_tail = ordered[-2 * FEWEST_ROWS : 1 - FEWEST_ROWS]
    low -= max(_tail_length(lower_tail), MARGIN * (high - low))
    high += max(_tail_length(upper_tail), MARGIN * (high - low))
    step = grid_step(high - low)
    return float(np.floor(low / step) * step), float(np.ceil(high / step) * step)


def _tail_length(tail: np.ndarray) -> float:
    """How far a tail goes on past its 10th value, from its 10th to 20th values.

    In an exponential tail of scale σ, those two lie about σ ln 2 apart.
    """
    return float(TAIL_LENGTHS * np.ptp(tail) / np.log(2))


def rounded_splits(x: np.ndarray, columns: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """A tree's thresholds, rounded so that they still part the (n, d) rows `x` in the same way.

    A threshold lies midway between two values. If one is known, such as a spend of 0, that gives
    the other away. Split i is on `columns[i]`, which is negative for a leaf.
    """
    thresholds = thresholds.copy()
    for node in np.flatnonzero(columns >= 0):
        distance = np.abs(x[:, columns[node]] - thresholds[node]).min()
        if distance > 0:
            step = 2 ** np.floor(np.log2(distance))
            thresholds[node] = np.round(thresholds[node] / step) * step
    return thresholds


def neighbourhood_means(centres: np.ndarray, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Each of the (m, d) `centres`, replaced by the mean of ten of the (n, d) `points` near it.

    `owners` says whose each point is. No one gives a second point until everyone has given one.
    """
    means = []
    for distances in scipy.spatial.distance.cdist(centres, points, "sqeuclidean"):
        order = np.argsort(distances)
        turn = pd.Series(order).groupby(owners[order]).cumcount().to_numpy()
        nearest = order[np.argsort(turn, kind="stable")[:FEWEST_ROWS]]
        means.append(points[nearest].mean(axis=0))
    return np.array(means)
