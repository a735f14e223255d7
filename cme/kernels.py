"""Kernels: small values that compose with `+` and `*`, on NumPy or CuPy arrays."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Self

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.base import BaseEstimator

from cme.compute.backend import Array, Backend, exp_in_place, like, namespace, to_host
from cme.compute.blocks import finished_product
from cme.compute.tails import HEAVY_TAILS

__all__ = ["Constant", "Delta", "Gaussian", "Kernel", "Linear", "Matern", "Product", "Sum"]

Columns = Sequence[int | str] | None
Bandwidth = float | str | Sequence[float] | np.ndarray | None

SAMPLE_ROWS = 1_000  # half a million distances fix a median well enough
NORMAL_QUARTILES = 1.35  # the deviations between a normal's quartiles


def as_points(points: Array) -> Array:
    """Points as a floating (n, d) array; a vector is n points on a line."""
    backend = Backend.of(points)
    single = getattr(points, "dtype", None) == backend.xp.float32
    points = backend.put(points, "float32" if single else "float64")
    return backend.xp.reshape(points, (-1, 1)) if points.ndim < 2 else points


def _evenly_spaced_rows(X: Array) -> np.ndarray:
    """Up to `SAMPLE_ROWS` of the rows, on the host."""
    rows = np.linspace(0, X.shape[0] - 1, min(SAMPLE_ROWS, X.shape[0])).astype(int)
    return np.asarray(to_host(Backend.of(X).take(X, rows)), dtype=float)


def median_distance(X: Array) -> float:
    """The median distance between distinct points, or 1 if all are equal.

    Ties are left out, so a mostly-zero column does not give a bandwidth of zero.
    """
    sample = _evenly_spaced_rows(as_points(X))
    distances = pdist(sample)
    if not distances.any():
        distances = pdist(_evenly_spaced_rows(np.unique(to_host(as_points(X)), axis=0)))
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


class Kernel(BaseEstimator):
    """A positive definite kernel. `kernel(X, Y)` is the (n, m) matrix of its values.

    `columns` restricts a kernel to some columns: positions, or a data frame's column names.

    Examples:
        >>> kernel = Linear(columns=[0]) * Delta(columns=[1]) + 0.5
        >>> kernel([[2, 7], [3, 7], [3, 8]], [[1, 7]]).ravel()
        array([2.5, 3.5, 0.5])
    """

    columns: Columns = None

    def __call__(self, X: Array, Y: Array = None) -> Array:
        kernel = self.resolve(X)
        X = as_points(X)
        Y = X if Y is None else like(as_points(Y), X)
        if X.shape[1] != Y.shape[1]:
            raise ValueError(f"The points have {X.shape[1]} and {Y.shape[1]} columns; match them.")
        return kernel.matrix(X, Y)

    def resolve(self, X: Array, names: Iterable[Hashable] | None = None) -> Self:
        """A copy with its column names and any median bandwidth fixed from the data."""
        kernel = copy.copy(self)
        kernel.__dict__.update({name: to_host(value) for name, value in vars(self).items()})
        if self.columns is not None:
            names = list(getattr(X, "columns", ()) if names is None else names)
            width = as_points(X).shape[1]
            kernel.columns = [
                _position(c, names, width) for c in np.ravel(np.array(kernel.columns, object))
            ]
        return kernel

    def matrix(self, X: Array, Y: Array) -> Array:
        """The values of a resolved kernel on two 2-D arrays of one type and device."""
        raise NotImplementedError

    def _select(self, X: Array) -> Array:
        """The columns that a resolved kernel reads."""
        if self.columns is None:
            return X
        return namespace(X).take(X, Backend.of(X).put(np.array(self.columns), None), axis=1)

    def __add__(self, other: Kernel | float) -> Sum:
        return Sum(self, other if isinstance(other, Kernel) else Constant(other))

    def __mul__(self, other: Kernel | float) -> Product:
        return Product(self, other if isinstance(other, Kernel) else Constant(other))

    __radd__, __rmul__ = __add__, __mul__


def _position(column: Hashable, names: list[Hashable], width: int) -> int:
    """The position of a kernel's column, given by name or by number."""
    if isinstance(column, str) and column in names:
        return names.index(column)
    if isinstance(column, int | np.integer) and -width <= column < width:
        return int(column) % width
    raise ValueError(f"The kernel's column {column!r} is not among {names or f'0 to {width - 1}'}.")


class _Radial(Kernel):
    """A kernel of the distance ‖x − y‖ / bandwidth."""

    bandwidth: Bandwidth

    def resolve(self, X: Array, names: Iterable[Hashable] | None = None) -> Self:
        kernel = super().resolve(X, names)
        is_text = isinstance(self.bandwidth, str)
        if self.bandwidth is None or (is_text and self.bandwidth == "median"):
            kernel.bandwidth = median_distance(kernel._select(as_points(X)))
        elif is_text or not np.all(np.asarray(kernel.bandwidth) > 0):
            raise ValueError(f"bandwidth must be positive or 'median', not {self.bandwidth!r}.")
        return kernel

    def _factors(self, X: Array, Y: Array) -> tuple[Array, Array]:
        """Matrices (n, d + 2) and (d + 2, m) whose product is −‖x − y‖² / 2b².

        Centring first keeps float32 and large offsets accurate.
        """
        xp = namespace(X)
        scale = like(1 / np.asarray(self.bandwidth, dtype=float), X)
        X, Y = self._select(X), self._select(Y)
        centre = xp.mean(Y, axis=0)
        X = (X - centre) * scale
        Y = (Y - centre) * scale
        x_terms = -0.5 * xp.sum(X * X, axis=1, keepdims=True)
        y_terms = -0.5 * xp.sum(Y * Y, axis=1, keepdims=True)
        left = xp.concat([X, x_terms, xp.ones_like(x_terms)], axis=1)
        right = xp.concat([Y, xp.ones_like(y_terms), y_terms], axis=1)
        return left, right.T


