"""Which discrete actions a log shows where, in a form that can be stored.

`Support` holds logged rows, and fits a tree for each action. Episodes ask about every action at
every state, and their policy is handed out. So this is one tree for all actions, and holds no row.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from cme.compute.ridge import Ridge
from cme.data.disclosure import rounded_splits
from cme.features.screening import coarsened
from cme.storage import storable

TRAINING_ROWS = 6_000
LEAVES = 64  # enough for a protocol's rules, and quick
LEAF_ROWS = 20  # at least
SLANTED_ACTIONS = 32  # with more actions, none gets a direction of its own to split along
EXPECTED = 10  # an action is missed only in a region that should show it this often
STRAYS = 0.01  # of those expected: rows that the tree did not see fall just inside its edges
FEW_ROWS = 5  # an action with fewer rows has no support anywhere


@storable("episode regions")
@dataclass(frozen=True, eq=False)
class Regions:
    """A decision tree of the K logged actions.

    It splits on [x, x @ slants], for x the encoded `columns`; `slants` holds the actions' linear
    predictors. `children`, `feature` and `threshold` are as in scikit-learn's trees, and `counts`
    (nodes, K) holds each leaf's rows of each action.
    """

    columns: np.ndarray
    slants: np.ndarray
    children: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    counts: np.ndarray

    @classmethod
    def fit(
        cls, states: np.ndarray, action: np.ndarray, n_actions: int, *, columns: np.ndarray
    ) -> Regions:
        """The tree for rows in random order. Only the `columns` of the encoded `states` are
        read."""
        rows = np.arange(min(len(states), TRAINING_ROWS))
        x = states[rows][:, columns].astype(float)
        n_slants = n_actions if n_actions <= SLANTED_ACTIONS else 0
        taken = action[rows, None] == np.arange(n_slants)
        slants = Ridge.factor(x.T @ x, 1.0).solve(x.T) @ (taken - taken.mean(axis=0))
        inputs = np.hstack([x, x @ slants])
        # In bits a row: what the best of many splits gains by chance.
        chance = (n_actions / 2 + np.log(LEAF_ROWS * inputs.shape[1])) / len(rows) / np.log(2)
        tree = DecisionTreeClassifier(
            criterion="entropy",
            max_leaf_nodes=LEAVES,
            min_samples_leaf=LEAF_ROWS,
            min_impurity_decrease=chance,
            random_state=0,
        ).fit(coarsened(inputs), action[rows])
        nodes = tree.tree_
        counts = np.zeros((tree.tree_.node_count, n_actions))
        children = np.column_stack([nodes.children_left, nodes.children_right])
        thresholds = rounded_splits(inputs, columns=nodes.feature, thresholds=nodes.threshold)
        regions = cls(
            columns,
            slants,
            children=children,
            feature=nodes.feature.copy(),
            threshold=thresholds,
            counts=counts,
        )
        np.add.at(counts, (regions.leaves(states), action), 1)
        return replace(regions, counts=counts)

    def leaves(self, x: np.ndarray) -> np.ndarray:
        """The number of each row's leaf, (n,)."""
        x = x[:, self.columns]
        inputs = np.hstack([x, x @ self.slants.astype(x.dtype)])
        node = np.zeros(len(x), int)
        while len(rows := np.flatnonzero(self.children[node, 0] >= 0)):
            right = inputs[rows, self.feature[node[rows]]] > self.threshold[node[rows]]
            node[rows] = self.children[node[rows], right.astype(int)]
        return node

    def shares(self, x: np.ndarray) -> np.ndarray:
        """(n, K): how often each action was taken in each row's region, with one more of each."""
        return ((self.counts + 1) / np.sum(self.counts + 1, axis=1, keepdims=True))[self.leaves(x)]

    def supported(self, x: np.ndarray) -> np.ndarray:
        """Which actions the log shows in each row's region, (n, K). The commonest always is."""
        counts = self.counts
        totals = self.counts.sum(axis=0)
        expected = np.outer(counts.sum(axis=1), totals / totals.sum())
        missed = (expected >= EXPECTED) & (counts <= STRAYS * expected) | (totals < FEW_ROWS)
        return (~missed | (counts == counts.max(axis=1, keepdims=True)))[self.leaves(x)]
