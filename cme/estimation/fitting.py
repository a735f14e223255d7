"""From a checked log to its outcome models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cme.actions import ActionSpace
from cme.checks import assignment
from cme.data.columns import (
    Label,
    find_labels,
    suggest,
)
from cme.data.log import Log
from cme.errors import Argument, InputError
from cme.estimation.encoding import Encoded
from cme.findings import announce
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.recurring import RecurringContexts
from cme.nuisance.settings import Settings

TIE = 2.0  # standard errors, within which two encodings' held-out errors do not rank them


def best_model(candidates: Sequence[Encoded], settings: Settings) -> Nuisances:
    """The quick fits pick the encoding. The second model is fitted for two only if they tie."""
    candidates = [Encoded(_design_checked(log, space), space) for log, space in candidates]
    best, whole = Nuisances.of_kernel(*candidates[0], settings), None
    for log, space in candidates[1:]:
        if not space.is_worth_trying(best.space):
            continue
        nuisances = Nuisances.of_kernel(log, space, settings)
        gaps = _quick_errors(best) - _quick_errors(nuisances)
        if abs(gaps.mean()) < TIE * gaps.std() / len(gaps) ** 0.5:
            whole, other = whole or best.with_regressor(), nuisances.with_regressor()
            if (
                whole.outcome.residuals**2 - other.outcome.residuals**2
            ) @ nuisances.log.weights > 0:
                best, whole = nuisances, other
        elif gaps.mean() > 0:
            best, whole = nuisances, None
    return whole or best.with_regressor()


def _design_checked(log: Log, space: ActionSpace) -> Log:
    """With what is wrong with the experiment that the log is said to be."""
    if not assignment.is_experiment(log, space):
        return log
    found = assignment.sample_ratio(log, space)
    found += assignment.depends_on_context(log, space, log.encoder(log.sample_frame))
    announce(found, stacklevel=4)
    return replace(log, findings=(*log.findings, *found))


def _quick_errors(nuisances: Nuisances) -> np.ndarray:
    """Each sampled row's weighted squared error, by the kernel and the recurring contexts."""
    log, weights = (
        nuisances.log,
        (nuisances.log.weights * nuisances.outcome.seen)[nuisances.log.sample],
    )
    rows, x, predicted, weights = (
        each[weights > 0]
        for each in (log.sample, nuisances.data.sample_x, nuisances.outcome.on_sample, weights)
    )
    y = (nuisances.outcome.y[rows] - nuisances.outcome.centre) / nuisances.outcome.scale
    columns = x, log.action[rows], y, weights, nuisances.data.folds.codes[rows]
    if nuisances.settings.outcome_model == "auto" and (
        recurring := RecurringContexts.fit(*columns)
    ):
        predicted = recurring.with_trust(predicted, *columns).blend(
            predicted, *columns[:2], columns[4]
        )
    return weights * (y - predicted) ** 2


@dataclass(frozen=True)
class Outcomes:
    """The models of an outcome's columns. The first is fitted at once, the others on first use."""

    first: Nuisances
    others: dict[int, Nuisances] = field(default_factory=dict)

    def __getitem__(self, outcome: Label) -> Nuisances:
        first, names = self.first, self.first.log.outcome_names
        if outcome is None and len(names) > 1:
            problem = f"y has {len(names)} columns. Pass outcome=, one of {names}."
            raise InputError(problem, argument="outcome")
        column = 0 if outcome is None else int(find_labels([outcome], np.array(names, object))[0])
        if column < 0:
            problem = f" has no column {outcome!r}. {suggest(outcome, names)}"
            raise InputError(Argument("y"), problem, column=outcome)
        if column and column not in self.others:
            self.others[column] = Nuisances.fit(first.log, first.space, first.settings, column)
        return self.others.get(column, first)
