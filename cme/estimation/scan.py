"""Passes over a table: each block of rows becomes features, and gives sums and per-row values."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from cme.actions import ActionSpace
from cme.actions.targets import Target, bound
from cme.estimation.features import Features
from cme.inputs.encoder import Encoder
from cme.inputs.table import Output, Table
from cme.linalg.backend import Array, Backend, namespace, to_host
from cme.linalg.blocks import block_rows

logger = logging.getLogger("cme")
Step = Callable[["Block"], tuple[tuple[Array, ...], tuple[Array, ...]]]
"""Returns a block's sums, and its per-row values."""


@dataclass(frozen=True)
class Reader:
    """All that a block needs to make its features. It is small, and travels to Dask workers.

    `visible` is 0 for the features of a withheld column, and 1 for the rest.
    """

    encoder: Encoder
    visible: np.ndarray
    space: ActionSpace
    features: Features
    backend: Backend
    dtype: str

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        x = self.encoder(frame, self.dtype)
        x *= self.visible
        return x


class Block:
    """Some rows. `block[name]` is a narrow column's part; `x` is the encoded context."""

    def __init__(
        self, reader: Reader, frame: pd.DataFrame, columns: dict[str, Any], kept: dict[str, Array]
    ) -> None:
        self.reader, self.frame, self.kept = reader, frame, kept
        self.columns = {name: bound(column, frame) for name, column in columns.items()}

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def put(self, array: Any) -> Array:
        """On the device, in the features' type."""
        return self.reader.backend.put(array, self.reader.dtype)

    @cached_property
    def x(self) -> np.ndarray:
        return self.reader.encode(self.frame)

    @cached_property
    def cells(self) -> np.ndarray:
        return self.reader.space.cells(self["action"])

    @cached_property
    def keys(self) -> np.ndarray:
        """One number for each pair of a fold and a cell."""
        return self["fold"].astype(int) * self.reader.space.n_cells + self.cells

    def _features(self, vectors: np.ndarray) -> Array:
        return self.reader.features(self.put(self.x), self.put(vectors))

    @property
    def phi(self) -> Array:
        """The features of the logged actions. Discrete ones add none, so need not be given."""
        if "phi" not in self.kept:
            action = self.columns.get("action", np.empty((len(self.frame), 0)))
            self.kept["phi"] = self._features(self.reader.space.vectors(action))
        return self.kept["phi"]

    def layers(self, target: Target) -> Iterator[tuple[Array, Array]]:
        """The features of a target's actions, (n, r), with their probabilities, (n, cells)."""
        probabilities = self.put(target.probabilities)
        for vectors, columns in target.layers():
            yield (
                self._features(vectors) if vectors.shape[1] else self.phi,
                probabilities[:, columns],
            )


def _run_step(
    reader: Reader,
    step: Step,
    cache: dict[int, dict[str, Array]] | None,
    first_row: int,
    frame: pd.DataFrame,
    columns: dict[str, Any],
) -> Output:
    kept = {} if cache is None else cache.setdefault(first_row, {})
    sums, rows = step(Block(reader, frame, columns, kept))
    return sums, [rows]


@dataclass
class Scan:
    """A table with the narrow columns that every pass over it needs.

    Features are kept between passes while they fit in `budget` bytes.
    """

    reader: Reader
    table: Table
    columns: dict[str, np.ndarray]
    budget: int
    cache: dict[int, dict[str, Array]] = field(default_factory=dict)

    def run(
        self, what: str, step: Step, **columns: Any
    ) -> tuple[tuple[Array, ...], list[np.ndarray]]:
        """The summed sums, on the device, and the joined per-row values, on the host."""
        logger.info("%s (%s rows)", what, f"{self.table.n_rows:,}")
        reader = self.reader
        row_bytes = np.dtype(reader.dtype).itemsize * reader.features.width
        keep = self.table.in_memory and row_bytes * self.table.n_rows <= self.budget
        widest = max(row_bytes, 4 * reader.space.n_cells, 4 * len(reader.visible))
        sums, pieces = self.table.run(
            partial(_run_step, reader, step, self.cache if keep else None),
            self.columns | columns,
            block_rows(widest, reader.backend, self.budget),
            reader.backend,
        )
        return sums, [to_host(namespace(p[0]).concat(p)) for p in zip(*pieces, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"cache": {}}
