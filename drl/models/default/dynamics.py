"""What the default model's two forms share: a filtered state, and strata."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor, nn

from drl.models.default.state_filter import StateFilter
from drl.models.dynamics import Dynamics
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import STEPS_AT_ONCE, CodedLog, blocks
from drl.networks import Draws

FEWEST_STEPS = 10
"""Of an action in a stratum, below which its reward counts as unknown."""
_COMPONENTS = 64  # of an image: enough for the picture, and few of the noise's
_FEW_STEPS = 3  # logged steps that a whole region of states may hold and still count as unseen
_RARE = 0.1  # of an action's usual chance; without it, any small log would have unseen states


class FilteredDynamics(Dynamics):
    """z comes from a filter that sees no reward, and u is a one-hot vector."""

    filter: StateFilter

    def __init__(self, layout: Layout, hidden: int) -> None:
        super().__init__(layout, _COMPONENTS)
        self.hidden = hidden

    def add_filter(
        self, code_size: int, memory: bool, longest: int, draws: Draws, linear: bool = False
    ) -> None:
        """Attach an untrained first stage."""
        sizes = self.observations.size, self.actions.size, code_size if self.layout.images else None
        self.longest = longest
        self.filter = StateFilter(*sizes, memory, self.hidden, longest, draws, linear)
        self.filter.to(draws.device)

    def share_states(self, lender: FilteredDynamics) -> None:
        """Take another network's coders and first stage."""
        self.observations, self.actions = lender.observations, lender.actions
        self.filter, self.longest, self.starts = lender.filter, lender.longest, lender.starts

    @property
    @abstractmethod
    def prior(self) -> Tensor:
        """(strata,): p(u)."""

    @property
    @abstractmethod
    def support(self) -> Tensor:
        """(cells, strata): the logged steps that took an action in the cell, surely in the stratum.

        Steps count by their squared posterior. Then those that the stratum claims only through
        noise in p(a | z, u) add up to a few, however long the log.
        """

    @abstractmethod
    def behaviour(self, state: Tensor) -> Tensor:
        """(n, strata, cells): log p(a | z, u)."""

    @property
    def branches(self) -> bool:
        return self.filter.surprises is not None

    @property
    def start_beliefs(self) -> Tensor:
        """(starts, strata): how likely each stratum is in each remembered state."""
        return self.prior.expand(len(self.starts), -1)

    @property
    def thin(self) -> Tensor:
        """(cells, strata): where the log holds too few steps to tell the reward."""
        return self.support < FEWEST_STEPS

    def chances(self, state: Tensor, belief: Tensor) -> Tensor:
        """(n, cells): p(a | z), over the strata."""
        belief = belief if belief.shape[1] else self.prior.expand(len(state), -1)
        parts = zip(state.split(STEPS_AT_ONCE), belief.split(STEPS_AT_ONCE), strict=True)
        return torch.cat([(b[..., None] * self.behaviour(z).exp()).sum(1) for z, b in parts])

    @cached_property
    def floors(self) -> Tensor:
        """(cells,): the chance below which the log counts as never taking an action in a state.

        Such states are those least likely to take it, which together hold a few of its steps.
        """
        logged = self.chances(self.starts, self.start_beliefs).sort(0).values
        steps = logged.cumsum(0) / logged.sum(0) * self.support.sum(1)
        reached = (steps < _FEW_STEPS).sum(0, keepdim=True).clamp(max=len(logged) - 1)
        return torch.minimum(logged.gather(0, reached)[0], _RARE * logged.mean(0))

    def state_weights(self) -> list[Tensor]:
        parts = self.observations, self.actions, self.filter
        return [tensor.cpu() for part in parts for tensor in part.state_dict().values()]

    def infer(self, steps: CodedLog) -> Tensor:
        if not (self.filter.memory or self.filter.learned):
            return steps.features
        states, done = steps.features.new_empty(len(steps.features), self.filter.size), 0
        for part in (steps[block] for block in blocks(steps.index.lengths)):
            padded = map(part.index.pad, (self.filter.encoder(part.features), part.actions))
            first, done = done, done + len(part.features)
            states[first:done] = self.filter(*padded)[0][part.index.mask]
        return states

    def track(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        code = self.filter.encoder(features)
        if previous is None:
            return self.filter.first(code)
        return self.filter.correct(self.filter.predict(*previous), code)

    def decode(self, state: Tensor, confounder: Tensor) -> Tensor:
        return self.filter.decode(state)

    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        belief = self.prior.expand(n, -1) if posterior is None else posterior
        return nn.functional.one_hot(draws.categorical(belief.log()), belief.shape[1]).float()

    def behave(self, state: Tensor, confounder: Tensor, draws: Draws) -> Tensor:
        logits = (self.behaviour(state) * confounder[..., None]).sum(-2)
        return self.actions.draw(draws.categorical(logits), draws)


def count_support(cells: Tensor, n_cells: int, posterior: Tensor) -> Tensor:
    """`FilteredDynamics.support`, from each row's cell and its sequence's posterior."""
    return posterior.new_zeros(n_cells, posterior.shape[1]).index_add_(0, cells, posterior.square())
