"""Treatments, instruments and proxies: a few columns each, checked and held as numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pandas as pd

from cme.data.columns import ColumnLike, find_labels, labels, numbers, suggest, title
from cme.data.leaks import COPY, correlations
from cme.data.log import Log
from cme.data.table import as_frame
from cme.errors import Argument, InputError

MAX_COLUMNS = 100  # of one role, with a column for each level; they are all held in memory
MOST_ARMS = 10  # a column with no more values may be the arms of a trial


@dataclass(frozen=True, eq=False)
class RoleColumn:
    """One column. Numbers of more than two values are amounts; anything else has `levels`.

    `values` holds the amounts, or the levels' codes. Encoded, it is one standardised column, or
    one for each level after the first.
    """

    name: Argument
    values: np.ndarray
    levels: np.ndarray | None
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def check(cls, column: pd.Series, role: str) -> RoleColumn:
        """Numbers of over two values are taken as amounts, and anything else as labels."""
        name = title(column, role)
        column = column.infer_objects()
        if pd.api.types.is_numeric_dtype(column) and column.nunique() > 2:
            values = numbers(column, role, "Give every row one.")
            return cls(
                name, values, levels=None, centre=values.mean()[None], scale=values.std()[None]
            )
        codes, levels = labels(column, role)
        if len(levels) < 2:
            raise InputError(name, " is constant, so it can show nothing. Pass one that varies.")
        if len(levels) > MAX_COLUMNS:
            problem = f" has {len(levels):,} levels, and the limit is {MAX_COLUMNS}."
            raise InputError(name, problem, " Merge some or, if they are amounts, pass numbers.")
        shares = np.bincount(codes)[1:] / len(codes)
        return cls(
            name, values=codes, levels=levels, centre=shares, scale=np.sqrt(shares * (1 - shares))
        )

    @property
    def is_binary(self) -> bool:
        return self.levels is not None and len(self.levels) == 2

    def find(self, wanted: ColumnLike, argument: str) -> np.ndarray:
        """Levels or amounts that a user asks about, as `values` holds them."""
        if self.levels is None:
            return numbers(wanted, argument)
        codes = find_labels(wanted, self.levels)
        if (codes < 0).any():
            unknown = list(wanted)[codes.argmin()]
            problem = f" is never {unknown!r}. {suggest(unknown, self.levels)}"
            raise InputError(self.name, problem, argument=argument)
        return codes

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Amounts or codes, (n,), as standardised columns, (n, k)."""
        if self.levels is None:
            return (values[:, None] - self.centre) / self.scale
        return ((values[:, None] == np.arange(1, len(self.levels))) - self.centre) / self.scale


def check_variables(given: ColumnLike, role: str) -> list[RoleColumn]:
    """The checked columns of one role, from one column or a table of them."""
    if np.ndim(given) > 2:
        raise InputError(Argument(role), f" must be (n,) or (n, k), not {np.shape(given)}.")
    frame = as_frame(given)
    if list(frame.columns) == [0]:
        frame = frame.set_axis([role], axis=1)
    variables = [RoleColumn.check(column, role) for _, column in frame.items()]
    if not 0 < (width := sum(len(each.scale) for each in variables)) <= MAX_COLUMNS:
        problem = f" has {width} columns, counting each level. Give from 1 to {MAX_COLUMNS}."
        raise InputError(Argument(role), problem)
    return variables


def encoded(variables: Sequence[RoleColumn]) -> np.ndarray:
    """The variables' standardised columns side by side, (n, k)."""
    return np.hstack([each.encode(each.values) for each in variables])


def refuse_two_roles(log: Log, outcome: Argument, variables: Sequence[RoleColumn]) -> None:
    """No column may stand in two roles, whatever its name, units, labels or rounding there."""
    rows = log.sample
    roles = [(each.name, each.encode(each.values[rows])) for each in variables[::-1]]
    y = (outcome, log.y[rows])
    x = log.encoder(log.sample_frame)
    context = [
        (Argument("X", column=column.name), x[:, span])
        for column, span in zip(log.encoder.columns, log.encoder.places, strict=True)
        if span
    ]

    for (name, values), (other, other_values) in [
        *combinations([*roles, y], 2),
        *product(roles, context),
    ]:
        if name.name == other.name:
            continue
        if np.all(correlations(values, other_values).max(axis=1) > COPY):
            problem = " hold the same values."
        elif other.name != "X" and _is_derived(values, other_values, names=(name.name, other.name)):
            problem = " hold the same values, but for their scale or rounding."
        else:
            continue
        advice = " Give each role a column of its own."
        if (name.name, other.name) == ("instrument", "treatment"):
            advice = " If the treatment was itself given at random, no instrument is needed."
        raise InputError(other, " and ", name, problem, advice)


def _is_derived(first: np.ndarray, second: np.ndarray, *, names: tuple[str, str]) -> bool:
    """Whether one of two encoded columns, (n, ·) each, is a monotone function of the other, as its
    logarithm, its rounding and its bins are. Two measures with errors of their own never are.

    A few bins are allowed beside the treatment or an instrument: a trial's arms may each have
    their own range of doses or outcomes, and a lottery number may decide the treatment.
    """
    may_be_arms = "treatment" in names or "instrument" in names
    for source, result in (first, second), (second, first):
        if source.shape[1] > 1:
            continue
        order = np.argsort(source[:, 0])
        rises = np.diff(source[order, 0]) > 0
        steps = np.diff(result[order], axis=0)
        changes = np.count_nonzero(steps, axis=1) > 0
        if not changes.any() or changes[~rises].any():
            continue
        if may_be_arms and changes.sum() < min(MOST_ARMS, rises.sum()):
            continue
        # Levels have no order, so it is enough that each takes up one range of the source.
        is_binned = result.shape[1] > 1 and changes.sum() <= result.shape[1]
        if is_binned or np.all(steps >= 0) or np.all(steps <= 0):
            return True
    return False
