"""What an answer may say of a log, if it is to single out no fewer than `FEWEST_ROWS` rows.

Printed answers, JSON and reports are meant for sharing. The tools here are those of statistical
disclosure control: a least cell size, complementary suppression, rounding, microaggregation and
top-coding. They are no formal guarantee, as differential privacy would be.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cme.data.columns import label_text
from cme.data.disclosure import FEWEST_ROWS

FEW = f"under {FEWEST_ROWS}"
"""In place of a small count."""
WITHHELD = "(withheld)"
OTHERS = "(others)"
"""The name under which rare levels are pooled."""
NAMED_PARTS = 3  # a pool of more levels is called `OTHERS`


def is_few(counts: Any) -> Any:
    """Whether a count, or each of several, is from 1 to 9. A count of 0 singles out no one."""
    return (counts > 0) & (counts < FEWEST_ROWS)


def rounded_count(count: int) -> int | None:
    """To the nearest ten, so that two such counts do not show a few rows by their difference.

    None for a count from 1 to 9.
    """
    return None if is_few(count) else int(FEWEST_ROWS * round(count / FEWEST_ROWS))


def parts_to_withhold(counts: pd.DataFrame, also: Sequence[Hashable] = ()) -> list[Hashable]:
    """The columns to withhold, from a table of counts in which each row's total is known.

    They are those with a count from 1 to 9, and those in `also`. If they hold so few of a row
    together, subtraction would give that number away, so the smallest other columns join them.
    """
    is_withheld = is_few(counts).any() | counts.columns.isin(also)
    for name in counts.sum().sort_values(kind="stable").index:
        is_exposed = is_few(counts.loc[:, is_withheld].sum(axis=1))
        if not is_exposed.any():
            break
        if counts.loc[is_exposed, name].any():
            is_withheld[name] = True
    return list(counts.columns[is_withheld])


def pooled_labels(labels: pd.Series, arms: Sequence[np.ndarray]) -> pd.Series:
    """The labels, merged until each arm has either none or at least 10 rows of each.

    To leave a small subgroup out would not hide it: the whole less the others gives it back. The
    `arms` are masks, taken in order, so that calls with the same first one agree about its rows.
    """
    codes, levels = pd.factorize(labels, sort=True)
    pools = np.arange(len(levels))  # for each level, the first level of its pool
    for arm in arms:
        counts = np.bincount(pools[codes[arm]], minlength=len(levels))
        if merged := parts_to_withhold(pd.DataFrame([counts])):
            is_merged = np.isin(pools, np.array(merged))
            pools[is_merged] = pools[is_merged].min()
    if len(set(pools)) == len(levels):
        return labels
    texts = np.array(list(map(label_text, levels)), dtype=object)
    names = np.array([_pool_name(texts[pools == pool]) for pool in pools], dtype=object)
    return pd.Series(names[codes], labels.index, name=labels.name)


def _pool_name(levels: np.ndarray) -> str:
    if len(levels) > NAMED_PARTS:
        return OTHERS
    return " + ".join(sorted(levels, key=lambda text: text == OTHERS))


def spaced_points(running_totals: pd.DataFrame) -> list[Any]:
    """The columns to show, from a table of counts that rise from left to right along each row.

    From one of them to the next, each row gains either nothing or at least 10. The last column is
    among them, unless some row ends at 1 to 9. Then none is.
    """
    points, previous = [], 0
    final = running_totals.iloc[:, -1]
    for point, totals in running_totals.items():
        if not (is_few(totals - previous) | is_few(final - totals)).any():
            points.append(point)
            previous = totals
    return points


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
        is_rare = is_few(end - first)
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

    def quantiles(self, levels: ArrayLike) -> np.ndarray:
        """The distinct quantiles at these levels, in order.

        One that few rows have is top-coded, and rounded to three digits of the quantiles' range.
        """
        logged = np.quantile(self.ordered, np.asarray(levels), method="lower")
        shown = self.top_coded(logged)
        width = np.ptp(shown) or np.ptp(self.ordered) or 1
        decimals = 2 - int(np.floor(np.log10(width)))
        short = np.clip(shown.round(decimals), self.ordered[0], self.ordered[-1])
        return np.unique(np.where(shown == logged, logged, short))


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
    rare = counts[is_few(counts)]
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
