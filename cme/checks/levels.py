"""Overlap within the levels of a large category, which the trees of `Support` do not see."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cme.actions import Discrete
from cme.checks.overlap import MAX_UNSUPPORTED, Gap
from cme.compute.design import bound
from cme.data.columns import Label
from cme.features.levels import LevelSums
from cme.features.terms import Level, Values, level_numbers
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question

EXPECTED_ROWS = 8.0  # a level that lacks an action is a hole if it should show it so many times
FIXED = 0.9  # of an action's variance between levels, at which the level all but fixes it
CHECKED_ACTIONS = 20


def gaps(nuisances: Nuisances, question: Question) -> Iterator[Gap]:
    """The target's mass on codes that the log lacks, and in levels that lack its action."""
    log, population = nuisances.log, question.population
    if not (categories := _large_categories(nuisances)):
        return
    target = bound(question.target[population.sample], population.sample_frame)
    weights = population.weights[population.sample]
    mass = target.probabilities * (weights / (weights.sum() or 1.0))[:, None]
    logged = Values(nuisances.data.sample_x)
    asked = (
        logged
        if nuisances.data.is_log(population)
        else Values(log.encoder(population.sample_frame))
    )
    for name, part in nuisances.outcome.codes.items():
        is_new = level_numbers(part.levels, asked[part.term.level]) == len(part.levels)
        what = f"are for rows with a value of {name!r} that the log never shows"
        yield Gap(float(mass[is_new].sum()), MAX_UNSUPPORTED, what)
    if not isinstance(nuisances.space, Discrete):
        return
    action, main = log.action[log.sample], np.argsort(-mass.sum(axis=0))[:CHECKED_ACTIONS]
    for name, level in categories.items():
        codes, keys = pd.factorize(logged[level])
        places = pd.Index(keys).get_indexer(asked[level])
        share = 0.0
        for i in main:
            is_hole = _holes(codes, action == target.cells[i])
            share += float(mass[:, i] @ np.append(is_hole, False)[places])
        what = f"are for levels of {name!r} in which the log never takes that action"
        yield Gap(share, MAX_UNSUPPORTED, what)


def _large_categories(nuisances: Nuisances) -> dict[Label, Level]:
    """Those that were passed as such, and the whole numbers that were found to be codes."""
    declared = {name: Level((key,)) for name, key in nuisances.log.encoder.keys.items()}
    return declared | {name: part.term.level for name, part in nuisances.outcome.codes.items()}


def _holes(codes: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """For each level, whether it lacks the action beyond chance."""
    is_lacking, rate = np.bincount(codes, taken) == 0, taken.mean()
    sums = LevelSums.of(codes, np.ones(len(codes)), taken - rate)
    if 1 / (1 + sums.penalty) > FIXED:
        return is_lacking
    return is_lacking & (sums.sizes * rate >= EXPECTED_ROWS)
