"""Each level of a treatment against the control: what the answers on means and on times share."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from cme import Estimate, Estimates, Sensitivity, SurvivalEffect, TreatmentEffect
from cme.results.display import plain, pvalue_text
from cme.results.estimate import LEVEL
from evaluation.report.blocks import KeyFigure, Table
from evaluation.report.logs import LogColumns
from evaluation.report.parts.balance import shareable_balance
from evaluation.report.parts.subgroups import SubgroupEffects
from evaluation.report.privacy.disclosure import FEWEST_ROWS, common_levels, left_out, too_few_rows
from evaluation.report.privacy.sparse_cells import withhold_sparse_cells
from evaluation.report.text import headline, wording
from evaluation.report.text.headline import Arm, AveragedOver
from evaluation.report.text.units import AMOUNT, OutcomeUnits
from evaluation.report.text.verdicts import UNCLEAR, Comparison
from evaluation.report.text.wording import LEADING

AMONG = {
    "ate": "",
    "att": ", among those who got it,",
    "atc": ", among the controls,",
    "overlap": ", among those who could have had either,",
}
"""By estimand: whom an effect is averaged over, as a clause of a sentence."""


def averaged_over(
    log: LogColumns, estimand: str, *, level: Any, control: Any
) -> AveragedOver | None:
    """Whom an effect is for. The overlap's rows count by degrees, and so have no total."""
    if estimand == "overlap":
        return None
    is_open = log.open_to(level, control)
    if estimand == "ate":
        return log.population(is_open, "to which both were open")
    own = level if estimand == "att" else control
    return log.population(is_open & np.asarray(log.action == own), f"that got {log.named(own)}")


def sensitivity_of(effect: Estimate, log: LogColumns, *, is_leader: bool) -> Sensitivity | None:
    """Only the leading level is measured against recorded confounders, which takes two refits."""
    if log.randomized or not effect.reliable:
        return None
    return effect.sensitivity(benchmark=is_leader)


def withhold_sparse_arm_cells(model: TreatmentEffect | SurvivalEffect, log: LogColumns) -> None:
    """`withhold_sparse_cells`, where the arms are a treatment's common levels."""
    levels = common_levels(log.action[log.informative])
    arms = [np.asarray(log.action == level) for level in levels]
    withhold_sparse_cells(log, model.outcomes_.first.log, arms)


