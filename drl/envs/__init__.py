"""The paper's confounded Pendulum, CartPole and MNIST. Importing this registers them."""

import gymnasium

from drl.envs.confounding import Confounding
from drl.envs.environment import WORLDS, ConfoundedEnv
from drl.envs.simulator import Agent, ConfoundedLog, Episodes, Simulator
from drl.envs.worlds import CartPole, Digits, Pendulum, World

for _name in WORLDS:
    gymnasium.register(
        f"Confounded{_name}-v0",
        "drl.envs.environment:ConfoundedEnv",
        max_episode_steps=200,
        kwargs={"world": _name},
    )

__all__ = [
    "Agent",
    "CartPole",
    "ConfoundedEnv",
    "ConfoundedLog",
    "Confounding",
    "Digits",
    "Episodes",
    "Pendulum",
    "Simulator",
    "World",
]
