"""A first look at the columns: the pairs in which an action bends, and the ones that are skewed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from cme.compute.ridge import Ridge
from cme.nuisance.holes.views import NORMAL_SCORES

BIN_EDGES = np.array([-np.inf, -1, -0.45, 0, 0.45, 1, np.inf])  # even, if x is standard normal
SKEWED = 1.0  # past this skewness, a column is more likely in a ratio than in a sum


@dataclass(frozen=True)
class Screen:
    """What some rows show of their d columns. It is the same for an action and for its opposite.

    Attributes:
        pair_errors: (d, d): by how many standard errors the action strays from a linear trend, on
            the grid of each pair of columns.
        skewed: For each skewed column that is an amount, its quantiles at the `NORMAL_SCORES`.
    """

    pair_errors: np.ndarray
    skewed: dict[int, np.ndarray]

    @classmethod
    def of(cls, x: np.ndarray, taken: np.ndarray) -> Screen:
        """For standardised contexts x (n, d), and the (n,) mask of the rows with the action."""
        return cls(pair_errors=_pair_errors(x, taken), skewed=_skewed_columns(x))


def linear_residuals(centred: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(n,): what a linear trend in the `centred` contexts (n, d) leaves of the mask `taken`."""
    residuals = taken - taken.mean()
    slopes = Ridge.factor(centred.T @ centred, 1.0).solve(centred.T @ residuals)
    return np.asarray(residuals - centred @ slopes)


def _pair_errors(x: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(d, d): each pair's χ², as standard errors above its number of cells.

    For residuals r, a pair's χ² sums (Σ r)² / size over its cells. With B the indicators of every
    column's bins, Bᵀ diag(r) B holds all of those sums.
    """
    n, d = x.shape
    residuals = linear_residuals(x - x.mean(axis=0), taken)
    n_bins = len(BIN_EDGES) - 1
    above = np.ascontiguousarray(x.T)[:, None] > BIN_EDGES[:, None]
    bins = (above[:, :-1] ^ above[:, 1:]).reshape(-1, n).astype(np.float32)
    sums = (bins * residuals.astype(np.float32)) @ bins.T
    sizes = bins @ bins.T
    chi2 = (sums**2 / np.maximum(sizes, 1)).reshape(d, n_bins, d, n_bins).sum(axis=(1, 3))
    n_cells = (sizes > 0).reshape(d, n_bins, d, n_bins).sum(axis=(1, 3))
    errors = (chi2 / residuals.var() - n_cells) / np.sqrt(2 * n_cells)
    np.fill_diagonal(errors, -np.inf)
    return np.asarray(errors)


def _skewed_columns(x: np.ndarray) -> dict[int, np.ndarray]:
    """The quantiles of each skewed column that is an amount."""
    centred = x - x.mean(axis=0)
    squares = centred * centred
    lean = np.abs(np.mean(squares * centred, axis=0)) > SKEWED * squares.mean(axis=0) ** 1.5
    places = (ndtr(NORMAL_SCORES) * len(x)).astype(int)
    found = {int(j): np.sort(x[:, j])[places] for j in np.flatnonzero(lean)}
    return {j: knots for j, knots in found.items() if 2 * len(np.unique(knots)) > len(knots)}
