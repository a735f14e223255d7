"""What a column may hold, by the part that it plays: numeric, label or context."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cme.data.notation import Notation
from cme.data.times import DATES
from evaluation.tables import numbers
from evaluation.tables.clocks import read_clocks
from evaluation.tables.column import GAPS, Column, Values, matches
from evaluation.tables.dates import read_dates, typed_dates
from evaluation.tables.names import fold, quote
from evaluation.tables.numbers import NUMBER, NUMBER_LIKE, Marks
from evaluation.tables.options import ReadOptions

_TRUE, _FALSE = "(?i)true|yes", "(?i)false|no"
_BAND = r"[<>≤≥]=? ?[\d.,]+|[\d.,]+ ?(\+|[-–] ?[\d.,]+)"  # such as <=20, 20-50 or 65+
_BIAS = "Fill it in if you can, as dropping such rows can bias the answer"
_MANY_DOSES = 20
_FEW_LABELS = 200  # more are ids, which may differ in letter case alone


def read_numbers(
    column: Column, marks: Marks, missing: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's number, with yes as 1, no as 0 and a gap as NaN; and the unreadable levels."""
    values = numbers.plain_floats(column.cells, marks, missing)
    unread = np.zeros(0, bool)
    if values is None:
        filled = ~column.among([*GAPS, *missing])
        levels = numbers.level_numbers(column, marks, filled)
        levels[matches(column.levels, _TRUE)] = 1
        levels[matches(column.levels, _FALSE)] = 0
        values, unread = levels[column.codes], filled & np.isnan(levels)
    return _blank(values, missing), unread


def read_numeric(column: Column, marks: Marks, options: ReadOptions, gaps: bool) -> np.ndarray:
    """Finite numbers or, with `gaps`, also NaN."""
    values, unread = read_numbers(column, marks, options.missing)
    if unread.any():
        problem = "is text, but this column must hold numbers, or yes and no."
        if matches(column.levels, f"{NUMBER_LIKE}|{_TRUE}|{_FALSE}").any():
            problem = (
                "is not a plain number. Give the column one unit, with a minus sign for negative "
                "values. Fix the cell: dropping its row can bias the answer."
            )
        column.refuse(unread, problem)
    column.refuse_rows(np.isnan(values) & (not gaps), f"is a missing value. {_BIAS}.", gap=True)
    column.refuse_rows(np.isinf(values), f"is infinite. {_BIAS}.")
    return values


def read_labels(column: Column, marks: Marks, as_text: bool) -> Values:
    """Numbers if every cell is one and no id would change, and text otherwise. Many different
    fractions are doses, which may have a currency or a percent sign."""
    column.refuse(column.among([""]), f"is empty. {_BIAS}.")
    if as_text or matches(column.levels, r"[+-]?0\d+").any():
        return column.categories()
    column.refuse(
        matches(column.levels, r"\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)"),
        "looks like a long id that a spreadsheet rounded, so different ids may have merged. "
        f"Export the column as text{column.or_text}",
    )
    text = numbers.respell(column, marks)
    if not (valid := matches(text, NUMBER)).all():
        if _are_doses(column) and (doses := read_amounts(column, marks)) is not None:
            return doses
        _check_text_labels(column, marks, valid)
        return column.categories()
    text = pc.replace_substring_regex(text, r"^\+|(\d)\.0*$", r"\1")
    text = pc.replace_substring_regex(text, "^-0$", "0")
    whole = matches(text, r"-?\d+").all()
    try:
        values = np.asarray(text.cast(pa.int64() if whole else pa.float64()))
    except pa.ArrowInvalid:  # too long for 64 bits
        return column.categories()
    if not whole and (matches(text, r"-?\d{16,}").any() or np.isinf(values).any()):
        return column.categories()
    if not marks.decimal:  # 1.1 and 1.10 may be two versions, and not one number
        is_respelt = pd.Series(values).duplicated() & ~text.to_pandas().duplicated()
        problem = "is an earlier cell's number in another spelling. If they are the same, pass"
        column.refuse(is_respelt.to_numpy(), f"{problem} the file's --decimal{column.or_text}")
    return values[column.codes]


def read_amounts(column: Column, marks: Marks) -> np.ndarray | None:
    """Each row's number, if all are finite numbers with one sign or none, such as `$5` or `5%`."""
    if not matches(column.levels, NUMBER_LIKE).all():
        return None
    levels = numbers.level_numbers(column, marks, np.ones(len(column.levels), bool))
    return levels[column.codes] if np.isfinite(levels).all() else None


def _are_doses(column: Column) -> bool:
    """Whether most cells look like numbers, and too many different ones are fractions for ids."""
    like = matches(column.levels, NUMBER_LIKE)
    fractions = like & matches(column.levels, r".*[.,]\d.*")
    return bool(fractions.sum() > _MANY_DOSES and column.mostly(like, np.ones_like(like)))


