"""The effect of each level on the time to an event: the answer of `cme effect --event`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from cme import Estimate, Estimates, SurvivalEffect
from cme.results.display import plain
from cme.results.survival import CurveTest, SurvivalCurves
from evaluation.report import sections, wording
from evaluation.report.blocks import Block, Section, Summary, Table
from evaluation.report.disclosure import FEWEST_ROWS, left_out
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.subgroups import subgroup_effects, subgroup_tables
from evaluation.report.time_plots import plot_survival
from evaluation.report.verdicts import UNCLEAR, Comparison, compared

DETAILED = 3
"""How many levels get risks, curves and subgroups in a terminal or a page. JSON has them all."""
AT_RISK_COLUMNS = 6
FEW = f"under {FEWEST_ROWS}"


@dataclass(frozen=True, kw_only=True)
class RiskAtHorizon:
    """Of one `cause`, or of any if that is None. There is no `ratio` where an arm's risk is 0."""

    cause: int | None
    arms: Estimates
    difference: Estimate
    ratio: Estimate | None

    @classmethod
    def of(cls, model: SurvivalEffect, level: Any, cause: int | None) -> RiskAtHorizon:
        arms = model.risks(cause=cause, treatment=level)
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
class LevelSurvival:
    """One level of the treatment against the control.

    Attributes:
        comparison: The difference in the restricted mean, as one of the family of all levels.
        arms: The restricted mean under the level, and then under the control.
        curves: For any event, and then for each cause if there are several.
        subgroups: The difference by column of --by, and then by that column's level.
    """

    level: Any
    comparison: Comparison
    arms: Estimates
    risks: list[RiskAtHorizon]
    curves: list[SurvivalCurves]
    test: CurveTest
    subgroups: dict[str, dict[Any, Comparison]]

    def to_dict(self) -> dict[str, Any]:
        treatment, control = self.arms
        curves = [replace(each, at_risk=_shareable(each.at_risk)) for each in self.curves]
        details = {
            "treatment": treatment,
            "control": control,
            "arms": [arm.to_dict() for arm in self.arms.values()],
            "risks": [risk.to_dict() for risk in self.risks],
            "curves": [each.to_dict() for each in curves],
            "test": {"statistic": self.test.statistic, "pvalue": self.test.pvalue},
            "subgroups": [
                group.to_dict() | {"by": by}
                for by, groups in self.subgroups.items()
                for group in groups.values()
            ],
        }
        return self.comparison.to_dict() | dict(plain(details))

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
        return Table(
            ["Risk of", *(f"Under {level}" for level in self.arms), "Difference", "Ratio"],
            rows,
            f"The chance of a first event by {horizon}. Differences are in percentage points. "
            + wording.INTERVALS,
            wording.doubtful(risk.difference for risk in self.risks),
        )


