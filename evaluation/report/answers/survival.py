"""The effect of each level on the time to an event: the answer of `cme effect --event`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cme import Estimate, Estimates, Finding, SurvivalEffect
from cme.checks.assignment import depends_on_label
from cme.data.subgroups import Subgroups
from cme.designs.survival.answers import CURVE_POINTS
from cme.results.display import plain
from cme.results.survival import CurveTest, SurvivalCurves
from evaluation.report.answers.levels import (
    LevelContrast,
    LevelFindings,
    sensitivity_of,
    withhold_sparse_arm_cells,
)
from evaluation.report.blocks import Section, Summary, Table
from evaluation.report.logs import LogColumns
from evaluation.report.parts.subgroups import level_subgroups
from evaluation.report.privacy.disclosure import (
    FEWEST_ROWS,
    WITHHELD,
    is_few,
    left_out,
    parts_to_withhold,
    rounded_count,
    spaced_points,
)
from evaluation.report.text import basis, trust, wording
from evaluation.report.text.verdicts import compared

CENSORING = "Within an arm and a context, the censored had the same prospects as those who stayed."
TIME_ZERO = "Time starts when the treatment is given, and every row is followed from then."


@dataclass(frozen=True, kw_only=True)
class RiskAtHorizon:
    """Of one `cause`, or of any if that is None. There is no `ratio` where an arm's risk is 0."""

    cause: int | None
    arms: Estimates
    difference: Estimate
    ratio: Estimate | None

    @classmethod
    def of(
        cls, model: SurvivalEffect, level: Any, cause: int | None, *, log: LogColumns
    ) -> RiskAtHorizon:
        arms = log.each_as_shown(model.risks(cause=cause, treatment=level))
        treated, control = arms.values()
        ratio = treated / control if min(treated.value, control.value) > 1e-9 else None
        return cls(cause=cause, arms=arms, difference=treated - control, ratio=ratio)

    @property
    def name(self) -> str:
        return "any event" if self.cause is None else f"cause {self.cause}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "cause": self.cause,
            "arms": [arm.to_dict() for arm in self.arms.values()],
            "difference": self.difference.to_dict(),
            "ratio": self.ratio.to_dict() if self.ratio else None,
        }


@dataclass(frozen=True, kw_only=True)
class LevelSurvival(LevelContrast):
    """One level against the control. Its means are restricted mean survival times.

    Attributes:
        risks: Like the `curves`: for any event, and then for each cause if there are several.
        sensitivity: Of the difference in the risk of any event.
    """

    risks: list[RiskAtHorizon]
    curves: list[SurvivalCurves]
    test: CurveTest

    def details(self) -> dict[str, Any]:
        return {
            "risks": [risk.to_dict() for risk in self.risks],
            "curves": [each.to_dict() for each in self.curves],
            "test": {"statistic": self.test.statistic, "pvalue": self.test.pvalue},
        }

    def risk_table(self, log: LogColumns, horizon: str) -> Table:
        rows = [
            [
                risk.name,
                *(f"{arm.value:.1%}" for arm in risk.arms.values()),
                wording.plus_minus(100 * risk.difference),
                wording.plus_minus(risk.ratio) if risk.ratio and risk.ratio.reliable else "",
            ]
            for risk in self.risks
        ]
        return wording.table(
            [
                "Risk of",
                *(f"Under {log.named(level)}" for level in self.arms),
                "Difference",
                "Ratio",
            ],
            rows,
            f"The chance of a first event by {horizon}. Differences are in percentage points. "
            + wording.INTERVALS,
            wording.doubtful(risk.difference for risk in self.risks),
        )


@dataclass(frozen=True, kw_only=True)
class SurvivalFindings(LevelFindings[SurvivalEffect, LevelSurvival]):
    """The effects on the time to an event, up to the model's horizon."""

    @classmethod
    def of(
        cls, model: SurvivalEffect, *, log: LogColumns, event: pd.Series, by: Sequence[pd.Series]
    ) -> SurvivalFindings:
        """From a model fitted with this `event`. Each column of `by` labels some subgroups."""
        log = replace(log, doubts=[*log.doubts, *_assignment_doubts(model, by)])
        withhold_sparse_arm_cells(model, log)
        causes = _shareable_causes(model)
        effects = log.each_as_shown(model.effects_)
        leader = wording.ranked(effects)[0]
        contrasts = {}
        for level, comparison in compared(effects).items():
            test = model.test(treatment=level)
            risks = [RiskAtHorizon.of(model, level, cause, log=log) for cause in [None, *causes]]
            contrasts[str(level)] = LevelSurvival(
                level=level,
                comparison=comparison,
                arms=log.each_as_shown(model.arms(level)),
                pvalue=test.pvalue,
                risks=risks,
                curves=_shareable_curves(model, level, causes=causes, log=log, event=event),
                test=test,
                sensitivity=sensitivity_of(risks[0].difference, log, is_leader=level == leader),
                subgroups=level_subgroups(model, level, by=by, log=log, n_levels=len(effects)),
            )
        return cls(log=log, model=model, contrasts=contrasts)

    @property
    def measure(self) -> str:
        return "mean time free of the event"

    @property
    def tested(self) -> str:
        return "curves"

    @property
    def horizon(self) -> str:
        return f"{self.log.outcome_name} = {wording.exact(self.model.horizon or 0)}"

    def answer(self) -> str:
        text = super().answer()
        return f"Up to {self.horizon}, {text}" if self.detailed[0].effect.reliable else text

    def _count_table(self) -> Table:
        counts = _shareable_counts(self.model)
        header = [self.log.action_name, *(name.capitalize() for name in counts.columns)]
        rows = [
            [str(arm), *(WITHHELD if count is None else f"{count:,}" for count in row)]
            for arm, row in counts.iterrows()
        ]
        caption = (
            f"The rows as they were read, up to {self.horizon}. Check that events and censorings "
            "are not swapped."
        )
        if counts.isna().any(axis=None):
            caption += (
                f" A column with a count under {FEWEST_ROWS} is withheld, and so is another if "
                "subtraction would give that count away."
            )
        return Table(header, rows, caption)

    def summary(self) -> Summary:
        blocks, shown = self.overview(), self.shown_estimates()
        for each in self.detailed:
            blocks.append(each.risk_table(self.log, self.horizon))
            prefix = f"{self.log.named(each.level)}: " if len(self.contrasts) > 1 else ""
            for risk in each.risks:
                if risk.difference.diagnostics.codes - each.effect.diagnostics.codes:
                    shown[f"{prefix}risk of {risk.name}"] = risk.difference
        details = self.subgroup_blocks()
        if bound := self.detailed[0].sensitivity:
            details.append(" ".join(["For the risk of any event:", *bound.lines()]))
        return trust.summarise(
            self.answer(),
            shown,
            [*blocks, self._count_table(), *self.omitted()],
            details=details,
            key_figures=self.key_figures(),
            basis=basis.adjusted(self.log, CENSORING, TIME_ZERO, checks=[basis.FOLLOW_UP]),
        )

    def sections(self) -> list[Section]:
        from evaluation.report.sections.survival import survival_sections

        return survival_sections(self)

    def to_dict(self) -> dict[str, Any]:
        counts = plain(_shareable_counts(self.model).rename_axis("arm"))
        return super().to_dict() | {"horizon": self.model.horizon, "counts": counts}


