"""Boxes of contexts in which a rule of the logger's bars one action."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeClassifier

TRAINING_ROWS = 6_000
SURPRISE = 7
"""A hole's lack of the action is this unlikely, in nats, after paying to search its faces."""
NEAR, SHARP = 15, 10
"""An edge is sharp if, of the nearest rows beyond it that should show the action `NEAR` times,
`SHARP` do."""

Box = dict[tuple[int, int], float]
"""sign · (x[column] − bound) ≥ 0 for each (column, sign): bound. The last is the newest."""


def _leaves(nodes: Any, node: int, box: Box) -> Iterator[tuple[int, Box]]:
    if nodes.children_left[node] < 0:
        yield node, box
        return
    for child, sign in (nodes.children_left[node], -1), (nodes.children_right[node], 1):
        face = nodes.feature[node], sign
        rest = {other: bound for other, bound in box.items() if other != face}
        yield from _leaves(nodes, child, rest | {face: nodes.threshold[node]})


class Holes:
    """The leaves of a tree that never show the action and end at a sharp edge. Where the action
    only grows rare, the rows next to an empty leaf seldom show it either, and that is no hole."""

    def __init__(self, x: np.ndarray, taken: np.ndarray, seed: int) -> None:
        self.tree = DecisionTreeClassifier(
            criterion="entropy", max_depth=6, min_samples_leaf=10, random_state=seed
        )
        nodes = self.tree.fit(x[:TRAINING_ROWS], taken[:TRAINING_ROWS]).tree_
        leaves, rate = self.tree.apply(x), taken.mean()
        sizes, hits = (np.bincount(leaves, w, nodes.node_count) for w in (None, taken))
        # Rows that the tree did not see may fall just inside its edge.
        strays = np.minimum(0.01 * sizes * rate, 20) * (len(x) > TRAINING_ROWS)
        surprise, face_cost = -sizes * np.log1p(-min(rate, 0.999)), np.log(20 * x.shape[1])
        self.leaves, self.column = np.zeros(nodes.node_count, dtype=bool), 0
        for leaf, box in sorted(_leaves(nodes, 0, {}), key=lambda pair: sizes[pair[0]]):
            if hits[leaf] > strays[leaf] or surprise[leaf] < SURPRISE + len(box) * face_cost:
                continue
            beyond = np.array([sign * (bound - x[:, j]) for (j, sign), bound in box.items()])
            rows = np.flatnonzero(np.all(beyond[:-1] <= 0, axis=0) & (beyond[-1] > 0))
            nearest = rows[np.argsort(beyond[-1, rows], kind="stable")[1 : 1 + int(NEAR / rate)]]
            if taken[nearest].sum() >= SHARP:
                self.leaves[leaf], self.column = True, int(list(box)[-1][0])

    def contain(self, x: np.ndarray) -> np.ndarray:
        return (
            self.leaves[self.tree.apply(x)] if self.leaves.any() else np.zeros(len(x), dtype=bool)
        )
