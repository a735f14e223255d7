"""An action's mean reward over a log's states, and the error of a difference of two."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from scipy.stats import norm, t
from torch import Tensor

from drl.models.default.contrast import Contrast
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.dynamics import Dynamics
from drl.models.inputs.steps import CodedLog, blocks
from drl.trajectories import Array, Trajectories


def contrast_of(
    network: StagedDynamics | Ensemble, data: Trajectories, actions: Array, others: Array
) -> Contrast:
    """The mean do-reward of `actions` minus that of `others`, each given for every row."""
    if isinstance(network, Ensemble):
        return _ensemble_contrast(network, data, actions, others)
    reward, zero = network.reward, 0 * network.prior
    coefficients, scale = reward.coefficients.double(), reward.scaler.scale.item()
    sums = _designs(network, data, actions, zero) - _designs(network, data, others, zero)
    direction = sums.sum(0) / len(actions)
    variance = (direction @ reward.covariance @ direction).item()
    variance += _sampling_variance((sums @ coefficients).cpu().numpy(), data)
    if network.layout.levels is None:
        # Cells blur a jump in the reward. Blurring once more shows how much that moved it.
        first, second = (_designs(network, data, a, zero, blur=True) for a in (actions, others))
        moved = (first - second).sum(0) / len(actions) - direction
        variance += max(0, ((moved @ coefficients) ** 2 - moved @ reward.covariance @ moved).item())
    return Contrast((direction @ coefficients).item() * scale, float(variance**0.5) * scale)


def stratum_means(network: StagedDynamics | Ensemble, data: Trajectories, actions: Array) -> Array:
    """(strata,): the mean reward of `actions` in each."""
    strata = torch.eye(len(network.prior)).to(network.prior)
    if isinstance(network, StagedDynamics):
        reward = network.reward
        designs = [_designs(network, data, actions, u - network.prior).sum(0) for u in strata]
        means = torch.stack(designs) @ reward.coefficients.double() / len(actions)
        return reward.scaler.restore(means).cpu().numpy()
    weights, rewards = [], []
    for steps, states, (coded,) in _blocks(network, data, actions):
        weights.append(network.posterior(steps)[steps.index.owner])
        rewards.append(torch.stack([network.do_reward(states, coded, u[None]) for u in strata], 1))
    weight = torch.cat(weights)
    return ((weight * torch.cat(rewards)).sum(0) / weight.sum(0)).cpu().numpy()


def _ensemble_contrast(
    network: Ensemble, data: Trajectories, actions: Array, others: Array
) -> Contrast:
    members, parts = list(network.each()), []
    for steps, states, (first, second) in _blocks(network, data, actions, others):
        gaps = []
        for member in members:
            belief = member.beliefs(steps)
            gaps.append(
                member.do_reward(states, first, belief) - member.do_reward(states, second, belief)
            )
        parts.append(steps.index.total(torch.stack(gaps, 1)))
    totals = torch.cat(parts).cpu().numpy()
    values = totals.sum(0) / len(actions)
    # A contrast's interval is normal, so the error itself allows for the members being few.
    few = t.ppf(0.975, len(values) - 1) / norm.ppf(0.975)
    variance = values.var(ddof=1) * few**2 + _sampling_variance(totals.mean(1), data)
    return Contrast(float(values.mean()), float(variance**0.5))


def _sampling_variance(totals: Array, data: Trajectories) -> float:
    """Of a mean a step, from each sequence's total."""
    rows = data.lengths.sum()
    return float(np.square(totals - totals.sum() / rows * data.lengths).sum() / rows**2)


def _designs(
    network: StagedDynamics, data: Trajectories, actions: Array, excess: Tensor, blur: bool = False
) -> Tensor:
    """(n, columns): each sequence's summed regressors."""
    sums = []
    for steps, states, (coded,) in _blocks(network, data, actions):
        tried = network.actions.blurred(coded) if blur else [coded]
        designs = [network.reward.design(*network.inputs(states, a), excess) for a in tried]
        sums.append(steps.index.total(torch.stack(designs).mean(0)))
    return torch.cat(sums).double()


def _blocks(
    network: Dynamics, data: Trajectories, *actions: Array
) -> Iterator[tuple[CodedLog, Tensor, list[Tensor]]]:
    """Each block of sequences, with its states and its rows of each set of actions, coded."""
    coded = [network.actions(chosen) for chosen in actions]
    if any(network.actions.beyond(chosen).any() for chosen in coded):
        raise ValueError(
            "That action lies outside the logged range, where the log gives no interval. "
            f"Stay within {network.actions.space()}."
        )
    for block in blocks(data.lengths):
        steps, first = network.code(data[block]), data.first[block.start]
        rows = slice(first, first + len(steps.rewards))
        yield steps, network.infer(steps), [chosen[rows] for chosen in coded]
