"""Where arrays live, and the few operations that the array API standard lacks."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import array_api_compat as compat
import numpy as np
import psutil
import scipy  # its parts load on first use, and a stored rule needs none of them

from cme.errors import Argument, InputError

Array = Any
"""A NumPy, CuPy or other array-API array."""
JITTERS = (0.0, 1e-10, 1e-7, 1e-4)  # of the mean diagonal; the least that factors is used


def namespace(array: Array) -> ModuleType:
    """The array library that `array` belongs to."""
    return np if isinstance(array, np.ndarray) else compat.array_namespace(array)


def on_device(value: object) -> bool:
    """Whether `value` is an array of a library other than NumPy."""
    on_host = isinstance(value, np.ndarray | np.generic) or compat.is_dask_array(value)
    return compat.is_array_api_obj(value) and not on_host


def to_host(value: Array) -> Array:
    """A NumPy copy of a device array. Anything else is returned as it is."""
    if compat.is_cupy_array(value):
        return value.get()
    if compat.is_torch_array(value):
        is_half = value.is_floating_point() and value.element_size() < 4  # NumPy lacks bfloat16
        return (value.float() if is_half else value).numpy(force=True)
    return np.from_dlpack(value) if on_device(value) else value


def all_to_host(*arrays: Array) -> list[np.ndarray]:
    """NumPy copies of several arrays on one device, made in a single transfer."""
    if (xp := namespace(arrays[0])) is np:
        return list(arrays)
    flat = to_host(xp.concat([xp.reshape(array, (-1,)) for array in arrays]))
    parts = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


@dataclass(frozen=True)
class Backend:
    """An array library and a device. It holds them as an empty array, so that it pickles."""

    like: Array = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, data: object, device: str | None = None) -> Backend:
        """The back end that `device` names, or else where `data` lives. A torch tensor is
        read as NumPy."""
        if device == "cuda":
            return cls(_empty_on_gpu())
        if device not in (None, "cpu"):
            raise InputError(Argument("device"), f" must be None, 'cpu' or 'cuda', not {device!r}.")
        if device is None and on_device(data) and not compat.is_torch_array(data):
            return cls(namespace(data).empty(0, device=compat.device(data)))
        return cls()

    @property
    def xp(self) -> ModuleType:
        """The array library, under the array API's names."""
        return namespace(self.like)

    @property
    def is_host(self) -> bool:
        return isinstance(self.like, np.ndarray)

    def put(self, array: Array, dtype: str | None = "float64") -> Array:
        """`array` on this device. It is not copied if it is there already."""
        kind = getattr(self.xp, dtype) if dtype else None
        if self.is_host:
            return np.asarray(to_host(array), dtype=kind)
        array = to_host(array) if compat.is_torch_array(array) else array
        moved = self.xp.asarray(array, device=compat.device(self.like))
        return self.xp.astype(moved, kind, copy=False) if dtype else moved

    def empty(self, shape: tuple[int, ...]) -> Array:
        return self.xp.empty(shape, dtype=self.xp.float64, device=compat.device(self.like))

    def arange(self, rows: slice) -> Array:
        """The row numbers of a slice, as uint32 on this device."""
        device = compat.device(self.like)
        return self.xp.arange(rows.start, rows.stop, dtype=self.xp.uint32, device=device)

    def take(self, array: Array, rows: np.ndarray) -> Array:
        """Rows of a host or device array, on this device."""
        if isinstance(array, np.ndarray) or compat.is_torch_array(array):
            return self.put(to_host(array)[rows], None)
        return self.put(
            namespace(array).take(array, Backend.of(array).put(rows, None), axis=0), None
        )

    def free_bytes(self) -> int:
        """The memory that is free on this device."""
        if compat.is_cupy_array(self.like):
            import cupy

            return int(self.like.device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())
        return int(psutil.virtual_memory().available)


HOST = Backend()


def _empty_on_gpu() -> Array:
    advice = "With an NVIDIA GPU, install the `gpu` or the `gpu-cuda13` extra. Or use the CPU."
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        cause = f" needs CuPy and a GPU ({error}). "
        raise InputError(Argument("device", "cuda"), cause, advice) from None
    return cupy.empty(0)


def like(array: Array, other: Array) -> Array:
    """`array` with the device and the floating type of `other`."""
    if isinstance(array, np.ndarray) and isinstance(other, np.ndarray):
        return np.asarray(array, np.float32 if other.dtype == np.float32 else np.float64)
    single = other.dtype == namespace(other).float32
    return Backend.of(other).put(array, "float32" if single else "float64")


def double(array: Array) -> Array:
    """`array` as float64, on its own device."""
    xp = namespace(array)
    return xp.astype(array, xp.float64, copy=False)


def exp_in_place(array: Array) -> Array:
    """exp(array). It overwrites `array` where the library can."""
    xp = namespace(array)
    has_out = xp is np or compat.is_cupy_array(array)
    return xp.exp(array, out=array) if has_out else xp.exp(array)


def add_to_diagonal(matrix: Array, amount: float | np.ndarray) -> Array:
    """`matrix + diag(amount)`, for a number or a host vector. It may overwrite `matrix`."""
    n = matrix.shape[0]
    if isinstance(matrix, np.ndarray) or compat.is_cupy_array(matrix):
        index = namespace(matrix).arange(n)
        matrix[index, index] += amount if isinstance(matrix, np.ndarray) else like(amount, matrix)
        return matrix
    return matrix + like(np.diag(np.broadcast_to(amount, n)), matrix)


class Cholesky:
    """The factor of `matrix + diag(ridge)`: factor once, solve often.

    A factorisation that fails is tried again with jitter, and with a warning. With `overwrite`, a
    host matrix becomes the factor, and no second one is held.
    """

    def __init__(self, matrix: Array, ridge: float | np.ndarray, overwrite: bool = False) -> None:
        xp = namespace(matrix)
        in_place = overwrite and xp is np
        diagonal = xp.asarray(xp.linalg.diagonal(matrix), copy=True)
        for jitter in JITTERS:
            extra = jitter and jitter * float(xp.mean(xp.abs(diagonal)))
            if jitter and in_place:
                _restore(matrix, diagonal)
            own = matrix if in_place else xp.asarray(matrix, copy=True)
            try:
                self.lower = _factor(add_to_diagonal(own, ridge + extra))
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
        inverse = np.tril(scipy.linalg.lapack.dpotri(self.lower, lower=True)[0])
        inverse += np.tril(inverse, -1).T
        return inverse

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
        lower, failed = scipy.linalg.lapack.dpotrf(matrix.T, True, clean=False, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError
        return lower
    if compat.is_cupy_array(matrix):
        import cupyx

        with cupyx.errstate(linalg="raise"):  # otherwise a failure comes back as NaN
            return namespace(matrix).linalg.cholesky(matrix)
    return namespace(matrix).linalg.cholesky(matrix)
