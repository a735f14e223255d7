"""What the scores give: weights, ratios, A/B tests, missing outcomes, joint intervals."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from cme import (
    CounterfactualMeanEmbedding,
    InputError,
    PolicyEvaluator,
    Scores,
    TreatmentEffect,
    Units,
)
from cme.policies import SoftmaxPolicy

rng, n = np.random.default_rng(0), 1200
X = pd.DataFrame({"risk": rng.normal(size=n), "old": rng.random(n) < 0.5})
t, coin = rng.random(n) < expit(0.6 * X.risk), rng.random(n) < 0.4
y = 5 + X.risk + t * (1 + 2 * X.old) + 0.5 * rng.normal(size=n)


def effect(*arguments, missing="refuse", **more):
    model = TreatmentEffect(random_state=0, outcome_model="kernel", missing_outcome=missing)
    return model.fit(*arguments, **more)


@pytest.fixture(scope="module")
def fitted():
    return effect(X, y, t)


@given(st.integers(0, 999))
def test_scores_agree_with_the_jackknife(seed):
    rng = np.random.default_rng(seed)
    (a, b, w), groups = rng.uniform(1, 2, (3, 400)), np.arange(400) // 2
    mask = rng.random(400) < 0.6

    def ratio(kept):
        return np.average(a, weights=w * kept * mask) / np.average(b, weights=w * kept)

    units = Units(range(400), weights=w, clusters=groups)
    scores = Scores.of(a, units).within(mask) / Scores.of(b, units)
    left_out = [ratio(groups != group) for group in range(200)]
    assert scores.mean == pytest.approx(ratio(1))
    assert scores.sampling_error == pytest.approx(np.std(left_out) * 199**0.5, rel=0.02)


def test_an_estimate_is_the_mean_of_its_scores(fitted):
    for estimate in (fitted.effect_, *fitted.arms().values(), *fitted.subgroups("old").values()):
        assert estimate.scores.shape == (n,)
        assert estimate.scores.mean() == pytest.approx(estimate.value)
        assert stats.sem(estimate.scores) == pytest.approx(estimate.sampling_error, rel=0.02)
        assert np.hypot(estimate.sampling_error, estimate.bias_allowance) == pytest.approx(
            estimate.stderr
        )
    young, old = fitted.subgroups("old").values()
    assert (old - young).value == pytest.approx(2, abs=0.15) and (old - young).stderr < 0.08


def test_sample_weights_set_the_population_and_their_scale_is_nothing():
    weights = np.where(X.old, 9.0, 1.0)
    first, second = (effect(X, y, t, sample_weight=weights * k) for k in (1, 1e-6))
    assert first.effect_.value == pytest.approx(
        np.average(1 + 2 * X.old, weights=weights), abs=0.12
    )
    assert first.effect_.interval() == pytest.approx(second.effect_.interval())
    below = np.average(5 + X.risk + 1 + 2 * X.old <= 7, weights=weights)
    assert first.distributions()[True].cdf(7) == pytest.approx(below, abs=0.05)


def test_weights_undo_the_thinning_of_rows_without_an_event():
    rng = np.random.default_rng(1)
    x = rng.normal(size=20_000)
    treated = rng.random(20_000) < expit(x / 2)
    bought = rng.random(20_000) < expit(x / 2 + treated - 3.5)
    kept = bought | (rng.random(20_000) < 0.1)
    found = effect(
        x[kept], bought[kept], treated[kept], sample_weight=np.where(bought, 1, 10)[kept]
    )
    truth = np.mean(expit(x / 2 - 2.5) - expit(x / 2 - 3.5))
    assert abs(found.effect_.value - truth) < 2.5 * found.effect_.stderr < 0.016


def test_a_row_of_no_weight_says_nothing():
    found = effect(X, y + 500 * coin * t, t, sample_weight=~coin).effect_
    assert found.value == pytest.approx(2, abs=0.15) and found.stderr < 0.07


@pytest.mark.parametrize("weights", [-1.0 * coin, 0 * y, y.where(coin), np.ones(5)])
def test_bad_weights_are_named(weights):
    with pytest.raises(InputError) as caught:
        effect(X, y, t, sample_weight=weights)
    assert caught.value.argument == "sample_weight"


def test_a_plain_experiment_is_welch_s_test():
    outcome = (y + coin).set_axis(np.arange(n)[::-1])
    found = effect(None, outcome, coin, randomized=True).effect_
    welch = stats.ttest_ind(outcome[coin], outcome[~coin], equal_var=False)
    assert found.value == pytest.approx(outcome[coin].mean() - outcome[~coin].mean())
    assert found.interval() == pytest.approx(welch.confidence_interval(), abs=0.002)
    assert found.diagnostics.reliable and "confounding" not in repr(found)
    mixed = PolicyEvaluator().fit(None, outcome, coin).evaluate({True: 0.5, False: 0.5})
    assert mixed.value == pytest.approx((outcome[coin].mean() + outcome[~coin].mean()) / 2)
    assert "only if the actions were assigned at random" in repr(mixed)


def test_risk_and_odds_ratios_are_the_textbook_s():
    a, b, c, d = 90, 310, 60, 540
    found = effect(None, np.repeat([1, 0, 1, 0], [a, b, c, d]), np.arange(1000) < 400)
    for kind, value, error in (
        ("risk", a / 400 / (c / 600), np.sqrt(1 / a - 1 / 400 + 1 / c - 1 / 600)),
        ("odds", a * d / b / c, np.sqrt(1 / a + 1 / b + 1 / c + 1 / d)),
    ):
        ratio = found.ratio(kind)
        assert ratio.value == pytest.approx(value) and ratio.verdict == "better"
        assert ratio.interval() == pytest.approx(
            value * np.exp([-1.96 * error, 1.96 * error]), rel=0.01
        )
        assert np.log(ratio.pvalue) == pytest.approx(
            np.log(2 * stats.norm.sf(np.log(value) / error)), rel=0.1
        )


def test_a_ratio_that_the_log_cannot_give(fitted):
    with pytest.raises(ValueError, match="outcome of 0 or 1"):
        fitted.ratio("odds")
    centred = effect(None, y - y[~coin].mean() + 0.01, coin).ratio()
    assert centred.verdict == "unreliable" and "ratio_unbounded" in centred.diagnostics.codes
    for arm in (coin, ~coin):
        with pytest.raises(ValueError, match="is 0, so there is no ratio"):
            effect(None, t & arm, coin).ratio()
    with pytest.raises(ValueError, match="different rows"):
        fitted.effect_ / centred


def test_missing_outcomes_are_adjusted_for():
    seen = np.random.default_rng(2).random(n) < expit(0.8 * X.risk + 1.2 - 2 * (X.old & t))
    with pytest.raises(InputError, match="missing_outcome='adjust'") as caught:
        effect(X, y.where(seen), t)
    assert (caught.value.argument, caught.value.row) == ("y", seen.argmin())
    found = effect(X, y.where(seen), t, missing="adjust")
    truth = np.mean(5 + X.risk + 1 + 2 * X.old)
    assert found.arms()[True].value == pytest.approx(truth, abs=0.08)
    assert found.distributions()[True].mean() == pytest.approx(truth, abs=0.12)
    assert found.effect_.diagnostics.reliable and "missing in" in found.effect_.diagnostics.notes[0]
    evaluator = PolicyEvaluator("kernel", random_state=0, missing_outcome="adjust")
    assert evaluator.fit(X, y.where(seen), t).logged().value == pytest.approx(y.mean(), abs=0.05)
    assert abs(y[seen].mean() - y.mean()) > 0.1


def test_gradients_follow_the_weights_and_the_missing_outcomes():
    risk, weights = X[["risk"]], np.where(X.risk.abs() > 1, 5.0, 1.0)
    outcome = (3 * t * X.risk + 0.3 * y).mask(coin)
    evaluator = PolicyEvaluator("kernel", random_state=0, missing_outcome="adjust")
    evaluator.fit(risk, outcome, t, sample_weight=weights)
    slope = evaluator.gradient(SoftmaxPolicy(np.zeros((1, 2))))[0, 1]
    truth = np.average(X.risk * (3 * X.risk + 0.6) / 4, weights=weights)
    assert slope == pytest.approx(truth, rel=0.03)


def test_outcomes_that_are_never_recorded_somewhere():
    found = effect(X, y.mask(t & (X.risk > 0.8)), t, missing="adjust").arms()
    assert "outcome_not_recorded" in found[True].diagnostics.codes
    assert not found[True].diagnostics.reliable
    assert found[False].diagnostics.reliable


def test_simultaneous_intervals_follow_the_correlation(fitted):
    def stretch(estimates):
        joint, first = estimates.simultaneous().iloc[0], next(iter(estimates.values()))
        return (joint.upper - joint.value) / (first.interval()[1] - first.value)

    apart = fitted.subgroups(np.arange(n) % 4)
    assert stretch(apart) == pytest.approx(stats.norm.isf((1 - 0.95**0.25) / 2) / 1.96, rel=0.02)
    assert stretch(pickle.loads(pickle.dumps(apart))) == pytest.approx(stretch(apart), rel=0.02)
    assert stretch(type(apart)(dict.fromkeys("abcd", fitted.effect_))) == pytest.approx(1, rel=0.02)


def test_a_fit_does_not_follow_the_caller_s_arrays():
    arrays = x, outcome, chance, policy = (
        X.to_numpy(float),
        np.array(y),
        np.full(n, 0.5),
        np.eye(2)[1 * coin],
    )
    evaluator = PolicyEvaluator("kernel", random_state=0, memory_limit="100kB")
    evaluator.fit(x, outcome, t, chance)
    core = CounterfactualMeanEmbedding(rank=20, random_state=0).fit(x, outcome)

    def answers():
        return evaluator.compare(lambda X: X[:, 0] > 0).value, core.embed(
            X.to_numpy(float)
        ).expectation()

    before, (early, late) = answers(), [evaluator.evaluate(policy) for _ in range(2)]
    below = early.distribution.cdf(6)
    for array in arrays:
        array += 100
    assert answers() == before and late.distribution.cdf(6) == below


@pytest.mark.parametrize("model", [PoissonRegressor(alpha=0), LogisticRegression()])
def test_a_user_s_model_gets_the_outcome_as_logged(model):
    rng, counts = np.random.default_rng(3), isinstance(model, PoissonRegressor)
    mean = (np.exp if counts else expit)(0.8 * X.risk + 0.5 * t)
    outcome = rng.poisson(mean) if counts else rng.random(n) < mean
    fitted = PolicyEvaluator(model, random_state=0).fit(X, outcome, t).outcomes_.first.outcome
    assert np.std(outcome - fitted.residuals - mean) < 0.2 * np.std(mean)


def test_a_pickled_estimate_holds_no_row(fitted):
    estimate = fitted.arms()[True]
    assert estimate.distribution.cdf(6) > 0
    stored = pickle.dumps(estimate)
    assert len(stored) < 3000 and pickle.loads(stored).to_dict() == estimate.to_dict()
    with pytest.raises(ValueError, match="pickled estimate"):
        _ = pickle.loads(stored).scores


@pytest.fixture(scope="module")
def answers():
    """Estimates of the same rows, from two fits, with large allowances for bias."""
    treated = t & (X.risk > -0.7)
    first, second = (effect(X, outcome, treated) for outcome in (y, y**2 / 10))
    return [first.effect_, *first.arms().values(), second.effect_]


FACTORS = st.lists(st.integers(-8, 8).map(lambda k: k / 10), min_size=4, max_size=4)


@given(first=FACTORS, second=FACTORS)
def test_a_linear_combination_s_error_does_not_depend_on_how_it_is_written(answers, first, second):
    def combined(factors):
        return sum(factor * each for factor, each in zip(factors, answers, strict=True))

    apart, together = combined(first) - combined(second), combined(np.subtract(first, second))
    assert apart.interval() == pytest.approx(together.interval(), abs=1e-9)
    assert apart.bias_allowance == pytest.approx(together.bias_allowance, abs=1e-9)


def test_an_estimate_with_itself(answers):
    for each in answers:
        assert (each + each).interval() == pytest.approx(2 * np.array(each.interval()))
        assert (each - each).stderr == 0


def test_the_errors_of_two_models_do_not_cancel(answers):
    first, second = answers[0], answers[3]
    assert min(each.bias_allowance / each.sampling_error for each in (first, second)) > 1
    both = np.hypot(first.bias_allowance, second.bias_allowance)
    assert (first - second).bias_allowance == pytest.approx(both, rel=0.2)
