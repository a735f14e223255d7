"""The steps of the default model's fit: the states, and then the form that the strata take."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, NamedTuple

import torch

from drl.draws import Draws
from drl.models.default.checks.assumptions import (
    CHECKED_STEPS,
    context_reveals_rewards,
    diagnose_ensemble,
    diagnose_staged,
)
from drl.models.default.checks.diagnostics import ModelDiagnostics
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.members import fit_members, reward_moves
from drl.models.default.mixture.network import Influence
from drl.models.default.mixture.search import Guide, MixtureSearch, SearchResult
from drl.models.default.selection import StrataEvidence
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.default.staged.training import StagedTraining
from drl.models.default.switching.chain import Scored
from drl.models.default.switching.search import ChainSearch
from drl.models.images.pixel_training import fit_pixel_decoder
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import EncodedLog
from drl.training import Trainer
from drl.trajectories import Trajectories

if TYPE_CHECKING:
    from drl.models.default.model import DeconfoundingModel

_HELD_OUT = 300  # sequences that it takes to confirm a stratum, if 10% to 30% of the log has them
# A chain reads all its steps at each iteration, so it gets a sample of a long log. The costs grow
# with the action's cells, and the sample shrinks from so many cells on.
_CHAIN_STEPS, _FEW_CELLS = 50_000, 8
_SIGNS_OF_SWITCHES = {"action_carry_over", "reward_feedback", "left_over", "within_sequences"}

Network = StagedDynamics | Ensemble


class Fitted(NamedTuple):
    """A trained network, and what the log says of its assumptions."""

    network: Network
    diagnostics: ModelDiagnostics


class Fitting:
    """One fit to `data`, by a model's `settings`.

    Attributes:
        trainer: Holds the split of the sequences, and the history of the losses.
    """

    def __init__(self, settings: DeconfoundingModel, data: Trajectories, draws: Draws) -> None:
        self.settings = settings
        self.data = data
        self.draws = draws
        self.given_strata = None if settings.n_strata == "auto" else settings.n_strata
        self.endings_marked = data.terminal is not None

    def run(self, layout: Layout, states_from: Network | None) -> Fitted:
        """Fit the states, or take those of another network. Then fit strata that switch if the log
        shows any, and otherwise strata that are fixed."""
        training = self._fit_states(layout, states_from)
        if self.given_strata == 1:
            return self._fit_fixed(training)
        screen = self._chain_search(training.network, training.log, is_screen=True)
        # An image's state is inexact, and its lasting errors look like a trait in the rewards.
        parts: list[Scored] = ["outcomes", "actions"] if layout.images else ["outcomes"]
        if all(screen.finds_switches(of=part) for part in parts):
            return self._fit_switching(training, screen)

        fitted = self._fit_fixed(training)
        failed = {flaw.code for flaw in fitted.diagnostics.flaws}
        # In the actions alone, a chain's own errors can pass for switches: it takes a second sign.
        if failed & _SIGNS_OF_SWITCHES and screen.finds_switches(of="steps"):
            return self._fit_from_chain(training, screen)
        return fitted

    def refit(self, network: Network) -> Ensemble:
        """An ensemble with the states of `network` and its kind of strata."""
        self.trainer = self._trainer(len(self.data), self.draws)
        log = network.encode(self.data)
        if isinstance(network, Ensemble) and network.switches is not None:
            chains = self._chain_search(network, log, is_screen=False)
            self.trainer = chains.mixtures.trainer
            ensemble = chains.fit_ensemble(chains.informed_chain(len(network.prior)))
            ensemble.reward_moves = network.reward_moves
            return ensemble

        influence = Influence(endings=self.data.ends)
        if isinstance(network, Ensemble):
            influence = network.influence
        posterior = torch.cat([network.step_posterior(part) for part in log.blocks()])
        search = self._mixture_search(network, log, self.trainer)
        ensemble = fit_members(search, Guide(posterior), influence)
        if isinstance(network, Ensemble):
            ensemble.reward_moves = network.reward_moves
        elif len(network.prior) > 1:
            first, owner = ensemble.members[0], log.index.owner
            own = search.posterior(first)
            richer = search.posterior(search.fit_larger(first, own, influence))
            ensemble.reward_moves = reward_moves(search, own[owner], richer=richer[owner])
        return ensemble

    def _fit_states(self, layout: Layout, states_from: Network | None) -> StagedTraining:
        """Stage 1: fit the state filter, or copy that of `states_from`."""
        settings, data = self.settings, self.data
        if states_from is None:
            network = StagedDynamics(layout, settings.hidden).to(settings.device)
            network.observations.fit(data, self.draws)
            network.actions.fit(data, self.draws)
        else:
            network = StagedDynamics(states_from.layout, states_from.hidden)
            network.share_states(copy.deepcopy(states_from))
        log = network.to(settings.device).encode(data)
        self.trainer = trainer = self._trainer(len(data), self.draws)
        training = StagedTraining(
            network, log, trainer, effort=settings.effort, learning_rate=settings.learning_rate
        )
        if states_from is not None:
            training.keep_states(network.infer_states(log))
            return training

        memory = layout.images if settings.memory == "auto" else settings.memory
        training.fit_filter(settings.code_size, memory=memory)
        if settings.memory == "auto" and not memory and training.needs_memory():
            training.fit_filter(settings.code_size, memory=True)
        states = network.infer_states(log)
        network.filter.scaler.fit(states)
        if layout.images:
            training.fit_forecast_errors(states)
        training.keep_states(states)
        if layout.images:
            fit_pixel_decoder(
                network, data, encode=log.__getitem__, trainer=trainer, effort=settings.effort
            )
        return training

    def _fit_switching(self, training: StagedTraining, screen: ChainSearch) -> Fitted:
        """Strata that switch, set against the staged form if the log gives no sign against that.

        A fixed trait with autocorrelated noise also looks like switches in the rewards. It misleads
        a chain, and not the staged form, whose strata come from the actions alone. So the staged
        form answers if the chain fails a check, and otherwise their difference joins the interval.
        It gets no say if the context reveals the last reward, which blinds its checks to a drift.
        """
        switching = self._fit_from_chain(training, screen)
        if self.data.ends or context_reveals_rewards(screen.mixtures.log):
            return switching
        staged = self._fit_staged(training)
        if staged.diagnostics.flaws or any(c.verdict != "holds" for c in staged.diagnostics.checks):
            return switching
        if switching.diagnostics.flaws:
            return self._or_mixture(training, staged)
        assert isinstance(switching.network, Ensemble)
        switching.network.allow_for(staged.network)
        return switching

    def _fit_fixed(self, training: StagedTraining) -> Fitted:
        """Strata that stay the same throughout an episode."""
        if self.data.ends:
            return self._fit_from_mixture(*self._search_mixtures(training))
        return self._or_mixture(training, self._fit_staged(training))

    def _fit_from_chain(self, training: StagedTraining, screen: ChainSearch) -> Fitted:
        """An ensemble with the strata of the best chain, or of one with the given number."""
        search = screen
        if screen.n_cells < training.network.actions.n_cells:
            search = self._chain_search(training.network, training.log, is_screen=False)
        chain = search.informed_chain(self.given_strata)
        ensemble = search.fit_ensemble(chain)
        ensemble.reward_moves = search.reward_moves(chain)
        self.trainer.history += search.mixtures.trainer.history
        return self._diagnosed(ensemble, search.mixtures, search.evidence(chain))

    def _fit_staged(self, training: StagedTraining) -> Fitted:
        """Suppose that the stratum moves only the actions and the rewards."""
        network = training.network
        checked = training.log.sample(self.trainer.training, most_rows=CHECKED_STEPS)
        evidence = training.fit_strata(self.given_strata)
        training.fit_reward()
        diagnostics, corrections = diagnose_staged(
            network, checked, evidence, endings_marked=self.endings_marked
        )
        network.reward.correct_cells(corrections)
        return Fitted(network, diagnostics)

    def _or_mixture(self, training: StagedTraining, staged: Fitted) -> Fitted:
        """The `staged` fit; or a mixture, if that finds strata which the staged form cannot hold:
        ones that move the state too, or that barely move the actions and show in the rewards."""
        network, diagnostics = training.network, staged.diagnostics
        is_vector = not network.layout.images
        has_categories = is_vector and any(each.levels for each in training.moving_variables)
        if not has_categories and not self._staged_form_may_miss(diagnostics, training):
            return staged
        search, found = self._search_mixtures(training)
        if found.beats_staged(diagnostics):
            return self._fit_from_mixture(search, found)
        if has_categories:  # which the filter's Gaussian transition cannot draw
            network.mixture_transition = search.ensemble
            network.mixture_transition.members.append(found.one_stratum)
        return staged

    def _search_mixtures(self, training: StagedTraining) -> tuple[MixtureSearch, SearchResult]:
        """Look for fixed strata in whole episodes. With images, they may not move the state."""
        search = self._mixture_search(training.network, training.log, self.trainer)
        finder = search.without_transitions() if training.network.layout.images else search
        return search, finder.run(self.given_strata)

    def _fit_from_mixture(self, search: MixtureSearch, found: SearchResult) -> Fitted:
        """An ensemble with the fixed strata that were `found`."""
        ensemble = fit_members(search, Guide(found.posterior), search.ensemble.allowed)
        ensemble.reward_moves = reward_moves(search, found.posterior, richer=found.richer)
        return self._diagnosed(ensemble, search, found.evidence)

    def _diagnosed(
        self, ensemble: Ensemble, search: MixtureSearch, evidence: StrataEvidence
    ) -> Fitted:
        """The ensemble, with its assumptions tested on the training episodes of `search`."""
        checked = search.log.sample(search.trainer.training, most_rows=CHECKED_STEPS)
        marked = self.endings_marked
        return Fitted(
            ensemble, diagnose_ensemble(ensemble, checked, evidence, endings_marked=marked)
        )

    def _staged_form_may_miss(
        self, diagnostics: ModelDiagnostics, training: StagedTraining
    ) -> bool:
        """Whether its checks, or its forecasts' errors, hint at strata that it cannot hold."""
        if self.given_strata == 1:
            return False
        failed = {check.name for check in diagnostics.checks if not check.passed}
        if "left_over" in failed:
            return True
        if training.network.layout.images:
            return False
        return bool(failed & {"first_state", "transitions"}) or training.forecast_errors_persist()

    def _chain_search(self, source: Network, log: EncodedLog, *, is_screen: bool) -> ChainSearch:
        """A search for chains on a random sample of the episodes.

        One that `is_screen` only has to tell whether strata switch, so it takes few cells of a
        continuous action. It has random draws of its own, so a fit of fixed strata does not depend
        on it.
        """
        n_cells = source.actions.n_cells
        if is_screen and source.layout.levels is None:
            n_cells = min(n_cells, _FEW_CELLS)
        draws = Draws(self.draws.generator.initial_seed(), self.draws.device)
        episodes = torch.cat([self.trainer.validation, self.trainer.training])
        most_rows = _CHAIN_STEPS * _FEW_CELLS // max(_FEW_CELLS, n_cells)
        sample = log.sample(episodes, most_rows=most_rows)
        trainer = self._trainer(len(sample.index), draws)
        return ChainSearch(self._mixture_search(source, sample, trainer), n_cells=n_cells)

    def _mixture_search(self, source: Network, log: EncodedLog, trainer: Trainer) -> MixtureSearch:
        """A search for mixtures on the states of `source`."""
        ensemble = Ensemble.without_members(source, log, trainer.draws)
        effort, learning_rate = self.settings.effort, self.settings.learning_rate
        return MixtureSearch(ensemble, log, trainer, effort=effort, learning_rate=learning_rate)

    def _trainer(self, n_sequences: int, draws: Draws) -> Trainer:
        """A trainer that holds out `validation_fraction` of the sequences, or the default."""
        fraction = self.settings.validation_fraction
        if fraction is None:
            fraction = min(0.3, max(0.1, _HELD_OUT / n_sequences))
        return Trainer(n_sequences, fraction, draws, progress=self.settings.progress)
