"""How alike two arms are: the table that a journal asks for, and the propensities."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cme import SurvivalEffect, TreatmentEffect
from cme.results.display import rounded
from evaluation.report.blocks import Block, Table
from evaluation.report.disclosure import FEW, FEWEST_ROWS
from evaluation.report.levels import arm_rows
from evaluation.report.logs import LogColumns

ARMS = ("treated", "control")
OPEN_ROWS = 12  # a longer table is folded


def _is_share(table: pd.DataFrame) -> pd.Series:
    """Marks the rows of a balance table that are about a yes or no, whose variance is p (1 − p)."""
    means, sds = (table[[f"{name}_{arm}" for arm in ARMS]].to_numpy() for name in ("mean", "sd"))
    return pd.Series(np.isclose(sds**2, means * (1 - means)).all(axis=1), table.index)


def shareable_balance(
    model: TreatmentEffect | SurvivalEffect, level: Any, log: LogColumns
) -> pd.DataFrame:
    """`TreatmentEffect.balance`, without what few rows have.

    A rare level has no row. Where it is rare in one arm, that arm's figures are NaN. The column
    `is_share` marks the rows that are about a yes or no.
    """
    if log.context is None:
        return pd.DataFrame()
    of_first = {} if log.metrics is None else {"outcome": log.outcome.name}
    table = log.redactor.table(model.balance(level, **of_first)).astype(float)
    table = table[table[["n_treated", "n_control"]].min(axis=1) >= FEWEST_ROWS]
    table = table.dropna(subset="smd_before").astype({"n_treated": int, "n_control": int})
    is_share = _is_share(table)
    for arm in ARMS:
        mean = table[f"mean_{arm}"]
        minority = (np.minimum(mean, 1 - mean) * table[f"n_{arm}"]).round()
        is_rare = is_share & (minority > 0) & (minority < FEWEST_ROWS)
        table.loc[is_rare, [f"mean_{arm}", f"sd_{arm}", f"weighted_{arm}"]] = np.nan
    return table.assign(is_share=is_share)


def _cell(row: pd.Series, arm: str) -> str:
    mean, sd = row[f"mean_{arm}"], row[f"sd_{arm}"]
    if np.isnan(mean):
        return f"{FEW} rows" if row[f"n_{arm}"] else ""
    if row["is_share"]:
        return f"{mean:.1%}"
    precision = max(row["sd_treated"], row["sd_control"]) / 5
    return f"{rounded(mean, precision)} ({rounded(sd, precision)})"


def _balance_table(table: pd.DataFrame, headings: list[str]) -> Table:
    rows = [
        [
            str(name),
            *(_cell(row, arm) for arm in ARMS),
            f"{row['smd_before']:z.2f}",
            f"{row['smd_after']:z.2f}",
        ]
        for name, row in table.iterrows()
    ]
    caption = (
        "Each arm's mean (and standard deviation) or share, as logged. The last two columns are "
        "the standardised differences between the arms, before and after weighting."
    )
    folded = f"The table of all {len(rows)} columns" if len(rows) > OPEN_ROWS else ""
    return Table(["Column", *headings, "Before", "After"], rows, caption, folded=folded)


def arm_blocks(model: TreatmentEffect | SurvivalEffect, level: Any, log: LogColumns) -> list[Block]:
    """The balance of a level and the control, as a plot and a table, and their propensities."""
    from evaluation import plots
    from evaluation.report import sections
    from evaluation.report.page import draw

    control, table = model.control_, shareable_balance(model, level, log)
    if table.empty:
        return []
    title = f"How {log.named(level)} and {log.named(control)} differ in the context"
    blocks: list[Block] = [sections.balance_figure(table, title)]
    treated, controls = arm_rows(log, level, control), arm_rows(log, control, level)
    scores = model.propensities(level)
    scores = scores[(treated | controls)[scores.index]]
    if scores["propensity"].round(2).nunique() > 1:
        scores = scores.sort_values("arm", key=lambda arms: arms != level)
        named = scores.assign(arm=scores["arm"].map({a: log.named(a) for a in (level, control)}))
        label = f"chance of {log.named(level)}, given the context"
        caption = "Where only one arm has rows, the two cannot be compared."
        plot = partial(plots.plot_propensities, named, label=label)
        blocks.append(draw(plot, caption, title="Propensity scores, by arm"))
    headings = [
        f"{log.named(arm)} ({log.counted(rows)})"
        for arm, rows in ((level, treated), (control, controls))
    ]
    return [*blocks, _balance_table(table, headings)]
