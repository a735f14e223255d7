"""The clock that each date states, as its offset from UTC."""

from __future__ import annotations

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

OFFSET = r"(?::\d\d|T\d+)[.\d]* ?(?:[AP]M ?)?(?P<offset>[+-]\d\d:?(?:\d\d)?)"
"""The end of a time of day, and then an offset such as +02:00, -0330 or +01."""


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
        found = pc.extract_regex(pa.array(dates, pa.string(), from_pandas=True), OFFSET)
        codes, texts = pd.factorize(pc.struct_field(found, "offset").to_pandas())
        return np.array([*map(_offset_seconds, texts), 0.0])[codes]
    offsets = [
        date.utcoffset() if getattr(date, "tzinfo", None) else None for date in dates.tolist()
    ]
    seconds = {offset: offset.total_seconds() if offset else 0.0 for offset in set(offsets)}
    return np.array([seconds[offset] for offset in offsets])


def _offset_seconds(text: str) -> int:
    """For an offset such as +02:00, -0330 or +01."""
    hours, minutes = int(text[1:3]), int(text[3:].lstrip(":") or 0)
    return (-1 if text[0] == "-" else 1) * (3600 * hours + 60 * minutes)


def in_stated_zones(instants: np.ndarray, texts: pd.Series) -> np.ndarray:
    """The `instants` in UTC that were read from the `texts`, each back on the clock of its text.

    A pandas column has one time zone, so they become `datetime` objects, unless all are in UTC.
    """
    offsets = np.where(np.isnat(instants), 0, utc_offsets(texts)).astype("timedelta64[s]")
    if not offsets.any():
        return instants
    codes, distinct = pd.factorize(offsets)
    origins = [
        datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone(o)) for o in distinct.tolist()
    ]
    elapsed = (instants + offsets - np.datetime64(0, "s")).astype("timedelta64[us]")
    dates = np.full(len(instants), None, dtype=object)
    seen = ~np.isnat(instants)
    dates[seen] = np.array(origins)[codes[seen]] + elapsed[seen].astype(object)
    return dates
