from types import SimpleNamespace

import numpy as np
import pytest

from evaluation.episode_arrays import from_d3rlpy, from_minari
from evaluation.episode_baselines import EpisodeBaselines
from evaluation.simulated import control
from evaluation.simulated.control import Boat, IntensiveCare, TorquePendulum
from evaluation.simulated.sepsis import ward


@pytest.mark.parametrize("discount", [1.0, 0.8])
def test_dynamic_programming_agrees_with_rollouts(discount):
    world = ward()
    for policy in (None, world.best, world.noisy_best(1.0)):
        returns = world.returns(policy, n=4000, discount=discount)
        assert world.value(policy, discount) == pytest.approx(returns.mean(), abs=0.045)
    assert world.value(world.best) > world.value() > world.value(world.noisy_best(1.0))


def test_hiding_diabetes_changes_only_what_the_log_shows():
    seen, hidden = ward().draw(50, 0), ward(hidden=True).draw(50, 0)
    assert hidden.frame().equals(seen.frame().drop(columns="diabetic"))
    assert np.array_equal(ward().diabetic(hidden.state), seen.X["diabetic"])
    assert np.array_equal(seen.terminal, seen.y != 0)


@pytest.mark.parametrize("kind", [TorquePendulum, Boat, IntensiveCare])
def test_the_best_policy_beats_the_logger(kind, monkeypatch):
    monkeypatch.setattr(control, "GRID_POINTS", 21)
    world = kind(horizon=10)
    assert world.returns(world.best, 100).mean() > world.returns(None, 100).mean() + 1


def test_importance_sampling_by_hand():
    """Two steps; only the first episode follows the policy at both, and the second at one."""
    action, y = np.array([1, 1, 1, 0, 0, 1, 0]), np.arange(1.0, 8)
    episode, step = [0, 0, 1, 1, 2, 2, 3], [0, 1, 0, 1, 0, 1, 0]
    rivals = EpisodeBaselines(y, y, action, episode, step, y == 7, discount=0.5)
    always, half = np.tile([0.0, 1.0], (7, 1)), np.full(7, 0.5)
    assert rivals.importance_sampling(always, half, False) == (2 * 1 + 2 * 3 + 0.5 * 4 * 2) / 4
    assert rivals.importance_sampling(always, half) == (1 + 3) / 2 + 0.5 * 2


def test_fitted_q_and_cloning_find_the_truth():
    world = ward(horizon=3)
    log = world.draw(1500, 0)
    rivals = EpisodeBaselines(log.X, log.y, **log.roles())
    value = rivals.fitted_q(world.probabilities(world.best, log.state))
    assert value == pytest.approx(world.value(world.best), abs=0.15)
    assert np.mean(rivals.cloning().predict(log.X.to_numpy()) == world.best(log.X)) > 0.95


def test_minari_episodes_become_rows():
    first = SimpleNamespace(
        observations={"place": np.arange(6).reshape(3, 2), "parts": (np.arange(3),)},
        actions=np.array([1, 0]),
        rewards=np.array([0.5, 1.5]),
        terminations=np.array([False, True]),
    )
    table = from_minari([first, vars(first) | {"terminations": [False, False]}])
    assert table.to_dict("list") == {
        "observation_place_0": [0, 2, 0, 2],
        "observation_place_1": [1, 3, 1, 3],
        "observation_parts_0": [0, 1, 0, 1],
        "action": [1, 0, 1, 0],
        "reward": [0.5, 1.5, 0.5, 1.5],
        "terminal": [False, True, False, False],
        "episode": [0, 0, 1, 1],
        "step": [0, 1, 0, 1],
    }
    with pytest.raises(ValueError, match="Episode 0 has 2 rewards, but observation for 1 steps"):
        from_minari([vars(first) | {"observations": np.zeros(2)}])


def test_d3rlpy_episodes_and_flat_arrays_agree():
    arrays = {
        "observations": np.arange(10.0).reshape(5, 2),
        "actions": np.arange(5)[:, None],
        "rewards": np.ones((5, 1)),
    }
    episodes = [
        SimpleNamespace(**{k: v[rows] for k, v in arrays.items()}, terminated=ended)
        for rows, ended in [(slice(0, 2), False), (slice(2, 5), True)]
    ]
    table = from_d3rlpy(SimpleNamespace(episodes=episodes))
    assert table.equals(from_d3rlpy(arrays | {"terminals": np.eye(5)[4], "timeouts": np.eye(5)[1]}))
    assert table.step.tolist() == [0, 1, 0, 1, 2] and table.terminal.tolist() == [0, 0, 0, 0, 1]
