"""Cholesky's factorisation on any device: factor once, and solve often."""

from __future__ import annotations

import warnings

import array_api_compat as compat
import numpy as np
import scipy  # its parts load on first use, and a stored rule needs none of them

from cme.compute.backend import Array, like, namespace

JITTERS = (0.0, 1e-10, 1e-7, 1e-4)  # of the mean diagonal; the least that factors is used


class Cholesky:
    """The factor L of LLᵀ = `matrix` + diag(`ridge`), for a symmetric (r, r) matrix.

    A factorisation that fails is tried again with jitter, and with a warning. With `overwrite`, a
    host matrix becomes the factor, and no second one is held.
    """

    def __init__(self, matrix: Array, ridge: float | np.ndarray, overwrite: bool = False) -> None:
        xp = namespace(matrix)
        in_place = overwrite and xp is np
        diagonal = xp.asarray(xp.linalg.diagonal(matrix), copy=True)
        for jitter in JITTERS:
            extra = jitter * float(xp.mean(xp.abs(diagonal))) if jitter else 0.0
            if jitter and in_place:
                _restore(matrix, diagonal)
            own = matrix if in_place else xp.asarray(matrix, copy=True)
            try:
                self.lower = _factor(_add_to_diagonal(own, ridge + extra))
            except np.linalg.LinAlgError:
                continue
            if jitter:
                warnings.warn(
                    f"The kernel matrix was singular, so {extra:.1g} was added to its diagonal. "
                    "Use a larger ridge.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return
        raise ValueError("The kernel matrix is not positive definite. Check the kernel.")

    def inverse(self) -> np.ndarray:
        """(matrix + diag(ridge))⁻¹, for a host matrix."""
        half = scipy.linalg.lapack.dpotri(self.lower, lower=True)[0]
        return np.where(np.tri(len(half), dtype=bool), half, half.T)

    def solve(self, right: Array) -> Array:
        """(matrix + diag(ridge))⁻¹ right, for `right` of shape (r,) or (r, m)."""
        lower = self.lower
        if isinstance(lower, np.ndarray) and right.size == len(lower):  # thrice as fast as dpotrs
            half = scipy.linalg.blas.dtrsv(lower, right.ravel(), lower=True)
            return scipy.linalg.blas.dtrsv(lower, half, lower=True, trans=True).reshape(right.shape)
        if isinstance(lower, np.ndarray):
            return scipy.linalg.lapack.dpotrs(lower, right, lower=True)[0]
        if compat.is_cupy_array(lower):
            from cupyx.scipy.linalg import solve_triangular

            half = solve_triangular(lower, right, lower=True)
            return solve_triangular(lower, half, lower=True, trans="T")
        solve = namespace(lower).linalg.solve
        return solve(lower.T, solve(lower, right))


def _restore(matrix: np.ndarray, diagonal: np.ndarray) -> None:
    """Undoes a failed factorisation, from the triangle that LAPACK leaves alone."""
    for row in range(len(matrix)):
        matrix[row, row + 1 :] = matrix[row + 1 :, row]
    np.fill_diagonal(matrix, diagonal)


def _factor(matrix: Array) -> Array:
    """L with LLᵀ = `matrix`. On the host only its lower triangle is valid."""
    if isinstance(matrix, np.ndarray):
        # The transpose is the same matrix in Fortran order, which LAPACK factors in place.
        lower, failed = scipy.linalg.lapack.dpotrf(
            matrix.T, lower=True, clean=False, overwrite_a=True
        )
        if failed:
            raise np.linalg.LinAlgError
        return lower
    if compat.is_cupy_array(matrix):
        import cupyx

        with cupyx.errstate(linalg="raise"):  # otherwise a failure comes back as NaN
            return namespace(matrix).linalg.cholesky(matrix)
    return namespace(matrix).linalg.cholesky(matrix)


def _add_to_diagonal(matrix: Array, amount: float | np.ndarray) -> Array:
    """`matrix + diag(amount)`, for a number or a host vector. It may overwrite `matrix`."""
    n = matrix.shape[0]
    if isinstance(matrix, np.ndarray) or compat.is_cupy_array(matrix):
        index = namespace(matrix).arange(n)
        matrix[index, index] += amount if isinstance(matrix, np.ndarray) else like(amount, matrix)
        return matrix
    return matrix + like(np.diag(np.broadcast_to(amount, n)), matrix)
