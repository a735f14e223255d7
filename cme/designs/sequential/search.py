"""The learned kernel's terms for a log of episodes, and the features of its categories' levels."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.compute.design import Design
from cme.compute.products import FeatureMap, Featurizer, Split
from cme.designs.sequential.log import EpisodeLog
from cme.designs.sequential.past.history import action_columns
from cme.designs.sequential.state.metric import Metric, standardised
from cme.designs.sequential.steps import Steps
from cme.features.levels import Categories
from cme.features.search.found import FoundTerms
from cme.features.search.rounds import find_terms
from cme.features.terms import LevelTable, Line, Term
from cme.nuisance.levels import HeldOutLevels, fit_levels

FEWEST_SEARCHED = 200  # rows
FOLDS = 5


def search(
    log: EpisodeLog, steps: Steps, *, rows: np.ndarray, most_features: int
) -> FoundTerms | None:
    """The terms for the reward and the action, on some `rows` of the steps; None if those are few,
    or all earn the same.

    What follows a step is averaged over its next states, and so is smooth enough for the Gaussian
    kernel.
    """
    if len(rows) < FEWEST_SEARCHED or not np.ptp(steps.reward[rows]):
        return None
    return find_terms(
        steps.x[rows],
        action_columns(log, steps.rows[rows]),
        standardised(steps.reward[rows]),
        other_outcomes=np.empty((len(rows), 0)),
        categories=Categories.of(log.rows.encoder, steps.x[rows]),
        groups=None,
        most_features=most_features,
    )


def level_means(log: EpisodeLog, found: FoundTerms, metric: Metric, base: FeatureMap) -> list[Term]:
    """Features of each level's mean residuals of the action and of the reward, over the whole log.

    They serve whole numbers that are codes, and categories too large for each level to be among the
    `metric`'s columns. Without the reward's, a level that lasts would pass for a hidden trait. The
    `log` has no history, and `base` is any features of its states.
    """
    held = set(metric.columns.tolist())
    terms = [
        term
        for term in found.level_terms
        if term.carrier or len(term.level.columns) == 1 or not held >= set(term.level.columns)
    ]
    if not terms:
        return []
    rows = log.rows
    folds = rows.random_split(FOLDS)  # not by group, since a level may name one
    levels = fit_levels(
        replace(found, level_terms=terms),
        Design(rows.table.source, Featurizer(base, rows.encoder), scratch=len(rows.encoder.labels)),
        y=standardised(log.reward),
        action=action_columns(log, np.arange(rows.n_rows)),
        as_numbers=np.asarray,
        is_counted=rows.weights > 0,
        groups=None,
        folds=Split.of(folds),
        cells=Split.of(0 * folds),
    )
    return [*levels.terms, *map(_as_feature, levels.effects.parts)]


def _as_feature(effects: HeldOutLevels) -> Term:
    """The levels' effects on the reward, averaged over the folds.

    The average is in-sample: unlike each fold's own table, it has seen every row's reward.
    """
    term = effects.term
    table = LevelTable(term.level, effects.levels, effects.table.mean(axis=(1, 2))[None])
    return Term.of(table, *([Line(term.carrier)] if term.carrier else []))
