"""A column with a value for each row, which stays on the Dask workers.

The estimators are written for NumPy arrays, and a `Sharded` stands in for one. Arithmetic on its
rows is recorded, and a sum runs that record on every partition. Whatever else is asked of it
gathers the column in the calling process, and carries on in NumPy.

A NumPy call that is not listed here gathers it too, so wrap a function of each row in
`blocks.by_row`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial, partialmethod
from math import prod
from typing import NamedTuple

import dask
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cme.compute.program import (
    Call,
    Opaque,
    Program,
    Recorded,
    Store,
    StoredArray,
    Value,
    as_list,
    on_partitions,
)

MOST_STEPS = 8  # a longer record is run and kept: its steps would cost more than a round trip


class _Totals(NamedTuple):
    """A column's sum, sum of squares, least and greatest value over the rows."""

    sum: Value
    square: Value
    min: Value
    max: Value

    @classmethod
    def of(cls, values: np.ndarray) -> _Totals:
        with np.errstate(all="ignore"):  # only one of them may be wanted
            columns = values.T.astype(float, copy=False)
            square = np.vecdot(columns, columns)
            return cls(values.sum(axis=0), square, values.min(axis=0), values.max(axis=0))


def _gathered(value: Value) -> Value:
    """`value` with each `Sharded` in it fetched whole, as a NumPy array."""
    if isinstance(value, list | tuple):
        return type(value)(map(_gathered, value))
    return np.asarray(value) if isinstance(value, Sharded) else value


