"""A kernel ridge on the effect, whose penalties are set by the marginal likelihood.

Each line, curve and product of two columns has a variance of its own, so the few that matter stand
out. So has each term that the learned kernel found to change the effect, and each box that a tree
finds. A Gaussian kernel, stretched along the columns that a first fit found, adds the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.compute.blocks import InMemory, one_blas_thread, row_slices
from cme.compute.design import Design, together
from cme.compute.marginal import MarginalLikelihood
from cme.compute.products import Featurizer
from cme.features.adaptive import GaussianFeatures
from cme.features.terms import Term, Values
from cme.learning.personal.boxes import find_boxes
from cme.learning.personal.contrast import BLOCK_ROWS, PairRows

KINDS = range(5)  # of terms: lines, curves, products, found terms, and the Gaussian kernel
KNOTS, KNOT_GAP = np.linspace(-2, 2, 6), 0.8  # coarser than the outcome's: effects are fainter
MOST_CURVES = 20  # columns that get a curve
MULTIPLIED = 10  # columns whose products in pairs are features
RANK = 80  # of the Gaussian kernel
LEAST_RELEVANCE = 0.03  # of the mean, so that a column that acts only with another is still seen
PRIOR_SIZES = np.array([1.0, 1.0, 0.1, 100.0, 1.0])
"""Of each kind, in units of the average effect's sampling variance, which is the least that a log
can tell from none. Among so many products some fit by chance; a found term has passed a test."""
FIRST_LOGS = np.array([1.0, 1.0, 6.0, 1.0, 1.0])  # from their prior, a real product would be missed
FEWEST_ROWS = 10  # with fewer there is no noise to measure a difference against
SHAPE_ROWS = 2_000  # enough to see which columns are continuous, and how much each term varies


@dataclass(frozen=True)
class EffectFeatures:
    """A constant, and for the columns `used`: lines, curves of those that are `curved`, and
    products of the first few in pairs. Then the `found` terms, and the Gaussian kernel."""

    used: np.ndarray
    curved: np.ndarray
    found: tuple[Term, ...] = ()
    smooth: GaussianFeatures | None = None

    @property
    def pairs(self) -> tuple[np.ndarray, ...]:
        return np.triu_indices(min(len(self.used), MULTIPLIED), 1)

    @cached_property
    def _sizes_by_kind(self) -> list[list[int]]:
        return [
            [1] * len(self.used),
            [len(KNOTS)] * len(self.curved),
            [1] * len(self.pairs[0]),
            [term.width for term in self.found],
            [self.smooth.basis.rank] if self.smooth else [],
        ]

    @property
    def sizes(self) -> np.ndarray:
        """How many features each term has."""
        return np.concatenate(self._sizes_by_kind).astype(int)

    @property
    def kinds(self) -> np.ndarray:
        """Each term's kind, one of `KINDS`."""
        return np.repeat(KINDS, list(map(len, self._sizes_by_kind)))

    @property
    def width(self) -> int:
        return 1 + int(self.sizes.sum())

    @property
    def columns(self) -> list[set[int]]:
        """The columns of x that each term but the kernel reads."""
        used = self.used.tolist()
        pairs = zip(*self.pairs, strict=True)
        return [
            *({j} for j in used),
            *({used[j]} for j in self.curved),
            *({used[i], used[j]} for i, j in pairs),
            *(set(term.columns) for term in self.found),
        ]

    def __call__(self, x: np.ndarray, v: np.ndarray | None = None) -> np.ndarray:
        values, x = Values(x), x[:, self.used]
        curves = np.exp(-0.5 * ((x[:, self.curved, None] - KNOTS) / KNOT_GAP) ** 2)
        left, right = (np.clip(x[:, each], KNOTS[0], KNOTS[-1]) for each in self.pairs)
        parts = [np.ones((len(x), 1)), x, curves.reshape(len(x), -1), left * right]
        parts += [term(values).T for term in self.found]
        return np.hstack([*parts, self.smooth(x)] if self.smooth else parts)


@dataclass(frozen=True)
class EffectRidge:
    """The posterior of the effect, up to a constant: `covariance` is that of `coefficients`."""

    features: EffectFeatures
    coefficients: np.ndarray
    covariance: np.ndarray

    @classmethod
    @one_blas_thread()
    def fit(cls, pair: PairRows, seed: int) -> EffectRidge | None:
        """Fits without the Gaussian kernel, and then with it.

        None, if the rows show nothing to fit.
        """
        if len(pair.rows) < FEWEST_ROWS or not len(used := pair.leading_features()):
            return None
        head = pair.x[:SHAPE_ROWS]
        distinct = np.array([len(np.unique(head[:, j])) for j in used])
        curved = np.flatnonzero(distinct > len(KNOTS))[:MOST_CURVES]
        features = EffectFeatures(used, curved, found=(*pair.modifiers, *find_boxes(pair, used)))

        # A column is as relevant to the Gaussian kernel as its terms' fit varies.
        first = cls._posterior(pair, features)
        starts = np.cumsum(features.sizes) - features.sizes
        parts = np.add.reduceat(features(head)[:, 1:] * first.coefficients, starts, axis=1)
        reads = np.array([[j in columns for j in used] for columns in features.columns])
        sizes = (parts @ reads).std(axis=0)
        relevance = sizes / (sizes.mean() or 1.0) + LEAST_RELEVANCE
        smooth = GaussianFeatures.fit(head[:, used], relevance, RANK, np.random.default_rng(seed))
        return cls._posterior(pair, replace(features, smooth=smooth))

    @classmethod
    def _posterior(cls, pair: PairRows, features: EffectFeatures) -> EffectRidge:
        """The Bayesian ridge of the centred pseudo-outcomes on the centred features."""
        weights = pair.precisions()
        z = pair.centred(pair.pseudo_outcome)
        design = Design(InMemory(pair.x), Featurizer(features), keep=False)
        gram = design.gram(weights)
        cross = design.cross((weights * z)[:, None])
        together("Fitting personal effects", gram, cross)
        whole = gram.value
        posterior = MarginalLikelihood(
            gram=(whole - np.outer(whole[0], whole[0]) / whole[0, 0])[1:, 1:],
            cross=cross.value[1:, 0],
            square=weights @ z**2,
            n_rows=whole[0, 0],
            sizes=features.sizes,
            kinds=features.kinds,
            prior_sizes=PRIOR_SIZES,
        ).maximise(first_logs=FIRST_LOGS)
        return cls(features, posterior.coefficients, posterior.covariance)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The posterior mean of the effect at x, (n,), up to a constant."""
        blocks = row_slices(len(x), BLOCK_ROWS)
        return np.concatenate(
            [self.features(x[rows])[:, 1:] @ self.coefficients for rows in blocks]
        )

    def mean_features(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        blocks = row_slices(len(x), BLOCK_ROWS)
        sums = np.sum([weights[rows] @ self.features(x[rows]) for rows in blocks], axis=0)
        return sums / weights.sum()

    def variance(self, x: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """The posterior variance of τ(x) less the mean effect at the mean features `centre`,
        (n,)."""
        gaps = (self.features(x) - centre)[:, 1:]
        return np.maximum(np.vecdot(gaps @ self.covariance, gaps), 0)
