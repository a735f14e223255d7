"""The published model: one network for each conditional, and its variational bound."""

from __future__ import annotations

import torch
from torch import Tensor

from drl.models.dynamics import Batch, Dynamics, Transition
from drl.models.layout import Layout
from drl.models.paper_networks import Blocks, Combiner, DiagonalGaussian, Head, Reader
from drl.models.steps import Steps
from drl.networks import Draws, Scaler

_ROWS_AT_ONCE = 4096


class PaperDynamics(Dynamics):
    """Eq. 3–6 and 14–20. With `confounder_dim=0`, u is an empty vector and this is M_orin.

    Table 2 ends actions in a tanh and rewards in a sigmoid, so the networks see actions from −1
    to 1 and rewards from 0 to 1 over their logged ranges. Discrete actions are one-hot.
    """

    noise: Tensor
    """The fixed standard normal draws of eq. 20."""

    def __init__(
        self,
        layout: Layout,
        state_dim: int,
        confounder_dim: int,
        n_samples: int,
        paper: bool,
        hidden: int,
        draws: Draws,
    ) -> None:
        super().__init__(layout, components=None)
        z, u, a, x = state_dim, confounder_dim, self.actions.size, self.observations.size
        blocks = Blocks(paper, hidden, self.observations.shape, x, draws)
        self.reward_range = Scaler(1)
        self.register_buffer("noise", draws.normal(n_samples if u else 1, u))

        self.p_x = blocks.decoder(z + u)  # f₁, f₂
        self.p_a = blocks.joined([z, u], [200, 200], a, torch.tanh)  # f₃, f₄
        self.p_r = blocks.joined([z, a, u], [100, 100], 1, torch.sigmoid)  # f₅, f₆
        self.p_z = blocks.joined([z, a], [100, 100], z)  # f₇, f₈
        self.u_reader = Reader(blocks, a) if u else None  # f₉, f₁₀
        self.q_u = Head(blocks.width, u, draws, None) if u else None
        self.z_reader = Reader(blocks, a)  # f₁₁, f₁₂
        self.q_z = Combiner(z, a, blocks.width, draws)
        self.q_a = blocks.encoder(16, 32, 32)  # f₁₃, f₁₄
        self.q_a.append(Head(blocks.width, a, draws, torch.tanh))
        self.q_r = blocks.joined(
            [blocks.encoder(16, 32, 32), a], [100], 1, torch.sigmoid
        )  # f₁₅, f₁₆

    def bound(self, batch: Batch, draws: Draws) -> tuple[Tensor, Tensor]:
        """For each sequence, one draw of the bound of eq. 13, and the terms that eq. 19 adds."""
        x, a, r, mask = self._scaled(batch)
        q_u = self._confounder(x, a, r, mask)
        u = q_u.draw(draws)[:, None]
        z, q_z = self._states(x, a, r, mask, draws)

        likelihood = (
            self._observation(z, u).log_prob(x)
            + self.p_a(z, u).log_prob(a)
            + self.p_r(z, a, u).log_prob(r)
        )
        first, later = (
            DiagonalGaussian(*(p[:, t] for p in q_z)) for t in (slice(1), slice(1, None))
        )
        state_cost = torch.cat(
            [first.divergence(first.standard()), later.divergence(self.p_z(z[:, :-1], a[:, :-1]))],
            1,
        )
        bound = ((likelihood - state_cost) * mask).sum(1) - q_u.divergence(q_u.standard())
        auxiliary = self.q_a(x).log_prob(a) + self.q_r(x, a).log_prob(r)
        return bound, (auxiliary * mask).sum(1)

    def infer(self, steps: Steps) -> Tensor:
        return self._states(*self._scaled(Batch.of(steps)), None)[0][steps.index.mask]

    def posterior(self, steps: Steps) -> Tensor:
        return torch.cat(self._confounder(*self._scaled(Batch.of(steps))), -1)

    def glance(self, features: Tensor) -> Tensor:
        return torch.cat(self._confounder(*self._completed(features)), -1)

    def track(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        if previous is not None:
            previous = previous[0], self.actions.to_unit(previous[1])
        return self.q_z(self.z_reader(*self._completed(features))[:, 0], previous).mean

    def imagine(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        return self.p_z(state, self.actions.to_unit(action)).draw(draws)

    def decode(self, state: Tensor, confounder: Tensor) -> Tensor:
        return self._observation(state, confounder).mean

    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        if posterior is None:
            return draws.normal(n, self.noise.shape[1])
        return DiagonalGaussian(*posterior.tensor_split(2, -1)).draw(draws)

    def behave(self, state: Tensor, confounder: Tensor, draws: Draws) -> Tensor:
        return self.actions.clamp(self.actions.from_unit(self.p_a(state, confounder).draw(draws)))

    def advance(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Transition:
        unit = self.p_r(state, self.actions.to_unit(action), confounder).draw(draws)
        reward = self._in_units(unit[..., 0])
        return Transition(reward, torch.ones_like(reward), self.imagine(state, action, draws))

    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        return self._average(state, action, posterior, condition=False)

    def seen_reward(self, state: Tensor, action: Tensor, belief: Tensor | None = None) -> Tensor:
        return self._average(state, action, None, condition=True)

    def _average(
        self, state: Tensor, action: Tensor, posterior: Tensor | None, condition: bool
    ) -> Tensor:
        """Eq. 20. To `condition`, each draw of u is weighted by p(a | z, u)."""
        if posterior is None:
            posterior = torch.cat(DiagonalGaussian(self.noise[0], self.noise[0]).standard())
        parts = state, self.actions.to_unit(action), posterior.expand(*state.shape[:-1], -1)
        rows, means = max(1, _ROWS_AT_ONCE // len(self.noise)), []
        for z, a, q in zip(*(p.flatten(0, -2)[:, None].split(rows) for p in parts), strict=True):
            centre, scale = q.tensor_split(2, -1)
            u = centre + scale * self.noise
            mean = self.p_r(z, a, u).mean[..., 0]
            weights = self.p_a(z, u).log_prob(a) if condition else torch.zeros_like(mean)
            means.append((weights.softmax(1) * mean).sum(1))
        return self._in_units(torch.cat(means).view(state.shape[:-1]))

    def _observation(self, z: Tensor, u: Tensor) -> DiagonalGaussian:
        return self.p_x(torch.cat([z, u.expand(*z.shape[:-1], -1)], -1))

    def _confounder(self, x: Tensor, a: Tensor, r: Tensor, mask: Tensor) -> DiagonalGaussian:
        """Eq. 14, from the LSTM's mean over the steps."""
        if self.u_reader is None or self.q_u is None:
            return DiagonalGaussian(x.new_zeros(len(x), 0), x.new_ones(len(x), 0))
        return self.q_u(self.u_reader(x, a, r, mask).sum(1) / mask.sum(1, keepdim=True))

    def _states(
        self, x: Tensor, a: Tensor, r: Tensor, mask: Tensor, draws: Draws | None
    ) -> tuple[Tensor, DiagonalGaussian]:
        """Eq. 16: a path of states, and the distribution that each was drawn from."""
        path, posteriors, previous = [], [], None
        for hidden, action in zip(self.z_reader(x, a, r, mask).unbind(1), a.unbind(1), strict=True):
            posteriors.append(self.q_z(hidden, previous))
            path.append(posteriors[-1].draw(draws))
            previous = path[-1], action
        means, scales = (torch.stack(part, 1) for part in zip(*posteriors, strict=True))
        return torch.stack(path, 1), DiagonalGaussian(means, scales)

    def _completed(self, features: Tensor) -> Batch:
        """Sec. 4.1: a lone observation, with the action and reward that eq. 17 and 18 expect."""
        x = features[:, None]
        a = self.q_a(x).mean
        return Batch(x, a, self.q_r(x, a).mean, x.new_ones(len(x), 1, dtype=torch.bool))

    def _scaled(self, batch: Batch) -> Batch:
        """The batch on the networks' scales. For the batch norms, padding repeats step one."""
        low, high = self.reward_range.low, self.reward_range.high
        rewards = ((batch.rewards[..., None] - low) / (high - low).clamp(min=1e-12)).float()
        parts = batch.features, self.actions.to_unit(batch.actions), rewards
        x, a, r = (torch.where(batch.mask[..., None], part, part[:, :1]) for part in parts)
        return Batch(x, a, r, batch.mask)

    def _in_units(self, unit: Tensor) -> Tensor:
        return self.reward_range.low + unit * (self.reward_range.high - self.reward_range.low)
