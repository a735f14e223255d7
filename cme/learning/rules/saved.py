"""What a learner's file holds: its policy, its parameters, and its estimates' numbers.

Reading one needs none of the estimators, which are imported only to `restore` it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cme.data.columns import Label
from cme.data.disclosure import grid_step
from cme.errors import LoggedValue, Row
from cme.findings import Finding
from cme.learning.rules.policy import Policy
from cme.storage import storable

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

    from cme.results.estimate import Estimate

FAR = 10  # standard errors: a bound this far from an estimate never cuts its interval


def _without_rows(text: str) -> str:
    """A warning or a note as plain text, without what it quotes from one logged row."""
    parts = getattr(text, "parts", [text])
    if any(isinstance(part, Row) for part in parts):
        return "One logged row held a suspect outcome, which the fit's own warning named."
    return "".join("(withheld)" if isinstance(p, LoggedValue) else str(p) for p in parts)


def _shareable_bounds(estimate: Estimate) -> tuple[float, float]:
    """The estimate's bounds, which follow from extreme outcomes: dropped if far, else rounded."""

    def outward(end: float, sign: int) -> float:
        if abs(end - estimate.value) > FAR * estimate.stderr:
            return sign * np.inf
        step = grid_step(abs(end) or 1.0)
        return float(sign * np.ceil(sign * end / step) * step)

    low, high = estimate.bounds
    return outward(low, sign=-1), outward(high, sign=1)


def _plain_numbers(value: Label) -> Label:
    """A number as a float, or a pair of bounds as a tuple of floats and None."""
    if np.ndim(value):
        return tuple(map(_plain_numbers, value))
    return None if value is None else float(value)


def plain_parameters(estimator: BaseEstimator) -> dict[str, Label]:
    """The parameters that are data: numbers, text or tables of numbers, but no model."""
    kept: dict[str, Label] = {}
    for name, value in estimator.get_params(deep=False).items():
        if isinstance(value, Mapping | pd.Series):
            kept[name] = {key: _plain_numbers(each) for key, each in value.items()}
        elif np.isscalar(value) or isinstance(value, pd.Timestamp | pd.Interval):
            kept[name] = value
    return kept


@storable("estimate")
@dataclass(frozen=True)
class SavedEstimate:
    """An estimate without its scores, its weights and its tables, which describe logged rows."""

    name: str
    value: float
    stderr: float
    bias_allowance: float
    degrees_of_freedom: float
    baseline: float | None
    greater_is_better: bool
    reliable: bool
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    assumption: str
    effective_sample_size: float
    unsupported_share: float
    imbalance: float
    bounds: tuple[float, float]

    @classmethod
    def of(cls, estimate: Estimate) -> SavedEstimate:
        checks = estimate.diagnostics
        return cls(
            name=estimate.name,
            value=estimate.value,
            stderr=estimate.stderr,
            bias_allowance=estimate.bias_allowance,
            degrees_of_freedom=estimate.degrees_of_freedom,
            baseline=estimate.baseline,
            greater_is_better=estimate.greater_is_better,
            reliable=checks.reliable,
            warnings=tuple(map(_without_rows, checks.warnings)),
            notes=tuple(map(_without_rows, checks.notes)),
            assumption=checks.assumption,
            effective_sample_size=checks.effective_sample_size,
            unsupported_share=checks.unsupported_share,
            imbalance=checks.imbalance,
            bounds=_shareable_bounds(estimate),
        )

    def restore(self) -> Estimate:
        from cme.results.diagnostics import Diagnostics
        from cme.results.estimate import Estimate

        findings = tuple(Finding("stored", w, unreliable=not self.reliable) for w in self.warnings)
        diagnostics = Diagnostics(
            reliable=self.reliable,
            warnings=findings,
            effective_sample_size=self.effective_sample_size,
            unsupported_share=self.unsupported_share,
            imbalance=self.imbalance,
            notes=self.notes,
            assumption=self.assumption,
        )
        return Estimate(
            value=self.value,
            stderr=self.stderr,
            diagnostics=diagnostics,
            name=self.name,
            degrees_of_freedom=self.degrees_of_freedom,
            baseline=self.baseline,
            greater_is_better=self.greater_is_better,
            bias_allowance=self.bias_allowance,
            bounds=self.bounds,
        )


@storable("report card")
@dataclass(frozen=True, eq=False)
class Card:
    """What a policy does on the log, and the best that ignores the context.

    Attributes:
        shares: Of the rows, those that get each of the policy's actions, if it lists them.
        best_single: The best action to give everyone.
        random_shares: By action, if under the limits a random mixture does better than that.
    """

    shares: np.ndarray | None
    best_single: Label
    random_shares: dict[Label, float] | None = None


@storable("policy learner")
@dataclass(frozen=True, eq=False)
class SavedLearner:
    """The whole file of a `PolicyLearner`, whose attributes these fields are."""

    parameters: dict[str, Label]
    policy: Policy
    action_type: str
    card: Card
    gain: SavedEstimate
    gain_over_single: SavedEstimate
    gain_over_safe: SavedEstimate | None
    cost: SavedEstimate
    guardrails: dict[Label, SavedEstimate]

    def restore(self) -> Any:
        return import_module("cme.learning.learner").restored(self)
