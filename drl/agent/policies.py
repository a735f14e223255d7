"""The actor and the critic of eq. 21."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, kl_divergence

from drl.models.inputs.observations import ActionCoder
from drl.networks import Draws, Scaler, mlp, normal, paper_layers

BARRED = -1e9
"""The logit of an action that may not be taken."""
_LEAST_LOGIT = -30  # keeps abandoned cells out of the slow range of denormal numbers


class Policy(nn.Module, ABC):
    """π(a | z) and V(z). A *choice* is what π draws; `action` turns it into a coded action.

    `anchors` are the logits of the action cells that an untrained policy keeps to.
    """

    def __init__(self, size: int, outputs: int, hidden: int, paper: bool, draws: Draws) -> None:
        super().__init__()

        def network(last: int) -> nn.Module:
            if paper:
                trunk = paper_layers([size, hidden, hidden], draws)
                return nn.Sequential(trunk, draws.layer(nn.Linear, hidden, last))
            return mlp([size, hidden, hidden, last], draws, 0.1)

        self.scaler, self.actor, self.critic = Scaler(size), network(outputs), network(1)

    def value(self, views: Tensor) -> Tensor:
        """V(z)."""
        return self.critic(self.scaler(views))[..., 0]

    @abstractmethod
    def choose(self, views: Tensor, anchors: Tensor, draws: Draws | None) -> Tensor:
        """A draw from π, or its mode without `draws`."""

    @abstractmethod
    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        """The coded action that a choice stands for."""

    @abstractmethod
    def assess(self, views: Tensor, anchors: Tensor, choice: Tensor) -> Assessment:
        """What an update needs of π."""


class Assessment(NamedTuple):
    log_chance: Tensor
    entropy: Tensor
    departure: Tensor
    """The divergence from the anchors. Where those are even, it is a constant less the entropy."""


class CellPolicy(Policy):
    """A softmax over the action cells. It can favour both extremes at once."""

    def __init__(self, size: int, cells: int, hidden: int, paper: bool, draws: Draws) -> None:
        super().__init__(size, cells, hidden, paper, draws)
        # An agent from a file of version 1 has no anchors, and bars the same cells in every state.
        self.barred = nn.Buffer(torch.zeros(cells, dtype=torch.bool))

    def logits(self, views: Tensor, anchors: Tensor) -> Tensor:
        """(..., cells): log π, but for a constant."""
        return (self.actor(self.scaler(views)) + anchors).masked_fill(self.barred, BARRED)

    def choose(self, views: Tensor, anchors: Tensor, draws: Draws | None) -> Tensor:
        logits = self.logits(views, anchors)
        return logits.argmax(-1) if draws is None else draws.categorical(logits)

    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        return coder.centres[choice]

    def assess(self, views: Tensor, anchors: Tensor, choice: Tensor) -> Assessment:
        pi, anchor = (
            Categorical(logits=logits.log_softmax(-1).clamp(min=_LEAST_LOGIT), validate_args=False)
            for logits in (self.logits(views, anchors), anchors)
        )
        return Assessment(pi.log_prob(choice), pi.entropy().detach(), kl_divergence(pi, anchor))


class GaussianActor(Policy):
    """Table 2's policy: a tanh mean and a softplus variance, with ±1 the logged extremes."""

    def choose(self, views: Tensor, anchors: Tensor, draws: Draws | None) -> Tensor:
        mean, scale = self._moments(views)
        return mean if draws is None else mean + scale * draws.normal(*mean.shape)

    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        return coder.from_unit(choice.clamp(-1, 1))

    def assess(self, views: Tensor, anchors: Tensor, choice: Tensor) -> Assessment:
        pi = Independent(normal(*self._moments(views)), 1, validate_args=False)
        return Assessment(pi.log_prob(choice), pi.entropy(), -pi.entropy())

    def _moments(self, views: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self.actor(self.scaler(views)).chunk(2, -1)
        return torch.tanh(mean), (nn.functional.softplus(variance) + 1e-3).sqrt()
