"""An outcome model for a sharp interaction of two columns, such as their ratio.

The kernel spreads its landmarks over all the columns, and boosting's steps follow a steep trend
poorly. So both can leave such a pattern in the residuals, where it acts as a hidden confounder.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtri

from cme.linalg.blocks import groups_of, one_blas_thread
from cme.nuisance.screening import telling_columns

BINS = 6  # a side, of the grid that screens a pair
LEAST_SHARE = 0.1  # of the squared residuals, which the best pair's grid must explain
KNOTS = 12  # a side, of the fitted surface: a few rows a knot on a short log
PENALTIES = (0.01, 0.1, 1.0)  # in rows, on the steps between neighbouring knots
LEVEL, LINE = 0.02, 0.1  # of that penalty: on a knot's own height, and on a column's slope


def _ranks(x: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    """Each value's place among its column's logged ones, strictly between 0 and 1."""
    return np.column_stack([np.interp(own, *each) for own, each in zip(x.T, columns, strict=True)])


def _places(column: np.ndarray) -> np.ndarray:
    """(2, k): the different values, and their middle ranks."""
    values, counts = np.unique(column, return_counts=True)
    return np.array([values, (np.cumsum(counts) - counts / 2) / len(column)])


def _pair(ranks: np.ndarray, action: np.ndarray, residuals: np.ndarray) -> tuple[int, int] | None:
    """The two columns whose grid of means, one for each action, explains most of the residuals."""
    (n, d), gains = ranks.shape, 0.0
    bins = ((BINS * ranks).astype(int)[:, :, None] == np.arange(BINS)).reshape(n, -1)
    for _, rows in groups_of(action):
        own, left = bins[rows].astype(np.float32), residuals[rows].astype(np.float32)
        counts, sums, squares = ((own.T * left**power) @ own for power in range(3))
        gains = gains + (sums**2 - squares) / np.maximum(counts, 1)  # 0 on average for noise
    by_pair = np.triu(np.reshape(gains, (d, BINS, d, BINS)).sum(axis=(1, 3)), 1)
    best = divmod(int(by_pair.argmax()), d)
    return best if by_pair[best] > LEAST_SHARE * (residuals @ residuals) else None


def _features(x: np.ndarray, ranks: np.ndarray, pair: tuple[int, int]) -> np.ndarray:
    knots = np.arange(KNOTS)
    left, right = (np.maximum(1 - np.abs(ranks[:, [j]] * knots[-1] - knots), 0) for j in pair)
    tents = (left[:, :, None] * right[:, None]).reshape(len(x), -1)
    return np.column_stack([np.ones(len(x)), x, ndtri(ranks), tents])


def _penalty(width: int) -> np.ndarray:
    steps, eye = np.diff(np.eye(KNOTS), axis=0), np.eye(KNOTS)
    rough = np.kron(steps.T @ steps, eye) + np.kron(eye, steps.T @ steps)
    return block_diag(LINE * np.eye(width - KNOTS**2), rough + LEVEL * np.eye(KNOTS**2))


@dataclass(frozen=True)
class Surface:
    """For each action, a ridge regression on the `searched` columns, on their normal scores, and
    on a grid over the ranks of one `pair`. `coefficients` is (actions, features)."""

    searched: np.ndarray
    places: list[np.ndarray]
    pair: tuple[int, int]
    coefficients: np.ndarray

    def predict(self, design: np.ndarray) -> np.ndarray:
        """`design` holds the context, and last the action's code."""
        x, beta = design[:, self.searched], self.coefficients[design[:, -1].astype(int)]
        return np.vecdot(_features(x, _ranks(x, self.places), self.pair), beta)


def fit_surfaces(
    x: np.ndarray,
    action: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    fold: np.ndarray,
    rival: np.ndarray,
    n_actions: int,
) -> list[Surface]:
    """One for each fold, from the other folds. The list is empty if no pair explains enough of
    what the `rival` held-out predictions miss."""
    x = x[:, searched := telling_columns(x, y[:, None])]
    ranks = _ranks(x, places := [_places(column) for column in x.T])
    with one_blas_thread():
        if not (pair := _pair(ranks, action, (y - rival) * np.sqrt(weights))):
            return []
        design = _features(x, ranks, pair)
        both, width = np.column_stack([design, y]), design.shape[1]
        sums = np.zeros((fold.max() + 1, n_actions, width, width + 1))
        for code, rows in groups_of(fold.astype(int) * n_actions + action):
            sums[divmod(code, n_actions)] = (design[rows].T * weights[rows]) @ both[rows]
        others, penalty = sums.sum(axis=0) - sums, _penalty(width)
        fits = [
            np.linalg.solve(others[..., :-1] + each * penalty, others[..., -1:])[..., 0]
            for each in PENALTIES
        ]
    best = min(fits, key=lambda beta: (y - np.vecdot(design, beta[fold, action])) ** 2 @ weights)
    return [Surface(searched, places, pair, beta) for beta in best]
