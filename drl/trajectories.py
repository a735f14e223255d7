"""Logged sequences, checked once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from drl.context import ContextColumn, columns_behind, encode
from drl.frames import check_columns, check_steps, endings

Array = NDArray[Any]
_MARKED = 64  # checksums, and coordinates in each: enough to tell how far two logs overlap


class LoggedSteps(NamedTuple):
    """One row a step, episode after episode."""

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
        x, a, r = _array(observations), _array(actions), _array(rewards)
        if r.ndim != 2 or 0 in r.shape:
            raise ValueError(f"rewards must have shape (sequences, steps), not {r.shape}.")
        for name, values, most in (("observations", x, 5), ("actions", a, 3)):
            if values.shape[:2] != r.shape or values.ndim > most or values.size == 0:
                raise ValueError(
                    f"{name} have shape {values.shape} and rewards {r.shape}. Give one "
                    "observation, action and reward a step, as (sequences, steps, ...); drop a "
                    "last observation that no action followed."
                )
        x = x[..., None] if x.ndim == 2 else x
        a = a[..., 0] if a.ndim == 3 and a.shape[2] == 1 else a
        if columns is not None and (len(columns),) != x.shape[2:]:
            raise ValueError(f"{len(columns)} columns cannot name observations of {x.shape[2:]}.")
        self.lengths, self.width = _lengths(lengths, *r.shape), r.shape[1]
        self.context = None if columns is None else columns_behind([str(name) for name in columns])
        self.terminal = None if terminal is None else _terminal(terminal, self.mask)
        whole = self.mask.all()  # then images need no copy
        self._store(*(p.reshape(-1, *p.shape[2:]) if whole else p[self.mask] for p in (x, a, r)))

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
        becomes one indicator a level, and any may have gaps. `step` holds numbers or dates, and
        only gives the order. `terminal` is true on a row after which the episode ended.
        """
        context = [context] if isinstance(context, str) else list(context)
        check_columns(frame, context, episode, step, action, outcome, terminal)
        frame = frame.reset_index(drop=True).sort_values([episode, step])
        self = cls.__new__(cls)
        self.lengths = np.bincount(pd.factorize(frame[episode])[0])
        self.width = int(self.lengths.max())
        check_steps(frame, episode, step, self.position)
        self.terminal = None if terminal is None else endings(frame, episode, step, terminal)
        columns = [ContextColumn.of(frame[name]) for name in context]
        self.context = sorted(columns, key=lambda column: column.kind == "category")
        actions, rewards = np.array(frame[action].tolist()), frame[outcome].to_numpy(float)
        self._store(encode(self.context, frame[context]), actions, rewards)
        return self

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
        """The smallest checksums of the sequences, by which two logs are seen to overlap."""
        rows = self.rows.observations.reshape(len(self.owner), -1)[:, :_MARKED]
        long = np.flatnonzero(self.lengths >= np.median(self.lengths))  # short ones recur by chance
        marks, sums = np.empty((self.lengths.max(), rows.shape[1] + 1)), set()
        for first, length in zip(
            self.first[long].tolist(), self.lengths[long].tolist(), strict=True
        ):
            span = slice(first, first + length)
            marks[:length, :-1], marks[:length, -1] = rows[span], self.rows.rewards[span]
            sums.add(crc32(marks[:length].tobytes() + self.rows.actions[span].tobytes()))
        return sorted(sums)[:_MARKED]

    @cached_property
    def first(self) -> Array:
        """(n,): each sequence's first row."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def owner(self) -> Array:
        """(rows,): each row's sequence."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def position(self) -> Array:
        """(rows,): each row's step, from 0."""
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
        """(rows, ...) to (n, T, ...)."""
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
        return self._part(self.position < steps, lengths, terminal, min(steps, self.width))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | ArrayLike) -> Trajectories:
        """The sequences that a slice, indices or a boolean mask pick."""
        index = rows if isinstance(rows, slice) else np.atleast_1d(np.asarray(rows))
        lengths = self.lengths[index]
        if not len(lengths):
            raise ValueError(f"That picks none of the {len(self)} sequences.")
        shifts = self.first[index] - (lengths.cumsum() - lengths)
        picked: Array | slice = slice(shifts[0], shifts[0] + lengths.sum())
        if np.ptp(shifts):
            picked = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        terminal = None if self.terminal is None else self.terminal[index]
        return self._part(picked, lengths, terminal, self.width)

    def __repr__(self) -> str:
        kind = "discrete" if self.discrete else "continuous"
        ended = "" if self.terminal is None else f", {self.terminal.sum()} ended"
        return (
            f"Trajectories({len(self)} sequences of up to {self.lengths.max()} steps{ended}, "
            f"observations {self.rows.observations.shape[1:]}, {kind} actions)"
        )

    def _part(
        self, rows: Array | slice, lengths: Array, terminal: Array | None, width: int
    ) -> Trajectories:
        part = Trajectories.__new__(Trajectories)
        part.rows = LoggedSteps(*(values[rows] for values in self.rows))
        part.lengths, part.terminal, part.width, part.context = (
            lengths,
            terminal,
            width,
            self.context,
        )
        return part

    def _store(self, x: Array, a: Array, r: Array) -> None:
        if not (x.ndim > 2 and x.dtype in (np.bool_, np.uint8)):
            x = self._numbers("observations", x, gaps=x.ndim == 2)
        a = _labels(a)
        a = self._numbers("actions", a) if a.dtype.kind == "f" else a
        self.rows = LoggedSteps(x, a, self._numbers("rewards", r))

    def _numbers(self, name: str, values: Array, gaps: bool = False) -> Array:
        """A float64 copy (float32 for images)."""
        try:
            out = values.astype(np.float32 if values.ndim > 2 else np.float64)
        except (TypeError, ValueError) as error:
            message = f"{name} must be numbers; Trajectories.from_frame takes text."
            raise ValueError(message) from error
        if (bad := np.isinf(out) if gaps else ~np.isfinite(out)).any():
            row = np.argwhere(bad)[0][0]
            raise ValueError(
                f"{name} hold {'an' if gaps else 'a missing or'} infinite value at sequence "
                f"{self.owner[row]}, step {self.position[row]}. Fill it in, or end the sequence "
                "before it with lengths=."
            )
        return out


