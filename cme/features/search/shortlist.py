"""Which of a round's candidates are worth an exact judgement.

Choosing among terms needs their Gram matrix with the whole fit, which is most of a round's cost.
So each is first judged on the residuals alone, with the rest of the fit held as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from cme.features.search.fit import LEAST_SQUARE, FitState, TermFit
from cme.features.search.sample import SearchSample
from cme.features.search.screens import PRODUCT_ROWS, Candidates
from cme.features.search.selection import evidence
from cme.features.terms import Factor, Term, tensor_product

# What one round may judge, in rows × features and in features. The widest candidates go without.
POOL_NUMBERS = 60_000_000
POOL_FEATURES = 2_000
GRAM_NUMBERS = 100_000  # rows × features, from which a candidate's Gram matrix is first judged


def shortlist(candidates: Candidates, fit: TermFit, state: FitState) -> Candidates:
    """The candidates that show evidence of half their cost.

    Unless it has a single feature, each must also beat every narrower one on the same columns.
    """
    sample = fit.sample
    alike: dict[frozenset[int], list[Term]] = {}
    room = min(POOL_NUMBERS // sample.n_rows, POOL_FEATURES)
    for term in sorted((t for t in candidates if t not in fit.costs), key=lambda t: t.width):
        room -= term.width
        if room >= 0:
            alike.setdefault(term.columns, []).append(term)

    @cache  # the candidates share most of their factors
    def features_of(factor: Factor) -> np.ndarray:
        return factor(sample.values)

    def judge(terms: list[Term]) -> list[Term]:
        kept: list[Term] = []
        best = -np.inf
        for term in terms:
            gain = _evidence_alone(term, features_of, sample, state) - candidates[term]
            if gain > -candidates[term] / 2 and (term.width == 1 or gain > best):
                kept.append(term)
                best = max(gain, best)
        return kept

    judged = sample.map(judge, list(alike.values()))
    return {term: candidates[term] for kept in judged for term in kept}


def _evidence_alone(
    term: Term, features_of: Callable[[Factor], np.ndarray], sample: SearchSample, state: FitState
) -> float:
    """A term's evidence on the residuals r.

    Φᵀr is exact, and is summed factor by factor, so that Φ is never formed. The Gram matrix of a
    wide term comes from the first rows alone.
    """
    factors = [features_of(factor) for factor in term.factors]
    cross = tensor_product([state.residuals[None], *factors[:-1]]) @ factors[-1].T
    n_rows = sample.n_rows
    some = min(max(GRAM_NUMBERS // term.width, PRODUCT_ROWS), n_rows)
    raw = tensor_product([factor[:, :some] for factor in factors])
    centre = (raw @ sample.mean_weights[:some]).astype(float) * n_rows / some
    covariance = (raw @ raw.T).astype(float) / some - np.outer(centre, centre)
    variance = covariance.trace()
    if n_rows * variance <= LEAST_SQUARE:
        return -np.inf
    gram = n_rows * covariance / variance
    return evidence(gram, cross.ravel() / variance**0.5, state.residual_std**2)[0]
