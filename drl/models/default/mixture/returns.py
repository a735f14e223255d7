"""A policy's return by each member of an ensemble."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drl.draws import Draws
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.policy_runner import AgentLike, PolicyRunner
from drl.trajectories import Array

_LEAST_PROPENSITY = 0.01  # so that a few very rare actions do not swamp the mean weight


@dataclass(frozen=True)
class ImaginedReturns:
    """A policy's imagined episodes, summarised.

    Attributes:
        values: (members,) the mean total reward of an episode, by each member.
        unsupported: The share of the decisions of which the log has almost no example, in that
            state and stratum.
        mean_weight: The mean over the decisions of the importance weight, π(a | z) / p(a | z, u).
            It takes this many logged steps to tell as much as one of the policy's own.
    """

    values: Array
    unsupported: float
    mean_weight: float


def imagine_returns(
    ensemble: Ensemble,
    policy: AgentLike,
    *,
    first_states: Tensor,
    horizon: int,
    n_episodes: int,
    seed: int,
) -> ImaginedReturns:
    """Let `policy`, or the logger if it is None, play `n_episodes` in each member.

    Each member starts from its own bootstrap sample of `first_states`. No ending is drawn: a step
    counts by the chance of reaching it, which spares that noise. One `seed` gives every policy the
    same states, strata and noise.
    """
    draws = Draws(seed, first_states.device)
    n_first = len(first_states)
    cycle = torch.arange(n_episodes, device=first_states.device) % n_first
    means = []
    for member in ensemble.single_members():
        state = first_states[draws.integers(n_first, n_first)[cycle]]
        confounder = member.draw_first_confounder(state, draws)
        runner = PolicyRunner(policy, member, draws, as_table=True)
        still_running = state.new_ones(n_episodes)
        totals = state.new_zeros(4)
        for _ in range(horizon):
            if policy is None:
                action = member.draw_logged_action(state, confounder, runner.draws)
                unsupported, weight = state.new_zeros(n_episodes), state.new_ones(n_episodes)
            else:
                action, probability = runner.act(state, confounder)
                support = ensemble.action_support(state, confounder)
                cells = ensemble.actions.cell(action)[:, None]
                unsupported = support.unsupported.gather(1, cells)[:, 0]
                unsupported = unsupported | ensemble.actions.beyond(action)
                propensity = support.log_propensities.gather(1, cells)[:, 0].exp()
                weight = probability / propensity.clamp(min=_LEAST_PROPENSITY)
            reward, survival, state = member.expected_step(state, action, confounder, draws)
            counted = torch.stack([reward, torch.ones_like(reward), unsupported, weight])
            totals = totals + counted @ still_running.double()
            still_running = still_running * survival
        means.append(totals.cpu().numpy() / n_episodes)
    returns, decisions, unsupported_decisions, weights = np.transpose(means)
    return ImaginedReturns(
        values=returns,
        unsupported=unsupported_decisions.sum() / decisions.sum(),
        mean_weight=weights.sum() / decisions.sum(),
    )
