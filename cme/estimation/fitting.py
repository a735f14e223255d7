"""From a checked log to its outcome models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cme.data.columns import (
    Label,
    find_labels,
    suggest,
)
from cme.errors import Argument, InputError
from cme.estimation.encoding import Encoded
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.recurring import RecurringContexts
from cme.nuisance.settings import Settings

TIE = 2.0  # standard errors, within which two encodings' held-out errors do not rank them


def best_model(candidates: Sequence[Encoded], settings: Settings) -> OutcomeModel:
    """The quick fits pick the encoding. The second model is fitted for two only if they tie."""
    best, whole = OutcomeModel.of_kernel(*candidates[0], settings), None
    for log, space in candidates[1:]:
        if not space.is_worth_trying(best.space):
            continue
        model = OutcomeModel.of_kernel(log, space, settings)
        gaps = _quick_errors(best) - _quick_errors(model)
        if abs(gaps.mean()) < TIE * gaps.std() / len(gaps) ** 0.5:
            whole, other = whole or best.with_regressor(), model.with_regressor()
            if (whole.residuals**2 - other.residuals**2) @ model.log.weights > 0:
                best, whole = model, other
        elif gaps.mean() > 0:
            best, whole = model, None
    return whole or best.with_regressor()


def _quick_errors(model: OutcomeModel) -> np.ndarray:
    """Each sampled row's weighted squared error, by the kernel and the recurring contexts."""
    log, weights = model.log, (model.log.weights * model.seen)[model.log.sample]
    rows, x, predicted, weights = (
        each[weights > 0]
        for each in (log.sample, model.sample_x, model.sample_predictions, weights)
    )
    y = (model.y[rows] - model.centre) / model.scale
    columns = x, log.action[rows], y, weights, model.folds.codes[rows]
    if model.settings.outcome_model == "auto" and (recurring := RecurringContexts.fit(*columns)):
        predicted = recurring.against(predicted, *columns).mend(predicted, *columns[:2], columns[4])
    return weights * (y - predicted) ** 2


@dataclass(frozen=True)
class Outcomes:
    """The models of an outcome's columns. The first is fitted at once, the others on first use."""

    first: OutcomeModel
    others: dict[int, OutcomeModel] = field(default_factory=dict)

    def __getitem__(self, outcome: Label) -> OutcomeModel:
        first, names = self.first, self.first.log.outcome_names
        if outcome is None and len(names) > 1:
            problem = f"y has {len(names)} columns. Pass outcome=, one of {names}."
            raise InputError(problem, argument="outcome")
        column = 0 if outcome is None else int(find_labels([outcome], np.array(names, object))[0])
        if column < 0:
            problem = f" has no column {outcome!r}. {suggest(outcome, names)}"
            raise InputError(Argument("y"), problem, column=outcome)
        if column and column not in self.others:
            self.others[column] = OutcomeModel.fit(first.log, first.space, first.settings, column)
        return self.others.get(column, first)
