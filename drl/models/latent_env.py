"""A fitted model as a Gymnasium environment."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from torch import Tensor

from drl.draws import Draws
from drl.models.dynamics import Dynamics, Transition
from drl.trajectories import Array


class LatentEnv(gymnasium.Env):
    """Its observations are the model's states z, and it pays the do-reward (eq. 8).

    An agent takes raw observations: give it `info["observation"]`. A discrete action is a position
    among the sorted logged labels, or a label that is text. A continuous one is clipped to the
    logged range. Episodes start from logged states, terminate where the model has learned endings,
    and are truncated after `horizon` steps. With `expected`, a reward is its mean and not a draw.
    """

    def __init__(self, network: Dynamics, *, horizon: int, expected: bool) -> None:
        self.network = network
        self.horizon = horizon
        self.expected = expected
        self.action_space = network.actions.space()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, network.starts.shape[1:])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Draw a first state, and a confounder for the episode."""
        super().reset(seed=seed)
        self._draws = Draws(self.np_random, self.network.device)
        self._steps = 0
        self._state = self.network.draw_first_states(1, self._draws)
        self._confounder = self.network.draw_first_confounder(self._state, self._draws)
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Intervene with `action`. Gives the state, reward, terminated, truncated and info."""
        encoded = self._encode(action)
        transition = self._transition(encoded)
        terminated = not transition.survival.item()
        if not terminated:
            self._state = transition.state
            self._confounder = self.network.next_confounder(self._confounder, encoded, self._draws)
        self._steps += 1
        truncated = self._steps >= self.horizon
        return self._observation(), transition.reward.item(), terminated, truncated, self._info()

    def _encode(self, action: Any) -> Tensor:
        """(1, action size): the user's action as the model takes it."""
        coder = self.network.actions
        if coder.levels is None:
            return coder.clamp(coder(np.reshape(action, (1, *coder.shape))))
        if isinstance(action, str):
            return coder([action])
        if self.action_space.contains(action):
            return coder.centres[int(action)][None]
        raise ValueError(f"An action is a position in {coder.levels.tolist()}, not {action!r}.")

    def _transition(self, action: Tensor) -> Transition:
        """What follows an encoded action in the present state."""
        network, state, confounder = self.network, self._state, self._confounder
        if self.expected and not (network.ends or network.belief_size):
            return network.expected_step(state, action, network.first_belief(state), self._draws)
        drawn = network.draw_step(state, action, confounder, self._draws)
        if self.expected:
            return drawn._replace(reward=network.do_reward(state, action, confounder))
        return drawn

    def _observation(self) -> Array:
        return self._state[0].cpu().numpy().copy()

    def _info(self) -> dict[str, Any]:
        """Holds the raw observation that the present state stands for."""
        features = self.network.decode(self._state, self._confounder)
        return {"observation": self.network.observations.restore(features)[0]}
