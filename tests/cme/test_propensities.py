import numpy as np
import pytest
from scipy.special import softmax

from cme import PolicyEvaluator
from cme.nuisance.propensity import _calibrate
from evaluation.simulated.discrete import draw_actions

rng = np.random.default_rng(0)
X = rng.normal(size=(3000, 3))
logger = 0.7 * np.eye(3)[X.argmax(axis=1)] + 0.1
action = draw_actions(logger, rng)
y = X[:, 0] + (action == 1) + rng.normal(size=3000)


@pytest.fixture(scope="module")
def evaluator():
    return PolicyEvaluator("kernel", random_state=0).fit(X, y, action)


def test_the_likeliest_sharpness_and_exploration_are_the_true_ones():
    scores = np.random.default_rng(1).normal(size=(20_000, 4))
    taken = draw_actions(0.8 * softmax(3 * scores, axis=1) + 0.05, np.random.default_rng(2))
    assert _calibrate(scores, taken) == pytest.approx((3, 0.2), rel=0.1)


def test_the_estimate_follows_a_greedy_logger_whose_rule_moves_the_outcome():
    confounded = y + X.argmax(axis=1)
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(X, confounded, action)
    truth = logger[np.arange(3000), action]
    assert np.mean(np.abs(evaluator.outcomes_.first.propensities.by_row - truth)) < 0.05
    weights = evaluator.evaluate(1).weights
    assert np.corrcoef(weights[action == 1], 1 / truth[action == 1])[0, 1] > 0.85


def test_a_policy_that_copies_logged_actions_keeps_their_rows_even(evaluator):
    changed = np.where(X[:, 2] > 1.5, 1, action)
    estimate = evaluator.evaluate(changed)
    assert np.std(estimate.weights[X[:, 2] < 0]) < 0.25
    truth = np.mean(X[:, 0] + (changed == 1))
    assert estimate.value == pytest.approx(truth, abs=3 * estimate.stderr)


def test_the_balance_before_weighting_is_that_of_the_matching_rows(evaluator):
    before = evaluator.evaluate(1).diagnostics.balance.before
    np.testing.assert_allclose(before, (X[action == 1].mean(0) - X.mean(0)) / X.std(0), atol=1e-6)


def test_noise_in_the_scores_is_not_read_as_a_step():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        scores = 0.5 + 0.05 * rng.normal(size=(300, 1)) * [1, -1]
        sharpness, exploration = _calibrate(scores, rng.integers(2, size=300))
        assert sharpness < 4 and exploration < 0.2
