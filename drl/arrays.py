"""The checks of a log that comes as padded arrays. `tables` holds those of a long table."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def as_array(values: ArrayLike) -> np.ndarray:
    """`values` as an array, or an error if they are lists of unequal lengths."""
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(
            "The sequences differ in length. Pad them to one length and pass lengths=, or use "
            "Trajectories.from_frame."
        ) from error


def check_shapes(*, observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
    """Refuse arrays that are not all (sequences, steps, ...) for the same sequences and steps."""
    if rewards.ndim != 2 or not rewards.size:
        raise ValueError(f"rewards must have shape (sequences, steps), not {rewards.shape}.")
    for name, values, most_axes in (("observations", observations, 5), ("actions", actions, 3)):
        if values.shape[:2] != rewards.shape or values.ndim > most_axes or not values.size:
            raise ValueError(
                f"{name} have shape {values.shape} and rewards {rewards.shape}. Give one "
                "observation, action and reward a step, as (sequences, steps, ...); drop a "
                "last observation that no action followed."
            )


def checked_lengths(lengths: ArrayLike | None, *, n_sequences: int, width: int) -> np.ndarray:
    """(n,): the checked lengths, which by default are all `width`."""
    given = np.full(n_sequences, width) if lengths is None else np.asarray(lengths)
    whole = given.shape == (n_sequences,) and given.dtype.kind in "iu"
    if not whole or given.min() < 1 or given.max() > width:
        raise ValueError(
            f"lengths must be {n_sequences} whole numbers from 1 to {width}, one a sequence."
        )
    return given.astype(np.int64)


def checked_terminal(terminal: ArrayLike, mask: np.ndarray) -> np.ndarray:
    """(n,): whether each sequence ended, from a flag for each sequence or for each step."""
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


def plain_actions(actions: np.ndarray) -> np.ndarray:
    """A copy of the (rows, ...) actions as floats, integers, booleans or text, and not objects."""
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
