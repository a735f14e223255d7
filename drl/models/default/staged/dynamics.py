"""The default model where the stratum moves only the actions and the rewards."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from drl.draws import Draws
from drl.models.default.dynamics import FilteredDynamics
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.next_code import MOST_LEVELS
from drl.models.default.staged.reward import RewardInputs, RewardRegression
from drl.models.default.staged.strata import Strata
from drl.models.dynamics import ActionSupport, Transition
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import EncodedLog

# An image's forecast errors are mostly pixel noise, which later frames take back. Imagined ones
# last, and over a long episode shove harder than the world does. So agents get a share of each.
_AGENT_ERROR_SCALE = 0.4


class StagedDynamics(FilteredDynamics):
    """p(u) Πₜ p(aₜ | zₜ, u) p(rₜ | zₜ, aₜ, u) p(zₜ₊₁ | zₜ, aₜ). No episode ends.

    Attributes:
        strata: p(u) and p(a | z, u).
        reward: p(r | z, a, u), and its mean.
        mixture_transition: Where a categorical column changes from step to step, a mixture of one
            stratum, which draws the next state in place of the filter.
    """

    def __init__(self, layout: Layout, hidden: int) -> None:
        super().__init__(layout, hidden)
        self.mixture_transition: Ensemble | None = None

    def add_strata(self, n_strata: int, draws: Draws) -> None:
        """Attach an untrained `strata` and `reward`."""
        self.strata = Strata(
            n_strata=n_strata,
            state_size=self.filter.size,
            n_cells=self.actions.n_cells,
            hidden=self.hidden,
            draws=draws,
        ).to(draws.device)
        self.reward = RewardRegression(
            n_strata=n_strata,
            input_size=self.filter.size + self.actions.size,
            n_cells=self.actions.n_cells,
            hidden=self.hidden,
            draws=draws,
        ).to(draws.device)

    @property
    def prior(self) -> Tensor:
        return self.strata.prior

    @property
    def support(self) -> Tensor:
        return self.strata.support

    @cached_property
    def few_valued_columns(self) -> dict[int, Tensor]:
        """The values of each column that takes only a few among `starts`, such as a small count.
        The filter's Gaussian draws are rounded to these."""
        columns = enumerate(column.unique() for column in self.filter.code_of(self.starts).T)
        return {column: values for column, values in columns if len(values) <= MOST_LEVELS}

    def reward_inputs(self, state: Tensor, action: Tensor) -> RewardInputs:
        """States and actions as `reward` takes them."""
        values = torch.cat([self.filter.scaler(state), action], -1)
        return RewardInputs(values, self.actions.cell(action))

    def behaviour(self, state: Tensor) -> Tensor:
        return self.strata(self.filter.scaler(state))

    def action_support(self, state: Tensor, belief: Tensor) -> ActionSupport:
        propensities = self.propensities(state, belief)
        unsupported = (propensities < self.propensity_floors) | self.too_few_steps.any(1)
        return ActionSupport(torch.zeros_like(propensities), unsupported)

    def posterior(self, log: EncodedLog) -> Tensor:
        states = self.filter.scaler(self.infer_states(log))
        return self.strata.log_joint(states, self.actions.cell(log.actions), log.index).softmax(1)

    def first_posterior(self, features: Tensor) -> Tensor:
        return self.prior.repeat(len(features), 1)  # u is independent of the first state

    def next_state(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        if self.mixture_transition is not None:
            return self.mixture_transition.next_state(state, action, draws)
        return self.filter.next_state(state, action, draws, round_to=self.few_valued_columns)

    def draw_step(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Transition:
        reward = self.reward.draw(self.reward_inputs(state, action), confounder, draws)
        return Transition(reward, torch.ones_like(reward), self.next_state(state, action, draws))

    def expected_step(
        self, state: Tensor, action: Tensor, belief: Tensor, draws: Draws
    ) -> Transition:
        if self.filter.forecast_errors is None:
            return super().expected_step(state, action, belief, draws)
        reward = self.do_reward(state, action)
        next_state = self.filter.next_state(
            state, action, draws, round_to={}, error_scale=_AGENT_ERROR_SCALE
        )
        return Transition(reward, torch.ones_like(reward), next_state)

    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        centred_posterior = (self.prior if posterior is None else posterior) - self.prior
        return self.reward(self.reward_inputs(state, action), centred_posterior)

    def observational_reward(
        self, state: Tensor, action: Tensor, belief: Tensor | None = None
    ) -> Tensor:
        likelihood = self.strata.log_likelihood(
            self.filter.scaler(state), self.actions.cell(action)
        )
        return self.do_reward(state, action, (self.prior.log() + likelihood).softmax(-1))
