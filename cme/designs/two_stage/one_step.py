"""What the one-step estimator does for these designs: adjusted means, and missing outcomes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cme.actions import ActionSpace, Continuous, Discrete
from cme.data.log import Log
from cme.data.roles import RoleColumn, encoded
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual, logged
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.settings import Settings

MOST_COMBINATIONS = 12  # of the roles' levels; more are taken as one vector


def adjusted_arms(log: Log, cause: RoleColumn, settings: Settings) -> list[Counterfactual]:
    """The outcome under each level of a variable, adjusted for the context alone."""
    assert cause.levels is not None
    space, codes = Discrete.fit(cause.values)
    log = replace(log, action=codes)
    model = Nuisances.fit(log, space, settings)
    arms = answer(model, [Question.of(model, log, code) for code in space.levels])
    named = zip(arms, cause.levels.tolist(), strict=True)
    return [arm.about(f"Where the {cause.name.name} is {level!r}") for arm, level in named]


def completed(log: Log, variables: Sequence[RoleColumn], settings: Settings) -> Log:
    """The log with each outcome replaced by its doubly robust score, m + w (y − m), where w is 0 if
    it is missing. That has the outcome's own mean, given the context and the `variables`."""
    if log.seen.all():
        return log
    columns = encoded(variables)
    combinations, codes = np.unique(columns, axis=0, return_inverse=True)
    space: ActionSpace
    if len(combinations) <= MOST_COMBINATIONS:
        space, action = Discrete.fit(codes.ravel())
    else:
        space, action = Continuous.fit(columns)
    mean = logged(Nuisances.fit(replace(log, action=action), space, settings))
    departures = (mean.scores.values - mean.value) / np.where(log.weights > 0, log.weights, 1)
    unrecorded = [each for each in mean.diagnostics.warnings if each.code == "outcome_not_recorded"]
    y = (mean.value + departures)[:, None]
    return replace(log, y=y, seen=np.ones_like(log.seen), findings=(*log.findings, *unrecorded))
