"""Nyström features in a form that is safe to sum before whitening.

Whitening every row would triple the work of ΦᵀΦ, and whitening the sums magnifies their rounding.
So the kernel columns' few large directions are summed apart, which leaves small numbers to round.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from cme.compute.backend import Array, like, namespace
from cme.compute.blocks import cached_slices, one_blas_thread
from cme.compute.nystrom import KernelColumns, Nystrom

SINGLE_ROWS = 20_000  # past this many rows, float32 saves time worth having
LEADING = 32  # directions that are summed apart, at most: nearly all of a smooth kernel's mass
STANDS_OUT = 3  # a direction under this many times the largest one left is not worth its product
HEAD = 2 * LEADING  # columns from which those are read: all of them would be little better
PROBE_ROWS = 250  # landmarks on which the size of what is left is measured; more move it little
POWER_STEPS = 8  # find the least eigenvalue within a factor of about 1.3
# What rounding may do to the weakest direction, in float32 and in float64, for a unit of its size.
SINGLE_GROWTH, DOUBLE_GROWTH = 0.1 / 6e-8, 1e-6 / 1e-16
SINGLE_ERROR, SINGLE_CONDITION = 1e-5, 1e9  # the most that float32 kernel values can bear


@dataclass(frozen=True, eq=False)
class _Deflated:
    """[the first kernel columns, centred and rotated | 1 | what is left of the others].

    `slopes` predict the others from the last rotated columns, which are the largest, and the 1.
    They are 0 for the first columns, since whole rows are quicker to subtract. `columns` has a
    spare one in the place of the 1, so that nothing is copied.
    """

    columns: KernelColumns
    mean: np.ndarray
    rotation: np.ndarray
    slopes: np.ndarray

    @classmethod
    def of(cls, basis: Nystrom, K: np.ndarray) -> _Deflated:
        """From the landmarks' own kernel matrix K."""
        mean = K.mean(axis=0)
        head = K[:, :HEAD] - mean[:HEAD]
        rest = K[:, HEAD:] - mean[HEAD:]
        values, rotation = np.linalg.eigh(head.T @ head)
        count = np.sum(values[-LEADING:] > STANDS_OUT * values[:-LEADING].max(initial=0))
        leading = head @ rotation[:, -max(count, 1) :]
        slopes = np.linalg.pinv(leading, rtol=1 / SINGLE_CONDITION) @ rest
        slopes = np.vstack([slopes, mean[HEAD:]])  # the last row is the intercepts
        slopes = np.pad(slopes, [(0, 0), (len(rotation) + 1, 0)])
        points = np.insert(basis.landmarks, len(rotation), basis.landmarks[0], axis=0)
        columns = KernelColumns(basis.kernel, points)
        return cls(columns, mean=mean[:HEAD], rotation=rotation, slopes=slopes)

    @property
    def width(self) -> int:
        return self.columns.width

    @property
    def constant(self) -> int:
        """The number of the column that is 1."""
        return len(self.rotation)

    @property
    def leading(self) -> slice:
        """The columns from which `slopes` predict the others."""
        return slice(self.constant + 1 - len(self.slopes), self.constant + 1)

    def __call__(self, x: Array, v: Array = None) -> Array:
        phi, m = self.columns(x), self.constant
        mean, rotation, slopes = (like(each, x) for each in (self.mean, self.rotation, self.slopes))
        for rows in cached_slices(phi):
            phi[rows, :m] = (phi[rows, :m] - mean) @ rotation
            phi[rows, m] = 1.0
            phi[rows, :] -= phi[rows, self.leading] @ slopes
        return phi

    def to_nystrom(self, whitener: np.ndarray) -> np.ndarray:
        """The matrix M for which these features @ M = k(x, landmarks) @ whitener."""
        head, rest = np.split(whitener, [self.constant])
        mixing = np.vstack([self.rotation.T @ head, self.mean @ head, rest])
        mixing[self.leading] += self.slopes[:, self.constant + 1 :] @ rest
        return mixing


@dataclass(frozen=True, eq=False)
class _Whitened:
    """[1 | the centred features themselves], for where deflating is not enough."""

    columns: KernelColumns
    mean: np.ndarray
    whitener: np.ndarray
    constant = 0

    @property
    def width(self) -> int:
        return self.whitener.shape[1] + 1

    def __call__(self, x: Array, v: Array = None) -> Array:
        xp = namespace(x)
        phi = (self.columns(x) - like(self.mean, x)) @ like(self.whitener, x)
        return xp.concat([xp.ones_like(phi[:, :1]), phi], axis=1)

    def to_nystrom(self, whitener: np.ndarray) -> np.ndarray:
        """The matrix M for which these features @ M = k(x, landmarks) @ whitener."""
        return np.vstack([self.mean @ whitener, np.eye(whitener.shape[1])])


@dataclass(frozen=True, eq=False)
class Summable:
    """Φ = k(x, landmarks) @ `whitener` = features(x) @ features.to_nystrom(whitener).

    Column `features.constant` is 1. `dtype` is the cheapest floating type that rounding allows.
    """

    features: _Deflated | _Whitened
    whitener: np.ndarray
    dtype: str

    @classmethod
    def of(cls, basis: Nystrom, n_rows: int, ridge: float) -> Summable:
        """The cheapest form in which rounding, magnified by whitening, stays harmless.

        For m landmarks whose kernel matrix has the least eigenvalue λ, rounding is taken to grow by
        s √m / (λ (λ / m + ridge)), where s is the mean square of what deflation leaves.
        """
        K = basis.columns(basis.landmarks)
        m = len(K)
        triangular = _triangular(K)
        if triangular:
            whitener, least = triangular
        else:
            whitener = basis.whitener
            least = 1 / np.sum(whitener[:, -1] ** 2)
        deflated = _Deflated.of(basis, K)
        probe = deflated(basis.landmarks[:: 1 + m // PROBE_ROWS])
        remainder = np.delete(probe, deflated.leading, axis=1)
        mean_square = np.sum(remainder**2) / (len(probe) * m)
        error_growth = mean_square * m**0.5 / (least * (least / m + ridge))
        if not error_growth < DOUBLE_GROWTH:
            whitened = _Whitened(basis.columns, mean=K.mean(axis=0), whitener=whitener)
            return cls(whitened, whitener, dtype="float64")
        single = triangular is not None and n_rows > SINGLE_ROWS and error_growth < SINGLE_GROWTH
        if single:
            error = np.abs(K - basis.columns(basis.landmarks.astype(np.float32))).max()
            single = error < SINGLE_ERROR * np.abs(K).max()
        return cls(deflated, whitener, dtype="float32" if single else "float64")


def _triangular(K: np.ndarray) -> tuple[np.ndarray, float] | None:
    """A whitener from Cholesky's factor, at a fifth of the cost of eigenvectors, and K's least
    eigenvalue. None if K is so nearly singular that directions may have to be dropped."""
    with one_blas_thread():  # SciPy's threads would go on spinning, and fight NumPy's
        lower, failed = lapack.dpotrf(K.T, lower=True)
        if failed:
            return None
        whitener = lapack.dtrtri(lower, lower=True, overwrite_c=True)[0].T
    vector = np.random.default_rng(0).standard_normal(len(K))
    for _ in range(POWER_STEPS):
        vector = whitener @ (vector / np.linalg.norm(vector) @ whitener)
    least = 1 / float(np.linalg.norm(vector))
    return (whitener, least) if np.linalg.norm(K) < SINGLE_CONDITION * least else None
