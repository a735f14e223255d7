"""Intervals at a corner in a dose response."""

import numpy as np
import pytest

from cme import PolicyEvaluator
from cme.inference.kink import kink_bias

rng = np.random.default_rng(0)
X, noise = rng.normal(size=(1500, 2)), rng.normal(size=1500)
dose = 0.5 * X[:, 0] + rng.normal(size=1500)


def test_a_corner_is_told_from_a_smooth_bend():
    weights = (np.abs(dose) < 0.3) / np.mean(np.abs(dose) < 0.3)
    corner, bend = 3 * np.abs(dose), 1 + dose - 2 * dose**2 + dose**3
    assert kink_bias(dose, bend, weights, np.ones(1500)) == pytest.approx(0, abs=1e-9)
    found = kink_bias(dose, bend + corner, weights, np.ones(1500))
    assert found == pytest.approx(np.mean(weights * corner))


def test_the_interval_at_a_corner_allows_for_its_rounding():
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(X, 5 * np.abs(dose) + X[:, 1] + noise, dose)
    estimate = evaluator.evaluate(0.0)
    assert estimate.value > 3 * estimate.sampling_error
    assert estimate.interval()[0] < 0
    assert estimate.bias_allowance == pytest.approx(estimate.value, rel=0.5)
    assert evaluator.evaluate(dose + 0.2).bias_allowance < 0.02
    assert evaluator.evaluate(dose.max()).bias_allowance < estimate.bias_allowance
