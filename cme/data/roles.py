"""Treatments, instruments and proxies: a few columns each, checked and held as numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from cme.data.columns import ColumnLike, Label, find_labels, labels, numbers, suggest, title
from cme.data.log import Log
from cme.data.table import as_frame
from cme.errors import Argument, InputError

MAX_COLUMNS = 100  # of one role, with a column for each level; they are all held in memory
SAME = 1 - 1e-9  # a correlation at which one column is another in other units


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


class _Named(NamedTuple):
    """An argument's name, and its columns centred and scaled to length 1."""

    name: Argument
    unit: np.ndarray

    @classmethod
    def of(cls, name: Argument, columns: np.ndarray) -> _Named:
        centred = columns - columns.mean(axis=0)
        return cls(name, centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300))


def refuse_two_roles(log: Log, outcome: Argument, variables: Sequence[RoleColumn]) -> None:
    """No column may stand in two roles, whatever its name, units or labels there."""
    rows = log.sample
    x = log.encoder(log.sample_frame)
    owners = log.encoder.owners
    narrow = [_Named.of(v.name, v.encode(v.values[rows])) for v in variables[::-1]]

    def context(name: Label) -> _Named:
        places = [j for j, owner in enumerate(owners) if owner == name]
        return _Named.of(Argument("X", column=name), x[:, places])

    others = [_Named.of(outcome, log.y[rows]), *map(context, dict.fromkeys(owners))]
    pairs = [*combinations(narrow, 2), *((one, other) for one in narrow for other in others)]
    for one, other in pairs:
        matched = np.abs(one.unit.T @ other.unit).max(axis=1) > SAME
        if one.name.name == other.name.name or not matched.all():
            continue
        advice = "Give each role a column of its own."
        if (one.name.name, other.name.name) == ("instrument", "treatment"):
            advice = "If the treatment was itself given at random, no instrument is needed."
        raise InputError(other.name, " and ", one.name, f" hold the same values. {advice}")
