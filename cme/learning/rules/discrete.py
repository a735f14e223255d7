"""Learned rules for discrete actions: the best of each row's predicted values, or a tree."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from cme.actions import Discrete
from cme.compute.blocks import row_slices
from cme.data.columns import ColumnLike
from cme.learning.rules.barred import Region, barred_table
from cme.learning.rules.base import HELD_SCORES, Cases, Rule
from cme.learning.rules.surrogate import Surrogate
from cme.learning.rules.tree import Node, as_text, decide
from cme.storage import storable


@dataclass(frozen=True, eq=False)
class DiscreteRule(Rule):
    """A rule among the K `actions`. `barred` holds, by position, where the log lacks an action."""

    actions: np.ndarray
    barred: dict[int, Region]

    @abstractmethod
    def choose(self, cases: Cases) -> np.ndarray:
        """The position of each row's action."""

    def probabilities(self, cases: Cases) -> np.ndarray:
        """Each action's probability, (n, K)."""
        return (self.choose(cases)[:, None] == np.arange(len(self.actions))).astype(float)

    def predict(self, cases: Cases) -> np.ndarray:
        return self.actions[self.choose(cases)]

    def predict_proba(self, cases: Cases, action: ColumnLike) -> np.ndarray:
        """The probability of each row's given action, (n,); with none, of all of them, (n, K)."""
        probabilities = self.probabilities(cases)
        if action is None:
            return probabilities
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


@storable("tree rule")
@dataclass(frozen=True, eq=False)
class TreeRule(DiscreteRule):
    """Questions about the user's own columns. A lone leaf is one action for everyone."""

    root: Node

    def choose(self, cases: Cases) -> np.ndarray:
        return cases.kept_open(decide(self.root, cases.frame))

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

    def falls_short(self, values: np.ndarray) -> np.ndarray:
        """Which of the (n, K) values do not beat the safe action's by enough."""
        advantages = values - values[:, [self.safe]]
        errors = np.hypot(self.errors, self.personal_error * (advantages - self.averages))
        return advantages < self.level * errors


@storable("value rule")
@dataclass(frozen=True, eq=False)
class ValueRule(DiscreteRule):
    """Each row's action of greatest value, net of cost, after `price` more for each unit of it.

    The stochastic policy is a softmax at `temperature`; at 0 it is the rule itself.
    """

    values: Surrogate
    costs: np.ndarray
    price: float
    caution: Caution
    temperature: float

    def net_values(self, cases: Cases) -> np.ndarray:
        """Value − price × cost, (n, K), with −∞ for an action that may not be taken."""
        values = self.values(cases.x)
        barred = barred_table(self.barred, cases.x, len(self.actions))
        closed = np.zeros_like(barred) if cases.allowed is None else ~cases.allowed
        barred = closed | (barred & ~np.all(barred | closed, axis=1, keepdims=True))
        net_values = np.where(barred, -np.inf, values - self.price * self.costs)
        if self.caution.level:
            # Caution never moves a row to a dearer action, so a budget that held still holds.
            chosen_cost = self.costs[net_values.argmax(axis=1)]
            most_cost = np.maximum(chosen_cost, self.costs[self.caution.safe])
            dropped = self.caution.falls_short(values) | (self.costs > most_cost[:, None])
            net_values[dropped & ~barred[:, [self.caution.safe]]] = -np.inf
        return net_values

    def choose(self, cases: Cases) -> np.ndarray:
        blocks = row_slices(len(cases.x), max(HELD_SCORES // len(self.actions), 1))
        return np.concatenate([self.net_values(cases[rows]).argmax(axis=1) for rows in blocks])

    def probabilities(self, cases: Cases) -> np.ndarray:
        if not self.temperature:
            return super().probabilities(cases)
        return softmax(self.net_values(cases) / self.temperature, axis=1)

    def __str__(self) -> str:
        return "For each row, the action with the best predicted outcome, net of any cost."
