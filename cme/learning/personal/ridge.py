"""A kernel ridge on the effect, whose penalties are set by the evidence.

Each line, curve and product of two columns has a variance of its own, so the few that matter
stand out. A Gaussian kernel, stretched along the columns that a first fit found, adds the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from cme.compute.blocks import InMemory, one_blas_thread
from cme.compute.design import Design, together
from cme.compute.products import Featurizer
from cme.compute.ridge import Ridge
from cme.features.adaptive import GaussianFeatures
from cme.learning.personal.contrast import PairRows

LINES, CURVES, PRODUCTS, KERNEL = KINDS = range(4)
KNOTS, KNOT_GAP = np.linspace(-2, 2, 6), 0.8  # coarser than the outcome's: effects are fainter
MOST_CURVES, MULTIPLIED, RANK = 20, 10, 80  # with the lines, under 350 features
LEAST_RELEVANCE = 0.03  # of the mean, so that a column that acts only with another is still seen
KIND_SPREAD, TERM_SPREAD = 2.5, 2.0
"""Prior standard deviations of log variances: of a kind of term around the sampling variance of
the average effect, which is the least that a log can tell from none; of a term around its kind."""
PRODUCT_PRIOR = 0.1  # of the other kinds' variance: among so many products, some fit by chance
PRODUCT_START = 6.0  # a log variance: from near their prior, the search misses a real product
LOG_VARIANCE = (-12.0, 12.0)  # beyond these a term is absent, or free
SEARCH = {"maxiter": 25, "gtol": 0.03, "ftol": 0.0}  # the evidence is flat near its top
TINY = 1e-7  # of a sum of squares, so that an exact fit or a flat term divides by no zero
SHAPE_ROWS = 2_000  # enough to see which columns are continuous, and how much each term varies


@dataclass(frozen=True)
class Terms:
    """Features of the columns `used`: a constant, lines, curves of those that are `curved`,
    products of the first few in pairs, and the Gaussian kernel."""

    used: np.ndarray
    curved: np.ndarray
    smooth: GaussianFeatures | None = None

    @property
    def pairs(self) -> tuple[np.ndarray, ...]:
        return np.triu_indices(min(len(self.used), MULTIPLIED), 1)

    @property
    def sizes(self) -> np.ndarray:
        """How many features each term has."""
        return np.array([1, len(KNOTS), 1, self.smooth.basis.rank if self.smooth else 0])[
            self.kinds
        ]

    @property
    def kinds(self) -> np.ndarray:
        return np.repeat(
            KINDS, [len(self.used), len(self.curved), len(self.pairs[0]), self.smooth is not None]
        )

    @property
    def width(self) -> int:
        return 1 + int(self.sizes.sum())

    def __call__(self, x: np.ndarray, v: np.ndarray | None = None) -> np.ndarray:
        x = x[:, self.used]
        curves = np.exp(-0.5 * ((x[:, self.curved, None] - KNOTS) / KNOT_GAP) ** 2)
        left, right = (np.clip(x[:, each], KNOTS[0], KNOTS[-1]) for each in self.pairs)
        parts = [np.ones((len(x), 1)), x, curves.reshape(len(x), -1), left * right]
        return np.hstack([*parts, self.smooth(x)] if self.smooth else parts)


@dataclass(frozen=True)
class EffectRidge:
    """The posterior of the effect, up to a constant: `covariance` is that of `coefficients`."""

    terms: Terms
    coefficients: np.ndarray
    covariance: np.ndarray

    @classmethod
    def fit(cls, contrast: PairRows, used: np.ndarray, seed: int) -> EffectRidge:
        """`used` lists the features to fit on, the most promising first."""
        head = contrast.x[:SHAPE_ROWS]
        distinct = np.array([len(np.unique(head[:, j])) for j in used])
        terms = Terms(used, np.flatnonzero(distinct > len(KNOTS))[:MOST_CURVES])
        additive = cls._posterior(contrast, terms)

        alone = np.append(np.arange(len(used)), terms.curved)
        owners = np.array([np.repeat(np.append(alone, each), terms.sizes) for each in terms.pairs])
        parts = terms(head)[:, 1:] * additive.coefficients
        spread = np.array(
            [parts[:, np.any(owners == j, axis=0)].sum(axis=1).std() for j in range(len(used))]
        )
        relevance = spread / (spread.mean() or 1.0) + LEAST_RELEVANCE
        smooth = GaussianFeatures.fit(head[:, used], relevance, RANK, np.random.default_rng(seed))
        return cls._posterior(contrast, replace(terms, smooth=smooth))

    @classmethod
    def _posterior(cls, contrast: PairRows, terms: Terms) -> EffectRidge:
        weights, z = contrast.precisions(), contrast.centred(contrast.pseudo_outcome)
        design = Design(InMemory(contrast.x), Featurizer(terms), keep=False)
        gram, cross = design.gram(weights), design.cross((weights * z)[:, None])
        together("Fitting personal effects", gram, cross)
        totals = gram.value[0]
        centred = (gram.value - np.outer(totals, totals) / totals[0])[1:, 1:]
        evidence = _Evidence(terms, centred, cross.value[1:, 0], weights @ z**2, totals[0])
        start = np.append(np.ones(len(KINDS)), np.zeros(len(terms.sizes)))
        start[PRODUCTS] = PRODUCT_START
        with one_blas_thread():
            bounds = [LOG_VARIANCE] * len(start)
            best = minimize(evidence.cost, start, jac=True, bounds=bounds, options=SEARCH).x
            fit = evidence.solve(best)
        covariance = fit.noise * fit.inverse * np.outer(fit.scales, fit.scales)
        return cls(terms, fit.scales * fit.standardised, covariance)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.terms(x)[:, 1:] @ self.coefficients

    def variance(self, x: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Of the effect at x, less that of a population whose mean features are `centre`."""
        gaps = (self.terms(x) - centre)[:, 1:]
        return np.maximum(np.vecdot(gaps @ self.covariance, gaps), 0)


