"""The narrow columns of a long Dask log, checked on the workers and left there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from cme.compute.program import Opaque, Store
from cme.compute.sharded import Sharded
from cme.data import columns
from cme.data.columns import MAX_ACTIONS, ColumnLike, is_dask
from cme.data.given import CheckedNumbers, Given
from cme.data.partitions import DaskTable, fingerprint, is_counter, joint_fingerprint
from cme.data.stable import shuffles
from cme.errors import InputError

LONG_ROWS = 500_000  # a shorter log's columns take under 100 MB, and are quicker to gather
GROUPS = 8_192  # more are merged at random. They stay independent, and so many fix an error to 1%


Check = Callable[[ColumnLike], np.ndarray]
"""Takes a partition of a column to numbers, or raises an `InputError`."""


class _Summary(NamedTuple):
    """What a worker sends back of one partition of a column.

    Attributes:
        length: Its number of rows.
        fingerprint: A checksum of its index.
        is_counter: Whether that index only numbers the rows.
        like: For numbers, an array of their type and width with no rows.
        levels: For labels, those that occur.
    """

    length: int
    fingerprint: np.ndarray
    is_counter: bool
    like: np.ndarray | None = None
    levels: pd.Series | None = None


class _Piece(NamedTuple):
    """A partition of one column. Labels are numbered by the summary's `levels`."""

    values: np.ndarray
    summary: _Summary


def _read(check: Check | None, part: pd.Series) -> _Piece | None:
    """A partition as `check` gives it or, with no check, as labels. None if anything is amiss."""
    summary = _Summary(len(part), fingerprint(part.index), is_counter(part.index))
    if not len(part):
        return _Piece(np.empty(0), summary)
    if check is None:
        codes, levels = pd.factorize(part)
        summary = summary._replace(levels=pd.Series(levels, name=part.name))
        usable = len(levels) <= MAX_ACTIONS and codes.min() >= 0
        return _Piece(codes.astype(np.int16), summary) if usable else None
    try:
        values = check(part)
    except InputError:
        return None
    return _Piece(values, summary._replace(like=values[:0].copy()))


def _summary(piece: _Piece | None) -> _Summary | None:
    return piece.summary if piece else None


def _cut(piece: _Piece, rows: slice, codes: Opaque) -> np.ndarray:
    """Some of a partition's rows. `codes` takes its own numbering of labels to the column's."""
    values = piece.values[rows]
    return values if codes.value is None else codes.value[values]


def _joined(*parts: np.ndarray) -> list[np.ndarray]:
    return [np.concatenate(parts)]


@dataclass(frozen=True)
class _Column:
    """A column in partitions of its own: Dask reads fewer columns in fewer partitions."""

    store: Store
    summaries: Sequence[_Summary]

    @classmethod
    def read(cls, values: ColumnLike, check: Check | None, table: DaskTable) -> _Column | None:
        """None unless it is a sound Dask column of the table's rows."""
        if not is_dask(values) or not hasattr(values, "index") or shuffles(values):
            return None
        read_part = dask.delayed(partial(_read, check))
        store = Store(lambda: [read_part(part) for part in values.to_delayed()])
        summaries = dask.compute(*map(dask.delayed(_summary), store.pieces))
        if not all(summaries):
            return None
        shapes = {each.like.shape for each in summaries if each.like is not None}
        if len(shapes) > 1:
            return None
        column = cls(store, summaries)
        length, labels, order = column.fingerprint
        if labels == table.fingerprint[0]:
            aligned = order == table.fingerprint[1]
        else:
            aligned = all(summary.is_counter for summary in summaries)
        return column if length == table.n_rows and aligned else None

    @property
    def edges(self) -> np.ndarray:
        """Each partition's first row, and then the number of rows."""
        return np.cumsum([0, *(summary.length for summary in self.summaries)])

    @property
    def fingerprint(self) -> tuple[int, ...]:
        """Its length, and the checksums of its index's labels and of their order."""
        parts = [summary.fingerprint for summary in self.summaries]
        return self.edges[-1], *joint_fingerprint(parts, self.edges)

    def labels(self, table: DaskTable, role: str) -> Labels:
        """A column of labels, numbered alike in all its partitions."""
        found = pd.concat([summary.levels for summary in self.summaries], ignore_index=True)
        codes, levels = columns.labels(found, role)
        return Labels(found, self.cut_like(table, codes.astype(np.int16)), levels)

    def cut_like(self, table: DaskTable, codes: np.ndarray | None = None) -> ColumnLike:
        """The column, cut into the table's partitions. For labels, `codes` gives the number of
        each partition's `levels`, one partition after another."""
        edges = np.unique(table.source.edges)
        own = self.edges
        counts = np.cumsum([0 if s.levels is None else len(s.levels) for s in self.summaries])
        tables = [None] * len(counts) if codes is None else np.split(codes, counts[:-1])
        likes = [s.like for s in self.summaries if s.like is not None]
        like = np.concatenate(likes) if codes is None else codes[:0]

        def part(pieces: Sequence[Delayed], start: int, stop: int) -> Delayed:
            """The rows from `start` to `stop`, cut from whichever `pieces` hold them."""
            lows = np.maximum(own[:-1], start) - own[:-1]
            highs = np.minimum(own[1:], stop) - own[:-1]
            cuts = [
                dask.delayed(_cut)(pieces[i], slice(lows[i], highs[i]), Opaque(tables[i]))
                for i in np.flatnonzero(highs > lows).tolist()
            ]
            return dask.delayed(_joined)(*cuts)

        store = Store(lambda: [part(self.store.pieces, *ends) for ends in pairwise(edges)])
        return Sharded.stored(store, edges, [like])[0]


