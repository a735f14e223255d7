"""A policy's return by each member of an ensemble."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drl.models.default.mixture.ensemble import Ensemble
from drl.models.policy_runner import AgentLike, Player
from drl.networks import Draws
from drl.trajectories import Array

_LEAST_CHANCE = 0.01  # so that a few very rare actions do not swamp the mean weight


@dataclass(frozen=True)
class ImaginedReturns:
    """Means over rollouts."""

    values: Array
    """(members,): the total reward."""
    unsupported: float
    """The share of the decisions of which the log has almost no example, in that stratum."""
    weight: float
    """The mean over the decisions of the policy's chance over the logger's. It takes this many
    logged steps to tell as much as one of the policy's own."""


def imagine_returns(
    network: Ensemble, policy: AgentLike, first: Tensor, horizon: int, n: int, seed: int
) -> ImaginedReturns:
    """Each member plays `n` episodes, from its own bootstrap sample of the `first` states.

    No ending is drawn. Each step counts by the chance of reaching it, which spares that noise. One
    `seed` gives every policy the same states, strata and noise.
    """
    draws, totals = Draws(seed, first.device), []
    for member in network.each():
        sample = draws.integers(len(first), len(first))
        state = first[sample[torch.arange(n, device=first.device) % len(first)]]
        u, player = member.draw_given_first(state, draws), Player(policy, member, draws, True)
        reached, total = state.new_ones(n), state.new_zeros(4)
        for _ in range(horizon):
            if policy is None:
                action = member.behave(state, u, player.draws)
                lacking, weight = torch.zeros_like(reached), torch.ones_like(reached)
            else:
                action, chance = player.act(state, u)
                cells, guidance = member.actions.cell(action)[:, None], network.guidance(state, u)
                logged, lacking = (part.gather(1, cells)[:, 0] for part in guidance)
                lacking = lacking | member.actions.beyond(action)
                weight = chance / logged.exp().clamp(min=_LEAST_CHANCE)
            reward, survival, state = member.expect(state, action, u, draws)
            counted = torch.stack([reward, torch.ones_like(reward), lacking, weight])
            total, reached = total + counted @ reached.double(), reached * survival
        totals.append(total.cpu().numpy() / n)
    values, steps, lacked, weights = np.transpose(totals)
    return ImaginedReturns(values, lacked.sum() / steps.sum(), weights.sum() / steps.sum())
