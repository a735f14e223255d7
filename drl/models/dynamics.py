"""What agents and rollouts need of a model, on tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from drl.models.inputs.layout import Layout
from drl.models.inputs.observations import ActionCoder, ObservationCoder
from drl.models.inputs.steps import CodedLog, Ragged
from drl.networks import Draws
from drl.trajectories import Trajectories

_STARTS = 20_000  # enough to cover the log's states, and small in a file


class Batch(NamedTuple):
    """Coded sequences, each padded to (n, T, ...)."""

    features: Tensor
    actions: Tensor
    rewards: Tensor
    mask: Tensor

    @classmethod
    def of(cls, steps: CodedLog) -> Batch:
        """Pad these steps."""
        features, actions, rewards = map(
            steps.index.pad, (steps.features, steps.actions, steps.rewards)
        )
        return cls(features, actions, rewards, steps.index.mask)


class Transition(NamedTuple):
    """What followed an action in each of a batch of episodes."""

    reward: Tensor
    survival: Tensor
    """The chance that the episode goes on: 0 or 1 where its ending was drawn."""
    state: Tensor
    """The next state, if it does."""


class Guidance(NamedTuple):
    """Each (n, cells)."""

    log_chances: Tensor
    """Of the logging behaviour; zeros where a model does not tell."""
    unsupported: Tensor
    """Where the log all but never shows the action, so that what follows it is a guess."""


class Dynamics(nn.Module, ABC):
    """The graph of figure 1(b). Leading axes are free unless a method names them.

    A *belief* is p(u | the episode so far). It has no columns where that is always the prior.
    """

    starts: Tensor
    """Some logged states, from which imagined episodes begin."""
    ends = False
    """Whether episodes can end."""
    belief_size = 0

    def __init__(self, layout: Layout, components: int | None) -> None:
        super().__init__()
        self.layout = layout
        self.observations, self.actions = ObservationCoder(layout, components), ActionCoder(layout)
        self.register_buffer("starts", torch.zeros(0))

    @property
    def branches(self) -> bool:
        """Whether the expected observation is a mean over drawn paths, and not the mean path's."""
        return False

    def code(self, data: Trajectories) -> CodedLog:
        """A log as tensors."""
        seen, earlier = self.layout.observations(data), None
        if not self.layout.images and np.isnan(seen).any():
            earlier = pd.DataFrame(seen).groupby(data.owner).ffill().to_numpy()
        rewards, ended, lengths = (
            torch.as_tensor(values, device=self.starts.device)
            for values in (data.rows.rewards, data.ended, data.lengths)
        )
        features = self.observations(seen, earlier)
        return CodedLog(features, self.actions(data.rows.actions), rewards, ended, Ragged(lengths))

    def keep_starts(self, states: Tensor, draws: Draws) -> Tensor:
        """Remember a sample of these logged states, (n, size), and say which."""
        kept = draws.integers(len(states), min(len(states), _STARTS))
        self.starts = states[kept]
        return kept

    def draw_starts(self, n: int, draws: Draws) -> tuple[Tensor, Tensor]:
        """`n` of the remembered states, and the belief in each."""
        states = self.starts[draws.integers(len(self.starts), n)]
        return states, self.first_belief(states)

    def draw_first(self, n: int, draws: Draws) -> Tensor:
        """`n` states that an episode may open with."""
        return self.draw_starts(n, draws)[0]

    def draw_given_first(self, state: Tensor, draws: Draws) -> Tensor:
        """(n, ·): u for episodes that open with these states."""
        belief = self.first_belief(state) if self.belief_size else None
        return self.draw_confounder(len(state), draws, belief)

    def first_belief(self, state: Tensor) -> Tensor:
        """(n, belief_size): in episodes that open with these states."""
        return state[:, :0]

    def beliefs(self, steps: CodedLog) -> Tensor:
        """(rows, belief_size): before each logged action."""
        return steps.features[:, :0]

    def update(self, belief: Tensor, state: Tensor, action: Tensor, following: Tensor) -> Tensor:
        """The belief after an intervention, which is itself no evidence, led to `following`."""
        return belief

    def expect(self, state: Tensor, action: Tensor, belief: Tensor, draws: Draws) -> Transition:
        """Draw the next state, and give the reward and the survival at their means."""
        reward = self.do_reward(state, action)
        return Transition(reward, torch.ones_like(reward), self.imagine(state, action, draws))

    def view(self, state: Tensor, belief: Tensor) -> Tensor:
        """What an agent's networks take."""
        return state

    def uncertainty(self) -> float:
        """How closely the log pins a mean return down; 0 where a model does not tell."""
        return 0.0

    def value_bounds(self, discount: float) -> tuple[float, float]:
        """The least and the greatest discounted return that the logged rewards allow."""
        return -np.inf, np.inf

    def guidance(self, state: Tensor, belief: Tensor) -> Guidance:
        """What the log says of each action cell in these states."""
        shape = len(state), self.actions.n_cells
        return Guidance(state.new_zeros(shape), state.new_zeros(shape, dtype=torch.bool))

    def shares_states(self, other: Dynamics) -> bool:
        """Whether a state, and a coded action, mean the same in `other`."""
        if self.layout != other.layout:
            return False
        mine, theirs = self.state_weights(), other.state_weights()
        return len(mine) == len(theirs) and all(map(torch.equal, mine, theirs))

    def state_weights(self) -> list[Tensor]:
        """The weights that decide what a state means."""
        return [tensor.cpu() for tensor in self.state_dict().values()]

    @abstractmethod
    def infer(self, steps: CodedLog) -> Tensor:
        """(rows, size): the states of logged sequences."""

    @abstractmethod
    def posterior(self, steps: CodedLog) -> Tensor:
        """(n, ·): the parameters of each sequence's q(u)."""

    @abstractmethod
    def glance(self, features: Tensor) -> Tensor:
        """(n, ·): the same from a single observation."""

    @abstractmethod
    def track(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        """(n, size): the state after an observation, given the previous state and action."""

    @abstractmethod
    def imagine(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        """A draw of the next state (eq. 6), or its mean without `draws`."""

    @abstractmethod
    def decode(self, state: Tensor, confounder: Tensor) -> Tensor:
        """The mean features of the observation (eq. 3)."""

    @abstractmethod
    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        """(n, ·): draws of u from the prior, or one from each posterior."""

    @abstractmethod
    def behave(self, state: Tensor, confounder: Tensor, draws: Draws) -> Tensor:
        """A draw of the logging behaviour's action (eq. 4)."""

    @abstractmethod
    def advance(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Transition:
        """Draw all that follows an action, given u (eq. 5 and 6)."""

    @abstractmethod
    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        """The mean of eq. 8, with u from the prior or from a `posterior` for each state."""

    @abstractmethod
    def seen_reward(self, state: Tensor, action: Tensor, belief: Tensor | None = None) -> Tensor:
        """E[r | z, a], where the action is evidence of u."""
