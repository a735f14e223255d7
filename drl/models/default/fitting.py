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
from drl.models.default.mixture.network import Influence
from drl.models.default.mixture.search import MixtureSearch
from drl.models.default.selection import Gain, StrataEvidence
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.default.staged.training import StagedTraining
from drl.models.default.switching.chain import Scored
from drl.models.default.switching.members import fit_switching_members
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
_SCREENED_STEPS, _SWITCHING_STEPS, _FEW_CELLS = 40_000, 100_000, 8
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
            return self._fit_from_chain(training, screen, is_fixed=False)
        # A trait that barely moves the actions is missed in them, and yet may confound the rewards.
        if fitted.diagnostics.n_strata == 1 and "left_over" in failed and screen.finds_strata():
            return self._fit_from_chain(training, screen, is_fixed=True)
        return fitted

    def refit(self, network: Network) -> Ensemble:
        """An ensemble with the states of `network` and its kind of strata."""
        self.trainer = self._trainer(len(self.data), self.draws)
        log = network.encode(self.data)
        if isinstance(network, Ensemble) and network.reward_moves is not None:
            search = self._chain_search(network, log, is_screen=False)
            self.trainer = search.mixtures.trainer
            ensemble = fit_switching_members(search, search.chain(len(network.prior)))
            ensemble.reward_moves = network.reward_moves
            return ensemble
        influence = Influence(endings=self.data.ends)
        if isinstance(network, Ensemble):
            influence = network.influence
        posterior = torch.cat([network.posterior(part) for part in log.blocks()])
        return self._mixture_search(network, log, self.trainer).fit_members(posterior, influence)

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
        switching = self._fit_from_chain(training, screen, is_fixed=False)
        if self.data.ends or context_reveals_rewards(screen.mixtures.log):
            return switching
        staged = self._fit_staged(training)
        if staged.diagnostics.flaws or any(c.verdict != "holds" for c in staged.diagnostics.checks):
            return switching
        if switching.diagnostics.flaws:
            return self._with_moving_state(training, staged)
        assert isinstance(switching.network, Ensemble)
        switching.network.allow_for(staged.network)
        return switching

    def _fit_fixed(self, training: StagedTraining) -> Fitted:
        """Strata that stay the same throughout an episode."""
        if self.data.ends:
            return self._fit_with_endings(training)
        return self._with_moving_state(training, self._fit_staged(training))

    def _fit_from_chain(
        self, training: StagedTraining, screen: ChainSearch, *, is_fixed: bool
    ) -> Fitted:
        """An ensemble with the strata of the best chain."""
        network, search = training.network, screen
        is_merged = screen.n_cells < network.actions.n_cells
        if is_merged or len(screen.index) < len(training.log.index):
            search = self._chain_search(network, training.log, is_screen=False)
        chain = search.chain(self.given_strata) if self.given_strata else search.best()
        if is_fixed:
            chain = search.fixed(chain)
        ensemble = fit_switching_members(search, chain)
        self.trainer.history += search.mixtures.trainer.history
        evidence = StrataEvidence(search.gain(chain, over=search.chain(1)))
        return self._diagnosed(ensemble, search.mixtures, evidence)

    def _fit_staged(self, training: StagedTraining) -> Fitted:
        """Suppose that the stratum moves only the actions and the rewards."""
        network = training.network
        checked = training.log.sample(self.trainer.training, most_rows=CHECKED_STEPS)
        evidence = training.fit_strata(self.given_strata)
        training.fit_reward()
        diagnostics, corrections = diagnose_staged(
            network, checked, evidence, endings_marked=self.endings_marked
        )
        if corrections is not None:
            network.reward.correct_cells(corrections)
        return Fitted(network, diagnostics)

    def _with_moving_state(self, training: StagedTraining, staged: Fitted) -> Fitted:
        """The `staged` fit; or, given cause, a mixture in which the stratum moves the state too."""
        network, diagnostics = training.network, staged.diagnostics
        if network.layout.images:
            return staged
        has_categories = any(variable.levels for variable in training.moving_variables)
        if not has_categories and not self._stratum_may_move_state(diagnostics, training):
            return staged
        search = self._mixture_search(network, training.log, self.trainer)
        found = search.run(self.given_strata, Influence(first_state=True, transitions=True))
        if found.beats_staged(Gain(diagnostics.gain, diagnostics.gain_stderr)):
            ensemble = search.fit_members(found.posterior, found.influence)
            return self._diagnosed(ensemble, search, found.evidence)
        if has_categories:  # which the filter's Gaussian transition cannot draw
            network.mixture_transition = search.ensemble
            network.mixture_transition.members.append(found.one_stratum)
        return staged

    def _fit_with_endings(self, training: StagedTraining) -> Fitted:
        """Fit a mixture over whole episodes. With images, the stratum may not move the state."""
        search = self._mixture_search(training.network, training.log, self.trainer)
        if training.network.layout.images:
            found = search.without_transitions().run(self.given_strata, Influence(endings=True))
        else:
            everything = Influence(first_state=True, transitions=True, endings=True)
            found = search.run(self.given_strata, everything)
        ensemble = search.fit_members(found.posterior, found.influence)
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

    def _stratum_may_move_state(
        self, diagnostics: ModelDiagnostics, training: StagedTraining
    ) -> bool:
        """Whether the staged form's checks, or its forecasts' errors, hint that it does."""
        if self.given_strata == 1:
            return False
        failed = {check.name for check in diagnostics.checks if not check.passed}
        return bool(failed & {"first_state", "transitions"}) or training.forecast_errors_persist()

    def _chain_search(self, source: Network, log: EncodedLog, *, is_screen: bool) -> ChainSearch:
        """A search for chains on a random sample of the episodes.

        One that `is_screen` only has to tell whether strata switch, so it takes a smaller sample,
        and few cells of a continuous action. It has random draws of its own, so a fit of fixed
        strata does not depend on it.
        """
        n_cells = source.actions.n_cells
        if is_screen and source.layout.levels is None:
            n_cells = min(n_cells, _FEW_CELLS)
        most_rows = _SCREENED_STEPS if is_screen else _SWITCHING_STEPS
        draws = Draws(self.draws.generator.initial_seed(), self.draws.device)
        episodes = torch.cat([self.trainer.validation, self.trainer.training])
        most_rows = most_rows * _FEW_CELLS // max(_FEW_CELLS, n_cells)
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
