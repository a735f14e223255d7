"""Rows of totals, which a spreadsheet's export passes off as data."""

import re

import numpy as np
import pyarrow.compute as pc

from evaluation.tables.column import Column
from evaluation.tables.layout import Body
from evaluation.tables.names import quote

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


def refuse_sums(column: Column, values: np.ndarray) -> None:
    """Refuse a row that adds up all those above or below it, as the first subtotal also does."""
    fix = "Remove totals and subtotals or, if it is data, pass --skip-footer 0."
    for side, step in ("above", 1), ("below", -1):
        ordered = np.nan_to_num(values)[::step]
        # Any row could match by chance, so all but the last need more terms and a larger jump.
        last, size = np.arange(1, len(values)) == len(values) - 1, np.abs(ordered)
        sums = size[1:] > np.where(last, 1, 5) * np.maximum.accumulate(size)[:-1]
        sums &= np.cumsum(size > 0)[:-1] >= np.where(last, 5, 15)
        sums &= np.isclose(ordered[1:], np.cumsum(ordered)[:-1], rtol=1e-4, atol=0)
        column.refuse_rows(np.r_[False, sums][::step], f"is the sum of the cells {side} it. {fix}")
