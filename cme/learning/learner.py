"""Learn a policy on one part of a log, and measure its gain on the other."""

from __future__ import annotations

from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.actions import Discrete
from cme.data.columns import ColumnLike
from cme.data.log import MIN_GROUPS, Given, Seed
from cme.data.table import TableLike, as_frame, is_dask
from cme.estimation.analysis import difference
from cme.estimation.answers import answer
from cme.estimation.counterfactual import logged
from cme.estimation.fitting import Encoded, best_model, check_log
from cme.kernels import Kernel
from cme.learning.objective import Objective
from cme.learning.rules import RULES
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.question import Question
from cme.nuisance.settings import Settings
from cme.policies import ActionDraws

MIN_ROWS = 30  # on each side of the split; with fewer, the gain's interval is not to be trusted
SLOTS = 100  # they are dealt in turn, so the held-out ones are spread evenly among them


class PolicyLearner(BaseEstimator):
    """Ascends the embedding's gradient, for discrete actions, doses or slates.

    Actions that the log does not support in a context are barred there if discrete, and penalised
    otherwise. The policy is not
    refitted on the held-out rows, so `gain_` describes the very policy that `predict` applies.

    Args:
        greater_is_better: False minimises the outcome.
        random_state: Fixes every draw.
        policy: "kernel" or "linear".
        caution: Maximise a lower confidence bound: the prediction less this many of its standard
            errors. 0 maximises the prediction, and 1.96 is a 95% bound.
        holdout: The share of rows, or of groups, kept to measure the gain.
        outcome_model: As in `PolicyEvaluator`, like the arguments that follow.

    Attributes:
        gain_: An `Estimate` of the policy minus the log, on the held-out rows. With
            `greater_is_better=False` an improvement is negative.
        holdout_: The positions of those rows.
    """

    def __init__(
        self,
        greater_is_better: bool = True,
        random_state: Seed = None,
        policy: str = "kernel",
        caution: float = 0.0,
        holdout: float = 0.25,
        outcome_model: str | BaseEstimator = "auto",
        action_type: str = "auto",
        slate_kernel: str = "auto",
        device: str | None = None,
        memory_limit: int | str | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        self.greater_is_better = greater_is_better
        self.random_state = random_state
        self.policy = policy
        self.caution = caution
        self.holdout = holdout
        self.outcome_model = outcome_model
        self.action_type = action_type
        self.slate_kernel = slate_kernel
        self.device = device
        self.memory_limit = memory_limit
        self.kernel = kernel

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        action: ColumnLike = None,
        propensity: ColumnLike = None,
        groups: ColumnLike = None,
        item_features: TableLike = None,
    ) -> Self:
        """The arguments are those of `PolicyEvaluator.fit`, in memory and with one outcome."""
        if self.policy not in ("kernel", "linear"):
            raise ValueError(f"policy must be 'kernel' or 'linear', not {self.policy!r}.")
        if not (0.05 <= self.holdout <= 0.95 and self.caution >= 0):
            raise ValueError("holdout must be between 0.05 and 0.95, and caution at least 0.")
        if is_dask(X):
            raise ValueError("Learning needs the log in memory. Fit on a sample of the Dask table.")
        settings, given = Settings.of(self, X), Given(y, action, propensity, groups)
        logs = check_log(
            X, given, settings.seed, self.action_type, item_features, self.slate_kernel
        )
        if logs[0].log.y.shape[1] > 1:
            raise ValueError("A policy is learned for one outcome. Combine the columns of y.")
        slots = logs[0].log.folds(SLOTS).astype(float)
        held = np.floor((slots + 1) * self.holdout) > np.floor(slots * self.holdout)
        train, self.holdout_ = np.flatnonzero(~held), np.flatnonzero(held)
        groups_in = [len(np.unique(slots[rows])) for rows in (train, self.holdout_)]
        if min(len(train), len(self.holdout_)) < MIN_ROWS or min(groups_in) < MIN_GROUPS:
            raise ValueError(
                f"Training and holdout need {MIN_ROWS} rows and 3 groups each, but would get "
                f"{len(train)} and {len(self.holdout_)} rows. Log more, or change holdout."
            )
        model = best_model([Encoded(log.part(train), space) for log, space in logs], settings)
        space, objective = model.space, Objective.fit(model, self.caution)
        rng, log_rows = np.random.default_rng(settings.seed), train[objective.rows]
        self.rule_ = RULES[space.kind]().fit(objective, self.policy == "kernel", log_rows, rng)
        self.action_type_, self.n_features_in_ = space.kind, len(model.log.encoder.columns)
        self.actions_ = space.levels if isinstance(space, Discrete) else None

        log = next(log for log, own in logs if own is space).part(self.holdout_)
        own_items = (
            np.asarray(item_features)[self.holdout_] if np.ndim(item_features) == 3 else None
        )
        chosen = ActionDraws(self.predict(log.table.raw, own_items)[:, None])
        judge = OutcomeModel.fit(log, space, settings)
        question = Question.for_target(judge, log, space.from_draws(chosen, self.holdout_))
        self.gain_ = difference(answer(judge, [question])[0], logged(judge), "learned − logged")
        return self

    def _frame(self, X: TableLike) -> pd.DataFrame:
        check_is_fitted(self)
        frame = as_frame(X)
        self.rule_.encoder.warn_of_new_levels(frame)
        return frame

    def predict(self, X: TableLike, item_features: TableLike = None) -> np.ndarray:
        """The best action for each row. `item_features` is for slates where rows have their own."""
        frame = self._frame(X)
        return self.rule_.predict(frame, item_features)

    def predict_proba(
        self, X: TableLike, action: ColumnLike = None, item_features: TableLike = None
    ) -> np.ndarray:
        """The stochastic policy that was trained.

        With `action`, the probability of each row's action, or for doses its density. Without, the
        (n, K) probabilities in `actions_` order, or for slates each item's of coming first.
        """
        frame = self._frame(X)
        return self.rule_.predict_proba(frame, action, item_features)
