"""Bayesian model averaging over regressions that differ in one added column, or in a prior."""

from __future__ import annotations

import numpy as np
from scipy.special import softmax


def averaged_posterior(
    information: np.ndarray,
    signal: np.ndarray,
    *,
    variances: np.ndarray,
    added_variance: float,
    odds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of k + c coefficients h, with the log likelihood

        hᵀ signal − ½ hᵀ information h

    Every model has the first k, with any one row of the (V, k) prior `variances`. It may add one of
    the other c, which has those (c,) prior `odds` against adding none.
    """
    k, c = variances.shape[1], len(odds)
    across = information[:k, k:]
    covariances = np.linalg.inv(information[:k, :k] + np.eye(k) / variances[:, None])  # (V, k, k)
    alone = covariances @ signal[:k]
    evidence = alone @ signal[:k] + np.linalg.slogdet(covariances)[1] - np.log(variances).sum(1)

    # An added column moves h along a direction: its own 1, less its regression on the first k.
    regressions = covariances @ across
    precisions = information.diagonal()[k:] - np.sum(across * regressions, 1) + 1 / added_variance
    steps = (signal[k:] - alone @ across) / precisions  # (V, c)
    gains = steps**2 * precisions - np.log(precisions * added_variance) + 2 * np.log(odds)
    chances = softmax((evidence[:, None] + np.pad(gains, [(0, 0), (1, 0)])) / 2)  # (V, 1 + c)
    directions = np.hstack([-regressions, np.tile(np.eye(c), (len(variances), 1, 1))]).mT

    # The covariance within the models, and then between them.
    moves = np.pad(steps[:, :, None] * directions, [(0, 0), (1, 0), (0, 0)])
    means = np.vstack(np.pad(alone, [(0, 0), (0, c)])[:, None] + moves)
    mean = chances.ravel() @ means
    spreads = np.vstack(np.sqrt(chances[:, 1:] / precisions)[:, :, None] * directions)
    within = spreads.T @ spreads + np.pad(np.tensordot(chances.sum(1), covariances, 1), (0, c))
    return mean, within + (means - mean).T * chances.ravel() @ (means - mean)
