"""A Bayesian ridge in which each group of features has a prior variance of its own.

The variances are those of greatest posterior density, by the marginal likelihood (MacKay, 1992).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from cme.compute.cholesky import Cholesky

KIND_STD, TERM_STD = 2.5, 2.0  # priors: of a kind's log variance, and of a term's around it
LOG_VARIANCE = (-12.0, 12.0)  # beyond these a term is absent, or free
STEPS = 12  # of Fisher scoring, at most
LARGEST_FALL = 2.0  # of a log variance in one step
SETTLED = 0.05  # nats: the search ends when a step promises less
TINY = 1e-7  # of a sum of squares, so that an exact fit or a flat term divides by no zero


@dataclass(frozen=True)
class Posterior:
    """The normal posterior of r coefficients.

    Attributes:
        scales: (r,) prior standard deviations, in units of the noise's. D = diag(scales).
        standardised: (r,) the posterior mean of the coefficients of ΦD.
        inverse: (r, r) S = (DΦᵀΦD + I)⁻¹.
        noise: σ², the variance of a row's residual.
    """

    scales: np.ndarray
    standardised: np.ndarray
    inverse: np.ndarray
    noise: float

    @property
    def coefficients(self) -> np.ndarray:
        """(r,): the posterior mean of the coefficients of Φ."""
        return self.scales * self.standardised

    @property
    def covariance(self) -> np.ndarray:
        """(r, r): their posterior covariance, σ² DSD."""
        return self.noise * self.inverse * np.outer(self.scales, self.scales)


@dataclass(frozen=True)
class MarginalLikelihood:
    """The marginal likelihood of a Bayesian ridge, as a function of its prior variances.

    It needs only centred sums: `gram` is ΦᵀΦ, `cross` is Φᵀy, and `square` is yᵀy. The features lie
    in terms of the given `sizes`, and the terms are of some `kinds`. A term's variance, over the
    noise's, is

        prior_sizes[kind] · exp(log[kind] + log[term]) / (the trace of its kind's Gram matrix)

    A vector of `logs` holds one for each kind, and then one for each term.
    """

    gram: np.ndarray
    cross: np.ndarray
    square: float
    n_rows: float
    sizes: np.ndarray
    kinds: np.ndarray
    prior_sizes: np.ndarray

    def maximise(self, first_logs: np.ndarray) -> Posterior:
        """The posterior at the likeliest variances, by Fisher scoring from the kinds' `first_logs`.

        Scoring a variance v gives a step s in units of v, so its logarithm rises by log(1 + s). A
        fall may pass v itself, so there the logarithm moves by s.
        """
        logs = np.append(first_logs, np.zeros(len(self.sizes)))
        for _ in range(STEPS):
            fit = self.solve(logs)
            score, information = self.score(logs, fit)
            step = lapack.dposv(information, score)[1]
            if score @ step < 2 * SETTLED:
                break
            move = np.log1p(np.maximum(step, 0)) + np.clip(step, -LARGEST_FALL, 0)
            logs = np.clip(logs + move, *LOG_VARIANCE)
        return fit

    @cached_property
    def _units(self) -> np.ndarray:
        """(r,): each feature's variance, over the noise's, when its two logs are 0."""
        kinds = np.repeat(self.kinds, self.sizes)
        traces = np.bincount(kinds, np.diag(self.gram), len(self.prior_sizes))
        return (self.prior_sizes / np.maximum(traces, TINY * self.n_rows))[kinds]

    @cached_property
    def _members(self) -> np.ndarray:
        """(r, logs): 1 where a feature is of that kind, or of that term."""
        by_term = np.hstack([np.eye(len(self.prior_sizes))[self.kinds], np.eye(len(self.sizes))])
        return np.repeat(by_term, self.sizes, axis=0)

    @cached_property
    def _precisions(self) -> np.ndarray:
        """Of the normal priors on the logs."""
        return np.repeat([KIND_STD, TERM_STD], [len(self.prior_sizes), len(self.sizes)]) ** -2

    def solve(self, logs: np.ndarray) -> Posterior:
        """The posterior at given log variances."""
        scales = np.sqrt(self._units * np.exp(self._members @ logs))
        scaled_gram = self.gram * np.outer(scales, scales)
        inverse = Cholesky(scaled_gram, ridge=1.0, overwrite=True).inverse()
        cross = scales * self.cross
        mean = inverse @ cross
        residual_square = max(self.square - cross @ mean, TINY * self.square)
        return Posterior(scales, mean, inverse, noise=residual_square / self.n_rows)

    def score(self, logs: np.ndarray, fit: Posterior) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of the log posterior at `logs`, whose `fit` is given, and its information.

        With P = I − S and the standardised mean μ, the log variances of features j and k have

            scoreⱼ = ½ (μⱼ² / σ² − Pⱼⱼ),    informationⱼₖ = ½ Pⱼₖ²
        """
        members, determined = self._members, np.eye(len(self.gram)) - fit.inverse
        score = 0.5 * (fit.standardised**2 / fit.noise - determined.diagonal()) @ members
        information = 0.5 * members.T @ determined**2 @ members
        return score - self._precisions * logs, information + np.diag(self._precisions)


def sparse_fit(
    columns: np.ndarray, y: np.ndarray, *, free: np.ndarray, design_effect: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of the (n, k) `columns`, each with a prior variance of its own, and those of
    the (n, f) `free` columns, which are not penalised.

    The rows are worth n / `design_effect` independent ones.
    """
    n_rows = len(y) / design_effect
    both = np.vstack([columns.T, y])
    on_free = np.linalg.lstsq(free.T @ free, (both @ free).T)[0]
    both -= on_free.T @ free.T
    sums, count = both @ both.T, columns.shape[1]
    sizes = np.sqrt(np.diag(sums) / n_rows)
    sizes = np.where(sizes > 0, sizes, 1.0)
    sums = sums / np.outer(sizes, sizes)
    posterior = MarginalLikelihood(
        gram=sums[:-1, :-1],
        cross=sums[:-1, -1],
        square=n_rows,
        n_rows=n_rows,
        sizes=np.ones(count, int),
        kinds=np.zeros(count, int),
        prior_sizes=np.array([n_rows]),
    ).maximise(first_logs=np.zeros(1))
    coefficients = posterior.coefficients * sizes[-1] / sizes[:-1]
    return coefficients, on_free[:, -1] - on_free[:, :-1] @ coefficients
