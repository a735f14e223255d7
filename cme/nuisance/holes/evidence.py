"""What makes a region without an action a hole: it is beyond chance, and has a sharp edge."""

from __future__ import annotations

import numpy as np

TRAINING_ROWS = 6_000  # a hole of 2% then holds over 100
COMMONEST = 0.999  # keeps the surprise finite
LEAST_SURPRISE = 7
"""A hole's lack of the action is this unlikely, in nats, after paying to search its faces."""
NEAR, SHARP = 15, 10
"""An edge is sharp if, of the nearest rows beyond it that should show the action `NEAR` times,
`SHARP` do."""


def row_surprise(rate: float, clustering: float) -> float:
    """−log(1 − rate) / clustering: how unlikely it is, in nats, that one row lacks the action."""
    return float(-np.log1p(-min(rate, COMMONEST)) / clustering)


def is_sharp(distances: np.ndarray, taken: np.ndarray, rate: float, clustering: float) -> bool:
    """Whether the rows just outside a hole, at these `distances`, show the action about as often as
    its overall `rate` says. The mask `taken` marks those that do."""
    nearest = np.argsort(distances, kind="stable")[1 : 1 + int(clustering * NEAR / rate)]
    return bool(taken[nearest].sum() >= clustering * SHARP)
