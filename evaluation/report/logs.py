"""A log, with its columns in their roles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from cme import DoseResponse, Estimate, Estimates, Finding
from cme.data.columns import find_labels
from cme.results.estimate import LEVEL
from evaluation.report.privacy.disclosure import LoggedValues
from evaluation.report.privacy.redaction import Redactor
from evaluation.report.text.headline import Arm, AveragedOver
from evaluation.report.text.units import AMOUNT, RATE, OutcomeUnits
from evaluation.report.text.wording import exact


@dataclass(frozen=True, kw_only=True)
class LogColumns:
    """The columns of a log, one entry a row.

    Attributes:
        context: A pandas or a Dask frame, or None.
        outcome: The outcome or, of several, the first.
        metrics: All the outcomes, if there are several.
        action: The action or treatment. It is a frame for doses of several columns.
        counts: All ones, where a table of cell counts has become a row for each person. An
            estimator that is given them does not take equal rows for copies.
        allowed: A column for each action, true where it was open to the row.
        randomized: Whether the log, or a part that the answer rests on, was an experiment.
        anytime: Whether the log still grows, and is looked at again and again.
        unused_dates: The file's date columns that nothing adjusts for, once they are checked.
        doubts: What that check found. Every estimate that is shown carries them.
        in_percent: Whether a yes/no outcome is written in percent.
        redactor: Knows the log's rare levels and extreme values, which no answer may quote.
    """

    context: Any
    outcome: pd.Series
    action: pd.Series | pd.DataFrame
    metrics: pd.DataFrame | None = None
    propensity: pd.Series | None = None
    groups: pd.Series | None = None
    weight: pd.Series | None = None
    counts: pd.Series | None = None
    time: pd.Series | None = None
    allowed: pd.DataFrame | None = None
    randomized: bool = False
    anytime: bool = False
    unused_dates: Sequence[str] = ()
    doubts: Sequence[Finding] = ()
    in_percent: bool = True
    redactor: Redactor = field(default_factory=Redactor)

    def as_shown(self, estimate: Estimate) -> Estimate:
        """The estimate as an answer shows it: with the `doubts`, and for any repeated looks."""
        if doubts := [each for each in self.doubts if each not in estimate.diagnostics.warnings]:
            estimate = replace(estimate, diagnostics=estimate.diagnostics.with_findings(doubts))
        return estimate.anytime() if self.anytime else estimate

    def each_as_shown(self, estimates: Estimates) -> Estimates:
        return Estimates({name: self.as_shown(each) for name, each in estimates.items()})

    def curve_as_shown(self, curve: DoseResponse) -> DoseResponse:
        """The same for a curve. Its bootstrap's critical value holds for one look only, so an
        anytime band takes Bonferroni's instead."""
        curve = replace(curve, estimates=list(map(self.as_shown, curve.estimates)))
        if not self.anytime:
            return curve
        return replace(curve, peaks=np.array([ndtri(1 - LEVEL / 2 / len(curve.estimates))]))

    @property
    def fit_arguments(self) -> dict[str, Any]:
        """The columns that say how the log came about, as every one-step `fit` takes them."""
        return {
            "propensity": self.propensity,
            "groups": self.groups,
            "sample_weight": self.weight,
            "time": self.time,
            "counts": self.counts,
            "allowed": self.allowed,
        }

    @cached_property
    def outcomes(self) -> LoggedValues:
        return LoggedValues(self.outcome)

    @property
    def all_outcomes(self) -> pd.Series | pd.DataFrame:
        return self.outcome if self.metrics is None else self.metrics

    @property
    def informative(self) -> pd.Series:
        """Marks the rows that an estimate can rest on: those with an outcome and a weight."""
        has_outcome = pd.DataFrame(self.all_outcomes).notna().any(axis=1)
        return has_outcome if self.weight is None else has_outcome & (self.weight > 0)

    @cached_property
    def yes_or_no(self) -> bool:
        """Whether every recorded outcome is 0 or 1."""
        return is_yes_or_no(self.outcome)

    @property
    def scale(self) -> OutcomeUnits:
        """How the outcome's means and their changes are written."""
        return RATE if self.in_percent and self.yes_or_no else AMOUNT

    def in_own_units(self) -> LogColumns:
        """The same log, for words that stand beside the numbers in JSON."""
        return replace(self, in_percent=False)

    @property
    def measure(self) -> str:
        """What the outcome's mean is called."""
        return self.scale.measure(self.outcome_name)

    @property
    def size(self) -> float:
        """What a mean is multiplied by, to give a total."""
        return len(self.outcome) if self.weight is None else float(self.weight.sum())

    @property
    def size_text(self) -> str:
        """`size` in words, such as "500 rows"."""
        if self.weight is None:
            return f"{self.size:,} {self.row_noun}"
        return f"total {self.weight.name} of {exact(self.size)}"

    @property
    def as_logged(self) -> Arm:
        """The log itself, as one side of a comparison."""
        return Arm("as logged", self.size_text)

    @property
    def row_noun(self) -> str:
        return "rows" if self.counts is None else "people"

    def counted(self, rows: pd.Series | np.ndarray) -> str:
        """How many of some rows are informative, as in "1,200 rows"."""
        return f"{np.sum(rows & self.informative):,} {self.row_noun}"

    def population(
        self, rows: pd.Series | np.ndarray | None = None, whose: str = ""
    ) -> AveragedOver:
        """The whole log, or some of its `rows`, which `whose` describes: "that got it"."""
        if rows is None or rows.all():
            return AveragedOver(self.size, f"the log's {self.size_text}")
        if self.weight is None:
            return AveragedOver(rows.sum(), f"the {rows.sum():,} {self.row_noun} {whose}")
        size = float(self.weight[rows].sum())
        return AveragedOver(size, f"the rows {whose}, of total {self.weight.name} {exact(size)}")

    def open_to(self, *actions: Any) -> np.ndarray:
        """Marks the rows to which all these actions were open."""
        if self.allowed is None:
            return np.ones(len(self.outcome), bool)
        places = find_labels(actions, self.allowed.columns.to_numpy(object))
        return np.asarray(self.allowed.iloc[:, places].all(axis=1))

    def arm_rows(self, level: Any, other: Any) -> np.ndarray:
        """Marks the informative rows that got a level, where the `other` was open too."""
        return np.asarray(self.informative & (self.action == level) & self.open_to(level, other))

    @property
    def outcome_name(self) -> str:
        return str(self.outcome.name)

    @property
    def action_name(self) -> str:
        return ", ".join(map(str, pd.DataFrame(self.action).columns))

    def named(self, level: Any) -> str:
        """A level as a sentence names it. One such as 1 or True comes with its column's name."""
        is_a_name = isinstance(level, str) and level.lower() not in ("true", "false", "yes", "no")
        return f"“{level}”" if is_a_name else f"{self.action_name} = {level}"

    def facts(self, path: Path, seed: int) -> dict[str, str]:
        """What a reader needs to know about the input."""
        context = ["none"] if self.context is None else self.context.columns
        return {
            "Log": path.name,
            self.row_noun.capitalize(): f"{len(self.outcome):,}",
            "Context": ", ".join(map(str, context)),
            "Action": self.action_name,
            "Outcome": self.outcome_name if self.metrics is None else ", ".join(self.metrics),
            "Propensities": "not given" if self.propensity is None else str(self.propensity.name),
            "Groups": "none" if self.groups is None else str(self.groups.name),
            "Weights": "none" if self.weight is None else str(self.weight.name),
            **({} if self.time is None else {"Time": str(self.time.name)}),
            **({"Intervals": "anytime"} if self.anytime else {}),
            "Seed": str(seed),
        }


def is_yes_or_no(outcome: pd.Series) -> bool:
    """Whether every recorded value is 0 or 1."""
    return bool(outcome.dropna().isin([0, 1]).all())
