"""Numbers as people write them, read only where the reading is certain."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evaluation.tables.column import GAPS, Column, matches
from evaluation.tables.options import ReadOptions

NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
INFINITE = r"(?i)[+-]?inf(inity)?"
# What a person would call a number, whether or not it can be read: (1 200,50 €), <5, 70 kg.
NUMBER_LIKE = (
    rf"{NUMBER}|[-+−–(<>='~\p{{Sc}}\pZ]*([A-Z]{{3}}\pZ|[A-Z]{{1,2}}\$)?[.,]?\d[\d.,'’\pZ]*"
    r"([eE][+-]?\d+)?((\pZ|[.,]\d+)[a-zA-Zµ°]+)?[-%)*\p{Sc}\pZ]*"
)
_SIGNS = r"[-+%\p{Sc}\pZ]*"
_GROUPS = {",": ",", ".": r"\.", " ": r"\pZ", "'": "['’]"}
_SAMPLE_ROWS = 1_000


@dataclass(frozen=True)
class Marks:
    """What is known of the way a file writes numbers."""

    decimal: str | None = None  # declared by the user
    thousands: str | None = None
    proven: frozenset[str] = frozenset()  # the decimal marks that some cell proves
    semicolons: bool = False


def declared_decimal(options: ReadOptions) -> str | None:
    """The decimal mark that the options state or imply."""
    return options.decimal or {".": ",", ",": "."}.get(options.thousands or "")


def find_marks(columns: Iterable[pa.ChunkedArray], options: ReadOptions, semicolons: bool) -> Marks:
    """Gather what the options and the first rows say."""
    heads = [cells[:_SAMPLE_ROWS].drop_null() for cells in columns if cells.type == pa.string()]
    proven = {mark for mark in ".," if any(_proves(head, mark) for head in heads)}
    return Marks(declared_decimal(options), options.thousands, frozenset(proven), semicolons)


def plain_floats(cells: pa.ChunkedArray, marks: Marks, missing: Sequence[str]) -> np.ndarray | None:
    """The whole column in one cast, or None if its spellings need a closer look."""
    if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
        return np.array(cells, dtype=float)
    if cells.type != pa.string():
        return None
    cells = pc.if_else(pc.is_in(cells, pa.array([*GAPS, *missing])), None, cells)
    head = cells[:_SAMPLE_ROWS].drop_null()
    if marks.decimal == "," or (not marks.decimal and _proves(head, ",")):
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    elif not marks.decimal and not _proves(head, "."):
        return None
    try:
        return np.array(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def respell(column: Column, marks: Marks) -> pa.Array:
    """The column's levels with each number in the form of `NUMBER`."""
    text = pc.replace_substring(column.levels, "−", "-")
    if marks.thousands:
        group = _GROUPS[marks.thousands]
        grouped = matches(text, _grouped(marks.thousands))
        text = pc.if_else(grouped, pc.replace_substring_regex(text, group, ""), text)
    if (marks.decimal or _decimal(column, text, marks)) == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
    return text


def without_units(text: pa.Array, filled: np.ndarray) -> pa.Array:
    """Remove a currency sign if there is only one, and read percentages if all cells are."""
    signs = pc.extract_regex(text, r"(?P<sign>\p{Sc})").drop_null().field("sign").unique()
    if len(signs) == 1:
        return pc.replace_substring_regex(text, r"^(-?)\p{Sc}\pZ*|\pZ*\p{Sc}$", r"\1")
    if matches(text, ".*%")[filled].all():
        return pc.replace_substring_regex(text, r"\pZ*%$", "e-2")
    return text


def to_floats(text: pa.Array, valid: np.ndarray) -> np.ndarray:
    """The valid texts as numbers, and NaN for the rest."""
    unsigned = pc.utf8_ltrim(pc.if_else(valid, text, None), "+")
    return np.array(unsigned.cast(pa.float64()))


def refuse_separators(column: Column, unread: np.ndarray) -> None:
    """Raise if an unread level only needs --thousands or --decimal."""
    if not unread.any():
        return
    for mark in _GROUPS:
        column.refuse(
            unread & matches(column.levels, _grouped(mark)),
            f"seems to group its digits. If so, pass --thousands {mark!r}.",
        )
    column.refuse(
        unread & matches(column.levels, r"[+-]?\d*[.,]\d+"),
        "has another decimal mark than the column is read with. "
        "Use one mark throughout, and name it with --decimal.",
    )


def _grouped(mark: str) -> str:
    """Numbers whose digits this mark groups, as in 1,234,567.8 or India's 12,34,567.8."""
    group, decimal = _GROUPS[mark], ".,".replace(mark, "")
    digits = rf"[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}([{decimal}]\d+)?"
    return f"{_SIGNS}{digits}{_SIGNS}"


def _either(mark: str) -> str:
    """Numbers such as 1,234, whose mark may be decimal or may set off thousands."""
    return rf"{_SIGNS}[1-9]\d{{0,2}}[{mark}]\d{{3}}{_SIGNS}"


def _proves(text: pa.Array, mark: str) -> bool:
    fraction = matches(text, rf"{_SIGNS}\d*[{mark}]\d+([eE][+-]?\d+)?{_SIGNS}")
    return bool(fraction.any() and (fraction & ~matches(text, _either(mark))).any())


def _decimal(column: Column, text: pa.Array, marks: Marks) -> str:
    """The decimal mark that the column proves, or failing that, the file."""
    for mark in ".,":
        if _proves(text, mark):
            return mark
    if matches(text, r".*(,\d{3}[.,]|\.\d{3}[.,])\d.*").any():
        return "," if matches(text, r".*\.\d{3}[.,]\d.*").any() else "."
    commas, points = matches(text, _either(",")), matches(text, _either("."))
    small = matches(text, r"-?[1-9]\d{0,2}").any()
    # Another column's 1,2 may be a list, so it takes semicolons as well, and no 975 beside 1,334.
    if marks.proven == {","} and marks.semicolons and not (points.any() or small):
        return ","
    # No program writes 950 beside 1.200 unless the point sets off thousands.
    uneven = small and (points & matches(text, ".*0")).any()
    doubt = uneven or "," in marks.proven or (marks.semicolons and not marks.proven)
    if column.mostly(matches(text, NUMBER_LIKE), ~column.among(GAPS)):
        for mark, unclear in ((",", commas), (".", points & doubt)):
            column.refuse(
                unclear,
                f"can be read in two ways. Pass --decimal {mark!r} or --thousands {mark!r}.",
            )
    return "."
