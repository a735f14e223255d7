"""Draws of the error of many estimates at once, for bands and tests: the multiplier bootstrap."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from scipy.special import erf

from cme.data.units import by_cluster
from cme.inference.scores import Scores

DRAWS = 999  # so that the least p-value is 0.001
PEAKS = 10_000  # normal draws are cheap, and so many fix a critical value to 1%
BUCKETS = 2_048
"""Groups are merged into at most this many. Their sums stay independent, so the covariance is
still right, and nothing of size rows × estimates need be held."""


def bucketed(terms: np.ndarray) -> np.ndarray:
    return by_cluster(terms, np.arange(len(terms)) % BUCKETS if len(terms) > BUCKETS else None)


def draw_errors(terms: np.ndarray, seed: int) -> np.ndarray:
    """(DRAWS, m), from `Scores.terms`. One seed gives the same signs to the same rows."""
    terms = bucketed(terms)
    return (np.random.default_rng(seed).integers(2, size=(DRAWS, len(terms))) * 2.0 - 1) @ terms


def draw_peaks(scores: Iterable[Scores], seed: int) -> np.ndarray:
    """Draws of the largest standardised error among estimates on the same rows."""
    terms = np.column_stack([bucketed(each.terms) for each in scores])
    sizes = np.linalg.norm(terms, axis=0)
    root = np.linalg.qr(terms / np.where(sizes > 0, sizes, 1), mode="r")
    normals = np.random.default_rng(seed).standard_normal((PEAKS, len(root)))
    return np.abs(normals @ root).max(axis=1)


def pointwise_level(peaks: np.ndarray, level: float) -> float:
    """The level at which each estimate's own interval makes all hold at once, at `level`."""
    return max(level, float(erf(np.quantile(peaks, level) / 2**0.5)))
