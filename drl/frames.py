"""Tables with one row a step: their checks, and their context as numbers."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd

_MOST_LEVELS = 100


def context_features(context: pd.DataFrame) -> pd.DataFrame:
    """The numeric columns, then an indicator named column=level for each level of the others."""
    dates = context.select_dtypes(["datetime", "datetimetz", "timedelta"]).columns
    if len(dates):
        raise ValueError(f"Turn the context column {dates[0]!r} into a number, such as days.")
    for name, column in context.select_dtypes(exclude=["number", "bool"]).items():
        levels = pd.Series(column.unique(), dtype=object)
        words = levels[pd.to_numeric(levels, errors="coerce").isna()]
        if column.dtype != "category" and len(levels) - len(words) > max(len(words), 2):
            raise ValueError(
                f"The context column {name!r} holds numbers as text"
                + (f", beside {words.iloc[0]!r}" if len(words) else "")
                + ". Convert it with pandas.to_numeric, or with .astype('category')."
            )
        if len(levels) > _MOST_LEVELS:
            raise ValueError(
                f"The context column {name!r} has {len(levels)} different texts. Leave it out if "
                "it is an id, or make it numeric."
            )
    return pd.get_dummies(context, prefix_sep="=")


def context_like(frame: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """New rows as the features that a model was fitted on. Other columns are ignored."""
    frame, found = frame.rename(columns=str), {}
    for name, column in frame.items():
        levels = [c.removeprefix(f"{name}=") for c in columns if c.startswith(f"{name}=")]
        if name in columns:
            found[name] = column.to_numpy(float, na_value=np.nan)
        elif levels:
            if new := set(map(str, column.unique())) - set(levels):
                raise ValueError(
                    f"The column {name!r} holds {min(new)!r}, but the log shows only {levels}."
                )
            found |= {f"{name}={level}": column.map(str).to_numpy() == level for level in levels}
    if missing := [name for name in columns if name not in found]:
        raise ValueError(f"The table lacks the context column behind {missing[0]!r}. Add it.")
    return np.column_stack([found[name] for name in columns]).astype(float)


def check_columns(
    frame: pd.DataFrame, context: list[str], episode: str, step: str, action: str, outcome: str
) -> None:
    names = [episode, step, action, outcome, *(name for name in context if name != step)]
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
        if gaps := int((frame[name].isna() | frame[name].isin([np.inf, -np.inf])).sum()):
            raise ValueError(
                f"The column {name!r} is missing or infinite in {gaps} rows. Fill them in (for "
                "context, carry the last value forward), or drop those episodes."
            )
    if not pd.api.types.is_numeric_dtype(frame[outcome]):
        raise ValueError(f"The outcome {outcome!r} must be numeric.")
    ordered = getattr(frame[step].dtype, "ordered", False)
    ordered |= pd.api.types.infer_dtype(frame[step]) in ("date", "datetime", "period", "integer")
    if frame[step].dtype.kind not in "iufmM" and not ordered:
        raise ValueError(
            f"The step {step!r} is text, which has no safe order. Use numbers or dates: convert it "
            "with pandas.to_datetime."
        )


def check_steps(frame: pd.DataFrame, episode: str, step: str, position: np.ndarray) -> None:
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
