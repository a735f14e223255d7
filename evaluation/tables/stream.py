"""A table of any length, a block of rows at a time, with all its columns as they are spelt."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from evaluation.tables import formats
from evaluation.tables.column import GAPS, Column
from evaluation.tables.delimited import open_delimited
from evaluation.tables.folder import _schemas, require_dask
from evaluation.tables.layout import Body, Grid, NumberedRow
from evaluation.tables.names import Request, quote
from evaluation.tables.options import ReadOptions
from evaluation.tables.read import _READERS, checked_frame, readable

BLOCK_CELLS = 500_000  # some tens of megabytes, as Python's strings
OVERLAP = 1_000  # rows that are read again with the next block, to settle how a short one is spelt


@dataclass(frozen=True)
class TextBlock:
    """`rows` holds the text under every name of `header`, and `context` the columns asked for."""

    header: list[str]
    rows: list[list[str]]
    context: pd.DataFrame


def read_blocks(path: Path, kinds: Mapping[str, str], options: ReadOptions) -> Iterator[TextBlock]:
    """`kinds` says of each column asked for whether it is a "number", a "time" or a "category".

    Text, Parquet and Feather files are never held whole. The other formats are.
    """
    request = Request(list(kinds))
    reader = _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix, open_delimited)
    if path.is_dir():
        require_dask("dask")
        schemas, root = _schemas(path), path.resolve()
        files, layout = [str(root / name) for name in schemas], {"partition_base_dir": str(root)}
        keys = ds.dataset(files, partitioning="hive", **layout).schema
        schema = pa.unify_schemas([*schemas.values(), keys], promote_options="permissive")
        folder = ds.dataset(files, schema, partitioning="hive", **layout)
        yield from _typed(folder.to_batches(use_threads=False), kinds, options)
        return
    with readable(path):
        if reader in (formats.read_parquet, formats.read_feather):
            typed = ds.dataset(path, format="parquet" if reader is formats.read_parquet else "ipc")
            yield from _typed(typed.to_batches(use_threads=False), kinds, options)
        elif reader in (open_delimited, formats.open_workbook):
            grid = reader(path, request, options)
            assert isinstance(grid, Grid)
            yield from _spelt(grid, kinds, options)
        else:
            whole = formats.read_json if reader is formats.read_json else formats.read_stata
            names = list(whole(path, Request(prefixes=[""]), options).columns)
            table = pa.table(whole(path, Request(names), options).columns).combine_chunks()
            yield from _typed(iter(table.to_batches()), kinds, options)


def _spelt(grid: Grid, kinds: Mapping[str, str], options: ReadOptions) -> Iterator[TextBlock]:
    request, rows, before = Request(list(kinds)), grid.data_rows(options), list[NumberedRow]()
    request.resolve(grid.header)
    while block := list(islice(rows, BLOCK_CELLS // len(grid.header) + 1)):
        context = _context(grid.body(request, iter(before + block)), kinds, options)
        yield TextBlock(grid.header, [cells for _, cells in block], context.iloc[len(before) :])
        before = block[-OVERLAP:]


def _typed(
    batches: Iterator[pa.RecordBatch], kinds: Mapping[str, str], options: ReadOptions
) -> Iterator[TextBlock]:
    done = 0
    for batch in batches:
        for start in range(0, len(batch), size := BLOCK_CELLS // batch.num_columns + 1):
            table = pa.table(batch.slice(start, size))
            body = formats.table_body(table, Request(list(kinds)))
            context = _context(replace(body, positions=body.positions + done), kinds, options)
            rows = [list(row) for row in zip(*map(_texts, table.columns), strict=True)]
            yield TextBlock(table.column_names, rows, context)
            done += len(table)


def _texts(cells: pa.ChunkedArray) -> list[str]:
    try:
        values = cells.cast(pa.string()).to_pylist()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, records and bytes
        values = cells.to_pylist()
    return ["" if value is None else str(value) for value in values]


def _context(body: Body, kinds: Mapping[str, str], options: ReadOptions) -> pd.DataFrame:
    """Each column as the kind that it had in the log, whatever this block makes it look like."""
    index = pd.RangeIndex(len(body.positions))
    for name, cells in list(body.columns.items()):
        gaps = [*([""] if kinds[name] == "category" else GAPS), *options.missing]
        if Column(name, cells, body.positions, body.unit, 0).among(gaps).all():
            del body.columns[name]
    texts = [name for name, kind in kinds.items() if kind == "category"]
    options = replace(options, categorical=texts, skip_footer=0)
    frame = checked_frame(body, Request(list(body.columns)), options).reindex(index)
    for name, column in frame.items():
        if (column.dtype.kind == "M") != (kinds[name] == "time"):
            expected = "dates" if kinds[name] == "time" else "no dates"
            raise ValueError(
                f"Column {quote(name)} held {expected} in the log, but here it holds "
                f"{quote(str(column.dropna().iloc[0]))}. Write it as the log did."
            )
    return frame.reindex(columns=list(kinds), fill_value=np.nan)
