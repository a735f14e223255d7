"""A context column that names the groups, or lies within them."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.data.encoder import Encoder
from cme.data.numeric import NumberColumn


def adjusts_for_groups(frame: pd.DataFrame, groups: np.ndarray, encoder: Encoder) -> bool:
    """Whether some column's levels each lie in one group, as schools or their classes do.

    A fold of whole groups would then hold only levels that the other folds lack. No level's effect
    could be fitted, and no check could see that a level fixes the action.

    An amount that differs between groups, such as a school's size, names nothing. So a number
    counts only if it is whole, and rises with the groups' own labels or counts them.
    """
    for column in encoder.columns:
        if not isinstance(column, NumberColumn):
            codes, levels = pd.factorize(frame[column.name], use_na_sentinel=False)
            if 1 < len(levels) < len(codes) and lies_within(codes, groups):
                return True
        elif column.kind == "number" and _numbers_them(frame[column.name], groups):
            return True
    return False


def lies_within(codes: np.ndarray, groups: np.ndarray) -> bool:
    """Whether the rows of each level, numbered from 0 by the (n,) `codes`, are all of one group."""
    last_group = np.empty(codes.max() + 1, groups.dtype)
    last_group[codes] = groups
    return np.array_equal(last_group[codes], groups)


def _numbers_them(column: pd.Series, groups: np.ndarray) -> bool:
    """Whether a column is one whole number for each group: rising with the groups' codes, or
    counting the groups in any order."""
    if column.dtype.kind not in "iuf" or column.isna().any():
        return False
    numbers = column.to_numpy(float)
    label = np.full(groups.max() + 1, np.nan)
    label[groups] = numbers
    own = label[~np.isnan(label)]
    is_numbering = np.all(np.diff(own) > 0) or np.all(np.diff(np.sort(own)) == 1)
    return bool(is_numbering and np.array_equal(label[groups], numbers) and not np.any(numbers % 1))
