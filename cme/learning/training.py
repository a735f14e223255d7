"""The learner's split of the log, and its choice of a method for each kind of action."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cme.actions import ActionSpace, Catalogue, Continuous, Discrete, Slate
from cme.data.columns import Label, label_text
from cme.data.log import MIN_GROUPS, Log
from cme.data.table import MemoryTable
from cme.errors import Argument, InputError
from cme.estimation.encoding import Encoded
from cme.features.adaptive import Geometry
from cme.learning.budget import Costs, Spending, action_costs
from cme.learning.discrete.evidence import Evidence
from cme.learning.discrete.problem import DiscreteProblem, safe_action
from cme.learning.gradients.ascent import SINGLE_STEPS, STEPS, RankingProblem, learn_doses
from cme.learning.gradients.objective import Objective, geometry_of
from cme.learning.rules.base import Cases, Rule
from cme.learning.rules.basis import Basis
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.discrete import TreeRule
from cme.learning.rules.tree import Decision
from cme.nuisance.nuisances import Nuisances

MIN_ROWS = 20  # on each side of the split; with fewer, its folds cannot be filled
SLOTS = 100  # they are dealt in turn, so the held-out ones are spread evenly among them
POOL_ROWS, POOL_SCORES = 250_000, 10_000_000  # that a rule is chosen on: rows, and rows × actions
GATHERED_ROWS, GATHERED_NUMBERS = 500_000, 25_000_000
"""Read into memory from a Dask table: enough to fill the pool and then measure the gain."""


def gathered(logs: list[Encoded]) -> tuple[list[Encoded], np.ndarray]:
    """The log in memory, or a random part of a long Dask table; and the positions of its rows."""
    whole = logs[0].log
    if whole.table.in_memory:
        return logs, np.arange(whole.n_rows)
    most = min(GATHERED_ROWS, GATHERED_NUMBERS // max(len(whole.encoder.labels), 1))
    rows = np.flatnonzero(whole.uniforms < most / whole.n_rows)
    part, found = whole.part(rows), []
    for log, space in logs:
        if isinstance(space, Slate) and (items := _own_items(space)) is not None:
            space = replace(space, items=items[rows])
        found.append(Encoded(replace(part, action=log.action[rows]), space))
    return found, rows


def held_out(log: Log, share: float) -> np.ndarray:
    """Which rows are kept to measure the gain: the latest, if the log has a clock; and whole
    groups, where there are groups."""
    slots = log.folds(SLOTS).astype(float)
    held = np.floor((slots + 1) * share) > np.floor(slots * share)
    if log.periods is not None:
        times = log.periods.times
        if log.groups is not None and not log.names_groups:
            times = pd.Series(times).groupby(log.groups).transform("mean").to_numpy()
        held = times > np.quantile(times, 1 - share, method="lower")
        held = held if held.any() else times == times.max()
    sides = slots[~held], slots[held]
    if any(len(side) < MIN_ROWS or len(np.unique(side)) < MIN_GROUPS for side in sides):
        raise InputError(
            f"Training and holdout need {MIN_ROWS} rows and {MIN_GROUPS} groups each, but would "
            f"get {len(sides[0])} and {len(sides[1])} rows. Log more, or change ",
            *(Argument("holdout"), "."),
        )
    return held


def as_the_rule_reads(log: Log, contexts: ContextColumns) -> Log:
    """An in-memory log with the encoder that is stored with the rule, which has no rare levels."""
    table = MemoryTable.of(contexts.read(log.table.take(np.arange(log.n_rows))))
    return replace(log, table=table, sample_frame=table.take(log.sample), encoder=contexts.encoder)


def fallback_order(safe: int, n_actions: int) -> np.ndarray:
    """Where a tree's action is closed: the safe action, and else the first that is open."""
    return np.append(safe, np.delete(np.arange(n_actions), safe))


def labels_of(space: ActionSpace) -> np.ndarray | None:
    """The actions that a row gets one of; None for doses and slates."""
    if isinstance(space, Catalogue):
        return space.ids
    return space.levels if isinstance(space, Discrete) else None


def _own_items(space: ActionSpace) -> np.ndarray | None:
    """(n, n_items, m), if each row has its own candidates."""
    items = space.items if isinstance(space, Slate) else None
    return items if items is not None and items.ndim == 3 else None


