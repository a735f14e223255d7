"""The parts of a page that all designs with a treatment of levels share."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cme import SurvivalEffect, TreatmentEffect
from evaluation import plots
from evaluation.report.answers.levels import LevelFindings
from evaluation.report.blocks import Block, Section
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.parts.balance import balance_table, shareable_balance
from evaluation.report.sections import common

BEYOND_CHANCE = 3  # standard errors


def levels_and_subgroups(findings: LevelFindings[Any, Any]) -> list[Section]:
    """A plot of the levels, if there are several, and the leading ones by subgroup."""
    label = f"effect on {findings.measure}"
    levels: list[Block] = []
    if len(findings.contrasts) > 1:
        family = {name: findings.contrasts[name].comparison for name in findings.effects}
        title = f"Each level against {findings.log.named(findings.control)}"
        levels = common.comparisons(family, title=title, label=label, unit=findings.scale.change)
    columns = [column for contrast in findings.detailed for column in contrast.subgroups]
    return [Section("Effects", levels), common.subgroups(columns, label=label)]


def arm_blocks(model: TreatmentEffect | SurvivalEffect, level: Any, log: LogColumns) -> list[Block]:
    """The balance of a level and the control, as a plot and a table, and their propensities."""
    table = shareable_balance(model, level, log)
    if table.empty:
        return []
    table = table.rename(index=partial(_spaced, columns=log.context.columns))
    control = model.control_
    names = {arm: log.named(arm) for arm in (level, control)}
    title = f"How {names[level]} and {names[control]} differ in the context"
    drawn = table.dropna(subset="smd_before")
    blocks: list[Block] = [] if drawn.empty else [common.balance_figure(drawn, title)]

    treated = log.arm_rows(level, other=control)
    controls = log.arm_rows(control, other=level)
    scores = model.propensities(level)
    scores = scores[(treated | controls)[scores.index]]
    if log.propensity is None and not _tell_arms_apart(scores, level):
        blocks.append(
            "The propensity scores are not drawn: as in an experiment, they show no clear link "
            f"with who got {names[level]}."
        )
    elif scores["propensity"].round(2).nunique() > 1:
        scores = scores.sort_values("arm", key=lambda arms: arms != level)
        label = f"chance of {names[level]}, given the context"
        plot = partial(
            plots.plot_propensities, scores.assign(arm=scores["arm"].map(names)), label=label
        )
        caption = "Where only one arm has rows, the two cannot be compared."
        blocks.append(draw(plot, caption, title="Propensity scores, by arm"))
    headings = [
        f"{names[level]} ({log.counted(treated)})",
        f"{names[control]} ({log.counted(controls)})",
    ]
    return [*blocks, balance_table(table, headings)]


def _tell_arms_apart(scores: pd.DataFrame, level: Any) -> bool:
    """Whether held-out propensity scores are correlated with the arm, beyond chance.

    If not, their spread is the noise of the fit, which a histogram would show as a pattern.
    """
    propensity = scores["propensity"]
    if np.ptp(propensity) == 0:
        return False
    correlation = propensity.corr(scores["arm"] == level)
    return bool(correlation * np.sqrt(len(scores)) > BEYOND_CHANCE)


def _spaced(feature: Any, *, columns: pd.Index) -> Any:
    """A level's row in a table of balance, with `size=>50` as `size = >50`."""
    for name in columns:
        if feature not in columns and str(feature).startswith(f"{name}="):
            return f"{name} = {feature.removeprefix(f'{name}=')}"
    return feature
