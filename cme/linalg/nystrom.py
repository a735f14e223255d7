"""Finite features whose dot products approximate a kernel."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from cme.kernels import Kernel
from cme.linalg.backend import Array, Backend, like, namespace, to_host


def choose_landmarks(X: Array, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `rank` distinct rows of X, drawn uniformly, as a host array."""
    rows = rng.choice(X.shape[0], min(X.shape[0], 20 * rank), replace=False)
    candidates = np.asarray(to_host(Backend.of(X).take(X, rows)), dtype=float)
    _, first = np.unique(candidates @ rng.standard_normal(X.shape[1]), return_index=True)
    return candidates[np.sort(first)[:rank]]


def pivot_landmarks(kernel: Kernel, X: Array, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `rank` rows of X, by randomly pivoted Cholesky, as a host array.

    Each is drawn in proportion to the part of k(x, x) that the earlier ones leave unexplained, so
    they reach the thin parts of the data. They are drawn in batches, which makes the work matrix
    products; a draw that the rest of its batch nearly explains is put back.
    """
    points = choose_landmarks(X, 4 * max(rank, 1000), rng)
    if len(points) <= rank:
        return points
    parts = np.array_split(points, len(points) // 128 + 1)
    left = np.concatenate([np.diagonal(kernel.matrix(part, part)) for part in parts])
    factor, floor = np.empty((rank, len(points))), 1e-12 * left.max()
    picks: list[int] = []
    while len(picks) < rank and left.max() > floor:
        k = len(picks)
        drawn = np.unique(rng.choice(len(points), min(rank - k, 8 + k // 8), p=left / left.sum()))
        rows = kernel.matrix(points[drawn], points) - factor[:k, drawn].T @ factor[:k]
        L, order, count, _ = lapack.dpstrf(rows[:, drawn], 0.1 * left[drawn].min(), lower=True)
        kept = order[:count] - 1
        # Not SciPy's triangular solve: its BLAS threads would fight NumPy's.
        new = factor[k : k + count] = np.linalg.inv(np.tril(L[:count, :count])) @ rows[kept]
        left = left - np.einsum("ij,ij->j", new, new)
        left[left < floor] = left[drawn[kept] if count else drawn] = 0
        picks += drawn[kept].tolist()
    return points[picks or [0]]


class Nystrom:
    """φ(x) = Λ^(−1/2) Vᵀ k(landmarks, x), where V Λ Vᵀ is the landmarks' kernel matrix.

    Features come in falling order of eigenvalue, down to `tolerance` times the largest.
    """

    def __init__(self, kernel: Kernel, landmarks: Array, tolerance: float = 1e-11) -> None:
        xp = namespace(landmarks)
        values, vectors = xp.linalg.eigh(kernel.matrix(landmarks, landmarks))
        values, vectors = xp.flip(values), xp.flip(vectors, axis=1)
        self.rank = int(np.sum(to_host(values > tolerance * values[0])))
        self.kernel, self.landmarks = kernel, landmarks
        self.values, self.vectors = values[: self.rank], vectors[:, : self.rank]
        self.whitener = self.vectors / xp.sqrt(self.values)

    def columns(self, X: Array) -> Array:
        """k(X, landmarks), in X's type."""
        return self.kernel.matrix(X, like(self.landmarks, X))

    def __call__(self, X: Array) -> Array:
        return self.columns(X) @ like(self.whitener, X)
