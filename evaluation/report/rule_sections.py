"""What follows the summary on the page of `cme learn`: the curve, and the calibration."""

from __future__ import annotations

from functools import partial
from typing import Any

from matplotlib.axes import Axes

from cme import Heterogeneity, QiniCurve, TreatmentEffect
from cme.data.columns import label_text
from evaluation.report import sections, wording
from evaluation.report.blocks import Block, Figure, Section
from evaluation.report.disclosure import common_levels
from evaluation.report.page import draw
from evaluation.report.rules import RuleFindings
from evaluation.report.targeting import plot_calibration, plot_ranking

COMPARED = 2  # actions that get a curve against the safe one; each costs about a fit


def rule_sections(findings: RuleFindings, parameters: dict[str, Any]) -> list[Section]:
    """The body of the report. It fits a `TreatmentEffect` with these `parameters`."""
    learner, log = findings.learner, findings.log
    remark = "The rule's gain was measured on rows that took no part in choosing it."
    assumptions = sections.assumptions(log, remark)
    if learner.action_type_ != "discrete" or log.context is None or log.allowed is not None:
        return [assumptions]
    assert learner.shares_ is not None and learner.actions_ is not None

    safe = learner.safe_action_
    common = common_levels(log.action[log.informative])
    shares = learner.shares_[learner.shares_.index.isin(common)]
    if safe not in shares.index or len(shares) < 2:
        return [assumptions]

    model = TreatmentEffect(control=safe, greater_is_better=learner.greater_is_better, **parameters)
    model.fit(
        log.context,
        log.outcome,
        treatment=log.action,
        propensity=log.propensity,
        groups=log.groups,
        sample_weight=log.weight,
        time=log.time,
    )
    if not model.outcomes_.first.log.encoder.owners:  # no column varies
        return [assumptions]

    costs = learner.policy_.costs.amounts
    cost = dict(zip(learner.actions_, costs, strict=True))
    sign = 1 if learner.greater_is_better else -1
    curves: list[Block] = []
    calibrations: list[Block] = []
    for action in shares.drop(safe).nlargest(COMPARED).index:
        pair = f"“{label_text(action)}” against “{label_text(safe)}”"
        ranking = model.ranking(treatment=action)
        break_even = sign * (cost[action] - cost[safe])
        curves.append(_qini_figure(ranking, pair, break_even=break_even, outcome=log.outcome_name))
        heterogeneity = model.heterogeneity(action)
        calibrations.append(_calibration_figure(heterogeneity, pair, outcome=log.outcome_name))
    curves.append(
        "These curves and the calibration use the whole log. They judge a ranking by predicted "
        "effect, on rows that the predictions never saw, and not the stored rule itself."
    )
    return [
        Section("The gain from treating the top share", curves),
        Section("Predicted against found effects", calibrations),
        assumptions,
    ]


def _qini_figure(ranking: QiniCurve, pair: str, *, break_even: float, outcome: str) -> Figure:
    """The Qini curve of a `pair` of actions. `break_even` is the effect that just pays its cost."""

    def plot(ax: Axes) -> None:
        plot_ranking(ranking, ax, label=f"mean {outcome}")
        if break_even:
            ax.plot([0, 1], [0, break_even], color="black", lw=1, ls=":")

    caption = (
        f"{pair}, given first to those predicted to gain most. Over all shares, that order "
        f"changes the mean by {wording.with_interval(ranking.area)} against a random one."
    )
    if break_even:
        caption += " The dotted line is the cost: a share pays where the curve passes it."
    return draw(plot, caption)


def _calibration_figure(heterogeneity: Heterogeneity, pair: str, *, outcome: str) -> Figure:
    """Predicted against found effects of a `pair` of actions, with the test of heterogeneity."""
    verdict = "differs" if heterogeneity.differs else "shows no clear difference"
    if not heterogeneity.diagnostics.reliable:
        verdict = "cannot be reliably compared"
    pvalue = wording.pvalue(heterogeneity.pvalue)
    caption = f"{pair}: the effect {verdict} between people ({pvalue})."
    if heterogeneity.carriers:
        caption += f" It varies along {wording.listed([*map(str, heterogeneity.carriers)])}."
    return draw(partial(plot_calibration, heterogeneity, label=f"effect on {outcome}"), caption)
