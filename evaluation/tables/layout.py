"""Where a table lies among a file's rows: its header, its body and its footer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evaluation.tables.names import Request

HEADER_SEARCH_ROWS = 100
PADDING = " \t\xa0\ufeff"


@dataclass
class Body:
    """The requested columns as the file holds them, and where each row came from."""

    columns: dict[str, pa.ChunkedArray]
    positions: np.ndarray  # each row's number in the file, from 1
    unit: str  # what those numbers count: "line" or "row"
    last_label: str = ""  # the first filled cell of the last row, in any column
    semicolons: bool = False  # the delimiter of countries that write 1.234 for a thousand

    def drop_from(self, position: int) -> None:
        """Drop the rows at this position and after."""
        self.positions = self.positions[self.positions < position]
        self.columns = {name: cells[: len(self.positions)] for name, cells in self.columns.items()}

    def drop_footer(self, rows: int | None) -> None:
        """Drop the last rows."""
        if rows and len(self.positions):
            self.drop_from(self.positions[-rows:][0])


def find_header(rows: Sequence[Sequence[str]], request: Request) -> int:
    """The first row with the most requested names. Between equals, a full row beats a title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    full = max(filled) / 2
    return max(range(len(rows)), key=lambda i: (request.score(rows[i]), filled[i] > full))


def data_rows(block: pa.RecordBatch, header: Sequence[str]) -> np.ndarray:
    """Which rows of text are neither empty nor the header again, as in files that were joined."""
    keep = np.ones(len(block), dtype=bool)
    for unwanted in ([""] * len(header), header):
        same = np.arange(len(block))
        for cells, text in zip(block.columns, unwanted, strict=True):
            equal = pc.equal(pc.utf8_trim(cells.take(same), PADDING), text)
            same = same[np.asarray(equal)]
            if not len(same):
                break
        keep[same] = False
    return keep


def last_label(block: pa.RecordBatch) -> str:
    """The first filled cell of the last row, where a totals row says what it is."""
    cells = (column[-1].as_py().strip() for column in block.columns if len(column))
    return next(filter(None, cells), "")
