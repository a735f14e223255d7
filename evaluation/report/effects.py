"""Each level of a treatment against the control: the answer of `cme effect`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from scipy.special import ndtri

from cme import Estimate, Estimates, Sensitivity, TestResult, TreatmentEffect
from cme.inference.anytime import critical_value
from cme.results.display import plain, rounded
from evaluation.report import wording
from evaluation.report.blocks import Summary, Table
from evaluation.report.disclosure import FEWEST_ROWS, left_out, too_few_rows
from evaluation.report.logs import LogColumns
from evaluation.report.ratios import Ratios
from evaluation.report.subgroups import subgroup_effects, subgroup_tables
from evaluation.report.verdicts import UNCLEAR, Comparison, compared
from evaluation.report.witness import shareable_span, witness_curve

DETAILED = 3
"""How many levels get quantiles and subgroups in a terminal or a page. JSON has them all."""


@dataclass(frozen=True, kw_only=True)
class LevelEffect:
    """One level of the treatment against the control.

    Attributes:
        comparison: The difference in mean outcome, as one of the family of all levels.
        arms: The mean outcome under the level, and then under the control.
        test: The MMD test of the two outcome distributions. It holds for one look, so an anytime
            answer has none.
        quantiles: The frame of `TreatmentEffect.quantile_effects`, if any were asked for.
        subgroups: The effect by column of --by, and then by that column's level.
        sensitivity: None where the effect is not reliable, or the log is an experiment.
    """

    level: Any
    comparison: Comparison
    arms: Estimates
    test: TestResult | None
    quantiles: pd.DataFrame | None
    subgroups: dict[str, dict[Any, Comparison]]
    sensitivity: Sensitivity | None

    @property
    def effect(self) -> Estimate:
        return self.comparison.estimate

    def _test_data(self) -> dict[str, Any] | None:
        if self.test is None:
            return None
        y, witness = witness_curve(self.test, span=shareable_span(self.test))
        return {
            "statistic": self.test.statistic,
            "pvalue": self.test.pvalue,
            "witness": {"outcome": y, "value": witness},
        }

    def to_dict(self) -> dict[str, Any]:
        treatment, control = self.arms
        details = {
            "treatment": treatment,
            "control": control,
            "arms": [arm.to_dict() for arm in self.arms.values()],
            "quantiles": [] if self.quantiles is None else self.quantiles,
            "test": self._test_data(),
            "subgroups": [
                group.to_dict() | {"by": by}
                for by, groups in self.subgroups.items()
                for group in groups.values()
            ],
            "sensitivity": self.sensitivity.to_dict() if self.sensitivity else None,
        }
        return self.comparison.to_dict() | dict(plain(details))

    def quantile_table(self, control: Any) -> list[Table]:
        if self.quantiles is None:
            return []
        precision = self.quantiles["stderr"].median()
        rows = []
        for row in self.quantiles.itertuples():
            if pd.isna(row.effect):
                rows.append([f"{100 * row.Index:g}%", "", "", "", "too few rows beyond"])
                continue
            numbers = (row.treated, row.control, row.effect, row.lower, row.upper)
            *cells, lower, upper = (rounded(value, precision) for value in numbers)
            interval = f"{lower} to {upper}" if row.reliable else wording.NOT_RELIABLE
            rows.append([f"{100 * row.Index:g}%", *cells, interval])
        table = Table(
            ["Quantile", str(self.level), str(control), "Effect", "95% interval"],
            rows,
            f"{self.level} against {control}: differences between the two distributions' "
            "quantiles, not effects on individuals.",
            [number for number, reliable in enumerate(self.quantiles["reliable"]) if not reliable],
        )
        return [table]


def _common_levels(model: TreatmentEffect, log: LogColumns) -> list[Any]:
    """The levels, other than the control, that have enough rows for their effect to be shared."""
    received = log.action[log.informative]
    rows = {level: int((received == level).sum()) for level in model.treatments_.tolist()}
    control_rows = rows.pop(model.control_)
    if control_rows < FEWEST_ROWS:
        raise too_few_rows(f"The control {model.control_!r}", control_rows)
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
    return table.assign(effect=effect, reliable=table["reliable"] & effect.notna())


@dataclass(frozen=True)
class EffectFindings:
    """Every level against the control. `contrasts` is keyed by the levels' text, in their order."""

    log: LogColumns
    model: TreatmentEffect
    contrasts: dict[str, LevelEffect]

    @classmethod
    def of(
        cls,
        model: TreatmentEffect,
        log: LogColumns,
        quantiles: Sequence[float],
        by: Sequence[pd.Series],
    ) -> EffectFindings:
        """From a fitted model. Each column of `by` labels the rows of some subgroups."""
        effects = {level: log.judged(model.effect(level)) for level in _common_levels(model, log)}
        leader = wording.ranked(effects)[0]
        contrasts = {}
        for level, comparison in compared(effects).items():
            effect = comparison.estimate
            sensitivity = None
            if effect.diagnostics.reliable and not log.randomized:
                sensitivity = effect.sensitivity(benchmark=bool(level == leader))  # two refits
            contrasts[str(level)] = LevelEffect(
                level=level,
                comparison=comparison,
                arms=log.each_judged(model.arms(level)),
                test=None if log.anytime else model.test(level),
                quantiles=_quantile_effects(model, level, quantiles, log=log),
                subgroups={
                    str(column.name): compared(subgroup_effects(model, level, column, log))
                    for column in by
                },
                sensitivity=sensitivity,
            )
        return cls(log, model, contrasts)

    @property
    def effects(self) -> dict[str, Estimate]:
        """The effects from best to worst, the unreliable last."""
        effects = {name: contrast.effect for name, contrast in self.contrasts.items()}
        return {name: effects[name] for name in wording.ranked(effects)}

    @property
    def detailed(self) -> list[LevelEffect]:
        """The best few levels."""
        return [self.contrasts[name] for name in list(self.effects)[:DETAILED]]

    @cached_property
    def ratios(self) -> Ratios | None:
        """Each level's rate over the control's, if the outcome is yes or no."""
        if not self.log.yes_or_no:
            return None
        arms = {name: list(self.contrasts[name].arms.values()) for name in self.effects}
        return Ratios.of({name: (treated, control) for name, (treated, control) in arms.items()})

    def answer(self) -> str:
        """The opening sentences: what the best level does, and whether that is clear."""
        best = self.detailed[0]
        control = self.log.named(self.model.control_)
        if not best.effect.diagnostics.reliable:
            return f"This log cannot say what {self.log.action_name} does, against {control}."
        whom = wording.AMONG[self.model.estimand]
        lead = f"{wording.standing(best.effect)}: it " if len(self.contrasts) > 1 else ""
        text = (
            f"{self.log.named(best.level)} {lead}changes the mean {self.log.outcome_name}{whom} by "
            f"{wording.with_interval(best.effect, best.comparison.interval)}. "
            + best.comparison.sentence(control)
        )
        threshold = 0.05 / len(self.contrasts)  # Bonferroni
        if best.comparison.verdict == UNCLEAR and best.test and best.test.pvalue <= threshold:
            text += f" But the two distributions differ ({wording.pvalue(best.test.pvalue)})."
        return text

    def _effect_table(self) -> Table:
        rows = []
        for name, effect in self.effects.items():
            comparison, test = self.contrasts[name].comparison, self.contrasts[name].test
            rows.append(
                [
                    name,
                    wording.plus_minus(effect, comparison.interval),
                    wording.verdict(comparison),
                    *([wording.pvalue(test.pvalue)] if test else []),
                    wording.effective_rows(effect),
                ]
            )
        test_header, of_test = (
            ["MMD test"],
            "A small p says that the two outcome distributions differ. ",
        )
        if self.log.anytime:
            test_header, of_test = [], ""
        return Table(
            [self.log.action_name, "Effect", "Verdict", *test_header, "Eff. rows"],
            rows,
            f"Effects on the mean {self.log.outcome_name}, against "
            f"{self.log.named(self.model.control_)}. {wording.intervals(len(rows), 'effects')} "
            f"{of_test}{wording.EFFECTIVE_ROWS}",
            wording.doubtful(self.effects.values()),
        )

    def _shown_estimates(self) -> dict[str, Estimate]:
        """The effects and the subgroups' effects that a summary shows, as warnings name them."""
        shown = self.effects
        for contrast in self.detailed:
            prefix = f"{self.log.named(contrast.level)} in " if len(self.contrasts) > 1 else ""
            for column, subgroups in contrast.subgroups.items():
                for name, subgroup in subgroups.items():
                    shown[f"{prefix}{column} “{name}”"] = subgroup.estimate
        return shown

    def summary(self, sensitivity: bool = True) -> Summary:
        """A report leaves out the `sensitivity` bound here, since it has a section for it."""
        control = self.model.control_
        blocks: list[str | Table] = [self._effect_table()]
        if self.ratios:
            blocks.append(self.ratios.table(self.log.action_name, against=self.log.named(control)))
        details = [
            table
            for contrast in self.detailed
            for table in contrast.quantile_table(control)
            + subgroup_tables(contrast.level, contrast.subgroups)
        ]
        blocks += details
        if details and len(self.contrasts) > DETAILED:
            blocks.append(f"Those are the {DETAILED} leading levels. --json has them all.")
        if sensitivity and (bound := self.detailed[0].sensitivity):
            blocks.append(" ".join(bound.lines()))
        return wording.summarise(self.answer(), self._shown_estimates(), blocks)

    def to_dict(self) -> dict[str, Any]:
        return {
            "effects": [
                contrast.to_dict() | (self.ratios.to_dict(name) if self.ratios else {})
                for name, contrast in self.contrasts.items()
            ],
            "control": plain(self.model.control_),
            "estimand": self.model.estimand,
            "rows": len(self.log.outcome),
            "randomized": self.log.randomized,
            "anytime": self.log.anytime,
        }
