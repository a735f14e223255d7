"""Kernel ridge regression, exact or low-rank, behind one interface.

Both solve (K + n·ridge·I) α = Y, with an unpenalised intercept if asked. A ridge that is searched
for suits a prediction at one point. A mean over many points averages the noise away and keeps the
bias, so its weights take a smaller one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.backend import Array, Backend, Cholesky, like, namespace, to_host
from cme.compute.blocks import block_rows, one_blas_thread, row_slices
from cme.compute.deflation import Summable
from cme.compute.design import Design, together
from cme.compute.nystrom import KernelColumns, KernelMatrix, Nystrom, Points, pivot_landmarks
from cme.compute.products import Featurizer
from cme.compute.ridge import Ridge

RIDGES = np.logspace(-9, 1, 31)
"""The ridges searched, as multiples of the features' total variance (without an intercept, their
mean square)."""
UNDERSMOOTHING = np.logspace(0, -2, 5)  # of a searched ridge, for weights; less gains nothing
KEPT_ROWS = 150  # effective rows that it must leave the weights: with fewer, noise leads the bias
SEARCH_ROWS = 5_000  # on which the low-rank leave-one-out error is measured; more move it little


@dataclass(frozen=True)
class Problem:
    """The regression of Y (n, q) on the points X, by a kernel.

    Attributes:
        sample: Random rows of X, among which landmarks are picked and ridges compared. For an exact
            solve it holds them all, in order.
        rows: The numbers of those rows.
        criterion: (n, m) columns, whose leave-one-out error picks the ridge if that is None.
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
class _Spectrum:
    """A matrix's eigendecomposition, which solves for any penalty."""

    values: Array
    vectors: Array

    @classmethod
    def of(cls, matrix: Array) -> _Spectrum:
        values, vectors = namespace(matrix).linalg.eigh(matrix)
        return cls(abs(values), vectors)

    def undersmoothed(self, right: Array, penalty: float) -> Array:
        """(matrix + s · penalty · I)⁻¹ right, with a column for each share s in
        `UNDERSMOOTHING`."""
        shifted = self.values[:, None] + like(penalty * UNDERSMOOTHING, self.values)
        return self.vectors @ (self.vectors.T @ right / shifted)


def bytes_needed(size: int, search: bool, in_place: bool) -> int:
    """The memory for a size × size system and its factor; for a search, also its eigenvectors."""
    return 8 * size * size * (5 if search else 1 if in_place else 2)


def _least_smoothed(weights: np.ndarray) -> np.ndarray:
    """Of (n, k) weights at falling ridges, the last column whose effective sample size 1 / Σw²
    exceeds `KEPT_ROWS`; or else the first."""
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

    def _design(self, X: Points) -> Design:
        return self.columns.design(X, self.backend, self.budget)

    def predict(self, X: Points) -> np.ndarray:
        return self._design(X).apply(self.coefficients).value.joined() + self.offset


@dataclass(frozen=True)
class ExactSolver(_Solution):
    """One factorisation of the n × n matrix. The intercept is a generalised mean of Y."""

    system: Cholesky | _Spectrum
    intercept: bool

    @classmethod
    def fit(cls, problem: Problem) -> ExactSolver:
        """α = A⁻¹(Y − b), where A = K + n·ridge·I and the intercept is b = 1ᵀA⁻¹Y / 1ᵀA⁻¹1."""
        put, Y = problem.backend.put, problem.Y
        columns = KernelColumns(problem.kernel, put(problem.sample))
        K = cls._matrix(columns, problem)
        ridge, spectrum = problem.ridge, None
        if not ridge:
            spectrum = _Spectrum.of(K)
            ridge = cls._search(K, spectrum, put(problem.criterion), problem.intercept)
        factor = Cholesky(K, len(Y) * ridge, overwrite=True)
        mean_weights = np.zeros(len(Y))
        if problem.intercept:
            mean_weights = to_host(factor.solve(put(np.ones(len(Y)))))
            mean_weights = mean_weights / mean_weights.sum()
        offset = mean_weights @ Y
        return cls(
            columns=columns,
            coefficients=to_host(factor.solve(put(Y - offset))),
            offset=offset,
            ridge=ridge,
            backend=problem.backend,
            budget=problem.budget,
            system=spectrum or factor,
            intercept=problem.intercept,
        )

    @staticmethod
    def _matrix(columns: KernelColumns, problem: Problem) -> Array:
        """K, by blocks: a composed kernel holds several arrays of the size that it is asked for."""
        X, n = columns.points, columns.width
        K = problem.backend.empty((n, n))
        for rows in row_slices(n, block_rows(8 * n, problem.backend, problem.budget)):
            K[rows, :] = columns(X[rows, :])
        return K

    @staticmethod
    def _search(K: Array, spectrum: _Spectrum, Y: Array, intercept: bool) -> float:
        """The ridge of least leave-one-out error.

        Row i's is αᵢ / (A⁻¹)ᵢᵢ, for A = K + n·ridge·I.
        """
        xp = namespace(K)
        n = K.shape[0]
        values = spectrum.values
        V = spectrum.vectors
        ridges = RIDGES * (abs(float(xp.mean(values) - xp.mean(K) * float(intercept))) or 1.0)
        squares = V * V
        VY = V.T @ Y
        V1 = xp.sum(V, axis=0)
        errors = []
        for ridge in ridges:
            inverse = 1 / (values + n * float(ridge))
            alpha = V @ (inverse[:, None] * VY)
            diagonal = squares @ inverse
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

    def weights(self, X: Points) -> np.ndarray:
        """(n,) weights β = A⁻¹ meanⱼ k(·, Xⱼ). With an intercept they are moved to sum to 1."""
        target = self._design(X).target_mean().value
        beta = self._solve(target)
        if self.intercept:
            level = self._solve(np.ones_like(target))
            beta = beta + (1 - beta.sum(axis=0)) * level / level.sum(axis=0)
        return _least_smoothed(beta)


