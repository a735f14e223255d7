"""A log as the regressors and the responses of a `Chain`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.network import ENDED, Mixture
from drl.models.inputs.steps import EncodedLog, in_blocks

_LEAST_VARIANCE = 0.01  # whitening does not blow up directions that vary less
_ECHO = 0.3  # the share of a column's surprise that the reward explains, from which it is an echo


class HeadInputs(NamedTuple):
    """What one part of a step is predicted from. Each tensor has a row for each step.

    Attributes:
        unadjusted: (rows, outputs) the outputs of a network without strata.
        shared: Whitened regressors, whose slopes all strata share.
        own: Centred regressors, with slopes for each stratum.
    """

    unadjusted: Tensor
    shared: Tensor
    own: Tensor

    def pick(self, rows: Tensor) -> HeadInputs:
        """Some of the steps."""
        return HeadInputs._make(part[rows] for part in self)


class ChainSteps(NamedTuple):
    """Logged steps as a `Chain` takes them.

    Attributes:
        first, action, reward, ending, next_code: The inputs of each part of a step.
        cells: (rows,) the action's cell.
        rewards: (rows,) centred, in units of the error with which the state predicts them.
        ended: (rows,) whether the episode ended with the step.
        targets, seen: The next step's `CodeTargets`.
    """

    first: HeadInputs
    action: HeadInputs
    reward: HeadInputs
    ending: HeadInputs
    next_code: HeadInputs
    cells: Tensor
    rewards: Tensor
    ended: Tensor
    targets: Tensor
    seen: Tensor

    def pick(self, rows: Tensor) -> ChainSteps:
        """Some of the steps."""
        return ChainSteps._make(
            part[rows] if isinstance(part, Tensor) else part.pick(rows) for part in self
        )


class ChainInputs:
    """Makes the `ChainSteps` of a log.

    Args:
        ensemble: Gives the states.
        unadjusted: A mixture of one stratum on those states. It lends the curves that linear heads
            lack.
    """

    def __init__(self, ensemble: Ensemble, unadjusted: Mixture, log: EncodedLog) -> None:
        self.ensemble = ensemble
        self.unadjusted = unadjusted
        self.log = log
        self._steps = ensemble.mixture_steps(log)
        self._states = ensemble.infer_states(log)

    def echoes(self) -> list[int]:
        """The coordinates of the code that echo the last reward, such as that reward itself."""
        steps, rows = self._steps, self.log.index.followed
        if self.ensemble.layout.images:
            return []
        known = _whitened([steps.states[rows], steps.actions[rows]]).double()
        next_codes = self.ensemble.filter.code_of(steps.next_states)
        outcomes = _centred(torch.cat([steps.rewards[:, None], next_codes], 1)[rows]).double()
        surprises = outcomes - known @ torch.linalg.solve(known.T @ known, known.T @ outcomes)
        products = surprises.T @ surprises + 1e-4 * len(known) * torch.eye(len(surprises.T)).to(known)
        shares = products[0].square() / (products[0, 0] * products.diagonal())
        return (shares[1:] > _ECHO).nonzero()[:, 0].tolist()

    def steps(self, *, without: list[int]) -> ChainSteps:
        """The steps, in which the reward is not told the code's coordinates `without`, nor then
        the state's memory, which has seen them."""
        steps, log, state_filter = self._steps, self.log, self.ensemble.filter
        ended = steps.status == ENDED
        behaviour = in_blocks(self.unadjusted.behaviour, steps.states)[:, 0]
        outputs = in_blocks(self._outputs, steps.states, steps.actions)
        ending, next_code, _ = outputs.tensor_split([1, -2], 1)

        reward_states = steps.states
        if without:
            states, left_out = self._states.clone(), [*without, *range(state_filter.width, state_filter.size)]
            states[:, left_out] = state_filter.scaler.mean[left_out].float()
            reward_states = self.ensemble.state_inputs(states)
            outputs = in_blocks(self._outputs, reward_states, steps.actions)
        means = torch.where(ended, outputs[:, -1], outputs[:, -2])[:, None]
        error = (steps.rewards - means[:, 0]).std().clamp(min=0.01)
        rewards = steps.rewards[:, None]

        # A logger's habits, and its response to the last reward, must not pass for a stratum.
        actions = _centred(log.actions)
        has_past = (log.index.position > 0)[:, None].float()
        last_action = has_past * actions.roll(1, 0)
        last_reward = has_past * rewards.roll(1, 0).clamp(-3, 3)
        past = [has_past, last_action, last_reward, last_action * last_reward]

        nothing = forecasts = rewards[:, :0]
        if not state_filter.images:
            forecasts = state_filter.code_of(in_blocks(state_filter.predict, self._states, log.actions))
        step = [steps.states, steps.actions]
        of_reward = [reward_states, steps.actions, means, ended[:, None], ended[:, None] * means]
        return ChainSteps(
            first=HeadInputs(0 * rewards, _whitened([steps.states]), own=nothing),
            action=HeadInputs(behaviour, _whitened([steps.states, *past]), own=nothing),
            reward=HeadInputs(
                torch.cat([means / error, 0 * means], 1), _whitened(of_reward), own=actions
            ),
            ending=HeadInputs(ending, _whitened(step), own=actions),
            next_code=HeadInputs(next_code, _whitened([*step, forecasts, rewards]), own=actions),
            cells=steps.cells,
            rewards=steps.rewards / error,
            ended=ended,
            targets=steps.targets,
            seen=steps.seen * (not state_filter.images),
        )

    def _outputs(self, states: Tensor, actions: Tensor) -> Tensor:
        """(n, ·): the unadjusted logit of ending, outputs for the next code, and two means."""
        outcomes = self.unadjusted(states, actions)
        return torch.cat([outcomes.ending, outcomes.state, outcomes.means], -1)[:, 0]


def _centred(columns: Tensor) -> Tensor:
    return columns - columns.mean(0)


def _whitened(blocks: list[Tensor]) -> Tensor:
    """The principal components of these (rows, ·) blocks, each with a variance of about 1."""
    columns = _centred(torch.cat(blocks, 1).double())
    variances, directions = torch.linalg.eigh(columns.T @ columns / len(columns))
    kept = variances > 1e-3 * _LEAST_VARIANCE
    return (columns @ (directions[:, kept] / (variances[kept] + _LEAST_VARIANCE).sqrt())).float()
