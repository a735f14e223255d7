"""Groups the rows into *periods*, within which the time is taken to move nothing.

Each different time is a period, if it holds enough rows. Otherwise a period is a *stretch* of
neighbouring times. A stretch follows a trend, but nothing quicker than itself. So it is cut again:
by the calendar's `slots`, and into single days if those move both the action and the outcome.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr

from cme.data import columns
from cme.data.calendar import DAY, date_seconds, recurring_in
from cme.data.columns import ColumnLike
from cme.data.slots import calendar_slots
from cme.data.times import as_times
from cme.data.units import by_cluster, means_within
from cme.data.zones import utc_offsets

ROWS_AN_ACTION, MOST_PERIODS = 10, 400  # finer times are merged into periods of at least this size
DAY_ROWS_AN_ACTION = 2  # single days with fewer can hardly compare the actions
TESTED_ACTIONS = 10  # the commonest: each is a column of every row
OUTCOME_LEVEL = 1e-2  # of Mundlak's test
HOUR = 3600  # seconds


@dataclass(frozen=True, eq=False)
class Periods:
    """The rows' periods.

    Attributes:
        codes: (n,): each row's period, numbered from 0.
        times: (n,): each row's own time, as a number.
        waves: (n, k): the sine and cosine of each cycle, if the calendar is cut into slots. They
            follow a smooth rise or fall within a slot.
    """

    codes: np.ndarray
    times: np.ndarray
    waves: np.ndarray

    @classmethod
    def check(
        cls, time: ColumnLike, *, action: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> Periods:
        """The periods for rows with (n,) action codes and (n, q) outcomes. NaN is a gap in y."""
        times, shown = as_times(time, "time")
        n_actions = int(action.max()) + 1
        stretch = stretches(times, n_actions=n_actions)
        waves = np.empty((len(times), 0))
        if stretch.max() + 1 == len(np.unique(times)):
            return cls(stretch, times, waves)

        days, cycles = _calendar(times, shown=shown, given=columns.one_column(time, "time"))
        actions = commonest_indicators(action)
        is_gap, scales = np.isnan(y), np.nanstd(y, axis=0)
        y = (y - np.nanmean(y, axis=0)) / np.where(scales > 0, scales, 1)
        values = np.column_stack([actions, np.nan_to_num(y), is_gap[:, is_gap.any(axis=0)]])

        # The stretches grow until their slots have enough rows.
        while True:
            slots = calendar_slots(cycles, values, weights=weights, stretches=stretch)
            codes = _crossed(stretch, slots)
            is_enough = _usual_size(codes) >= ROWS_AN_ACTION * n_actions
            if is_enough or not (slots.any() and stretch.any()):
                break
            stretch = stretch // 2
        if slots.any():
            angles = 2 * np.pi * np.column_stack(cycles)
            waves = np.hstack([np.sin(angles), np.cos(angles)])
        by_day = _crossed(codes, days)
        has_days = _usual_size(by_day) >= DAY_ROWS_AN_ACTION * n_actions
        if has_days and _days_confound(codes, by_day, actions=actions, y=y):
            codes = by_day
        return cls(codes, times, waves)

    def __getitem__(self, rows: np.ndarray) -> Periods:
        codes = np.unique_inverse(self.codes[rows]).inverse_indices
        return Periods(codes, self.times[rows], self.waves[rows])


def stretches(times: np.ndarray, *, n_actions: int) -> np.ndarray:
    """(n,): each row's stretch, numbered in order. Each different time is one, unless they hold too
    few rows. Then neighbours are merged into stretches of about √n rows."""
    codes = np.unique_inverse(times).inverse_indices
    least_size = max(ROWS_AN_ACTION * n_actions, len(times) // MOST_PERIODS)
    if _usual_size(codes) >= least_size:
        return codes
    counts = np.bincount(codes)
    rows_before = np.cumsum(counts) - counts
    size = max(least_size, int(len(times) ** 0.5))
    return np.unique_inverse(rows_before // size).inverse_indices[codes]


def commonest_indicators(action: np.ndarray) -> np.ndarray:
    """(n, k): an indicator for each of the `TESTED_ACTIONS` commonest of the (n,) action codes."""
    commonest = np.argsort(-np.bincount(action), kind="stable")[:TESTED_ACTIONS]
    return 1.0 * (action[:, None] == np.sort(commonest))


def _days_confound(
    codes: np.ndarray, by_day: np.ndarray, *, actions: np.ndarray, y: np.ndarray
) -> bool:
    """Whether within a period, a day's share of the (n, k) `actions` goes with its (n, q) outcomes
    `y`. The (n,) `codes` number the periods, and `by_day` their days."""
    if by_day.max() == codes.max():
        return False
    actions = actions - means_within(codes, actions)
    residuals = y - means_within(codes, np.nan_to_num(y))
    pvalue = mundlak_pvalue(residuals, actions, shares=means_within(by_day, actions), groups=None)
    return pvalue < OUTCOME_LEVEL


def _usual_size(codes: np.ndarray) -> float:
    """The number of rows that share the median row's code."""
    return float(np.median(np.bincount(codes)[codes]))


def _crossed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(n,): a code for each pair of codes that occurs."""
    return np.unique_inverse(first * (second.max() + 1) + second).inverse_indices


def _calendar(
    times: np.ndarray, *, shown: pd.Series, given: pd.Series
) -> tuple[np.ndarray, list[np.ndarray]]:
    """A code for each row's day, and the cycles that recur. `times` and `shown` are what `as_times`
    makes of the `given` column.

    Plain numbers may count days or hours, so they get the cycles of both, and each whole number is
    a day. Numbers that merely count the rows get none, since actions may be dealt in turn.
    """
    seconds = times if shown.dtype.kind == "m" else date_seconds(shown)
    if seconds is not None:
        if shown.dtype.kind == "M" and given.dtype.kind != "M":  # text, which was read in UTC
            seconds = seconds + utc_offsets(given)
        days, clocks = seconds // DAY, [seconds]
    else:
        is_count = np.all(np.diff(np.sort(times)) == 1)
        days, clocks = np.floor(times), [] if is_count else [times * DAY, times * HOUR]
    cycles = [place for clock in clocks for place in recurring_in(clock).values()]
    return np.unique_inverse(days).inverse_indices, cycles


def mundlak_pvalue(
    residuals: np.ndarray, actions: np.ndarray, *, shares: np.ndarray, groups: np.ndarray | None
) -> float:
    """Mundlak's test: given a row's own `actions`, its period's (n, K) `shares` of them should say
    nothing of its (n, q) `residuals`. It is a robust score test of each share in each outcome."""
    known = np.column_stack([np.ones(len(actions)), actions])
    scores = []
    for outcome in residuals.T:
        seen = ~np.isnan(outcome)
        both = np.column_stack([outcome, shares])[seen]
        left = both - known[seen] @ np.linalg.lstsq(known[seen], both, rcond=None)[0]
        products = by_cluster(left[:, :1] * left[:, 1:], None if groups is None else groups[seen])
        errors = np.linalg.norm(products, axis=0)
        scores += list(np.abs(products.sum(axis=0)) / np.where(errors > 0, errors, np.inf))
    return float(2 * ndtr(-max(scores)) * len(scores))
