"""The features of one block of rows, and their products, on any device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from cme.compute.backend import Array, Backend, to_host

SHORTEST_RUN = 100  # rows; classes in shorter runs are worth gathering before they are multiplied
SPARSE = 0.7  # where a smaller share of the rows has weight, gathering them pays

Encode = Callable[[pd.DataFrame, str, Backend], Array]
"""From a table's rows to numbers of a floating type, on a device."""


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

    @classmethod
    def of(cls, codes: np.ndarray) -> Split:
        """The split with these (n,) class numbers, which count from 0."""
        return cls(codes, (int(codes.max()) + 1,))

    def __getitem__(self, rows: slice | np.ndarray) -> Split:
        return Split(self.codes[rows], self.shape)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """The sum of (n,) values within each class, as an array of `shape`."""
        return np.bincount(self.codes, values, prod(self.shape)).reshape(self.shape)

    def __mul__(self, other: Split) -> Split:
        shape = self.shape + other.shape
        kind = np.int16 if prod(shape) < 2**15 else np.int32  # short codes sort in linear time
        return Split(self.codes.astype(kind) * prod(other.shape) + other.codes.astype(kind), shape)


@dataclass(frozen=True)
class Featurizer:
    """From a table's rows to features. It is small, and travels to Dask workers."""

    features: FeatureMap
    encode: Encode | None = None
    backend: Backend = field(default_factory=Backend)
    dtype: str = "float64"

    def put(self, array: Array) -> Array:
        """`array` on the features' device, in their floating type."""
        return self.backend.put(array, self.dtype)

    @cached_property
    def factors(self) -> tuple[FeatureMap, np.ndarray | None]:
        """A cheaper feature map Ψ and a mixing matrix M with Φ = ΨM; or Φ itself and None.

        On a log long enough for float32, M is applied to the sums and the coefficients, and not to
        every row.
        """
        if self.dtype == "float32" and hasattr(self.features, "factored"):
            return self.features.factored()
        return self.features, None

    @property
    def mixing(self) -> np.ndarray | None:
        """M of `factors`."""
        return self.factors[1]

    def mixed(self, sums: np.ndarray) -> np.ndarray:
        """ΦᵀY = MᵀΨᵀY, from the (..., r, m) sums ΨᵀY of the cheaper map in `factors`."""
        if self.mixing is None:
            return sums
        return np.tensordot(sums, self.mixing, (-2, 0)).mT

    def mixed_gram(self, sums: np.ndarray) -> np.ndarray:
        """ΦᵀΦ = MᵀΨᵀΨM, from the (..., r, r) sums ΨᵀΨ of the cheaper map in `factors`.

        It may overwrite `sums`. Only the span of columns where M is not the identity is multiplied.
        """
        sums = np.require(sums, float, ["C", "W"])
        mixing = self.mixing
        if mixing is not None:
            is_changed = mixing != np.eye(len(mixing))
            changed = np.flatnonzero(is_changed.any(axis=0) | is_changed.any(axis=1))
            span = slice(changed.min(initial=len(mixing)), changed.max(initial=0) + 1)
            for gram in sums.reshape(-1, *mixing.shape):
                gram[span] = mixing[span, span].T @ gram[span]
                gram[:, span] = gram[:, span] @ mixing[span, span]
        return sums


class _Runs(NamedTuple):
    """Rows in an order that keeps each class in one slice or a few, and their features."""

    rows: np.ndarray
    phi: Array
    keys: list[int]
    slices: list[slice]


