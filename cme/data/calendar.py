"""The cycles within a column of dates: the time of day, the day of the week and of the year.

A curve along the date itself can follow a trend, but not what recurs every night or weekend.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.date_codes import coded_days
from cme.data.kinds import as_floats, column_kind
from cme.data.numeric import NumberColumn
from cme.data.times import DATES, PROBE_ROWS, time_form
from cme.data.zones import utc_offsets

DAY, YEAR_DAYS = 86_400, 366  # in seconds, and in days at most
CYCLE_DAYS = {"time of day": 1, "day of the week": 7, "day of the year": 365}
FEWEST_TURNS = 2  # a cycle that comes round less often cannot be told from a trend
MONDAY = 4  # 1970's first, in days from its start
FAINT = 1e-6  # of a turn: a cycle whose values differ by less does not vary


def clock_seconds(column: pd.Series, kind: str) -> np.ndarray:
    """Each date in seconds from 1970 on its own clock, so that 08:00 is 08:00 in any time zone.

    Dates of the `kind` "number" are `coded_days`, and any other number is a gap.
    """
    values = as_floats(column, kind)
    if kind == "number":
        return (coded_days(values) - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return values + utc_offsets(column)


def cycles(seconds: np.ndarray) -> dict[str, np.ndarray]:
    """How far each of (n,) `clock_seconds` lies through each cycle, from 0 to 1. NaN is a gap."""
    days, since_midnight = np.divmod(seconds, DAY)
    dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    new_years = dates.astype("datetime64[Y]").astype(dates.dtype).astype(np.int64)
    return {
        "time of day": since_midnight / DAY,
        "day of the week": (days - MONDAY) % 7 / 7,
        "day of the year": (days - new_years) / YEAR_DAYS,
    }


def holds_dates(column: pd.Series) -> bool:
    """Whether a column's values are all dates, or all `coded_days` such as 20230131."""
    if column_kind(column) != "number":
        return time_form(column) == DATES
    parts = (as_floats(part, "number") for part in (column.head(PROBE_ROWS), column))
    return all(np.array_equal(np.isnat(coded_days(part)), np.isnan(part)) for part in parts)


def recurring_cycles(column: pd.Series) -> dict[str, np.ndarray]:
    """The `cycles` that vary in a column, and come round often enough. Only dates have any.

    The closest dates must lie within half a turn, so the firsts of the months have no weekdays.
    """
    if not holds_dates(column) or not (seen := column.notna().to_numpy()).any():
        return {}
    seconds = clock_seconds(column, column_kind(column))
    steps = np.diff(np.unique(seconds[seen])) / DAY
    return {
        name: place
        for name, place in cycles(seconds).items()
        if steps.sum() >= FEWEST_TURNS * CYCLE_DAYS[name]
        and steps.min() <= CYCLE_DAYS[name] / 2
        and np.ptp(place[seen]) > FAINT
    }


@dataclass(frozen=True)
class DateColumn(NumberColumn):
    """Dates, with a last feature for each cycle that recurs in the log, spread over ±√3.

    The trend is in UTC, and the cycles follow each row's own clock.
    """

    cycles: tuple[str, ...] = ()

    @classmethod
    def in_place_of(cls, number: NumberColumn, column: pd.Series) -> NumberColumn:
        """Adds the `column`'s cycles to `number`, its encoding so far, if it has any."""
        if not (recurring := recurring_cycles(column)):
            return number
        return cls(**vars(number), cycles=tuple(recurring))

    @property
    def labels(self) -> list[str]:
        return [*super().labels, *(f"{self.name} ({cycle})" for cycle in self.cycles)]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        first = out.shape[1] - len(self.cycles)
        super().fill(column, out[:, :first])
        places = cycles(clock_seconds(column, self.kind))
        for j, cycle in enumerate(self.cycles, start=first):
            out[:, j] = np.nan_to_num(12**0.5 * (places[cycle] - 0.5))