def _check_text_labels(column: Column, marks: Marks, valid: np.ndarray) -> None:
    """Refuse what would pass for an action of its own: a gap, a respelling or a subtotal."""
    like = matches(column.levels, NUMBER_LIKE)
    none = matches(column.levels, "(?i)none")
    # Among numbers None may well be an arm, unless 0 or "no" is that arm.
    has_zero = matches(column.levels, rf"0|0\.0|{_FALSE}").any()
    gaps = column.among([*GAPS, ".", "?"]) & (has_zero | ~none)
    if (like | matches(column.levels, f"{_TRUE}|{_FALSE}") | gaps).all():
        column.refuse(gaps, f"is a missing value. {_BIAS}{column.or_text}")
        numbers.refuse_other_marks(column, ~valid)
    if _are_doses(column):
        column.refuse(~like, f"is not a number, as other cells are. Fix it{column.or_text}")
        unread = ~np.isfinite(numbers.level_numbers(column, marks, like))
        column.refuse(unread, f"is not a plain number. Give the column one unit{column.or_text}")
    twin, problem = _twins(column)
    column.refuse(twin, problem)
    keys = _keys(column)
    totals = np.isin(keys, [f"{key}total" for key in ("sub", *keys)])
    column.refuse(totals, f"looks like a subtotal. Remove such rows{column.or_text}")
    column.warn(gaps & ~none, f"counts as a level. If it is a gap, fill it in{column.or_text}")


def read_context(column: Column, marks: Marks, options: ReadOptions, as_text: bool) -> Values:
    """Numbers, booleans, dates, clock times, durations or categories, each with gaps."""
    if as_text or pa.types.is_dictionary(column.cells.type):
        values: Values = column.categories(column.among(["", *options.missing]))
    elif (times := read_typed_times(column, options.missing)) is not None:
        values = times
    else:
        plain = numbers.plain_floats(column.cells, marks, options.missing)
        values = _infer(column, marks, options) if plain is None else plain
    if isinstance(values, np.ndarray) and values.dtype == float:
        values = _blank(values, options.missing)
        column.refuse_rows(np.isinf(values), "is infinite. Fix it, or pass it to --missing.")
    if pd.isna(values).all():
        raise ValueError(
            f"Column {quote(column.name)} holds no values. Leave it out or, if they are a "
            "workbook's formulas, open and save it so that their results are stored."
        )
    return values


def read_typed_times(column: Column, missing: Sequence[str]) -> Values | None:
    """Timestamps or durations, whatever unit the file counts them in. Otherwise None."""
    if pa.types.is_duration(column.cells.type):
        return np.array(column.cells).astype("timedelta64[us]")
    if not pa.types.is_timestamp(column.cells.type):
        return None
    return Notation(holds=DATES, missing=tuple(missing)).read(typed_dates(column)).array


def _infer(column: Column, marks: Marks, options: ReadOptions) -> Values:
    """The column as the first of these that its text looks like: booleans, times, numbers."""
    filled = ~column.among([*GAPS, *options.missing])
    true = matches(column.levels, _TRUE)
    if (true | matches(column.levels, _FALSE))[filled].all():
        truths = true[column.codes]
        return truths if filled.all() else pd.arrays.BooleanArray(truths, ~filled[column.codes])
    if dates := read_dates(column, filled, options.date_format):
        return dates.rows(column)
    if (clocks := read_clocks(column, filled)) is not None:
        return clocks[column.codes]
    are_bands = matches(column.levels, _BAND)[filled].all()
    if are_bands or not column.mostly(matches(column.levels, NUMBER_LIKE), filled):
        twin, problem = _twins(column)
        column.warn(twin, problem)  # in a context, they only cost some precision
        return column.categories(column.among(["", *options.missing]))
    levels = numbers.level_numbers(column, marks, filled)
    problem = "is not a plain number, in a column of numbers. Fix it, pass it to --missing"
    column.refuse(filled & np.isnan(levels), f"{problem} if it is a gap{column.or_text}")
    return levels[column.codes]


def _keys(column: Column) -> list[str]:
    """Each level without case, spaces or a final stop. Empty if the levels are many."""
    texts = column.levels.to_pylist() if len(column.levels) <= _FEW_LABELS else []
    return [fold(text).rstrip(".:") or text for text in texts]


def _twins(column: Column) -> tuple[np.ndarray, str]:
    """Marks the first level that only respells an earlier one, and says so."""
    first: dict[str, str] = {}
    for key, level in zip(_keys(column), column.levels, strict=False):
        text = level.as_py()
        other = first.setdefault(key, text)
        if other != text:
            both = f"yet {quote(other)} and {quote(text)} are two levels. Use one spelling"
            return column.among([text]), f"is nearly {quote(other)}, {both}{column.or_text}"
    return np.zeros(0, bool), ""


def _blank(values: np.ndarray, missing: Sequence[str]) -> np.ndarray:
    """Set codes for a gap, such as -999, to NaN, however the file spells them."""
    return np.where(np.isin(values, pd.to_numeric(list(missing), errors="coerce")), np.nan, values)