@dataclass(frozen=True)
class _Posterior:
    """The ridge on features multiplied by `scales`, where the prior is the identity."""

    scales: np.ndarray
    standardised: np.ndarray
    inverse: np.ndarray
    noise: float
    half_log_determinant: float


@dataclass(frozen=True)
class _Evidence:
    """The marginal likelihood from centred sums, as a function of log variances: one for each
    kind of term, and then each term's departure from its kind's."""

    terms: Terms
    gram: np.ndarray
    cross: np.ndarray
    square: float
    n_rows: float

    def solve(self, logs: np.ndarray) -> _Posterior:
        kinds, sizes = self.terms.kinds, self.terms.sizes
        traces = np.bincount(np.repeat(kinds, sizes), np.diag(self.gram))
        traces = np.maximum(traces, TINY * self.n_rows)
        variances = np.exp(logs[kinds] + logs[len(KINDS) :]) / traces[kinds]
        variances[kinds == PRODUCTS] *= PRODUCT_PRIOR
        scales = np.repeat(np.sqrt(variances), sizes)
        ridge = Ridge.factor(self.gram * np.outer(scales, scales), 1.0)
        inverse, right = ridge.solve(np.eye(len(scales))), scales * self.cross
        solved, (factor,) = inverse @ right, ridge.factors
        assert factor is not None
        left = max(self.square - right @ solved, TINY * self.square)
        half_log_determinant = np.log(np.diag(factor.lower)).sum()
        return _Posterior(scales, solved, inverse, left / self.n_rows, half_log_determinant)

    def cost(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior, and its gradient (MacKay 1992)."""
        fit, kinds, sizes = self.solve(logs), self.terms.kinds, self.terms.sizes
        slopes = 0.5 * (1 - np.diag(fit.inverse) - fit.standardised**2 / fit.noise)
        by_term = np.add.reduceat(slopes, np.cumsum(sizes) - sizes)
        precision = np.repeat([KIND_SPREAD, TERM_SPREAD], [len(KINDS), len(sizes)]) ** -2
        misfit = self.n_rows * np.log(fit.noise * self.n_rows / self.square)
        value = 0.5 * (misfit + precision @ logs**2) + fit.half_log_determinant
        return value, np.append(np.bincount(kinds, by_term, len(KINDS)), by_term) + precision * logs
