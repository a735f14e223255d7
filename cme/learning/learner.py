"""Learn a policy on one part of a log, and measure its gain on the other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme import storage
from cme.actions import Discrete
from cme.actions.slate import Slate, item_table
from cme.data.circumstances import allowed_table
from cme.data.columns import ColumnLike, Label, check_aligned, find_labels, to_pandas
from cme.data.given import Given
from cme.data.log import Seed, gather
from cme.data.table import TableLike, as_frame, as_table, is_dask
from cme.errors import Argument, InputError
from cme.estimation.encoding import Encoded, check_log
from cme.estimation.fitting import best_model
from cme.kernels import Kernel
from cme.learning.budget import Costs
from cme.learning.discrete.problem import safe_action
from cme.learning.judge import Card, Verdict
from cme.learning.rules.base import Cases, Rule
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.coverage import Coverage, narrowed
from cme.learning.rules.dialects import dialect_named
from cme.learning.rules.discrete import DiscreteRule, TreeRule
from cme.learning.rules.saved import SavedEstimate, plain_parameters
from cme.learning.rules.sql import as_sql
from cme.learning.training import (
    Lesson,
    Wanted,
    as_the_rule_reads,
    fallback_order,
    gathered,
    held_out,
)
from cme.nuisance.settings import Settings

POLICIES = ("kernel", "linear", "tree")
MAX_DEPTH = 6  # a deeper tree can no longer be read, which is what a tree is for


class PolicyLearner(BaseEstimator):
    """Who should get which action: a label, an item, a dose or a slate.

    Actions that the log does not support in a context are barred there if discrete, and penalised
    otherwise. The policy is not refitted on the held-out rows, so `gain_` describes the very
    policy that `predict` applies.

    Args:
        greater_is_better: False minimises the outcome.
        random_state: Fixes every draw.
        policy: "kernel", "linear", or for discrete actions "tree".
        caution: Leave `safe_action` only for an action that beats it by this many standard
            errors. For doses, slates and items, maximise the prediction less that many.
        holdout: The share of rows, or of groups, kept to measure the gain.
        outcome_model: As in `PolicyEvaluator`, like the five arguments that follow.
        max_depth: The most questions that a tree asks about one row.
        cost: What actions or items cost, in the outcome's units. Those not named are free.
        budget: The greatest mean cost a row.
        safe_action: By default the cheapest action; among equals, one named as a control, or else
            the one that the log takes most.

    Attributes:
        rule_: The policy. A tree prints as its questions.
        gain_: An `Estimate` of the policy minus the log, net of cost, on the held-out rows. With
            `greater_is_better=False` an improvement is negative.
        gain_over_single_: The same against the best policy that ignores the context:
            `random_shares_` if there is one, and else `best_single_` for everyone.
        best_single_: The best action to give everyone, within the budget.
        random_shares_: If a budget is better spent at random than on one action for all, the two
            actions' shares in that, as a dict with the cheaper first. Otherwise None.
        columns_: The columns that `predict` reads: for a tree, only those that it asks about.
        cost_: An `Estimate` of the policy's mean cost a row.
        shares_: For labels and items, the share of the rows that gets each.
        holdout_: The positions of the held-out rows. It is not saved.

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
        cost: Costs = None,
        budget: float | None = None,
        safe_action: Label = None,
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

    def _wanted(self) -> Wanted:
        if self.policy not in POLICIES:
            problem = f" must be 'kernel', 'linear' or 'tree', not {self.policy!r}."
            raise InputError(Argument("policy"), problem)
        if not (isinstance(self.holdout, Real) and 0.05 <= self.holdout <= 0.95):
            problem = f" must be a share between 0.05 and 0.95, not {self.holdout!r}."
            raise InputError(Argument("holdout"), problem)
        if not (isinstance(self.caution, Real) and 0 <= self.caution < np.inf):
            problem = f" must be at least 0 standard errors, and finite, not {self.caution!r}."
            raise InputError(Argument("caution"), problem)
        if not (isinstance(self.max_depth, Integral) and 0 <= self.max_depth <= MAX_DEPTH):
            problem = f" must be a whole number from 0 to {MAX_DEPTH}, not {self.max_depth!r}."
            raise InputError(Argument("max_depth"), problem)
        return Wanted(
            self.policy, self.max_depth, self.caution, self.safe_action, self.cost, self.budget
        )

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
    ) -> Self:
        """The arguments are those of `PolicyEvaluator.fit`, with one outcome. Of a long Dask
        table, a random 500,000 rows are read. With `time`, the latest rows are held out."""
        wanted = self._wanted()
        settings = Settings.of(self, X)
        given = Given(
            y,
            action,
            propensity=propensity,
            groups=groups,
            randomized=randomized,
            sample_weight=sample_weight,
            time=time,
            allowed=allowed,
        )
        if is_dask(action) and item_features is not None:  # the logged items' costs are looked up
            table, given = given.beside(X)
            X = None if X is None else table.raw
        logs = check_log(
            X,
            given,
            seed=settings.seed,
            action_type=self.action_type,
            item_features=item_features,
            slate_kernel=self.slate_kernel,
        )
        if logs[0].log.y.shape[1] > 1:
            raise InputError("A policy is learned for one outcome. Combine the columns of y.")
        costs, n_rows = wanted.costs(logs[0].space), logs[0].log.n_rows
        logs, rows = gathered(logs)
        held = held_out(logs[0].log, self.holdout)

        # The rule, from the training rows' outcomes.
        train = np.flatnonzero(~held)
        contexts = ContextColumns.fit(logs[0].log.encoder, as_frame(logs[0].log.table.raw))
        parts = [Encoded(as_the_rule_reads(log.part(train), contexts), own) for log, own in logs]
        model = best_model(parts, settings)
        whole = next(log for log, own in logs if own is model.space)
        fallbacks = None
        if isinstance(model.space, Discrete):
            safe = safe_action(self.safe_action, model.space, costs, self.budget is not None)
            fallbacks = fallback_order(safe, len(costs))
        lesson = Lesson.of(whole, held, model, contexts, fallbacks)
        learned = lesson.learn(wanted, costs)

        # Its gains, from the others'.
        priced = isinstance(model.space, Slate) and costs.any()
        items = np.asarray(to_pandas(given.action))[rows] if priced else None
        verdict = Verdict.of(lesson, learned, wanted, costs, items)
        if len(rows) < n_rows:
            verdict = verdict.noted(
                f"The rule was learned and judged on a random {len(rows):,} of the table's "
                f"{n_rows:,} rows."
            )
        self.holdout_ = rows[held]
        rule, coverage = learned.rule, None
        if isinstance(rule, TreeRule):
            contexts, rule, coverage = narrowed(contexts, rule, lesson.cases)
        return self._take(contexts, rule, coverage, model.space.kind, verdict)

    def _take(
        self,
        contexts: ContextColumns,
        rule: Rule,
        coverage: Coverage | None,
        kind: str,
        verdict: Verdict,
    ) -> Self:
        self.contexts_, self.rule_, self.coverage_ = contexts, rule, coverage
        self.action_type_ = kind
        self.n_features_in_ = len(contexts.logged or contexts.kinds)
        self.columns_, self._card = list(contexts.kinds), (card := verdict.card)
        self.gain_, self.gain_over_single_ = verdict.gain, verdict.gain_over_single
        self.cost_, self.best_single_ = verdict.cost, card.best_single
        self.actions_, self.safe_action_ = card.actions, card.safe_action
        self.random_shares_ = card.random_shares
        self.shares_ = None if card.shares is None else pd.Series(card.shares, card.actions)
        return self

    def _cases(
        self, X: TableLike, item_features: TableLike = None, allowed: TableLike = None
    ) -> Cases:
        check_is_fitted(self)
        frame, own = self.contexts_.frame(X), None
        if item_features is not None:
            own = item_table(item_features, len(frame))[0]
        cases = Cases(frame, self.contexts_.encode(frame), own)
        if allowed is None:
            return cases
        if not isinstance(self.rule_, DiscreteRule):
            raise InputError(Argument("allowed"), " needs a few discrete actions.")
        actions = self.rule_.actions
        fallbacks = fallback_order(int(find_labels([self.safe_action_], actions)[0]), len(actions))
        return replace(
            cases, allowed=allowed_table(allowed, actions, len(frame)), fallbacks=fallbacks
        )

    def predict(
        self, X: TableLike, item_features: TableLike = None, allowed: TableLike = None
    ) -> np.ndarray:
        """The best action for each row. `item_features` is for rows that have their own items.

        With `allowed`, a column for each action, no row gets one that is closed to it. A tree then
        gives the safe action, or else the first that is open.
        """
        cases = self._cases(X, item_features, allowed)
        return self.rule_.predict(cases)

    def predict_proba(
        self,
        X: TableLike,
        action: ColumnLike = None,
        item_features: TableLike = None,
        allowed: TableLike = None,
    ) -> np.ndarray:
        """A stochastic policy whose likeliest action is `predict`'s.

        With `action`, the probability of each row's action, or for doses its density. Without, the
        (n, K) probabilities in `actions_` order, or for slates each item's of coming first.
        """
        cases = self._cases(X, item_features, allowed)
        if is_dask(action):
            action = gather(as_table(X), action=action)["action"]
        check_aligned(len(cases.x), action=action)
        return self.rule_.predict_proba(cases, to_pandas(action))

    def supported(self, X: TableLike) -> np.ndarray:
        """False for rows whose action is a guess: they hold a level, a gap or a size of number
        that the log never showed, or get a discrete action that it never took for their like.

        For a tree, the latter may depend on columns that it does not ask about. If X lacks them,
        every row that may be such a guess is False.
        """
        cases = self._cases(X)
        if self.coverage_ and (found := self.coverage_.supported(X)) is not None:
            return found
        return ~(self.contexts_.outside(cases.frame) | self.rule_.unsupported(cases))

    def to_sql(self, dialect: str = "standard") -> str:
        """A tree as one SQL expression. `dialect` is "standard", "sqlite", "mysql", "spark",
        "bigquery" or "snowflake"."""
        check_is_fitted(self)
        if not isinstance(self.rule_, TreeRule):
            raise InputError("Only a tree can be SQL. Fit with ", Argument("policy", "tree"), ".")
        tree, notations = self.rule_, self.contexts_.notations
        return as_sql(tree.root, tree.actions, dialect_named(dialect), notations)

    def save(self, path: str | Path) -> None:
        """Write the policy and its estimates, and no logged row, for `cme.load` to read."""
        check_is_fitted(self)
        fitted = self.contexts_, self.rule_, self.coverage_, self.action_type_, self._card
        estimates = map(SavedEstimate.of, (self.gain_, self.gain_over_single_, self.cost_))
        storage.save(path, SavedLearner(plain_parameters(self), *fitted, *estimates))

    def __str__(self) -> str:
        if not hasattr(self, "rule_"):
            return repr(self)
        spends = bool(self.cost_.value) or self.budget is not None
        estimates = [self.gain_, self.gain_over_single_, *[self.cost_] * spends]
        return "\n".join(map(str, [self.rule_, *estimates]))


@storage.storable("policy learner")
@dataclass(frozen=True, eq=False)
class SavedLearner:
    parameters: dict[str, Label]
    contexts: ContextColumns
    rule: Rule
    coverage: Coverage | None
    action_type: str
    card: Card
    gain: SavedEstimate
    gain_over_single: SavedEstimate
    cost: SavedEstimate

    def restore(self) -> PolicyLearner:
        learner = PolicyLearner(**self.parameters)
        estimates = (saved.restore() for saved in (self.gain, self.gain_over_single, self.cost))
        verdict = Verdict(self.card, *estimates)
        return learner._take(self.contexts, self.rule, self.coverage, self.action_type, verdict)
