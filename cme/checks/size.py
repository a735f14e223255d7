"""Too few rows, events or groups for the spread of the scores to measure the error."""

from __future__ import annotations

import numpy as np

from cme.findings import Finding
from cme.inference.scores import effective_size

MIN_EFFECTIVE_ROWS = 25  # below this, a mean is far from normal
MIN_EVENTS = 5  # the usual least count for a normal interval
MIN_ACTION_ROWS = 5  # an action with fewer rows has no spread to measure
MIN_GROUPS = 10  # a variance from fewer groups runs low
USUAL = 0.8  # with this share of rows at one value, the others are events


def _count(number: float, noun: str) -> str:
    """Such as "1 row" or "7 rows"."""
    return f"{number:.0f} {noun}{'s' * (round(number) != 1)}"


def few_rows(weights: np.ndarray) -> list[Finding]:
    """A finding if the (n,) weights have too small an effective size, (Σw)² / Σw²."""
    size = effective_size(weights)
    if size >= MIN_EFFECTIVE_ROWS:
        return []
    problem = (
        f"The answer rests on the equivalent of {_count(size, 'row')}, because the log holds few "
        "like those asked about. Log more of them, or ask about something nearer the log."
    )
    return [Finding("few_rows", problem)]


def few_events(y: np.ndarray, weights: np.ndarray, seen: np.ndarray | None = None) -> list[Finding]:
    """A finding if the (n,) outcome y nearly always has one value, and the `weights` rest on too
    few *events*: rows with another value. Only the rows that are `seen` count."""
    if seen is None:
        seen = ~np.isnan(y)
    some = slice(None, None, 1 + seen.sum() // 10_000)  # ample to find a value that most rows have
    usual = np.median(y[some][seen[some]])
    is_event = (y != usual) & seen
    share = is_event.sum() / seen.sum()
    if share >= 1 - USUAL:
        return []
    events = effective_size(np.abs(weights) * is_event)
    # With many rows behind the estimate, no events at all is an answer too; but only if the rest
    # of the log shows that the outcome can vary.
    if max(events, effective_size(weights * seen) * share) >= MIN_EVENTS:
        return []
    problem = (
        f"The outcome is nearly always {usual:g}: the rows behind this estimate hold the "
        f"equivalent of {events:.0f} other values, too few for the interval to be trusted. Log "
        "more rows, or use a more frequent outcome."
    )
    return [Finding("few_events", problem)]


def few_groups(groups: np.ndarray | None, weights: np.ndarray) -> list[Finding]:
    """A finding if the (n,) weights, summed within `groups`, have too small an effective size."""
    if groups is None:
        return []
    size = effective_size(np.bincount(groups, np.abs(weights)))
    if size >= MIN_GROUPS:
        return []
    problem = (
        f"The answer rests on the equivalent of {_count(size, 'group')}, too few to measure its "
        "error. Log more groups."
    )
    return [Finding("few_groups", problem)]
