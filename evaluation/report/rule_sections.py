"""What follows the summary on the page of `cme learn`: the curve, and the calibration."""

from __future__ import annotations

from functools import partial
from typing import Any

from matplotlib.axes import Axes

from cme import TreatmentEffect
from cme.data.columns import label_text
from cme.learning.budget import action_costs
from cme.results.ranking import QiniCurve
from evaluation.report import sections, wording
from evaluation.report.blocks import Block, Section
from evaluation.report.page import draw
from evaluation.report.rules import RuleFindings
from evaluation.report.targeting import plot_calibration, plot_ranking

COMPARED = 2  # actions that get a curve against the safe one; each costs about a fit


def rule_sections(findings: RuleFindings, fitting: dict[str, Any]) -> list[Section]:
    learner, log = findings.learner, findings.log
    gain = learner.gain_
    remark = "The rule's gain was measured on rows that took no part in choosing it."
    last = [sections.assumptions(log, remark)]
    if learner.action_type_ != "discrete" or log.context is None:
        return last
    assert learner.shares_ is not None and learner.actions_ is not None
    safe, costs = learner.safe_action_, action_costs(learner.cost, None, learner.actions_)
    cost = dict(zip(learner.actions_, costs, strict=True))
    model = TreatmentEffect(control=safe, greater_is_better=gain.greater_is_better, **fitting)
    model.fit(
        log.context, log.outcome, log.action, log.propensity, log.groups, sample_weight=log.weight
    )

    if not model.outcomes_.first.log.encoder.owners:  # no column varies
        return last

    curves: list[Block] = []
    calibrations: list[Block] = []
    for action in learner.shares_.drop(safe).nlargest(COMPARED).index:
        pair = f"“{label_text(action)}” against “{label_text(safe)}”"
        ranking, found = model.ranking(treatment=action), model.heterogeneity(action)
        extra = (cost[action] - cost[safe]) * (1 if gain.greater_is_better else -1)
        caption = (
            f"{pair}, given first to those predicted to gain most. Over all shares, that order "
            f"changes the mean by {wording.with_interval(ranking.area)} against a random one."
            + " The dotted line is the cost: a share pays where the curve passes it."
            * bool(extra)
        )
        curves.append(draw(partial(_curve, ranking, extra, log.outcome_name), caption))
        verdict = "differs" if found.differs else "shows no clear difference"
        verdict = verdict if found.diagnostics.reliable else "cannot be reliably compared"
        caption = f"{pair}: the effect {verdict} between people ({wording.pvalue(found.pvalue)})."
        if found.carriers:
            caption += f" It varies along {wording.listed([*map(str, found.carriers)])}."
        label = f"effect on {log.outcome_name}"
        calibrations.append(draw(partial(plot_calibration, found, label=label), caption))
    curves.append(
        "These curves and the calibration use the whole log. They judge a ranking by predicted "
        "effect, on rows that the predictions never saw, and not the stored rule itself."
    )
    return [
        Section("The gain from treating the top share", curves),
        Section("Predicted against found effects", calibrations),
        *last,
    ]


def _curve(ranking: QiniCurve, cost: float, outcome: str, ax: Axes) -> None:
    plot_ranking(ranking, ax, label=f"mean {outcome}")
    if cost:
        ax.plot([0, 1], [0, cost], color="black", lw=1, ls=":")
