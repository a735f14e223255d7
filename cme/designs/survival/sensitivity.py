"""What a hidden confounder could do to a risk, or to a restricted mean."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from cme.data.columns import Label
from cme.estimation.analysis import Analysis
from cme.estimation.sensitivity import as_risk_ratio
from cme.results.estimate import Details, Estimate
from cme.results.sensitivity import Sensitivity


@dataclass(frozen=True, eq=False)
class LossDetails:
    """The `Details` of one arm's mean loss, or of the difference of two arms'.

    Attributes:
        one_step: The same arms in the study of the time lost. It has their weights, and measures
            the recorded confounders.
        residuals: (n,): the completed loss less the model's, and 0 outside the arms. Censoring adds
            to their variance, so the bound on the bias errs on the wide side.
        sd: The standard deviation of a time, and None for a risk.
    """

    one_step: Analysis
    residuals: np.ndarray
    sd: float | None

    @property
    def weights(self) -> np.ndarray:
        return self.one_step.weights

    def minus(self, other: Details | None) -> LossDetails | None:
        """The details of a difference between two arms of one study, and else None."""
        if not isinstance(other, LossDetails):
            return None
        both = self.one_step.minus(other.one_step)
        is_one_arm = self.one_step.policy is other.one_step.policy  # as at two times
        if not both or is_one_arm:
            return None
        if self.sd is None or other.sd is None:
            return LossDetails(both, self.residuals + other.residuals, sd=None)
        pooled = float(np.sqrt((self.sd**2 + other.sd**2) / 2))
        return LossDetails(both, self.residuals + other.residuals, sd=pooled)

    def sensitivity(self, estimate: Estimate, null: float | None, benchmark: Label) -> Sensitivity:
        """The bias's scale is √(Σ σ² ν²) over the arms, where σ² is an arm's mean squared residual
        and ν² its mean squared weight."""
        null = 0.0 if null is None else null
        sample_weights = self.one_step.policy.nuisances.log.weights
        square = 0.0
        for arm in filter(None, (self.one_step.policy, self.one_step.baseline)):
            rows = arm.weights != 0
            variance = np.average(self.residuals[rows] ** 2, weights=sample_weights[rows])
            square += variance * np.sum(arm.weights[rows] ** 2 / sample_weights[rows]) / len(rows)
        return replace(
            self.one_step.sensitivity(estimate, null, benchmark),
            scale=float(np.sqrt(square)),
            risk_ratio=as_risk_ratio(estimate, null, sd=self.sd),
        )

    def distribution(self) -> NoReturn:
        raise ValueError("A censored time's distribution is its curve. Use .curves().")

    def embedding(self) -> NoReturn:
        self.distribution()
