import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drl import ActorCritic, DeconfoundingModel, Trajectories
from drl.agent.training import lambda_returns

QUICK = {"n_iterations": 40, "n_rollouts": 64, "horizon": 4, "random_state": 0}


@given(st.integers(1, 6), st.floats(0, 0.99), st.floats(0, 1))
def test_lambda_returns_average_the_n_step_returns(steps, discount, decay):
    rewards, values = np.random.default_rng(steps).normal(size=(2, steps))
    n_step = np.cumsum(discount ** np.arange(steps) * rewards)
    n_step += discount ** np.arange(1, steps + 1) * values
    weights = decay ** np.arange(steps) * np.append(np.full(steps - 1, 1 - decay), 1)
    found = lambda_returns(
        torch.tensor(rewards), torch.tensor(values), discount=discount, decay=decay
    )
    assert found[0].item() == pytest.approx(weights @ n_step)


def test_the_deconfounding_agent_wins_in_the_true_environment(simulator, model, vanilla):
    ours, theirs = (
        simulator.run(ActorCritic(**QUICK).fit(world), 50, 20, random_state=0)
        for world in (model, vanilla)
    )
    assert ours.strong_share.mean() > 0.8 > 0.3 > theirs.strong_share.mean()
    assert ours.returns.mean() > theirs.returns.mean() + 20


@pytest.fixture(scope="module")
def savings():
    """Saving (1) costs 1 now and pays 3 at the next step."""
    saved = np.random.default_rng(0).integers(0, 2, (400, 5))
    data = Trajectories(saved[:, :-1], saved[:, 1:], 3 * saved[:, :-1] - saved[:, 1:])
    model = DeconfoundingModel(1, memory=False, hidden=16, effort=0.4, random_state=0).fit(data)
    path = model.predict_sequence(data.observations[:, 0], 4, data.actions)
    assert np.abs(path - data.observations).max() < 0.1
    return model


@pytest.mark.parametrize(
    ("options", "best"),
    [
        ({}, 1),
        ({"discount": 0.0}, 0),
        ({"greater_is_better": False}, 0),
        ({"replay": 500, "trace_decay": 0.0, "architecture": "paper", "n_iterations": 20}, 1),
    ],
)
def test_it_weighs_a_later_reward_by_its_discount(savings, options, best):
    agent = ActorCritic(**QUICK | {"hidden": 16} | options).fit(savings)
    assert agent.predict([[0], [1]])[0].tolist() == [best, best]


def test_acting_on_states_equals_acting_on_observations(log, model, vanilla):
    agent = ActorCritic(**QUICK | {"n_iterations": 3}).fit(vanilla)

    class Wrapped:
        predict = agent.predict

    assert agent.latent_policy(model) is not None
    direct, decoded = (model.rollout(log.data[:50], a, random_state=0) for a in (agent, Wrapped()))
    assert np.mean(direct.actions == decoded.actions) > 0.99


def test_bad_use(log, model, savings):
    agent = ActorCritic(n_iterations=1).fit(savings)
    assert agent.latent_policy(model) is None
    with pytest.raises(ValueError, match=r"observation\[None\]"):
        agent.predict([0])
    with pytest.raises(ValueError, match="this same batch"):
        agent.predict([[0]], agent.predict([[0], [1]])[1])
    with pytest.raises(TypeError, match="fitted model"):
        ActorCritic().fit(log.data)
    with pytest.raises(ValueError, match="discount"):
        ActorCritic(discount=1.0).fit(model)