def common_levels_of(model: TreatmentEffect, log: LogColumns) -> list[Any]:
    """The levels, other than the control, that have enough rows for their effect to be shared."""
    control = model.control_
    if (control_rows := log.arm_rows(control, control).sum()) < FEWEST_ROWS:
        advice = "Name another with --control, or merge levels."
        raise too_few_rows(f"The control {control!r}", control_rows, advice=advice)
    rows = {
        level: min(log.arm_rows(level, control).sum(), log.arm_rows(control, level).sum())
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


@dataclass(frozen=True, kw_only=True)
class LevelContrast(ABC):
    """One level against the control.

    Attributes:
        comparison: The difference in means, as one of the family of all levels.
        arms: The mean under the level, and then under the control.
        pvalue: Of a test of the two arms' whole distributions, if there is one.
        subgroups: For each column of --by.
        sensitivity: To a hidden confounder. None for an experiment, or an unreliable estimate.
    """

    level: Any
    comparison: Comparison
    arms: Estimates
    pvalue: float | None
    subgroups: Sequence[SubgroupEffects]
    sensitivity: Sensitivity | None

    @property
    def effect(self) -> Estimate:
        return self.comparison.estimate

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """The part of its JSON that only this design has."""


Model = TypeVar("Model", TreatmentEffect, SurvivalEffect)
Contrast = TypeVar("Contrast", bound=LevelContrast)


@dataclass(frozen=True, kw_only=True)
class LevelFindings(ABC, Generic[Model, Contrast]):
    """Every level against the control. `contrasts` is keyed by the levels' text, in their order."""

    log: LogColumns
    model: Model
    contrasts: dict[str, Contrast]

    @property
    def control(self) -> Any:
        return self.model.control_

    @property
    def estimand(self) -> str:
        return self.model.estimand

    @property
    @abstractmethod
    def measure(self) -> str:
        """What is compared, such as "mean spend"."""

    @property
    def scale(self) -> OutcomeUnits:
        """How the `measure` is written."""
        return AMOUNT

    @property
    @abstractmethod
    def tested(self) -> str:
        """What `LevelContrast.pvalue` compares, such as "distributions"."""

    @cached_property
    def effects(self) -> dict[str, Estimate]:
        """The effects from best to worst, the unreliable last."""
        effects = {name: contrast.effect for name, contrast in self.contrasts.items()}
        return {name: effects[name] for name in wording.ranked(effects)}

    @property
    def detailed(self) -> list[Contrast]:
        """The best few levels."""
        return [self.contrasts[name] for name in list(self.effects)[:LEADING]]

    def population(self, contrast: LevelContrast) -> AveragedOver | None:
        return averaged_over(self.log, self.estimand, level=contrast.level, control=self.control)

    def _sizes(self, contrast: LevelContrast) -> list[int]:
        """The rows of the level, and of the control."""
        treated = self.log.arm_rows(contrast.level, other=self.control)
        controls = self.log.arm_rows(self.control, other=contrast.level)
        return [int(treated.sum()), int(controls.sum())]

    def answer(self) -> str:
        """The opening sentences: what the best level does, and whether that is clear."""
        best, control = self.detailed[0], self.log.named(self.control)
        if not best.effect.reliable:
            subject = self.log.named(best.level)
            if len(self.contrasts) > 1:
                subject = f"any level of {self.log.action_name}"
            return f"This log cannot say what {subject} does, against {control}."
        whom = AMONG[self.estimand]
        if not whom and not self.log.open_to(best.level, self.control).all():
            whom = ", where both were open,"
        lead = f"{wording.standing(best.effect)}: it " if len(self.contrasts) > 1 else ""
        size = wording.with_interval(best.effect, best.comparison.interval, unit=self.scale.change)
        text = (
            f"{self.log.named(best.level)} {lead}changes the {self.measure}{whom} by {size}. "
            + best.comparison.sentence(control)
        )
        differ = best.pvalue is not None and best.pvalue <= LEVEL / len(self.contrasts)
        if best.comparison.verdict == UNCLEAR and differ:
            text += f" But the two {self.tested} differ ({pvalue_text(best.pvalue or 0)})."
        return text + self._close_second()

    def _close_second(self) -> str:
        """A sentence, if the best level cannot be told from the next. Levels that each have a
        population of their own are not compared."""
        best, *others = self.detailed
        if not (others and others[0].effect.reliable and self._share_a_population):
            return ""
        if (best.effect - others[0].effect).verdict == "better":
            return ""
        return f" It is not clearly ahead of {self.log.named(others[0].level)}."

    @property
    def _share_a_population(self) -> bool:
        """Whether every level's effect is averaged over the same rows."""
        return self.estimand in ("ate", "atc") and self.log.allowed is None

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
            scale=self.scale,
        )

    def overview(self) -> list[str | Table]:
        """A table of the levels. Where the key figures say it all, only the test is left."""
        best, *others = (self.contrasts[name] for name in self.effects)
        if others or not best.effect.reliable:
            return [self._table([best, *others])]
        direction = wording.preference(self.measure, best.effect.greater_is_better)
        if best.pvalue is None:
            return [direction]
        verdict = "differ" if best.pvalue <= LEVEL else f"show {UNCLEAR}"
        return [f"{direction} The whole {self.tested} {verdict} ({pvalue_text(best.pvalue)})."]

    def _table(self, contrasts: Sequence[LevelContrast]) -> Table:
        rows = [
            [
                str(each.level),
                f"{self._sizes(each)[0]:,}",
                wording.number(each.arms[each.level], unit=self.scale.mean),
                wording.plus_minus(each.effect, each.comparison.interval, unit=self.scale.change),
                headline.lift_cell(each.comparison),
                each.comparison.verdict,
                "" if each.pvalue is None else pvalue_text(each.pvalue),
            ]
            for each in contrasts
        ]
        means = [
            wording.number(each.arms[self.control], unit=self.scale.mean) for each in contrasts
        ]
        size = f"{np.sum(self.log.informative & (self.log.action == self.control)):,}"
        has_one_mean = self._share_a_population or len(set(means)) == 1
        mean = means[0] if has_one_mean else ""
        rows.append([f"{self.control} (control)", size, mean, "", "", "", ""])
        caption = (
            f"Effects on the {self.measure}, against {self.log.named(self.control)}. "
            f"{wording.direction(contrasts[0].effect.greater_is_better)} "
            + wording.intervals(len(contrasts), "effects")
        )
        if contrasts[0].pvalue is not None:
            caption += f" A small p says that the whole {self.tested} differ, in any way."
        header: list[str] = [self.log.action_name, self.log.row_noun.capitalize()]
        header += ["Mean", "Effect", "Lift", "Verdict", self.tested.capitalize()]
        doubtful = wording.doubtful(each.effect for each in contrasts)
        return wording.table(header, rows, caption, doubtful)

    def subgroup_blocks(self) -> list[str | Table]:
        return [
            block
            for each in self.detailed
            for column in each.subgroups
            for block in column.blocks()
        ]

    def omitted(self) -> list[str]:
        """A remark, if some levels get no details."""
        remark = f"The details are of the {LEADING} leading levels. --json has them all."
        return [remark] if len(self.contrasts) > LEADING else []

    def shown_estimates(self) -> dict[str, Estimate]:
        """The effects and the subgroups' effects that a summary shows, as warnings name them."""
        shown = {self.log.named(self.contrasts[name].level): e for name, e in self.effects.items()}
        for contrast in self.detailed:
            prefix = f"{self.log.named(contrast.level)} in " if len(self.contrasts) > 1 else ""
            for column in contrast.subgroups:
                shown |= column.named_estimates(prefix)
        return shown

    def _contrast_data(self, contrast: LevelContrast) -> dict[str, Any]:
        arms = zip(contrast.arms.values(), self._sizes(contrast), strict=True)
        return {
            **contrast.comparison.to_dict(),
            **headline.change_data(contrast.comparison, self.population(contrast)),
            "treatment": contrast.level,
            "control": self.control,
            "arms": [arm.to_dict() | {"rows": size} for arm, size in arms],
            "subgroups": [row for column in contrast.subgroups for row in column.rows_data()],
            "subgroup_tests": [column.test_data() for column in contrast.subgroups],
            **contrast.details(),
            "sensitivity": contrast.sensitivity.to_dict() if contrast.sensitivity else None,
            "arm_balance": shareable_balance(self.model, contrast.level, self.log),
        }

    def to_dict(self) -> dict[str, Any]:
        data = {
            "effects": [self._contrast_data(contrast) for contrast in self.contrasts.values()],
            "control": self.control,
            "estimand": self.estimand,
            "rows": len(self.log.outcome),
            "randomized": self.log.randomized,
        }
        return dict(plain(data))
