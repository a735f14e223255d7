"""A log as the regressors and the responses of a `Chain`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from drl.models.default.mixture.likelihood import MixtureSteps
from drl.models.default.mixture.network import Mixture
from drl.models.inputs.steps import EncodedLog, in_blocks

_LEAST_VARIANCE = 0.01  # whitening does not blow up directions that vary less
_ATOM_SHARE = 0.02  # of the rows, from which one value of the reward has a probability of its own
_LARGEST_REWARD = 3  # standard deviations, beyond which a last reward counts no more


class HeadInputs(NamedTuple):
    """What one part of a step is predicted from. Each tensor has a column for each step.

    Attributes:
        unadjusted: The outputs of a network without strata, which lend the curves that a linear
            head lacks.
        shared: Whitened regressors, whose slopes all strata share.
        own: Centred regressors, with slopes for each stratum.
    """

    unadjusted: Tensor
    shared: Tensor
    own: Tensor

    @classmethod
    def of(cls, unadjusted: Tensor, *, shared: list[Tensor], own: Tensor) -> HeadInputs:
        """From tensors with a row for each step."""
        parts = unadjusted, whitened(torch.cat(shared, 1)), own - own.mean(0)
        return cls._make(part.T.contiguous() for part in parts)

    def pick(self, rows: Tensor) -> HeadInputs:
        """Some of the steps."""
        return HeadInputs._make(part[:, rows] for part in self)


class ChainSteps(NamedTuple):
    """Logged steps as a `Chain` takes them.

    Attributes:
        first, action, ending, reward, marker: The inputs of each part of a step.
        cells: (rows,) the action's cell.
        ended: (rows,) whether the episode ended with the step.
        rewards: (rows,) centred, in units of the error with which the state predicts them.
        atoms: (rows,) which of the reward's common values it is, from 1; or 0 if it is none.
        next_codes: (rows, ·) the next step's `CodeTargets.targets`; no columns for images.
        followed: (rows,) whether there is a next step.
        markers: (markers, rows) what `next_codes` say of the stratum. See `find_markers`.
    """

    first: HeadInputs
    action: HeadInputs
    ending: HeadInputs
    reward: HeadInputs
    marker: HeadInputs
    cells: Tensor
    ended: Tensor
    rewards: Tensor
    atoms: Tensor
    next_codes: Tensor
    followed: Tensor
    markers: Tensor

    @classmethod
    def of(
        cls,
        log: EncodedLog,
        steps: MixtureSteps,
        *,
        unadjusted: Mixture,
        forecasts: Tensor,
        n_cells: int,
    ) -> ChainSteps:
        """From a `log`, its `steps`, and a mixture of one stratum that was fitted to them.

        `forecasts` holds the codes from which the steps' `targets` are measured, and has no
        columns if the next observation is to be ignored. Neighbouring cells of the action are
        merged until `n_cells` are left.
        """

        def outputs(states: Tensor, actions: Tensor) -> Tensor:
            outcomes = unadjusted(states, actions)
            return torch.cat([outcomes.ending, outcomes.means], -1)[:, 0]

        behaviour = in_blocks(unadjusted.behaviour, steps.states)[:, 0]
        merged = torch.arange(behaviour.shape[1]).to(steps.cells) * n_cells // behaviour.shape[1]
        behaviour = torch.stack([behaviour[:, merged == c].logsumexp(1) for c in range(n_cells)], 1)
        predicted = in_blocks(outputs, steps.states, steps.actions)
        ending, means = predicted.tensor_split([1], 1)
        ended, reward = log.ended[:, None], steps.rewards[:, None]
        mean = torch.where(ended, means[:, 1:], means[:, :1])
        error = (reward - mean).std().clamp(min=0.01)

        # A logger's habit, and its response to the last reward, must not pass for a stratum.
        has_past = (log.index.position > 0)[:, None].float()
        last_action = has_past * (log.actions - log.actions.mean(0)).roll(1, 0)
        last_reward = has_past * reward.roll(1, 0).clamp(-_LARGEST_REWARD, _LARGEST_REWARD)
        past = [has_past, last_action, last_reward, last_action * last_reward]

        step = [steps.states, steps.actions, has_past]
        return cls(
            first=HeadInputs.of(0 * reward, shared=[0 * reward], own=whitened(steps.states)),
            action=HeadInputs.of(behaviour, shared=[steps.states, *past], own=reward[:, :0]),
            ending=HeadInputs.of(ending, shared=step, own=log.actions),
            reward=HeadInputs.of(
                mean / error,
                shared=[*step, mean, mean.square(), ended, ended * mean],
                own=log.actions,
            ),
            marker=HeadInputs.of(reward[:, :0], shared=[*step, forecasts, reward], own=log.actions),
            cells=merged[steps.cells],
            ended=log.ended,
            rewards=steps.rewards / error,
            atoms=_atoms(log.rewards),
            next_codes=steps.targets[:, : steps.targets.shape[1] if forecasts.shape[1] else 0],
            followed=log.index.followed,
            markers=reward.T[:0],
        )

    def pick(self, rows: Tensor) -> ChainSteps:
        """Some of the steps."""
        parts = (part[rows] if isinstance(part, Tensor) else part.pick(rows) for part in self[:-1])
        return ChainSteps._make([*parts, self.markers[:, rows]])


def _atoms(rewards: Tensor) -> Tensor:
    """(rows,): the rank of each reward among the common values, from 1; or 0 if it is not one."""
    _, value, counts = rewards.unique(return_inverse=True, return_counts=True)
    common = counts > max(1, _ATOM_SHARE * len(rewards))
    return (common.cumsum(0) * common)[value]


def whitened(columns: Tensor) -> Tensor:
    """The principal components of (rows, ·) `columns`, each with a variance of about 1."""
    centred = columns.double() - columns.double().mean(0)
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
    kept = variances > 1e-3 * _LEAST_VARIANCE
    return (centred @ (directions[:, kept] / (variances[kept] + _LEAST_VARIANCE).sqrt())).float()
