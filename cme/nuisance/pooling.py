"""Weights for several logs that were pooled, where the source itself moves the outcome."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from cme.compute.blocks import by_row
from cme.features.levels import LevelSums, group_batches
from cme.features.search.levels import CATEGORY_ERRORS
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting


def evened_by_source(nuisances: Nuisances, question: Question, weighting: Weighting) -> Weighting:
    """The weights, scaled to give each source its `_wanted_shares` (post-stratification)."""
    sources, shares = nuisances.log.sources, _wanted_shares(nuisances, question)
    if sources is None or shares is None:
        return weighting
    totals = np.bincount(sources.codes, weighting.weights)
    reached = shares * (totals > 0)
    factors = reached / (reached.sum() or 1.0) * totals.sum() / np.where(totals > 0, totals, 1.0)
    weights = weighting.weights * by_row(partial(np.take, factors), sources.codes)
    return replace(weighting, weights=weights, source_shares=shares)


def _wanted_shares(nuisances: Nuisances, question: Question) -> np.ndarray | None:
    """Each source's share of the rows that answer a question, if the sources' residuals differ.

    If they do not, it is None, and the logs that take the target's actions most may speak for all.
    That is the gain from pooling. Another population is taken to have the log's mix of sources.
    """
    log, outcome = nuisances.log, nuisances.outcome
    if log.sources is None:
        return None
    codes = log.sources.codes
    is_used = 1.0 * ((question.rows > 0) & outcome.seen)
    residuals = outcome.residuals - (is_used @ outcome.residuals) / (is_used.sum() or 1.0)
    batches = group_batches(log.groups, n_levels=len(log.sources.names))
    if LevelSums.of(codes, is_used, residuals, batches=batches).errors <= CATEGORY_ERRORS:
        return None
    population = question.population if nuisances.data.is_log(question.population) else log
    totals = np.bincount(codes, population.weights * (question.rows > 0))
    return totals / (totals.sum() or 1.0)
