"""From the evidence on discrete actions to a rule: kernel, linear or tree."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from cme.checks.control import control_rank
from cme.checks.overlap import MAX_UNSUPPORTED
from cme.data.columns import Label, find_labels, label_text, suggest
from cme.data.disclosure import FEWEST_ROWS
from cme.data.log import SAMPLE_ROWS
from cme.errors import Argument, InputError
from cme.learning.discrete.evidence import Evidence
from cme.learning.discrete.orderings import orderings
from cme.learning.discrete.tree_search import Draft, TreeSearch, actions_of, finished
from cme.learning.limits import Limits, Lottery, prices_for
from cme.learning.rules.barred import barred_table
from cme.learning.rules.base import Cases
from cme.learning.rules.basis import Basis
from cme.learning.rules.discrete import Caution, DiscreteRule, TreeRule, ValueRule, kept_open
from cme.learning.rules.surrogate import Surrogate
from cme.learning.rules.tree import Decision

WORTH_PERSONALISING = 0.75  # standard errors of expected gain; with less, one action is as good
SCORE_SHARE, MAX_SCORE_SHARE = 2.5, 0.5
"""A tree is fitted to the values plus a share of the scores' departures from them, which place a
threshold more sharply but add noise. The share is the first number times the values' spread over
the departures', up to the second."""
BARRED_COST = 3.0  # times the greatest difference between values: no tree gains by a barred action
LEAST_Z = 0.1  # keeps a personal error finite where nothing personal was found
TEMPERATURE = 0.25  # of a typical standard error: the stochastic policy varies only near a tie
LINEAR_SOFTNESS = (
    0.2  # the temperature of the softmax that trains a linear rule, in values' spreads
)
LINEAR_PENALTY, LINEAR_STEPS = 1e-4, 100  # the penalty only keeps its coefficients finite


def safe_action(
    given: Label, actions: np.ndarray, *, counts: np.ndarray, costs: np.ndarray, is_budgeted: bool
) -> int:
    """The position of the one `given`. Or among the cheapest, of one that is named as no treatment;
    or else of the one that the log takes most."""
    if given is None:
        names = [label_text(action).lower() for action in actions]
        switch = names in (["0", "1"], ["false", "true"])
        idle = [1, 0] if switch else [control_rank(a) for a in actions.tolist()]
        return int(np.lexsort([-counts, np.negative(idle), costs])[0])
    position = int(find_labels([given], actions)[0]) if isinstance(given, Hashable) else -1
    if position < 0:
        problem = f" is the unknown action {given!r}. {suggest(given, actions)}"
        raise InputError(Argument("safe_action"), problem)
    if is_budgeted and costs[position] > costs.min():
        problem = (
            " must be the cheapest action under a budget, or falling back could overspend it. "
            f"Leave it out, or give {label_text(actions[costs.argmin()])!r}."
        )
        raise InputError(Argument("safe_action"), problem)
    return position


