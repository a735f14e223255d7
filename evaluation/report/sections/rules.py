"""What follows the summary on the page of `cme learn`: where to cut the list, and calibration."""

from __future__ import annotations

from functools import partial

from evaluation.report.answers.rules import RuleFindings
from evaluation.report.blocks import Section
from evaluation.report.page import draw
from evaluation.report.targeting import plot_fifths, plot_ranking
from evaluation.report.text import wording


def rule_sections(findings: RuleFindings) -> list[Section]:
    """The body of the report. It reads the learner's held-out rows, and fits no other model."""
    log, sections = findings.log, []
    if findings.has_baseline and len(findings.given) > 1:
        sections.append(_list_section(findings))
    if log.time is not None:
        from evaluation.report.sections.periods import Stretches  # it loads every design

        sections.append(Stretches.of(log).section({}, subject="The gain"))
    return sections


def _list_section(findings: RuleFindings) -> Section:
    """On the list that `cme apply --scores` writes."""
    learner, outcome = findings.learner, findings.log.outcome_name
    net = ", net of cost" if findings.has_costs else ""
    ranking, unit = learner.ranking(), findings.scale.change
    caption = (
        f"Rows get their offer in the order of the rank that cme apply --scores writes, and the "
        f"rest get {findings.safe}. Measured on the held-out rows{net}."
    )
    if ranking.area.reliable:
        caption += (
            f" Over all shares, that order changes the mean by "
            f"{wording.with_interval(ranking.area, unit=unit)} against a random one."
        )
    curve = draw(
        partial(plot_ranking, ranking, label=findings.measure),
        caption,
        title="The gain from cutting the list at each share",
        y_unit=unit,
    )
    calibration = draw(
        partial(plot_fifths, learner.calibration(), label=f"effect on {outcome}"),
        f"What the offers were expected to add over {findings.safe}, and what the held-out rows "
        f"show{net}.",
        title="Expected and found gains, by fifths of the list",
        y_unit=unit,
    )
    return Section("Whom to treat first", [curve, calibration])
