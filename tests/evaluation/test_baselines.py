import numpy as np
import pytest

from evaluation import Baseline
from evaluation.simulated.discrete import Smooth

world = Smooth(3, 3, sharpness=0.5, seed=2)
log = world.draw(1500, 2)


def test_weighted_methods_match_their_formulas():
    weights = world.target(log.X)[np.arange(1500), log.action] / log.propensity
    found = (
        Baseline()
        .fit(log.X, log.y, log.action, log.propensity)
        .evaluate_methods(world.target, ["ips", "snips"])
    )
    assert found["ips"].value == pytest.approx(np.mean(weights * log.y))
    assert found["ips"].stderr == pytest.approx(np.std(weights * log.y) / 1500**0.5)
    assert found["snips"].value == pytest.approx(np.average(log.y, weights=weights))


def test_every_method_nears_the_truth_without_propensities():
    truth, found = (
        world.value(n=100_000),
        Baseline(random_state=0).fit(log.X, log.y, log.action).evaluate_methods(world.target),
    )
    for method, estimate in found.items():
        assert abs(estimate.value - truth) < (
            0.15 if "dr" in method else 0.7 * abs(log.y.mean() - truth)
        )
    assert not found["direct"].diagnostics.reliable


def test_a_deterministic_logger_is_not_called_reliable():
    estimate = Baseline("snips", 0).fit(log.X, log.y, log.X[:, 0] > 0).evaluate(True)
    assert not estimate.diagnostics.reliable


def test_an_unknown_method():
    with pytest.raises(ValueError, match="Did you mean 'snips'"):
        Baseline("snip").fit(log.X, log.y, log.action).evaluate(0)
