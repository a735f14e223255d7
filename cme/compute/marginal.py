"""A Bayesian ridge in which each group of features has a prior variance of its own.

The variances are those of greatest posterior density, by the marginal likelihood (MacKay, 1992).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from cme.compute.backend import Cholesky

KIND_SPREAD, TERM_SPREAD = 2.5, 2.0  # of a kind's log variance, and of a term's around its kind's
LOG_VARIANCE = (-12.0, 12.0)  # beyond these a term is absent, or free
SEARCH = {"maxiter": 25, "gtol": 0.03, "ftol": 0.0}  # the likelihood is flat near its top
TINY = 1e-7  # of a sum of squares, so that an exact fit or a flat term divides by no zero


@dataclass(frozen=True)
class Posterior:
    """On features multiplied by `scales`, the prior variance is that of the `noise`. There the mean
    is `standardised`, and the covariance is noise × `inverse`."""

    scales: np.ndarray
    standardised: np.ndarray
    inverse: np.ndarray
    noise: float
    half_log_determinant: float

    @property
    def coefficients(self) -> np.ndarray:
        return self.scales * self.standardised

    @property
    def covariance(self) -> np.ndarray:
        return self.noise * self.inverse * np.outer(self.scales, self.scales)


@dataclass(frozen=True)
class MarginalLikelihood:
    """From centred sums: `gram` is ΦᵀΦ, `cross` is Φᵀy, and `square` is yᵀy.

    The features lie in terms of the given `sizes`, and the terms are of some `kinds`. A term's
    variance, over the noise's, is

        prior_sizes[kind] · exp(log[kind] + log[term]) / (the trace of its kind's Gram matrix)
    """

    gram: np.ndarray
    cross: np.ndarray
    square: float
    n_rows: float
    sizes: np.ndarray
    kinds: np.ndarray
    prior_sizes: np.ndarray

    def maximise(self, first_logs: np.ndarray) -> Posterior:
        """The search starts from `first_logs` for the kinds."""
        start = np.append(first_logs, np.zeros(len(self.sizes)))
        bounds = [LOG_VARIANCE] * len(start)
        return self.solve(minimize(self.cost, start, jac=True, bounds=bounds, options=SEARCH).x)

    def solve(self, logs: np.ndarray) -> Posterior:
        """`logs` has an entry for each kind, and then one for each term."""
        kinds, n_kinds = self.kinds, len(self.prior_sizes)
        traces = np.bincount(np.repeat(kinds, self.sizes), np.diag(self.gram), n_kinds)
        units = self.prior_sizes / np.maximum(traces, TINY * self.n_rows)
        scales = np.repeat(np.sqrt(units[kinds] * np.exp(logs[kinds] + logs[n_kinds:])), self.sizes)
        lower = Cholesky(self.gram * np.outer(scales, scales), 1.0).lower
        inverse = np.tril(lapack.dpotri(lower, lower=True)[0])
        inverse += np.tril(inverse, -1).T
        solved = inverse @ (right := scales * self.cross)
        left = max(self.square - right @ solved, TINY * self.square)
        return Posterior(scales, solved, inverse, left / self.n_rows, np.log(np.diag(lower)).sum())

    def cost(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior of `logs`, and its gradient."""
        fit, n_kinds = self.solve(logs), len(self.prior_sizes)
        slopes = 0.5 * (1 - np.diag(fit.inverse) - fit.standardised**2 / fit.noise)
        by_term = np.add.reduceat(slopes, np.cumsum(self.sizes) - self.sizes)
        precision = np.repeat([KIND_SPREAD, TERM_SPREAD], [n_kinds, len(self.sizes)]) ** -2
        misfit = self.n_rows * np.log(fit.noise * self.n_rows / self.square)
        value = 0.5 * (misfit + precision @ logs**2) + fit.half_log_determinant
        gradient = np.append(np.bincount(self.kinds, by_term, n_kinds), by_term)
        return value, gradient + precision * logs
