"""Each level of a treatment against the control: what the answers on means and on times share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from cme import Estimate, Estimates
from cme.results.display import plain
from cme.results.estimate import LEVEL
from evaluation.report import headline, wording
from evaluation.report.blocks import Block, KeyFigure, Section, Table
from evaluation.report.headline import Arm, AveragedOver
from evaluation.report.logs import LogColumns
from evaluation.report.subgroups import SubgroupEffects
from evaluation.report.verdicts import UNCLEAR, Comparison

DETAILED = 3
"""How many levels get their details in a terminal or a page. JSON has them all."""


def averaged_over(log: LogColumns, estimand: str, level: Any, control: Any) -> AveragedOver | None:
    """Whom an effect is for. The overlap's rows count by degrees, and so have no total."""
    if estimand == "overlap":
        return None
    is_open = log.open_to(level, control)
    if estimand == "ate":
        return log.population(is_open, "to which both were open")
    own = level if estimand == "att" else control
    return log.population(is_open & np.asarray(log.action == own), f"that got {log.named(own)}")


def arm_rows(log: LogColumns, level: Any, other: Any) -> np.ndarray:
    """Marks the informative rows that got a level, where the `other` was open too."""
    return np.asarray(log.informative & (log.action == level) & log.open_to(level, other))


@dataclass(frozen=True, kw_only=True)
class LevelContrast:
    """One level against the control.

    Attributes:
        comparison: The difference in means, as one of the family of all levels.
        arms: The mean under the level, and then under the control.
        pvalue: Of a test of the two arms' whole distributions, if there is one.
        subgroups: For each column of --by.
    """

    level: Any
    comparison: Comparison
    arms: Estimates
    pvalue: float | None
    subgroups: Sequence[SubgroupEffects]

    @property
    def effect(self) -> Estimate:
        return self.comparison.estimate


C = TypeVar("C", bound=LevelContrast)


