"""What a rollout did, by difference in differences: the answer of `cme effect --unit --time`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cme import PanelEffect
from cme.data.columns import label_text
from evaluation.report.blocks import KeyFigure, Section, Summary, Table
from evaluation.report.logs import LogColumns
from evaluation.report.privacy.disclosure import (
    FEW,
    FEWEST_ROWS,
    OTHERS,
    is_few,
    left_out,
    parts_to_withhold,
    rounded_count,
    too_few_rows,
)
from evaluation.report.text import basis, headline, trust, wording
from evaluation.report.text.basis import Premises
from evaluation.report.text.headline import Arm, AveragedOver
from evaluation.report.text.verdicts import Comparison, compared

SHOWN_LAGS = 8
"""How many periods on each side of the start a terminal shows. The plot and JSON have them all."""


@dataclass(frozen=True)
class PanelFindings:
    """`lags` holds the event study, as one family, without the lags that few units have."""

    log: LogColumns
    model: PanelEffect
    lags: dict[int, Comparison]

    @classmethod
    def of(cls, model: PanelEffect, log: LogColumns) -> PanelFindings:
        study, sizes = model.event_study(), model.sizes_
        since_start = sizes.treated[sizes.index >= 0]
        if since_start.sum() < FEWEST_ROWS:
            raise too_few_rows("The effect on the treated", since_start.sum())
        # The overall effect is the mean of the later lags, so the others could give one away.
        rare = list(sizes.index[sizes.min(axis=1) < FEWEST_ROWS])
        withheld = {*rare, *parts_to_withhold(since_start.to_frame().T, also=rare)}
        kept = {lag: each for lag, each in study.items() if lag not in withheld}
        if len(kept) < len(study):
            what = f"{len(study) - len(kept)} of the event study's {len(study)} periods"
            warnings.warn(left_out(what), stacklevel=2)
        return cls(log, model, compared(kept))

    @property
    def comparison(self) -> Comparison:
        return Comparison.alone(self.model.effect_)

    @cached_property
    def _cohorts(self) -> pd.Series:
        """The units that start in each period, or never. Small cohorts are pooled."""
        starts = self.model.starts_.rename(index=label_text)
        cohorts = pd.concat([starts, pd.Series({"never": len(self.model.units_) - starts.sum()})])
        pooled = parts_to_withhold(cohorts.to_frame().T)
        cohorts[OTHERS] = cohorts[pooled].sum()
        return cohorts[cohorts > 0].drop(pooled)

    def _units(self, count: int) -> str:
        """A number of units. It is rounded if any cohorts are pooled, lest it tell them apart."""
        if is_few(count):
            return FEW
        return f"about {rounded_count(count):,}" if OTHERS in self._cohorts else f"{count:,}"

    @property
    def population(self) -> AveragedOver | None:
        """The treated unit-periods. Weighted ones have no size, since a weight is a unit's."""
        sizes = self.model.sizes_
        size = int(sizes.treated[sizes.index >= 0].sum())
        is_plain = self.log.weight is None
        return AveragedOver(size, f"the {size:,} treated unit-periods") if is_plain else None

    def key_figures(self) -> list[KeyFigure]:
        at_start = self.model.sizes_.loc[self.model.sizes_.index >= 0].max()
        treated, controls = map(self._units, at_start)
        return headline.key_figures(
            self.comparison,
            measure=self.log.measure,
            baseline=Arm("of the treated, had they gone without", f"from {controls} control units"),
            target=Arm("since their start", f"{treated} treated units"),
            population=self.population,
            scale=self.log.scale,
        )

    def answer(self) -> str:
        effect, name = self.model.effect_, self.log.action_name
        if not effect.reliable:
            return f"This panel cannot say what “{name}” does."
        verdict = self.comparison.sentence("going without")
        return (
            f"The treatment “{name}” changes the treated units' {self.log.measure} by "
            f"{wording.with_interval(effect, unit=self.log.scale.change)}. {verdict}"
        )

    def _effect_table(self) -> Table:
        effect = self.model.effect_
        units = self._units(round(effect.diagnostics.effective_sample_size))
        row = [wording.plus_minus(effect, unit=self.log.scale.change), str(effect.verdict), units]
        return Table(
            ["Difference in differences", "Effect", "Verdict", "Eff. units"],
            [["On the treated", *row]],
            f"The average over the treated units' periods since their start. {wording.INTERVALS} "
            + wording.direction(effect.greater_is_better),
            wording.doubtful([effect]),
        )

    def lag_tables(self) -> list[Table]:
        shown = {lag: each for lag, each in self.lags.items() if abs(lag) <= SHOWN_LAGS}
        rows = [
            [
                str(lag),
                wording.plus_minus(each.estimate, each.interval, unit=self.log.scale.change),
                self._units(self.model.sizes_.treated[lag]),
            ]
            for lag, each in shown.items()
        ]
        caption = (
            "Each is measured from period −1, so the earlier ones should be near 0. The 95% "
            "intervals hold all at once."
        )
        if len(shown) < len(self.lags):
            caption += f" --json has all {len(self.lags)} periods."
        doubtful = wording.doubtful(each.estimate for each in shown.values())
        header = ["Periods since the start", "Effect", "Treated units"]
        return [Table(header, rows, caption, doubtful)] if rows else []

    def summary(self) -> Summary:
        test = self.model.pretrend()
        effect = self.model.effect_
        direction = wording.preference(self.log.measure, effect.greater_is_better)
        blocks: list[str | Table] = [direction if effect.reliable else self._effect_table()]
        checks = [basis.SIZE] if self.log.context is None else [basis.OVERLAP, basis.SIZE]
        checks.append(basis.ATTRITION)
        if not np.isnan(test.pvalue):
            blocks.append(test.lines()[0])  # the rest is among the effect's notes
            checks.append(basis.EARLIER_TRENDS)
        return trust.summarise(
            self.answer(),
            {"the effect": effect},
            blocks,
            details=self.lag_tables(),
            key_figures=self.key_figures(),
            json_answer=replace(self, log=self.log.in_own_units()).answer(),
            basis=Premises(checks, self._assumptions()),
        )

    def sections(self) -> list[Section]:
        from evaluation.report.sections.panels import panel_sections

        return panel_sections(self)

    def start_table(self) -> Table:
        rows = [
            [name, FEW if is_few(count) else f"{count:,}"] for name, count in self._cohorts.items()
        ]
        never = self.model.controls == "never"
        caption = f"The controls are the units that were {'never' if never else 'not yet'} treated."
        return Table(["Start", "Units"], rows, caption)

    def _assumptions(self) -> list[str]:
        alike = "the" if self.log.context is None else "similar"
        groups = self.log.groups
        return [
            f"Parallel trends: without the treatment, the treated units would have moved as "
            f"{alike} untreated ones did. Earlier periods can refute this, but not prove it.",
            "No unit responded before its start, or to another's treatment.",
            "Units are independent. If the treatment went to whole regions, pass --groups."
            if groups is None
            else f"Units with different values of {groups.name} are independent.",
            "Whether a unit is seen in a period has nothing to do with how its outcome moves.",
        ]

    def _with_rounded_sizes(self, data: Any) -> Any:
        """An effective size is often the number of treated units, so it is rounded as that is."""
        if isinstance(data, list):
            return list(map(self._with_rounded_sizes, data))
        if not isinstance(data, dict):
            return data
        data = {key: self._with_rounded_sizes(value) for key, value in data.items()}
        size = data.get("effective_sample_size")
        if size is not None and (is_few(round(size)) or OTHERS in self._cohorts):
            data["effective_sample_size"] = rounded_count(round(size))
        return data

    def to_dict(self) -> dict[str, Any]:
        data = {
            "effects": [
                self.comparison.to_dict() | headline.change_data(self.comparison, self.population)
            ],
            "event_study": [{"lag": lag} | each.to_dict() for lag, each in self.lags.items()],
            "pretrend": self.model.pretrend().to_dict(),
            "controls": self.model.controls,
            "estimand": "att",
            "units": len(self.model.units_),
            "rows": len(self.log.outcome),
        }
        return dict(self._with_rounded_sizes(data))
