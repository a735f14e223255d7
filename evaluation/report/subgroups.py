"""An effect by subgroup, as far as it may be shared, with a test that the subgroups differ."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cme import Estimate, Estimates, SurvivalEffect, TreatmentEffect
from cme.results.estimate import LEVEL, EqualityTest
from evaluation.report import wording
from evaluation.report.blocks import Block, Table
from evaluation.report.disclosure import FEWEST_ROWS, left_out
from evaluation.report.headline import lift_cell
from evaluation.report.logs import LogColumns
from evaluation.report.verdicts import Comparison, compared


def equality(effects: Mapping[Any, Estimate]) -> EqualityTest | None:
    """The test that the effects are equal. None if too few are reliable, or for repeated looks."""
    with suppress(ValueError):
        return Estimates(effects).equality()
    return None


def shareable_subgroups(
    model: TreatmentEffect | SurvivalEffect, level: Any, by: pd.Series, log: LogColumns
) -> dict[Any, Estimate]:
    """A level's effect in each subgroup that has enough rows of both it and the control."""
    usable = log.informative & log.open_to(level, model.control_)
    treated = by[usable & (log.action == level)].value_counts()
    controls = by[usable & (log.action == model.control_)].value_counts()
    return {
        name: log.judged(effect)
        for name, effect in model.subgroups(by, treatment=level).items()
        if min(treated.get(name, 0), controls.get(name, 0)) >= FEWEST_ROWS
    }


@dataclass(frozen=True, kw_only=True)
class SubgroupEffects:
    """The effect of one `subject`, such as “coupon”, within each level of one `column`.

    Attributes:
        n_tests: How many such tables the answer has. Each test is held to its share of 5%.
    """

    column: str
    subject: str
    groups: dict[Any, Comparison]
    test: EqualityTest | None
    n_tests: int

    @classmethod
    def of(
        cls, effects: Mapping[Any, Estimate], *, column: str, subject: str, n_tests: int
    ) -> SubgroupEffects:
        return cls(
            column=column,
            subject=subject,
            groups=compared(effects),
            test=equality(effects),
            n_tests=n_tests,
        )

    @classmethod
    def of_level(
        cls,
        model: TreatmentEffect | SurvivalEffect,
        level: Any,
        *,
        by: pd.Series,
        log: LogColumns,
        n_tests: int,
    ) -> SubgroupEffects:
        effects = shareable_subgroups(model, level, by, log)
        if len(effects) < by.nunique():
            what = f"the subgroups by {by.name!r} that have so few in either arm"
            warnings.warn(left_out(what), stacklevel=3)
        return cls.of(effects, column=str(by.name), subject=log.named(level), n_tests=n_tests)

    @property
    def differs(self) -> bool:
        return self.test is not None and self.test.pvalue <= LEVEL / self.n_tests

    def finding(self) -> str:
        """Whether the subgroups differ, in a sentence or two."""
        opening = f"The effect of {self.subject}"
        if self.test is None:
            return f"{opening} by {self.column}, with no test that the subgroups differ:"
        pvalue = wording.pvalue(self.test.pvalue)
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
                wording.plus_minus(group.estimate, group.interval),
                lift_cell(group),
                wording.verdict(group),
                wording.effective_rows(group.estimate),
            ]
            for name, group in self.groups.items()
        ]
        header = [self.column, "Effect", "Lift", "Verdict", "Eff. rows"]
        caption = f"{wording.intervals(len(rows), 'subgroups')} {wording.EFFECTIVE_ROWS}"
        doubtful = wording.doubtful(group.estimate for group in self.groups.values())
        return [self.finding(), wording.table(header, rows, caption, doubtful)] if rows else []

    def figure(self, label: str) -> list[Block]:
        from evaluation.report import sections

        title = f"The effect of {self.subject}, by {self.column}"
        return sections.comparisons(self.groups, label, "", title=title) if self.groups else []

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
