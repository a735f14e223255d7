"""Kernel ridge regression, exact or low-rank, behind one interface.

Both solve (K + n·ridge·I) α = Y, with an unpenalised intercept if asked. A ridge that is searched
for suits a prediction at one point. A mean over many points averages the noise away and keeps the
bias, so its weights take a smaller one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.linalg.backend import Array, Backend, Cholesky, like, namespace, to_host
from cme.linalg.blocks import BLOCK_BYTES, InMemory
from cme.linalg.design import Design, Featurizer, together
from cme.linalg.nystrom import KernelColumns, KernelMatrix, Nystrom, pivot_landmarks
from cme.linalg.ridge import Ridge

RIDGES = np.logspace(-9, 1, 31)
"""The ridges searched, as multiples of the features' total variance (without an intercept, their
mean square)."""
UNDERSMOOTHING = np.logspace(0, -2, 5)  # of a searched ridge, for weights; less gains nothing
KEPT_ROWS = 150  # effective rows that it must leave the weights: with fewer, noise leads the bias
SEARCH_ROWS = 5_000  # on which the low-rank leave-one-out error is measured; more move it little
SINGLE_ROWS = 20_000  # past this many rows, float32 saves time worth having
LEADING = 32  # directions that are summed apart; they hold nearly all of a smooth kernel's mass
# What rounding may do to the weakest direction, in float32 and in float64, for a unit of its size.
SINGLE_GROWTH, DOUBLE_GROWTH = 0.1 / 6e-8, 1e-6 / 1e-16
SINGLE_ERROR, SINGLE_CONDITION = 1e-5, 1e9  # the most that float32 kernel values can bear
LONG_BLOCKS = 2 * BLOCK_BYTES  # each block hands over a rank × rank sum, so long ones pay


@dataclass(frozen=True)
class Problem:
    """`ridge=None` takes the ridge of least leave-one-out error on `criterion`, (n, m) like Y."""

    kernel: KernelMatrix
    X: Array
    Y: np.ndarray
    criterion: np.ndarray
    ridge: float | None
    intercept: bool
    backend: Backend
    budget: int


@dataclass(frozen=True)
class _Spectrum:
    """A matrix's eigendecomposition, which solves for any penalty."""

    values: Array
    vectors: Array

    @classmethod
    def of(cls, matrix: Array) -> _Spectrum:
        values, vectors = namespace(matrix).linalg.eigh(matrix)
        return cls(abs(values), vectors)

    def undersmoothed(self, right: Array, penalty: float) -> Array:
        """The solutions for one column, with each share in `UNDERSMOOTHING` of the penalty."""
        shifted = self.values[:, None] + like(penalty * UNDERSMOOTHING, self.values)
        return self.vectors @ (self.vectors.T @ right / shifted)


def _least_smoothed(weights: np.ndarray) -> np.ndarray:
    """The last of the columns that keeps enough effective rows, or else the first."""
    enough = np.flatnonzero(np.sum(weights**2, axis=0) < 1 / KEPT_ROWS)
    return np.ascontiguousarray(weights[:, enough.max(initial=0)])


@dataclass(frozen=True)
class _Solution:
    """f(x) = k(x, points) @ coefficients + offset."""

    columns: KernelColumns
    coefficients: np.ndarray
    offset: np.ndarray
    ridge: float
    backend: Backend
    budget: int

    def _design(self, X: Array) -> Design:
        return self.columns.design(X, self.backend, self.budget)

    def predict(self, X: Array) -> np.ndarray:
        return self._design(X).apply(self.coefficients).value.joined() + self.offset


