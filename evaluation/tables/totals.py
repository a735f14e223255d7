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
    values = np.nan_to_num(values)
    column.refuse_rows(_is_running_sum(values), f"is the sum of the cells above it. {fix}")
    column.refuse_rows(
        _is_running_sum(values[::-1])[::-1], f"is the sum of the cells below it. {fix}"
    )


def _is_running_sum(values: np.ndarray) -> np.ndarray:
    """Marks the values that equal the sum of all the earlier ones, and hardly by chance.

    The last must exceed each of at least 5 terms that are not 0. Any other could match by chance
    more easily, so it must exceed 5 times each of at least 15.
    """
    later, earlier = values[1:], values[:-1]
    is_last = np.arange(len(later)) == len(later) - 1
    is_sum = np.isclose(later, np.cumsum(earlier), rtol=1e-4, atol=0)
    is_large = np.abs(later) > np.where(is_last, 1, 5) * np.maximum.accumulate(np.abs(earlier))
    has_many_terms = np.cumsum(earlier != 0) >= np.where(is_last, 5, 15)
    return np.append(False, is_sum & is_large & has_many_terms)
