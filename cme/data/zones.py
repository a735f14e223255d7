"""The clock that each date states, as its offset from UTC."""

from __future__ import annotations

import datetime

import numpy as np
import pandas as pd
from pandas.api import types

OFFSET = r"(?::\d\d|T\d+)[.\d]* ?(?:[AP]M ?)?([+-])(\d\d):?(\d\d)?"
"""The end of a time of day, and then an offset's sign, hours and minutes."""


def utc_offsets(dates: pd.Series) -> np.ndarray:
    """The seconds by which each date's clock is ahead of UTC, or 0 if it states no time zone.

    The dates may be text, such as 2024-03-31T08:24+02:00.
    """
    if dates.dtype.kind == "M":
        index = pd.DatetimeIndex(dates)
        if index.tz is None:
            return np.zeros(len(dates))
        return np.nan_to_num((index.tz_localize(None) - index.tz_convert(None)).total_seconds())
    dates = dates.astype(object)
    if types.infer_dtype(dates, skipna=True) == "string":
        parts = dates.str.extract(OFFSET)
        sizes = parts[[1, 2]].astype(float).fillna(0).to_numpy() @ [3600, 60]
        return np.where(parts[0].isin(["-"]), -sizes, sizes)
    offsets = (date.utcoffset() if getattr(date, "tzinfo", None) else None for date in dates)
    return np.array([offset.total_seconds() if offset else 0.0 for offset in offsets])


def in_stated_zones(instants: np.ndarray, texts: pd.Series) -> np.ndarray:
    """The `instants` in UTC that were read from the `texts`, each back on the clock of its text.

    A pandas column has one time zone, so they become `datetime` objects, unless all are in UTC.
    """
    offsets = np.where(np.isnat(instants), 0, utc_offsets(texts)).astype("timedelta64[s]")
    if not offsets.any():
        return instants
    zones = {offset: datetime.timezone(offset) for offset in np.unique(offsets).tolist()}
    clocks = (instants + offsets).astype("datetime64[us]").tolist()
    dates = (
        clock and clock.replace(tzinfo=zones[offset])
        for clock, offset in zip(clocks, offsets.tolist(), strict=True)
    )
    return np.fromiter(dates, dtype=object)
