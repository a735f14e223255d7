import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from cme import PolicyEvaluator, Sensitivity, TreatmentEffect
from cme.inference.confounders import RecordedConfounders
from cme.results.sensitivity import RiskRatio

N = 3000
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(N, 2)), columns=["age", "noise"])
TREATED = rng.random(N) < expit(X.age)
DIED = 1.0 * (rng.random(N) < expit(X.age + TREATED - 1.5))


def fitted(X, y, treated):
    return TreatmentEffect(random_state=0, outcome_model="kernel").fit(X, y, treated)


@pytest.fixture(scope="module")
def deaths():
    return fitted(X, DIED, TREATED)


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [((3.9, 1.8, 8.7), (7.26, 3.0)), ((0.8, 0.71, 0.91), (1.81, 1.43)), ((2, 0.9, 4), (3.41, 1))],
)
def test_e_values_of_known_risk_ratios(ratio, expected):
    bound = Sensitivity(ratio[0], ratio[1:], 1, 1, pd.DataFrame(), risk_ratio=RiskRatio(*ratio))
    assert (bound.e_value, bound.interval_e_value) == pytest.approx(expected, abs=0.005)


def test_a_confounder_as_strong_as_the_e_value_explains_the_risk_ratio(deaths):
    ratio = deaths.ratio()
    for estimate in deaths.effect_, ratio, deaths.ratio("odds"):
        bound = estimate.sensitivity(benchmark=False)
        for e, target in (
            (bound.e_value, ratio.value),
            (bound.interval_e_value, ratio.interval()[0]),
        ):
            # All the treated have the trait, 1 / e of the others do, and it has a risk ratio e.
            assert e / (e / e + 1 - 1 / e) == pytest.approx(target)
    assert ratio.sensitivity(null=ratio.value, benchmark=False).e_value == pytest.approx(1)
    assert f"E-value is {bound.e_value:.2f}" in repr(bound)
    assert json.loads(json.dumps(bound.to_dict()))["e_value"] == bound.e_value


def test_a_mean_is_converted_by_its_standard_deviation():
    y = 10 * (TREATED + X.age + np.random.default_rng(1).normal(size=N))
    effect = fitted(X, y, TREATED).effect_
    ratio = np.exp(0.91 * effect.value / np.std(y))
    expected = ratio + np.sqrt(ratio * (ratio - 1))
    assert effect.sensitivity(benchmark=False).e_value == pytest.approx(expected)
    doses = PolicyEvaluator("kernel", random_state=0).fit(X.age[:300], y[:300], X.noise[:300])
    assert doses.evaluate(0.0).sensitivity(benchmark=False).e_value is None


@pytest.mark.parametrize("kind", ["risk", "odds"])
def test_a_ratio_reaches_one_when_the_difference_reaches_zero(deaths, kind):
    bound = deaths.ratio(kind).sensitivity(benchmark=False)
    strength = deaths.effect_.sensitivity(benchmark=False).robustness_value
    assert bound.null == 1 and bound.robustness_value == pytest.approx(strength, rel=1e-4)
    assert bound.bounds(strength, strength, sampling_error=False)[0] == pytest.approx(1, rel=1e-4)
    assert bound.bounds(0, 0) == deaths.ratio(kind).interval()
    assert bound.bounds(0.9, 0.9) == (0, np.inf)


def test_a_ratios_bounds_hold_the_truth_when_a_confounder_is_hidden():
    rng = np.random.default_rng(2)
    seen, hidden = rng.normal(size=(2, 8000))
    treated = rng.random(8000) < expit(0.7 * (seen + hidden))
    died = 1.0 * (rng.random(8000) < expit(0.7 * (seen + hidden) - 1))
    ratio = fitted(seen, died, treated).ratio()
    row = ratio.sensitivity().to_frame().iloc[0]
    assert ratio.interval()[0] > 1 > row.lower > 0.5 and row.overturns


def test_the_default_benchmark_passes_over_a_score_that_other_columns_stand_in_for():
    rng = np.random.default_rng(3)
    signs = pd.DataFrame(rng.normal(size=(N, 6))).add_prefix("sign")
    score, stage = signs.sum(axis=1) / 6**0.5, rng.normal(size=N)
    treated = rng.random(N) < expit(score + 0.7 * stage)
    y = score + 0.7 * stage + rng.normal(size=N)
    effect = fitted(signs.assign(score=score, stage=stage), y, treated).effect_
    single, joint = effect.sensitivity().observed.itertuples()
    assert single.Index == "stage" and single.outcome == pytest.approx(0.49, abs=0.1)
    assert joint.Index.startswith("stage + ") and joint.outcome > 0.4
    assert list(effect.sensitivity(benchmark=[["score", "sign0"]]).observed.index) == [
        "score + sign0"
    ]


@given(st.integers(0, 999), st.booleans())
def test_twin_columns_and_bent_ones_are_found(seed, is_bent):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1000, 5))
    x[:, 4] = 2 * x[:, 3]
    cause = (x[:, 3] ** 2 - 1 if is_bent else x[:, 3]) + 0.3 * x[:, 0]
    actions = 1.0 * (rng.random(1000) < expit(cause))[:, None]
    y = cause + rng.normal(size=1000)
    found = RecordedConfounders(x, "abcde", actions=actions, y=y, weights=np.ones(1000))
    assert found.strongest(1) == [("d", "e")]
    assert found.strengths(["d"])[0] < 0.05 < 0.6 < found.strengths(["d", "e"])[0]
