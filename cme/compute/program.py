"""Arithmetic on columns that is recorded in the caller, and run later on each Dask partition.

A `Recorded` column is a `StoredArray` on the workers, or a `Call` of a function on other columns.
A `Program` lists those steps for some columns, so that one task on each partition runs them all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed

from cme.compute.allocator import reusing_memory

Value = Any
"""An argument or a result of a NumPy function."""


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
        """Each partition's result. They are computed on first use, and again if they were lost."""
        held = (task for piece in self.kept[:1] for task in piece.dask.values())
        if not self.kept or any(getattr(task, "status", "") == "cancelled" for task in held):
            self.kept = dask.persist(*self.tasks(), optimize_graph=False)
        return self.kept


class StoredArray(NamedTuple):
    """The array at a `place` in each of a store's results."""

    store: Store
    place: int


class Call(NamedTuple):
    """The call `function(*arguments)`, whose arguments may be columns."""

    function: Callable[..., np.ndarray]
    arguments: tuple[Value, ...]


class Recorded:
    """A column that is known by its `origin`: where it is stored, or the step that makes it."""

    origin: StoredArray | Call


class _Slot(int):
    """Stands for an earlier result of a `Program`."""


@dataclass(eq=False)
class Program:
    """The steps that make some columns, in order, from the stores that they read.

    Step i leaves its result in slot i, counting from 1. `slots` gives each column's, by its `id`,
    so that a column which is used twice is computed once.
    """

    stores: list[Store] = field(default_factory=list)
    steps: list[Call] = field(default_factory=list)
    slots: dict[int, _Slot] = field(default_factory=dict)

    def add(self, value: Value) -> Value:
        """Records the steps that make a `Recorded`, and gives its slot.

        Other values pass through.
        """
        if not isinstance(value, Recorded):
            return value
        if id(value) not in self.slots:
            origin = value.origin
            if isinstance(origin, StoredArray):
                if origin.store not in self.stores:
                    self.stores.append(origin.store)
                step = Call(_pick, (_Slot(0), self.stores.index(origin.store), origin.place))
            else:
                step = Call(origin.function, tuple(map(self.add, origin.arguments)))
            self.steps.append(step)
            self.slots[id(value)] = _Slot(len(self.steps))
        return self.slots[id(value)]

    @classmethod
    def tasks(cls, function: Callable[..., Value], *arguments: Value) -> list[Delayed]:
        """For each partition, `function` of the arguments' parts there."""
        program = cls()
        last = Call(function, tuple(map(program.add, arguments)))
        steps = Opaque([*program.steps, last])
        run = dask.delayed(_run)
        parts = zip(*(store.pieces for store in program.stores), strict=True)
        return [run(steps, *stored) for stored in parts]


def _pick(stored: Sequence[Sequence[np.ndarray]], store: int, place: int) -> np.ndarray:
    """One partition's part of a `StoredArray` column."""
    return stored[store][place]


@reusing_memory()
def _run(steps: Opaque, *stored: Sequence[np.ndarray]) -> Value:
    """Runs a `Program`'s steps on one partition. Slot 0 holds the stores' results there."""
    results: list[Value] = [stored]
    for function, arguments in steps.value:
        results.append(function(*(results[a] if isinstance(a, _Slot) else a for a in arguments)))
    return results[-1]


def as_list(*arrays: np.ndarray) -> list[np.ndarray]:
    """The arrays, in the form that a `Store` holds for one partition."""
    return list(arrays)


def on_partitions(function: Callable[..., Value], *arguments: Value) -> tuple[Value, ...]:
    """`function` of the arguments' parts on each partition, computed now."""
    return dask.compute(*Program.tasks(function, *arguments), optimize_graph=False)
