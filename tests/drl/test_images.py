import numpy as np
import pytest
import torch

from drl import DeconfoundingModel, Trajectories
from drl.envs import Pendulum, Simulator
from drl.models.state import code_size_for
from drl.models.surprises import Surprises
from drl.networks import Draws

SIMULATOR = Simulator(Pendulum(), observation="image")


@pytest.fixture(scope="module")
def swings():
    return SIMULATOR.log(1000, random_state=0)


@pytest.fixture(scope="module")
def fitted(swings):
    return DeconfoundingModel(1, hidden=32, effort=0.3, random_state=0).fit(swings.data)


def test_frames_are_denoised_and_a_second_one_shows_the_speed(fitted):
    log = SIMULATOR.log(100, random_state=1)
    data, clean = log.data, SIMULATOR.clean_frames(log)

    def errors(frames):
        return np.mean(((frames - 0.2) / 0.6 - clean) ** 2, (0, 2, 3)) / clean.var((0, 1)).mean()

    one, two = (fitted.predict_sequence(data.observations[:, :k], 5, data.actions) for k in (1, 2))
    assert errors(fitted.reconstruct(data)).mean() < 0.4
    assert errors(one).max() < 1.1  # a blur does no worse than the mean frame, and a guess would
    assert errors(two)[2] < 0.7 * errors(one)[2]
    assert two[:, :2] == pytest.approx(fitted.reconstruct(data)[:, :2], abs=1e-4)


def test_surprises_stay_on_a_ring_and_keep_their_age():
    """Codes jump along a ring, far at age 0 and a little at age 1."""
    draws = Draws(0)
    angle, age = 2 * torch.pi * draws.uniform(20_000), draws.integers(2, 20_000, 1).float()
    jump = (2 * draws.integers(2, 20_000) - 1) * torch.where(age[:, 0] > 0, 0.1, 0.5)
    start, end = (torch.stack([a.cos(), a.sin()], 1) for a in (angle, angle + jump))
    forecast, surprises = start * jump.cos()[:, None], Surprises()
    surprises.fit(forecast, age, end - forecast, draws)
    for stray in (1.0, 1.3):
        drawn = surprises.follow(stray * forecast, age, draws)
        assert (drawn.norm(dim=1) - 1).abs().max() < 0.1
    turned = torch.view_as_complex(drawn).div(torch.view_as_complex(start)).angle()
    assert (turned.abs() - jump.abs()).abs().mean() < 0.05
    assert turned.mean().abs() < 0.01


@pytest.mark.parametrize(("strong", "size"), [(0, 8), (13, 8), (14, 16), (30, 24)])
def test_richer_pictures_get_longer_codes(strong, size):
    spreads = torch.where(torch.arange(64) < strong, 3.0, 1.0)
    assert code_size_for(torch.stack([spreads, -spreads])) == size


@pytest.mark.filterwarnings("ignore::drl.AssumptionWarning")
def test_an_opening_of_vectors_is_filtered_as_a_log_is():
    data = Simulator(Pendulum()).log(60, random_state=0).data
    seen = data.observations.copy()
    seen[::2, 1, 2] = np.nan
    data = Trajectories(seen, data.actions, data.rewards)
    model = DeconfoundingModel(1, memory=True, hidden=4, effort=0.002, random_state=0).fit(data)
    path = model.predict_sequence(seen[:, :3], 4, data.actions)
    np.testing.assert_allclose(path[:, :3], seen[:, :3], atol=1e-4)


def test_a_few_observations_need_their_actions_and_room(fitted, swings):
    seen = swings.data.observations[:3, :3]
    for horizon, actions in ((5, None), (2, 1.0)):
        with pytest.raises(ValueError, match="With 3 observations a sequence"):
            fitted.predict_sequence(seen, horizon, actions)
