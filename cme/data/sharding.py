"""The narrow columns of a long Dask log, checked on the workers and left there."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from cme.data import columns
from cme.data.columns import is_dask
from cme.data.log import Given, Measured
from cme.data.partitions import DaskTable, fingerprint, joint_fingerprint
from cme.data.stable import shuffles
from cme.errors import InputError
from cme.linalg.sharded import Sharded, Store

FEWEST_ROWS = 500_000  # a shorter log's columns take under 100 MB, and are quicker to gather
MOST_LEVELS = 10_000  # a partition with more different actions holds doses


class _Summary(NamedTuple):
    length: int
    fingerprint: np.ndarray
    levels: pd.Series


class _Piece(NamedTuple):
    """Of one partition. `action` numbers the summary's levels."""

    y: np.ndarray
    action: np.ndarray
    propensity: np.ndarray
    weights: np.ndarray
    summary: _Summary


def _read(
    gaps: bool,
    y: pd.Series,
    action: pd.Series,
    propensity: pd.Series | float,
    weights: pd.Series | float,
) -> _Piece | None:
    """None if anything is amiss."""
    n, (codes, levels) = len(y), pd.factorize(action)
    if len(levels) > MOST_LEVELS or (codes < 0).any():
        return None
    given = {"action": action, "propensity": propensity, "weights": weights}
    try:
        columns.check_aligned(n, y=y, **{k: v for k, v in given.items() if np.ndim(v)})
        p = columns.propensities(np.atleast_1d(propensity), density=False) if n else np.ones(1)
        w, outcomes = np.atleast_1d(columns.numbers(weights, "sample_weight")), np.empty((0, 0))
        outcomes = columns.outcomes(y, gaps)[0] if n else outcomes
    except InputError:
        return None
    summary = _Summary(n, fingerprint(y.index), pd.Series(levels, name=action.name))
    numbers = outcomes, codes.astype(np.int16), np.broadcast_to(p, n), np.broadcast_to(w, n)
    return _Piece(*numbers, summary) if w.min(initial=0) >= 0 else None


def _summary(piece: _Piece | None) -> _Summary | None:
    return piece.summary if piece else None


def _recoded(piece: _Piece, codes: np.ndarray) -> _Piece:
    return piece._replace(action=codes.astype(np.int16)[piece.action])


class ShardedColumns(NamedTuple):
    """`given` has its numbers `measured`. `found` lists the actions, with repeats, and `codes`
    gives each row's place among their sorted `levels`."""

    given: Given
    found: pd.Series
    codes: Sharded
    levels: np.ndarray


def shard(table: DaskTable, given: Given) -> ShardedColumns | None:
    """None unless the log is long, its columns are cut as its context is, and all is well with
    them. The caller then gathers them, which also names any fault."""
    optional = [1.0 if c is None else c for c in (given.propensity, given.sample_weight)]
    narrow, count = [given.y, given.action, *optional], table.raw.npartitions
    parts = [c for c in narrow if not isinstance(c, float)]
    if (
        table.n_rows < FEWEST_ROWS
        or not all(is_dask(c) and hasattr(c, "index") and c.npartitions == count for c in parts)
        or not (is_dask(given.y) and is_dask(given.action))
        or any(shuffles(c) or (c.ndim > 1 and c is not given.y) for c in parts)
        or any(c is not None for c in (given.groups, given.source))
    ):
        return None

    def read() -> list[Delayed]:
        each = ([c] * count if isinstance(c, float) else c.to_delayed() for c in narrow)
        gaps = [given.missing_outcome == "adjust"] * count
        return list(map(dask.delayed(_read), gaps, *each))

    raw, edges = Store(read), table.source.edges
    summaries = dask.compute(*map(dask.delayed(_summary), raw.pieces))
    if not all(summaries) or [s.length for s in summaries] != np.diff(edges).tolist():
        return None
    if np.any(joint_fingerprint([s.fingerprint for s in summaries], edges) != table.fingerprint):
        return None
    found = pd.concat([s.levels for s in summaries if s.length], ignore_index=True)
    try:
        codes, levels = columns.labels(found, given.role)
    except InputError:
        return None

    own = np.split(codes, np.cumsum([len(s.levels) for s in summaries])[:-1])
    filled = np.flatnonzero(np.diff(edges))
    store = Store(lambda: [dask.delayed(_recoded)(raw.pieces[i], own[i]) for i in filled])
    names = list(given.y.columns) if given.y.ndim > 1 else [0]
    likes = np.empty((0, len(names))), np.empty(0, np.int16), np.empty(0), np.empty(0)
    y, action, propensity, weights = Sharded.stored(store, np.unique(edges), likes)
    if given.sample_weight is not None:
        if not (most := weights.max()):
            return None
        weights = weights / most / (weights / most).mean()
    measured = Measured(y, names, weights, None if given.propensity is None else propensity)
    return ShardedColumns(replace(given, measured=measured), found, action, levels)
