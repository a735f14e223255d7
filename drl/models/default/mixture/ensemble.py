"""The default model where episodes end or the stratum moves the state: an ensemble of mixtures."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.default.dynamics import FilteredDynamics
from drl.models.default.mixture.likelihood import (
    CUT_OFF,
    ENDED,
    FOLLOWED,
    EpisodeLikelihood,
    MixtureSteps,
    OutcomeParameters,
)
from drl.models.default.mixture.network import Influence, Mixture, MixtureShape
from drl.models.default.mixture.next_code import (
    CodeTargets,
    NextCodeModel,
    StateVariable,
    find_variables,
)
from drl.models.default.mixture.reward_bins import RewardBins
from drl.models.default.paths import draw_paths
from drl.models.dynamics import ActionSupport, Transition
from drl.models.inputs.steps import STEPS_AT_ONCE, EncodedLog
from drl.networks import of_cell

_NEGLIGIBLE = 0.03  # the share of the steps in strata that may lack an action, if strata switch
_LIKELY = 0.1  # the belief in strata that lack an action, from which the action is unsupported


class Ensemble(FilteredDynamics):
    """Several `Mixture`s on the states of one filter, whose differences show the uncertainty.

    The first member saw the whole log, and each other one a bootstrap sample of its episodes.
    Means are taken over the members, and each draw comes from a random one. Beliefs and the logging
    policy are the first member's.

    Attributes:
        next_code: The distribution of the next observation's code, for all members.
        reward_bins: The summary of the logged rewards, for all members.
        first_states: (·, state size) a sample of the states in which logged episodes began.
        beliefs_at_starts: (starts, strata) the belief in each of the states `starts`.
        counts: (cells, strata) the logged steps of each action in each stratum.
        return_error: The standard error of the log's mean return.
        reward_moves: (cells,) how far each action's do-reward moves with more strata, or with
            fixed ones that the log allows too. None where that was not measured.
    """

    members: Any  # a ModuleList of Mixture, which torch does not type
    reward_moves: Tensor | None

    def __init__(
        self,
        source: FilteredDynamics,
        *,
        variables: list[StateVariable],
        reward_bins: RewardBins,
        ends: bool,
    ) -> None:
        super().__init__(source.layout, source.hidden)
        self.share_states(source)
        self.ends = ends
        self.next_code = NextCodeModel(variables, self.filter.width)
        self.reward_bins = reward_bins
        self.members = nn.ModuleList()
        self.starts = self.starts[:0].clone()
        self.first_states: Tensor = nn.Buffer(torch.zeros(0))
        self.beliefs_at_starts: Tensor = nn.Buffer(torch.zeros(0))
        self.counts: Tensor = nn.Buffer(torch.zeros(0))
        self.return_error: Tensor = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.register_buffer("reward_moves", None)
        self.to(self.device)

    @classmethod
    def without_members(cls, source: FilteredDynamics, log: EncodedLog, draws: Draws) -> Ensemble:
        """An ensemble for `log` on the states of `source`, for a `MixtureSearch` to fill."""
        return cls(
            source,
            variables=find_variables(source.layout, source.filter.encoder(log.features), log.index),
            reward_bins=RewardBins.of(log.rewards, log.ended, draws),
            ends=bool(log.ended.any()),
        )

    def describe(self) -> dict[str, Any]:
        """The ensemble's shape as JSON's types, for a file's header."""
        return {
            "variables": [asdict(variable) for variable in self.next_code.variables],
            "bins": self.reward_bins.n_bins,
            "ends": self.ends,
            "strata": len(self.prior),
            "influence": asdict(self.influence),
            "members": len(self.members),
            "switching": self.switches is not None,
            "reward_moves": self.reward_moves is not None,
        }

    @classmethod
    def restore(cls, source: FilteredDynamics, shape: dict[str, Any]) -> Ensemble:
        """An untrained ensemble on the states of `source`, in the `shape` that `describe` gave."""
        self = cls(
            source,
            variables=[StateVariable(**variable) for variable in shape["variables"]],
            reward_bins=RewardBins(shape["bins"]),
            ends=shape["ends"],
        )
        influence = Influence(**shape["influence"])
        for _ in range(shape["members"]):
            self.members.append(self.new_mixture(shape["strata"], influence, Draws(0)))
        if shape.get("reward_moves"):
            self.reward_moves = torch.zeros(self.actions.n_cells)
        if shape.get("switching"):
            for member in self.members:
                member.switches = torch.eye(shape["strata"]).repeat(self.actions.n_cells, 1, 1)
        return self

    def new_mixture(self, n_strata: int, influence: Influence, draws: Draws) -> Mixture:
        """An untrained mixture that could be a member."""
        continuous = self.layout.levels is None
        shape = MixtureShape(
            state_inputs=self.filter.size + self.next_code.n_indicators,
            action_inputs=self.actions.size + (self.actions.n_cells if continuous else 0),
            n_cells=self.actions.n_cells,
            n_bins=self.reward_bins.n_bins,
            hidden=self.hidden,
            ends=self.ends,
        )
        mixture = Mixture(
            shape, self.next_code, n_strata=n_strata, influence=influence, draws=draws
        )
        return mixture.to(draws.device)

    def single_members(self) -> Iterator[Ensemble]:
        """Each member as an ensemble of one, which shares all its tensors with this one."""
        for member in self.members:
            alone = copy.copy(self)
            alone._modules = self._modules | {"members": nn.ModuleList([member])}
            yield alone

    def first_member(self) -> Ensemble:
        """The member that saw the whole log, as an ensemble of one."""
        return next(self.single_members())

    @property
    def allowed(self) -> Influence:
        """All that a stratum may move: the endings, and the state unless it is an image's."""
        is_vector = not self.layout.images
        return Influence(first_state=is_vector, transitions=is_vector, endings=self.ends)

    @property
    def influence(self) -> Influence:
        """What the stratum moves, besides the actions and the rewards."""
        return self.members[0].influence

    @property
    def prior(self) -> Tensor:
        return self.members[0].log_shares.softmax(0)

    @property
    def switches(self) -> Tensor | None:
        return self.members[0].switches

    @property
    def support(self) -> Tensor:
        return self.counts

    @property
    def too_few_steps(self) -> Tensor:
        too_few = super().too_few_steps
        if self.switches is None:
            return too_few
        # The outermost grades of a trait are always thin, and weigh too little to move an answer.
        return too_few & (too_few.float() @ self.prior > _NEGLIGIBLE)[:, None]

    @property
    def start_beliefs(self) -> Tensor:
        return self.beliefs_at_starts

    @property
    def belief_size(self) -> int:
        return len(self.prior) if len(self.prior) > 1 else 0

    # Reading a log

    def mixture_steps(self, log: EncodedLog, states: Tensor | None = None) -> MixtureSteps:
        """A log as the members take it, with the filter's states or with these (rows, size)."""
        states = self.infer_states(log) if states is None else states
        followed = log.index.followed
        codes = self.filter.encoder(log.features)
        next_codes = self._next_codes(states, log.actions, codes.roll(-1, 0))
        inputs = self._state_inputs(states)
        return MixtureSteps(
            states=inputs,
            actions=self._action_inputs(log.actions),
            cells=self.actions.cell(log.actions),
            status=torch.where(followed, FOLLOWED, torch.where(log.ended, ENDED, CUT_OFF)),
            targets=next_codes.targets * followed[:, None],
            seen=next_codes.seen * followed[:, None],
            next_states=inputs.roll(-1, 0) * followed[:, None],
            bins=self.reward_bins.bin(log.rewards),
            rewards=self.reward_bins.standardise(log.rewards, log.ended),
        )

    def posterior(self, log: EncodedLog) -> Tensor:
        return self._mean_over_members(log, lambda likelihood: likelihood.posterior)

    def step_posterior(self, log: EncodedLog) -> Tensor:
        return self._mean_over_members(log, lambda likelihood: likelihood.step_posterior)

    def beliefs(self, log: EncodedLog) -> Tensor:
        parts = [
            self.members[0].likelihood(self.mixture_steps(part), part.index).beliefs
            for part in log.blocks()
        ]
        return torch.cat(parts)[:, : self.belief_size]

    def draw_paths(self, log: EncodedLog, uniform: Tensor) -> Tensor:
        """(rows,): the first member's draw of each episode's path through strata that switch."""
        steps = self.mixture_steps(log)
        paths = self.members[0].likelihood(steps, log.index).paths
        assert paths is not None and self.switches is not None
        return draw_paths(
            paths,
            switches=self.switches,
            cells=steps.cells,
            index=log.index,
            uniform=uniform.to(self.device),
        )

    # Following an episode as it happens

    def first_posterior(self, features: Tensor) -> Tensor:
        state = self.filter_step(features, previous=None)
        return self.members[0].log_prior(self._state_inputs(state)).exp()

    def first_belief(self, state: Tensor) -> Tensor:
        return self.members[0].log_prior(self._state_inputs(state)).exp()[:, : self.belief_size]

    def update_belief(
        self, belief: Tensor, state: Tensor, action: Tensor, next_state: Tensor
    ) -> Tensor:
        if not self.belief_size:
            return belief
        member = self.members[0]
        log_likelihood = member.log_transition(
            self._outcomes(member, state, action),
            ended=state.new_zeros(len(state), dtype=torch.bool),
            next_codes=self._next_codes(state, action, self.filter.code_of(next_state)),
        )
        return self._after_switching((belief.log() + log_likelihood).softmax(1), action)

    # Imagining episodes

    def draw_starts(self, n: int, draws: Draws) -> tuple[Tensor, Tensor]:
        rows = draws.integers(len(self.starts), n)
        return self.starts[rows], self.beliefs_at_starts[rows, : self.belief_size]

    def draw_first_states(self, n: int, draws: Draws) -> Tensor:
        return self.first_states[draws.integers(len(self.first_states), n)]

    def next_confounder(self, confounder: Tensor, action: Tensor, draws: Draws) -> Tensor:
        if self.switches is None:
            return confounder
        return self.draw_confounder(
            len(confounder), draws, self._after_switching(confounder, action)
        )

    def behaviour(self, state: Tensor) -> Tensor:
        return self.members[0].behaviour(self._state_inputs(state))

    def next_state(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        member = self.members[0] if draws is None else self._draw_member(draws)
        outcomes = self._outcomes(member, state, action)
        weights = self.belief_or_prior(state, confounder)
        return self._draw_state(member, outcomes, state, action, strata=weights, draws=draws)

    def draw_step(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Transition:
        member = self._draw_member(draws)
        outcomes = self._outcomes(member, state, action)
        survives = draws.uniform(len(state)) < (member.survival(outcomes) * confounder).sum(1)
        next_state = self._draw_state(
            member, outcomes, state, action, strata=confounder, draws=draws
        )
        logits = member.bin_logits(
            outcomes,
            status=torch.where(survives, FOLLOWED, ENDED),
            next_states=self._state_inputs(next_state) * survives[:, None],
        )
        bins = draws.categorical((logits * confounder[..., None]).sum(1))
        reward = self.reward_bins.draw(bins, ended=~survives, draws=draws)
        return Transition(reward, survives.float(), next_state)

    def expected_step(
        self, state: Tensor, action: Tensor, belief: Tensor, draws: Draws
    ) -> Transition:
        member = self._draw_member(draws)
        outcomes = self._outcomes(member, state, action)
        belief = self.belief_or_prior(state, belief)
        surviving = belief * member.survival(outcomes)  # p(u, the episode goes on)
        survivor = self.draw_confounder(len(state), draws, surviving + 1e-30)
        return Transition(
            reward=(belief * self._mean_rewards(member, outcomes)).sum(1),
            survival=surviving.sum(1),
            state=self._draw_state(member, outcomes, state, action, strata=survivor, draws=draws),
        )

    # Rewards

    def mean_outcomes(
        self, state: Tensor, action: Tensor, belief: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The (n,) mean reward and the (n,) chance of going on, over `belief` and the members."""
        states, actions = self._state_inputs(state), self._action_inputs(action)
        belief = self.belief_or_prior(state, belief)
        rewards, survivals = [], []
        for member in self.members:
            outcomes = member(states, actions)
            rewards.append((belief * self._mean_rewards(member, outcomes)).sum(1))
            survivals.append((belief * member.survival(outcomes)).sum(1))
        return torch.stack(rewards).mean(0), torch.stack(survivals).mean(0)

    def reward_move(self, action: Tensor) -> Tensor:
        """(n,): how far more strata move each action's do-reward; 0 where that was not measured."""
        if self.reward_moves is None:
            return action.new_zeros(len(action))
        return self.reward_moves[self.actions.cell(action)]

    def allow_for(self, other: FilteredDynamics) -> None:
        """Add to `reward_moves` how far the do-rewards of another model of the log differ."""
        assert self.reward_moves is not None
        states, beliefs = self.starts[:STEPS_AT_ONCE], self.start_beliefs[:STEPS_AT_ONCE]
        gaps = []
        for centre in self.actions.centres:
            action = centre.expand(len(states), -1)
            gap = other.do_reward(states, action) - self.do_reward(states, action, beliefs)
            gaps.append(gap.mean())
        moves, shares = torch.stack(gaps).float(), self.counts.sum(1) / self.counts.sum()
        self.reward_moves = self.reward_moves + moves - shares @ moves

    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        reward, _ = self.mean_outcomes(state, action, posterior)
        return reward

    def observational_reward(
        self, state: Tensor, action: Tensor, belief: Tensor | None = None
    ) -> Tensor:
        log_likelihood = of_cell(self.behaviour(state), self.actions.cell(action))
        posterior = (self.belief_or_prior(state, belief).log() + log_likelihood).softmax(1)
        return self.do_reward(state, action, posterior)

    # What an agent asks

    def agent_inputs(self, state: Tensor, belief: Tensor) -> Tensor:
        return torch.cat([state, self.next_code.indicators(state), belief], 1)

    def action_support(self, state: Tensor, belief: Tensor) -> ActionSupport:
        weights = self.belief_or_prior(state, belief)[..., None]
        propensities = self.behaviour(state).exp()
        lacking = (propensities < self.propensity_floors) | self.too_few_steps.T
        return ActionSupport(
            log_propensities=(weights * propensities).sum(1).clamp(min=1e-12).log(),
            unsupported=(weights * lacking).sum(1) > _LIKELY,
        )

    def return_stderr(self) -> float:
        return self.return_error.item()

    def value_bounds(self, discount: float) -> tuple[float, float]:
        going_on, ending = self.reward_bins.ranges.T
        extremes = torch.cat([going_on / (1 - discount), ending])  # never ending, or at once
        return extremes.min().item(), extremes.max().item()

    def _after_switching(self, belief: Tensor, action: Tensor) -> Tensor:
        """(n, strata): the belief in the next step's stratum, from the one at this `action`."""
        if self.switches is None:
            return belief
        return (belief[..., None] * self.switches[self.actions.cell(action)]).sum(1)

    def _state_inputs(self, state: Tensor) -> Tensor:
        """States as the members take them: standardised, and with an indicator for each level."""
        return torch.cat([self.filter.scaler(state), self.next_code.indicators(state)], 1)

    def _mean_over_members(
        self, log: EncodedLog, of: Callable[[EpisodeLikelihood], Tensor]
    ) -> Tensor:
        """The mean of something that is computed from each member's likelihood of `log`."""
        parts = []
        for part in log.blocks():
            steps = self.mixture_steps(part)
            by_member = [of(member.likelihood(steps, part.index)) for member in self.members]
            parts.append(torch.stack(by_member).mean(0))
        return torch.cat(parts)

    def _action_inputs(self, action: Tensor) -> Tensor:
        """Actions as the members take them. A continuous one comes with its cell's indicators, so
        that a jump between cells is easily learned."""
        if self.layout.levels is not None:
            return action
        cells = nn.functional.one_hot(self.actions.cell(action), self.actions.n_cells)
        return torch.cat([action, cells], 1)

    def _next_codes(self, state: Tensor, action: Tensor, codes: Tensor) -> CodeTargets:
        """The `codes` that followed these steps, as the members' likelihood takes them."""
        forecast = self.filter.predict(state, action) if self.next_code.amounts else state
        return self.next_code.targets(
            codes, forecast=self.filter.code_of(forecast), usual_change=self.filter.usual_change
        )

    def _draw_member(self, draws: Draws) -> Mixture:
        """A random member, which serves a whole batch for one step."""
        return self.members[int(draws.numpy.integers(len(self.members)))]

    def _outcomes(self, member: Mixture, state: Tensor, action: Tensor) -> OutcomeParameters:
        """One member's parameters of what follows each action."""
        return member(self._state_inputs(state), self._action_inputs(action))

    def _mean_rewards(self, member: Mixture, outcomes: OutcomeParameters) -> Tensor:
        """(n, strata): one member's E[r | z, a, u], in the log's units."""
        going_on, ending = self.reward_bins.restore(outcomes.means).unbind(-1)
        return ending + member.survival(outcomes) * (going_on - ending)

    def _draw_state(
        self,
        member: Mixture,
        outcomes: OutcomeParameters,
        state: Tensor,
        action: Tensor,
        *,
        strata: Tensor,
        draws: Draws | None,
    ) -> Tensor:
        """Draw the next code by one member's `outcomes`, and filter it into the next state.

        `strata` is (n, strata): one-hot, or else weights by which the parameters are averaged.
        """
        needs_forecast = self.next_code.amounts or self.filter.memory
        predicted = self.filter.predict(state, action) if needs_forecast else state
        code = self.next_code.draw(
            (outcomes.state * strata[..., None]).sum(1),
            member.state_links,
            codes=self.filter.code_of(state),
            forecast=self.filter.code_of(predicted),
            usual_change=self.filter.usual_change,
            draws=draws,
        )
        return self.filter.scaler.clamp(self.filter.correct(predicted, code))
