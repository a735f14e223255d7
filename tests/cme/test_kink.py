"""Estimates at a corner or a jump in a dose response."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal, norm

from cme import PolicyEvaluator
from cme.compute.averaging import averaged_posterior
from cme.nuisance.doses.offset_curve import OffsetCurve
from cme.policies import Sampler

rng = np.random.default_rng(0)
X, noise = rng.normal(size=(1500, 2)), rng.normal(size=1500)
dose = 0.5 * X[:, 0] + rng.normal(size=1500)
AT_ZERO = np.zeros((1, 1)), np.ones(1)  # a policy's own offsets, and their chances


def codes(estimate):
    return {warning.code for warning in estimate.diagnostics.warnings}


def test_the_averaged_posterior_is_that_of_each_model_fitted_alone():
    design, y = np.column_stack([X, dose, np.abs(dose)])[:30], noise[:30] + 0.4 * dose[:30]
    variances, odds = np.array([[0.1, 2], [1, 0.01]]), np.array([0.3, 0.6])
    chances, means, squares = [], [], []
    for first, (added, prior) in product(variances, [((0, 0), 1), ((3, 0), 0.3), ((0, 3), 0.6)]):
        covariance = np.diag([*first, *added])
        of_y = design @ covariance @ design.T + np.eye(30)
        gain = covariance @ design.T @ np.linalg.inv(of_y)
        chances.append(prior * multivariate_normal(cov=of_y).pdf(y))
        means.append(gain @ y)
        squares.append(covariance - gain @ design @ covariance + np.outer(gain @ y, gain @ y))
    mean, covariance = averaged_posterior(
        design.T @ design, design.T @ y, variances=variances, added_variance=3, odds=odds
    )
    assert mean == pytest.approx(np.average(means, 0, chances))
    assert covariance + np.outer(mean, mean) == pytest.approx(np.average(squares, 0, chances))


@pytest.mark.parametrize(
    "curve",
    [
        lambda u: 3 * np.abs(u) + u**2,
        lambda u: np.cos(2 * u) + u,
        lambda u: 2.0 * (u > -0.1) - u,
        lambda u: 3 * np.abs(u - 0.15),
    ],
    ids=["a corner", "a wave", "a jump nearby", "a corner nearby"],
)
def test_the_bias_is_the_weights_mean_of_the_curve(curve):
    weights = (np.abs(dose) < 0.3) / np.mean(np.abs(dose) < 0.3)
    y = curve(dose) + 0.02 * noise
    fitted = OffsetCurve.fit(dose[:, None], y, model=np.zeros(1500), counts=np.ones(1500))
    exact = np.mean(weights * curve(dose)) - curve(0)
    assert fitted.bias(dose[:, None], weights, *AT_ZERO) == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize(
    "curve",
    [lambda u: -2 * np.abs(u), lambda u: 1.5 * (u > -0.1) - 1.5],
    ids=["on a corner", "beside a jump"],
)
def test_the_value_of_a_rule_is_corrected_for_the_break_that_it_follows(curve):
    best = np.sin(2 * X[:, 0]) + 0.5 * X[:, 0] * X[:, 1]
    y = X[:, 1] + curve(dose - best) + 0.3 * noise
    estimate = PolicyEvaluator(random_state=0).fit(X, y, dose).evaluate(best)
    assert np.mean(estimate.weights * curve(dose - best)) < -0.3  # what the weights alone miss
    assert abs(estimate.value - X[:, 1].mean()) < min(0.12, 1.96 * estimate.stderr)
    assert estimate.stderr < 0.2


def test_a_model_is_trusted_for_its_signal_and_not_for_the_error_that_it_shares_with_y():
    signal, at_dose, at_policy = np.random.default_rng(2).normal(size=(3, 1500))
    for size in 0, 1, 3:
        y = size * signal - at_policy + noise
        model = size * signal + at_dose - at_policy
        curve = OffsetCurve.fit(dose[:, None], y, model=model, counts=np.ones(1500))
        assert curve.trust == pytest.approx(size**2 / (size**2 + 2), abs=0.08)


def test_a_population_with_a_steeper_corner_than_the_log_gets_a_larger_correction():
    def best(X):
        return np.sin(2 * X[:, 0])

    y = -(1.5 + np.tanh(2 * X[:, 1])) * np.abs(dose - best(X)) + 0.3 * noise
    evaluator = PolicyEvaluator(random_state=0).fit(X, y, dose)
    for other in X[X[:, 1] > 0.3], X[X[:, 1] < -0.3]:
        estimate = evaluator.evaluate(best, X=other)
        assert abs(estimate.value) < min(0.3, 1.96 * estimate.stderr)  # −0.44 by the log's curve


def test_a_bend_that_only_a_few_groups_show_is_not_believed():
    groups = np.arange(1500) // 25
    doses, levels = dose[groups], noise[groups]
    weights = (np.abs(doses) < 0.5) / np.mean(np.abs(doses) < 0.5)
    offsets = doses[:, None]
    curve = OffsetCurve.fit(offsets, levels, model=0 * dose, counts=np.ones(1500), groups=groups)
    assert abs(curve.bias(offsets, weights, *AT_ZERO)) < 2 * curve.error(offsets, weights, *AT_ZERO)


def test_a_faint_cusp_in_a_yes_no_outcome_is_measured():
    weights = np.exp(-4 * dose**2) / np.mean(np.exp(-4 * dose**2))
    chance = 0.15 + 0.5 * np.exp(-2 * np.abs(dose))
    exact, misses = np.mean(weights * chance) - 0.65, []
    for uniforms in np.random.default_rng(0).random((20, 1500)):
        y = 1.0 * (uniforms < chance)
        curve = OffsetCurve.fit(dose[:, None], y, model=0 * dose, counts=np.ones(1500))
        misses.append(curve.bias(dose[:, None], weights, *AT_ZERO) - exact)
    assert abs(np.mean(misses)) < 0.25 * abs(exact)


def test_a_round_peak_does_not_pass_for_a_cusp():
    weights = np.exp(-8 * dose**2) / np.mean(np.exp(-8 * dose**2))
    peak = 1.5 / np.cosh(1.4 * dose)
    exact, misses = np.mean(weights * peak) - 1.5, []
    for errors in np.random.default_rng(0).normal(0, 0.5, (10, 1500)):
        curve = OffsetCurve.fit(dose[:, None], peak + errors, model=0 * dose, counts=np.ones(1500))
        misses.append(curve.bias(dose[:, None], weights, *AT_ZERO) - exact)
    assert abs(np.mean(misses)) < 0.3 * abs(exact)


def test_another_population_a_random_rule_and_a_scorecard_get_that_correction_too():
    y = X[:, 1] - 2 * np.abs(dose - X[:, 0]) + 0.3 * noise
    evaluator = PolicyEvaluator(random_state=0).fit(X, y, dose)
    other = X[X[:, 1] > -0.5]
    for rule in lambda X: X[:, 0], other[:, 0]:
        estimate = evaluator.evaluate(rule, X=other)
        assert abs(estimate.value - other[:, 1].mean()) < min(0.08, 1.96 * estimate.stderr)
        assert estimate.reliable

    jittered = evaluator.evaluate(Sampler(lambda X, rng: rng.normal(X[:, 0], 0.05)))
    exact = X[:, 1].mean() - 2 * 0.05 * np.sqrt(2 / np.pi)
    assert abs(jittered.value - exact) < min(0.08, 1.96 * jittered.stderr)

    evaluator.fit(X, np.column_stack([y, dose + noise]), dose)
    target = evaluator.scorecard(lambda X: X[:, 0]).table()["target"].iloc[0]
    assert target == pytest.approx(X[:, 1].mean(), abs=0.08)


def test_a_mix_is_corrected_at_each_dose_and_an_array_that_hides_its_rule_is_unreliable():
    def best(X):
        return np.sin(2 * X[:, 0]) + 0.5 * X[:, 0] * X[:, 1]

    y = -2 * np.abs(dose - best(X)) + 0.3 * noise
    evaluator = PolicyEvaluator(random_state=0).fit(X, y, dose)
    mix = evaluator.evaluate(Sampler(lambda X, rng: best(X) * rng.integers(2, size=len(X))))
    exact = -np.abs(best(X)).mean()
    assert np.mean(mix.weights * y) < exact - 0.15  # what the weights alone miss
    assert abs(mix.value - exact) < min(0.08, 1.96 * mix.stderr)

    other, hidden = np.random.default_rng(1).normal(size=(2, 400, 2))
    shown = evaluator.evaluate(best(other), X=other)
    assert shown.reliable and abs(shown.value) < 0.1
    assert "unknown_rule" in codes(evaluator.evaluate(best(other) + 0.4 * hidden[:, 0], X=other))
    assert "unknown_rule" not in codes(evaluator.evaluate(best, X=other))
    assert "unknown_rule" in codes(evaluator.evaluate(best(other[:3]), X=other[:3]))
    assert "own_curve" in codes(evaluator.evaluate(best(other)[0], X=other[:1]))
    assert evaluator.evaluate(np.zeros(400), X=other).reliable
    far = evaluator.evaluate({0.5: 0.985, 15.0: 0.015})
    assert abs(far.value - evaluator.evaluate(0.5).value) < 0.5  # the truth moves by about 0.4
    assert codes(far) == {"no_overlap"} and not far.reliable
    assert evaluator.evaluate({0.5: 0.995, dose.max() + 0.1: 0.005}).reliable
    with pytest.raises(ValueError, match=r"column 1 that is 1e\+19 standard deviations"):
        evaluator.evaluate(0.5, X=np.vstack([other, [0, -1e19]]))
    assert np.isfinite(evaluator.evaluate(np.where(X[:, 0] > 2, 1e9, 0)).stderr)


@pytest.mark.parametrize(
    "surface",
    [lambda u: -np.abs(u).sum(axis=1), lambda u: -1.5 * np.linalg.norm(u, axis=1)],
    ids=["a corner in each", "a cone"],
)
def test_a_dose_of_two_amounts_is_corrected_at_its_peak_and_not_beside_it(surface):
    def best(X):
        return 0.6 * np.sin(2 * X)

    doses = np.column_stack([dose, np.random.default_rng(3).normal(size=1500)])
    y = surface(doses - best(X)) + 0.3 * noise
    evaluator = PolicyEvaluator(random_state=0).fit(X, y, doses)
    peak = evaluator.evaluate(best)
    assert np.mean(peak.weights * y) < -0.3  # what the weights alone miss
    assert abs(peak.value) < min(0.15, 1.96 * peak.stderr)
    assert evaluator.evaluate(best(X[:600]), X=X[:600]).value == pytest.approx(0, abs=0.15)

    exact = surface(0.5 - best(X)).mean()
    beside = evaluator.evaluate([0.5, 0.5])
    assert abs(beside.value - exact) < min(0.12, 1.96 * beside.stderr)
    mix = Sampler(lambda X, rng: np.where(rng.random((len(X), 1)) < 0.5, best(X), 0.5))
    assert evaluator.evaluate(mix).value == pytest.approx(exact / 2, abs=0.12)


@pytest.mark.parametrize(
    "curve",
    [lambda u: -2 * np.abs(u), lambda u: 1.5 * (u > -0.1) - 1.5],
    ids=["on a corner", "beside a jump"],
)
def test_the_distribution_under_a_rule_is_not_blurred_by_the_doses_near_it(curve):
    best = np.sin(2 * X[:, 0])
    y = curve(dose - best) + 0.3 * noise
    estimate = PolicyEvaluator(random_state=0).fit(X, y, dose).evaluate(best)
    grid, lower, upper = estimate.distribution.band()
    exact = norm.cdf(grid, scale=0.3)
    blurred = estimate.weights @ (y[:, None] <= grid) / 1500
    assert np.all((lower <= exact) & (exact <= upper))
    assert np.abs(estimate.distribution.cdf(grid) - exact).max() < np.abs(blurred - exact).max() / 2


def test_a_distribution_at_a_peak_that_no_logged_dose_is_near_is_unreliable():
    doses = np.random.default_rng(3).normal(size=(1500, 4))
    y = -np.abs(doses).sum(axis=1) + 0.1 * noise
    estimate = PolicyEvaluator(random_state=0).fit(X, y, doses).evaluate(np.zeros(4))
    assert estimate.reliable and abs(estimate.value) < 0.1
    assert y.max() < 0  # so no distribution on the logged outcomes is right
    assert codes(estimate.distribution) == {"few_rows"}


def test_a_dose_right_at_a_jump_may_belong_to_either_side():
    evaluator = PolicyEvaluator(random_state=0).fit(X, 2.0 * (dose > 0.5) + 0.3 * noise, dose)
    mix = evaluator.evaluate({-1: 0.5, 0.5: 0.5})
    for estimate in evaluator.evaluate(0.5), evaluator.compare(0.5001, 0.4999), mix:
        assert "dose_at_jump" in codes(estimate) and not estimate.reliable
    assert evaluator.evaluate({0: 0.5, 1: 0.5}).reliable
    beyond = evaluator.evaluate(0.7)
    assert beyond.reliable and abs(beyond.value - 2) < 2.5 * beyond.stderr < 0.15


def test_a_smooth_curve_widens_no_interval():
    evaluator = PolicyEvaluator(random_state=0).fit(X, 2 * np.cos(2 * dose) + noise, dose)
    for policy in 0.0, 0.5 * X[:, 1]:
        estimate = evaluator.evaluate(policy)
        assert estimate.bias_allowance < estimate.sampling_error


def test_a_corner_in_the_dose_response_is_not_rounded_off():
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(X, 5 * np.abs(dose) + X[:, 1] + noise, dose)
    estimate = evaluator.evaluate(0.0)
    assert np.mean(estimate.weights * 5 * np.abs(dose)) > 0.25  # what the weights alone miss
    assert abs(estimate.value - X[:, 1].mean()) < min(0.15, 1.96 * estimate.stderr)
    assert "own_curve" not in codes(evaluator.evaluate(0.0, X=X[:1]))  # all rows share the curve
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
    evaluator.fit(X, dose**2 + noise, pd.DataFrame({"mg": dose}))
    with pytest.raises(ValueError, match=r"probabilities, give a dict of \{dose: probability\}"):
        evaluator.evaluate(pd.DataFrame({0.0: np.full(1500, 0.75), 1.0: 0.25}))
