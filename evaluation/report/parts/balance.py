"""How alike two arms are in the context: the table that a journal asks for."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from cme import SurvivalEffect, TreatmentEffect
from cme.results.display import rounded
from evaluation.report.blocks import Table
from evaluation.report.logs import LogColumns
from evaluation.report.privacy.disclosure import FEWEST_ROWS, WITHHELD

ARMS = ("treated", "control")
DIFFERENCES = ["smd_before", "smd_after"]
OPEN_ROWS = 12  # a longer table is folded


def shareable_balance(
    model: TreatmentEffect | SurvivalEffect, level: Any, log: LogColumns
) -> pd.DataFrame:
    """`TreatmentEffect.balance`, without what few rows have.

    A level that is rare in the log has no row. One that is rare in an arm has no figures, since
    even a rounded difference fits only one or two counts. The column `is_share` marks the rows
    that are about a yes or no.
    """
    if log.context is None:
        return pd.DataFrame()
    of_first = {} if log.metrics is None else {"outcome": log.outcome.name}
    table = log.redactor.table(model.balance(level, **of_first)).astype(float)
    table = table[table[_in_both_arms("n")].min(axis=1) >= FEWEST_ROWS]
    table = table.dropna(subset="smd_before")
    is_share = _is_share(table)
    is_sparse = [log.redactor.is_sparse(str(name)) for name in table.index]
    table.loc[is_sparse, [*_in_both_arms("mean", "sd", "weighted"), *DIFFERENCES]] = np.nan

    sizes = table[_in_both_arms("n")].astype(int).astype(object)
    sizes.loc[[log.redactor.is_sparse(f"{name} is missing") for name in table.index]] = None
    return table.assign(**sizes, is_share=is_share)


def _in_both_arms(*statistics: str) -> list[str]:
    return [f"{statistic}_{arm}" for statistic in statistics for arm in ARMS]


def _is_share(table: pd.DataFrame) -> pd.Series:
    """Marks the rows of a balance table that are about a yes or no, whose variance is p (1 − p)."""
    means = table[_in_both_arms("mean")].to_numpy()
    sds = table[_in_both_arms("sd")].to_numpy()
    return pd.Series(np.isclose(sds**2, means * (1 - means)).all(axis=1), table.index)


def balance_table(table: pd.DataFrame, headings: list[str]) -> Table:
    """`shareable_balance` in words. The `headings` name the treated arm and the control."""
    rows = [
        [
            str(name),
            *(_cell(row, arm) for arm in ARMS),
            *("" if np.isnan(row[each]) else f"{row[each]:z.2f}" for each in DIFFERENCES),
        ]
        for name, row in table.iterrows()
    ]
    caption = (
        "Each arm's mean (and standard deviation) or share, as logged. The last two columns are "
        "the standardised differences between the arms, before and after weighting."
    )
    if table["mean_treated"].hasnans:
        caption += f" Figures are withheld where they would show a count under {FEWEST_ROWS}."
    folded = f"The table of all {len(rows)} columns" if len(rows) > OPEN_ROWS else ""
    return Table(["Column", *headings, "Before", "After"], rows, caption, folded=folded)


def _cell(row: pd.Series, arm: str) -> str:
    mean, sd = row[f"mean_{arm}"], row[f"sd_{arm}"]
    if np.isnan(mean):
        return WITHHELD
    if row["is_share"]:
        return f"{mean:.1%}"
    precision = max(row["sd_treated"], row["sd_control"]) / 5
    return f"{rounded(mean, precision)} ({rounded(sd, precision)})"
