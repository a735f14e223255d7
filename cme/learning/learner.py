"""Learn a policy on one part of a log, and measure its gain on the other."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme import storage
from cme.compute.blocks import one_blas_thread
from cme.data.columns import ColumnLike, Label
from cme.data.given import Given, gather
from cme.data.log import Seed
from cme.data.table import TableLike, as_table, is_dask
from cme.errors import Argument, InputError
from cme.estimation.fitting import best_model
from cme.kernels import Kernel
from cme.learning.goal import Goal
from cme.learning.guardrails import GuardrailsLike, checked_guardrails
from cme.learning.judge import Assessment, Judge, decisions
from cme.learning.listing import HeldOutList
from cme.learning.log import DecisionLog
from cme.learning.rules.base import Rule
from cme.learning.rules.costs import CostLike
from cme.learning.rules.coverage import narrowed
from cme.learning.rules.discrete import TreeRule
from cme.learning.rules.policy import Policy, ranks
from cme.learning.rules.saved import SavedEstimate, SavedLearner, plain_parameters
from cme.learning.training import Training
from cme.nuisance.settings import Settings
from cme.results.ranking import QiniCurve

_ROW_ARGUMENTS = "action", "propensity", "time", "allowed", "cost", "counts", "sample_weight"
NO_ACTION = (
    "score() got no action=, so it cannot judge these rows, and gives the gain on the learner's "
    "own held-out rows. In a search, call sklearn.set_config(enable_metadata_routing=True) first."
)


class PolicyLearner(BaseEstimator):
    """Who should get which action: a label, an item, a dose or a slate.

    Actions that the log does not support in a context are barred there if discrete, and penalised
    otherwise. The policy is not refitted on the held-out rows, so `gain_` describes the very
    policy that `predict` applies.

    Args:
        greater_is_better: False minimises the outcome.
        random_state: Fixes every draw.
        policy: "kernel", "linear", or for discrete actions and one dose "tree".
        caution: Leave `safe_action` only for an action that beats it by this many standard
            errors. For doses, slates and items, maximise the prediction less that many.
        holdout: The share of rows, or of groups, kept to measure the gain.
        outcome_model: As in `PolicyEvaluator`, like the five arguments that follow.
        max_depth: The most questions that a tree asks about one row.
        cost: What actions or items cost, in the outcome's units. Those not named are free.
            For a dose, the cost of one unit.
        budget: The greatest mean cost a row.
        safe_action: By default the cheapest action; among equals, one named as a control, or else
            the one that the log takes most.
        guardrails: For other columns of y, the greatest mean that the policy may lead to, as in
            `{"left": 0.06}`; or a pair (least, greatest), in which either may be None.

    Attributes:
        rule_: The policy. A tree prints as its questions.
        gain_: An `Estimate` of the policy minus the log, net of cost, on the held-out rows. With
            `greater_is_better=False` an improvement is negative.
        gain_over_single_: The same against the best policy that ignores the context:
            `random_shares_` if there is one, and else `best_single_` for everyone.
        gain_over_safe_: The same against `safe_action_` for everyone, which is usually doing
            nothing. None if the policy has no safe action.
        guardrails_: By column, an `Estimate` of its mean under the policy, on the held-out rows.
        best_single_: The best action to give everyone, within the budget and the guardrails.
        random_shares_: If within those it is better to give actions out at random than one to all,
            their shares, as a dict with the safe or the cheapest first. Otherwise None.
        columns_: The columns that `predict` reads: for a tree, only those that it asks about.
        cost_: An `Estimate` of the policy's mean cost a row.
        shares_: For labels, items and a grid of doses, the share of the rows that gets each.
        holdout_: The positions of the held-out rows, with `counts` once for each person. It is not
            saved.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> X = pd.DataFrame({"age": rng.integers(2, 8, 400) * 10})
        >>> action = rng.choice(["call", "wait"], 400)
        >>> y = (action == "call") * (X.age >= 60) + 0.1 * rng.normal(size=400)
        >>> learner = PolicyLearner(policy="tree", cost={"call": 0.5}, random_state=0)
        >>> print(learner.fit(X, y, action).to_sql())
        CASE
          WHEN "age" BETWEEN 60 AND 1e308 THEN 'call'
          ELSE 'wait'
        END
    """

    # With scikit-learn's metadata routing on, a search hands these to both methods unasked.
    __metadata_request__fit = dict.fromkeys([*_ROW_ARGUMENTS, "outcome", "item_features"], True)
    __metadata_request__score = dict.fromkeys([*_ROW_ARGUMENTS, "item_features"], True)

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
        max_depth: int = 2,
        cost: CostLike = None,
        budget: float | None = None,
        safe_action: Label = None,
        guardrails: GuardrailsLike = None,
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
        self.max_depth = max_depth
        self.cost = cost
        self.budget = budget
        self.safe_action = safe_action
        self.guardrails = guardrails

    def _goal(self) -> Goal:
        return Goal(
            policy=self.policy,
            max_depth=self.max_depth,
            caution=self.caution,
            safe_action=self.safe_action,
            cost=self.cost,
            budget=self.budget,
            guardrails=checked_guardrails(self.guardrails),
        )

    @one_blas_thread()
    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        action: ColumnLike = None,
        propensity: ColumnLike = None,
        groups: ColumnLike = None,
        item_features: TableLike = None,
        sample_weight: ColumnLike = None,
        randomized: bool = False,
        time: ColumnLike = None,
        allowed: TableLike = None,
        counts: ColumnLike = None,
        outcome: Label = None,
        cost: TableLike = None,
    ) -> Self:
        """Learns the policy on some rows, and measures it on the others.

        Most arguments are those of `PolicyEvaluator.fit`. With `time`, the latest rows are held
        out. Of a long Dask table, a random 500,000 rows are read.

        Args:
            outcome: The column of y to improve, if y has more than that and the guardrails'.
            cost: Each row's own costs, with a column for each action whose cost differs by row.
                For a dose it is one column, the cost of a unit.
        """
        goal, settings = self._goal(), Settings.of(self, X)
        y, guarded = goal.outcomes(y, outcome)
        given = Given(
            y,
            action,
            propensity=propensity,
            groups=groups,
            randomized=randomized,
            sample_weight=sample_weight,
            time=time,
            allowed=allowed,
            counts=counts,
        )
        logged = self._checked(X, given, item_features, settings)
        if logged.whole.y.shape[1] > 1 and not goal.guardrails:
            problem = "A policy is learned for one outcome. Combine the columns of y, or pass "
            raise InputError(problem, Argument("outcome"), ".")

        # The rule, from the training rows' outcomes.
        training = Training.fit(
            logged, goal, settings, holdout=self.holdout, guarded=guarded, cost=cost
        )
        learned = training.learn()
        policy = Policy(
            contexts=training.contexts,
            rule=learned.rule,
            coverage=None,
            actions=learned.actions,
            safe=learned.safe,
            costs=training.costs,
            outcome=y.columns[0] if goal.guardrails or outcome is not None else None,
        )

        # Its gains, from the others'.
        judge = Judge.of_held_out(training, logged.items(training.costs))
        cases = training.cases_at(judge.rows)
        assessment = Assessment.of(training, learned, judge, cases)
        if len(logged.rows) < logged.whole.n_rows:
            assessment = assessment.noted(
                f"The rule was learned and judged on a random {len(logged.rows):,} of the table's "
                f"{logged.whole.n_rows:,} rows."
            )
        self.holdout_ = logged.positions[training.held]
        self._list = None
        if learned.safe is not None:
            safe = decisions(learned.singles[learned.safe], cases)
            self._list = HeldOutList(judge, policy.offers(cases), safe)

        if isinstance(learned.rule, TreeRule):
            contexts, rule, coverage = narrowed(training.contexts, learned.rule, training.cases)
            policy = replace(policy, contexts=contexts, rule=rule, coverage=coverage)
        return self._take(policy, logged.encodings[0].space.kind, assessment)

    def _checked(
        self, X: TableLike, given: Given, item_features: TableLike, settings: Settings
    ) -> DecisionLog:
        return DecisionLog.check(
            X,
            given,
            item_features=item_features,
            action_type=self.action_type,
            slate_kernel=self.slate_kernel,
            seed=settings.seed,
        )

    def _take(self, policy: Policy, action_type: str, assessment: Assessment) -> Self:
        self.policy_, self.action_type_, self._card = policy, action_type, assessment.card
        self.columns_ = list(policy.contexts.kinds)
        self.n_features_in_ = len(policy.contexts.names)
        self.actions_ = actions = policy.actions
        self.safe_action_ = None if actions is None or policy.safe is None else actions[policy.safe]
        self.gain_ = assessment.gain
        self.gain_over_single_ = assessment.gain_over_single
        self.gain_over_safe_ = assessment.gain_over_safe
        self.cost_ = assessment.cost
        self.guardrails_ = assessment.guardrails
        self.best_single_ = self._card.best_single
        self.random_shares_ = self._card.random_shares
        shares = self._card.shares
        self.shares_ = None if shares is None else pd.Series(shares, actions)
        return self

    @property
    def rule_(self) -> Rule:
        return self.policy_.rule

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the log's columns, if they are text."""
        return self.policy_.contexts.feature_names

    @property
    def _policy(self) -> Policy:
        check_is_fitted(self)
        return self.policy_

    # Applying the policy

    def predict(
        self,
        X: TableLike,
        item_features: TableLike = None,
        allowed: TableLike = None,
        cost: TableLike = None,
    ) -> np.ndarray:
        """The best action for each row.

        Args:
            X: The rows' contexts.
            item_features: For rows that have their own items.
            allowed: A column for each action, false where it is closed. No row gets a closed
                action. A tree then gives the safe one, or else the first that is open.
            cost: Each row's own costs, if `fit` had them. A tree needs none.
        """
        cases = self._policy.cases(X, item_features=item_features, allowed=allowed, cost=cost)
        return self.rule_.predict(cases)

    def predict_proba(
        self,
        X: TableLike,
        action: ColumnLike = None,
        item_features: TableLike = None,
        allowed: TableLike = None,
        cost: TableLike = None,
    ) -> np.ndarray:
        """A stochastic policy whose likeliest action is `predict`'s.

        With `action`, the probability of each row's action, or for doses its density. A rule with a
        few amounts gives any other dose 0. Without, the (n, K) probabilities in `actions_` order,
        or for slates each item's of coming first.
        """
        cases = self._policy.cases(X, item_features=item_features, allowed=allowed, cost=cost)
        if is_dask(action):
            action = gather(as_table(X), action=action)["action"]
        return self.policy_.predict_proba(cases, action)

    def rank(self, X: TableLike, allowed: TableLike = None, cost: TableLike = None) -> pd.DataFrame:
        """The rows as a list that can be cut anywhere. It has X's index, and three columns.

        `best_offer` is the row's action or, if that is the safe one, the best of the others.
        `expected_gain` is what the offer is expected to improve the outcome by, against the safe
        action and net of cost. `rank` counts from 1: first the rows that get their offer, and then
        the rest, each by falling gain.
        """
        cases = self._policy.cases(X, allowed=allowed, cost=cost)
        offers = self.policy_.offers(cases)
        places = ranks(offers.gains, offers.is_taken)
        columns = {"best_offer": offers.actions, "expected_gain": offers.gains, "rank": places}
        return pd.DataFrame(columns, index=cases.frame.index)

    def supported(
        self, X: TableLike, allowed: TableLike = None, cost: TableLike = None
    ) -> np.ndarray:
        """False for rows whose action is a guess: they hold a level, a gap or a size of number
        that the log never showed, or get a discrete action that it never took for their like.

        For a tree, the latter may depend on columns that it does not ask about. If X lacks them,
        every row that may be such a guess is False.
        """
        cases = self._policy.cases(X, allowed=allowed, cost=cost)
        return self.policy_.supported(X, cases)

    # Judging it

    @one_blas_thread()
    def ranking(self, level: float = 0.95) -> QiniCurve:
        """What it gains to cut `rank`'s list at each share, net of cost, on the held-out rows."""
        return self._held_out_list.curve(level)

    @one_blas_thread()
    def calibration(self) -> pd.DataFrame:
        """For each fifth of `rank`'s list, the `predicted` effect of its offers, net of cost, and
        the one `found` on the held-out rows, with its 95% interval."""
        return self._held_out_list.calibration()

    @property
    def _held_out_list(self) -> HeldOutList:
        if self._policy.safe is None:
            raise InputError("Only a rule with a few actions or amounts makes a list.")
        found: HeldOutList | None = getattr(self, "_list", None)
        if found is None:
            raise InputError("A stored or pickled learner keeps no logged row. Fit it again.")
        return found

    def score(
        self,
        X: TableLike,
        y: ColumnLike,
        action: ColumnLike = None,
        propensity: ColumnLike = None,
        item_features: TableLike = None,
        sample_weight: ColumnLike = None,
        time: ColumnLike = None,
        allowed: TableLike = None,
        counts: ColumnLike = None,
        cost: TableLike = None,
    ) -> float:
        """The policy's gain over the logged actions of these rows, net of cost. It is doubly
        robust, and greater when better. The arguments are as in `fit`.

        Without `action` these rows say nothing of a policy. It then warns, and gives `gain_`.
        """
        policy, sign = self._policy, 1 if self.greater_is_better else -1
        if action is None:
            warnings.warn(NO_ACTION, stacklevel=2)
            return sign * self.gain_.value
        y, _ = self._goal().outcomes(y, policy.outcome)
        given = Given(
            y,
            action,
            propensity=propensity,
            sample_weight=sample_weight,
            time=time,
            allowed=allowed,
            counts=counts,
        )
        settings = Settings.of(self, X)
        logged = self._checked(X, given, item_features, settings)
        own_items = item_features if np.ndim(item_features) == 3 else None
        cases = policy.cases(X, item_features=own_items, allowed=allowed, cost=cost)
        judge = Judge(
            nuisances=best_model(logged.encodings, settings),
            rows=np.arange(len(logged.rows)),
            costs=policy.costs,
            cost_table=logged.cost_table(policy.costs, cost),
            items=logged.items(policy.costs),
        )
        [result] = judge.results([decisions(policy.rule, cases[logged.positions])])
        return sign * result.gain_over(judge.logged(), "learned − logged").value

    # Shipping it

    def to_sql(self, dialect: str = "standard") -> str:
        """A tree as one SQL expression, which decides as `predict` does.

        The database must hold numbers as numbers, and durations as seconds. Dates may be ISO 8601
        text, clock times text such as `8:24`, and booleans 1 and 0, `true` and `false`, or `yes`
        and `no`. Categories are compared as text, without their padding. NULL, NaN and empty text
        are gaps, so `x >= 60` is written `x BETWEEN 60 AND 1e308`, which NaN fails. A threshold of
        0.7 is written 0.699999988, so that float32 and float64 agree. An array's columns are named
        `x0`, `x1` and so on.

        Args:
            dialect: "standard", "sqlite", "mysql", "spark", "bigquery" or "snowflake". The standard
                one needs dates that are held as text to be in UTC, and trims no line ends.
        """
        return self._policy.to_sql(dialect)

    def save(self, path: str | Path) -> None:
        """Write the policy and its estimates, and no logged row, for `cme.load` to read."""
        policy, over_safe = self._policy, self.gain_over_safe_
        saved = SavedLearner(
            parameters=plain_parameters(self),
            policy=policy,
            action_type=self.action_type_,
            card=self._card,
            gain=SavedEstimate.of(self.gain_),
            gain_over_single=SavedEstimate.of(self.gain_over_single_),
            gain_over_safe=None if over_safe is None else SavedEstimate.of(over_safe),
            cost=SavedEstimate.of(self.cost_),
            guardrails={name: SavedEstimate.of(mean) for name, mean in self.guardrails_.items()},
        )
        storage.save(path, saved)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_list"}

    def __str__(self) -> str:
        if not hasattr(self, "policy_"):
            return repr(self)
        spends = bool(self.cost_.value) or self.budget is not None
        estimates = [self.gain_, self.gain_over_single_, *[self.cost_] * spends]
        return "\n".join(map(str, [self.rule_, *estimates, *self.guardrails_.values()]))


def restored(saved: SavedLearner) -> PolicyLearner:
    """The learner that a file holds."""
    assessment = Assessment(
        card=saved.card,
        gain=saved.gain.restore(),
        gain_over_single=saved.gain_over_single.restore(),
        gain_over_safe=saved.gain_over_safe.restore() if saved.gain_over_safe else None,
        cost=saved.cost.restore(),
        guardrails={name: mean.restore() for name, mean in saved.guardrails.items()},
    )
    return PolicyLearner(**saved.parameters)._take(saved.policy, saved.action_type, assessment)
