"""What follows the summary in the reports of `cme evaluate` and `cme effect`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from cme import Estimate, OutcomeDistribution, PolicyEvaluator
from cme.results.display import rounded
from cme.results.estimate import LEVEL
from evaluation import plots
from evaluation.report import sections, wording
from evaluation.report.arms import arm_blocks
from evaluation.report.blocks import Block, Section, Table
from evaluation.report.effects import EffectFindings, LevelEffect
from evaluation.report.levels import arm_rows
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.periods import Stretches
from evaluation.report.policies import LEADING, THE_LOG, PolicyFindings
from evaluation.report.shares import followers
from evaluation.report.subgroups import shareable_subgroups
from evaluation.report.witness import shareable_span


def policy_sections(findings: PolicyFindings, evaluator: PolicyEvaluator) -> list[Section]:
    """The body of the report of `cme evaluate`."""
    log, leading, leader = findings.log, findings.leading, findings.order[0]
    subject = f"the gap between “{leader}” and {findings.against}"
    result = [policy_overview(findings)]
    if log.time is not None:
        stretches = Stretches.of(log)
        baseline = findings.baseline.policy if findings.baseline else None
        gains = stretches.gains(evaluator, findings.policies[leader], baseline)
        result.append(stretches.section(gains, subject=f"T{subject[1:]}"))
    result.append(_policy_distributions(findings))

    plain_averages = []
    if findings.action_type == "discrete":
        constant = {
            name: (followers(log, findings.policies[name]), findings.estimates[name])
            for name in findings.order
            if np.isscalar(findings.policies[name])
        }
        plain_averages = _plain_averages(log, constant, heading="Policy")
    named = {f"“{name}”": estimate for name, estimate in leading.items()}
    result.append(sections.balance(log, named, *plain_averages))
    if not log.randomized:
        gain = findings.differences[leader]
        result.append(sections.sensitivity(subject, gain.sensitivity() if gain.reliable else None))
    return result


def _plain_averages(
    log: LogColumns, arms: Mapping[Any, tuple[np.ndarray, Estimate]], *, heading: str
) -> list[Table]:
    """For each arm's rows and estimate: what a spreadsheet would give, beside the answer."""
    if log.context is None and log.propensity is None and log.time is None:
        return []
    rows = []
    for name, (is_own, estimate) in arms.items():
        is_own = is_own & log.informative.to_numpy()
        if is_own.any():
            weights = None if log.weight is None else log.weight[is_own]
            average = rounded(np.average(log.outcome[is_own], weights=weights), estimate.stderr)
            rows.append([str(name), f"{is_own.sum():,}", average, wording.plus_minus(estimate)])
    caption = (
        f"The mean {log.outcome_name}. A plain average is that of the rows that got the action. "
        "Where the estimate differs, those rows were not like the rest."
    )
    header = [heading, log.row_noun.capitalize(), "Plain average", "Estimate"]
    return [Table(header, rows, caption)] if rows else []


def policy_overview(findings: PolicyFindings) -> Section:
    """Every policy against the baseline and, for a range of doses, their curve."""
    blocks: list[Block] = []
    if findings.curve:
        caption = "Each dose given to everyone, with a 95% band that holds at all doses at once."
        blocks.append(sections.dose_response(findings.log, findings.curve, caption))
    if len(findings.shown) > 1:
        blocks += sections.comparisons(
            findings.shown,
            label=f"change in mean {findings.log.outcome_name}",
            caption=f"The dashed line is {findings.against}.",
            title=f"Each policy against {findings.against}",
        )
    if len(findings.order) > LEADING:
        blocks.append(f"The sections below cover the {LEADING} leading policies.")
    return Section("The policies", blocks)


def _policy_distributions(findings: PolicyFindings) -> Section:
    """The outcome's distribution under the reliable leading policies, and under the baseline."""
    title, log = "Outcome distributions", findings.log
    if log.outcome.nunique() <= 2:
        return Section(title, [])  # the mean says all there is
    leading = findings.leading
    curves = {name: e.distribution for name, e in leading.items() if e.diagnostics.reliable}
    remark = "Policies that are not reliable are left out." if len(curves) < len(leading) else ""
    reference = findings.baseline.name if findings.baseline else THE_LOG
    curves[reference] = findings.reference.distribution
    if findings.reference.reliable and (doubts := _doubts(curves)):
        return Section(title, ["They are left out.", *doubts])
    return Section(title, sections.distributions(log, curves, remark))


def _doubts(curves: Mapping[Any, OutcomeDistribution]) -> list[str]:
    """Why distributions are not reliable, though their means are."""
    findings = [each for curve in curves.values() for each in curve.diagnostics.warnings]
    return list(dict.fromkeys(each.message for each in findings if each.unreliable))


def effect_sections(findings: EffectFindings) -> list[Section]:
    """The body of the report of `cme effect`."""
    log, model, leader = findings.log, findings.model, findings.detailed[0]
    subject = f"effect of {log.named(leader.level)}"
    result = findings.effect_sections()
    if log.time is not None:
        stretches = Stretches.of(log)
        effects = shareable_subgroups(model, leader.level, stretches.codes, log)
        result.append(stretches.section(effects, subject=f"The {subject}"))
    result += [_arm_distributions(findings, contrast) for contrast in findings.detailed]

    pairs = (leader.level, findings.control), (findings.control, leader.level)
    arms = {own: (arm_rows(log, own, other), leader.arms[own]) for own, other in pairs}
    plain_averages = _plain_averages(log, arms, heading=log.action_name)
    result.append(
        Section(sections.ADJUSTMENT, [*plain_averages, *arm_blocks(model, leader.level, log)])
    )
    if not log.randomized:
        result.append(sections.sensitivity(f"the {subject}", leader.sensitivity))
    return result


def _arm_distributions(findings: EffectFindings, contrast: LevelEffect) -> Section:
    """One level's outcome distribution against the control's. Only the leader's is unfolded."""
    log, level, control = findings.log, contrast.level, findings.control
    names = log.named(level), log.named(control)
    title = f"Distributions: {names[0]} against {names[1]}"
    if log.outcome.nunique() <= 2:
        return Section(title, [])
    if not contrast.effect.reliable:
        return Section(title, ["They are left out, because this comparison is not reliable."])

    curves = dict(zip(names, findings.model.distributions(level).values(), strict=True))
    if doubts := _doubts(curves):
        return Section(title, ["They are left out.", *doubts])
    blocks = sections.distributions(log, curves)
    figures, tables = blocks[:-1], blocks[-1:]
    if (log.outcome == log.outcome.mode().iloc[0]).mean() <= 0.5 and contrast.quantiles is not None:
        tables = []  # they would repeat the quantiles below
    tables += contrast.quantile_table(control)
    if contrast.quantiles is not None:
        label = f"effect on {log.outcome_name}"
        plot = partial(plots.plot_quantile_effects, contrast.quantiles.dropna(), label=label)
        caption = "The bars are 95% intervals."
        figures.append(draw(plot, caption, title="The difference at each quantile"))
    if contrast.test is not None and contrast.test.pvalue <= LEVEL:
        span = shareable_span(contrast.test)
        plot = partial(
            plots.plot_witness, contrast.test, names=names, label=log.outcome_name, span=span
        )
        caption = f"The MMD test finds that they do ({wording.pvalue(contrast.test.pvalue)})."
        figures.append(draw(plot, caption, title="Where the distributions differ"))
    return Section(title, [*figures, *tables], is_folded=contrast is not findings.detailed[0])