def _assignment_doubts(model: SurvivalEffect, by: Sequence[pd.Series]) -> list[Finding]:
    """Where an experiment's arms change their shares with a label that nothing adjusts for."""
    fit = model.outcomes_.first
    return [
        finding
        for column in by
        if column.name not in fit.log.encoder.owners
        for finding in depends_on_label(
            fit.log, fit.space, Subgroups.of(fit.log, column).codes, repr(column.name)
        )
    ]


def _event_counts(model: SurvivalEffect) -> pd.DataFrame:
    """By arm, the events of each cause up to the horizon, in the order of `causes_`."""
    return model.counts_.filter(regex="^cause|^events")


def _shareable_counts(model: SurvivalEffect) -> pd.DataFrame:
    """`SurvivalEffect.counts_`, with None in the columns that would single out a few rows.

    The risk of any event tells about how many events an arm had in all. So the events must hide
    a small count among themselves, and so must the rows that had none.
    """
    parts = model.counts_.drop(columns="rows")
    events = _event_counts(model)
    others = parts.drop(columns=events.columns)
    withheld = parts_to_withhold(
        parts, also=[*parts_to_withhold(events), *parts_to_withhold(others)]
    )
    counts = model.counts_.astype(object)
    counts.loc[:, withheld] = None
    return counts


def _shareable_causes(model: SurvivalEffect) -> list[int]:
    """Of several causes, those that get risks of their own: their counts are not withheld."""
    if len(model.causes_) == 1:
        return []
    events = _event_counts(model)
    withheld = parts_to_withhold(events)
    if withheld:
        what = f"the risks of {wording.listed(list(map(str, withheld)))}, of which one is rare"
        warnings.warn(left_out(what), stacklevel=3)
    names = zip(model.causes_, events.columns, strict=True)
    return [cause for cause, name in names if name not in withheld and events[name].any()]


def _shareable_curves(
    model: SurvivalEffect, level: Any, *, causes: Sequence[int], log: LogColumns, event: pd.Series
) -> list[SurvivalCurves]:
    """The curves for any event and for each cause, at times that lie 10 events or more apart.

    With finer steps, a curve would show when single events happened. All levels get the same
    times, since they share the control's curve. One time alone makes no curve.
    """
    n_events = _event_counts(model).sum(axis=1)
    levels = {level, model.control_, *n_events.index[~is_few(n_events)]}
    arms = [log.informative & (log.action == each) for each in levels]

    def spaced(times: Sequence[float], kinds: Sequence[pd.Series]) -> list[float]:
        """The `times` between which each arm has enough events of each kind, or none."""
        event_times = [np.sort(log.outcome[arm & kind]) for arm in arms for kind in kinds]
        totals = [np.searchsorted(each, times, side="right") for each in event_times]
        return spaced_points(pd.DataFrame(totals, columns=times))

    def curves(times: Sequence[float], cause: int | None) -> SurvivalCurves:
        found = model.curves(times, cause=cause, treatment=level)
        return replace(found, at_risk=found.at_risk.map(rounded_count))

    even_times = np.linspace(0, model.horizon or 0, CURVE_POINTS + 1)[1:].tolist()
    times = spaced(even_times, kinds=[event > 0])
    if len(times) < 2:
        warnings.warn(left_out("curves in which an arm has too few events"), stacklevel=3)
        return []
    # The causes add up to any event, so their curves share their times, and take them from its.
    other_causes = (event > 0) & ~event.isin(causes)
    cause_times = spaced(times, kinds=[other_causes, *(event == cause for cause in causes)])
    if causes and len(cause_times) < 2:
        warnings.warn(left_out("the causes' curves, which have too few events"), stacklevel=3)
        return [curves(times, None)]
    return [curves(times, None), *(curves(cause_times, cause) for cause in causes)]
