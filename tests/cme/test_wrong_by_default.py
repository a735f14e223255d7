"""Logs on which a careless default gives a wrong answer and calls it reliable."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cme import (
    InputError,
    InstrumentalEffect,
    PolicyEvaluator,
    PolicyLearner,
    ProximalEffect,
    TreatmentEffect,
)
from evaluation.simulated.hidden_causes import cost_shock, encouragement, random_instrument

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def holds(estimate, truth, within):
    return abs(estimate.value - truth) < min(3 * estimate.stderr, within)


def schools(n=2400, seed=0):
    rng = np.random.default_rng(seed)
    school = rng.integers(60, size=n)
    return rng, school, 1.5 * rng.normal(size=60)[school]


@pytest.mark.parametrize("labels", [np.char.mod("s%d", np.arange(60)), 3 * np.arange(60) + 100])
def test_a_unit_may_be_both_adjusted_for_and_clustered_on(labels):
    rng, school, quality = schools()
    X, t = pd.DataFrame({"school": labels[school]}), rng.random(2400) < expit(0.6 * quality)
    y = t + quality + rng.normal(size=2400)
    found = TreatmentEffect(random_state=0).fit(X, y, t, groups=X.school).effect_
    assert holds(found, 1, 0.15) and found.diagnostics.reliable
    learner = PolicyLearner(random_state=0, cost={True: 1.4}).fit(X, y, t, groups=X.school)
    assert not learner.predict(X).any()


def test_an_instrument_and_proxies_within_units():
    rng, school, quality = schools()
    X, hidden = pd.DataFrame({"school": pd.Categorical(school)}), rng.normal(size=2400)
    z = 0.5 * quality + rng.normal(size=2400)
    dose = z + hidden + rng.normal(size=2400)
    model = InstrumentalEffect(random_state=0)
    assert holds(model.fit(X, dose + quality + hidden, dose, z, groups=school).effect_, 1, 0.12)
    t, (first, second) = hidden + quality + rng.logistic(size=2400) > 0, rng.normal(size=(2, 2400))
    proxies = hidden + 0.5 * first, hidden + 0.5 * second
    model = ProximalEffect(random_state=0).fit(X, t + quality + hidden, t, *proxies, groups=school)
    assert holds(model.effect_, 1, 0.15)


@pytest.mark.parametrize("is_binary", [True, False])
def test_an_instrument_that_its_unit_fixes_is_marked(is_binary):
    rng, school, quality = schools()
    z = (quality > 0) * 1 if is_binary else quality
    t = z + rng.normal(size=2400) > 0.5
    X, y = pd.DataFrame({"school": pd.Categorical(school)}), t + quality + rng.normal(size=2400)
    found = InstrumentalEffect(random_state=0).fit(X, y, t, z, groups=school).effect_
    assert not found.diagnostics.reliable


def test_a_measure_of_each_group_is_no_name_for_it():
    rng, school, quality = schools()
    t = (rng.random(60) < 0.5)[school]
    y = t + quality + rng.normal(size=2400)
    assert (
        TreatmentEffect(random_state=0).fit(quality, y, t, groups=school).effect_.verdict
        == "better"
    )


def test_a_rollout_that_its_columns_fix_is_marked():
    rng = np.random.default_rng(0)
    region, week = rng.integers(30, size=3000), rng.integers(20, size=3000)
    start = rng.integers(4, 17, 30)
    X, on = pd.DataFrame({"region": pd.Categorical(region), "week": week}), week >= start[region]
    y = on + 0.3 * week - 0.3 * start[region] + rng.normal(size=3000)
    found = TreatmentEffect(random_state=0).fit(X, y, on, groups=region).effect_
    assert not found.diagnostics.reliable and "PanelEffect" in repr(found)


def test_thin_overlap_is_allowed_for_or_marked():
    wrong = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(2000, 3))
        t = rng.random(2000) < expit(3 * X[:, 0])
        y = X[:, 0] + t * X[:, 0] ** 2 + rng.normal(size=2000)
        found = TreatmentEffect(random_state=0).fit(X, y, t).effect_
        low, high = found.interval()
        wrong += found.diagnostics.reliable and not low < 1 < high
    assert wrong <= 1


@pytest.mark.parametrize(("sizes", "reliable"), [((2003, 1399), False), ((1730, 1670), True)])
def test_the_arms_sizes_must_fit_the_propensities(sizes, reliable):
    t = np.repeat([0, 1], sizes)
    y = np.random.default_rng(0).normal(size=len(t))
    for found in (
        TreatmentEffect().fit(None, y, t, propensity=0.5).effect_,
        PolicyEvaluator().fit(None, y, t, propensity=0.5).evaluate(1),
    ):
        assert found.diagnostics.reliable == reliable
        assert ("sample_ratio" in found.diagnostics.codes) != reliable


@pytest.mark.parametrize("ramp", [0.4, 0.0])
def test_an_experiment_s_shares_must_hold_over_its_days(ramp):
    rng = np.random.default_rng(0)
    day = pd.Series(rng.integers(10, size=4000), name="day")
    t, y = rng.random(4000) < 0.1 + ramp * day / 9, 0.2 * day + rng.normal(size=4000)
    effect = TreatmentEffect(random_state=0).fit(None, y, t, randomized=True)
    assert all(each.diagnostics.reliable for each in effect.subgroups(day // 5).values())
    assert effect.effect_.diagnostics.codes == ({"assignment_changes"} if ramp else set())
    adjusted = TreatmentEffect(random_state=0).fit(day, y, t, randomized=True).effect_
    assert holds(adjusted, 0, 0.1) and ("not_randomized" in adjusted.diagnostics.codes) == bool(
        ramp
    )


@pytest.mark.parametrize(
    "names",
    [
        ("control", "active"),
        ("Placebo", "Drug"),
        ("no mail", "mail"),
        ("a", "b 10% off"),
        ("old", "new"),
        ("before", "after"),
        ("existingPage", "carousel"),
        ("regular", "new design"),
        ("none", "current offer"),
        ("abstinent", "current drinker"),
        ("New York", "Ohio"),
    ],
)
def test_the_control_is_the_level_that_is_named_as_one(names):
    log = encouragement(600, 0, strength=3)
    treatment = np.array(names)[log.treatment]
    y = 5 * log.treatment + log.y
    adjusted = TreatmentEffect(random_state=0).fit(None, y, treatment)
    by_offer = InstrumentalEffect(random_state=0).fit(None, y, treatment, log.instrument)
    assert adjusted.control_ == by_offer.control_ == names[0]
    assert adjusted.effect_.value > 4 and by_offer.effect_.value > 4


@pytest.fixture(scope="module")
def even():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 3))
    t = rng.random(1500) < expit(X[:, 0])
    y = X[:, 0] + 0.5 * t + rng.normal(size=1500)
    return TreatmentEffect(random_state=0).fit(X, y, t), X, y, rng.normal(size=1500)


def test_labels_and_rankings_made_from_the_outcome_are_marked(even):
    effect, X, y, noise = even
    scores, treated = effect.effect_.scores, effect.arms()[True].scores
    for made in scores, treated, y, scores + 0.2 * noise:
        groups = effect.subgroups(made > np.median(made)).values()
        assert all("labels_from_outcome" in each.diagnostics.codes for each in groups)
        assert not effect.ranking(made).diagnostics.reliable
    for known in X[:, 0] + X[:, 1], noise, y - 0.5 * effect.effect_.weights.clip(0, 1) + 2 * noise:
        assert all(each.diagnostics.reliable for each in effect.subgroups(known > 0).values())
        assert effect.ranking(known).diagnostics.reliable


def test_effects_on_a_yes_no_outcome_stay_possible():
    rng = np.random.default_rng(0)
    z = rng.random(3000) < 0.5
    t, y = rng.random(3000) < 0.3 + 0.2 * z, rng.random(3000) < 0.2 + 0.45 * z
    found = InstrumentalEffect(random_state=0).fit(None, y, t, z).effect_
    assert found.value > 1.5 and found.diagnostics.codes == {"impossible"}
    X = rng.normal(size=(3000, 2))
    y = rng.random(3000) < expit(4 * X[:, 0] * (2 * z - 1))
    effect = TreatmentEffect(random_state=0).fit(X, y, z)
    assert np.abs(effect.predict_interval(2 * X)).max() <= 1 >= np.abs(effect.predict(2 * X)).max()


class Mean:
    """Has nothing of scikit-learn's."""

    def fit(self, X, y, sample_weight=None):
        self.mean = np.average(y, weights=sample_weight)

    def predict(self, X):
        return np.full(len(X), self.mean)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), LinearRegression()),
        GridSearchCV(make_pipeline(LinearRegression()), {}, cv=2),
        Mean(),
    ],
)
def test_any_model_gets_the_sample_weights(model):
    rng = np.random.default_rng(0)
    X, t, y = rng.normal(size=(600, 1)), rng.random(600) < 0.5, 1.0 * (rng.random(600) < 0.5)
    fitted = PolicyEvaluator(model, random_state=0).fit(X, y, t, sample_weight=1 + 8 * y)
    assert np.mean(y - fitted.outcomes_.first.outcome.residuals) == pytest.approx(0.9, abs=0.03)


