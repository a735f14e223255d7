"""Each level of a treatment against the control: the answer of `cme effect`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from cme import Estimate, OutcomeDistribution, TestResult, TreatmentEffect
from cme.designs.one_step.quantiles import quantile_table
from cme.inference.anytime import critical_value
from cme.results.display import rounded
from cme.results.estimate import LEVEL
from evaluation.report.answers.levels import (
    LevelContrast,
    LevelFindings,
    common_levels_of,
    sensitivity_of,
)
from evaluation.report.blocks import Section, Summary, Table
from evaluation.report.logs import LogColumns
from evaluation.report.parts.ratios import Ratios
from evaluation.report.parts.subgroups import level_subgroups
from evaluation.report.privacy.witness import shareable_span, witness_curve
from evaluation.report.text import basis, trust, wording
from evaluation.report.text.units import OutcomeUnits
from evaluation.report.text.verdicts import compared


@dataclass(frozen=True, kw_only=True)
class LevelEffect(LevelContrast):
    """One level of the treatment against the control.

    Attributes:
        test: The MMD test of the two outcome distributions. It holds for one look, so an anytime
            answer has none.
        probabilities: Where to compare the two distributions' quantiles.
    """

    model: TreatmentEffect
    log: LogColumns
    test: TestResult | None
    probabilities: Sequence[float]

    @cached_property
    def distributions(self) -> dict[Any, OutcomeDistribution]:
        """The level's and the control's. They take a regression, so they wait until asked for."""
        return self.model.distributions(self.level)

    @cached_property
    def quantiles(self) -> pd.DataFrame | None:
        """The frame of `_quantile_effects`, if any were asked for."""
        if not self.probabilities:
            return None
        return _quantile_effects(
            self.distributions, self.probabilities, average=self.effect, log=self.log
        )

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
        quantiles = [] if self.quantiles is None else self.quantiles
        return {"quantiles": quantiles, "test": self._test_data()}

    def quantile_table(self) -> list[Table]:
        """The quantiles of both arms and their differences, unless none is reliable."""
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
        treated, control = map(self.log.named, self.arms)
        caption = (
            f"{treated} against {control}: differences between the two distributions' quantiles, "
            "not effects on individuals."
        )
        doubtful = [row for row, reliable in enumerate(self.quantiles["reliable"]) if not reliable]
        header = ["Quantile", *map(str, self.arms), "Effect", "95% interval"]
        return [Table(header, rows, caption, doubtful)]


def _quantile_effects(
    distributions: Mapping[Any, OutcomeDistribution],
    quantiles: Sequence[float],
    *,
    average: Estimate,
    log: LogColumns,
) -> pd.DataFrame:
    """`TreatmentEffect.quantile_effects`, with no quantile that is a single row's outcome.

    Each quantile is blurred, and the effect and its interval move with them. A quantile with too
    few rows beyond it is NaN, and so is its effect. For repeated looks, the intervals widen as a
    mean's does.
    """
    treated, control = distributions.values()
    checks = average.diagnostics.merged(treated.diagnostics)
    table = quantile_table(
        treated, control, q=np.array(quantiles), level=1 - LEVEL, diagnostics=checks
    )
    for arm in ("treated", "control"):
        table[arm] = log.outcomes.blurred(table[arm])
    effect = table["treated"] - table["control"]
    widening = 1.0
    if log.anytime:
        n_rows = average.diagnostics.effective_sample_size
        widening = critical_value(1 - LEVEL, n_rows) / ndtri(1 - LEVEL / 2)
    for end in ("lower", "upper"):
        table[end] = effect + widening * (table[end] - table["effect"])
    reliable = table["reliable"] & effect.notna()
    return table.assign(effect=effect, reliable=reliable)


@dataclass(frozen=True, kw_only=True)
class EffectFindings(LevelFindings[TreatmentEffect, LevelEffect]):
    """The effects on an outcome's mean and distribution, adjusted for the context."""

    @classmethod
    def of(
        cls,
        model: TreatmentEffect,
        *,
        log: LogColumns,
        quantiles: Sequence[float],
        by: Sequence[pd.Series],
    ) -> EffectFindings:
        """From a fitted model. Each column of `by` labels the rows of some subgroups."""
        effects = {
            level: log.as_shown(model.effect(level)) for level in common_levels_of(model, log)
        }
        leader = wording.ranked(effects)[0]
        contrasts = {}
        for level, comparison in compared(effects).items():
            test = None if log.anytime else model.test(level)
            contrasts[str(level)] = LevelEffect(
                level=level,
                comparison=comparison,
                arms=log.each_as_shown(model.arms(level)),
                pvalue=test.pvalue if test and log.outcome.nunique() > 2 else None,
                test=test,
                model=model,
                log=log,
                probabilities=quantiles,
                subgroups=level_subgroups(
                    model, level, by=by, log=log, n_levels=len(effects), unit=log.scale.change
                ),
                sensitivity=sensitivity_of(effects[level], log, is_leader=level == leader),
            )
        return cls(log=log, model=model, contrasts=contrasts)

    @property
    def measure(self) -> str:
        return self.log.measure

    @property
    def scale(self) -> OutcomeUnits:
        return self.log.scale

    @property
    def tested(self) -> str:
        return "distributions"

    @cached_property
    def ratios(self) -> Ratios | None:
        """Each level's rate over the control's, if the outcome is yes or no."""
        if not self.log.yes_or_no:
            return None
        arms = {name: list(self.contrasts[name].arms.values()) for name in self.effects}
        return Ratios.of({name: (treated, control) for name, (treated, control) in arms.items()})

    def summary(self) -> Summary:
        leader = self.detailed[0]
        blocks = self.overview()
        if self.ratios:
            blocks += self.ratios.tables(self.log.action_name, self.log.named(self.control))
        details = [*self.subgroup_blocks(), *leader.quantile_table()]
        if leader.sensitivity:
            details.append(" ".join(leader.sensitivity.lines()))
        return trust.summarise(
            self.answer(),
            self.shown_estimates(),
            [*blocks, *self.omitted()],
            details=details,
            key_figures=self.key_figures(),
            json_answer=replace(self, log=self.log.in_own_units()).answer(),
            basis=basis.adjusted(self.log),
        )

    def sections(self) -> list[Section]:
        from evaluation.report.sections.effects import effect_sections

        return effect_sections(self)

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict()
        data["anytime"] = self.log.anytime
        if self.ratios:
            for name, effect in zip(self.contrasts, data["effects"], strict=True):
                effect.update(self.ratios.to_dict(name))
        return data
