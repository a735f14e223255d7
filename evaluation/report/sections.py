"""The sections that the pages of policies and of effects share."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from cme import Estimate, OutcomeDistribution, Sensitivity
from cme.data.table import as_table
from cme.errors import Message
from cme.results.display import rounded
from evaluation import plots
from evaluation.baselines import METHODS, Baseline
from evaluation.report import wording
from evaluation.report.blocks import Block, Bullets, Section, Table
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.verdicts import Comparison

BASELINE_ROWS = 10_000


def comparisons(family: Mapping[Any, Comparison], label: str, caption: str) -> list[Block]:
    """Differences that are judged together, with the intervals that decide their verdicts."""
    joint = (
        "The 95% intervals hold all at once." if len(family) > 1 else "The bar is a 95% interval."
    )
    estimates = {name: member.estimate for name, member in family.items()}
    ends = {name: member.interval for name, member in family.items()}
    return intervals(estimates, label, f"{caption} {joint}", ends)


def intervals(
    estimates: Mapping[str, Estimate],
    label: str,
    caption: str,
    ends: Mapping[str, tuple[float, float]] | None = None,
) -> list[Block]:
    """Differences around zero, and each one's own warnings where the summary merged them."""
    plot = partial(plots.plot_estimates, estimates, reference=0, label=label, intervals=ends)
    blocks: list[Block] = [draw(plot, caption, len(estimates))]
    found = [(n, text) for n, e in estimates.items() for text in e.diagnostics.warnings]
    carriers = Counter(text for _, text in found)
    each = [Message(f"{name}: ", text) for name, text in found if carriers[text] < len(estimates)]
    if each and len(found) > len(wording.grouped_warnings(estimates)):
        blocks.append(Bullets(each, folded="Each one's own warnings"))
    return blocks


def distributions(
    log: LogColumns, compute: Callable[[], Mapping[Any, OutcomeDistribution]], remark: str = ""
) -> list[Block]:
    """The curves and their quantiles. `compute` is not called for an outcome of two values."""
    if log.outcome.nunique() <= 2:
        return [f"{log.outcome_name} takes at most two values, so its mean says all there is."]
    curves, usual = compute(), log.outcome.mode().iloc[0]
    caption = (
        "Each curve gives the share of outcomes at or below a value, with a 95% band: the lower "
        f"the curve, the higher the outcomes. {remark}"
    )
    figure = draw(partial(plots.plot_distributions, curves, label=log.outcome_name), caption)
    scale = float(log.outcome.std()) / 10
    if (log.outcome.dropna() == usual).mean() > 0.5:  # most quantiles would all be that one value
        header = [
            f"Share at {wording.exact(usual)}",
            "Mean of the lowest 5%",
            "Mean of the highest 5%",
        ]
        rows = [
            [
                str(name),
                f"{curve.cdf(usual) - curve.cdf(np.nextafter(usual, -np.inf)):z.2%}",
                *(rounded(curve.cvar(0.05, tail), scale) for tail in ("lower", "upper")),
            ]
            for name, curve in curves.items()
        ]
    else:
        levels = (0.05, 0.25, 0.5, 0.75, 0.95)
        header = [f"{level:.0%}" for level in levels]
        rows = [
            [str(name), *(rounded(value, scale) for value in curve.quantile(levels))]
            for name, curve in curves.items()
        ]
    caption = f"Points of each distribution of {log.outcome_name}."
    return [figure, Table(["Under", *header], rows, caption)]


def balance(estimates: Mapping[str, Estimate]) -> Section:
    blocks: list[Block] = []
    for name, estimate in estimates.items():
        table = estimate.diagnostics.balance
        if table is not None and len(table):
            before, after = table.abs().max()[["before", "after"]]
            caption = f"{name}: the largest difference goes from {before:.2f} to {after:.2f}."
            caption += f" These are the worst 10 of {len(table)} columns." * (len(table) > 10)
            plot = partial(plots.plot_balance, estimate.diagnostics, most=10)
            blocks.append(draw(plot, caption, min(len(table), 10) + 1))
    opening = (
        "The rows that took an action differ from the population that the estimate is about. "
        "Weighting should bring each difference into the shaded strip."
    )
    return Section("Balance before and after weighting", [opening, *blocks] if blocks else [])