@dataclass(frozen=True)
class SurvivalFindings:
    """Every level against the control. `contrasts` is keyed by the levels' text, in their order."""

    log: LogColumns
    model: SurvivalEffect
    contrasts: dict[str, LevelSurvival]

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
        contrasts = {
            str(level): LevelSurvival(
                level=level,
                comparison=comparison,
                arms=model.arms(level),
                risks=[RiskAtHorizon.of(model, level, cause) for cause in causes],
                curves=[model.curves(cause=cause, treatment=level) for cause in causes],
                test=model.test(treatment=level),
                subgroups={
                    str(column.name): compared(subgroup_effects(model, level, column, log))
                    for column in by
                },
            )
            for level, comparison in compared(model.effects_).items()
        }
        return cls(log, model, contrasts)

    @cached_property
    def effects(self) -> dict[str, Estimate]:
        """The effects from best to worst, the unreliable last."""
        effects = {name: each.comparison.estimate for name, each in self.contrasts.items()}
        return {name: effects[name] for name in wording.ranked(effects)}

    @property
    def detailed(self) -> list[LevelSurvival]:
        return [self.contrasts[name] for name in list(self.effects)[:DETAILED]]

    @property
    def horizon(self) -> str:
        return f"{self.log.outcome_name} = {wording.exact(self.model.horizon or 0)}"

    def answer(self) -> str:
        best, control = self.detailed[0], self.log.named(self.model.control_)
        effect = best.comparison.estimate
        if not effect.diagnostics.reliable:
            return f"This log cannot say what {self.log.action_name} does, against {control}."
        whom = wording.AMONG[self.model.estimand]
        lead = f"{wording.standing(effect)}: it " if len(self.contrasts) > 1 else ""
        text = (
            f"Up to {self.horizon}, {self.log.named(best.level)} {lead}changes the mean time "
            f"free of the event{whom} by "
            f"{wording.with_interval(effect, best.comparison.interval)}. "
            + best.comparison.sentence(control)
        )
        if best.comparison.verdict == UNCLEAR and best.test.pvalue <= 0.05 / len(self.contrasts):
            text += f" But the two curves differ ({wording.pvalue(best.test.pvalue)})."
        return text

    def _effect_table(self) -> Table:
        contrasts = {name: self.contrasts[name] for name in self.effects}
        rows = [
            [
                name,
                *map(wording.number, each.arms.values()),
                wording.plus_minus(each.comparison.estimate, each.comparison.interval),
                wording.verdict(each.comparison),
                wording.pvalue(each.test.pvalue),
            ]
            for name, each in contrasts.items()
        ]
        longer = "Longer" if self.model.greater_is_better else "Shorter"
        return Table(
            [self.log.action_name, "Mean", "Control's", "Effect", "Verdict", "Curves"],
            rows,
            f"Restricted mean survival times, against {self.log.named(self.model.control_)}. "
            f"{longer} is better. {wording.intervals(len(rows), 'effects')} A small p says that "
            "the two curves differ at some time.",
            wording.doubtful(self.effects.values()),
        )

    def _count_table(self) -> Table:
        counts = self.model.counts_
        header = [self.log.action_name, *(name.capitalize() for name in counts.columns)]
        caption = (
            f"The rows as they were read, up to {self.horizon}. Check that events and censorings "
            "are not swapped."
        )
        return Table(header, _count_rows(counts), caption)

    def summary(self) -> Summary:
        blocks: list[str | Table] = [self._effect_table()]
        shown = dict(self.effects)
        for each in self.detailed:
            blocks += [each.risk_table(self.horizon), *subgroup_tables(each.level, each.subgroups)]
            prefix = f"{self.log.named(each.level)}: " if len(self.contrasts) > 1 else ""
            for risk in each.risks:
                if (
                    risk.difference.diagnostics.codes
                    - self.effects[str(each.level)].diagnostics.codes
                ):
                    shown[f"{prefix}risk of {risk.name}"] = risk.difference
            for column, groups in each.subgroups.items():
                shown |= {f"{prefix}{column} “{k}”": group.estimate for k, group in groups.items()}
        if len(self.contrasts) > DETAILED:
            blocks.append(f"Those are the {DETAILED} leading levels. --json has them all.")
        return wording.summarise(self.answer(), shown, [*blocks, self._count_table()])

    def sections(self) -> list[Section]:
        leader = self.detailed[0]
        weighted = {f"Under {self.log.named(level)}": arm for level, arm in leader.arms.items()}
        censoring = (
            "Within an arm and a context, those who were censored had the same prospects as those "
            "who stayed. This is not checked."
        )
        start = "Time starts when the treatment is given, and every row is followed from then."
        if self.model.estimand == "att":  # the treated are the population, and need no weights
            del weighted[next(iter(weighted))]
        return [
            Section("Curves", [block for each in self.detailed for block in self._curves(each)]),
            sections.balance(self.log, weighted),
            sections.assumptions(self.log, censoring, start),
        ]

    def _curves(self, contrast: LevelSurvival) -> list[Block]:
        """The plot for any event, the numbers at risk under it, and then a plot for each cause."""
        adjusted = "" if self.log.context is None else ", adjusted for the context"
        plots = []
        for curves in contrast.curves:
            named = {self.log.named(level): curve for level, curve in curves.arms.items()}
            shown = SurvivalCurves(named, curves.at_risk.set_axis(list(named)), curves.cause)
            caption = f"{curves.title}{adjusted}. Each 95% band holds along its whole curve."
            plots.append(draw(partial(plot_survival, shown, time=self.log.outcome_name), caption))
        times = np.linspace(0, self.model.horizon or 0, AT_RISK_COLUMNS)
        at_risk = self.model.at_risk(times).reindex(list(contrast.arms))
        table = Table(
            [f"At risk at {self.log.outcome_name}", *map(wording.exact, times)],
            _count_rows(at_risk.rename(index=self.log.named)),
            "Rows that were still followed and free of events, unweighted.",
        )
        return [plots[0], table, *plots[1:]]

    def to_dict(self) -> dict[str, Any]:
        return {
            "effects": [each.to_dict() for each in self.contrasts.values()],
            "control": plain(self.model.control_),
            "estimand": self.model.estimand,
            "horizon": self.model.horizon,
            "counts": plain(_shareable(self.model.counts_).rename_axis("arm")),
            "rows": len(self.log.outcome),
            "randomized": self.log.randomized,
        }


def _shareable(counts: pd.DataFrame) -> pd.DataFrame:
    """The counts, with None for any that would single out a few rows."""
    return counts.astype(object).where((counts == 0) | (counts >= FEWEST_ROWS), None)


def _count_rows(counts: pd.DataFrame) -> list[list[str]]:
    return [
        [str(name), *(FEW if count is None else f"{count:,}" for count in row)]
        for name, row in _shareable(counts).iterrows()
    ]
