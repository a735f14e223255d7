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
    contexts = _hashed(x)
    actions = _hashed(action)
    outcomes = _hashed(y)
    rows = _hashed(contexts, actions, outcomes)
    counts = np.bincount(rows)
    found = len(rows) - len(counts)
    least = max(FEWEST, SHARE * len(x) ** 2 / n_rows)  # a sample splits most pairs of copies
    if found < least:
        return []

    shuffled = np.random.default_rng(0).permutation(len(rows))
    by_chance = _repeats(contexts, actions[shuffled], outcomes[shuffled])
    beyond_chance = found >= AGREEMENT * _repeats(contexts) and found - by_chance >= least
    _, first = np.unique(rows, return_index=True)
    in_multiples = any(
        len(copies) >= MULTIPLES and np.gcd.reduce(copies) > 1
        for _, copies in pd.Series(counts).groupby(actions[first])
    )
    alike = _repeats(contexts[first], actions[first])
    if not (beyond_chance or in_multiples or _fine_ties(y[first, 0], counts, alike=alike)):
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
