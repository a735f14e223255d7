"""Picks the columns of a wide context that are worth searching."""

from __future__ import annotations

import numpy as np

TREE_COLUMNS = 24  # a tree's time grows with the columns, and a logging rule reads few of them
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
