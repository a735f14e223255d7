import pytest
import torch

from drl import DeconfoundingModel
from drl.envs import Confounding, Pendulum, Simulator

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def simulator():
    """A strong torque is worth +8, and the log shows about −2."""
    tables = Confounding(
        prior=(0.6, 0.4),
        strong=(0.2, 0.8),
        good_if_strong=(1, 0.4),
        good_if_weak=(0.75, 0.1),
        good=0,
        bad=-30,
        noise=1,
    )
    return Simulator(Pendulum(), tables)


@pytest.fixture(scope="session")
def model(simulator):
    data = simulator.log(5000, random_state=21).data
    return DeconfoundingModel(2, effort=0.4, random_state=0).fit(data)


@pytest.fixture(scope="session")
def held(simulator):
    return simulator.log(2000, random_state=22)
