"""Steps 2 to 4 of the method: from a checked log to the fit for each column of its outcome."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cme.actions import ActionSpace
from cme.checks import assignment
from cme.data.columns import Label, find_labels, suggest
from cme.data.log import Log
from cme.errors import Argument, InputError
from cme.estimation.encoding import Encoded
from cme.findings import announce
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.recurring import RecurringContexts
from cme.nuisance.settings import Settings

TIE = 2.0  # standard errors, within which two encodings' held-out errors do not rank them


def best_model(candidates: Sequence[Encoded], settings: Settings, column: int = 0) -> Nuisances:
    """The fit to one `column` of y, under the encoding of the actions that predicts it best.

    Only slates have several `candidates`. The kernel's held-out errors rank them. The second
    outcome model costs more, so it is fitted to the best alone, and to both sides of a tie.
    """
    if column == 0:  # the other columns' fits start from its log
        candidates = [Encoded(_with_assignment_checks(*each), each.space) for each in candidates]
    best = Nuisances.of_kernel(candidates[0].log, candidates[0].space, settings, column)
    best_with_regressor = None
    for log, space in candidates[1:]:
        if not space.is_worth_trying(best.space):
            continue
        trial = Nuisances.of_kernel(log, space, settings, column)
        gains = _squared_errors(best) - _squared_errors(trial)
        if abs(gains.mean()) < TIE * gains.std() / len(gains) ** 0.5:
            best_with_regressor = best_with_regressor or best.with_regressor()
            trial_with_regressor = trial.with_regressor()
            best_errors = best_with_regressor.outcome.residuals**2
            trial_errors = trial_with_regressor.outcome.residuals**2
            if (best_errors - trial_errors) @ log.weights > 0:
                best = trial
                best_with_regressor = trial_with_regressor
        elif gains.mean() > 0:
            best = trial
            best_with_regressor = None
    return best_with_regressor or best.with_regressor()


def _with_assignment_checks(log: Log, space: ActionSpace) -> Log:
    """The log, with findings if it is said to be an experiment and does not look like one."""
    if not assignment.is_experiment(log, space):
        return log
    found = assignment.sample_ratio(log, space)
    found += assignment.depends_on_context(log, space, log.encoder(log.sample_frame))
    announce(found, stacklevel=4)
    return replace(log, findings=(*log.findings, *found))


def _squared_errors(nuisances: Nuisances) -> np.ndarray:
    """The weighted squared held-out error of each usable row of the log's sample, in standard
    units. The prediction is the kernel's, blended with the recurring contexts' own fits."""
    log = nuisances.log
    outcome = nuisances.outcome
    weights = (log.weights * outcome.seen)[log.sample]
    is_usable = weights > 0
    weights = weights[is_usable]
    rows = log.sample[is_usable]
    y = (outcome.y[rows] - outcome.centre) / outcome.scale
    predicted = outcome.on_sample[is_usable]
    if nuisances.settings.outcome_model == "auto":
        x = nuisances.data.sample_x[is_usable]
        v = log.action[rows]
        fold = nuisances.data.folds.codes[rows]
        if recurring := RecurringContexts.fit(x, v, y, weights=weights, fold=fold):
            recurring = recurring.with_trust(predicted, x=x, v=v, y=y, weights=weights, fold=fold)
            predicted = recurring.blend(predicted, x=x, v=v, fold=fold)
    return weights * (y - predicted) ** 2


@dataclass(frozen=True)
class Outcomes:
    """The fit to each column of y, looked up by name as `outcomes[name]`. The `first` column is
    fitted at once, and the `others` on first use. With one column, the name may be None.

    Each column chooses for itself among the `encodings` of slates.
    """

    first: Nuisances
    encodings: Sequence[Encoded] = ()
    others: dict[int, Nuisances] = field(default_factory=dict)

    def __getitem__(self, outcome: Label) -> Nuisances:
        first = self.first
        names = first.log.outcome_names
        if outcome is None and len(names) > 1:
            problem = f"y has {len(names)} columns. Pass outcome=, one of {names}."
            raise InputError(problem, argument="outcome")
        column = 0 if outcome is None else int(find_labels([outcome], np.array(names, object))[0])
        if column < 0:
            problem = f" has no column {outcome!r}. {suggest(outcome, names)}"
            raise InputError(Argument("y"), problem, column=outcome)
        if column and column not in self.others:
            candidates = [
                Encoded(replace(first.log, action=log.action), space)
                for log, space in self.encodings or [Encoded(first.log, first.space)]
            ]
            self.others[column] = best_model(candidates, first.settings, column)
        return self.others.get(column, first)
