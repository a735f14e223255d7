"""Finite features whose dot products approximate a kernel."""

from __future__ import annotations

import numpy as np

from cme.kernels import Kernel
from cme.linalg.backend import Array, Backend, like, namespace, to_host


def choose_landmarks(X: Array, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `rank` distinct rows of X, drawn uniformly, as a host array."""
    rows = rng.choice(X.shape[0], min(X.shape[0], 20 * rank), replace=False)
    candidates = np.asarray(to_host(Backend.of(X).take(X, rows)), dtype=float)
    _, first = np.unique(candidates @ rng.standard_normal(X.shape[1]), return_index=True)
    return candidates[np.sort(first)[:rank]]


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
