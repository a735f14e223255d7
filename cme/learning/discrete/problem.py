"""From the evidence on discrete actions to a rule: kernel, linear or tree."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from cme.actions import Discrete
from cme.checks.control import control_rank
from cme.checks.overlap import MAX_UNSUPPORTED
from cme.data.columns import Label, find_labels, label_text, suggest
from cme.data.log import SAMPLE_ROWS
from cme.errors import Argument, InputError
from cme.learning.budget import Spending, best_random_shares, price_for
from cme.learning.discrete.evidence import Evidence
from cme.learning.discrete.orderings import orderings
from cme.learning.discrete.tree_search import TreeSearch, actions_of, finished
from cme.learning.rules.barred import barred_table
from cme.learning.rules.base import Cases
from cme.learning.rules.basis import Basis
from cme.learning.rules.discrete import Caution, DiscreteRule, TreeRule, ValueRule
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
LINEAR_SOFTNESS, LINEAR_PENALTY, LINEAR_STEPS = (
    0.2,
    1e-4,
    100,
)  # of the values' spread; to stay finite


def safe_action(given: Label, space: Discrete, costs: np.ndarray, budgeted: bool) -> int:
    """The one given. Or among the cheapest, one that is named as no treatment; or else the one
    that the log takes most."""
    actions = space.levels
    if given is None:
        names = [label_text(action).lower() for action in actions]
        switch = names in (["0", "1"], ["false", "true"])
        idle = [1, 0] if switch else [control_rank(a) for a in actions.tolist()]
        return int(np.lexsort([-space.counts, np.negative(idle), costs])[0])
    position = int(find_labels([given], actions)[0]) if isinstance(given, Hashable) else -1
    if position < 0:
        problem = f" is the unknown action {given!r}. {suggest(given, actions)}"
        raise InputError(Argument("safe_action"), problem)
    if budgeted and costs[position] > costs.min():
        problem = (
            " must be the cheapest action under a budget, or falling back could overspend it. "
            f"Leave it out, or give {label_text(actions[costs.argmin()])!r}."
        )
        raise InputError(Argument("safe_action"), problem)
    return position


@dataclass(frozen=True, eq=False)
class DiscreteProblem:
    """`pool` holds the rows on which spending is counted. Those marked `scored` are the
    evidence's; of the others, only the contexts are read."""

    actions: np.ndarray
    evidence: Evidence
    pool: Cases
    scored: np.ndarray
    spending: Spending
    safe: int
    caution: float

    @property
    def _for_anyone(self) -> np.ndarray:
        """Which actions the log supports for nearly every row."""
        barred, allowed = self.evidence.barred, self.pool.allowed
        barred = barred if allowed is None else barred & allowed[self.scored]
        return np.asarray(barred.mean(axis=0) <= MAX_UNSUPPORTED)

    def best_single(self) -> int:
        """Of those within the budget; if it can be, one that the log supports for everyone."""
        affordable = self.spending.costs <= self.spending.budget
        return int(np.lexsort([-self.evidence.averages, ~self._for_anyone, ~affordable])[0])

    def random_shares(self) -> np.ndarray:
        """Each action's share in the best way to spend the budget without reading the context."""
        usable = self._for_anyone | (np.arange(len(self.actions)) == self.best_single())
        averages = np.where(usable, self._averages(), -np.inf)
        return best_random_shares(averages, self.spending.costs, self.spending.budget)

    def _worth_personalising(self, table: np.ndarray, choices: np.ndarray) -> bool:
        """Whether by that table the choices beat the best action on average, where it is allowed.
        If the budget rules that action out, someone has to be chosen."""
        evidence = self.evidence
        usual = np.where(evidence.barred, -np.inf, evidence.averages).argmax(axis=1)
        if self.spending.costs[usual].max() > self.spending.budget:
            return True
        error = evidence.advantage(evidence.scores, choices, usual).sampling_error
        return bool(evidence.advantage(table, choices, usual).mean > WORTH_PERSONALISING * error)

    def _averages(self) -> np.ndarray:
        averages = self.evidence.averages
        return np.where(np.isfinite(averages), averages, averages[np.isfinite(averages)].min())

    def value_rule(self, basis: Basis, kernel: bool, rng: np.random.Generator) -> DiscreteRule:
        evidence, costs, x = self.evidence, self.spending.costs, self.evidence.x[:SAMPLE_ROWS]
        if kernel:
            values = Surrogate.fit(x, evidence.values[:SAMPLE_ROWS], basis, rng)
        else:
            values = self._linear(x, evidence.values[:SAMPLE_ROWS])
        errors = [evidence.advantage(evidence.scores, a, self.safe) for a in range(len(costs))]
        stderrs, averages = np.array([e.sampling_error for e in errors]), self._averages()
        advantages, personal_error = averages - averages[self.safe], 1 / max(evidence.z, LEAST_Z)
        caution = Caution(0.0, self.safe, advantages, stderrs, personal_error)
        temperature = TEMPERATURE * float(np.median(stderrs)) * np.isinf(self.spending.budget)
        rule = ValueRule(self.actions, evidence.regions, values, costs, 0.0, caution, temperature)
        if np.isfinite(self.spending.budget):
            rule = replace(rule, price=price_for(rule.net_values(self.pool), self.spending))

        if not self._worth_personalising(evidence.values, rule.choose(self.pool[self.scored])):
            flat = np.vstack([averages, np.zeros((x.shape[1], len(costs)))])
            rule = replace(rule, values=Surrogate(Basis.linear(0.0), flat), price=0.0)
        rule = replace(rule, caution=replace(caution, level=self.caution))
        chosen = rule.choose(self.pool)
        return (
            rule
            if np.ptp(chosen) or self.pool.allowed is not None
            else TreeRule(self.actions, rule.barred, Decision(int(chosen[0])))
        )

    def _linear(self, x: np.ndarray, values: np.ndarray) -> Surrogate:
        """The linear scores whose softmax collects most, on the scale of the values."""
        costs, weights = self.spending.costs, self.evidence.weights[: len(x)]
        shadow = costs * price_for(values, replace(self.spending, weights=weights))
        table = values - shadow - np.mean(values - shadow, axis=1, keepdims=True)
        basis, spread = Basis.linear(), float(table.std()) or 1.0
        design, gains = basis(x), table / spread * (weights / weights.sum())[:, None]

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            chances = softmax(design @ flat.reshape(-1, len(costs)) / LINEAR_SOFTNESS, axis=1)
            earned = np.sum(chances * gains, axis=1, keepdims=True)
            slope = design.T @ (chances * (gains - earned)) / LINEAR_SOFTNESS
            penalty = LINEAR_PENALTY * (flat - start)
            return penalty @ (flat - start) / 2 - earned.sum(), penalty - slope.ravel()

        start = basis.regress(x, table / spread).ravel()
        found = minimize(
            loss, start, jac=True, method="L-BFGS-B", options={"maxiter": LINEAR_STEPS}
        )
        coefficients = found.x.reshape(-1, len(costs))
        scores = design @ coefficients
        scale = abs(np.sum(scores * table)) / (np.sum(scores**2) or 1.0)
        return Surrogate(basis, basis.shifted(scale * coefficients, shadow))

    def tree_rule(self, kinds: Mapping[Label, str], depth: int) -> TreeRule:
        evidence, rows = self.evidence, np.arange(len(self.scored))
        departures = evidence.scores - evidence.values
        spread = (evidence.values - evidence.values.mean(axis=0)).std() / (departures.std() or 1.0)
        table = evidence.values + min(SCORE_SHARE * spread, MAX_SCORE_SHARE) * departures
        averages, barred = (
            self._averages(),
            barred_table(evidence.regions, self.pool.x, len(self.actions)),
        )

        def search(table: np.ndarray) -> TreeSearch:
            scores = np.tile(averages, (len(rows), 1))
            scores[self.scored] += (table - averages) / self.scored.mean()
            worst = averages.min() - BARRED_COST * np.ptp(evidence.values, axis=1).max()
            if self.pool.allowed is not None:  # a closed action is worth what stands in for it
                taken = [self.pool.kept_open(np.full(len(rows), a)) for a in range(len(averages))]
                scores = np.take_along_axis(scores, np.column_stack(taken), axis=1)
            scores = np.where(barred, worst, scores) * self.spending.weights[:, None]
            return TreeSearch(orderings(self.pool.frame, kinds, scores), scores, self.spending)

        tree = search(table).best(depth)
        if not self._worth_personalising(table, actions_of(tree, rows[self.scored])):
            tree = search(averages).best(depth if evidence.regions else 0)

        def cautious(action: int, leaf: np.ndarray) -> int:
            inside = np.isin(rows, leaf)[self.scored]
            if not self.caution or barred[leaf, self.safe].mean() > 0.5:
                return action
            if not evidence.weights[inside].any():
                return self.safe
            overall = evidence.advantage(evidence.scores, action, self.safe)
            found = overall.within(inside)
            # A small leaf may hold none of the rare large outcomes, and so look too certain.
            error = max(found.sampling_error, overall.sampling_error / inside.mean() ** 0.5)
            return action if found.mean > self.caution * error else self.safe

        return TreeRule(self.actions, evidence.regions, finished(tree, rows, len(rows), cautious))
