"""Files whose cells carry a type: workbooks, Parquet, Feather, Stata and JSON."""

import json
import struct
import warnings
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from evaluation.tables.delimited import read_lines
from evaluation.tables.layout import BLOCK_ROWS, HEADER_SEARCH_ROWS, Body, Grid, find_header
from evaluation.tables.names import Request, match_columns, quote
from evaluation.tables.options import ReadOptions
from evaluation.tables.zeros import with_leading_zeros


def open_workbook(path: Path, request: Request, options: ReadOptions) -> Grid:
    """The one sheet that has the requested columns, as text."""
    grids, top, point = {}, options.skip_rows or 0, options.decimal_mark
    searched = HEADER_SEARCH_ROWS if options.skip_rows is None else 1
    with pd.ExcelFile(path, engine="calamine") as book:
        if options.sheet not in (None, *book.sheet_names):
            known = ", ".join(map(quote, book.sheet_names))
            raise ValueError(f"There is no sheet {options.sheet!r}. --sheet takes: {known}.")
        for name in [options.sheet] if options.sheet else book.sheet_names:
            cells = pd.read_excel(book, name, header=None, dtype=object, na_filter=False).to_numpy()
            cells = with_leading_zeros(cells, path, sheet=name)
            if rows := [[_spell(cell, point) for cell in row] for row in cells[top:]]:
                at = find_header(rows[:searched], request)
                header = [cell.strip() for cell in rows[at]]
                grids[name] = Grid(header, enumerate(rows[at + 1 :], top + at + 2), "row")
    if not grids:
        raise ValueError(f"{quote(path.name)} has no header and no rows.")
    scores = {name: request.score(grid.header) for name, grid in grids.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if request.resolve(grids[best[0]].header) and len(best) > 1:
        raise ValueError(
            f"The sheets {', '.join(map(quote, best))} all have the requested columns. "
            "Choose one with --sheet."
        )
    return grids[best[0]]


def table_body(table: pa.Table, request: Request, header: list[str] | None = None) -> Body:
    """`header` has all the file's names, where the table has only those that may be needed."""
    header = header or table.column_names
    headers = {name: header[at] for name, at in request.resolve(header).items()}
    columns = {name: table[own] for name, own in headers.items()}
    return Body(columns, headers, positions=1 + np.arange(len(table)), unit="row")


def categorical_names(schema: pa.Schema) -> set[str]:
    """Parquet itself keeps only categories of text. pandas notes the others beside them."""
    notes = (schema.pandas_metadata or {}).get("columns", [])
    noted = {note["name"] for note in notes if note["pandas_type"] == "categorical"}
    return {f.name for f in schema if f.name in noted or pa.types.is_dictionary(f.type)}


def read_parquet(path: Path, request: Request, options: ReadOptions) -> Body:
    with pq.ParquetFile(path) as file:
        header = file.schema_arrow.names
        table = file.read(list(filter(request.wants, header)), use_threads=False)
    body, coded = table_body(table, request, header), categorical_names(table.schema)
    for name, own in match_columns(request.context, header).items():
        if own in coded and request.role(name) == "context":
            body.columns[name] = body.columns[name].dictionary_encode()
    return body


def read_feather(path: Path, request: Request, options: ReadOptions) -> Body:
    return table_body(pa.feather.read_table(path), request)


def read_stata(path: Path, request: Request, options: ReadOptions) -> Body:
    """Value labels stand for their codes, except where the codes are what was measured."""
    try:
        whole = pd.read_stata(path, convert_categoricals=False)
        codes = whole[list(filter(request.wants, whole))]
        labelled = pd.read_stata(path, columns=list(codes))
    except (ValueError, struct.error, IndexError) as error:
        raise OSError(" ".join(str(error).split())) from None
    body = table_body(pa.Table.from_pandas(codes), request, list(whole))
    for name, at in request.resolve(list(codes)).items():
        column = labelled.iloc[:, at]
        levels = column.cat.categories if column.dtype == "category" else []
        labels = [level for level in levels if isinstance(level, str)]
        truths = {label.lower() for label in labels} <= {"yes", "no", "true", "false"}
        if labels and len(labels) < len(levels) and request.role(name) != "label":
            named = {
                f"{codes.iloc[:, at][column == label].iloc[0]:.12g}": label for label in labels
            }
            for code in [code for code in named if code not in options.missing][-1:]:
                problem = f"is read as numbers, though {code} is labelled {quote(named[code])}"
                fix = f"If that is a gap, pass --missing {code}."
                warnings.warn(f"Column {quote(name)} {problem}. {fix}", stacklevel=4)
        elif labels and (truths or request.role(name) != "numeric"):
            text = pa.chunked_array([pa.array(column.cat.rename_categories(str))])
            body.columns[name] = text.cast(pa.string()) if truths else text
    return body


def read_json(path: Path, request: Request, options: ReadOptions) -> Body:
    """An array of objects, or one object a line. Numbers stay text, so ids keep every digit."""
    point = options.decimal_mark or "."
    decode = json.JSONDecoder(
        parse_int=str, parse_constant=str, parse_float=lambda text: text.replace(".", point)
    ).decode
    numbered = islice(enumerate(read_lines(path, options.encoding), 1), options.skip_rows, None)
    lines, ahead = tee((number, line) for number, line in numbered if not line.isspace())
    is_array = next(ahead, (0, ""))[1].lstrip().startswith("[")
    del ahead  # or it would hold every line
    records = enumerate(decode("".join(line for _, line in lines)), 1) if is_array else lines
    unit, tables, positions = "record" if is_array else "line", [], list[int]()
    keys: dict[str, None] = {}
    while block := dict(islice(records, BLOCK_ROWS)):
        for number, record in block.items():
            with suppress(json.JSONDecodeError):
                block[number] = record if is_array else decode(record)
            if not isinstance(block[number], dict):
                raise ValueError(
                    f"{unit.capitalize()} {number} is not a JSON object: {quote(str(record))}. "
                    "Give one array of objects, or one whole object on each line."
                )
        keys |= dict.fromkeys(chain.from_iterable(block.values()))
        cells = {key: _json_cells(block, key, unit) for key in filter(request.wants, keys)}
        tables.append(pa.table(cells | {"": pa.nulls(len(block))}))  # its length, with no key
        positions += block
    if not positions:
        raise ValueError(f"{quote(path.name)} has no rows of data.")
    body = table_body(pa.concat_tables(tables, promote_options="default"), request, list(keys))
    return replace(body, positions=np.array(positions), unit=unit)


def _json_cells(block: dict[int, Any], key: str, unit: str) -> pa.Array:
    cells = [record.get(key) for record in block.values()]
    for number, cell in zip(block, cells, strict=True):
        if isinstance(cell, list | dict):
            raise ValueError(
                f"Column {quote(key)}, {unit} {number}: the value is nested. "
                "Give each of its parts a key of its own. From pandas, write orient='records'."
            )
    return pa.array([_spell(c) if isinstance(c, bool) else c for c in cells], pa.string())


def _spell(cell: object, decimal: str | None = None) -> str:
    """A typed cell as text. Numbers take the decimal mark that the file's text is read with."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return str(cell).replace(".", decimal or ".") if isinstance(cell, float) else str(cell)
