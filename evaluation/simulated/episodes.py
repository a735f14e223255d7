"""What the worlds with episodes share: drawing a log, and rolling a policy out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evaluation.simulated.discrete import draw_actions

Array = np.ndarray
# A function of the context that gives (n,) action numbers or (n, K) probabilities.
Rule = Callable[[pd.DataFrame], Any]


@dataclass(frozen=True)
class SimulatedEpisodes:
    """A long table, one row a step, sorted by episode. `state` is the world's whole state."""

    X: pd.DataFrame
    y: Array
    action: Array
    episode: Array
    step: Array
    terminal: Array
    propensity: Array
    state: Array

    def roles(self) -> dict[str, Array]:
        """The keyword arguments of a sequential `fit`, without the propensities."""
        return {role: getattr(self, role) for role in ("action", "episode", "step", "terminal")}

    def frame(self) -> pd.DataFrame:
        """The context, with action, episode, step, terminal, reward and propensity beside it."""
        return self.X.assign(**self.roles(), reward=self.y, propensity=self.propensity)


class Move(NamedTuple):
    state: Array
    reward: Array
    terminal: Array


class EpisodicWorld(ABC):
    """A simulator that advances a batch of episodes at once."""

    horizon: int
    n_actions: int

    @abstractmethod
    def start(self, n: int, rng: np.random.Generator) -> Array:
        """First states."""

    @abstractmethod
    def advance(self, state: Array, action: Array, rng: np.random.Generator) -> Move:
        """One step of each episode."""

    @abstractmethod
    def observe(self, state: Array) -> pd.DataFrame:
        """What the log shows of each state."""

    @abstractmethod
    def logging(self, state: Array) -> Array:
        """The logger's (n, K) probabilities. It sees the whole state."""

    def probabilities(self, policy: Rule | None, state: Array) -> Array:
        """A policy's (n, K) probabilities; by default, the logger's."""
        if policy is None:
            return self.logging(state)
        given = np.asarray(policy(self.observe(state)))
        return given if given.ndim == 2 else np.eye(self.n_actions)[given.astype(int)]

    def draw(self, n: int, seed: int, policy: Rule | None = None) -> SimulatedEpisodes:
        """`n` episodes of the logger, or of `policy`, cut off at the horizon."""
        rng = np.random.default_rng(seed)
        state, episode, steps = self.start(n, rng), np.arange(n), []
        for step in range(self.horizon):
            chances = self.probabilities(policy, state)
            action = draw_actions(chances, rng)
            move = self.advance(state, action, rng)
            steps.append(
                {
                    "y": move.reward,
                    "action": action,
                    "episode": episode,
                    "step": np.full(len(action), step),
                    "terminal": move.terminal,
                    "propensity": chances[np.arange(len(action)), action],
                    "state": state,
                }
            )
            state, episode = move.state[~move.terminal], episode[~move.terminal]
            if not len(episode):
                break
        columns = {name: np.concatenate([each[name] for each in steps]) for name in steps[0]}
        order = np.argsort(columns["episode"], kind="stable")
        columns = {name: values[order] for name, values in columns.items()}
        return SimulatedEpisodes(X=self.observe(columns["state"]), **columns)

    def returns(self, policy: Rule | None = None, n: int = 50_000, discount: float = 1.0) -> Array:
        """The returns of `n` fresh episodes."""
        log = self.draw(n, 2**31, policy)
        return np.bincount(log.episode, log.y * discount**log.step)

    def value(self, policy: Rule | None = None, discount: float = 1.0) -> float:
        """The true mean return; by default, the logger's."""
        return float(self.returns(policy, discount=discount).mean())

    @abstractmethod
    def best(self, X: pd.DataFrame) -> Array:
        """The actions of the best policy that does not look at the clock."""

    def noisy_best(self, noise: float) -> Rule:
        """The best policy, with a uniform action a share `noise` of the time."""
        return lambda X: (1 - noise) * np.eye(self.n_actions)[self.best(X)] + noise / self.n_actions

    def logger(self, X: pd.DataFrame) -> Array:
        """The logger's probabilities as a function of the log's columns, where they say it all."""
        raise NotImplementedError

    def toward_best(self, share: float) -> Rule:
        """The best policy a `share` of the time, and else the logger."""
        return lambda X: share * np.eye(self.n_actions)[self.best(X)] + (1 - share) * self.logger(X)
