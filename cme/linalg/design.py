"""The feature matrix Φ, which is never held whole.

Each question to it is a sum over the rows. Whatever holds the rows, and whichever device does the
arithmetic, the answers are NumPy arrays.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any, Generic, Protocol

import numpy as np
import pandas as pd

from cme.linalg.backend import Array, Backend, to_host
from cme.linalg.blocks import BLOCK_BYTES, Columns, InMemory, Source, Total, block_rows, groups_of

logger = logging.getLogger("cme")
DEFAULT_BUDGET = 384 * 2**20  # keeps the features of some 300,000 rows, and suits any laptop


class FeatureMap(Protocol):
    """From encoded contexts (n, d) and vectors (n, p), on any device, to (n, width)."""

    @property
    def width(self) -> int: ...

    def __call__(self, x: Array, v: Array) -> Array: ...


class Layered(Protocol):
    """A distribution over each row's vector: (n, S) `probabilities`, and `layers` of (n, p)
    vectors, each with the columns of `probabilities` that share them."""

    @property
    def probabilities(self) -> np.ndarray: ...

    def layers(self) -> Iterator[tuple[np.ndarray, slice]]: ...


@dataclass(frozen=True)
class Split:
    """The rows in classes, such as folds. `folds * cells` has a class for each pair."""

    codes: np.ndarray
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice | np.ndarray) -> Split:
        return Split(self.codes[rows], self.shape)

    def __mul__(self, other: Split) -> Split:
        codes = self.codes.astype(np.int32) * prod(other.shape) + other.codes
        return Split(codes, self.shape + other.shape)


@dataclass(frozen=True, eq=False)
class Deferred(Generic[Total]):
    """A column that is a function of the table, computed on each block as it is read."""

    bind: Callable[[pd.DataFrame], Total]

    def __getitem__(self, rows: slice | np.ndarray) -> Deferred[Total]:
        return self


def bound(column: Any, frame: pd.DataFrame) -> Any:
    return column.bind(frame) if isinstance(column, Deferred) else column


class PerRow(list[np.ndarray]):
    """Marks a block's result as having a part for each row, to be joined and not added."""

    def __add__(self, other: list[np.ndarray]) -> PerRow:  # type: ignore[override]
        return PerRow([*self, *other])

    def joined(self) -> np.ndarray:
        """The whole column. The pieces are let go."""
        self[:] = [np.concatenate(self)]
        return self[0]


@dataclass(frozen=True)
class Featurizer:
    """From a table's rows to features. It is small, and travels to Dask workers."""

    features: FeatureMap
    encode: Callable[[pd.DataFrame, str], np.ndarray] | None = None
    backend: Backend = field(default_factory=Backend)
    dtype: str = "float64"

    def put(self, array: Array) -> Array:
        return self.backend.put(array, self.dtype)

    @cached_property
    def factors(self) -> tuple[FeatureMap, np.ndarray | None]:
        """Φ = a cheaper map @ a matrix, if the features offer that. On a log long enough for
        float32, the matrix is applied to the sums and the coefficients, not to every row."""
        if self.dtype == "float32" and hasattr(self.features, "factored"):
            return self.features.factored()
        return self.features, None

    def mixed(self, sums: np.ndarray) -> np.ndarray:
        """Φᵀ… from the cheaper map's."""
        return sums if self.factors[1] is None else self.factors[1].T @ sums


@dataclass(eq=False)
class Block:
    """Some rows of a design, with its questions for those rows alone. `x` is their context."""

    featurizer: Featurizer
    data: pd.DataFrame | Array
    vectors: np.ndarray | None = None
    kept: dict[str, Array] = field(default_factory=dict)

    @cached_property
    def x(self) -> Array:
        encode = self.featurizer.encode
        return encode(self.data, self.featurizer.dtype) if encode else self.data

    @property
    def _phi(self) -> Array:
        if "phi" not in self.kept:
            put, v = self.featurizer.put, self.vectors
            v = np.empty((self.data.shape[0], 0)) if v is None else v
            self.kept["phi"] = self.featurizer.factors[0](put(self.x), put(v))
        return self.kept["phi"]

    def _classes(
        self, by: Split | None, rows: np.ndarray | None = None
    ) -> Iterator[tuple[int, np.ndarray | slice, Array]]:
        """Each class among `rows`, with its rows and their features."""
        if by is None and rows is None:
            yield 0, slice(None), self._phi
            return
        rows = np.arange(self.data.shape[0]) if rows is None else rows
        for key, own in groups_of(by.codes[rows] if by else 0 * rows):
            yield key, rows[own], self.featurizer.backend.take(self._phi, rows[own])

    def _gram(self, weights: np.ndarray | None, by: Split | None) -> np.ndarray:
        shape, width = by.shape if by else (), self.featurizer.features.width
        sums = np.zeros((prod(shape), width, width))
        for key, rows, phi in self._classes(by, None if weights is None else weights.nonzero()[0]):
            if weights is not None:
                phi *= self.featurizer.put(np.sqrt(weights[rows]))[:, None]
            sums[key] = to_host(phi.T @ phi)
        return sums.reshape(*shape, width, width)

    def cross(self, values: np.ndarray, by: Split | None = None) -> np.ndarray:
        shape, width = by.shape if by else (), self.featurizer.features.width
        sums = np.zeros((prod(shape), width, values.shape[1]))
        for key, rows, phi in self._classes(by):
            sums[key] = to_host(phi.T @ self.featurizer.put(values[rows]))
        return self.featurizer.mixed(sums).reshape(*shape, *sums.shape[1:])

    def apply(self, coefficients: np.ndarray, by: Split | None = None) -> np.ndarray:
        each = coefficients.reshape(-1, *coefficients.shape[-2:])
        each = each if (mixing := self.featurizer.factors[1]) is None else mixing @ each
        values = np.empty((self.data.shape[0], each.shape[2]), self.featurizer.dtype)
        for key, rows, phi in self._classes(by):
            values[rows] = to_host(phi @ self.featurizer.put(each[key]))
        return values

    def under(self, target: Layered) -> Iterator[tuple[Block, slice]]:
        """These rows with each layer of a target's vectors in place of their own."""
        for vectors, columns in target.layers():
            if not vectors.shape[1]:
                yield self, columns
            else:
                layer = Block(self.featurizer, self.data, vectors)
                layer.x = self.x
                yield layer, columns

    def target_mean(self, target: Layered | None, weights: np.ndarray) -> np.ndarray:
        if target is None:
            return self.cross(weights[:, None])
        mass = target.probabilities * weights[:, None]
        return np.sum([layer.cross(mass[:, own]) for layer, own in self.under(target)], axis=0)


