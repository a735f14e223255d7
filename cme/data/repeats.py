"""Rows that are copies of others, as after oversampling or a join that matched twice."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.errors import Argument, Message
from cme.findings import Finding

SHARE = 0.05  # of the rows: fewer copies narrow no interval to speak of
FEWEST = 10  # copies, below which nothing is said
AGREEMENT = 0.9  # of the rows that share a context; independent ones seldom agree on the rest
SURPRISE = 5  # times as many outcomes repeat within a context as are shared between contexts
FINE = 0.02  # the least gap between outcomes over the usual one, below which they lie on no grid
MULTIPLES = 12  # distinct rows, whose counts share a factor by chance once in 4,000 logs


def _hashed(*columns: np.ndarray) -> np.ndarray:
    """A code for each row, from 0, that is the same for equal rows."""
    frame = pd.DataFrame(np.column_stack(columns), copy=False)
    return pd.factorize(pd.util.hash_pandas_object(frame, index=False))[0]


def _repeats(*columns: np.ndarray) -> int:
    """How many rows equal an earlier one in all these columns."""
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
    """A finding, if a sample of a log of `n_rows` holds more exact copies than chance gives.

    Coarse columns repeat by chance. So the copies must outnumber those of a shuffled log, come in
    whole multiples, or be of finely measured outcomes.
    """
    values = y[:, 0]
    context = _hashed(x)
    action = _hashed(action)
    y = _hashed(y)
    rows = _hashed(context, action, y)
    least = max(FEWEST, SHARE * len(x) ** 2 / n_rows)
    counts = np.bincount(rows)
    rng = np.random.default_rng(0)
    if (found := len(rows) - len(counts)) < least:
        return []
    dealt = rng.permutation(len(rows))
    by_chance = _repeats(context, action[dealt], y[dealt])
    first = np.unique(rows, return_index=True)[1]
    arms = pd.Series(counts).groupby(action[first])
    if not (
        (found >= AGREEMENT * _repeats(context) and found - by_chance >= least)
        or any(np.gcd.reduce(copies) > 1 for _, copies in arms if len(copies) >= MULTIPLES)
        or _fine_ties(values[first], counts, alike=_repeats(context[first], action[first]))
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
