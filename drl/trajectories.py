"""Logged sequences, checked once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from cme.data.columns import ColumnLike, check_aligned, numbers, to_pandas
from cme.data.table import TableLike, as_frame
from drl.arrays import as_array, check_shapes, checked_lengths, checked_terminal, plain_actions
from drl.context import ContextColumn, columns_behind, encode
from drl.tables import check_roles, logged_actions, time_order

Array = NDArray[Any]
_FINGERPRINT_SIZE = 64  # checksums, and coordinates in each: enough to tell how far logs overlap


class LoggedSteps(NamedTuple):
    """A log's arrays with one row a step, episode after episode."""

    observations: Array
    actions: Array
    rewards: Array


class Trajectories:
    """Sequences of observations, actions and rewards.

    Parameters
    ----------
    observations : (n, T), (n, T, d), (n, T, height, width) or (n, T, height, width, channels)
        What was seen before each action. NaN in a vector is a gap. Images stay as booleans or
        bytes if they come so.
    actions : (n, T) or (n, T, d)
        Integers, booleans and text are discrete; floats are continuous.
    rewards : (n, T)
        The reward that followed each action.
    lengths : (n,), optional
        The steps that each sequence really has. Whatever lies beyond them is ignored.
    columns : optional
        A name for each coordinate of a vector observation.
    terminal : (n,) or (n, T), optional
        Whether each sequence ended with its last step, as by death or leaving. The others were
        cut off, and would have gone on.

    Attributes
    ----------
    rows : the steps as they are stored, without padding.
    observations, actions, rewards : the same, padded to (n, T, ...) on first use.
    width : T, the steps that a padded array has.
    mask : (n, T), which of those steps are real.
    terminal : (n,), or None if it was not given.

    Examples
    --------
    >>> data = Trajectories([[0.5, 0.7]] * 2, [[0, 1]] * 2, [[1, 2]] * 2, [2, 1], terminal=[0, 1])
    >>> data.returns
    array([3., 1.])
    """

    def __init__(
        self,
        observations: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        columns: Sequence[str] | None = None,
        terminal: ArrayLike | None = None,
    ) -> None:
        x, a, r = as_array(observations), as_array(actions), as_array(rewards)
        check_shapes(observations=x, actions=a, rewards=r)
        if x.ndim == 2:
            x = x[..., None]
        if a.ndim == 3 and a.shape[2] == 1:
            a = a[..., 0]
        if columns is not None and (len(columns),) != x.shape[2:]:
            raise ValueError(f"{len(columns)} columns cannot name observations of {x.shape[2:]}.")
        n_sequences, self.width = r.shape
        self.lengths = checked_lengths(lengths, n_sequences=n_sequences, width=self.width)
        self.context = None if columns is None else columns_behind([str(name) for name in columns])
        self.terminal = None if terminal is None else checked_terminal(terminal, self.mask)

        def real_steps(padded: Array) -> Array:
            if self.mask.all():  # then images need no copy
                return padded.reshape((-1, *padded.shape[2:]))
            return padded[self.mask]

        self.rows = self._checked(real_steps(x), real_steps(a), real_steps(r))

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        episode: str,
        step: str,
        context: Sequence[str],
        action: str,
        outcome: str,
        terminal: str | None = None,
    ) -> Trajectories:
        """Read a table with one row a step, in any order.

        Sequences come in the sorted order of `episode`. A context column of text or categories
        becomes one indicator a level, and any may have gaps. `step` holds numbers or dates. An
        episode that skips one is cut off there, with a warning. `terminal` is true on a row after
        which the episode ended.
        """
        context = [context] if isinstance(context, str) else list(context)
        table = as_frame(frame).reset_index(drop=True)
        roles = {"episode": episode, "step": step, "action": action, "outcome": outcome}
        if terminal is not None:
            roles["terminal"] = terminal
        check_roles(table, context=context, roles=roles)
        time = time_order(
            table[episode], table[step], None if terminal is None else table[terminal]
        )
        columns = [ContextColumn.of(table[name]) for name in context]

        self = cls.__new__(cls)
        self.lengths = time.lengths
        self.width = int(time.lengths.max())
        self.terminal = None if terminal is None else time.ended
        self.context = sorted(columns, key=lambda column: column.kind == "category")
        self.rows = self._checked(
            observations=encode(self.context, table[context])[time.order],
            actions=logged_actions(table[action])[time.order],
            rewards=numbers(table[outcome], "outcome")[time.order],
        )
        return self

    @classmethod
    def from_columns(
        cls,
        X: TableLike,
        y: ColumnLike,
        action: ColumnLike = None,
        episode: ColumnLike = None,
        step: ColumnLike = None,
        terminal: ColumnLike = None,
    ) -> Trajectories:
        """Read a long table that comes as for `cme.SequentialEvaluator.fit`: the context `X`, and
        the values of each other column. It is checked and ordered as by `from_frame`.

        One True or False for `terminal` says that every episode ended, or that none did.
        """
        if isinstance(X, Trajectories):
            raise TypeError("Trajectories hold their own rewards and actions. Pass them alone.")
        given = {"outcome": y, "action": action, "episode": episode, "step": step}
        if missing := [role for role, values in given.items() if values is None]:
            names = ", ".join(missing).replace("outcome", "y")
            raise TypeError(f"A long table needs a value on each row for: {names}.")
        is_one_flag = isinstance(terminal, bool | np.bool_)
        if terminal is not None and not is_one_flag:
            given["terminal"] = terminal
        table = as_frame(X).rename(columns=str)
        check_aligned(len(table), X=X, **given)
        context, roles = list(table.columns), {}
        table = table.reset_index(drop=True)
        for role, values in given.items():
            if np.ndim(values) != 1:
                raise ValueError(f"The {role} must be one column of values, one a row.")
            roles[role] = f"({role})" if role in context else role
            table[roles[role]] = pd.Series(to_pandas(values)).reset_index(drop=True)
        self = cls.from_frame(table, context=context, **roles)
        if is_one_flag:
            self.terminal = np.full(len(self), terminal)
        return self

    @property
    def horizon(self) -> int:
        """The steps that the sequences have, the longest 1% aside."""
        return int(np.quantile(self.lengths, 0.99))

    @property
    def columns(self) -> list[str] | None:
        """The name of each coordinate of an observation."""
        return [name for column in self.context or () for name in column.features] or None

    @property
    def discrete(self) -> bool:
        """Whether the actions are labels rather than amounts."""
        return self.rows.actions.dtype.kind != "f"

    @property
    def ends(self) -> bool:
        """Whether any sequence is known to have ended."""
        return self.terminal is not None and bool(self.terminal.any())

    @property
    def returns(self) -> Array:
        """(n,): each sequence's total reward."""
        return np.add.reduceat(self.rows.rewards, self.first)

    @cached_property
    def fingerprint(self) -> list[int]:
        """The smallest CRC-32 checksums of the sequences: a sample by which two logs are seen to
        share episodes. Short sequences are left out, since they recur by chance."""
        observations = self.rows.observations.reshape(len(self.owner), -1)[:, :_FINGERPRINT_SIZE]
        long = self.lengths >= np.median(self.lengths)
        buffer = np.empty((self.lengths.max(), observations.shape[1] + 1))
        checksums = set()
        for first, length in zip(
            self.first[long].tolist(), self.lengths[long].tolist(), strict=True
        ):
            rows = slice(first, first + length)
            buffer[:length, :-1] = observations[rows]
            buffer[:length, -1] = self.rows.rewards[rows]
            checksums.add(crc32(buffer[:length].tobytes() + self.rows.actions[rows].tobytes()))
        return sorted(checksums)[:_FINGERPRINT_SIZE]

    @cached_property
    def first(self) -> Array:
        """(n,): each sequence's first row."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def owner(self) -> Array:
        """(rows,): the index of the sequence that each row belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def position(self) -> Array:
        """(rows,): each row's step within its sequence, from 0."""
        return np.arange(len(self.owner)) - self.first[self.owner]

    @property
    def ended(self) -> Array:
        """(rows,): whether the sequence ended with that row."""
        flags = np.zeros(self.lengths.sum(), bool)
        flags[self.first + self.lengths - 1] = False if self.terminal is None else self.terminal
        return flags

    @cached_property
    def mask(self) -> Array:
        return np.arange(self.width) < self.lengths[:, None]

    @cached_property
    def observations(self) -> Array:
        return self.pad(self.rows.observations, 0)

    @cached_property
    def actions(self) -> Array:
        return self.pad(self.rows.actions, self.rows.actions[0] if self.discrete else 0)

    @cached_property
    def rewards(self) -> Array:
        return self.pad(self.rows.rewards, 0)

    def pad(self, values: Array, filler: Any = np.nan) -> Array:
        """(rows, ...) to (n, T, ...), with `filler` after each sequence's end."""
        shape = (len(self), self.width, *values.shape[1:])
        if len(values) == len(self) * self.width:
            return values.reshape(shape)
        padded = np.full(shape, filler, values.dtype)
        padded[self.owner, self.position] = values
        return padded

    def head(self, steps: int) -> Trajectories:
        """Every sequence, cut off after `steps` steps."""
        lengths = np.minimum(self.lengths, steps)
        terminal = None if self.terminal is None else self.terminal & (self.lengths <= steps)
        width = min(steps, self.width)
        return self._part(self.position < steps, lengths=lengths, terminal=terminal, width=width)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | ArrayLike) -> Trajectories:
        """The sequences that a slice, indices or a boolean mask pick."""
        index = rows if isinstance(rows, slice) else np.atleast_1d(np.asarray(rows))
        lengths = self.lengths[index]
        if not len(lengths):
            raise ValueError(f"That picks none of the {len(self)} sequences.")
        # How far each picked sequence's rows move up. If all move alike, a slice copies nothing.
        shifts = self.first[index] - (lengths.cumsum() - lengths)
        picked: Array | slice = slice(shifts[0], shifts[0] + lengths.sum())
        if np.ptp(shifts):
            picked = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        terminal = None if self.terminal is None else self.terminal[index]
        return self._part(picked, lengths=lengths, terminal=terminal, width=self.width)

    def __repr__(self) -> str:
        kind = "discrete" if self.discrete else "continuous"
        ended = "" if self.terminal is None else f", {self.terminal.sum()} ended"
        return (
            f"Trajectories({len(self)} sequences of up to {self.lengths.max()} steps{ended}, "
            f"observations {self.rows.observations.shape[1:]}, {kind} actions)"
        )

    def _part(
        self, rows: Array | slice, *, lengths: Array, terminal: Array | None, width: int
    ) -> Trajectories:
        """A log of some of `rows`, which need no new check."""
        part = Trajectories.__new__(Trajectories)
        part.rows = LoggedSteps._make(values[rows] for values in self.rows)
        part.lengths = lengths
        part.terminal = terminal
        part.width = width
        part.context = self.context
        return part

    def _checked(self, observations: Array, actions: Array, rewards: Array) -> LoggedSteps:
        """Checked copies of the rows. Images of booleans or bytes are kept as they are."""
        if not (observations.ndim > 2 and observations.dtype in (np.bool_, np.uint8)):
            observations = self._floats("observations", observations, gaps=observations.ndim == 2)
        actions = plain_actions(actions)
        if actions.dtype.kind == "f":
            actions = self._floats("actions", actions)
        return LoggedSteps(observations, actions, self._floats("rewards", rewards))

    def _floats(self, name: str, values: Array, *, gaps: bool = False) -> Array:
        """A copy of the rows of the argument `name` as float64, or float32 for images. They must be
        finite, or with `gaps` also NaN."""
        try:
            floats = values.astype(np.float32 if values.ndim > 2 else np.float64)
        except (TypeError, ValueError) as error:
            message = f"{name} must be numbers; Trajectories.from_frame takes text."
            raise ValueError(message) from error
        bad = np.isinf(floats) if gaps else ~np.isfinite(floats)
        if bad.any():
            row = np.argwhere(bad)[0][0]
            raise ValueError(
                f"{name} hold {'an' if gaps else 'a missing or'} infinite value at sequence "
                f"{self.owner[row]}, step {self.position[row]}. Fill it in, or end the sequence "
                "before it with lengths=."
            )
        return floats
