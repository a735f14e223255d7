"""Categories of any size, and whole numbers that are codes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cme import InputError, PolicyEvaluator, PolicyLearner, TreatmentEffect, load
from cme.features.levels import LevelSums
from cme.policies import SoftmaxPolicy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def stores(n, n_levels, seed=0, skew=0.0):
    """Each store's level moves the treatment and the outcome. The effect is 1."""
    rng = np.random.default_rng(seed)
    sizes = np.arange(1, n_levels + 1) ** -skew
    store = rng.choice(n_levels, n, p=sizes / sizes.sum())
    level, x = rng.normal(size=n_levels)[store], rng.normal(size=n)
    t = 0.8 * level + 0.5 * x + rng.logistic(size=n) > 0
    return store, x, t + level + x + rng.normal(size=n), t


def effect(X, y, t, **narrow):
    return TreatmentEffect(random_state=0).fit(pd.DataFrame(X), y, t, **narrow).effect_


def is_right(estimate, widest):
    return (
        abs(estimate.value - 1) < 2.5 * estimate.stderr < widest and estimate.diagnostics.reliable
    )


def test_a_hundred_thousand_levels():
    store, x, y, t = stores(400_000, 110_000)
    fitted = TreatmentEffect(random_state=0)
    fitted.fit(pd.DataFrame({"store": pd.Categorical(store), "x": x}), y, t)
    assert len(np.unique(store)) > 100_000 and fitted.outcomes_.first.data.sample_x.shape[1] < 20
    assert is_right(fitted.effect_, 0.02) and y[t].mean() - y[~t].mean() > 1.9


@pytest.mark.parametrize("skew", [0.0, 0.8])
def test_small_levels_agree_with_fixed_effects(skew):
    store, x, y, t = stores(20_000, 5000, skew=skew)
    table = pd.DataFrame({"t": 1.0 * t, "x": x, "y": y})
    within = (table - table.groupby(store).transform("mean")).to_numpy()
    fixed = np.linalg.lstsq(within[:, :2], within[:, 2])[0][0]
    found = effect({"store": pd.Categorical(store), "x": x}, y, t)
    assert abs(found.value - fixed) < 1.5 * found.sampling_error < 0.04


CODES = {
    "postcodes": lambda store: 10_000 + 37 * store,
    "tracts": lambda store: 6_037_101_110 + store % 5 * 10**10 + store,
    "with gaps": lambda store: np.where(store == 7, np.nan, 10_000.0 + 37 * store),
    "days": lambda store: pd.Timestamp("2024") + pd.to_timedelta(store, "D"),
}


@pytest.mark.parametrize("kind", CODES)
def test_numbers_that_are_codes_get_level_effects(kind):
    store, x, y, t = stores(6000, 150)
    assert is_right(effect({"code": CODES[kind](store), "x": x}, y, t), 0.1)


def test_a_count_with_a_smooth_effect_gets_none():
    rng = np.random.default_rng(0)
    age = rng.integers(18, 90, size=5000)
    t = (age - 50) / 20 + rng.logistic(size=5000) > 0
    y = t + np.sin(age / 12) + rng.normal(size=5000)
    assert (
        not TreatmentEffect(random_state=0)
        .fit(age, y, t)
        .outcomes_.first.outcome.predictor.level_effects
    )


def test_a_column_that_differs_between_the_levels_is_told_from_them():
    rng, n = np.random.default_rng(0), 60_000
    store, wealth = rng.integers(6000, size=n), rng.normal(size=6000)
    level = (0.8 * wealth + 0.6 * rng.normal(size=6000))[store]
    income = 0.85 * wealth[store] + 0.5 * rng.normal(size=n)
    t = 0.6 * level + 0.6 * income + rng.logistic(size=n) > 0
    y = t + level + income + rng.normal(size=n)
    assert is_right(effect({"store": pd.Categorical(store), "income": income}, y, t), 0.04)


def test_slopes_that_differ_by_level():
    rng, n = np.random.default_rng(0), 12_000
    store, x = rng.integers(100, size=n), rng.normal(size=(n, 3))
    hidden = rng.normal(size=100)[store] * x[:, 1]
    t = 0.7 * hidden + rng.logistic(size=n) > 0
    X = pd.DataFrame(x).assign(store=pd.Categorical(store))
    assert is_right(effect(X, t + hidden + rng.normal(size=n), t), 0.07)


