"""The actor and the critic of eq. 21."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from drl.models.coding import ActionCoder
from drl.networks import Draws, Scaler, log_normal, mlp, paper_layers


class Policy(nn.Module, ABC):
    """π(a | z) and V(z). A *choice* is what π draws; `action` turns it into a coded action."""

    def __init__(self, size: int, outputs: int, hidden: int, paper: bool, draws: Draws) -> None:
        super().__init__()

        def network(last: int) -> nn.Module:
            if paper:
                trunk = paper_layers([size, hidden, hidden], draws)
                return nn.Sequential(trunk, draws.layer(nn.Linear, hidden, last))
            return mlp([size, hidden, hidden, last], draws, 0.1)

        self.scaler, self.actor, self.critic = Scaler(size), network(outputs), network(1)

    def value(self, states: Tensor) -> Tensor:
        """V(z)."""
        return self.critic(self.scaler(states))[..., 0]

    @abstractmethod
    def choose(self, states: Tensor, draws: Draws | None) -> Tensor:
        """A draw from π, or its mode without `draws`."""

    @abstractmethod
    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        """The coded action that a choice stands for."""

    @abstractmethod
    def assess(self, states: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
        """log π(choice | z), and the entropy of π(· | z)."""


class CellPolicy(Policy):
    """A softmax over the action cells. It can favour both extremes at once."""

    def __init__(self, size: int, barred: Tensor, hidden: int, paper: bool, draws: Draws) -> None:
        super().__init__(size, len(barred), hidden, paper, draws)
        self.barred = nn.Buffer(barred.clone())

    def _logits(self, states: Tensor) -> Tensor:
        return self.actor(self.scaler(states)).masked_fill(self.barred, -1e9)

    def choose(self, states: Tensor, draws: Draws | None) -> Tensor:
        logits = self._logits(states)
        return logits.argmax(-1) if draws is None else draws.categorical(logits)

    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        return coder.centres[choice]

    def assess(self, states: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
        # The floor keeps abandoned cells out of the slow range of denormal numbers.
        log_pi = self._logits(states).log_softmax(-1).clamp(min=-30)
        return log_pi.gather(-1, choice[..., None])[..., 0], -(log_pi.exp() * log_pi).sum(-1)


class GaussianPolicy(Policy):
    """Table 2's policy: a tanh mean and a softplus variance, with ±1 the logged extremes."""

    def choose(self, states: Tensor, draws: Draws | None) -> Tensor:
        mean, scale = self._moments(states)
        return mean if draws is None else mean + scale * draws.normal(*mean.shape)

    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        return coder.from_unit(choice.clamp(-1, 1))

    def assess(self, states: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
        mean, scale = self._moments(states)
        return log_normal(choice, mean, scale).sum(-1), (0.5 - log_normal(mean, mean, scale)).sum(
            -1
        )

    def _moments(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self.actor(self.scaler(states)).chunk(2, -1)
        return torch.tanh(mean), (nn.functional.softplus(variance) + 1e-3).sqrt()
