"""Step 1 of the method: from a user's arguments to a checked log, in memory or on Dask workers."""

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
from cme.actions.slate import POOLING_KERNELS, slate_array
from cme.compute.blocks import one_blas_thread
from cme.data.circumstances import allowed_table, refuse_closed
from cme.data.columns import ColumnLike, combined, is_dask, outcomes, title
from cme.data.contents import SlateContents
from cme.data.given import Given
from cme.data.log import Log
from cme.data.partitions import DaskTable
from cme.data.periods import Periods
from cme.data.table import Contexts, TableLike
from cme.errors import Argument, InputError

HEAD_ROWS = 500  # of a Dask column: enough to tell doses and slates from labels


class _Encodings(NamedTuple):
    """Action spaces that are worth a try, each with the logged actions encoded in it; and, for
    slates or items, what those hold."""

    tried: Sequence[tuple[ActionSpace, np.ndarray]]
    contents: SlateContents | None = None


class _ActionOptions(NamedTuple):
    """The user's arguments that say how to read the actions."""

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
    """The checked log, once for each way of encoding its actions that is worth a try.

    Only slates and items have several ways. `compact` and `is_one_step` are as in `Log.check`, and
    the other options as in `PolicyEvaluator`.
    """
    table, given = given.with_table(X)
    people = None
    if given.counts is not None:
        table, given, people = given.by_person(table)

    options = _ActionOptions(action_type, item_features, slate_kernel)
    if on_workers := _encode_on_workers(table, given, options):
        given, encodings = on_workers
    else:
        given = given.gathered(table)
        encodings = _encode_in_memory(given, options)

    space, action = encodings.tried[0]
    with one_blas_thread():
        log = Log.check(
            table,
            action,
            given,
            seed,
            density=isinstance(space, Continuous),
            compact=compact,
            is_one_step=is_one_step,
        )
    log = _with_circumstances(
        replace(log, people=people, contents=encodings.contents), space, given
    )
    return [Encoded(replace(log, action=action), space) for space, action in encodings.tried]


def _with_circumstances(log: Log, space: ActionSpace, given: Given) -> Log:
    """The log with its periods and its table of open actions, if those are given."""
    is_possible = isinstance(space, Discrete) and not log.sources
    for name in ("time", "allowed"):
        if getattr(given, name) is not None and not is_possible:
            problem = (
                " needs a few discrete actions, from one source. Add it to the context instead."
            )
            raise InputError(Argument(name), problem)
    if given.time is not None:
        y = np.where(log.seen, log.y, np.nan)
        periods = Periods.check(given.time, action=log.action, y=y, weights=log.weights)
        log = replace(log, periods=periods)
    if given.allowed is not None and isinstance(space, Discrete):
        allowed = allowed_table(given.allowed, space.levels, log.n_rows)
        is_closed = ~allowed[np.arange(log.n_rows), log.action]
        refuse_closed(is_closed, "The log", "Check that its columns are in the actions' order.")
        log = replace(log, allowed=allowed)
    return log


def _encode_in_memory(given: Given, options: _ActionOptions) -> _Encodings:
    """The encodings of actions that have been gathered."""
    kind = action_kind(given.action, options.action_type, options.item_features)
    if kind == "discrete":
        return _Encodings([Discrete.fit(combined(given.action, given.role), given.role)])
    if kind == "continuous":
        return _Encodings([Continuous.fit(given.action)])
    slates = _as_slates(given.action, kind=kind, role=given.role)
    y, _ = outcomes(given.y, gaps=True)
    return _slate_encodings(slates, y, kind=kind, options=options)


def _encode_on_workers(
    table: Contexts, given: Given, options: _ActionOptions
) -> tuple[Given, _Encodings] | None:
    """The checked columns and the encoded actions, all left in their Dask partitions.

    It is None if the columns should be gathered instead: because the log is short or not Dask's,
    or because of a fault, since a partition cannot say where in the table that lies.
    """
    action = given.action
    if not (isinstance(table, DaskTable) and is_dask(action) and hasattr(action, "head")):
        return None
    if given.time is not None or given.allowed is not None:
        return None
    from cme.data.sharding import is_long, shard

    # With candidates for each row, the caller holds a row's worth of numbers already.
    if not is_long(table) or np.ndim(options.item_features) == 3:
        return None
    with suppress(InputError):
        with warnings.catch_warnings(action="ignore"):  # labels are judged again, all of them
            head = action.head(HEAD_ROWS, npartitions=-1)
            kind = action_kind(head, options.action_type, options.item_features)
        readers = {"discrete": None, "continuous": Continuous.doses}
        read = readers.get(kind, partial(_as_slates, kind=kind, role=given.role))
        if not (sharded := shard(table, given, read, density=kind == "continuous")):
            return None
        given, values = sharded
        if kind in ("slate", "item"):
            y = given.numbers(table.n_rows, density=False).y
            return given, _slate_encodings(values, y, kind=kind, options=options)
        if kind == "continuous":
            names = list(action.columns) if action.ndim > 1 else None
            return given, _Encodings([Continuous.of(values, names)])
        if action_kind(values.found, options.action_type, None) == "discrete":
            space = Discrete.of(values.codes, values.levels, title(action, given.role), given.role)
            return given, _Encodings([(space, values.codes)])
    return None


def _as_slates(action: ColumnLike, *, kind: str, role: str) -> np.ndarray:
    """The actions as an array of slates. A single item is a slate of length 1."""
    return Catalogue.slates(action) if kind == "item" else slate_array(action, role)


def _slate_encodings(
    slates: np.ndarray, y: np.ndarray, *, kind: str, options: _ActionOptions
) -> _Encodings:
    """Each pooling of the items' given features. Where any of the (n, q) outcomes `y` asks for it,
    also each pooling with the items' ids, or with the features' variances within a slate; and the
    slots' features side by side."""
    is_auto = options.slate_kernel == "auto"
    kernels: Sequence[str] = [options.slate_kernel]
    if is_auto:
        kernels = ["mean"] if kind == "item" else POOLING_KERNELS
    plain = (Catalogue if kind == "item" else Slate).fit(slates, deepcopy(options.item_features))
    spaces = [plain, plain.with_ids(slates, y)]
    if is_auto:
        spaces.append(plain.with_variances(slates, y))
    tried = [space.with_kernel(kernel, slates) for space in spaces if space for kernel in kernels]
    if is_auto and plain.needs_slots(slates, y):
        tried.append(plain.with_kernel("concatenation", slates))
    return _Encodings(tried, contents=plain.logged_contents(slates))
