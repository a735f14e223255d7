import pytest
import torch

from drl import DeconfoundingModel
from drl.envs import Confounding, Pendulum, Simulator

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def simulator():
    """A strong torque is worth +8, and the log shows about −2."""
    tables = Confounding((0.6, 0.4), (0.2, 0.8), (1, 0.4), (0.75, 0.1), 0, -30, 1)
    return Simulator(Pendulum(), tables)


@pytest.fixture(scope="session")
def model(simulator):
    data = simulator.log(5000, random_state=21).data
    return DeconfoundingModel(2, effort=0.4, random_state=0).fit(data)


@pytest.fixture(scope="session")
def held(simulator):
    return simulator.log(2000, random_state=22)
