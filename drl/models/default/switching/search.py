"""Fits chains of more and more strata, and says whether the best one switches."""

from __future__ import annotations

import copy
from functools import cached_property

from torch import Tensor

from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.members import fit_members, reward_moves
from drl.models.default.mixture.search import MOST_STRATA, Guide, MixtureSearch
from drl.models.default.selection import Gain, StrataEvidence
from drl.models.default.switching.chain import GRADES, Chain, Scored
from drl.models.default.switching.markers import find_markers
from drl.models.default.switching.steps import ChainSteps
from drl.models.inputs.steps import in_blocks

_ITERATIONS = 100  # of L-BFGS, which mostly stops sooner
_FULL_EFFORT = 0.2  # from which a chain gets them all
_LEAST_PERSISTENCE = 0.25  # a correlation from step to step
_FINER_GRADES = 4  # that are added to see whether the answer still moves


class ChainSearch:
    """The chains of the log of `mixtures`, each fitted when it is first asked for.

    A chain is not shown a vector's memory. That is a summary of the past, which predicts as well as
    the trait does and so would take its place, but which does not remove the confounding. It
    predicts the action as one of `n_cells`, into which neighbouring cells of an amount are merged.
    """

    def __init__(self, mixtures: MixtureSearch, *, n_cells: int) -> None:
        self.mixtures = mixtures
        self.n_cells = n_cells
        self.index = mixtures.log.index
        self.iterations = max(2, round(_ITERATIONS * min(1, mixtures.effort / _FULL_EFFORT)))
        self._chains: dict[int, Chain] = {}

        ensemble, log = mixtures.ensemble, mixtures.log
        state_filter = ensemble.filter
        if state_filter.images:
            states, forecasts = ensemble.infer_states(log), log.actions[:, :0]
        else:
            states = state_filter.first(log.features)
            forecasts = state_filter.code_of(in_blocks(state_filter.predict, states, log.actions))
        blind = mixtures.on_states(states).without_transitions()
        unadjusted = blind.fit_one_stratum()
        self.steps = ChainSteps.of(
            log, blind.steps, unadjusted=unadjusted, forecasts=forecasts, n_cells=n_cells
        )

    def finds_switches(self, *, of: Scored) -> bool:
        """Whether the best chain of free strata clearly beats its twin whose strata stay, in the
        score `of` some part of a step."""
        if self._most_strata == 1:
            return False
        return self.gain(self._chain(self._most_strata), over=self._fixed_twin, of=of).accepted

    def informed_chain(self, n_strata: int | None) -> Chain:
        """The chain of so many strata, or else the best one. It reads the markers, and lets the
        action move the stratum, where that helps."""
        self._read_markers(max(2, n_strata or self._most_strata))
        chain = self._chain(n_strata) if n_strata else self._best()
        moved = self._moved_by_actions(chain)
        return moved if self.gain(moved, over=chain).value > 0 else chain

    def evidence(self, chain: Chain) -> StrataEvidence:
        """What the strata of `chain` gain over a single one."""
        return StrataEvidence(self.gain(chain, over=self._chain(1)))

    def reward_moves(self, chain: Chain) -> Tensor:
        """(cells,): how far each action's do-reward moves with more strata than `chain` has."""
        more = chain.n_strata + (_FINER_GRADES if chain.is_graded else 1)
        if len(chain.switches) > 1:
            start = chain.grown(self.steps, more, self.mixtures.trainer.draws)
            richer = self._moved_by_actions(start)
        elif (richer := self._best()).n_strata <= chain.n_strata:
            richer = self._chain(more)
        return reward_moves(self.mixtures, self._posterior(chain), richer=self._posterior(richer))

    def fit_ensemble(self, chain: Chain) -> Ensemble:
        """Train the ensemble of `mixtures` with the strata of `chain`, and return it.

        The strata are put in falling order of their logged reward.
        """
        ensemble, log = self.mixtures.ensemble, self.mixtures.log
        posterior = self._posterior(chain)
        order = (log.rewards.float() @ posterior / posterior.sum(0)).argsort(descending=True)

        def guide(chain: Chain) -> Guide:
            switches = chain.switches.detach().expand(self.n_cells, -1, -1)
            return Guide(self._posterior(chain)[:, order], switches[:, order][..., order])

        def refit(episodes: Tensor) -> Guide:
            rows, index = self.index.pick(episodes)
            steps = self.steps.pick(rows)
            return guide(copy.deepcopy(chain).fit(steps, index, iterations=self.iterations))

        return fit_members(self.mixtures, guide(chain), ensemble.allowed, refit=refit)

    def gain(self, chain: Chain, *, over: Chain, of: Scored = "steps") -> Gain:
        """How much better `chain` should predict a held-out episode. See `Chain.scores`."""
        first, second = (each.scores(self.steps, self.index, of=of) for each in (chain, over))
        return Gain.of(first - second)

    @cached_property
    def _fixed_twin(self) -> Chain:
        """That of the best chain of free strata."""
        twin = copy.deepcopy(self._chain(self._most_strata))
        twin.is_fixed = True
        return self._fit(twin)

    @cached_property
    def _most_strata(self) -> int:
        """The free strata that there are, if one more is added while that clearly helps, and while
        they all last.

        Strata that do not last fit a step's own skew and curves, or stand for its action, as in
        "frail, and about to be cured". They are no trait, and would mislead about other policies.
        """
        for count in range(1, MOST_STRATA):
            larger = self._chain(count + 1)
            helps = self.gain(larger, over=self._chain(count)).accepted
            if not helps or larger.persistence < _LEAST_PERSISTENCE:
                return count
        return MOST_STRATA

    def _read_markers(self, n_strata: int) -> None:
        """Let every chain read what the next observation says of so many strata, if anything.

        The search for switches does without that: strata that explain only the observations
        confound nothing.
        """
        paths = self._chain(n_strata).paths(self.steps, self.index)
        markers = find_markers(self.steps, self.index, filtered=paths.filtered)
        if len(markers):
            self.steps = self.steps._replace(markers=markers)
            for chain in self._chains.values():
                chain.read_markers(self.steps)
                self._fit(chain)

    def _moved_by_actions(self, chain: Chain) -> Chain:
        """The twin of `chain` whose switches depend on the action."""
        actions = self.mixtures.ensemble.actions
        centres = actions.centres if actions.levels is None else actions.centres[:, 1:]
        twin = copy.deepcopy(chain)
        twin.let_actions_switch(centres - centres[self.steps.cells].mean(0))
        return self._fit(twin)

    def _best(self) -> Chain:
        """The chain with the fewest parameters that no other one clearly beats."""
        counts = [*range(2, self._most_strata + 1), GRADES]
        best, *others = sorted(map(self._chain, counts), key=lambda chain: chain.n_parameters)
        for other in others:
            if self.gain(other, over=best).accepted:
                best = other
        return best

    def _posterior(self, chain: Chain) -> Tensor:
        """(rows, strata): the chain's, of each step of the log."""
        return chain.paths(self.steps, self.index).posterior.contiguous()

    def _chain(self, n_strata: int) -> Chain:
        """The chain of so many strata, which starts from one of fewer."""
        if n_strata not in self._chains:
            if n_strata == 1:
                start = Chain(self.steps, 1)
            else:
                fewer = n_strata - 1 if n_strata < GRADES else 2 if n_strata == GRADES else GRADES
                start = self._chain(fewer).grown(self.steps, n_strata, self.mixtures.trainer.draws)
            self._chains[n_strata] = self._fit(start)
        return self._chains[n_strata]

    def _fit(self, chain: Chain) -> Chain:
        return chain.fit(self.steps, self.index, iterations=self.iterations)
