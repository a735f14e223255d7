"""A Bayesian ridge on the effect, whose penalties are set by the marginal likelihood.

Each line, curve and product of two columns has a variance of its own, so the few that matter stand
out. So has each term that the learned kernel found to change the effect, and each box that a tree
finds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, combinations

import numpy as np

from cme.compute.blocks import one_blas_thread, row_slices
from cme.compute.marginal import TINY, MarginalLikelihood
from cme.features.terms import Bumps, Covariate, Line, Term, Values
from cme.learning.personal.boxes import find_boxes
from cme.learning.personal.contrast import PairRows

LINES, CURVES, PRODUCTS, FOUND = range(4)  # the kinds of terms
KNOTS, REACH = 6, 2.0  # of a curve, over ± so many standard deviations
MOST_CURVES = 20  # columns that get a curve
MULTIPLIED = 10  # columns whose products in pairs are features
PRIOR_SIZES = np.array([2.0, 2.0, 0.1, 100.0])
"""Of each kind, in units of the average effect's sampling variance, which is the least that a log
can tell from none. Among so many products some fit by chance; a found term has passed a test."""
FIRST_LOGS = np.array([1.0, 1.0, 3.0, 1.0])  # from their prior, a real product would be missed
FEWEST_ROWS = 10  # with fewer there is no noise to measure a difference against
SHAPE_ROWS = 2_000  # enough to see which columns are continuous
BLOCK_ROWS = 4_096  # whose features stay in a core's cache


class ClippedCovariate(Covariate):
    """A column within ± `REACH`, so that no far value rules a product."""

    def compute(self, values: Values) -> np.ndarray:
        return np.clip(super().compute(values), -REACH, REACH)


def _terms(pair: PairRows) -> dict[Term, int]:
    """The terms to fit on these rows, each with its kind."""
    if len(pair.rows) < FEWEST_ROWS or not len(used := pair.leading_features()):
        return {}
    columns = [Covariate(j) for j in used.tolist()]
    curved = [c for c in columns if len(np.unique(pair.x[:SHAPE_ROWS, c.index])) > KNOTS]
    curves = [Bumps(column, low=-REACH, high=REACH, width=KNOTS) for column in curved[:MOST_CURVES]]
    products = combinations([Line(ClippedCovariate(c.index)) for c in columns[:MULTIPLIED]], 2)
    return (
        {Term.of(Line(column)): LINES for column in columns}
        | {Term.of(curve): CURVES for curve in curves}
        | {Term.of(*factors): PRODUCTS for factors in products}
        | dict.fromkeys([*pair.modifiers, *find_boxes(pair, used)], FOUND)
    )


def _features(terms: list[Term], x: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Some rows of x at a time, with their (features, rows)."""
    for rows in row_slices(len(x), BLOCK_ROWS):
        values = Values(x[rows])
        yield rows, np.concatenate([term(values) for term in terms])


def _moments(terms: list[Term], pair: PairRows, discounts: np.ndarray) -> np.ndarray:
    """For each third of the rows, Σ w v vᵀ. A row has the precision w, and v holds 1, its features
    and its pseudo-outcome."""
    roots, z = np.sqrt(pair.precisions() * discounts), pair.centred(pair.pseudo_outcome)
    width = 2 + sum(term.width for term in terms)
    moments = np.zeros((3, width, width))
    for third, sums in enumerate(moments):
        own = np.flatnonzero(pair.third == third)
        for rows, phi in _features(terms, pair.x[own]):
            v = np.vstack([np.ones(phi.shape[1]), phi, z[own[rows]]])
            v *= roots[own[rows]]
            sums += v @ v.T
    return moments


@dataclass(frozen=True)
class EffectRidge:
    """Some fits of the effect, each up to a constant, as weights on the features of some `terms`.

    `coefficients` is (fits + 1, features): each fit's posterior mean, and then the mean of those.
    `covariance` is the mean of their posterior covariances.
    """

    terms: list[Term]
    coefficients: np.ndarray
    covariance: np.ndarray

    @classmethod
    @one_blas_thread()
    def fit(cls, pair: PairRows, discounts: np.ndarray, *, by_thirds: bool) -> EffectRidge | None:
        """One fit to all the rows, or `by_thirds` one without each third of them.

        Each fit chooses its own terms and variances, so that it can be judged on the rows that it
        left out. They share one pass over the rows, which count by their (n,) `discounts`. None, if
        the rows show nothing to fit.
        """
        trained_on = ~np.eye(3, dtype=bool) if by_thirds else np.ones((1, 3), dtype=bool)
        evened = replace(pair, weights=pair.weights * np.sqrt(discounts))  # for the search
        chosen = [_terms(evened[thirds[pair.third]]) for thirds in trained_on]
        if not all(chosen):
            return None
        terms = list(dict.fromkeys(chain(*chosen)))
        widths = np.array([term.width for term in terms])
        moments = _moments(terms, pair, discounts)

        coefficients = np.zeros((len(chosen), widths.sum()))
        covariance = np.zeros((widths.sum(), widths.sum()))
        for of_fit, thirds, kinds in zip(coefficients, trained_on, chosen, strict=True):
            is_own = np.array([term in kinds for term in terms])
            own = np.flatnonzero(np.repeat(is_own, widths))
            sums = moments[thirds].sum(axis=0)
            centred = sums[1:, 1:] - np.outer(sums[0, 1:], sums[0, 1:]) / sums[0, 0]
            posterior = MarginalLikelihood(
                gram=centred[np.ix_(own, own)],
                cross=centred[own, -1],
                square=max(centred[-1, -1], TINY * sums[-1, -1]),
                n_rows=sums[0, 0],
                sizes=widths[is_own],
                kinds=np.array([kinds[term] for term in terms if term in kinds]),
                prior_sizes=PRIOR_SIZES,
            ).maximise(first_logs=FIRST_LOGS)
            of_fit[own] = posterior.coefficients
            covariance[np.ix_(own, own)] += posterior.covariance / len(chosen)
        return cls(terms, np.vstack([coefficients, coefficients.mean(axis=0)]), covariance)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The posterior mean of the effect at x, (n, fits + 1), each up to a constant."""
        return np.hstack([self.coefficients @ phi for _, phi in _features(self.terms, x)]).T

    def mean_features(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        sums = np.sum([phi @ weights[rows] for rows, phi in _features(self.terms, x)], axis=0)
        return sums / weights.sum()

    def departures(self, x: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """(n, 2): the posterior mean and variance of τ(x) less the mean effect, whose mean features
        are `centre`."""
        found = np.empty((len(x), 2))
        for rows, phi in _features(self.terms, x):
            phi -= centre[:, None]
            found[rows, 0] = self.coefficients[-1] @ phi
            found[rows, 1] = np.maximum(np.einsum("ij,ij->j", self.covariance @ phi, phi), 0)
        return found
