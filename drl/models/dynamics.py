"""What agents and rollouts need of a model, on tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drl.models.coding import ActionCoder, Layout, ObservationCoder
from drl.networks import Draws
from drl.trajectories import Trajectories

_STEPS_AT_ONCE = 2048
_STARTS = 20_000


class Batch(NamedTuple):
    """Coded sequences, each (n, T, ...)."""

    features: Tensor
    actions: Tensor
    rewards: Tensor
    mask: Tensor


def row_blocks(n: int, steps: int) -> Iterator[slice]:
    """Slices of sequences, small enough for the processor's cache."""
    size = max(1, _STEPS_AT_ONCE // steps)
    return (slice(first, first + size) for first in range(0, n, size))


class Dynamics(nn.Module, ABC):
    """The graph of figure 1(b). Leading axes are free unless a method names them."""

    starts: Tensor
    """Some logged states, from which imagined episodes begin."""

    def __init__(self, layout: Layout, components: int | None) -> None:
        super().__init__()
        self.layout = layout
        self.observations, self.actions = ObservationCoder(layout, components), ActionCoder(layout)
        self.register_buffer("starts", torch.zeros(0))

    def code(self, data: Trajectories, rows: slice | Tensor) -> Batch:
        """Some of a log's sequences as tensors."""
        index = rows if isinstance(rows, slice) else rows.cpu().numpy()
        return Batch(
            self.observations(self.layout.observations(data, index)),
            self.actions(data.actions[index]),
            torch.as_tensor(data.rewards[index], device=self.starts.device),
            torch.as_tensor(data.mask[index], device=self.starts.device),
        )

    def keep_starts(self, states: Tensor, draws: Draws) -> None:
        """Remember a sample of these logged states, (n, size)."""
        self.starts = states[draws.integers(len(states), min(len(states), _STARTS))]

    def draw_starts(self, n: int, draws: Draws) -> Tensor:
        """`n` of the remembered states."""
        return self.starts[draws.integers(len(self.starts), n)]

    def shares_states(self, other: Dynamics) -> bool:
        """Whether a state, and a coded action, mean the same in `other`."""
        if type(self) is not type(other) or self.layout != other.layout:
            return False
        mine, theirs = self.state_weights(), other.state_weights()
        return len(mine) == len(theirs) and all(map(torch.equal, mine, theirs))

    def unsupported(self) -> Tensor:
        """(cells,): the action cells whose do-reward the log is known not to show."""
        return self.starts.new_zeros(self.actions.n_cells, dtype=torch.bool)

    def state_weights(self) -> list[Tensor]:
        """The weights that decide what a state means."""
        return [tensor.cpu() for tensor in self.state_dict().values()]

    @abstractmethod
    def infer(self, batch: Batch) -> Tensor:
        """(n, T, size): the states of logged sequences."""

    @abstractmethod
    def posterior(self, batch: Batch) -> Tensor:
        """(n, ·): the parameters of each sequence's q(u)."""

    @abstractmethod
    def glance(self, features: Tensor) -> Tensor:
        """(n, ·): the same from a single observation."""

    @abstractmethod
    def track(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        """(n, size): the state after an observation, given the previous state and action."""

    @abstractmethod
    def imagine(self, state: Tensor, action: Tensor, draws: Draws | None) -> Tensor:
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
    def draw_reward(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Tensor:
        """A draw of the reward (eq. 5)."""

    @abstractmethod
    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        """The mean of eq. 8, with u from the prior or from a `posterior` for each state."""

    @abstractmethod
    def seen_reward(self, state: Tensor, action: Tensor) -> Tensor:
        """E[r | z, a], where the action is evidence of u."""
