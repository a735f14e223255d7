"""The section of a report that sets the usual estimators beside its own answers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from cme import Estimate, Estimates
from cme.data.table import as_table
from cme.results.display import rounded
from evaluation.baselines import METHODS, MODEL_BASED, Baseline
from evaluation.report import wording
from evaluation.report.blocks import Section, Table
from evaluation.report.logs import LogColumns

BASELINE_ROWS = 10_000
"""The other estimators are fitted on at most this many random rows."""
TITLE = "Other estimators"


def baseline_section(
    log: LogColumns, policies: Mapping[str, Any], estimates: Mapping[str, Estimate], seed: int
) -> Section:
    """A table with a row for each method, and a column for each of the `policies`.

    `estimates` holds the report's own values, under the policies' names.
    """
    if log.context is None or log.weight is not None or log.outcome.hasnans:
        return Section(TITLE, [])  # they have nothing to adjust for, or answer another question
    if log.time is not None or log.allowed is not None:
        return Section(TITLE, [])  # they know of neither, and would disagree for that reason
    n_rows = len(log.outcome)
    sample = np.sort(np.random.default_rng(seed).permutation(n_rows)[:BASELINE_ROWS])
    try:
        others = _evaluate(log, policies, sample, seed)
    except ValueError as error:  # a sample can lack an action that the whole log has
        return Section(TITLE, [f"They could not be fitted on {len(sample):,} rows: {error}"])

    rows = [["This report", *(_starred(estimates[name]) for name in policies)]]
    for method, title in METHODS.items():
        if method in MODEL_BASED:  # their intervals would leave out their models' error
            cells = [rounded(others[n][method].value, estimates[n].stderr) for n in policies]
        else:
            cells = [_starred(log.judged(others[name][method])) for name in policies]
        rows.append([title, *cells])
    if all(np.isscalar(policy) for policy in policies.values()):
        cells = [
            rounded(log.outcome[log.action == action].mean(), estimates[name].stderr)
            for name, action in policies.items()
        ]
        rows.append(["Average of its rows, unadjusted", *cells])

    source = "a logistic regression" if log.propensity is None else "the log"
    caption = (
        f"Mean {log.outcome_name}. {wording.INTERVALS} Methods that rest on a model alone get "
        f"none. Propensities come from {source}."
    )
    if any(cell.endswith("*") for row in rows for cell in row):
        caption += " * Not reliable."
    if n_rows > len(sample):
        caption += (
            f" The other estimators ran on a random {len(sample):,} of the {n_rows:,} rows, so "
            "they are noisier than they would be on all."
        )
    opening = (
        "A cross-check: if they disagree beyond their intervals, be wary. Only the first row is "
        "fully checked for overlap, so the others can look sure where the log has nothing to say."
    )
    return Section(TITLE, [opening, Table(["Method", *policies], rows, caption)])


def _evaluate(
    log: LogColumns, policies: Mapping[str, Any], sample: np.ndarray, seed: int
) -> dict[str, Estimates]:
    """Each policy's value by every method, on the rows at the positions `sample`."""

    def sampled(values: Any) -> Any:
        has_rows = isinstance(values, pd.Series | pd.DataFrame)
        return values.iloc[sample].reset_index(drop=True) if has_rows else values

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        baseline = Baseline(random_state=seed).fit(
            as_table(log.context).take(sample).reset_index(drop=True),
            sampled(log.outcome),
            action=sampled(log.action),
            propensity=sampled(log.propensity),
            groups=sampled(log.groups),
        )
        return {name: baseline.evaluate_methods(sampled(each)) for name, each in policies.items()}


def _starred(estimate: Estimate) -> str:
    text = wording.plus_minus(estimate)
    return text if estimate.diagnostics.reliable else f"{text}*"
