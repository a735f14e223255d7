"""A column with a value for each row, which stays on the Dask workers.

The estimators are written for NumPy arrays, and a `Sharded` stands in for one. Arithmetic on its
rows is recorded, and a sum runs that record on every partition. Whatever else is asked of it
gathers the column in the calling process, and carries on in NumPy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, partialmethod
from math import prod
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed
from numpy.lib.mixins import NDArrayOperatorsMixin

Value = Any
"""An argument or a result of a NumPy function."""

MOST_STEPS = 8  # a longer record is run and kept: its steps would cost more than a round trip


class Opaque:
    """Hides a value from Dask, which would otherwise search it for tasks."""

    def __init__(self, value: Value) -> None:
        self.value = value


@dataclass(eq=False)
class Store:
    """What tasks left on the workers, one result a partition. If their cluster has been closed,
    `tasks` makes them again."""

    tasks: Callable[[], Sequence[Delayed]]
    kept: Sequence[Delayed] = ()

    @property
    def pieces(self) -> Sequence[Delayed]:
        held = (task for piece in self.kept[:1] for task in piece.dask.values())
        if not self.kept or any(getattr(task, "status", "") == "cancelled" for task in held):
            self.kept = dask.persist(*self.tasks(), optimize_graph=False)
        return self.kept


class _Stored(NamedTuple):
    """The array at a `place` in each of a store's results."""

    store: Store
    place: int


class _Step(NamedTuple):
    function: Callable[..., np.ndarray]
    arguments: tuple[Value, ...]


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


class _Slot(int):
    """Stands for an earlier result of a `Program`."""


@dataclass(eq=False)
class Program:
    """The steps that make some columns, in order, from the stores that they read."""

    stores: list[Store] = field(default_factory=list)
    steps: list[_Step] = field(default_factory=list)
    slots: dict[int, _Slot] = field(default_factory=dict)

    def add(self, value: Value) -> Value:
        """Records the steps that make a `Sharded`, and gives its slot.

        Other values pass through.
        """
        if not isinstance(value, Sharded):
            return value
        if id(value) not in self.slots:
            origin = value.origin
            if isinstance(origin, _Stored):
                if origin.store not in self.stores:
                    self.stores.append(origin.store)
                step = _Step(_pick, (_Slot(0), self.stores.index(origin.store), origin.place))
            else:
                step = _Step(origin.function, tuple(map(self.add, origin.arguments)))
            self.steps.append(step)
            self.slots[id(value)] = _Slot(len(self.steps))
        return self.slots[id(value)]

    @classmethod
    def tasks(cls, function: Callable[..., Value], *arguments: Value) -> list[Delayed]:
        """For each partition, `function` of the arguments' parts there."""
        program = cls()
        last = _Step(function, tuple(map(program.add, arguments)))
        steps = Opaque([*program.steps, last])
        run = dask.delayed(_run)
        parts = zip(*(store.pieces for store in program.stores), strict=True)
        return [run(steps, *stored) for stored in parts]


def _pick(stored: Sequence[Sequence[np.ndarray]], store: int, index: int) -> np.ndarray:
    return stored[store][index]


def _run(steps: Opaque, *stored: Sequence[np.ndarray]) -> Value:
    """Runs a `Program`'s steps on one partition. Slot 0 holds the stores' results there."""
    results: list[Value] = [stored]
    for function, arguments in steps.value:
        results.append(function(*(results[a] if isinstance(a, _Slot) else a for a in arguments)))
    return results[-1]


def as_list(*arrays: np.ndarray) -> list[np.ndarray]:
    return list(arrays)


def _each(function: Callable[..., Value], *arguments: Value) -> tuple[Value, ...]:
    """`function` of the arguments' parts on each partition, computed now."""
    return dask.compute(*Program.tasks(function, *arguments), optimize_graph=False)


def _gathered(value: Value) -> Value:
    if isinstance(value, list | tuple):
        return type(value)(map(_gathered, value))
    return np.asarray(value) if isinstance(value, Sharded) else value