def test_a_unit_may_be_both_adjusted_for_and_clustered_on():
    store, x, y, t = stores(4000, 60)
    assert is_right(effect({"school": pd.Categorical(store), "x": x}, y, t, groups=store), 0.15)


def test_levels_confound_a_dose():
    store, x, y, t = stores(6000, 200)
    level = pd.Series(y - t - x).groupby(store).transform("mean").to_numpy()
    rng = np.random.default_rng(1)
    dose = level + rng.normal(size=6000)
    X, y = pd.DataFrame({"store": pd.Categorical(store)}), dose + 2 * level + rng.normal(size=6000)
    assert is_right(PolicyEvaluator(random_state=0).fit(X, y, dose).compare(0.5, -0.5), 0.15)


@pytest.mark.parametrize("dtype", ["category", int])
def test_an_effect_that_differs_by_level_is_predicted_with_its_error(dtype):
    store, x, y, t = stores(4_000, 300)
    own = np.random.default_rng(1).normal(size=300)[store]
    X = pd.DataFrame({"store": pd.Series(2 * store, dtype=dtype), "x": x})
    fitted = TreatmentEffect(random_state=0).fit(X, y + t * own, t)
    low, high = fitted.predict_interval(X).T
    assert 0.9 < np.mean((low < 1 + own) & (1 + own < high)) < 0.99
    assert np.sqrt(np.mean(((low + high) / 2 - 1 - own) ** 2)) < 0.65
    assert fitted.supported(pd.DataFrame({"store": [300, 301], "x": 0.0})).tolist() == [True, False]


def test_levels_that_differ_too_faintly_to_show_still_widen_the_intervals():
    store, x, y, t = stores(2_000, 200)
    own = 0.2 * np.random.default_rng(1).normal(size=200)[store]
    X = pd.DataFrame({"store": pd.Categorical(store), "x": x})
    low, high = TreatmentEffect(random_state=0).fit(X, y + t * own, t).predict_interval(X).T
    assert np.mean((low < 1 + own) & (1 + own < high)) > 0.9 and np.mean(high - low) < 1.5


def test_a_rule_does_not_vouch_for_a_code_that_the_log_lacks(tmp_path):
    store, x, y, t = stores(2_000, 50)
    X = pd.DataFrame({"store": 2 * store, "x": x})
    PolicyLearner(random_state=0).fit(X, y + 2 * t * x, t).save(tmp_path / "rule.cme")
    new = pd.DataFrame({"store": [50, 51], "x": 0.0})
    assert load(tmp_path / "rule.cme").supported(new).tolist() == [True, False]


@pytest.mark.parametrize(("n_levels", "share"), [(150, 0.2), (150, 1.0), (1500, 1.0)])
@pytest.mark.parametrize("dtype", ["category", int])
def test_levels_that_fix_the_treatment_are_unreliable(n_levels, share, dtype):
    store, x, y, t = stores(6000, n_levels)
    fixed = np.random.default_rng(1).random(n_levels)[store]
    t = np.where(fixed < share, fixed < share / 2, t)
    checks = effect({"store": pd.Series(store).astype(dtype), "x": x}, y, t).diagnostics
    assert not checks.reliable and "no_overlap" in checks.codes and "'store'" in repr(checks)


def test_another_population_takes_the_effects_of_its_own_levels():
    store, x, y, t = stores(8000, 100)
    X = pd.DataFrame({"store": [f"s{s}" for s in store], "x": x})
    fitted, rows = PolicyEvaluator(random_state=0).fit(X, y, t), store < 15
    estimate = fitted.evaluate(True, X=X[rows])
    assert estimate.value == pytest.approx((y - t)[rows].mean() + 1, abs=0.08)
    assert not fitted.evaluate(True, X=X.assign(store="new")).diagnostics.reliable


def test_estimators_that_need_a_column_for_each_level_say_so():
    store, _, y, t = stores(4000, 1500)
    with pytest.raises(InputError, match="over 1,000 levels"):
        PolicyLearner().fit(pd.DataFrame({"store": pd.Categorical(store)}), y, t)


@given(st.integers(0, 999), st.floats(0.3, 2))
def test_the_penalty_is_the_ratio_of_the_two_variances(seed, spread):
    rng = np.random.default_rng(seed)
    codes, effects = rng.integers(2000, size=20_000), spread * rng.normal(size=2000)
    sums = LevelSums.of(codes, np.ones(20_000), effects[codes] + rng.normal(size=20_000))
    assert sums.penalty == pytest.approx(spread**-2, rel=0.3) and sums.errors > 10


