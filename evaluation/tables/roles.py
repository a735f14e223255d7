"""What a column may hold, by the part that it plays: numeric, label or context."""

import warnings
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evaluation.tables import numbers
from evaluation.tables.column import GAPS, Column, matches
from evaluation.tables.dates import read_dates
from evaluation.tables.names import fold, quote
from evaluation.tables.numbers import INFINITE, NUMBER, NUMBER_LIKE, Marks
from evaluation.tables.options import ReadOptions

Values: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray

_TRUE, _FALSE = "(?i)true|yes", "(?i)false|no"
_BIAS = "Fill it in if you can: dropping such rows can bias the answer."
_MANY_DOSES = 20
_FEW_LABELS = 200  # more are ids, which may differ in letter case alone


def read_numeric(column: Column, marks: Marks, options: ReadOptions) -> np.ndarray:
    """Finite numbers, with no gaps."""
    values = numbers.plain_floats(column.cells, marks, options.missing)
    if values is None:
        filled = ~column.among([*GAPS, *options.missing])
        levels = _level_numbers(column, marks, filled)
        levels[matches(column.levels, _TRUE)] = 1
        levels[matches(column.levels, _FALSE)] = 0
        unread = filled & np.isnan(levels)
        numbers.refuse_separators(column, unread)
        column.refuse(
            unread & matches(column.levels, rf"{NUMBER_LIKE}|[-–\p{{Sc}}\pZ]*\p{{Sc}}[-–\pZ]*"),
            "is not a plain number. Give the column one unit and a plain number format, with a "
            "minus sign for negative values.",
        )
        if not np.isfinite(levels[filled]).any():
            column.refuse(unread, "is text, but outcomes, probabilities and doses are numbers.")
        column.refuse(
            unread, "is not a plain number. Mend it: dropping its row can bias the answer."
        )
        values = levels[column.codes]
    values = _blank(values, options.missing)
    column.refuse_rows(np.isnan(values), f"is a missing value. {_BIAS}")
    column.refuse_rows(np.isinf(values), f"is infinite. {_BIAS}")
    return values


def read_labels(column: Column, marks: Marks, as_text: bool) -> Values:
    """Numbers if every cell is one and no id would change, and text otherwise."""
    column.refuse(column.among([""]), f"is empty. {_BIAS}")
    if as_text or matches(column.levels, r"[+-]?0\d+").any():
        return column.categories()
    column.refuse(
        matches(column.levels, r"\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)"),
        "looks like a long id that a spreadsheet rounded, so different ids may have merged. "
        "Export the column as text, or keep it as it is with --categorical.",
    )
    text = numbers.respell(column, marks)
    valid = matches(text, NUMBER)
    if not valid.all():
        like = matches(column.levels, NUMBER_LIKE)
        if like.all():
            numbers.refuse_separators(column, ~valid)
        fractions = like & matches(column.levels, r".*[.,]\d.*")
        if fractions.sum() > _MANY_DOSES and column.mostly(like, np.ones_like(like)):
            column.refuse(~valid, "is not a number, as other cells are. Mend it" + _or_text(column))
        _refuse_variants(column)
        return column.categories()
    text = pc.replace_substring_regex(text, r"^\+|(\d)\.0*$", r"\1")
    text = pc.replace_substring_regex(text, "^-0$", "0")
    if matches(text, r"-?\d+").all():
        try:
            return np.asarray(text.cast(pa.int64()))[column.codes]
        except pa.ArrowInvalid:  # too long for 64 bits
            return column.categories()
    values = numbers.to_floats(text, valid)
    if matches(text, r"-?\d{16,}").any() or np.isinf(values).any():
        return column.categories()
    if not marks.decimal and len(np.unique(values)) < len(text.unique()):
        column.refuse(
            pd.Series(values).duplicated().to_numpy() & ~text.to_pandas().duplicated().to_numpy(),
            "is an earlier cell's number in another spelling. If they are the same, pass the "
            "file's --decimal" + _or_text(column),
        )
    return values[column.codes]