@dataclass(frozen=True, kw_only=True)
class LevelFindings(ABC, Generic[C]):
    """Every level against the control. `contrasts` is keyed by the levels' text, in their order."""

    log: LogColumns
    control: Any
    estimand: str
    contrasts: dict[str, C]

    @property
    @abstractmethod
    def measure(self) -> str:
        """What is compared, such as "mean spend"."""

    @property
    @abstractmethod
    def wholes(self) -> str:
        """What `LevelContrast.pvalue` compares, such as "distributions"."""

    @cached_property
    def effects(self) -> dict[str, Estimate]:
        """The effects from best to worst, the unreliable last."""
        effects = {name: contrast.effect for name, contrast in self.contrasts.items()}
        return {name: effects[name] for name in wording.ranked(effects)}

    @property
    def detailed(self) -> list[C]:
        """The best few levels."""
        return [self.contrasts[name] for name in list(self.effects)[:DETAILED]]

    def population(self, contrast: LevelContrast) -> AveragedOver | None:
        return averaged_over(self.log, self.estimand, contrast.level, self.control)

    def _sizes(self, contrast: LevelContrast) -> list[int]:
        """The rows of the level, and of the control."""
        pairs = (contrast.level, self.control), (self.control, contrast.level)
        return [int(arm_rows(self.log, *pair).sum()) for pair in pairs]

    def answer(self) -> str:
        """The opening sentences: what the best level does, and whether that is clear."""
        best, control = self.detailed[0], self.log.named(self.control)
        if not best.effect.reliable:
            return f"This log cannot say what {self.log.action_name} does, against {control}."
        whom = wording.AMONG[self.estimand]
        if not whom and not self.log.open_to(best.level, self.control).all():
            whom = ", where both were open,"
        lead = f"{wording.standing(best.effect)}: it " if len(self.contrasts) > 1 else ""
        text = (
            f"{self.log.named(best.level)} {lead}changes the {self.measure}{whom} by "
            f"{wording.with_interval(best.effect, best.comparison.interval)}. "
            + best.comparison.sentence(control)
        )
        differ = best.pvalue is not None and best.pvalue <= LEVEL / len(self.contrasts)
        if best.comparison.verdict == UNCLEAR and differ:
            text += f" But the two {self.wholes} differ ({wording.pvalue(best.pvalue or 0)})."
        return text

    def key_figures(self) -> list[KeyFigure]:
        best = self.detailed[0]
        target, baseline = (
            Arm(f"under {self.log.named(level)}", f"{size:,} {self.log.row_noun} got it")
            for level, size in zip((best.level, self.control), self._sizes(best), strict=True)
        )
        return headline.key_figures(
            best.comparison,
            measure=self.measure,
            baseline=baseline,
            target=target,
            population=self.population(best),
        )

    def overview(self) -> list[str | Table]:
        """A table of the levels. Where the key figures say it all, only the test is left."""
        best, *others = (self.contrasts[name] for name in self.effects)
        if others or not best.effect.reliable:
            return [self._table([best, *others])]
        direction = wording.direction(best.effect.greater_is_better)
        if best.pvalue is None:
            return [direction]
        verdict = "differ" if best.pvalue <= LEVEL else f"show {UNCLEAR}"
        return [f"{direction} The whole {self.wholes} {verdict} ({wording.pvalue(best.pvalue)})."]

    def _table(self, contrasts: Sequence[LevelContrast]) -> Table:
        rows = [
            [
                str(each.level),
                f"{self._sizes(each)[0]:,}",
                wording.number(each.arms[each.level]),
                wording.plus_minus(each.effect, each.comparison.interval),
                headline.lift_cell(each.comparison),
                wording.verdict(each.comparison),
                "" if each.pvalue is None else wording.pvalue(each.pvalue),
            ]
            for each in contrasts
        ]
        means = {wording.number(each.arms[self.control]) for each in contrasts}
        size = f"{np.sum(self.log.informative & (self.log.action == self.control)):,}"
        is_shared = self.estimand in ("ate", "atc") and self.log.allowed is None
        mean = (
            wording.number(contrasts[0].arms[self.control]) if is_shared or len(means) == 1 else ""
        )
        rows.append([f"{self.control} (control)", size, mean, "", "", "", ""])
        caption = (
            f"Effects on the {self.measure}, against {self.log.named(self.control)}. "
            f"{wording.direction(contrasts[0].effect.greater_is_better)} "
            + wording.intervals(len(contrasts), "effects")
        )
        if contrasts[0].pvalue is not None:
            caption += f" A small p says that the two whole {self.wholes} differ."
        header = [self.log.action_name, self.log.row_noun.capitalize(), "Mean", "Effect", "Lift"]
        doubtful = wording.doubtful(each.effect for each in contrasts)
        return wording.table([*header, "Verdict", "Test"], rows, caption, doubtful)

    def subgroup_blocks(self) -> list[str | Table]:
        return [
            block
            for each in self.detailed
            for column in each.subgroups
            for block in column.blocks()
        ]

    def omitted(self) -> list[str]:
        """A remark, if some levels get no details."""
        remark = f"The details are of the {DETAILED} leading levels. --json has them all."
        return [remark] if len(self.contrasts) > DETAILED else []

    def shown_estimates(self) -> dict[str, Estimate]:
        """The effects and the subgroups' effects that a summary shows, as warnings name them."""
        shown = {self.log.named(self.contrasts[name].level): e for name, e in self.effects.items()}
        for contrast in self.detailed:
            prefix = f"{self.log.named(contrast.level)} in " if len(self.contrasts) > 1 else ""
            for column in contrast.subgroups:
                shown |= column.named_estimates(prefix)
        return shown

    def effect_sections(self) -> list[Section]:
        """A plot of the levels, if there are several, and the leading ones by subgroup."""
        from evaluation.report import sections

        label, levels = f"effect on {self.measure}", list[Block]()
        if len(self.contrasts) > 1:
            family = {name: self.contrasts[name].comparison for name in self.effects}
            title = f"Each level against {self.log.named(self.control)}"
            levels = sections.comparisons(family, label, "", title=title)
        subgroups = [
            block
            for contrast in self.detailed
            for column in contrast.subgroups
            for block in [*column.blocks(), *column.figure(label)]
        ]
        return [Section("Effects", levels), Section("Subgroups", subgroups)]

    def contrast_data(self, contrast: LevelContrast) -> dict[str, Any]:
        arms = zip(contrast.arms.values(), self._sizes(contrast), strict=True)
        details = {
            "treatment": contrast.level,
            "control": self.control,
            "arms": [arm.to_dict() | {"rows": size} for arm, size in arms],
            "subgroups": [row for column in contrast.subgroups for row in column.rows_data()],
            "subgroup_tests": [column.test_data() for column in contrast.subgroups],
        }
        totals = headline.change_data(contrast.comparison, self.population(contrast))
        return contrast.comparison.to_dict() | totals | dict(plain(details))

    def run_data(self) -> dict[str, Any]:
        return {
            "control": plain(self.control),
            "estimand": self.estimand,
            "rows": len(self.log.outcome),
            "randomized": self.log.randomized,
        }
