"""Every hole of one action: the boxes, half-space, balls and band in which it is barred."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from cme.features.screening import coarsened, telling_columns
from cme.nuisance.holes.balls import Balls
from cme.nuisance.holes.band import EmptyBand
from cme.nuisance.holes.boxes import empty_boxes
from cme.nuisance.holes.evidence import TRAINING_ROWS, pair_errors
from cme.nuisance.holes.half_space import HalfSpace

TREE = {"criterion": "entropy", "max_depth": 6, "min_samples_leaf": 10}  # rules are short
CUTS = 20  # different thresholds a column, for the cost of searching a face


def _narrowed(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Some sorted columns of x, with no copy if they are all of them."""
    return x if len(columns) == x.shape[1] else x[:, columns]


@dataclass(frozen=True)
class Holes:
    """The contexts in which one action is barred: a violation of positivity.

    A hole is a leaf of the `tree` that never shows the action and ends at a sharp edge; `leaves`
    marks those. Where the action only grows rare, the rows next to an empty leaf seldom show it
    either, and that is no hole. A rule on a sum or a ratio of columns leaves no box empty, so the
    `half_space` is a hole too. `balls` fill one of any other shape, unless it is as thin as a
    `band`. All read the `searched` columns, and `column` is the one to name.
    """

    tree: DecisionTreeClassifier
    searched: np.ndarray
    leaves: np.ndarray
    column: int
    half_space: HalfSpace | None
    balls: Balls | None
    band: EmptyBand | None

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
            tree.fit(coarsened(x[:TRAINING_ROWS, searched]), taken[:TRAINING_ROWS])
        face_cost = np.log(CUTS * x.shape[1])
        x = _narrowed(x, searched)
        boxes = empty_boxes(tree, x, taken, face_cost=face_cost, clustering=clustering)
        x = x[:TRAINING_ROWS]
        taken = taken[:TRAINING_ROWS].astype(bool)
        half_space = HalfSpace.fit(x, taken, clustering)
        balls = band = None
        if x.shape[1] > 1 and 0 < taken.mean() < 1:
            errors = pair_errors(x, taken)
            balls = Balls.fit(x, taken, pair_errors=errors, clustering=clustering)
            band = EmptyBand.fit(x, taken, pair_errors=errors, clustering=clustering)

        column = 0
        if boxes:
            column = list(boxes.values())[-1]  # that of the largest
        elif half_space:
            column = half_space.column
        elif curved := balls or band:
            column = curved.columns[0]
        is_hole = np.isin(np.arange(tree.tree_.node_count), list(boxes))
        return cls(
            tree,
            searched,
            leaves=is_hole,
            column=int(searched[column]),
            half_space=half_space,
            balls=balls,
            band=band,
        )

    def contain(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the encoded contexts x (n, d) lie in a hole."""
        x = _narrowed(x, self.searched)
        inside = np.zeros(len(x), dtype=bool)
        for shape in filter(None, [self.half_space, self.balls, self.band]):
            inside |= shape.contains(x)
        return inside | self.leaves[self.tree.apply(x)] if self.leaves.any() else inside
