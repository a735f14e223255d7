"""Boosted trees on the effect, which split only where the difference is significant.

Effects are faint next to the noise, and trees grown to a fixed size mostly fit that noise. These
stop by themselves, and on a log with one effect for all they seldom start.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cme.learning.personal.contrast import PairRows

BINS, EDGE_ROWS = 32, 5_000  # cuts tried in a column, and the rows whose quantiles place them
DEPTH, ROUNDS, LEARNING_RATE = 3, 60, 0.4  # the rate is high since every split is a real one
LEAF = 10  # rows' worth, so that a leaf's mean has an error that can be measured
SURPRISE = 5.0  # a split's z² must pass this, plus 2 log(columns) for the search among them


class Side(NamedTuple):
    column: int
    bound: float
    below: bool


class Leaf(NamedTuple):
    sides: tuple[Side, ...]
    value: float


@dataclass(frozen=True)
class EffectBoosting:
    """The effect, up to a constant, as the sum of the leaves in which a row lies."""

    leaves: tuple[Leaf, ...]

    @classmethod
    def fit(cls, contrast: PairRows, used: np.ndarray) -> EffectBoosting:
        edges = np.array([_edges(contrast.x[:EDGE_ROWS, j]) for j in used])
        bins = np.column_stack(list(map(np.searchsorted, edges, contrast.x[:, used].T)))
        n, weights, leaves = len(bins), contrast.precisions(), []
        cells = (bins + BINS * np.arange(len(used))).ravel()
        starts = np.arange(n + 1) * len(used)
        indicators = csr_array((np.ones(bins.size), cells, starts), (n, BINS * len(used)))
        residuals = contrast.centred(contrast.pseudo_outcome)
        for _ in range(ROUNDS):
            sums = np.column_stack([weights, weights * residuals, (weights * residuals) ** 2])
            tree = _Tree(
                indicators, bins, edges, used, sums, weights @ residuals**2 / weights.sum()
            )
            grown = list(tree.grow(np.arange(n), ()))
            if len(grown) == 1:
                break
            for rows, leaf in grown:
                residuals[rows] -= leaf.value
                leaves.append(leaf)
        return cls(tuple(leaves))

    @classmethod
    def average(cls, fits: list[EffectBoosting]) -> EffectBoosting:
        return cls(tuple(Leaf(s, value / len(fits)) for fit in fits for s, value in fit.leaves))

    def predict(self, x: np.ndarray) -> np.ndarray:
        total = np.zeros(len(x))
        for sides, value in self.leaves:
            total += value * np.all([(x[:, j] <= bound) == below for j, bound, below in sides], 0)
        return total


def _edges(column: np.ndarray) -> np.ndarray:
    """Cuts at the quantiles, each moved half way to the next value so that no row lies on one."""
    values = np.append(np.unique(column), np.inf)
    lower = np.quantile(column, np.arange(1, BINS) / BINS, method="lower")
    return (lower + values[np.searchsorted(values, lower) + 1]) / 2


@dataclass(frozen=True)
class _Tree:
    """One round. `sums` holds each row's weight, weight × residual, and the square of that."""

    indicators: csr_array
    bins: np.ndarray
    edges: np.ndarray
    used: np.ndarray
    sums: np.ndarray
    noise: float

    def grow(self, rows: np.ndarray, sides: tuple[Side, ...]) -> Iterator[tuple[np.ndarray, Leaf]]:
        if len(sides) < DEPTH:
            gains = self._gains(rows)
            j, cut = np.unravel_index(gains.argmax(), gains.shape)
            if gains[j, cut] > SURPRISE + 2 * np.log(len(self.used)):
                for below in (True, False):
                    side = Side(int(self.used[j]), float(self.edges[j, cut]), below)
                    yield from self.grow(rows[(self.bins[rows, j] <= cut) == below], (*sides, side))
                return
        weight, total, _ = self.sums[rows].sum(axis=0)
        yield rows, Leaf(sides, LEARNING_RATE * total / weight)

    def _gains(self, rows: np.ndarray) -> np.ndarray:
        """(columns, cuts): z² of the difference between the two sides. Its variance is the larger
        of the pooled one and the sides' own, so that one huge outcome makes no split."""
        histogram = (self.indicators[rows].T @ self.sums[rows]).reshape(-1, BINS, 3)
        below = histogram.cumsum(axis=1)
        weight, total, square = np.stack([below, below[:, -1:] - below]).transpose(3, 0, 1, 2)
        enough, weight = np.all(weight >= LEAF, axis=0), np.maximum(weight, LEAF)
        variance = np.maximum(self.noise / weight, square / weight**2).sum(axis=0)
        return enough * np.subtract(*(total / weight)) ** 2 / variance