class Gaussian(_Radial):
    """exp(−d² / 2b²). `bandwidth` is a number, one number a column, or "median".

    Examples:
        >>> Gaussian(2.0)([0.0], [0.0, 2.0]).round(3)
        array([[1.   , 0.607]])
        >>> Gaussian().resolve([0.0, 1.0, 3.0]).bandwidth
        2.0
    """

    def __init__(self, bandwidth: Bandwidth = "median", columns: Columns = None) -> None:
        self.bandwidth, self.columns = bandwidth, columns

    def matrix(self, X: Array, Y: Array) -> Array:
        left, right = self._factors(X, Y)
        return finished_product(left, right, finish=exp_in_place)


class Matern(_Radial):
    """The Matérn kernel of smoothness `nu`: 0.5, 1.5 or 2.5.

    With r = √(2ν) d / b, it is exp(−r) times 1, 1 + r, or 1 + r + r² / 3.

    Examples:
        >>> Matern(1.0, nu=0.5)([0.0], [1.0, 2.0]).round(3)  # exp(−d)
        array([[0.368, 0.135]])
    """

    def __init__(
        self, bandwidth: Bandwidth = "median", nu: float = 1.5, columns: Columns = None
    ) -> None:
        self.bandwidth, self.nu, self.columns = bandwidth, nu, columns

    def matrix(self, X: Array, Y: Array) -> Array:
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, not {self.nu!r}.")
        left, right = self._factors(X, Y)
        return finished_product(left, 4 * self.nu * right, finish=self._of_squares)

    def _of_squares(self, squares: Array) -> Array:
        """The kernel, written over the `squares` r² = 2ν ‖x − y‖² / bandwidth², of either sign."""
        xp = namespace(squares)
        r = xp.sqrt(xp.abs(squares))
        squares[...] = exp_in_place(-r)
        if self.nu > 0.5:
            squares *= 1 + r if self.nu == 1.5 else 1 + r + r * r / 3
        return squares


class Linear(Kernel):
    """The dot product.

    Examples:
        >>> Linear()([[1, 2]], [[3, 4]])
        array([[11.]])
    """

    def __init__(self, columns: Columns = None) -> None:
        self.columns = columns

    def matrix(self, X: Array, Y: Array) -> Array:
        return self._select(X) @ self._select(Y).T


class Constant(Kernel):
    """The same non-negative value for every pair. A number in a sum or a product becomes one.

    Examples:
        >>> (Linear() * Constant(10))([2], [3])
        array([[60.]])
    """

    def __init__(self, value: float = 1.0) -> None:
        self.value = value

    def matrix(self, X: Array, Y: Array) -> Array:
        value = self.value[()] if isinstance(self.value, np.ndarray) else self.value
        if not isinstance(value, Real) or not value >= 0:
            raise ValueError(f"A constant kernel must be a number ≥ 0, not {self.value!r}.")
        xp = namespace(X)
        return xp.full_like(X[:, :1], float(value)) * xp.ones_like(Y[:, :1]).T


class Delta(Kernel):
    """1 where two points are equal in every column, and 0 elsewhere.

    Examples:
        >>> Delta()([1], [1, 2, 1])
        array([[1., 0., 1.]])
    """

    def __init__(self, columns: Columns = None) -> None:
        self.columns = columns

    def matrix(self, X: Array, Y: Array) -> Array:
        X, Y = self._select(X), self._select(Y)
        equal = X[:, :1] == Y[:, :1].T
        for j in range(1, X.shape[1]):
            equal &= X[:, j : j + 1] == Y[:, j : j + 1].T
        return namespace(X).astype(equal, X.dtype)


class _Pair(Kernel):
    def __init__(self, left: Kernel, right: Kernel) -> None:
        self.left, self.right = left, right

    def resolve(self, X: Array, names: Iterable[Hashable] | None = None) -> Self:
        return type(self)(self.left.resolve(X, names), self.right.resolve(X, names))


class Sum(_Pair):
    """`left + right`.

    Examples:
        >>> Linear() + Delta()
        Sum(left=Linear(), right=Delta())
    """

    def matrix(self, X: Array, Y: Array) -> Array:
        return self.left.matrix(X, Y) + self.right.matrix(X, Y)


class Product(_Pair):
    """`left * right`.

    Examples:
        >>> 2 * Gaussian()
        Product(left=Gaussian(), right=Constant(value=2))
    """

    def matrix(self, X: Array, Y: Array) -> Array:
        return self.left.matrix(X, Y) * self.right.matrix(X, Y)


def standard_gaussians(X: Array, multiples: Sequence[float] = (1.0,)) -> list[Gaussian]:
    """Gaussians at multiples of the median bandwidth, after each column is put on one scale.

    A column's scale is its standard deviation or, if its tails are heavy, that of a normal with its
    quartiles.
    """
    xp = namespace(X)
    # From the first row, so that rounding gives a constant column no spread.
    scale = np.asarray(to_host(xp.std(X - X[:1, :], axis=0)), dtype=float)
    first, third = np.quantile(_evenly_spaced_rows(X), [0.25, 0.75], axis=0)
    quartile_range = third - first
    is_heavy = (quartile_range > 0) & (scale > HEAVY_TAILS * quartile_range)
    scale = np.where(is_heavy, quartile_range / NORMAL_QUARTILES, scale)
    scale = np.where(scale > 0, scale, 1.0)
    median = median_distance(X / like(scale, X))
    return [Gaussian(multiple * median * scale) for multiple in multiples]
