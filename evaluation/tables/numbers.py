"""Numbers as people write them, read only where the reading is certain."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evaluation.tables.column import GAPS, Column, matches
from evaluation.tables.options import OTHER_MARK, ReadOptions

NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
# What a person would call a number, whether or not it can be read: (1 200,50 €), <5, 70 kg.
NUMBER_LIKE = (
    rf"{NUMBER}|[-+−–(<>='~\p{{Sc}}\pZ]*([A-Z]{{3}}\pZ|[A-Z]{{1,2}}\$)?[.,]?\d[\d.,'’\pZ]*"
    r"([eE][+-]?\d+)?((\pZ|[.,]\d+)[a-zA-Zµ°]+)?[-%)*\p{Sc}\pZ]*"
)
_SIGNS = r"[-+%\p{Sc}\pZ]*"
_GROUPS = {",": ",", ".": r"\.", " ": r"\pZ", "'": "['’]"}
# Numbers whose digits a mark groups, as in 1,234,567.8 or India's 12,34,567.8.
_GROUPED = {
    mark: rf"{_SIGNS}[1-9]\d{{0,2}}({g}\d{{2,3}})*{g}\d{{3}}"
    rf"([{OTHER_MARK.get(mark, '.,')}]\d+)?{_SIGNS}"
    for mark, g in _GROUPS.items()
}
# Numbers such as 1,234, whose mark may be decimal or may set off thousands.
_EITHER = {mark: rf"{_SIGNS}[1-9]\d{{0,2}}[{mark}]\d{{3}}{_SIGNS}" for mark in ".,"}
_AMOUNT = r"\d[\d.,'’\pZ]*"
_ACCOUNTING = {
    r"(\p{Sc})\pZ*-|-\pZ*(\p{Sc})": r"\1\20",
    rf"\((\p{{Sc}}\pZ*{_AMOUNT}|{_AMOUNT}\p{{Sc}})\)": r"-\1",
    rf"(\p{{Sc}})\pZ*\(({_AMOUNT})\)": r"-\1\2",
}
SAMPLE_ROWS = 1_000


@dataclass(frozen=True)
class Marks:
    """What is known of the way a file writes numbers."""

    decimal: str | None = None  # declared by the user, or settled
    thousands: str | None = None
    proven: frozenset[str] = frozenset()  # the decimal marks that some cell proves
    semicolons: bool = False

    @classmethod
    def of(cls, columns: Iterable[pa.ChunkedArray], options: ReadOptions, semicolons: bool) -> Self:
        """What the options and the first rows say."""
        heads = [cells[:SAMPLE_ROWS].drop_null() for cells in columns if cells.type == pa.string()]
        proven = frozenset(mark for mark in ".," if any(_proves(head, mark) for head in heads))
        return cls(options.decimal_mark, options.thousands, proven, semicolons)


def plain_floats(cells: pa.ChunkedArray, marks: Marks, missing: Sequence[str]) -> np.ndarray | None:
    """The whole column in one cast, or None if its spellings need a closer look."""
    if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
        return np.array(cells, dtype=float)
    if cells.type != pa.string():
        return None
    cells = pc.if_else(pc.is_in(cells, pa.array([*GAPS, *missing])), None, cells)
    head = cells[:SAMPLE_ROWS].drop_null()
    decimal = marks.decimal or next((mark for mark in ",." if _proves(head, mark)), None)
    try:
        return np.array(_with_point(cells, decimal).cast(pa.float64())) if decimal else None
    except pa.ArrowInvalid:
        return None


def settled_marks(column: Column, marks: Marks, usual: Marks) -> Marks | None:
    """The marks that a column of text is read with, or None if no cell has a point or a comma.

    The `usual` marks hold where neither the options nor any of the file's cells say otherwise.
    """
    if marks.decimal:
        return marks
    if not matches(column.levels, r".*[.,]\d.*").any():
        return None
    text, shown = _ungrouped(column, marks)
    decimal = shown.decimal or _proven_decimal(text)
    if not decimal and usual.decimal and marks.proven <= {usual.decimal}:
        decimal = usual.decimal
    decimal = decimal or _likely_decimal(column, text, marks)
    thousands = shown.thousands or (usual.thousands if decimal == usual.decimal else None)
    return Marks(decimal=decimal, thousands=thousands)


def respell(column: Column, marks: Marks) -> pa.Array:
    """The column's levels with each number in the form of `NUMBER`."""
    text, shown = _ungrouped(column, marks)
    decimal = shown.decimal or _proven_decimal(text) or _likely_decimal(column, text, marks)
    return _with_point(text, decimal)


