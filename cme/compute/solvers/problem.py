"""What the exact and the low-rank solver share: the problem, its ridges and its solution."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.backend import Array, Backend, like, namespace
from cme.compute.design import Design
from cme.compute.nystrom import KernelColumns, KernelMatrix, Points

RIDGES = np.logspace(-9, 1, 31)
"""The ridges searched, as multiples of the features' total variance (without an intercept, their
mean square)."""
UNDERSMOOTHING = np.logspace(0, -2, 5)  # of a searched ridge, for weights; less gains nothing
KEPT_ROWS = 150  # effective rows that it must leave the weights: with fewer, noise leads the bias


@dataclass(frozen=True)
class Problem:
    """The regression of Y (n, q) on the points X, by a kernel.

    Attributes:
        sample: Random rows of X, among which landmarks are picked and ridges compared. For an exact
            solve it holds them all, in order.
        rows: The numbers of those rows.
        criterion: (n, m) columns, whose leave-one-out error picks the ridge if that is None.
        ridge: The penalty for each row, or None to search for one.
        budget: The bytes that a pass may hold.
    """

    kernel: KernelMatrix
    X: Points
    sample: Array
    rows: np.ndarray
    Y: np.ndarray
    criterion: np.ndarray
    ridge: float | None
    intercept: bool
    backend: Backend
    budget: int


@dataclass(frozen=True)
class Spectrum:
    """A symmetric matrix as V diag(`values`) Vᵀ, for V the `vectors`. It solves at any penalty."""

    values: Array
    vectors: Array

    @classmethod
    def of(cls, matrix: Array) -> Spectrum:
        values, vectors = namespace(matrix).linalg.eigh(matrix)
        return cls(abs(values), vectors)

    def undersmoothed(self, right: Array, penalty: float) -> Array:
        """(matrix + s · penalty · I)⁻¹ right, with a column for each share s in
        `UNDERSMOOTHING`."""
        shifted = self.values[:, None] + like(penalty * UNDERSMOOTHING, self.values)
        return self.vectors @ (self.vectors.T @ right / shifted)


def bytes_needed(size: int, search: bool, in_place: bool) -> int:
    """The memory for a size × size system and its factor; for a search, also its eigenvectors."""
    n_matrices = 1 if in_place else 2
    return 8 * size * size * (5 if search else n_matrices)


def least_smoothed(weights: np.ndarray) -> np.ndarray:
    """Of (n, k) weights at falling ridges, the last column whose effective sample size 1 / Σw²
    exceeds `KEPT_ROWS`; or else the first."""
    enough = np.flatnonzero(np.sum(weights**2, axis=0) < 1 / KEPT_ROWS)
    return np.ascontiguousarray(weights[:, enough.max(initial=0)])


@dataclass(frozen=True)
class KernelSolution:
    """f(x) = k(x, points) @ coefficients + offset."""

    columns: KernelColumns
    coefficients: np.ndarray
    offset: np.ndarray
    ridge: float
    backend: Backend
    budget: int

    def _design(self, X: Points) -> Design:
        """The matrix k(X, points)."""
        return self.columns.design(X, self.backend, self.budget)

    def predict(self, X: Points) -> np.ndarray:
        """f(X), (m, q), for m points."""
        return self._design(X).apply(self.coefficients).value.joined() + self.offset
