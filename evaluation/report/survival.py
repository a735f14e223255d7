"""The effect of each level on the time to an event: the answer of `cme effect --event`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cme import Estimate, Estimates, Finding, Sensitivity, SurvivalEffect
from cme.checks.assignment import depends_on_label
from cme.data.subgroups import Subgroups
from cme.results.display import plain
from cme.results.survival import CurveTest, SurvivalCurves
from evaluation.plots.over_time import plot_survival
from evaluation.report import basis, sections, wording
from evaluation.report.arms import arm_blocks, shareable_balance
from evaluation.report.blocks import Block, Section, Summary, Table
from evaluation.report.disclosure import FEW, FEWEST_ROWS, left_out
from evaluation.report.levels import LevelContrast, LevelFindings
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.subgroups import SubgroupEffects
from evaluation.report.verdicts import compared

AT_RISK_COLUMNS = 6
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
        arms = log.each_judged(model.risks(cause=cause, treatment=level))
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
        sensitivity: Of the difference in the risk of any event. None where that is not reliable, or
            the log is an experiment.
    """

    risks: list[RiskAtHorizon]
    curves: list[SurvivalCurves]
    test: CurveTest
    sensitivity: Sensitivity | None

    def details(self) -> dict[str, Any]:
        curves = [replace(each, at_risk=_shareable(each.at_risk)) for each in self.curves]
        details = {
            "risks": [risk.to_dict() for risk in self.risks],
            "curves": [each.to_dict() for each in curves],
            "test": {"statistic": self.test.statistic, "pvalue": self.test.pvalue},
            "sensitivity": self.sensitivity.to_dict() if self.sensitivity else None,
        }
        return dict(plain(details))

    def risk_table(self, horizon: str) -> Table:
        rows = [
            [
                risk.name,
                *(f"{arm.value:.1%}" for arm in risk.arms.values()),
                wording.plus_minus(100 * risk.difference),
                wording.plus_minus(risk.ratio)
                if risk.ratio and risk.ratio.diagnostics.reliable
                else "",
            ]
            for risk in self.risks
        ]
        return wording.table(
            ["Risk of", *(f"Under {level}" for level in self.arms), "Difference", "Ratio"],
            rows,
            f"The chance of a first event by {horizon}. Differences are in percentage points. "
            + wording.INTERVALS,
            wording.doubtful(risk.difference for risk in self.risks),
        )


