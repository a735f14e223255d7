"""One card of a scorecard: every outcome under one level or policy, against the baseline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cme import Estimate, Scorecard
from evaluation.report.blocks import Table
from evaluation.report.text import headline, wording
from evaluation.report.text.headline import AveragedOver
from evaluation.report.text.units import RATE, OutcomeUnits
from evaluation.report.text.verdicts import UNCLEAR, Comparison

SHOWN = 15
"""Of more outcomes than this, a summary shows the clearest. The report and JSON have them all."""


class Side(NamedTuple):
    """One side of a comparison, as a sentence names it, and a mask of the rows behind it."""

    name: str
    rows: np.ndarray


class CardSubject(NamedTuple):
    """The library's `scorecard` of a `target` against a `baseline`. `key` names it in JSON."""

    key: Any
    target: Side
    baseline: Side
    population: AveragedOver | None
    scorecard: Scorecard


class OutcomeChange(NamedTuple):
    """One outcome's change and its two means. A ratio has no `population` to be added up over."""

    change: Comparison
    target: Estimate
    baseline: Estimate
    population: AveragedOver | None
    scale: OutcomeUnits


@dataclass(frozen=True)
class ComparisonCard:
    """Every outcome under one level or policy, against the baseline."""

    subject: CardSubject
    metrics: dict[str, OutcomeChange]

    def with_verdict(self, verdict: str) -> list[str]:
        """The outcomes that have this verdict, the clearest first."""
        return [name for name in self.clearest() if self.metrics[name].change.verdict == verdict]

    @property
    def is_unreliable(self) -> bool:
        """Whether the log supports none of the changes."""
        return not any(metric.change.estimate.reliable for metric in self.metrics.values())

    def clearest(self) -> list[str]:
        """The outcomes by the size of their change in standard errors, the unreliable last."""

        def place(name: str) -> tuple[bool, float]:
            change = self.metrics[name].change.estimate
            return not change.reliable, -abs(change.value) / (change.stderr or np.inf)

        return sorted(self.metrics, key=place)

    def shown(self) -> list[str]:
        """The outcomes that a summary has room for."""
        return list(self.metrics) if len(self.metrics) <= SHOWN else self.clearest()[:SHOWN]

    def _some_of(self, names: Sequence[str]) -> str:
        """A few outcomes by name, and more by their number."""
        if len(names) <= wording.LEADING:
            return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        if len(names) == len(self.metrics):
            return f"each of the {len(names)} outcomes"
        return f"{len(names)} of the {len(self.metrics)} outcomes"

    def heading(self, row_noun: str) -> str:
        """The two sides with their sizes, to stand over the table."""
        target, baseline = (
            f"{side.name} ({side.rows.sum():,} {row_noun})"
            for side in (self.subject.target, self.subject.baseline)
        )
        return f"{target} against {baseline}:"

    def answer(self) -> str:
        target, baseline = self.subject.target.name, self.subject.baseline.name
        unclear, unreliable = self.with_verdict(UNCLEAR), self.with_verdict(wording.UNRELIABLE)
        if self.is_unreliable:
            return f"This log cannot compare {target} with {baseline}."
        parts = [
            f"{verdict} on {self._some_of(names)}"
            for verdict in ("better", "worse")
            if (names := self.with_verdict(verdict))
        ]
        if parts:
            text = f"Against {baseline}, {target} is {', but '.join(parts)}."
            if unclear:
                text += f" There is {UNCLEAR} on {self._some_of(unclear)}."
        else:
            text = f"Against {baseline}, {target} shows {UNCLEAR} on {self._some_of(unclear)}."
        if unreliable:
            text += f" The log cannot speak for {self._some_of(unreliable)}."
        return text

    def table(self, names: Sequence[str], *, caption: str) -> Table:
        """For some of the outcomes. Where directions differ, those to be lowered are marked."""
        metrics = {name: self.metrics[name] for name in names}
        aims = {each.change.estimate.greater_is_better for each in self.metrics.values()}
        rows = []
        for name, (change, _, baseline, population, scale) in metrics.items():
            is_marked = len(aims) > 1 and not change.estimate.greater_is_better
            row = [
                f"{name} ↓" if is_marked else name,
                wording.number(baseline, unit=scale.mean),
                wording.plus_minus(change.estimate, change.interval, unit=scale.change),
                headline.lift_cell(change),
                headline.total_cell(change, population),
                change.verdict,
            ]
            rows.append(row)
        sentences = [
            f"Each mean under {self.subject.target.name}, against {self.subject.baseline.name}."
        ]
        if any(each.scale == RATE for each in metrics.values()):
            sentences.append("A rate changes in percentage points (pp).")
        if self.subject.population:
            sentences.append(f"Total adds the change up over {self.subject.population.name}.")
        if len(aims) > 1:
            sentences.append("Lower is better where marked ↓, and else higher.")
        else:
            sentences.append(wording.direction(aims.pop()))
        header = ["Outcome", "Baseline", "Change", "Lift", "Total", "Verdict"]
        doubtful = wording.doubtful(each.change.estimate for each in metrics.values())
        return wording.table(header, rows, " ".join([*sentences, caption]), doubtful)

    def to_dict(self) -> dict[str, Any]:
        outcomes = [
            metric.change.to_dict()
            | headline.change_data(metric.change, metric.population)
            | {"name": name, "means": [metric.target.to_dict(), metric.baseline.to_dict()]}
            for name, metric in self.metrics.items()
        ]
        return {"name": self.subject.key, "outcomes": outcomes}
