"""Checks for the inputs with a value for each row: outcomes, propensities, weights and labels."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterable, Sized
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cme.compute.backend import to_host
from cme.errors import Argument, InputError, Message, Row

ColumnLike = Any
"""A value for each row: a list, an array on any device, or a pandas, Polars, Arrow or Dask one."""
Label = Any
"""The name of a column, an action or a group: any hashable value."""

MAX_ACTIONS = 10_000  # of labels. Each has sums of its own, which must fit in memory
MOST_LISTED = 12  # names in one message; more would bury it
ROUNDING = 1e-9  # a computed probability may pass 1 by this much
LARGEST_SIZE = 1e145  # the squares of 10¹⁸ such numbers still have a finite sum
GAP_WORDS = {"", ".", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "null"}


def is_dask(value: object) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(value)


def to_pandas(values: ColumnLike) -> ColumnLike:
    """Polars and Arrow objects as pandas ones, and device arrays as NumPy ones."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return values
    if isinstance(values, pa.RecordBatch) or hasattr(values, "to_pandas"):
        return values.to_pandas()
    return to_host(values)


def title(values: ColumnLike, role: str) -> Argument:
    """How a message names an input: its role, and its column's name if it has one."""
    name = getattr(values, "name", None)
    return Argument(role, column=None if name in ("", role) or role == "X" else name)


def suggest(name: Label, known: Iterable[Label]) -> str:
    """The end of a message about an unknown name."""
    known = [str(item) for item in known]
    if close := difflib.get_close_matches(str(name), known, n=1):
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(known) > MOST_LISTED else ""
    return f"Choose from {', '.join(map(repr, known[:MOST_LISTED]))}{more}."


def require(**inputs: ColumnLike) -> None:
    """Refuses any of these arguments that was left out."""
    for role, values in inputs.items():
        if values is None:
            raise InputError(Argument(role), " is missing: give its value for each row.")


def index_of(values: ColumnLike) -> pd.Index | None:
    """The index of a pandas column or table. Anything else has none."""
    return values.index if isinstance(values, pd.Series | pd.DataFrame) else None


def check_aligned(n_rows: int, **inputs: ColumnLike) -> None:
    """Every input has `n_rows` rows, and the pandas ones agree on their index."""
    for role, values in inputs.items():
        if values is None:
            continue
        shape = getattr(values, "shape", None)
        if shape == () or isinstance(values, str) or not (shape or isinstance(values, Sized)):
            raise InputError(
                Argument(role), f" must hold one value for each row, not be {values!r}."
            )
        length = shape[0] if shape else len(values)
        if length != n_rows:
            raise InputError(
                title(values, role),
                f" has {length:,} rows, but X has {n_rows:,}. Give one for each row of X.",
            )
    if indexed := [role for role, values in inputs.items() if index_of(values) is not None]:
        check_index(inputs[indexed[0]].index, inputs, owner=indexed[0])


def check_index(index: pd.Index | None, inputs: dict[str, ColumnLike], owner: str = "X") -> None:
    """Refuses a pandas input that is as long as the `owner`'s index, and has another."""
    for role, values in inputs.items():
        own = index_of(values)
        if index is None or own is None or len(own) != len(index) or own.equals(index):
            continue
        raise InputError(
            f"The indexes of {owner} and ",
            title(values, role),
            " disagree, so their rows may not match. Align them with .loc, or pass "
            ".to_numpy() to match by position.",
        )


def one_column(values: ColumnLike, role: str) -> pd.Series:
    """A column, or a table of one column, as a series."""
    frame = pd.DataFrame(to_pandas(values))
    if frame.shape[1] != 1:
        raise InputError(Argument(role), f" must be one column, not {frame.shape[1]}.")
    return frame.iloc[:, 0].rename(getattr(values, "name", None))


def numbers(
    values: ColumnLike, role: str, advice: str | Message = "", gaps: bool = False
) -> np.ndarray:
    """The values as finite floats, in their own shape. With `gaps`, a missing one becomes NaN.

    Anything else is refused, by a message that names its row and ends with the `advice`.
    """
    name = title(values, role)
    values = to_pandas(values)
    if isinstance(values, pd.Series | pd.DataFrame):
        values = values.to_numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError("The rows of ", name, " differ in length. Give each the same.") from None
    if array.dtype.kind in "cmM":
        raise InputError(name, f" holds {array.dtype} values. Convert them to real numbers.")
    converted = array
    if array.dtype.kind not in "biuf":
        flat = pd.to_numeric(pd.Series(array.ravel(), dtype=object), errors="coerce")
        converted = flat.to_numpy(float, na_value=np.nan).reshape(array.shape)
    is_bad = ~np.isfinite(converted)
    if gaps:
        is_bad = is_bad & ~pd.isna(array)
    if is_bad.any():
        raise _not_a_number(name, np.atleast_1d(array), np.atleast_1d(is_bad), advice)
    return converted.astype(float, copy=False)


