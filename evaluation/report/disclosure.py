"""What an answer may say of a log, if it is to single out no fewer than `FEWEST_ROWS` rows.

Printed answers, JSON and reports are meant for sharing. The tools here are those of statistical
disclosure control: a least cell size, microaggregation and top-coding. They are no formal
guarantee, as differential privacy would be.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cme.data.disclosure import FEWEST_ROWS

FEW = f"under {FEWEST_ROWS}"
"""In place of a count that is withheld."""
OTHERS = "(others)"
"""The name under which rare levels are pooled."""


class LoggedValues:
    """The numbers in one column of a log, and stand-ins for those that few rows have."""

    def __init__(self, values: ArrayLike) -> None:
        numbers = np.asarray(values, dtype=float)
        self.ordered = np.sort(numbers[~np.isnan(numbers)])

    def blurred(self, values: ArrayLike) -> np.ndarray:
        """The (m,) values, with a stand-in for each that 1 to 9 rows have.

        The stand-in is the mean of the 11 rows around the value in rank. It is NaN if the value
        is among the nine lowest or highest, where such a mean would be far off.
        """
        values = np.array(values, dtype=float, ndmin=1)
        first = np.searchsorted(self.ordered, values, side="left")
        end = np.searchsorted(self.ordered, values, side="right")
        is_rare = (end > first) & (end - first < FEWEST_ROWS)
        in_tail = (end < FEWEST_ROWS) | (len(self.ordered) - first < FEWEST_ROWS)
        values[is_rare & in_tail] = np.nan

        averaged = is_rare & ~in_tail
        middle = (first + end - 1)[averaged] // 2
        window = middle[:, None] + np.arange(-(FEWEST_ROWS // 2), FEWEST_ROWS // 2 + 1)
        values[averaged] = self.ordered.take(window, mode="clip").mean(axis=1)
        return values

    def knots(self) -> np.ndarray:
        """Every tenth value, blurred, so that about ten rows or more lie between two of them.

        The first and the last leave nine rows or more beyond them. Under 19 rows have none.
        """
        inner = self.ordered[FEWEST_ROWS - 1 : 1 - FEWEST_ROWS]
        every_tenth = np.append(inner[:-FEWEST_ROWS:FEWEST_ROWS], inner[-1:])
        return np.unique(self.blurred(every_tenth))

    def top_coded(self, values: ArrayLike) -> np.ndarray:
        """The values, moved within the first and last knot and then blurred."""
        knots = self.knots()
        if not len(knots):
            return np.full(np.shape(values), self.ordered.mean())
        return self.blurred(np.clip(values, knots[0], knots[-1]))


def pooled_histogram(values: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The density in each bin, and the bins' edges. Bins are merged until each has enough rows."""
    counts = np.histogram(values, edges)[0]
    filled = np.flatnonzero(counts)
    kept, held = [edges[filled[0]]], 0
    for place in range(filled[0], filled[-1]):
        held += counts[place]
        is_empty_stretch = held == 0 and counts[place + 1] > 0
        if (held >= FEWEST_ROWS or is_empty_stretch) and counts[place + 1 :].sum() >= FEWEST_ROWS:
            kept.append(edges[place + 1])
            held = 0
    return np.histogram(values, [*kept, edges[filled[-1] + 1]], density=True)


def common_levels(column: pd.Series) -> pd.Index:
    """The levels that `FEWEST_ROWS` rows or more have."""
    counts = column.value_counts()
    return counts.index[counts >= FEWEST_ROWS]


def refuse_rare_levels(flag: str, column: pd.Series) -> None:
    """For a column each of whose levels gets a figure of its own, and none can be left out."""
    counts = column.value_counts()
    rare = counts[(counts > 0) & (counts < FEWEST_ROWS)]
    if len(rare):
        raise too_few_rows(f"The level {str(rare.index[0])!r} of {flag}", rare.iloc[0])


def too_few_rows(
    subject: str, rows: int, advice: str = "Merge levels, or leave it out."
) -> ValueError:
    """The error for an answer that would be about `rows` rows."""
    return ValueError(
        f"{subject} rests on {rows} of the log's rows. An answer about fewer than {FEWEST_ROWS} "
        f"would give them away. {advice}"
    )


def left_out(what: str) -> str:
    """The note on parts of an answer that are not shown."""
    return f"Left out, so as not to single out fewer than {FEWEST_ROWS} rows: {what}."
