"""Logged sequences, checked once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from drl.frames import check_columns, check_steps, context_features

Array = NDArray[Any]


class Trajectories:
    """Sequences of observations, actions and rewards.

    Parameters
    ----------
    observations : (n, T), (n, T, d), (n, T, height, width) or (n, T, height, width, channels)
        What was seen before each action. Images stay as booleans or bytes if they come so.
    actions : (n, T) or (n, T, d)
        Integers, booleans and text are discrete; floats are continuous.
    rewards : (n, T)
        The reward that followed each action.
    lengths : (n,), optional
        The steps that each sequence really has. Whatever lies beyond them is ignored.
    columns : optional
        A name for each coordinate of a vector observation.

    Attributes
    ----------
    mask : (n, T)
        Which steps are real.
    """

    def __init__(
        self,
        observations: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        columns: Sequence[str] | None = None,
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
        self.lengths = _lengths(lengths, *r.shape)
        self.mask = np.arange(r.shape[1]) < self.lengths[:, None]
        x = x[..., None] if x.ndim == 2 else x
        a = a[..., 0] if a.ndim == 3 and a.shape[2] == 1 else a
        compact = x.ndim > 3 and x.dtype in (np.bool_, np.uint8)
        self.observations = x if compact else _finite("observations", x, self.mask)
        self.rewards = _finite("rewards", r, self.mask)
        self.actions = _actions(a, self.mask)
        if columns is not None and (len(columns),) != x.shape[2:]:
            raise ValueError(f"{len(columns)} columns cannot name observations of {x.shape[2:]}.")
        self.columns = None if columns is None else [str(name) for name in columns]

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
    ) -> Trajectories:
        """Read a table with one row a step, in any order.

        Sequences come in the sorted order of `episode`. A context column of text or categories
        becomes one indicator a level. `step` holds numbers or dates, and only gives the order.
        """
        context = [context] if isinstance(context, str) else list(context)
        check_columns(frame, context, episode, step, action, outcome)
        frame = frame.reset_index(drop=True).sort_values([episode, step])
        rows = pd.factorize(frame[episode])[0]
        position = frame.groupby(rows).cumcount().to_numpy()
        check_steps(frame, episode, step, position)
        lengths = np.bincount(rows)

        def padded(values: Array) -> Array:
            out = np.zeros((len(lengths), lengths.max(), *values.shape[1:]), values.dtype)
            out[rows, position] = values
            return out

        features = context_features(frame[context])
        return cls(
            padded(features.to_numpy(float)),
            padded(np.array(frame[action].tolist())),
            padded(frame[outcome].to_numpy(float)),
            lengths,
            columns=list(features.columns),
        )

    @property
    def discrete(self) -> bool:
        """Whether the actions are labels rather than amounts."""
        return self.actions.dtype.kind != "f"

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | ArrayLike) -> Trajectories:
        """The sequences that a slice, indices or a boolean mask pick."""
        index = rows if isinstance(rows, slice) else np.atleast_1d(np.asarray(rows))
        parts = self.observations, self.actions, self.rewards, self.lengths
        return Trajectories(*(part[index] for part in parts), columns=self.columns)

    def __repr__(self) -> str:
        kind = "discrete" if self.discrete else "continuous"
        return (
            f"Trajectories({len(self)} sequences of up to {self.lengths.max()} steps, "
            f"observations {self.observations.shape[2:]}, {kind} actions)"
        )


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


def _finite(name: str, values: Array, mask: Array) -> Array:
    """A float64 copy (float32 for images) with zeros for padding."""
    try:
        out = values.astype(np.float32 if values.ndim > 3 else np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers; Trajectories.from_frame takes text.") from error
    out[~mask] = 0
    if not np.isfinite(out).all():
        sequence, step = np.argwhere(~np.isfinite(out))[0][:2]
        raise ValueError(
            f"{name} hold a missing or infinite value at sequence {sequence}, step {step}. Fill "
            "it in, or end the sequence before it with lengths=."
        )
    return out


def _actions(actions: Array, mask: Array) -> Array:
    if actions.dtype.kind == "O":
        if pd.isna(actions[mask]).any():
            raise ValueError("actions hold a missing value. End that sequence with lengths=.")
        filled = actions.copy()
        filled[~mask] = actions[mask][0]
        actions = np.array(filled.tolist())
    if actions.dtype.kind == "f":
        return _finite("actions", actions, mask)
    if actions.ndim != 2 or actions.dtype.kind not in "biuU":
        raise ValueError(
            "Discrete actions must be one integer or text a step. Give each combination a "
            "label, or pass floats for continuous actions."
        )
    return np.where(mask, actions, actions[0, 0])
