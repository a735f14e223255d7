"""A first guess at one more stratum, from a fitted mixture's residuals.

A fixed confounder is what the residuals of an episode's odd steps share with those of its even
ones. So the episodes are split along the top eigenvector of the two sums' cross-covariance.
"""

from __future__ import annotations

import torch
from torch import Tensor

from drl.models.default.mixture.likelihood import MixtureSteps, OutcomeParameters
from drl.models.default.mixture.network import Mixture
from drl.models.inputs.steps import Ragged, blocks

_SMALLEST_SCALE = 0.1  # residuals that are usually smaller are not scaled up: they are rare events
_LARGEST_RESIDUAL = 5  # so that no outlier sets a split
_RIDGE = 0.02  # keeps the whitening from blowing up directions that hold only noise


def split_a_stratum(
    mixture: Mixture, steps: MixtureSteps, index: Ragged, *, posterior: Tensor
) -> Tensor:
    """(episodes, strata + 1): `posterior`, with the stratum that hides the most split in two.

    `posterior` is the mixture's for the episodes that `index` makes of `steps`.
    """
    parts = (index.pick(block) for block in blocks(index.lengths))
    sums = [_residual_sums(mixture, steps.pick(rows), part) for rows, part in parts]
    odd, even, squares = torch.cat(sums, 1)

    candidates = []
    for stratum, weights in enumerate(posterior.T):
        residual_scale = (
            weights @ squares[:, stratum] / (weights @ index.lengths.float() + 1)
        ).sqrt()
        scale = (residual_scale + _SMALLEST_SCALE) * index.lengths[:, None].sqrt()
        candidates.append(
            _shared_factor(odd[:, stratum] / scale, even[:, stratum] / scale, weights)
        )
    stratum = max(range(len(candidates)), key=lambda k: candidates[k][0])
    _, new_share = candidates[stratum]

    new_stratum = posterior[:, stratum] * new_share
    posterior = posterior.clone()
    posterior[:, stratum] -= new_stratum
    return torch.cat([posterior, new_stratum[:, None]], 1)


def _shared_factor(odd: Tensor, even: Tensor, weights: Tensor) -> tuple[float, Tensor]:
    """The strongest factor that two (episodes, k) sums of residuals share, under these `weights`.

    Returns:
        Its strength: the top eigenvalue of the whitened, symmetrised cross-covariance, scaled so
        that chance alone makes it alike in strata of any size. And for each episode the sigmoid of
        its place along that factor, which is its share in a new stratum.
    """
    total = weights.sum() + 1
    covariance = sum((weights[:, None] * half).T @ half for half in (odd, even)) / total
    # Whitened, or a slight link that many outputs repeat would beat a strong one.
    ridge = _RIDGE * torch.eye(odd.shape[1]).to(odd)
    whitening = torch.linalg.cholesky(covariance + ridge).inverse()
    odd, even = odd @ whitening.T, even @ whitening.T
    cross = (weights[:, None] * odd).T @ even / total.sqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(cross + cross.T)
    factor = (odd + even) @ eigenvectors[:, -1]
    factor_scale = (weights @ factor.square() / total).sqrt() + 1e-9
    return eigenvalues[-1].item(), torch.sigmoid(3 * factor / factor_scale)


def _residual_sums(mixture: Mixture, steps: MixtureSteps, index: Ragged) -> Tensor:
    """(3, episodes, strata, k): each episode's residuals, summed over its odd steps, over its even
    steps, and squared over all.

    A residual is the log-likelihood's gradient in one of the networks' outputs, such as an
    indicator less its probability.
    """
    heads = [mixture.behaviour_network(steps.states), *mixture(steps.states, steps.actions)]
    leaves = [head.clone().requires_grad_() for head in heads]
    with torch.enable_grad():
        behaviour, outcomes = leaves[0].log_softmax(-1), OutcomeParameters._make(leaves[1:])
        log_likelihood = mixture.log_steps(steps, behaviour, outcomes).sum()
    gradients = torch.autograd.grad(log_likelihood, leaves, materialize_grads=True)
    # The gradient in a head's overall scale shows a stratum that responds the other way.
    in_scale = [(g * head).sum(-1, keepdim=True) for g, head in zip(gradients, heads, strict=True)]
    residuals = torch.cat([*gradients, *in_scale], -1).clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    is_odd = (index.position % 2)[:, None, None]
    parts = residuals * is_odd, residuals * (1 - is_odd), residuals.square()
    return torch.stack([index.total(part) for part in parts])
