"""How alike the compared rows are, and what a hidden confounder could do."""

from __future__ import annotations

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from pandas import DataFrame

from cme import Diagnostics, Sensitivity
from evaluation.axes import BLUE, COLOURS, GREY, ORANGE, add_legend, name_rows, styled_axes
from evaluation.report.privacy.disclosure import pooled_histogram

BALANCED = 0.1
"""The usual limit for a standardised mean difference."""
PROPENSITY_BINS = 25


def plot_balance(
    balance: Diagnostics | DataFrame, ax: Axes | None = None, *, most: int = 15
) -> Axes:
    """Standardised differences before and after weighting, for the `most` columns furthest off.

    The frame of `TreatmentEffect.balance` compares two arms. An estimate's `diagnostics` compare
    the rows behind it with its population.
    """
    if isinstance(balance, DataFrame):
        table = balance[["smd_before", "smd_after"]].set_axis(["before", "after"], axis=1).dropna()
    else:
        table = balance.balance
    if table is None or table.empty:
        raise ValueError("There is no balance to draw: no context column was weighted.")
    ax = styled_axes(ax, "difference, in standard deviations")
    sizes = table.abs()
    worst_first = np.argsort(-sizes.max(axis=1).to_numpy(), kind="stable")
    sizes = sizes.iloc[worst_first[:most]]
    rows = np.arange(len(sizes))
    ax.axvspan(0, BALANCED, color=GREY, alpha=0.1, lw=0)
    ax.hlines(rows, sizes["before"], sizes["after"], color=GREY, lw=0.7)
    (before,) = ax.plot(sizes["before"], rows, "o", ms=5, color=ORANGE, mfc="white", clip_on=False)
    (after,) = ax.plot(sizes["after"], rows, "o", ms=5, color=BLUE, clip_on=False)
    ax.set_xlim(0, max(0.15, 1.05 * sizes.to_numpy().max()))
    name_rows(ax, sizes.index)
    add_legend(ax, [(before, "before"), (after, "after weighting")])
    return ax


def plot_propensities(
    propensities: DataFrame, ax: Axes | None = None, *, label: str = "propensity score"
) -> Axes:
    """The frame from `TreatmentEffect.propensities`, as a histogram for each arm.

    Bars are merged until each holds ten rows. Where only one arm has rows, the two do not overlap.
    """
    ax = styled_axes(ax, label, "density")
    edges = np.linspace(0, 1, PROPENSITY_BINS + 1)
    arms = propensities.groupby("arm", sort=False, observed=True)["propensity"]
    entries = []
    for (arm, scores), colour in zip(arms, cycle(COLOURS)):
        density, own_edges = pooled_histogram(scores.to_numpy(), edges)
        ax.stairs(density, own_edges, color=colour, alpha=0.2, fill=True)
        entries.append((ax.stairs(density, own_edges, color=colour, lw=1.4), arm))
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax, entries)
    return ax


def plot_sensitivity(sensitivity: Sensitivity, ax: Axes | None = None) -> Axes:
    """The strengths of a hidden confounder that could overturn an estimate: those past the line.

    Each benchmark column is a point.
    """
    ax = styled_axes(
        ax, "share of the choice of action explained", "share of the outcome explained"
    )
    strengths = [3 * sensitivity.robustness_value, *1.3 * sensitivity.observed.to_numpy().ravel()]
    top = float(np.clip(max(strengths), 0.01, 0.995))
    action = np.linspace(top / 400, top, 400)
    entries = []
    for name, strength, style in (
        ("overturns the estimate", sensitivity.robustness_value, "-"),
        ("overturns the interval", sensitivity.interval_robustness_value, "--"),
    ):
        if strength:  # the curve of equal bias through the point (strength, strength)
            outcome = strength**2 / max(1 - strength, 1e-12) * (1 - action) / action
            entries.append((ax.plot(action, outcome, style, color=ORANGE)[0], name))
            ax.fill_between(action, np.minimum(outcome, top), top, color=ORANGE, alpha=0.08, lw=0)
    for (column, row), marker in zip(sensitivity.observed.iterrows(), cycle("osD^v")):
        (point,) = ax.plot(row["action"], row["outcome"], marker, color=BLUE, clip_on=False)
        entries.append((point, f"as strong as {column}"))
    ax.set(xlim=(0, top), ylim=(0, top))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    if entries:
        add_legend(ax, entries)
    return ax
