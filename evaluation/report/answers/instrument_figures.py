"""The key figures in the answer of `cme effect` with an instrument or proxies."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from cme import Estimate
from cme.results.instruments import ComplierEffect
from evaluation.report.blocks import KeyFigure
from evaluation.report.text import headline, wording
from evaluation.report.text.headline import Arm
from evaluation.report.text.verdicts import Comparison

if TYPE_CHECKING:
    from evaluation.report.answers.instruments import HiddenCauseFindings


def instrument_figures(findings: HiddenCauseFindings) -> list[KeyFigure]:
    """Of the best level or, for an amount, of --shift."""
    if findings.model.treatments_ is None:
        return _dose_figures(findings)
    log, level = findings.log, wording.ranked(findings.effects)[0]
    change, population = findings.comparisons[level], log.population()
    measure = log.measure
    if total := total_on_compliers(findings):
        # A plain estimate, since an effect on compliers knows no baseline of theirs.
        effect = change.estimate
        own = Estimate(effect.value, effect.stderr, effect.diagnostics, baseline=findings.baseline)
        change = replace(change, estimate=log.as_shown(own))
        measure = f"compliers' {measure}"
        population = population._replace(name=f"the compliers among {population.name}")
    target, baseline = (
        Arm(f"under {log.named(arm)}", f"{log.counted(log.action == arm)} got it")
        for arm in (level, findings.model.control_)
    )
    return headline.key_figures(
        change,
        measure=measure,
        baseline=baseline,
        target=target,
        population=population,
        total=total,
        scale=log.scale,
    )


def _dose_figures(findings: HiddenCauseFindings) -> list[KeyFigure]:
    """Those of --shift, or else the slope, which has no baseline and no total."""
    log, slope = findings.log, findings.effects["slope"]
    if findings.shift:
        everyone = log.counted(log.informative)
        return headline.key_figures(
            Comparison.alone(findings.shift),
            measure=log.measure,
            baseline=Arm("as logged", everyone),
            target=Arm(f"after a {findings.shift.name}", everyone),
            population=log.population(),
            scale=log.scale,
        )
    if not slope.reliable:
        return []
    unit = log.scale.change
    interval = wording.interval_text(slope, wording.ends(slope, unit=unit) + unit.long)
    return [
        KeyFigure(
            "Change",
            wording.number(slope, unit=unit),
            f"for {findings.subject('slope')}; {interval}",
        ),
        KeyFigure(log.row_noun.capitalize(), f"{log.informative.sum():,}"),
    ]


def total_on_compliers(findings: HiddenCauseFindings) -> Comparison | None:
    """What a row adds on average to the compliers' total gain, if the effect is on them.

    That is the effect times their share, which is the instrument's own effect. The share
    cancels in the lift, whose interval thus holds however weak the instrument is.
    """
    effect, per_row = next(iter(findings.effects.values())), findings.intention_to_treat
    if not (isinstance(effect, ComplierEffect) and findings.compliers and per_row):
        return None
    per_row = per_row if per_row.value * effect.value >= 0 else -per_row
    if findings.baseline_total is None:
        return Comparison.alone(replace(per_row, baseline=None))
    return Comparison.alone(per_row.measured_from(findings.baseline_total))