class Sharded(Recorded, NDArrayOperatorsMixin):
    """An (n, ...) column that stands in for a NumPy array. It cannot be changed in place.

    `origin` is where it is stored, or the step that makes it. `edges` holds each partition's first
    row number, and then n; no partition is empty. `like` is an array of the column's type with no
    rows.
    """

    def __init__(self, origin: StoredArray | Call, edges: np.ndarray, like: np.ndarray) -> None:
        self.origin = origin
        self.edges = edges
        self.like = like
        self.shape = (int(edges[-1]), *like.shape[1:])
        self.ndim = like.ndim
        self.dtype = like.dtype
        self.size = prod(self.shape)
        self._totals: _Totals | None = None
        self._taken = np.empty(0, int), like  # the last rows fetched: numbers, and values

    @classmethod
    def stored(cls, store: Store, edges: np.ndarray, likes: Iterable[np.ndarray]) -> list[Value]:
        """The columns of a store whose results are lists of arrays, to be used as arrays."""
        return [cls(StoredArray(store, place), edges, like) for place, like in enumerate(likes)]

    @cached_property
    def row_numbers(self) -> Sharded:
        """The column 0, 1, ..., n − 1."""
        return self._made_on_workers(np.arange, self.edges[:-1].tolist(), self.edges[1:].tolist())

    def _made_on_workers(
        self, function: Callable[..., np.ndarray], *parts: Sequence[Value]
    ) -> Sharded:
        """The column that is `function(parts[0][i], parts[1][i], ...)` on partition i."""
        made = partial(map, dask.delayed(function), *parts)
        store = Store(lambda: list(map(dask.delayed(as_list), made())))
        on_first = function(*(part[0] for part in parts))
        return Sharded(StoredArray(store, place=0), self.edges, like=on_first[:0].copy())

    def map(self, function: Callable[..., np.ndarray], *arguments: Value) -> Sharded:
        """The column `function(*arguments)`, recorded and not yet run.

        `function` must treat each row on its own.
        """
        arguments = tuple(map(self._as_column, arguments))
        columns = [argument for argument in arguments if isinstance(argument, Sharded)]
        if sum(column._n_steps for column in columns) > MOST_STEPS:
            max(columns, key=lambda column: column._n_steps)._store()
        like = function(*(a.like if isinstance(a, Sharded) else a for a in arguments))
        return Sharded(Call(function, arguments), self.edges, like)

    def apply(self, function: Callable[[np.ndarray], np.ndarray]) -> Sharded:
        """The column `function(self)`, stored once it is run.

        It is for a function that costs too much to repeat, or that fails on no rows.
        """
        column = Sharded(Call(function, (self,)), self.edges, like=function(self[:1])[:0])
        column._store()
        return column

    def _as_column(self, value: Value) -> Value:
        """An array with a value for each row, as a column on the workers.

        Other values pass through.
        """
        if not (isinstance(value, np.ndarray) and value.shape[:1] == self.shape[:1]):
            return value
        return self._made_on_workers(np.asarray, np.split(value.copy(), self.edges[1:-1]))

    @property
    def _n_steps(self) -> int:
        """How many recorded steps lie between this column and stored ones."""
        if isinstance(self.origin, StoredArray):
            return 0
        return 1 + sum(a._n_steps for a in self.origin.arguments if isinstance(a, Sharded))

    def _store(self) -> None:
        """Stores this column on the workers when it is next needed, in place of its record."""
        recorded = Sharded(self.origin, self.edges, self.like)
        self.origin = StoredArray(Store(partial(Program.tasks, as_list, recorded)), place=0)

    def _take(self, rows: np.ndarray) -> np.ndarray:
        """These rows, in memory.

        A stored column caches the last, since one sample is asked for again and again.
        """
        if isinstance(self.origin, Call):
            function, arguments = self.origin
            return function(*(a._take(rows) if isinstance(a, Sharded) else a for a in arguments))
        kept, values = self._taken  # read once, since another thread may replace them
        nearest = np.append(kept, -1)[np.searchsorted(kept, rows)]
        if np.any(nearest != rows):
            store, place = self.origin
            kept = np.sort(rows)
            by_partition = np.split(kept, np.searchsorted(kept, self.edges[1:-1]))
            fetch = dask.delayed(partial(_rows_of, place))
            tasks = [
                fetch(piece, Opaque(numbers - first))
                for piece, numbers, first in zip(
                    store.pieces, by_partition, self.edges[:-1], strict=True
                )
            ]
            values = np.concatenate(dask.compute(*tasks, optimize_graph=False))
            self._taken = kept, values
        return values[np.searchsorted(kept, rows)]

    def __getitem__(self, key: Value) -> Value:
        """`[:, j]` stays on the workers. Row numbers or a slice fetch those rows alone."""
        if isinstance(key, tuple) and isinstance(key[0], slice) and key[0] == slice(None):
            return self.map(operator.itemgetter(key), self)
        if isinstance(key, tuple):
            return self[:, *key[1:]][key[0]]
        if isinstance(key, slice):
            return self._take(np.arange(*key.indices(len(self))))
        if isinstance(key, np.ndarray) and key.dtype.kind == "i":
            return self._take(key % len(self))
        if isinstance(key, Sharded) and key.dtype == bool and key.ndim == 1 and key.all():
            return self
        return np.asarray(self)[_gathered(key)]

    def _total(self, name: str, axis: int | None = None) -> Value:
        """The "sum", "square", "min" or "max" along an axis.

        One trip to the workers fetches all four.
        """
        axis = 0 if self.ndim == 1 else axis
        if axis:
            return self.map(operator.methodcaller(name, axis=axis), self)
        if self._totals is None:
            sums, squares, lows, highs = zip(*on_partitions(_Totals.of, self), strict=True)
            with np.errstate(all="ignore"):
                self._totals = _Totals(
                    sum=sum(sums),
                    square=sum(squares),
                    min=np.min(lows, axis=0),
                    max=np.max(highs, axis=0),
                )
        total = getattr(self._totals, name)
        return getattr(total, name)() if axis is None else total.copy()

    sum = partialmethod(_total, "sum")
    min = partialmethod(_total, "min")
    max = partialmethod(_total, "max")

    def any(self, axis: int | None = None) -> Value:
        return (self if self.dtype == bool else self != 0).max(axis)

    def all(self, axis: int | None = None) -> Value:
        return (self if self.dtype == bool else self != 0).min(axis)

    def mean(self, axis: int | None = None) -> Value:
        return self.sum(axis) / (self.size if axis is None else self.shape[axis])

    def std(self, axis: int | None = None) -> Value:
        return np.sqrt(((self - self.mean(axis)) ** 2).mean(axis))

    def astype(self, dtype: Value) -> Sharded:
        return self.map(operator.methodcaller("astype", dtype), self)

    @property
    def T(self) -> Value:
        return self if self.ndim == 1 else np.asarray(self).T

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Value, **named: Value
    ) -> Value:
        """NumPy's hook for operators and elementwise functions."""
        if named.get("out", (None,))[0] is self:  # `a += b` names a new column
            del named["out"]
        found = None if named else self._on_workers(ufunc, method, inputs)
        return getattr(ufunc, method)(*_gathered(inputs), **named) if found is None else found

    def _on_workers(self, ufunc: np.ufunc, method: str, inputs: tuple[Value, ...]) -> Value:
        """The ufunc's result, or None if it cannot be had partition by partition."""
        if method not in ("__call__", "outer"):
            return None
        ranks = [np.ndim(each) for each in inputs]
        by_row = [np.shape(each)[:1] == self.shape[:1] for each in inputs]
        if ufunc is np.matmul and inputs[0] is inputs[1]:  # w @ w
            return self._total("square")
        if ufunc is np.matmul and all(by_row) and ranks[0] == 1:  # w @ X, a sum over the rows
            return sum(on_partitions(ufunc, *map(self._as_column, inputs)))
        if ufunc is np.matmul or method == "outer":  # X @ coefficients
            return self.map(getattr(ufunc, method), *inputs) if by_row == [True, False] else None
        # Broadcasting keeps the rows in the first axis only for inputs of the highest rank.
        column_ranks = {rank for rank, is_by_row in zip(ranks, by_row, strict=True) if is_by_row}
        return self.map(ufunc, *inputs) if column_ranks <= {max(ranks)} else None

    def __array_function__(
        self,
        function: Callable[..., Value],
        types: Value,
        arguments: Value,
        named: dict[str, Value],
    ) -> Value:
        """NumPy's hook for its other functions. Those that are not listed below gather."""
        if function in _METHODS and set(named) <= {"axis"}:
            return getattr(self, function.__name__)(*arguments[1:], **named)
        if function is np.bincount:
            return _bincount(self, *arguments, **named)
        if function in _FUNCTIONS and not named:
            return _FUNCTIONS[function](self, *arguments)
        return function(*_gathered(arguments), **{k: _gathered(v) for k, v in named.items()})

    def __array__(self, dtype: Value = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate(on_partitions(np.asarray, self), dtype=dtype, casting="unsafe")

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Value:
        return iter(np.asarray(self))

    def __reduce__(self) -> Value:
        return np.asarray(self).__reduce__()


def _rows_of(place: int, arrays: Sequence[np.ndarray], rows: Opaque) -> np.ndarray:
    """Some rows of one partition's part of a stored column."""
    return arrays[place][rows.value]


def _side_by_side(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack(columns)


def _bincount(column: Sharded, codes: Value, weights: Value = None, minlength: int = 0) -> Value:
    """`np.bincount`, as the sum of the partitions' counts. `column` gives the partitions."""
    length = max(minlength, codes.max() + 1)
    return sum(
        on_partitions(np.bincount, column._as_column(codes), column._as_column(weights), length)
    )


def _where(column: Sharded, *arguments: Value) -> Value:
    """`np.where`. With a condition alone it gives row numbers, and so it gathers."""
    return column.map(np.where, *arguments) if arguments[1:] else np.nonzero(np.asarray(column))


_METHODS = {np.sum, np.mean, np.min, np.max, np.any, np.all}
# Each takes a `Sharded` among the call's arguments, and then those arguments.
_FUNCTIONS: dict[Callable[..., Value], Callable[..., Value]] = {
    np.shape: lambda column, _: column.shape,
    np.ndim: lambda column, _: column.ndim,
    np.ptp: lambda column, _: column.max() - column.min(),
    np.count_nonzero: lambda column, _: sum(on_partitions(np.count_nonzero, column)),
    np.unique: lambda column, _: np.unique(np.concatenate(on_partitions(np.unique, column))),
    np.linalg.norm: lambda column, _: np.sqrt(np.sum(column._total("square", axis=0))),
    np.ones_like: lambda column, _: column.map(np.ones_like, column),
    np.zeros_like: lambda column, _: column.map(np.zeros_like, column),
    np.where: _where,
    np.column_stack: lambda column, columns: column.map(_side_by_side, *columns),
}
