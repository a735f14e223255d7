"""Intervals at a corner in a dose response."""

import numpy as np
import pytest

from cme import PolicyEvaluator
from cme.nuisance.offset_curve import OffsetCurve

rng = np.random.default_rng(0)
X, noise = rng.normal(size=(1500, 2)), rng.normal(size=1500)
dose = 0.5 * X[:, 0] + rng.normal(size=1500)


@pytest.mark.parametrize("curve", [lambda u: 3 * np.abs(u) + u**2, lambda u: np.cos(2 * u) + u])
def test_the_bias_is_the_weights_mean_of_the_curve(curve):
    weights = (np.abs(dose) < 0.3) / np.mean(np.abs(dose) < 0.3)
    y = curve(dose) + 0.02 * noise
    fitted = OffsetCurve.fit(dose, y, beside=np.zeros(1500), counts=np.ones(1500))
    exact = np.mean(weights * curve(dose)) - curve(0)
    assert fitted.bias(dose, weights) == pytest.approx(exact, abs=0.01)


def test_the_interval_of_the_best_rule_allows_for_the_corner_that_it_follows():
    best = np.sin(2 * X[:, 0]) + 0.5 * X[:, 0] * X[:, 1]
    y = X[:, 1] - 2 * np.abs(dose - best) + 0.3 * noise
    estimate = PolicyEvaluator(random_state=0).fit(X, y, dose).evaluate(best)
    error = abs(estimate.value - X[:, 1].mean())
    assert 3 * estimate.sampling_error < error < 1.96 * estimate.stderr < 4 * error


def test_a_smooth_curve_widens_no_interval():
    evaluator = PolicyEvaluator(random_state=0).fit(X, 2 * np.cos(2 * dose) + noise, dose)
    for policy in 0.0, 0.5 * X[:, 1]:
        estimate = evaluator.evaluate(policy)
        assert estimate.bias_allowance < estimate.sampling_error


def test_the_interval_at_a_corner_allows_for_its_rounding():
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(X, 5 * np.abs(dose) + X[:, 1] + noise, dose)
    estimate = evaluator.evaluate(0.0)
    assert estimate.value > 3 * estimate.sampling_error
    assert estimate.interval()[0] < 0
    assert estimate.bias_allowance == pytest.approx(estimate.value, rel=0.5)
    assert evaluator.evaluate(dose + 0.2).bias_allowance < 0.02
    assert evaluator.evaluate(dose.max()).bias_allowance < estimate.bias_allowance


def test_a_dose_far_between_the_logged_amounts_is_unreliable():
    amounts = np.array([0.0, 10, 20, 40])[np.arange(1500) % 4]
    y = 4 * amounts / (amounts + 2) + noise
    evaluator = PolicyEvaluator(action_type="continuous", random_state=0).fit(X, y, amounts)
    assert "far between" in evaluator.evaluate(5).diagnostics.warnings[0]
    logged = evaluator.evaluate(10)
    assert logged.reliable and abs(logged.value - 10 / 3) < 2.5 * logged.stderr < 0.2


def test_a_dict_gives_each_dose_its_probability():
    evaluator = PolicyEvaluator(random_state=0).fit(X, dose**2 + noise, dose)
    assert evaluator.evaluate({0: 0.75, 1.0: 0.25}).value == pytest.approx(0.25, abs=0.1)
    with pytest.raises(ValueError, match="sum to 1"):
        evaluator.evaluate({0: 0.5, 1: 0.25})