@pytest.mark.parametrize("dtype", ["category", int])
def test_the_sensitivity_bound_takes_a_large_category(dtype):
    store, x, y, t = stores(3000, 200)
    found = effect({"store": pd.Series(CODES["tracts"](store)).astype(dtype), "x": x}, y, t)
    assert found.sensitivity(benchmark="store").observed.outcome["store"] > 0.2
    assert found.sensitivity().observed.outcome.max() > 0.2


def test_codes_are_named_and_unseen_ones_are_unreliable():
    store, x, y, t = stores(4000, 200)
    X, logged = pd.DataFrame({"zip": 10_000 + store, "x": x}), store % 4 > 0
    fitted = PolicyEvaluator(random_state=0).fit(X[logged], y[logged], t[logged])
    known, unseen = (fitted.evaluate(True, X=X[rows]).diagnostics for rows in (logged, ~logged))
    assert known.reliable and "'zip' act as codes, so each of its 150" in known.notes[0]
    assert (
        not unseen.reliable
        and "no_overlap" in unseen.codes
        and "'zip'" in " ".join(unseen.warnings)
    )


def test_the_gradient_sees_effects_that_differ_by_level():
    store, x, y, t = stores(6000, 100)
    own = np.random.default_rng(1).normal(size=100)
    X = pd.DataFrame({"store": pd.Categorical(store), "x": x})
    fitted = PolicyEvaluator(random_state=0).fit(X, y + t * own[store], t)
    policy = SoftmaxPolicy(np.zeros((1, 2)), features=lambda X: own[X.store.astype(int), None])
    truth = np.mean(own[store] * (1 + own[store])) / 4
    assert fitted.gradient(policy)[0, 1] == pytest.approx(truth, rel=0.15)
    assert fitted.gradient(policy, corrected=False)[0, 1] > truth / 2


def test_a_rows_level_effect_owes_nothing_to_its_own_outcome():
    store, x, y, t = stores(3000, 150)
    y = y + t * np.random.default_rng(1).normal(size=150)[store]
    X, moved, found = pd.DataFrame({"store": pd.Categorical(store), "x": x}), y.copy(), []
    row = [y.argmax()]  # the folds follow the outcomes' order, which this keeps
    moved[row] += 2
    for each in y, moved:
        model = TreatmentEffect(random_state=0).fit(X, each, t).outcomes_.first.outcome
        effects, fold = model.predictor.level_effects, model.data.folds.codes[row]
        assert effects.parts[0].table.shape[2] == 2
        own = effects(model.data.log.encoder(X.iloc[row]), 1 * t[row, None], fold)
        found.append(model.scale * own.item())
    assert found[1] == pytest.approx(found[0], abs=0.02)


def test_many_categories_that_say_the_same_count_once():
    store, x, y, t = stores(2000, 5)
    rng = np.random.default_rng(1)
    copies = np.where(rng.random((30, 2000)) < 0.98, store, rng.integers(5, size=(30, 2000)))
    X = pd.DataFrame({f"c{j}": pd.Categorical(each) for j, each in enumerate([store, *copies])})
    fitted = TreatmentEffect(random_state=0).fit(X.assign(x=x), y, t)
    assert is_right(fitted.effect_, widest=0.25)
    assert len(fitted.outcomes_.first.outcome.predictor.level_effects.parts) < 5


def test_skewed_effects_of_levels_that_show_one_action_leave_no_bias():
    rng = np.random.default_rng(4)
    customer = rng.integers(9600, size=20_000)
    need = rng.exponential(1, 9600)[customer]
    t = need - 0.5 + rng.logistic(size=20_000) > 0
    X = {"customer": pd.Categorical(customer), "x": rng.normal(size=20_000)}
    found = effect(X, t + need + rng.normal(size=20_000), t)
    assert is_right(found, 0.09)


@pytest.mark.parametrize("as_text", [True, False])
def test_each_segment_of_each_store_may_confound_in_its_own_way(as_text):
    rng = np.random.default_rng(0)
    segment, store = rng.integers(4, size=8000), rng.integers(60, size=8000)
    level = rng.normal(size=(4, 60))[segment, store]
    t = level + rng.logistic(size=8000) > 0
    X = {"segment": segment.astype(str) if as_text else segment, "store": pd.Categorical(store)}
    assert is_right(effect(X, t + level + rng.normal(size=8000), t), widest=0.1)
