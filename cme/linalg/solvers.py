"""Kernel ridge regression, exact or low-rank, behind one interface.

Both solve (K + n·ridge·I) α = Y, with an unpenalised intercept if asked. `ridge=None` takes the
ridge with the least leave-one-out error on `criterion`, an (n, m) array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cme.kernels import Kernel
from cme.linalg.backend import Array, Backend, Cholesky, double, like, namespace, to_host
from cme.linalg.blocks import add_up, block_rows, map_blocks, row_slices
from cme.linalg.nystrom import Nystrom, pivot_landmarks

RIDGES = np.logspace(-9, 1, 31)
"""The ridges searched, as multiples of the features' total variance (without an intercept, their
mean square)."""


@dataclass(frozen=True)
class Rows:
    """Passes over an array's rows, a block at a time on the back end's device."""

    backend: Backend
    budget: int

    def map(
        self, f: Callable[..., Any], width: int, *arrays: Array, mebibytes: int = 12
    ) -> Iterator[Any]:
        size = block_rows(16 * width, self.backend, self.budget, mebibytes)
        return map_blocks(
            lambda rows: f(*(self.backend.put(array[rows, ...]) for array in arrays)),
            row_slices(arrays[0].shape[0], size),
            self.backend,
        )

    def apply(self, kernel: Kernel, X: Array, points: Array, coefficients: Array) -> Array:
        """k(X, points) @ coefficients."""
        parts = self.map(lambda x: kernel.matrix(x, points) @ coefficients, points.shape[0], X)
        return self.backend.xp.concat(list(parts))

    def mean(self, kernel: Kernel, X: Array, points: Array) -> Array:
        """The mean row of k(X, points)."""
        xp = self.backend.xp
        parts = self.map(lambda x: (xp.sum(kernel.matrix(x, points), axis=0),), points.shape[0], X)
        return add_up(parts)[0] / X.shape[0]


def _least(errors: list[Array], ridges: np.ndarray) -> float:
    return float(ridges[np.nanargmin(to_host(namespace(errors[0]).stack(errors)))])


class ExactSolver:
    """One Cholesky factor of the n × n matrix."""

    def __init__(
        self,
        kernel: Kernel,
        X: Array,
        Y: Array,
        criterion: Array,
        ridge: float | None,
        intercept: bool,
        rows: Rows,
    ) -> None:
        backend, n = rows.backend, X.shape[0]
        xp, self.kernel, self.rows = backend.xp, kernel, rows
        self.points, Y = backend.put(X), backend.put(Y)
        K = kernel.matrix(self.points, self.points)
        self.ridge = self._search(K, backend.put(criterion), intercept) if ridge is None else ridge
        self.factor = Cholesky(K, n * self.ridge)
        # The intercept is levelᵀY: the generalised least-squares mean.
        self.level = xp.zeros_like(Y[:, 0])
        if intercept:
            u = self.factor.solve(xp.ones_like(self.level))
            self.level = u / xp.sum(u)
        self.offset = self.level @ Y
        self.coefficients = self.factor.solve(Y - self.offset)

    @staticmethod
    def bytes_needed(n: int, search: bool) -> int:
        return 8 * n * n * (5 if search else 2)

    @staticmethod
    def _search(K: Array, Y: Array, intercept: bool) -> float:
        xp, n = namespace(K), K.shape[0]
        values, V = xp.linalg.eigh(K)
        ridges = RIDGES * (abs(float(xp.mean(values) - xp.mean(K) * float(intercept))) or 1.0)
        squares, VY, V1 = V * V, V.T @ Y, xp.sum(V, axis=0)
        errors = []
        for ridge in ridges:
            inverse = 1 / (xp.abs(values) + n * float(ridge))
            alpha, diagonal = V @ (inverse[:, None] * VY), squares @ inverse
            if intercept and n > 1:
                u = V @ (inverse * V1)
                alpha = alpha - u[:, None] * (u @ Y) / xp.sum(u)
                diagonal = diagonal - u * u / xp.sum(u)
            errors.append(xp.sum((alpha / diagonal[:, None]) ** 2))
        return _least(errors, ridges)

    def predict(self, X: Array) -> Array:
        return self.rows.apply(self.kernel, X, self.points, self.coefficients) + self.offset

    def weights(self, X: Array) -> Array:
        beta = self.factor.solve(self.rows.mean(self.kernel, X, self.points))
        return beta + (1 - namespace(beta).sum(beta)) * self.level


class LowRankSolver:
    """Ridge on Nyström features. It streams row blocks, and holds only rank × rank sums."""

    def __init__(
        self,
        kernel: Kernel,
        X: Array,
        Y: Array,
        criterion: Array,
        ridge: float | None,
        intercept: bool,
        rows: Rows,
        rank: int,
        rng: np.random.Generator,
    ) -> None:
        backend, n, q = rows.backend, X.shape[0], Y.shape[1]
        xp, self.X, self.rows, self.intercept = backend.xp, X, rows, intercept
        self.basis = Nystrom(kernel, backend.put(pivot_landmarks(kernel, X, rank, rng)))
        Y = backend.put(Y) if ridge else xp.concat([backend.put(Y), backend.put(criterion)], axis=1)
        offset = xp.mean(Y, axis=0) * float(intercept)
        Y = Y - offset
        gram, cross, total = self._sums(X, Y, ridge or 0.0)
        self.centre = total / n * float(intercept)
        gram = gram - n * self.centre[:, None] * self.centre
        if ridge is None:
            sample = rng.choice(n, min(n, 5000), replace=False)
            features = self.basis(backend.put(backend.take(X, sample))) - self.centre
            ridge = self._search(gram, cross[:, q:], features, backend.take(Y, sample)[:, q:])
        self.ridge, self.factor = ridge, Cholesky(gram, n * ridge)
        theta = self.factor.solve(cross[:, :q])
        self.coefficients = self.basis.whitener @ theta
        self.offset = offset[:q] - self.centre @ theta

    def _sums(self, X: Array, Y: Array, ridge: float) -> tuple[Array, Array, Array]:
        """ΦᵀΦ, ΦᵀY and Φᵀ1, summed over the raw kernel columns and whitened once at the end.

        Whitening magnifies the rounding of those sums. So the columns are centred, and their few
        dominant directions are summed apart from the rest, which leaves small numbers to round.
        Where that is not enough, the blocks go to float64, and then are whitened one by one.
        """
        basis, xp = self.basis, self.rows.backend.xp
        width, W = basis.landmarks.shape[0], basis.whitener
        top = basis.vectors[:, : min(32, basis.rank)]
        K = basis.columns(basis.landmarks)
        mean = xp.mean(K, axis=0)
        rest = K - mean - ((K - mean) @ top) @ top.T
        least = float(basis.values[-1])
        rounding = float(xp.mean(rest * rest)) * width**0.5 / least / (least / width + ridge)
        single = self._fits_float32() and 6e-8 * rounding < 0.1 and least > 1e-9 * basis.values[0]

        def sums(x: Array, y: Array) -> tuple[Array, ...]:
            if single:
                x, y = xp.astype(x, xp.float32), xp.astype(y, xp.float32)
            C = basis.columns(x)
            C -= like(mean, C)
            P = C @ like(top, C)
            C -= P @ like(top, C).T
            C = C if single or 1e-16 * rounding < 1e-6 else C @ W
            small = xp.concat([P, y, xp.ones_like(y[:, :1])], axis=1)
            return double(C.T @ C), double(C.T @ small), double(small.T @ small)

        # Each block hands over a rank × rank sum, so long blocks pay.
        parts = self.rows.map(sums, width // 2 if single else width, X, Y, mebibytes=48)
        CC, CS, SS = add_up(parts)
        if single or 1e-16 * rounding < 1e-6:
            CC, CS = W.T @ CC @ W, W.T @ CS
        # Φ = C W + small @ back
        k, zeros = top.shape[1], xp.zeros_like(Y[:1, :].T @ W[:1, :])
        back = xp.concat([top.T @ W, zeros, mean[None, :] @ W])
        cross = CS + back.T @ SS
        return CC + cross @ back + back.T @ CS.T, cross[:, k:-1], cross[:, -1]

    def _fits_float32(self) -> bool:
        """Whether the log is long enough to gain, and its points keep their kernel values."""
        basis, xp = self.basis, self.rows.backend.xp
        some = basis.landmarks[: min(64, basis.rank), :]
        exact = basis.columns(some)
        rounded = basis.columns(xp.astype(some, xp.float32))
        error = float(xp.max(xp.abs(exact - double(rounded))) / xp.max(xp.abs(exact)))
        return self.X.shape[0] > 20_000 and error < 1e-5

    def _search(self, gram: Array, cross: Array, features: Array, Y: Array) -> float:
        """The exact leave-one-out error of the whole fit, on a sample of its rows."""
        xp, n = namespace(gram), self.X.shape[0]
        values, V = xp.linalg.eigh(gram)
        ridges = RIDGES * (abs(float(xp.sum(values))) / n or 1.0)
        U, B = features @ V, V.T @ cross
        squares, errors = U * U, []
        for ridge in ridges:
            inverse = 1 / (xp.abs(values) + n * float(ridge))
            leverage = squares @ inverse + self.intercept / max(n, 2)
            errors.append(xp.sum(((Y - U @ (inverse[:, None] * B)) / (1 - leverage[:, None])) ** 2))
        return _least(errors, ridges)

    def predict(self, X: Array) -> Array:
        basis = self.basis
        return self.rows.apply(basis.kernel, X, basis.landmarks, self.coefficients) + self.offset

    def weights(self, X: Array) -> Array:
        basis = self.basis
        target = self.rows.mean(basis.kernel, X, basis.landmarks) @ basis.whitener
        theta = self.factor.solve(target - self.centre)
        weights = self.rows.apply(basis.kernel, self.X, basis.landmarks, basis.whitener @ theta)
        return weights - self.centre @ theta + self.intercept / self.X.shape[0]
