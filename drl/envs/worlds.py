"""The physics of the three environments, for a batch of states at once."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from drl.envs import drawing
from drl.trajectories import Array


def wrap(angle: Array) -> Array:
    """Angles in radians, moved by whole turns to within ±π."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


class World(ABC):
    """Deterministic dynamics. A state is a row whose first entry is the angle from upright.

    Unless a world says otherwise, an action is a number within ±`limit`, and is strong (T₁) in
    the outer half of that range. `vector_bounds` holds the largest size of each entry of `vector`;
    it is None for a world that is seen only as images.
    """

    limit: float
    vector_bounds: tuple[float, ...] | None = None

    @abstractmethod
    def start(self, n: int, rng: np.random.Generator, spread: bool) -> Array:
        """(n, d): first states, which are the task's own, or `spread` over the state space."""

    @abstractmethod
    def advance(self, state: Array, action: Array) -> Array:
        """(n, d): the states that follow (n, d) states under (n,) actions."""

    @abstractmethod
    def reward(self, state: Array, action: Array) -> Array:
        """(n,): the task's original reward, to which the confounded one is added (eq. 22)."""

    @abstractmethod
    def draw(self, state: Array) -> Array:
        """(n, 28, 28): clean boolean frames."""

    def vector(self, state: Array) -> Array:
        """The state as an observation: the angle's cosine and sine, then the rest."""
        return np.column_stack([np.cos(state[:, 0]), np.sin(state[:, 0]), state[:, 1:]])

    def lean(self, state: Array) -> Array:
        """What state-dependent behaviour looks at: 1 when upright, −1 when upside down."""
        return np.cos(state[:, 0])

    def action_space(self) -> spaces.Space:
        """The Gymnasium space of one action."""
        return spaces.Box(-self.limit, self.limit, (1,), np.float32)

    def admit(self, action: Array) -> Array:
        """The actions as the world carries them out."""
        return np.clip(action, -self.limit, self.limit)

    def is_strong(self, action: Array) -> Array:
        """Whether each action is strong: in the paper's set T₁, and not in T₂."""
        return np.abs(action) >= self.limit / 2

    def random_action(self, strong: Array, rng: np.random.Generator) -> Array:
        """Actions drawn evenly from the strong ones where `strong`, and else from the weak."""
        size = (strong + rng.random(strong.shape)) * self.limit / 2
        return size * rng.choice([-1, 1], strong.shape)


class Pendulum(World):
    """Gymnasium's Pendulum-v1. A state is (angle, angular speed); an action is a torque."""

    limit = 2.0
    vector_bounds = (1, 1, 8)

    def start(self, n: int, rng: np.random.Generator, spread: bool) -> Array:
        return rng.uniform(-1, 1, (n, 2)) * [np.pi, 8 if spread else 1]

    def advance(self, state: Array, action: Array) -> Array:
        # Euler's method, with steps of 0.05 seconds.
        angle, speed = state.T
        speed = np.clip(speed + 0.05 * (15 * np.sin(angle) + 3 * action), -8, 8)
        return np.column_stack([wrap(angle + 0.05 * speed), speed])

    def reward(self, state: Array, action: Array) -> Array:
        return -(state[:, 0] ** 2 + 0.1 * state[:, 1] ** 2 + 0.001 * action**2)

    def draw(self, state: Array) -> Array:
        return drawing.pendulum(state[:, 0])


class CartPole(World):
    """Gymnasium's CartPole-v1 without termination; pushing right (1) is the strong action.

    A state is (angle, angular speed, position, speed). The pole may swing all the way round, the
    other three are clipped to their bounds, and a step within 12° of upright earns 1.
    """

    vector_bounds = (1, 1, 8, 2.4, 3)

    def start(self, n: int, rng: np.random.Generator, spread: bool) -> Array:
        return rng.uniform(-1, 1, (n, 4)) * ([np.pi, *self.vector_bounds[2:]] if spread else 0.05)

    def advance(self, state: Array, action: Array) -> Array:
        # Gravity is 9.8, the masses are 1 (cart) and 0.1 (pole), and the pole's half-length is 0.5.
        angle, spin, _, speed = state.T
        sin, cos = np.sin(angle), np.cos(angle)
        force = np.where(action == 1, 10, -10)
        push = (force + 0.05 * spin**2 * sin) / 1.1
        angular_acceleration = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        acceleration = push - 0.05 * angular_acceleration * cos / 1.1
        moved = state + 0.02 * np.column_stack([spin, angular_acceleration, speed, acceleration])
        bounds = np.array(self.vector_bounds[2:])
        return np.column_stack([wrap(moved[:, 0]), np.clip(moved[:, 1:], -bounds, bounds)])

    def reward(self, state: Array, action: Array) -> Array:
        return (np.abs(state[:, 0]) < np.radians(12)).astype(float)

    def draw(self, state: Array) -> Array:
        return drawing.cart_pole(state[:, 0], state[:, 2] / self.vector_bounds[3])

    def action_space(self) -> spaces.Space:
        return spaces.Discrete(2)

    def admit(self, action: Array) -> Array:
        if not np.isin(action, (0, 1)).all():
            raise ValueError("CartPole's actions are 0 (push left) and 1 (push right).")
        return action

    def is_strong(self, action: Array) -> Array:
        return action == 1

    def random_action(self, strong: Array, rng: np.random.Generator) -> Array:
        return strong.astype(np.int64)


class Digits(World):
    """A digit that each action turns by up to 45° (App. H.2). A state is (angle, which digit).

    Parameters
    ----------
    images : (n, 28, 28), optional
        Upright digits, light on dark. By default scikit-learn's 8 × 8 digits, enlarged.
    angle_weight
        The cost of each degree from upright, after the turn.
    """

    limit = 45.0

    def __init__(self, images: ArrayLike | None = None, angle_weight: float = 1.0) -> None:
        pixels = drawing.small_digits() if images is None else np.asarray(images)
        if pixels.shape[1:] != (drawing.SIZE, drawing.SIZE) or not len(pixels):
            raise ValueError(f"images must have shape (n, 28, 28), not {pixels.shape}.")
        self.images = pixels > pixels.max() / 2
        self.angle_weight = angle_weight

    def start(self, n: int, rng: np.random.Generator, spread: bool) -> Array:
        return np.column_stack([rng.uniform(-np.pi, np.pi, n), rng.choice(len(self.images), n)])

    def advance(self, state: Array, action: Array) -> Array:
        return np.column_stack([wrap(state[:, 0] + np.radians(action)), state[:, 1]])

    def reward(self, state: Array, action: Array) -> Array:
        return -self.angle_weight * np.degrees(np.abs(self.advance(state, action)[:, 0]))

    def draw(self, state: Array) -> Array:
        return drawing.rotated(self.images[state[:, 1].astype(int)], state[:, 0])
