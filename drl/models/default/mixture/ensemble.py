"""The default model where episodes end or the stratum moves the state: an ensemble of mixtures."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from drl.models.default.dynamics import FilteredDynamics
from drl.models.default.mixture.network import (
    CUT_OFF,
    ENDED,
    FOLLOWED,
    Influence,
    Mixture,
    Observed,
    Outputs,
    Reading,
    RewardScale,
    Sizes,
)
from drl.models.default.mixture.next_state import StateVariable, Variables, find_variables
from drl.models.dynamics import Guidance, Transition
from drl.models.inputs.steps import CodedLog, blocks
from drl.networks import Draws

_LIKELY = 0.1  # a belief from which a stratum's lack of an action rules the action out


class Ensemble(FilteredDynamics):
    """The first member saw the whole log, and each other one a bootstrap sample of its episodes.

    Means are taken over the members, and each draw comes from one of them. Beliefs and the
    logging behaviour are the first member's.
    """

    members: Any  # a ModuleList of Mixture, which torch does not type
    first_states: Tensor
    kept_beliefs: Tensor
    counts: Tensor
    return_error: Tensor

    def __init__(
        self,
        lender: FilteredDynamics,
        variables: list[StateVariable],
        scale: RewardScale,
        ends: bool,
    ) -> None:
        super().__init__(lender.layout, lender.hidden)
        self.share_states(lender)
        self.variables, self.scale, self.ends = Variables(variables, self.filter.width), scale, ends
        self.members = nn.ModuleList()
        self.starts = self.starts[:0].clone()
        self.first_states, self.kept_beliefs, self.counts = (
            nn.Buffer(torch.zeros(0)) for _ in range(3)
        )
        self.return_error = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.to(self.starts.device)

    @classmethod
    def blank(cls, lender: FilteredDynamics, log: CodedLog, draws: Draws) -> Ensemble:
        """For this log, on `lender`'s states, and without members as yet."""
        variables = find_variables(lender.layout, lender.filter.encoder(log.features), log.index)
        scale = RewardScale.of(log.rewards, log.ended, draws)
        return cls(lender, variables, scale, bool(log.ended.any()))

    def describe(self) -> dict[str, Any]:
        """What `restore` needs."""
        return {
            "variables": [asdict(variable) for variable in self.variables.variables],
            "bins": self.scale.n_bins,
            "ends": self.ends,
            "strata": len(self.prior),
            "reach": asdict(self.reach),
            "members": len(self.members),
        }

    @classmethod
    def restore(cls, lender: FilteredDynamics, fitted: dict[str, Any]) -> Ensemble:
        """A blank of the described shape."""
        variables = [StateVariable(**variable) for variable in fitted["variables"]]
        self = cls(lender, variables, RewardScale(fitted["bins"]), fitted["ends"])
        for _ in range(fitted["members"]):
            self.members.append(
                self.mixture(fitted["strata"], Influence(**fitted["reach"]), Draws(0))
            )
        return self

    def mixture(self, n_strata: int, reach: Influence, draws: Draws) -> Mixture:
        """An untrained member."""
        inputs = self.filter.size + self.variables.n_indicators
        coded = self.actions.size + self.actions.n_cells * (self.layout.levels is None)
        sizes = Sizes(
            inputs, coded, self.actions.n_cells, self.scale.n_bins, self.hidden, self.ends
        )
        return Mixture(n_strata, reach, sizes, self.variables, draws).to(draws.device)

    def each(self) -> Iterator[Ensemble]:
        """Every member as a model of its own."""
        for member in self.members:
            alone = copy.copy(self)
            alone._modules = self._modules | {"members": nn.ModuleList([member])}
            yield alone

    @property
    def reach(self) -> Influence:
        return self.members[0].reach

    @property
    def prior(self) -> Tensor:
        return self.members[0].log_shares.softmax(0)

    @property
    def support(self) -> Tensor:
        return self.counts

    @property
    def start_beliefs(self) -> Tensor:
        return self.kept_beliefs

    @property
    def belief_size(self) -> int:  # type: ignore[override]
        return len(self.prior) if len(self.prior) > 1 else 0

    def inputs(self, state: Tensor) -> Tensor:
        """The state as the members take it: scaled, and with an indicator for each level."""
        return torch.cat([self.filter.scaler(state), self.variables.indicators(state)], 1)

    def observe(self, steps: CodedLog) -> Observed:
        """A log as the members take it."""
        states, followed = self.infer(steps), steps.index.followed
        codes = self.filter.encoder(steps.features).roll(-1, 0)
        targets, seen = self._targets(states, steps.actions, codes)
        inputs = self.inputs(states)
        return Observed(
            inputs,
            self._actions(steps.actions),
            self.actions.cell(steps.actions),
            torch.where(followed, FOLLOWED, torch.where(steps.ended, ENDED, CUT_OFF)),
            targets * followed[:, None],
            seen * followed[:, None],
            inputs.roll(-1, 0) * followed[:, None],
            self.scale.bin(steps.rewards),
            self.scale.standardise(steps.rewards, steps.ended),
        )

    def read(self, steps: CodedLog) -> Iterator[list[Reading]]:
        """Every member's reading of each block of a log."""
        for part in (steps[block] for block in blocks(steps.index.lengths)):
            observed = self.observe(part)
            yield [member.read(observed, part.index) for member in self.members]

    def posterior(self, steps: CodedLog) -> Tensor:
        means = (torch.stack([r.joint.softmax(1) for r in rs]).mean(0) for rs in self.read(steps))
        return torch.cat(list(means))

    def beliefs(self, steps: CodedLog) -> Tensor:
        beliefs = torch.cat([readings[0].beliefs for readings in next(self.each()).read(steps)])
        return beliefs[:, : self.belief_size]

    def glance(self, features: Tensor) -> Tensor:
        return self.members[0].log_prior(self.inputs(self.track(features, None))).exp()

    def first_belief(self, state: Tensor) -> Tensor:
        return self.members[0].log_prior(self.inputs(state)).exp()[:, : self.belief_size]

    def update(self, belief: Tensor, state: Tensor, action: Tensor, following: Tensor) -> Tensor:
        if not self.belief_size:
            return belief
        lead, went_on = self.members[0], state.new_zeros(len(state), dtype=torch.bool)
        outputs = lead(self.inputs(state), self._actions(action))
        targets = self._targets(state, action, following[:, : self.filter.width])
        return (belief.log() + lead.state_evidence(outputs, went_on, *targets)).softmax(1)

    def draw_starts(self, n: int, draws: Draws) -> tuple[Tensor, Tensor]:
        rows = draws.integers(len(self.starts), n)
        return self.starts[rows], self.kept_beliefs[rows, : self.belief_size]

    def draw_first(self, n: int, draws: Draws) -> Tensor:
        return self.first_states[draws.integers(len(self.first_states), n)]

    def behaviour(self, state: Tensor) -> Tensor:
        return self.members[0].behaviour(self.inputs(state))

    def view(self, state: Tensor, belief: Tensor) -> Tensor:
        return torch.cat([state, self.variables.indicators(state), belief], 1)

    def uncertainty(self) -> float:
        return self.return_error.item()

    def value_bounds(self, discount: float) -> tuple[float, float]:
        going_on, ending = self.scale.moments[2:].T
        extremes = torch.cat([going_on / (1 - discount), ending])  # never ending, or at once
        return extremes.min().item(), extremes.max().item()

    def guidance(self, state: Tensor, belief: Tensor) -> Guidance:
        belief, chances = self._given(state, belief), self.behaviour(state).exp()
        lacking = (chances < self.floors) | self.thin.T
        return Guidance(
            (belief[..., None] * chances).sum(1).clamp(min=1e-12).log(),
            (belief[..., None] * lacking).sum(1) > _LIKELY,
        )

    def imagine(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        member, outputs = self._consult(state, action, draws)
        return self._follow(member, outputs, state, action, self._given(state, confounder), draws)

    def advance(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Transition:
        member, outputs = self._consult(state, action, draws)
        survives = draws.uniform(len(state)) < (member.survival(outputs) * confounder).sum(1)
        following = self._follow(member, outputs, state, action, confounder, draws)
        fate = torch.where(survives, FOLLOWED, ENDED)
        logits = member.bin_logits(outputs, fate, self.inputs(following) * survives[:, None])
        bins = draws.categorical((logits * confounder[..., None]).sum(1))
        reward = self.scale.examples[bins, draws.integers(self.scale.examples.shape[1], len(bins))]
        reward = reward.clamp(*self.scale.moments[2:, fate])
        return Transition(reward, survives.float(), following)

    def expect(self, state: Tensor, action: Tensor, belief: Tensor, draws: Draws) -> Transition:
        member, outputs = self._consult(state, action, draws)
        belief = self._given(state, belief)
        surviving = belief * member.survival(outputs)
        confounder = self.draw_confounder(len(state), draws, surviving + 1e-30)
        return Transition(
            (belief * self.rewards(member, outputs)).sum(1),
            surviving.sum(1),
            self._follow(member, outputs, state, action, confounder, draws),
        )

    def rewards(self, member: Mixture, outputs: Outputs) -> Tensor:
        """(n, strata): E[r | z, a, u], in the log's units."""
        going_on, ending = self.scale.restore(outputs.means).unbind(-1)
        return ending + member.survival(outputs) * (going_on - ending)

    def means(self, state: Tensor, action: Tensor, belief: Tensor | None) -> tuple[Tensor, Tensor]:
        """(n,) each: the mean reward and the chance of going on, over the members."""
        given, belief = (self.inputs(state), self._actions(action)), self._given(state, belief)
        rewards, survivals = [], []
        for member in self.members:
            outputs = member(*given)
            rewards.append((belief * self.rewards(member, outputs)).sum(1))
            survivals.append((belief * member.survival(outputs)).sum(1))
        return torch.stack(rewards).mean(0), torch.stack(survivals).mean(0)

    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        return self.means(state, action, posterior)[0]

    def seen_reward(self, state: Tensor, action: Tensor, belief: Tensor | None = None) -> Tensor:
        cells = self.actions.cell(action)[:, None, None]
        evidence = self.behaviour(state).take_along_dim(cells, -1)[..., 0]
        return self.do_reward(
            state, action, (self._given(state, belief).log() + evidence).softmax(1)
        )

    def _given(self, state: Tensor, belief: Tensor | None) -> Tensor:
        if belief is None or not belief.shape[1]:
            return self.prior.expand(len(state), -1)
        return belief

    def _actions(self, action: Tensor) -> Tensor:
        """An amount comes with its cell, so that a jump between cells is easily learned."""
        if self.layout.levels is not None:
            return action
        cells = nn.functional.one_hot(self.actions.cell(action), self.actions.n_cells)
        return torch.cat([action, cells], 1)

    def _targets(self, state: Tensor, action: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        forecast = self.filter.predict(state, action) if self.variables.amounts else state
        return self.variables.targets(codes, forecast[:, : self.filter.width], self.filter.change)

    def _consult(
        self, state: Tensor, action: Tensor, draws: Draws | None
    ) -> tuple[Mixture, Outputs]:
        member = self.members[0 if draws is None else int(draws.numpy.integers(len(self.members)))]
        return member, member(self.inputs(state), self._actions(action))

    def _follow(
        self,
        member: Mixture,
        outputs: Outputs,
        state: Tensor,
        action: Tensor,
        confounder: Tensor,
        draws: Draws | None,
    ) -> Tensor:
        needed = self.variables.amounts or self.filter.memory
        predicted, width = (
            self.filter.predict(state, action) if needed else state,
            self.filter.width,
        )
        code = self.variables.draw(
            (outputs.state * confounder[..., None]).sum(1),
            member.links,
            state[:, :width],
            predicted[:, :width],
            self.filter.change,
            draws,
        )
        return self.filter.scaler.clamp(self.filter.correct(predicted, code))
