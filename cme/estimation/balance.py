"""The table of how alike two arms are, column by column, before and after weighting."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cme.data.columns import Label, label_text
from cme.data.kinds import as_floats
from cme.data.log import Log
from cme.data.numeric import NumberColumn
from cme.data.table import as_frame
from cme.estimation.arms import Arms
from cme.estimation.levels import Pair

LISTED_LEVELS = 50  # of a category, the commonest so many get a row in the table
SUMMARIES = ("n", "mean", "sd", "weighted")  # the table has each of these for each arm


def balance_between(arms: Arms, pair: Pair) -> pd.DataFrame:
    """A row for each covariate: each arm's `SUMMARIES`, and the standardised mean differences

        smd = (the treated's mean − the controls' mean) / √((sd_treated² + sd_control²) / 2)

    The standard deviations are those before weighting. A Dask table is read on its sample.
    """
    log = arms.treated.nuisances.log
    if log.table.in_memory:
        rows = np.arange(log.n_rows)
        frame = log.encoder.align(as_frame(log.table.raw))
    else:
        rows = log.sample
        frame = log.sample_frame
    before = {arm: log.weights[rows] * (log.action[rows] == c) for arm, c in pair._asdict().items()}
    after = {arm: answer.weights[rows] for arm, answer in arms._asdict().items()}

    by_covariate = {
        name: {
            f"{summary}_{arm}": value
            for arm in Pair._fields
            for summary, value in _summaries(values, before=before[arm], after=after[arm]).items()
        }
        for name, values in _covariates(log, frame)
    }
    columns = [f"{summary}_{arm}" for summary in SUMMARIES for arm in Pair._fields]
    table = pd.DataFrame.from_dict(by_covariate, orient="index", columns=columns)
    pooled_sd = np.sqrt((table.sd_treated**2 + table.sd_control**2) / 2)
    return table.rename_axis("column").assign(
        smd_before=(table.mean_treated - table.mean_control) / pooled_sd,
        smd_after=(table.weighted_treated - table.weighted_control) / pooled_sd,
    )


def _summaries(values: np.ndarray, *, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
    """One covariate's `SUMMARIES` in one arm, whose rows have the weights `before` and `after`
    balancing. Missing values are left out."""
    is_seen = ~np.isnan(values)
    values = np.nan_to_num(values)
    before = before * is_seen
    mean = _mean(values, before)
    return {
        "n": int(np.count_nonzero(before)),
        "mean": mean,
        "sd": _mean((values - mean) ** 2, before) ** 0.5,
        "weighted": _mean(values, after * is_seen),
    }


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    """The weighted mean, or NaN if no row has weight."""
    return float(weights @ values / (weights.sum() or np.nan))


def _covariates(log: Log, frame: pd.DataFrame) -> Iterator[tuple[Label, np.ndarray]]:
    """The name and the (n,) values of each numeric column in its own units, of an indicator for
    each level of a category, and of an indicator for each column's missing values."""
    for kind in log.encoder.columns:
        if not kind.labels:  # the column never varies
            continue
        column = frame[kind.name]
        if isinstance(kind, NumberColumn):
            yield kind.name, as_floats(column, kind.kind)
        else:
            counts = column.value_counts()
            for level in sorted(counts[counts > 0].index[:LISTED_LEVELS], key=label_text):
                yield f"{kind.name}={label_text(level)}", column.isin([level]).to_numpy(float)
        if column.isna().any():
            yield f"{kind.name} is missing", column.isna().to_numpy(float)
