"""Boxes of contexts in which a rule of the logger's bars one action."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.tree import DecisionTreeClassifier

TRAINING_ROWS = 6_000  # a hole of 2% then holds over 100
TREE = {"criterion": "entropy", "max_depth": 6, "min_samples_leaf": 10}  # rules are short
STRAY_SHARE, MAX_STRAYS = 0.01, 20  # rows that the tree did not see may fall just inside its edge
CUTS = 20  # different thresholds a column, for the cost of searching a face
COMMONEST = 0.999  # keeps the surprise finite
SURPRISE = 7
"""A hole's lack of the action is this unlikely, in nats, after paying to search its faces."""
NEAR, SHARP = 15, 10
"""An edge is sharp if, of the nearest rows beyond it that should show the action `NEAR` times,
`SHARP` do."""

Box = dict[tuple[int, int], float]
"""sign · (x[column] − bound) ≥ 0 for each (column, sign): bound. The last is the newest."""


def _leaves(tree: DecisionTreeClassifier, node: int, box: Box) -> Iterator[tuple[int, Box]]:
    nodes = tree.tree_
    if nodes.children_left[node] < 0:
        yield node, box
        return
    for child, sign in (nodes.children_left[node], -1), (nodes.children_right[node], 1):
        face = nodes.feature[node], sign
        rest = {other: bound for other, bound in box.items() if other != face}
        yield from _leaves(tree, child, rest | {face: nodes.threshold[node]})


@dataclass(frozen=True)
class Holes:
    """The leaves of a tree that never show the action and end at a sharp edge. Where the action
    only grows rare, the rows next to an empty leaf seldom show it either, and that is no hole."""

    tree: DecisionTreeClassifier
    leaves: np.ndarray
    column: int

    @classmethod
    def fit(cls, x: np.ndarray, taken: np.ndarray, seed: int, clustering: float = 1.0) -> Holes:
        """`clustering` is how many rows one choice of action is worth."""
        tree = DecisionTreeClassifier(**TREE, random_state=seed)
        count = tree.fit(x[:TRAINING_ROWS], taken[:TRAINING_ROWS]).tree_.node_count
        leaves, rate, empty, column = tree.apply(x), taken.mean(), np.zeros(count, dtype=bool), 0
        sizes, hits = (np.bincount(leaves, w, count) for w in (None, taken))
        strays = np.minimum(STRAY_SHARE * sizes * rate, MAX_STRAYS) * (len(x) > TRAINING_ROWS)
        surprise, face_cost = (
            -sizes / clustering * np.log1p(-min(rate, COMMONEST)),
            np.log(CUTS * x.shape[1]),
        )
        for leaf, box in sorted(_leaves(tree, 0, {}), key=lambda pair: sizes[pair[0]]):
            if hits[leaf] > strays[leaf] or surprise[leaf] < SURPRISE + len(box) * face_cost:
                continue
            beyond = np.array([sign * (bound - x[:, j]) for (j, sign), bound in box.items()])
            rows = np.flatnonzero(np.all(beyond[:-1] <= 0, axis=0) & (beyond[-1] > 0))
            nearest = rows[np.argsort(beyond[-1, rows], kind="stable")[1:]]
            if taken[nearest[: int(clustering * NEAR / rate)]].sum() >= clustering * SHARP:
                empty[leaf], column = True, int(list(box)[-1][0])
        return cls(tree, empty, column)

    def contain(self, x: np.ndarray) -> np.ndarray:
        return (
            self.leaves[self.tree.apply(x)] if self.leaves.any() else np.zeros(len(x), dtype=bool)
        )
