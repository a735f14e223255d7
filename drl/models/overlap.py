"""Whether the fitted log shows an action in the states where it is asked about."""

from __future__ import annotations

import torch
from torch import Tensor

from drl.models.dynamics import row_blocks
from drl.models.stages import StagedDynamics

_FEW_STEPS = 3
_MARGIN = 0.5
"""How far, in standard deviations, a state may lie beyond the logged range."""


def unseen(network: StagedDynamics, states: Tensor, cells: Tensor) -> Tensor:
    """(n,): the states beyond the log's, and those in which it all but never takes their action.

    The latter are the states least likely to take it, which together hold a few of its logged
    steps. Their chance must also be under a tenth of the usual, or any small log would have some.
    """
    logged = _chances(network, network.starts).sort(0).values
    steps = logged.cumsum(0) / logged.sum(0) * network.strata.support.sum(1)
    reached = (steps < _FEW_STEPS).sum(0, keepdim=True).clamp(max=len(logged) - 1)
    floors = torch.minimum(logged.gather(0, reached)[0], logged.mean(0) / 10)
    rare = _chances(network, states).gather(1, cells[:, None])[:, 0] < floors[cells]
    scaler = network.filter.scaler
    return rare | ((states - scaler.clamp(states)).abs() > _MARGIN * scaler.scale).any(1)


def _chances(network: StagedDynamics, states: Tensor) -> Tensor:
    """(n, cells): p(a | z), over all strata."""
    scaled, strata = network.filter.scaler(states), network.strata
    return torch.cat([strata.prior @ strata(scaled[b]).exp() for b in row_blocks(len(states), 1)])
