"""The time, the open actions and the source, where they interact with the context or the action."""

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cme import PolicyEvaluator, TreatmentEffect

N = 5000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def is_right(estimate, truth, widest):
    return estimate.reliable and abs(estimate.value - truth) < 2.5 * estimate.stderr < widest


def offers(rng, member, mail_share=0.5):
    """A gift is open to members alone, who get each of the three offers as often."""
    allowed = pd.DataFrame({"none": True, "mail": True, "gift": member})
    others = np.where(rng.random(N) < mail_share, "mail", "none")
    return np.where(member, rng.choice(allowed.columns, N), others), allowed


def test_another_population_gets_the_level_of_the_periods_that_its_context_implies(rng):
    day, treated = rng.integers(28, size=N), rng.integers(2, size=N)
    X = pd.DataFrame({"x": rng.normal(size=N), "weekend": day % 7 > 4})
    y = X.x + 2 * X.weekend + treated + rng.normal(size=N)
    weekend = X[X.weekend]
    found = PolicyEvaluator(random_state=0).fit(X, y, treated, time=day).evaluate(1, X=weekend)
    assert is_right(found, weekend.x.mean() + 3, 0.15)
    assert found.distribution.quantile(0.5) == pytest.approx(3, abs=0.2)
    fitted = TreatmentEffect(random_state=0).fit(X, y, treated, time=day)
    new = pd.DataFrame({"x": 0.0, "weekend": [True, False]})
    medians = np.ravel(fitted.predict_quantiles(new, [0.5], treatment=1))
    assert medians == pytest.approx([3, 1], abs=0.2)


def test_a_change_of_targeting_is_adjusted_for(rng):
    day, vip = rng.integers(14, size=N), rng.random(N) < 0.4
    sale = day >= 7
    coupon = rng.random(N) < np.where(vip == sale, 0.7, 0.3)
    y = (10 + 5 * vip) * np.where(sale, 1.5, 1) + coupon + rng.normal(size=N)
    X = pd.DataFrame({"vip": vip, "x": rng.normal(size=N)})
    assert is_right(TreatmentEffect(random_state=0).fit(X, y, coupon, time=day).effect_, 1, 0.2)


def test_the_split_and_the_effect_may_both_differ_by_what_is_open(rng):
    x, member = rng.normal(size=N), rng.random(N) < 0.5
    action, allowed = offers(rng, member, mail_share=0.1)
    y = x + (action == "mail") * (1 + 2 * member) + rng.normal(size=N)
    fitted = TreatmentEffect(random_state=0).fit(x, y, action, allowed=allowed)
    assert is_right(fitted.effect("mail"), 1 + 2 * member.mean(), 0.2)


def test_outcomes_may_be_missing_by_what_is_open(rng):
    x, member = rng.normal(size=N), rng.random(N) < 0.4
    action, allowed = offers(rng, member)
    y = x + (action == "mail") * (1 + 2 * member) + rng.normal(size=N)
    y[rng.random(N) < np.where(member, 0.05, 0.5)] = np.nan
    fitted = TreatmentEffect(missing_outcome="adjust", random_state=0)
    fitted.fit(x, y, action, allowed=allowed)
    assert is_right(fitted.effect("mail"), 1 + 2 * member.mean(), 0.15)


def test_true_propensities_of_an_action_that_is_open_to_few_raise_no_alarm(rng):
    member = rng.random(N) < 0.4
    action, allowed = offers(rng, member)
    y, chances = 3 * member + (action == "gift") + rng.normal(size=N), np.where(member, 1 / 3, 0.5)
    fitted = TreatmentEffect(random_state=0).fit(None, y, action, chances, allowed=allowed)
    assert is_right(fitted.effect("gift"), 1, 0.2)


def test_days_whose_outcomes_are_not_in_yet_are_no_basis_for_an_answer(rng):
    day, treated = rng.integers(20, size=N), rng.integers(2, size=N)
    y = np.where(day < 14, 0.2 * day + treated + rng.normal(size=N), np.nan)
    fitted = PolicyEvaluator(missing_outcome="adjust", random_state=0)
    fitted.fit(rng.normal(size=N), y, treated, time=day)
    for estimate in fitted.evaluate(1), fitted.logged():
        assert not estimate.reliable and "outcome_not_recorded" in estimate.diagnostics.codes


