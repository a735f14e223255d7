"""What follows the summary in the report of `cme effect --event`."""

from __future__ import annotations

from functools import partial

import numpy as np

from cme.results.survival import SurvivalCurves
from evaluation.plots import plot_survival
from evaluation.report.answers.survival import LevelSurvival, SurvivalFindings
from evaluation.report.blocks import Block, Figure, Section, Table
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.privacy.disclosure import FEW, FEWEST_ROWS, rounded_count
from evaluation.report.sections import common
from evaluation.report.sections.levels import arm_blocks, levels_and_subgroups
from evaluation.report.text import wording

AT_RISK_COLUMNS = 6


def survival_sections(findings: SurvivalFindings) -> list[Section]:
    """The body of the report. The numbers at risk stand under the curves for any event."""
    log, leader = findings.log, findings.detailed[0]
    curves: list[Block] = []
    for contrast in findings.detailed:
        figures = [_figure(each, log) for each in contrast.curves]
        curves += [*figures[:1], _at_risk_table(findings, contrast), *figures[1:]]
    result = [
        Section("Curves", curves),
        *levels_and_subgroups(findings),
        Section(common.ADJUSTMENT, arm_blocks(findings.model, leader.level, log)),
    ]
    if not log.randomized:
        subject = f"the difference in the risk of any event by {findings.horizon}"
        result.append(common.sensitivity(subject, leader.sensitivity))
    return result


def _figure(curves: SurvivalCurves, log: LogColumns) -> Figure:
    arms = {log.named(level): curve for level, curve in curves.arms.items()}
    named = SurvivalCurves(arms, at_risk=curves.at_risk.set_axis(list(arms)), cause=curves.cause)
    title = curves.title if log.context is None else f"{curves.title}, adjusted for the context"
    caption = (
        f"Straight lines join estimates that lie at least {FEWEST_ROWS} events apart. Each 95% "
        "band holds at all of them at once."
    )
    return draw(partial(plot_survival, named, time=log.outcome_name), caption, title=title)


def _at_risk_table(findings: SurvivalFindings, contrast: LevelSurvival) -> Table:
    times = np.linspace(0, findings.model.horizon or 0, AT_RISK_COLUMNS)
    at_risk = findings.model.at_risk(times)
    rows = []
    for level in contrast.arms:
        counts = map(rounded_count, at_risk.loc[level])
        rows.append([findings.log.named(level), *(FEW if n is None else f"{n:,}" for n in counts)])
    header = [f"At risk at {findings.log.outcome_name}", *map(wording.exact, times)]
    caption = "Rows that were still followed and free of events, unweighted, to the nearest ten."
    return Table(header, rows, caption)
