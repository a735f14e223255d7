"""Dates written as whole numbers, and logs that close at weekends."""

import numpy as np
import pandas as pd
import pytest

from cme import PanelEffect
from cme.data.timeline import Chronology
from cme.data.times import as_times

MONTHS = pd.date_range("2022-11-01", periods=8, freq="MS")
QUARTERS = pd.date_range("2022-07-01", periods=8, freq="QS")
HALVES = pd.date_range("2022-07-01", periods=8, freq="6MS")
DAYS = pd.date_range("2022-12-29", periods=8)
HOURS = pd.date_range("2022-12-31 21:00", periods=8, freq="h")


def mondays(start):
    return pd.date_range(start, periods=8, freq="W-MON")


def spelled(dates, form):
    return dates, dates.strftime(form).astype(int)


CODES = {
    "months": spelled(MONTHS, "%Y%m"),
    "months as text": (MONTHS, MONTHS.strftime("%Y%m")),
    "months as floats": (MONTHS, MONTHS.strftime("%Y%m").astype(float)),
    "months as days": spelled(MONTHS, "%Y%m%d"),
    "days": spelled(DAYS, "%Y%m%d"),
    "days of the year": spelled(DAYS, "%Y%j"),
    "hours": spelled(HOURS, "%Y%m%d%H"),
    "seconds": spelled(HOURS, "%Y%m%d%H%M%S"),
    "52 weeks": spelled(mondays("2022-12-10"), "%G%V"),
    "53 weeks": spelled(mondays("2020-12-10"), "%G%V"),
    "week 0": spelled(mondays("2021-12-10") + pd.Timedelta(days=5), "%Y%W"),
    "quarters": (QUARTERS, 10 * QUARTERS.year + QUARTERS.quarter),
    "halves": (HALVES, 10 * HALVES.year + 1 + HALVES.month // 7),
}


def episodes(steps, n_episodes=20, without=()):
    """Every episode has all the steps, less the rows `without`."""
    episode, step = np.divmod(np.delete(np.arange(n_episodes * len(steps)), without), len(steps))
    return Chronology.check(episode, pd.Series(steps[step]), False)


@pytest.mark.parametrize("kind", CODES)
def test_a_code_is_spaced_as_its_dates_and_keeps_its_label(kind):
    dates, codes = CODES[kind]
    times, shown = as_times(codes[::-1], "time")
    assert times.tolist() == (dates - dates[0]).total_seconds()[::-1].tolist()
    assert shown.tolist() == codes[::-1].tolist()
    assert episodes(codes, without=[5]).lengths.tolist() == [5] + 19 * [8]


@pytest.mark.parametrize(
    "numbers",
    [
        [2019, 2020, 2022],
        [202301, 202302, 202304],  # months or weeks
        range(19_700, 19_800, 7),  # days since 1970
        range(200_000, 200_400, 50),
        range(202_201, 202_400),
        [20230131, 20230132, 20230201],
        [202212.5, 202301],
        range(2_001_010_100, 2_001_020_100, 3_600),  # seconds since 1970
    ],
)
def test_other_numbers_are_taken_at_face_value(numbers):
    assert as_times(list(numbers), "time")[0].tolist() == list(numbers)


def test_a_panel_s_drift_is_that_of_real_dates():
    unit, period = np.divmod(np.arange(1600), 8)
    y = 0.3 * period * (unit < 100) + np.random.default_rng(0).normal(size=1600)
    roles = {"treatment": (unit < 100) & (period >= 4), "unit": unit}
    dated, coded = (
        PanelEffect().fit(None, y, time=times[period], **roles).pretrend().detrended.interval()
        for times in CODES["months"]
    )
    assert coded == pytest.approx(dated) and coded[0] < 0 < coded[1]


BUSINESS_DAYS = pd.bdate_range("2023-03-22", periods=16)
SCHEDULES = {
    "business days": BUSINESS_DAYS,
    "one weekend": BUSINESS_DAYS[:8],
    "as numbers": BUSINESS_DAYS.strftime("%Y%m%d").astype(int),
    "as text": BUSINESS_DAYS.strftime("%Y-%m-%d"),
    "as periods": BUSINESS_DAYS.to_period("D"),
    "in Arrow": pd.Index(BUSINESS_DAYS.date, dtype="date32[pyarrow]"),
    "as the clocks change": BUSINESS_DAYS.tz_localize("Europe/London"),
    "with Easter": BUSINESS_DAYS.drop(["2023-04-07", "2023-04-10"]),
    "Sunday to Thursday": BUSINESS_DAYS - pd.Timedelta(days=1),
    "twice a week": pd.bdate_range("2023-01-02", periods=9, freq="C", weekmask="Mon Wed"),
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_closed_day_is_no_skipped_step_but_a_missed_one_is(kind):
    steps = SCHEDULES[kind]
    assert not episodes(steps).findings
    assert episodes(steps, without=[5]).lengths.tolist() == [5] + 19 * [len(steps)]


@pytest.mark.parametrize(
    ("steps", "n_episodes"),
    [
        (pd.date_range("2023-03-22", periods=16).delete(12), 20),  # it runs all week
        (BUSINESS_DAYS.delete([12, 13, 14]), 20),  # too long for a holiday
        (BUSINESS_DAYS.delete(12), 2),  # too few to tell
        (pd.date_range("2023-01-02", periods=16, freq="7D").delete(12), 20),
    ],
)
def test_rows_that_the_whole_log_has_lost_are_skipped_steps(steps, n_episodes):
    assert episodes(steps, n_episodes).lengths.tolist() == n_episodes * [12]


def test_quarters_may_be_text():
    times, shown = as_times(["2022Q2", "2021Q3", "2021-Q4"], "time")
    assert (times - times.min()).tolist() == [3, 0, 1]
    assert shown.astype(str).tolist() == ["2022Q2", "2021Q3", "2021Q4"]
