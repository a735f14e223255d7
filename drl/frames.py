"""The checks of a table with one row a step."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd


def check_columns(
    frame: pd.DataFrame,
    context: list[str],
    episode: str,
    step: str,
    action: str,
    outcome: str,
    terminal: str | None,
) -> None:
    """Refuse columns that are absent, shared between roles, or of the wrong kind."""
    whole = [episode, step, action, outcome, *([] if terminal is None else [terminal])]
    names = [*whole, *(name for name in context if name != step)]
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            "The table must be a pandas DataFrame. Convert it, with .compute() for Dask or "
            ".to_pandas() for Polars and Arrow."
        )
    if several := [name for name in names if isinstance(name, list)]:
        raise TypeError(f"Only context takes several columns. Combine {several[0]} into one.")
    if not context or frame.empty:
        raise ValueError("The table needs rows, and at least one context column.")
    for name in names:
        if name not in frame.columns:
            raise ValueError(f"There is no column {name!r}. The table has {list(frame.columns)}.")
        if names.count(name) > 1:
            raise ValueError(f"The column {name!r} is named twice. Give each column one role.")
        if frame[name].ndim > 1:
            raise ValueError(f"The table has several columns named {name!r}. Keep one.")
        bad = frame[name].isna() & (name in whole)
        if frame[name].dtype.kind == "f":
            bad |= frame[name].isin([np.inf, -np.inf])
        if bad.any():
            raise ValueError(
                f"The column {name!r} is {'missing or ' * (name in whole)}infinite in {bad.sum()} "
                "rows. Fill them in, or drop those episodes."
            )
        if frame[name].isna().all():
            raise ValueError(f"The context column {name!r} is empty. Leave it out.")
    if not pd.api.types.is_numeric_dtype(frame[outcome]):
        raise ValueError(f"The outcome {outcome!r} must be numeric.")
    ordered = getattr(frame[step].dtype, "ordered", False)
    ordered |= pd.api.types.infer_dtype(frame[step]) in ("date", "datetime", "period", "integer")
    if frame[step].dtype.kind not in "iufmM" and not ordered:
        raise ValueError(
            f"The step {step!r} is text, which has no safe order. Store it as numbers, or have "
            "it read as dates by giving their format."
        )


def check_steps(frame: pd.DataFrame, episode: str, step: str, position: np.ndarray) -> None:
    """Refuse a step that is logged twice, and warn of skipped ones."""
    repeated = frame[frame.duplicated([episode, step])]
    if len(repeated):
        raise ValueError(
            f"Episode {repeated[episode].iloc[0]} has step {repeated[step].iloc[0]} twice "
            f"({len(repeated)} duplicate rows in all). Keep one row a step."
        )
    steps = frame[step]
    if pd.api.types.infer_dtype(steps) in ("date", "datetime"):
        steps = pd.to_datetime(steps, utc=True)
    if steps.dtype.kind in "iufmM":
        strides = steps.diff().to_numpy()[position > 0]
        if len(strides) and strides.max() > 1.5 * strides.min():
            warnings.warn(
                f"The values of {step!r} are unevenly spaced, so rows may be missing. The model "
                "takes neighbouring rows as one step apart.",
                stacklevel=3,
            )


def endings(frame: pd.DataFrame, episode: str, step: str, terminal: str) -> np.ndarray:
    """Whether each episode of a sorted table ended, rather than being cut off."""
    flags = frame[terminal].astype(object)
    if not (valid := flags.isin([0, 1, False, True])).all():
        raise ValueError(
            f"The terminal column {terminal!r} holds {flags[~valid].iloc[0]!r}. It must be 1 or "
            "true on a row after which the episode ended, and 0 or false elsewhere."
        )
    ended, last = flags.to_numpy(bool), ~frame[episode].duplicated(keep="last").to_numpy()
    if len(early := frame[ended & ~last]):
        raise ValueError(
            f"Episode {early[episode].iloc[0]} goes on after step {early[step].iloc[0]}, which "
            f"{terminal!r} marks as its end. Mark only last rows, or drop the rows that follow."
        )
    return ended[last]
