"""The agent's networks: an actor π(a | z), and a critic V(z)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, kl_divergence

from drl.draws import Draws
from drl.models.dynamics import Dynamics
from drl.models.inputs.actions import ActionCoder
from drl.networks import Scaler, mlp, normal, paper_layers

_BARRED = -1e9  # the logit of an action that may not be taken
_LEAST_LOGIT = -30  # keeps abandoned cells out of the slow range of denormal numbers


def reference_logits(world: Dynamics, state: Tensor, belief: Tensor) -> Tensor:
    """(n, cells): the logits of the policy that an agent starts from, and is held close to.

    They are the logger's, or even ones if the model gives none. An action that the log does not
    support is barred, unless all would be.
    """
    log_propensities, unsupported = world.action_support(state, belief)
    return log_propensities.masked_fill(unsupported & ~unsupported.all(1, keepdim=True), _BARRED)


class PolicyTerms(NamedTuple):
    """What a gradient step needs of the policy π, for each step.

    Attributes:
        log_probability: log π of the choice that was made.
        entropy: That of π.
        divergence: KL(π ‖ the reference policy). If that is even, a constant less the entropy.
    """

    log_probability: Tensor
    entropy: Tensor
    divergence: Tensor


class PolicyNetwork(nn.Module, ABC):
    """An actor and a critic on the same standardised `inputs`, from `Dynamics.agent_inputs`.

    A *choice* is what the actor draws, and `action` turns it into an encoded action. `reference`
    holds the `reference_logits` of the same states.
    """

    def __init__(
        self,
        *,
        input_size: int,
        actor_outputs: int,
        hidden: int,
        paper_architecture: bool,
        draws: Draws,
    ) -> None:
        super().__init__()

        def network(outputs: int) -> nn.Module:
            if paper_architecture:
                trunk = paper_layers([input_size, hidden, hidden], draws)
                return nn.Sequential(trunk, draws.layer(nn.Linear, hidden, outputs))
            return mlp([input_size, hidden, hidden, outputs], draws, last_scale=0.1)

        self.scaler = Scaler(input_size)
        self.actor = network(actor_outputs)
        self.critic = network(1)

    def value(self, inputs: Tensor) -> Tensor:
        """(..., input_size) to (...): V(z), on the critic's own scale."""
        return self.critic(self.scaler(inputs))[..., 0]

    @abstractmethod
    def choose(self, inputs: Tensor, reference: Tensor, draws: Draws | None) -> Tensor:
        """A draw from π, or its mode without `draws`."""

    @abstractmethod
    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        """(..., action size): the encoded action that a choice stands for."""

    @abstractmethod
    def probabilities(self, inputs: Tensor, reference: Tensor) -> Tensor:
        """(..., cells): π of each action cell."""

    @abstractmethod
    def terms(self, inputs: Tensor, reference: Tensor, choice: Tensor) -> PolicyTerms:
        """The log-probability of `choice`, and the entropy and the divergence of π."""


class CellPolicy(PolicyNetwork):
    """π = softmax(reference + actor(z)) over the action cells. It can favour both extremes of a
    continuous action at once. A choice is a cell's index."""

    def choose(self, inputs: Tensor, reference: Tensor, draws: Draws | None) -> Tensor:
        logits = self._logits(inputs, reference)
        return logits.argmax(-1) if draws is None else draws.categorical(logits)

    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        return coder.centres[choice]

    def probabilities(self, inputs: Tensor, reference: Tensor) -> Tensor:
        return self._logits(inputs, reference).double().softmax(-1)

    def terms(self, inputs: Tensor, reference: Tensor, choice: Tensor) -> PolicyTerms:
        policy = _categorical(self._logits(inputs, reference))
        return PolicyTerms(
            log_probability=policy.log_prob(choice),
            entropy=policy.entropy().detach(),
            divergence=kl_divergence(policy, _categorical(reference)),
        )

    def _logits(self, inputs: Tensor, reference: Tensor) -> Tensor:
        """(..., cells): log π, but for a constant."""
        return self.actor(self.scaler(inputs)) + reference


class GaussianActor(PolicyNetwork):
    """Table 2's policy: a Gaussian with a tanh mean and a softplus variance. It has no reference
    policy. A choice is an action on the scale where ±1 are the logged extremes."""

    def choose(self, inputs: Tensor, reference: Tensor, draws: Draws | None) -> Tensor:
        mean, scale = self._mean_and_scale(inputs)
        return mean if draws is None else mean + scale * draws.normal(mean.shape)

    def action(self, choice: Tensor, coder: ActionCoder) -> Tensor:
        return coder.from_unit(choice.clamp(-1, 1))

    def probabilities(self, inputs: Tensor, reference: Tensor) -> Tensor:
        raise ValueError('A Gaussian policy has no probabilities. Use architecture="lean".')

    def terms(self, inputs: Tensor, reference: Tensor, choice: Tensor) -> PolicyTerms:
        mean, scale = self._mean_and_scale(inputs)
        policy = Independent(normal(mean, scale), 1, validate_args=False)
        return PolicyTerms(policy.log_prob(choice), policy.entropy(), divergence=-policy.entropy())

    def _mean_and_scale(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The Gaussian's mean and standard deviation, both (..., action size)."""
        mean, variance = self.actor(self.scaler(inputs)).chunk(2, -1)
        return torch.tanh(mean), (nn.functional.softplus(variance) + 1e-3).sqrt()


def _categorical(logits: Tensor) -> Categorical:
    """The distribution softmax(logits), in which no log-probability is below `_LEAST_LOGIT`."""
    return Categorical(logits=logits.log_softmax(-1).clamp(min=_LEAST_LOGIT), validate_args=False)
