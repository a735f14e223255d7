"""What actions cost: one amount for each, or for each row its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import Label, find_labels, suggest
from cme.data.table import TableLike
from cme.errors import Argument, InputError, Row
from cme.storage import storable

CostLike: TypeAlias = Mapping[Label, float] | pd.Series | float | None
CHANCE = 1e-6  # below which a run of free rows is no accident


@storable("costs")
@dataclass(frozen=True, eq=False)
class Costs:
    """The cost of each of K `actions`. For doses `actions` is None, and K = 1: the cost of a unit.

    Attributes:
        amounts: (K,), in the outcome's units.
        by_row: The positions whose amounts are replaced by each row's own, from a table.
    """

    actions: np.ndarray | None
    amounts: np.ndarray
    by_row: tuple[int, ...] = ()

    @classmethod
    def check(cls, cost: CostLike, table: TableLike, actions: np.ndarray | None) -> Costs:
        """From the learner's parameter `cost`, and any `table` of each row's costs."""
        if actions is not None:
            amounts = _named_amounts(cost, actions)
        elif cost is None or isinstance(cost, Real | Decimal):
            amounts = np.array([_amount(cost or 0.0, "a unit of the dose")])
        else:
            problem = " is one number for doses: the cost of a unit, such as 0.5."
            raise InputError(Argument("cost"), problem)
        by_row = () if table is None else _positions(_as_frame(table), actions)
        return cls(actions, amounts, by_row=tuple(sorted(by_row)))

    @property
    def any(self) -> bool:
        """Whether anything has a cost."""
        return bool(self.by_row) or bool(self.amounts.any())

    def table(self, given: TableLike, n_rows: int) -> np.ndarray:
        """(n, K): each row's costs. `given` is the user's table, if costs differ by row."""
        table = np.broadcast_to(self.amounts, (n_rows, len(self.amounts)))
        if given is None and not self.by_row:
            return table
        if given is None:
            problem = "This rule weighs each row's own costs, so pass them as "
            raise InputError(problem, Argument("cost"), ".")
        if not self.by_row:
            problem = " is for a rule that was learned with each row's own costs. Give them to fit."
            raise InputError(Argument("cost"), problem)

        frame = _as_frame(given)
        columns.check_aligned(n_rows, cost=frame)
        positions = _positions(frame, self.actions)
        if lacking := set(self.by_row) - set(positions):
            assert self.actions is not None
            action = self.actions.tolist()[min(lacking)]
            raise InputError(Argument("cost"), f" has no column for the action {action!r}.")
        amounts = columns.numbers(frame, "cost", "Give a cost for every row.")
        if (is_negative := (amounts < 0).any(axis=1)).any():
            row = Row(int(is_negative.argmax()))
            raise InputError(Argument("cost"), " is negative in ", row, ". A cost is at least 0.")
        table = table.copy()
        table[:, positions] = amounts
        return table

    def refuse_amounts_spent(
        self, table: np.ndarray, *, action: np.ndarray, allowed: np.ndarray | None
    ) -> None:
        """Refuses a log's `table` if it records what was spent. An action then seems free wherever
        it was not taken, and a rule would give it to those rows.

        That is so if an action is free in all the m rows of another, and q^m is tiny, where q is
        the share of its own rows in which it is free. `action` holds each row's position.
        """
        assert self.actions is not None
        names = self.actions.tolist()
        for costed in self.by_row:
            is_open = np.ones(len(action), bool) if allowed is None else allowed[:, costed]
            n_open = np.bincount(action, is_open, len(names))
            n_free = np.bincount(action, is_open & (table[:, costed] == 0), len(names))
            own_share = (n_free[costed] + 1) / (n_open[costed] + 1)
            is_telling = (n_free == n_open) & (own_share**n_open < CHANCE)
            if is_telling.any():
                problem = (
                    f" is 0 for {names[costed]!r} in every row that got "
                    f"{names[is_telling.argmax()]!r}, as if it held what was spent. Give what the "
                    "action would have cost in each row, taken or not."
                )
                raise InputError(Argument("cost"), problem)

    def of_each(self, table: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """What each of the `actions`, or each of some doses, costs in each row of a `table`."""
        return table * actions if self.actions is None else table

    def spent(self, table: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """(n,): what the action that is `chosen` for each row of a `table` costs."""
        if not self.any:
            return np.zeros(len(table))
        if self.actions is None:
            return table[:, 0] * np.ravel(chosen)
        codes, levels = columns.labels(chosen, "action")
        positions = find_labels(levels, self.actions)[codes]
        return np.where(positions < 0, 0.0, table[np.arange(len(table)), positions])


def _as_frame(table: TableLike) -> pd.DataFrame:
    table = columns.to_pandas(table.compute() if columns.is_dask(table) else table)
    if not isinstance(table, Mapping) and np.ndim(table) not in (1, 2):
        problem = " must be a table here, with a cost for each row and a column for each action."
        raise InputError(Argument("cost"), problem)
    if isinstance(table, Mapping) and not any(map(np.ndim, table.values())):
        problem = " takes each row's costs here. Give one for each action to PolicyLearner(cost=)."
        raise InputError(Argument("cost"), problem)
    return pd.DataFrame(table)


def _positions(frame: pd.DataFrame, actions: np.ndarray | None) -> list[int]:
    """The action of each column of a table of costs: by its name, or an array's by position."""
    count = 1 if actions is None else len(actions)
    is_array = isinstance(frame.columns, pd.RangeIndex)
    if actions is not None and not is_array:
        return _known(list(frame.columns), actions)
    if frame.shape[1] != count:
        wanted = "one: the cost of a unit of the dose"
        if actions is not None:
            wanted = f"{count}, in the order of the sorted actions, or name each by its action"
        raise InputError(Argument("cost"), f" has {frame.shape[1]} column(s). Give {wanted}.")
    return list(range(count))


