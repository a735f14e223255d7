"""Difference in differences, against the formulas and against simulated rollouts."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from cme import InputError, PanelEffect
from evaluation.simulated.rollouts import rollout

PLAIN = rollout(120, 0, confounding=0)


def fit(log, X=None, rows=slice(None), **changes):
    columns = {"y": log.y, **log.roles()} | changes
    return PanelEffect(random_state=0).fit(X, **{k: v[rows] for k, v in columns.items()})


def test_quarters_and_ordered_names_are_times():
    quarters = pd.Series(pd.period_range("2023Q1", periods=8, freq="Q")[PLAIN.time])
    names = pd.Series(pd.Categorical.from_codes(PLAIN.time, list("hgfedcba"), ordered=True))
    for time in quarters, names, quarters.astype("category"):
        found = fit(PLAIN, time=time)
        assert found.effect_.value == pytest.approx(fit(PLAIN).effect_.value)
        assert set(found.starts_.index) <= set(time)


def test_dates_may_be_arrow_text():
    months = pd.Series([f"2023-0{1 + t}" for t in PLAIN.time], dtype=pd.ArrowDtype(pa.string()))
    assert fit(PLAIN, time=months).effect_.value == pytest.approx(fit(PLAIN).effect_.value)


def test_a_sum_keeps_the_degrees_of_freedom_of_the_smaller_side():
    is_on = PLAIN.treatment & np.isin(PLAIN.unit, np.unique(PLAIN.unit[PLAIN.treatment])[:5])
    effect = fit(PLAIN, treatment=is_on).effect_
    assert (effect + effect).degrees_of_freedom == effect.degrees_of_freedom == pytest.approx(4)


def test_two_periods_are_welch_s_test_of_the_changes():
    rng = np.random.default_rng(0)
    y, treated = rng.normal(size=(90, 2)), np.arange(90) < 30
    unit, time = np.indices(y.shape).reshape(2, -1)
    found = PanelEffect().fit(None, y.ravel(), treated[unit] & (time == 1), unit, time)
    welch = stats.ttest_ind(np.diff(y)[treated, 0], np.diff(y)[~treated, 0], equal_var=False)
    assert found.effect_.value / found.effect_.stderr == pytest.approx(welch.statistic, rel=0.02)
    assert np.isnan(found.pretrend().pvalue) and found.effect_.diagnostics.reliable


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999))
def test_with_gaps_and_any_order_it_is_the_plain_average_of_cohorts(seed):
    rows = np.random.default_rng(seed).permutation(len(PLAIN.y))
    y = np.where(np.arange(len(rows)) < 850, PLAIN.y[rows], np.nan)
    table = pd.DataFrame({"y": y, "unit": PLAIN.unit[rows], "time": PLAIN.time[rows]})
    wide = table.pivot(index="unit", columns="time", values="y")
    start = 8 - PLAIN.treatment.reshape(-1, 8).sum(axis=1)
    effects = []
    for first in (first for first in np.unique(start) if 0 < first < 8):
        seen = wide.loc[start == first, : first - 1].count()
        base = seen.index[2 * seen >= seen.max()][-1]
        for time in range(int(first), 8):
            change = wide[time] - wide[base]
            effects += list(change[start == first].dropna() - change[start > time].mean())
    found = fit(PLAIN, rows=rows, y=y[np.argsort(rows)])
    assert found.effect_.value == pytest.approx(np.mean(effects))


def test_several_rows_are_averaged_and_times_may_be_dates():
    twice = {name: np.tile(values, 2) for name, values in PLAIN.roles().items()}
    twice["time"] = pd.Timestamp("2020") + pd.to_timedelta(7 * twice["time"], "D")
    found = PanelEffect().fit(
        None,
        np.r_[PLAIN.y + PLAIN.unit % 3 * PLAIN.time, PLAIN.y - PLAIN.unit % 3 * PLAIN.time],
        **twice,
    )
    assert found.effect_.interval() == pytest.approx(fit(PLAIN).effect_.interval())


def test_trends_that_follow_the_context_are_balanced_and_otherwise_marked():
    log = rollout(1500, 1)
    adjusted, plain = fit(log, log.X), fit(log)
    assert abs(adjusted.effect_.value - log.effect) < 2.5 * adjusted.effect_.stderr < 0.2
    assert adjusted.effect_.diagnostics.reliable and adjusted.pretrend().pvalue > 0.05
    assert plain.effect_.diagnostics.codes == {"pretrend"} and plain.effect_.verdict == "unreliable"
    study = adjusted.event_study().to_frame()
    truth = (study.index >= 0) * (0.5 + 0.25 * study.index)
    assert -1 not in study.index and ((study.lower < truth) & (truth < study.upper)).all()
    assert study.lower[0] < adjusted.event_study()[0].interval()[0]


def test_the_intervals_and_the_test_of_trends_hold_their_levels():
    covers, detrended_covers, rejects = [], [], []
    unit, time = np.indices((60, 6)).reshape(2, -1)
    for seed in range(150):
        rng = np.random.default_rng(seed)
        is_on = time >= rng.choice([3, 4, 9], 60)[unit]
        y = rng.normal(size=(60, 6)).cumsum(axis=1).ravel() + is_on
        found = PanelEffect(random_state=0).fit(None, y, is_on, unit, time)
        covers.append((found.effect_ - 1).pvalue > 0.05)
        detrended_covers.append((found.pretrend().detrended - 1).pvalue > 0.05)
        rejects.append(found.pretrend().pvalue < 0.05)
    assert 0.9 < np.mean(covers) < 0.995 and 0.9 < np.mean(detrended_covers) < 0.995
    assert np.mean(rejects) < 0.1


def test_a_drift_that_the_test_misses_is_measured_and_allowed_for():
    years = np.array([0, 1, 2, 3, 4, 10])
    unit, period = np.indices((200, 6)).reshape(2, -1)
    is_on = (unit < 100) & (period >= 3)
    noise = np.random.default_rng(0).normal(size=(100, 6))
    y = np.tile(noise, (2, 1)).ravel()  # the same on both sides, so that it cancels
    y += is_on + 0.1 * (unit < 100) * years[period]
    model = PanelEffect().fit(None, y, is_on, unit, years[period])
    effect, test = model.effect_, model.pretrend()
    assert effect.reliable and effect.interval()[0] < 1 < effect.value - 2 * effect.sampling_error
    assert effect.value == pytest.approx(1 + 0.1 * np.mean([1, 2, 8]))
    assert (test.drift.value, test.detrended.value) == pytest.approx((0.1, 1))
    slopes = (noise[:, 2] - noise[:, :2].mean(1)) / 1.5
    changes = noise[:, 3:].mean(1) - noise[:, 2] - np.mean([1, 2, 8]) * slopes
    assert test.detrended.stderr == pytest.approx(changes.std(ddof=1) * (2 / 100) ** 0.5, rel=0.01)
    for shown in repr(effect), repr(-100 * effect):
        assert f"the effect on the treated is {test.detrended.value:.1f}" in shown
        assert "in the outcome's own units" in shown
    assert test.to_dict()["detrended"]["interval"] == list(test.detrended.interval())


def test_the_interval_allows_for_a_drift_that_the_earlier_periods_suggest():
    unit, time = np.indices((200, 6)).reshape(2, -1)
    is_on = (unit < 100) & (time >= 3)
    noise = np.tile(np.random.default_rng(0).normal(size=600), 2)  # the same on both sides
    parallel, drifting = (
        PanelEffect().fit(None, noise + is_on + drift * (unit < 100) * time, is_on, unit, time)
        for drift in (0, 0.22)
    )
    assert parallel.effect_.bias_allowance == 0
    effect, lags = drifting.effect_, drifting.event_study()
    assert effect.reliable and effect.interval()[0] < 1 < effect.value - 2 * effect.sampling_error
    assert lags[2].bias_allowance == pytest.approx(3 * lags[0].bias_allowance)
    assert lags[-2].bias_allowance == drifting.pretrend().detrended.bias_allowance == 0


def test_a_drift_that_few_units_show_is_not_stated():
    unit, time = np.indices((60, 4)).reshape(2, -1)
    y = np.random.default_rng(0).normal(size=240)
    y[(unit >= 4) & (unit < 30) & (time < 2)] = np.nan
    model = PanelEffect().fit(None, y, (unit < 30) & (time == 3), unit, time)
    assert model.pretrend().drift is None and "Too few units" in repr(model.effect_)


def test_rounding_is_no_trend():
    unit, time = np.indices((60, 6)).reshape(2, -1)
    is_on = time >= np.array([2, 4, 9, 9])[unit % 4]
    found = PanelEffect().fit(None, 1.1 * (unit % 4) + time**0.5 + is_on, is_on, unit, time)
    assert found.effect_.value == pytest.approx(1) and found.effect_.reliable


def test_a_code_for_a_gap_is_pointed_out():
    with pytest.warns(UserWarning, match="-999 in row 7"):
        found = fit(PLAIN, y=np.where(np.arange(960) % 100 == 7, -999, PLAIN.y))
    assert "odd_outcome" in found.effect_.diagnostics.codes


def test_few_treated_units_or_groups_are_marked():
    is_on = PLAIN.treatment & np.isin(PLAIN.unit, np.unique(PLAIN.unit[PLAIN.treatment])[:3])
    assert "few_treated_units" in fit(PLAIN, treatment=is_on).effect_.diagnostics.codes
    assert not fit(PLAIN, groups=PLAIN.unit % 6).effect_.diagnostics.reliable


def test_treated_units_unlike_any_other_are_marked():
    is_ever = np.isin(PLAIN.unit, PLAIN.unit[PLAIN.treatment])
    size = pd.DataFrame({"size": 5 * is_ever + np.random.default_rng(0).random(120)[PLAIN.unit]})
    found = fit(PLAIN, size, treatment=is_ever & (PLAIN.time >= 4)).effect_
    assert "no_overlap" in found.diagnostics.codes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"treatment": PLAIN.treatment & (PLAIN.time < 7)}, "untreated row at time 7"),
        ({"treatment": PLAIN.unit < 50}, "No unit starts"),
        ({"y": np.nan * PLAIN.y}, "missing in every row"),
        ({"y": 1e-200 * PLAIN.y}, "in other units"),
        ({"treatment": 2 * PLAIN.treatment}, "treatment holds 2"),
        ({"treatment": PLAIN.time >= 4}, "cannot be told from the passing of time"),
        ({"time": PLAIN.time + PLAIN.unit / 1_000}, "960 different values"),
        ({"sample_weight": 1 + PLAIN.time}, "sample_weight changes within unit"),
        ({"groups": PLAIN.time}, "groups changes within unit"),
        ({"time": np.where(PLAIN.time, "May", "June")}, "as a number or a date"),
    ],
)
def test_a_bad_panel_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        fit(PLAIN, **changes)


def test_a_cohort_s_effect_against_the_never_treated_is_a_difference_of_four_means():
    model = PanelEffect(controls="never").fit(None, PLAIN.y, **PLAIN.roles())
    y, starts = PLAIN.y.reshape(-1, 8), 8 - PLAIN.treatment.reshape(-1, 8).sum(axis=1)
    effects = model.cohort_effects()
    assert len(effects) == 3 * 7
    assert model.starts_.to_dict() == pd.Series(starts[starts < 8]).value_counts().to_dict()
    for (start, period), found in effects.items():
        change = y[:, period] - y[:, start - 1]
        gap = change[starts == start].mean() - change[starts == 8].mean()
        assert found.value == pytest.approx(gap)


def test_a_unit_of_weight_two_counts_as_two_units():
    is_double = PLAIN.unit % 3 == 0
    columns = {"y": PLAIN.y, **PLAIN.roles()}
    copied = {name: np.append(values, values[is_double]) for name, values in columns.items()}
    copied["unit"][len(PLAIN.y) :] += 1_000
    weighted = fit(PLAIN, sample_weight=1 + is_double).effect_
    assert weighted.value == pytest.approx(fit(PLAIN, **copied).effect_.value)


@pytest.mark.parametrize("last_start", [8, 20])
def test_seasons_that_follow_the_context_are_balanced_with_gaps_and_many_starts(last_start):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_200, 3))
    coastal = x[:, 0] * x[:, 1]
    start = np.clip(np.round(6 - np.tanh(coastal) + 2 * rng.normal(size=1_200)), 2, last_start)
    unit, time = np.indices((1_200, 10)).reshape(2, -1)
    is_on = time >= start[unit]
    y = 2 * coastal[unit] * np.sin(time / 2) + is_on + 0.5 * rng.normal(size=len(unit))
    y[rng.random(len(y)) < 0.1 + 0.2 * (coastal[unit] > 0) * (time > 5)] = np.nan
    found = PanelEffect(random_state=0).fit(x[unit], y, is_on, unit, time).effect_
    assert abs(found.value - 1) < 2.5 * found.stderr < 0.25
    assert abs(PanelEffect().fit(None, y, is_on, unit, time).effect_.value - 1) > 0.25


def test_a_context_is_read_before_the_treatment_and_past_a_first_gap():
    size = np.random.default_rng(0).normal(size=120)[PLAIN.unit]
    rows = np.random.default_rng(0).permutation(len(size))
    moved = size + PLAIN.treatment * PLAIN.y
    lagged = np.where((PLAIN.time == 0) & (PLAIN.unit % 4 > 0), np.nan, moved)
    found = fit(PLAIN, lagged[rows], rows=rows).effect_
    assert found.value == pytest.approx(fit(PLAIN, size).effect_.value)


def test_a_start_in_every_period_is_balanced_too():
    log = rollout(400, 1, n_periods=40, n_starts=38, confounding=0.3)
    found = fit(log, log.X).effect_
    assert abs(found.value - log.effect) < 2.5 * found.stderr < 0.3 * log.effect
    assert "left out" not in repr(found)


def honest_share(draw, truth):
    """Of 30 panels of two periods, the share whose answer is unreliable or holds the truth."""
    unit, time = np.indices((300, 2)).reshape(2, -1)
    is_on = (unit < 36) & (time == 1)
    honest = []
    for seed in range(30):
        y = draw(np.random.default_rng(seed), is_on)
        effect = PanelEffect().fit(None, y, is_on, unit, time).effect_
        low, high = effect.interval()
        honest.append(low <= truth <= high or not effect.reliable)
    return np.mean(honest)


@pytest.mark.filterwarnings("ignore:The outcome")
def test_an_answer_that_hangs_on_a_few_changes_is_not_called_reliable():
    def rare(rng, is_on):
        return rng.random(len(is_on)) < 0.005 + 0.02 * is_on

    def pareto(rng, is_on):
        return rng.pareto(1.1, len(is_on)) * (1 + is_on)

    assert honest_share(rare, truth=0.02) >= 0.9
    assert honest_share(pareto, truth=1 / (1.1 - 1)) >= 0.9


def test_skewed_levels_and_common_events_are_reliable():
    rng = np.random.default_rng(0)
    assert fit(PLAIN, y=PLAIN.y + 100 * rng.pareto(0.8, 120)[PLAIN.unit]).effect_.reliable
    assert fit(PLAIN, y=rng.random(len(PLAIN.y)) < 0.1).effect_.reliable


def test_the_outcome_in_the_context_is_flagged_unless_it_is_given_as_a_first_value():
    rng = np.random.default_rng(0)
    unit, time = np.indices((600, 2)).reshape(2, -1)
    is_treated = rng.random(600) < 0.4
    y = (rng.normal(size=600) + is_treated)[unit] + rng.normal(size=1200)  # no effect
    roles = {"treatment": is_treated[unit] & (time == 1), "unit": unit, "time": time}
    with pytest.warns(UserWarning, match="'sales' of the context is the outcome itself"):
        found = PanelEffect(0).fit(pd.DataFrame({"sales": np.exp(y)}), y, **roles).effect_
    assert found.interval()[0] > 0 and not found.reliable
    assert PanelEffect(0).fit(y[time == 0][unit], y, **roles).effect_.reliable


@pytest.mark.parametrize("gaps", ["treated", "at random", "dropouts", "sporadic", "windows"])
def test_attrition_is_marked_only_if_the_treatment_brings_it(gaps):
    rng = np.random.default_rng(0)
    unit, time = np.indices((3000, 10)).reshape(2, -1)
    start = rng.choice([3, 5, 7, 99], 3000)[unit]
    noise, chance = rng.normal(size=len(unit)), rng.random(len(unit))
    is_missing = {
        "treated": (time >= start) & (noise < 0) & (chance < 0.3),
        "at random": chance < 0.3,
        "dropouts": time > rng.geometric(0.08, 3000)[unit],
        "sporadic": (start < 99) & (chance < 0.3),
        "windows": (start < 99) & (abs(time - start) > 2),
    }[gaps]
    columns = (each[~is_missing] for each in (noise, time >= start, unit, time))
    codes = PanelEffect(random_state=0).fit(None, *columns).effect_.diagnostics.codes
    assert ("attrition" in codes) == (gaps == "treated")


def test_units_whose_outcomes_vanish_at_their_start_are_attrition():
    unit, time = np.indices((600, 8)).reshape(2, -1)
    is_on = (unit < 300) & (time >= 4)
    y = np.where(is_on & (unit < 90), np.nan, np.random.default_rng(0).normal(size=len(unit)))
    assert "attrition" in PanelEffect().fit(None, y, is_on, unit, time).effect_.diagnostics.codes


def test_gaps_that_follow_the_context_are_balanced():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_500, 2))
    unit, time = np.indices((1_500, 10)).reshape(2, -1)
    is_treated = (rng.random(1_500) < expit(0.5 * x[:, 0]))[unit]
    is_on = is_treated & (time >= 5)
    y = 0.6 * x[unit, 0] * time + x[unit, 1] * (time >= 5) + is_on + 0.3 * rng.normal(size=15_000)
    y[~is_treated & (rng.random(15_000) > expit(1.5 * x[unit, 1]))] = np.nan
    found = PanelEffect(random_state=0).fit(x[unit], y, is_on, unit, time).effect_
    assert found.value == pytest.approx(1, abs=0.1) and found.reliable


def customers(shift: str) -> pd.DataFrame:
    """Rows of 60 stores. The effect is 1, and `shift` names what else changes at the start."""
    rng = np.random.default_rng(0)
    store, week = rng.integers(60, size=9_000), rng.integers(4, size=9_000)
    is_on = (store < 30) & (week >= 2)
    age = rng.normal(size=9_000) + 0.5 * (store % 3) + 0.2 * week + 0.5 * is_on * (shift == "age")
    is_member = rng.random(9_000) < 0.3 + 0.3 * is_on * (shift == "tier")
    return pd.DataFrame(
        {
            "age": age,
            "tier": np.where(is_member, "member", "guest"),
            "hour": rng.normal(size=9_000) + is_on * (shift == "hour"),  # moves no outcome
            "y": 2 * age + 3 * is_member + is_on + rng.normal(size=9_000),
            "treatment": is_on,
            "unit": store,
            "time": week,
        }
    )


def fit_customers(table: pd.DataFrame):
    roles = table[["y", "treatment", "unit", "time"]]
    return PanelEffect(random_state=0).fit(table[["age", "tier", "hour"]], **roles).effect_


@pytest.mark.parametrize("shift", ["age", "tier", "hour"])
def test_a_shifting_mix_of_rows_is_marked_if_it_moves_the_outcome(shift):
    found = fit_customers(customers(shift))
    low, high = found.interval()
    assert found.diagnostics.codes == (set() if shift == "hour" else {"shifting_mix"})
    assert (low < 1 < high) == (shift == "hour")


def test_the_order_of_the_rows_in_a_unit_and_period_does_not_matter():
    table = customers("nothing")
    table.loc[::7, ["age", "tier"]] = None
    found, by_outcome = fit_customers(table), fit_customers(table.sort_values("y"))
    assert found.interval() == pytest.approx(by_outcome.interval()) and found.reliable


def growing_effect(starts: list[int], is_absent):
    """A fit to the rows that are not absent, by their lag. The effect is 1 + the lag."""
    unit, time = np.indices((900, 12)).reshape(2, -1)
    lag = time - np.resize(starts, 900)[unit]
    y = np.maximum(1 + lag, 0) + 0.1 * np.random.default_rng(0).normal(size=len(lag))
    kept = ~is_absent(lag, np.random.default_rng(1).random(len(lag)), time)
    return PanelEffect().fit(None, y[kept], lag[kept] >= 0, unit[kept], time[kept])


@pytest.mark.parametrize(("starts", "share"), [([4, 8], 0.3), ([4, 5, 6], 0.6)])
def test_absent_rows_do_not_move_a_start(starts, share):
    model = growing_effect([*starts, 99], lambda lag, chance, time: chance < share)
    assert list(model.starts_.index) == starts
    for lag in range(3):
        found = model.event_study()[lag]
        assert found.value == pytest.approx(1 + lag, abs=0.05) and found.reliable


def test_starts_that_no_rows_date_spoil_the_lags_and_not_the_average():
    model = growing_effect([4, 99], lambda lag, chance, time: (lag == 0) | (lag == 1))
    assert model.event_study()[0].diagnostics.codes == {"doubtful_starts"}
    assert not model.cohort_effects()[6, 6].reliable
    assert model.effect_.value == pytest.approx(np.mean(range(3, 9)), abs=0.05)
    assert model.effect_.reliable


def test_a_cohort_that_closes_before_its_start_does_not_join_a_smaller_one():
    def is_closed(lag, chance, time):
        return (time - lag == 6) & np.isin(time, [4, 5])

    model = growing_effect([4, 6, 6, 99], is_closed)
    assert model.starts_.to_dict() == {4: 225, 6: 450}
