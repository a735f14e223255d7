"""Each level of a treatment against the control: the answer of `cme effect`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from scipy.special import ndtri

from cme import Sensitivity, TestResult, TreatmentEffect
from cme.inference.anytime import critical_value
from cme.results.display import plain, rounded
from evaluation.report import basis, wording
from evaluation.report.arms import shareable_balance
from evaluation.report.blocks import Summary, Table
from evaluation.report.disclosure import FEWEST_ROWS, left_out, too_few_rows
from evaluation.report.levels import LevelContrast, LevelFindings, arm_rows
from evaluation.report.logs import LogColumns
from evaluation.report.ratios import Ratios
from evaluation.report.subgroups import SubgroupEffects
from evaluation.report.verdicts import compared
from evaluation.report.witness import shareable_span, witness_curve


@dataclass(frozen=True, kw_only=True)
class LevelEffect(LevelContrast):
    """One level of the treatment against the control.

    Attributes:
        test: The MMD test of the two outcome distributions. It holds for one look, so an anytime
            answer has none.
        quantiles: The frame of `TreatmentEffect.quantile_effects`, if any were asked for.
        sensitivity: None where the effect is not reliable, or the log is an experiment.
    """

    test: TestResult | None
    quantiles: pd.DataFrame | None
    sensitivity: Sensitivity | None

    def _test_data(self) -> dict[str, Any] | None:
        if self.test is None:
            return None
        y, witness = witness_curve(self.test, span=shareable_span(self.test))
        return {
            "statistic": self.test.statistic,
            "pvalue": self.test.pvalue,
            "witness": {"outcome": y, "value": witness},
        }

    def details(self) -> dict[str, Any]:
        details = {
            "quantiles": [] if self.quantiles is None else self.quantiles,
            "test": self._test_data(),
            "sensitivity": self.sensitivity.to_dict() if self.sensitivity else None,
        }
        return dict(plain(details))

    def quantile_table(self, control: Any) -> list[Table]:
        if self.quantiles is None or not self.quantiles["reliable"].any():
            return []
        precision = self.quantiles["stderr"].median()
        rows = []
        for row in self.quantiles.itertuples():
            if pd.isna(row.effect):
                rows.append([f"{100 * row.Index:g}%", "", "", "", "too few rows beyond"])
                continue
            numbers = (row.treated, row.control, row.effect, row.lower, row.upper)
            *cells, lower, upper = (rounded(value, precision) for value in numbers)
            interval = f"{lower} to {upper}" if row.reliable else wording.UNRELIABLE
            rows.append([f"{100 * row.Index:g}%", *cells, interval])
        table = Table(
            ["Quantile", str(self.level), str(control), "Effect", "95% interval"],
            rows,
            f"{self.level} against {control}: differences between the two distributions' "
            "quantiles, not effects on individuals.",
            [number for number, reliable in enumerate(self.quantiles["reliable"]) if not reliable],
        )
        return [table]


def common_levels_of(model: TreatmentEffect, log: LogColumns) -> list[Any]:
    """The levels, other than the control, that have enough rows for their effect to be shared."""
    control = model.control_
    if (control_rows := arm_rows(log, control, control).sum()) < FEWEST_ROWS:
        advice = "Name another with --control, or merge levels."
        raise too_few_rows(f"The control {control!r}", control_rows, advice=advice)
    rows = {
        level: min(arm_rows(log, level, control).sum(), arm_rows(log, control, level).sum())
        for level in model.treatments_.tolist()
        if level != control
    }
    common = [level for level, count in rows.items() if count >= FEWEST_ROWS]
    if not common:
        level, count = rows.popitem()
        raise too_few_rows(f"The treatment {level!r}", count)
    if len(common) < len(rows):
        what = f"{len(rows) - len(common)} of the treatment's {len(rows) + 1} levels"
        warnings.warn(left_out(what), stacklevel=3)
    return common


def _quantile_effects(
    model: TreatmentEffect, level: Any, quantiles: Sequence[float], log: LogColumns
) -> pd.DataFrame | None:
    """`TreatmentEffect.quantile_effects`, with no quantile that is a single row's outcome.

    Each quantile is blurred, and the effect and its interval move with them. A quantile with too
    few rows beyond it is NaN, and so is its effect. For repeated looks, the intervals widen as a
    mean's does.
    """
    if not quantiles:
        return None
    table = model.quantile_effects(quantiles, treatment=level)
    for arm in ("treated", "control"):
        table[arm] = log.outcomes.blurred(table[arm])
    effect = table["treated"] - table["control"]
    widening = 1.0
    if log.anytime:
        n_rows = model.effect(level).diagnostics.effective_sample_size
        widening = critical_value(0.95, n_rows) / ndtri(0.975)
    for end in ("lower", "upper"):
        table[end] = effect + widening * (table[end] - table["effect"])
    reliable = table["reliable"] & effect.notna() & (not log.doubts)
    return table.assign(effect=effect, reliable=reliable)


@dataclass(frozen=True, kw_only=True)
class EffectFindings(LevelFindings[LevelEffect]):
    model: TreatmentEffect

    @classmethod
    def of(
        cls,
        model: TreatmentEffect,
        log: LogColumns,
        quantiles: Sequence[float],
        by: Sequence[pd.Series],
    ) -> EffectFindings:
        """From a fitted model. Each column of `by` labels the rows of some subgroups."""
        effects = {level: log.judged(model.effect(level)) for level in common_levels_of(model, log)}
        leader, n_tests = wording.ranked(effects)[0], len(effects) * len(by)
        contrasts = {}
        for level, comparison in compared(effects).items():
            effect = comparison.estimate
            sensitivity = None
            if effect.reliable and not log.randomized:
                sensitivity = effect.sensitivity(benchmark=bool(level == leader))  # two refits
            test = None if log.anytime else model.test(level)
            contrasts[str(level)] = LevelEffect(
                level=level,
                comparison=comparison,
                arms=log.each_judged(model.arms(level)),
                pvalue=test.pvalue if test and log.outcome.nunique() > 2 else None,
                test=test,
                quantiles=_quantile_effects(model, level, quantiles, log=log),
                subgroups=[
                    SubgroupEffects.of_level(model, level, by=column, log=log, n_tests=n_tests)
                    for column in by
                ],
                sensitivity=sensitivity,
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
        return f"mean {self.log.outcome_name}"

    @property
    def wholes(self) -> str:
        return "distributions"

    @cached_property
    def ratios(self) -> Ratios | None:
        """Each level's rate over the control's, if the outcome is yes or no."""
        if not self.log.yes_or_no:
            return None
        arms = {name: list(self.contrasts[name].arms.values()) for name in self.effects}
        return Ratios.of({name: (treated, control) for name, (treated, control) in arms.items()})

    def summary(self, with_details: bool = True) -> Summary:
        """A report has sections for the details: subgroups, quantiles and sensitivity."""
        blocks = self.overview()
        if self.ratios:
            blocks.append(self.ratios.table(self.log.action_name, self.log.named(self.control)))
        if with_details:
            blocks += self.subgroup_blocks()
            blocks += self.detailed[0].quantile_table(self.control)
            if bound := self.detailed[0].sensitivity:
                blocks.append(" ".join(bound.lines()))
        return wording.summarise(
            self.answer(),
            self.shown_estimates(),
            [*blocks, *self.omitted()],
            key_figures=self.key_figures(),
            basis=basis.adjusted(self.log),
        )

    def to_dict(self) -> dict[str, Any]:
        effects = [
            self.contrast_data(contrast)
            | contrast.details()
            | {"arm_balance": plain(shareable_balance(self.model, contrast.level, self.log))}
            | (self.ratios.to_dict(name) if self.ratios else {})
            for name, contrast in self.contrasts.items()
        ]
        return {"effects": effects} | self.run_data() | {"anytime": self.log.anytime}