@dataclass(frozen=True)
class ExactSolver(_Solution):
    """One factorisation of the n × n matrix. The intercept is a generalised mean of Y."""

    system: Cholesky | _Spectrum
    intercept: bool

    @classmethod
    def fit(cls, problem: Problem) -> ExactSolver:
        put, Y, intercept = problem.backend.put, problem.Y, problem.intercept
        columns = KernelColumns(problem.kernel, put(problem.X))
        K, spectrum = columns(columns.points), None
        if not (ridge := problem.ridge):
            spectrum = _Spectrum.of(K)
            ridge = cls._search(K, spectrum, put(problem.criterion), intercept)
        factor, level = Cholesky(K, len(Y) * ridge), np.zeros(len(Y))
        if intercept:
            level = to_host(factor.solve(put(np.ones(len(Y)))))
            level = level / level.sum()
        fitted = columns, to_host(factor.solve(put(Y - level @ Y))), level @ Y, ridge
        return cls(*fitted, problem.backend, problem.budget, spectrum or factor, intercept)

    @staticmethod
    def bytes_needed(n: int, search: bool) -> int:
        """K and its factor; for a search, also the eigenvectors, their squares and workspace."""
        return 8 * n * n * (5 if search else 2)

    @staticmethod
    def _search(K: Array, spectrum: _Spectrum, Y: Array, intercept: bool) -> float:
        xp, n, values, V = namespace(K), K.shape[0], spectrum.values, spectrum.vectors
        ridges = RIDGES * (abs(float(xp.mean(values) - xp.mean(K) * float(intercept))) or 1.0)
        squares, VY, V1 = V * V, V.T @ Y, xp.sum(V, axis=0)
        errors = []
        for ridge in ridges:
            inverse = 1 / (values + n * float(ridge))
            alpha, diagonal = V @ (inverse[:, None] * VY), squares @ inverse
            if intercept and n > 1:
                u = V @ (inverse * V1)
                alpha = alpha - u[:, None] * (u @ Y) / xp.sum(u)
                diagonal = diagonal - u * u / xp.sum(u)
            errors.append(xp.sum((alpha / diagonal[:, None]) ** 2))
        return float(ridges[np.nanargmin(to_host(xp.stack(errors)))])

    def _solve(self, right: np.ndarray) -> np.ndarray:
        column = self.backend.put(right)
        if isinstance(self.system, Cholesky):
            return to_host(self.system.solve(column))
        return to_host(self.system.undersmoothed(column, len(right) * self.ridge))

    def weights(self, X: Array) -> np.ndarray:
        target = self._design(X).target_mean().value
        beta = self._solve(target)
        if self.intercept:
            level = self._solve(np.ones_like(target))
            beta = beta + (1 - beta.sum(axis=0)) * level / level.sum(axis=0)
        return _least_smoothed(beta)


@dataclass(frozen=True, eq=False)
class _Deflated:
    """Kernel columns in a form that is safe to sum before whitening: Φ = these @ `back`.

    Whitening magnifies the rounding of the sums. So the columns are centred, and their leading
    directions are summed apart from the rest, which leaves small numbers to round. Where that is
    not enough, each block is whitened by `first`.
    """

    columns: KernelColumns
    mean: np.ndarray
    top: np.ndarray
    first: np.ndarray | None = None

    @property
    def width(self) -> int:
        rest = len(self.mean) if self.first is None else self.first.shape[1]
        return rest + self.top.shape[1] + 1

    def __call__(self, x: Array, v: Array = None) -> Array:
        xp, rest = namespace(x), self.columns(x)
        rest -= like(self.mean, x)
        leading = rest @ like(self.top, x)
        rest -= leading @ like(self.top.T, x)
        rest = rest if self.first is None else rest @ like(self.first, x)
        return xp.concat([rest, leading, xp.ones_like(rest[:, :1])], axis=1)

    def back(self, whitener: np.ndarray) -> np.ndarray:
        rest = whitener if self.first is None else np.eye(whitener.shape[1])
        return np.vstack([rest, self.top.T @ whitener, self.mean @ whitener])


