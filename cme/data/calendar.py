"""The cycles within a column of dates: the time of day, the day of the week and of the year.

A curve along the date itself can follow a trend, but not what recurs every night or weekend.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.kinds import as_floats
from cme.data.numeric import NumberColumn
from cme.data.times import DATES, time_form

DAY, YEAR_DAYS = 86_400, 366  # in seconds, and in days at most
CYCLE_DAYS = {"time of day": 1, "day of the week": 7, "day of the year": 365}
FEWEST_TURNS = 2  # a cycle that comes round less often cannot be told from a trend
MONDAY = 4  # 1970's first, in days from its start
FAINT = 1e-6  # of a turn: a cycle whose values differ by less does not vary


def cycles(seconds: np.ndarray, zone: str | None) -> dict[str, np.ndarray]:
    """How far each of (n,) times lies through each cycle, from 0 to 1, on the clocks of a time
    `zone`. `seconds` count from 1970 in UTC, and NaN is a gap."""
    if zone is not None:
        utc = pd.to_datetime(np.floor(seconds), unit="s", utc=True)
        local = utc.tz_convert(zone).tz_localize(None)
        seconds = seconds + (local - utc.tz_localize(None)).total_seconds().to_numpy()
    days, since_midnight = np.divmod(seconds, DAY)
    dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    new_years = dates.astype("datetime64[Y]").astype(dates.dtype).astype(np.int64)
    return {
        "time of day": since_midnight / DAY,
        "day of the week": (days - MONDAY) % 7 / 7,
        "day of the year": (days - new_years) / YEAR_DAYS,
    }


def recurring_cycles(column: pd.Series) -> dict[str, np.ndarray]:
    """The `cycles` that vary in a column, and come round often enough. Only dates have any.

    The closest dates must lie within half a turn, so the firsts of the months have no weekdays.
    """
    if time_form(column) != DATES or not (seen := column.notna().to_numpy()).any():
        return {}
    seconds = as_floats(column, "time")
    steps = np.diff(np.unique(seconds[seen])) / DAY
    return {
        name: place
        for name, place in cycles(seconds, _zone(column)).items()
        if steps.sum() >= FEWEST_TURNS * CYCLE_DAYS[name]
        and steps.min() <= CYCLE_DAYS[name] / 2
        and np.ptp(place[seen]) > FAINT
    }


def _zone(column: pd.Series) -> str | None:
    """The name of the first date's time zone or, if it has no name, its offset from UTC."""
    first = pd.Timestamp(column.dropna().iloc[0])
    if first.tz is None:
        return None
    name = getattr(first.tz, "key", None) or getattr(first.tz, "zone", None)  # zoneinfo's, pytz's
    return name or first.isoformat()[-len("+00:00") :]


@dataclass(frozen=True)
class DateColumn(NumberColumn):
    """Dates, with a last feature for each cycle that recurs in the log, spread over ±√3.

    `zone` is the log's time zone, in which any other table's dates are read too.
    """

    cycles: tuple[str, ...] = ()
    zone: str | None = None

    @classmethod
    def in_place_of(cls, number: NumberColumn, column: pd.Series) -> NumberColumn:
        """Adds the `column`'s cycles to `number`, its encoding so far, if it has any."""
        if number.kind != "time" or not (recurring := recurring_cycles(column)):
            return number
        return cls(**vars(number), cycles=tuple(recurring), zone=_zone(column))

    @property
    def labels(self) -> list[str]:
        return [*super().labels, *(f"{self.name} ({cycle})" for cycle in self.cycles)]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        first = out.shape[1] - len(self.cycles)
        super().fill(column, out[:, :first])
        places = cycles(as_floats(column, self.kind), self.zone)
        for j, cycle in enumerate(self.cycles, start=first):
            out[:, j] = np.nan_to_num(12**0.5 * (places[cycle] - 0.5))
