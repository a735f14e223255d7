"""What a learner's file keeps besides its rule: its parameters, and its estimates' numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from cme.data.columns import Label
from cme.errors import Row
from cme.findings import Finding
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import UNBOUNDED, Estimate
from cme.storage import storable


def _without_rows(text: str) -> str:
    """As plain text. A warning that points to a logged row also gives its value."""
    if any(isinstance(part, Row) for part in getattr(text, "parts", ())):
        return "One logged row held a suspect outcome, which the fit's own warning named."
    return "".join(text)


def plain_parameters(estimator: BaseEstimator) -> dict[str, Label]:
    """Those that are numbers, text or tables of numbers. A model or a generator is code."""
    kept: dict[str, Label] = {}
    for name, value in estimator.get_params(deep=False).items():
        if isinstance(value, Mapping | pd.Series):
            kept[name] = {key: float(amount) for key, amount in value.items()}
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
    bounds: tuple[float, float] = UNBOUNDED

    @classmethod
    def of(cls, estimate: Estimate) -> SavedEstimate:
        e, d = estimate, estimate.diagnostics
        warnings, notes = (tuple(map(_without_rows, texts)) for texts in (d.warnings, d.notes))
        return cls(
            e.name, e.value, e.stderr, e.bias_allowance, e.degrees_of_freedom, e.baseline,
            e.greater_is_better, d.reliable, warnings, notes, d.assumption,
            d.effective_sample_size, d.unsupported_share, d.imbalance, e.bounds,
        )  # fmt: skip

    def restore(self) -> Estimate:
        return Estimate(
            self.value,
            self.stderr,
            Diagnostics(
                self.reliable,
                tuple(
                    Finding("stored", text, unreliable=not self.reliable) for text in self.warnings
                ),
                effective_sample_size=self.effective_sample_size,
                unsupported_share=self.unsupported_share,
                imbalance=self.imbalance,
                notes=self.notes,
                assumption=self.assumption,
            ),
            name=self.name,
            degrees_of_freedom=self.degrees_of_freedom,
            baseline=self.baseline,
            greater_is_better=self.greater_is_better,
            bias_allowance=self.bias_allowance,
            bounds=self.bounds,
        )