@dataclass(eq=False)
class Block:
    """A block of b rows of a design, and their products with the features Φ.

    `data` holds the table's rows, `vectors` their action vectors (b, p), and `kept` caches Φ
    between passes. Φ is computed in the order of `classes`, so that a class is a slice of it. Each
    method waits for the device once.
    """

    featurizer: Featurizer
    data: pd.DataFrame | Array
    vectors: np.ndarray | None = None
    kept: dict[str, Array] = field(default_factory=dict)
    classes: Split | None = None

    @cached_property
    def x(self) -> Array:
        """The encoded contexts, (b, d), on the device."""
        if self.featurizer.encode is None:
            return self.data
        return self.featurizer.encode(self.data, self.featurizer.dtype, self.featurizer.backend)

    @cached_property
    def host_x(self) -> np.ndarray:
        return to_host(self.x)

    @cached_property
    def _order(self) -> np.ndarray:
        if self.classes is None:
            return np.arange(self.data.shape[0])
        return np.argsort(self.classes.codes, kind="stable")

    @property
    def _phi(self) -> Array:
        """The block's features, with the rows in the order of their classes."""
        if "phi" not in self.kept:
            x, v, put = self.x, self.vectors, self.featurizer.put
            v = np.empty((x.shape[0], 0)) if v is None else v
            if self.classes is not None:
                x = self.featurizer.backend.take(x, self._order)
                v = v[self._order]
            self.kept["phi"] = self.featurizer.factors[0](put(x), put(v))
        return self.kept["phi"]

    def _runs(self, by: Split | None, only: np.ndarray | None = None) -> _Runs:
        """The rows in runs of one class each. With the mask `only`, the others are left out."""
        rows, phi = self._order, self._phi
        codes = np.zeros(len(rows), np.int8) if by is None else by.codes[rows]
        changes = np.diff(codes)
        scattered = np.count_nonzero(changes) * SHORTEST_RUN > len(rows) and changes.min() < 0
        if scattered or only is not None:
            taken = np.argsort(codes, kind="stable")
            taken = taken if only is None else taken[only[rows[taken]]]
            rows = rows[taken]
            codes = codes[taken]
            phi = self.featurizer.backend.take(phi, taken)
        starts = np.flatnonzero(np.diff(codes, prepend=-1)).tolist()
        slices = list(map(slice, starts, [*starts[1:], len(rows)]))
        return _Runs(rows, phi, codes[starts].tolist(), slices)

    def _by_class(
        self, runs: _Runs, parts: Iterator[Array], by: Split | None, columns: int, dtype: str
    ) -> np.ndarray:
        """The runs' products, added up by class."""
        shape = by.shape if by else ()
        backend = self.featurizer.backend
        if not backend.is_host and runs.keys:
            parts = iter(to_host(backend.xp.stack(list(parts))))
        sums = np.zeros((prod(shape), runs.phi.shape[1], columns), dtype)
        for key, part in zip(runs.keys, parts, strict=True):
            sums[key] += part
        return sums.reshape(*shape, *sums.shape[1:])

    def gram(self, weights: np.ndarray | None, by: Split | None) -> np.ndarray:
        """Ψᵀ diag(weights) Ψ within each class, (..., r, r), for the cheaper map Ψ of
        `Featurizer.factors`. `Featurizer.mixed_gram` turns the sum over all blocks into ΦᵀΦ."""
        counted = np.ones(1, dtype=bool) if weights is None else weights != 0
        runs = self._runs(by, counted if counted.mean() < SPARSE else None)
        parts = (runs.phi[run, :] for run in runs.slices)
        if weights is not None and np.any(weights != 1):
            root = self.featurizer.put(np.sqrt(weights[runs.rows])[:, None])
            parts = (runs.phi[run, :] * root[run, :] for run in runs.slices)
        return self._by_class(
            runs,
            parts=(part.T @ part for part in parts),
            by=by,
            columns=runs.phi.shape[1],
            dtype=self.featurizer.dtype,
        )

    def cross(self, values: Array, by: Split | None = None) -> np.ndarray:
        """Φᵀ values within each class, (..., r, m), for (b, m) values."""
        runs, put = self._runs(by), self.featurizer.put
        ordered = self.featurizer.backend.take(put(values), runs.rows)
        parts = ((ordered[run, :].T @ runs.phi[run, :]).T for run in runs.slices)
        return self.featurizer.mixed(
            self._by_class(runs, parts, by, columns=values.shape[1], dtype="float64")
        )

    def apply(self, coefficients: np.ndarray, by: Split | None = None) -> np.ndarray:
        """Φ coefficients, (b, m), on the host. Each row takes its class's (r, m) coefficients."""
        return to_host(self.predict(coefficients, by))

    def predict(self, coefficients: np.ndarray, by: Split | None = None) -> Array:
        """Φ coefficients, (b, m), on the device. Each row takes its class's (r, m) coefficients."""
        runs = self._runs(by)
        by_class = coefficients.reshape(-1, *coefficients.shape[-2:])
        if (mixing := self.featurizer.mixing) is not None:
            by_class = np.tensordot(by_class, mixing, (1, 1)).swapaxes(1, 2)
        by_class = self.featurizer.put(by_class)
        pairs = zip(runs.keys, runs.slices, strict=True)
        parts = [runs.phi[run, :] @ by_class[key, ...] for key, run in pairs]
        backend = self.featurizer.backend
        places = np.empty_like(runs.rows)
        places[runs.rows] = np.arange(len(places))
        return backend.take(backend.xp.concat(parts), places)

    def part(self, rows: np.ndarray) -> Block:
        """Some of these rows, whose features alone are then computed."""
        vectors = None if self.vectors is None else self.vectors[rows]
        classes = None if self.classes is None else self.classes[rows]
        is_frame = isinstance(self.data, pd.DataFrame)
        data = self.data.iloc[rows] if is_frame else Backend.of(self.data).take(self.data, rows)
        return Block(self.featurizer, data, vectors, classes=classes)

    def under(self, target: Layered) -> Iterator[tuple[Block, slice]]:
        """These rows with each layer of a target's vectors in place of their own."""
        for vectors, columns in target.layers():
            if not vectors.shape[1]:
                yield self, columns
            else:
                layer = Block(self.featurizer, self.data, vectors, classes=self.classes)
                layer.x = self.x
                yield layer, columns

    def target_mean(self, target: Layered | None, weights: np.ndarray) -> np.ndarray:
        """Σᵢ weightsᵢ Σₐ π(a | xᵢ) φ(xᵢ, a), (r, cells). With no target, Φᵀ weights."""
        if target is None:
            return self.cross(weights[:, None])
        mass = target.probabilities * weights[:, None]
        return np.sum(
            [layer.cross(mass[:, columns]) for layer, columns in self.under(target)], axis=0
        )