class Sharded(NDArrayOperatorsMixin):
    """An (n, ...) column that stands in for a NumPy array. It cannot be changed in place.

    `origin` is where it is stored, or the step that makes it. `edges` holds each partition's first
    row number, and then n; no partition is empty. `like` is an array of the column's type with no
    rows.
    """

    def __init__(self, origin: _Stored | _Step, edges: np.ndarray, like: np.ndarray) -> None:
        self.origin, self.edges, self.like = origin, edges, like
        self.shape = (int(edges[-1]), *like.shape[1:])
        self.ndim = like.ndim
        self.dtype = like.dtype
        self.size = prod(self.shape)
        self._totals: _Totals | None = None
        self._taken = np.empty(0, int), like

    @classmethod
    def stored(cls, store: Store, edges: np.ndarray, likes: Iterable[np.ndarray]) -> list[Value]:
        """The columns of a store whose results are lists of arrays, to be used as arrays."""
        return [cls(_Stored(store, index), edges, like) for index, like in enumerate(likes)]

    @cached_property
    def row_numbers(self) -> Sharded:
        return self._sent(np.arange, self.edges[:-1].tolist(), self.edges[1:].tolist())

    def _sent(self, function: Callable[..., np.ndarray], *parts: Sequence[Value]) -> Sharded:
        """A column made on the workers, from arguments for each partition."""
        made = partial(map, dask.delayed(function), *parts)
        store = Store(lambda: list(map(dask.delayed(as_list), made())))
        return Sharded(_Stored(store, 0), self.edges, function(*(p[0] for p in parts))[:0].copy())

    def map(self, function: Callable[..., np.ndarray], *arguments: Value) -> Sharded:
        """The column `function(*arguments)`, recorded and not yet run.

        `function` must treat each row on its own.
        """
        arguments = tuple(map(self._beside, arguments))
        columns = [argument for argument in arguments if isinstance(argument, Sharded)]
        if sum(column._steps for column in columns) > MOST_STEPS:
            max(columns, key=lambda column: column._steps)._keep()
        like = function(*(a.like if isinstance(a, Sharded) else a for a in arguments))
        return Sharded(_Step(function, arguments), self.edges, like)

    def apply(self, function: Callable[[np.ndarray], np.ndarray]) -> Sharded:
        """The column `function(self)`, stored once it is run.

        It is for a function that costs too much to repeat, or that fails on no rows.
        """
        column = Sharded(_Step(function, (self,)), self.edges, function(self[:1])[:0])
        column._keep()
        return column

    def _beside(self, value: Value) -> Value:
        """An array with a value for each row, as a column on the workers.

        Other values pass through.
        """
        if not (isinstance(value, np.ndarray) and value.shape[:1] == self.shape[:1]):
            return value
        return self._sent(np.asarray, np.split(value.copy(), self.edges[1:-1]))

    @property
    def _steps(self) -> int:
        """How many recorded steps lie between this column and stored ones."""
        if isinstance(self.origin, _Stored):
            return 0
        return 1 + sum(a._steps for a in self.origin.arguments if isinstance(a, Sharded))

    def _keep(self) -> None:
        """Stores this column on the workers when it is next needed, in place of its record."""
        recorded = Sharded(self.origin, self.edges, self.like)
        self.origin = _Stored(Store(partial(Program.tasks, as_list, recorded)), 0)

    def _take(self, rows: np.ndarray) -> np.ndarray:
        """These rows, in memory.

        A stored column caches the last, since one sample is asked for again and again.
        """
        if isinstance(self.origin, _Step):
            function, arguments = self.origin
            return function(*(a._take(rows) if isinstance(a, Sharded) else a for a in arguments))
        kept, values = self._taken  # read once, since another thread may replace them
        if np.any(np.append(kept, -1)[np.searchsorted(kept, rows)] != rows):
            kept, (store, index) = np.sort(rows), self.origin
            parts = np.split(kept, np.searchsorted(kept, self.edges[1:-1]))
            local = map(Opaque, map(operator.sub, parts, self.edges))
            found = map(dask.delayed(partial(_rows_of, index)), store.pieces, local)
            values = np.concatenate(dask.compute(*found, optimize_graph=False))
            self._taken = kept, values
        return values[np.searchsorted(kept, rows)]

    def __getitem__(self, key: Value) -> Value:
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
            sums, squares, lows, highs = zip(*_each(_Totals.of, self), strict=True)
            with np.errstate(all="ignore"):
                self._totals = _Totals(sum(sums), sum(squares), np.min(lows, 0), np.max(highs, 0))
        total = getattr(self._totals, name)
        return getattr(total, name)() if axis is None else total.copy()

    sum = partialmethod(_total, "sum")
    min, max = partialmethod(_total, "min"), partialmethod(_total, "max")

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

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **more: Value) -> Value:
        if more.get("out", (None,))[0] is self:  # `a += b` names a new column
            del more["out"]
        ranks = [np.ndim(each) for each in inputs]
        by_row = [np.shape(each)[:1] == self.shape[:1] for each in inputs]
        if more or method not in ("__call__", "outer"):
            pass
        elif ufunc is np.matmul and inputs[0] is inputs[1]:
            return self._total("square")
        elif ufunc is np.matmul and all(by_row) and ranks[0] == 1:
            return sum(_each(ufunc, *map(self._beside, inputs)))
        elif ufunc is np.matmul or method == "outer":
            if by_row == [True, False]:
                return self.map(getattr(ufunc, method), *inputs)
        elif all(
            rank == max(ranks) for rank, is_by_row in zip(ranks, by_row, strict=True) if is_by_row
        ):
            return self.map(ufunc, *inputs)
        return getattr(ufunc, method)(*_gathered(inputs), **more)

    def __array_function__(
        self, function: Callable[..., Value], types: Value, arguments: Value, more: dict[str, Value]
    ) -> Value:
        if function in _METHODS and set(more) <= {"axis"}:
            return getattr(self, function.__name__)(*arguments[1:], **more)
        if function in _FUNCTIONS and not more:
            return _FUNCTIONS[function](self, *arguments)
        return function(*_gathered(arguments), **{k: _gathered(v) for k, v in more.items()})

    def __array__(self, dtype: Value = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate(_each(np.asarray, self), dtype=dtype, casting="unsafe")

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


def _rows_of(index: int, arrays: Sequence[np.ndarray], rows: Opaque) -> np.ndarray:
    return arrays[index][rows.value]


def _side_by_side(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack(columns)


def _bincount(column: Sharded, codes: Value, weights: Value = None, minlength: int = 0) -> Value:
    length = max(minlength, codes.max() + 1)
    return sum(_each(np.bincount, column._beside(codes), column._beside(weights), length))


def _where(column: Sharded, *arguments: Value) -> Value:
    return column.map(np.where, *arguments) if arguments[1:] else np.nonzero(np.asarray(column))


_METHODS = {np.sum, np.mean, np.min, np.max, np.any, np.all}
_FUNCTIONS: dict[Callable[..., Value], Callable[..., Value]] = {
    np.shape: lambda column, _: column.shape,
    np.ndim: lambda column, _: column.ndim,
    np.ptp: lambda column, _: column.max() - column.min(),
    np.count_nonzero: lambda column, _: sum(_each(np.count_nonzero, column)),
    np.unique: lambda column, _: np.unique(np.concatenate(_each(np.unique, column))),
    np.linalg.norm: lambda column, _: np.sqrt(np.sum(column._total("square", 0))),
    np.ones_like: lambda column, _: column.map(np.ones_like, column),
    np.zeros_like: lambda column, _: column.map(np.zeros_like, column),
    np.where: _where,
    np.bincount: _bincount,
    np.column_stack: lambda column, columns: column.map(_side_by_side, *columns),
}
