"""Whether the fitted log shows an action in the strata and states where it is asked about."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from cme.findings import Finding
from drl.models.default.dynamics import FEWEST_STEPS, FilteredDynamics
from drl.trajectories import Array, Trajectories

_MOST_LACKING = 0.02  # the share of the asked actions that a stratum may lack
_MOST_UNSEEN = 0.1  # the share of the states in which the log may lack them
_CHECKED_STEPS = 20_000  # enough to measure that share


@dataclass(frozen=True)
class Overlap:
    """Where a fitted log lacks the actions that are asked about.

    Attributes:
        too_few_steps: (strata,) whether the stratum has too few logged steps of those actions.
        unseen_share: The share of the states that lie outside the fitted range, or in which the
            logger all but never takes the action.
    """

    too_few_steps: Array
    unseen_share: float

    @classmethod
    def of(cls, network: FilteredDynamics, data: Trajectories, actions: Array) -> Overlap:
        """Judge `actions`, one for each row of `data`, by the log that `network` was fitted to."""
        cells = network.actions.cell(network.actions(actions))
        too_few_steps = network.too_few_steps[cells].float().mean(0) > _MOST_LACKING

        stride = 1 + len(cells) // _CHECKED_STEPS
        log = network.encode(data[::stride])
        cells = cells[torch.tensor(data.owner % stride == 0)]
        states = network.infer_states(log)
        propensities = network.propensities(states, network.beliefs(log))
        never_taken = (
            propensities.gather(1, cells[:, None])[:, 0] < network.propensity_floors[cells]
        )
        unseen = never_taken | network.filter.scaler.beyond(states).any(1)
        return cls(too_few_steps.cpu().numpy(), unseen.float().mean().item())

    @property
    def lacking(self) -> Array:
        """(strata,): whether the do-reward is unknown in each."""
        return self.too_few_steps | (self.unseen_share > _MOST_UNSEEN)

    def warning(self, action: object) -> Finding:
        """Why the do-reward of `action` is unknown, and what to do."""
        if not self.too_few_steps.any():
            return Finding(
                "no_overlap",
                f"In {self.unseen_share:.0%} of these states the log all but never takes "
                f"'{action}', or has no such state, so its do-reward is unknown. Check the "
                "context's units, and keep to states in which the log tries both actions.",
            )
        several = len(self.too_few_steps) > 1
        where = f" in stratum {self.too_few_steps.argmax() + 1}" if several else ""
        return Finding(
            "no_overlap",
            f"The log holds under {FEWEST_STEPS} steps like '{action}'{where}, so its do-reward is "
            "unknown. Compare actions that every stratum takes, or log with more exploration.",
        )
