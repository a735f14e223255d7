"""A log, with its columns in their roles."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from cme import DoseResponse, Estimate, Estimates
from evaluation.report.disclosure import LoggedValues
from evaluation.report.redaction import Redactor
from evaluation.report.wording import exact


@dataclass(frozen=True, kw_only=True)
class LogColumns:
    """The columns of a log, one entry a row.

    Attributes:
        context: A pandas or a Dask frame, or None.
        action: The action or treatment. It is a frame for doses of several columns.
        counts: All ones, where a table of cell counts has become a row for each person. An
            estimator that is given them does not take equal rows for copies.
        allowed: A column for each action, true where it was open to the row.
        randomized: Whether the log, or a part that the answer rests on, was an experiment.
        anytime: Whether the log still grows, and is looked at again and again.
        redactor: Knows the log's rare levels and extreme values, which no answer may quote.
    """

    context: Any
    outcome: pd.Series
    action: pd.Series | pd.DataFrame
    propensity: pd.Series | None = None
    groups: pd.Series | None = None
    weight: pd.Series | None = None
    counts: pd.Series | None = None
    time: pd.Series | None = None
    allowed: pd.DataFrame | None = None
    randomized: bool = False
    anytime: bool = False
    redactor: Redactor = field(default_factory=Redactor)

    def judged(self, estimate: Estimate) -> Estimate:
        """The estimate as an answer shows it: allowing for repeated looks, if there are any."""
        return estimate.anytime() if self.anytime else estimate

    def each_judged(self, estimates: Estimates) -> Estimates:
        return estimates.anytime() if self.anytime else estimates

    def curve_judged(self, curve: DoseResponse) -> DoseResponse:
        """Drawn peaks are those of one look, so an anytime band takes Bonferroni's critical z."""
        if not self.anytime:
            return curve
        peak = ndtri(1 - 0.025 / len(curve.estimates))
        estimates = [estimate.anytime() for estimate in curve.estimates]
        return replace(curve, estimates=estimates, peaks=np.array([peak]))

    @cached_property
    def outcomes(self) -> LoggedValues:
        return LoggedValues(self.outcome)

    @property
    def informative(self) -> pd.Series:
        """Marks the rows that an estimate can rest on: those with an outcome and a weight."""
        has_outcome = self.outcome.notna()
        return has_outcome if self.weight is None else has_outcome & (self.weight > 0)

    @property
    def yes_or_no(self) -> bool:
        """Whether every recorded outcome is 0 or 1."""
        return bool(self.outcome.dropna().isin([0, 1]).all())

    @property
    def size(self) -> float:
        """What a mean is multiplied by, to give a total."""
        return len(self.outcome) if self.weight is None else float(self.weight.sum())

    @property
    def extent(self) -> str:
        """`size` in words, such as "the log's 500 rows"."""
        if self.weight is None:
            return f"the log's {self.size:,} {'rows' if self.counts is None else 'people'}"
        return f"the log's total {self.weight.name} of {exact(self.size)}"

    @property
    def outcome_name(self) -> str:
        return str(self.outcome.name)

    @property
    def action_name(self) -> str:
        return ", ".join(map(str, pd.DataFrame(self.action).columns))

    def named(self, level: Any) -> str:
        """A level as a sentence names it. One such as 1 or True comes with its column's name."""
        telling = isinstance(level, str) and level.lower() not in ("true", "false", "yes", "no")
        return f"“{level}”" if telling else f"{self.action_name} = {level}"

    def facts(self, path: Path, seed: int) -> dict[str, str]:
        """What a reader needs to know about the input."""
        context = ["none"] if self.context is None else self.context.columns
        return {
            "Log": path.name,
            "Rows" if self.counts is None else "People": f"{len(self.outcome):,}",
            "Context": ", ".join(map(str, context)),
            "Action": self.action_name,
            "Outcome": self.outcome_name,
            "Propensities": "not given" if self.propensity is None else str(self.propensity.name),
            "Groups": "none" if self.groups is None else str(self.groups.name),
            "Weights": "none" if self.weight is None else str(self.weight.name),
            **({} if self.time is None else {"Time": str(self.time.name)}),
            **({"Intervals": "anytime"} if self.anytime else {}),
            "Seed": str(seed),
        }
