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
    """Independent (n, ...) terms, summed into at most `BUCKETS`."""
    return by_cluster(terms, np.arange(len(terms)) % BUCKETS if len(terms) > BUCKETS else None)


def draw_errors(terms: np.ndarray, seed: int) -> np.ndarray:
    """(DRAWS, m): draws of m estimates' errors, each the sum of their (n, m) `Scores.terms` with
    random signs. One seed gives the same signs to the same rows."""
    terms = bucketed(terms)
    signs = np.random.default_rng(seed).integers(2, size=(DRAWS, len(terms))) * 2.0 - 1
    return signs @ terms


def draw_peaks(scores: Iterable[Scores], seed: int) -> np.ndarray:
    """(PEAKS,): draws of the largest |error| / standard error among estimates on the same rows.
    The errors are normal, with the scores' correlation."""
    terms = np.column_stack([bucketed(each.terms) for each in scores])
    sizes = np.linalg.norm(terms, axis=0)
    root = np.linalg.qr(
        terms / np.where(sizes > 0, sizes, 1), mode="r"
    )  # of the correlation matrix
    normals = np.random.default_rng(seed).standard_normal((PEAKS, len(root)))
    return np.abs(normals @ root).max(axis=1)


def pointwise_level(peaks: np.ndarray, level: float) -> float:
    """The level to give each estimate's own interval, so that all hold at once at `level`. It is
    that of the z which this share of the `peaks` stays under."""
    return max(level, float(erf(np.quantile(peaks, level) / 2**0.5)))
