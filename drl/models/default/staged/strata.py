"""Stage 2: a categorical confounder, learned from each sequence's repeated actions alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.inputs.steps import Ragged
from drl.networks import mlp, of_cell
from drl.trajectories import Array

_EM_STARTS = 4  # EM is cheap, and may stop at a poor optimum
_EM_SEQUENCES = 30_000  # enough to start from
_STRATUM_RATE = 0.2  # a state mostly moves all strata alike, so their own responses learn slowly


class Strata(nn.Module):
    """p(u), and the logging policy over the action cells:

        p(a | z, u) = softmax(table[u] + f(z) + `_STRATUM_RATE` · fᵤ(z)),

    where one network, `state_effect`, gives f and each fᵤ. States come standardised.

    Attributes:
        support: (cells, strata) the logged steps of each action in each stratum.
    """

    def __init__(
        self, *, n_strata: int, state_size: int, n_cells: int, hidden: int, draws: Draws
    ) -> None:
        super().__init__()
        self.prior_logits = nn.Parameter(torch.zeros(n_strata))
        self.table = nn.Parameter(torch.zeros(n_strata, n_cells))
        sizes = [state_size, hidden // 2, hidden // 2, (n_strata + 1) * n_cells]
        self.state_effect = mlp(sizes, draws, last_scale=0.0)
        self.support: Tensor = nn.Buffer(torch.zeros(n_cells, n_strata))

    @property
    def prior(self) -> Tensor:
        """(strata,): p(u)."""
        return self.prior_logits.softmax(0)

    def start_without_states(self, counts: Tensor, draws: Draws) -> None:
        """Start p(u) and the table at a mixture of multinomials, the largest stratum first.

        `counts` is (sequences, cells): how often each sequence took each action. The state is left
        out, since if it were there from the start it would take the confounder's place.
        """
        sample = counts[:_EM_SEQUENCES].cpu().numpy()
        fits = [_fit_multinomials(sample, len(self.table), draws.numpy) for _ in range(_EM_STARTS)]
        best = max(fits, key=lambda fit: fit.log_likelihood)
        order = np.argsort(-best.log_prior)
        self.prior_logits.data = self.table.new_tensor(best.log_prior[order])
        self.table.data = self.table.new_tensor(best.log_table[order])

    def forward(self, states: Tensor) -> Tensor:
        """(..., strata, cells): log p(a | z, u)."""
        effects = self.state_effect(states).unflatten(-1, (-1, self.table.shape[1]))
        logits = self.table + effects[..., :1, :] + _STRATUM_RATE * effects[..., 1:, :]
        return logits.log_softmax(-1)

    def log_likelihood(self, states: Tensor, cells: Tensor) -> Tensor:
        """(..., strata): log p(a | z, u) of the actions that were taken, which are in `cells`."""
        return of_cell(self(states), cells)

    def log_joint(self, states: Tensor, cells: Tensor, index: Ragged) -> Tensor:
        """(sequences, strata): log p(u) + Σₜ log p(aₜ | zₜ, u)."""
        return self.prior_logits.log_softmax(0) + index.total(self.log_likelihood(states, cells))


class _MultinomialMixture(NamedTuple):
    """The mean log-likelihood of a sequence, log p(u), and the (strata, cells) log p(a | u)."""

    log_likelihood: float
    log_prior: Array
    log_table: Array


def _fit_multinomials(
    counts: Array, n_strata: int, rng: np.random.Generator
) -> _MultinomialMixture:
    """Fit a mixture of multinomials to (sequences, cells) `counts`, by EM from a random start."""
    seeds = counts[rng.choice(len(counts), n_strata)]
    action_counts = counts.mean(0) * rng.uniform(0.5, 1.5, seeds.shape) + seeds / 4 + 1e-3
    stratum_sizes = np.ones(n_strata)
    log_likelihood = -np.inf
    for _ in range(200):
        log_prior = np.log(stratum_sizes / stratum_sizes.sum())
        log_table = np.log(action_counts / action_counts.sum(1, keepdims=True))
        log_joint = log_table.astype(np.float32) @ counts.T + log_prior[:, None]
        largest = log_joint.max(0)
        joint = np.exp(log_joint - largest)
        total = joint.sum(0)
        previous, log_likelihood = log_likelihood, float((largest + np.log(total)).mean())
        if log_likelihood - previous < 1e-6:
            break
        posterior = (joint / total).astype(np.float32)
        stratum_sizes = posterior.sum(1) + 1
        action_counts = posterior @ counts + 0.5
    return _MultinomialMixture(log_likelihood, log_prior, log_table)
