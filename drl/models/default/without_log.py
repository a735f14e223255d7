"""A fitted network, less what it keeps of single logged rows."""

from __future__ import annotations

import copy
from typing import TypeVar

import torch
from torch import Tensor

from drl.models.default.dynamics import FilteredDynamics
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.reward_bins import RewardBins
from drl.models.inputs.actions import ActionCoder
from drl.networks import Scaler

Network = TypeVar("Network", bound=FilteredDynamics)


def without_log(network: Network) -> Network:
    """A copy that follows an episode as `network` does, but can imagine none.

    It has no sample of the logged states, actions, rewards or forecast errors. Each least and
    greatest logged value is moved outwards, to a whole number of standard deviations from the mean.
    """
    other = copy.deepcopy(network)
    other.stored_floors = network.propensity_floors.clone()
    other.filter.forecast_errors = None
    for part in other.modules():
        if isinstance(part, FilteredDynamics):
            part.starts = torch.zeros_like(part.starts[:1])  # which still gives a state's size
        if isinstance(part, Ensemble):
            part.first_states = part.first_states[:0].clone()
            part.beliefs_at_starts = part.beliefs_at_starts[:0].clone()
        elif isinstance(part, ActionCoder):
            part.examples = part.centres[:, None].clone()
        elif isinstance(part, RewardBins):
            part.examples = torch.zeros_like(part.examples)
            part.moments[2:] = _widened(*part.moments)
        elif isinstance(part, Scaler) and not network.layout.images:
            part.low, part.high = _widened(part.mean, part.scale, part.low, part.high)
    return other


def _widened(mean: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """(2, size): `low` and `high`, each moved outwards to `mean` plus a whole number of `scale`."""
    unit = scale.clamp(min=1e-300)
    steps = torch.stack([((low - mean) / unit).floor(), ((high - mean) / unit).ceil()])
    return mean + steps * scale
