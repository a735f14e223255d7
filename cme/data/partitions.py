"""Contexts in a Dask DataFrame, checked by one reading."""

from __future__ import annotations

import importlib.util
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from cme.data.columns import ColumnLike, Label, check_aligned
from cme.data.kinds import infinite_error
from cme.data.stable import shuffles
from cme.errors import Argument, InputError

if TYPE_CHECKING:
    import dask.dataframe

    from cme.compute.partitions import Partitions

GLIMPSE_ROWS = 400  # kept from across the partitions, to try a policy on


def fingerprint(index: pd.Index) -> np.ndarray:
    """Two sums, modulo 2⁶⁴: one that the labels decide, and one that their order does too."""
    hashes = pd.util.hash_pandas_object(index).to_numpy()
    return np.array([hashes.sum(), hashes @ np.arange(len(index), dtype=np.uint64)])


def is_counter(index: pd.Index) -> bool:
    """Whether it only numbers the rows, perhaps from zero again in each partition."""
    if index.dtype.kind not in "iu":
        return False
    return bool(np.all((np.diff(index) == 1) | (index[1:] == 0)))


def joint_fingerprint(parts: list[np.ndarray], edges: np.ndarray) -> np.ndarray:
    """The `fingerprint` of a whole index, from those of its partitions and their first rows."""
    sums = np.array(parts)
    sums[:, 1] += sums[:, 0] * edges[:-1].astype(np.uint64)
    return sums.sum(axis=0)


class _Survey(NamedTuple):
    """What one reading of a partition shows."""

    length: int
    fingerprint: np.ndarray
    head: pd.DataFrame
    mark: int
    infinite: dict[Label, int]
    """For each column that has an infinite value, the first such row."""


def _survey(frame: pd.DataFrame, rows: int) -> _Survey:
    """What one partition tells of the table, with a copy of its first `rows` rows."""
    from cme.compute.partitions import mark

    flags = {
        name: np.isinf(column.to_numpy(float, na_value=np.nan))
        for name, column in frame.select_dtypes("floating").items()
    }
    infinite = {name: int(flag.argmax()) for name, flag in flags.items() if flag.any()}
    return _Survey(
        length=len(frame),
        fingerprint=fingerprint(frame.index),
        head=frame.head(rows).copy(),
        mark=mark(frame),
        infinite=infinite,
    )


@dataclass(frozen=True, eq=False)
class DaskTable:
    """A Dask table with the interface of `MemoryTable`.

    `glimpse` holds a few of its rows, and `fingerprint` is a checksum of its index.
    """

    raw: dask.dataframe.DataFrame
    source: Partitions
    glimpse: pd.DataFrame
    fingerprint: np.ndarray
    in_memory: ClassVar[bool] = False

    @classmethod
    def of(cls, X: dask.dataframe.DataFrame) -> DaskTable:
        """Reads each partition once, for its length, its checksums and any infinite value."""
        import dask.dataframe

        from cme.compute.partitions import Partitions

        if not isinstance(X, dask.dataframe.DataFrame):
            advice = " must be a Dask DataFrame. Use dask.dataframe.from_dask_array."
            raise InputError(Argument("X"), advice)
        _refuse_workers_without_package()
        X = X.persist() if shuffles(X) else X.copy()
        rows = 1 + GLIMPSE_ROWS // X.npartitions
        surveys = dask.compute(*(dask.delayed(_survey)(part, rows) for part in X.to_delayed()))
        edges = np.cumsum([0, *(survey.length for survey in surveys)])
        for start, survey in zip(edges, surveys, strict=False):
            for name, row in survey.infinite.items():  # each partition's labels may count from zero
                raise infinite_error(name, start + row)
        glimpse = pd.concat([s.head for s in surveys if s.length] or [surveys[0].head])
        whole = joint_fingerprint([survey.fingerprint for survey in surveys], edges)
        marks = [survey.mark for survey in surveys]
        return cls(X, Partitions(X, edges, marks), glimpse, whole)

    @property
    def n_rows(self) -> int:
        return self.source.n_rows

    @property
    def n_columns(self) -> int:
        return int(self.glimpse.shape[1])

    def check_aligned(self, **inputs: ColumnLike) -> None:
        """Refuse in-memory columns of another length, or with this table's index in another order.

        Other labels prove nothing, since the partitions of a folder each count from zero. But
        unless they only count the rows too, they earn a warning.
        """
        check_aligned(self.n_rows, **inputs)
        indexed = [item for item in inputs.items() if isinstance(item[1], pd.Series | pd.DataFrame)]
        for role, values in indexed[:1]:  # the rest share its index
            labels, order = fingerprint(values.index) == self.fingerprint
            if labels and not order:
                raise InputError(
                    f"The indexes of X and {role} disagree: their rows are in different orders. "
                    "Sort or shuffle the whole table first, then take every column from it; or "
                    "pass .to_numpy() to match by position.",
                    argument=role,
                )
            if not labels and not is_counter(values.index):
                warnings.warn(
                    f"The indexes of X and {role} differ, and their rows are matched by position. "
                    "If that is right, pass .to_numpy(); if not, take both from one table.",
                    stacklevel=2,
                )

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        return self.source.take(rows)


def _refuse_workers_without_package() -> None:
    """A cluster's scheduler and workers unpack this package's functions, so each must have it."""
    import dask.base

    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if client is None or not hasattr(client, "run"):
        return
    found = [*client.run(importlib.util.find_spec, "cme").values()]
    if not all([*found, client.run_on_scheduler(importlib.util.find_spec, "cme")]):
        raise InputError(
            "The Dask cluster lacks this package. Install cme-drl on its scheduler and on every "
            "worker, in the version that runs here.",
            argument="X",
        )
