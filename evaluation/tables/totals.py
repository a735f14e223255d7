"""Rows of totals, which a spreadsheet's export passes off as data."""

import re

import numpy as np
import pyarrow.compute as pc

from evaluation.tables.column import Column
from evaluation.tables.layout import Body
from evaluation.tables.names import quote
from evaluation.tables.roles import Values

_TOTALS = re.compile(r"(grand |sub-?)?(totals?|sum|average|mean)\s*(:.*|\(.*)?", re.IGNORECASE)


def refuse_totals_label(body: Body) -> None:
    """Refuse a last row that calls itself a total, unless other rows use the word as a level."""
    label = body.last_label
    if _TOTALS.fullmatch(label) and not any(
        pc.any(pc.equal(cells[:-1], label)).as_py() for cells in body.columns.values()
    ):
        raise ValueError(
            f"{body.unit.capitalize()} {body.positions[-1]} starts with {quote(label)}. "
            "Pass --skip-footer 1 if it is a totals row, or --skip-footer 0 if it is data."
        )


def refuse_sums(column: Column, values: Values) -> None:
    """Refuse a row that adds up all those above or below it, whatever it calls itself.

    The first of several subtotals is such a row too.
    """
    if not (isinstance(values, np.ndarray) and values.dtype == float):
        return
    values = np.nan_to_num(values)
    for side, order in ("above", slice(None)), ("below", slice(None, None, -1)):
        column.refuse_rows(
            _sums_so_far(values[order])[order],
            f"is the sum of the cells {side} it. Remove totals and subtotals or, if it is data, "
            "pass --skip-footer 0.",
        )


def _sums_so_far(values: np.ndarray) -> np.ndarray:
    """Which values equal the sum of all before them, beyond what chance would do."""
    size, found = np.abs(values), np.zeros(len(values), dtype=bool)
    largest = np.maximum.accumulate(size)
    for row in 1 + np.flatnonzero(size[1:] > largest[:-1])[:1000]:
        # Any row could match by chance, so all but the last need more evidence.
        terms, factor = (5, 1) if row == len(values) - 1 else (15, 5)
        if size[row] > factor * largest[row - 1]:
            before = values[:row]
            equal = np.isclose(values[row], before.sum(), rtol=1e-4, atol=0)
            found[row] = equal and np.count_nonzero(before) >= terms
    return found
