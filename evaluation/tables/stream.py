"""A table of any length, a block of rows at a time, with all its columns as the file holds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from evaluation.tables.arrow import read_feather, read_parquet
from evaluation.tables.delimited import from_line, open_delimited
from evaluation.tables.layout import Body, Grid, first_filled, table_body
from evaluation.tables.names import Request
from evaluation.tables.options import ReadOptions
from evaluation.tables.pandas_index import batches_with, index_ranges, schema_with
from evaluation.tables.plain import plain_blocks
from evaluation.tables.read import read_body, readable, reader_of
from evaluation.tables.totals import refuse_totals_label
from evaluation.tables.workbook import open_workbook

BLOCK_CELLS = 500_000  # some tens of megabytes, as Python's strings
CELL_CHARACTERS = 10  # in a usual cell


@dataclass(frozen=True)
class TablePart:
    """Some rows of a table.

    Attributes:
        table: All their columns: text from a text file or a sheet, and otherwise of their own type.
        positions: Each row's number in the file, from 1.
        unit: What those numbers count, such as "line".
        semicolons: Whether the file's delimiter is a semicolon.
    """

    table: pa.Table
    positions: np.ndarray
    unit: str
    semicolons: bool = False

    def body(self, names: Sequence[str]) -> Body:
        """The columns that match these names."""
        body = table_body(self.table, Request(names))
        return replace(body, positions=self.positions, unit=self.unit, semicolons=self.semicolons)


def read_blocks(path: Path, request: Request, options: ReadOptions) -> Iterator[TablePart]:
    """Every row of the table whose header has the requested names, rows of empty cells included.

    Text, Parquet and Feather files are never held whole. The other formats are.
    """
    if path.is_dir():
        from evaluation.tables.folder import folder_batches

        yield from _typed_blocks(folder_batches(path))
        return
    with readable(path):
        reader = reader_of(path)
        if reader in (read_parquet, read_feather):
            import pyarrow.dataset as ds

            typed = ds.dataset(path, format="parquet" if reader is read_parquet else "ipc")
            ranges = index_ranges(typed.schema, typed.count_rows())
            typed = typed.replace_schema(schema_with(typed.schema, ranges))
            yield from _typed_blocks(batches_with(typed.to_batches(use_threads=False), ranges))
        elif reader in (open_delimited, open_workbook):
            grid = reader(path, request, options)
            assert isinstance(grid, Grid)
            yield from _text_blocks(path, grid, request, options)
        else:
            names = list(read_body(path, Request(prefixes=[""]), options).columns)
            table = pa.table(read_body(path, Request(names), options).columns).combine_chunks()
            yield from _typed_blocks(iter(table.to_batches()))


def _text_blocks(
    path: Path, grid: Grid, request: Request, options: ReadOptions
) -> Iterator[TablePart]:
    """The blocks of a text file or a sheet."""
    request.resolve(grid.header)
    block = None
    for table, positions in _text_tables(path, grid, options):
        block = TablePart(table, positions, unit=grid.unit, semicolons=grid.delimiter == ";")
        yield block
    if block and options.skip_footer is None:
        last_label = first_filled(column[-1].as_py() for column in block.table.columns)
        refuse_totals_label(replace(block.body(request.names), last_label=last_label))


def _text_tables(
    path: Path, grid: Grid, options: ReadOptions
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Each block with its rows' numbers: by Arrow's parser while they are plain, then in Python."""
    if grid.first_line is not None and not options.skip_footer:
        line, size = grid.first_line, CELL_CHARACTERS * BLOCK_CELLS
        for table in plain_blocks(path, grid, encoding=options.encoding, size=size):
            if table is None:
                grid = from_line(grid, path, options.encoding, line)
                break
            yield table, line + np.arange(len(table))
            line += len(table)
        else:
            return

    rows, width = grid.data_and_empty_rows(options), len(grid.header)
    while True:
        # One flat list, since a list for each row would keep the garbage collector busy.
        positions, cells = list[int](), list[str]()
        for position, row in islice(rows, BLOCK_CELLS // width + 1):
            positions.append(position)
            cells += row
        if not positions:
            return
        columns = [pa.array(cells[at::width], pa.string()) for at in range(width)]
        yield pa.Table.from_arrays(columns, names=grid.header), np.array(positions)


def _typed_blocks(batches: Iterator[pa.RecordBatch]) -> Iterator[TablePart]:
    """The blocks of a file whose columns have types."""
    done = 0
    for batch in batches:
        size = BLOCK_CELLS // batch.num_columns + 1
        for start in range(0, len(batch), size):
            table = pa.table(batch.slice(start, size))
            yield TablePart(table, positions=done + 1 + np.arange(len(table)), unit="row")
            done += len(table)
