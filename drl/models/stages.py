"""The three stages joined into one graph, and how each is trained."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from drl.models.coding import Layout
from drl.models.dependence import dependence
from drl.models.dynamics import Batch, Dynamics, row_blocks
from drl.models.reward import Reward
from drl.models.state import STILL, StateFilter
from drl.models.strata import Strata
from drl.networks import Draws, masked_mean
from drl.training import Loss, Trainer

_COMPONENTS = 64
_WINDOW = 12
_MOST_LEVELS = 12


class StagedDynamics(Dynamics):
    """A state filter, strata on top of it, and a reward on top of both. u is a one-hot vector."""

    def __init__(self, layout: Layout, hidden: int) -> None:
        super().__init__(layout, _COMPONENTS)
        self.hidden = hidden

    def add_filter(self, code_size: int, memory: bool, longest: int, draws: Draws) -> None:
        """Attach an untrained first stage."""
        sizes = self.observations.size, self.actions.size, code_size if self.layout.images else None
        self.longest = longest
        self.filter = StateFilter(*sizes, memory, self.hidden, longest, draws).to(draws.device)

    def add_strata(self, n_strata: int, draws: Draws) -> None:
        """Attach untrained second and third stages."""
        size, shared = self.filter.size, (self.actions.n_cells, self.hidden, draws)
        self.strata = Strata(n_strata, size, *shared).to(draws.device)
        self.reward = Reward(n_strata, size + self.actions.size, *shared).to(draws.device)

    @cached_property
    def levels(self) -> dict[int, Tensor]:
        """The values of each observed column that takes only a few, such as a flag or a grade."""
        columns = enumerate(column.unique() for column in self.starts.T[: self.filter.width])
        return {column: values for column, values in columns if len(values) <= _MOST_LEVELS}

    def inputs(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """What the reward stage takes: the scaled state with the action, and the action's cell."""
        return torch.cat([self.filter.scaler(state), action], -1), self.actions.cell(action)

    def unsupported(self) -> Tensor:
        return self.strata.thin.any(1)

    def state_weights(self) -> list[Tensor]:
        parts = self.observations, self.actions, self.filter
        return [tensor.cpu() for part in parts for tensor in part.state_dict().values()]

    def infer(self, batch: Batch) -> Tensor:
        return self.filter(self.filter.encoder(batch.features), batch.actions)[0]

    def posterior(self, batch: Batch) -> Tensor:
        states = self.filter.scaler(self.infer(batch))
        return self.strata.joint(states, self.actions.cell(batch.actions), batch.mask).softmax(1)

    def glance(self, features: Tensor) -> Tensor:
        return self.strata.prior.repeat(len(features), 1)  # u is independent of the first state

    def track(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        code = self.filter.encoder(features)
        if previous is None:
            return self.filter.first(code)
        return self.filter.correct(self.filter.predict(*previous), code)

    def imagine(self, state: Tensor, action: Tensor, draws: Draws | None) -> Tensor:
        return self.filter.imagine(state, action, draws, self.levels)

    def decode(self, state: Tensor, confounder: Tensor) -> Tensor:
        return self.filter.decode(state)

    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        belief = self.strata.prior.expand(n, -1) if posterior is None else posterior
        return nn.functional.one_hot(draws.categorical(belief.log()), belief.shape[1]).float()

    def behave(self, state: Tensor, confounder: Tensor, draws: Draws) -> Tensor:
        logits = (self.strata(self.filter.scaler(state)) * confounder[..., None]).sum(-2)
        return self.actions.draw(draws.categorical(logits), draws)

    def draw_reward(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Tensor:
        return self.reward.draw(*self.inputs(state, action), confounder, draws)

    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        prior = self.strata.prior
        excess = (prior if posterior is None else posterior) - prior
        return self.reward(*self.inputs(state, action), excess)

    def seen_reward(self, state: Tensor, action: Tensor) -> Tensor:
        evidence = self.strata.evidence(self.filter.scaler(state), self.actions.cell(action))
        return self.do_reward(state, action, (self.strata.prior.log() + evidence).softmax(-1))


@dataclass
class Stages:
    """Trains a `StagedDynamics` on a coded log, a stage at a time."""

    network: StagedDynamics
    log: Batch
    trainer: Trainer
    effort: float
    learning_rate: float

    def fit_filter(self, code_size: int, memory: bool) -> None:
        """Stage 1. Images first get codes; the transition is then refined on those, cheaply."""
        codes, mask = self.log.features, self.log.mask
        self.network.add_filter(code_size, memory, int(mask.sum(1).max()), self.trainer.draws)
        state = self.network.filter
        if state.learned:
            self._train_on_windows("image codes", state.code_loss, codes, 4500, 640)
            codes = torch.cat([state.encoder(codes[rows]) for rows in row_blocks(*mask.shape)])
        else:
            state.change = codes.diff(dim=1)[mask[:, 1:]].square().mean(0).sqrt().clamp(min=STILL)
        name, size = (
            ("transition with memory", (4500, 1280)) if memory else ("transition", (2000, 640))
        )
        self._train_on_windows(name, state.transition_loss, codes, *size)

    def needs_memory(self) -> bool:
        """Whether the step before the last helps to predict the next observation."""
        features, actions, _, mask = (part[:20_000] for part in self.log)
        if mask.shape[1] < 3:
            return False
        state = self.network.filter
        surprise = (features[:, 1:] - state(features, actions)[1]) / state.change
        earlier = torch.cat([features[:, :-2], features[:, 1:-1], actions[:, :-2]], -1)
        share, pvalue = dependence(surprise[:, 1:], earlier, mask[:, 2:])
        return share > 0.02 and pvalue < 1e-3

    def freeze_states(self, rescale: bool) -> None:
        """Run the filter over the log, for the later stages."""
        network, mask = self.network, self.log.mask
        blocks = (Batch(*(part[rows] for part in self.log)) for rows in row_blocks(*mask.shape))
        states = torch.cat([network.infer(batch) for batch in blocks])
        if rescale:
            network.filter.scaler.fit(states[mask])
        network.keep_starts(states[mask], self.trainer.draws)
        self.inputs, self.cells = network.inputs(states, self.log.actions)
        self.states = self.inputs[..., : states.shape[-1]]

    def fit_strata(self, n_strata: int) -> Tensor:
        """Stage 2. Returns the log-likelihood of each validation sequence's actions."""
        mask, training = self.log.mask, self.trainer.training
        self.network.add_strata(n_strata, self.trainer.draws)
        strata, length = self.network.strata, mask.sum().item() / len(mask)
        strata.start_without_states(self.cells[training], mask[training], self.trainer.draws)

        def loss(rows: Tensor) -> Tensor:
            return -self._joint(rows).logsumexp(1).mean() / length

        self._train(f"behaviour, {n_strata} strata", strata, loss, 800, 2560 / mask.shape[1])
        return self._joint(self.trainer.validation).logsumexp(1)

    def fit_reward(self) -> None:
        """Stage 3."""
        reward, mask = self.network.reward, self.log.mask
        rows = torch.arange(len(mask), device=mask.device)
        belief = torch.cat([self._joint(rows[b]).softmax(1) for b in row_blocks(*mask.shape)])
        self.network.strata.count_support(self.cells, mask, belief)
        reward.scaler.fit(self.log.rewards[mask][:, None])
        rewards = reward.standardise(self.log.rewards) * mask
        reward.density.spread_over(rewards[mask])

        def loss(rows: Tensor) -> Tensor:
            given = self.inputs[rows], self.cells[rows], belief[rows, None], rewards[rows]
            return -masked_mean(reward.density.log_likelihood(*given), mask[rows])

        self._train("reward", reward.density, loss, 1500, 1280 / mask.shape[1])
        reward.regress(self.inputs, self.cells, belief - self.network.strata.prior, rewards, mask)

    def _train_on_windows(
        self, stage: str, loss: Callable[..., Tensor], inputs: Tensor, most: int, batch: int
    ) -> None:
        """Train the filter on a random window of each sequence, so that long ones cost no more."""
        state, mask, draws = self.network.filter, self.log.mask, self.trainer.draws
        window = torch.arange(min(_WINDOW, mask.shape[1]), device=mask.device)
        spare, fixed = (
            (mask.sum(1) - len(window)).clamp(min=0) + 1,
            draws.integers(2**30, len(mask)),
        )

        def on_windows(rows: Tensor) -> Tensor:
            offsets = draws.integers(2**30, len(rows)) if state.training else fixed[rows]
            steps = (offsets % spare[rows])[:, None] + window
            return loss(*(part[rows[:, None], steps] for part in (inputs, self.log.actions, mask)))

        self._train(stage, state, on_windows, most, batch / len(window))

    def _joint(self, rows: Tensor) -> Tensor:
        return self.network.strata.joint(self.states[rows], self.cells[rows], self.log.mask[rows])

    def _train(self, stage: str, part: nn.Module, loss: Loss, most: int, batch: float) -> None:
        """Take `most` steps from 250,000 logged steps on, and fewer on a smaller log."""
        share = min(1, max(0.2, (self.log.mask.sum().item() / 250_000) ** 0.5))
        self.trainer.train(
            stage,
            part,
            loss,
            steps=max(1, round(self.effort * share * most)),
            batch_size=min(max(4, round(batch)), len(self.trainer.training)),
            learning_rate=self.learning_rate,
        )
