"""Small fits that several test files share."""

import numpy as np
import pytest
import torch

from drl import DeconfoundingModel, PaperModel, Trajectories
from drl.envs import Confounding, Pendulum, Simulator

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def simulator():
    """The paper's Pendulum with a quieter reward, so that a small log suffices.

    A strong torque is worth +2.7, and the log shows −1.4.
    """
    tables = Confounding(
        prior=(0.7, 0.3),
        strong=(0.2, 0.8),
        good_if_strong=(1, 0.3),
        good_if_weak=(0.8, 0.2),
        good=0,
        bad=-16,
        noise=0.5,
    )
    return Simulator(Pendulum(), tables)


@pytest.fixture(scope="session")
def log(simulator):
    return simulator.log(4000, random_state=11)


@pytest.fixture(scope="session")
def model(log):
    return DeconfoundingModel(2, effort=0.3, random_state=0).fit(log.data)


@pytest.fixture(scope="session")
def vanilla(log, model):
    return DeconfoundingModel(1, effort=0.2, random_state=0).fit(log.data, state_from=model)


@pytest.fixture(scope="session")
def ragged():
    """Text actions and unequal lengths, with NaN for padding. "b" is worth +1."""
    rng = np.random.default_rng(0)
    lengths, u = rng.integers(1, 16, 300), rng.random((300, 1)) < 0.5
    taken = rng.random((300, 15)) < np.where(u, 0.85, 0.15)
    x = rng.normal(size=(300, 15, 2))
    rewards = taken - 3.0 * u + 0.3 * rng.normal(size=taken.shape)
    padding = np.arange(15) >= lengths[:, None]
    x[padding], rewards[padding] = np.nan, np.nan
    return Trajectories(x, np.where(taken, "b", "a"), rewards, lengths)


@pytest.fixture(scope="session")
def images():
    return Simulator(Pendulum(), observation="image").log(60, random_state=0).data


@pytest.fixture(scope="session")
def two_doses():
    rng = np.random.default_rng(0)
    return Trajectories(*(rng.normal(size=(60, 3, *last)) for last in ((), (2,), ())))


@pytest.fixture(
    scope="session",
    params=[
        (kind, data) for kind in ("staged", "paper") for data in ("ragged", "images", "two_doses")
    ],
    ids="-".join,
)
def any_fit(request):
    """Each model, barely trained, with each kind of log."""
    kind, name = request.param
    data = request.getfixturevalue(name)
    if kind == "paper":
        return PaperModel(hidden=8, n_samples=4, max_steps=3, random_state=0).fit(data), data
    return DeconfoundingModel(2, hidden=8, effort=0.005, random_state=0).fit(data), data
