"""Two quick models of the logger, a linear one and a forest, which rank how plausible an action is.

Only the order of their predictions is used, and never the values as probabilities.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor

from cme.compute.backend import Backend
from cme.compute.blocks import groups_of, map_blocks
from cme.compute.ridge import Ridge
from cme.features.screening import telling_columns

FEWEST_TRAINING_ROWS, MOST_TRAINING_ROWS = 500, 3_000  # a ranking settles early
TRAINING_LABELS = 100_000  # between those, it bounds rows × labels
# Few trees: the forest must only tell the thinnest regions from the rest. Random cuts need no sort,
# and follow a smooth tail further out than the best cuts do.
TREES, TREE = 8, {"max_depth": 10, "min_samples_leaf": 10}


@dataclass(frozen=True)
class _Fit:
    """Regressions of m labels on x: a linear one, and a forest on the `searched` columns."""

    slopes: np.ndarray
    intercepts: np.ndarray
    forest: list[ExtraTreeRegressor]
    searched: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, labels: np.ndarray, seed: int) -> _Fit:
        """Both fits, to contexts x (n, d) and their (n, m) `labels`."""
        centre = x.mean(axis=0)
        centred = x - centre
        slopes = Ridge.factor(centred.T @ centred, penalty=1.0).solve(centred.T @ labels)
        intercepts = labels.mean(axis=0) - centre @ slopes
        searched = telling_columns(x, labels)
        # Grown one by one: scikit-learn's own forest spends as long on its checks as on such trees.
        seeds = np.random.RandomState(seed).randint(2**31 - 1, size=TREES).tolist()
        forest = [ExtraTreeRegressor(**TREE, random_state=each) for each in seeds]
        narrow = np.asfortranarray(x[:, searched], np.float32)
        with config_context(skip_parameter_validation=True):
            for tree in forest:
                tree.fit(narrow, labels, check_input=False)
        return cls(slopes, intercepts, forest=forest, searched=searched)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(2, n, m): the linear predictions, and the forest's."""
        narrow = np.ascontiguousarray(x[:, self.searched], np.float32)
        votes = sum(tree.predict(narrow, check_input=False) for tree in self.forest)
        linear = x @ self.slopes + self.intercepts
        return np.array([linear, np.reshape(votes, linear.shape) / len(self.forest)])


@dataclass(frozen=True)
class Rankers:
    """The two models, cross-fitted: `fits[h]` never saw the rows of half h."""

    fits: list[_Fit]

    @classmethod
    def fit(cls, x: np.ndarray, labels: np.ndarray, *, halves: np.ndarray, seed: int) -> Rankers:
        """For contexts x (n, d) in random order, with (n, m) `labels` and a half, 0 or 1, each."""
        size = np.clip(TRAINING_LABELS // labels.shape[1], FEWEST_TRAINING_ROWS, MOST_TRAINING_ROWS)

        def without(half: int) -> _Fit:
            rows = np.flatnonzero(halves != half)[:size]
            if not len(rows):
                rows = np.arange(len(x))
            return _Fit.of(x[rows], labels[rows], seed)

        return cls(list(map_blocks(without, (0, 1), Backend())))

    def __call__(self, x: np.ndarray, halves: np.ndarray) -> np.ndarray:
        """(2, n, m): the labels that each model expects, by the fit without each row's half."""
        expected = np.empty((2, len(x), len(self.fits[0].intercepts)), np.float32)
        for half, rows in groups_of(halves):
            expected[:, rows] = self.fits[half](x[rows])
        expected[1] += 1e-3 * expected[0]  # the line breaks the forest's ties
        return expected

    @cached_property
    def importances(self) -> np.ndarray:
        """(d,): how much the forests rely on each column."""
        total = np.zeros(len(self.fits[0].slopes))
        for fit in self.fits:
            total[fit.searched] += sum(tree.feature_importances_ for tree in fit.forest)
        return total
