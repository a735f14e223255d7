"""Kernel ridge regression on Nyström features, in time linear in the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.backend import to_host
from cme.compute.blocks import one_blas_thread
from cme.compute.design import Design, together
from cme.compute.nystrom import Nystrom, Points, pivot_landmarks
from cme.compute.products import Featurizer
from cme.compute.ridge import Ridge
from cme.compute.solvers.deflation import Summable
from cme.compute.solvers.problem import RIDGES, KernelSolution, Problem, Spectrum, least_smoothed

SEARCH_ROWS = 5_000  # on which the low-rank leave-one-out error is measured; more move it little


@dataclass(frozen=True)
class LowRankSolver(KernelSolution):
    """Ridge regression on the centred Nyström features k(x, landmarks) @ whitener − centre."""

    X: Points
    whitener: np.ndarray
    centre: np.ndarray
    system: Ridge | Spectrum
    intercept: bool

    @classmethod
    def fit(cls, problem: Problem, rank: int, rng: np.random.Generator) -> LowRankSolver:
        """θ = (ΦᵀΦ + n·ridge·I)⁻¹Φᵀ(Y − its mean), from one pass over the rows."""
        X, backend = problem.X, problem.backend
        n, q = problem.Y.shape
        basis = Nystrom(problem.kernel, pivot_landmarks(problem.kernel, problem.sample, rank, rng))
        # For a search, the criterion's columns are summed in the same pass, after the q of Y.
        Y = problem.Y if problem.ridge else np.hstack([problem.Y, problem.criterion])
        offset = Y.mean(axis=0) * problem.intercept

        # The sums, of features that round well.
        form = Summable.of(basis, n_rows=n, ridge=problem.ridge or 0.0)
        features, whitener = form.features, form.whitener
        featurizer = Featurizer(features, encode=X.encode, backend=backend, dtype=form.dtype)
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
            spectrum = Spectrum.of(gram)
            ridge = cls._search(
                spectrum,
                cross=cross[:, q:],
                phi=to_host(basis.columns(points)) @ whitener - centre,
                Y=(Y[problem.rows[drawn]] - offset)[:, q:],
                problem=problem,
            )
        with one_blas_thread():  # NumPy's threads are still spinning, and would fight SciPy's
            system = Ridge.factor(gram, penalty=n * ridge)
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
        gram: Spectrum, *, cross: np.ndarray, phi: np.ndarray, Y: np.ndarray, problem: Problem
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
        squares = U * U
        errors = []
        for ridge in ridges:
            inverse = 1 / (values + n * ridge)
            leverage = squares @ inverse + problem.intercept / max(n, 2)
            residuals = Y - U @ (inverse[:, None] * B)
            errors.append(np.sum((residuals / (1 - leverage[:, None])) ** 2))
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
        return least_smoothed(weights - self.centre @ theta + self.intercept / len(weights))
