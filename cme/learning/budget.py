"""What actions cost, and the price of cost at which a policy meets its budget."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd

from cme.data.columns import Label, find_labels, label_text, suggest
from cme.errors import Argument, InputError

EXACT_STEPS = 50  # halvings after which a price is as exact as a float
ROUNDING = 1e-12  # by which a mean cost may pass a budget that it equals

Costs: TypeAlias = Mapping[Label, float] | pd.Series | None


@dataclass(frozen=True, eq=False)
class Spending:
    """Each action's cost, and the bound on its mean over rows of the given `weights`."""

    costs: np.ndarray
    budget: float
    weights: np.ndarray

    def allows(self, choices: np.ndarray) -> bool:
        spent = np.average(self.costs[choices], weights=self.weights)
        return bool(spent <= self.budget * (1 + ROUNDING))


def action_costs(cost: Costs, budget: float | None, actions: np.ndarray) -> np.ndarray:
    """The checked cost of each action. One that `cost` does not name is free."""
    costs = np.zeros(len(actions))
    if cost is not None and not isinstance(cost, Mapping | pd.Series):
        given = repr(cost) if np.isscalar(cost) else f"a {type(cost).__name__}"
        problem = f" must map actions to costs, such as {{'call': 0.6}}, not {given}."
        raise InputError(Argument("cost"), problem)
    named = [] if cost is None else list(cost.items())
    by_row = isinstance(cost, pd.Series) and len(cost) > len(actions)
    if by_row or any(np.ndim(amount) for _, amount in named):
        raise InputError(
            Argument("cost"),
            " takes one number for each action. If costs vary by row, subtract each row's from "
            "its outcome.",
        )
    positions = find_labels([action for action, _ in named], actions)
    for (action, amount), position in zip(named, positions, strict=True):
        if position < 0:
            raise InputError(
                Argument("cost"),
                f" names the unknown action {action!r}. {suggest(action, actions)}",
            )
        if not (isinstance(amount, Real | Decimal) and 0 <= float(amount) < np.inf):
            is_saving = isinstance(amount, Real) and float(amount) < 0
            advice = " For a saving, add it to the other actions' costs." if is_saving else ""
            raise InputError(
                f"The cost of {action!r} must be a finite number of at least 0, in the outcome's "
                f"units, not {amount!r}.{advice}",
                argument="cost",
            )
        costs[position] = float(amount)
    if budget is None:
        return costs
    if not isinstance(budget, Real) or not float(budget) >= 0:
        raise InputError(
            Argument("budget"), f" must be a mean cost a row of at least 0, not {budget!r}."
        )
    if not named:
        raise InputError(
            Argument("budget"),
            " bounds the mean cost a row, so pass ",
            Argument("cost"),
            " as well.",
        )
    if costs.min() > budget:
        raise InputError(
            f"No policy meets a budget of {float(budget):g} a row: the cheapest action, "
            f"{label_text(actions[costs.argmin()])!r}, costs {costs.min():g}. Raise the budget.",
            argument="budget",
        )
    return costs


def best_random_shares(averages: np.ndarray, costs: np.ndarray, budget: float) -> np.ndarray:
    """The shares in which to give actions out at random, so as to earn most within the budget.

    One constraint binds at most, so two actions are enough. An average of −∞ bars an action.
    """
    shares = np.zeros(len(costs))
    usable = np.isfinite(averages)
    within = np.flatnonzero(costs <= budget)
    best = within[averages[within].argmax()]
    cheap = np.flatnonzero(usable & (costs < budget))[:, None]
    dear = np.flatnonzero(usable & (costs > budget) & (averages > averages[best]))
    chance = (budget - costs[cheap]) / (costs[dear] - costs[cheap])
    earned = averages[cheap] + chance * (averages[dear] - averages[cheap])
    if not earned.size or earned.max() <= averages[best]:
        shares[best] = 1
        return shares
    i, j = np.unravel_index(earned.argmax(), earned.shape)
    shares[cheap[i]] = 1 - chance[i, j]
    shares[dear[j]] = chance[i, j]
    return shares


def least_price(
    within_budget: Callable[[float], bool], gain: float, costs: np.ndarray, steps: int = EXACT_STEPS
) -> float:
    """The least price of a unit of cost, the Lagrange multiplier, that keeps within the budget.

    `gain` is a typical difference between actions, from which the search starts.
    """
    if within_budget(0.0):
        return 0.0
    low = 0.0
    high = (gain or 1.0) / (np.ptp(costs) or 1.0)
    for _ in range(EXACT_STEPS):
        if within_budget(high):
            break
        low, high = high, 4 * high
    else:
        raise InputError(
            "No policy that the log supports meets this budget: for too many rows the log shows "
            "only the dearer actions. Raise the budget.",
            argument="budget",
        )
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (low, middle) if within_budget(middle) else (middle, high)
    return float(high)


def price_for(values: np.ndarray, spending: Spending) -> float:
    """The least price at which each row's best of the (n, K) values, less that price times its
    cost, keeps within the budget. A value of −∞ bars an action."""

    def within_budget(price: float) -> bool:
        return spending.allows((values - price * spending.costs).argmax(axis=1))

    return least_price(within_budget, float(values[np.isfinite(values)].std()), spending.costs)
