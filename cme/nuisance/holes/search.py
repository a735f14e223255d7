"""Every hole of one action: the boxes and the bands in which it is barred."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from cme.features.screening import coarsened, telling_columns
from cme.nuisance.holes.balls import ball_guesses, corner_balls
from cme.nuisance.holes.band import EmptyBand
from cme.nuisance.holes.boxes import empty_boxes
from cme.nuisance.holes.evidence import TRAINING_ROWS
from cme.nuisance.holes.pursuit import straight_guesses
from cme.nuisance.holes.screen import Screen
from cme.nuisance.holes.stripes import stripe_guesses

TREE = {"criterion": "entropy", "max_depth": 6, "min_samples_leaf": 10}  # rules are short
CUTS = 20  # different thresholds a column, for the cost of searching a face
FILLED_SHARE = 0.02  # smaller holes raise no alarm, and filling those of chance could start one


def _narrowed(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Some sorted columns of x, with no copy if they are all of them."""
    return x if len(columns) == x.shape[1] else x[:, columns]


def _training_rows(taken: np.ndarray) -> np.ndarray:
    """The numbers of the rows to search: the first `TRAINING_ROWS`.

    A rare action's holes show as plainly in far fewer, if half of them have the action. So a long
    log gives a case-control sample. That multiplies the odds by a constant, and moves no hole.
    """
    if len(taken) < 2 * TRAINING_ROWS:
        return np.arange(min(len(taken), TRAINING_ROWS))
    half = int(2 * TRAINING_ROWS * max(taken.var(), 0.1))  # rarer still, it gains from these
    return np.union1d(np.flatnonzero(taken)[:half], np.flatnonzero(~taken)[:half])


def _empty_bands(
    x: np.ndarray, taken: np.ndarray, *, screen: Screen, clustering: float, seeks_curves: bool
) -> list[EmptyBand]:
    """The holes of x (n, d) to which the three kinds of guess lead, or only the straight kind."""
    curved = (ball_guesses, stripe_guesses) if seeks_curves else ()
    fitted = [
        EmptyBand.fit(x, taken, guess, clustering)
        for guesses in (straight_guesses, *curved)
        for guess in guesses(x, taken, screen=screen, clustering=clustering)
    ]
    return [band for band in fitted if band is not None]


def _covered(
    x: np.ndarray, tree: DecisionTreeClassifier, leaves: np.ndarray, bands: list[EmptyBand]
) -> np.ndarray:
    """(n,): which rows of x lie in one of the tree's marked `leaves`, or of the `bands`."""
    inside = np.zeros(len(x), dtype=bool)
    for band in bands:
        inside |= band.contains(x)
    return inside | leaves[tree.apply(x)] if leaves.any() else inside


@dataclass(frozen=True)
class Holes:
    """The contexts in which one action is barred: a violation of positivity.

    A hole is a leaf of the `tree` that never shows the action and ends at a sharp edge; `leaves`
    marks those. Where the action only grows rare, the rows next to an empty leaf seldom show it
    either, and that is no hole. A slanted or a curved edge leaves no box empty, so the `bands` are
    holes too, and the last of those are balls that fill the corners. All read the `searched`
    columns, and `column` is the one to name. The `screen` of those columns is None if no band was
    sought.
    """

    tree: DecisionTreeClassifier
    searched: np.ndarray
    leaves: np.ndarray
    column: int
    bands: list[EmptyBand]
    screen: Screen | None

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        taken: np.ndarray,
        seed: int,
        clustering: float = 1.0,
        opposite: Holes | None = None,
        *,
        seeks_curves: bool = True,
    ) -> Holes:
        """The holes of the action that the (n,) mask `taken` marks, in contexts x (n, d).

        `clustering` is how many rows one choice of action is worth. Of two actions, the `opposite`
        one's tree and screen serve both. Unless it `seeks_curves`, all the edges are straight.
        """
        taken = taken.astype(bool)
        rows = _training_rows(taken)
        if opposite:
            searched = opposite.searched
            tree = opposite.tree
        else:
            searched = telling_columns(x[rows], taken[rows, None])
            tree = DecisionTreeClassifier(**TREE, random_state=seed)
            tree.fit(coarsened(x[rows][:, searched]), taken[rows])
        face_cost = np.log(CUTS * x.shape[1])
        x = _narrowed(x, searched)
        boxes = empty_boxes(tree, x, taken, face_cost=face_cost, clustering=clustering)
        is_hole = np.isin(np.arange(tree.tree_.node_count), list(boxes))
        x, taken = np.asfortranarray(x[rows]), taken[rows]
        screen = None
        bands: list[EmptyBand] = []
        if x.shape[1] > 1 and 0 < taken.mean() < 1:
            screen = opposite.screen if opposite and opposite.screen else Screen.of(x, taken)
            bands = _empty_bands(
                x, taken, screen=screen, clustering=clustering, seeks_curves=seeks_curves
            )
            covered = _covered(x, tree, is_hole, bands)
            if seeks_curves and covered.mean() > FILLED_SHARE:
                bands += corner_balls(
                    x, taken, covered=covered, screen=screen, clustering=clustering
                )

        columns = [*reversed(boxes.values()), *(band.column for band in bands), 0]  # boxes first
        return cls(
            tree,
            searched,
            leaves=is_hole,
            column=int(searched[columns[0]]),
            bands=bands,
            screen=screen,
        )

    def contain(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the encoded contexts x (n, d) lie in a hole."""
        return _covered(_narrowed(x, self.searched), self.tree, self.leaves, self.bands)

    def apart(self) -> list[Holes]:
        """The boxes together, if there are any, and then each band by itself."""
        boxes = [replace(self, bands=[])] if self.leaves.any() else []
        no_leaves = np.zeros_like(self.leaves)
        return boxes + [
            replace(self, leaves=no_leaves, bands=[band], column=int(self.searched[band.column]))
            for band in self.bands
        ]
