"""A pattern in the residuals that is spread over more columns than any term can hold.

Customer segments, a deep tree of rules or a neural network are only partly fitted by terms on a few
columns, and no one further term is beyond chance. But rows that are alike still share a little of
their residuals r. Such a pattern biases an estimate if those rows also share their *excess* e:
their weight in the answer less their weight in the population. So the bias is measured by

    Σᵢ rᵢ gᵢ,    where gᵢ = Σ over the rows j of other folds of k(xᵢ, xⱼ) eⱼ

If the model has missed nothing, the terms of that sum have a mean of 0 and are independent, however
poorly the weights balance.

The kernel k is the sum of two. One is quadratic in the fit's own parts and columns, and sees broad
shapes. The other counts the random boxes that hold both rows, and sees edges.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cme.compute.blocks import groups_of
from cme.compute.crossfit import without_each_fold
from cme.data.log import Log
from cme.data.population import Population
from cme.features.learned import LearnedFeatures
from cme.features.terms import LevelTable, Line, Term, Values

MOST_ROWS = 50_000
PARTS = 256  # of the sum, which keep groups whole; their spread is its error
LARGEST_RESIDUAL = 4.0  # in standard deviations
LEADING = 30  # the strongest parts of the fit, and as many columns
RELEVANCE_SHARE = 0.1  # so that a column counts though no term reads it
PREFERENCE = 0.15  # the power of its importance by which each is scaled; a weak one may hide more
BOXES = 48  # random partitions of the rows
BOX_ROWS = 6  # on average, if the cuts were independent
CUT_SPREAD = 0.7  # of the cuts' places, in a column's standard deviations
FOLDS = 16  # which keep groups whole
UNSEEN = 0.5
"""Times √(1 + the curved terms): the whole bias over the part that the kernel shows, as seen in
simulated worlds. The more the fit needed, the less of what is left any one kernel sees."""


@dataclass(frozen=True, eq=False)
class DiffusePattern:
    """What measures that bias for any answer from one fit. It reads the first m rows of the `log`'s
    sample, whose encoded contexts are `x`.

    Attributes:
        coefficients: (r,), of the `features`.
        residuals: (m,), held out, times any sample weights, and with their tails cut off; 0 for a
            row that has none.
    """

    log: Log
    features: LearnedFeatures
    coefficients: np.ndarray
    x: np.ndarray
    residuals: np.ndarray

    @classmethod
    def of(
        cls,
        log: Log,
        features: LearnedFeatures,
        coefficients: np.ndarray,
        *,
        sample_x: np.ndarray,
        residuals: np.ndarray,
    ) -> DiffusePattern:
        """From the (n,) `residuals` of all the log's rows."""
        some = _clipped(residuals[log.sample[:MOST_ROWS]])
        return cls(log, features, coefficients, x=sample_x[:MOST_ROWS], residuals=some)

    @cached_property
    def _clusters(self) -> np.ndarray:
        rows = self.log.sample[:MOST_ROWS]
        return np.arange(len(rows)) if self.log.groups is None else self.log.groups[rows]

    @cached_property
    def likeness(self) -> Likeness | None:
        return Likeness.of(self.features, self.coefficients, x=self.x, clusters=self._clusters)

    def bias(self, excess: np.ndarray) -> np.ndarray:
        """In independent parts, for an (n,) `excess` of the logged rows."""
        shared = self._shared(self.likeness, excess[self.log.sample[:MOST_ROWS]])
        return self._in_parts(self.residuals * shared)

    def bias_of_others(self, excess: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The same, as a function of the (n,) residuals of another outcome on these features."""
        rows = self.log.sample[:MOST_ROWS]
        shared = self._shared(self.likeness, excess[rows])
        return lambda residuals: self._in_parts(_clipped(residuals[rows]) * shared)

    def bias_for(self, population: Population, weights: np.ndarray) -> np.ndarray:
        """The same for another table, which the logged rows' (n,) `weights` stand for. Its own rows
        are set beside the log's, with a negative excess."""
        m = len(self.x)
        rows = population.sample[:MOST_ROWS]
        other_x = self.log.encoder(population.sample_frame.iloc[:MOST_ROWS])
        likeness = Likeness.of(
            self.features,
            self.coefficients,
            x=np.concatenate([self.x, other_x]),
            clusters=np.append(self._clusters.astype(np.intp), np.arange(len(rows))),
        )
        on_log = weights[self.log.sample[:m]]
        lacking = population.weights[rows] * m / len(rows)
        return self._in_parts(self.residuals * self._shared(likeness, np.append(on_log, -lacking)))

    def _shared(self, likeness: Likeness | None, excess: np.ndarray) -> np.ndarray:
        """g, (m,), on the logged rows."""
        m = len(self.x)
        if likeness is None:
            return np.zeros(m)
        return np.asarray(likeness.shared(excess)[:m] * (len(excess) / m) ** 0.5)

    def _in_parts(self, products: np.ndarray) -> np.ndarray:
        """Σ r g / √(n m), in `PARTS` parts. So chance moves it as it does a mean of all n rows, and
        a long log's interval is not widened by its sample's noise."""
        totals = np.bincount((self._clusters % PARTS).astype(np.intp), products, PARTS)
        return totals / (self.log.n_rows * len(self.x)) ** 0.5


def _clipped(residuals: np.ndarray) -> np.ndarray:
    """With their tails cut off. A residual of 0 stands for none."""
    spread = np.sqrt(residuals @ residuals / max(np.count_nonzero(residuals), 1))
    return np.clip(residuals, -LARGEST_RESIDUAL * spread, LARGEST_RESIDUAL * spread)


@dataclass(frozen=True, eq=False)
class Likeness:
    """The kernel k on n rows.

    Attributes:
        variables: (k, n): those of the quadratic.
        boxes: (BOXES, n): each row's box in each partition.
        folds: (n,).
        unseen: The whole bias over the part that k shows.
    """

    variables: np.ndarray
    boxes: np.ndarray
    folds: np.ndarray
    unseen: float

    @classmethod
    def of(
        cls,
        features: LearnedFeatures,
        coefficients: np.ndarray,
        *,
        x: np.ndarray,
        clusters: np.ndarray,
    ) -> Likeness | None:
        """For the fit with these `features` and (r,) `coefficients`, or None if no column varies.

        `x` is (n, d), encoded. The (n,) `clusters` are equal for rows that are not independent.
        """
        values = Values(np.asfortranarray(x, np.float32))
        parts = features.parts(coefficients, values)
        # A level's features are means of its own rows, so they alone would tie those together.
        parts = {term: part for term, part in parts.items() if not _is_of_levels(term)}
        importances = _importances(parts, relevance=features.geometry.relevance[: x.shape[1]])
        importances *= np.ptp(values.z, axis=0) > 0
        if not importances.any():
            return None

        # The leading columns and parts. Both have importances that sum to 1.
        leading = np.argsort(-importances, kind="stable")[: np.count_nonzero(importances)][:LEADING]
        columns = _standardised(values.z.T[leading])
        importances = importances[leading] / importances[leading].sum()
        curved = [part for term, part in parts.items() if not _is_line(term) and part.var() > 0]
        curved = sorted(curved, key=np.var, reverse=True)[:LEADING]
        variances = np.array([part.var() for part in curved])
        return cls(
            variables=_whitened(
                np.vstack([columns, *(_standardised(part) for part in curved)]),
                importances=np.append(importances, variances / variances.sum()),
            ),
            boxes=_random_boxes(columns, chances=importances**0.5),
            folds=(clusters % FOLDS).astype(np.intp),
            unseen=UNSEEN * (1 + len(curved)) ** 0.5,
        )

    def shared(self, excess: np.ndarray) -> np.ndarray:
        """g, (n,): what each row's neighbours show of the (n,) `excess`. It has a mean of 0, and
        `unseen` times the excess's own spread."""
        spread = float(np.sqrt(np.mean(excess**2)))
        if not spread:
            return np.zeros(len(excess))
        both = _standardised(self._by_quadratic(excess / spread))
        both = both + _standardised(self._by_boxes(excess / spread))
        return self.unseen * spread * _standardised(both)

    def _by_quadratic(self, values: np.ndarray) -> np.ndarray:
        """Σⱼ (uᵢᵀuⱼ)² vⱼ over the other folds, as the quadratic form of Σ v u uᵀ."""
        u, values = self.variables, values.astype(self.variables.dtype)
        by_fold = [(rows, u[:, rows]) for _, rows in groups_of(self.folds)]
        sums = np.array([(own * values[rows]) @ own.T for rows, own in by_fold])
        found = np.empty_like(values)
        for (rows, own), others in zip(by_fold, without_each_fold(sums), strict=True):
            found[rows] = np.einsum("ki,ki->i", others @ own, own)
        return found

    def _by_boxes(self, values: np.ndarray) -> np.ndarray:
        """Over the partitions: the other folds' values in a row's box, over √(its size)."""
        found = np.zeros(len(values))
        for boxes in self.boxes:
            boxes = boxes.astype(np.intp)
            in_fold = boxes * FOLDS + self.folds
            others = np.bincount(boxes, values)[boxes] - np.bincount(in_fold, values)[in_fold]
            found += others / np.sqrt(np.bincount(boxes))[boxes]
        return found


def _importances(parts: dict[Term, np.ndarray], *, relevance: np.ndarray) -> np.ndarray:
    """Each column's share in the variance of the `parts`, and a little for its `relevance`."""
    variances = np.zeros(len(relevance))
    for term, part in parts.items():
        variances[list(term.columns)] += part.var() / len(term.columns)
    return variances / (variances.sum() or 1.0) + RELEVANCE_SHARE * relevance / relevance.sum()


def _is_of_levels(term: Term) -> bool:
    return any(isinstance(factor, LevelTable) for factor in term.factors)


def _is_line(term: Term) -> bool:
    return len(term.factors) == 1 and isinstance(term.factors[0], Line)


def _standardised(values: np.ndarray) -> np.ndarray:
    """With a mean of 0 and a variance of 1 along the last axis, unless they are constant."""
    centred = values - values.mean(axis=-1, keepdims=True)
    return centred / np.maximum(centred.std(axis=-1, keepdims=True), 1e-20)


def _whitened(variables: np.ndarray, *, importances: np.ndarray) -> np.ndarray:
    """(k, n) standardised variables with their tails drawn in, and partly decorrelated, since parts
    and columns overlap: (C + I)^(−1/2) u, for the covariance C of the scaled variables u."""
    scales = importances**PREFERENCE
    u = _standardised(np.tanh(variables)) * (scales / scales.mean()).astype(np.float32)[:, None]
    variances, axes = np.linalg.eigh((u @ u.T).astype(float) / u.shape[1])
    return (axes / np.sqrt(variances + 1)).T.astype(u.dtype) @ u


def _random_boxes(columns: np.ndarray, *, chances: np.ndarray) -> np.ndarray:
    """(BOXES, n): each row's box in some random partitions. One cuts a few of the (k, n) `columns`,
    which it draws in proportion to their `chances`."""
    rng = np.random.default_rng(0)
    n = columns.shape[1]
    n_cuts = max(int(np.log2(n / BOX_ROWS)), 1)
    drawn = rng.choice(len(columns), (BOXES, n_cuts), p=chances / chances.sum())
    places = CUT_SPREAD * columns[drawn, rng.integers(n, size=drawn.shape)]
    powers = 2 ** np.arange(n_cuts, dtype=np.float32)
    cuts = zip(drawn, places, strict=True)
    return np.array([powers @ (columns[cut] > at[:, None]) for cut, at in cuts], np.uint16)