@dataclass(eq=False)
class Query(Generic[Total]):
    """A question to a design. Reading `value` costs a pass, unless `together` has answered it."""

    design: Design
    step: Callable[..., Total]
    columns: Columns
    finish: Callable[[Total], Total] | None = None
    answer: Total | None = None

    @property
    def value(self) -> Total:
        if self.answer is None:
            together("Reading the log", self)
        assert self.answer is not None
        return self.answer


@dataclass(frozen=True, eq=False)
class Design:
    """Φ = features(encode(rows), vectors). It is kept between passes if it fits in `budget` bytes.

    With `by`, a result has one part for each class of rows, in leading axes of shape `by.shape`.
    `scratch` is how many numbers a row a pass may hold, if that is more than the features.
    """

    source: Source
    featurizer: Featurizer
    vectors: np.ndarray | None = None
    budget: int = DEFAULT_BUDGET
    scratch: int = 0
    block_bytes: int = BLOCK_BYTES
    keep: bool = True
    cache: dict[int, dict[str, Array]] = field(default_factory=dict, init=False)

    def gram(self, weights: np.ndarray | None = None, by: Split | None = None) -> Query[np.ndarray]:
        """Φᵀ diag(weights) Φ, (..., r, r)."""
        mixed, columns = self.featurizer.mixed, {"weights": weights, "by": by}
        return Query(self, Block._gram, columns, lambda sums: mixed(mixed(sums).mT))

    def cross(self, values: np.ndarray, by: Split | None = None) -> Query[np.ndarray]:
        """Φᵀ values, (..., r, m), for (n, m) values."""
        return self.sum(Block.cross, values=values, by=by)

    def apply(self, coefficients: np.ndarray, by: Split | None = None) -> Query[PerRow]:
        """Φ coefficients, (n, m), for (..., r, m) coefficients."""
        return self.sum(partial(_apply, coefficients), by=by)

    def target_mean(
        self, target: Layered | Deferred | None = None, weights: np.ndarray | None = None
    ) -> Query[np.ndarray]:
        """The mean row, (r, cells); or the mean under a target. `weights` have a mean of 1."""
        n = self.source.n_rows
        weights = np.broadcast_to(1 / n, n) if weights is None else weights / n
        return self.sum(Block.target_mean, target=target, weights=weights)

    def sum(self, step: Callable[..., Total], **columns: Any) -> Query[Total]:
        """Any other question: `step(block, **columns)` on some rows, merged over all of them."""
        return Query(self, step, columns)

    def _run(self, queries: Sequence[Query]) -> tuple[Any, ...]:
        featurizer, source = self.featurizer, self.source
        row_bytes = np.dtype(featurizer.dtype).itemsize * featurizer.features.width
        keep = self.keep and isinstance(source, InMemory)
        cache = self.cache if keep and row_bytes * source.n_rows <= self.budget else None
        columns = {(i, name): c for i, q in enumerate(queries) for name, c in q.columns.items()}
        function = partial(_answer, featurizer, [query.step for query in queries], cache)
        return source.run(function, columns | {None: self.vectors}, self._size, featurizer.backend)

    @cached_property
    def _size(self) -> int:
        """Fixed at the first pass, since the cache is by block and free memory changes."""
        widest = np.dtype(self.featurizer.dtype).itemsize * self.featurizer.features.width
        widest = max(widest, np.dtype("float32").itemsize * self.scratch)
        return block_rows(widest, self.featurizer.backend, self.budget, self.block_bytes)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"cache": {}}


def together(what: str, *queries: Query) -> None:
    """Answers queries in one pass over each design. `what` is logged, for a progress line."""
    for design in dict.fromkeys(query.design for query in queries):
        own = [query for query in queries if query.design is design]
        logger.info("%s (%s rows)", what, f"{design.source.n_rows:,}")
        for query, answer in zip(own, design._run(own), strict=True):
            query.answer = query.finish(answer) if query.finish else answer


def _apply(coefficients: np.ndarray, block: Block, by: Split | None) -> PerRow:
    return PerRow([block.apply(coefficients, by)])


def _answer(
    featurizer: Featurizer,
    steps: Sequence[Callable[..., object]],
    cache: dict[int, dict[str, Array]] | None,
    first_row: int,
    data: pd.DataFrame | Array,
    columns: Columns,
) -> tuple[object, ...]:
    kept = {} if cache is None else cache.setdefault(first_row, {})
    block, arguments = Block(featurizer, data, columns[None], kept), [{} for _ in steps]  # type: ignore[var-annotated]
    for key, column in columns.items():
        if key is not None:
            arguments[key[0]][key[1]] = bound(column, data)
    return tuple(step(block, **own) for step, own in zip(steps, arguments, strict=True))
