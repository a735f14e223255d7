"""A user's table with one row a step, checked and put in order by `cme`'s rules."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.timeline import Chronology
from cme.errors import Argument, InputError, Row
from cme.findings import announce


def check_roles(table: pd.DataFrame, *, context: Sequence[str], roles: dict[str, str]) -> None:
    """Refuse names that `table` lacks, and a column with two roles. The step may be context too.

    `roles` gives the one column of each role but the context, such as {"action": "drug"}.
    """
    if not context:
        raise InputError(Argument("context"), " must name at least one column.")
    for role, name in roles.items():
        if not isinstance(name, Hashable):
            raise InputError(Argument(role), f" takes one column. Combine {name} into one.")
    names = [*roles.values(), *(name for name in context if name != roles["step"])]
    for name in names:
        if name not in table.columns:
            raise InputError(f"There is no column {name!r}. {columns.suggest(name, table.columns)}")
        if names.count(name) > 1:
            raise InputError(f"The column {name!r} is named twice. Give each column one role.")


def time_order(episode: pd.Series, step: pd.Series, terminal: pd.Series | None) -> Chronology:
    """The rows by episode and then by step. An episode is cut off where it skips a step. A
    repeated step is refused, and so is a row after a terminal one.

    A categorical `episode` sorts by its categories.
    """
    if isinstance(episode.dtype, pd.CategoricalDtype):
        episode = episode.cat.as_ordered()
    time = Chronology.check(episode, _as_numbers_or_times(step), terminal)
    announce((each for each in time.findings if each.code == "missed_steps"), stacklevel=3)
    return time


def logged_actions(action: pd.Series) -> np.ndarray:
    """A column of actions as an array. Floats stay floats, and so count as continuous."""
    if action.dtype.kind == "f":
        return columns.numbers(action, "action")
    if action.isna().any():
        row = Row(int(action.isna().argmax()))
        raise InputError(columns.title(action, "action"), " is missing in ", row, ". Give it one.")
    return np.array(action.tolist())


def _as_numbers_or_times(step: pd.Series) -> pd.Series:
    """Steps that are ordered categories, periods or Python's dates, in a type that subtracts."""
    if isinstance(step.dtype, pd.CategoricalDtype) and step.dtype.ordered:
        return step.cat.codes.where(step.notna()).rename(step.name)
    if isinstance(step.dtype, pd.PeriodDtype):
        return step.dt.to_timestamp()
    if pd.api.types.infer_dtype(step) in ("date", "datetime"):
        return pd.to_datetime(step, utc=True)
    return step