@dataclass(frozen=True, eq=False)
class DiscreteProblem:
    """The search for a rule that gives one of K `actions`.

    Attributes:
        evidence: Greater when better, and net of cost.
        pool: The rows on which the `limits` are counted. Those marked `scored` are the evidence's;
            of the others, no outcome is read.
        costs: (K,): each action's mean cost. The pool has its rows' own, if they differ.
        side_effects: For each guardrail, the function that predicts its usage. The guardrails are
            the last of the limits.
    """

    actions: np.ndarray
    evidence: Evidence
    pool: Cases
    scored: np.ndarray
    costs: np.ndarray
    limits: Limits
    side_effects: tuple[Surrogate, ...]
    safe: int
    caution: float

    # One action for everyone.

    @cached_property
    def _fallbacks(self) -> np.ndarray:
        """Where a tree's action is closed: the safe action, and else the first that is open."""
        return np.append(self.safe, np.delete(np.arange(len(self.actions)), self.safe))

    @cached_property
    def _stand_ins(self) -> np.ndarray:
        """(n, K): the action that each row of the pool gets from a leaf that names each action."""
        named = np.tile(np.arange(len(self.actions)), (len(self.pool), 1))
        return np.column_stack([kept_open(a, self.pool.allowed, self._fallbacks) for a in named.T])

    @cached_property
    def _used_by_singles(self) -> np.ndarray:
        """(K, J): the mean usage of each limit, if everyone gets each action."""
        return np.array([self.limits.used(choices) for choices in self._stand_ins.T])

    @cached_property
    def _averages(self) -> np.ndarray:
        """Each action's mean value. One that is barred everywhere counts as the worst."""
        averages = self.evidence.averages
        return np.where(np.isfinite(averages), averages, averages[np.isfinite(averages)].min())

    @cached_property
    def _is_for_anyone(self) -> np.ndarray:
        """Which actions the log supports for nearly every row."""
        barred, allowed = self.evidence.barred, self.pool.allowed
        barred = barred if allowed is None else barred & allowed[self.scored]
        is_known = np.isfinite(self.evidence.averages)
        return np.asarray(is_known & (barred.mean(axis=0) <= MAX_UNSUPPORTED))

    @cached_property
    def _earned_by_singles(self) -> np.ndarray:
        """(K,): the mean value of giving each action wherever it is open."""
        return np.asarray(self.limits.weights @ self._averages[self._stand_ins])

    def single_rule(self, action: int) -> TreeRule:
        """That action for everyone to whom it is open."""
        leaf = Decision(action, gains=self._gains(self.evidence.averages))
        return TreeRule(self.actions, self.evidence.regions, leaf, self._fallbacks)

    def best_single(self) -> int:
        """Of those within the limits; if it can be, one that the log supports for everyone."""
        is_unknown = np.isinf(self.evidence.averages)
        excess = self.limits.excess(self._used_by_singles)
        keys = -self._earned_by_singles, ~self._is_for_anyone, excess, is_unknown
        return int(np.lexsort(keys)[0])

    def random_shares(self) -> np.ndarray:
        """Each action's share in the best way to keep to the limits without reading the context."""
        usable = np.union1d(np.flatnonzero(self._is_for_anyone), [self.best_single()])
        earned, used = self._earned_by_singles[usable], self._used_by_singles[usable]
        shares = Lottery.best(earned, used, self.limits).shares
        return np.bincount(usable, shares, len(self.actions))

    def _gains(self, values: np.ndarray) -> tuple[float, ...]:
        """(K,) values, less the safe action's."""
        safe = values[self.safe] if np.isfinite(values[self.safe]) else self._averages[self.safe]
        return tuple((values - safe).tolist())

    def _is_worth_personalising(self, table: np.ndarray, choices: np.ndarray) -> bool:
        """Whether by that table the scored rows' choices beat the best action on average, where it
        is not barred. If the limits rule that action out, someone has to be chosen."""
        evidence = self.evidence
        usual = np.where(evidence.barred, -np.inf, evidence.averages).argmax(axis=1)
        if self.limits.excess(self._used_by_singles[np.unique(usual)]).any():
            return True
        error = evidence.advantage(evidence.scores, choices, usual).sampling_error
        return bool(evidence.advantage(table, choices, usual).mean > WORTH_PERSONALISING * error)

    def _checked(self, rule: DiscreteRule) -> DiscreteRule:
        """Caution falls back to the safe action, which need not be the one that uses least."""
        if self.caution and not self.limits.allows(rule.choose(self.pool)):
            names = " and ".join(limit.name for limit in self.limits.each)
            problem = f" leaves too many rows at the safe action to meet {names}. Lower it."
            raise InputError(Argument("caution"), problem)
        return rule

    # A value for each row and action.

    def value_rule(self, basis: Basis | None, rng: np.random.Generator) -> DiscreteRule:
        """The kernel policy on that basis or, without one, the linear policy."""
        evidence, x = self.evidence, self.evidence.x[:SAMPLE_ROWS]
        # The rule is told each row's own costs, so its values are net of the mean costs only.
        own_costs = self.costs if self.pool.costs is None else self.pool.costs[self.scored]
        table = (evidence.values + own_costs - self.costs)[:SAMPLE_ROWS]
        if basis is None:
            linear = self._with_linear_side_effects()
            return linear._value_rule(linear._linear_values(x, table))
        return self._value_rule(Surrogate.fit(x, table, basis, rng))

    def _value_rule(self, values: Surrogate) -> DiscreteRule:
        evidence, n_actions = self.evidence, len(self.actions)
        errors = [evidence.advantage(evidence.scores, a, self.safe) for a in range(n_actions)]
        stderrs = np.array([error.sampling_error for error in errors])
        caution = Caution(
            level=0.0,
            safe=self.safe,
            averages=self._averages - self._averages[self.safe],
            errors=stderrs,
            personal_error=1 / max(evidence.z, LEAST_Z),
        )
        unpriced = ValueRule(
            actions=self.actions,
            barred=evidence.regions,
            values=values,
            costs=self.costs,
            price=0.0,
            caution=caution,
            temperature=0.0 if self.limits.each else TEMPERATURE * float(np.median(stderrs)),
        )
        rule = self._priced(unpriced)
        chosen = rule.choose(self.pool)
        if not self._is_worth_personalising(evidence.values, chosen[self.scored]):
            flat = Surrogate.constant(self._averages, n_features=evidence.x.shape[1])
            rule = self._priced(replace(unpriced, values=flat))
        rule = replace(rule, caution=replace(caution, level=self.caution))

        chosen = rule.choose(self.pool)
        if np.ptp(chosen) or self.pool.allowed is not None or self.pool.costs is not None:
            return self._checked(rule)
        return self._checked(self.single_rule(int(chosen[0])))

    def _priced(self, rule: ValueRule) -> ValueRule:
        """The rule, with the prices at which it meets the limits."""
        if not self.limits.each:
            return rule
        prices = prices_for(rule.net_values(self.pool), self.limits)
        of_budget, of_guardrails = np.split(prices, [len(prices) - len(self.side_effects)])
        pairs = zip(self.side_effects, of_guardrails, strict=True)
        penalties = tuple(side_effect.times(price) for side_effect, price in pairs if price)
        return replace(rule, price=float(of_budget.sum()), penalties=penalties)

    def _with_linear_side_effects(self) -> DiscreteProblem:
        """The problem of a rule that sees only the linear part of each guardrail's usage."""
        basis, x = Basis.linear(), self.pool.x
        n_budgets = len(self.limits.each) - len(self.side_effects)
        limits, lines = list(self.limits.each[:n_budgets]), []
        for limit in self.limits.each[n_budgets:]:
            lines.append(Surrogate(basis, basis.regress(x, limit.usage)))
            limits.append(replace(limit, proxy=lines[-1](x)))
        return replace(
            self, limits=replace(self.limits, each=tuple(limits)), side_effects=tuple(lines)
        )

    def _charge(self) -> np.ndarray:
        """(n, K): about what the limits charge each scored row for each action."""
        evidence = self.evidence
        limits = self.limits.on(self.scored)
        charge = np.zeros_like(evidence.values)
        with suppress(InputError):  # whether they can be met is for the whole pool to say
            open_values = np.where(evidence.barred, -np.inf, evidence.values)
            charge += limits.charge(prices_for(open_values, limits))
        return charge

    def _linear_values(self, x: np.ndarray, values: np.ndarray) -> Surrogate:
        """The linear scores whose softmax collects most, on the scale of the values."""
        n_actions, weights = len(self.actions), self.evidence.weights[: len(x)]
        priced = self.evidence.values[: len(x)] - self._charge()[: len(x)]
        table = priced - priced.mean(axis=1, keepdims=True)
        basis, spread = Basis.linear(), float(table.std()) or 1.0
        design, gains = basis(x), table / spread * (weights / weights.sum())[:, None]

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            chances = softmax(design @ flat.reshape(-1, n_actions) / LINEAR_SOFTNESS, axis=1)
            earned = np.sum(chances * gains, axis=1, keepdims=True)
            slope = design.T @ (chances * (gains - earned)) / LINEAR_SOFTNESS
            penalty = LINEAR_PENALTY * (flat - start)
            return penalty @ (flat - start) / 2 - earned.sum(), penalty - slope.ravel()

        start = basis.regress(x, table / spread).ravel()
        found = minimize(
            loss, start, jac=True, method="L-BFGS-B", options={"maxiter": LINEAR_STEPS}
        )
        coefficients = found.x.reshape(-1, n_actions)
        scores = design @ coefficients
        scale = abs(np.sum(scores * table)) / (np.sum(scores**2) or 1.0)
        return Surrogate(basis, scale * coefficients + basis.regress(x, values - priced))

    # A tree.

    def tree_rule(self, kinds: Mapping[Label, str], depth: int) -> DiscreteRule:
        evidence, rows = self.evidence, np.arange(len(self.pool))
        departures = evidence.scores - evidence.values
        spread = (evidence.values - evidence.values.mean(axis=0)).std() / (departures.std() or 1.0)
        table = evidence.values + min(SCORE_SHARE * spread, MAX_SCORE_SHARE) * departures
        tree = self._best_tree(table, kinds, depth)
        if not self._is_worth_personalising(table, self._taken(tree)[self.scored]):
            tree = self._best_tree(self._averages, kinds, depth if evidence.regions else 0)
        root = finished(tree, rows, self._leaf)
        return self._checked(TreeRule(self.actions, evidence.regions, root, self._fallbacks))

    @cached_property
    def _barred(self) -> np.ndarray:
        """(n, K), for the pool."""
        return barred_table(self.evidence.regions, self.pool.x, len(self.actions))

    def _taken(self, tree: Draft) -> np.ndarray:
        """The action that each row of the pool gets."""
        named = actions_of(tree, np.arange(len(self.pool)))
        return kept_open(named, self.pool.allowed, self._fallbacks)

    def _best_tree(self, table: np.ndarray, kinds: Mapping[Label, str], depth: int) -> Draft:
        """The tree that collects most from the scored rows' `table`, within the limits."""

        def as_named(table: np.ndarray) -> np.ndarray:
            """A closed action is worth, and uses, what its stand-in does."""
            return np.take_along_axis(table, self._stand_ins, axis=1)

        values = np.tile(self._averages, (len(self.pool), 1))
        values[self.scored] += (table - self._averages) / self.scored.mean()
        loss = BARRED_COST * np.ptp(self.evidence.values, axis=1).max()
        worst = np.minimum(values.min(axis=1, keepdims=True), self._averages.min()) - loss
        values = as_named(np.where(self._barred, worst, values))

        def unhelped(usage: np.ndarray) -> np.ndarray:
            """An action that is barred everywhere must not be a way to meet a limit."""
            return np.where(self._barred.all(axis=0), usage.max(axis=1, keepdims=True), usage)

        each = tuple(
            replace(limit, usage=as_named(unhelped(limit.usage))) for limit in self.limits.each
        )

        priced = values.copy()  # a category's levels are put in order of their gain after charges
        if each:
            charge = self._charge()
            priced[self.scored] -= (charge - charge.mean(axis=0)) / self.scored.mean()
        candidates = orderings(self.pool.frame, kinds, priced * self.limits.weights[:, None])
        return TreeSearch(candidates, values, replace(self.limits, each=each)).best(depth)

    def _leaf(self, action: int, rows: np.ndarray) -> Decision:
        """The leaf for these rows of the pool, with its expected gains, and after any caution."""
        evidence = self.evidence
        is_inside = np.zeros(len(self.pool), dtype=bool)
        is_inside[rows] = True
        is_inside = is_inside[self.scored]
        weights = evidence.weights * is_inside
        is_barred = self._barred[rows].mean(axis=0) > 0.5
        values = self._averages
        if np.count_nonzero(weights) >= FEWEST_ROWS:
            values = weights @ evidence.values / weights.sum()
        gains = self._gains(np.where(is_barred, -np.inf, values))
        if self.caution and not is_barred[self.safe] and not self._is_sure(action, is_inside):
            action = self.safe
        return Decision(action, share=len(rows) / len(self.pool), gains=gains)

    def _is_sure(self, action: int, is_inside: np.ndarray) -> bool:
        """Whether in these scored rows the action beats the safe one by `caution` errors."""
        evidence = self.evidence
        if not evidence.weights[is_inside].any():
            return False
        overall = evidence.advantage(evidence.scores, action, self.safe)
        found = overall.within(is_inside)
        # A small leaf may hold none of the rare large outcomes, and so look too certain.
        error = max(found.sampling_error, overall.sampling_error / is_inside.mean() ** 0.5)
        return bool(found.mean > self.caution * error)
