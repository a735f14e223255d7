"""What the default model's two forms share: a filtered state, and a confounder of a few strata."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.default.state_filter import FilterShape, StateFilter
from drl.models.dynamics import Dynamics
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import STEPS_AT_ONCE, EncodedLog

FEWEST_STEPS = 10
"""The logged steps of an action in a stratum, below which its reward counts as unknown."""
_IMAGE_COMPONENTS = 64  # enough for the picture, and few of the noise's
_STEPS_BELOW_FLOOR = 3  # that a whole region of states may hold and still count as unseen
_HIGHEST_FLOOR = 0.1  # of an action's mean propensity; or any small log would have unseen states


class FilteredDynamics(Dynamics):
    """A model whose state z comes from a filter that sees no reward, and whose u is one-hot.

    Attributes:
        hidden: The width of its networks.
        filter: Gives the states, and predicts the next.
        stored_floors: The `propensity_floors` of a network that holds no logged states.
    """

    filter: StateFilter
    stored_floors: Tensor | None

    def __init__(self, layout: Layout, hidden: int) -> None:
        super().__init__(layout, _IMAGE_COMPONENTS)
        self.hidden = hidden
        self.register_buffer("stored_floors", None)

    def add_filter(self, shape: FilterShape, draws: Draws) -> None:
        """Attach an untrained state filter."""
        self.filter = StateFilter(
            shape,
            n_features=self.observations.size,
            action_size=self.actions.size,
            images=self.layout.images,
            hidden=self.hidden,
            draws=draws,
        ).to(draws.device)

    def share_states(self, source: FilteredDynamics) -> None:
        """Use the very coders, filter and starts of `source`, so that states mean the same."""
        self.observations = source.observations
        self.actions = source.actions
        self.filter = source.filter
        self.starts = source.starts

    @property
    @abstractmethod
    def prior(self) -> Tensor:
        """(strata,): p(u)."""

    @property
    @abstractmethod
    def support(self) -> Tensor:
        """(cells, strata): how many logged steps took each action in each stratum, as
        `count_support` counts them."""

    @property
    def switches(self) -> Tensor | None:
        """(cells, strata, strata): P(u′ | u, a) for the next step; None if the stratum is fixed."""
        return None

    @abstractmethod
    def behaviour(self, state: Tensor) -> Tensor:
        """(n, strata, cells): the logging policy, log p(a | z, u)."""

    @property
    def start_beliefs(self) -> Tensor:
        """(starts, strata): the probability of each stratum in each of the states `starts`."""
        return self.prior.expand(len(self.starts), -1)

    @property
    def too_few_steps(self) -> Tensor:
        """(cells, strata): whether the log holds too few steps to tell the reward."""
        return self.support < FEWEST_STEPS

    def belief_or_prior(self, state: Tensor, belief: Tensor | None) -> Tensor:
        """(n, strata): `belief`; or the prior for each state, if it is None or has no columns."""
        if belief is None or not belief.shape[1]:
            return self.prior.expand(len(state), -1)
        return belief

    def propensities(self, state: Tensor, belief: Tensor) -> Tensor:
        """(n, cells): p(a | z) = Σᵤ belief(u) p(a | z, u)."""
        states = state.split(STEPS_AT_ONCE)
        beliefs = self.belief_or_prior(state, belief).split(STEPS_AT_ONCE)
        parts = zip(states, beliefs, strict=True)
        return torch.cat([(q[..., None] * self.behaviour(z).exp()).sum(1) for z, q in parts])

    @property
    def holds_log(self) -> bool:
        return self.stored_floors is None

    @property
    def propensity_floors(self) -> Tensor:
        """(cells,): the propensity below which the log counts as never taking an action."""
        return self._measured_floors if self.stored_floors is None else self.stored_floors

    @cached_property
    def _measured_floors(self) -> Tensor:
        """Sort the logged states by an action's propensity. Its floor is where those below it are
        expected to hold `_STEPS_BELOW_FLOOR` steps of that action in all."""
        ordered = self.propensities(self.starts, self.start_beliefs).sort(0).values
        expected_steps = ordered.cumsum(0) / ordered.sum(0) * self.support.sum(1)
        n_below = (expected_steps < _STEPS_BELOW_FLOOR).sum(0, keepdim=True)
        floors = ordered.gather(0, n_below.clamp(max=len(ordered) - 1))[0]
        return torch.minimum(floors, _HIGHEST_FLOOR * ordered.mean(0))

    @property
    def averages_paths(self) -> bool:
        return self.filter.forecast_errors is not None

    def state_weights(self) -> list[Tensor]:
        parts = self.observations, self.actions, self.filter
        return [tensor.cpu() for part in parts for tensor in part.state_dict().values()]

    def infer_states(self, log: EncodedLog) -> Tensor:
        if not (self.filter.memory or self.filter.images):
            return log.features
        states = log.features.new_empty(len(log.features), self.filter.size)
        first = 0
        for part in log.blocks():
            codes = part.index.pad(self.filter.encoder(part.features))
            padded_states, _ = self.filter(codes, part.index.pad(part.actions))
            states[first : first + len(part.features)] = padded_states[part.index.mask]
            first += len(part.features)
        return states

    def filter_step(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        code = self.filter.encoder(features)
        if previous is None:
            return self.filter.first(code)
        state, action = previous
        return self.filter.correct(self.filter.predict(state, action), code)

    def decode(self, state: Tensor, confounder: Tensor) -> Tensor:
        return self.filter.decoder(self.filter.code_of(state))

    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        probabilities = self.prior.expand(n, -1) if posterior is None else posterior
        strata = draws.categorical(probabilities.log())
        return nn.functional.one_hot(strata, probabilities.shape[1]).float()

    def draw_logged_action(self, state: Tensor, confounder: Tensor, draws: Draws) -> Tensor:
        logits = (self.behaviour(state) * confounder[..., None]).sum(-2)
        return self.actions.draw(draws.categorical(logits), draws)


def count_support(cells: Tensor, n_cells: int, posterior: Tensor) -> Tensor:
    """(cells, strata): Σ q(u)² over the logged steps whose action is in each cell.

    `cells` is (rows,), and `posterior` holds the (rows, strata) posterior q of each row's sequence.
    Squared, the steps that a stratum claims only through noise in p(a | z, u) add up to a few,
    however long the log.
    """
    return posterior.new_zeros(n_cells, posterior.shape[1]).index_add_(0, cells, posterior.square())
