"""A user's table with one row a step, checked and put in order by `cme`'s rules."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.timeline import MIN_EPISODES, Chronology
from cme.errors import Argument, InputError, Row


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
    """The rows by episode and then by step. A step that is repeated or skipped is refused, and so
    is a row after a terminal one.

    A categorical `episode` sorts by its categories.
    """
    if isinstance(episode.dtype, pd.CategoricalDtype):
        episode = episode.cat.as_ordered()
    step = _as_numbers_or_times(step)
    codes, names = columns.labels(episode, "episode")
    if len(names) >= MIN_EPISODES:
        return Chronology.check(episode, step, terminal)

    # `Chronology` asks for enough episodes to estimate from, but a model can be shown just one. So
    # copies of the first row stand in as further episodes, which sort last and are then dropped.
    n_rows, stand_ins = len(episode), np.arange(len(names), MIN_EPISODES)
    labels = [*map(columns.label_text, names), *(f"stand-in {code}" for code in stand_ins)]
    rows = np.append(np.arange(n_rows), np.zeros_like(stand_ins))
    padded = Chronology.check(
        pd.Categorical.from_codes(np.append(codes, stand_ins), labels, ordered=True),
        step.iloc[rows],
        None if terminal is None else terminal.iloc[rows],
    )
    return Chronology(
        order=padded.order[:n_rows],
        episode=padded.episode[:n_rows],
        terminal=padded.terminal[:n_rows],
        names=names,
        warnings=(),
    )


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
