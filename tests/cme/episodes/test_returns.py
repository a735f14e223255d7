"""Returns against dynamic programming and closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from cme import SequentialEvaluator, SequentialLearner
from cme.compute.pooled import Pooled
from cme.designs.sequential import model, scoring
from cme.kernels import Delta
from evaluation.simulated.sepsis import ward

WORLD = ward()
LOG = WORLD.draw(1200, 0)


def fit(log=LOG, horizon=8, X=None, fitting=(), **parameters):
    evaluator = SequentialEvaluator(horizon, random_state=0, **parameters)
    return evaluator.fit(log.X if X is None else X, log.y, **log.roles(), **dict(fitting))


def assert_near(estimate, truth, stderr):
    assert abs(estimate.value - truth) < 3 * estimate.stderr < 3 * stderr
    assert estimate.diagnostics.reliable, estimate


@pytest.fixture(scope="module")
def evaluator():
    return fit()


@pytest.fixture(scope="module")
def best(evaluator):
    return evaluator.evaluate(WORLD.best)


def test_returns_match_dynamic_programming(evaluator, best):
    policies = {"uniform": WORLD.noisy_best(1.0), "nothing": lambda X: np.zeros(len(X), int)}
    for name, estimate in evaluator.evaluate_many(policies).items():
        assert_near(estimate, WORLD.value(policies[name]), 0.08)
    assert_near(best, WORLD.value(WORLD.best), 0.03)
    assert best.scores.shape == (1200,) and best.scores.mean() == pytest.approx(best.value)
    assert best.bounds == (-1, 1) and evaluator.memory_ == 0


def test_compare_is_against_the_logged_returns(evaluator):
    assert evaluator.logged().value == pytest.approx(LOG.y.sum() / 1200)
    gain = evaluator.compare(WORLD.best)
    assert_near(gain, WORLD.value(WORLD.best) - WORLD.value(), 0.04)
    assert gain.verdict == "better"
    assert evaluator.compare(1, 1).value == 0


def test_steps_and_distribution_match_rollouts(best):
    rollouts = WORLD.draw(8000, 1, WORLD.best)
    assert best.steps.going.to_numpy() == pytest.approx(np.bincount(rollouts.step) / 8000, abs=0.04)
    rewards = np.bincount(rollouts.step, rollouts.y) / 8000
    assert best.steps.reward.to_numpy() == pytest.approx(rewards, abs=0.03)
    assert best.steps.reward.sum() == pytest.approx(best.value)
    returns = np.bincount(rollouts.episode, rollouts.y)
    shares = [np.mean(returns <= value) for value in (-1, 0, 1)]
    assert best.distribution.cdf([-1, 0, 1]) == pytest.approx(shares, abs=0.03)
    assert set(best.distribution.sample(200)) <= {-1, 0, 1}


def test_a_pickle_keeps_the_answer_and_no_rows(best):
    stored = pickle.dumps(best)
    assert len(stored) < 10_000 and pickle.loads(stored).to_dict() == best.to_dict()


def test_discount_shorter_horizon_categories_and_gaps():
    X = LOG.X.assign(
        fever=LOG.X.fever.map({0: "no", 1: "yes"}),
        diabetic=LOG.X.diabetic.where(LOG.X.diabetic > 0),
    )
    estimate = fit(horizon=4, X=X, discount=0.7).evaluate(WORLD.best(LOG.X))
    assert_near(estimate, ward(horizon=4).value(lambda X: WORLD.best(X), 0.7), 0.02)


def test_rows_may_come_in_any_order(best):
    table = LOG.frame().sample(frac=1, random_state=0)
    roles = {role: table[role] for role in LOG.roles()}
    again = SequentialEvaluator(8, random_state=0).fit(table[LOG.X.columns], table.reward, **roles)
    assert again.evaluate(WORLD.best).scores == pytest.approx(best.scores)


def test_blocks_change_nothing(evaluator, best, monkeypatch):
    monkeypatch.setattr(scoring, "BLOCK_BYTES", 77_777)
    assert evaluator.evaluate(WORLD.best).scores == pytest.approx(best.scores, abs=1e-4)


def test_rows_beyond_those_held_are_scored_too(best, monkeypatch):
    monkeypatch.setattr(model, "HELD_NUMBERS", 253 * 2500)
    evaluator = fit()
    assert len(evaluator.model_.steps) == 2500 < len(LOG.y) / 2
    assert_near(evaluator.evaluate(WORLD.best), WORLD.value(WORLD.best), 1.3 * best.stderr)


def test_a_kernel_of_the_users():
    assert_near(fit(kernel=Delta()).evaluate(WORLD.best), WORLD.value(WORLD.best), 0.03)


def test_sample_weights_choose_the_population_whatever_their_scale():
    weights = LOG.X.diabetic.to_numpy()
    one, other = (fit(fitting={"sample_weight": k * weights}).evaluate(0) for k in (1, 1000))
    assert (one.value, one.stderr) == pytest.approx((other.value, other.stderr))
    diabetics = ward()
    diabetics.first = WORLD.first * WORLD.states.diabetic.to_numpy() / 0.3
    assert_near(one, diabetics.value(lambda X: np.zeros(len(X), int)), 0.1)


def test_cut_off_rows_do_not_over_count_endings():
    """Each step pays 1, and ends with chance 0.1 or, under action 1, 0.3. A third are cut off."""
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=(2000, 5))
    terminal = rng.random(action.shape) < 0.1 + 0.2 * action
    stops = terminal | (rng.random(action.shape) < 1 / 3)
    kept = np.cumsum(stops, axis=1) - stops == 0
    episode, step = np.nonzero(kept)
    ones = np.ones(len(step))
    evaluator = SequentialEvaluator(5, random_state=0)
    evaluator.fit(ones, ones, action[kept], episode, step, terminal[kept])
    assert_near(evaluator.evaluate(1), np.sum(0.7 ** np.arange(5)), 0.08)
    assert_near(evaluator.logged(), np.sum(0.8 ** np.arange(5)), 0.06)
    assert evaluator.evaluate(0).steps.going.to_numpy() == pytest.approx(
        0.9 ** np.arange(5), abs=0.04
    )


def test_an_action_is_not_lent_a_reward_that_it_never_earns():
    """Actions 0 and 2 pay 1 where x > 0. Action 1 pays nothing, and is never taken there."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=1200)
    action = np.where(x > 0, 2 * rng.integers(2, size=1200), rng.integers(3, size=1200))
    episode, step = np.indices((300, 4)).reshape(2, -1)
    table = x, (x > 0) * (action != 1), action, episode, step
    estimate = SequentialEvaluator(random_state=0).fit(*table).evaluate(1)
    assert estimate.value < 0.05 and not estimate.diagnostics.reliable


