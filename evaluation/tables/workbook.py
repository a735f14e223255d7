"""Excel and OpenDocument workbooks."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from evaluation.tables.layout import HEADER_SEARCH_ROWS, Grid, cell_text, find_header
from evaluation.tables.names import Request, quote
from evaluation.tables.options import ReadOptions

_PADDED_FORMAT = re.compile(r"00+(\\?[- ]0+)*")
_STYLES = "xl/styles.xml"


def open_workbook(path: Path, request: Request, options: ReadOptions) -> Grid:
    """The one sheet that has the requested columns, as text."""
    grids = {}
    with pd.ExcelFile(path, engine="calamine") as book:
        if options.sheet not in (None, *book.sheet_names):
            known = ", ".join(map(quote, book.sheet_names))
            raise ValueError(f"There is no sheet {options.sheet!r}. --sheet takes: {known}.")
        for name in [options.sheet] if options.sheet else book.sheet_names:
            cells = pd.read_excel(book, name, header=None, dtype=object, na_filter=False).to_numpy()
            if grid := _grid(_with_leading_zeros(cells, path, sheet=name), request, options):
                grids[name] = grid
    if not grids:
        raise ValueError(f"{quote(path.name)} has no header and no rows.")

    scores = {name: request.score(grid.header) for name, grid in grids.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    request.resolve(grids[best[0]].header)  # a missing column is the first thing to say
    if len(best) > 1:
        raise ValueError(
            f"The sheets {', '.join(map(quote, best))} all have the requested columns. "
            "Choose one with --sheet."
        )
    return grids[best[0]]


def _grid(cells: np.ndarray, request: Request, options: ReadOptions) -> Grid | None:
    """A sheet's header and the rows below it, or None if it has no rows."""
    skipped = options.skip_rows or 0
    rows = [[cell_text(cell, options.decimal_mark) for cell in row] for row in cells[skipped:]]
    if not rows:
        return None
    at = find_header(rows[:HEADER_SEARCH_ROWS], request) if options.skip_rows is None else 0
    header = [cell.strip() for cell in rows[at]]
    return Grid(header, rows=enumerate(rows[at + 1 :], start=skipped + at + 2), unit="row")


def _with_leading_zeros(cells: np.ndarray, path: Path, sheet: str) -> np.ndarray:
    """A sheet's `cells`, which start at A1, with a number such as the postcode 02134 as text.

    The cell holds 2134, and only its number format has the zero. Calamine reads no formats.
    """
    if not cells.size or not _has_padded_format(path):
        return cells
    import openpyxl

    cells = cells.copy()
    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        rows = book[sheet].iter_rows(max_row=cells.shape[0], max_col=cells.shape[1])
        for cell in (cell for row in rows for cell in row):
            is_code = type(cell.value) is int and cell.value >= 0
            if is_code and _PADDED_FORMAT.fullmatch(cell.number_format):
                cells[cell.row - 1, cell.column - 1] = _shown(cell.value, cell.number_format)
    return cells


def _has_padded_format(path: Path) -> bool:
    """Spares most workbooks a second, slower reading."""
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as book:
        styles = book.read(_STYLES) if _STYLES in book.namelist() else b""
    return b'formatCode="00' in styles


def _shown(number: int, number_format: str) -> str:
    """Each 0 of the format takes a digit, from the right. The first takes all that are left."""
    template = number_format.replace("\\", "").replace("0", "{}")
    places = template.count("{}")
    digits = str(number).zfill(places)
    first = len(digits) - places + 1
    return template.format(digits[:first], *digits[first:])
