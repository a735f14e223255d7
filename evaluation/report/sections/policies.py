"""What follows the summary in the report of `cme evaluate`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import numpy as np

from cme import Estimate, OutcomeDistribution
from cme.estimation.analysis import Analysis
from cme.estimation.distributions import distributions
from evaluation.report.answers.policies import PolicyFindings
from evaluation.report.blocks import Block, Section
from evaluation.report.parts.shares import followers
from evaluation.report.sections import common
from evaluation.report.sections.periods import Stretches
from evaluation.report.text.wording import LEADING, THE_LOG


def policy_sections(findings: PolicyFindings) -> list[Section]:
    """The body of the report, where each row is a decision of its own."""
    log, leader = findings.log, findings.order[0]
    gap = f"gap between “{leader}” and {findings.against}"
    result = [policy_overview(findings)]
    if log.time is not None:
        stretches = Stretches.of(log)
        baseline = findings.baseline.policy if findings.baseline else None
        gains = stretches.gains(findings.evaluator, findings.policies[leader], baseline)
        result.append(stretches.section(gains, subject=f"The {gap}"))
    result += [_distributions(findings), _adjustment(findings)]
    if not log.randomized:
        gain = findings.differences[leader]
        bound = gain.sensitivity() if gain.reliable else None
        result.append(common.sensitivity(f"the {gap}", bound))
    return result


def policy_overview(findings: PolicyFindings) -> Section:
    """Every policy against the baseline and, for a range of doses, their curve."""
    blocks: list[Block] = []
    if findings.curve:
        caption = "Each dose given to everyone, with a 95% band that holds at all doses at once."
        blocks.append(common.dose_response(findings.log, findings.curve, caption))
    if len(findings.shown) > 1:
        blocks += common.comparisons(
            findings.shown,
            label=f"change in {findings.measure}",
            unit=findings.scale.change,
            caption=f"The dashed line is {findings.against}.",
            title=f"Each policy against {findings.against}",
        )
    if len(findings.order) > LEADING:
        blocks.append(f"The sections below cover the {LEADING} leading policies.")
    return Section("The policies", blocks)


def _distributions(findings: PolicyFindings) -> Section:
    """The outcome's distribution under the reliable leading policies, and under the baseline."""
    title, log = "Outcome distributions", findings.log
    if log.outcome.nunique() <= 2:
        return Section(title, [])  # the mean says all there is
    leading = findings.leading
    shown = {name: value for name, value in leading.items() if value.reliable}
    remark = "Policies that are not reliable are left out." if len(shown) < len(leading) else ""
    shown[findings.baseline.name if findings.baseline else THE_LOG] = findings.reference
    curves = _estimated_together(shown)
    if findings.reference.reliable and (reasons := common.why_unreliable(curves)):
        return Section(title, ["They are left out.", *reasons])
    figures = common.distribution_figures(log, curves, remark)
    return Section(title, [*figures, *common.distribution_tables(log, curves)])


def _estimated_together(values: Mapping[str, Estimate]) -> dict[str, OutcomeDistribution]:
    """Each value's `distribution`, from one regression. They share a fit and the log's rows."""
    answers = [cast(Analysis, value.details).policy for value in values.values()]
    return dict(zip(values, distributions(answers), strict=True))


def _adjustment(findings: PolicyFindings) -> Section:
    """Plain averages, and how far the rows behind each leading policy are from the population."""
    log = findings.log
    blocks: list[Block] = []
    if findings.action_type == "discrete":
        for_everyone = {
            name: (followers(log, findings.policies[name]), findings.estimates[name])
            for name in findings.order
            if np.isscalar(findings.policies[name])
        }
        blocks += common.plain_averages(log, for_everyone, heading="Policy")
    for name, estimate in findings.leading.items():
        if estimate.diagnostics.balance is None:
            continue
        table = log.redactor.table(estimate.diagnostics.balance)
        table = table.loc[[not log.redactor.is_sparse(str(each)) for each in table.index]]
        if not table.empty:
            title = f"The rows behind “{name}”, against the population"
            blocks.append(common.balance_figure(table.add_prefix("smd_"), title))
    return Section(common.ADJUSTMENT, blocks)
