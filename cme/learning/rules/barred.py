"""Where the log has no example of a discrete action, in a form that holds no logged row."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.learning.rules.basis import Basis
from cme.learning.rules.forest import SMALLEST_LEAF, RegressionTree
from cme.nuisance.holes import LEAST_SURPRISE
from cme.nuisance.support import Support
from cme.storage import storable

WIDE_TAIL = 0.05
"""The rows that rank below every example of an action are barred from it if they are this large a
share. Every confounded log has a thin tail of them, where the model is still a fair guide."""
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


def find_regions(support: Support) -> dict[int, Region]:
    """The region of each action that is barred anywhere: its holes, and any wide empty tail."""
    x, count = support.x, support.space.n_cells
    tails = np.any(support.expected < support.floors(0.0)[:, None, :], axis=0)
    share = tails.mean(axis=0)
    examples = np.bincount(support.action, minlength=count)
    tails &= (share == 1) | ((share > WIDE_TAIL) & (share * examples > LEAST_SURPRISE))
    usual = support.expected[1].argmax(axis=1)  # the likeliest logged action is never barred
    directions = Basis.linear().regress(x, support.space.indicators(support.action))[1:].T.copy()
    regions = {}
    for action, direction in enumerate(directions):
        barred = tails[:, action] & (usual != action) | support.holes(action).contain(x)
        if barred.any():
            regions[action] = Region.fit(x, barred, direction, support.seed)
    return regions


def barred_table(regions: dict[int, Region], x: np.ndarray, n_actions: int) -> np.ndarray:
    """(n, K): which actions are barred for each row."""
    table = np.zeros((len(x), n_actions), dtype=bool)
    for action, region in regions.items():
        table[:, action] = region.contains(x)
    return table
