"""A look at a table's first rows, to find the columns that no flag names one by one."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from evaluation.tables.column import GAPS, Column
from evaluation.tables.dates import looks_like_dates, spells_coded_days
from evaluation.tables.json_records import read_json
from evaluation.tables.names import Request, fold
from evaluation.tables.options import ReadOptions
from evaluation.tables.read import read_body, reader_of
from evaluation.tables.stream import read_blocks

PREVIEW_ROWS = 1_000
CALENDAR_NAMES = {"date", "day", "week", "month", "quarter", "year", "period", "timestamp"}
"""A column of such a name counts as dates, whatever it holds."""


def first_rows(path: Path, request: Request, options: ReadOptions) -> pa.Table:
    """The top of the table that has the requested names, with all its columns.

    It is empty if they cannot be read. Reading the requested ones then says what is wrong.
    """
    with suppress(ValueError, pa.ArrowException), warnings.catch_warnings(action="ignore"):
        if not path.is_dir() and reader_of(path) is read_json:
            body = read_body(path, Request(prefixes=[""], is_preview=True), options)
            return pa.table(body.columns).slice(0, PREVIEW_ROWS)
        for block in read_blocks(path, request, options):
            return block.table.slice(0, PREVIEW_ROWS)
    return pa.table({})


def date_columns(table: pa.Table, *, but: Sequence[str]) -> list[str]:
    """The names of the columns that hold dates, other than those in `but`."""
    n_alike = Counter(map(fold, table.column_names))
    passed_over = {"", *map(fold, but)}
    return [
        name
        for name, cells in zip(table.column_names, table.columns, strict=True)
        if fold(name) not in passed_over and n_alike[fold(name)] == 1 and _holds_dates(name, cells)
    ]


def _holds_dates(name: str, cells: pa.ChunkedArray) -> bool:
    if pa.types.is_nested(cells.type):
        return False
    column = Column(name, cells, np.arange(len(cells)), unit="row", skipped_footer=0)
    if fold(name) in CALENDAR_NAMES or pa.types.is_timestamp(cells.type):
        return True
    with suppress(ValueError):  # cells that are no text
        is_spelt = column.is_text or pa.types.is_date(cells.type)
        filled = ~column.among(GAPS)
        return (is_spelt and looks_like_dates(column, filled)) or spells_coded_days(column, filled)
    return False
