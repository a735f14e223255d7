"""An effect by subgroup, as far as it may be shared, with a test that the subgroups differ."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cme import (
    Estimate,
    Estimates,
    InstrumentalEffect,
    ProximalEffect,
    SurvivalEffect,
    TreatmentEffect,
)
from cme.designs.two_stage.estimator import FEWEST_SUBGROUP_ROWS
from cme.results.display import pvalue_text
from cme.results.estimate import LEVEL, EqualityTest
from evaluation.report.blocks import Table
from evaluation.report.logs import LogColumns
from evaluation.report.privacy.disclosure import FEWEST_ROWS, left_out, pooled_labels
from evaluation.report.text import wording
from evaluation.report.text.headline import lift_cell
from evaluation.report.text.units import PLAIN, Unit
from evaluation.report.text.verdicts import Comparison, compared


def equality(effects: Mapping[Any, Estimate]) -> EqualityTest | None:
    """The test that the effects are equal. None if too few are reliable, or for repeated looks."""
    with suppress(ValueError):
        return Estimates(effects).equality()
    return None


def shareable_subgroups(
    model: TreatmentEffect | SurvivalEffect, level: Any, *, by: pd.Series, log: LogColumns
) -> tuple[dict[Any, Estimate], pd.Series]:
    """A level's effect in each subgroup that has both it and the control, and each row's subgroup.

    Subgroups with few rows of either are pooled.
    """
    arms = [log.arm_rows(model.control_, other=level), log.arm_rows(level, other=model.control_)]
    labels = pooled_labels(by, arms)
    controls, treated = (labels[arm].value_counts() for arm in arms)
    effects = {
        name: log.as_shown(effect)
        for name, effect in model.subgroups(labels, treatment=level).items()
        if min(treated.get(name, 0), controls.get(name, 0)) >= FEWEST_ROWS
    }
    return effects, labels


@dataclass(frozen=True, kw_only=True)
class SubgroupEffects:
    """The effect of one `subject`, such as “coupon”, within each level of one `column`.

    Attributes:
        n_tests: How many such tables the answer has. Each test is held to its share of 5%.
        unit: Of the effects.
    """

    column: str
    subject: str
    groups: dict[Any, Comparison]
    test: EqualityTest | None
    n_tests: int
    unit: Unit

    @classmethod
    def of(
        cls, effects: Mapping[Any, Estimate], *, column: str, subject: str, n_tests: int, unit: Unit
    ) -> SubgroupEffects:
        return cls(
            column=column,
            subject=subject,
            groups=compared(effects),
            test=equality(effects),
            n_tests=n_tests,
            unit=unit,
        )

    @property
    def differs(self) -> bool:
        return self.test is not None and self.test.pvalue <= LEVEL / self.n_tests

    def finding(self) -> str:
        """Whether the subgroups differ, in a sentence or two."""
        opening = f"The effect of {self.subject}"
        if self.test is None:
            is_anytime = any(group.estimate.is_anytime for group in self.groups.values())
            why = "it would hold for one look only" if is_anytime else "too few are reliable"
            return f"{opening} by {self.column} has no test that the subgroups differ, since {why}."
        pvalue = pvalue_text(self.test.pvalue)
        if self.differs:
            return f"{opening} differs by {self.column} ({pvalue})."
        if self.test.pvalue <= LEVEL:
            pvalue += f", as one of {self.n_tests} tests may give by chance"
        return (
            f"{opening} shows no clear difference by {self.column} ({pvalue}). The gaps between "
            "these subgroups may be noise, even where their verdicts differ."
        )

    def blocks(self) -> list[str | Table]:
        """The finding, and a table."""
        rows = [
            [
                str(name),
                wording.plus_minus(group.estimate, group.interval, unit=self.unit),
                lift_cell(group),
                group.verdict,
                wording.effective_rows(group.estimate),
            ]
            for name, group in self.groups.items()
        ]
        header = [self.column, "Effect", "Lift", "Verdict", "Eff. rows"]
        caption = f"{wording.intervals(len(rows), 'subgroups')} {wording.EFFECTIVE_ROWS}"
        doubtful = wording.doubtful(group.estimate for group in self.groups.values())
        return [self.finding(), wording.table(header, rows, caption, doubtful)] if rows else []

    def named_estimates(self, prefix: str = "") -> dict[str, Estimate]:
        """The effects, as warnings name them."""
        return {
            f"{prefix}{self.column} “{name}”": group.estimate for name, group in self.groups.items()
        }

    def rows_data(self) -> list[dict[str, Any]]:
        return [group.to_dict() | {"by": self.column} for group in self.groups.values()]

    def test_data(self) -> dict[str, Any]:
        test = self.test.to_dict() if self.test else {"pvalue": None}
        return {"by": self.column, "differs": self.differs} | test


def level_subgroups(
    model: TreatmentEffect | SurvivalEffect,
    level: Any,
    *,
    by: Sequence[pd.Series],
    log: LogColumns,
    n_levels: int,
    unit: Unit = PLAIN,
) -> list[SubgroupEffects]:
    """One of `n_levels` levels against the control, within the labels of each column of `by`."""
    found = []
    for labels in by:
        effects, pooled = shareable_subgroups(model, level, by=labels, log=log)
        _note_pooling(labels, pooled)
        if len(effects) < pooled.nunique():
            what = f"subgroups by {labels.name!r} with too few rows in an arm"
            warnings.warn(left_out(what), stacklevel=3)
        found.append(
            SubgroupEffects.of(
                effects,
                column=str(labels.name),
                subject=log.named(level),
                n_tests=n_levels * len(by),
                unit=unit,
            )
        )
    return found


def _note_pooling(labels: pd.Series, pooled: pd.Series) -> None:
    if pooled.nunique() < labels.nunique():
        rule = f"so that none has under {FEWEST_ROWS} rows in an arm"
        warnings.warn(f"Some subgroups by {labels.name!r} are pooled, {rule}.", stacklevel=4)


def two_stage_subgroups(
    model: InstrumentalEffect | ProximalEffect,
    *,
    by: Sequence[pd.Series],
    log: LogColumns,
    instrument: pd.DataFrame | None,
) -> dict[str, SubgroupEffects]:
    """For an instrument or proxies. The key is the column's name and, among several, the level."""
    has_several = model.treatments_ is not None and len(model.treatments_) > 2
    levels = list(model.effects_) if has_several else [None]
    arms = [] if model.treatments_ is None else [log.action]
    if instrument is not None:
        arms += [column for _, column in instrument.items() if column.nunique() == 2]
    found = {}
    masks = [log.informative.to_numpy()]
    masks += [masks[0] & np.asarray(arm == each) for arm in arms for each in arm.unique()]
    for column in by:
        labels = pooled_labels(column, masks)
        _note_pooling(column, labels)
        kept = _large_enough(labels, arms=arms, log=log)
        for level in levels:
            title = f"{labels.name}, for {level}" if has_several else str(labels.name)
            found[title] = SubgroupEffects.of(
                log.each_as_shown(model.subgroups(labels, level, only=kept)),
                column=str(labels.name),
                subject=log.named(level) if has_several else log.action_name,
                n_tests=len(by) * len(levels),
                unit=log.scale.change,
            )
    return found


def _large_enough(by: pd.Series, *, arms: Sequence[pd.Series], log: LogColumns) -> list[Any]:
    """The labels that have enough rows for a fit, and enough at each level of each of the `arms`
    for it to be shared."""
    labels = by[log.informative]
    is_kept = labels.value_counts() >= FEWEST_SUBGROUP_ROWS
    for column in arms:
        fewest = pd.crosstab(labels, column[log.informative]).min(axis=1)
        is_kept &= fewest.reindex(is_kept.index) >= FEWEST_ROWS
    if is_kept.sum() < by.nunique():
        rule = f"under {FEWEST_SUBGROUP_ROWS} rows, or under {FEWEST_ROWS} in an arm"
        warnings.warn(f"Left out: the subgroups by {by.name!r} that have {rule}.", stacklevel=4)
    return list(is_kept.index[is_kept])
