"""Rows that are copies of others, as after oversampling or a join that matched twice."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.errors import Argument, Message
from cme.findings import Finding

SHARE, FEWEST = 0.05, 10  # of the rows, and rows: fewer copies narrow no interval to speak of
AGREEMENT = 0.9  # of the rows that share a context; independent ones seldom agree on the rest
SURPRISE = 5  # times as many outcomes repeat within a context as are shared between contexts
FINE = 0.02  # the least gap between outcomes over the usual one, below which they lie on no grid
MULTIPLES = 12  # distinct rows, whose counts share a factor by chance once in 4,000 logs


def _hashed(*columns: np.ndarray) -> np.ndarray:
    frame = pd.DataFrame(np.column_stack(columns), copy=False)
    return pd.factorize(pd.util.hash_pandas_object(frame, index=False))[0]


def _repeats(*columns: np.ndarray) -> int:
    return len(columns[0]) - int(_hashed(*columns).max()) - 1


def _fine_ties(y: np.ndarray, counts: np.ndarray, alike: int) -> bool:
    """Whether outcomes repeat that are too finely measured to tie. `y` and `counts` are of the
    distinct rows, of which `alike` differ from an earlier one in the outcome alone."""
    gaps = np.diff(np.unique(y[~np.isnan(y)]))
    shared = len(y) - len(gaps)
    if np.sum(counts > 1) < FEWEST + SURPRISE * shared or alike < len(y) / 2:
        return False
    return bool(gaps.min() < FINE * np.median(gaps))


def repeated_rows(x: np.ndarray, action: np.ndarray, y: np.ndarray, n_rows: int) -> list[Finding]:
    """For a sample of a log of `n_rows`. Coarse columns repeat by chance, so the repeats must
    pass those of the log dealt out again, come in whole multiples, or be of fine outcomes."""
    context, action, values, y = _hashed(x), _hashed(action), y[:, 0], _hashed(y)
    rows, least = _hashed(context, action, y), max(FEWEST, SHARE * len(x) ** 2 / n_rows)
    counts, rng = np.bincount(rows), np.random.default_rng(0)
    if (found := len(rows) - len(counts)) < least:
        return []
    dealt = rng.permutation(len(rows))
    by_chance, first = _repeats(context, action[dealt], y[dealt]), np.unique(rows, True)[1]
    arms = pd.Series(counts).groupby(action[first])
    if not (
        (found >= AGREEMENT * _repeats(context) and found - by_chance >= least)
        or any(np.gcd.reduce(own) > 1 for _, own in arms if len(own) >= MULTIPLES)
        or _fine_ties(values[first], counts, _repeats(context[first], action[first]))
    ):
        return []
    among = f"{found:,} of {len(rows):,} {'sampled ' * (len(rows) < n_rows)}rows"
    message = Message(
        f"{among} repeat another row exactly, as after oversampling. They count as new evidence, "
        "so the intervals are too narrow. Label each row and its copies alike in ",
        Argument("groups"),
        ", or keep one of each and give it a ",
        Argument("sample_weight"),
        ".",
    )
    return [Finding("repeated_rows", message)]