def _not_a_number(
    name: Argument, cells: np.ndarray, is_bad: np.ndarray, advice: str | Message
) -> InputError:
    """The error for the first of the `cells` that `is_bad` marks."""
    place = tuple(np.argwhere(is_bad)[0])
    cell = cells[place]
    if isinstance(cell, str) and name.name == "y":
        advice = "Code text as numbers, such as y == 'yes'."
    if pd.api.types.is_list_like(cell):
        advice = "Give each number of such a list a column of its own."
    found = f" ({cell}); {is_bad.sum():,} in all." + (" " if advice else "")
    return InputError(name, " is not a finite number in ", Row(int(place[0])), found, advice)


def flags(values: ColumnLike, role: str, advice: str) -> np.ndarray:
    """(n,) booleans, from a column of true and false, or of 1 and 0."""
    array = numbers(one_column(values, role), role, advice)
    is_odd = (array != 0) & (array != 1)
    if is_odd.any():
        raise InputError(Argument(role), f" holds {array[is_odd.argmax()]:g}. {advice}")
    return array == 1


def outcomes(y: ColumnLike, gaps: bool = False) -> tuple[np.ndarray, list[Label]]:
    """A copy of the outcomes as (n, q), and their columns' names. With `gaps`, NaN is allowed."""
    if y is None:
        raise InputError(Argument("y"), " is missing: give the outcome of each row.")
    advice = Message(
        "Fill them in from the source: dropping those rows can bias the answer. If the context and "
        "the action explain which are missing, pass ",
        Argument("missing_outcome", "adjust"),
        ".",
    )
    array = numbers(y, "y", "" if gaps else advice, gaps=gaps).copy()
    if array.ndim not in (1, 2):
        raise InputError(Argument("y"), f" must have shape (n,) or (n, q), not {array.shape}.")
    array = array.reshape(len(array), -1)
    for column in array.T:
        check_size(column, title(y, "y"))
    frame = to_pandas(y)
    return array, list(frame.columns if isinstance(frame, pd.DataFrame) else range(array.shape[1]))


def check_size(values: np.ndarray, name: Argument) -> None:
    """Refuses numbers whose squares overflow or vanish, since their variance would too."""
    size = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
    if size and not 1 / LARGEST_SIZE < size < LARGEST_SIZE:
        problem = f" holds numbers of size {size:.0e}, whose variance cannot be computed."
        raise InputError(name, problem, " Give them in other units.")


def propensities(values: ColumnLike, density: bool) -> np.ndarray:
    """The checked probability (or, for doses, density) of each logged action, (n,)."""
    array = numbers(values, "propensity")
    name = title(values, "propensity")
    if array.size != len(array):
        raise InputError(name, " must be one number a row: that of the action that was logged.")
    array = array.flatten()
    bad = (array <= 0) | (array > (np.inf if density else 1 + ROUNDING))
    if bad.any():
        row = int(bad.argmax())
        percent = array.min() > 0 and array.max() <= 100
        advice = "Give the logging policy's probability of the action that it took."
        raise InputError(
            name,
            f" must be {'positive' if density else 'in (0, 1]'}, but ",
            Row(row),
            f" holds {array[row]:g}. ",
            "These look like percentages: divide them by 100." if percent else advice,
        )
    return array


def sample_weights(values: ColumnLike, n_rows: int) -> np.ndarray:
    """The checked weights, scaled to a mean of 1. Without any, every row has 1."""
    if values is None:
        return np.broadcast_to(1.0, n_rows)
    array = numbers(values, "sample_weight").ravel()
    name = title(values, "sample_weight")
    if array.size != n_rows:
        raise InputError(name, " must be one number a row.")
    if array.min() < 0:
        raise InputError(name, " is negative in ", Row(int(array.argmin())), ". Use 0 or more.")
    if not array.any():
        raise InputError(name, " is 0 in every row. Give some rows weight.")
    return array / array.max() / np.mean(array / array.max())


def label_text(value: Label) -> str:
    """One spelling for a label, so that 1, 1.0 and "1" are the same action."""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value)) if whole else str(value)


