"""Bounds on a rule's mean cost or mean side effects, and the prices at which a rule meets them.

A rule maximises the mean value, subject to mean(usageⱼ) ≤ boundⱼ for each limit j. Each limit gets
a price λⱼ, its Lagrange multiplier, and the rule then maximises value − Σⱼ λⱼ · usageⱼ.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import linprog

from cme.errors import InputError

EXACT_STEPS = 50  # halvings after which a price is as exact as a float
ROUNDING = 1e-12  # of its size and spread, by which a mean may pass a bound that it equals
SETTLED = 1e-9  # of the values' spread: a rule that adds less ends the search for prices
DEAREST = 1e4  # the highest price, in spreads of the values for one spread of the usage
PRICING_ROUNDS = 60  # of the search for several prices at once
RAISING_ROUNDS = 10  # over all the limits, in which the price of each broken one is raised


@dataclass(frozen=True, eq=False)
class Limit:
    """A `bound` on the mean of what a rule's actions use.

    Attributes:
        usage: (n, K): what each action uses in each row; or (1, K), if that is the same for all.
        argument: The user's argument that set the limit, and `name` what a message calls it.
        proxy: (n, K): what a rule is charged for, if it cannot compute the usage itself.
    """

    usage: np.ndarray
    bound: float
    argument: str = "budget"
    name: str = "the budget"
    proxy: np.ndarray | None = None

    @cached_property
    def spread(self) -> float:
        """The mean gap between a row's dearest action and its cheapest."""
        return float(np.ptp(self.usage, axis=1).mean()) or 1.0


@dataclass(frozen=True, eq=False)
class Limits:
    """J limits on the same n rows, whose `weights` sum to 1. A rule's `choices`, (n,), are the
    positions of its actions."""

    each: tuple[Limit, ...]
    weights: np.ndarray

    @classmethod
    def of_budget(cls, costs: np.ndarray, budget: float | None, weights: np.ndarray) -> Limits:
        """The budget alone, if there is one. `costs` is (K,), or (n, K)."""
        usage = np.atleast_2d(costs)
        each = () if budget is None or np.isinf(budget) else (Limit(usage, float(budget)),)
        return cls(each, weights / weights.sum())

    def on(self, rows: np.ndarray) -> Limits:
        """The same bounds, on the means over some of the rows."""

        def part(table: np.ndarray) -> np.ndarray:
            return table if len(table) == 1 else table[rows]

        each = tuple(
            replace(
                limit,
                usage=part(limit.usage),
                proxy=None if limit.proxy is None else part(limit.proxy),
            )
            for limit in self.each
        )
        return Limits(each, self.weights[rows] / self.weights[rows].sum())

    def plus(self, more: Iterable[Limit]) -> Limits:
        return replace(self, each=(*self.each, *more))

    @cached_property
    def bounds(self) -> np.ndarray:
        """(J,), with room for rounding."""
        bounds = np.array([limit.bound for limit in self.each])
        return bounds + ROUNDING * (np.abs(bounds) + self.spreads)

    @cached_property
    def spreads(self) -> np.ndarray:
        return np.array([limit.spread for limit in self.each])

    def mean(self, table: np.ndarray, choices: np.ndarray) -> float:
        """The mean of what the choices take from an (n, K) table."""
        return float(self.weights @ np.take_along_axis(table, choices[:, None], axis=1)[:, 0])

    def used(self, choices: np.ndarray) -> np.ndarray:
        """(J,): the mean usage of each limit."""
        return np.array([self.mean(limit.usage, choices) for limit in self.each])

    def allows(self, choices: np.ndarray) -> bool:
        return bool(np.all(self.used(choices) <= self.bounds))

    def excess(self, used: np.ndarray) -> np.ndarray:
        """How far (..., J) mean usages pass the limits, in all. Each counts in its own spreads."""
        return np.sum(np.maximum(used - self.bounds, 0) / self.spreads, axis=-1)

    def charge(self, prices: np.ndarray) -> np.ndarray | float:
        """Σⱼ λⱼ · usageⱼ, (n, K)."""
        tables = (limit.usage if limit.proxy is None else limit.proxy for limit in self.each)
        return sum(price * table for price, table in zip(prices, tables, strict=True))

    def refusal(self) -> InputError:
        """The error for limits that no rule meets."""
        names = " and ".join(limit.name for limit in self.each)
        if len(self.each) > 1:
            problem = f"No policy that the log supports meets {names} at once. Loosen one of them."
        elif self.each[0].argument == "budget":
            problem = (
                "No policy that the log supports meets this budget: for too many rows, only the "
                "dearer actions are logged or allowed. Raise the budget."
            )
        else:
            problem = f"No policy of this kind that the log supports meets {names}. Loosen it."
        return InputError(problem, argument=self.each[0].argument)