def _deflate(basis: Nystrom, problem: Problem) -> tuple[_Deflated, str]:
    """The cheapest form of the features, and the floating type, that rounding allows."""
    K, values = basis.columns(basis.landmarks), 1 / np.sum(basis.whitener**2, axis=0)
    top, mean = (basis.whitener * np.sqrt(values))[:, :LEADING], K.mean(axis=0)
    rest = K - mean - (K - mean) @ top @ top.T
    weakest = values[-1] * (values[-1] / len(K) + (problem.ridge or 0.0))
    growth = np.mean(rest**2) * len(K) ** 0.5 / weakest
    error = np.abs(K - basis.columns(basis.landmarks.astype(np.float32))).max() / np.abs(K).max()
    safe = growth < SINGLE_GROWTH and error < SINGLE_ERROR
    single = safe and len(problem.Y) > SINGLE_ROWS and values[0] < SINGLE_CONDITION * values[-1]
    first = None if growth < DOUBLE_GROWTH else basis.whitener
    return _Deflated(basis.columns, mean, top, first), "float32" if single else "float64"


@dataclass(frozen=True)
class LowRankSolver(_Solution):
    """The ridge engine on centred Nyström features."""

    X: Array
    whitener: np.ndarray
    centre: np.ndarray
    system: Ridge | _Spectrum
    intercept: bool

    @classmethod
    def fit(cls, problem: Problem, rank: int, rng: np.random.Generator) -> LowRankSolver:
        X, (n, q), backend = problem.X, problem.Y.shape, problem.backend
        basis = Nystrom(problem.kernel, pivot_landmarks(problem.kernel, X, rank, rng))
        Y = problem.Y if problem.ridge else np.hstack([problem.Y, problem.criterion])
        offset = Y.mean(axis=0) * problem.intercept
        features, dtype = _deflate(basis, problem)
        featurizer = Featurizer(features, backend=backend, dtype=dtype)
        design = Design(InMemory(X), featurizer, None, problem.budget, 0, LONG_BLOCKS, keep=False)
        sums = design.gram(), design.cross(Y - offset)
        together("Fitting the embedding", *sums)

        back = features.back(basis.whitener)
        centre = sums[0].value[-1] @ back / n * problem.intercept
        back[-1] -= centre
        gram, cross = back.T @ sums[0].value @ back, back.T @ sums[1].value
        spectrum = None
        if not (ridge := problem.ridge):
            rows = rng.choice(n, min(n, SEARCH_ROWS), replace=False)
            phi = to_host(basis(backend.put(backend.take(X, rows)))) - centre
            spectrum = _Spectrum.of(gram)
            ridge = cls._search(spectrum, cross[:, q:], phi, (Y[rows] - offset)[:, q:], problem)
        system = Ridge.factor(gram, n * ridge)
        theta = system.solve(cross[:, :q])
        fitted = basis.columns, basis.whitener @ theta, offset[:q] - centre @ theta, ridge
        kept = X, basis.whitener, centre, spectrum or system, problem.intercept
        return cls(*fitted, backend, problem.budget, *kept)

    @staticmethod
    def _search(
        gram: _Spectrum, cross: np.ndarray, phi: np.ndarray, Y: np.ndarray, problem: Problem
    ) -> float:
        """The exact leave-one-out error of the whole fit, on a sample of its rows."""
        n, values, V = len(problem.Y), gram.values, gram.vectors
        ridges = RIDGES * (values.sum() / n or 1.0)
        U, B = phi @ V, V.T @ cross
        squares, errors = U * U, []
        for ridge in ridges:
            inverse = 1 / (values + n * ridge)
            leverage = squares @ inverse + problem.intercept / max(n, 2)
            errors.append(np.sum(((Y - U @ (inverse[:, None] * B)) / (1 - leverage[:, None])) ** 2))
        return float(ridges[np.nanargmin(errors)])

    def weights(self, X: Array) -> np.ndarray:
        target = self.whitener.T @ self._design(X).target_mean().value - self.centre[:, None]
        if isinstance(self.system, Ridge):
            theta = self.system.solve(target)
        else:
            theta = self.system.undersmoothed(target, self.X.shape[0] * self.ridge)
        weights = self._design(self.X).apply(self.whitener @ theta).value.joined()
        return _least_smoothed(weights - self.centre @ theta + self.intercept / len(weights))
