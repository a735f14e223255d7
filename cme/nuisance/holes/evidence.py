"""What makes a region without an action a hole: it is beyond chance."""

from __future__ import annotations

import numpy as np
from scipy.special import expit

TRAINING_ROWS = 6_000  # a hole of 2% then holds over 100
COMMONEST = 0.999  # keeps the surprise finite
LEAST_SURPRISE = 7
"""A hole's lack of the action is this unlikely, in nats, after paying to search its faces."""
TERM_COST = 3.5
"""In nats. Each free coefficient can leave out about a row, and it can also crowd the edge with
rows that show the action."""
DAMPING = 0.01  # in rows, since a sharp edge's slope has no limit
NEAR = 15  # rows with the action, by which its rate just beyond an edge is judged
PROMISE = 0.5  # a guess with this share of the surprise that a hole needs is worth fitting


def row_surprise(rate: float | np.ndarray, clustering: float = 1.0) -> np.ndarray:
    """−log(1 − rate) / clustering: how unlikely it is, in nats, that one row lacks the action."""
    return np.asarray(-np.log1p(-np.minimum(rate, COMMONEST)) / clustering)


def least_surprise(n_terms: int) -> float:
    """The surprise that makes a hole of a region whose edges were fitted with so many terms."""
    return LEAST_SURPRISE + TERM_COST * n_terms


def logistic_trend(terms: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(k,): the logistic regression of the mask `taken` on the (k, n) `terms`."""
    beta = np.zeros(len(terms))
    for _ in range(5):  # Newton's steps
        chance = expit(beta @ terms)
        information = (terms * chance * (1 - chance)) @ terms.T + DAMPING * np.eye(len(terms))
        beta += np.linalg.solve(information, terms @ (taken - chance))
    return beta
