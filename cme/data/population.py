"""Rows over which outcomes are averaged, with their folds and the digest that names them."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cme.data.table import Contexts
from cme.data.units import Units

DIGEST_ROWS = 200  # evenly spaced, by which two tables are told apart


@dataclass(frozen=True, eq=False)
class Population:
    """n rows over which outcomes are averaged.

    Attributes:
        table: Their contexts.
        groups: (n,) codes of the rows that are not independent.
        weights: (n,), with a mean of 1.
        uniforms: (n,): a random number in (0, 1), from which a row's fold and draws follow.
        sample: The rows in random order, or a part of a long table's.
        sample_frame: The contexts of the `sample`.
        digest: Two populations with the same one hold the same rows.
        names_groups: Whether the context names the groups. Each is then adjusted for, as well as
            clustered on.
    """

    table: Contexts
    groups: np.ndarray | None
    weights: np.ndarray
    uniforms: np.ndarray
    sample: np.ndarray
    sample_frame: pd.DataFrame
    digest: str
    names_groups: bool = field(default=False, kw_only=True)

    @cached_property
    def units(self) -> Units:
        return Units.of_rows(
            self.n_rows, table=self.digest, weights=self.weights, clusters=self.groups
        )

    @property
    def n_rows(self) -> int:
        return self.table.n_rows

    @property
    def unnamed_groups(self) -> np.ndarray | None:
        """The `groups`, unless the context names them. What their rows share is then noise, and no
        effect of any column."""
        return None if self.names_groups else self.groups

    def random_split(self, count: int) -> np.ndarray:
        """(n,): deals the rows at random into `count` equal parts, whatever their groups."""
        ranks = (self.uniforms * self.n_rows).astype(np.int64)
        return (ranks % count).astype(np.int16)

    def within(self, rows: np.ndarray) -> Population:
        """The part that a boolean mask selects, or the rows weighted anew."""
        return replace(self, weights=rows * self.weights / np.mean(rows * self.weights))

    def folds(self, count: int) -> np.ndarray:
        """A fold for each row. A group's rows share one, unless the context names the groups."""
        if self.groups is None or self.names_groups:
            return self.random_split(count).astype(np.int8)
        if not isinstance(self.groups, np.ndarray):  # on Dask workers, and numbered by a hash
            return (self.groups % count).astype(np.int8)
        least = np.ones(self.groups.max() + 1)
        np.minimum.at(least, self.groups, self.uniforms)
        ranks = np.argsort(np.argsort(least))  # of the groups, by their least random number
        return (ranks % count).astype(np.int8)[self.groups]


def digest_rows(n_rows: int) -> np.ndarray:
    """The evenly spaced rows that go into a table's digest."""
    return np.arange(0, n_rows, 1 + n_rows // DIGEST_ROWS)


def take_with_digest_rows(table: Contexts, rows: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Some rows, and those that go into the table's digest, in one reading."""
    both = table.take(np.append(rows, digest_rows(table.n_rows)))
    return both.iloc[: len(rows)], both.iloc[len(rows) :]


def digest_of(*parts: int | str | np.ndarray | pd.DataFrame) -> str:
    """A hash of some numbers, texts, arrays and frames."""
    digest = hashlib.sha256()
    for part in parts:
        frame = pd.DataFrame(part if np.ndim(part) else [part])
        if frame.size:
            digest.update(pd.util.hash_pandas_object(frame, index=False).to_numpy().tobytes())
    return digest.hexdigest()
