"""The doubt that comes from taking a slate's pooling to be right about the order of its items."""

from __future__ import annotations

import numpy as np

from cme.actions.slate import TEST_ROWS
from cme.actions.targets import Vectors
from cme.checks.items import TARGET_ROWS, usable_rows
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question

SPANNED = 1e-8  # of a pooled feature's variance: with less left, the model's vector holds it all


def order_bias(outcome: OutcomeRegression, question: Question, weights: np.ndarray) -> np.ndarray:
    """A vector whose norm is the bias to allow for. It is linear in the target, so that what two
    answers share cancels.

    Let u be what the model's vector misses of the features pooled evenly and by position, scaled to
    unit covariance. Let g be its mean under the target less its mean under the `weights`, and β the
    slope of the residuals on it, of which the estimate leaves out gᵀβ. The vector holds gᵀβ, with β
    shrunk to its size beyond chance, and then σ g / √n, whose norm is that term's standard error.
    """
    log = outcome.data.log
    target, population_weights = question.sampled(TARGET_ROWS)
    assert isinstance(target, Vectors) and log.contents is not None
    rows = usable_rows(outcome, n_columns=log.action.shape[1])
    vectors, pooled = log.action[rows], log.contents.pooled[rows]
    to_missed = _missed_directions(vectors, pooled)
    missed = np.hstack([vectors, pooled]) @ to_missed
    n, n_directions = missed.shape
    if target.contents is None or not n_directions:  # the logged slates themselves, or no order
        return np.zeros(1 + n_directions)

    wanted = np.hstack([target.average(target.actions), target.contents.pooled]) @ to_missed
    gaps = population_weights @ wanted / (population_weights.sum() or 1.0)
    gaps -= weights[rows] @ missed / (weights[rows].sum() or 1.0)
    residuals = outcome.residuals[rows]
    slopes = (residuals - residuals.mean()) @ missed / n
    noise = residuals.var() / n
    real_share = max(1 - n_directions * noise / (slopes @ slopes or np.inf), 0)
    return np.append(real_share**0.5 * (gaps @ slopes), noise**0.5 * gaps)


def _missed_directions(vectors: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """The matrix that takes [vectors, pooled] to the residuals of `pooled` on `vectors`, with unit
    covariance. Directions in which those do not vary are left out."""
    some = slice(None, None, 1 + len(vectors) // TEST_ROWS)
    known, full = (each[some] - each[some].mean(axis=0) for each in (vectors, pooled))
    deviations = full.std(axis=0)
    scales = 1 / np.where(np.ptp(full, axis=0) > SPANNED * np.abs(pooled[0]), deviations, np.inf)
    slopes = np.linalg.lstsq(known.T @ known, known.T @ full, rcond=SPANNED**1.5)[0]
    left = (full - known @ slopes) * scales
    variances, axes = np.linalg.eigh(left.T @ left / len(left))
    varies = variances > SPANNED
    whitening = scales[:, None] * axes[:, varies] / np.sqrt(variances[varies])
    return np.vstack([-slopes @ whitening, whitening])
