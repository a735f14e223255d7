"""Logs with a time, and logs in which not every action was open to every row."""

import numpy as np
import pandas as pd
import pytest

from cme import PolicyEvaluator, PolicyLearner, TreatmentEffect
from evaluation.simulated.bandits import Bandit


def ramp(seed, n=6000):
    """The treated share and the base rate both climb over 20 days. The treatment adds 0.2."""
    rng = np.random.default_rng(seed)
    day, x = rng.integers(0, 20, n), rng.normal(size=n)
    t = rng.random(n) < 0.1 + 0.04 * day
    return x, day, t, 0.2 * t + 0.1 * day + x + 0.5 * rng.normal(size=n)


@pytest.mark.parametrize("estimand", ["ate", "att", "atc", "overlap"])
def test_a_ramp_under_a_drift(estimand):
    x, day, t, y = ramp(0)
    found = TreatmentEffect(estimand, random_state=0).fit(x, y, t, time=day).effect_
    assert found.reliable and abs(found.value - 0.2) < 3 * found.stderr < 0.1
    assert TreatmentEffect(estimand, random_state=0).fit(x, y, t).effect_.value > 0.6


def test_dates_and_numbers_are_one_clock():
    x, day, t, y = ramp(1, 1500)
    dates = pd.Timestamp("2024-02-20") + pd.to_timedelta(day, "D")
    values = [
        TreatmentEffect(random_state=0).fit(x, y, t, time=time).effect_.value
        for time in (day, dates, dates.strftime("%Y-%m-%d"))
    ]
    assert values == pytest.approx([values[0]] * 3)


def test_a_time_that_cannot_be_ordered():
    x, day, t, y = ramp(1, 200)
    with pytest.raises(ValueError, match="time"):
        TreatmentEffect().fit(x, y, t, time=np.where(day > 9, "spring", "autumn"))


def test_a_switch_on_one_day_cannot_be_told_from_a_drift():
    x, day, _, y = ramp(2, 2000)
    found = TreatmentEffect(random_state=0).fit(x, y, day > 9, time=day).effect_
    assert not found.reliable and "no_overlap" in found.diagnostics.codes


@pytest.mark.parametrize("known", [False, True])
def test_a_bandit_under_a_drift(known):
    log = Bandit(exploration=0.06).draw(9000, seed=3)
    evaluator = PolicyEvaluator(random_state=0).fit(
        log[["x0", "x1"]], log.y, log.action, log.propensity if known else None, time=log.day
    )
    found = evaluator.compare(2, 0)
    assert abs(found.value - 0.3) < 3 * found.stderr < 0.3


def test_a_rule_is_judged_on_the_latest_rows():
    """Calls help the young until day 15, and then stop helping anyone."""
    rng = np.random.default_rng(4)
    day, age, call = rng.integers(0, 20, 4000), rng.normal(size=4000), rng.integers(0, 2, 4000)
    y = call * np.sign(-age) * (day < 15) + 0.3 * rng.normal(size=4000)
    learner = PolicyLearner(policy="tree", random_state=0).fit(age, y, call, time=day)
    assert day[learner.holdout_].min() >= np.delete(day, learner.holdout_).max()
    assert abs(learner.gain_.value) < 3 * learner.gain_.stderr < 0.1


def stock(seed, n=4000):
    """Members alone can get "gold", and spend 2 more whatever they get. Gold adds 0.5, mail 0.2."""
    rng = np.random.default_rng(seed)
    member, x = rng.random(n) < 0.4, rng.normal(size=n)
    action = np.where(member & (rng.random(n) < 0.6), "gold", rng.choice(["mail", "none"], n))
    y = 2 * member + 0.5 * (action == "gold") + 0.2 * (action == "mail") + x
    allowed = pd.DataFrame({"none": True, "mail": True, "gold": member})
    return x, y + 0.5 * rng.normal(size=n), action, allowed


def test_a_policy_is_judged_within_the_open_actions():
    x, y, action, allowed = stock(5)
    evaluator = PolicyEvaluator(random_state=0).fit(x, y, action, allowed=allowed)
    found = evaluator.compare(np.where(allowed.gold, "gold", "none"), "none")
    assert found.reliable and abs(found.value - 0.5 * allowed.gold.mean()) < 3 * found.stderr < 0.1
    with pytest.raises(ValueError, match="rules out"):
        evaluator.evaluate("gold")


@pytest.mark.parametrize("policy", ["kernel", "tree"])
def test_a_rule_keeps_to_the_open_actions(policy):
    x, y, action, allowed = stock(6)
    learner = PolicyLearner(policy=policy, random_state=0).fit(x, y, action, allowed=allowed)
    chosen = learner.predict(x, allowed=allowed)
    assert not np.any((chosen == "gold") & ~allowed.gold)
    assert np.mean(chosen[allowed.gold] == "gold") > 0.8
    added = {"gold": 0.5, "mail": 0.2, "none": 0.0}
    truth = (pd.Series(chosen).map(added) - pd.Series(action).map(added)).mean()
    assert abs(learner.gain_.value - truth) < 3 * learner.gain_.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.assign(gold=False), "rules out"),
        (lambda table: table.drop(columns="mail"), "no column for the action 'mail'"),
        (lambda table: table & (table.index != 7)[:, None], "no action open"),
        (lambda table: table[1:], "allowed"),
    ],
)
def test_bad_tables_of_open_actions(change, message):
    x, y, action, allowed = stock(7, 300)
    with pytest.raises(ValueError, match=message):
        PolicyEvaluator().fit(x, y, action, allowed=change(allowed))


