"""Where the outcome is far noisier than elsewhere, so that those rows can count for less.

Wealth and spend vary a hundred times as much among the rich as among the rest. A fit that takes the
noise to be even mistakes a few such rows for a large effect, and is sure of it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from cme.compute.marginal import sparse_fit
from cme.learning.personal.contrast import INDEX_ROWS, PairRows

MOST_COLUMNS = 20  # of the index
BAND_ROWS = 25  # that share a variance, so that no row's own outcome sets its weight
TOLERATED = 2.0  # times the usual variance; milder differences are left alone
TRUSTED = 5.0  # times the mean variance: beyond it the outcome regression follows single rows


@dataclass(frozen=True, eq=False)
class NoiseDiscount:
    """d(x) = min(1, `TOLERATED` × (the mean of σ)² / σ²(x)), for the residuals' variance σ²(x).

    σ² rises along an index: a sparse sum of some `columns` and of their sizes, fitted to
    √|residual|, which a few large outcomes cannot sway. `values` holds d at the index's `knots`,
    and `trusts` the `trust` there. d stops at 1, or the effect's model would serve only the rows
    that have next to no noise.
    """

    columns: np.ndarray
    slopes: np.ndarray
    knots: np.ndarray
    values: np.ndarray
    trusts: np.ndarray

    @classmethod
    def none(cls) -> NoiseDiscount:
        """d(x) = 1, which reads no column."""
        empty, one = np.zeros(0, int), np.ones(1)
        return cls(columns=empty, slopes=empty, knots=one, values=one, trusts=one)

    @classmethod
    def fit(cls, pair: PairRows) -> NoiseDiscount:
        n, roots = len(pair.rows), np.sqrt(np.abs(pair.residuals[:INDEX_ROWS]))
        if n < 2 * BAND_ROWS or not pair.x.shape[1] or not np.ptp(roots):
            return cls.none()
        x, roots = pair.x[:INDEX_ROWS], roots - roots.mean()
        pull = np.maximum(np.abs(roots @ x), np.abs(roots @ np.abs(x)))
        columns = np.argsort(-pull, kind="stable")[:MOST_COLUMNS]
        shapes = _shapes(pair.x[:, columns])
        slopes, _ = sparse_fit(shapes[:INDEX_ROWS], roots, free=np.ones((len(roots), 1)))

        index = shapes @ slopes
        band = np.unique_inverse(np.sort(index).searchsorted(index) * (n // BAND_ROWS) // n)[1]
        sizes, squares = np.bincount(band), pair.residuals**2
        variance = isotonic_regression(np.bincount(band, squares) / sizes, weights=sizes).x
        tolerated = TOLERATED * np.average(np.sqrt(variance), weights=sizes) ** 2
        trusted = TRUSTED * squares.mean()
        if variance.max() <= min(tolerated, trusted):
            return cls.none()
        return cls(
            columns,
            slopes,
            knots=np.bincount(band, index) / sizes,
            values=tolerated / np.maximum(variance, tolerated),
            trusts=trusted / np.maximum(variance, trusted),
        )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.interp(self._index(x), self.knots, self.values)

    def trust(self, x: np.ndarray) -> np.ndarray:
        """min(1, `TRUSTED` × the mean of σ² / σ²(x)): how much to keep of a fit that took the
        noise to be even."""
        return np.interp(self._index(x), self.knots, self.trusts)

    def _index(self, x: np.ndarray) -> np.ndarray:
        return _shapes(x[:, self.columns]) @ self.slopes


def _shapes(x: np.ndarray) -> np.ndarray:
    return np.hstack([x, np.abs(x)], dtype=float)
