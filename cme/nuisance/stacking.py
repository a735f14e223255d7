"""Mixes models by what each earns on rows that it did not see."""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls


def stack(predictions: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The shares s ≥ 0 that minimise Σ weight · (y − predictions · s)², and that least error.
    `predictions` is (n, k), and held out."""
    both = np.column_stack([predictions, y])
    gram = [(weights * both[:, j]) @ both for j in range(both.shape[1])]
    values, axes = np.linalg.eigh(gram)
    root = np.sqrt(np.abs(values))[:, None] * axes.T  # k + 1 rows with the same sums of products
    shares, error = nnls(root[:, :-1], root[:, -1])
    return shares, error**2
