"""Quantile treatment effects: the gaps between two counterfactual distributions' quantiles."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.checks.size import MIN_EVENTS
from cme.results.diagnostics import Diagnostics
from cme.results.distribution import OutcomeDistribution


def quantile_table(
    treated: OutcomeDistribution,
    control: OutcomeDistribution,
    *,
    q: np.ndarray,
    level: float,
    diagnostics: Diagnostics,
) -> pd.DataFrame:
    """A row for each probability in `q`, with a percentile interval from paired bootstrap draws.

    A row is reliable if the average effect's `diagnostics` are, and if at least `MIN_EVENTS`
    effective rows lie on each side of the quantile.
    """
    effect = treated.quantile(q) - control.quantile(q)
    draws = treated.quantile_draws(q) - control.quantile_draws(q)
    tail = (1 - level) / 2
    lower, upper = np.quantile(draws, [tail, 1 - tail], axis=0, method="inverted_cdf")
    rows_beyond = np.minimum(q, 1 - q) * diagnostics.effective_sample_size
    columns = {
        "effect": effect,
        "stderr": draws.std(axis=0),
        "lower": np.minimum(lower, effect),
        "upper": np.maximum(upper, effect),
        "treated": treated.quantile(q),
        "control": control.quantile(q),
        "reliable": diagnostics.reliable & (rows_beyond >= MIN_EVENTS),
    }
    return pd.DataFrame(columns, index=pd.Index(q, name="quantile"))
