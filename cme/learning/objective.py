"""What the learner maximises: the corrected outcome model, kept to where the log has support."""

from __future__ import annotations

import numpy as np

from cme.estimation.gradient import residual_fit
from cme.estimation.model import OutcomeModel
from cme.linalg.backend import to_host

FIRMNESS = 30.0
"""A learner chases noise that an average would cancel, so its correction gets a firmer ridge."""
MARGIN = 0.005
"""The share of the logged doses or slates, the least plausible, that a policy keeps clear of."""
PENALTY = 3.0
"""The cost of an unsupported action, in standard deviations of the outcome."""


class Objective:
    """Q(x, a) on the rows of the model's support sample, standardised, and greater when better.

    `caution` subtracts that many standard errors of the kernel's prediction.
    """

    def __init__(self, model: OutcomeModel, caution: float) -> None:
        self.model, self.support, self.caution = model, model.support, caution
        self.sign = 1.0 if model.settings.greater_is_better else -1.0
        self.floors, self.folds = self.support.floors(MARGIN), model.folds[self.support.rows]
        residuals = model.residuals / model.scale
        self.gamma = to_host(residual_fit(model, np.ones(len(residuals)), residuals, FIRMNESS)[0])
        self.coefficients = to_host(model.coefficients)[..., 0]
        if caution:
            ridge = model.penalties[int(model.space.n_cells > 1)][model.ridge.blocks]
            precision = to_host(model.ridge.gram).sum(axis=0) + np.diag(ridge)
            self.covariance = np.linalg.inv(precision) * residuals.var()

    def parts(self, rows: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one encoded action a row, all of one cell: the held-out prediction, and Q."""
        model, x, folds = self.model, self.support.x[rows], self.folds[rows]
        cell = model.space.cells(action)[0]
        phi = model.reader.features.on_host(x, model.space.vectors(action))
        kernel = (phi @ self.coefficients[:, cell].T)[np.arange(len(rows)), folds]
        predicted = model.blend[0] * model.link(kernel)
        if model.regressor:
            predicted += model.blend[1] * model.regressor.predict(x, action, folds)
        q = self.sign * (predicted + phi @ self.gamma[cell])
        if self.caution:
            q -= self.caution * np.sqrt(np.sum(phi @ self.covariance[cell] * phi, axis=1))
        return predicted, q

    def of_draws(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Q at (n, S, d) action vectors, less the penalty where they are unsupported."""
        n, count = vectors.shape[:2]
        q = self.parts(np.repeat(rows, count), vectors.reshape(n * count, -1))[1].reshape(n, count)
        scores = self.support.scores(self.support.expected[:, rows], vectors)
        return q - PENALTY * np.any(scores < self.floors[:, :, None], axis=0)