@dataclass(frozen=True, eq=False)
class Lottery:
    """The best way to follow one of m rules at random, within J limits.

    Attributes:
        shares: (m,): the chance of following each rule.
        prices: (J,): what one more unit of each limit would earn.
    """

    shares: np.ndarray
    prices: np.ndarray

    @classmethod
    def best(cls, earned: np.ndarray, used: np.ndarray, limits: Limits) -> Lottery:
        """Solves the linear programme, for rules that earn (m,) and use (m, J) on average.

        A limit may be passed, at the `DEAREST` price, so that there is always a solution.
        """
        n_rules, n_limits = used.shape
        scale = float(np.ptp(earned)) or 1.0
        spreads = limits.spreads
        solution = linprog(
            c=np.append((earned.max() - earned) / scale, np.full(n_limits, DEAREST)),
            A_ub=np.hstack(
                [((used - [limit.bound for limit in limits.each]) / spreads).T, -np.eye(n_limits)]
            ),
            b_ub=np.zeros(n_limits),
            A_eq=[np.append(np.ones(n_rules), np.zeros(n_limits))],
            b_eq=[1.0],
        )
        shares = np.where(solution.x[:n_rules] > SETTLED, solution.x[:n_rules], 0.0)
        prices = np.maximum(-solution.ineqlin.marginals, 0.0) * scale / spreads
        return cls(shares / shares.sum(), prices)


def search_prices(
    best_at: Callable[[np.ndarray], np.ndarray],
    values: np.ndarray,
    limits: Limits,
    *,
    known: Iterable[np.ndarray] = (),
    rounds: int = PRICING_ROUNDS,
) -> np.ndarray:
    """The (J,) prices of the limits, by Kelley's cutting planes.

    `best_at(prices)` gives the choices of the rule that collects most of the (n, K) `values`, less
    the charge at those prices. The next prices are those of the best mixture of all the rules
    found so far, and of any `known` beforehand.
    """
    earned, used = [], []
    for choices in known:
        earned.append(limits.mean(values, choices))
        used.append(limits.used(choices))

    prices = np.zeros(len(limits.each))
    for number in range(rounds):
        choices = best_at(prices)
        if number == 0 and limits.allows(choices):
            break
        earned.append(limits.mean(values, choices))
        used.append(limits.used(choices))
        net = np.array(earned) - np.array(used) @ prices
        if number > 0 and net[-1] <= net[:-1].max() + SETTLED * np.ptp(earned):
            break
        prices = Lottery.best(np.array(earned), np.array(used), limits).prices
    return prices


def prices_for(values: np.ndarray, limits: Limits) -> np.ndarray:
    """The (J,) prices at which each row's best of the (n, K) values, less the charge, keeps within
    the limits. A value of −∞ bars an action."""

    def best_at(prices: np.ndarray) -> np.ndarray:
        return np.argmax(values - limits.charge(prices), axis=1)

    prices = np.zeros(len(limits.each))
    if len(prices) > 1:
        prices = search_prices(best_at, values, _less_a_few_rows(limits))

    # At those prices some rows are tied, and they may fall on the wrong side.
    gap = float(values[np.isfinite(values)].std()) or 1.0
    for _ in range(RAISING_ROUNDS):
        for limit, bound, unit in zip(limits.each, limits.bounds, np.eye(len(prices)), strict=True):

            def holds(rise: float) -> bool:
                return limits.mean(limit.usage, best_at(prices + rise * unit)) <= bound  # noqa: B023

            rise = _least_rise(holds, first=gap / limit.spread)
            if rise is None:
                raise limits.refusal()
            prices = prices + rise * unit
        if limits.allows(best_at(prices)):
            return prices
    raise limits.refusal()


def _less_a_few_rows(limits: Limits) -> Limits:
    """The limits, with room for tied rows. There are as many of those as limits."""
    share = len(limits.each) * limits.weights.max()
    each = (replace(limit, bound=limit.bound - share * limit.spread) for limit in limits.each)
    return replace(limits, each=tuple(each))


def _least_rise(holds: Callable[[float], bool], *, first: float) -> float | None:
    """The least rise in a price at which a limit `holds`, by bisection; None if there is none."""
    if holds(0.0):
        return 0.0
    low, high = 0.0, first
    while not holds(high):
        if high > DEAREST**2 * first:
            return None
        low, high = high, 4 * high
    for _ in range(EXACT_STEPS):
        middle = (low + high) / 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return high
