"""Stage 2: a categorical confounder, from the repeated actions alone."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from drl.models.inputs.steps import Ragged
from drl.networks import Draws, mlp
from drl.trajectories import Array

_EM_STARTS = 4  # EM is cheap, and may stop at a poor optimum
_EM_SEQUENCES = 30_000  # enough to start from


class Strata(nn.Module):
    """p(u) and p(a | z, u) over the action cells. u is summed out exactly."""

    support: Tensor

    def __init__(self, n_strata: int, size: int, n_cells: int, hidden: int, draws: Draws) -> None:
        super().__init__()
        self.prior_logits = nn.Parameter(torch.zeros(n_strata))
        self.table = nn.Parameter(torch.zeros(n_strata, n_cells))
        self.tilt = mlp([size, hidden // 2, hidden // 2, (n_strata + 1) * n_cells], draws, 0.0)
        self.register_buffer("support", torch.zeros(n_cells, n_strata))

    @property
    def prior(self) -> Tensor:
        """(strata,): p(u)."""
        return self.prior_logits.softmax(0)

    def start_without_states(self, counts: Tensor, draws: Draws) -> None:
        """Fit p(u) and p(a | u) by EM, to each sequence's counts of the cells. With z from the
        start, z would take u's place."""
        counts = counts[:_EM_SEQUENCES]
        fits = [
            _mixture(counts.cpu().numpy(), len(self.table), draws.numpy) for _ in range(_EM_STARTS)
        ]
        _, prior, table = max(fits, key=lambda fit: fit[0])
        order = np.argsort(-prior)
        self.prior_logits.data = self.table.new_tensor(prior[order])
        self.table.data = self.table.new_tensor(table[order])

    def forward(self, states: Tensor) -> Tensor:
        """(..., strata, cells): log p(a | z, u)."""
        tilt = self.tilt(states).unflatten(-1, (-1, self.table.shape[1]))
        # A state mostly moves all strata alike, so their own responses are learned more slowly.
        return (self.table + tilt[..., :1, :] + 0.2 * tilt[..., 1:, :]).log_softmax(-1)

    def evidence(self, states: Tensor, cells: Tensor) -> Tensor:
        """(..., strata): log p(a | z, u) of the actions taken."""
        return self(states).take_along_dim(cells[..., None, None], -1)[..., 0]

    def joint(self, states: Tensor, cells: Tensor, index: Ragged) -> Tensor:
        """(n, strata): log p(u, a₁…a_T | z₁…z_T)."""
        return self.prior_logits.log_softmax(0) + index.total(self.evidence(states, cells))


def _mixture(counts: Array, n_strata: int, rng: np.random.Generator) -> tuple[float, Array, Array]:
    """A mixture of multinomials: its mean log-likelihood, log-prior and log-table."""
    seeds = counts[rng.choice(len(counts), n_strata)]
    table = counts.mean(0) * rng.uniform(0.5, 1.5, seeds.shape) + seeds / 4 + 1e-3
    sizes, score = np.ones(n_strata), -np.inf
    for _ in range(200):
        prior = np.log(sizes / sizes.sum())
        table = np.log(table / table.sum(1, keepdims=True))
        joint = table.astype(np.float32) @ counts.T + prior[:, None]
        top = joint.max(0)
        weights = np.exp(joint - top)
        total = weights.sum(0)
        previous, score, fitted = score, float((top + np.log(total)).mean()), table
        if score - previous < 1e-6:
            break
        posterior = (weights / total).astype(np.float32)
        sizes, table = posterior.sum(1) + 1, posterior @ counts + 0.5
    return score, prior, fitted
