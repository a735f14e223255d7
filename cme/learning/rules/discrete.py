"""Learned rules for discrete actions: the best of each row's predicted values, or a tree."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import scipy

from cme.compute.blocks import row_slices
from cme.data.columns import ColumnLike
from cme.errors import InputError
from cme.learning.rules.barred import Region, barred_table
from cme.learning.rules.base import HELD_SCORES, Cases, Rule
from cme.learning.rules.surrogate import Surrogate
from cme.learning.rules.tree import Node, as_text, decide, leaves
from cme.storage import storable


@dataclass(frozen=True, eq=False)
class DiscreteRule(Rule):
    """A rule among the K `actions`. `barred` holds, by position, where the log lacks an action."""

    actions: np.ndarray
    barred: dict[int, Region]

    @abstractmethod
    def choose(self, cases: Cases) -> np.ndarray:
        """The position of each row's action."""

    @abstractmethod
    def gains(self, cases: Cases) -> np.ndarray:
        """(n, K): what each action is expected to gain over the safe one, net of cost. It is
        greater when better, and −∞ for an action that may not be taken."""

    def probabilities(self, cases: Cases) -> np.ndarray:
        """Each action's probability, (n, K)."""
        return (self.choose(cases)[:, None] == np.arange(len(self.actions))).astype(float)

    def predict(self, cases: Cases) -> np.ndarray:
        return self.actions[self.choose(cases)]

    def predict_proba(self, cases: Cases, action: ColumnLike) -> np.ndarray:
        """The probability of each row's given action, (n,); with none, of all of them, (n, K)."""
        from cme.actions import Discrete

        probabilities = self.probabilities(cases)
        if action is None:
            return probabilities
        if self.actions.dtype.kind == np.asarray(action).dtype.kind == "f":  # a grid of doses
            return np.sum(probabilities * (np.ravel(action)[:, None] == self.actions), axis=1)
        codes = Discrete(self.actions, np.empty(0), "action").encode(np.ravel(action))
        return probabilities[np.arange(len(codes)), codes]

    def unsupported(self, cases: Cases) -> np.ndarray:
        found = super().unsupported(cases)
        if not self.barred:
            return found
        chosen = self.choose(cases)
        for action, region in self.barred.items():
            found[chosen == action] = region.contains(cases.x[chosen == action])
        return found


def kept_open(chosen: np.ndarray, allowed: np.ndarray | None, fallbacks: np.ndarray) -> np.ndarray:
    """The (n,) chosen actions, with the first open one of the `fallbacks` for each closed one."""
    if allowed is None:
        return chosen
    first_open = fallbacks[allowed[:, fallbacks].argmax(axis=1)]
    return np.where(allowed[np.arange(len(chosen)), chosen], chosen, first_open)


@storable("tree rule")
@dataclass(frozen=True, eq=False)
class TreeRule(DiscreteRule):
    """Questions about the user's own columns. A lone leaf is one action for everyone.

    Where a leaf's action is closed to a row, the row gets the first open one of the `fallbacks`.
    """

    root: Node
    fallbacks: np.ndarray

    def choose(self, cases: Cases) -> np.ndarray:
        return kept_open(decide(self.root, cases.frame), cases.allowed, self.fallbacks)

    def gains(self, cases: Cases) -> np.ndarray:
        table = np.empty((len(cases), len(self.actions)))
        for leaf, rows in leaves(self.root, cases.frame):
            if not leaf.gains:
                raise InputError("This tree was stored without its expected gains. Learn it again.")
            table[rows] = leaf.gains
        return table if cases.allowed is None else np.where(cases.allowed, table, -np.inf)

    def __str__(self) -> str:
        return "\n".join(as_text(self.root, self.actions))


@storable("caution")
@dataclass(frozen=True, eq=False)
class Caution:
    """An action must beat the `safe` one by `level` standard errors.

    `averages` is each action's mean advantage over it, and `errors` the standard errors of those.
    The rest of a row's advantage is uncertain by the share `personal_error` of itself.
    """

    level: float
    safe: int
    averages: np.ndarray
    errors: np.ndarray
    personal_error: float

    def falls_short(self, values: np.ndarray, savings: np.ndarray | float) -> np.ndarray:
        """Which of the (n, K) values do not beat the safe action's by enough. The rows' own
        `savings` on the mean costs add to the values, and are certain."""
        advantages = values - values[:, [self.safe]]
        errors = np.hypot(self.errors, self.personal_error * (advantages - self.averages))
        with_savings = values + savings
        return with_savings - with_savings[:, [self.safe]] < self.level * errors


@storable("value rule")
@dataclass(frozen=True, eq=False)
class ValueRule(DiscreteRule):
    """Gives each row the action with the most of: value − price × cost − Σ penalties.

    Attributes:
        values: Net of the `costs`, (K,). Where costs differ by row, these are their means.
        price: That of the budget, for each unit of cost.
        temperature: Of the softmax that is the stochastic policy. At 0 that is the rule itself.
        penalties: For each guardrail that binds, its predicted outcome times its price.
    """

    values: Surrogate
    costs: np.ndarray
    price: float
    caution: Caution
    temperature: float
    penalties: tuple[Surrogate, ...] = ()

    def _costs(self, cases: Cases) -> np.ndarray:
        shape = len(cases), len(self.costs)
        return np.broadcast_to(self.costs, shape) if cases.costs is None else cases.costs

    def _ruled_out(self, cases: Cases) -> np.ndarray:
        """(n, K): the closed actions; and the barred ones, unless a row has no other."""
        barred = barred_table(self.barred, cases.x, len(self.actions))
        closed = np.zeros_like(barred) if cases.allowed is None else ~cases.allowed
        return closed | (barred & ~np.all(barred | closed, axis=1, keepdims=True))

    def gains(self, cases: Cases) -> np.ndarray:
        values = self.values(cases.x) + self.costs - self._costs(cases)
        return np.where(self._ruled_out(cases), -np.inf, values - values[:, [self.caution.safe]])

    def net_values(self, cases: Cases) -> np.ndarray:
        """What the rule maximises, (n, K), with −∞ for an action that may not be taken."""
        values, costs = self.values(cases.x), self._costs(cases)
        savings = self.costs - costs
        net_values = values + savings - self.price * costs
        penalties = [penalty(cases.x) for penalty in self.penalties]
        net_values -= sum(penalties)
        ruled_out = self._ruled_out(cases)
        net_values[ruled_out] = -np.inf
        if self.caution.level:
            # Caution moves a row to no action that uses more of a limit than the safe one does.
            safe, chosen = [self.caution.safe], net_values.argmax(axis=1)[:, None]
            dropped = self.caution.falls_short(values, savings)
            for usage in costs, *penalties:
                dropped |= usage > np.maximum(np.take_along_axis(usage, chosen, 1), usage[:, safe])
            net_values[dropped & ~ruled_out[:, safe]] = -np.inf
        return net_values

    def choose(self, cases: Cases) -> np.ndarray:
        blocks = row_slices(len(cases), max(HELD_SCORES // len(self.actions), 1))
        return np.concatenate([self.net_values(cases[rows]).argmax(axis=1) for rows in blocks])

    def probabilities(self, cases: Cases) -> np.ndarray:
        if not self.temperature:
            return super().probabilities(cases)
        return scipy.special.softmax(self.net_values(cases) / self.temperature, axis=1)

    def __str__(self) -> str:
        return "For each row, the action with the best predicted outcome, net of any cost."
