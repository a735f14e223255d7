"""Where a table lies among a file's rows: its header, its body and its footer."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, tee
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from evaluation.tables.column import Column
from evaluation.tables.names import Request, quote
from evaluation.tables.options import ReadOptions

HEADER_SEARCH_ROWS = 100
BLOCK_ROWS = 2_000  # held as Python's strings, before they become Arrow's
END_OF_FILE = "\x1a"  # DOS ends a file with Ctrl-Z
PADDING = f" \t\xa0\ufeff{END_OF_FILE}"

NumberedRow: TypeAlias = tuple[int, list[str]]


@dataclass
class Body:
    """The requested columns as the file holds them, and where each row came from."""

    columns: dict[str, pa.ChunkedArray]
    headers: dict[str, str]  # the file's own spelling of each name
    positions: np.ndarray  # each row's number in the file, from 1
    unit: str  # what those numbers count, such as "line"
    last_label: str = ""  # the first filled cell of the last row, in any column
    semicolons: bool = False  # the delimiter of countries that write 1.234 for a thousand

    def column(self, name: str) -> Column:
        return Column(name, self.columns[name], self.positions, self.unit, skipped_footer=0)


def table_body(table: pa.Table, request: Request, header: list[str] | None = None) -> Body:
    """The requested columns of an Arrow table.

    `header` has all the file's names, where the table has only those that may be needed.
    """
    header = header or table.column_names
    headers = {name: header[at] for name, at in request.resolve(header).items()}
    columns = {name: table[own] for name, own in headers.items()}
    return Body(columns, headers, positions=1 + np.arange(len(table)), unit="row")


def cell_text(cell: object, decimal: str | None = None) -> str:
    """A typed cell as text. Numbers take the decimal mark that the file's text is read with."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return str(cell).replace(".", decimal or ".") if isinstance(cell, float) else str(cell)


def first_filled(cells: Iterable[str]) -> str:
    """The first cell of a row that is not blank, without its padding."""
    return next(filter(None, map(str.strip, cells)), "")


def find_header(rows: Sequence[Sequence[str]], request: Request) -> int:
    """The first row with the most requested names. Between equals, a full row beats a title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    full = max(filled) / 2
    return max(range(len(rows)), key=lambda i: (request.score(rows[i]), filled[i] > full))


@dataclass
class Grid:
    """A header and the rows of text below it, from a text file or a sheet. It is read once.

    A text file's rows start at `first_line`.
    """

    header: list[str]
    rows: Iterator[NumberedRow]
    unit: str
    delimiter: str = ""
    first_line: int | None = None

    def _is_data(self, row: NumberedRow) -> bool:
        """Whether a row is neither empty nor the header again, as in files that were joined."""
        if row[1] and row[1][0].strip(PADDING) not in ("", self.header[0]):
            return True
        cells = [cell.strip(PADDING) for cell in row[1]]
        return any(cells) and cells != self.header

    def data_rows(self, options: ReadOptions) -> Iterator[NumberedRow]:
        """The rows above the footer. One of another width than the header is refused."""
        width = len(self.header)
        rows, ahead = tee(filter(self._is_data, self.rows))
        # `ahead` leads by the footer's length, so it runs out where the footer starts.
        for count, _ in enumerate(islice(ahead, options.skip_footer, None)):
            line, cells = next(rows)
            if len(cells) != width:
                rest = [len(other) for _, other in islice(rows, HEADER_SEARCH_ROWS)]
                fix = "Fix the line: a cell that holds the delimiter needs quotes."
                if count and width not in rest:
                    fix = f"If it starts a footer, pass --skip-footer {len(rest) + 1}."
                raise ValueError(
                    f"Line {line} has {len(cells)} cell(s) and the header has {width}: "
                    f"{quote(self.delimiter.join(cells))}. {fix}"
                )
            yield line, cells

    def data_and_empty_rows(self, options: ReadOptions) -> Iterator[NumberedRow]:
        """The `data_rows`, and in their places the rows that have all their cells, but empty.

        A blank line is such a row only in a table of one column, and only above its last row.
        """
        width = len(self.header)
        empty = deque[NumberedRow]()

        def filled_rows() -> Iterator[NumberedRow]:
            for row in self.rows:
                if any(row[1]) and "".join(row[1]).strip(PADDING):
                    yield row
                elif max(len(row[1]), 1) == width:
                    empty.append(row)

        for row in replace(self, rows=filled_rows()).data_rows(options):
            while empty and empty[0][0] < row[0]:
                line, cells = empty.popleft()
                yield line, cells or [""]
            yield row
        if not options.skip_footer:
            yield from (row for row in empty if row[1] and row[1] != [END_OF_FILE])

    def body(self, request: Request, rows: Iterator[NumberedRow]) -> Body:
        """The requested columns of these rows."""
        wanted = request.resolve(self.header)
        last_label = ""
        chunks: dict[str, list[pa.Array]] = {name: [] for name in wanted}
        positions = [np.zeros(0, int)]
        while block := list(islice(rows, BLOCK_ROWS)):
            for name, at in wanted.items():
                chunks[name].append(pa.array([cells[at] for _, cells in block], pa.string()))
            positions.append(np.array([number for number, _ in block]))
            _, last_cells = block[-1]
            last_label = first_filled(last_cells)
        columns = {name: pa.chunked_array(parts, pa.string()) for name, parts in chunks.items()}
        return Body(
            columns=columns,
            headers={name: self.header[at] for name, at in wanted.items()},
            positions=np.concatenate(positions),
            unit=self.unit,
            last_label=last_label,
            semicolons=self.delimiter == ";",
        )
