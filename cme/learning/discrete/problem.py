"""What every search for a rule on discrete actions shares: the limits, and the single actions."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cme.checks.control import control_rank
from cme.checks.overlap import MAX_UNSUPPORTED
from cme.data.columns import Label, find_labels, label_text, suggest
from cme.errors import Argument, InputError
from cme.learning.discrete.evidence import Evidence
from cme.learning.limits import Limits, Lottery, prices_for
from cme.learning.rules.base import Cases
from cme.learning.rules.discrete import DiscreteRule, TreeRule, kept_open
from cme.learning.rules.surrogate import Surrogate
from cme.learning.rules.tree import Decision

WORTH_PERSONALISING = 0.75  # standard errors of expected gain; with less, one action is as good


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


class Found(NamedTuple):
    """A `rule`, and the position of the action that it has `chosen` for each row of the pool."""

    rule: DiscreteRule
    chosen: np.ndarray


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

    def _checked(self, rule: DiscreteRule, chosen: np.ndarray) -> Found:
        """Caution falls back to the safe action, which need not be the one that uses least."""
        if self.caution and not self.limits.allows(chosen):
            names = " and ".join(limit.name for limit in self.limits.each)
            problem = f" leaves too many rows at the safe action to meet {names}. Lower it."
            raise InputError(Argument("caution"), problem)
        return Found(rule, chosen)

    def _charge(self) -> np.ndarray:
        """(n, K): about what the limits charge each scored row for each action."""
        evidence = self.evidence
        limits = self.limits.on(self.scored)
        charge = np.zeros_like(evidence.values)
        with suppress(InputError):  # whether they can be met is for the whole pool to say
            open_values = np.where(evidence.barred, -np.inf, evidence.values)
            charge += limits.charge(prices_for(open_values, limits))
        return charge
