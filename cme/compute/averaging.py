"""Bayesian model averaging over regressions that differ in one added column, or in a prior."""

from __future__ import annotations

from typing import NamedTuple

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
    base = _BasePosteriors.of(information[:k, :k], signal[:k], variances=variances)
    added = _AddedColumns.of(base, information, signal, variance=added_variance)

    # There are V × (1 + c) models: each prior with no added column, and then with each in turn.
    twice_log_odds = added.twice_log_factors + 2 * np.log(odds)
    twice_log_odds = np.pad(twice_log_odds, [(0, 0), (1, 0)])
    chances = softmax((base.twice_log_evidence[:, None] + twice_log_odds) / 2)  # (V, 1 + c)
    moves = np.pad(added.means[:, :, None] * added.directions, [(0, 0), (1, 0), (0, 0)])
    base_means = np.pad(base.means, [(0, 0), (0, c)])
    means = (base_means[:, None] + moves).reshape(-1, k + c)  # a row for each model
    mean = chances.ravel() @ means

    # The law of total covariance. Within a model, an added column adds d dᵀ / precision.
    of_base = np.tensordot(chances.sum(axis=1), base.covariances, axes=1)
    roots = np.sqrt(chances[:, 1:] / added.precisions)[:, :, None] * added.directions
    roots = roots.reshape(-1, k + c)
    within = roots.T @ roots + np.pad(of_base, (0, c))
    between = ((means - mean).T * chances.ravel()) @ (means - mean)
    return mean, within + between


class _BasePosteriors(NamedTuple):
    """The posterior of the first k coefficients under each of V priors, with no added column.

    For information A, signal b and a diagonal prior covariance D, up to a constant:

        Σ = (A + D⁻¹)⁻¹,    μ = Σ b,    2 log evidence = μᵀb + log |Σ| − log |D|
    """

    means: np.ndarray  # (V, k)
    covariances: np.ndarray  # (V, k, k)
    twice_log_evidence: np.ndarray  # (V,)

    @classmethod
    def of(
        cls, information: np.ndarray, signal: np.ndarray, *, variances: np.ndarray
    ) -> _BasePosteriors:
        covariances = np.linalg.inv(information + np.eye(len(signal)) / variances[:, None])
        means = covariances @ signal
        log_determinants = np.linalg.slogdet(covariances).logabsdet
        twice_log_evidence = means @ signal + log_determinants - np.log(variances).sum(axis=1)
        return cls(means, covariances, twice_log_evidence)


class _AddedColumns(NamedTuple):
    """The posterior of each added column's coefficient, under each of the V priors.

    Let the column have information a with the first k and α with itself, signal β and prior
    variance v. With Σ and μ from `_BasePosteriors`, inversion by blocks gives

        precision p = α − aᵀΣa + 1 / v,    mean m = (β − aᵀμ) / p,
        2 log Bayes factor = m² p − log(p v)

    All k + c coefficients then move by m d. The direction d is 1 at the column itself, and −Σa at
    the first k.
    """

    means: np.ndarray  # (V, c)
    precisions: np.ndarray  # (V, c)
    twice_log_factors: np.ndarray  # (V, c)
    directions: np.ndarray  # (V, c, k + c)

    @classmethod
    def of(
        cls, base: _BasePosteriors, information: np.ndarray, signal: np.ndarray, *, variance: float
    ) -> _AddedColumns:
        n_priors, k = base.means.shape
        across = information[:k, k:]
        regressions = base.covariances @ across  # Σa, (V, k, c)
        explained = np.sum(across * regressions, axis=1)
        precisions = information.diagonal()[k:] - explained + 1 / variance
        means = (signal[k:] - base.means @ across) / precisions
        own = np.tile(np.eye(across.shape[1]), (n_priors, 1, 1))
        return cls(
            means=means,
            precisions=precisions,
            twice_log_factors=means**2 * precisions - np.log(precisions * variance),
            directions=np.concatenate([-regressions, own], axis=1).mT,
        )
