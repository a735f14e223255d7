"""From the level terms that the search found, to their features and their held-out effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cme.compute.backend import all_to_host
from cme.compute.design import Design, PerRow, together
from cme.compute.products import Block, Split
from cme.compute.ridge import Ridge
from cme.features.search.found import FoundTerms
from cme.features.terms import Term, Values
from cme.nuisance.levels.effects import HeldOutLevels, LevelEffects, held_out_effects
from cme.nuisance.levels.expected import expected_effects
from cme.nuisance.levels.means import level_means
from cme.nuisance.levels.rows import LevelRows

WITHIN_PENALTY = 10.0  # in rows; the indicators of several actions are collinear


class LevelFit(NamedTuple):
    """The outcome's `effects`, and their held-out value on each logged row. `terms` are the
    features that hold the levels' means: of the action's residuals and the clustered columns."""

    effects: LevelEffects = LevelEffects()
    held_out: np.ndarray | None = None
    terms: Sequence[Term] = ()


def fit_levels(
    found: FoundTerms,
    design: Design,
    *,
    y: np.ndarray,
    action: np.ndarray,
    as_numbers: Callable[[np.ndarray], np.ndarray],
    is_counted: np.ndarray,
    groups: np.ndarray | None,
    folds: Split,
    cells: Split,
) -> LevelFit:
    """The level effects of the `found` level terms, and the features of the levels' means.

    `y` (n,) is the standardised outcome, which counts where `is_counted`. `as_numbers` turns the
    encoded `action` into columns. It takes one pass over the `design`.
    """
    if not found.level_terms:
        return LevelFit()

    # What the search's fits leave of the outcome and of the action.
    query = design.sum(partial(_residuals, found, as_numbers), y=y, action=action)
    together("Fitting level effects", query)
    residuals, regressors, keys, carriers = (each.joined() for each in query.value)
    terms = [
        LevelRows.of(term, keys=keys[:, i], carrier=carriers[:, i] * is_counted, groups=groups)
        for i, term in enumerate(found.level_terms)
    ]

    # The regressors' level means, which become features.
    means, within = level_means(terms, regressors)
    features = [feature for of_term in means for feature in of_term.features()]

    # The search saw too few of each level's rows to keep their effects out of its slopes. What is
    # left of that error would pass from one row's action to its neighbours' held-out effects.
    if within:
        residuals = residuals - regressors @ _slopes_within_levels(within, residuals, is_counted)
    residuals = residuals - float((residuals * is_counted).sum() / is_counted.sum())

    # The effects that the means lead one to expect, and then how far each level departs from that.
    expected, unexpected = [], residuals
    for of_term in means:
        expected.append(expected_effects(of_term, unexpected, within=within))
        unexpected = unexpected - of_term.rows.fitted(expected[-1])
    departures, remaining = held_out_effects(terms, unexpected, folds=folds, cells=cells)
    parts = tuple(
        HeldOutLevels.of(rows, departure + prior[:, None, None])
        for rows, departure, prior in zip(terms, departures, expected, strict=True)
    )
    return LevelFit(LevelEffects(parts), held_out=residuals - remaining, terms=features)


def _slopes_within_levels(
    within: list[np.ndarray], residuals: np.ndarray, is_counted: np.ndarray
) -> np.ndarray:
    """(m,): the ridge regression of the (n,) residuals on the m regressors' parts `within` the
    levels. This is the fixed-effects estimator."""
    both = np.column_stack([np.column_stack(within), residuals])
    sums = np.array([(regressor * is_counted) @ both for regressor in within], dtype=float)
    gram, cross = sums[:, :-1], sums[:, -1]
    return Ridge.factor(gram, penalty=WITHIN_PENALTY).solve(cross)


class _Residuals(NamedTuple):
    """For each row: the outcome's residual, (n,); the `regressors`, (n, m), which are the action's
    residuals and the clustered columns; and each level term's key and carrier, (n, terms)."""

    outcome: PerRow
    regressors: PerRow
    keys: PerRow
    carriers: PerRow


def _residuals(
    found: FoundTerms,
    as_numbers: Callable[[np.ndarray], np.ndarray],
    block: Block,
    y: np.ndarray,
    action: np.ndarray,
) -> _Residuals:
    """On one block: what the search's fits leave of the outcome and of the action."""
    xp = block.featurizer.backend.xp
    put = block.featurizer.put
    numbers = put(as_numbers(action))
    values = Values(xp.concat([put(block.x), numbers], axis=1))
    outcome = put(y) - found.link(found.outcome(values)[0, :])
    regressors = numbers[:, : len(found.action.intercept)] - found.action(values).T
    regressors = xp.concat(
        [regressors, *(values[each][:, None] for each in found.clustered)], axis=1
    )
    keys = xp.stack([put(values[term.level]) for term in found.level_terms], axis=1)
    carriers = xp.stack([term.carried(values) for term in found.level_terms], axis=1)
    return _Residuals(
        *(PerRow([each]) for each in all_to_host(outcome, regressors, keys, carriers))
    )
