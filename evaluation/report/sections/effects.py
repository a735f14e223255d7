"""What follows the summary in the report of `cme effect`, for one outcome."""

from __future__ import annotations

from functools import partial

from cme.results.display import pvalue_text
from cme.results.estimate import LEVEL
from evaluation import plots
from evaluation.report.answers.effects import EffectFindings, LevelEffect
from evaluation.report.blocks import Section
from evaluation.report.page import draw
from evaluation.report.parts.subgroups import shareable_subgroups
from evaluation.report.privacy.witness import shareable_span
from evaluation.report.sections import common
from evaluation.report.sections.levels import arm_blocks, levels_and_subgroups
from evaluation.report.sections.periods import Stretches


def effect_sections(findings: EffectFindings) -> list[Section]:
    """The body of the report."""
    log, leader = findings.log, findings.detailed[0]
    subject = f"effect of {log.named(leader.level)}"
    result = levels_and_subgroups(findings)
    if log.time is not None:
        stretches = Stretches.of(log)
        by_name, _ = shareable_subgroups(
            findings.model, leader.level, by=stretches.codes.astype(str), log=log
        )
        effects = {
            code: by_name[str(code)] for code in stretches.middles.index if str(code) in by_name
        }
        result.append(stretches.section(effects, subject=f"The {subject}"))
    result += [_distributions(findings, contrast) for contrast in findings.detailed]
    result.append(_adjustment(findings, leader))
    if not log.randomized:
        result.append(common.sensitivity(f"the {subject}", leader.sensitivity))
    return result


def _adjustment(findings: EffectFindings, contrast: LevelEffect) -> Section:
    """Both arms' plain averages beside their estimates, and their balance."""
    log, level, control = findings.log, contrast.level, findings.control
    arms = {
        level: (log.arm_rows(level, other=control), contrast.arms[level]),
        control: (log.arm_rows(control, other=level), contrast.arms[control]),
    }
    averages = common.plain_averages(log, arms, heading=log.action_name)
    return Section(common.ADJUSTMENT, [*averages, *arm_blocks(findings.model, level, log)])


def _distributions(findings: EffectFindings, contrast: LevelEffect) -> Section:
    """One level's outcome distribution against the control's. Only the leader's is unfolded."""
    log, level, control = findings.log, contrast.level, findings.control
    names = log.named(level), log.named(control)
    title = f"Distributions: {names[0]} against {names[1]}"
    if log.outcome.nunique() <= 2:
        return Section(title, [])
    if not contrast.effect.reliable:
        return Section(title, ["They are left out, because this comparison is not reliable."])

    curves = dict(zip(names, contrast.distributions.values(), strict=True))
    if reasons := common.why_unreliable(curves):
        return Section(title, ["They are left out.", *reasons])
    figures = common.distribution_figures(log, curves)
    tables = contrast.quantile_table()
    if contrast.quantiles is None or common.is_mostly_one_value(log):
        tables = [*common.distribution_tables(log, curves), *tables]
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
        caption = f"The MMD test finds a difference ({pvalue_text(contrast.test.pvalue)})."
        figures.append(draw(plot, caption, title="Where the distributions differ"))
    return Section(title, [*figures, *tables], is_folded=contrast is not findings.detailed[0])
