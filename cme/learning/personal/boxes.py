"""Thresholds in the effect, as terms: the nodes of a tree that cuts only beyond chance."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cme.features.screening import coarsened
from cme.features.terms import Covariate, Step, Term
from cme.learning.personal.contrast import PairRows

DEPTH, SMALLEST_LEAF = 3, 20
LEAST_CHI2 = 7.0  # a cut's z² must pass this, plus 2 log(columns) for the search among them
TRIMMED = 0.002  # of the rows at each end, so that one huge outcome buys no cut
TREE_ROWS = 20_000


def find_boxes(pair: PairRows, used: np.ndarray) -> list[Term]:
    """The boxes of a shallow tree on the columns `used`, as terms.

    The tree is fitted to weight × (pseudo-outcome − its mean). That has mean 0 everywhere if the
    effect is the same for all.
    """
    target = (pair.weights * pair.centred(pair.pseudo_outcome))[:TREE_ROWS]
    target = np.clip(target, *np.quantile(target, [TRIMMED, 1 - TRIMMED]))
    if not np.ptp(target):
        return []
    least_gain = (LEAST_CHI2 + 2 * np.log(len(used))) * pair.design_effect * target.var()
    columns = np.ascontiguousarray(pair.x[:TREE_ROWS, used].T, np.float32)

    def below(order: np.ndarray, values: np.ndarray, sides: tuple[Step, ...]) -> Iterator[Term]:
        """For each column, `order` holds a node's rows by their rising `values` of it."""
        if order.shape[1] < 2 * SMALLEST_LEAF:
            return
        gain, column, count = _best_cut(values, target.take(order))
        if gain < least_gain:
            return
        cut = float(values[column, count - 1 : count + 1].mean(dtype=float))
        for above in False, True:
            box = (*sides, Step(Covariate(int(used[column])), cut, is_above=above))
            if sides or above:  # the first cut's two sides say the same
                yield Term.of(*box)
            if len(box) < DEPTH:
                is_inside = (columns[column] > cut) == above
                places = np.flatnonzero(is_inside.take(order)).reshape(len(used), -1)
                yield from below(order.take(places), values.take(places), box)

    order = np.argsort(columns, axis=1)
    values = coarsened(np.take_along_axis(columns, order, axis=1).T).T  # fewer cuts fit less noise
    return list(below(order, values, ()))


def _best_cut(values: np.ndarray, targets: np.ndarray) -> tuple[float, int, int]:
    """The most that one cut removes of the targets' sum of squares, its column, and the number of
    rows below it. Both arrays are (columns, n), and sorted by the `values`."""
    n = values.shape[1]
    counts = np.arange(SMALLEST_LEAF, n - SMALLEST_LEAF + 1)
    last, following = slice(counts[0] - 1, counts[-1]), slice(counts[0], counts[-1] + 1)
    gains = np.cumsum(targets - targets[0].mean(), axis=1)[:, last] ** 2
    gains *= n / (counts * (n - counts))
    gains *= values[:, last] < values[:, following]
    column, place = np.unravel_index(gains.argmax(), gains.shape)
    return float(gains[column, place]), int(column), int(counts[place])
