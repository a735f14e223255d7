"""Boxes and half-spaces of contexts in which a logging rule bars one action."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtr
from sklearn.tree import DecisionTreeClassifier

from cme.features.screening import telling_columns

TRAINING_ROWS = 6_000  # a hole of 2% then holds over 100
TREE = {"criterion": "entropy", "max_depth": 6, "min_samples_leaf": 10}  # rules are short
STRAY_SHARE = 0.01  # of the actions expected in a hole: rows new to the tree may fall just inside
MAX_STRAYS = 20  # such rows, at most
CUTS = 20  # different thresholds a column, for the cost of searching a face
COMMONEST = 0.999  # keeps the surprise finite
LEAST_SURPRISE = 7
"""A hole's lack of the action is this unlikely, in nats, after paying to search its faces."""
NEAR, SHARP = 15, 10
"""An edge is sharp if, of the nearest rows beyond it that should show the action `NEAR` times,
`SHARP` do."""
EDGE_COLUMNS = 12  # in a half-space, since a rule reads few
EDGE_STEPS = 12  # of Fisher scoring; a sharp edge soon shows as one
FIRST_EDGE = 1.5  # in standard deviations: the search starts from an edge around the outer 7%
FIRST_SLOPE = 3.0  # in log odds a standard deviation, which makes that edge a soft one
DAMPING = 0.01  # in rows, since a sharp edge's slope has no limit
CERTAIN = 15  # log odds; past it, float32 products grow so small that they are slow
STRIDE = 0.3  # of the coefficients' length: a longer step overshoots the edge of a large hole
SKEWED = 1.0  # past this skewness, a column is more likely in a ratio than in a sum
NORMAL_SCORES = np.linspace(-3.5, 3.5, 29)  # at which a skewed column's quantiles are kept
COLUMN_COST = 3.5
"""In nats. For each column, a free direction can leave out about a row, and it can also crowd the
edge with rows that show the action."""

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


