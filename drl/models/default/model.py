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

from drl.models.base import SequenceModel
from drl.models.default.checks.assumptions import diagnose_ensemble, diagnose_stages, sample
from drl.models.default.checks.diagnostics import AssumptionWarning, ModelDiagnostics
from drl.models.default.checks.overlap import Overlap
from drl.models.default.contrast import Contrast
from drl.models.default.effects import contrast_of, stratum_means
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.network import Influence
from drl.models.default.mixture.search import Search
from drl.models.default.staged.dynamics import StagedDynamics, Stages
from drl.models.images.forecast_errors import Surprises
from drl.models.images.pixel_training import fit_painter
from drl.models.inputs.layout import Layout
from drl.models.inputs.log_warnings import warn_of
from drl.models.inputs.steps import CodedLog
from drl.networks import Draws
from drl.training import Trainer, require_choice, require_counts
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
    fingerprint_ : recognises the log, so that no score of an agent passes for held out.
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

        `state_from` lends a fitted model's first stage. That saves most of the time on images,
        and gives a vanilla twin exactly the same states.
        """
        layout = Layout.of(data)
        self._check(data)
        warn_of(data, learns_endings=True)
        stages = self._fit_states(data, layout, state_from)
        trainer = stages.trainer
        network, log, marked = stages.network, stages.log, data.terminal is not None
        count, checked = (
            None if self.n_strata == "auto" else self.n_strata,
            sample(log, trainer.training),
        )
        vectors = not layout.images
        categories = vectors and any(variable.levels for variable in stages.moving)

        # Without endings, first suppose that the stratum touches only actions and rewards.
        if not data.ends:
            choice = stages.choose_strata(count)
            stages.fit_reward()
            diagnostics, gaps = diagnose_stages(network, checked, choice, marked)
            if gaps is not None:
                network.reward.move_levels(gaps)
            fitted: StagedDynamics | Ensemble = network

        # Then, given cause, let it touch everything in a mixture over whole episodes.
        if data.ends or categories or (vectors and self._doubts(diagnostics, stages)):
            search = self._search(network, log, trainer)
            finder = search if vectors else search.without_transitions()
            found = finder.run(count, Influence(vectors, vectors, data.ends))
            if data.ends or found.supersedes(choice.gain):
                fitted = search.fill(found.posterior, found.reach)
                diagnostics = diagnose_ensemble(fitted, checked, found.choice, marked)
            elif categories:
                network.course = search.network
                network.course.members.append(found.single)

        self.network_, self.diagnostics_ = fitted.eval().requires_grad_(False), diagnostics
        self.history_, self.fingerprint_ = pd.DataFrame(trainer.history), data.fingerprint
        for message in diagnostics.warnings:
            warnings.warn(message, AssumptionWarning, stacklevel=2)
        return self

    def refitted(self, data: Trajectories, random_state: int | None = None) -> Self:
        """A model with these states and strata, which learns all else anew from `data`.

        It is always an ensemble. An agent that trained in this model cannot have exploited its
        errors, if `data` is held out.
        """
        self._fitted(data)
        network = self.network_
        self._require_sequences(data, 2, "a transition")
        log, trainer = network.code(data), self._trainer(data, Draws(random_state, self.device))
        reach = network.reach if isinstance(network, Ensemble) else Influence(endings=data.ends)
        posterior = torch.as_tensor(self.confounder_posterior(data), device=trainer.draws.device)
        other = copy.copy(self)
        other.network_ = self._search(network, log, trainer).fill(posterior, reach)
        other.history_, other.fingerprint_ = pd.DataFrame(trainer.history), data.fingerprint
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
        means = stratum_means(self.network_, data, self._broadcast(action, data))
        return np.where(known, means, np.nan)

    def contrast(self, data: Trajectories, action: ArrayLike, baseline: ArrayLike) -> Contrast:
        """What `action` is worth over `baseline` a step, averaged over the log's states.

        Each is one action for every step, or one for each. It counts that step's reward alone, and
        nothing that an action does to later steps.
        """
        self._fitted(data)
        actions, others = (self._broadcast(chosen, data) for chosen in (action, baseline))
        contrast, notes = contrast_of(self.network_, data, actions, others), []
        for role, chosen in (("baseline", baseline), ("action", action)):
            if (overlap := self._overlap(data, chosen)).lacking.any():
                contrast = replace(contrast, stderr=np.inf)
                notes.append(overlap.warning(chosen if np.ndim(chosen) == 0 else role))
        return replace(contrast, warnings=(*notes, *self.diagnostics_.warnings))

    def lacks(self, data: Trajectories, action: ArrayLike) -> Array:
        """(n_strata,): whether the fitted log all but lacks the action in each stratum. All are
        true if it lacks it in over a tenth of the states of `data`."""
        return self._overlap(data, action).lacking

    def _overlap(self, data: Trajectories, action: ArrayLike) -> Overlap:
        self._fitted(data)
        return Overlap.of(self.network_, data, self._broadcast(action, data))

    def _trainer(self, data: Trajectories, draws: Draws) -> Trainer:
        held = self.validation_fraction
        if held is None:
            held = min(0.3, max(0.1, _HELD_OUT / len(data)))
        return Trainer(len(data), held, draws, self.progress)

    def _fit_states(
        self,
        data: Trajectories,
        layout: Layout,
        lender: DeconfoundingModel | None,
    ) -> Stages:
        draws = Draws(self.random_state, self.device)
        if lender is None:
            network = StagedDynamics(layout, self.hidden).to(self.device)
            network.observations.fit(data, draws)
            network.actions.fit(data, draws)
        else:
            network = StagedDynamics(lender._fitted(data).layout, lender.network_.hidden)
            network.share_states(copy.deepcopy(lender.network_))
        log = network.to(self.device).code(data)
        stages = Stages(network, log, self._trainer(data, draws), self.effort, self.learning_rate)
        if lender is None:
            memory = layout.images if self.memory == "auto" else self.memory
            stages.fit_filter(self.code_size, memory)
            if self.memory == "auto" and not memory and stages.needs_memory():
                stages.fit_filter(self.code_size, memory=True)
        stages.freeze_states(rescale=lender is None)
        if lender is None and layout.images:
            fit_painter(network, data, log.__getitem__, stages.trainer, self.effort)
        return stages

    def _doubts(self, diagnostics: ModelDiagnostics, stages: Stages) -> bool:
        """Whether a stratum may move the state."""
        failed = {check.name for check in diagnostics.checks if not check.passed}
        moved = bool(failed & {"first_state", "transitions"})
        return self.n_strata != 1 and (moved or stages.surprises_last())

    def _search(self, lender: StagedDynamics | Ensemble, log: CodedLog, trainer: Trainer) -> Search:
        blank = Ensemble.blank(lender, log, trainer.draws)
        return Search(blank, log, trainer, self.effort, self.learning_rate)

    def _check(self, data: Trajectories) -> None:
        if self.n_strata != "auto":
            require_counts(n_strata=self.n_strata)
        if self.code_size is not None:
            require_counts(code_size=self.code_size)
        require_counts(2, hidden=self.hidden)
        for name in ("effort", "learning_rate"):
            check_scalar(getattr(self, name), name, Real, min_val=0, include_boundaries="neither")
        require_choice("memory", self.memory, "auto", True, False)
        needs = (2, "a transition") if self.n_strata == 1 else (3, "a confounder")
        self._require_sequences(data, *needs)

    def _require_sequences(self, data: Trajectories, steps: int, goal: str) -> None:
        if (usable := int((data.lengths >= steps).sum())) < _FEWEST_SEQUENCES:
            raise ValueError(
                f"Identifying {goal} takes at least {_FEWEST_SEQUENCES} sequences of {steps} or "
                f"more steps, and usually thousands; this log has {usable}. For single decisions, "
                "evaluate a policy with cme instead."
            )

    def _describe(self) -> dict[str, Any]:
        network = self.network_
        ensemble = network if isinstance(network, Ensemble) else network.course
        return {
            "layout": asdict(network.layout),
            "hidden": network.hidden,
            "filter": [network.filter.width, network.filter.memory, network.longest],
            "ensemble" if ensemble is network else "course": ensemble and ensemble.describe(),
            "diagnostics": asdict(self.diagnostics_),
            "fingerprint": self.fingerprint_,
        }

    def _restore(
        self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str
    ) -> StagedDynamics | Ensemble:
        self.diagnostics_ = ModelDiagnostics.restore(fitted["diagnostics"])
        self.device, self.fingerprint_ = device, fitted.get("fingerprint", [])
        network = StagedDynamics(Layout.restore(fitted["layout"]), fitted["hidden"])
        network.observations.expect_painter(tensors)
        code_size, memory, longest = fitted["filter"]
        network.add_filter(code_size, memory, longest, Draws(0), "filter.bilinear.maps" in tensors)
        if any(name.startswith("filter.surprises.") for name in tensors):
            network.filter.surprises = Surprises()
        if fitted.get("ensemble"):
            return Ensemble.restore(network, fitted["ensemble"])
        network.add_strata(self.diagnostics_.n_strata, Draws(0))
        if fitted.get("course"):
            network.course = Ensemble.restore(network, fitted["course"])
        return network
