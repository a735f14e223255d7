"""The default model: the paper's graph, fitted in stages so that the confounder is identified."""

from __future__ import annotations

import copy
import warnings
from dataclasses import asdict, replace
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar
from torch import Tensor

from drl.arguments import require_choice, require_counts
from drl.draws import Draws
from drl.models.base import SequenceModel
from drl.models.default.checks.assumptions import (
    diagnose_ensemble,
    diagnose_staged,
    sample_to_check,
)
from drl.models.default.checks.diagnostics import AssumptionWarning, ModelDiagnostics
from drl.models.default.checks.overlap import Overlap
from drl.models.default.contrast import Contrast
from drl.models.default.effects import mean_contrast, stratum_means
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.network import Influence
from drl.models.default.mixture.search import MixtureSearch
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.default.staged.training import StagedTraining
from drl.models.default.state_filter import FilterShape
from drl.models.images.forecast_errors import ForecastErrors
from drl.models.images.pixel_training import fit_pixel_decoder
from drl.models.inputs.layout import Layout
from drl.models.inputs.log_warnings import warn_of_oddities
from drl.models.inputs.steps import EncodedLog
from drl.training import Trainer
from drl.trajectories import Array, Trajectories

_FEWEST_SEQUENCES = 50  # below that, no split leaves enough to train and to validate on
_HELD_OUT = 300  # sequences that it takes to confirm a stratum, if 10% to 30% of the log has them


