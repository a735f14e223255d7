"""Overlap within the levels of a large category, which the trees of `Support` do not see."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cme.actions import Discrete
from cme.checks.overlap import MAX_UNSUPPORTED, Gap, target_mass
from cme.data.columns import Label
from cme.data.units import design_effect
from cme.features.levels import LevelSums, group_batches
from cme.features.terms import Level, Values, level_numbers
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question

EXPECTED_ROWS = 8.0  # a level that lacks an action is a hole if it should show it so many times
FIXED = 0.9  # of an action's variance between levels, at which the level all but fixes it
CHECKED_ACTIONS = 20


def gaps(nuisances: Nuisances, question: Question) -> Iterator[Gap]:
    """The target's mass on codes that the log lacks, and in levels that lack its action."""
    categories = _large_categories(nuisances)
    if not categories:
        return
    log = nuisances.log
    target, weights = question.sampled()
    mass = target_mass(target, weights)
    logged = asked = Values(nuisances.data.sample_x)
    if not nuisances.data.is_log(question.population):
        asked = Values(log.encoder(question.population.sample_frame))

    for name, part in nuisances.outcome.codes.items():
        is_new = level_numbers(part.levels, asked[part.term.level]) == len(part.levels)
        yield Gap.of_new_values(float(mass[is_new].sum()), name)
    if not isinstance(nuisances.space, Discrete):
        return

    action = log.action[log.sample]
    groups = None if log.unnamed_groups is None else log.unnamed_groups[log.sample]
    main_actions = np.argsort(-mass.sum(axis=0))[:CHECKED_ACTIONS]
    for name, level in categories.items():
        codes, keys = pd.factorize(logged[level])
        asked_codes = pd.Index(keys).get_indexer(asked[level])  # −1 for a new level
        share = 0.0
        for i in main_actions:
            is_hole = _holes(codes, taken=action == target.cells[i], groups=groups)
            share += float(mass[:, i] @ np.append(is_hole, False)[asked_codes])
        what = f"are for levels of {name!r} in which the log never takes that action"
        yield Gap(share, MAX_UNSUPPORTED, what)


def _large_categories(nuisances: Nuisances) -> dict[Label, Level]:
    """By name, the categories with no column for each level, and the whole numbers that were found
    to be codes."""
    declared = {name: Level((key,)) for name, key in nuisances.log.encoder.keys.items()}
    return declared | {name: part.term.level for name, part in nuisances.outcome.codes.items()}


def _holes(codes: np.ndarray, *, taken: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """For each level, whether it lacks an action beyond chance. `codes` (n,) numbers each row's
    level, and the mask `taken` marks the rows with the action.

    Where whole groups get one action, a level's rows count as fewer choices, by the design effect.
    """
    is_lacking = np.bincount(codes, taken) == 0
    rate = taken.mean()
    batches = group_batches(groups, n_levels=len(is_lacking))
    sums = LevelSums.of(codes, carrier=np.ones(len(codes)), residuals=taken - rate, batches=batches)
    share_between_levels = 1 / (1 + sums.penalty)
    if share_between_levels > FIXED:
        return is_lacking
    clustering = 1.0 if batches is None else design_effect(taken - rate, groups)
    return is_lacking & (sums.sizes * rate / clustering >= EXPECTED_ROWS)
