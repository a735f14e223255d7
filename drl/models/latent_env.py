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
    logged range. Episodes terminate where the model has learned endings, and are truncated
    after `horizon` steps.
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
        self._state, self._steps = self.network.draw_first(1, self._draws), 0
        self._confounder = self.network.draw_given_first(self._state, self._draws)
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
        state, u = self._state, self._confounder
        if self.expected and not (network.ends or network.belief_size):
            move = network.expect(state, coded, network.first_belief(state), self._draws)
        else:
            move = network.advance(state, coded, u, self._draws)
            if self.expected:
                move = move._replace(reward=network.do_reward(state, coded, u))
        ended, self._steps = not move.survival.item(), self._steps + 1
        self._state = state if ended else move.state
        seen = self._state[0].cpu().numpy().copy()
        return seen, move.reward.item(), ended, self._steps >= self.horizon, self._info()

    def _info(self) -> dict[str, Any]:
        features = self.network.decode(self._state, self._confounder)
        return {"observation": self.network.observations.restore(features)[0]}
