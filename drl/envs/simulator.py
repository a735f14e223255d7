"""Many episodes at once: confounded logs, and an agent's true returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from drl.envs import drawing
from drl.envs.confounding import Confounding
from drl.envs.worlds import World
from drl.trajectories import Array, Trajectories

_FRAMES_AT_ONCE = 1024


class Agent(Protocol):
    """Anything that acts on a batch of observations, one step at a time."""

    def predict(self, observations: Array, state: Any = None) -> tuple[Array, Any]:
        """The actions, and the memory to pass back at the next step (None at the first)."""


@dataclass(frozen=True)
class ConfoundedLog:
    """A simulated log. Models get `data`; the rest is the truth, for scoring them."""

    data: Trajectories
    """The logged observations, actions and rewards."""
    confounder: Array
    """(n,): each sequence's stratum."""
    oracle_posterior: Array
    """(n, strata): p(u | actions), for one who knows the tables and the states."""
    states: Array
    """(n, T, d): the true states."""
    squares: Array
    """(n, T): which frames carry the square."""


@dataclass(frozen=True)
class Episodes:
    """An agent's episodes in the true environment."""

    returns: Array
    """(n,): total rewards, with the extra reward at its expectation over strata and noise."""
    strong_share: Array
    """(n,): the share of strong actions."""
    states: Array
    """(n, T, d): the states visited."""


@dataclass(frozen=True)
class Simulator:
    """A world under a confounder, seen as state vectors or as noisy 28 × 28 images."""

    world: World
    confounding: Confounding = field(default_factory=Confounding)
    observation: Literal["vector", "image"] = "vector"
    flip: float = 0.2

    def __post_init__(self) -> None:
        if self.observation not in ("vector", "image"):
            raise ValueError(f'observation must be "vector" or "image", not {self.observation!r}.')
        if self.observation == "vector" and self.world.vector_bounds is None:
            raise ValueError('This world has no state vector. Pass observation="image".')
        if not 0 <= self.flip < 0.5:
            raise ValueError(f"flip must be at least 0 and below 0.5, not {self.flip}.")

    def log(self, n: int, steps: int = 5, random_state: int | None = None) -> ConfoundedLog:
        """Record `n` sequences of the confounded behaviour, started all over the state space.

        One seed gives the same states, actions and rewards as vectors and as images.
        """
        if n < 1 or steps < 1:
            raise ValueError("n and steps must be at least 1.")
        rng, world, tables = np.random.default_rng(random_state), self.world, self.confounding
        strata = tables.draw_strata(n, rng)
        state = world.start(n, rng, spread=True)
        posterior = np.asarray(tables.prior)
        strong, record = None, []
        for _ in range(steps):
            chance = tables.chance_of_strong(world.lean(state), strong)
            strong = rng.random(n) < chance[np.arange(n), strata]
            posterior = posterior * np.where(strong[:, None], chance, 1 - chance)
            posterior /= posterior.sum(1, keepdims=True)
            action = world.random_action(strong, rng)
            reward = world.reward(state, action) + tables.draw_extra(strong, strata, rng)
            record.append((state, action, reward))
            state = world.advance(state, action)
        states, actions, rewards = (np.stack(part, 1) for part in zip(*record, strict=True))
        squares = draw_squares(n, steps, rng)
        seen = self.observe(states.reshape(n * steps, -1), squares.ravel(), rng)
        data = Trajectories(seen.reshape((n, steps, *seen.shape[1:])), actions, rewards)
        return ConfoundedLog(
            data=data, confounder=strata, oracle_posterior=posterior, states=states, squares=squares
        )

    def run(
        self,
        agent: Agent,
        n: int = 100,
        steps: int = 200,
        random_state: int | None = None,
        start: Array | None = None,
    ) -> Episodes:
        """Let `agent` play `n` episodes from the task's first states, or one from each `start`."""
        rng, world = np.random.default_rng(random_state), self.world
        state = world.start(n, rng, spread=False) if start is None else start
        squares = draw_squares(len(state), steps, rng)
        memory, record = None, []
        for square in squares.T:
            chosen, memory = agent.predict(self.observe(state, square, rng), memory)
            action = self.admit(chosen, len(state))
            strong = world.is_strong(action)
            reward = world.reward(state, action) + self.confounding.do_means[strong.astype(int)]
            record.append((reward, strong, state))
            state = world.advance(state, action)
        rewards, strengths, states = (np.stack(part, 1) for part in zip(*record, strict=True))
        return Episodes(returns=rewards.sum(1), strong_share=strengths.mean(1), states=states)

    def admit(self, actions: ArrayLike, n: int) -> Array:
        """(n,): checked actions, as the world carries them out."""
        flat = np.ravel(actions)
        if flat.shape != (n,) or not np.isfinite(flat).all():
            raise ValueError(f"Expected {n} finite actions, one an episode; got {actions!r}.")
        return self.world.admit(flat)

    def observe(self, states: Array, squares: Array, rng: np.random.Generator) -> Array:
        """What an agent sees of n states: vectors, or noisy frames in which `squares` says whether
        the corner is lit."""
        if self.observation == "vector":
            return self.world.vector(states).astype(np.float32)
        frames = np.empty((len(states), drawing.SIZE, drawing.SIZE), bool)
        for first in range(0, len(states), _FRAMES_AT_ONCE):
            rows = slice(first, first + _FRAMES_AT_ONCE)
            clean = self.world.draw(states[rows])
            frames[rows] = drawing.corrupt(clean, squares[rows], self.flip, rng)
        return frames

    def clean_frames(self, log: ConfoundedLog) -> Array:
        """(n, T, 28, 28): the log's frames with their squares, before the bit flips."""
        frames = np.stack([self.world.draw(states) for states in log.states.swapaxes(0, 1)], 1)
        frames[drawing.SQUARE] |= log.squares[..., None, None]
        return frames


def draw_squares(n: int, steps: int, rng: np.random.Generator) -> Array:
    """(n, steps): which frames carry the corner square. In every five steps, three in a row do,
    from a random start (sec. 4.2)."""
    block, step_in_block = np.divmod(np.arange(steps), 5)
    first_square = rng.integers(0, 3, (n, block[-1] + 1))[:, block]
    return (step_in_block >= first_square) & (step_in_block < first_square + 3)
