"""From a user's arguments to a checked log and its outcome models."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from cme.actions import ActionSpace, Catalogue, Continuous, Discrete, Slate, action_kind
from cme.actions.slate import SLATE_KERNELS, slate_array
from cme.data.columns import Label, combined, find_labels, outcomes, suggest, title
from cme.data.given import Given
from cme.data.log import Log
from cme.data.partitions import DaskTable
from cme.data.table import Contexts, TableLike
from cme.errors import Argument, InputError
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.recurring import RecurringContexts
from cme.nuisance.settings import Settings

TIE = 2.0  # standard errors, within which two encodings' held-out errors do not rank them


class Encoded(NamedTuple):
    """A log, and the space that its actions are encoded in."""

    log: Log
    space: ActionSpace


def check_log(
    X: TableLike,
    given: Given,
    seed: int,
    action_type: str,
    item_features: TableLike = None,
    slate_kernel: str = "auto",
) -> list[Encoded]:
    """The checked log, once for each way of encoding its actions that is worth a try."""
    table, given = given.with_table(X)
    if item_features is None and (sharded := _on_workers(table, given, seed, action_type)):
        return [sharded]
    given = given.gathered(table)
    kind = action_kind(given.action, action_type, item_features)
    ways: Sequence[tuple[ActionSpace, np.ndarray]]
    if kind in ("slate", "item"):
        one = kind == "item"
        slates = Catalogue.slates(given.action) if one else slate_array(given.action, given.role)
        names = SLATE_KERNELS[: 1 if one else 2] if slate_kernel == "auto" else (slate_kernel,)
        space = (Catalogue if one else Slate).fit(slates, deepcopy(item_features))
        y = outcomes(given.y, gaps=True)[0][:, 0]
        spaces = [space, space.with_ids(slates, np.nan_to_num(y - np.nanmean(y)))]
        ways = [each.with_kernel(name, slates) for each in spaces if each for name in names]
    elif kind == "discrete":
        ways = [Discrete.fit(combined(given.action, given.role), given.role)]
    else:
        ways = [Continuous.fit(given.action)]
    log = Log.check(table, ways[0][1], given, seed, density=kind == "continuous")
    return [Encoded(replace(log, action=codes), space) for space, codes in ways]


def _on_workers(table: Contexts, given: Given, seed: int, action_type: str) -> Encoded | None:
    """The log with every column left in its partitions, if it is long and of discrete actions."""
    if not isinstance(table, DaskTable) or action_type not in ("auto", "discrete"):
        return None
    from cme.data.sharding import shard

    if (
        not (found := shard(table, given))
        or action_kind(found.found, action_type, None) != "discrete"
    ):
        return None
    space = Discrete.of(found.codes, found.levels, title(given.action, given.role), given.role)
    return Encoded(Log.check(table, found.codes, found.given, seed), space)


def best_model(candidates: Sequence[Encoded], settings: Settings) -> OutcomeModel:
    """The quick fits pick the encoding. The second model is fitted for two only if they tie."""
    models = (OutcomeModel.of_kernel(log, space, settings) for log, space in candidates)
    best, whole = next(models), None
    for model in models:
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
