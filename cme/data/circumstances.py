"""Which actions were open to each row."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import ColumnLike, flags
from cme.errors import Argument, InputError, Row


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