class DeconfoundingModel(SequenceModel):
    """Learns the state, then hidden strata of episodes, and what each action does in each.

    A stratum always has its own actions and rewards. It also moves the first state, the
    transitions and the endings, where the held-out likelihood says so.

    Parameters
    ----------
    n_strata : int or "auto"
        The values that the confounder takes. 1 is the vanilla model. "auto" adds strata while
        the held-out likelihood clearly improves.
    memory : bool or "auto"
        Whether the state holds more than the current observation. "auto" gives images a
        memory, and vectors one if an earlier step helps to predict the next.
    code_size : int, optional
        The numbers that an image is reduced to: by default 8, or 32 for richer pictures.
        A vector is kept whole.
    hidden : int
        The networks' width.
    effort : float
        Scales every stage's number of gradient steps.
    learning_rate : float
        Adam's peak rate.
    validation_fraction : float, optional
        The share of sequences held out, to stop early and to confirm the strata. By default a
        tenth, or up to 30% of a small log.
    device : str
        The torch device to train on.
    progress : bool
        Show a progress bar on standard error.

    Attributes
    ----------
    n_strata_ : int
    prior_ : (n_strata_,) the strata's shares.
    diagnostics_ : ModelDiagnostics
    fingerprint_ : checksums of the log, by which a scorer knows the episodes that a model saw.
    history_ : DataFrame of each stage's training and validation losses.

    Examples
    --------
    >>> from drl.envs import Pendulum, Simulator
    >>> data = Simulator(Pendulum()).log(100, random_state=0).data
    >>> DeconfoundingModel(1, effort=0.01).fit(data).expected_reward(data, 1.5).shape
    (100, 5)
    """

    network_: StagedDynamics | Ensemble

    def __init__(
        self,
        n_strata: int | Literal["auto"] = "auto",
        *,
        memory: bool | Literal["auto"] = "auto",
        code_size: int | None = None,
        hidden: int = 64,
        effort: float = 1.0,
        learning_rate: float = 0.01,
        validation_fraction: float | None = None,
        device: str = "cpu",
        progress: bool = False,
        random_state: int | None = None,
    ) -> None:
        self.n_strata = n_strata
        self.memory = memory
        self.code_size = code_size
        self.hidden = hidden
        self.effort = effort
        self.learning_rate = learning_rate
        self.validation_fraction = validation_fraction
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(self, data: Trajectories, state_from: DeconfoundingModel | None = None) -> Self:
        """Fit the model, and warn if the log contradicts its assumptions.

        `state_from` is a fitted model whose states are reused. That saves most of the time on
        images, and gives a vanilla twin exactly the same states.
        """
        layout = Layout.of(data)
        self._check(data)
        warn_of_oddities(data, learns_endings=True)
        training = self._fit_states(data, layout, state_from)
        fit_strata = self._fit_with_endings if data.ends else self._fit_without_endings
        network, diagnostics = fit_strata(training, endings_marked=data.terminal is not None)

        self.network_ = network.eval().requires_grad_(False)
        self.diagnostics_ = diagnostics
        self.history_ = pd.DataFrame(training.trainer.history)
        self.fingerprint_ = data.fingerprint
        for message in diagnostics.warnings:
            warnings.warn(message, AssumptionWarning, stacklevel=2)
        return self

    def refitted(self, data: Trajectories, random_state: int | None = None) -> Self:
        """A model with these states and strata, which learns all else anew from `data`.

        It is always an ensemble. An agent that trained in this model cannot have exploited its
        errors, if `data` is held out.
        """
        self._fitted(data)
        _require_sequences(data, steps=2, goal="a transition")
        network = self.network_
        trainer = self._trainer(data, Draws(random_state, self.device))
        influence = Influence(endings=data.ends)
        if isinstance(network, Ensemble):
            influence = network.influence
        posterior = torch.as_tensor(self.confounder_posterior(data), device=trainer.draws.device)
        search = self._mixture_search(network, network.encode(data), trainer)

        other = copy.copy(self)
        other.network_ = search.fit_members(posterior, influence)
        other.history_ = pd.DataFrame(trainer.history)
        other.fingerprint_ = data.fingerprint
        return other

    @property
    def n_strata_(self) -> int:
        return len(self.prior_)

    @property
    def prior_(self) -> Array:
        return self.network_.prior.cpu().numpy()

    def stratum_rewards(self, data: Trajectories, action: ArrayLike) -> Array:
        """(n_strata,): the mean reward of `action` in each stratum, over the log's states.

        Where the stratum moves the state, those are its own. It is NaN for a stratum in which the
        log lacks the action, and for all if they cannot be told apart.
        """
        known = ~self.lacks(data, action) & self.diagnostics_.distinct
        means = stratum_means(self.network_, data, self._action_by_row(action, data))
        return np.where(known, means, np.nan)

    def contrast(self, data: Trajectories, action: ArrayLike, baseline: ArrayLike) -> Contrast:
        """What `action` is worth over `baseline` a step, averaged over the log's states.

        Each is one action for every step, or one for each. It counts that step's reward alone, and
        nothing that an action does to later steps.
        """
        self._fitted(data)
        contrast = mean_contrast(
            self.network_,
            data,
            actions=self._action_by_row(action, data),
            baseline=self._action_by_row(baseline, data),
        )
        lacking = []
        for role, chosen in (("baseline", baseline), ("action", action)):
            overlap = self._overlap(data, chosen)
            if overlap.lacking.any():
                lacking.append(overlap.warning(chosen if np.ndim(chosen) == 0 else role))
        return replace(
            contrast,
            stderr=np.inf if lacking else contrast.stderr,
            warnings=(*lacking, *self.diagnostics_.warnings),
        )

    def lacks(self, data: Trajectories, action: ArrayLike) -> Array:
        """(n_strata,): whether the fitted log all but lacks the action in each stratum. All are
        true if it lacks it in over a tenth of the states of `data`."""
        return self._overlap(data, action).lacking

    def _overlap(self, data: Trajectories, action: ArrayLike) -> Overlap:
        """Where the fitted log lacks `action`, at the states of `data`."""
        self._fitted(data)
        return Overlap.of(self.network_, data, self._action_by_row(action, data))

    def _fit_states(
        self, data: Trajectories, layout: Layout, state_from: DeconfoundingModel | None
    ) -> StagedTraining:
        """Stage 1: fit the state filter, or copy that of `state_from`."""
        draws = Draws(self.random_state, self.device)
        if state_from is None:
            network = StagedDynamics(layout, self.hidden).to(self.device)
            network.observations.fit(data, draws)
            network.actions.fit(data, draws)
        else:
            network = StagedDynamics(state_from._fitted(data).layout, state_from.network_.hidden)
            network.share_states(copy.deepcopy(state_from.network_))
        log = network.to(self.device).encode(data)
        trainer = self._trainer(data, draws)
        training = StagedTraining(
            network, log, trainer, effort=self.effort, learning_rate=self.learning_rate
        )
        if state_from is not None:
            training.keep_states(network.infer_states(log))
            return training

        memory = layout.images if self.memory == "auto" else self.memory
        training.fit_filter(self.code_size, memory=memory)
        if self.memory == "auto" and not memory and training.needs_memory():
            training.fit_filter(self.code_size, memory=True)
        states = network.infer_states(log)
        network.filter.scaler.fit(states)
        if layout.images:
            training.fit_forecast_errors(states)
        training.keep_states(states)
        if layout.images:
            fit_pixel_decoder(
                network, data, encode=log.__getitem__, trainer=trainer, effort=self.effort
            )
        return training

    def _fit_without_endings(
        self, training: StagedTraining, *, endings_marked: bool
    ) -> tuple[StagedDynamics | Ensemble, ModelDiagnostics]:
        """Suppose that the stratum moves only the actions and the rewards. Then, given cause, try
        a mixture in which it moves the state too."""
        network = training.network
        checked = sample_to_check(training.log, training.trainer.training)
        evidence = training.fit_strata(self._given_strata)
        training.fit_reward()
        diagnostics, corrections = diagnose_staged(
            network, checked, evidence, endings_marked=endings_marked
        )
        if corrections is not None:
            network.reward.correct_cells(corrections)
        if network.layout.images:
            return network, diagnostics

        has_categories = any(variable.levels for variable in training.moving_variables)
        if not has_categories and not self._stratum_may_move_state(diagnostics, training):
            return network, diagnostics
        search = self._mixture_search(network, training.log, training.trainer)
        found = search.run(self._given_strata, Influence(first_state=True, transitions=True))
        if found.beats_staged(evidence.gain):
            ensemble = search.fit_members(found.posterior, found.influence)
            return ensemble, diagnose_ensemble(
                ensemble, checked, found.evidence, endings_marked=endings_marked
            )
        if has_categories:  # which the filter's Gaussian transition cannot draw
            network.mixture_transition = search.ensemble
            network.mixture_transition.members.append(found.one_stratum)
        return network, diagnostics

    def _fit_with_endings(
        self, training: StagedTraining, *, endings_marked: bool
    ) -> tuple[StagedDynamics | Ensemble, ModelDiagnostics]:
        """Fit a mixture over whole episodes. With images, the stratum may not move the state."""
        search = self._mixture_search(training.network, training.log, training.trainer)
        if training.network.layout.images:
            found = search.without_transitions().run(self._given_strata, Influence(endings=True))
        else:
            everything = Influence(first_state=True, transitions=True, endings=True)
            found = search.run(self._given_strata, everything)
        ensemble = search.fit_members(found.posterior, found.influence)
        checked = sample_to_check(training.log, training.trainer.training)
        return ensemble, diagnose_ensemble(
            ensemble, checked, found.evidence, endings_marked=endings_marked
        )

    def _stratum_may_move_state(
        self, diagnostics: ModelDiagnostics, training: StagedTraining
    ) -> bool:
        """Whether the staged form's checks, or its forecasts' errors, hint that it does."""
        if self.n_strata == 1:
            return False
        failed = {check.name for check in diagnostics.checks if not check.passed}
        return bool(failed & {"first_state", "transitions"}) or training.forecast_errors_persist()

    @property
    def _given_strata(self) -> int | None:
        """The number of strata that the user asked for; None to choose it."""
        return None if self.n_strata == "auto" else self.n_strata

    def _trainer(self, data: Trajectories, draws: Draws) -> Trainer:
        """A trainer that holds out `validation_fraction` of the sequences, or the default."""
        fraction = self.validation_fraction
        if fraction is None:
            fraction = min(0.3, max(0.1, _HELD_OUT / len(data)))
        return Trainer(len(data), fraction, draws, progress=self.progress)

    def _mixture_search(
        self, source: StagedDynamics | Ensemble, log: EncodedLog, trainer: Trainer
    ) -> MixtureSearch:
        """A search for mixtures on the states of `source`."""
        ensemble = Ensemble.without_members(source, log, trainer.draws)
        return MixtureSearch(
            ensemble, log, trainer, effort=self.effort, learning_rate=self.learning_rate
        )

    def _check(self, data: Trajectories) -> None:
        """Refuse bad settings, and a log that is too small."""
        if self.n_strata != "auto":
            require_counts(n_strata=self.n_strata)
        if self.code_size is not None:
            require_counts(code_size=self.code_size)
        require_counts(least=2, hidden=self.hidden)
        for name in ("effort", "learning_rate"):
            check_scalar(getattr(self, name), name, Real, min_val=0, include_boundaries="neither")
        require_choice("memory", self.memory, ["auto", True, False])
        if self.n_strata == 1:
            _require_sequences(data, steps=2, goal="a transition")
        else:
            _require_sequences(data, steps=3, goal="a confounder")

    def _describe(self) -> dict[str, Any]:
        network = self.network_
        ensemble = network if isinstance(network, Ensemble) else None
        transition = None if isinstance(network, Ensemble) else network.mixture_transition
        return {
            "layout": asdict(network.layout),
            "hidden": network.hidden,
            "filter": asdict(network.filter.shape),
            "forecast_errors": network.filter.forecast_errors is not None,
            "pixel_decoder": network.observations.pixel_decoder is not None,
            "ensemble": ensemble and ensemble.describe(),
            "mixture_transition": transition and transition.describe(),
            "diagnostics": asdict(self.diagnostics_),
            "fingerprint": self.fingerprint_,
        }

    def _restore(
        self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str
    ) -> StagedDynamics | Ensemble:
        self.device = device
        self.diagnostics_ = ModelDiagnostics.restore(fitted["diagnostics"])
        self.fingerprint_ = fitted["fingerprint"]
        draws = Draws(0)  # for first weights, which the stored ones replace
        network = StagedDynamics(Layout.restore(fitted["layout"]), fitted["hidden"])
        network.add_filter(FilterShape(**fitted["filter"]), draws)
        if fitted["forecast_errors"]:
            network.filter.forecast_errors = ForecastErrors()
        if fitted["pixel_decoder"]:
            network.observations.pixel_decoder = network.observations.new_pixel_decoder(draws)
        if fitted["ensemble"]:
            return Ensemble.restore(network, fitted["ensemble"])
        network.add_strata(self.diagnostics_.n_strata, draws)
        if fitted["mixture_transition"]:
            network.mixture_transition = Ensemble.restore(network, fitted["mixture_transition"])
        return network


def _require_sequences(data: Trajectories, *, steps: int, goal: str) -> None:
    """Refuse a log with too few sequences of `steps` or more steps to identify `goal`."""
    usable = int((data.lengths >= steps).sum())
    if usable < _FEWEST_SEQUENCES:
        raise ValueError(
            f"Identifying {goal} takes at least {_FEWEST_SEQUENCES} sequences of {steps} or more "
            f"steps, and usually thousands; this log has {usable}. For single decisions, evaluate "
            "a policy with cme instead."
        )