def test_an_instrument_takes_the_learned_kernel():
    log = random_instrument(3000, 0)
    curve = InstrumentalEffect(random_state=0).fit(log.X, log.y, log.treatment, log.instrument)
    truth = np.diff(log.truth(np.array([-0.5, 0.5])))[0]
    assert holds(curve.effect(0.5, -0.5), truth, 0.2)


@pytest.mark.parametrize("is_dose", [False, True])
def test_an_instrument_with_missing_outcomes(is_dose):
    log = cost_shock(4000, 0) if is_dose else encouragement(4000, 0, curved=False)
    is_seen = np.random.default_rng(1).random(4000) < expit(
        1 + log.X[:, 1] - log.treatment.clip(0, 1)
    )
    columns = log.X, np.where(is_seen, log.y, np.nan), log.treatment, log.instrument
    with pytest.raises(InputError, match="missing_outcome"):
        InstrumentalEffect().fit(*columns)
    found = InstrumentalEffect(random_state=0, missing_outcome="adjust").fit(*columns).effect_
    assert holds(found, np.diff(log.truth(np.arange(2.0)))[0], 0.25) and found.diagnostics.reliable


def test_an_instrument_s_subgroups():
    log = encouragement(5000, 0, curved=False)
    is_old = log.X[:, 3] > 0
    model = InstrumentalEffect(random_state=0)
    model.fit(log.X, log.y + 2 * is_old * log.treatment, log.treatment, log.instrument)
    young, old = model.subgroups(is_old).values()
    assert holds(young, 1, 0.3) and holds(old, 3, 0.3)
    with pytest.raises(InputError, match="lacks one of its values"):
        model.subgroups(log.instrument)


