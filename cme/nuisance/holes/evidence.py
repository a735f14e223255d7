"""What makes a region without an action a hole: it is beyond chance, and has a sharp edge."""

from __future__ import annotations

import numpy as np

from cme.compute.ridge import Ridge

TRAINING_ROWS = 6_000  # a hole of 2% then holds over 100
BIN_EDGES = np.array([-1.0, -0.45, 0.0, 0.45, 1.0])  # in standard deviations: six even bins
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


def pair_errors(x: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(d, d): by how many standard errors the action strays from a linear trend, on the grid of
    each pair of columns of the standardised x (n, d).

    For residuals r, a pair's χ² sums (Σ r)² / size over its cells. With B the indicators of every
    column's bins, Bᵀ diag(r) B holds all of those sums.
    """
    n, d = x.shape
    centred = x - x.mean(axis=0)
    residuals = taken - taken.mean()
    residuals -= centred @ Ridge.factor(centred.T @ centred, 1.0).solve(centred.T @ residuals)
    n_bins = len(BIN_EDGES) + 1
    bins = np.eye(n_bins, dtype=np.float32)[BIN_EDGES.searchsorted(x)].reshape(n, -1)
    sums = (bins.T * residuals.astype(np.float32)) @ bins
    sizes = bins.T @ bins
    chi2 = (sums**2 / np.maximum(sizes, 1)).reshape(d, n_bins, d, n_bins).sum(axis=(1, 3))
    n_cells = (sizes > 0).reshape(d, n_bins, d, n_bins).sum(axis=(1, 3))
    errors = (chi2 / residuals.var() - n_cells) / np.sqrt(2 * n_cells)
    np.fill_diagonal(errors, -np.inf)
    return np.asarray(errors)
