"""Regression trees as plain arrays, which can be stored and read back without pickle."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.data.disclosure import FEWEST_ROWS, rounded_splits
from cme.storage import storable

TREE_ROWS = 10_000  # the most that a sum of trees is fitted to
BOOSTING_ROWS = 3_000
"""Each round reads at most this many rows, and at most half; more would cost time for little."""
SMALLEST_LEAF = FEWEST_ROWS  # a smaller leaf would follow, and give away, single outcomes


@storable("regression tree")
@dataclass(frozen=True, eq=False)
class RegressionTree:
    """Node i leads to `children[i, 1]` if x[column] > threshold. A leaf leads to itself."""

    depth: int
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, y: np.ndarray, depth: int, leaf: int, seed: int, **more: float
    ) -> RegressionTree:
        """A tree for y, (n,) or (n, K), with `leaf` rows or more in a leaf.

        `more` goes to scikit-learn.
        """
        from sklearn import config_context
        from sklearn.tree import DecisionTreeRegressor

        model = DecisionTreeRegressor(
            max_depth=depth, min_samples_leaf=leaf, random_state=seed, **more
        )
        with config_context(skip_parameter_validation=True):  # checks outlast a small tree's fit
            nodes = model.fit(np.asfortranarray(x, np.float32), y, check_input=False).tree_
        children = np.column_stack([nodes.children_left, nodes.children_right])
        return cls(
            depth=nodes.max_depth,
            columns=np.maximum(nodes.feature, 0),
            thresholds=rounded_splits(x, columns=nodes.feature, thresholds=nodes.threshold),
            children=np.where(children < 0, np.arange(len(children))[:, None], children),
            values=(nodes.value[:, :, 0] * (children[:, :1] < 0)).astype(np.float32),
        )

    def leaves(self, x: np.ndarray) -> np.ndarray:
        """(n,): the node at which each row ends."""
        cells = x.ravel()
        row_starts = np.arange(len(x)) * x.shape[1]
        nodes = np.zeros(len(x), dtype=np.intp)
        for _ in range(self.depth):
            is_above = cells.take(row_starts + self.columns.take(nodes)) > self.thresholds.take(
                nodes
            )
            nodes = self.children.take(2 * nodes + is_above)
        return nodes

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.values.take(self.leaves(x), axis=0)

    def times(self, factor: float | np.ndarray) -> RegressionTree:
        return replace(self, values=(self.values * factor).astype(np.float32))


@dataclass(frozen=True)
class Boosting:
    """Least-squares boosting of all the columns of a table at once."""

    rounds: int
    depth: int
    rate: float

    def fit(self, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> list[RegressionTree]:
        """Trees whose sum predicts the (n, K) table y. Each is fitted to a sample's residuals."""
        trees: list[RegressionTree] = []
        residuals = y.copy()
        size = min(len(x) // 2, BOOSTING_ROWS)
        leaf = max(SMALLEST_LEAF, size // 50)
        rounds = self.rounds if size >= 2 * leaf else 0
        for seed in rng.integers(2**31, size=rounds).tolist():
            rows = rng.choice(len(x), size, replace=False)
            tree = RegressionTree.fit(
                x=x[rows],
                y=residuals[rows],
                depth=self.depth,
                leaf=leaf,
                seed=seed,
                max_features=0.5,
            )
            trees.append(tree.times(self.rate))
            residuals -= trees[-1](x)
        return trees
