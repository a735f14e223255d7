"""Holes that are boxes: the leaves of a tree that never show the action."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from cme.nuisance.holes.evidence import LEAST_SURPRISE, NEAR, TRAINING_ROWS, row_surprise

STRAY_SHARE = 0.01  # of the actions expected in a hole: rows new to the tree may fall just inside
MAX_STRAYS = 20  # such rows, at most
SHARP = 10
"""An edge is sharp if, of the nearest rows beyond it that should show the action `NEAR` times,
`SHARP` do."""

Box = dict[tuple[int, int], float]
"""sign · (x[column] − bound) ≥ 0 for each (column, sign): bound. The last is the newest."""


def _leaves(tree: DecisionTreeClassifier, node: int, box: Box) -> Iterator[tuple[int, Box]]:
    """Each leaf under `node`, with its box, for the `box` of that node."""
    nodes = tree.tree_
    if nodes.children_left[node] < 0:
        yield node, box
        return
    for child, sign in (nodes.children_left[node], -1), (nodes.children_right[node], 1):
        face = nodes.feature[node], sign
        rest = {other: bound for other, bound in box.items() if other != face}
        yield from _leaves(tree, child, rest | {face: nodes.threshold[node]})


def empty_boxes(
    tree: DecisionTreeClassifier,
    x: np.ndarray,
    taken: np.ndarray,
    *,
    face_cost: float,
    clustering: float,
) -> dict[int, int]:
    """The tree's leaves that are holes, smallest first, each with the column of its last face.

    Such a leaf lacks the action that `taken` marks, by more than chance after paying `face_cost`
    nats for each face, and the action comes back sharply beyond its last face.
    """
    leaves = tree.apply(x)
    sizes = np.bincount(leaves, minlength=tree.tree_.node_count)
    n_taken = np.bincount(leaves, taken, tree.tree_.node_count)
    rate = taken.mean()
    strays = np.minimum(STRAY_SHARE * sizes * rate, MAX_STRAYS) * (len(x) > TRAINING_ROWS)
    surprise = row_surprise(rate, clustering) * sizes
    is_empty = (n_taken <= strays) & (surprise >= LEAST_SURPRISE + face_cost)
    if not is_empty.any():
        return {}
    found = {}
    for leaf, box in sorted(_leaves(tree, node=0, box={}), key=lambda pair: sizes[pair[0]]):
        if not is_empty[leaf] or surprise[leaf] < LEAST_SURPRISE + len(box) * face_cost:
            continue
        outside = np.array([sign * (bound - x[:, j]) for (j, sign), bound in box.items()])
        neighbours = np.flatnonzero(np.all(outside[:-1] <= 0, axis=0) & (outside[-1] > 0))
        nearest = neighbours[np.argsort(outside[-1, neighbours], kind="stable")]
        if taken[nearest[1 : 1 + int(clustering * NEAR / rate)]].sum() >= clustering * SHARP:
            column, _ = list(box)[-1]
            found[leaf] = int(column)
    return found
