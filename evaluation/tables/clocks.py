"""Clock times such as 08:24 or 8:24 PM, and durations such as 26:30:00 or 1 days 02:30:00."""

import numpy as np
import pandas as pd

from evaluation.tables.column import Column, matches

_HOURS_AND_MINUTES = r"\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?"
_ON_24_HOURS = r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?"
_ON_12_HOURS = r"(0?[1-9]|1[0-2]):[0-5]\d(:[0-5]\d(\.\d+)?)?\pZ?[aApP]\.?[mM]\.?"
_WITH_DAYS = rf"-?\d+ days?(,? \+?{_HOURS_AND_MINUTES})?"
_PARTS = (
    r"^(?:(?P<days>-?\d+) days?,? ?\+?)?"
    r"(?:(?P<hours>\d+):(?P<minutes>\d\d)(?::(?P<seconds>[\d.]+))?)?"
)
_SECONDS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


def read_clocks(column: Column, filled: np.ndarray) -> np.ndarray | None:
    """Each level as a `datetime.time` if all are times of day, and otherwise as a duration.

    None if the column holds neither. Two numbers are always hours and minutes.
    """
    text = column.levels
    on_12_hours = matches(text, _ON_12_HOURS)
    readable = on_12_hours | matches(text, f"{_HOURS_AND_MINUTES}|{_WITH_DAYS}")
    if not column.mostly(readable, filled):
        return None
    problem = "cannot be read as a clock time or a duration. Fix it, pass it to --missing"
    column.refuse(filled & ~readable, f"{problem} if it is a gap{column.or_text}")
    of_the_day = on_12_hours | matches(text, _ON_24_HOURS)
    if matches(text, r"\d+:\d\d:.*")[filled].any():
        problem = "may be hours and minutes, or minutes and seconds. Write all its parts"
        column.refuse(filled & ~of_the_day & matches(text, r"\d+:\d\d"), problem + column.or_text)

    parts = text.to_pandas().str.extract(_PARTS).astype(float).fillna(0)
    afternoon = matches(text, r".*[pP]\.?[mM]\.?")
    parts["hours"] = np.where(on_12_hours, parts["hours"] % 12 + 12 * afternoon, parts["hours"])
    seconds = parts @ pd.Series(_SECONDS)
    durations = pd.to_timedelta((seconds * 1e6).round().where(filled), unit="us")
    if of_the_day[filled].all():
        times = (pd.Timestamp(0) + durations).dt.time
        return np.asarray(times.where(filled, None), dtype=object)
    return np.asarray(durations.to_numpy("timedelta64[us]"))