@dataclass(frozen=True, kw_only=True)
class SurvivalFindings(LevelFindings[LevelSurvival]):
    model: SurvivalEffect

    @classmethod
    def of(
        cls, model: SurvivalEffect, log: LogColumns, by: Sequence[pd.Series]
    ) -> SurvivalFindings:
        """From a fitted model. Each column of `by` labels the rows of some subgroups."""
        causes: list[int | None] = [None]
        if len(model.causes_) > 1:
            counts = model.counts_.filter(like="cause").sum()
            causes += [c for c, n in zip(model.causes_, counts, strict=True) if n >= FEWEST_ROWS]
            if len(causes) <= len(model.causes_):
                warnings.warn(left_out("the risks of causes that have so few"), stacklevel=2)
        log = replace(log, doubts=[*log.doubts, *_assignment_doubts(model, by)])
        effects, contrasts = log.each_judged(model.effects_), {}
        leader, n_tests = wording.ranked(effects)[0], len(effects) * len(by)
        for level, comparison in compared(effects).items():
            test = model.test(treatment=level)
            risks = [RiskAtHorizon.of(model, level, cause, log=log) for cause in causes]
            sensitivity = None
            if risks[0].difference.reliable and not log.randomized:
                sensitivity = risks[0].difference.sensitivity(benchmark=bool(level == leader))
            contrasts[str(level)] = LevelSurvival(
                level=level,
                comparison=comparison,
                arms=log.each_judged(model.arms(level)),
                pvalue=test.pvalue,
                risks=risks,
                curves=_shareable_curves(model, level, causes),
                test=test,
                sensitivity=sensitivity,
                subgroups=[
                    SubgroupEffects.of_level(model, level, by=column, log=log, n_tests=n_tests)
                    for column in by
                ],
            )
        return cls(
            log=log,
            control=model.control_,
            estimand=model.estimand,
            contrasts=contrasts,
            model=model,
        )

    @property
    def measure(self) -> str:
        return "mean time free of the event"

    @property
    def wholes(self) -> str:
        return "curves"

    @property
    def horizon(self) -> str:
        return f"{self.log.outcome_name} = {wording.exact(self.model.horizon or 0)}"

    def answer(self) -> str:
        text = super().answer()
        return f"Up to {self.horizon}, {text}" if self.detailed[0].effect.reliable else text

    def _count_table(self) -> Table:
        counts = self.model.counts_
        header = [self.log.action_name, *(name.capitalize() for name in counts.columns)]
        caption = (
            f"The rows as they were read, up to {self.horizon}. Check that events and censorings "
            "are not swapped."
        )
        return Table(header, _count_rows(counts), caption)

    def summary(self, with_details: bool = True) -> Summary:
        """A report has sections for the details: subgroups and sensitivity."""
        blocks, shown = self.overview(), self.shown_estimates()
        for each in self.detailed:
            blocks.append(each.risk_table(self.horizon))
            prefix = f"{self.log.named(each.level)}: " if len(self.contrasts) > 1 else ""
            for risk in each.risks:
                if risk.difference.diagnostics.codes - each.effect.diagnostics.codes:
                    shown[f"{prefix}risk of {risk.name}"] = risk.difference
        if with_details:
            blocks += self.subgroup_blocks()
            if bound := self.detailed[0].sensitivity:
                blocks.append(" ".join(["For the risk of any event:", *bound.lines()]))
        return wording.summarise(
            self.answer(),
            shown,
            [*blocks, *self.omitted(), self._count_table()],
            key_figures=self.key_figures(),
            basis=basis.adjusted(self.log, CENSORING, TIME_ZERO, checks=[basis.FOLLOW_UP]),
        )

    def sections(self) -> list[Section]:
        leader = self.detailed[0]
        result = [
            Section("Curves", [block for each in self.detailed for block in self._curves(each)]),
            *self.effect_sections(),
            Section(sections.ADJUSTMENT, arm_blocks(self.model, leader.level, self.log)),
        ]
        if not self.log.randomized:
            subject = f"the difference in the risk of any event by {self.horizon}"
            result.append(sections.sensitivity(subject, leader.sensitivity))
        return result

    def _curves(self, contrast: LevelSurvival) -> list[Block]:
        """The plot for any event, the numbers at risk under it, and then a plot for each cause."""
        adjusted = "" if self.log.context is None else ", adjusted for the context"
        plots = []
        for curves in contrast.curves:
            named = {self.log.named(level): curve for level, curve in curves.arms.items()}
            shown = SurvivalCurves(named, curves.at_risk.set_axis(list(named)), curves.cause)
            plot = partial(plot_survival, shown, time=self.log.outcome_name)
            caption = "Each 95% band holds along its whole curve."
            plots.append(draw(plot, caption, title=f"{curves.title}{adjusted}"))
        times = np.linspace(0, self.model.horizon or 0, AT_RISK_COLUMNS)
        at_risk = self.model.at_risk(times).reindex(list(contrast.arms))
        table = Table(
            [f"At risk at {self.log.outcome_name}", *map(wording.exact, times)],
            _count_rows(at_risk.rename(index=self.log.named)),
            "Rows that were still followed and free of events, unweighted.",
        )
        return [*plots[:1], table, *plots[1:]]

    def to_dict(self) -> dict[str, Any]:
        effects = [
            self.contrast_data(each)
            | each.details()
            | {"arm_balance": plain(shareable_balance(self.model, each.level, self.log))}
            for each in self.contrasts.values()
        ]
        counts = plain(_shareable(self.model.counts_).rename_axis("arm"))
        own = {"horizon": self.model.horizon, "counts": counts}
        return {"effects": effects} | self.run_data() | own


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


def _shareable_curves(
    model: SurvivalEffect, level: Any, causes: Sequence[int | None]
) -> list[SurvivalCurves]:
    """The curves, but for those in which an arm has so few events that each one's time shows."""
    events = model.counts_.loc[[level, model.control_]].filter(regex="^cause|^events")
    curves = []
    for cause in causes:
        counts = events.sum(axis=1) if cause is None else events[f"cause {cause}"]
        if counts.between(1, FEWEST_ROWS - 1).any():
            warnings.warn(left_out("curves in which an arm has so few events"), stacklevel=2)
        else:
            curves.append(model.curves(cause=cause, treatment=level))
    return curves


def _shareable(counts: pd.DataFrame) -> pd.DataFrame:
    """The counts, with None for any that would single out a few rows."""
    return counts.astype(object).where((counts == 0) | (counts >= FEWEST_ROWS), None)


def _count_rows(counts: pd.DataFrame) -> list[list[str]]:
    return [
        [str(name), *(FEW if count is None else f"{count:,}" for count in row)]
        for name, row in _shareable(counts).iterrows()
    ]
