"""Files whose cells carry a type: workbooks, JSON Lines and Parquet."""

import json
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from evaluation.tables.layout import HEADER_SEARCH_ROWS, Body, data_rows, find_header, last_label
from evaluation.tables.names import Request, quote
from evaluation.tables.numbers import declared_decimal
from evaluation.tables.options import ReadOptions
from evaluation.tables.text import read_lines

_JSON_BLOCK_LINES = 5_000


def read_parquet(path: Path, request: Request, options: ReadOptions) -> Body:
    """Read the requested columns, with their types."""
    with pq.ParquetFile(path) as file:
        header = file.schema_arrow.names
        columns = {
            name: file.read([header[position]], use_threads=False).column(header[position])
            for name, position in request.resolve(header).items()
        }
        body = Body(columns, 1 + np.arange(file.metadata.num_rows), "row")
    body.drop_footer(options.skip_footer)
    return body


def read_workbook(path: Path, request: Request, options: ReadOptions) -> Body:
    """Read, as text, the one sheet that has the requested columns."""
    decimal = declared_decimal(options) or "."
    with pd.ExcelFile(path, engine="calamine") as book:
        if options.sheet not in (None, *book.sheet_names):
            raise ValueError(
                f"There is no sheet {options.sheet!r}. Pass --sheet with one of: "
                f"{', '.join(map(quote, book.sheet_names))}."
            )
        sheets = {
            name: pd.read_excel(book, name, header=None, dtype=object, na_filter=False).to_numpy()
            for name in ([options.sheet] if options.sheet else book.sheet_names)
        }
    headers = {}
    for name, grid in sheets.items():
        top = options.skip_rows or 0
        head = grid[top : top + (HEADER_SEARCH_ROWS if options.skip_rows is None else 1)]
        rows = [[_spell(cell, decimal).strip() for cell in row] for row in head]
        if rows:
            index = find_header(rows, request)
            headers[name] = rows[index], top + index + 1
    if not headers:
        raise ValueError(f"{quote(path.name)} has no header and no rows.")
    scores = {name: request.score(header) for name, (header, _) in headers.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    header, start = headers[best[0]]
    wanted = request.resolve(header)
    if len(best) > 1:
        raise ValueError(
            f"The sheets {', '.join(map(quote, best))} all have the requested columns. "
            "Choose one with --sheet."
        )
    block = pa.record_batch(
        [
            pa.array([_spell(cell, decimal) for cell in column], pa.string())
            for column in sheets[best[0]][start:].T
        ],
        names=header,
    )
    keep = data_rows(block, header)
    block = block.filter(keep)
    columns = {name: pa.chunked_array([block.column(at)]) for name, at in wanted.items()}
    body = Body(columns, start + 1 + np.flatnonzero(keep), "row", last_label(block))
    body.drop_footer(options.skip_footer)
    return body


def read_json_lines(path: Path, request: Request, options: ReadOptions) -> Body:
    """Read the requested keys as text, so that long ids keep their digits."""
    decimal = declared_decimal(options) or "."
    decoder = json.JSONDecoder(
        parse_int=str,
        parse_constant=str,
        parse_float=str if decimal == "." else lambda text: text.replace(".", decimal),
    )
    keys: dict[str, None] = {}
    chunks: dict[str, list[pa.Array]] = {}
    positions: list[int] = []
    with closing(read_lines(path, options.encoding)) as lines:
        numbered = islice(enumerate(lines, 1), options.skip_rows, None)
        filled = ((number, line) for number, line in numbered if not line.isspace())
        while block := {
            number: _record(decoder, number, line)
            for number, line in islice(filled, _JSON_BLOCK_LINES)
        }:
            for record in block.values():
                if not record.keys() <= keys.keys():
                    for key in record:
                        if key not in keys and request.wants(key):
                            chunks[key] = [pa.nulls(len(positions), pa.string())]
                        keys[key] = None
            for key, column in chunks.items():
                column.append(_json_cells(block, key))
            positions.extend(block)
    header = list(keys)
    columns = {
        name: pa.chunked_array(chunks[header[at]]) for name, at in request.resolve(header).items()
    }
    body = Body(columns, np.array(positions), "line")
    body.drop_footer(options.skip_footer)
    return body


def _record(decoder: json.JSONDecoder, number: int, line: str) -> dict[str, object]:
    try:
        record = decoder.decode(line)
    except json.JSONDecodeError:
        record = None
    if not isinstance(record, dict):
        raise ValueError(
            f"Line {number} is not a JSON object: {quote(line.strip())}. "
            "JSON Lines holds one whole object on each line."
        )
    return record


def _json_cells(block: dict[int, dict[str, object]], key: str) -> pa.Array:
    cells = [record.get(key) for record in block.values()]
    if not set(map(type, cells)) <= {str, type(None)}:
        for number, cell in zip(block, cells, strict=True):
            if isinstance(cell, list | dict):
                raise ValueError(
                    f"Column {quote(key)}, line {number}: the value is nested. "
                    "Give each of its parts a key of its own."
                )
        cells = [_spell(cell, ".") for cell in cells]
    return pa.array(cells, pa.string())


def _spell(cell: object, decimal: str) -> str:
    """A typed cell as text. Numbers take the decimal mark that the file's text is read with."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return str(cell).replace(".", decimal)
    return "" if cell is None else str(cell)
