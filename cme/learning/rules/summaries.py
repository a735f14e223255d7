"""The encoding of a column in a rule that is handed out, which singles out no few rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.data.calendar import DateColumn
from cme.data.categories import MAX_LEVELS, CategoryColumn, level_counts
from cme.data.disclosure import FEWEST_ROWS, FEWEST_VALUES, plausible_range, rounded
from cme.data.kinds import as_floats
from cme.data.numeric import NumberColumn


@dataclass(frozen=True)
class ClippedColumn(NumberColumn):
    """A number that is top-coded to its `limits` before it is encoded. A far value then leaves no
    mark on anything that is fitted to the features."""

    limits: tuple[float, float] = (-np.inf, np.inf)

    def fill_sizes(self, values: np.ndarray, out: np.ndarray) -> None:
        super().fill_sizes(np.clip(values, *self.limits), out)


@dataclass(frozen=True)
class ClippedDates(DateColumn, ClippedColumn):
    """Dates whose trend is top-coded. Their cycles go on past its limits."""


def category_summary(column: pd.Series, episodes: np.ndarray | None = None) -> CategoryColumn:
    """The levels of `FEWEST_ROWS` rows or more. Any other is encoded as a level never seen.

    One person may fill many rows of an episode. So where each row's episode is given, a level must
    occur in that many episodes.
    """
    counts = level_counts(column)
    holders = counts
    if episodes is not None:
        visits = pd.DataFrame({"level": pd.factorize(column)[0], "episode": episodes})
        holders = level_counts(column[~visits.duplicated().to_numpy()])
    counts = counts[holders >= FEWEST_ROWS].nlargest(MAX_LEVELS).sort_index()
    return CategoryColumn(column.name, counts.index, counts.to_numpy() / max(counts.sum(), 1))


def number_summary(
    column: pd.Series, kind: str, episodes: np.ndarray | None = None
) -> NumberColumn:
    """Rounded statistics of the top-coded values. `episodes` is as for `category_summary`.

    Of a column with under `FEWEST_VALUES` values, at most the share of gaps is kept. Gaps get their
    marker only if `FEWEST_ROWS` rows have one, and as many have none.
    """
    values = as_floats(column, kind)
    filled = ~np.isnan(values)
    has_marker = min(filled.sum(), (~filled).sum()) >= FEWEST_ROWS
    gaps = float(np.mean(~filled)) if has_marker else 0.0
    held, holders = values[filled], filled.sum()
    if episodes is not None:
        visits = pd.DataFrame({"value": held, "episode": episodes[filled]}).drop_duplicates()
        held = visits["value"].to_numpy()
        holders = visits["episode"].nunique()
    if holders < FEWEST_VALUES:
        return NumberColumn(name=column.name, kind=kind, gaps=gaps, median=np.nan)

    limits = plausible_range(held)
    exact = NumberColumn.of(np.clip(values, *limits), name=column.name, kind=kind)
    if not exact.scales:
        return replace(exact, gaps=gaps)
    clipped = ClippedColumn(
        name=column.name,
        kind=kind,
        gaps=gaps,
        median=rounded(exact.median, scale=exact.bulk or exact.scales[0]),
        bulk=exact.bulk and rounded(exact.bulk, scale=exact.bulk),
        centres=tuple(map(rounded, exact.centres, exact.scales)),
        scales=tuple(rounded(scale, scale=scale) for scale in exact.scales),
        limits=limits,
    )
    return ClippedDates.in_place_of(clipped, column, values)
