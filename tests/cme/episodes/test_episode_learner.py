from pathlib import Path

import numpy as np
import pytest

import cme
from cme import SequentialEvaluator, SequentialLearner
from cme.errors import InputError
from cme.kernels import Gaussian
from evaluation.simulated.control import Boat
from evaluation.simulated.sepsis import ward

WORLD = ward()
LOG = WORLD.draw(1000, 0)


def learn(log=LOG, y=None, **parameters):
    learner = SequentialLearner(random_state=0, **parameters)
    return learner.fit(log.X, log.y if y is None else y, **log.roles())


def simulate(logger, reward, move, n=300, length=4):
    """Arguments of `fit`, for states that start uniform on (−1, 1)."""
    rng, rows = np.random.default_rng(0), []
    x = rng.uniform(-1, 1, n)
    for step in range(length):
        a = logger(x, rng.integers(2, size=n))
        rows.append((x, reward(x, a) + 0.2 * rng.normal(size=n), a, np.arange(n), np.full(n, step)))
        x = move(x, a, rng.uniform(-1, 1, n))
    return np.hstack(rows)


@pytest.fixture(scope="module")
def learner():
    return learn()


def test_it_closes_the_gap_and_knows_by_how_much(learner):
    gain = WORLD.value(learner.predict) - WORLD.value()
    assert gain > 0.9 * (WORLD.value(WORLD.best) - WORLD.value())
    assert learner.gain_.verdict == "better"
    assert abs(learner.gain_.value - gain) < 3 * learner.gain_.stderr
    first = LOG.X[LOG.step == 0]
    q = np.sum(learner.q_values(first) * learner.predict_proba(first), axis=1)
    assert q.mean() == pytest.approx(WORLD.value(learner.predict), abs=0.05)
    evaluator = SequentialEvaluator(random_state=0).fit(LOG.X, LOG.y, **LOG.roles())
    assert evaluator.evaluate(learner).value == evaluator.evaluate(learner.predict_proba).value


def test_lower_may_be_better(learner):
    costs = learn(y=-LOG.y, greater_is_better=False)
    assert np.array_equal(costs.predict(LOG.X), learner.predict(LOG.X))
    assert costs.gain_.verdict == "better" and costs.gain_.value < 0


def test_a_saved_policy_answers_alike(learner, tmp_path):
    learner.save(tmp_path / "policy")
    loaded, X = cme.load(tmp_path / "policy"), LOG.X[LOG.X.columns[::-1]]
    assert np.array_equal(loaded.predict_proba(X, 0.1), learner.predict_proba(LOG.X, 0.1))
    assert loaded.q_values(X).equals(learner.q_values(LOG.X))
    assert loaded.gain_.interval() == learner.gain_.interval()
    assert loaded.supported(X).all() and not loaded.supported(X.assign(health=50)).any()


@pytest.mark.parametrize(("horizon", "action"), [(1, 0), (4, 1)])
def test_it_pays_now_only_if_there_is_time_to_earn(horizon, action):
    table = simulate(lambda x, a: a, lambda x, a: x - 0.5 * a, lambda x, a, u: a + u / 2)
    learner = SequentialLearner(horizon, random_state=0).fit(*table)
    assert np.all(learner.predict(np.linspace(-0.9, 1.4, 20)) == action)


def test_it_keeps_to_supported_actions():
    table = simulate(lambda x, a: a * (x < 0), lambda x, a: 3 * a, lambda x, a, u: u)
    learner = SequentialLearner(random_state=0, caution=0).fit(*table)
    states = [-0.8, -0.1, 0.1, 0.8]
    assert learner.predict(states).tolist() == [1, 1, 0, 0]
    assert learner.q_values(states)[1].isna().tolist() == [False, False, True, True]
    assert learner.predict_proba(states, 100)[:, 1] == pytest.approx([0.5, 0.5, 0, 0], abs=0.02)


def test_it_does_not_wait_for_ever():
    """Action 1 ends the episode and pays 1. With time to spare, waiting is worth as much."""
    action = np.random.default_rng(0).integers(2, size=(200, 6))
    kept = np.cumsum(action, axis=1) - action == 0
    taken = action[kept]
    learner = SequentialLearner(30, random_state=0).fit(None, taken, taken, *kept.nonzero(), taken)
    assert learner.return_.value == pytest.approx(1, abs=0.01)


def test_noise_brings_no_gain():
    log = Boat(horizon=4).draw(300, 0)
    noise = np.random.default_rng(0).normal(size=len(log.y))
    assert learn(log, noise, caution=0).gain_.verdict == "no clear difference"


def test_what_cannot_be_learned_or_stored_is_refused(tmp_path):
    x, y, a, episode, step = simulate(lambda x, a: a, lambda x, a: a, lambda x, a, u: u, n=50)
    with pytest.raises(InputError, match="Round the doses"):
        SequentialLearner().fit(x, y, x + a, episode, step)
    learner = SequentialLearner(kernel=Gaussian(), random_state=0).fit(x, y, a, episode, step)
    assert learner.predict([0.0]) == 1
    with pytest.raises(InputError, match="holds logged rows"):
        learner.save(tmp_path / "policy")


def test_a_file_of_version_1_opens():
    """Three steps. Each pays the stock; buying costs 0.1, and adds 1 to it."""
    learner, empty = cme.load(Path(__file__).with_name("version1.policy")), {"stock": [0]}
    assert learner.predict(empty) == ["buy"]
    assert learner.gain_.value == pytest.approx(1.261, abs=1e-3)
    q = learner.q_values(empty).iloc[0].to_dict()
    assert q == pytest.approx({"buy": 2.7, "hold": 0.8}, abs=0.1)


def test_a_constant_reward_is_summed():
    log = Boat(horizon=3).draw(40, 0)
    assert learn(log, np.full(120, 0.1)).return_.value == pytest.approx(0.3)
