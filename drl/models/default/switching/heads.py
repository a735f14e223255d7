"""The parts of a `Chain` that predict a step in each stratum.

Steps lie along the last axis, where short sums over strata and outputs are fastest.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from drl.models.default.switching.steps import ChainSteps, HeadInputs

_OWN_RIDGE = 10.0  # the prior precision of a stratum's own slopes, about those of all strata
_COMPONENT_QUANTILES = (0.05, 0.5, 0.95)  # where the reward's Gaussians start
_SMALLEST_SCALE = 0.15  # of the reward's error; finer detail would show the fit's own errors


class LinearHead(nn.Module):
    """yᵤ = (1 + gains) · unadjusted + weights · shared + biasesᵤ + own_weightsᵤ · own.

    A stratum's biases and own weights are its row of the (strata, k) `basis`, times k parameters.
    """

    def __init__(self, inputs: HeadInputs, *, basis: Tensor, n_outputs: int | None = None) -> None:
        super().__init__()
        n_outputs = len(inputs.unadjusted) if n_outputs is None else n_outputs
        n_basis = basis.shape[1]
        self.basis = basis
        self.gains = nn.Parameter(basis.new_zeros(len(inputs.unadjusted), 1))
        self.weights = nn.Parameter(basis.new_zeros(n_outputs, len(inputs.shared)))
        self.biases = nn.Parameter(basis.new_zeros(n_basis, n_outputs, 1))
        self.own_weights = nn.Parameter(basis.new_zeros(n_basis, n_outputs, len(inputs.own)))

    def forward(self, inputs: HeadInputs) -> Tensor:
        """(strata, outputs, rows). The `unadjusted` outputs are the leading ones."""
        without = len(self.weights) - len(self.gains)
        unadjusted = nn.functional.pad((1 + self.gains) * inputs.unadjusted, (0, 0, 0, without))
        outputs = unadjusted.addmm(self.weights, inputs.shared) + self._by_stratum(self.biases)
        if len(inputs.own):
            outputs = outputs + self._by_stratum(self.own_weights) @ inputs.own
        return outputs

    def penalty(self) -> Tensor:
        """The negative log prior of the strata's differences in their own slopes."""
        slopes = self._by_stratum(self.own_weights)
        return _OWN_RIDGE * (slopes - slopes.mean(0)).square().sum() / 2

    @torch.no_grad()
    def start_from(self, other: LinearHead, blend: Tensor) -> None:
        """Take the weights of `other`, whose strata the (strata, other's strata) `blend` mixes."""
        change_of_basis = torch.linalg.pinv(self.basis) @ blend @ other.basis
        self.gains.copy_(other.gains)
        self.weights.copy_(other.weights)
        self.biases.copy_((change_of_basis @ other.biases.flatten(1)).view_as(self.biases))
        own_weights = change_of_basis @ other.own_weights.flatten(1)
        self.own_weights.copy_(own_weights.view_as(self.own_weights))

    def _by_stratum(self, parameters: Tensor) -> Tensor:
        return (self.basis @ parameters.flatten(1)).view(len(self.basis), *parameters.shape[1:])


class RewardShape(nn.Module):
    """The reward's distribution: one of its common values (atoms), or one of three Gaussians.

        p(r) = Σⱼ πⱼ N(r; shift + offsetⱼ, scaleⱼ²),  or  πₖ if r is atom k.

    So it may be yes or no, mostly zero, or skewed. A head gives the shift and then the logits of π.
    """

    def __init__(self, steps: ChainSteps) -> None:
        super().__init__()
        residuals = (steps.rewards - steps.reward.unadjusted[0])[steps.atoms == 0]
        levels = residuals.new_tensor(_COMPONENT_QUANTILES)
        offsets = residuals.quantile(levels) / 2 if len(residuals) else levels[:0]
        self.offsets = nn.Parameter(offsets[:, None])
        self.log_scales = nn.Parameter(torch.full_like(self.offsets, -0.3))
        self.n_outputs = 1 + len(offsets) + int(steps.atoms.max())

    def log_likelihood(self, outputs: Tensor, steps: ChainSteps) -> Tensor:
        """(strata, rows), from a head's (strata, `n_outputs`, rows) `outputs`."""
        shift, log_weights = outputs[:, :1], outputs[:, 1:].log_softmax(1)
        n_gaussians = len(self.offsets)
        component = (n_gaussians + steps.atoms - 1).expand_as(shift)
        of_atoms = log_weights.gather(1, component)[:, 0]
        if not n_gaussians:
            return of_atoms
        scales = self.log_scales.exp() + _SMALLEST_SCALE
        distances = (steps.rewards - self.offsets - shift) / scales
        terms = log_weights[:, :n_gaussians] - scales.log() - halved_squares(distances)
        return torch.where(steps.atoms > 0, of_atoms, terms.logsumexp(1))


def halved_squares(distances: Tensor) -> Tensor:
    """d²/2, but linear beyond ten, so that no outlier steers a fit."""
    zeros = distances.new_zeros(()).expand_as(distances)
    return nn.functional.huber_loss(distances, zeros, reduction="none", delta=10.0)
