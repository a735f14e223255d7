"""The default model where the stratum touches only actions and rewards, and its training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from drl.models.default.checks.dependence import dependence
from drl.models.default.dynamics import FilteredDynamics, count_support
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.next_state import (
    MOST_LEVELS,
    NOISE_FLOOR,
    StateVariable,
    find_variables,
)
from drl.models.default.selection import Choice, Gain
from drl.models.default.staged.reward import Reward
from drl.models.default.staged.strata import Strata
from drl.models.default.state_filter import SHORT_CODE, STILL, code_size_for
from drl.models.dynamics import Guidance, Transition
from drl.models.images.forecast_errors import SURPRISE_SEQUENCES, Surprises
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import STEPS_AT_ONCE, CodedLog, blocks, in_blocks
from drl.networks import Draws
from drl.training import Loss, Trainer

_WINDOW = 12  # steps of a sequence that the filter trains on at once
_MOST_STRATA = 6  # repeated actions seldom tell more apart
_TESTED_SEQUENCES = 20_000  # enough to show any dependence that matters
_LEVEL = 1e-3  # of the tests that decide on a memory, and on trying a mixture
_MEMORY_SHARE = 0.02  # of a step's squared change, that an earlier step must explain
_LASTING_SHARE = 0.005  # the same for an episode's earlier surprises; a false alarm only costs time


class StagedDynamics(FilteredDynamics):
    """A state filter, strata on top of it, and a reward on top of both."""

    def __init__(self, layout: Layout, hidden: int) -> None:
        super().__init__(layout, hidden)
        self.course: Ensemble | None = None
        """Draws the next state in the filter's place, where that has categories."""

    def add_strata(self, n_strata: int, draws: Draws) -> None:
        """Attach untrained second and third stages."""
        size, shared = self.filter.size, (self.actions.n_cells, self.hidden, draws)
        self.strata = Strata(n_strata, size, *shared).to(draws.device)
        self.reward = Reward(n_strata, size + self.actions.size, *shared).to(draws.device)

    @property
    def prior(self) -> Tensor:
        return self.strata.prior

    @property
    def support(self) -> Tensor:
        return self.strata.support

    @cached_property
    def levels(self) -> dict[int, Tensor]:
        """The values of each column that takes only a few. A model from a file of version 1 has no
        `course`, and rounds its Gaussian draws to these."""
        columns = enumerate(column.unique() for column in self.starts.T[: self.filter.width])
        return {column: values for column, values in columns if len(values) <= MOST_LEVELS}

    def inputs(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """What the reward stage takes: the scaled state with the action, and the action's cell."""
        return torch.cat([self.filter.scaler(state), action], -1), self.actions.cell(action)

    def behaviour(self, state: Tensor) -> Tensor:
        return self.strata(self.filter.scaler(state))

    def guidance(self, state: Tensor, belief: Tensor) -> Guidance:
        chances = self.chances(state, belief)
        return Guidance(torch.zeros_like(chances), (chances < self.floors) | self.thin.any(1))

    def posterior(self, steps: CodedLog) -> Tensor:
        states = self.filter.scaler(self.infer(steps))
        return self.strata.joint(states, self.actions.cell(steps.actions), steps.index).softmax(1)

    def glance(self, features: Tensor) -> Tensor:
        return self.prior.repeat(len(features), 1)  # u is independent of the first state

    def imagine(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        if self.course is not None:
            return self.course.imagine(state, action, draws)
        return self.filter.imagine(state, action, draws, self.levels)

    def advance(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Transition:
        reward = self.reward.draw(*self.inputs(state, action), confounder, draws)
        return Transition(reward, torch.ones_like(reward), self.imagine(state, action, draws))

    def expect(self, state: Tensor, action: Tensor, belief: Tensor, draws: Draws) -> Transition:
        if self.filter.surprises is None:
            return super().expect(state, action, belief, draws)
        reward = self.do_reward(state, action)
        following = self.filter.imagine(state, action, draws, self.levels, calm=True)
        return Transition(reward, torch.ones_like(reward), following)

    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        excess = (self.prior if posterior is None else posterior) - self.prior
        return self.reward(*self.inputs(state, action), excess)

    def seen_reward(self, state: Tensor, action: Tensor, belief: Tensor | None = None) -> Tensor:
        evidence = self.strata.evidence(self.filter.scaler(state), self.actions.cell(action))
        return self.do_reward(state, action, (self.prior.log() + evidence).softmax(-1))


@dataclass
class Stages:
    """Trains a `StagedDynamics` on a coded log, a stage at a time."""

    network: StagedDynamics
    log: CodedLog
    trainer: Trainer
    effort: float
    learning_rate: float

    @cached_property
    def moving(self) -> list[StateVariable]:
        """The observed columns that change within a sequence."""
        variables = find_variables(self.network.layout, self.log.features, self.log.index)
        return [variable for variable in variables if variable.moves]

    def fit_filter(self, code_size: int | None, memory: bool) -> None:
        """Stage 1. Images first get codes; the transition is then refined on those, cheaply."""
        codes, index = self.log.features, self.log.index
        code_size = code_size or code_size_for(codes)
        linear = self.network.layout.images and code_size > SHORT_CODE
        longest = int(index.lengths.max())
        self.network.add_filter(code_size, memory, longest, self.trainer.draws, linear)
        state = self.network.filter
        if state.learned and not linear:
            # Codes that must be foreseeable from the start may never take in what comes and goes.
            self._train_on_windows("first codes", state.copy_loss, codes, 300, 640)
        if state.learned:
            # A linear code starts close to its goal, and each of its steps costs more.
            self._train_on_windows(
                "image codes", state.code_loss, codes, 1400 if linear else 2400, 640
            )
            codes = in_blocks(state.encoder, codes)
        else:
            moves = codes.diff(dim=0)[index.followed[:-1]]
            state.change = moves.square().mean(0).sqrt().clamp(min=STILL)
        # The codes' training has begun the transition's.
        most = 500 if linear else 2000 if state.learned else 4500
        name, size = (
            ("transition with memory", (most, 1280)) if memory else ("transition", (2000, 640))
        )
        self._train_on_windows(name, state.transition_loss, codes, *size)

    def needs_memory(self) -> bool:
        """Whether the step before the last helps to predict the next amounts."""
        log = self.log[:_TESTED_SEQUENCES]
        rows, (surprise, _) = (log.index.position > 1).nonzero()[:, 0], self._surprises(log)
        earlier = [log.features[rows - 2], log.features[rows - 1], log.actions[rows - 2]]
        owner = log.index.owner[rows]
        share, pvalue = dependence(surprise[rows - 1], torch.cat(earlier, -1), owner)
        return share > _MEMORY_SHARE and pvalue < _LEVEL

    def surprises_last(self) -> bool:
        """Whether an episode's earlier surprises predict its next, in direction or in size."""
        log = self.log[:_TESTED_SEQUENCES]
        (surprise, noise), index = self._surprises(log), log.index
        noisy = surprise[index.followed].square().mean(0) > NOISE_FLOOR**2
        sizes = surprise.abs() - noise * (2 / torch.pi) ** 0.5
        errors = torch.cat([surprise[:, noisy], sizes[:, noisy]], 1)
        rows = index.followed & (index.position > 0)
        earlier = index.earlier(errors)[rows] / index.position[rows, None]
        share, pvalue = dependence(errors[rows], earlier, index.owner[rows])
        return share > _LASTING_SHARE and pvalue < _LEVEL

    def freeze_states(self, rescale: bool) -> None:
        """Run the filter over the log, for the later stages."""
        network, states = self.network, self.network.infer(self.log)
        if rescale:
            network.filter.scaler.fit(states)
        if rescale and network.filter.learned:
            rows, index = self.log.index.pick(self.trainer.training[:SURPRISE_SEQUENCES])
            rows = rows[index.followed & (index.position < _WINDOW)]
            parts = (
                network.filter.surprise(states[r], self.log.actions[r], self.log.features[r + 1])
                for r in rows.split(STEPS_AT_ONCE)
            )
            network.filter.surprises = Surprises().fit(parts, self.trainer.draws)
        network.keep_starts(states, self.trainer.draws)
        self.inputs = in_blocks(lambda *step: network.inputs(*step)[0], states, self.log.actions)
        self.cells = network.actions.cell(self.log.actions)
        self.states = self.inputs[..., : states.shape[-1]]

    def choose_strata(self, n_strata: int | None) -> Choice:
        """Stage 2. Without `n_strata`, add strata while held-out actions ask for more."""
        network, trials = self.network, []
        single = best = self._fit_strata(1)
        if n_strata is not None:
            return Choice(
                Gain.of((self._fit_strata(n_strata) if n_strata > 1 else single) - single)
            )
        for count in range(2, _MOST_STRATA + 1):
            kept, wider = (network.strata, network.reward), self._fit_strata(count)
            trials.append(Gain.of(wider - best))
            if not trials[-1].accepted:
                network.strata, network.reward = kept
                break
            best = wider
        return Choice(Gain.of(best - single), tuple(trials))

    def fit_reward(self) -> None:
        """Stage 3."""
        network, reward, index = self.network, self.network.reward, self.log.index
        belief = torch.cat([self._joint(block).softmax(1) for block in blocks(index.lengths)])
        network.strata.support = count_support(self.cells, reward.n_cells, belief[index.owner])
        reward.scaler.fit(self.log.rewards[:, None])
        rewards = reward.standardise(self.log.rewards)
        reward.density.spread_over(rewards)

        def loss(sequences: Tensor) -> Tensor:
            rows = index.pick(sequences)[0]
            given = self.inputs[rows], self.cells[rows], belief[index.owner[rows]], rewards[rows]
            return -reward.density.log_likelihood(*given).mean()

        self._train("reward", reward.density, loss, 1500, 1280 / self._length)
        reward.regress(self.inputs, self.cells, belief - network.prior, rewards, index)

    @property
    def _length(self) -> float:
        return len(self.log.rewards) / len(self.log.index)

    def _fit_strata(self, n_strata: int) -> Tensor:
        """Returns the log-likelihood of each validation sequence's actions."""
        self.network.add_strata(n_strata, self.trainer.draws)
        strata, index = self.network.strata, self.log.index
        counts = self.states.new_zeros(len(index), self.network.actions.n_cells)
        counts.index_put_((index.owner, self.cells), counts.new_ones(()), accumulate=True)
        strata.start_without_states(counts[self.trainer.training], self.trainer.draws)

        def loss(sequences: Tensor) -> Tensor:
            return -self._joint(sequences).logsumexp(1).mean() / self._length

        most = 400 if self.network.layout.images else 800  # an image's first stage took the time
        self._train(f"behaviour, {n_strata} strata", strata, loss, most, 2560 / self._length)
        return self._joint(self.trainer.validation).logsumexp(1)

    def _surprises(self, log: CodedLog) -> tuple[Tensor, Tensor]:
        """(rows, amounts): the next row's, and the filter's noise, in usual changes."""
        state, states = self.network.filter, self.network.infer(log)
        amounts = [variable.coordinates[0] for variable in self.moving if not variable.levels]
        errors = log.features.roll(-1, 0) - state.predict(states, log.actions)[:, : state.width]
        noise = state.noise(states, log.actions)
        return (errors / state.change)[:, amounts], (noise / state.change)[:, amounts]

    def _train_on_windows(
        self, stage: str, loss: Callable[..., Tensor], inputs: Tensor, most: int, batch: int
    ) -> None:
        """Train the filter on a random window of each sequence, so that long ones cost no more."""
        state, index, draws = self.network.filter, self.log.index, self.trainer.draws
        window = torch.arange(min(_WINDOW, int(index.lengths.max())), device=inputs.device)
        spare = (index.lengths - len(window)).clamp(min=0) + 1
        fixed = draws.integers(2**30, len(index))

        def on_windows(sequences: Tensor) -> Tensor:
            offsets = draws.integers(2**30, len(sequences)) if state.training else fixed[sequences]
            steps = (offsets % spare[sequences])[:, None] + window
            real = steps < index.lengths[sequences, None]
            rows = index.first[sequences, None] + steps * real
            return loss(inputs[rows], self.log.actions[rows], real)

        self._train(stage, state, on_windows, most, batch / len(window))

    def _joint(self, sequences: Tensor | slice) -> Tensor:
        rows, index = self.log.index.pick(sequences)
        return self.network.strata.joint(self.states[rows], self.cells[rows], index)

    def _train(self, stage: str, part: nn.Module, loss: Loss, most: int, batch: float) -> None:
        """Take `most` steps from 250,000 logged steps on, and fewer on a smaller log."""
        share = min(1, max(0.2, (len(self.log.rewards) / 250_000) ** 0.5))
        self.trainer.train(
            stage,
            part,
            loss,
            steps=max(1, round(self.effort * share * most)),
            batch_size=min(max(4, round(batch)), len(self.trainer.training)),
            learning_rate=self.learning_rate,
        )
