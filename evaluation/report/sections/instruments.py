"""What follows the summary in the report of `cme effect` with an instrument or proxies."""

from __future__ import annotations

from functools import partial
from typing import Any

from cme.results.display import rounded
from evaluation import plots
from evaluation.report.answers.instrument_tables import is_bounded
from evaluation.report.answers.instruments import HiddenCauseFindings
from evaluation.report.blocks import Block, Figure, Section, Table
from evaluation.report.page import draw
from evaluation.report.sections import common

PROFILED = 12  # rows of the compliers' table, clearest differences first. JSON has them all


def instrument_sections(findings: HiddenCauseFindings) -> list[Section]:
    """The body of the report."""
    label = f"effect on {findings.log.measure}"
    curve = []
    if findings.curve:
        caption = "With a 95% band that holds at all the doses at once."
        curve.append(common.dose_response(findings.log, findings.curve, caption))
    return [
        Section("Side by side", [_by_method(findings, level, label) for level in findings.effects]),
        common.subgroups(findings.subgroups.values(), label=label),
        Section("Dose response", curve),
        Section("Who the compliers are", _profile(findings)),
    ]


def _by_method(findings: HiddenCauseFindings, level: Any, label: str) -> Figure:
    effects = findings.side_by_side(level)
    bounded = {name: effect for name, effect in effects.items() if is_bounded(effect)}
    plot = partial(plots.plot_estimates, bounded, reference=0, label=label)
    caption = "The bars are 95% intervals. The other methods are shown for comparison."
    if len(bounded) < len(effects):
        caption += " An unbounded interval is left out."
    title = f"The effect of {findings.subject(level)}, by method"
    return draw(plot, caption, rows=len(bounded), title=title, x_unit=findings.log.scale.change)


def _profile(findings: HiddenCauseFindings) -> list[Block]:
    """The context columns in which the compliers differ most clearly from the others."""
    compliers = findings.compliers
    if compliers is None or compliers.profile.empty:
        return []
    if not compliers.share.reliable:
        return ["They are not described, because the estimate is not reliable."]
    profile = findings.log.redactor.table(compliers.profile)
    if profile.empty:
        return []
    clearest = (profile.difference / profile.stderr).abs().nlargest(PROFILED).index
    rows = [
        [str(row.Index), *(rounded(value, row.stderr) for value in row[1:])]
        for row in profile.loc[clearest].itertuples()
    ]
    header = ["Column", "Compliers", "Others", "Difference", "Standard error"]
    caption = "Means among compliers and everyone else. The effect on the others may differ."
    return [Table(header, rows, caption)]
