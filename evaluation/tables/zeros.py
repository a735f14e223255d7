"""Whole numbers that a workbook shows with leading zeros, such as the postcode 02134.

The cell holds 2134, and only its number format has the zero. Calamine reads no formats.
"""

import re
import zipfile
from pathlib import Path

import numpy as np

_PADDED_FORMAT = re.compile(r"00+(\\?[- ]0+)*")
_STYLES = "xl/styles.xml"


def with_leading_zeros(cells: np.ndarray, path: Path, sheet: str) -> np.ndarray:
    """A sheet's `cells`, which start at A1, with each such number as the text that is shown."""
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
