"""From a column of --by to a subgroup for each row."""

from itertools import pairwise

import numpy as np
import pandas as pd

from cme.data.categories import GAP_LEVEL
from cme.data.columns import label_text
from cme.data.subgroups import MAX_SUBGROUPS
from cme.data.times import CLOCK_TIMES, DURATIONS, as_seconds, time_form
from evaluation.report.privacy.disclosure import OTHERS, LoggedValues, common_levels
from evaluation.report.text.wording import exact

MAX_NUMBERED_SUBGROUPS = 12
"""A column of more different numbers or times is cut at its quartiles."""


def subgroups(column: pd.Series) -> pd.Series:
    """A label for each row: its value or, among many numbers or times, its quarter of them.

    Gaps are a subgroup, and so are all rare levels together.
    """
    is_ordered = column.dtype.kind in "iuf" or time_form(column) is not None
    if is_ordered and column.nunique() > MAX_NUMBERED_SUBGROUPS:
        column = _quarters(column)
    if column.hasnans:
        column = _as_text(column).fillna(GAP_LEVEL)
    is_common = column.isin(common_levels(column))
    if not is_common.all():
        column = _as_text(column).where(is_common, OTHERS)
    if column.nunique() > MAX_SUBGROUPS:
        raise ValueError(f"--by has over {MAX_SUBGROUPS} levels. Merge some of them in the file.")
    return column


def _as_text(column: pd.Series) -> pd.Series:
    return column.astype(object).map(label_text, na_action="ignore")


def _quarters(column: pd.Series) -> pd.Series:
    """Labels such as "1: up to 31.5", "2: over 31.5 to 44" and "4: over 58". Gaps stay gaps.

    The cuts lie near the quartiles, and are no single row's value.
    """
    form, quartiles = time_form(column), [0.25, 0.5, 0.75]
    if form:
        numbers = as_seconds(column)
        exact_cuts = numbers.quantile(quartiles, interpolation="lower")
        cuts = np.unique(LoggedValues(numbers).top_coded(exact_cuts))
    else:
        numbers = column.astype(float)
        cuts = LoggedValues(numbers).quantiles(quartiles)

    if form == DURATIONS:
        texts = [str(pd.Timedelta(seconds=round(cut, 3))) for cut in cuts]
    elif form:
        style = "%Y-%m-%d" if np.all(np.diff(cuts) >= 86_400) else "%Y-%m-%d %H:%M:%S"
        style = "%H:%M:%S" if form == CLOCK_TIMES else style
        texts = [pd.Timestamp(int(cut // 1), unit="s").strftime(style) for cut in cuts]
    else:
        texts = [exact(cut) for cut in cuts]
    between = [f"over {low} to {high}" for low, high in pairwise(texts)]
    ranges = [f"up to {texts[0]}", *between, f"over {texts[-1]}"]
    names = np.array([f"{number}: {text}" for number, text in enumerate(ranges, 1)], dtype=object)
    quarter = np.searchsorted(cuts, numbers)
    return pd.Series(names[quarter], column.index, name=column.name).where(column.notna())
