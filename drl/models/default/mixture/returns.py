"""A policy's return by each member of an ensemble."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cme.findings import Finding
from cme.results.diagnostics import Diagnostics
from drl.draws import Draws
from drl.models.default.checks.diagnostics import STRATA_ONLY
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.inputs.log_warnings import (
    HIDDEN_TIME_LIMIT,
    UNMARKED_ENDINGS,
    has_hidden_time_limit,
    has_unmarked_endings,
)
from drl.models.policy_runner import AgentLike, PolicyRunner
from drl.trajectories import Array, Trajectories

_MOST_UNSUPPORTED = 0.02  # of the decisions, since one bad guess can decide an episode
_MOST_OUTSIDE = 0.1  # of the first states, that may lie outside the fitted range
_LEAST_PROPENSITY = 0.01  # so that a few very rare actions do not swamp the mean weight


@dataclass(frozen=True)
class ImaginedReturns:
    """A policy's imagined episodes, summarised.

    Attributes:
        values: (members,) the mean total reward of an episode, by each member.
        allowance: What to add to their spread, for the errors that all members share.
        diagnostics: Whether the log supports the policy's decisions.
    """

    values: Array
    allowance: float
    diagnostics: Diagnostics


def imagine_returns(
    ensemble: Ensemble,
    policy: AgentLike,
    data: Trajectories,
    *,
    horizon: int,
    n_episodes: int,
    seed: int,
) -> ImaginedReturns:
    """Let `policy`, or the logger if it is None, play `n_episodes` in each member.

    Each member starts from its own bootstrap sample of the first states of `data`. No ending is
    drawn: a step counts by the chance of reaching it, which spares that noise. One `seed` gives
    every policy the same states, strata and noise.

    The members all smooth alike where the log is thin, which their spread cannot show. So the
    allowance has the noise that importance weighting, with no smoothing, would add: the standard
    error of the log's mean return times √(mean weight − 1). It also has what more strata would
    change in the policy's rewards.
    """
    first_states = ensemble.infer_states(ensemble.encode(data.head(1)))
    draws = Draws(seed, first_states.device)
    n_first = len(first_states)
    cycle = torch.arange(n_episodes, device=first_states.device) % n_first
    means = []
    for member in ensemble.single_members():
        state = first_states[draws.integers(n_first, n_first)[cycle]]
        confounder = member.draw_first_confounder(state, draws)
        runner = PolicyRunner(policy, member, draws, as_table=True)
        still_running = state.new_ones(n_episodes)
        totals = state.new_zeros(5)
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
            confounder = member.next_confounder(confounder, action, draws)
            move = ensemble.reward_move(action)
            counted = torch.stack([reward, torch.ones_like(reward), unsupported, weight, move])
            totals = totals + counted @ still_running.double()
            still_running = still_running * survival
        means.append(totals.cpu().numpy() / n_episodes)
    returns, decisions, unsupported_decisions, weights, moves = np.transpose(means)
    unsupported_share = unsupported_decisions.sum() / decisions.sum()
    mean_weight = max(1, weights.sum() / decisions.sum())
    findings = [
        *_flaws(ensemble, data, first_states=first_states, unsupported_share=unsupported_share),
        *_doubts(data, horizon),
    ]
    diagnostics = Diagnostics.of(
        findings,
        effective_sample_size=ensemble.support.sum().item() / mean_weight,
        unsupported_share=unsupported_share,
        assumption=STRATA_ONLY,
    )
    allowance = np.hypot(ensemble.return_stderr() * (mean_weight - 1) ** 0.5, moves.mean())
    return ImaginedReturns(returns, float(allowance), diagnostics)


def _flaws(
    ensemble: Ensemble, data: Trajectories, *, first_states: Tensor, unsupported_share: float
) -> Iterator[Finding]:
    """The warnings that make a return unreliable."""
    if unsupported_share > _MOST_UNSUPPORTED:
        yield Finding(
            "no_overlap",
            f"For {unsupported_share:.0%} of the policy's decisions, the log has almost no "
            "example in that state and stratum. Keep to actions that the logger tries.",
        )
    if ensemble.filter.scaler.beyond(first_states).any(1).float().mean() > _MOST_OUTSIDE:
        problem = "Many first states lie outside the model's range. Check their units."
        yield Finding("outside_range", problem)
    if has_hidden_time_limit(data):
        yield Finding("hidden_time_limit", HIDDEN_TIME_LIMIT)
    if data.ends and not ensemble.ends:
        problem = "These episodes end, and the model's never did. Fit it with terminal."
        yield Finding("endings_not_learned", problem)


def _doubts(data: Trajectories, horizon: int) -> Iterator[Finding]:
    """The warnings that leave a return reliable."""
    if has_unmarked_endings(data):
        yield Finding("endings_ignored", UNMARKED_ENDINGS, unreliable=False)
    if horizon > (longest := data.lengths.max()):
        doubt = f"No logged episode passes step {longest}; later steps are taken alike."
        yield Finding("horizon_beyond_log", doubt, unreliable=False)
