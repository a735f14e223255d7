"""What the logging policy knew beside the context: the time, and which actions were open."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import ColumnLike, flags
from cme.data.times import as_times
from cme.errors import Argument, InputError, Row

ROWS_AN_ACTION, MOST_PERIODS = 10, 400  # finer times are merged into periods of at least this size


@dataclass(frozen=True, eq=False)
class Periods:
    """`codes` numbers each row's period from 0, in order. `starts` holds each one's first time, and
    `times` each row's own, as a number."""

    codes: np.ndarray
    starts: np.ndarray
    times: np.ndarray

    @classmethod
    def check(cls, time: ColumnLike, n_actions: int) -> Periods:
        """Each different time is a period, unless they hold too few rows."""
        times, shown = as_times(time, "time")
        _, first_rows, codes, counts = np.unique(
            times, return_index=True, return_inverse=True, return_counts=True
        )
        least_size = max(ROWS_AN_ACTION * n_actions, len(times) // MOST_PERIODS)
        if np.median(counts[codes]) < least_size:
            # Neighbouring times are merged into periods of about √n rows.
            size = max(least_size, int(len(times) ** 0.5))
            rows_before = np.cumsum(counts) - counts
            _, first_times, merged = np.unique(
                rows_before // size, return_index=True, return_inverse=True
            )
            first_rows = first_rows[first_times]
            codes = merged[codes]
        return cls(codes=codes, starts=shown.to_numpy()[first_rows], times=times)

    def __getitem__(self, rows: np.ndarray) -> Periods:
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Periods(codes, self.starts[used], self.times[rows])


def allowed_table(allowed: ColumnLike, actions: np.ndarray, n_rows: int) -> np.ndarray:
    """(n, K): which of the sorted `actions` are open to each row. A frame's columns are named by
    action, and those of actions that the log never takes are passed over."""
    allowed = columns.to_pandas(allowed)
    if isinstance(allowed, pd.DataFrame) and not isinstance(allowed.columns, pd.RangeIndex):
        places = columns.find_labels(actions, allowed.columns.to_numpy(object))
        if (places < 0).any():
            lacking = actions.tolist()[places.argmin()]
            raise InputError(Argument("allowed"), f" has no column for the action {lacking!r}.")
        allowed = allowed.iloc[:, places]
    if np.shape(allowed) != (n_rows, len(actions)):
        problem = f" must have shape ({n_rows}, {len(actions)}), not {np.shape(allowed)}."
        raise InputError(Argument("allowed"), problem, " Give a column for each action.")
    advice = "Give true or 1 where the action is open to the row, and else false or 0."
    table = np.column_stack(
        [flags(own, "allowed", advice) for _, own in pd.DataFrame(allowed).items()]
    )
    if not (is_open := table.any(axis=1)).all():
        raise InputError(
            Argument("allowed"), " leaves no action open in ", Row(int(is_open.argmin())), "."
        )
    return table


def refuse_closed(is_closed: np.ndarray, who: str, advice: str) -> None:
    """`is_closed` marks the rows in which `who` takes an action that is not allowed."""
    if is_closed.any():
        raise InputError(
            f"{who} takes an action that ",
            Argument("allowed"),
            " rules out, in ",
            Row(int(is_closed.argmax())),
            f" ({is_closed.sum():,} in all). {advice}",
        )
