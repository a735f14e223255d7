"""What makes a region without an action a hole: it is beyond chance."""

from __future__ import annotations

import numpy as np
from scipy.special import expit

from cme.compute.ridge import Ridge

TRAINING_ROWS = 6_000  # a hole of 2% then holds over 100
BIN_EDGES = np.array([-np.inf, -1, -0.45, 0, 0.45, 1, np.inf])  # even, if x is standard normal
COMMONEST = 0.999  # keeps the surprise finite
LEAST_SURPRISE = 7
"""A hole's lack of the action is this unlikely, in nats, after paying to search its faces."""
TERM_COST = 3.5
"""In nats. Each free coefficient can leave out about a row, and it can also crowd the edge with
rows that show the action."""
DAMPING = 0.01  # in rows, since a sharp edge's slope has no limit
NEAR = 15  # rows with the action, by which its rate just beyond an edge is judged
PROMISE = 0.5  # a guess with this share of the surprise that a hole needs is worth fitting


def row_surprise(rate: float | np.ndarray, clustering: float) -> np.ndarray:
    """−log(1 − rate) / clustering: how unlikely it is, in nats, that one row lacks the action."""
    return np.asarray(-np.log1p(-np.minimum(rate, COMMONEST)) / clustering)


def least_surprise(n_terms: int) -> float:
    """The surprise that makes a hole of a region whose edges were fitted with so many terms."""
    return LEAST_SURPRISE + TERM_COST * n_terms


def linear_residuals(centred: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(n,): what a linear trend in the `centred` contexts (n, d) leaves of the mask `taken`."""
    residuals = taken - taken.mean()
    slopes = Ridge.factor(centred.T @ centred, 1.0).solve(centred.T @ residuals)
    return np.asarray(residuals - centred @ slopes)


def logistic_trend(terms: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(k,): the logistic regression of the mask `taken` on the (k, n) `terms`."""
    beta = np.zeros(len(terms))
    for _ in range(5):  # Newton's steps
        chance = expit(beta @ terms)
        information = (terms * chance * (1 - chance)) @ terms.T + DAMPING * np.eye(len(terms))
        beta += np.linalg.solve(information, terms @ (taken - chance))
    return beta


def pair_errors(x: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(d, d): by how many standard errors the action strays from a linear trend, on the grid of
    each pair of columns of the standardised x (n, d).

    For residuals r, a pair's χ² sums (Σ r)² / size over its cells. With B the indicators of every
    column's bins, Bᵀ diag(r) B holds all of those sums.
    """
    n, d = x.shape
    residuals = linear_residuals(x - x.mean(axis=0), taken)
    n_bins = len(BIN_EDGES) - 1
    above = np.ascontiguousarray(x.T)[:, None] > BIN_EDGES[:, None]
    bins = (above[:, :-1] ^ above[:, 1:]).reshape(-1, n).astype(np.float32)
    sums = (bins * residuals.astype(np.float32)) @ bins.T
    sizes = bins @ bins.T
    chi2 = (sums**2 / np.maximum(sizes, 1)).reshape(d, n_bins, d, n_bins).sum(axis=(1, 3))
    n_cells = (sizes > 0).reshape(d, n_bins, d, n_bins).sum(axis=(1, 3))
    errors = (chi2 / residuals.var() - n_cells) / np.sqrt(2 * n_cells)
    np.fill_diagonal(errors, -np.inf)
    return np.asarray(errors)
