"""The cycles within a column of dates: the time of day, the day of the week and of the year.

A curve along the date itself can follow a trend, but not what recurs every night or weekend.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.date_codes import FIRST_YEAR, UNIX_UNITS, coded_days, unix_seconds
from cme.data.kinds import as_floats, column_kind
from cme.data.numeric import LongCodeColumn, NumberColumn
from cme.data.times import DATES, PROBE_ROWS, time_form
from cme.data.zones import utc_offsets

DAY, YEAR_DAYS = 86_400, 366  # in seconds, and in days at most
CYCLE_DAYS = {"time of day": 1, "day of the week": 7, "day of the year": 365}
FEWEST_TURNS = 2  # a cycle that comes round less often cannot be told from a trend
MONDAY = 4  # 1970's first, in days from its start
FAINT = 1e-6  # of a turn: a cycle whose values differ by less does not vary
DIGITS = "digits"  # the notation of `coded_days`, such as 20230131
SMALLEST_DATE = 1000 * FIRST_YEAR  # that a number spells in any notation


def clock_seconds(column: pd.Series, values: np.ndarray, notation: str) -> np.ndarray:
    """Each date in seconds from 1970 on its own clock, so that 08:00 is 08:00 in any time zone.

    `values` is the column `as_floats`. A number that is no date in the `notation` is a gap.
    """
    if notation == DATES:
        return values + utc_offsets(column)
    if notation == DIGITS:
        return (coded_days(values) - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return unix_seconds(values, unit=notation)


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


def date_notation(column: pd.Series, values: np.ndarray) -> str | None:
    """How a column writes its dates: as `DATES`, as `DIGITS`, or as Unix times in one of the
    `UNIX_UNITS`. It is None unless all the `values` are dates, but for gaps and a 0 for "never"."""
    if column_kind(column) != "number":
        return DATES if time_form(column) == DATES else None
    if np.fmax.reduce(values, initial=0) < SMALLEST_DATE:
        return None
    stated = values[~np.isnan(values) & (values != 0)]
    for notation in DIGITS, *UNIX_UNITS:
        parts = (clock_seconds(column, part, notation) for part in (stated[:PROBE_ROWS], stated))
        if not any(np.isnan(seconds).any() for seconds in parts):
            return notation
    return None


def date_seconds(column: pd.Series) -> np.ndarray | None:
    """A column's `clock_seconds`, or None unless it holds dates."""
    if (kind := column_kind(column)) == "category":
        return None
    values = as_floats(column, kind)
    notation = date_notation(column, values)
    return clock_seconds(column, values, notation) if notation else None


def recurring_cycles(column: pd.Series) -> dict[str, np.ndarray]:
    """The `cycles` that vary in a column, and come round often enough. Only dates have any."""
    seconds = date_seconds(column)
    return {} if seconds is None else recurring_in(seconds)


def recurring_in(seconds: np.ndarray) -> dict[str, np.ndarray]:
    """The `cycles` that recur in `clock_seconds`.

    The closest dates must lie within half a turn, so the firsts of the months have no weekdays.
    """
    seen = ~np.isnan(seconds)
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

    The trend is in UTC, and the cycles follow each row's own clock. `notation` is the log's
    `date_notation`, since one number may spell a date and also be a Unix time.
    """

    cycles: tuple[str, ...] = ()
    notation: str = DATES

    @classmethod
    def in_place_of(
        cls, number: NumberColumn, column: pd.Series, values: np.ndarray
    ) -> NumberColumn:
        """Adds the `column`'s cycles to `number`, its encoding so far, if it has any."""
        if not (notation := date_notation(column, values)):
            return number
        if not (recurring := recurring_in(clock_seconds(column, values, notation))):
            return number
        return cls(**vars(number), cycles=tuple(recurring), notation=notation)

    @property
    def labels(self) -> list[str]:
        return [*super().labels, *(f"{self.name} ({cycle})" for cycle in self.cycles)]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        first = out.shape[1] - len(self.cycles)
        values = as_floats(column, self.kind)
        self.fill_sizes(values, out[:, :first])
        places = cycles(clock_seconds(column, values, self.notation))
        for j, cycle in enumerate(self.cycles, start=first):
            out[:, j] = np.nan_to_num(12**0.5 * (places[cycle] - 0.5))


@dataclass(frozen=True)
class DatesOrCodeColumn(LongCodeColumn, DateColumn):
    """Long numbers that repeat and could be dates. They may as well be ids, so they get both."""
