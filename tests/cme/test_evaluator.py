import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression

from cme import PolicyEvaluator
from cme.actions.targets import thin
from cme.kernels import Gaussian
from cme.nuisance import weights as weights_module
from evaluation.simulated.discrete import Rough, Smooth

world = Smooth(sharpness=0.5, seed=11)
log = world.draw(2000, 11)


@pytest.fixture(scope="module")
def evaluator():
    return PolicyEvaluator(random_state=0).fit(log.X, log.y, log.action)


def holds(estimate, truth):
    low, high = estimate.interval(0.99)
    return low <= truth <= high


def test_value_and_distribution_match_the_simulator(evaluator):
    estimate, outcomes = evaluator.evaluate(world.target), np.sort(world.outcomes(200_000))
    assert estimate.diagnostics.reliable
    assert holds(estimate, outcomes.mean()) and estimate.stderr < 0.09
    assert not holds(estimate, log.y.mean())
    distribution = estimate.distribution
    grid, lower, upper = distribution.band()
    truth = np.searchsorted(outcomes, grid) / len(outcomes)
    assert np.all((lower <= truth) & (truth <= upper)) and np.max(upper - lower) < 0.12
    np.testing.assert_allclose(
        distribution.quantile([0.1, 0.5, 0.9]), np.quantile(outcomes, [0.1, 0.5, 0.9]), atol=0.25
    )
    assert distribution.cvar(0.2) == pytest.approx(outcomes[:40_000].mean(), abs=0.25)
    assert distribution.cvar(0.2, "upper") == pytest.approx(outcomes[-40_000:].mean(), abs=0.25)
    assert distribution.sample(20_000).mean() == pytest.approx(estimate.value, abs=0.07)


def test_the_log_s_own_distribution_is_the_empirical_one(evaluator):
    own = evaluator.logged()
    assert own.value == pytest.approx(log.y.mean())
    assert own.stderr == pytest.approx(log.y.std(ddof=1) / 2000**0.5)
    points = np.linspace(-4, 5, 30)
    np.testing.assert_allclose(
        own.distribution.cdf(points), np.mean(log.y[:, None] <= points, axis=0), atol=1e-6
    )


def test_every_form_of_a_policy_gives_one_answer(evaluator):
    model = LogisticRegression().fit(log.X, world.target(log.X).argmax(axis=1))
    chosen, chances = model.predict(log.X), model.predict_proba(log.X)
    families = [
        [2, "2", 2.0, np.full(2000, 2), {2: 1.0}, lambda X: 2, np.eye(4)[[2] * 2000]],
        [chosen, model, model.predict, pd.Series(chosen), pd.get_dummies(chosen)],
        [chances, model.predict_proba, pd.DataFrame(chances).iloc[:, ::-1].rename(columns=str)],
    ]
    for forms in families:
        values = [e.value for e in evaluator.evaluate_many(dict(enumerate(forms))).values()]
        np.testing.assert_allclose(values, evaluator.evaluate(forms[0]).value, atol=1e-7)


def test_comparisons_are_paired(evaluator):
    estimate, lift = evaluator.evaluate(world.target), evaluator.compare(world.target)
    assert lift.value == pytest.approx(estimate.value - log.y.mean())
    assert lift.relative == pytest.approx(lift.value / abs(log.y.mean()))
    assert lift.verdict == "better" and lift.stderr < estimate.stderr
    assert (estimate - evaluator.logged()).stderr == pytest.approx(lift.stderr)
    for same in (evaluator.compare(1, 1), evaluator.compare(log.action)):
        assert (same.value, same.verdict) == (0, "no clear difference")
    assert evaluator.test(1, 1).pvalue == 1
    assert evaluator.test(world.target).pvalue < 0.01
    with pytest.raises(ValueError, match="no outcome distribution"):
        _ = lift.distribution


def test_another_population(evaluator):
    X = world.contexts(3000, np.random.default_rng(1)) + 0.4 * world.c
    truth = np.mean(np.sum(world.target(X) * world.means(X), axis=1))
    assert not holds(evaluator.evaluate(world.target), truth)
    for policy in (world.target, world.target(X)):
        estimate = evaluator.evaluate(policy, X=X)
        assert holds(estimate, truth) and estimate.diagnostics.reliable
        assert estimate.distribution.mean() == pytest.approx(truth, abs=0.2)
    far = evaluator.evaluate(world.target, X=X + 3).diagnostics
    assert not far.reliable and "no_overlap" in far.codes


