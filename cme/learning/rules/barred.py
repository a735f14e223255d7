"""Where the log has no example of a discrete action, in a form that holds no logged row."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.learning.rules.forest import SMALLEST_LEAF, RegressionTree
from cme.storage import storable

DEPTH = 6  # that of the trees in which holes are found


@storable("region")
@dataclass(frozen=True, eq=False)
class Region:
    """A set of contexts, as a tree on [x, x @ direction].

    `direction` is that along which the logging policy favours the action.
    """

    direction: np.ndarray
    tree: RegressionTree

    @classmethod
    def fit(
        cls, x: np.ndarray, inside: np.ndarray, direction: np.ndarray | None = None, seed: int = 0
    ) -> Region:
        """The region that copies the (n,) mask `inside` on contexts x."""
        direction = np.zeros(x.shape[1]) if direction is None else direction
        columns = np.column_stack([x, x @ direction])
        return cls(
            direction,
            RegressionTree.fit(x=columns, y=inside, depth=DEPTH, leaf=SMALLEST_LEAF, seed=seed),
        )

    def contains(self, x: np.ndarray) -> np.ndarray:
        return self.tree(np.column_stack([x, x @ self.direction]))[:, 0] > 0.5

    @property
    def features(self) -> np.ndarray:
        """The positions of the columns of x on which `contains` depends."""
        splits = self.tree.children[:, 0] != np.arange(len(self.tree.children))
        used = np.isin(np.arange(len(self.direction) + 1), self.tree.columns[splits])
        return np.flatnonzero(used[:-1] | (used[-1] & (self.direction != 0)))

    def on(self, kept: np.ndarray) -> Region:
        """The same region for x[:, kept], where `kept` is sorted and holds all the `features`."""
        columns = np.searchsorted(kept, self.tree.columns)
        return Region(self.direction[kept], replace(self.tree, columns=columns))


def barred_table(regions: dict[int, Region], x: np.ndarray, n_actions: int) -> np.ndarray:
    """(n, K): which actions are barred for each row."""
    table = np.zeros((len(x), n_actions), dtype=bool)
    for action, region in regions.items():
        table[:, action] = region.contains(x)
    return table