def _narrowed(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Some sorted columns of x, with no copy if they are all of them."""
    return x if len(columns) == x.shape[1] else x[:, columns]


def _is_sharp(distances: np.ndarray, taken: np.ndarray, rate: float, clustering: float) -> bool:
    """Whether the rows just outside a hole, at these `distances`, show the action about as often as
    its overall `rate` says. The mask `taken` marks those that do."""
    nearest = np.argsort(distances, kind="stable")[1 : 1 + int(clustering * NEAR / rate)]
    return bool(taken[nearest].sum() >= clustering * SHARP)


def _empty_boxes(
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
    row_surprise = -np.log1p(-min(rate, COMMONEST)) / clustering
    found = {}
    for leaf, box in sorted(_leaves(tree, node=0, box={}), key=lambda pair: sizes[pair[0]]):
        if n_taken[leaf] > strays[leaf]:
            continue
        if row_surprise * sizes[leaf] < LEAST_SURPRISE + len(box) * face_cost:
            continue
        outside = np.array([sign * (bound - x[:, j]) for (j, sign), bound in box.items()])
        neighbours = np.flatnonzero(np.all(outside[:-1] <= 0, axis=0) & (outside[-1] > 0))
        if _is_sharp(outside[-1, neighbours], taken[neighbours], rate, clustering):
            column, _ = list(box)[-1]
            found[leaf] = int(column)
    return found


def _edge_normals(x: np.ndarray, taken: np.ndarray) -> Iterator[np.ndarray]:
    """Directions in which the action looks to be cut off.

    One search starts where a linear trend's residuals bend down most, which finds a hole that
    lies against the trend. The other climbs toward the cap that most lacks the action.
    """
    std = x.std(axis=0)
    rate = taken.mean()
    shift = np.abs((taken - rate) @ x) / np.where(std > 0, std, np.inf)
    used = np.argsort(-shift, kind="stable")[:EDGE_COLUMNS]
    z = x[:, used] - x[:, used].mean(axis=0)
    values, axes = np.linalg.eigh(z.T @ z / len(z))
    kept = values > 1e-8 * max(values[-1], 1)  # a fainter direction is collinear
    if kept.sum() < 2 or not 0 < rate < 1:  # a box will do
        return
    whitener = axes[:, kept] / np.sqrt(values[kept])
    z = z @ whitener

    residuals = taken - rate - z @ (taken @ z / len(z))
    bend = np.linalg.eigh((z.T * residuals) @ z)[1][:, 0]
    bend *= -np.sign(residuals @ (z @ bend) ** 3)
    cap = np.zeros(len(bend))
    for _ in range(7):
        cap = ((rate - taken) * expit(FIRST_SLOPE * (z @ cap - FIRST_EDGE))) @ z
        cap /= np.linalg.norm(cap) or 1.0
    for start in bend, cap:
        yield np.bincount(used, whitener @ _edge(z, taken, start), x.shape[1])


def _edge(z: np.ndarray, taken: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The outward normal of the edge in P(taken) = expit(trend · [1, z]) × expit(edge · [1, z]).

    Both factors are fitted by Fisher scoring, on whitened rows z (n, d). The steeper one is the
    edge.
    """
    z = np.array([np.ones(len(z)), *z.T], np.float32)  # a column a row, so that loops are long
    trend = np.append(logit(taken.mean()), 0 * start)
    both = np.array([trend, FIRST_SLOPE * np.append(FIRST_EDGE, -start)])
    for _ in range(EDGE_STEPS):
        parts = expit(np.clip(both.astype(np.float32) @ z, -CERTAIN, CERTAIN))
        chance = np.minimum(parts[0] * parts[1], COMMONEST)
        slopes = ((1 - parts)[:, None] * z).reshape(both.size, -1)  # of the log of the chance
        information = (slopes * (chance / (1 - chance))) @ slopes.T + DAMPING * np.eye(both.size)
        score = slopes @ ((taken - chance) / (1 - chance))
        step = np.linalg.solve(information, score).reshape(both.shape)
        both += step / max(1.0, np.linalg.norm(step) / (STRIDE * np.linalg.norm(both)))
    return -max(both[:, 1:], key=np.linalg.norm)


def _surprise(along: np.ndarray, taken: np.ndarray) -> float:
    """How unlikely it is, in nats, that no row past the last one with the action shows it.

    The action's chance there is the lesser of two: its rate in as many rows just short of the
    edge, and what the other rows' logistic trend leads to. A fitted direction is a little off, so
    the few nearest rows are partly in the hole, and cannot judge the edge alone.
    """
    past = along > along[taken].max()
    if not past.any():
        return 0.0
    line = np.array([np.ones(len(along)), (along - along.mean()) / along.std()])
    short = line[:, ~past]
    seen = taken[~past]
    beta = np.zeros(2)
    for _ in range(5):  # Newton's steps for the logistic trend
        chance = expit(beta @ short)
        information = (short * chance * (1 - chance)) @ short.T + DAMPING * np.eye(2)
        beta += np.linalg.solve(information, short @ (seen - chance))
    near = seen[np.argsort(-short[1], kind="stable")[1 : 1 + past.sum()]].sum() / past.sum()
    return float(-np.log1p(-np.minimum(expit(beta @ line[:, past]), min(near, COMMONEST))).sum())


def _straightened(x: np.ndarray, quantiles: dict[int, np.ndarray]) -> np.ndarray:
    """x with normal scores in place of some columns. Like logarithms, they make a ratio a sum."""
    x = x.copy() if quantiles else x
    for column, knots in quantiles.items():
        x[:, column] = np.interp(x[:, column], knots, NORMAL_SCORES)
    return x


def _skewed(x: np.ndarray) -> dict[int, np.ndarray]:
    """The quantiles of each skewed column that is an amount."""
    centred = x - x.mean(axis=0)
    squares = centred * centred
    lean = np.abs(np.mean(squares * centred, axis=0)) > SKEWED * squares.mean(axis=0) ** 1.5
    found = {int(j): np.quantile(x[:, j], ndtr(NORMAL_SCORES)) for j in np.flatnonzero(lean)}
    return {j: knots for j, knots in found.items() if 2 * len(np.unique(knots)) > len(knots)}


@dataclass(frozen=True)
class HalfSpace:
    """The contexts with x · `normal` > `bound`.

    The columns that have `quantiles` are first replaced by their normal scores. `column` is the one
    that counts most.
    """

    quantiles: dict[int, np.ndarray]
    normal: np.ndarray
    bound: float
    column: int

    @classmethod
    def fit(cls, x: np.ndarray, taken: np.ndarray, clustering: float) -> HalfSpace | None:
        """The half-space whose lack of the action is least likely, if any is beyond chance."""
        best = None
        most = -np.inf
        skewed = _skewed(x)
        for quantiles in [{}, skewed] if skewed else [{}]:
            z = _straightened(x, quantiles)
            for normal in _edge_normals(z, taken):
                along = z @ normal
                surprise = _surprise(along, taken) / clustering
                if surprise > max(most, LEAST_SURPRISE + COLUMN_COST * np.count_nonzero(normal)):
                    last = along[taken].max()
                    column = np.argmax(np.abs(normal) * z.std(axis=0))
                    bound = float(last + along[along > last].min()) / 2
                    best = cls(quantiles, normal, bound, int(column))
                    most = surprise
        return best

    def contains(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the contexts x (n, d) lie in it."""
        return _straightened(x, self.quantiles) @ self.normal > self.bound


@dataclass(frozen=True)
class Holes:
    """The contexts in which one action is barred: a violation of positivity.

    A hole is a leaf of the `tree` that never shows the action and ends at a sharp edge; `leaves`
    marks those. Where the action only grows rare, the rows next to an empty leaf seldom show it
    either, and that is no hole. A rule on a sum or a ratio of columns leaves no box empty, so the
    `half_space` is a hole too. Both read the `searched` columns, and `column` is the one to name.
    """

    tree: DecisionTreeClassifier
    searched: np.ndarray
    leaves: np.ndarray
    column: int
    half_space: HalfSpace | None

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        taken: np.ndarray,
        seed: int,
        clustering: float = 1.0,
        opposite: Holes | None = None,
    ) -> Holes:
        """The holes of the action that the (n,) mask `taken` marks, in contexts x (n, d).

        `clustering` is how many rows one choice of action is worth. Of two actions, the `opposite`
        one's tree serves both.
        """
        if opposite:
            searched = opposite.searched
            tree = opposite.tree
        else:
            searched = telling_columns(x[:TRAINING_ROWS], taken[:TRAINING_ROWS, None])
            tree = DecisionTreeClassifier(**TREE, random_state=seed)
            tree.fit(x[:TRAINING_ROWS, searched], taken[:TRAINING_ROWS])
        face_cost = np.log(CUTS * x.shape[1])
        x = _narrowed(x, searched)
        boxes = _empty_boxes(tree, x, taken, face_cost=face_cost, clustering=clustering)
        half_space = HalfSpace.fit(
            x[:TRAINING_ROWS], taken[:TRAINING_ROWS].astype(bool), clustering
        )

        column = 0
        if boxes:
            column = list(boxes.values())[-1]  # that of the largest
        elif half_space:
            column = half_space.column
        is_hole = np.isin(np.arange(tree.tree_.node_count), list(boxes))
        return cls(
            tree, searched, leaves=is_hole, column=int(searched[column]), half_space=half_space
        )

    def contain(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the encoded contexts x (n, d) lie in a hole."""
        x = _narrowed(x, self.searched)
        past = self.half_space.contains(x) if self.half_space else np.zeros(len(x), dtype=bool)
        return past | self.leaves[self.tree.apply(x)] if self.leaves.any() else past
