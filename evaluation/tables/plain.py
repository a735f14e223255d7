"""The rows of a text file by Arrow's parser, for as long as they hold nothing that needs care.

`delimited` reads any line, but in Python, a row at a time. Both give the same cells.
"""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evaluation.tables.column import matches
from evaluation.tables.compression import open_text
from evaluation.tables.layout import PADDING, Body, Grid, first_filled
from evaluation.tables.names import Request

BLOCK_CHARACTERS = 1_000_000


def plain_body(path: Path, grid: Grid, request: Request, *, encoding: str) -> Body | None:
    """The requested columns of a text file, or None unless it has rows and all are plain."""
    if grid.first_line is None:
        return None
    wanted = request.resolve(grid.header)
    blocks = []
    for table in plain_blocks(path, grid, encoding=encoding, size=BLOCK_CHARACTERS):
        if table is None:
            return None
        blocks.append(table.select(list(wanted.values())))
        last_cells = [column[-1].as_py() for column in table.columns]
    if not blocks:
        return None
    whole = pa.concat_tables(blocks)
    return Body(
        columns=dict(zip(wanted, whole.columns, strict=True)),
        headers={name: grid.header[at] for name, at in wanted.items()},
        positions=grid.first_line + np.arange(len(whole)),
        unit=grid.unit,
        last_label=first_filled(last_cells),
        semicolons=grid.delimiter == ";",
    )


def plain_blocks(path: Path, grid: Grid, *, encoding: str, size: int) -> Iterator[pa.Table | None]:
    """The grid's rows, one a line, in blocks of about `size` characters. None stands for a block
    that is not plain."""
    assert grid.first_line is not None
    with open_text(path, encoding) as file:
        for _ in islice(file, grid.first_line - 1):
            pass
        while text := file.read(size) + file.readline():
            yield _parsed(text, grid)


def _parsed(text: str, grid: Grid) -> pa.Table | None:
    """None if the lines have bytes outside the encoding, a quote that does not enclose a cell on
    one line, a row of another width, or a row that is empty or repeats the header."""
    if "\0" in text or "\ufeff" in text or grid.delimiter == " " or not grid.delimiter.isascii():
        return None
    names = [str(place) for place in range(len(grid.header))]
    try:
        if '"' in text and not matches(pa.array([text]), _well_quoted(grid.delimiter))[0]:
            return None
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=grid.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except (UnicodeEncodeError, pa.ArrowInvalid):
        return None

    for cells in [""] * len(names), grid.header:
        alike = table
        for name, cell in zip(names, cells, strict=True):
            alike = alike.filter(pc.equal(pc.utf8_trim(alike[name], PADDING), cell))
        if len(alike):
            return None
    return table.rename_columns(grid.header).combine_chunks()


def _well_quoted(delimiter: str) -> str:
    """A pattern for lines in which each cell has no quote, or is wholly within quotes."""
    mark = re.escape(delimiter)
    cell = rf'(?:[^"\r\n{mark}]*|"(?:[^"\r\n]|"")*")'
    return rf"(?:{cell}(?:{mark}|\r?\n))*{cell}"