def _known(names: Sequence[Label], actions: np.ndarray) -> list[int]:
    """The positions of some actions' names. An unknown one is refused, as it may be a slip."""
    positions = find_labels(names, actions)
    if (positions < 0).any():
        name = names[int(positions.argmin())]
        problem = f" names the unknown action {name!r}. {suggest(name, actions)}"
        raise InputError(Argument("cost"), problem)
    if len(set(positions)) < len(positions):
        raise InputError(Argument("cost"), " names an action twice. Keep one.")
    return list(positions.tolist())


def _named_amounts(cost: CostLike, actions: np.ndarray) -> np.ndarray:
    """(K,): each action's cost. One that `cost` does not name is free."""
    amounts = np.zeros(len(actions))
    if cost is None:
        return amounts
    is_long = isinstance(cost, pd.Series) and len(cost) > len(actions)
    has_columns = isinstance(cost, Mapping) and any(map(np.ndim, cost.values()))
    if is_long or has_columns or getattr(cost, "ndim", 0) == 2:
        problem = (
            " takes one number for each action. If costs vary by row, give them to fit(cost=)."
        )
        raise InputError(Argument("cost"), problem)
    if not isinstance(cost, Mapping | pd.Series):
        given = repr(cost) if np.isscalar(cost) else f"a {type(cost).__name__}"
        problem = f" must map actions to costs, such as {{'call': 0.6}}, not {given}."
        raise InputError(Argument("cost"), problem)
    named = dict(cost.items())
    for position, (action, amount) in zip(_known(list(named), actions), named.items(), strict=True):
        amounts[position] = _amount(amount, repr(action))
    return amounts


def _amount(amount: object, of_what: str) -> float:
    if isinstance(amount, Real | Decimal) and 0 <= float(amount) < np.inf:
        return float(amount)
    is_saving = isinstance(amount, Real) and float(amount) < 0
    advice = " For a saving, add it to the other actions' costs." if is_saving else ""
    raise InputError(
        f"The cost of {of_what} must be a finite number of at least 0, in the outcome's units, "
        f"not {amount!r}.{advice}",
        argument="cost",
    )
