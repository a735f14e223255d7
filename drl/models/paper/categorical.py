"""The published graph with a categorical confounder, which is summed out exactly."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.default.staged.strata import Strata
from drl.models.inputs.steps import EncodedLog
from drl.models.paper.dynamics import PaperDynamics
from drl.models.paper.layers import Architecture, Batch
from drl.models.paper.repairs import BinnedHead


class CategoricalDynamics(PaperDynamics):
    """u is one-hot, and a posterior is its probabilities.

    Given the states that posterior is exact, so eq. 14 needs no network. `u_points` is the identity
    matrix, so eq. 20 runs over every stratum.
    """

    def start_from_actions(self, log: EncodedLog, draws: Draws) -> None:
        """Start p(u) and p(a | u) at a mixture that is fitted to the actions alone."""
        assert isinstance(self.p_a, BinnedHead)
        n_cells = self.actions.n_cells
        cells = self.p_a.bins(self.actions.to_unit(log.actions))
        counts = log.index.total(nn.functional.one_hot(cells, n_cells).float())
        strata = Strata(
            n_strata=len(self.u_points), state_size=1, n_cells=n_cells, hidden=2, draws=draws
        ).to(draws.device)
        strata.start_without_states(counts, draws)
        self.prior_logits.data = strata.prior_logits.data
        self.p_a.start_from(strata.table.data)

    def posterior(self, log: EncodedLog) -> Tensor:
        batch = self._scaled(Batch.of(log))
        z, _ = self._states(batch, draws=None)
        return self._log_joint(batch, z).softmax(1)

    def first_posterior(self, features: Tensor) -> Tensor:
        state = self.filter_step(features, previous=None)
        log_likelihood = self._observation(state[:, None], self.u_points).log_prob(
            features[:, None]
        )
        return (self.prior_logits + log_likelihood.log_softmax(1)).softmax(1)

    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        probabilities = self._prior().expand(n, -1) if posterior is None else posterior
        return self.u_points[draws.categorical(probabilities.log())]

    def _build_confounder(self, architecture: Architecture, size: int) -> None:
        self.u_reader = self.q_u = None
        self.u_points = torch.eye(size)
        self.prior_logits = nn.Parameter(torch.zeros(size))

    def _evidence_bound(self, batch: Batch, draws: Draws) -> Tensor:
        """(n,): log Σᵤ p(u) p(x, a, r | z, u) − Σₜ KL(q(zₜ) ‖ p(zₜ | zₜ₋₁, aₜ₋₁)), at one
        draw of z."""
        z, state_divergences = self._states(batch, draws)
        return self._log_joint(batch, z).logsumexp(1) - (state_divergences * batch.mask).sum(1)

    def _prior(self) -> Tensor:
        """(strata,): p(u)."""
        return self.prior_logits.softmax(0)

    def _quadrature(self, posterior: Tensor) -> tuple[Tensor, Tensor]:
        """Every stratum as a one-hot row, and the (n, strata) log-probabilities."""
        return self.u_points, posterior.log()

    def _log_joint(self, batch: Batch, z: Tensor) -> Tensor:
        """(n, strata): log p(u) + Σₜ log p(x, a, r | z, u), given the (n, T, size) states."""
        by_stratum = Batch._make(part[:, :, None] for part in batch)
        by_step = self._log_likelihood(by_stratum, z[:, :, None], self.u_points) * by_stratum.mask
        return self.prior_logits.log_softmax(0) + by_step.sum(1)
