"""A table of cell counts, in which a row stands for so many people, alike in every column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import ColumnLike
from cme.errors import Argument, InputError, Message, Row
from cme.findings import Finding

MOST_PEOPLE = 30_000_000  # each becomes a row, and takes about 200 bytes
USUAL_COUNT = 10  # whole weights of a lesser mean may well be a survey's


@dataclass(frozen=True, eq=False)
class People:
    """The people of a table of cell counts.

    Attributes:
        rows: Each person's row in the table.
        n_cells: The table's number of rows.
        index: The table's index, if it has one.
    """

    rows: np.ndarray
    n_cells: int
    index: pd.Index | None = None

    @classmethod
    def of(cls, counts: ColumnLike, index: pd.Index | None = None) -> People:
        """From the number of people in each row of a table, which must be whole."""
        advice = "Give the number of people in each row: 0, 1, 2 and so on."
        counts = columns.numbers(counts, "counts", advice).ravel()
        if (is_odd := (counts < 0) | (counts != np.round(counts))).any():
            row = int(is_odd.argmax())
            raise InputError(
                Argument("counts"),
                f" is {counts[row]:g} in ",
                Row(row),
                f". {advice} For shares of a population, use ",
                Argument("sample_weight"),
                ".",
            )
        if not 0 < counts.sum() <= MOST_PEOPLE:
            problem = f" adds up to {counts.sum():,.0f}. It may count 1 to {MOST_PEOPLE:,} people."
            raise InputError(Argument("counts"), problem)
        rows = np.repeat(np.arange(len(counts)), counts.astype(np.int64))
        return cls(rows, n_cells=len(counts), index=index)

    def repeated(self, values: ColumnLike) -> ColumnLike:
        """What has a value for each row of the table, with one for each person. Anything else, such
        as a function or a single action, stays as it is."""
        values = columns.to_pandas(values)
        if isinstance(values, list | tuple):
            values = np.asarray(values) if len(values) == self.n_cells else values
        if not getattr(values, "shape", ()) or values.shape[0] != self.n_cells:
            return values
        if isinstance(values, pd.DataFrame | pd.Series):
            return values.iloc[self.rows].reset_index(drop=True)
        return values[self.rows]


def weights_like_counts(sample_weight: ColumnLike, y: np.ndarray) -> list[Finding]:
    """Large whole weights on rows whose outcomes recur, as a grouped table has."""
    if not isinstance(y, np.ndarray) or sample_weight is None:
        return []
    weights = np.asarray(columns.to_pandas(sample_weight), float)
    if weights.mean() < USUAL_COUNT or np.any(weights % 1) or len(np.unique(y[:, 0])) > len(y) / 2:
        return []
    problem = Message(
        f"The weights are whole numbers that add up to {weights.sum():,.0f}, but the evidence is "
        f"taken to be {len(weights):,} rows. If they count people, pass them as ",
        Argument("counts"),
        ", which narrows the intervals.",
    )
    return [Finding("weights_like_counts", problem, unreliable=False)]