def read_context(column: Column, marks: Marks, options: ReadOptions, as_text: bool) -> Values:
    """Numbers, booleans, dates or categories, each with gaps."""
    if as_text or pa.types.is_dictionary(column.cells.type):
        values: Values = column.categories(column.among(["", *options.missing]))
    elif pa.types.is_timestamp(column.cells.type):
        values = np.array(column.cells).astype("datetime64[us]")
    elif (plain := numbers.plain_floats(column.cells, marks, options.missing)) is not None:
        values = plain
    else:
        values = _infer(column, marks, options)
    if isinstance(values, np.ndarray) and values.dtype == float:
        values = _blank(values, options.missing)
        column.refuse_rows(
            np.isinf(values),
            "is infinite. Mend it, or pass it to --missing to read it as a gap.",
        )
    if pd.isna(values).all():
        raise ValueError(
            f"Column {quote(column.name)} holds no values. Leave it out or, if they are a "
            "workbook's formulas, open and save it so that their results are stored."
        )
    return values


def _refuse_variants(column: Column) -> None:
    """Refuse a label that would pass for an action of its own: a respelling, or a subtotal."""
    if len(column.levels) > _FEW_LABELS:
        return
    spellings = column.levels.to_pylist()
    keys = [fold(text).rstrip(".:") for text in spellings]
    first: dict[str, str] = {}
    for level, (key, text) in enumerate(zip(keys, spellings, strict=True)):
        here = np.arange(len(keys)) == level
        if first.setdefault(key, text) != text:
            column.refuse(
                here, f"is nearly {quote(first[key])}. Use one spelling" + _or_text(column)
            )
        if key.endswith("total") and key.removesuffix("total") in {"sub", *keys}:
            column.refuse(here, "looks like a subtotal. Remove such rows" + _or_text(column))


def _warn_of_twins(column: Column) -> None:
    """Two spellings of a context's level cost some precision, so they get a note, not an error."""
    first: dict[str, str] = {}
    for text in column.levels.to_pylist() if len(column.levels) <= _FEW_LABELS else ():
        if (other := first.setdefault(fold(text).rstrip(".:") or text, text)) != text:
            warnings.warn(
                f"Column {quote(column.name)} holds both {quote(other)} and {quote(text)}, which "
                f"count as different levels. Use one spelling{_or_text(column)}",
                stacklevel=5,
            )
            return


def _infer(column: Column, marks: Marks, options: ReadOptions) -> Values:
    filled = ~column.among([*GAPS, *options.missing])
    true = matches(column.levels, _TRUE)
    if (true | matches(column.levels, _FALSE))[filled].all():
        if filled.all():
            return true[column.codes]
        return pd.arrays.BooleanArray(true[column.codes], ~filled[column.codes])
    dates = read_dates(column, filled, options.date_format)
    if dates is not None:
        return dates[column.codes]
    if not column.mostly(matches(column.levels, NUMBER_LIKE), filled):
        _warn_of_twins(column)
        return column.categories(column.among(["", *options.missing]))
    levels = _level_numbers(column, marks, filled)
    unread = filled & np.isnan(levels)
    numbers.refuse_separators(column, unread)
    column.refuse(
        unread,
        "is not a plain number, in a column of numbers. Mend it, pass it to --missing if it is a "
        "gap" + _or_text(column),
    )
    return levels[column.codes]


def _level_numbers(column: Column, marks: Marks, filled: np.ndarray) -> np.ndarray:
    text = numbers.without_units(numbers.respell(column, marks), filled)
    return numbers.to_floats(text, filled & matches(text, f"{NUMBER}|{INFINITE}"))


def _blank(values: np.ndarray, missing: Sequence[str]) -> np.ndarray:
    """Set codes for a gap, such as -999, to NaN, however the file spells them."""
    codes = pd.to_numeric(list(missing), errors="coerce")
    return np.where(np.isin(values, codes), np.nan, values)


def _or_text(column: Column) -> str:
    return f", or pass --categorical {quote(column.name)} to keep the text."
