"""The parts that the reports of several commands share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cme import DoseResponse, Estimate, OutcomeDistribution, Sensitivity
from cme.errors import Message
from cme.results.display import rounded
from evaluation import plots
from evaluation.plots.distributions import FEW_OUTCOMES
from evaluation.report.blocks import Block, Bullets, Figure, Section, Table
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.parts.subgroups import SubgroupEffects
from evaluation.report.privacy.disclosure import FEWEST_ROWS, LoggedValues
from evaluation.report.text import trust, wording
from evaluation.report.text.units import PLAIN, Unit
from evaluation.report.text.verdicts import Comparison

ADJUSTMENT = "What was adjusted for"
ONE_LOOK = "Unlike the intervals, these bands hold for a single look only."
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
TAIL = 0.05
"""The share at each end of a distribution whose mean is given, where quantiles would say little."""
LARGEST_ATOM = 0.1
"""An outcome of which one value has a larger share than this has no density to draw."""
BALANCED_COLUMNS = 10
"""How many columns a plot of balance shows."""


def comparisons(
    family: Mapping[Any, Comparison],
    *,
    title: str,
    label: str,
    unit: Unit = PLAIN,
    caption: str = "",
) -> list[Block]:
    """A plot of differences with their simultaneous intervals. `label` names its axis.

    If the summary merged their warnings, each one's own follow the plot.
    """
    estimates = {name: member.estimate for name, member in family.items()}
    intervals = {name: member.interval for name, member in family.items()}
    plot = partial(plots.plot_estimates, estimates, reference=0, label=label, intervals=intervals)
    if len(family) > 1:
        caption += f" {wording.ALL_AT_ONCE}"
    else:
        caption += " The bar is a 95% interval."
    named = {str(name): estimate for name, estimate in estimates.items()}
    figure = draw(plot, caption.strip(), rows=len(family), title=title, x_unit=unit)
    return [figure, *_own_warnings(named)]


def _own_warnings(estimates: Mapping[str, Estimate]) -> list[Bullets]:
    """The warnings that not all of the estimates share, unless the summary has them all."""
    warnings = [
        (name, text)
        for name, estimate in estimates.items()
        for text in estimate.diagnostics.warnings
    ]
    counts = Counter(text for _, text in warnings)
    own = [Message(f"{name}: ", text) for name, text in warnings if counts[text] < len(estimates)]
    if own and len(warnings) > len(trust.grouped_warnings(estimates)):
        return [Bullets(own, folded="Each one's own warnings")]
    return []


def subgroups(columns: Iterable[SubgroupEffects], *, label: str) -> Section:
    """For each column of --by: whether its subgroups differ, their table, and their plot."""
    blocks: list[Block] = []
    for column in columns:
        if column.groups:
            title = f"The effect of {column.subject}, by {column.column}"
            blocks += column.blocks()
            blocks += comparisons(column.groups, title=title, label=label, unit=column.unit)
    return Section("Subgroups", blocks)


def dose_response(log: LogColumns, curve: DoseResponse, caption: str) -> Block:
    """A plot of the mean outcome at each dose."""
    label = log.measure
    plot = partial(plots.plot_dose_response, curve, dose=log.action_name, label=label)
    title = f"The {label}, if everyone got each {log.action_name}"
    return draw(plot, caption, title=title, y_unit=log.scale.mean)


def why_unreliable(curves: Mapping[Any, OutcomeDistribution]) -> list[str]:
    """The reasons for which some distributions are not reliable, though their means may be."""
    findings = [each for curve in curves.values() for each in curve.diagnostics.warnings]
    return list(dict.fromkeys(each.message for each in findings if each.unreliable))


def distribution_figures(
    log: LogColumns, curves: Mapping[Any, OutcomeDistribution], remark: str = ""
) -> list[Block]:
    """Plots of the outcome's distributions. `remark` ends the first one's caption."""
    knots = log.outcomes.knots()
    if not len(knots):
        return []
    caption = (
        "Each curve gives the share of outcomes at or below a value, with a 95% band: the lower "
        f"the curve, the higher the outcomes. {remark}"
    )
    if log.anytime:
        caption += f" {ONE_LOOK}"
    plot = partial(
        plots.plot_distributions, curves, label=log.outcome_name, knots=dict.fromkeys(curves, knots)
    )
    figures: list[Block] = [draw(plot, caption, title=f"The distribution of {log.outcome_name}")]

    shares = log.outcome.value_counts(normalize=True)
    if len(shares) > FEW_OUTCOMES and shares.max() < LARGEST_ATOM:
        plot = partial(plots.plot_densities, curves, label=log.outcome_name, knots=knots)
        caption = "The same distributions, smoothed. Judge a gap by the bands of the other chart."
        figures.append(draw(plot, caption, title=f"The density of {log.outcome_name}"))
    return figures


def is_mostly_one_value(log: LogColumns) -> bool:
    """Whether over half the outcomes are the same, so that most quantiles would be too."""
    return bool(log.outcome.value_counts(normalize=True).max() > 0.5)


def distribution_tables(log: LogColumns, curves: Mapping[Any, OutcomeDistribution]) -> list[Table]:
    """Each distribution's quantiles or, for mostly one value, its share and the tails' means."""
    if not len(log.outcomes.knots()):
        return []
    outcomes = log.outcome.dropna()
    precision = float(outcomes.std()) / 10
    if not is_mostly_one_value(log):
        caption = f"Quantiles of {log.outcome_name}: each share of the rows lies below its figure."
        table = quantile_table(
            curves, "Quantile", logged=log.outcomes, precision=precision, caption=caption
        )
        return [table]

    mode = outcomes.mode().iloc[0]
    tail = max(TAIL, FEWEST_ROWS / len(outcomes))
    header = [
        "Under",
        f"Share at {wording.exact(mode)}",
        f"Mean of the lowest {tail:.0%}",
        f"Mean of the highest {tail:.0%}",
    ]
    rows = [
        [
            str(name),
            f"{curve.cdf(mode) - curve.cdf(np.nextafter(mode, -np.inf)):z.2%}",
            rounded(curve.cvar(tail, tail="lower"), precision),
            rounded(curve.cvar(tail, tail="upper"), precision),
        ]
        for name, curve in curves.items()
    ]
    return [Table(header, rows, f"The commonest {log.outcome_name}, and the tails.")]


def quantile_table(
    curves: Mapping[Any, OutcomeDistribution],
    heading: str,
    *,
    logged: LoggedValues,
    precision: float,
    caption: str,
) -> Table:
    """The `QUANTILES` of each distribution, rounded as if `precision` were their error.

    One that is a rare value among the `logged` outcomes is blurred or, far in a tail, left out.
    """
    rows = []
    for name, curve in curves.items():
        values = logged.blurred(curve.quantile(QUANTILES))
        cells = ["too few rows" if np.isnan(each) else rounded(each, precision) for each in values]
        rows.append([str(name), *cells])
    return Table([heading, *(f"{level:.0%}" for level in QUANTILES)], rows, caption)


def balance_figure(table: pd.DataFrame, title: str) -> Figure:
    """A plot of a frame with the columns `smd_before` and `smd_after`."""
    before, after = table[["smd_before", "smd_after"]].abs().max()
    caption = (
        f"The largest difference is {before:.2f} before weighting, and {after:.2f} after it. Those "
        "in the shaded strip are slight. The outcome model corrects for what is left."
    )
    if len(table) > BALANCED_COLUMNS:
        caption += f" These are the worst {BALANCED_COLUMNS} of {len(table)} columns."
    plot = partial(plots.plot_balance, table, most=BALANCED_COLUMNS)
    return draw(plot, caption, rows=min(len(table), BALANCED_COLUMNS) + 1, title=title)


def plain_averages(
    log: LogColumns, arms: Mapping[Any, tuple[np.ndarray, Estimate]], *, heading: str
) -> list[Table]:
    """For each arm's rows and estimate: what a spreadsheet would give, beside the answer."""
    if log.context is None and log.propensity is None and log.time is None:
        return []
    rows, unit = [], log.scale.mean
    for name, (is_own, estimate) in arms.items():
        is_own = is_own & log.informative.to_numpy()
        if is_own.any():
            weights = None if log.weight is None else log.weight[is_own]
            average = np.average(log.outcome[is_own], weights=weights)
            means = unit.rounded(average, estimate.stderr), wording.plus_minus(estimate, unit=unit)
            rows.append([str(name), f"{is_own.sum():,}", *means])
    caption = (
        f"The {log.measure}. A plain average is that of the rows that got the action. "
        "Where the estimate differs, those rows were not like the rest."
    )
    header = [heading, log.row_noun.capitalize(), "Plain average", "Estimate"]
    return [Table(header, rows, caption)] if rows else []


def sensitivity(subject: str, bound: Sensitivity | None) -> Section:
    """How strong a hidden confounder must be to explain `subject`. None: it is unreliable."""
    title = "What a hidden confounder could do"
    if bound is None:
        return Section(title, ["The estimate is not reliable, so there is no result to overturn."])
    blocks: list[Block] = [
        f"The log cannot show whether one exists, only how strong it must be to explain {subject}.",
        Bullets(bound.lines()),
    ]
    if bound.interval_robustness_value:
        caption = (
            "A hidden confounder with strengths in the shaded region could account for the result. "
            "The bound is a worst case (Chernozhukov et al. 2022)."
        )
        plot = partial(plots.plot_sensitivity, bound)
        blocks.append(draw(plot, caption, title="Confounders that would overturn the result"))
    return Section(title, blocks)
