"""The published model: one network for each conditional, and its variational bound."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from drl.models.dynamics import Batch, Dynamics, Transition
from drl.models.images.forecast_errors import Surprises
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import CodedLog
from drl.models.paper.layers import Architecture, Combiner, DiagonalGaussian, Head, Reader
from drl.models.paper.repairs import REWARD_BINS, SHARP, BinnedHead, Bins, Repairs, Residual
from drl.networks import Bilinear, Draws, Scaler
from drl.trajectories import Trajectories

_ROWS_AT_ONCE = 4096
_AGES = 2  # steps that a memory counts: after two frames, the speed is known
_MOVE = 0.3  # of a state's spread: the unit of the bilinear step
_LEAST_NOISE = 0.05  # of a pixel's range: clean pictures may have components that never move


class PaperDynamics(Dynamics):
    """Eq. 3–6 and 14–20. With `confounder_dim=0`, u is an empty vector and this is M_orin.

    Table 2 ends actions in a tanh and rewards in a sigmoid, so the networks see actions from −1
    to 1 and rewards from 0 to 1 over their logged ranges. Discrete actions are one-hot.

    With a memory, a state is z, its last move, and its age from 0 to 1. Only z is drawn, and only
    z makes the observation.
    """

    noise: Tensor
    """The fixed standard normal draws of eq. 20."""
    pixel_noise: Tensor | None
    """The spread of an image's weakest component, which is the decoder's noise in all of them.
    A learned noise would take the picture for noise, and leave z empty."""

    def __init__(
        self,
        layout: Layout,
        state_dim: int,
        confounder_dim: int,
        n_samples: int,
        paper: bool,
        hidden: int,
        draws: Draws,
        repairs: Repairs = Repairs(),  # noqa: B008 (frozen)
    ) -> None:
        super().__init__(layout, repairs.components)
        self.repairs = repairs
        z, u, a, x = state_dim, confounder_dim, self.actions.size, self.observations.size
        shape = (x,) if self.observations.projects else self.observations.shape
        blocks = Architecture(paper, hidden, shape, x, draws)
        self.width, self.memory = z, repairs.memory and repairs.filtered and layout.images
        state = 2 * z + 1 if self.memory else z
        self.reward_range = Scaler(1)
        self.register_buffer("noise", draws.normal(n_samples if u else 1, u))

        self.p_x = blocks.decoder(z if repairs.blind_decoder else z + u)  # f₁, f₂
        self.p_a: nn.Module  # f₃, f₄
        self.p_r: nn.Module  # f₅, f₆
        if repairs.binned:
            cells, bins = Bins(layout.n_cells, a), Bins(REWARD_BINS, 1)
            self.p_a = BinnedHead(blocks, [state, u], cells, None, repairs.tables)
            self.p_r = BinnedHead(blocks, [state, a, u], bins, cells, repairs.tables)
        else:
            self.p_a = blocks.joined([state, u], [200, 200], a, torch.tanh)
            self.p_r = blocks.joined([state, a, u], [100, 100], 1, torch.sigmoid)
        self.p_z: nn.Module = blocks.joined([state, a], [100, 100], z)  # f₇, f₈
        self.bilinear = Bilinear(state, a, z, draws) if repairs.bilinear and layout.images else None
        self._build_confounder(blocks, u)  # f₉, f₁₀
        if repairs.filtered:
            self.corrector: nn.Module = blocks.joined([blocks.encoder(16, 32)], [100], z)
        else:
            self.z_reader = Reader(blocks, a)  # f₁₁, f₁₂
            self.q_z = Combiner(z, a, blocks.width, draws)
        if repairs.residual:
            self.p_z, self.state_range = Residual(self.p_z), Scaler(state)
        if repairs.residual and repairs.filtered and len(shape) == 1:  # not for raw pixels
            self.p_x, self.corrector = Residual(self.p_x, SHARP), Residual(self.corrector, SHARP)
        self.register_buffer("pixel_noise", torch.ones(()) if self.observations.projects else None)
        self.surprises = Surprises() if repairs.filtered and layout.images else None
        # Eq. 17 and 18 serve only to give a reader the action and reward of a lone observation.
        self.has_readers = self.u_reader is not None or not repairs.filtered
        if self.has_readers:
            self.q_a = blocks.encoder(16, 32, 32)  # f₁₃, f₁₄
            self.q_a.append(Head(blocks.width, a, draws, torch.tanh))
            self.q_r = blocks.joined(  # f₁₅, f₁₆
                [blocks.encoder(16, 32, 32), a], [100], 1, torch.sigmoid
            )

    def measure(self, data: Trajectories, draws: Draws) -> None:
        """Take the scales and the bins from a log."""
        self.observations.fit(data, draws)
        if self.pixel_noise is not None:
            frames = data.rows.observations
            sample = frames[draws.numpy.integers(len(frames), size=_ROWS_AT_ONCE)]
            self.pixel_noise = self.observations(sample).std(0).min().clamp(min=_LEAST_NOISE)
        self.actions.fit(data, draws)
        rewards = torch.as_tensor(data.rows.rewards[:, None], device=draws.device)
        self.reward_range.fit(rewards)
        if isinstance(self.p_a, BinnedHead) and isinstance(self.p_r, BinnedHead):
            unit = self.actions.to_unit
            actions = unit(self.actions(data.rows.actions))
            self.p_a.bins.fit(actions, draws, unit(self.actions.centres))
            self.p_r.bins.fit(self._to_unit(rewards), draws)

    @property
    def branches(self) -> bool:
        return self.surprises is not None

    def keep_surprises(self, blocks: Iterable[CodedLog], draws: Draws) -> None:
        """Make imagined states stray from their forecasts as these filtered ones do."""
        assert self.surprises is not None

        def surprise(steps: CodedLog) -> tuple[Tensor, ...]:
            z, rows = self.infer(steps), steps.index.followed.nonzero()[:, 0]
            forecast = self._forecast(z, self.actions.to_unit(steps.actions)).mean[rows]
            return forecast, self._age(z[rows]), z[rows + 1, : self.width] - forecast

        self.surprises.fit(map(surprise, blocks), draws)

    def keep_starts(self, states: Tensor, draws: Draws) -> Tensor:
        if self.repairs.residual:
            self.state_range.fit(states)
        return super().keep_starts(states, draws)

    def bound(self, batch: Batch, draws: Draws) -> tuple[Tensor, Tensor]:
        """For each sequence, one draw of the bound of eq. 13, and the terms that eq. 19 adds."""
        scaled = self._scaled(batch)
        x, a, r, mask = scaled
        bound = self._bound(scaled, draws)
        if not self.has_readers:
            return bound, torch.zeros_like(bound)
        auxiliary = self.q_a(x).log_prob(a) + self.q_r(x, a).log_prob(r)
        return bound, (auxiliary * mask).sum(1)

    def infer(self, steps: CodedLog) -> Tensor:
        return self._states(self._scaled(Batch.of(steps)), None)[0][steps.index.mask]

    def posterior(self, steps: CodedLog) -> Tensor:
        return torch.cat(self._confounder(self._scaled(Batch.of(steps))), -1)

    def glance(self, features: Tensor) -> Tensor:
        if self.u_reader is None:
            return features[:, :0]
        return torch.cat(self._confounder(self._completed(features)), -1)

    def track(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        if previous is not None:
            previous = previous[0], self.actions.to_unit(previous[1])
        if not self.repairs.filtered:
            return self.q_z(self.z_reader(*self._completed(features))[:, 0], previous).mean
        seen = self.corrector(features)
        prior = seen.standard() if previous is None else self._forecast(*previous)
        return self._remembering(prior.times(seen).mean, previous and previous[0])

    def imagine(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        forecast = self._forecast(state, self.actions.to_unit(action))
        if draws is None or self.surprises is None:
            following = forecast.draw(draws)
        else:
            following = self.surprises.follow(forecast.mean, self._age(state), draws)
        following = self._remembering(following, state)
        # Steps add up, and beyond the logged states nothing has taught them to turn back.
        return self.state_range.clamp(following) if self.repairs.residual else following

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

    def _build_confounder(self, blocks: Architecture, size: int) -> None:
        self.u_reader = Reader(blocks, self.actions.size) if size else None
        self.q_u = Head(blocks.width, size, blocks.draws, None) if size else None

    def _bound(self, batch: Batch, draws: Draws) -> Tensor:
        q_u = self._confounder(batch)
        u = q_u.draw(draws)[:, None]
        z, state_cost = self._states(batch, draws)
        steps = (self._likelihood(batch, z, u) - state_cost) * batch.mask
        return steps.sum(1) - q_u.divergence(q_u.standard())

    def _likelihood(self, batch: Sequence[Tensor], z: Tensor, u: Tensor) -> Tensor:
        """log p(x, a, r | z, u), eq. 3–5."""
        x, a, r = batch[:3]
        return (
            self._observation(z, u).log_prob(x)
            + self.p_a(z, u).log_prob(a)
            + self.p_r(z, a, u).log_prob(r)
        )

    def _average(
        self, state: Tensor, action: Tensor, posterior: Tensor | None, condition: bool
    ) -> Tensor:
        """Eq. 20. To `condition`, each value of u is weighted by p(a | z, u)."""
        posterior = self._prior() if posterior is None else posterior
        parts = state, self.actions.to_unit(action), posterior.expand(*state.shape[:-1], -1)
        rows, means = max(1, _ROWS_AT_ONCE // len(self.noise)), []
        for z, a, q in zip(*(p.flatten(0, -2)[:, None].split(rows) for p in parts), strict=True):
            u, weights = self._support(q)
            if condition:
                weights = weights + self.p_a(z, u).log_prob(a)
            means.append((weights.softmax(1) * self.p_r(z, a, u).mean[..., 0]).sum(1))
        return self._in_units(torch.cat(means).view(state.shape[:-1]))

    def _prior(self) -> Tensor:
        """p(u), in the form of a posterior."""
        return torch.cat(DiagonalGaussian(self.noise[0], self.noise[0]).standard())

    def _support(self, posterior: Tensor) -> tuple[Tensor, Tensor]:
        """From (n, 1, ·), the values of u to average over, and their log-weights, (n, values)."""
        centre, scale = posterior.tensor_split(2, -1)
        return centre + scale * self.noise, centre.new_zeros(len(centre), len(self.noise))

    def _forecast(self, state: Tensor, action: Tensor) -> DiagonalGaussian:
        """Eq. 6."""
        prior = self.p_z(state, action)
        if self.bilinear is None:
            return prior
        return prior._replace(mean=prior.mean + _MOVE * self.bilinear(state, action))

    def _remembering(self, z: Tensor, last: Tensor | None) -> Tensor:
        """The state in which `z` follows the `last` one."""
        if not self.memory:
            return z
        if last is None:
            return nn.functional.pad(z, (0, self.width + 1))
        age = (self._age(last).detach() + 1 / _AGES).clamp(max=1)
        return torch.cat([z, z - last[..., : self.width], age], -1)

    def _age(self, state: Tensor) -> Tensor:
        """(..., 1): 0 without a memory."""
        return state[..., -1:] * self.memory

    def _observation(self, z: Tensor, u: Tensor) -> DiagonalGaussian:
        z = z[..., : self.width]
        if not self.repairs.blind_decoder:
            leading = torch.broadcast_shapes(z.shape[:-1], u.shape[:-1])
            z = torch.cat([z.expand(*leading, -1), u.expand(*leading, -1)], -1)
        seen = self.p_x(z)
        return seen if self.pixel_noise is None else seen._replace(scale=self.pixel_noise)

    def _confounder(self, batch: Batch) -> DiagonalGaussian:
        """Eq. 14, from the LSTM's mean over the steps."""
        x, mask = batch.features, batch.mask
        if self.u_reader is None or self.q_u is None:
            return DiagonalGaussian(x.new_zeros(len(x), 0), x.new_ones(len(x), 0))
        return self.q_u(self.u_reader(*batch).sum(1) / mask.sum(1, keepdim=True))

    def _states(self, batch: Batch, draws: Draws | None) -> tuple[Tensor, Tensor]:
        """A path of states, and each step's divergence from the transition."""
        return (self._filter if self.repairs.filtered else self._smooth)(batch, draws)

    def _smooth(self, batch: Batch, draws: Draws | None) -> tuple[Tensor, Tensor]:
        """Eq. 16: each state reads the whole sequence."""
        path, posteriors, previous, a = [], [], None, batch.actions
        for hidden, action in zip(self.z_reader(*batch).unbind(1), a.unbind(1), strict=True):
            posteriors.append(self.q_z(hidden, previous))
            path.append(posteriors[-1].draw(draws))
            previous = path[-1], action
        z, q_z = torch.stack(path, 1), DiagonalGaussian.stack(posteriors)
        first, later = (
            DiagonalGaussian(*(p[:, t] for p in q_z)) for t in (slice(1), slice(1, None))
        )
        costs = (
            first.divergence(first.standard()),
            later.divergence(self._forecast(z[:, :-1], a[:, :-1])),
        )
        return z, torch.cat(costs, 1)

    def _filter(self, batch: Batch, draws: Draws | None) -> tuple[Tensor, Tensor]:
        """Each state reads the observations so far, and the actions before it."""
        means, scales = self.corrector(batch.features)
        path: list[Tensor] = []
        priors, posteriors = [], []
        for step, seen in enumerate(map(DiagonalGaussian, means.unbind(1), scales.unbind(1))):
            last = path[-1] if step else None
            prior = (
                self._forecast(path[-1], batch.actions[:, step - 1]) if step else seen.standard()
            )
            priors.append(prior)
            posteriors.append(prior.times(seen))
            path.append(self._remembering(posteriors[-1].draw(draws), last))
        q_z, p_z = map(DiagonalGaussian.stack, (posteriors, priors))
        return torch.stack(path, 1), q_z.divergence(p_z)

    def _completed(self, features: Tensor) -> Batch:
        """Sec. 4.1: a lone observation, with the action and reward that eq. 17 and 18 expect."""
        x = features[:, None]
        a = self.q_a(x).mean
        return Batch(x, a, self.q_r(x, a).mean, x.new_ones(len(x), 1, dtype=torch.bool))

    def _scaled(self, batch: Batch) -> Batch:
        """The batch on the networks' scales. For the batch norms, padding repeats step one."""
        rewards = self._to_unit(batch.rewards[..., None])
        parts = batch.features, self.actions.to_unit(batch.actions), rewards
        x, a, r = (torch.where(batch.mask[..., None], part, part[:, :1]) for part in parts)
        return Batch(x, a, r, batch.mask)

    def _to_unit(self, rewards: Tensor) -> Tensor:
        low, high = self.reward_range.low, self.reward_range.high
        return ((rewards - low) / (high - low).clamp(min=1e-12)).float()

    def _in_units(self, unit: Tensor) -> Tensor:
        return self.reward_range.low + unit * (self.reward_range.high - self.reward_range.low)