class Labels(NamedTuple):
    """A column of labels. `found` lists those of each partition, and `codes` gives each row's
    place among the sorted `levels`."""

    found: pd.Series
    codes: ColumnLike
    levels: np.ndarray


def _outcomes(gaps: bool, y: ColumnLike) -> np.ndarray:
    return columns.outcomes(y, gaps)[0]


def _merged_groups(groups: pd.Series) -> np.ndarray:
    """Numbers the groups by a hash, on which partitions agree without meeting."""
    codes, levels = columns.labels(groups, "groups")
    return (_hashes(levels) % GROUPS).astype(np.int32)[codes]


def _hashes(labels: np.ndarray) -> np.ndarray:
    """Each label's hash, whatever its type: 7, 7.0 and "7" have the same. A whole number is hashed
    as a number, which is quicker, and any other label as its text."""
    if labels.dtype.kind in "iu":
        return pd.util.hash_array(labels.astype(np.uint64))
    texts = np.array([columns.label_text(label) for label in pd.Index(labels).tolist()], object)
    hashes = pd.util.hash_array(texts, categorize=False)
    is_whole = np.array([text.removeprefix("-").isdecimal() for text in texts], bool)
    hashes[is_whole] = _hashes(np.array([int(text) % 2**64 for text in texts[is_whole]], np.uint64))
    return hashes


def is_long(table: DaskTable) -> bool:
    """Whether the table's narrow columns are worth leaving on the workers."""
    return table.n_rows >= LONG_ROWS


def shard_column(table: DaskTable, values: ColumnLike, check: Check) -> ColumnLike | None:
    """One more column, as `check` gives each of its partitions."""
    column = _Column.read(values, check, table) if is_long(table) else None
    return column.cut_like(table) if column else None


def shard(
    table: DaskTable, given: Given, actions: Check | None, density: bool
) -> tuple[Given, ColumnLike] | None:
    """`given` with its numbers `on_workers`, and the actions. Those are `Labels`, unless `actions`
    is a check that reads them as numbers.

    None unless all the columns are Dask's, and all is well with them. The caller then gathers
    them, which also names any fault.
    """
    checks = {
        "action": actions,
        "y": partial(_outcomes, given.missing_outcome == "adjust"),
        "propensity": partial(columns.propensities, density=density),
        "groups": _merged_groups,
        "sample_weight": partial(columns.numbers, role="sample_weight"),
        "source": None,
    }
    read = {}
    for role, check in checks.items():
        values = getattr(given, role)
        if values is None:
            continue
        may_be_table = role == "y" or (role == "action" and actions is not None)
        is_usable = is_dask(values) and (values.ndim == 1 or may_be_table)
        column = _Column.read(values, check, table) if is_usable else None
        if column is None:
            return None
        read[role] = column
    if "y" not in read or len({column.fingerprint for column in read.values()}) > 1:
        return None
    found: dict[str, ColumnLike] = {
        role: column.cut_like(table) if checks[role] else column.labels(table, role)
        for role, column in read.items()
    }
    if (groups := found.get("groups")) is not None:
        groups = groups.map(partial(np.searchsorted, np.unique(groups)), groups)
    weights = np.ones_like(found["y"][:, 0])
    if (own := found.get("sample_weight")) is not None:
        if own.min() < 0 or not own.max():
            return None
        weights = own / own.max() / (own / own.max()).mean()
    names = list(given.y.columns) if given.y.ndim > 1 else [0]
    source = found.get("source")
    sources = (source.codes, source.levels) if source else None
    numbers = CheckedNumbers(
        y=found["y"],
        names=names,
        weights=weights,
        propensity=found.get("propensity"),
        groups=groups,
        sources=sources,
    )
    return replace(given, on_workers=numbers), found["action"]
