"""Episodes with continuous states: two coordinates that matter, among columns that do not."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
from scipy.ndimage import map_coordinates
from scipy.special import expit, softmax
from scipy.stats import ortho_group

from evaluation.simulated.episodes import Array, EpisodicWorld, Move

GRID_POINTS = 61
# The share of an irrelevant column that lasts from one step to the next.
PERSISTENCE = 0.8


class Control(EpisodicWorld):
    """The state's first two coordinates, z, move to `drift` plus Gaussian `jitter`. The best
    policy comes from value iteration on a grid that spans ±`reach`."""

    reach: Array
    jitter: Array
    reward_noise: float

    def __init__(self, irrelevant: int, horizon: int) -> None:
        self.irrelevant, self.horizon = irrelevant, horizon

    @abstractmethod
    def drift(self, z: Array, action: Array) -> Array: ...

    @abstractmethod
    def reward(self, z: Array, action: Array) -> Array: ...

    def hazard(self, z: Array) -> Array:
        return np.zeros(len(z))

    def confine(self, z: Array) -> Array:
        return np.clip(z, -self.reach, self.reach)

    def coordinates(self, X: pd.DataFrame) -> Array:
        """z, from the log's columns."""
        return X.to_numpy()[:, :2]

    def observe(self, state: Array) -> pd.DataFrame:
        return pd.DataFrame(state).add_prefix("x")

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((n, 2 + self.irrelevant))

    def advance(self, state: Array, action: Array, rng: np.random.Generator) -> Move:
        z, shocks = state[:, :2], rng.standard_normal(state.shape)
        following = PERSISTENCE * state + np.sqrt(1 - PERSISTENCE**2) * shocks
        following[:, :2] = self.confine(self.drift(z, action) + self.jitter * shocks[:, :2])
        reward = self.reward(z, action) + self.reward_noise * rng.standard_normal(len(z))
        return Move(following, reward, rng.random(len(z)) < self.hazard(z))

    def logging(self, state: Array) -> Array:
        return self.logger(self.observe(state))

    def best(self, X: pd.DataFrame) -> Array:
        z = self.coordinates(X)
        return np.argmax([self._interpolate(table, z) for table in self._q], axis=0)

    def _interpolate(self, table: Array, z: Array) -> Array:
        position = (self.confine(z) / self.reach + 1) * (GRID_POINTS - 1) / 2
        return map_coordinates(table.reshape(GRID_POINTS, -1), position.T, order=1, mode="nearest")

    @cached_property
    def _q(self) -> Array:
        """(K, grid) values with the whole horizon ahead."""
        z = np.array(list(product(np.linspace(-1, 1, GRID_POINTS), repeat=2))) * self.reach
        z, action = np.tile(z, (self.n_actions, 1)), np.repeat(range(self.n_actions), len(z))
        reward, centre, going = self.reward(z, action), self.drift(z, action), 1 - self.hazard(z)
        corners = np.array(list(product((-1, 1), repeat=2))) * self.jitter
        q = reward
        for _ in range(self.horizon - 1):
            values = q.reshape(self.n_actions, -1).max(axis=0)
            q = reward + going * np.mean(
                [self._interpolate(values, centre + c) for c in corners], 0
            )
        return q.reshape(self.n_actions, -1)