def test_boosting_is_kept_only_where_it_helps(monkeypatch):
    rough = Rough(seed=3)
    draw = rough.draw(2000, 3)
    fitted = PolicyEvaluator(random_state=0, kernel=Gaussian()).fit(draw.X, draw.y, draw.action)
    exact = fitted.evaluate(rough.target)
    assert fitted.outcomes_.first.outcome.predictor.blend[1] > 0.5 and holds(
        exact, rough.value(n=100_000)
    )
    monkeypatch.setattr(weights_module, "REGRESSOR_CALLS", 1)
    assert fitted.evaluate(rough.target).value == pytest.approx(exact.value, abs=0.03)
    line = log.X[:, 0] + 0.1 * np.random.default_rng(0).normal(size=2000)
    assert (
        PolicyEvaluator(random_state=0)
        .fit(log.X, line, log.action)
        .outcomes_.first.outcome.predictor.regressor
        is None
    )


@given(st.integers(0, 999), st.integers(1, 3))
def test_thinning_keeps_the_expectation(seed, most):
    chances = np.tile(np.random.default_rng(seed).dirichlet(np.ones(6)), (1000, 1))
    thinned = thin(chances, most, (np.arange(1000) + 0.5) / 1000)
    assert np.count_nonzero(thinned, axis=1).max() <= most
    np.testing.assert_allclose(thinned.mean(axis=0), chances[0], atol=2e-3)


def test_a_wrong_outcome_model_is_corrected_by_the_weights():
    fitted = PolicyEvaluator(LinearRegression(), random_state=0).fit(log.X, log.y, log.action)
    assert holds(fitted.evaluate(world.target), world.value(n=100_000))


def test_propensities_undo_a_hidden_logger():
    hidden = Smooth(sharpness=0.3, hidden=1.2, seed=2)
    draw = hidden.draw(4000, 2)
    truth = hidden.value(lambda X: np.eye(4)[[3] * len(X)], 100_000)
    blind, told = (
        PolicyEvaluator("kernel", random_state=0).fit(draw.X, draw.y, draw.action, p).evaluate(3)
        for p in (None, draw.propensity)
    )
    assert holds(told, truth) and not holds(blind, truth)
    assert "propensities_disagree" in told.diagnostics.codes


def test_streaming_in_small_blocks_changes_nothing():
    whole, streamed = (
        PolicyEvaluator("kernel", random_state=0, memory_limit=limit)
        .fit(log.X, log.y, log.action)
        .evaluate(world.target)
        for limit in (None, "1MB")
    )
    assert (streamed.value, streamed.stderr) == pytest.approx((whole.value, whole.stderr))
    assert streamed.distribution.cdf(1) == pytest.approx(whole.distribution.cdf(1))


def test_intervals_cover():
    small, covered = Smooth(3, 2, sharpness=0.7, seed=4), []
    truth = small.value(n=200_000)
    for seed in range(40):
        draw = small.draw(300, seed)
        estimate = (
            PolicyEvaluator("kernel", random_state=seed)
            .fit(draw.X, draw.y, draw.action)
            .evaluate(small.target)
        )
        covered.append((estimate.value - truth) / estimate.stderr)
    assert np.mean(np.abs(covered) < 2) >= 0.875 and np.std(covered) > 0.6


def test_an_experiment_borrows_from_a_sound_log_and_not_from_a_biased_one():
    for hidden in (0.0, 2.0):
        own = Smooth(3, 2, sharpness=0.3, hidden=hidden, seed=1)
        a, b = own.draw(600, 1, randomized=True), own.draw(4000, 2)
        fitted = PolicyEvaluator("kernel", random_state=0).fit(
            np.vstack([a.X, b.X]), np.r_[a.y, b.y], np.r_[a.action, b.action],
            source=["trial"] * 600 + ["log"] * 4000, randomized="trial",
        )  # fmt: skip
        estimate = fitted.evaluate(1)
        checks = estimate.diagnostics
        assert holds(estimate, own.value(lambda X: np.eye(2)[[1] * len(X)], 100_000))
        assert ("experiment_disagrees" in checks.codes) == bool(hidden)
        assert (checks.sources.weight["log"] < 0.05) == bool(hidden)
        assert checks.sources.rows.to_dict() == {"log": 4000, "trial": 600}


def test_observational_sources_that_disagree_are_named():
    source = np.arange(2000) % 2
    fitted = PolicyEvaluator("kernel", random_state=0).fit(
        log.X, log.y + source, log.action, source=source
    )
    assert "sources_disagree" in fitted.evaluate(world.target).diagnostics.codes
