"""Kernel ridge regression on the whole n × n kernel matrix."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.backend import Array, namespace, to_host
from cme.compute.blocks import block_rows, row_slices
from cme.compute.cholesky import Cholesky
from cme.compute.nystrom import KernelColumns, Points
from cme.compute.solvers.problem import RIDGES, KernelSolution, Problem, Spectrum, least_smoothed


@dataclass(frozen=True)
class ExactSolver(KernelSolution):
    """One factorisation of the n × n matrix. The intercept is a generalised mean of Y."""

    system: Cholesky | Spectrum
    intercept: bool

    @classmethod
    def fit(cls, problem: Problem) -> ExactSolver:
        """α = A⁻¹(Y − b), where A = K + n·ridge·I and the intercept is b = 1ᵀA⁻¹Y / 1ᵀA⁻¹1."""
        put, Y = problem.backend.put, problem.Y
        columns = KernelColumns(problem.kernel, put(problem.sample))
        K = cls._matrix(columns, problem)
        ridge, spectrum = problem.ridge, None
        if not ridge:
            spectrum = Spectrum.of(K)
            ridge = cls._search(K, spectrum, Y=put(problem.criterion), intercept=problem.intercept)
        factor = Cholesky(K, ridge=len(Y) * ridge, overwrite=True)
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
        size = block_rows(row_bytes=8 * n, backend=problem.backend, budget=problem.budget)
        for rows in row_slices(n, size):
            K[rows, :] = columns(X[rows, :])
        return K

    @staticmethod
    def _search(K: Array, spectrum: Spectrum, *, Y: Array, intercept: bool) -> float:
        """The ridge of least leave-one-out error.

        Row i's residual is (PY)ᵢ / Pᵢᵢ, for P = A⁻¹ and A = K + n·ridge·I. With an intercept,
        P = A⁻¹ − uuᵀ / 1ᵀu, where u = A⁻¹1.
        """
        xp = namespace(K)
        n = K.shape[0]
        values = spectrum.values
        V = spectrum.vectors
        total_variance = abs(float(xp.mean(values) - xp.mean(K) * float(intercept)))
        ridges = RIDGES * (total_variance or 1.0)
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
        """A⁻¹ right, for (n, 1) `right`. A searched ridge gives a column for each share of it."""
        column = self.backend.put(right)
        if isinstance(self.system, Cholesky):
            return to_host(self.system.solve(column))
        return to_host(self.system.undersmoothed(column, len(right) * self.ridge))

    def weights(self, X: Points) -> np.ndarray:
        """(n,) weights β = A⁻¹ meanⱼ k(·, Xⱼ). With an intercept they are moved to sum to 1."""
        target = self._design(X).target_mean().value
        beta = self._solve(target)
        if self.intercept:
            u = self._solve(np.ones_like(target))
            beta = beta + (1 - beta.sum(axis=0)) * u / u.sum(axis=0)
        return least_smoothed(beta)
