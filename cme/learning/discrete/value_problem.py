"""From the evidence on discrete actions to a value for each: the kernel and linear policies."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from cme.data.log import SAMPLE_ROWS
from cme.learning.discrete.problem import DiscreteProblem, Found
from cme.learning.limits import prices_for
from cme.learning.rules.basis import Basis
from cme.learning.rules.discrete import Caution, ValueRule
from cme.learning.rules.surrogate import Surrogate

LEAST_Z = 0.1  # keeps a personal error finite where nothing personal was found
TEMPERATURE = 0.25  # of a typical standard error: the stochastic policy varies only near a tie
LINEAR_SOFTNESS = 0.2  # the temperature of a linear rule's softmax in training, in values' spreads
LINEAR_PENALTY, LINEAR_STEPS = 1e-4, 100  # the penalty only keeps its coefficients finite


class ValueProblem(DiscreteProblem):
    """The search for a rule that gives each row the action of greatest predicted value."""

    def rule(self, basis: Basis | None, rng: np.random.Generator) -> Found:
        """The kernel policy on that basis or, without one, the linear policy."""
        evidence, x = self.evidence, self.evidence.x[:SAMPLE_ROWS]
        # The rule is told each row's own costs, so its values are net of the mean costs only.
        own_costs = self.costs if self.pool.costs is None else self.pool.costs[self.scored]
        table = (evidence.values + own_costs - self.costs)[:SAMPLE_ROWS]
        if basis is None:
            linear = self._with_linear_side_effects()
            return linear._value_rule(linear._linear_values(x, table))
        return self._value_rule(Surrogate.fit(x, table, basis, rng))

    def _value_rule(self, values: Surrogate) -> Found:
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
            chosen = rule.choose(self.pool)
        if self.caution:
            rule = replace(rule, caution=replace(caution, level=self.caution))
            chosen = rule.choose(self.pool)

        if np.ptp(chosen) or self.pool.allowed is not None or self.pool.costs is not None:
            return self._checked(rule, chosen)
        return self._checked(self.single_rule(int(chosen[0])), chosen)

    def _priced(self, rule: ValueRule) -> ValueRule:
        """The rule, with the prices at which it meets the limits."""
        if not self.limits.each:
            return rule
        prices = prices_for(rule.net_values(self.pool), self.limits)
        of_budget, of_guardrails = np.split(prices, [len(prices) - len(self.side_effects)])
        pairs = zip(self.side_effects, of_guardrails, strict=True)
        penalties = tuple(side_effect.times(price) for side_effect, price in pairs if price)
        return replace(rule, price=float(of_budget.sum()), penalties=penalties)

    def _with_linear_side_effects(self) -> ValueProblem:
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
