"""What a table says without a column for it: a date's cycles, agreements and heaps."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cme import PolicyEvaluator, PolicyLearner, TreatmentEffect, storage
from cme.data.calendar import clock_seconds, cycles
from cme.data.encoder import Encoder
from cme.data.heaps import confounding_heaps, find_heaps
from cme.data.table import MemoryTable
from cme.data.times import DATES

N = 2500


def confounded_by(flag, rng):
    """The outcome and the action. The treatment adds 1, and the plain gap is about 1.7."""
    action = rng.random(len(flag)) < np.where(flag, 0.8, 0.35)
    return 2.0 * flag + action + rng.normal(size=len(flag)), action


def admissions(rng, days=1095):
    seconds = pd.to_timedelta(rng.integers(days * 86_400, size=N), "s")
    return pd.Series(pd.Timestamp("2023-01-01", tz="UTC") + seconds).dt.tz_convert("Europe/Oslo")


@pytest.mark.parametrize(
    "when",
    [lambda t: t.hour < 6, lambda t: t.day_of_week >= 5, lambda t: t.month.isin([12, 1, 2])],
    ids=["night", "weekend", "winter"],
)
def test_a_cycle_in_a_date_is_adjusted_for(when):
    rng = np.random.default_rng(0)
    admitted = admissions(rng).mask(np.arange(N) < 50)
    y, action = confounded_by(when(admitted.dt).to_numpy(), rng)
    found = TreatmentEffect(random_state=0).fit(admitted.to_frame("at"), y, action).effect_
    assert found.reliable and abs(found.value - 1) < 3 * found.stderr < 0.25


def test_a_stored_rule_treats_by_night(tmp_path):
    rng = np.random.default_rng(1)
    X = admissions(rng).to_frame("at")
    by_night = (X["at"].dt.hour < 6).to_numpy()
    y, action = confounded_by(by_night, rng)
    y -= 2 * action * ~by_night  # by day the treatment now harms
    PolicyLearner(random_state=0).fit(X, y, action).save(tmp_path / "rule")
    rule = storage.load(tmp_path / "rule")
    assert np.mean(rule.predict(X) == by_night) > 0.9
    without_zone = X["at"].dt.tz_localize(None).to_frame()
    assert np.mean(rule.predict(without_zone) == rule.predict(X)) > 0.99


@given(
    st.integers(-(10**9), 4 * 10**9), st.sampled_from([None, "America/New_York", "Asia/Kathmandu"])
)
def test_the_cycles_are_those_of_the_local_clock(seconds, zone):
    local = pd.Timestamp(seconds, unit="s", tz=zone)
    on_its_clock = clock_seconds(pd.Series([local]), np.array([float(seconds)]), DATES)
    found = {name: at[0] for name, at in cycles(on_its_clock).items()}
    assert 24 * found["time of day"] == pytest.approx(
        local.hour + local.minute / 60 + local.second / 3600
    )
    assert 7 * found["day of the week"] == pytest.approx(local.day_of_week)
    assert 366 * found["day of the year"] == pytest.approx(local.day_of_year - 1)


@pytest.mark.parametrize("spell", [str, datetime.datetime.fromisoformat, pd.Timestamp])
def test_each_row_has_the_cycles_of_its_own_clock_and_a_trend_in_utc(spell):
    rng = np.random.default_rng(4)
    clocks = admissions(rng).dt.tz_localize(None).head(200)
    hours = {"-08:00": -8, "-0330": -3.5, "Z": 0, "+01": 1, "+05:45": 5.75}
    offsets = pd.Series(rng.choice(list(hours), len(clocks)))
    stamps = (clocks.dt.strftime("%Y-%m-%dT%H:%M:%S") + offsets).map(spell).astype(object)
    encoder = Encoder.fit(clocks.to_frame("at"), derive=True)
    found = encoder(stamps.to_frame("at"))
    in_utc = clocks - pd.to_timedelta(offsets.map(hours), "h")
    np.testing.assert_allclose(found[:, 0], encoder(in_utc.to_frame("at"))[:, 0])
    np.testing.assert_allclose(found[:, 1:], encoder(clocks.to_frame("at"))[:, 1:])


@pytest.mark.parametrize(("form", "unit"), [("%Y%j", "D"), ("%Y%m%d", "D"), ("%Y%m%d%H%M%S", "s")])
def test_dates_written_as_numbers_have_the_cycles_of_those_dates(form, unit):
    dates = admissions(np.random.default_rng(5)).dt.tz_localize(None).dt.floor(unit)
    dates = dates.mask(dates.index < 3).to_frame("at")
    codes = dates["at"].dt.strftime(form).astype(float).to_frame()
    dated, coded = Encoder.fit(dates, derive=True), Encoder.fit(codes, derive=True)
    assert coded.labels == dated.labels and "at (day of the week)" in coded.labels
    np.testing.assert_allclose(coded(codes)[:, 1:], dated(dates)[:, 1:])


@pytest.mark.parametrize("odd", [20230229, 20231301, 20230100, 2023366, 2023010124, 20230101.5, 7])
def test_numbers_have_no_cycles_unless_all_are_dates(odd):
    codes = pd.date_range("2023-01-01", periods=200).strftime("%Y%m%d").astype(int)
    labels = Encoder.fit(pd.DataFrame({"at": [*codes, odd]}), derive=True).labels
    assert "at (day of the week)" not in labels


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6, 10**9])
def test_unix_times_have_the_cycles_of_their_dates(ticks):
    seconds = np.random.default_rng(8).integers(1_600_000_000, 1_700_000_000, N)
    dates = pd.DataFrame({"at": pd.to_datetime(seconds, unit="s")})
    counts = pd.DataFrame({"at": seconds * ticks})
    dates.iloc[0], counts.iloc[0] = pd.NaT, 0  # never
    found = Encoder.fit(counts, derive=True)(counts)[:, -3:]
    expected = Encoder.fit(dates, derive=True)(dates)[:, -3:]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    for others in counts // 10, counts - counts.mean(), counts.mask(counts == 0, 7):
        assert "at (time of day)" not in Encoder.fit(others, derive=True).labels


def test_a_night_in_unix_time_is_adjusted_for_and_a_stored_rule_reads_it(tmp_path):
    rng = np.random.default_rng(9)
    X = pd.DataFrame({"at": rng.integers(2_000_000_000, 2_030_000_000, N)})
    by_night = (pd.to_datetime(X["at"], unit="s").dt.hour < 6).to_numpy()
    y, action = confounded_by(by_night, rng)
    found = TreatmentEffect(random_state=0).fit(X, y, action).effect_
    assert found.reliable and abs(found.value - 1) < 3 * found.stderr < 0.25

    learner = PolicyLearner(random_state=0).fit(X, y - 2 * action * ~by_night, action)
    learner.save(tmp_path / "rule")
    rule = storage.load(tmp_path / "rule")
    assert np.mean(rule.predict(X) == by_night) > 0.9
    # As digits these spell 02:00 and 12:00, but as Unix times they are 12:08 and 03:48.
    assert rule.predict(pd.DataFrame({"at": [2024050102, 2024020112]})).tolist() == [False, True]


def test_long_ids_that_could_be_unix_times_are_still_codes():
    rng = np.random.default_rng(10)
    clinics = rng.integers(10**9, 2 * 10**9, 100)
    X = pd.DataFrame({"doctor": rng.choice(clinics, N) + rng.integers(2, size=N)})
    encoder = Encoder.fit(X, MemoryTable.of(X).source, derive=True)
    keys = encoder(X, "float32")[:, encoder.keys["doctor"]]
    assert "doctor (time of day)" in encoder.labels and len(set(keys)) == X.doctor.nunique()


NO_END = {
    "microseconds": np.datetime64("9999-12-31T23:59:59.999999"),
    "year 1": np.datetime64("0001-01-01", "us"),
    "west of Greenwich": datetime.datetime.fromisoformat("9999-12-31T23:59:59-05:00"),
}


@pytest.mark.parametrize("kind", NO_END)
def test_a_tree_tells_a_stand_in_for_no_end_from_real_dates(kind, tmp_path):
    rng = np.random.default_rng(6)
    is_open, action = rng.random((2, N)) < 0.4
    ends = admissions(rng).dt.tz_localize(None).to_numpy("datetime64[us]")
    X = pd.DataFrame({"end": np.where(is_open, NO_END[kind], ends)})
    y = action * np.where(is_open, 1, -1) + rng.normal(size=N)
    PolicyLearner(policy="tree", random_state=0).fit(X, y, action).save(tmp_path / "rule")
    assert np.mean(storage.load(tmp_path / "rule").predict(X) == is_open) > 0.98


def test_periods_count_as_the_dates_on_which_they_start():
    starts = admissions(np.random.default_rng(7)).dt.tz_localize(None).dt.floor("h")
    dates = starts.mask(starts.index < 3).to_frame("at")
    periods = dates["at"].dt.to_period("h").to_frame()
    found = Encoder.fit(periods, derive=True)(periods)
    np.testing.assert_array_equal(found, Encoder.fit(dates, derive=True)(dates))


def test_only_cycles_that_recur_are_features():
    frame = admissions(np.random.default_rng(2), days=30).to_frame("at")
    encoder = Encoder.fit(frame, derive=True)
    assert encoder.labels == ["at", "at (time of day)", "at (day of the week)"]
    for step, labels in ("D", []), ("MS", ["at (day of the year)"]), ("YS", []):
        dates = pd.date_range("1990-01-01", periods=10 if step == "D" else 30, freq=step)
        assert Encoder.fit(dates.to_frame(name="at"), derive=True).labels == ["at", *labels]


def test_categories_that_agree_only_by_chance_get_no_flag():
    codes = pd.DataFrame(np.random.default_rng(0).integers(60, size=(N, 12))).map("code {}".format)
    assert not Encoder.fit(codes, derive=True).flags


@pytest.mark.parametrize("spelt", [str.upper, lambda text: int(text[1:])], ids=["upper", "number"])
def test_levels_agree_however_they_are_typed(spelt):
    rng = np.random.default_rng(0)
    home = rng.integers(100, 200, N)
    away = np.where(rng.random(N) < 0.3, home, rng.integers(100, 200, N))
    first = [f"c{code}" if spelt is str.upper else code for code in home]
    frame = pd.DataFrame({"home": pd.Categorical(first), "away": [spelt(f"c{c}") for c in away]})
    assert np.array_equal(Encoder.fit(frame, derive=True)(frame)[:, -1] > 0, home == away)


def test_large_categories_that_disagree_are_adjusted_for(tmp_path):
    rng, countries = np.random.default_rng(3), [f"c{i}" for i in range(45)]
    X = pd.DataFrame({"bill": rng.choice(countries, N), "shop": rng.choice(["a", "b", "c"], N)})
    X["ship"] = X.bill.where(rng.random(N) < 0.8, rng.choice(countries, N))
    y, action = confounded_by((X.bill != X.ship).to_numpy(), rng)
    evaluator = PolicyEvaluator(random_state=0).fit(X, y, action)
    found = evaluator.compare(True, False)
    assert found.reliable and abs(found.value - 1) < 3 * found.stderr < 0.25
    at_home = evaluator.evaluate(True, X.assign(ship=X.bill))
    assert at_home.value == pytest.approx(1, abs=0.15)

    learner = PolicyLearner(policy="tree", random_state=0).fit(X, y - 1.3 * action, action)
    learner.save(tmp_path / "rule")  # the treatment now harms, though it looks helpful
    assert storage.load(tmp_path / "rule").predict(X).mean() < 0.1


def heaped(kind, is_heaped, rng):
    if kind == "price":
        prices = rng.lognormal(3.5, 0.8, N)
        return np.where(is_heaped, np.floor(prices) + 0.99, prices.round(2)).astype(np.float32)
    incomes = rng.lognormal(10.6, 0.6, N)
    return np.where(is_heaped, incomes.round(-3), incomes)


@pytest.mark.parametrize("kind", ["price", "income"])
def test_an_ending_that_a_number_heaps_on_is_adjusted_for(kind, tmp_path):
    rng = np.random.default_rng(11)
    is_heaped = rng.random(N) < 0.4
    X = pd.DataFrame({kind: heaped(kind, is_heaped, rng)})
    X.iloc[:5] = np.nan
    y, action = confounded_by(is_heaped, rng)
    found = TreatmentEffect(random_state=0).fit(X, y, action).effect_
    assert found.reliable and abs(found.value - 1) < 3 * found.stderr < 0.25

    learner = PolicyLearner(random_state=0).fit(X, y - 2 * action * ~is_heaped, action)
    learner.save(tmp_path / "rule")
    assert np.mean(storage.load(tmp_path / "rule").predict(X) == is_heaped) > 0.9


@pytest.mark.parametrize("are_doses", [False, True])
def test_a_heap_gets_its_flag_only_if_it_may_confound(are_doses):
    rng = np.random.default_rng(12)
    is_heaped = rng.random(N) < 0.4
    X = pd.DataFrame({"price": heaped("price", is_heaped, rng)})
    columns, y = Encoder.fit(X).columns, (is_heaped + rng.normal(size=N))[:, None]
    for cause, labels in (is_heaped, ["price ends in .99"]), (X.price.to_numpy() > 30, []):
        doses = cause + rng.normal(size=N)
        action = doses[:, None] if are_doses else 1 * (doses > 0)
        outcome = y if labels else (cause + rng.normal(size=N))[:, None]
        found = confounding_heaps(columns, X, action=action, y=outcome)
        assert [flag.label for flag in found] == labels


def test_a_grid_a_skew_and_a_common_value_are_no_heaps():
    rng = np.random.default_rng(13)
    spent = rng.lognormal(3, 1, N).round(2) * (rng.random(N) < 0.3)
    for values in spent, rng.zipf(1.5, N), 250 * rng.poisson(900, N), rng.integers(500, size=N) / 2:
        assert not find_heaps("x", 1.0 * values)
