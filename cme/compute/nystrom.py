"""Finite features whose dot products approximate a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from cme.compute.backend import Array, Backend, like, to_host
from cme.compute.blocks import InMemory, Source, one_blas_thread
from cme.compute.design import DEFAULT_BUDGET, Design
from cme.compute.products import Encode, Featurizer

DRAWS_A_LANDMARK = 20  # so that enough of them are distinct, where rows repeat
PIVOT_POOL, PIVOT_ROWS = 4, 1_000  # pivoting picks among 4 × max(rank, 1,000) rows, for speed
PIVOT_BATCH = 8  # a batch is this many, and an eighth of those picked: few clash, few products
PIVOT_NOVELTY = 0.1  # a draw is put back if its batch explains all but this share of it
PIVOTED = 300  # after these, the rest are drawn at once if none of them clash: they cost the most
EXHAUSTED = 1e-12  # of the largest k(x, x): what is left below this is rounding
DIAGONAL_ROWS = 128  # the diagonal comes from matrices of this side, since kernels give no other
TOLERANCE = 1e-11  # of the largest eigenvalue: smaller ones are rounding in float64


class KernelMatrix(Protocol):
    """A kernel: `matrix` gives k(X, Y), (n, m), for points X (n, d) and Y (m, d)."""

    def matrix(self, X: Array, Y: Array) -> Array: ...


def choose_landmarks(X: Array, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `rank` distinct rows of X, drawn uniformly, as a host array."""
    rows = rng.choice(X.shape[0], min(X.shape[0], DRAWS_A_LANDMARK * rank), replace=False)
    candidates = np.asarray(to_host(Backend.of(X).take(X, rows)), dtype=float)
    projections = candidates @ rng.standard_normal(X.shape[1])  # equal only for equal rows
    _, first = np.unique(projections, return_index=True)
    return candidates[np.sort(first)[:rank]]


def pivot_landmarks(
    kernel: KernelMatrix, X: Array, rank: int, rng: np.random.Generator
) -> np.ndarray:
    """Up to `rank` rows of X, by randomly pivoted Cholesky, as a host array.

    Each is drawn in proportion to the part of k(x, x) that the earlier ones leave unexplained, so
    they cover the thin parts of the data. They are drawn in batches, which makes the work matrix
    products.
    """
    points = choose_landmarks(X, PIVOT_POOL * max(rank, PIVOT_ROWS), rng)
    if len(points) <= rank:
        return points
    parts = np.array_split(points, len(points) // DIAGONAL_ROWS + 1)
    unexplained = np.concatenate([np.diagonal(kernel.matrix(part, part)) for part in parts])
    factor = np.empty((rank, len(points)))
    floor = EXHAUSTED * unexplained.max()
    picks: list[int] = []
    tried_all_at_once = False
    while len(picks) < rank and unexplained.max() > floor:
        k = len(picks)
        chances = unexplained / unexplained.sum()
        if k >= PIVOTED and not tried_all_at_once and np.count_nonzero(unexplained) >= rank - k:
            drawn = rng.choice(len(points), rank - k, replace=False, p=chances)
            tried_all_at_once = True
            if _are_independent(kernel, points[drawn], factor[:k, drawn]):
                return points[picks + drawn.tolist()]

        # Draw a batch, and keep those of its points that the others in it do not explain.
        size = min(rank - k, PIVOT_BATCH + k // PIVOT_BATCH)
        drawn = np.unique(rng.choice(len(points), size, p=chances))
        rows = kernel.matrix(points[drawn], points) - factor[:k, drawn].T @ factor[:k]
        least = PIVOT_NOVELTY * unexplained[drawn].min()
        L, order, count, _ = lapack.dpstrf(rows[:, drawn], tol=least, lower=True)
        kept = order[:count] - 1  # LAPACK counts from 1

        # Add their rows to the factor.
        # Not SciPy's triangular solve: its BLAS threads would fight NumPy's.
        new = np.linalg.inv(np.tril(L[:count, :count])) @ rows[kept]
        factor[k : k + count] = new
        unexplained = unexplained - np.einsum("ij,ij->j", new, new)
        unexplained[unexplained < floor] = 0
        unexplained[drawn[kept] if count else drawn] = 0
        picks += drawn[kept].tolist()
    return points[picks or [0]]


def _are_independent(kernel: KernelMatrix, points: np.ndarray, factor: np.ndarray) -> bool:
    """Whether the points' kernel matrix has full rank once the earlier landmarks are regressed out.
    `factor` (k, points) holds those landmarks' rows of the Cholesky factor."""
    unexplained = kernel.matrix(points, points) - factor.T @ factor
    least = PIVOT_NOVELTY * unexplained.diagonal().min()
    with one_blas_thread():
        _, _, rank, _ = lapack.dpstrf(unexplained.T, tol=least, lower=True)
    return bool(rank == len(points))


@dataclass(frozen=True, eq=False)
class Points:
    """Rows for a kernel: an array on any device, or a table that is encoded as it is read."""

    source: Source
    encode: Encode | None = None


@dataclass(frozen=True, eq=False)
class KernelColumns:
    """The feature map k(x, points)."""

    kernel: KernelMatrix
    points: Array

    @property
    def width(self) -> int:
        return int(self.points.shape[0])

    def __call__(self, x: Array, v: Array = None) -> Array:
        return self.kernel.matrix(x, like(self.points, x))

    def design(self, X: Array | Points, backend: Backend, budget: int = DEFAULT_BUDGET) -> Design:
        """The matrix k(X, points), to be read in blocks."""
        X = X if isinstance(X, Points) else Points(InMemory(X))
        featurizer = Featurizer(self, encode=X.encode, backend=backend)
        return Design(X.source, featurizer, budget=budget, keep=False)


@dataclass(frozen=True, eq=False)
class Nystrom:
    """φ(x) = Λ^(−1/2) Vᵀ k(landmarks, x), where V Λ Vᵀ is the landmarks' kernel matrix.

    Features come in falling order of eigenvalue, down to `tolerance` times the largest.
    """

    kernel: KernelMatrix
    landmarks: np.ndarray
    tolerance: float = TOLERANCE

    @cached_property
    def whitener(self) -> np.ndarray:
        """V Λ^(−1/2)."""
        values, vectors = np.linalg.eigh(self.columns(self.landmarks))
        kept = np.flatnonzero(values > self.tolerance * values[-1])[::-1]
        return vectors[:, kept] / np.sqrt(values[kept])

    @property
    def rank(self) -> int:
        return self.whitener.shape[1]

    @property
    def columns(self) -> KernelColumns:
        return KernelColumns(self.kernel, self.landmarks)

    def __call__(self, X: Array) -> Array:
        return self.columns(X) @ like(self.whitener, X)
