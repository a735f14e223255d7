"""A level's effects by subgroup, as far as they may be shared."""

from __future__ import annotations

import warnings
from typing import Any

import pandas as pd

from cme import Estimate, SurvivalEffect, TreatmentEffect
from evaluation.report import wording
from evaluation.report.blocks import Table
from evaluation.report.disclosure import FEWEST_ROWS, left_out
from evaluation.report.logs import LogColumns
from evaluation.report.verdicts import Comparison


def subgroup_effects(
    model: TreatmentEffect | SurvivalEffect, level: Any, by: pd.Series, log: LogColumns
) -> dict[Any, Estimate]:
    """A level's effect in each subgroup that has enough rows of both it and the control."""
    effects = log.each_judged(model.subgroups(by, treatment=level))
    treated = by[log.informative & (log.action == level)].value_counts()
    controls = by[log.informative & (log.action == model.control_)].value_counts()
    kept = {
        name: effect
        for name, effect in effects.items()
        if min(treated.get(name, 0), controls.get(name, 0)) >= FEWEST_ROWS
    }
    if len(kept) < len(effects):
        what = f"the subgroups by {by.name!r} that have so few in either arm"
        warnings.warn(left_out(what), stacklevel=3)
    return kept


def subgroup_tables(level: Any, subgroups: dict[str, dict[Any, Comparison]]) -> list[Table]:
    """A table for each column of --by."""
    return [
        Table(
            [by, f"Effect of {level}", "Verdict", "Eff. rows"],
            [
                [
                    str(name),
                    wording.plus_minus(group.estimate, group.interval),
                    wording.verdict(group),
                    wording.effective_rows(group.estimate),
                ]
                for name, group in groups.items()
            ],
            wording.intervals(len(groups), "subgroups"),
            wording.doubtful(group.estimate for group in groups.values()),
        )
        for by, groups in subgroups.items()
        if groups
    ]
