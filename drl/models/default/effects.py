"""An action's mean reward over a log's states, and the standard error of a difference of two."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import norm, t
from torch import Tensor

from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.dynamics import Dynamics
from drl.trajectories import Array, Trajectories


class Difference(NamedTuple):
    """A difference of two mean rewards, the variance of its sampling, and the square of an
    allowance for its bias."""

    value: float
    variance: float
    squared_bias: float


def mean_contrast(
    network: StagedDynamics | Ensemble, data: Trajectories, *, actions: Array, baseline: Array
) -> Difference:
    """The mean over the log's steps of E[r | z, do(action)] − E[r | z, do(baseline)].

    `actions` and `baseline` hold an action for each row of `data`.
    """
    first, second = _encoded(network, actions), _encoded(network, baseline)
    if isinstance(network, Ensemble):
        return _ensemble_contrast(network, data, actions=first, baseline=second)
    return _regression_contrast(network, data, actions=first, baseline=second)


def stratum_means(network: StagedDynamics | Ensemble, data: Trajectories, actions: Array) -> Array:
    """(strata,): the mean of E[r | z, a, u] in each stratum, with an action for each row of `data`.

    In an ensemble the stratum may move the state, so there each stratum has its own states: a row
    counts by its posterior.
    """
    encoded = _encoded(network, actions)
    strata = torch.eye(len(network.prior)).to(network.prior)
    if isinstance(network, StagedDynamics):
        totals = [_design_totals(network, data, encoded, posterior=u).sum(0) for u in strata]
        means = torch.stack(totals) @ network.reward.coefficients.double() / len(actions)
        return network.reward.scaler.restore(means).cpu().numpy()
    weights, rewards = [], []
    for log, rows in network.encode_blocks(data):
        states = network.infer_states(log)
        by_stratum = [network.do_reward(states, encoded[rows], u[None]) for u in strata]
        rewards.append(torch.stack(by_stratum, 1))
        weights.append(network.step_posterior(log))
    weight = torch.cat(weights)
    return ((weight * torch.cat(rewards)).sum(0) / weight.sum(0)).cpu().numpy()


def _regression_contrast(
    network: StagedDynamics, data: Trajectories, *, actions: Tensor, baseline: Tensor
) -> Difference:
    """dᵀβ, where d is the mean difference of the two actions' regressors.

    Its variance is dᵀ cov(β) d, plus that of sampling the states. For continuous actions, the
    square of a bias is added: cells blur a jump in the reward, and blurring the actions once more
    shows how far that moved the contrast. For a jump in mid-cell, the worst case, it doubles the
    loss.
    """
    coefficients, covariance = network.reward.coefficients.double(), network.reward.covariance

    def differences(blur: bool) -> Tensor:
        """(sequences, regressors): those of `actions` less those of `baseline`, summed."""
        first = _design_totals(network, data, actions, posterior=network.prior, blur=blur)
        second = _design_totals(network, data, baseline, posterior=network.prior, blur=blur)
        return first - second

    totals = differences(blur=False)
    direction = totals.sum(0) / len(actions)
    variance = (direction @ covariance @ direction).item()
    variance += _sampling_variance((totals @ coefficients).cpu().numpy(), data.lengths)
    squared_bias = 0.0
    if network.layout.levels is None:
        shift = differences(blur=True).sum(0) / len(actions) - direction
        squared_bias = max(0, ((shift @ coefficients) ** 2 - shift @ covariance @ shift).item())
    scale = network.reward.scaler.scale.item()
    value = (direction @ coefficients).item() * scale
    return Difference(value, variance * scale**2, squared_bias * scale**2)


def _ensemble_contrast(
    network: Ensemble, data: Trajectories, *, actions: Tensor, baseline: Tensor
) -> Difference:
    """The mean of the members' contrasts. They are bootstrap refits, so its variance is that
    between them, plus that of sampling the states. Its bias is how far more strata move it."""
    members = list(network.single_members())
    parts = []
    for log, rows in network.encode_blocks(data):
        states = network.infer_states(log)
        differences = []
        for member in members:
            belief = member.beliefs(log)
            first = member.do_reward(states, actions[rows], belief)
            second = member.do_reward(states, baseline[rows], belief)
            differences.append(first - second)
        parts.append(log.index.total(torch.stack(differences, 1)))
    totals = torch.cat(parts).cpu().numpy()  # (sequences, members)
    values = totals.sum(0) / len(actions)
    # A contrast's interval is normal, so the standard error itself allows for few members.
    widening = t.ppf(0.975, len(values) - 1) / norm.ppf(0.975)
    variance = values.var(ddof=1) * widening**2
    if network.reward_moves is not None:  # files of version 3 have no level for each cell
        variance = max(variance, _least_variance(network, data, actions=actions, baseline=baseline))
    variance += _sampling_variance(totals.mean(1), data.lengths)
    move = (network.reward_move(actions) - network.reward_move(baseline)).mean().item()
    return Difference(float(values.mean()), float(variance), squared_bias=move**2)


def _least_variance(
    network: Ensemble, data: Trajectories, *, actions: Tensor, baseline: Tensor
) -> float:
    """σ² Σ d²/n over the action cells: a contrast's variance if the strata were known, and the
    actions random. A few members may by chance agree more closely than that.

    σ² is the reward's residual variance, d is how much more often `actions` than `baseline` fall
    in a cell, and n is the cell's logged steps. It holds where each cell has a level of its own.
    """
    member, n_cells, squares = network.first_member(), network.actions.n_cells, 0.0
    for log, _ in network.encode_blocks(data):
        expected = member.do_reward(
            network.infer_states(log), log.actions, member.step_posterior(log)
        )
        squares += (log.rewards - expected).square().sum().item()
    first, second = (
        network.actions.cell(a).bincount(minlength=n_cells) for a in (actions, baseline)
    )
    shares = (first - second) / len(actions)
    return (
        squares
        / len(actions)
        * (shares.square() / network.support.sum(1).clamp(min=1)).sum().item()
    )


def _sampling_variance(totals: Array, lengths: Array) -> float:
    """The variance of a mean over N rows, clustered by sequence, from the sequences' `totals`:
    Σᵢ (totalᵢ − mean · lengthᵢ)² / N²."""
    n_rows = lengths.sum()
    return float(np.square(totals - totals.sum() / n_rows * lengths).sum() / n_rows**2)


def _design_totals(
    network: StagedDynamics,
    data: Trajectories,
    actions: Tensor,
    *,
    posterior: Tensor,
    blur: bool = False,
) -> Tensor:
    """(sequences, regressors): the reward regression's design, summed over each sequence.

    Every row has the (strata,) `posterior`. With `blur`, a row's design is the mean of those of
    its action moved down and up by a cell.
    """
    centred_posterior = posterior - network.prior
    totals = []
    for log, rows in network.encode_blocks(data):
        states = network.infer_states(log)
        tried = network.actions.shifted_by_a_cell(actions[rows]) if blur else [actions[rows]]
        designs = [
            network.reward.design(network.reward_inputs(states, action), centred_posterior)
            for action in tried
        ]
        totals.append(log.index.total(torch.stack(designs).mean(0)))
    return torch.cat(totals).double()


def _encoded(network: Dynamics, actions: Array) -> Tensor:
    """A user's actions, encoded; or an error if any lies outside the logged range."""
    encoded = network.actions(actions)
    if network.actions.beyond(encoded).any():
        raise ValueError(
            "That action lies outside the logged range, where the log gives no interval. "
            f"Stay within {network.actions.space()}."
        )
    return encoded
