"""The default model: hidden strata that are fixed over an episode, or that switch within it."""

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

from cme.data.columns import ColumnLike
from cme.data.table import TableLike
from cme.results.diagnostics import Diagnostics
from drl.arguments import require_choice, require_counts
from drl.draws import Draws
from drl.models.base import SequenceModel
from drl.models.default.checks.diagnostics import STRATA_ONLY, AssumptionWarning, ModelDiagnostics
from drl.models.default.checks.overlap import Overlap
from drl.models.default.contrast import Contrast
from drl.models.default.effects import mean_contrast, stratum_means
from drl.models.default.fitting import Fitting
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.returns import ImaginedReturns, imagine_returns
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.default.state_filter import FilterShape
from drl.models.images.forecast_errors import ForecastErrors
from drl.models.inputs.layout import Layout
from drl.models.inputs.log_warnings import warn_of_oddities
from drl.models.policy_runner import AgentLike
from drl.trajectories import Array, Trajectories

_FEWEST_SEQUENCES = 50  # below that, no split leaves enough to train and to validate on
_AVERAGED_STEPS = 50_000  # as many as a chain is fitted to
_ROLLOUTS = 2000  # for each member; their noise is then small beside the members' spread


class DeconfoundingModel(SequenceModel):
    """Learns the state, then hidden strata of episodes, and what each action does in each.

    A stratum always has its own actions and rewards. It also moves the first state, the
    transitions and the endings, and switches between steps, where the log shows that it does.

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
    switches_ : (n_strata_, n_strata_) the chances of the next step's stratum, a row for each,
        under the logged actions. See also `switches_after`.
    data_ : the log as `Trajectories`, if `fit` was given a table. It is not saved.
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

    def fit(
        self,
        data: Trajectories | TableLike,
        y: ColumnLike = None,
        action: ColumnLike = None,
        episode: ColumnLike = None,
        step: ColumnLike = None,
        terminal: ColumnLike = None,
        *,
        state_from: DeconfoundingModel | None = None,
    ) -> Self:
        """Fit the model, and warn if the log contradicts its assumptions.

        `data` is `Trajectories`, or the context of a long table. A table comes with its other
        columns, as for `cme.SequentialEvaluator.fit`: see `Trajectories.from_columns`.
        Training that diverges raises `FloatingPointError`.

        `state_from` is a fitted model whose states are reused. That saves most of the time on
        images, and gives a vanilla twin exactly the same states.
        """
        data = self._read(data, y, action=action, episode=episode, step=step, terminal=terminal)
        layout = Layout.of(data)
        self._check(data)
        warn_of_oddities(data, learns_endings=True)
        if state_from is not None:
            state_from.check_log(data)
        fitting = Fitting(self, data, Draws(self.random_state, self.device))
        network, diagnostics = fitting.run(layout, state_from.network_ if state_from else None)

        self.network_ = network.eval().requires_grad_(False)
        self.diagnostics_ = diagnostics
        self.history_ = pd.DataFrame(fitting.trainer.history)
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
        fitting = Fitting(self, data, Draws(random_state, self.device))
        other = copy.copy(self)
        other.network_ = fitting.refit(self.network_)
        other.history_ = pd.DataFrame(fitting.trainer.history)
        other.fingerprint_ = data.fingerprint
        return other

    @property
    def n_strata_(self) -> int:
        return len(self.prior_)

    @property
    def prior_(self) -> Array:
        return self.network_.prior.cpu().numpy()

    @property
    def switches_(self) -> Array:
        return self._mean_switches(self.network_.support.cpu().numpy())

    @property
    def is_ensemble_(self) -> bool:
        """Whether it is an ensemble of mixtures. Its posterior has then seen the rewards."""
        return isinstance(self.network_, Ensemble)

    def switches_after(self, action: ArrayLike) -> Array:
        """`switches_` after one `action`. They differ by action where it moves the trait, as a cure
        does."""
        cells = np.arange(self._fitted().actions.n_cells)
        return self._mean_switches((cells == self.action_cells(action))[:, None])

    def step_posterior(self, data: Trajectories) -> Array:
        """(n, T, n_strata): the chance of each stratum at each step, given the whole sequence."""
        return data.pad(self.row_posterior(data))

    def row_posterior(self, data: Trajectories) -> Array:
        """(rows, n_strata): `step_posterior`, in the order of `data.rows`."""
        return self._by_block(data, lambda log, _: self.network_.step_posterior(log))

    def draw_strata(
        self, data: Trajectories, random_state: int | np.random.Generator | None = None
    ) -> Array:
        """(rows,): each logged step's stratum, from 0, in one draw from each sequence's posterior.

        If the model is right, the log with these is distributed as the log with the true strata.
        """
        network, rng = self._fitted(data), np.random.default_rng(random_state)
        if isinstance(network, Ensemble) and network.switches is not None:
            uniform = torch.as_tensor(rng.random(len(data.owner)))
            return self._by_block(data, lambda log, rows: network.draw_paths(log, uniform[rows]))
        cumulative = self.confounder_posterior(data).cumsum(1)
        return (cumulative[:, :-1] < rng.random((len(data), 1))).sum(1)[data.owner]

    def stratum_rewards(self, data: Trajectories, action: ArrayLike) -> Array:
        """(n_strata,): the mean reward of `action` in each stratum, over the log's states.

        Where the stratum moves the state, those are its own. It is NaN for a stratum in which the
        log lacks the action, and for all if they cannot be told apart.
        """
        known = ~self.lacks(data, action) & self.diagnostics_.distinct
        means = stratum_means(self.network_, data, self._action_by_row(action, data))
        return np.where(known, means, np.nan)

    def contrast(
        self,
        data: Trajectories,
        action: ArrayLike,
        baseline: ArrayLike,
        *,
        greater_is_better: bool = True,
    ) -> Contrast:
        """What `action` is worth over `baseline` a step, averaged over the log's states.

        Each is one action for every step, or one for each. It counts that step's reward alone, and
        nothing that an action does to later steps.
        """
        self._simulator(data)
        # Every member follows the switches through every step, so a long log gives only a sample.
        stride = 1 + len(data.owner) // _AVERAGED_STEPS if self.diagnostics_.switching else 1
        stride = min(stride, max(1, len(data) // _FEWEST_SEQUENCES))
        sample, rows = data[::stride], data.owner % stride == 0
        first, second = (self._action_by_row(each, data)[rows] for each in (action, baseline))
        difference = mean_contrast(self.network_, sample, actions=first, baseline=second)
        names, lacking = {}, []
        for role, chosen in (("baseline", baseline), ("action", action)):
            names[role] = str(chosen) if np.ndim(chosen) == 0 else role
            overlap = self._overlap(data, chosen)
            if overlap.lacking.any():
                lacking.append(overlap.warning(names[role]))
        diagnostics = Diagnostics.of(
            [*lacking, *self.diagnostics_.warnings],
            effective_sample_size=self._steps_like(data, action, baseline),
            assumption=STRATA_ONLY,
        )
        baseline_rewards = self.expected_reward(sample, sample.pad(second, filler=second[0]))
        return Contrast(
            difference.value,
            np.inf if lacking else (difference.variance + difference.squared_bias) ** 0.5,
            diagnostics,
            name=f"{names['action']} − {names['baseline']}",
            baseline=float(np.nanmean(baseline_rewards)),
            greater_is_better=greater_is_better,
            bias_allowance=difference.squared_bias**0.5,
        )

    def imagine_returns(
        self, policy: AgentLike, data: Trajectories, horizon: int, random_state: int
    ) -> ImaginedReturns:
        """A policy's return from the first states of `data`, by each member of an ensemble.

        `evaluation.score_returns` builds on it, and adds the interval and the cross-check.
        """
        self._simulator(data)
        if not isinstance(self.network_, Ensemble):
            raise ValueError("This model is no ensemble. Call refitted(data) for one.")
        require_counts(horizon=horizon)
        n_episodes = max(100, round(min(1, self.effort) * _ROLLOUTS))
        imagined = imagine_returns(
            self.network_, policy, data, horizon=horizon, n_episodes=n_episodes, seed=random_state
        )
        diagnostics = imagined.diagnostics.with_findings(self.diagnostics_.warnings)
        return replace(imagined, diagnostics=diagnostics)

    def lacks(self, data: Trajectories, action: ArrayLike) -> Array:
        """(n_strata,): whether the fitted log all but lacks the action in each stratum. All are
        true if it lacks it in over a tenth of the states of `data`."""
        return self._overlap(data, action).lacking

    def _mean_switches(self, weights: Array) -> Array:
        """The switches, averaged over the action's cells by (cells, n_strata) `weights`."""
        if self.network_.switches is None:
            return np.eye(self.n_strata_)
        totals = (weights[..., None] * self.network_.switches.cpu().numpy()).sum(0)
        return totals / totals.sum(1, keepdims=True)

    def _overlap(self, data: Trajectories, action: ArrayLike) -> Overlap:
        """Where the fitted log lacks `action`, at the states of `data`."""
        self._fitted(data)
        return Overlap.of(self.network_, data, self._action_by_row(action, data))

    def _steps_like(self, data: Trajectories, *actions: ArrayLike) -> float:
        """The logged steps of the rarest of `actions`, each weighed by how sure its stratum is."""
        counts = self.network_.support.sum(1).cpu().numpy()
        cells = (self.action_cells(self._action_by_row(action, data)) for action in actions)
        return float(min(counts[np.unique(each)].sum() for each in cells))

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
            "holds_log": network.holds_log,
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
        restored: StagedDynamics | Ensemble = network
        if fitted["ensemble"]:
            restored = Ensemble.restore(network, fitted["ensemble"])
        else:
            network.add_strata(self.diagnostics_.n_strata, draws)
        if fitted["mixture_transition"]:
            network.mixture_transition = Ensemble.restore(network, fitted["mixture_transition"])
        if not fitted.get("holds_log", True):
            restored.stored_floors = torch.zeros(network.actions.n_cells)
        return restored


def _require_sequences(data: Trajectories, *, steps: int, goal: str) -> None:
    """Refuse a log with too few sequences of `steps` or more steps to identify `goal`."""
    usable = int((data.lengths >= steps).sum())
    if usable < _FEWEST_SEQUENCES:
        raise ValueError(
            f"Identifying {goal} takes at least {_FEWEST_SEQUENCES} sequences of {steps} or more "
            f"steps, and usually thousands; this log has {usable}. For single decisions, evaluate "
            "a policy with cme instead."
        )