@dataclass(frozen=True, eq=False)
class Wanted:
    """The learner's parameters that shape its rule."""

    policy: str
    max_depth: int
    caution: float
    safe_action: Label
    cost: Costs
    budget: float | None

    def costs(self, space: ActionSpace) -> np.ndarray:
        """Each action's cost, once it is sure that this kind of action allows what is wanted."""
        labels = labels_of(space)
        if not isinstance(space, Discrete):
            only = f" needs a few discrete actions, but these are of the kind {space.kind!r}."
            if self.policy == "tree":
                raise InputError(Argument("policy", "tree"), only, " Group them into a few.")
            if self.safe_action is not None:
                raise InputError(Argument("safe_action"), only)
        elif space.n_cells < 2:
            only = (
                f" is {label_text(space.levels[0])!r} in every row, so there is no choice to learn."
            )
            raise InputError(Argument("action"), only, " Log at least two actions.")
        if labels is not None and _own_items(space) is None:
            costs = action_costs(self.cost, self.budget, labels)
            if isinstance(space, Discrete):
                safe_action(self.safe_action, space, costs, self.budget is not None)
            return costs
        if self.cost is not None or self.budget is not None:
            raise InputError(
                *(Argument("cost"), " and ", Argument("budget")),
                " need actions from one list. Subtract each logged action's cost from the outcome.",
            )
        return np.zeros(len(space.ids) if isinstance(space, Slate) else 0)


@dataclass(frozen=True, eq=False)
class Learned:
    """The `rule`, and the best that gives everyone one action. Under a budget, `random_shares`
    holds each action's share in the best way to give them out at random."""

    rule: Rule
    single: Rule
    random_shares: np.ndarray | None = None
    safe_action: Label = None


@dataclass(frozen=True, eq=False)
class Lesson:
    """`model` is fitted to the rows of `log` that are not `held`. `pool` lists rows of the whole
    log, in random order."""

    log: Log
    held: np.ndarray
    nuisances: Nuisances
    contexts: ContextColumns
    pool: np.ndarray
    fallbacks: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        log: Log,
        held: np.ndarray,
        nuisances: Nuisances,
        contexts: ContextColumns,
        fallbacks: np.ndarray | None,
    ) -> Lesson:
        space = nuisances.space
        width = len(space.ids) if isinstance(space, Slate) else space.n_cells
        pool = np.argsort(log.uniforms)[: min(POOL_ROWS, POOL_SCORES // max(width, 1))]
        return cls(log, held, nuisances, contexts, pool, fallbacks=fallbacks)

    def cases_at(self, rows: np.ndarray) -> Cases:
        frame = self.contexts.read(self.log.table.take(rows))
        items = _own_items(self.nuisances.space)
        return Cases(
            frame,
            self.contexts.encode(frame),
            items=None if items is None else items[rows],
            allowed=None if self.log.allowed is None else self.log.allowed[rows],
            fallbacks=self.fallbacks,
        )

    @cached_property
    def cases(self) -> Cases:
        return self.cases_at(self.pool)

    def learn(self, wanted: Wanted, costs: np.ndarray) -> Learned:
        nuisances, space, rng = (
            self.nuisances,
            self.nuisances.space,
            np.random.default_rng(self.nuisances.settings.seed),
        )
        budget = np.inf if wanted.budget is None else float(wanted.budget)
        spending, basis = Spending(costs, budget, self.log.weights[self.pool]), Basis.linear()
        if wanted.policy == "kernel":
            geometry, width = geometry_of(nuisances), nuisances.data.sample_x.shape[1]
            curves = geometry.directions[:width, : None if isinstance(space, Discrete) else 0]
            basis = Basis.fit(
                nuisances.data.sample_x, rng, Geometry(geometry.relevance[:width], curves)
            )
        if isinstance(space, Discrete):
            return self._discrete(wanted, space, spending, basis, rng)

        objective, flat = Objective.fit(nuisances, wanted.caution), Basis.linear(0.0)
        if isinstance(space, Continuous):
            doses = learn_doses(objective, basis, STEPS, rng)
            return Learned(doses, learn_doses(objective, flat, SINGLE_STEPS, rng))
        problem = RankingProblem(objective, np.flatnonzero(~self.held)[objective.rows], costs)
        single = problem.learn(flat, SINGLE_STEPS, rng, most_cost=budget)
        if wanted.budget is None:
            return Learned(problem.learn(basis, STEPS, rng), single)
        rule = problem.learn_within(spending, self.cases, basis, rng)
        return Learned(rule, single, problem.random_shares(single, budget, self.cases[:1], rng))

    def _discrete(
        self,
        wanted: Wanted,
        space: Discrete,
        spending: Spending,
        basis: Basis,
        rng: np.random.Generator,
    ) -> Learned:
        safe = safe_action(wanted.safe_action, space, spending.costs, wanted.budget is not None)
        scored = ~self.held[self.pool]
        rows = (np.cumsum(~self.held) - 1)[self.pool[scored]]
        evidence = Evidence.fit(self.nuisances, rows, self.cases.x[scored], spending.costs)
        problem = DiscreteProblem(
            space.levels, evidence, self.cases, scored, spending, safe, wanted.caution
        )
        rule = (
            problem.tree_rule(self.contexts.kinds, wanted.max_depth)
            if wanted.policy == "tree"
            else problem.value_rule(basis, wanted.policy == "kernel", rng)
        )
        single = TreeRule(space.levels, {}, Decision(problem.best_single()))
        random_shares = None if wanted.budget is None else problem.random_shares()
        return Learned(rule, single, random_shares, space.levels[safe])
