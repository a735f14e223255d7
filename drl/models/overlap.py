"""Whether the fitted log shows an action in the strata and states where it is asked about."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from drl.models.dynamics import row_blocks
from drl.models.stages import StagedDynamics
from drl.models.strata import FEWEST_STEPS
from drl.trajectories import Array, Trajectories

_MOST_THIN = 0.02
_MOST_UNSEEN = 0.1
_CHECKED_STEPS = 20_000
_FEW_STEPS = 3
_MARGIN = 0.5
"""How far, in standard deviations, a state may lie beyond the logged range."""


@dataclass(frozen=True)
class Overlap:
    """The strata that lack an action, and the share of the states that do."""

    thin: Array
    unseen: float

    @classmethod
    def of(cls, network: StagedDynamics, data: Trajectories, actions: Array) -> Overlap:
        """For one action at each step of `data`."""
        cells, mask = network.actions.cell(network.actions(actions)), torch.as_tensor(data.mask)
        thin = network.strata.thin[cells[mask]].float().mean(0) > _MOST_THIN
        rows = slice(None, None, 1 + data.mask.size // _CHECKED_STEPS)
        states = network.infer(network.code(data, rows))[mask[rows]]
        unseen = _unseen(network, states, cells[rows][mask[rows]])
        return cls(thin.cpu().numpy(), unseen.float().mean().item())

    @property
    def lacking(self) -> Array:
        """(strata,): where the do-reward is unknown."""
        return self.thin | (self.unseen > _MOST_UNSEEN)

    def warning(self, action: object) -> str:
        """Why it is unknown, and what to do."""
        if not self.thin.any():
            return (
                f"In {self.unseen:.0%} of these states the log all but never takes '{action}', or "
                "has no such state, so its do-reward is unknown. Check the context's units, and "
                "keep to states in which the log tries both actions."
            )
        where = f" in stratum {self.thin.argmax() + 1}" if len(self.thin) > 1 else ""
        return (
            f"The log holds under {FEWEST_STEPS} steps like '{action}'{where}, so its do-reward is "
            "unknown. Compare actions that every stratum takes, or log with more exploration."
        )


def _unseen(network: StagedDynamics, states: Tensor, cells: Tensor) -> Tensor:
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