def baselines(
    log: LogColumns, policies: Mapping[str, Any], estimates: Mapping[str, Estimate], seed: int
) -> Section:
    """The usual estimators on the same policies, fitted on at most `BASELINE_ROWS` rows."""
    title, n = "Other estimators", len(log.outcome)
    if log.context is None or log.weight is not None or log.outcome.hasnans:
        return Section(title, [])  # they have nothing to adjust for, or answer another question
    rows = np.sort(np.random.default_rng(seed).permutation(n)[:BASELINE_ROWS])

    def part(values: Any) -> Any:
        is_column = isinstance(values, pd.Series | pd.DataFrame)
        return values.iloc[rows].reset_index(drop=True) if is_column else values

    context = as_table(log.context).take(rows).reset_index(drop=True)
    columns = map(part, (log.outcome, log.action, log.propensity, log.groups))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            baseline = Baseline(random_state=seed).fit(context, *columns)
            answers = [baseline.evaluate_methods(part(policy)) for policy in policies.values()]
    except ValueError as error:  # a sample can lack an action that the whole log has
        return Section(title, [f"They could not be fitted on {len(rows):,} rows: {error}"])
    ours = [estimates[name] for name in policies]
    table = [["This report", *map(_starred, ours)]]
    for method, name in METHODS.items():
        found = [answer[method] for answer in answers]
        if method in ("direct", "plain"):  # their intervals leave out their models' error
            table.append(
                [name, *(rounded(e.value, o.stderr) for e, o in zip(found, ours, strict=True))]
            )
        else:
            table.append([name, *map(_starred, found)])
    if all(map(np.isscalar, policies.values())):
        means = [log.outcome[log.action == policy].mean() for policy in policies.values()]
        cells = (rounded(mean, our.stderr) for mean, our in zip(means, ours, strict=True))
        table.append(["Average of its rows, unadjusted", *cells])
    source = "a logistic regression" if log.propensity is None else "the log"
    caption = (
        f"Mean {log.outcome_name}. {wording.INTERVALS} Methods that rest on a model alone get "
        f"none. Propensities come from {source}."
    )
    if any(cell.endswith("*") for row in table for cell in row):
        caption += " * Not reliable."
    if n > len(rows):
        caption += (
            f" The other estimators ran on a random {len(rows):,} of the {n:,} rows, so they are "
            "noisier than they would be on all."
        )
    opening = (
        "A cross-check: if they disagree beyond their intervals, be wary. Only the first row is "
        "fully checked for overlap, so the others can look sure where the log has nothing to say."
    )
    return Section(title, [opening, Table(["Method", *policies], table, caption)])


def _starred(estimate: Estimate) -> str:
    return wording.plus_minus(estimate) + "*" * (not estimate.diagnostics.reliable)


def sensitivity(subject: str, bound: Sensitivity | None) -> Section:
    title = "What a hidden confounder could do"
    if bound is None:
        return Section(title, ["No estimate is reliable, so there is no result to overturn."])
    blocks: list[Block] = [
        f"The log cannot show whether one exists, only how strong it must be to explain {subject}.",
        Bullets(bound.lines()),
    ]
    if bound.interval_robustness_value:
        caption = (
            "A hidden confounder with strengths in the shaded region could account for the result. "
            "The bound is a worst case (Chernozhukov et al. 2022)."
        )
        blocks.append(draw(partial(plots.plot_sensitivity, bound), caption))
    return Section(title, blocks)


def assumptions(log: LogColumns, *more: str) -> Section:
    confounding = (
        "No hidden confounding: all that drove both the action and the outcome is in the context."
        if log.propensity is None
        else f"{log.propensity.name} holds the true chance of each logged action."
    )
    if log.randomized and log.propensity is None:
        causes = "chance" if log.context is None else "chance and the context"
        confounding = f"In the experiment, {causes} alone decided each row's action."
    independence = (
        "Rows are independent. If one user has many rows, pass --groups."
        if log.groups is None
        else f"Rows with different values of {log.groups.name} are independent."
    )
    unchecked = [confounding]
    if log.context is not None:
        unchecked.append("Each context column was known before the action.")
    if log.outcome.hasnans:
        unchecked.append("Given the context and the action, which outcomes are missing is chance.")
    items = [
        *(f"{text} This is not checked." for text in unchecked),
        "Overlap: the log took the action in question on rows of every kind that would get it. "
        "This is what “reliable” checks, with the size of the sample.",
        independence,
        "One row's action changes no other row's outcome, and the future resembles the log.",
    ]
    return Section("Assumptions", [Bullets([*items, *more])])
