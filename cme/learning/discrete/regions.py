"""Where the log has too few examples of each discrete action for a rule to give it."""

from __future__ import annotations

import numpy as np

from cme.data.disclosure import FEWEST_ROWS
from cme.data.log import Log
from cme.learning.rules.barred import Region
from cme.learning.rules.basis import Basis
from cme.nuisance.holes.evidence import LEAST_SURPRISE
from cme.nuisance.support import Support

WIDE_TAIL = 0.05
"""The rows that rank below every example of an action are barred from it if they are this large a
share. Every confounded log has a thin tail of them, where the model is still a fair guide."""


def find_regions(support: Support, log: Log) -> dict[int, Region]:
    """The region of each action that is barred anywhere: its holes, and any wide empty tail. An
    action of under `FEWEST_ROWS` logged rows is barred everywhere, unless it is the commonest."""
    x, count = support.x, support.space.n_cells
    tails = np.any(support.expected < support.floors(0.0)[:, None, :], axis=0)
    share = tails.mean(axis=0)
    examples = np.bincount(support.action, minlength=count)
    tails &= (share == 1) | ((share > WIDE_TAIL) & (share * examples > LEAST_SURPRISE))
    logged = np.bincount(log.action, log.weights > 0, count)
    is_rare = logged < min(FEWEST_ROWS, logged.max())
    usual = np.where(is_rare, -np.inf, support.expected[1]).argmax(axis=1)  # is never barred
    directions = Basis.linear().regress(x, support.space.indicators(support.action))[1:].T.copy()
    regions = {}
    for action, direction in enumerate(directions):
        barred = tails[:, action] & (usual != action) | support.holes(action).contain(x)
        if is_rare[action]:
            regions[action] = Region.fit(x, np.ones(len(x), dtype=bool))
        elif barred.any():
            regions[action] = Region.fit(x, barred, direction, support.seed)
    return regions
