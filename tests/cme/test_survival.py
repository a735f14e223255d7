"""Times to an event, against Kaplan–Meier, Aalen–Johansen and a simulator."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from cme import InputError, SurvivalEffect, TreatmentEffect
from evaluation.simulated.censored import HORIZON, CensoredWorld

SMALL = CensoredWorld(0).draw(400)


def fit(log, X=None, horizon=HORIZON, options=None, **changes):
    columns = {"time": log.time, "event": log.event, "treatment": log.treatment} | changes
    return SurvivalEffect(horizon, random_state=0, **options or {}).fit(X, **columns)


def is_near(estimate, truth, errors=3):
    return abs(estimate.value - truth) < errors * estimate.stderr


def aalen_johansen(time, event, weights, at, cause):
    """The cumulative incidence at `at`, and the area under it."""
    free, risk, area = 1.0, 0.0, 0.0
    for now in np.unique(time[time <= at]):
        at_risk = weights[time >= now].sum()
        jump = free * weights[(time == now) & (event == cause)].sum() / at_risk
        risk, area = risk + jump, area + jump * (at - now)
        free *= 1 - weights[(time == now) & (event > 0)].sum() / at_risk
    return risk, area


@pytest.fixture(scope="module")
def large():
    world = CensoredWorld(1)
    log = world.draw(8_000)
    return log, fit(log, log.X), world.truth(200_000)


@pytest.mark.parametrize("rounding", [8, 0])
def test_with_no_context_it_is_kaplan_meier_with_greenwood_s_error(rounding):
    time = SMALL.time.round(rounding)
    model = fit(SMALL, time=time)
    for arm, curve in model.curves([1, 2.37, 5]).arms.items():
        own, is_event = time[SMALL.treatment == arm], SMALL.event[SMALL.treatment == arm] > 0
        km = stats.ecdf(stats.CensoredData(own[is_event], right=own[~is_event])).sf
        for at, found in curve.items():
            greenwood = (km.confidence_interval().high.evaluate(at) - km.evaluate(at)) / 1.96
            assert found.value == pytest.approx(km.evaluate(at))
            assert found.stderr == pytest.approx(greenwood, rel=0.03)
        assert model.at_risk([3]).loc[arm, 3] == np.sum(own >= 3)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([0, 1, 8]), st.floats(0.5, 5))
def test_with_ties_weights_and_causes_it_is_aalen_johansen(seed, rounding, at):
    log, weights = CensoredWorld(seed).draw(200), np.random.default_rng(seed).integers(0, 4, 200)
    time, event = log.time.round(rounding), 3 * log.event
    model = fit(log, time=time, event=event, sample_weight=weights)
    for arm in 0, 1:
        own = (log.treatment == arm) & (weights > 0)
        columns = time[own], event[own], weights[own]
        areas = [aalen_johansen(*columns, at=HORIZON, cause=cause)[1] for cause in (3, 6)]
        assert model.risks(at, 6)[arm].value == pytest.approx(aalen_johansen(*columns, at, 6)[0])
        assert model.time_lost(3)[arm].value == pytest.approx(areas[0])
        assert model.arms()[arm].value == pytest.approx(HORIZON - sum(areas))


def test_confounding_and_informative_dropout_are_adjusted_for(large):
    log, model, truth = large
    gain = np.diff(truth.restricted_means())[0]
    assert is_near(model.effect_, gain) and model.effect_.stderr < 0.06
    assert model.effect_.diagnostics.reliable and not is_near(fit(log).effect_, gain, errors=6)
    for at, cause in (0.7, None), (3, 1), (5, 2):
        risks = truth.risks(at, cause)
        assert is_near(model.risk_difference(at, cause), risks[1] - risks[0])
        assert is_near(model.risk_ratio(at, cause), risks[1] / risks[0])
    band = model.curves(cause=1)[1].band()
    curve = [truth.risks(at, 1)[1] for at in band.index]
    assert ((band.lower < curve) & (curve < band.upper)).all()
    assert model.effect_.verdict == model.risk_difference().verdict == "better"


def test_dropout_alone_does_not_make_an_effect():
    rng = np.random.default_rng(0)
    frail, treated = rng.normal(size=6_000), rng.random(6_000) < 0.5
    death = rng.exponential(4 * np.exp(-frail))
    dropout = rng.exponential(np.where(treated, 4 * np.exp(-0.8 * frail), 50))
    columns = np.minimum(death, dropout), death < dropout, treated
    assert SurvivalEffect(4).fit(None, *columns).risk_difference().pvalue < 0.001
    found = SurvivalEffect(4, random_state=0).fit(frail, *columns).risk_difference()
    assert is_near(found, 0, errors=2.5) and found.stderr < 0.025


@pytest.mark.parametrize(("n_plans", "late"), [(4, 3), (4, 9), (60, 3)])
def test_contracts_that_end_at_different_times_do_not_make_an_effect(n_plans, late):
    rng, n = np.random.default_rng(0), 8_000
    plan, treated = rng.integers(n_plans, size=n), rng.random(n) < 0.5
    is_short = plan % 4 == 1
    leaves = rng.exponential(8, n)
    leaves = np.where(is_short & (rng.random(n) < 0.7), np.minimum(leaves, 2), leaves)
    followed = np.where(treated & (rng.random(n) < 0.7), np.where(is_short, 1, late), 9)
    time, event = np.minimum(leaves, followed), leaves <= followed
    X = pd.DataFrame({"plan": pd.Categorical(plan), "age": rng.normal(size=n)})
    model = SurvivalEffect(5, random_state=0).fit(X, time, event, treated)
    stratified = 0.0  # Kaplan–Meier, by the contract's length
    for length in is_short, ~is_short:
        own = length & treated
        risk, _ = aalen_johansen(time[own], event[own], np.ones(own.sum()), at=2, cause=1)
        stratified += length.mean() * risk
    assert model.risks(2)[True].value == pytest.approx(stratified, abs=0.006)
    assert model.risk_difference(2).reliable and is_near(model.risk_difference(2), 0)
    by_length = model.subgroups("plan")[1] if n_plans == 4 else model.subgroups(is_short)[True]
    assert is_near(by_length, 0)


def test_subgroups_and_the_treated_get_their_own_effects():
    rng = np.random.default_rng(1)
    is_old = rng.random(3_000) < 0.5
    treatment = np.where(rng.random(3_000) < 0.25 + 0.5 * is_old, "drug", "placebo")
    death = rng.exponential(np.where(is_old & (treatment == "placebo"), 2, 6))
    dropout = rng.exponential(12, 3_000)
    columns = pd.DataFrame({"old": is_old}), np.minimum(death, dropout), death < dropout, treatment
    gain = 6 * (1 - np.exp(-5 / 6)) - 2 * (1 - np.exp(-5 / 2))
    model = SurvivalEffect(5, random_state=0).fit(*columns)
    by_age = model.subgroups("old")
    assert model.control_ == "placebo" and is_near(model.effect_, gain / 2)
    assert is_near(by_age[True], gain) and is_near(by_age[False], 0)
    treated = SurvivalEffect(5, random_state=0, estimand="att").fit(*columns).effect_
    assert is_near(treated, 0.75 * gain) and not is_near(treated, gain / 2)
    for labels in columns[2], columns[1] > 3:
        assert not any(each.diagnostics.reliable for each in model.subgroups(labels).values())


def test_a_subgroup_outside_the_context_has_its_own_censoring():
    rng = np.random.default_rng(0)
    is_frail, treated = rng.random((2, 6_000)) < 0.5
    death = rng.exponential(np.where(is_frail, np.where(treated, 5, 2), 10))
    dropout = rng.exponential(np.where(is_frail, 3, 30))
    time, event = np.minimum(death, dropout), death < dropout
    model = SurvivalEffect(5, random_state=0).fit(None, time, event, treated, randomized=True)
    arms = [is_frail & treated, is_frail & ~treated]
    lost = [aalen_johansen(time[arm], event[arm], np.ones(arm.sum()), 5, 1)[1] for arm in arms]
    effect = model.subgroups(is_frail)[True]
    assert effect.reliable and effect.value == pytest.approx(lost[1] - lost[0], abs=0.01)
    assert is_near(effect, 5 * (1 - np.exp(-1)) - 2 * (1 - np.exp(-5 / 2)))


def test_poor_overlap_offers_the_estimands_that_can_be_answered():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    treated = 6 * x + rng.logistic(size=2000) > 3
    death, dropout = rng.exponential(np.exp(1 - x / 2)), rng.exponential(10, 2000)
    columns = pd.DataFrame({"x": x}), np.minimum(death, dropout), death < dropout, treated
    everyone = SurvivalEffect(2, random_state=0).fit(*columns).effect_
    assert {"no_overlap", "other_estimand"} <= everyone.diagnostics.codes
    model = SurvivalEffect(2, random_state=0, estimand="overlap").fit(*columns)
    assert is_near(model.effect_, 0) and model.effect_.reliable
    row = model.balance().loc["x"]
    assert row.mean_treated == pytest.approx(x[treated].mean())
    assert row.smd_before > 2 and abs(row.smd_after) < 0.05
    assert np.corrcoef(model.propensities().propensity, expit(6 * x - 3))[0, 1] > 0.95


def test_with_no_censoring_the_sensitivity_is_that_of_a_plain_outcome():
    rng = np.random.default_rng(0)
    treated = rng.random(1000) < 0.5
    time = rng.exponential(1 + treated)
    model = SurvivalEffect(2).fit(None, time, np.ones(1000), treated)
    risk = TreatmentEffect().fit(None, time <= 1, treated)
    mean = TreatmentEffect().fit(None, np.minimum(time, 2), treated)
    pairs = [(model.risk_ratio(1), risk.ratio()), (model.risk_difference(1), risk.effect_)]
    for found, plain in *pairs, (model.effect_, mean.effect_):
        found, plain = found.sensitivity(), plain.sensitivity()
        assert found.scale == pytest.approx(plain.scale, rel=0.02)
        assert found.e_value == pytest.approx(plain.e_value, rel=0.05)


def test_the_test_holds_its_level_and_sees_curves_that_cross():
    rejects, treated = [], np.arange(300) < 150
    for seed in range(30):
        rng = np.random.default_rng(seed)
        death, dropout = rng.exponential(1, 300), rng.exponential(3, 300)
        model = SurvivalEffect(1.5).fit(None, np.minimum(death, dropout), death < dropout, treated)
        rejects.append(model.test().pvalue < 0.05)
    assert np.mean(rejects) < 0.15
    death = np.where(treated, rng.uniform(0.7, 1.3, 300), rng.uniform(0, 2, 300))
    crossing = SurvivalEffect(1.9).fit(None, death, np.ones(300), treated)
    assert crossing.effect_.pvalue > 0.05 and crossing.test().pvalue < 1e-4


def test_copies_in_a_group_add_no_evidence():
    twice = {name: np.tile(getattr(SMALL, name), 2) for name in ("time", "event", "treatment")}
    found = fit(SMALL, groups=np.tile(np.arange(400), 2), **twice).effect_
    assert found.interval() == pytest.approx(fit(SMALL).effect_.interval(), abs=0.005)


def test_several_levels_are_each_set_against_the_control():
    levels = np.where(SMALL.treatment, np.resize(["a", "b"], 400), "control")
    model = fit(SMALL, treatment=levels)
    assert list(model.effects_) == ["a", "b"] and not hasattr(model, "effect_")
    gap = model.effects_["a"].value - model.effects_["b"].value
    assert model.effect("a", control="b").value == pytest.approx(gap)


def test_a_horizon_that_few_or_only_some_kinds_reach_is_marked():
    rng = np.random.default_rng(0)
    entry, death, treated = rng.uniform(0, 8, 1_000), rng.exponential(12, 1_000), rng.random(1_000)
    columns = np.minimum(death, 10 - entry), death < 10 - entry, treated < 0.5
    late = SurvivalEffect(9.8).fit(None, *columns)
    assert late.effect_.diagnostics.codes == {"few_at_risk"}
    assert late.risk_difference(5).diagnostics.reliable
    assert late.risk_difference(0.01).diagnostics.codes == {"few_events"}
    by_entry = SurvivalEffect(7, random_state=0).fit(entry, *columns)
    assert "not_followed" in by_entry.effect_.diagnostics.codes
    assert by_entry.risk_difference(1.9).diagnostics.reliable


@pytest.mark.parametrize("event", [1 + (SMALL.event > 0), SMALL.event == 0])
def test_other_codings_of_censoring_are_marked(event):
    with pytest.warns(UserWarning, match="Give 0 where follow-up ended"):
        assert "event_coding" in fit(SMALL, event=event).effect_.diagnostics.codes


def test_the_events_in_the_context_are_marked():
    with pytest.warns(UserWarning, match="'died'"):
        found = fit(SMALL, SMALL.X.assign(died=SMALL.event > 0)).effect_
    assert not found.diagnostics.reliable


def test_it_says_what_it_read_and_its_results_travel():
    table = pd.DataFrame(vars(SMALL) | {"X": 0, "treatment": SMALL.treatment == 1}).set_axis(
        range(800, 0, -2)
    )
    model, events = fit(table), np.count_nonzero(SMALL.event)
    assert f"{events} events, and {400 - events} censored" in repr(model.effect_)
    assert model.counts_["cause 2"].sum() == np.sum((SMALL.event == 2) & (SMALL.time <= 5))
    assert (model.counts_.iloc[:, 1:].sum(axis=1) == model.counts_.rows).all()
    assert model.curves([0]).to_frame().at_risk.tolist() == model.counts_.rows.tolist()[::-1]
    for result in model.curves(), model.test():
        assert json.dumps(result.to_dict(), allow_nan=False) and len(result.to_frame())
    assert pickle.loads(pickle.dumps(model)).test().pvalue == model.test().pvalue


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time": SMALL.time - (np.arange(400) == 7) * 9}, "time is negative in row 7"),
        ({"time": np.where(np.arange(400) == 3, np.nan, SMALL.time)}, "row 3"),
        ({"event": SMALL.event * SMALL.treatment}, "arm 0 has no event"),
        ({"event": SMALL.event / 2}, "event holds 0.5"),
        ({"event": 0 * SMALL.event}, "0 kinds of event"),
        ({"event": np.where(SMALL.event, "dead", "alive")}, "Give 0 where"),
        ({"event": SMALL.event[1:]}, "399"),
        ({"event": None}, "event is missing"),
        ({"horizon": None}, "horizon must be a positive number"),
        ({"horizon": 365}, "past all follow-up. The longest follow-up is 6"),
        ({"time": SMALL.time / (1 + SMALL.treatment)}, "follow-up in the arm 1, which ends at 3"),
        ({"treatment": 0 * SMALL.treatment}, "one level only"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        fit(SMALL, **changes)


def test_a_bad_question_is_refused():
    model = fit(SMALL)
    with pytest.raises(InputError, match="between 0 and the horizon, 5"):
        model.risk_difference(at=5.5)
    with pytest.raises(InputError, match=r"codes, \[1, 2\]"):
        model.curves(cause=0)


def test_a_table_of_one_time_is_matched_by_its_index():
    table = pd.DataFrame({"time": SMALL.time, "treated": SMALL.treatment}, index=range(400, 0, -1))
    found = fit(SMALL, time=table[["time"]], treatment=table.treated)
    assert found.effect_.value == pytest.approx(fit(SMALL).effect_.value)
    with pytest.raises(InputError, match="indexes"):
        fit(SMALL, time=table[["time"]], treatment=table.treated.sort_index())


@pytest.mark.parametrize("is_accrued", [True, False])
def test_a_total_over_the_follow_up_is_flagged_and_a_strong_risk_factor_is_not(is_accrued, recwarn):
    rng, n = np.random.default_rng(0), 800
    size, treatment = rng.normal(size=n), rng.integers(2, size=n)
    lifetime = np.exp(size + 0.3 * treatment + 0.2 * rng.normal(size=n))
    followed = rng.uniform(0, 4, n)
    time = np.minimum(lifetime, followed)
    X = pd.DataFrame({"charges": time * rng.uniform(40, 80, n) if is_accrued else size})
    study = SurvivalEffect(horizon=1, random_state=0)
    found = study.fit(X, time, event=lifetime < followed, treatment=treatment).effect_
    assert any("'charges' of the context follows" in str(w.message) for w in recwarn) == is_accrued
    assert found.reliable != is_accrued


@pytest.mark.parametrize("step", [0.01, 30])
@pytest.mark.parametrize(
    "arm",
    ["had to last", "had to wait", "had to queue", "vaccine", "waning", "contract", "surgery"],
)
def test_an_arm_that_a_row_had_to_live_to_join_is_marked(arm, step):
    rng = np.random.default_rng(0)
    life, followed = rng.exponential(500, 3000), rng.uniform(0, 1500, 3000)
    treated = rng.random(3000) < 0.5
    if arm == "had to last":
        treated &= np.minimum(life, followed) > 90
    elif arm == "had to wait":
        treated &= np.minimum(life, followed) > rng.uniform(90, 180, 3000)
        treated[life.argmin()] = True  # a stray record
    elif arm == "had to queue":
        treated &= np.minimum(life, followed) > rng.exponential(100, 3000)
    elif arm == "waning":
        life = np.where(treated, np.minimum(5 * life, life + 120), life)
    elif arm == "vaccine":
        life, followed = np.where(treated, 30 * life, life), np.full(3000, 1500)
    elif arm == "surgery":
        life[treated & (rng.random(3000) < 0.1)] = 0.01
    else:
        life += 365 * treated
    time = np.ceil(np.minimum(life, followed) / step) * step
    found = SurvivalEffect(730, random_state=0).fit(None, time, life <= followed, treated).effect_
    assert ("immortal_time" in found.diagnostics.codes) == arm.startswith("had to")
