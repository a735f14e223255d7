"""Tests of one effect for all, against an effect that follows a ranking or a column."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import stdtr
from scipy.stats import rankdata

from cme.data.columns import Label
from cme.data.units import Units
from cme.inference.scores import Scores
from cme.learning.personal.contrast import PairRows


def least_of(pvalue: float, count: int) -> float:
    """The p-value of the least of `count` p-values (Šidák)."""
    return 1.0 if pvalue >= 1 else float(-np.expm1(count * np.log1p(-pvalue)))


def trend(contrast: PairRows, direction: np.ndarray, rising: bool = False) -> float:
    """The p-value of a score test for an effect that is linear in `direction`, (n,).

    With `rising` it is one-sided. Its standard error is the larger of the sandwich one and the
    pooled one: where events are rare, the first is too small just when a few rows happen to hold
    none.
    """
    if len(direction) < 2 or not np.ptp(direction):
        return 1.0
    weights = contrast.weights
    across = contrast.centred(direction)
    deviation = contrast.centred(contrast.pseudo_outcome)
    scores = Scores(
        weights * deviation * across, Units.of_rows(len(across), clusters=contrast.groups)
    )
    pooled = np.sqrt(np.mean(weights * deviation**2) * (weights @ across**2)) / len(weights)
    error = max(scores.sampling_error, pooled)
    if not error:
        return 1.0
    degrees = max(len(scores.terms) - 1, 1)
    z = scores.mean / error
    return float(stdtr(degrees, -z) if rising else 2 * stdtr(degrees, -abs(z)))


def by_column(contrast: PairRows, owners: list[Label]) -> pd.Series:
    """Each column's p-value, adjusted for the search among them all. A feature is tried for a
    trend in its ranks and, with over two values, for a difference between its middle and ends."""
    least: dict[Label, float] = dict.fromkeys(owners, 1.0)
    count = 0
    for owner, column in zip(owners, contrast.x.T, strict=False):
        ranks = rankdata(column) - (len(column) + 1) / 2
        for shape in [ranks, np.abs(ranks)][: len(np.unique(column)) - 1]:
            least[owner] = min(least[owner], trend(contrast, shape))
            count += 1
    names = pd.Index(list(least), name="column", tupleize_cols=False)
    return pd.Series([least_of(p, count) if count else 1.0 for p in least.values()], names)