def _array(values: ArrayLike) -> Array:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(
            "The sequences differ in length. Pad them to one length and pass lengths=, or use "
            "Trajectories.from_frame."
        ) from error


def _lengths(lengths: ArrayLike | None, n: int, steps: int) -> Array:
    out = np.full(n, steps) if lengths is None else np.asarray(lengths)
    if out.shape != (n,) or out.dtype.kind not in "iu" or out.min() < 1 or out.max() > steps:
        raise ValueError(f"lengths must be {n} whole numbers from 1 to {steps}, one a sequence.")
    return out.astype(np.int64)


def _terminal(terminal: ArrayLike, mask: Array) -> Array:
    flags = np.asarray(terminal)
    given = flags[mask] if flags.shape == mask.shape else flags
    if flags.shape not in (mask.shape, mask.shape[:1]) or not np.isin(given, (0, 1)).all():
        raise ValueError(
            f"terminal must be true or false for each of the {len(mask)} sequences, or for each "
            f"step in the shape {mask.shape}."
        )
    if flags.ndim == 1:
        return flags.astype(bool)
    flags = (flags == 1) & mask
    if len(early := np.argwhere(flags[:, :-1] & mask[:, 1:])):
        raise ValueError(
            f"Sequence {early[0, 0]} goes on after step {early[0, 1]}, which terminal marks as its "
            "end. End it there with lengths=."
        )
    return flags.any(1)


def _labels(actions: Array) -> Array:
    """Labels as a plain array of their own; amounts as they are."""
    if actions.dtype.kind == "O":
        if pd.isna(actions).any():
            raise ValueError("actions hold a missing value. End that sequence with lengths=.")
        actions = np.array(actions.tolist())
    if actions.dtype.kind != "f" and (actions.ndim != 1 or actions.dtype.kind not in "biuU"):
        raise ValueError(
            "Discrete actions must be one integer or text a step. Give each combination a "
            "label, or pass floats for continuous actions."
        )
    return actions.copy()
