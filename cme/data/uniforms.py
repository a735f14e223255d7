"""A random number in (0, 1) for each row, from which its fold and its draws follow."""

from __future__ import annotations

import numpy as np

SIGNATURE_DIGITS = 7  # rows that agree to these digits are alike, whatever the columns' units


def from_ranks(ranks: np.ndarray) -> np.ndarray:
    """Evenly spaced numbers, in the order of a permutation of 0 to n − 1."""
    return (ranks + 0.5) / len(ranks)


def by_position(rows: np.ndarray, seed: int) -> np.ndarray:
    """From each row's position alone, so that a Dask partition needs no other row. It is SplitMix64
    (Steele and others, 2014)."""
    state = rows.astype(np.uint64) * 0x9E3779B97F4A7C15 + seed
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state = (state ^ (state >> shift)) * factor
    return ((state >> 12).astype(float) + 0.5) / 2**52


def by_content(
    x: np.ndarray, action: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """From each row's rank by its outcomes, its encoded context and its action. Sorting the rows,
    reordering the columns or changing their units then leaves the folds as they were."""
    # Any function of a column's values will do, so long as it tells the columns apart.
    marks = 1 + np.mean(np.sin(3 * x), axis=0) + np.mean(np.cos(5 * x), axis=0) ** 2
    signature = np.round(x @ np.sqrt(marks), SIGNATURE_DIGITS)
    keys = [*action.reshape(len(x), -1).T, signature, *y.T]
    ranks = np.argsort(np.lexsort(keys))
    return from_ranks(rng.permutation(len(x))[ranks])
