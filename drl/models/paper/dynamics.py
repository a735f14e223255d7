"""The published model: one network for each conditional, and its variational bound."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.dynamics import Dynamics, Transition
from drl.models.images.forecast_errors import ForecastErrors, LoggedForecasts
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import EncodedLog
from drl.models.paper.layers import (
    Architecture,
    Batch,
    Combiner,
    DiagonalGaussian,
    GaussianHead,
    SequenceReader,
    side_by_side,
)
from drl.models.paper.repairs import BinnedHead, Bins, Repairs, Residual
from drl.networks import Bilinear, Scaler
from drl.trajectories import Trajectories

_ROWS_AT_ONCE = 4096
_REWARD_BINS = 24  # finer bins show more of the state's effect, and each holds fewer steps
_AGES = 2  # steps that a memory counts: after two frames, the speed is known
_BILINEAR_SCALE = 0.3  # of a state's standard deviation: the unit of the bilinear step
_LEAST_PIXEL_NOISE = 0.05  # of a pixel's range: clean pictures may have components that never move
_NARROW_VARIANCE_BIAS = -2.0  # a first variance as wide as the prior's would hide the state


class PaperDynamics(Dynamics):
    """The networks of eq. 3–6 and 14–18, with a Gaussian u, and their bound of eq. 19.

    With `confounder_dim=0`, u is an empty vector and this is the paper's M_orin.

    Table 2 ends actions in a tanh and rewards in a sigmoid, so the networks see actions from −1
    to 1 and rewards from 0 to 1 over their logged ranges. Discrete actions are one-hot.

    With a memory, a state is z, its last move, and its age from 0 to 1. Only z is drawn, and only
    z makes the observation.

    Attributes:
        p_x, p_a, p_r, p_z: p(x | z, u), p(a | z, u), p(r | z, a, u) and p(z′ | z, a): eq. 3–6.
        u_reader, q_u: q(u | the whole sequence), eq. 14.
        z_reader, q_z: q(z | the last z and a, and the whole sequence), eq. 15 and 16.
        z_encoder: If `filtered`, in place of those two: what x alone says of z.
        q_a, q_r: q(a | x) and q(r | x, a), eq. 17 and 18. They complete a lone observation for
            the readers.
        u_points: (points, confounder_dim) the fixed draws from N(0, I) that eq. 20 averages over.
        pixel_noise: With principal components, the decoder's standard deviation in all of them:
            that of the weakest. A learned one would take the picture for noise, and leave z empty.
        forecast_errors: For filtered images, draws the transition's noise in place of `p_z`.
    """

    pixel_noise: Tensor | None

    def __init__(
        self,
        layout: Layout,
        *,
        state_dim: int,
        confounder_dim: int,
        n_samples: int,
        paper_architecture: bool,
        hidden: int,
        repairs: Repairs,
        draws: Draws,
    ) -> None:
        super().__init__(layout, repairs.components)
        self.repairs = repairs
        self.state_dim = state_dim
        self.memory = repairs.memory and repairs.filtered and layout.images
        self.state_size = 2 * state_dim + 1 if self.memory else state_dim
        self.reward_range = Scaler(1)
        n_points = n_samples if confounder_dim else 1
        self.u_points: Tensor = nn.Buffer(draws.normal((n_points, confounder_dim)))
        coder = self.observations
        architecture = Architecture(
            paper=paper_architecture,
            hidden=hidden,
            observation_shape=(coder.size,) if coder.projects else coder.shape,
            n_features=coder.size,
            draws=draws,
        )
        self._build_generator(architecture, confounder_dim)
        self._build_confounder(architecture, confounder_dim)
        self._build_inference(architecture)
        if repairs.residual:
            self.p_z: nn.Module = Residual(self.p_z)
            self.state_range = Scaler(self.state_size)
        raw_pixels = len(architecture.observation_shape) > 1
        if repairs.residual and repairs.filtered and not raw_pixels:
            self.p_x: nn.Module = Residual(self.p_x, _NARROW_VARIANCE_BIAS)
            self.z_encoder: nn.Module = Residual(self.z_encoder, _NARROW_VARIANCE_BIAS)
        self.register_buffer("pixel_noise", torch.ones(()) if coder.projects else None)
        self.forecast_errors = ForecastErrors() if repairs.filtered and layout.images else None

    def _build_generator(self, architecture: Architecture, confounder_dim: int) -> None:
        """Make the networks of eq. 3–6, which are f₁ to f₈ in Table 2."""
        repairs = self.repairs
        z, a, u = self.state_size, self.actions.size, confounder_dim
        self.p_x = architecture.decoder(self.state_dim + (0 if repairs.blind_decoder else u))
        self.p_a: nn.Module
        self.p_r: nn.Module
        if repairs.binned:
            cells, bins = Bins(self.actions.n_cells, size=a), Bins(_REWARD_BINS, size=1)
            self.p_a = BinnedHead(
                architecture, input_sizes=[z, u], bins=cells, by=None, tables=repairs.tables
            )
            self.p_r = BinnedHead(
                architecture, input_sizes=[z, a, u], bins=bins, by=cells, tables=repairs.tables
            )
        else:
            self.p_a = architecture.joined([z, u], trunk=[200, 200], outputs=a, squash=torch.tanh)
            self.p_r = architecture.joined(
                [z, a, u], trunk=[100, 100], outputs=1, squash=torch.sigmoid
            )
        self.p_z = architecture.joined([z, a], trunk=[100, 100], outputs=self.state_dim)
        self.bilinear = None
        if repairs.bilinear and self.layout.images:
            self.bilinear = Bilinear(
                inputs=z, action_size=a, outputs=self.state_dim, draws=architecture.draws
            )

    def _build_confounder(self, architecture: Architecture, size: int) -> None:
        """Make the networks of eq. 14, which are f₉ and f₁₀ in Table 2."""
        self.u_reader = SequenceReader(architecture, self.actions.size) if size else None
        self.q_u = GaussianHead(architecture.width, size, architecture.draws) if size else None

    def _build_inference(self, architecture: Architecture) -> None:
        """Make the networks of eq. 15–18, which are f₁₁ to f₁₆ in Table 2."""
        a, width, draws = self.actions.size, architecture.width, architecture.draws
        if self.repairs.filtered:
            self.z_encoder = architecture.joined(
                [architecture.encoder([16, 32])], trunk=[100], outputs=self.state_dim
            )
        else:
            self.z_reader = SequenceReader(architecture, a)
            self.q_z = Combiner(state_dim=self.state_dim, action_size=a, width=width, draws=draws)
        if self._has_readers:
            self.q_a = architecture.encoder([16, 32, 32])
            self.q_a.append(GaussianHead(width, a, draws, torch.tanh))
            self.q_r = architecture.joined(
                [architecture.encoder([16, 32, 32]), a],
                trunk=[100],
                outputs=1,
                squash=torch.sigmoid,
            )

    @property
    def _has_readers(self) -> bool:
        """Whether a `SequenceReader` infers u or z."""
        return self.u_reader is not None or not self.repairs.filtered

    # Fitting

    def fit_scales(self, data: Trajectories, draws: Draws) -> None:
        """Take the scales, the principal components and the bins from a log."""
        self.observations.fit(data, draws)
        if self.pixel_noise is not None:
            frames = data.rows.observations
            sample = frames[draws.numpy.integers(len(frames), size=_ROWS_AT_ONCE)]
            self.pixel_noise = self.observations(sample).std(0).min().clamp(min=_LEAST_PIXEL_NOISE)
        self.actions.fit(data, draws)
        rewards = torch.as_tensor(data.rows.rewards[:, None], device=draws.device)
        self.reward_range.fit(rewards)
        if isinstance(self.p_a, BinnedHead) and isinstance(self.p_r, BinnedHead):
            actions = self.actions.to_unit(self.actions(data.rows.actions))
            self.p_a.bins.fit(actions, draws, centres=self.actions.to_unit(self.actions.centres))
            self.p_r.bins.fit(self._reward_to_unit(rewards), draws)

    def bound(self, batch: Batch, draws: Draws) -> tuple[Tensor, Tensor]:
        """For each sequence, one draw of the evidence lower bound (eq. 13), and the terms
        Σₜ log q(a | x) + log q(r | x, a) that eq. 19 adds to it."""
        batch = self._scaled(batch)
        bound = self._evidence_bound(batch, draws)
        if not self._has_readers:
            return bound, torch.zeros_like(bound)
        x, a, r, mask = batch
        auxiliary = self.q_a(x).log_prob(a) + self.q_r(x, a).log_prob(r)
        return bound, (auxiliary * mask).sum(1)

    def fit_forecast_errors(self, blocks: Iterable[EncodedLog], draws: Draws) -> None:
        """Make imagined states stray from their forecasts as those of these logged sequences do."""
        assert self.forecast_errors is not None

        def logged_forecasts(log: EncodedLog) -> LoggedForecasts:
            states, rows = self.infer_states(log), log.index.followed.nonzero()[:, 0]
            forecasts = self._transition(states, self.actions.to_unit(log.actions)).mean[rows]
            errors = states[rows + 1, : self.state_dim] - forecasts
            return LoggedForecasts(forecasts, self._age(states[rows]), errors)

        self.forecast_errors.fit(map(logged_forecasts, blocks), draws)

    def keep_starts(self, states: Tensor, draws: Draws) -> Tensor:
        if self.repairs.residual:
            self.state_range.fit(states)
        return super().keep_starts(states, draws)

    # The methods of `Dynamics`. A posterior is u's means, and then its standard deviations.

    @property
    def averages_paths(self) -> bool:
        return self.forecast_errors is not None

    def infer_states(self, log: EncodedLog) -> Tensor:
        states, _ = self._states(self._scaled(Batch.of(log)), draws=None)
        return states[log.index.mask]

    def posterior(self, log: EncodedLog) -> Tensor:
        return torch.cat(self._q_confounder(self._scaled(Batch.of(log))), -1)

    def first_posterior(self, features: Tensor) -> Tensor:
        if self.u_reader is None:
            return features[:, :0]
        return torch.cat(self._q_confounder(self._completed(features)), -1)

    def filter_step(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        if previous is not None:
            previous = previous[0], self.actions.to_unit(previous[1])
        if not self.repairs.filtered:
            return self.q_z(self.z_reader(self._completed(features))[:, 0], previous).mean
        observed = self.z_encoder(features)
        if previous is None:
            return self._with_memory(observed.standard().times(observed).mean, last_state=None)
        state, action = previous
        return self._with_memory(self._transition(state, action).times(observed).mean, state)

    def next_state(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        transition = self._transition(state, self.actions.to_unit(action))
        if draws is None or self.forecast_errors is None:
            z = transition.draw(draws)
        else:
            z = self.forecast_errors.draw(transition.mean, self._age(state), draws)
        next_state = self._with_memory(z, state)
        # Residual steps add up, and beyond the logged states nothing has taught them to turn back.
        return self.state_range.clamp(next_state) if self.repairs.residual else next_state

    def decode(self, state: Tensor, confounder: Tensor) -> Tensor:
        return self._observation(state, confounder).mean

    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        if posterior is None:
            return draws.normal((n, self.u_points.shape[1]))
        mean, scale = posterior.tensor_split(2, -1)
        return DiagonalGaussian(mean, scale).draw(draws)

    def draw_logged_action(self, state: Tensor, confounder: Tensor, draws: Draws) -> Tensor:
        return self.actions.clamp(self.actions.from_unit(self.p_a(state, confounder).draw(draws)))

    def draw_step(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Transition:
        unit_reward = self.p_r(state, self.actions.to_unit(action), confounder).draw(draws)
        reward = self._reward_from_unit(unit_reward[..., 0])
        return Transition(reward, torch.ones_like(reward), self.next_state(state, action, draws))

    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        posterior = self._prior() if posterior is None else posterior
        return self._mean_reward(state, action, posterior, given_action=False)

    def observational_reward(
        self, state: Tensor, action: Tensor, belief: Tensor | None = None
    ) -> Tensor:
        return self._mean_reward(state, action, self._prior(), given_action=True)

    # The confounder. `CategoricalDynamics` replaces the first three.

    def _evidence_bound(self, batch: Batch, draws: Draws) -> Tensor:
        """(n,): Σₜ [log p(x, a, r | z, u) − KL(q(zₜ) ‖ p(zₜ | zₜ₋₁, aₜ₋₁))] − KL(q(u) ‖ N(0, I)),
        at one draw of z and u."""
        q_u = self._q_confounder(batch)
        u = q_u.draw(draws)[:, None]
        z, state_divergences = self._states(batch, draws)
        by_step = (self._log_likelihood(batch, z, u) - state_divergences) * batch.mask
        return by_step.sum(1) - q_u.divergence(q_u.standard())

    def _prior(self) -> Tensor:
        """p(u) in the form of one row of a posterior: means of 0, and standard deviations of 1."""
        zeros = torch.zeros_like(self.u_points[0])
        return torch.cat([zeros, zeros + 1])

    def _quadrature(self, posterior: Tensor) -> tuple[Tensor, Tensor]:
        """For an (n, ·) posterior, the (n, points, confounder_dim) values of u to average over,
        and their (n, points) log-weights."""
        mean, scale = posterior[:, None].tensor_split(2, -1)
        return mean + scale * self.u_points, mean.new_zeros(len(mean), len(self.u_points))

    def _q_confounder(self, batch: Batch) -> DiagonalGaussian:
        """q(u) of eq. 14, (n, confounder_dim), from the LSTM's mean output over the steps."""
        if self.u_reader is None or self.q_u is None:
            nothing = batch.features.new_zeros(len(batch.features), 0)
            return DiagonalGaussian(nothing, nothing)
        return self.q_u(self.u_reader(batch).sum(1) / batch.mask.sum(1, keepdim=True))

    def _mean_reward(
        self, state: Tensor, action: Tensor, posterior: Tensor, *, given_action: bool
    ) -> Tensor:
        """(n,): Σᵤ w(u) E[r | z, a, u] in the log's units (eq. 20), with u from `posterior`.

        If `given_action`, each weight w(u) is also multiplied by p(a | z, u).
        """
        n_rows = max(1, _ROWS_AT_ONCE // len(self.u_points))
        states = state[:, None].split(n_rows)
        actions = self.actions.to_unit(action)[:, None].split(n_rows)
        posteriors = posterior.expand(len(state), -1).split(n_rows)
        means = []
        for z, a, q in zip(states, actions, posteriors, strict=True):
            u, log_weights = self._quadrature(q)
            if given_action:
                log_weights = log_weights + self.p_a(z, u).log_prob(a)
            means.append((log_weights.softmax(1) * self.p_r(z, a, u).mean[..., 0]).sum(1))
        return self._reward_from_unit(torch.cat(means))

    # The state. Here actions and rewards are on the networks' scales.

    def _states(self, batch: Batch, draws: Draws | None) -> tuple[Tensor, Tensor]:
        """An (n, T, size) path of states from q, or of its means without `draws`; and each step's
        (n, T) divergence of q from the transition, which at the first step is N(0, I)."""
        if self.repairs.filtered:
            return self._filtered_states(batch, draws)
        return self._smoothed_states(batch, draws)

    def _smoothed_states(self, batch: Batch, draws: Draws | None) -> tuple[Tensor, Tensor]:
        """The states and divergences by eq. 16, in which each state reads the whole sequence."""
        path, posteriors, previous = [], [], None
        summaries = self.z_reader(batch).unbind(1)
        for hidden, action in zip(summaries, batch.actions.unbind(1), strict=True):
            posteriors.append(self.q_z(hidden, previous))
            path.append(posteriors[-1].draw(draws))
            previous = path[-1], action
        z, q_z = torch.stack(path, 1), DiagonalGaussian.stack(posteriors)
        first, later = q_z.at(slice(1)), q_z.at(slice(1, None))
        of_first = first.divergence(first.standard())
        of_later = later.divergence(self._transition(z[:, :-1], batch.actions[:, :-1]))
        return z, torch.cat([of_first, of_later], 1)

    def _filtered_states(self, batch: Batch, draws: Draws | None) -> tuple[Tensor, Tensor]:
        """The states and divergences by q(zₜ) ∝ p(zₜ | zₜ₋₁, aₜ₋₁) · z_encoder(xₜ), in which each
        state reads only the observations so far, and the actions before it."""
        means, scales = self.z_encoder(batch.features)
        path, priors, posteriors = [], [], []
        state = None
        for step, observed in enumerate(map(DiagonalGaussian, means.unbind(1), scales.unbind(1))):
            if state is None:
                priors.append(observed.standard())
            else:
                priors.append(self._transition(state, batch.actions[:, step - 1]))
            posteriors.append(priors[-1].times(observed))
            state = self._with_memory(posteriors[-1].draw(draws), state)
            path.append(state)
        q_z, p_z = DiagonalGaussian.stack(posteriors), DiagonalGaussian.stack(priors)
        return torch.stack(path, 1), q_z.divergence(p_z)

    def _transition(self, state: Tensor, action: Tensor) -> DiagonalGaussian:
        """p(z′ | z, a) of eq. 6, with the bilinear step if there is one."""
        gaussian = self.p_z(state, action)
        if self.bilinear is None:
            return gaussian
        return gaussian._replace(
            mean=gaussian.mean + _BILINEAR_SCALE * self.bilinear(state, action)
        )

    def _with_memory(self, z: Tensor, last_state: Tensor | None) -> Tensor:
        """The state in which `z` follows `last_state`: with a memory, (z, z − the last z, age)."""
        if not self.memory:
            return z
        if last_state is None:
            return nn.functional.pad(z, (0, self.state_dim + 1))
        age = (self._age(last_state).detach() + 1 / _AGES).clamp(max=1)
        return torch.cat([z, z - last_state[..., : self.state_dim], age], -1)

    def _age(self, state: Tensor) -> Tensor:
        """(..., 1): a state's age; 0 without a memory."""
        return state[..., -1:] * self.memory

    def _observation(self, state: Tensor, u: Tensor) -> DiagonalGaussian:
        """p(x | z, u) of eq. 3."""
        z = state[..., : self.state_dim]
        gaussian = self.p_x(z if self.repairs.blind_decoder else side_by_side([z, u]))
        return gaussian if self.pixel_noise is None else gaussian._replace(scale=self.pixel_noise)

    def _log_likelihood(self, batch: Batch, z: Tensor, u: Tensor) -> Tensor:
        """log p(x | z, u) + log p(a | z, u) + log p(r | z, a, u) of each step (eq. 3–5)."""
        return (
            self._observation(z, u).log_prob(batch.features)
            + self.p_a(z, u).log_prob(batch.actions)
            + self.p_r(z, batch.actions, u).log_prob(batch.rewards)
        )

    def _completed(self, features: Tensor) -> Batch:
        """Lone observations as sequences of one step, with the action and the reward that q(a | x)
        and q(r | x, a) expect (sec. 4.1)."""
        x = features[:, None]
        a = self.q_a(x).mean
        return Batch(x, a, self.q_r(x, a).mean, x.new_ones(len(x), 1, dtype=torch.bool))

    def _scaled(self, batch: Batch) -> Batch:
        """`batch` on the networks' scales. Its padding repeats the first step, since zeros would
        skew the batch normalisations."""

        def repadded(values: Tensor) -> Tensor:
            return torch.where(batch.mask[..., None], values, values[:, :1])

        return Batch(
            features=repadded(batch.features),
            actions=repadded(self.actions.to_unit(batch.actions)),
            rewards=repadded(self._reward_to_unit(batch.rewards)),
            mask=batch.mask,
        )

    def _reward_to_unit(self, rewards: Tensor) -> Tensor:
        """Rewards rescaled so that their logged range is 0 to 1."""
        low, high = self.reward_range.low, self.reward_range.high
        return ((rewards - low) / (high - low).clamp(min=1e-12)).float()

    def _reward_from_unit(self, unit_rewards: Tensor) -> Tensor:
        """Rewards on the scale of 0 to 1, back in the log's units."""
        low, high = self.reward_range.low, self.reward_range.high
        return low + unit_rewards * (high - low)
