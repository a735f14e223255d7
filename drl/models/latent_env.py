"""A fitted model as a Gymnasium environment."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from drl.models.dynamics import Dynamics
from drl.networks import Draws
from drl.trajectories import Array


class LatentEnv(gymnasium.Env):
    """Observations are states z, started from logged ones; rewards follow eq. 8.

    An agent takes raw observations: give it `info["observation"]`. A discrete action is a position
    among the sorted logged labels, or a label that is text. A continuous one is clipped to the
    logged range. Episodes are truncated after `horizon` steps.
    """

    def __init__(self, network: Dynamics, horizon: int, expected: bool) -> None:
        self.network, self.horizon, self.expected = network, horizon, expected
        self.action_space = network.actions.space()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, network.starts.shape[1:])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Draw a first state, and a confounder from its prior."""
        super().reset(seed=seed)
        self._draws = Draws(self.np_random, self.network.starts.device)
        self._state, self._steps = self.network.draw_starts(1, self._draws), 0
        self._confounder = self.network.draw_confounder(1, self._draws)
        return self._state[0].cpu().numpy().copy(), self._info()

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Intervene with `action`."""
        network, coder = self.network, self.network.actions
        if coder.levels is None:
            coded = coder.clamp(coder(np.reshape(action, (1, *coder.shape))))
        elif isinstance(action, str):
            coded = coder([action])
        elif self.action_space.contains(action):
            coded = coder.centres[int(action)][None]
        else:
            raise ValueError(f"An action is a position in {coder.levels.tolist()}, not {action!r}.")
        if self.expected:
            reward = network.do_reward(self._state, coded)
        else:
            reward = network.draw_reward(self._state, coded, self._confounder, self._draws)
        self._state, self._steps = network.imagine(self._state, coded, self._draws), self._steps + 1
        state = self._state[0].cpu().numpy().copy()
        return state, reward.item(), False, self._steps >= self.horizon, self._info()

    def _info(self) -> dict[str, Any]:
        features = self.network.decode(self._state, self._confounder)
        return {"observation": self.network.observations.restore(features)[0]}
