"""A Bayesian ridge in which each group of features has a prior variance of its own.

The variances are those of greatest posterior density, by the marginal likelihood (MacKay, 1992).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from cme.compute.cholesky import Cholesky

KIND_STD, TERM_STD = 2.5, 2.0  # priors: of a kind's log variance, and of a term's around it
LOG_VARIANCE = (-12.0, 12.0)  # beyond these a term is absent, or free
SEARCH = {"maxiter": 25, "gtol": 0.03, "ftol": 0.0}  # the likelihood is flat near its top
TINY = 1e-7  # of a sum of squares, so that an exact fit or a flat term divides by no zero


@dataclass(frozen=True)
class Posterior:
    """The normal posterior of r coefficients.

    Attributes:
        scales: (r,) prior standard deviations, in units of the noise's. D = diag(scales).
        standardised: (r,) the posterior mean of the coefficients of ΦD.
        root: (r, r) a matrix R with RᵀR = (DΦᵀΦD + I)⁻¹.
        noise: σ², the variance of a row's residual.
        half_log_determinant: ½ log det(DΦᵀΦD + I).
    """

    scales: np.ndarray
    standardised: np.ndarray
    root: np.ndarray
    noise: float
    half_log_determinant: float

    @property
    def coefficients(self) -> np.ndarray:
        """(r,): the posterior mean of the coefficients of Φ."""
        return self.scales * self.standardised

    @property
    def covariance(self) -> np.ndarray:
        """(r, r): their posterior covariance, σ² D (DΦᵀΦD + I)⁻¹ D."""
        return self.noise * (self.root.T @ self.root) * np.outer(self.scales, self.scales)


@dataclass(frozen=True)
class MarginalLikelihood:
    """The marginal likelihood of a Bayesian ridge, as a function of its prior variances.

    It needs only centred sums: `gram` is ΦᵀΦ, `cross` is Φᵀy, and `square` is yᵀy. The features lie
    in terms of the given `sizes`, and the terms are of some `kinds`. A term's variance, over the
    noise's, is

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
        """The posterior at the likeliest variances. `first_logs` are the kinds' starting values."""
        start = np.append(first_logs, np.zeros(len(self.sizes)))
        bounds = [LOG_VARIANCE] * len(start)
        best = minimize(self.cost, start, jac=True, bounds=bounds, options=SEARCH)
        return self.solve(best.x)

    @cached_property
    def _units(self) -> np.ndarray:
        """Each term's variance, over the noise's, when its two logs are 0."""
        feature_kinds = np.repeat(self.kinds, self.sizes)
        traces = np.bincount(feature_kinds, np.diag(self.gram), len(self.prior_sizes))
        return (self.prior_sizes / np.maximum(traces, TINY * self.n_rows))[self.kinds]

    def solve(self, logs: np.ndarray) -> Posterior:
        """The posterior at given log variances: one for each kind, and then one for each term."""
        variances = self._units * np.exp(logs[self.kinds] + logs[len(self.prior_sizes) :])
        scales = np.repeat(np.sqrt(variances), self.sizes)

        factor = Cholesky(self.gram * np.outer(scales, scales), ridge=1.0)
        root = np.tril(lapack.dtrtri(factor.lower, lower=True)[0])
        cross = scales * self.cross
        mean = (root @ cross) @ root
        residual_square = max(self.square - cross @ mean, TINY * self.square)
        return Posterior(
            scales=scales,
            standardised=mean,
            root=root,
            noise=residual_square / self.n_rows,
            half_log_determinant=np.log(np.diag(factor.lower)).sum(),
        )

    def cost(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior of `logs`, up to a constant, and its gradient.

        cost = ½ n log σ² + ½ log det(DΦᵀΦD + I) + ½ Σ (log / its prior standard deviation)²
        """
        fit = self.solve(logs)
        n_kinds = len(self.prior_sizes)
        variances = np.einsum("ij,ij->j", fit.root, fit.root)
        slopes = 0.5 * (1 - variances - fit.standardised**2 / fit.noise)
        by_term = np.add.reduceat(slopes, np.cumsum(self.sizes) - self.sizes)
        precision = np.repeat([KIND_STD, TERM_STD], [n_kinds, len(self.sizes)]) ** -2
        misfit = self.n_rows * np.log(fit.noise * self.n_rows / self.square)
        value = 0.5 * (misfit + precision @ logs**2) + fit.half_log_determinant
        by_kind = np.bincount(self.kinds, weights=by_term, minlength=n_kinds)
        return value, np.append(by_kind, by_term) + precision * logs
