"""The default model: the paper's graph, fitted in stages so that the confounder is identified."""

from __future__ import annotations

import copy
import warnings
from dataclasses import asdict
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar
from torch import Tensor

from drl.models.base import SequenceModel
from drl.models.coding import Layout
from drl.models.contrast import Contrast
from drl.models.diagnostics import AssumptionWarning, Check, ModelDiagnostics, diagnose
from drl.models.dynamics import Batch, row_blocks
from drl.models.overlap import Overlap
from drl.models.stages import StagedDynamics, Stages
from drl.networks import Draws
from drl.training import Trainer, require_choice, require_counts
from drl.trajectories import Array, Trajectories

_FEWEST_SEQUENCES = 50
_MOST_STRATA = 6


class DeconfoundingModel(SequenceModel):
    """Learns the state, then strata from the repeated actions, then each stratum's reward.

    Parameters
    ----------
    n_strata : int or "auto"
        The values that the confounder takes. 1 is the vanilla model. "auto" adds strata while
        the held-out likelihood of the actions clearly improves.
    memory : bool or "auto"
        Whether the state holds more than the current observation. "auto" gives images a
        memory, and vectors one if an earlier step helps to predict the next.
    code_size : int
        The numbers that an image is reduced to. A vector is kept whole.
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
    history_ : DataFrame of each stage's training and validation losses.
    """

    network_: StagedDynamics

    def __init__(
        self,
        n_strata: int | Literal["auto"] = 2,
        *,
        memory: bool | Literal["auto"] = "auto",
        code_size: int = 8,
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
        """Fit the three stages, and warn if the log contradicts the assumptions.

        `state_from` lends a fitted model's first stage. That saves most of the time on images,
        and gives a vanilla twin exactly the same states.
        """
        layout = Layout.of(data)
        self._check(data)
        draws = Draws(self.random_state, self.device)
        if state_from is None:
            network = StagedDynamics(layout, self.hidden).to(self.device)
            network.observations.fit(data, draws)
            network.actions.fit(data, draws)
        else:
            state_from._fitted(data)
            network = copy.deepcopy(state_from.network_).to(self.device)
        blocks = (network.code(data, rows) for rows in row_blocks(*data.mask.shape))
        log = Batch(*map(torch.cat, zip(*blocks, strict=True)))
        held = self.validation_fraction
        if held is None:
            held = min(0.3, max(0.1, 300 / len(data)))
        trainer = Trainer(len(data), held, draws, self.progress)
        stages = Stages(network, log, trainer, self.effort, self.learning_rate)

        if state_from is None:
            memory = layout.images if self.memory == "auto" else self.memory
            stages.fit_filter(self.code_size, memory)
            if self.memory == "auto" and not memory and stages.needs_memory():
                stages.fit_filter(self.code_size, memory=True)
        stages.freeze_states(rescale=state_from is None)
        gains = self._fit_strata(stages)
        stages.fit_reward()

        self.network_ = network.eval()
        self.history_ = pd.DataFrame(trainer.history)
        self.diagnostics_, gaps = diagnose(network, log, trainer.training, gains)
        if gaps is not None:
            network.reward.move_levels(gaps)
        for message in self.diagnostics_.warnings:
            warnings.warn(message, AssumptionWarning, stacklevel=2)
        return self

    @property
    def n_strata_(self) -> int:
        return len(self.prior_)

    @property
    def prior_(self) -> Array:
        return self.network_.strata.prior.cpu().numpy()

    def stratum_rewards(self, data: Trajectories, action: ArrayLike) -> Array:
        """(n_strata,): the mean reward of `action` in each stratum, over the log's states.

        It is NaN for a stratum in which the log lacks the action, and for all if they cannot be
        told apart.
        """
        self._fitted(data)
        prior, strata = self.network_.strata.prior, torch.eye(self.n_strata_)
        reward = self.network_.reward
        designs = [self._mean_design(data, action, u.to(prior) - prior)[0] for u in strata]
        means = reward.scaler.restore(torch.stack(designs) @ reward.coefficients.double())
        known = ~self.lacks(data, action) & self.diagnostics_.distinct
        return np.where(known, means.cpu().numpy(), np.nan)

    def contrast(self, data: Trajectories, action: ArrayLike, baseline: ArrayLike) -> Contrast:
        """What `action` is worth over `baseline` a step, averaged over the log's states.

        Each is one action for every step, or one for each. For continuous actions the standard
        error also allows for the width of the action cells.
        """
        self._fitted(data)
        reward, zero = self.network_.reward, 0 * self.network_.strata.prior
        (first, totals), (second, others) = (
            self._mean_design(data, chosen, zero) for chosen in (action, baseline)
        )
        coefficients, direction = reward.coefficients.double(), first - second
        value = (direction @ coefficients).item()
        sampling = np.square(totals - others - value * data.lengths).sum() / data.lengths.sum() ** 2
        variance = (direction @ reward.covariance @ direction).item() + sampling
        if self.network_.layout.levels is None:
            # Cells blur a jump in the reward. Blurring once more shows how much that moved it.
            first, second = (
                self._mean_design(data, chosen, zero, blur=True)[0] for chosen in (action, baseline)
            )
            moved = first - second - direction
            variance += max(
                0, ((moved @ coefficients) ** 2 - moved @ reward.covariance @ moved).item()
            )
        scale, notes = reward.scaler.scale.item(), self.diagnostics_.warnings
        for role, chosen in (("action", action), ("baseline", baseline)):
            if (overlap := self._overlap(data, chosen)).lacking.any():
                variance = np.inf
                notes.insert(0, overlap.warning(chosen if np.ndim(chosen) == 0 else role))
        return Contrast(value * scale, float(variance**0.5) * scale, tuple(notes))

    def lacks(self, data: Trajectories, action: ArrayLike) -> Array:
        """(n_strata,): whether the fitted log all but lacks the action in each stratum. All are
        true if it lacks it in over a tenth of the states of `data`."""
        return self._overlap(data, action).lacking

    def _overlap(self, data: Trajectories, action: ArrayLike) -> Overlap:
        self._fitted(data)
        return Overlap.of(self.network_, data, self._broadcast(action, data))

    def _mean_design(
        self, data: Trajectories, action: ArrayLike, excess: Tensor, blur: bool = False
    ) -> tuple[Tensor, Array]:
        """The regressors' mean over the log's steps, and each sequence's summed prediction."""
        network, actions = self.network_, self._broadcast(action, data)

        def summed(batch: Batch, rows: slice) -> Tensor:
            coded = network.actions(actions[rows])
            if not torch.allclose(coded, network.actions.clamp(coded), atol=0.05):
                raise ValueError(
                    "That action lies outside the logged range, where the log gives no interval. "
                    f"Stay within {network.actions.space()}."
                )
            states, tried = (
                network.infer(batch),
                network.actions.blurred(coded) if blur else [coded],
            )
            designs = [network.reward.design(*network.inputs(states, a), excess) for a in tried]
            design = torch.stack(designs).mean(0)
            return (design * batch.mask[..., None]).sum(1)

        sums = self._map(data, summed)
        mean = torch.as_tensor(sums.sum(0, dtype=float) / data.lengths.sum(), device=excess.device)
        return mean, sums @ network.reward.coefficients.cpu().numpy()

    def _fit_strata(self, stages: Stages) -> Tensor:
        """Leave the chosen strata in the network; return their held-out gains over one stratum."""
        single = best = stages.fit_strata(1)
        if self.n_strata != "auto":
            return (stages.fit_strata(self.n_strata) if self.n_strata > 1 else single) - single
        network = stages.network
        for count in range(2, _MOST_STRATA + 1):
            kept = network.strata, network.reward
            gains = stages.fit_strata(count) - best
            if gains.mean() <= 2 * gains.std() / len(gains) ** 0.5:
                network.strata, network.reward = kept
                break
            best = best + gains
        return best - single

    def _check(self, data: Trajectories) -> None:
        if self.n_strata != "auto":
            require_counts(n_strata=self.n_strata)
        require_counts(code_size=self.code_size)
        require_counts(2, hidden=self.hidden)
        for name in ("effort", "learning_rate"):
            check_scalar(getattr(self, name), name, Real, min_val=0, include_boundaries="neither")
        require_choice("memory", self.memory, "auto", True, False)
        steps, goal = (2, "a transition") if self.n_strata == 1 else (3, "a confounder")
        if (usable := int((data.lengths >= steps).sum())) < _FEWEST_SEQUENCES:
            raise ValueError(
                f"Identifying {goal} takes at least {_FEWEST_SEQUENCES} sequences of {steps} or "
                f"more steps, and usually thousands; this log has {usable}. For single decisions, "
                "use cme.PolicyEvaluator."
            )

    def _describe(self) -> dict[str, Any]:
        network = self.network_
        return {
            "layout": asdict(network.layout),
            "hidden": network.hidden,
            "filter": [network.filter.width, network.filter.memory, network.longest],
            "diagnostics": asdict(self.diagnostics_),
        }

    def _restore(
        self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str
    ) -> StagedDynamics:
        checks = tuple(Check(**check) for check in fitted["diagnostics"]["checks"])
        self.diagnostics_ = ModelDiagnostics(**fitted["diagnostics"] | {"checks": checks})
        self.device = device
        network = StagedDynamics(Layout(**fitted["layout"]), fitted["hidden"])
        code_size, memory, longest = fitted["filter"]
        network.add_filter(code_size, memory, longest, Draws(0))
        network.add_strata(self.diagnostics_.n_strata, Draws(0))
        return network
