"""How far the weighted rows are from the target population, column by column."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.findings import Finding
from cme.inference.scores import BEYOND_CHANCE
from cme.nuisance.featured import FeaturedLog
from cme.nuisance.weights import Weighting

MAX_IMBALANCE = 0.25  # standard deviations: the usual limit for regression to finish the job
LEAST_SD = 0.3  # a rare level is measured as one of 5% is: a few rows cannot move the answer


def balance_table(data: FeaturedLog, weighting: Weighting) -> pd.DataFrame:
    """(the logged rows' mean − the target's) / sd, for each encoded column and the action's vector.

    The column "before" is for the rows that match the target, and "after" for the weighted ones.
    """
    encoder = data.log.encoder
    target_means = weighting.under.columns
    action_width = len(target_means) - data.sample_x.shape[1]
    actions = [f"action {j + 1}" if action_width > 1 else "action" for j in range(action_width)]
    sd = np.maximum(np.append(data.deviations, np.ones(action_width)), LEAST_SD)
    differences = (weighting.columns - target_means) / sd
    names = [*(encoder.labels or [""]), *actions]
    table = pd.DataFrame(differences.T, index=names, columns=["before", "after"])
    if not encoder.labels:  # an empty context is encoded as one constant column
        table = table.iloc[1:]
    return table.drop(index=[encoder.labels[j] for j in encoder.keys.values()])  # levels' numbers


def imbalance(table: pd.DataFrame) -> float:
    """The largest standardised difference after weighting, in a `balance_table`."""
    return float(np.abs(table["after"].to_numpy()).max(initial=0))


def unbalanced(table: pd.DataFrame, effective_rows: float) -> list[Finding]:
    """A finding if a column's difference after weighting is both large and beyond chance."""
    if imbalance(table) <= max(MAX_IMBALANCE, BEYOND_CHANCE / max(effective_rows, 1) ** 0.5):
        return []
    problem = (
        f"After weighting, {table['after'].abs().idxmax()!r} still differs from the target "
        f"population by {imbalance(table):.2f} standard deviations. Log these actions more widely, "
        "or restrict the question to where the log has them."
    )
    return [Finding("unbalanced", problem)]