def _without_accounting(levels: pa.Array) -> pa.Array:
    """The levels with `$ -` as `$0`, and with `($5)` and `$ (5)` as `-$5`."""
    for pattern, plain in _ACCOUNTING.items():
        levels = pc.replace_substring_regex(levels, f"^{pattern}$", plain)
    return levels


def _ungrouped(column: Column, marks: Marks) -> tuple[pa.Array, Marks]:
    """The levels without the marks between groups of digits, and `marks` with what those imply."""
    text = pc.replace_substring(_without_accounting(column.levels), "−", "-")
    for mark, pattern in _GROUPS.items():
        grouped = matches(text, _GROUPED[mark]) & (mark != marks.decimal)
        # 2,641.91 and 1,234,567 have one reading, and settle that of a 1,234 beside them.
        if mark == marks.thousands or (grouped & ~matches(text, _EITHER.get(mark, ""))).any():
            text = pc.if_else(grouped, pc.replace_substring_regex(text, pattern, ""), text)
            if mark in OTHER_MARK:
                marks = replace(marks, decimal=OTHER_MARK[mark], thousands=mark)
    return text, marks


def level_numbers(column: Column, marks: Marks, filled: np.ndarray) -> np.ndarray:
    """Each level's number, or NaN. One currency sign is dropped, and percentages are read.

    As accountants write them, `$ -` is 0 and `($5)` is −5. Without the sign, a dash may be a gap,
    and brackets a footnote.
    """
    text = respell(column, marks)
    signs = pc.extract_regex(text, r"(?P<sign>\p{Sc})").drop_null().field("sign").unique()
    if len(signs) == 1:
        text = pc.replace_substring_regex(text, r"^(-?)\p{Sc}\pZ*|\pZ*\p{Sc}$", r"\1")
    elif matches(text, ".*%")[filled].all():
        text = pc.replace_substring_regex(text, r"\pZ*%$", "e-2")
    valid = filled & matches(text, f"{NUMBER}|(?i)[+-]?inf(inity)?")
    refuse_other_marks(column, filled & ~valid)
    return np.array(pc.utf8_ltrim(pc.if_else(valid, text, None), "+").cast(pa.float64()))


def refuse_other_marks(column: Column, unread: np.ndarray) -> None:
    """Refuse an `unread` level that would be a number with the other decimal mark."""
    if not unread.any():
        return
    for mark in ".,":
        column.refuse(
            unread & matches(column.levels, rf"[+-]?\d*[{mark}]\d+"),
            f"has another decimal mark than the column is read with. Pass --thousands {mark!r} if "
            "it groups digits. If not, use one mark throughout, and name it with --decimal.",
        )


def _with_point(text: pa.Array, decimal: str) -> pa.Array:
    """Beside decimal commas, a point is no part of a number."""
    if decimal == ".":
        return text
    return pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")


def _proves(text: pa.Array, mark: str) -> bool:
    """Whether in some cell, such as 0,5, this mark can only be the decimal one."""
    fraction = matches(text, rf"{_SIGNS}\d*[{mark}]\d+([eE][+-]?\d+)?{_SIGNS}")
    return bool(fraction.any() and (fraction & ~matches(text, _EITHER[mark])).any())


def _proven_decimal(text: pa.Array) -> str | None:
    return next((mark for mark in ".," if _proves(text, mark)), None)


def _likely_decimal(column: Column, text: pa.Array, marks: Marks) -> str:
    """The decimal mark of a column that proves none, by the rest of the file. Doubt is refused."""
    commas, points = matches(text, _EITHER[","]), matches(text, _EITHER["."])
    small = matches(text, r"-?[1-9]\d{0,2}").any()
    # Another column's 1,2 may be a list, so it takes semicolons as well, and no 975 beside 1,334.
    if marks.proven == {","} and marks.semicolons and not (points.any() or small):
        return ","
    # No program writes 950 beside 1.200 unless the point sets off thousands.
    uneven = small and (points & matches(text, ".*0")).any()
    doubt = uneven or "," in marks.proven or (marks.semicolons and not marks.proven)
    if column.mostly(matches(text, NUMBER_LIKE), ~column.among(GAPS)):
        for mark, unclear in ((",", commas), (".", points & doubt)):
            fix = f"Pass --decimal {mark!r} or --thousands {mark!r}."
            column.refuse(unclear, f"can be read in two ways. {fix}")
    return "."
