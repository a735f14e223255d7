"""The products of one block's features: Gram matrices, cross-products and predictions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from cme.compute.backend import Array, Backend, to_host
from cme.compute.blocks import narrow_product
from cme.compute.products.featurizer import Featurizer
from cme.compute.products.split import Split

SHORTEST_RUN = 100  # rows; classes in shorter runs are worth gathering before they are multiplied
SPARSE = 0.7  # where a smaller share of the rows has weight, gathering them pays


class Layered(Protocol):
    """A distribution over each row's vector: (n, S) `probabilities`, and `layers` of (n, p)
    vectors, each with the columns of `probabilities` that share them."""

    @property
    def probabilities(self) -> np.ndarray: ...

    def layers(self) -> Iterator[tuple[np.ndarray, slice]]: ...


class _Runs(NamedTuple):
    """A block's rows, reordered so that each class lies in one run of rows, or in a few.

    Attributes:
        rows: Their numbers in the block.
        phi: Their features, in that order.
        keys: Each run's class.
        slices: Each run's place in `rows` and `phi`.
    """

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
        """`x` as a NumPy array."""
        return to_host(self.x)

    @cached_property
    def _order(self) -> np.ndarray:
        """The block's row numbers, sorted by class."""
        if self.classes is None:
            return np.arange(self.data.shape[0])
        return np.argsort(self.classes.codes, kind="stable")

    @property
    def _phi(self) -> Array:
        """The block's features, with the rows in the order of their classes."""
        if "phi" not in self.kept:
            x = self.x
            v = np.empty((x.shape[0], 0)) if self.vectors is None else self.vectors
            if self.classes is not None:
                x = self.featurizer.backend.take(x, self._order)
                v = v[self._order]
            features, _ = self.featurizer.factors
            self.kept["phi"] = features(self.featurizer.put(x), self.featurizer.put(v))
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
        self, runs: _Runs, parts: Iterator[Array], *, by: Split | None, columns: int, dtype: str
    ) -> np.ndarray:
        """The runs' (r, `columns`) products `parts`, added up by class: (..., r, columns)."""
        shape = by.shape if by else ()
        backend = self.featurizer.backend
        if not backend.is_host and runs.keys:
            parts = iter(to_host(backend.xp.stack(list(parts))))
        sums = np.zeros((prod(shape), runs.phi.shape[1], columns), dtype)
        for key, part in zip(runs.keys, parts, strict=True):
            sums[key] += part
        return sums.reshape(*shape, *sums.shape[1:])

    def gram(self, weights: np.ndarray | None, by: Split | None) -> np.ndarray:
        """Ψᵀ diag(weights) Ψ within each class, (..., r, r), for (b,) weights ≥ 0.

        Ψ is the cheaper map of `Featurizer.factors`. `Mixing.of_gram` turns the sum over all
        blocks into ΦᵀΦ.
        """
        counted = np.ones(1, dtype=bool) if weights is None else weights != 0
        runs = self._runs(by, only=counted if counted.mean() < SPARSE else None)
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
        runs = self._runs(by)
        ordered = self.featurizer.backend.take(self.featurizer.put(values), runs.rows)
        parts = ((ordered[run, :].T @ runs.phi[run, :]).T for run in runs.slices)
        sums = self._by_class(runs, parts, by=by, columns=values.shape[1], dtype="float64")
        return self.featurizer.mixing.of_cross(sums)

    def apply(self, coefficients: np.ndarray, by: Split | None = None) -> np.ndarray:
        """Φ coefficients, (b, m), on the host. Each row takes its class's (r, m) coefficients."""
        return to_host(self.predict(coefficients, by))

    def predict(self, coefficients: np.ndarray, by: Split | None = None) -> Array:
        """Φ coefficients, (b, m), on the device. Each row takes its class's (r, m) coefficients."""
        runs = self._runs(by)
        by_class = coefficients.reshape(-1, *coefficients.shape[-2:])
        by_class = self.featurizer.put(self.featurizer.mixing.of_coefficients(by_class))
        pairs = zip(runs.keys, runs.slices, strict=True)
        parts = [narrow_product(runs.phi[run, :], by_class[key, ...]) for key, run in pairs]
        backend = self.featurizer.backend
        places = np.empty_like(runs.rows)  # undoes the runs' order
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
        """For each layer of a target: these rows with its action vectors in place of the logged
        ones, and the columns of its probabilities that go with them."""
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
        by_layer = [layer.cross(mass[:, columns]) for layer, columns in self.under(target)]
        return np.sum(by_layer, axis=0)