def labels(values: ColumnLike, role: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code, and the sorted levels that the codes index. A gap is refused."""
    name = title(values, role)
    values = to_pandas(values)
    if np.ndim(values) == 2 and np.shape(values)[1] == 1:
        values = np.asarray(values)[:, 0]
    if np.ndim(values) != 1:
        raise InputError(name, f" must be one label a row, not have shape {np.shape(values)}.")
    codes, found = pd.factorize(pd.Series(values))
    if (codes < 0).any():
        raise InputError(name, " is missing in ", Row(int(codes.argmin())), ". Give every row one.")
    levels = _plain_levels(np.asarray(found))
    if levels.dtype == object:
        _refuse_gaps_among_numbers(name, codes, levels)
    keys = np.array([label_text(v) for v in levels]) if levels.dtype == object else levels
    if getattr(found, "ordered", False):  # an ordered categorical sorts by its own order
        keys = found.codes
    _, first, rank = np.unique(keys, return_index=True, return_inverse=True)
    return rank[codes], levels[first]


def _plain_levels(levels: np.ndarray) -> np.ndarray:
    """The levels in the type that shows them best. Whole floats become integers. Times lose their
    nanoseconds if those are 0, since NumPy would hand them to Python as integers."""
    if levels.dtype == object:
        levels = np.asarray(pd.Series(levels).infer_objects())
    kind = levels.dtype.kind
    if kind == "f" and np.all((levels == np.round(levels)) & (abs(levels) < 2**63)):
        return levels.astype(np.int64)
    if levels.dtype in ("M8[ns]", "m8[ns]") and not np.any(levels.astype(np.int64) % 1000):
        return levels.astype(f"{kind}8[us]")
    return levels


def _refuse_gaps_among_numbers(name: Argument, codes: np.ndarray, levels: np.ndarray) -> None:
    """Where all the other labels are numbers, a word such as NA is a gap and not a label."""
    gap = np.array([str(level).strip().lower() in GAP_WORDS for level in levels])
    if 0 < gap.sum() < len(gap) and not np.isnan(pd.to_numeric(levels[~gap], "coerce")).any():
        row = int(gap[codes].argmax())
        advice = f" ({levels[codes[row]]!r}, among numbers). Give every row one."
        raise InputError(name, " is missing in ", Row(row), advice)


def one_for_each(
    values: np.ndarray, codes: np.ndarray, names: np.ndarray, *, argument: str, owner: str
) -> np.ndarray:
    """From a value for each row to one for each `owner`, such as a unit, whose rows must agree.

    `codes` gives each row's place among the owners' `names`.
    """
    by_owner = np.empty(len(names), values.dtype)
    by_owner[codes] = values
    differs = by_owner[codes] != values
    if differs.any():
        name = label_text(names[codes[differs.argmax()]])
        problem = f" changes within {owner} {name!r}. Give all its rows the same."
        raise InputError(Argument(argument), problem)
    return by_owner


def combined(values: ColumnLike, role: str) -> ColumnLike:
    """Several columns of labels as one, such as "email=1, sms=0". One column stays as it is."""
    frame = to_pandas(values)
    if np.ndim(frame) != 2 or np.shape(frame)[1] < 2:
        return values
    frame = pd.DataFrame(frame)
    parts = [labels(column, role) for _, column in frame.items()]
    table = np.column_stack([codes for codes, _ in parts])
    found, rows = np.unique(table, axis=0, return_inverse=True)
    chosen = [levels[found[:, j]] for j, (_, levels) in enumerate(parts)]
    names = [combination(frame.columns, row) for row in zip(*chosen, strict=True)]
    arms = pd.Categorical.from_codes(rows.ravel(), names, ordered=True)
    return pd.Series(arms, frame.index) if isinstance(values, pd.DataFrame) else arms


def combination(names: Iterable[Label], levels: Iterable[Label]) -> str:
    """The label of one level from each of several columns, such as "email=1, sms=0"."""
    return ", ".join(f"{name}={label_text(v)}" for name, v in zip(names, levels, strict=False))


def _find_times(wanted: Iterable[Label], levels: np.ndarray) -> np.ndarray:
    """`find_labels` for levels that are dates or durations, in whatever type or spelling."""
    parse = pd.to_datetime if levels.dtype.kind == "M" else pd.to_timedelta
    places = {level: i for i, level in enumerate(pd.Index(levels))}

    def find(label: Label) -> int:
        try:
            return places.get(parse([label])[0], -1)
        except (TypeError, ValueError):
            return -1

    return np.array([find(label) for label in wanted], dtype=int)


def find_labels(wanted: Iterable[Label], levels: np.ndarray) -> np.ndarray:
    """The position of each wanted label among the levels, or −1. A label is found by its text, or
    else by its value, so that "1.0" and True both find 1."""
    if levels.dtype.kind in "mM":
        return _find_times(wanted, levels)
    known = levels.tolist()
    by_text = {label_text(level): i for i, level in enumerate(levels)}
    by_value = {level: i for i, level in enumerate(known) if isinstance(level, Real)}

    def find(label: Label) -> int:
        if isinstance(label, str) and label not in by_text and by_value:
            label = pd.to_numeric(label, errors="coerce")
        return by_text.get(label_text(label), by_value.get(label, -1))

    return np.array([find(label) for label in wanted], dtype=int)
