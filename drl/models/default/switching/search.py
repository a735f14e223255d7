"""Fits chains of more and more strata, and says whether the best one switches."""

from __future__ import annotations

import copy
from functools import cached_property

from torch import Tensor

from drl.models.default.mixture.network import Influence
from drl.models.default.mixture.search import MixtureSearch
from drl.models.default.selection import Gain
from drl.models.default.switching.chain import GRADES, Chain, Scored
from drl.models.default.switching.steps import ChainSteps
from drl.models.inputs.steps import in_blocks

_ITERATIONS = 100  # of L-BFGS, which mostly stops sooner
_FULL_EFFORT = 0.2  # from which a chain gets them all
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
        self._informed: dict[int, Chain] = {}

        ensemble, log = mixtures.ensemble, mixtures.log
        state_filter = ensemble.filter
        if state_filter.images:
            states, forecasts = ensemble.infer_states(log), log.actions[:, :0]
        else:
            states = state_filter.first(log.features)
            forecasts = state_filter.code_of(in_blocks(state_filter.predict, states, log.actions))
        blind = mixtures.on_states(states)
        if state_filter.images:
            blind = blind.without_transitions()
        unadjusted = blind.fit_mixture(states.new_ones(len(states), 1), Influence())
        self.steps = ChainSteps.of(
            log, blind.steps, unadjusted=unadjusted, forecasts=forecasts, n_cells=n_cells
        )

    def finds_switches(self, *, of: Scored) -> bool:
        """Whether the best chain of free strata clearly beats its twin whose strata stay, in the
        score `of` some part of a step."""
        if not self.finds_strata():
            return False
        best = self._chain(self._most_strata)
        return self.gain(best, over=self._fixed_twin, of=of).accepted

    def finds_strata(self) -> bool:
        """Whether two strata clearly beat one."""
        return self._most_strata > 1

    def fixed(self, chain: Chain) -> Chain:
        """The twin of `chain` whose strata stay."""
        return self._fit(chain.variant(is_fixed=True, reads_states=chain.reads_states))

    def best(self) -> Chain:
        """The chain with the fewest parameters that no other one clearly beats."""
        chains = map(self.chain, [*range(2, self._most_strata + 1), GRADES])
        best, *others = sorted(chains, key=lambda chain: chain.n_parameters)
        for other in others:
            if self.gain(other, over=best).accepted:
                best = other
        return best

    def chain(self, n_strata: int) -> Chain:
        """The chain of so many strata. It reads the next states if they tell of the stratum."""
        if n_strata not in self._informed:
            chain = self._chain(n_strata)
            if n_strata > 1 and self.steps.seen.any():
                informed = self._fit(chain.variant(reads_states=True))
                chain = informed if self.gain(informed, over=chain).value > 0 else chain
            self._informed[n_strata] = chain
        return self._informed[n_strata]

    def richer(self, chain: Chain) -> Chain:
        """A chain with more strata than `chain`, to show how far the answer still moves."""
        if chain.is_graded:
            return self.chain(chain.n_strata + _FINER_GRADES)
        best = self.best()
        return best if best.n_strata > chain.n_strata else self.chain(chain.n_strata + 1)

    def refitted(self, chain: Chain, episodes: Tensor) -> Chain:
        """A copy of `chain`, fitted to these episodes of the log, which may repeat."""
        rows, index = self.index.pick(episodes)
        other = copy.deepcopy(chain)
        return other.fit(self.steps.pick(rows), index, iterations=self.iterations)

    def gain(self, chain: Chain, *, over: Chain, of: Scored = "steps") -> Gain:
        """How much better `chain` should predict a held-out episode. See `Chain.scores`."""
        first, second = (each.scores(self.steps, self.index, of=of) for each in (chain, over))
        return Gain.of(first - second)

    @cached_property
    def _fixed_twin(self) -> Chain:
        """That of the best chain of free strata."""
        return self.fixed(self._chain(self._most_strata))

    @cached_property
    def _most_strata(self) -> int:
        """The free strata that there are, if one more is added while that clearly helps."""
        for count in range(1, GRADES - 1):
            if not self.gain(self._chain(count + 1), over=self._chain(count)).accepted:
                return count
        return GRADES - 1

    def _chain(self, n_strata: int) -> Chain:
        """The chain of so many strata, fitted to the actions and the outcomes alone."""
        if n_strata not in self._chains:
            if n_strata == 1:
                start = Chain(self.steps, self.mixtures.ensemble.next_code, 1)
            else:
                fewer = n_strata - 1 if n_strata < GRADES else 2 if n_strata == GRADES else GRADES
                start = self._chain(fewer).grown(self.steps, n_strata, self.mixtures.trainer.draws)
            self._chains[n_strata] = self._fit(start)
        return self._chains[n_strata]

    def _fit(self, chain: Chain) -> Chain:
        return chain.fit(self.steps, self.index, iterations=self.iterations)
