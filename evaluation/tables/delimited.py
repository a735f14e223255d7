"""Text files, whose delimiter and header are found by the names that are requested."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import NamedTuple

from evaluation.tables.compression import open_text
from evaluation.tables.layout import HEADER_SEARCH_ROWS, PADDING, Grid, NumberedRow, find_header
from evaluation.tables.names import Request, quote
from evaluation.tables.options import ReadOptions


class _Record(NamedTuple):
    cells: list[str]
    delimiter: str
    lines: int  # how many have been read when it ends


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield the lines with their endings, and refuse the first that is not in the encoding."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            try:  # undecoded bytes are lone surrogates, and UTF-16 read as UTF-8 starts with NULs
                (line if number > 2 else line.replace("\0", "\udc00")).encode()
            except UnicodeEncodeError as error:
                near = line[max(error.start - 20, 0) : error.start + 20].strip()
                raise ValueError(
                    f"Line {number} is not {encoding} text, near {quote(near)}. Pass the file's "
                    "--encoding: spreadsheets on Windows save cp1252 or utf-16."
                ) from None
            yield line.lstrip("\ufeff")


def open_delimited(path: Path, request: Request, options: ReadOptions) -> Grid:
    """The file's header and rows, by the delimiter that finds the most requested names."""
    skipped = options.skip_rows or 0
    lines = islice(read_lines(path, options.encoding), skipped, None)
    head = list(islice(lines, HEADER_SEARCH_ROWS))
    if not "".join(head).strip(f"{PADDING}\r\n{options.delimiter or ''}"):
        raise ValueError(f"{quote(path.name)} has no header and no rows.")

    readings = []  # for each delimiter: the header that it gives, and the rows below
    for delimiter in options.delimiter or ",;\t| ":
        if rows := _filled_records(head, delimiter):
            is_known = options.skip_rows is not None
            at = 0 if is_known else find_header([row.cells for row in rows], request)
            readings.append(rows[at:])

    def merit(reading: list[_Record]) -> tuple[int, bool, int]:
        """Between equals, any delimiter beats a space, and then more columns beat fewer."""
        header = reading[0]
        return request.score(header.cells), header.delimiter != " ", len(header.cells)

    header, *below = max(readings, key=merit)
    if len(header.cells) == 1 and not request.score(header.cells):
        raise ValueError(
            f"Line {skipped + header.lines} is the single cell {quote(header.cells[0])}, with none "
            "of the requested names. Pass the file's --delimiter, or --skip-rows for lines above "
            "the header."
        )
    body = head[header.lines :]
    first_line = skipped + header.lines + 1
    records = _records(chain(body, lines), header.delimiter, first_line)
    names = _names(header, below[:20], "".join(body[:1]))
    return Grid(names, records, unit="line", delimiter=header.delimiter, first_line=first_line)


def _filled_records(lines: list[str], delimiter: str) -> list[_Record]:
    """The rows that are not empty, without their cells' padding."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    stripped = ([cell.strip(PADDING) for cell in row] for row in reader)
    return [_Record(cells, delimiter, lines=reader.line_num) for cells in stripped if any(cells)]


def from_line(grid: Grid, path: Path, encoding: str, line: int) -> Grid:
    """A text file's grid, with only the rows that start at that line or later."""
    lines = islice(read_lines(path, encoding), line - 1, None)
    return replace(grid, rows=_records(lines, grid.delimiter, line), first_line=line)


def _names(header: _Record, below: list[_Record], first_line: str) -> list[str]:
    """The header, as wide as its rows where the program that wrote it makes the two differ."""
    names = header.cells
    rows = [row.cells for row in below or [header]]
    # R's write.table starts each row with a name of its own, and has no header for those. Bare
    # decimal commas would also add a cell to each row, so with commas the names must be quoted.
    if (
        all(len(row) == len(names) + 1 for row in rows)
        and any(row[-1] for row in rows)
        and len({row[0] for row in rows}) == len(rows)
        and (header.delimiter != "," or first_line.startswith('"'))
    ):
        return ["", *names]
    # Others end the header, or every line but the header, with a delimiter.
    if any(names[len(rows[0]) :]) or any(rows[0][len(names) :]):
        return names
    return (names + [""] * len(rows[0]))[: len(rows[0])]


def _records(lines: Iterator[str], delimiter: str, start: int) -> Iterator[NumberedRow]:
    """Each row's cells, with the number of the line on which it starts.

    A quote that stays open would swallow rows, and is refused.
    """
    lines, again = tee(lines)
    done = 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    for cells in reader:
        text = list(islice(again, reader.line_num - done))  # the lines that hold this row
        if len(text) > 1:
            try:
                next(csv.reader(text, reader.dialect, strict=True))
            except csv.Error as error:
                raise ValueError(
                    f"Line {start + done} opens a quote that does not close with its cell "
                    f"({error}). Close or remove the quote."
                ) from None
        if delimiter != " " and (f"{delimiter} " in text[0] or text[0][:1] == " " or len(text) > 1):
            cells = _with_leading_spaces(cells, text, delimiter)
        yield start + done, cells
        done = reader.line_num


def _with_leading_spaces(cells: list[str], lines: list[str], delimiter: str) -> list[str]:
    """The cells of these lines with the spaces that the reader skipped in search of a quote."""
    if '"' not in lines[0]:
        return lines[0].rstrip("\r\n").split(delimiter)
    if len(lines) == 1 and lines[0].count(" ") == "".join(cells).count(" "):
        return cells
    as_written = iter(next(csv.reader(lines, delimiter=delimiter)))
    restored = []
    for cell in cells:
        text = next(as_written, "")
        if text.lstrip(" ").startswith('"') and text.lstrip(" ") != cell.lstrip(" "):
            for _ in range(cell.count(delimiter)):  # quoted after a space, and so cut in pieces
                next(as_written, "")
        restored.append(text if text.lstrip(" ") == cell else cell)
    return restored
