"""What follows the summary in the report of `cme effect --unit --time`."""

from __future__ import annotations

from functools import partial

from cme.results.events import EventStudy
from evaluation.plots import plot_event_study
from evaluation.report.answers.panels import PanelFindings
from evaluation.report.blocks import Block, Section
from evaluation.report.page import draw


def panel_sections(findings: PanelFindings) -> list[Section]:
    """The body of the report."""
    figures: list[Block] = []
    if findings.lags:
        study = EventStudy({lag: each.estimate for lag, each in findings.lags.items()})
        plot = partial(plot_event_study, study, label=f"effect on {findings.log.outcome_name}")
        caption = (
            "Left of the dashed line the treatment had not started, and the points should lie "
            "near 0. The square is the period from which changes are measured. The 95% bars "
            "hold all at once. Each point averages over the units that were seen so long."
        )
        figures.append(
            draw(
                plot,
                caption,
                title="The effect by the time since the start",
                y_unit=findings.log.scale.change,
            )
        )
    return [
        Section("Event study", [*figures, *findings.lag_tables()]),
        Section("When the units started", [findings.start_table()]),
    ]
