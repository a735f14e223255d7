"""The published graph with a categorical confounder, which is summed out exactly."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from drl.models.default.staged.strata import Strata
from drl.models.dynamics import Batch
from drl.models.inputs.steps import CodedLog
from drl.models.paper.dynamics import PaperDynamics
from drl.models.paper.layers import Architecture
from drl.models.paper.repairs import BinnedHead
from drl.networks import Draws


class CategoricalDynamics(PaperDynamics):
    """u is one-hot. Its posterior given the states is exact, so eq. 14 needs no network."""

    def start_from_actions(self, steps: CodedLog, draws: Draws) -> None:
        """Start p(u) and p(a | u) at a mixture fitted to the actions alone."""
        assert isinstance(self.p_a, BinnedHead)
        cells, n_cells = self.p_a.bins(self.actions.to_unit(steps.actions)), self.actions.n_cells
        mixture = Strata(len(self.noise), 1, n_cells, 2, draws).to(draws.device)
        counts = steps.index.total(nn.functional.one_hot(cells, n_cells).float())
        mixture.start_without_states(counts, draws)
        self.prior_logits.data = mixture.prior_logits.data
        self.p_a.start_from(mixture.table.data)

    def posterior(self, steps: CodedLog) -> Tensor:
        batch = self._scaled(Batch.of(steps))
        return self._joint(batch, self._states(batch, None)[0]).softmax(1)

    def glance(self, features: Tensor) -> Tensor:
        seen = self._observation(self.track(features, None)[:, None], self.noise)
        evidence = seen.log_prob(features[:, None])
        return (self.prior_logits + evidence.log_softmax(1)).softmax(1)

    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        chances = self._prior().expand(n, -1) if posterior is None else posterior
        return self.noise[draws.categorical(chances.log())]

    def _build_confounder(self, blocks: Architecture, size: int) -> None:
        self.u_reader = self.q_u = None
        self.noise = torch.eye(size)  # eq. 20 runs over every value
        self.prior_logits = nn.Parameter(torch.zeros(size))

    def _bound(self, batch: Batch, draws: Draws) -> Tensor:
        z, state_cost = self._states(batch, draws)
        return self._joint(batch, z).logsumexp(1) - (state_cost * batch.mask).sum(1)

    def _joint(self, batch: Batch, z: Tensor) -> Tensor:
        """(n, strata): log p(u) p(x, a, r | z, u) of whole sequences."""
        parts = [part[:, :, None] for part in batch]
        steps = self._likelihood(parts, z[:, :, None], self.noise) * batch.mask[..., None]
        return self.prior_logits.log_softmax(0) + steps.sum(1)

    def _prior(self) -> Tensor:
        return self.prior_logits.softmax(0)

    def _support(self, posterior: Tensor) -> tuple[Tensor, Tensor]:
        return self.noise, posterior[:, 0].log()
