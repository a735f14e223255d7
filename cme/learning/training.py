"""The learner's fits to its training rows, and its choice of a method for each kind of action."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions import Continuous, Discrete, Slate
from cme.data.log import Log
from cme.data.table import MemoryTable, TableLike, as_frame
from cme.estimation.encoding import Encoded
from cme.estimation.fitting import best_model
from cme.features.adaptive import Geometry
from cme.learning.discrete.dose_grid import dose_evidence, dose_grid, dose_regions
from cme.learning.discrete.evidence import Evidence
from cme.learning.discrete.problem import safe_action
from cme.learning.discrete.regions import find_regions
from cme.learning.discrete.tree_problem import TreeProblem
from cme.learning.discrete.value_problem import ValueProblem
from cme.learning.goal import Goal, labels_of, own_items
from cme.learning.gradients.ascent import SINGLE_STEPS, STEPS, RankingProblem, learn_doses
from cme.learning.gradients.objective import Objective, geometry_of
from cme.learning.guardrails import working_bounds
from cme.learning.holdout import held_out
from cme.learning.limits import Limits
from cme.learning.log import DecisionLog
from cme.learning.rules.base import Cases, Rule
from cme.learning.rules.basis import Basis
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.costs import Costs
from cme.learning.rules.surrogate import Surrogate
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.settings import Settings

POOL_ROWS, POOL_SCORES = 250_000, 10_000_000  # that a rule is chosen on: rows, and rows × actions


def as_the_rule_reads(log: Log, contexts: ContextColumns) -> Log:
    """An in-memory log with the encoder that is stored with the rule, which has no rare levels."""
    table = MemoryTable.of(contexts.read(log.table.take(np.arange(log.n_rows))))
    return replace(log, table=table, sample_frame=table.take(log.sample), encoder=contexts.encoder)


@dataclass(frozen=True, eq=False)
class Learned:
    """A `rule`, and the plain policies that it is compared with.

    Attributes:
        single: The best rule that gives everyone one action.
        actions: Those that a row gets one of. None for slates, and for doses without a grid.
        random_shares: Under limits, each action's share in the best way to give them at random.
        safe: The position of the safe action, if there are few actions. `singles` then holds the
            rule that gives each of them to everyone.
        on_pool: The rule's action for each row of the pool, if the search has already found it.
    """

    rule: Rule
    single: Rule
    actions: np.ndarray | None = None
    random_shares: np.ndarray | None = None
    safe: int | None = None
    singles: tuple[Rule, ...] = ()
    on_pool: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Training:
    """A log, with the fits to the rows of it that are not `held`.

    Attributes:
        nuisances: The fit to the outcome that the rule is to improve.
        guarded: The position among the log's outcomes of each of the goal's `guarded`.
        row_costs: (n, K), if costs differ by row.
    """

    goal: Goal
    log: Log
    held: np.ndarray
    nuisances: Nuisances
    guarded: list[int]
    contexts: ContextColumns
    costs: Costs
    row_costs: np.ndarray | None

    @classmethod
    def fit(
        cls,
        logged: DecisionLog,
        goal: Goal,
        settings: Settings,
        *,
        holdout: float,
        guarded: list[int],
        cost: TableLike,
    ) -> Training:
        """Holds out that share of the rows, and fits the others. `cost` holds any rows' own."""
        log, space = logged.encodings[0]
        costs = goal.costs(space, cost)
        row_costs = None if cost is None else logged.cost_table(costs, cost)
        if row_costs is not None and isinstance(space, Discrete):
            costs.refuse_amounts_spent(row_costs, action=log.action, allowed=log.allowed)
        held = held_out(log, holdout)
        train, frame = np.flatnonzero(~held), as_frame(log.table.raw)
        contexts = ContextColumns.fit(log.encoder, frame)
        parts = [
            Encoded(as_the_rule_reads(each.log.part(train), contexts), each.space)
            for each in logged.encodings
        ]
        nuisances = best_model(parts, settings)
        return cls(
            goal=goal,
            log=next(each.log for each in logged.encodings if each.space is nuisances.space),
            held=held,
            nuisances=nuisances,
            guarded=guarded,
            contexts=contexts.with_codes(nuisances.outcome.codes, frame),
            costs=costs,
            row_costs=row_costs,
        )

    @cached_property
    def pool(self) -> np.ndarray:
        """The rows on which the rule is chosen and its limits are counted, in random order."""
        space = self.nuisances.space
        width = len(space.ids) if isinstance(space, Slate) else space.n_cells
        return np.argsort(self.log.uniforms)[: min(POOL_ROWS, POOL_SCORES // max(width, 1))]

    @cached_property
    def actions(self) -> np.ndarray | None:
        """Those that a row gets one of, which for doses is a grid if the goal needs one."""
        space = self.nuisances.space
        if isinstance(space, Continuous) and self.goal.needs_grid(space, self.costs):
            return dose_grid(space, self.nuisances.log.action)
        return labels_of(space)

    def cost_table(self, rows: np.ndarray) -> np.ndarray:
        """These rows' costs, as `Costs.table` gives them."""
        return self.costs.table(None, len(rows)) if self.row_costs is None else self.row_costs[rows]

    def cases_at(self, rows: np.ndarray) -> Cases:
        frame = self.contexts.read(self.log.table.take(rows))
        items, costs = own_items(self.nuisances.space), None
        if self.row_costs is not None and self.actions is not None:
            costs = self.costs.of_each(self.row_costs[rows], self.actions)
        return Cases(
            frame,
            self.contexts.encode(frame),
            items=None if items is None else items[rows],
            allowed=None if self.log.allowed is None else self.log.allowed[rows],
            costs=costs,
        )

    @cached_property
    def cases(self) -> Cases:
        """Those of the pool."""
        return self.cases_at(self.pool)

    def learn(self) -> Learned:
        goal, space = self.goal, self.nuisances.space
        rng = np.random.default_rng(self.nuisances.settings.seed)
        basis = _basis(self.nuisances, rng) if goal.policy == "kernel" else None
        if isinstance(space, Slate):
            return self._ranking(space, basis or Basis.linear(), rng)
        if self.actions is not None:
            return self._discrete(self.actions, basis, rng)
        objective = Objective.fit(self.nuisances, goal.caution)
        doses = learn_doses(objective, basis or Basis.linear(), STEPS, rng)
        return Learned(doses, single=learn_doses(objective, Basis.linear(0.0), SINGLE_STEPS, rng))

    def _ranking(self, space: Slate, basis: Basis, rng: np.random.Generator) -> Learned:
        """A rule for items or slates."""
        goal, objective = self.goal, Objective.fit(self.nuisances, self.goal.caution)
        costs = np.broadcast_to(self.costs.amounts, len(space.ids))
        goal.check_budget(space.ids, costs[None], np.ones(1))
        limits = Limits.of_budget(costs, goal.budget, self.log.weights[self.pool])
        budget = limits.each[0].bound if limits.each else np.inf
        problem = RankingProblem(objective, np.flatnonzero(~self.held)[objective.rows], costs)
        single = problem.learn(Basis.linear(0.0), SINGLE_STEPS, rng, most_cost=budget)
        if not limits.each:
            return Learned(problem.learn(basis, STEPS, rng), single, self.actions)
        rule = problem.learn_within(limits, self.cases, basis, rng)
        shares = problem.random_shares(single, budget, self.cases[:1], rng)
        return Learned(rule, single, self.actions, random_shares=shares)

    def _discrete(
        self, actions: np.ndarray, basis: Basis | None, rng: np.random.Generator
    ) -> Learned:
        """A rule that gives one of a few actions or doses."""
        goal, space = self.goal, self.nuisances.space
        weights, scored = self.log.weights[self.pool], ~self.held[self.pool]
        costs = self.costs.of_each(self.cost_table(self.pool), actions)
        goal.check_budget(actions, costs, weights)
        mean_costs = costs[0] if self.row_costs is None else weights @ costs / weights.sum()
        safe = safe_action(
            goal.safe_action,
            actions,
            counts=space.counts if isinstance(space, Discrete) else -np.abs(actions),
            costs=mean_costs,
            is_budgeted=goal.budget is not None,
        )
        sign = 1 if self.nuisances.settings.greater_is_better else -1
        aim = self._evidence(self.nuisances, goal.caution).signed(sign, less=costs[scored])
        budget = Limits.of_budget(costs, goal.budget, weights)
        limits, side_effects = self._with_guardrails(budget, aim, rng)
        problem = (TreeProblem if goal.policy == "tree" else ValueProblem)(
            actions=actions,
            evidence=aim,
            pool=self.cases,
            scored=scored,
            costs=mean_costs,
            limits=limits,
            side_effects=side_effects,
            safe=safe,
            caution=goal.caution if isinstance(space, Discrete) else 0.0,  # a dose's is in its Q
        )
        if isinstance(problem, TreeProblem):
            rule, chosen = problem.rule(self.contexts.kinds, goal.max_depth, rng)
        else:
            rule, chosen = problem.rule(basis, rng)
        singles = tuple(map(problem.single_rule, range(len(actions))))
        return Learned(
            rule,
            single=singles[problem.best_single()],
            actions=actions,
            random_shares=problem.random_shares() if limits.each else None,
            safe=safe,
            singles=singles,
            on_pool=actions[chosen],
        )

    def _evidence(
        self, fit: Nuisances, caution: float = 0.0, like: Evidence | None = None
    ) -> Evidence:
        """On the pool's training rows, for one outcome. It bars what `like` does, if given."""
        scored = ~self.held[self.pool]
        rows, x = (np.cumsum(~self.held) - 1)[self.pool[scored]], self.cases.x[scored]
        if isinstance(fit.space, Discrete):
            regions = like.regions if like else find_regions(fit.support, fit.log)
            return Evidence.fit(fit, rows, x, regions)
        assert self.actions is not None
        objective = Objective.fit(fit, caution)
        regions = like.regions if like else dose_regions(objective, self.actions)
        return dose_evidence(objective, self.actions, rows, x, regions)

    def _with_guardrails(
        self, budget: Limits, aim: Evidence, rng: np.random.Generator
    ) -> tuple[Limits, tuple[Surrogate, ...]]:
        """All the limits on the pool, and the function that predicts each guardrail's usage."""
        guardrails, first = self.goal.guardrails, self.nuisances
        if not guardrails:
            return budget, ()
        evidence, predictions = {}, {}
        for name, column in zip(self.goal.guarded, self.guarded, strict=True):
            fit = Nuisances.fit(first.log, first.space, first.settings, column) if column else first
            evidence[name] = self._evidence(fit, like=aim)
            predictions[name] = Surrogate.fit(aim.x, evidence[name].values, _basis(fit, rng), rng)

        usages = [evidence[each.column].signed(each.sign) for each in guardrails]
        on_scored = budget.on(~self.held[self.pool])
        bounds = working_bounds(guardrails, usages, aim=aim, budget=on_scored)
        side_effects = tuple(predictions[each.column].times(each.sign) for each in guardrails)
        limits = budget.plus(
            replace(guardrail.limit(side_effect(self.cases.x)), bound=bound)
            for guardrail, side_effect, bound in zip(guardrails, side_effects, bounds, strict=True)
        )
        return limits, side_effects


def _basis(nuisances: Nuisances, rng: np.random.Generator) -> Basis:
    """Gaussian features along the columns that a fit found to matter."""
    x, geometry = nuisances.data.sample_x, geometry_of(nuisances)
    n_curves = None if isinstance(nuisances.space, Discrete) else 0
    curves = geometry.directions[: x.shape[1], :n_curves]
    return Basis.fit(x, rng, Geometry(geometry.relevance[: x.shape[1]], curves))
