"""What follows the summary in the reports on whole episodes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from cme import ReturnEstimate
from cme.designs.sequential.diagnose import MIN_EFFECTIVE_ROWS
from evaluation import plots
from evaluation.axes import COLOURS, add_legend, styled_axes
from evaluation.plots.confounding import BALANCED
from evaluation.report.answers.policies import PolicyFindings
from evaluation.report.blocks import Block, Section
from evaluation.report.page import draw
from evaluation.report.privacy.disclosure import LoggedValues
from evaluation.report.sections import common
from evaluation.report.sections.policies import policy_overview
from evaluation.report.text import wording
from evaluation.report.text.wording import THE_LOG

FLAT = 0.005  # a curve that stays so near 0 or 1 is not worth a plot


class _Curve(NamedTuple):
    title: str
    label: str
    caption: str


_CURVES = {
    "reward": _Curve("The reward at each step", "expected reward", "An ended episode earns 0."),
    "going": _Curve(
        "How long episodes last", "still going", "The share of episodes that reach each step."
    ),
    "effective_sample_size": _Curve(
        "The rows behind each step",
        "effective rows",
        f"{wording.EFFECTIVE_ROWS} Below the dotted line, they are too few.",
    ),
    "imbalance": _Curve(
        "Balance at each step",
        "largest difference, in standard deviations",
        "After weighting: how far the rows behind each step are from the states that it reaches.",
    ),
    "unsupported_share": _Curve(
        "Decisions that the log does not show",
        "unsupported",
        "The share of each step's decisions that the log almost never shows in such a state.",
    ),
}
"""For each column of `ReturnEstimate.steps`."""


def return_sections(findings: PolicyFindings) -> list[Section]:
    """The body of the report of `cme evaluate --episode`."""
    shown = findings.leading
    if findings.baseline:
        shown[f"{findings.baseline.name} (baseline)"] = findings.reference
    shown[THE_LOG] = findings.logged
    returns = cast(dict[str, ReturnEstimate], shown)
    return [policy_overview(findings), *step_sections(returns), _distributions(returns)]


def _plot_steps(estimates: Mapping[Any, ReturnEstimate], ax: Axes, *, column: str) -> Axes:
    """One column of each estimate's `steps`. One that is not reliable is dashed."""
    ax = styled_axes(ax, "step", _CURVES[column].label)
    entries = []
    for (name, estimate), colour in zip(estimates.items(), cycle(COLOURS)):
        reliable = estimate.reliable
        (line,) = ax.plot(estimate.steps[column], ".-" if reliable else ".--", color=colour)
        entries.append((line, name if reliable else f"{name} (not reliable)"))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if column == "effective_sample_size":
        ax.set_yscale("log")
        ax.set_ylim(bottom=min(MIN_EFFECTIVE_ROWS, ax.get_ylim()[0]) / 2)
        ax.axhline(MIN_EFFECTIVE_ROWS, color="grey", linestyle=":")
        ax.yaxis.set_major_formatter("{x:,g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    elif column == "imbalance":
        ax.axhspan(0, BALANCED, color="grey", alpha=0.1, lw=0)
    elif column != "reward":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set_ylim(bottom=0)
    add_legend(ax, entries)
    return ax


def step_sections(estimates: Mapping[str, ReturnEstimate]) -> list[Section]:
    """Plots of the course of an episode, and of overlap. A flat curve is put in words."""

    def figure(column: str) -> Block:
        curve = _CURVES[column]
        return draw(
            partial(_plot_steps, estimates, column=column), curve.caption, title=curve.title
        )

    def stays_at(level: float, column: str) -> bool:
        return all(np.allclose(e.steps[column], level, atol=FLAT) for e in estimates.values())

    no_endings = "Every episode goes on to the horizon."
    supported = (
        "At every step, almost all decisions take an action that the log shows in such a state."
    )
    balanced = "After weighting, the rows behind each step match the states that it reaches."
    course = [figure("reward"), no_endings if stays_at(1, "going") else figure("going")]
    overlap = [
        figure("effective_sample_size"),
        balanced if stays_at(0, "imbalance") else figure("imbalance"),
        supported if stays_at(0, "unsupported_share") else figure("unsupported_share"),
    ]
    return [Section("Step by step", course), Section("Overlap and balance", overlap)]


def _distributions(estimates: Mapping[str, ReturnEstimate]) -> Section:
    """The distribution of the return under each reliable policy. `estimates` has the log's too."""
    title = "The return's distribution"
    curves = {name: e.distribution for name, e in estimates.items() if e.reliable}
    if not curves:
        return Section(title, [])
    caption = (
        "The share of episodes that return at most each value, with a rough 95% band: the lower "
        "the curve, the higher the returns."
    )
    if len(curves) < len(estimates):
        caption += " Policies that are not reliable are left out."
    if estimates[THE_LOG].is_anytime:
        caption += f" {common.ONE_LOOK}"
    logged = LoggedValues(estimates[THE_LOG].scores)  # each episode's own return, if it was seen
    knots = logged.knots()
    if not len(knots):
        return Section(title, [])
    plot = partial(plots.plot_distributions, curves, label="return", knots={THE_LOG: knots})
    figure = draw(plot, caption, title="The distribution of the return")
    widest = max(np.ptp(curve.quantile(common.QUANTILES)) for curve in curves.values())
    table = common.quantile_table(
        curves, "Policy", logged=logged, precision=widest / 30, caption="Quantiles of the return."
    )
    return Section(title, [figure, table])
