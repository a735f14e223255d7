"""From a user's arguments to a fitted outcome model. Every estimator starts here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cme.actions import ActionSpace, Continuous, Discrete, Slate, action_kind
from cme.actions.slate import SLATE_KERNELS, slate_array
from cme.estimation.model import OutcomeModel, Settings
from cme.inputs.columns import find_labels, outcomes, suggest
from cme.inputs.log import Log, gather, seed_from
from cme.inputs.table import as_table
from cme.linalg.backend import Backend
from cme.linalg.blocks import memory_budget

DEFAULT_BUDGET = 384 * 2**20


def settings_of(estimator: Any, X: Any) -> Settings:
    """The checked parameters that the estimators share."""
    choice = estimator.outcome_model
    named = isinstance(choice, str) and choice in ("auto", "kernel", "boosting")
    if not named and not (hasattr(choice, "fit") and hasattr(choice, "predict")):
        raise ValueError(
            "outcome_model must be 'auto', 'kernel', 'boosting' or a scikit-learn regressor, "
            f"not {choice!r}."
        )
    backend = Backend.of(X, estimator.device)
    default = DEFAULT_BUDGET if backend.is_host else backend.free_bytes() // 3
    budget = memory_budget(estimator.memory_limit, default)
    return Settings(
        choice, estimator.greater_is_better, backend, budget, seed_from(estimator.random_state)
    )


def check_log(
    settings: Settings,
    X: Any,
    given: dict[str, Any],
    action_type: str,
    item_features: Any = None,
    slate_kernel: str = "auto",
    role: str = "action",
) -> list[tuple[Log, ActionSpace]]:
    """The checked log, once for each way of encoding its actions that is worth a try.

    `given` holds the narrow columns: y, propensity, groups, source, and the action as `role`.
    """
    table, randomized = as_table(X), given.pop("randomized", None)
    if not table.in_memory and not settings.backend.is_host:
        raise ValueError("A Dask table is read on its workers' CPUs. Leave device out.")
    if isinstance(given["propensity"], float):  # as in an even A/B test
        given["propensity"] = np.full(table.n_rows, given["propensity"])
    given = gather(table, **given) | {"randomized": randomized}
    kind = action_kind(given[role], action_type, item_features)
    candidates: list[tuple[ActionSpace, np.ndarray]]
    if kind == "slate":
        slates = slate_array(given[role], role)
        names = SLATE_KERNELS[:2] if slate_kernel == "auto" else (slate_kernel,)
        space = Slate(slates, item_features)
        spaces = [space, space.with_ids(slates, outcomes(given["y"])[0][:, 0])]
        candidates = [each.with_kernel(name, slates) for each in spaces if each for name in names]
    else:
        candidates = [
            Discrete.fit(given[role], role) if kind == "discrete" else Continuous.fit(given[role])
        ]
    log = Log.build(table, candidates[0][1], given, kind == "continuous", settings.seed)
    return [(replace(log, action=codes), space) for space, codes in candidates]


def best_model(candidates: list[tuple[Log, ActionSpace]], settings: Settings) -> OutcomeModel:
    models = (OutcomeModel(log, space, settings) for log, space in candidates)
    return min(models, key=lambda model: float(model.residuals @ model.residuals))


class Outcomes:
    """The models of an outcome's columns. The first is fitted at once, the others on first use."""

    def __init__(self, first: OutcomeModel) -> None:
        self.first, self._models = first, {0: first}

    def __getitem__(self, outcome: Any) -> OutcomeModel:
        first, names = self.first, self.first.log.outcome_names
        if outcome is None:
            if len(names) > 1:
                raise ValueError(f"y has {len(names)} columns. Pass outcome=, one of {names}.")
            return first
        column = int(find_labels([outcome], np.array(names, dtype=object))[0])
        if column < 0:
            raise ValueError(f"y has no column {outcome!r}. {suggest(outcome, names)}")
        if column not in self._models:
            self._models[column] = OutcomeModel(first.log, first.space, first.settings, column)
        return self._models[column]
