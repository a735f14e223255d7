"""Whether the fitted log shows an action in the strata and states where it is asked about."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from drl.models.default.dynamics import FEWEST_STEPS, FilteredDynamics
from drl.trajectories import Array, Trajectories

_MOST_THIN = 0.02  # the share of the asked actions that a stratum may lack
_MOST_UNSEEN = 0.1  # the share of the states in which the log may lack them
_CHECKED_STEPS = 20_000  # enough to measure those shares


@dataclass(frozen=True)
class Overlap:
    """The strata that lack an action, and the share of the states that do."""

    thin: Array
    unseen: float

    @classmethod
    def of(cls, network: FilteredDynamics, data: Trajectories, actions: Array) -> Overlap:
        """For one action at each row of `data`."""
        cells = network.actions.cell(network.actions(actions))
        thin = network.thin[cells].float().mean(0) > _MOST_THIN
        stride = 1 + len(cells) // _CHECKED_STEPS
        steps, cells = network.code(data[::stride]), cells[torch.tensor(data.owner % stride == 0)]
        states = network.infer(steps)
        chances = network.chances(states, network.beliefs(steps)).gather(1, cells[:, None])[:, 0]
        unseen = (chances < network.floors[cells]) | network.filter.scaler.beyond(states).any(1)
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
