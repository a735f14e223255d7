"""The tables in the answer of `cme effect` with an instrument or proxies, and the evidence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from cme import Estimate
from cme.designs.two_stage.strength import MIN_STRENGTH
from cme.results.instruments import ComplierEffect
from evaluation.report.blocks import Table
from evaluation.report.text import wording
from evaluation.report.text.units import Unit

if TYPE_CHECKING:
    from evaluation.report.answers.instruments import HiddenCauseFindings


def instrument_tables(findings: HiddenCauseFindings) -> list[Table]:
    """Each effect by every method, and then any curve and shift."""
    log, shift = findings.log, findings.shift
    tables = [_method_table(findings, level) for level in findings.effects]
    if findings.by_dose:
        curve = _table(
            findings.by_dose,
            names=log.action_name,
            values=f"Mean {log.outcome_name}",
            unit=log.scale.mean,
            caption="The mean outcome if everyone got each dose. Each interval holds for one dose.",
        )
        tables.append(curve)
    if shift and not shift.reliable:  # else the key figures give it
        shifted = _table(
            {shift.name: shift},
            names=log.action_name,
            values="Effect",
            unit=log.scale.change,
            caption="The effect of adding that to everyone's own dose.",
        )
        tables.append(shifted)
    return tables


def _method_table(findings: HiddenCauseFindings, level: object) -> Table:
    known = "the context and the proxies" if findings.method == "proxies" else "the context"
    caption = (
        f"The effect of {findings.subject(level)}. The first row is the answer, and the others are "
        "for comparison. The second also removes a hidden cause, but takes every link to be a "
        "straight line. "
    )
    if "least_squares" in findings.methods:
        caption += f"Adjusted allows for {known}, as if nothing were hidden. "
    caption += "Plain adjusts for nothing."
    if isinstance(findings.effects[level], ComplierEffect):
        caption += " The first two are about those whom the instrument moves, and not everyone."
    if findings.model.treatments_ is not None:
        caption += f" {wording.direction(findings.effects[level].greater_is_better)}"
    return _table(
        findings.side_by_side(level),
        names="Estimate",
        values="Effect",
        unit=findings.log.scale.change,
        caption=caption,
    )


def _table(
    estimates: Mapping[str, Estimate], *, names: str, values: str, unit: Unit, caption: str
) -> Table:
    """A row for each estimate. `names` and `values` head the first two columns."""
    header = [names, values, "95% interval"]
    doubtful = wording.doubtful(estimates.values())
    rows = []
    for name, estimate in estimates.items():
        interval = wording.ends(estimate, unit=unit) if is_bounded(estimate) else "unbounded"
        rows.append([name, wording.number(estimate, unit=unit), interval])
        if doubtful:
            rows[-1].append("" if estimate.reliable else wording.UNRELIABLE)
    return Table([*header, "Check"] if doubtful else header, rows, caption, doubtful)


def is_bounded(estimate: Estimate) -> bool:
    return bool(np.isfinite(estimate.interval()).all())


def evidence(findings: HiddenCauseFindings) -> str:
    """How strong the instrument or the proxies are, and what else the log shows of them."""
    subject = "The proxies'" if findings.method == "proxies" else "The instrument's"
    lines = [
        f"{subject} strength is F = {findings.model.strength_:,.1f}; {MIN_STRENGTH} is needed."
    ]
    lines += findings.agreement.lines() if findings.agreement else []
    lines += findings.compliers.lines()[:1] if findings.compliers else []
    if findings.intention_to_treat:
        own = findings.intention_to_treat
        size = wording.with_interval(own, unit=findings.log.scale.change)
        lines.append(
            f"The instrument itself ({own.name.replace(' − ', ' against ')}) changes the "
            f"{findings.log.measure} by {size}."
        )
    return " ".join(lines)
