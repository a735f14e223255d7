"""A guess at the logger's propensities for discrete actions, from the sums already at hand.

Ridge regressions of the actions' indicators give scores, and the guess is a softmax of them mixed
with even exploration. It only sets where the weights start: they are balanced afterwards.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from cme.estimation.ridge import Ridge, by_key
from cme.estimation.scan import Block
from cme.linalg.backend import Array, double, exp_in_place, like, namespace, to_host

_SHARPEST = 60.0
_ODDS_OF_EXPLORING = (-4.0, 3.0)
"""On a log scale. The least exploration, 1.8%, bounds the starting weights."""


def _scores(coefficients: Array, folds: np.ndarray, phi: Array) -> Array:
    return by_key(folds, lambda fold, rows: rows @ like(coefficients[fold, 0, ...], rows), phi)


@dataclass(frozen=True)
class Behaviour:
    """`coefficients` is (folds, 1, r, actions): for each fold, the fit to the others."""

    coefficients: Array
    sharpness: float
    exploration: float

    @classmethod
    def fit(cls, ridge: Ridge, phi: Array, action: np.ndarray, folds: np.ndarray) -> Behaviour:
        """`ridge` holds the whole log's sums. The other arguments are a sample of its rows."""
        xp = namespace(phi)
        pooled = Ridge(xp.sum(ridge.gram, axis=1, keepdims=True), ridge.blocks)
        # The first feature is the constant 3, so a cell's first row is 3 Φᵀ(its indicator).
        cross = xp.permute_dims(ridge.gram[:, :, 0, :], (0, 2, 1))[:, None, ...] / 3
        n_rows = float(xp.sum(cross[:, :, 0, :])) / 3
        coefficients = pooled.coefficients(cross, pooled.tune(cross, n_rows)[0])
        return cls(coefficients, *_calibrate(to_host(_scores(coefficients, folds, phi)), action))

    def propensities(self, block: Block) -> Array:
        """Of each row's logged action, by the fit that never saw its fold."""
        backend, scores = block.reader.backend, _scores(self.coefficients, block["fold"], block.phi)
        xp = backend.xp
        odds = exp_in_place(self.sharpness * (scores - xp.max(scores, axis=1, keepdims=True)))
        taken = xp.take_along_axis(odds, backend.put(block.cells[:, None], "int64"), axis=1)
        greedy = double(taken[:, 0] / xp.sum(odds, axis=1))
        return (1 - self.exploration) * greedy + self.exploration / scores.shape[1]


def _calibrate(scores: np.ndarray, action: np.ndarray) -> tuple[float, float]:
    """The likeliest sharpness and share of exploration."""
    rows, even = np.arange(len(action)), 1 / scores.shape[1]

    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        greedy, share = softmax(parameters[0] * scores, axis=1), expit(parameters[1])
        taken, lead = greedy[rows, action], scores[rows, action] - np.sum(greedy * scores, axis=1)
        chance = (1 - share) * taken + share * even
        slopes = (1 - share) * np.array([taken * lead, share * (even - taken)]) / chance
        return -np.log(chance).sum(), -slopes.sum(axis=1)

    bounds = [(0, _SHARPEST), _ODDS_OF_EXPLORING]
    sharpness, odds = minimize(cost, [4.0, -2.0], jac=True, bounds=bounds, tol=1e-12).x
    return float(sharpness), float(expit(odds))
