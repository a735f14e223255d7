"""Where arrays live, and the few operations that the array API standard lacks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import array_api_compat as compat
import numpy as np
import psutil

from cme.errors import Argument, InputError

Array = Any
"""A NumPy, CuPy or other array-API array."""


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
        """Whether arrays are NumPy's, in the main memory."""
        return isinstance(self.like, np.ndarray)

    def put(self, array: Array, dtype: str | None = "float64") -> Array:
        """`array` on this device, as `dtype`; None keeps its type. It is copied only if need be."""
        kind = getattr(self.xp, dtype) if dtype else None
        if self.is_host:
            return np.asarray(to_host(array), dtype=kind)
        array = to_host(array) if compat.is_torch_array(array) else array
        moved = self.xp.asarray(array, device=compat.device(self.like))
        return self.xp.astype(moved, kind, copy=False) if dtype else moved

    def empty(self, shape: tuple[int, ...]) -> Array:
        """An uninitialised float64 array on this device."""
        return self.xp.empty(shape, dtype=self.xp.float64, device=compat.device(self.like))

    def arange(self, rows: slice) -> Array:
        """The row numbers of a slice, as uint32 on this device."""
        device = compat.device(self.like)
        return self.xp.arange(rows.start, rows.stop, dtype=self.xp.uint32, device=device)

    def take(self, array: Array, rows: np.ndarray) -> Array:
        """Rows of a host or device array, on this device."""
        if isinstance(array, np.ndarray) or compat.is_torch_array(array):
            host = to_host(array)
            by_column = host.ndim == 2 and host.flags.f_contiguous  # then gather along each column
            return self.put(host.T.take(rows, axis=1).T if by_column else host[rows], dtype=None)
        rows_on_device = Backend.of(array).put(rows, dtype=None)
        return self.put(namespace(array).take(array, rows_on_device, axis=0), dtype=None)

    def free_bytes(self) -> int:
        """The memory that is free on this device."""
        if compat.is_cupy_array(self.like):
            import cupy

            return int(self.like.device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())
        return int(psutil.virtual_memory().available)


HOST = Backend()


def _empty_on_gpu() -> Array:
    """An empty CuPy array. It raises `InputError` if there is no CuPy, or no GPU."""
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


def side_by_side(parts: Iterable[Array], width: int | None = None) -> Array:
    """The columns of some (n, k) arrays as one array, in which each column is contiguous.

    Features are laid out so, since arithmetic on a few of them then runs in loops of length n.
    Given the `width` of the whole, the parts are made one at a time and need no room together.
    """
    if width is None:
        parts = list(parts)
        width = sum(part.shape[1] for part in parts)
    start = 0
    for part in parts:
        if not start:
            xp, device = namespace(part), compat.device(part)
            columns = xp.empty((width, part.shape[0]), dtype=part.dtype, device=device)
        columns[start : start + part.shape[1], :] = part.T
        start += part.shape[1]
    return columns.T


def double(array: Array) -> Array:
    """`array` as float64, on its own device."""
    xp = namespace(array)
    return xp.astype(array, xp.float64, copy=False)


def exp_in_place(array: Array) -> Array:
    """exp(array). It overwrites `array` where the library can."""
    xp = namespace(array)
    has_out = xp is np or compat.is_cupy_array(array)
    return xp.exp(array, out=array) if has_out else xp.exp(array)
