"""The simulators as Gymnasium environments."""

from __future__ import annotations

from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from drl.envs.confounding import Confounding
from drl.envs.drawing import SIZE
from drl.envs.simulator import Simulator, draw_squares
from drl.envs.worlds import CartPole, Digits, Pendulum
from drl.trajectories import Array

WORLDS = {"Pendulum": Pendulum, "CartPole": CartPole, "MNIST": Digits}


class ConfoundedEnv(gymnasium.Env):
    """One episode at a time of a confounded world. It never terminates.

    Each reset draws a new stratum. It is kept in `confounder`, and shows in no observation or
    `info`. `simulator` makes logs of the same world. Further `options` go to the world.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(
        self,
        world: str,
        observation: Literal["vector", "image"] | None = None,
        confounding: Confounding | None = None,
        flip: float = 0.2,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        physics = WORLDS[world](**options)
        observation = observation or ("vector" if physics.vector_bounds else "image")
        self.simulator = Simulator(physics, confounding or Confounding(), observation, flip)
        self.render_mode = render_mode
        self.action_space = physics.action_space()
        if observation == "image":
            self.observation_space = spaces.Box(0, 255, (SIZE, SIZE), np.uint8)
        else:
            bounds = np.array(physics.vector_bounds, np.float32)
            self.observation_space = spaces.Box(-bounds, bounds)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start an episode; `options={"spread": True}` starts anywhere, as the logs do."""
        super().reset(seed=seed)
        spread = bool(options and options.get("spread"))
        self.state = self.simulator.world.start(1, self.np_random, spread)
        self.confounder = int(self.simulator.confounding.draw_strata(1, self.np_random)[0])
        self._squares: list[bool] = []
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Act, and earn the original plus the extra reward (eq. 22)."""
        world, action = self.simulator.world, self.simulator.admit(action, 1)
        extra = self.simulator.confounding.draw_extra(
            world.is_strong(action), np.array([self.confounder]), self.np_random
        )
        reward = world.reward(self.state, action) + extra
        self.state = world.advance(self.state, action)
        return self._observe(), float(reward[0]), False, False, {}

    def render(self) -> Any:
        """The clean frame, as RGB."""
        if self.render_mode is None:
            return None
        return np.dstack([self.simulator.world.draw(self.state)[0] * np.uint8(255)] * 3)

    def _observe(self) -> Array:
        """The present state as the agent sees it. Squares are drawn for five frames at a time."""
        if not self._squares:
            self._squares = draw_squares(1, steps=5, rng=self.np_random)[0].tolist()
        seen = self.simulator.observe(self.state, np.array([self._squares.pop(0)]), self.np_random)
        return seen[0] * np.uint8(255) if seen.dtype == bool else seen[0]
