"""Makes a context quick to search: its most telling columns, and fewer values in each."""

from __future__ import annotations

import numpy as np

TREE_COLUMNS = 24  # a tree's time grows with the columns, and a logging rule reads few of them
TREE_VALUES = 256  # of a column: a cut then lies within 0.2% of the rows of where it would
CUTS = (-1.6, -0.8, 0.0, 0.8, 1.6)  # in standard deviations: both tails, and the middle


def telling_columns(x: np.ndarray, labels: np.ndarray, most: int = TREE_COLUMNS) -> np.ndarray:
    """The `most` columns of x (n, d) on which one cut best separates any of the (n, m) labels.

    They are given as sorted column numbers. x is standardised.
    """
    if x.shape[1] <= most:
        return np.arange(x.shape[1])
    centred = (labels - labels.mean(axis=0)).astype(np.float32)
    centred /= np.linalg.norm(centred, axis=0) + np.finfo(np.float32).tiny
    gains = np.zeros(x.shape[1])
    x = x.astype(np.float32)
    for cut in CUTS:
        above = (x > cut).astype(np.float32)
        share = above.mean(axis=0)
        variance = np.maximum(share * (1 - share), 1 / len(x))
        gains = np.maximum(gains, np.max((centred.T @ above) ** 2, axis=0) / variance)
    return np.sort(np.argsort(-gains, kind="stable")[:most])


def coarsened(x: np.ndarray) -> np.ndarray:
    """x (n, d), with each value moved to the nearest of `TREE_VALUES` quantiles of its column.

    A tree sorts these three times as quickly. It cuts halfway between two of them, so its cuts
    part the rows of x in the same way.
    """
    coarse = np.empty(x.shape, np.float32, order="F")
    places = np.linspace(0, len(x) - 1, TREE_VALUES).astype(int)
    for j, column in enumerate(x.T):
        kept = np.unique(np.sort(column)[places])
        coarse[:, j] = kept[((kept[1:] + kept[:-1]) / 2).searchsorted(column)]
    return coarse
