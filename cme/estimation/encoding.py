"""From a user's arguments to a checked log, in memory or on Dask workers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cme.actions import ActionSpace, Catalogue, Continuous, Discrete, Slate, action_kind
from cme.actions.slate import SLATE_KERNELS, slate_array
from cme.compute.blocks import one_blas_thread
from cme.data.circumstances import Periods, allowed_table, refuse_closed
from cme.data.columns import (
    ColumnLike,
    combined,
    is_dask,
    outcomes,
    title,
)
from cme.data.given import Given
from cme.data.log import Log
from cme.data.partitions import DaskTable
from cme.data.table import Contexts, TableLike
from cme.errors import Argument, InputError

HEAD_ROWS = 500  # of a Dask column: enough to tell doses and slates from labels

Ways = Sequence[tuple[ActionSpace, np.ndarray]]
"""Spaces, each with the logged actions encoded in it."""


class _Options(NamedTuple):
    action_type: str
    item_features: TableLike
    slate_kernel: str


class Encoded(NamedTuple):
    """A log, and the space that its actions are encoded in."""

    log: Log
    space: ActionSpace


def check_log(
    X: TableLike,
    given: Given,
    *,
    seed: int,
    action_type: str,
    item_features: TableLike = None,
    slate_kernel: str = "auto",
    compact: bool = False,
    is_one_step: bool = True,
) -> list[Encoded]:
    """The checked log, once for each way of encoding its actions that is worth a try. `compact`
    and `is_one_step` are as in `Log.check`."""
    table, given = given.with_table(X)
    people = None
    if given.counts is not None:
        table, given, people = given.by_person(table)
    options = _Options(action_type, item_features, slate_kernel)
    given, ways = _on_workers(table, given, options) or _in_memory(given.gathered(table), options)
    space, codes = ways[0]
    is_dose = isinstance(space, Continuous)
    with one_blas_thread():
        log = Log.check(
            table, codes, given, seed, density=is_dose, compact=compact, is_one_step=is_one_step
        )
    log = _with_circumstances(replace(log, people=people), space, given)
    return [Encoded(replace(log, action=codes), space) for space, codes in ways]


def _with_circumstances(log: Log, space: ActionSpace, given: Given) -> Log:
    """With the log's periods and open actions, if they are given."""
    for name in ("time", "allowed"):
        if getattr(given, name) is not None and not (
            isinstance(space, Discrete) and not log.sources
        ):
            problem = (
                " needs a few discrete actions, from one source. Add it to the context instead."
            )
            raise InputError(Argument(name), problem)
    if given.time is not None:
        log = replace(log, periods=Periods.check(given.time, space.n_cells))
    if given.allowed is not None and isinstance(space, Discrete):
        allowed = allowed_table(given.allowed, space.levels, log.n_rows)
        is_closed = ~allowed[np.arange(log.n_rows), log.action]
        refuse_closed(is_closed, "The log", "Check that its columns are in the actions' order.")
        log = replace(log, allowed=allowed)
    return log


def _in_memory(given: Given, options: _Options) -> tuple[Given, Ways]:
    kind = action_kind(given.action, options.action_type, options.item_features)
    if kind == "discrete":
        return given, [Discrete.fit(combined(given.action, given.role), given.role)]
    if kind == "continuous":
        return given, [Continuous.fit(given.action)]
    slates = _slates(kind, given.role, given.action)
    return given, _slate_ways(kind, slates, outcomes(given.y, gaps=True)[0], options)


def _on_workers(table: Contexts, given: Given, options: _Options) -> tuple[Given, Ways] | None:
    """The same with every column left in its partitions, if the log is long and all is well."""
    action, (action_type, items, _) = given.action, options
    if not (isinstance(table, DaskTable) and is_dask(action) and hasattr(action, "head")):
        return None
    if given.time is not None or given.allowed is not None:
        return None
    from cme.data.sharding import is_long, shard

    if not is_long(table) or np.ndim(items) == 3:  # the caller holds each row's items already
        return None
    # A partition cannot say where in the table a fault lies; the gathered columns will.
    with suppress(InputError):
        with warnings.catch_warnings(action="ignore"):  # labels are judged again, all of them
            kind = action_kind(action.head(HEAD_ROWS, npartitions=-1), action_type, items)
        reads = {"discrete": None, "continuous": Continuous.doses}
        read = reads.get(kind, partial(_slates, kind, given.role))
        if not (found := shard(table, given, read, density=kind == "continuous")):
            return None
        given, values = found
        if kind in ("slate", "item"):
            return given, _slate_ways(kind, values, given.numbers(table.n_rows, False).y, options)
        if kind == "continuous":
            return given, [Continuous.of(values, list(action.columns) if action.ndim > 1 else None)]
        if action_kind(values.found, action_type, None) == "discrete":
            space = Discrete.of(values.codes, values.levels, title(action, given.role), given.role)
            return given, [(space, values.codes)]
    return None


def _slates(kind: str, role: str, action: ColumnLike) -> np.ndarray:
    return Catalogue.slates(action) if kind == "item" else slate_array(action, role)


def _slate_ways(kind: str, slates: np.ndarray, y: np.ndarray, options: _Options) -> Ways:
    one, kernel = kind == "item", options.slate_kernel
    names = SLATE_KERNELS[: 1 if one else 3] if kernel == "auto" else (kernel,)
    space = (Catalogue if one else Slate).fit(slates, deepcopy(options.item_features))
    spaces = [space, space.with_ids(slates, y[:, 0])]
    spaces += [space.with_variances(slates, y[:, 0])] if kernel == "auto" else []
    return [each.with_kernel(name, slates) for each in spaces if each for name in names]
