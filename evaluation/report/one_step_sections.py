"""What follows the summary in the reports of `cme evaluate` and `cme effect`."""

from __future__ import annotations

from functools import partial

from evaluation import plots
from evaluation.report import sections, wording
from evaluation.report.baselines import baseline_section
from evaluation.report.blocks import Block, Section
from evaluation.report.effects import EffectFindings, LevelEffect
from evaluation.report.page import draw
from evaluation.report.policies import LEADING, THE_LOG, PolicyFindings
from evaluation.report.witness import shareable_span

NOT_TRAINED_ON_LOG = "No policy was trained on this log: one that was scores too well."


def policy_sections(findings: PolicyFindings, seed: int) -> list[Section]:
    """The body of the report of `cme evaluate`. `seed` fixes the other estimators' draws."""
    log, leading = findings.log, findings.leading
    result = [
        policy_overview(findings),
        _policy_distributions(findings),
        sections.balance(log, leading),
    ]
    if findings.action_type == "discrete":
        policies = {name: findings.policies[name] for name in leading}
        result.append(baseline_section(log, policies, estimates=leading, seed=seed))
    if not log.randomized:
        leader = findings.order[0]
        gain = findings.differences[leader]
        bound = gain.sensitivity() if gain.diagnostics.reliable else None
        subject = f"the gap between “{leader}” and {findings.against}"
        result.append(sections.sensitivity(subject, bound))
    return [*result, sections.assumptions(log, NOT_TRAINED_ON_LOG)]


def policy_overview(findings: PolicyFindings) -> Section:
    """Every policy against the baseline and, for a range of doses, their curve."""
    blocks: list[Block] = []
    if findings.curve:
        caption = "Each dose given to everyone, with a 95% band that holds at all doses at once."
        blocks.append(sections.dose_response(findings.log, findings.curve, caption))
    blocks += sections.comparisons(
        findings.shown,
        label=f"change in mean {findings.log.outcome_name}",
        caption=f"Each policy minus {findings.against}, which is the dashed line.",
    )
    if len(findings.order) > LEADING:
        blocks.append(f"The sections below cover the {LEADING} leading policies.")
    return Section(f"Each policy against {findings.against}", blocks)


def _policy_distributions(findings: PolicyFindings) -> Section:
    """The outcome's distribution under the reliable leading policies, and under the baseline."""
    title, log = "Outcome distributions", findings.log
    if log.outcome.nunique() <= 2:
        text = f"{log.outcome_name} takes at most two values, so its mean says all there is."
        return Section(title, [text])
    leading = findings.leading
    curves = {name: e.distribution for name, e in leading.items() if e.diagnostics.reliable}
    remark = "Policies that are not reliable are left out." if len(curves) < len(leading) else ""
    reference = findings.baseline.name if findings.baseline else THE_LOG
    curves[reference] = findings.reference.distribution
    return Section(title, sections.distributions(log, curves, remark))


def effect_sections(findings: EffectFindings, seed: int) -> list[Section]:
    """The body of the report of `cme effect`. `seed` fixes the other estimators' draws."""
    log, leader = findings.log, findings.detailed[0]
    arms = {findings.log.named(level): arm for level, arm in leader.arms.items()}
    result = [
        _effect_overview(findings),
        *(_arm_distributions(findings, contrast) for contrast in findings.detailed),
        sections.balance(log, arms),
    ]
    if findings.model.estimand == "ate":  # the other estimators average over everyone
        policies = {findings.log.named(level): level for level in leader.arms}
        result.append(baseline_section(log, policies, estimates=arms, seed=seed))
    if not log.randomized:
        subject = f"the effect of {findings.log.named(leader.level)}"
        result.append(sections.sensitivity(subject, leader.sensitivity))
    return [*result, sections.assumptions(log)]


def _effect_overview(findings: EffectFindings) -> Section:
    """Every level against the control, and the leading ones by subgroup."""
    label = f"effect on mean {findings.log.outcome_name}"
    effects = {name: findings.contrasts[name].comparison for name in findings.effects}
    caption = f"Each level against {findings.log.named(findings.model.control_)}."
    blocks = sections.comparisons(effects, label=label, caption=caption)
    for contrast in findings.detailed:
        for column, subgroups in contrast.subgroups.items():
            if subgroups:
                caption = f"The effect of {findings.log.named(contrast.level)}, by {column}."
                blocks += sections.comparisons(subgroups, label=label, caption=caption)
    return Section("Effects", blocks)


def _arm_distributions(findings: EffectFindings, contrast: LevelEffect) -> Section:
    """One level's outcome distribution against the control's: curves, quantiles and witness."""
    log, level, control = findings.log, contrast.level, findings.model.control_
    title = f"Distributions: {findings.log.named(level)} against {findings.log.named(control)}"
    if not contrast.effect.diagnostics.reliable:
        return Section(title, ["They are left out, because this comparison is not reliable."])
    if log.outcome.nunique() <= 2:
        return Section(title, [])

    blocks = sections.distributions(log, findings.model.distributions(level))
    if contrast.quantiles is not None:
        label = f"effect on {log.outcome_name}"
        plot = partial(plots.plot_quantile_effects, contrast.quantiles.dropna(), label=label)
        blocks.append(draw(plot, "The difference at each quantile, with its 95% interval."))

    if contrast.test is None:
        return Section(title, blocks)
    pvalue = wording.pvalue(contrast.test.pvalue)
    caption = f"The test finds no clear difference ({pvalue}), so this curve may be noise."
    if contrast.test.pvalue <= 0.05:
        caption = f"The distributions differ ({pvalue}), and this shows where."
    plot = partial(
        plots.plot_witness,
        contrast.test,
        names=(level, control),
        label=log.outcome_name,
        span=shareable_span(contrast.test),
    )
    return Section(title, [*blocks, draw(plot, caption)])
