import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import norm

from cme import TreatmentEffect, mmd_test
from evaluation.simulated.effects import confounded_trial, kidney_stones

rng, n = np.random.default_rng(3), 3000
X = pd.DataFrame({"risk": rng.normal(size=n), "old": rng.random(n) < 0.5})
chance = expit(0.7 * X.risk + 1.5 * X.old - 0.75)
treated = rng.random(n) < chance
tau = 1 + 2 * X.old
y = X.risk + treated * tau + 0.5 * rng.normal(size=n)


def close(estimate, truth, within=0.25):
    return abs(estimate.value - truth) < 3 * estimate.stderr < within


@pytest.fixture(scope="module")
def effect():
    return TreatmentEffect(random_state=0).fit(X, y, treated)


def test_kidney_stones_match_the_stratified_difference():
    stones = kidney_stones()
    by_hand = 357 / 700 * (81 / 87 - 234 / 270) + 343 / 700 * (192 / 263 - 55 / 80)
    fitted = TreatmentEffect(random_state=0).fit(stones[["stone"]], stones.cured, stones.surgery)
    assert fitted.control_ == "keyhole"
    assert fitted.effect_.value == pytest.approx(by_hand, abs=0.004)


def test_average_conditional_and_subgroup_effects(effect):
    assert close(effect.effect_, 2)
    assert np.sqrt(np.mean((effect.predict(X) - tau) ** 2)) < 0.15
    groups = effect.subgroups("old")
    assert close(groups[False], 1) and close(groups[True], 3)


def test_effect_on_the_treated():
    fitted = TreatmentEffect("att", random_state=0, outcome_model="kernel").fit(X, y, treated)
    assert close(fitted.effect_, tau[treated].mean()) and not close(fitted.effect_, 2)
    assert fitted.arms()[True].value == pytest.approx(y[treated].mean())


def test_effect_on_the_treated_with_propensities_and_a_hidden_column():
    propensity = np.where(treated, chance, 1 - chance)
    outcome = y + 2 * X.old
    fitted = TreatmentEffect("att", random_state=0).fit(X[["risk"]], outcome, treated, propensity)
    assert close(fitted.effect_, tau[treated].mean(), 0.4)


def test_any_pair_of_several_treatments():
    arm = rng.choice(["none", "low", "high"], n)
    outcome = X.risk + pd.Series(arm).map({"none": 0, "low": 1, "high": 3}) + rng.normal(size=n)
    fitted = TreatmentEffect(control="none", outcome_model="kernel", random_state=0).fit(
        X, outcome, arm
    )
    assert close(fitted.effects_["high"], 3) and close(fitted.effect("high", "low"), 2)
    with pytest.raises(ValueError, match="3 levels"):
        _ = fitted.effect_
    assert "TreatmentEffect" in fitted._repr_html_()


def test_quantile_effects_of_a_change_in_spread():
    outcome = 0.8 * X.risk + 0.6 * rng.normal(size=n) * np.where(treated, 3, 1)
    fitted = TreatmentEffect(random_state=0, outcome_model="kernel").fit(X, outcome, treated)
    table, q = fitted.quantile_effects([0.1, 0.5, 0.9], level=0.99), [0.1, 0.5, 0.9]
    truth = norm.ppf(q) * (np.hypot(0.8, 1.8) - 1)
    assert np.all((table.lower < truth) & (truth < table.upper) & (table.stderr < 0.2))
    result = fitted.test()
    centre, tail = result.witness([0.0, 3.0])
    assert result.pvalue < 0.01 < fitted.effect_.pvalue and centre < 0 < tail


def test_the_test_holds_its_level_where_a_plain_one_fails():
    ours, plain = [], []
    for seed in range(25):
        log = confounded_trial(300, "none", 10_000 + seed)
        ours.append(
            TreatmentEffect(random_state=seed, outcome_model="kernel")
            .fit(log.X, log.y, log.action)
            .test()
            .pvalue
        )
        plain.append(
            mmd_test(log.y[log.action == 1], log.y[log.action == 0], seed, n_permutations=99).pvalue
        )
    assert np.mean(np.array(ours) < 0.05) <= 0.16 and 0.35 < np.mean(ours) < 0.7
    assert np.mean(np.array(plain) < 0.05) > 0.7