@dataclass(frozen=True)
class LowRankSolver(_Solution):
    """Ridge regression on the centred Nyström features k(x, landmarks) @ whitener − centre."""

    X: Points
    whitener: np.ndarray
    centre: np.ndarray
    system: Ridge | _Spectrum
    intercept: bool

    @classmethod
    def fit(cls, problem: Problem, rank: int, rng: np.random.Generator) -> LowRankSolver:
        """θ = (ΦᵀΦ + n·ridge·I)⁻¹Φᵀ(Y − its mean), from one pass over the rows."""
        X, backend = problem.X, problem.backend
        n, q = problem.Y.shape
        basis = Nystrom(problem.kernel, pivot_landmarks(problem.kernel, problem.sample, rank, rng))
        Y = problem.Y if problem.ridge else np.hstack([problem.Y, problem.criterion])
        offset = Y.mean(axis=0) * problem.intercept

        # The sums, of features that round well.
        form = Summable.of(basis, n, problem.ridge or 0.0)
        features, whitener = form.features, form.whitener
        featurizer = Featurizer(features, X.encode, backend, form.dtype)
        design = Design(X.source, featurizer, budget=problem.budget, keep=False)
        raw_gram = design.gram()
        raw_cross = design.cross(Y - offset)
        together("Fitting the embedding", raw_gram, raw_cross)

        # The same sums for the centred Nyström features.
        mixing = features.to_nystrom(whitener)
        centre = raw_gram.value[features.constant] @ mixing / n * problem.intercept
        mixing[features.constant] -= centre
        gram = mixing.T @ raw_gram.value @ mixing
        cross = mixing.T @ raw_cross.value

        ridge, spectrum = problem.ridge, None
        if not ridge:
            n_sampled = len(problem.rows)
            drawn = rng.choice(n_sampled, min(n_sampled, SEARCH_ROWS), replace=False)
            points = backend.put(backend.take(problem.sample, drawn))
            spectrum = _Spectrum.of(gram)
            ridge = cls._search(
                spectrum,
                cross=cross[:, q:],
                phi=to_host(basis.columns(points)) @ whitener - centre,
                Y=(Y[problem.rows[drawn]] - offset)[:, q:],
                problem=problem,
            )
        with one_blas_thread():  # NumPy's threads are still spinning, and would fight SciPy's
            system = Ridge.factor(gram, n * ridge)
            theta = system.solve(cross[:, :q])
        return cls(
            columns=basis.columns,
            coefficients=whitener @ theta,
            offset=offset[:q] - centre @ theta,
            ridge=ridge,
            backend=backend,
            budget=problem.budget,
            X=X,
            whitener=whitener,
            centre=centre,
            system=spectrum or system,
            intercept=problem.intercept,
        )

    @staticmethod
    def _search(
        gram: _Spectrum, cross: np.ndarray, phi: np.ndarray, Y: np.ndarray, problem: Problem
    ) -> float:
        """The ridge of least leave-one-out error, residual / (1 − leverage), on a sample of rows.

        `gram` and `cross` are the whole fit's sums; `phi` (s, r) and `Y` (s, m) are the sample's.
        """
        n = len(problem.Y)
        values = gram.values
        V = gram.vectors
        ridges = RIDGES * (values.sum() / n or 1.0)
        U = phi @ V
        B = V.T @ cross
        squares, errors = U * U, []
        for ridge in ridges:
            inverse = 1 / (values + n * ridge)
            leverage = squares @ inverse + problem.intercept / max(n, 2)
            errors.append(np.sum(((Y - U @ (inverse[:, None] * B)) / (1 - leverage[:, None])) ** 2))
        return float(ridges[np.nanargmin(errors)])

    def weights(self, X: Points) -> np.ndarray:
        """(n,) weights β = Φ(ΦᵀΦ + n·ridge·I)⁻¹μ, for μ the mean features of X; plus 1 / n with an
        intercept."""
        target = self.whitener.T @ self._design(X).target_mean().value - self.centre[:, None]
        if isinstance(self.system, Ridge):
            theta = self.system.solve(target)
        else:
            theta = self.system.undersmoothed(target, self.X.source.n_rows * self.ridge)
        weights = self._design(self.X).apply(self.whitener @ theta).value.joined()
        return _least_smoothed(weights - self.centre @ theta + self.intercept / len(weights))
