"""What follows the summary in a report on several outcomes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from cme import Estimates, TreatmentEffect
from cme.results.display import pvalue_text
from cme.results.estimate import LEVEL
from evaluation import plots
from evaluation.report.answers.cards import SHOWN, ComparisonCard
from evaluation.report.answers.scorecards import ScorecardFindings
from evaluation.report.blocks import Block, Figure, Section
from evaluation.report.page import draw
from evaluation.report.sections import common
from evaluation.report.sections.levels import arm_blocks
from evaluation.report.text import wording
from evaluation.report.text.headline import Lift
from evaluation.report.text.units import PLAIN, POINTS, RATE

CURVE_POINTS = 4  # fewer numbered outcomes are no curve
_NUMBERED = re.compile(r"(\D*)(\d+(?:\.\d+)?)(\D*)")


def scorecard_sections(findings: ScorecardFindings) -> list[Section]:
    """The changes and, for a treatment's leading level, the joint distribution and the balance."""
    changes = Section("The changes", _card_blocks(findings))
    if findings.model is None:
        return [changes]
    level = findings.leading[0].subject.key
    return [
        changes,
        Section("All the outcomes together", _joint(findings, findings.model)),
        Section(common.ADJUSTMENT, arm_blocks(findings.model, level, findings.log)),
    ]


def _card_blocks(findings: ScorecardFindings) -> list[Block]:
    """For each leading card: a plot of its changes and, if the summary was cut, its whole table."""
    outcomes = findings.log.metrics
    assert outcomes is not None
    figures: list[Block] = []
    tables: list[Block] = []
    for card in findings.leading:
        title = f"{card.subject.target.name} against {card.subject.baseline.name}"
        names = [name for name in card.metrics if name in outcomes]
        if (places := _places_on_a_curve(names)) is not None:
            figures.append(_curve(card, places, title=title))
        else:
            figures += _changes(card, outcomes, title=title)
        if len(card.metrics) > SHOWN:
            whole = card.table(list(card.metrics), caption=findings.caption)
            tables.append(replace(whole, folded=f"All {len(card.metrics)} outcomes: {title}"))
    return [*figures, *tables]


def _places_on_a_curve(names: Sequence[str]) -> pd.Series | None:
    """The numbers in names that differ in nothing else, such as `hour_0` to `hour_23`."""
    parts = [match.groups() for name in names if (match := _NUMBERED.fullmatch(name))]
    stems = {(before, after) for before, _, after in parts}
    if len(parts) < max(len(names), CURVE_POINTS) or len(stems) > 1:
        return None
    stem = " ".join(side.strip("_-. ") for side in stems.pop()).strip()
    return pd.Series([float(number) for _, number, _ in parts], index=names, name=stem)


def _curve(card: ComparisonCard, places: pd.Series, *, title: str) -> Figure:
    changes = {name: card.metrics[name].change for name in places.index}
    are_rates = all(card.metrics[name].scale == RATE for name in changes)
    plot = partial(
        plots.plot_effect_curve,
        Estimates({name: change.estimate for name, change in changes.items()}),
        at=places,
        along=str(places.name),
        label="change in the rate" if are_rates else "change in the mean",
        intervals=[change.interval for change in changes.values()],
    )
    return draw(
        plot,
        "The 95% band holds along the whole curve.",
        title=f"The effect curve: {title}",
        y_unit=POINTS if are_rates else PLAIN,
    )


def _changes(card: ComparisonCard, outcomes: pd.DataFrame, *, title: str) -> list[Figure]:
    """The changes on one scale: as lifts if each has one, and else in standard deviations."""
    changes = {name: card.metrics[name].change for name in card.shown()}
    lifts = {name: Lift.of(change) for name, change in changes.items()}
    estimates, intervals = {}, {}
    if all(lift and lift.interval for lift in lifts.values()):
        label = "lift, in percent of the baseline"
        for name, lift in lifts.items():
            assert lift and lift.interval
            estimates[name] = 100 / card.metrics[name].baseline.value * changes[name].estimate
            intervals[name] = 100 * lift.interval[0], 100 * lift.interval[1]
    else:
        label = "change, in standard deviations of the outcome"
        for name, sd in outcomes.filter(list(changes)).std().items():
            if sd > 0:
                estimates[name] = changes[name].estimate / sd
                intervals[name] = changes[name].interval[0] / sd, changes[name].interval[1] / sd
    if not estimates:
        return []
    caption = wording.ALL_AT_ONCE
    if len(estimates) < len(card.metrics):
        caption += f" These are {len(estimates)} of the {len(card.metrics)} outcomes."
    plot = partial(plots.plot_estimates, estimates, reference=0, label=label, intervals=intervals)
    return [draw(plot, caption, rows=len(estimates), title=f"Each outcome: {title}")]


def _joint(findings: ScorecardFindings, model: TreatmentEffect) -> list[Block]:
    """The MMD test of the joint distributions and, if they differ, where. It holds for one look,
    and needs each row's outcomes whole or not at all."""
    log, card = findings.log, findings.leading[0]
    assert log.metrics is not None
    if log.anytime or log.doubts or log.metrics[log.informative].isna().any(axis=None):
        return []
    test = model.test(card.subject.key)
    if test.diagnostics and not test.diagnostics.reliable:
        return []
    names = card.subject.target.name, card.subject.baseline.name
    pvalue = pvalue_text(test.pvalue)
    subject = f"The joint distributions under {names[0]} and under {names[1]}"
    if test.pvalue > LEVEL / len(findings.cards):
        return [f"{subject} show no clear difference (MMD test, {pvalue})."]
    caption = "These gaps say where to look. They are not tests."
    plot = partial(plots.plot_columns, test, names=names, most=SHOWN)
    rows = min(len(test.names), SHOWN) + 1
    return [
        f"{subject} differ (MMD test, {pvalue}).",
        draw(plot, caption, rows=rows, title="The outcomes whose distributions differ most"),
    ]