def test_costs_that_record_what_was_spent_are_refused():
    rng = np.random.default_rng(0)
    X, action = rng.normal(size=(400, 1)), rng.choice(["mail", "none"], 400)
    y, postage = (action == "mail") + rng.normal(size=400), rng.uniform(1.5, 2, 400)
    learner = PolicyLearner("linear", random_state=0)
    with pytest.raises(InputError, match="0 for 'mail' in every row that got 'none'"):
        learner.fit(X, y, action, cost={"mail": postage * (action == "mail")})
    learner.fit(X, y, action, cost={"mail": postage * (X[:, 0] > 0)})  # free for some is no slip


@pytest.mark.parametrize("seed", [1, 2])
def test_weights_that_undo_a_downsampling_of_the_outcome_raise_no_alarm(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(100_000, 3))
    treated = X[:, 0] + rng.logistic(size=len(X)) > 0
    chances = 1 / (1 + np.exp([[4.5], [4.0]] - 0.8 * X[:, 0]))
    y = rng.random(len(X)) < np.where(treated, chances[1], chances[0])
    kept = y | (rng.random(len(X)) < 0.03)
    weights = np.where(y, 1, 1 / 0.03)[kept]
    fitted = TreatmentEffect(random_state=0)
    effect = fitted.fit(X[kept], y[kept], treated[kept], sample_weight=weights).effect_
    assert effect.reliable and fitted.test_anyone().pvalue < 0.01
    assert abs(effect.value - np.mean(chances[1] - chances[0])) < 2.5 * effect.stderr < 0.012
