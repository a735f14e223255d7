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

from cme.data import columns
from cme.data.columns import ColumnLike, is_dask
from cme.data.given import Given, Measured
from cme.data.partitions import DaskTable, fingerprint, joint_fingerprint
from cme.data.stable import shuffles
from cme.errors import InputError
from cme.linalg.sharded import Opaque, Sharded, Store

FEWEST_ROWS = 500_000  # a shorter log's columns take under 100 MB, and are quicker to gather
GROUPS = 8_192  # more are merged at random. They stay independent, and so many fix an error to 1%
MOST_LEVELS = 10_000  # a partition with more different actions holds doses


class _Summary(NamedTuple):
    length: int
    fingerprint: np.ndarray
    levels: pd.Series | None


class _Piece(NamedTuple):
    """A partition of one column. Labels are numbered by the summary's `levels`."""

    values: np.ndarray
    summary: _Summary


def _read(check: Callable[[pd.Series], np.ndarray] | None, part: pd.Series) -> _Piece | None:
    """As numbers or, with no `check`, as labels. None if anything is amiss."""
    summary = _Summary(len(part), fingerprint(part.index), None)
    if not len(part):
        return _Piece(np.empty(0), summary)
    if check is None:
        codes, levels = pd.factorize(part)
        summary = summary._replace(levels=pd.Series(levels, name=part.name))
        usable = len(levels) <= MOST_LEVELS and codes.min() >= 0
        return _Piece(codes.astype(np.int16), summary) if usable else None
    try:
        return _Piece(check(part), summary)
    except InputError:
        return None


def _summary(piece: _Piece | None) -> _Summary | None:
    return piece.summary if piece else None


def _cut(piece: _Piece, rows: slice, codes: Opaque) -> np.ndarray:
    return piece.values[rows] if codes.value is None else codes.value[piece.values[rows]]


def _joined(*parts: np.ndarray) -> list[np.ndarray]:
    return [np.concatenate(parts)]


@dataclass(frozen=True)
class _Column:
    """A column in partitions of its own: Dask reads fewer columns in fewer partitions."""

    store: Store
    summaries: Sequence[_Summary]

    @classmethod
    def read(cls, values: ColumnLike, check: Callable | None) -> _Column | None:
        store = Store(lambda: list(map(dask.delayed(partial(_read, check)), values.to_delayed())))
        summaries = dask.compute(*map(dask.delayed(_summary), store.pieces))
        return cls(store, summaries) if all(summaries) else None

    @property
    def edges(self) -> np.ndarray:
        return np.cumsum([0, *(summary.length for summary in self.summaries)])

    @property
    def fingerprint(self) -> tuple[int, ...]:
        """Of its length and its index."""
        parts = [summary.fingerprint for summary in self.summaries]
        return self.edges[-1], *joint_fingerprint(parts, self.edges)

    def beside(
        self, table: DaskTable, like: np.ndarray, codes: np.ndarray | None = None
    ) -> ColumnLike:
        """Cut as the table is. `codes` renumbers the summaries' levels, taken in order."""
        edges, own = np.unique(table.source.edges), self.edges
        counts = np.cumsum([0 if s.levels is None else len(s.levels) for s in self.summaries])
        tables = [None] * len(counts) if codes is None else np.split(codes, counts[:-1])

        def part(pieces: Sequence[Delayed], start: int, stop: int) -> Delayed:
            lows, highs = (
                np.maximum(own[:-1], start) - own[:-1],
                np.minimum(own[1:], stop) - own[:-1],
            )
            cuts = [
                dask.delayed(_cut)(pieces[i], slice(lows[i], highs[i]), Opaque(tables[i]))
                for i in np.flatnonzero(highs > lows).tolist()
            ]
            return dask.delayed(_joined)(*cuts)

        store = Store(lambda: [part(self.store.pieces, *ends) for ends in pairwise(edges)])
        return Sharded.stored(store, edges, [like])[0]


class ShardedColumns(NamedTuple):
    """`given` has its numbers `measured`. `found` lists the actions, with repeats, and `codes`
    gives each row's place among their sorted `levels`."""

    given: Given
    found: pd.Series
    codes: ColumnLike
    levels: np.ndarray


def _outcomes(gaps: bool, y: ColumnLike) -> np.ndarray:
    return columns.outcomes(y, gaps)[0]


def _merged_groups(groups: pd.Series) -> np.ndarray:
    codes, levels = columns.labels(groups, "groups")
    return (pd.util.hash_array(levels) % GROUPS).astype(np.int32)[codes]


def shard(table: DaskTable, given: Given) -> ShardedColumns | None:
    """None unless the log is long, all its columns are Dask's, and all is well with them. The
    caller then gathers them, which also names any fault."""
    checks = {
        "action": None,
        "y": partial(_outcomes, given.missing_outcome == "adjust"),
        "propensity": partial(columns.propensities, density=False),
        "groups": _merged_groups,
        "sample_weight": partial(columns.numbers, role="sample_weight"),
    }
    narrow = {role: getattr(given, role) for role in checks if getattr(given, role) is not None}
    if table.n_rows < FEWEST_ROWS or given.source is not None:
        return None
    read = {}
    for role, values in narrow.items():
        usable = is_dask(values) and hasattr(values, "index") and (values.ndim == 1 or role == "y")
        if not usable or shuffles(values) or not (column := _Column.read(values, checks[role])):
            return None
        read[role] = column
    if not {"y", "action"} <= set(read) or len({c.fingerprint for c in read.values()}) > 1:
        return None
    length, labels, order = read["y"].fingerprint
    if length != table.n_rows or (labels == table.fingerprint[0] and order != table.fingerprint[1]):
        return None
    found = pd.concat([s.levels for s in read["action"].summaries], ignore_index=True)
    try:
        codes, levels = columns.labels(found, given.role)
    except InputError:
        return None

    names = list(given.y.columns) if given.y.ndim > 1 else [0]
    action = read.pop("action").beside(table, np.empty(0, np.int16), codes.astype(np.int16))
    y = read.pop("y").beside(table, np.empty((0, len(names))))
    groups = read.pop("groups").beside(table, np.empty(0, np.int32)) if "groups" in read else None
    if groups is not None:
        groups = groups.map(partial(np.searchsorted, np.unique(groups)), groups)
    rest = {role: column.beside(table, np.empty(0)) for role, column in read.items()}
    weights = action.map(partial(np.ones_like, dtype=float), action)
    if (own := rest.get("sample_weight")) is not None:
        if own.min() < 0 or not own.max():
            return None
        weights = own / own.max() / (own / own.max()).mean()
    measured = Measured(y, names, weights, rest.get("propensity"), groups)
    return ShardedColumns(replace(given, measured=measured), found, action, levels)
