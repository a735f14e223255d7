"""What follows the summary on each command's page."""

from __future__ import annotations

from functools import partial

from cme import OutcomeDistribution
from evaluation import plots
from evaluation.report import sections, wording
from evaluation.report.blocks import Block, Section
from evaluation.report.effects import EffectFindings, LevelEffect
from evaluation.report.page import draw
from evaluation.report.policies import THE_LOG, PolicyFindings

LEADING = 3
"""How many policies get a distribution, a balance plot and baselines."""


def policy_sections(findings: PolicyFindings, seed: int) -> list[Section]:
    log, order = findings.log, findings.order
    leading = {name: findings.estimates[name] for name in order[:LEADING]}
    overview = sections.comparisons(
        findings.shown,
        f"change in mean {log.outcome_name}",
        f"Each policy minus {findings.against}, which is the dashed line.",
    )
    if findings.curve:
        label = f"mean {log.outcome_name}"
        caption = "Each dose given to everyone, with a 95% band that holds at all doses at once."
        plot = partial(plots.plot_dose_response, findings.curve, dose=log.action_name, label=label)
        overview.insert(0, draw(plot, caption))
    if len(order) > LEADING:
        overview.append(f"The sections below cover the {LEADING} leading policies.")

    sound = {name: e for name, e in leading.items() if e.diagnostics.reliable}

    def curves() -> dict[str, OutcomeDistribution]:
        against = findings.baseline.name if findings.baseline else THE_LOG
        return {n: e.distribution for n, e in (sound | {against: findings.reference}).items()}

    remark = "Policies that are not reliable are left out." * (len(sound) < len(leading))
    result = [
        Section(f"Each policy against {findings.against}", overview),
        Section("Outcome distributions", sections.distributions(log, curves, remark)),
        sections.balance(leading),
    ]
    if findings.action_type == "discrete":
        policies = {name: findings.policies[name] for name in leading}
        result.append(sections.baselines(log, policies, leading, seed))
    gain = findings.differences[order[0]]
    if not log.randomized:
        bound = gain.sensitivity() if gain.diagnostics.reliable else None
        gap = f"the gap between “{order[0]}” and {findings.against}"
        result.append(sections.sensitivity(gap, bound))
    untrained = "No policy was trained on this log: one that was scores too well."
    return [*result, sections.assumptions(log, untrained)]


def effect_sections(findings: EffectFindings, seed: int) -> list[Section]:
    log, best = findings.log, findings.detailed[0]
    control = findings.model.control_
    label = f"effect on mean {log.outcome_name}"
    effects = {name: findings.contrasts[name].comparison for name in findings.effects}
    overview = sections.comparisons(
        effects, label, f"Each level against {findings.named(control)}."
    )
    for contrast in findings.detailed:
        for by, groups in contrast.subgroups.items():
            caption = f"The effect of {findings.named(contrast.level)}, by {by}."
            overview += sections.comparisons(groups, label, caption)
    arms = {findings.named(level): arm for level, arm in best.arms.items()}
    result = [
        Section("Effects", overview),
        *(_distributions(findings, contrast) for contrast in findings.detailed),
        sections.balance(arms),
    ]
    if findings.model.estimand == "ate":  # the baselines average over everyone
        result.append(sections.baselines(log, dict(zip(arms, best.arms, strict=True)), arms, seed))
    if not log.randomized:
        subject = f"the effect of {findings.named(best.level)}"
        result.append(sections.sensitivity(subject, best.sensitivity))
    return [*result, sections.assumptions(log)]


def _distributions(findings: EffectFindings, contrast: LevelEffect) -> Section:
    log, pair = findings.log, (contrast.level, findings.model.control_)
    title = "Distributions: {} against {}".format(*map(findings.named, pair))
    if not contrast.effect.diagnostics.reliable:
        return Section(title, ["They are left out, because this comparison is not reliable."])
    if log.outcome.nunique() <= 2:
        return Section(title, [])
    blocks: list[Block] = sections.distributions(
        log, partial(findings.model.distributions, contrast.level)
    )
    if contrast.quantiles is not None:
        label = f"effect on {log.outcome_name}"
        plot = partial(plots.plot_quantile_effects, contrast.quantiles, label=label)
        blocks.append(draw(plot, "The difference at each quantile, with its 95% interval."))
    pvalue = wording.pvalue(contrast.test.pvalue)
    finding = (
        f"The distributions differ ({pvalue}), and this shows where."
        if contrast.test.pvalue <= 0.05
        else f"The test finds no clear difference ({pvalue}), so this curve may be noise."
    )
    witness = partial(plots.plot_witness, contrast.test, names=pair, label=log.outcome_name)
    return Section(title, [*blocks, draw(witness, finding)])
