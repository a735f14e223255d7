"""What a dose or a slate is worth: the corrected outcome model, where the log has support."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.crossfit import SHARED
from cme.features.adaptive import Geometry
from cme.features.learned import LearnedFeatures
from cme.learning.gradients.gradient import residual_fit
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.support import Support

RESIDUAL_PENALTY = 30.0  # in rows: a learner chases noise that an average would cancel
MARGIN = 0.005  # the share of the logged doses or slates, the least plausible, to keep clear of
UNSUPPORTED_COST = 3.0  # in standard deviations of the outcome: more than any likely gain


@dataclass(frozen=True, eq=False)
class Objective:
    """Q(x, a) on the `rows` of the support's sample, in standard units, and greater when better.

        Q = sign · (the model + φᵀgamma) − caution · √(φᵀ covariance φ)

    `folds` holds those rows' folds, and `cumulated` the running sum of their weights. `floors` are
    the least plausibilities of a supported action.
    """

    nuisances: Nuisances
    support: Support
    rows: np.ndarray
    folds: np.ndarray
    cumulated: np.ndarray
    sign: float
    floors: np.ndarray
    gamma: np.ndarray
    caution: float
    covariance: np.ndarray | None

    @classmethod
    def fit(cls, nuisances: Nuisances, caution: float) -> Objective:
        """Fits the residuals' correction and, with `caution`, the coefficients' covariance."""
        outcome, support, covariance = nuisances.outcome, nuisances.support, None
        residuals = outcome.residuals / outcome.scale
        gamma, _ = residual_fit(outcome, np.ones(len(residuals)), residuals, RESIDUAL_PENALTY)
        if caution:
            ridge = outcome.penalties[SHARED][outcome.cross_fit.blocks]
            precision = outcome.cross_fit.gram.sum(axis=0)[0] + np.diag(ridge)
            covariance = np.linalg.inv(precision) * residuals.var()
        rows = nuisances.log.sample[: support.size]
        return cls(
            nuisances=nuisances,
            support=support,
            rows=rows,
            folds=nuisances.data.folds.codes[rows],
            cumulated=np.cumsum(nuisances.log.weights[rows]),
            sign=1 if nuisances.settings.greater_is_better else -1,
            floors=support.floors(MARGIN),
            gamma=gamma[0, :, 0],
            caution=caution,
            covariance=covariance,
        )

    @property
    def scale(self) -> float:
        """The outcome's standard unit."""
        return self.nuisances.outcome.scale

    @property
    def geometry(self) -> Geometry:
        return geometry_of(self.nuisances)

    def batch(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Some of the rows, drawn by their sample weights."""
        return self.cumulated.searchsorted(rng.random(size) * self.cumulated[-1])

    def predicted(self, x: np.ndarray, vectors: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Q at one of (n, d) action vectors for each context, by the fit without its fold."""
        predictor = self.nuisances.outcome.predictor
        phi = predictor.features(x, vectors)
        q = self.sign * (predictor(x, vectors, fold=folds, phi=phi) + phi @ self.gamma)
        if self.covariance is not None:
            q -= self.caution * np.sqrt(np.sum(phi @ self.covariance * phi, axis=1))
        return q

    def is_unsupported(self, rows: np.ndarray | slice, vectors: np.ndarray) -> np.ndarray:
        """(n, S): which of (n, S, d) action vectors the log has almost no example of."""
        scores = self.support.scores(self.support.expected[:, rows], vectors)
        holes = self.support.dose_holes
        in_tail = np.any(scores < self.floors[:, :, None], axis=0)
        return np.asarray(in_tail | holes.lack(vectors, holes.inside[rows]))

    def of_draws(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Q at (n, S, d) action vectors, less a cost where they are unsupported."""
        n, count = vectors.shape[:2]
        each = np.repeat(rows, count)
        q = self.predicted(self.support.x[each], vectors.reshape(n * count, -1), self.folds[each])
        return q.reshape(n, count) - UNSUPPORTED_COST * self.is_unsupported(rows, vectors)


def geometry_of(nuisances: Nuisances) -> Geometry:
    """Which columns, of the context and then of the action, the model found to matter."""
    features = nuisances.outcome.predictor.features
    if isinstance(features, LearnedFeatures):
        return features.geometry
    vectors = nuisances.space.vectors(nuisances.log.action[:1])
    return Geometry.plain(np.ones(nuisances.data.sample_x.shape[1] + vectors.shape[1]))