@pytest.mark.parametrize("later", [0.0, 0.5])
def test_an_effect_that_fades_after_a_ramp_up_is_marked(later):
    """The even first third counts most, and only there is the effect sure to be 0.5."""
    rng, day = np.random.default_rng(0), np.arange(9000) // 300
    action = 1 * (rng.random(9000) < np.where(day < 10, 0.5, 0.95))
    added = np.where(day < 10, 0.5, later)
    y = np.sin(day) + action * added + rng.normal(size=9000)
    effect = PolicyEvaluator(random_state=0).fit(None, y, action, time=day).compare(1, 0)
    low, high = effect.interval()
    assert effect.reliable == (low < added.mean() < high) == (later == 0.5)
    assert effect.diagnostics.codes <= {"changing_effect"}


def scattered(n_days, n=6000):
    """Random times from a Monday on, with the day's number."""
    seconds = np.random.default_rng(1).integers(n_days * 86_400, size=n)
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s"), seconds // 86_400


STAMPS, DAYS = scattered(700)
IS_WEEKEND, IS_EVENING = DAYS % 7 > 4, STAMPS.hour >= 16
BUSY_TIMES = {
    "weekends": (STAMPS.normalize(), IS_WEEKEND),
    "weekends of numbered days": (DAYS, IS_WEEKEND),
    "evenings": (STAMPS, IS_EVENING),
    "evenings in text with an offset": (STAMPS.strftime("%Y-%m-%dT%H:%M+09:00"), IS_EVENING),
    "weekend evenings": (STAMPS, IS_WEEKEND & IS_EVENING),
    "a smooth day": (STAMPS, np.sin(np.pi * STAMPS.hour.to_numpy() / 24)),
    "days at random": (STAMPS, np.random.default_rng(2).integers(2, size=700)[DAYS]),
}


@pytest.mark.parametrize("name", BUSY_TIMES)
def test_times_that_move_both_within_a_stretch_of_days(name):
    (time, busy), rng = BUSY_TIMES[name], np.random.default_rng(0)
    t = rng.random(len(time)) < 0.3 + 0.45 * busy
    y = 0.2 * t + 2 * busy + rng.normal(size=len(time))
    found = TreatmentEffect(random_state=0).fit(None, y, t, time=time).effect_
    assert found.reliable and abs(found.value - 0.2) < 2.5 * found.stderr < 0.1


def test_an_offer_that_only_weekends_get_cannot_be_told_from_them():
    y = IS_WEEKEND + np.random.default_rng(0).normal(size=len(DAYS))
    found = TreatmentEffect(random_state=0).fit(None, y, IS_WEEKEND, time=STAMPS).effect_
    assert not found.reliable and "no_overlap" in found.diagnostics.codes


def test_arms_that_are_dealt_in_turn_follow_no_calendar():
    row = np.arange(2400)
    y = row % 2 + np.random.default_rng(0).normal(size=len(row))
    found = TreatmentEffect(random_state=0).fit(None, y, row % 2, time=row).effect_
    assert found.reliable and abs(found.value - 1) < 2.5 * found.stderr < 0.11


@pytest.mark.parametrize("late_share", [0.9, 1.0])
def test_quantiles_in_a_ramp_up_whose_spread_grows(late_share):
    """The treatment adds 1 to everyone. With no late controls, the log cannot show that."""
    rng, day = np.random.default_rng(0), np.arange(30_000) % 30
    t = rng.random(len(day)) < np.where(day < 10, 0.5, late_share)
    y = t + np.where(day < 10, 1, 3) * rng.normal(size=len(day))
    table = TreatmentEffect(random_state=0).fit(None, y, t, time=day).quantile_effects([0.1, 0.5])
    is_held = abs(table.effect - 1) < 3 * table.stderr
    assert is_held.all() == table.reliable.all() == table.reliable.any() == (late_share < 1)


@pytest.mark.parametrize("estimand", ["att", "atc"])
def test_an_effect_that_grows_is_averaged_over_the_arm_s_own_days(estimand):
    x, day, t, y = ramp(0)
    added = 0.2 + 0.1 * day
    found = TreatmentEffect(estimand, random_state=0).fit(x, y + t * 0.1 * day, t, time=day).effect_
    truth = added[t == (estimand == "att")].mean()
    assert found.reliable and abs(found.value - truth) < 2.5 * found.stderr < 0.08


@pytest.mark.parametrize("growth", [0.0, 0.05])
def test_a_trend_in_the_effect_is_not_carried_past_a_full_launch(growth):
    rng, day = np.random.default_rng(0), np.arange(6000) % 30
    t = rng.random(6000) < np.where(day < 15, 0.5, 1)
    y = t * growth * day + rng.normal(size=6000)
    found = TreatmentEffect("att", random_state=0).fit(None, y, t, time=day).effect_
    assert found.diagnostics.codes == ({"changing_effect"} if growth else set())