def test_vector_outcomes_that_differ_only_in_their_correlation():
    first, other = rng.normal(size=(2, n))
    outcomes = pd.DataFrame({"a": first, "b": np.where(treated, 0.8, -0.8) * first + 0.6 * other})
    fitted = TreatmentEffect(random_state=0, outcome_model="kernel").fit(X, outcomes, treated)
    assert fitted.test().pvalue < 0.01
    assert close(fitted.effects_[True, "b"], 0)
    for level, truth in (True, 0.8), (False, -0.8):
        assert np.corrcoef(fitted.herd(level, 200).T)[0, 1] == pytest.approx(truth, abs=0.1)


def test_sensitivity(effect):
    bound = effect.effect_.sensitivity(benchmark="risk")
    assert bound.scale == pytest.approx(
        0.5 * np.sqrt(np.mean(1 / chance + 1 / (1 - chance))), rel=0.12
    )
    strength = bound.robustness_value
    assert bound.bounds(strength, strength, sampling_error=False)[0] == pytest.approx(0, abs=1e-9)
    strength = bound.interval_robustness_value
    assert bound.bounds(strength, strength)[0] == pytest.approx(0, abs=1e-9)
    assert bound.observed.outcome["risk"] > 0.9 and 0.03 < bound.observed.action["risk"] < 0.3


def test_the_bound_holds_the_truth_when_a_confounder_is_withheld():
    columns = rng.normal(size=(n, 2))
    took = rng.random(n) < expit(0.8 * columns.sum(axis=1))
    outcome = took + 0.6 * columns.sum(axis=1) + rng.normal(size=n)
    short = TreatmentEffect(random_state=0).fit(columns[:, :1], outcome, took).effect_
    row = short.sensitivity().to_frame().iloc[0]  # the withheld column is as strong as the seen one
    assert short.interval()[0] > 1 > row.lower > 0.3


def test_arms_that_cannot_be_compared():
    with pytest.raises(ValueError, match="one level"):
        TreatmentEffect(outcome_model="kernel").fit(X[:99], y[:99], np.ones(99))
    with pytest.raises(ValueError, match="arm True has 2 rows"):
        TreatmentEffect(outcome_model="kernel").fit(X[:99], y[:99], np.arange(99) < 2)
    apart = TreatmentEffect(outcome_model="kernel", random_state=0).fit(
        X[:600], y[:600], X.risk[:600] > 0
    )
    assert apart.effect_.verdict == "unreliable" and not apart.test().diagnostics.reliable
    assert not apart.quantile_effects(0.5).reliable.any()


def test_a_tuple_names_a_combination_of_treatments():
    rng = np.random.default_rng(0)
    sent = pd.DataFrame(rng.integers(2, size=(200, 2)), columns=["email", "sms"])
    y = sent.email + 2 * sent.sms + rng.normal(0, 0.1, 200)
    for treatment in (sent, sent.to_numpy()):
        effect = TreatmentEffect(control=(1, 0), random_state=0).fit(None, y, treatment)
        assert effect.effect((0, 1)).value == pytest.approx(1, abs=0.1)
        assert effect.effect((1, 1), control=(0, 0)).value == pytest.approx(3, abs=0.1)


def test_the_doubt_about_the_control_follows_subgroups_and_ratios():
    arm, y = np.tile(["sham", "placebo"], 100), np.random.default_rng(0).normal(5, 1, 200)
    with pytest.warns(UserWarning, match="control"):
        effect = TreatmentEffect(random_state=0).fit(None, y, arm)
    for found in (effect.ratio(), effect.subgroups(np.arange(200) < 100)[True]):
        assert found.diagnostics.warnings == effect.effect_.diagnostics.warnings != ()
    assert not effect.ratio(control="sham").diagnostics.warnings
