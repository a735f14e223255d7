"""How far the weighted rows are from the target population, column by column."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.findings import Finding
from cme.nuisance.featured import FeaturedLog
from cme.nuisance.weights import Weighting

MAX_IMBALANCE = 0.25  # standard deviations: the usual limit for regression to finish the job
CHANCE = 3.0  # standard errors
LEAST_SPREAD = 0.3  # a rare level is measured as one of 5% is: a few rows cannot move the answer


def balance_table(data: FeaturedLog, weighting: Weighting) -> pd.DataFrame:
    """Standardised differences from the target's means, before and after weighting."""
    target = weighting.under.columns
    labels, width = data.log.encoder.labels, len(target) - data.sample_x.shape[1]
    actions = [f"action {j + 1}" if width > 1 else "action" for j in range(width)]
    spread = np.maximum(np.append(data.deviations, np.ones(width)), LEAST_SPREAD)
    gaps = (weighting.columns - target) / spread
    frame = pd.DataFrame(gaps.T, [*(labels or [""]), *actions], ["before", "after"])
    keys = [labels[j] for j in data.log.encoder.keys.values()]
    return frame.iloc[0 if labels else 1 :].drop(index=keys)


def imbalance(table: pd.DataFrame) -> float:
    return float(np.abs(table["after"].to_numpy()).max(initial=0))


def unbalanced(table: pd.DataFrame, effective_rows: float) -> list[Finding]:
    if imbalance(table) <= max(MAX_IMBALANCE, CHANCE / max(effective_rows, 1) ** 0.5):
        return []
    problem = (
        f"After weighting, {table['after'].abs().idxmax()!r} still differs from the target "
        f"population by {imbalance(table):.2f} standard deviations. Log these actions more widely, "
        "or restrict the question to where the log has them."
    )
    return [Finding("unbalanced", problem)]
