"""The rows of a table of balance from which a count of 1 to 9 in some arm could be worked out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cme.data.columns import label_text
from cme.data.log import Log
from cme.data.numeric import NumberColumn
from evaluation.report.logs import LogColumns
from evaluation.report.privacy.disclosure import FEWEST_ROWS, is_few, parts_to_withhold


def withhold_sparse_cells(log: LogColumns, fitted: Log, arms: Sequence[np.ndarray]) -> None:
    """Tell the log's redactor which features few rows of an arm have, or lack.

    All tables of one answer then withhold the same ones, so that none fills another's gaps.

    Args:
        fitted: The estimator's own log. Of a Dask table, its sample is read.
        arms: Masks of the rows whose means the tables give.
    """
    if log.context is None:
        log.redactor.sparse = set()
        return
    frame, rows = log.context, np.arange(len(log.outcome))
    if not isinstance(frame, pd.DataFrame):
        frame, rows = fitted.sample_frame, fitted.sample
    is_sample = len(rows) < len(log.outcome)
    has_weight = True if log.weight is None else np.asarray(log.weight > 0)
    places = [np.flatnonzero((arm & has_weight)[rows]) for arm in arms]

    sparse = set()
    for kind in fitted.encoder.columns:
        name, column = kind.name, frame[kind.name]
        is_number = isinstance(kind, NumberColumn)
        if is_number and any(_few_differ(column.iloc[arm].dropna()) for arm in places):
            sparse.add(str(name))
        is_missing = column.isna().to_numpy()
        if any(is_few(is_missing[arm].sum()) or is_few((~is_missing[arm]).sum()) for arm in places):
            sparse.add(f"{name} is missing")
        if is_number and not any(each.startswith(f"{name} = ") for each in kind.labels):
            continue  # its numbers are no codes
        for level in _sparse_levels(column, places, is_sample=is_sample):
            if pd.isna(level):
                sparse |= {f"{name} is missing", f"{name} = (missing)"}
            else:
                sparse |= {f"{name}={label_text(level)}", f"{name} = {label_text(level)}"}
    log.redactor.sparse = sparse


def _few_differ(values: pd.Series) -> bool:
    """Whether there are few values, or few besides the commonest, whose total a mean would give."""
    commonest = values.iloc[: 2 * FEWEST_ROWS].mode()  # if few differ, it leads here too
    return bool(
        is_few(len(values)) or any(is_few((values != each).sum()) for each in commonest[:1])
    )


def _sparse_levels(column: pd.Series, arms: Sequence[np.ndarray], *, is_sample: bool) -> pd.Index:
    """The levels that few rows of an arm have, and those that would give them away.

    Each of the `arms` holds its rows' positions.
    """
    codes, levels = pd.factorize(column, use_na_sentinel=False)
    counts = pd.DataFrame([np.bincount(codes[arm], minlength=len(levels)) for arm in arms])
    unseen = counts.columns[(counts == 0).any()] if is_sample else []  # the log may have a few
    return levels[parts_to_withhold(counts, also=list(unseen))]