def test_given_propensities_undo_a_hidden_cause_of_actions():
    rng = np.random.default_rng(0)
    episode, step = np.indices((600, 3)).reshape(2, -1)
    mood = rng.integers(2, size=1800)
    chance = 0.2 + 0.6 * mood
    action = rng.random(1800) < chance
    table = np.zeros(1800), mood + action, action, episode, step
    evaluator = SequentialEvaluator(random_state=0)
    assert evaluator.fit(*table).evaluate(True).value > 5.2
    evaluator.fit(*table, propensity=np.where(action, chance, 1 - chance))
    assert_near(evaluator.evaluate(True), 4.5, 0.15)


def test_doses_in_a_linear_system():
    """x′ = x / 2 + dose + noise, and the reward is x. The policy makes x′ = 0.5 + noise."""
    rng, x, rows = np.random.default_rng(0), np.random.default_rng(1).normal(size=500), []
    for step in range(4):
        dose = -0.3 * x + rng.normal(size=500)
        rows.append(pd.DataFrame({"x": x, "dose": dose, "episode": range(500), "step": step}))
        x = x / 2 + dose + 0.5 * rng.normal(size=500)
    table = pd.concat(rows, ignore_index=True)
    evaluator = SequentialEvaluator(random_state=0)
    evaluator.fit(table[["x"]], table.x, table.dose, table.episode, table.step)
    estimate = evaluator.evaluate(lambda X: 0.5 - X.x / 2)
    assert_near(estimate, 1.5, 0.1)
    levels = [0.1, 0.5, 0.9]
    truth = norm.ppf(levels, 1.5, 1.75**0.5)
    assert estimate.distribution.quantile(levels) == pytest.approx(truth, abs=0.25)
    far = evaluator.evaluate(6.0)
    assert "no_overlap" in far.diagnostics.codes and far.steps.unsupported_share[0] > 0.9
    assert far.bounds[0] <= far.interval()[0] <= far.value <= far.interval()[1] <= far.bounds[1]


def test_the_pooled_solve_is_the_joint_ridge():
    rng = np.random.default_rng(0)
    phi, y, cell = rng.normal(size=(30, 4)), rng.normal(size=30), rng.integers(3, size=30)
    penalties, own = rng.uniform(0.01, 3, (2, 4)), [phi * (cell == c)[:, None] for c in range(3)]
    joint = np.hstack([phi, *own])
    inverse = np.linalg.inv(joint.T @ joint + np.diag([*penalties[0], *np.tile(penalties[1], 3)]))
    pooled = Pooled.factor(np.array([part.T @ part for part in own]), penalties)
    theta = pooled.solve(np.array([part.T @ y for part in own]))
    assert np.sum(phi * theta[cell], axis=1) == pytest.approx(joint @ inverse @ joint.T @ y)
    leverage = np.einsum("ni,nij,nj->n", phi, pooled.covariance()[cell], phi)
    assert leverage == pytest.approx(np.diagonal(joint @ inverse @ joint.T))


def test_a_whole_number_that_is_a_confounding_code_is_adjusted_for():
    rng, n = np.random.default_rng(0), 4000
    store = rng.integers(250, size=n // 2).repeat(2)
    appeal = rng.normal(size=250)[store]
    X = pd.DataFrame({"store": 1000 + 7 * store, "x": rng.normal(size=n)})
    action = 1 * (appeal + rng.logistic(size=n) > 0)
    y = appeal + X.x + 0.5 * action + rng.normal(size=n)
    roles = {"action": action, "episode": np.arange(n) // 2, "step": np.arange(n) % 2}
    evaluator = SequentialEvaluator(2, random_state=0).fit(X, y, **roles)
    assert_near(evaluator.compare(1, 0), 1, 0.12)
    assert not evaluator.history_

    learner = SequentialLearner(2, random_state=0).fit(X, y, **roles)
    assert_near(learner.gain_, np.mean(learner.predict(X) - action), 0.12)
    assert "LevelTable" not in str(pickle.dumps(learner.q_))
