"""Fits the staged form: first the state filter, then the strata, then the reward."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from drl.models.default.checks.dependence import dependence
from drl.models.default.checks.diagnostics import TEST_LEVEL
from drl.models.default.dynamics import count_support
from drl.models.default.mixture.next_code import NOISE_FLOOR, StateVariable, find_variables
from drl.models.default.selection import Gain, StrataEvidence
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.default.staged.reward import RewardInputs
from drl.models.default.state_filter import NO_CHANGE, SHORT_CODE, FilterShape, code_size_for
from drl.models.images.forecast_errors import FORECAST_SEQUENCES, ForecastErrors
from drl.models.inputs.steps import STEPS_AT_ONCE, EncodedLog, blocks, in_blocks
from drl.training import Loss, Trainer

_WINDOW = 12  # steps of a sequence that the filter trains on at once
_MOST_STRATA = 6  # repeated actions seldom tell more apart
_TESTED_SEQUENCES = 20_000  # enough to show any dependence that matters
_MEMORY_SHARE = 0.02  # of a step's squared change, that an earlier step must explain
_PERSISTENT_SHARE = 0.005  # the same for earlier forecast errors; a false alarm only costs time


class StagedTraining:
    """Trains `network` on `log`, a stage at a time. Each stage is frozen before the next.

    Call `fit_filter`, `keep_states`, `fit_strata` and `fit_reward`, in that order. `effort` scales
    every stage's number of gradient steps.
    """

    def __init__(
        self,
        network: StagedDynamics,
        log: EncodedLog,
        trainer: Trainer,
        *,
        effort: float,
        learning_rate: float,
    ) -> None:
        self.network = network
        self.log = log
        self.trainer = trainer
        self.effort = effort
        self.learning_rate = learning_rate

    @cached_property
    def moving_variables(self) -> list[StateVariable]:
        """The observed columns that change within a sequence."""
        variables = find_variables(self.network.layout, self.log.features, self.log.index)
        return [variable for variable in variables if variable.moves]

    def fit_filter(self, code_size: int | None, *, memory: bool) -> None:
        """Stage 1: attach and train a state filter.

        Images first get codes of `code_size` numbers, which by default depends on how rich they
        are. The transition is then refined on those codes, which is cheap.
        """
        features, index, images = self.log.features, self.log.index, self.network.layout.images
        code_size = (code_size or code_size_for(features)) if images else features.shape[1]
        linear = images and code_size > SHORT_CODE
        shape = FilterShape(code_size, memory=memory, longest=index.longest, linear=linear)
        self.network.add_filter(shape, self.trainer.draws)
        state_filter = self.network.filter

        if images:
            codes = self._fit_image_codes()
            memory_steps = 500 if linear else 2000  # the codes' training has begun the transition's
        else:
            codes, memory_steps = features, 4500
            changes = codes.diff(dim=0)[index.followed[:-1]]
            state_filter.usual_change = changes.square().mean(0).sqrt().clamp(min=NO_CHANGE)
        self._train_filter(
            "transition with memory" if memory else "transition",
            state_filter.transition_loss,
            codes,
            steps=memory_steps if memory else 2000,
            batch_rows=1280 if memory else 640,
        )

    def needs_memory(self) -> bool:
        """Whether the filter's error at step t is predicted by xₜ₋₂, xₜ₋₁ and aₜ₋₂."""
        log = self.log[:_TESTED_SEQUENCES]
        errors, _ = self._forecast_errors(log)
        t = (log.index.position > 1).nonzero()[:, 0]
        earlier = torch.cat([log.features[t - 2], log.features[t - 1], log.actions[t - 2]], -1)
        share, pvalue = dependence(errors[t - 1], earlier, clusters=log.index.owner[t])
        return share > _MEMORY_SHARE and pvalue < TEST_LEVEL

    def forecast_errors_persist(self) -> bool:
        """Whether the mean of an episode's earlier forecast errors predicts its next, in direction
        or in size. That is what a stratum which moves the state would cause."""
        log = self.log[:_TESTED_SEQUENCES]
        index = log.index
        errors, noise = self._forecast_errors(log)
        noisy = errors[index.followed].square().mean(0) > NOISE_FLOOR**2
        excess_sizes = errors.abs() - noise * (2 / torch.pi) ** 0.5  # E|ε| = σ √(2/π)
        residuals = torch.cat([errors[:, noisy], excess_sizes[:, noisy]], 1)
        rows = index.followed & (index.position > 0)
        earlier_means = index.total_before(residuals)[rows] / index.position[rows, None]
        share, pvalue = dependence(residuals[rows], earlier_means, clusters=index.owner[rows])
        return share > _PERSISTENT_SHARE and pvalue < TEST_LEVEL

    def fit_forecast_errors(self, states: Tensor) -> None:
        """Give an image's filter the errors of its forecasts from the log's (rows, size) states."""
        state_filter, log = self.network.filter, self.log
        rows, index = log.index.pick(self.trainer.training[:FORECAST_SEQUENCES])
        rows = rows[index.followed & (index.position < _WINDOW)]
        forecasts = (
            state_filter.logged_forecasts(states[part], log.actions[part], log.features[part + 1])
            for part in rows.split(STEPS_AT_ONCE)
        )
        state_filter.forecast_errors = ForecastErrors().fit(forecasts, self.trainer.draws)

    def keep_states(self, states: Tensor) -> None:
        """Keep the log's (rows, size) filtered states: for the later stages, and as starts."""
        network, actions = self.network, self.log.actions
        network.keep_starts(states, self.trainer.draws)
        values = in_blocks(lambda z, a: network.reward_inputs(z, a).values, states, actions)
        self._inputs = RewardInputs(values, network.actions.cell(actions))
        self._scaled_states = values[..., : states.shape[-1]]

    def fit_strata(self, n_strata: int | None) -> StrataEvidence:
        """Stage 2: fit p(u) and p(a | z, u) to the actions.

        Without `n_strata`, strata are added while the likelihood of held-out actions clearly rises.
        """
        network = self.network
        with_one = self._fit_behaviour(1)
        if n_strata is not None:
            with_all = self._fit_behaviour(n_strata) if n_strata > 1 else with_one
            return StrataEvidence(Gain.of(with_all - with_one))
        best, trials = with_one, []
        for count in range(2, _MOST_STRATA + 1):
            kept = network.strata, network.reward
            with_more = self._fit_behaviour(count)
            trials.append(Gain.of(with_more - best))
            if not trials[-1].accepted:
                network.strata, network.reward = kept
                break
            best = with_more
        return StrataEvidence(Gain.of(best - with_one), tuple(trials))

    def fit_reward(self) -> None:
        """Stage 3: fit the reward's density, and then its mean, given each sequence's posterior."""
        network, reward, index = self.network, self.network.reward, self.log.index
        inputs = self._inputs
        posterior = torch.cat(
            [self._log_joint(block).softmax(1) for block in blocks(index.lengths)]
        )
        network.strata.support = count_support(inputs.cells, reward.n_cells, posterior[index.owner])
        reward.scaler.fit(self.log.rewards[:, None])
        rewards = reward.scaler(self.log.rewards[:, None])[:, 0]
        reward.density.start_from(rewards)

        def loss(sequences: Tensor) -> Tensor:
            rows, _ = index.pick(sequences)
            return -reward.density.log_likelihood(
                inputs.pick(rows), posterior=posterior[index.owner[rows]], rewards=rewards[rows]
            ).mean()

        self._train("reward", reward.density, loss, steps=1500, batch=1280 / index.mean_length)
        reward.fit(
            inputs, centred_posterior=posterior - network.prior, rewards=rewards, index=index
        )

    def _fit_image_codes(self) -> Tensor:
        """Train the filter's encoder and decoder, and give the log's (rows, width) codes."""
        state_filter, features = self.network.filter, self.log.features
        linear = state_filter.shape.linear
        if not linear:
            # Codes that must be predictable from the start may never take in what comes and goes.
            self._train_filter("first codes", state_filter.reconstruction_loss, features, steps=300)
        # A linear code starts close to its goal, and each of its steps costs more.
        steps = 1400 if linear else 2400
        self._train_filter("image codes", state_filter.code_loss, features, steps=steps)
        return in_blocks(state_filter.encoder, features)

    def _fit_behaviour(self, n_strata: int) -> Tensor:
        """Attach and train so many strata. Gives the log-likelihood of each held-out sequence's
        actions."""
        network, index, trainer = self.network, self.log.index, self.trainer
        network.add_strata(n_strata, trainer.draws)
        counts = self._scaled_states.new_zeros(len(index), network.actions.n_cells)
        counts.index_put_((index.owner, self._inputs.cells), counts.new_ones(()), accumulate=True)
        network.strata.start_without_states(counts[trainer.training], trainer.draws)

        def loss(sequences: Tensor) -> Tensor:
            return -self._log_joint(sequences).logsumexp(1).mean() / index.mean_length

        self._train(
            f"behaviour, {n_strata} strata",
            network.strata,
            loss,
            steps=400 if network.layout.images else 800,  # an image's first stage took the time
            batch=2560 / index.mean_length,
        )
        return self._log_joint(trainer.validation).logsumexp(1)

    def _log_joint(self, sequences: Tensor | slice) -> Tensor:
        """(n, strata): log p(u, actions | states) of these sequences of the log."""
        rows, index = self.log.index.pick(sequences)
        states, cells = self._scaled_states[rows], self._inputs.cells[rows]
        return self.network.strata.log_joint(states, cells, index)

    def _forecast_errors(self, log: EncodedLog) -> tuple[Tensor, Tensor]:
        """The filter's error in predicting each row's successor, and the standard deviation that it
        expects. Both are (rows, numeric columns that move), in units of the usual change."""
        state_filter, states = self.network.filter, self.network.infer_states(log)
        columns = [v.coordinates[0] for v in self.moving_variables if not v.levels]
        forecasts = state_filter.code_of(state_filter.predict(states, log.actions))
        errors = (log.features.roll(-1, 0) - forecasts) / state_filter.usual_change
        noise = state_filter.noise(states, log.actions) / state_filter.usual_change
        return errors[:, columns], noise[:, columns]

    def _train_filter(
        self,
        stage: str,
        loss: Callable[[Tensor, Tensor, Tensor], Tensor],
        inputs: Tensor,
        *,
        steps: int,
        batch_rows: int = 640,
    ) -> None:
        """Train the filter on a random window of each sequence, so that long ones cost no more.

        `loss` takes windows of the (rows, ·) `inputs` and of the actions, and their mask.
        """
        state_filter, index, draws = self.network.filter, self.log.index, self.trainer.draws
        window = torch.arange(min(_WINDOW, index.longest), device=inputs.device)
        n_windows = (index.lengths - len(window)).clamp(min=0) + 1
        validation_draws = draws.integers(2**30, len(index))  # the same windows every time

        def loss_on_windows(sequences: Tensor) -> Tensor:
            drawn = validation_draws[sequences]
            if state_filter.training:
                drawn = draws.integers(2**30, len(sequences))
            positions = (drawn % n_windows[sequences])[:, None] + window
            mask = positions < index.lengths[sequences, None]
            rows = index.first[sequences, None] + positions * mask
            return loss(inputs[rows], self.log.actions[rows], mask)

        self._train(
            stage, state_filter, loss_on_windows, steps=steps, batch=batch_rows / len(window)
        )

    def _train(self, stage: str, part: nn.Module, loss: Loss, *, steps: int, batch: float) -> None:
        """Train one `part` of the network on batches of about `batch` sequences.

        It takes `steps` gradient steps on a log of 250,000 rows or more. On a smaller log they fall
        with the root of the rows, to a fifth at the least.
        """
        share = min(1, max(0.2, (len(self.log.rewards) / 250_000) ** 0.5))
        self.trainer.train(
            stage,
            part,
            loss,
            steps=max(1, round(self.effort * share * steps)),
            batch_size=min(max(4, round(batch)), len(self.trainer.training)),
            learning_rate=self.learning_rate,
        )