def test_a_clock_does_not_hide_wrong_propensities(rng):
    x = rng.normal(size=N)
    treated = rng.random(N) < (chance := expit(x / 2 - 1))
    fitted, day = TreatmentEffect(random_state=0), rng.integers(20, size=N)
    fitted.fit(x, x + treated + rng.normal(size=N), treated, chance, time=day)
    assert "wrong_propensities" in fitted.effect_.diagnostics.codes


def test_each_phase_may_have_an_effect_of_its_own(rng):
    day = rng.integers(20, size=N)
    is_late = day >= 10
    treated = rng.random(N) < np.where(is_late, 0.5, 0.1)
    y = 0.2 * day + treated * (1 + is_late) + rng.normal(size=N)
    phases = TreatmentEffect(random_state=0).fit(None, y, treated, time=day).subgroups(is_late)
    assert is_right(phases[False], 1, 0.25) and is_right(phases[True], 2, 0.15)


def test_pooled_logs_with_their_own_levels_and_splits(rng):
    x, is_app = rng.normal(size=N), rng.random(N) < 0.5
    treated = rng.random(N) < np.where(is_app, 0.7, 0.2)
    y = x + is_app + treated + rng.normal(size=N)
    fitted = PolicyEvaluator(random_state=0).fit(x, y, treated, source=is_app)
    assert is_right(fitted.compare(True, False), 1, 0.15)
    assert is_right(fitted.compare(True, False, X=x[:2000]), 1, 0.15)


def test_the_periods_levels_may_be_any_function_of_the_context(rng):
    day, treated = rng.integers(100, size=N), rng.integers(2, size=N)
    X = pd.DataFrame(rng.normal(size=(100, 2))[day], columns=["heat", "rain"])
    is_muggy = (X.heat > 0.5) & (X.rain > 0)
    y = 2 * is_muggy + treated + rng.normal(size=N)
    fitted = PolicyEvaluator(random_state=0).fit(X, y, treated, time=day)
    assert is_right(fitted.evaluate(1, X=X[is_muggy]), 3, 0.2)


def test_outcomes_that_are_scarce_in_every_period_raise_no_alarm(rng):
    x, treated = rng.normal(size=2000), rng.integers(2, size=2000)
    y = np.where(rng.random(2000) < 0.15, x + treated + rng.normal(size=2000), np.nan)
    fitted = TreatmentEffect(missing_outcome="adjust", random_state=0)
    assert is_right(fitted.fit(x, y, treated, time=np.arange(2000)).effect_, 1, 0.4)


def test_a_source_that_lacks_the_action_cannot_borrow_a_level_from_another(rng):
    x, is_app = rng.normal(size=N), rng.random(N) < 0.5
    treated, noise = is_app & (rng.random(N) < 0.5), rng.normal(size=N)
    alike, unlike = (
        PolicyEvaluator(random_state=0)
        .fit(x, x + gap * is_app + treated + noise, treated, source=is_app)
        .compare(True, False)
        for gap in (0, 1)
    )
    assert is_right(alike, 1, 0.12) and not unlike.reliable


def test_a_change_of_targeting_gives_the_same_answers_on_a_device(rng):
    day, X = rng.integers(4, size=1500), rng.normal(size=(1500, 2))
    treated = rng.random(1500) < expit(np.where(day < 2, 1, -1) * X[:, 0])
    y = day * X[:, 0] + treated + rng.normal(size=1500)
    values = []
    for table in X, array_api_strict.asarray(X, device=array_api_strict.Device("device1")):
        fitted = PolicyEvaluator(random_state=0).fit(table, y, treated, time=day)
        values.append([fitted.evaluate(True, X=rows).value for rows in (None, table[:500, :])])
    assert values[1] == pytest.approx(values[0], abs=1e-4)