class TorquePendulum(Control):
    """Gymnasium's pendulum with three torques, steps of 0.1 s and a little noise. The logger is
    the best policy, with a uniform torque 60% of the time."""

    n_actions, reward_noise = 3, 0.0
    reach, jitter = np.array([np.pi, 8.0]), np.array([0.02, 0.2])

    def __init__(self, irrelevant: int = 3, horizon: int = 20) -> None:
        super().__init__(irrelevant, horizon)

    def start(self, n: int, rng: np.random.Generator) -> Array:
        state = super().start(n, rng)
        state[:, 0] = rng.uniform(-np.pi, np.pi, n)
        return state

    def confine(self, z: Array) -> Array:
        return np.column_stack([(z[:, 0] + np.pi) % (2 * np.pi) - np.pi, np.clip(z[:, 1], -8, 8)])

    def drift(self, z: Array, action: Array) -> Array:
        speed = z[:, 1] + 0.1 * (15 * np.sin(z[:, 0]) + 3 * 2 * (action - 1))
        return np.column_stack([z[:, 0] + 0.1 * speed, speed])

    def reward(self, z: Array, action: Array) -> Array:
        return -(z[:, 0] ** 2 + 0.1 * z[:, 1] ** 2 + 0.004 * (action - 1) ** 2)

    def observe(self, state: Array) -> pd.DataFrame:
        return super().observe(np.c_[np.cos(state[:, 0]), np.sin(state[:, 0]), state[:, 1:]])

    def coordinates(self, X: pd.DataFrame) -> Array:
        return np.column_stack([np.arctan2(X["x1"], X["x0"]), X["x2"]])

    def logger(self, X: pd.DataFrame) -> Array:
        return self.noisy_best(0.6)(X)


class Boat(Control):
    """A boat in a swirling current rows one of four ways, to stay near a fishing ground. The
    logger heads loosely for the harbour at the origin."""

    n_actions, reward_noise = 4, 0.5
    reach, jitter = np.array([4.0, 4.0]), np.array([0.3, 0.3])
    headings = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])

    def __init__(self, irrelevant: int = 6, horizon: int = 20) -> None:
        super().__init__(irrelevant, horizon)

    def drift(self, z: Array, action: Array) -> Array:
        return 0.85 * z + 0.4 * np.sin(1.5 * z[:, ::-1]) * [1, -1] + 0.4 * self.headings[action]

    def reward(self, z: Array, action: Array) -> Array:
        return 2 * np.exp(-np.sum((z - [0.8, 0.5]) ** 2, axis=1)) - 0.3 * (z[:, 0] < -0.5)

    def logger(self, X: pd.DataFrame) -> Array:
        return softmax(-0.5 * self.coordinates(X) @ self.headings.T, axis=1)


class IntensiveCare(Control):
    """50 columns and 25 actions: five levels of fluids, by five of a vasopressor.

    Volume and tone are spread over the first ten columns by a rotation. A patient earns more
    the nearer both are to normal, and may die when they are far. The logger treats loosely in the
    right direction, and gives too much fluid.
    """

    n_actions, reward_noise = 25, 0.3
    reach, jitter = np.array([5.0, 5.0]), np.array([0.35, 0.35])
    doses = np.array(list(product(np.linspace(-1, 1, 5), repeat=2)))

    def __init__(self, irrelevant: int = 48, horizon: int = 20) -> None:
        super().__init__(irrelevant, horizon)
        self.rotation, mixed = np.eye(2 + irrelevant), min(10, 2 + irrelevant)
        self.rotation[:mixed, :mixed] = ortho_group.rvs(mixed, random_state=0)

    def drift(self, z: Array, action: Array) -> Array:
        fluids, pressor = self.doses[action].T
        push = np.column_stack([0.6 * fluids, 0.9 * pressor * expit(1 + z[:, 0])])
        return 0.9 * z + 0.3 * np.sin(z[:, ::-1]) + push

    def reward(self, z: Array, action: Array) -> Array:
        return np.exp(-0.5 * np.sum(z**2, axis=1)) - 0.1 * self.doses[action, 1]

    def hazard(self, z: Array) -> Array:
        return 0.3 * expit(2 * (np.linalg.norm(z, axis=1) - 2.5))

    def observe(self, state: Array) -> pd.DataFrame:
        return super().observe(state @ self.rotation)

    def coordinates(self, X: pd.DataFrame) -> Array:
        return X.to_numpy() @ self.rotation[:2].T

    def logger(self, X: pd.DataFrame) -> Array:
        return softmax(([0.7, 0] - 0.7 * self.coordinates(X)) @ self.doses.T, axis=1)
