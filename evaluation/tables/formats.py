"""Files whose cells carry a type: workbooks, Parquet, Feather, JSON, Stata, SPSS and SAS."""

import json
import struct
import warnings
from collections import Counter
from collections.abc import Mapping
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

from evaluation.tables.compression import format_suffix, open_bytes
from evaluation.tables.delimited import read_lines
from evaluation.tables.layout import BLOCK_ROWS, HEADER_SEARCH_ROWS, Body, Grid, find_header
from evaluation.tables.names import Request, match_columns, quote
from evaluation.tables.options import ReadOptions
from evaluation.tables.zeros import with_leading_zeros

READSTAT = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
"""The name of pyreadstat's reader for each suffix of Stata, SPSS and SAS."""
_XPORT_RECORD = 80  # bytes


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


def read_labelled(path: Path, request: Request, options: ReadOptions) -> Body:
    """A Stata, SPSS or SAS file.

    Value labels stand for their codes, except where the codes are what was measured.
    """
    import pyreadstat  # slow to import, and needed by no other format

    try:
        whole, value_labels = _codes_and_labels(path, options.encoding)
    except (ValueError, struct.error, IndexError, pyreadstat.ReadstatError) as error:
        raise OSError(" ".join(str(error).split())) from None
    codes = whole[list(filter(request.wants, whole))]
    body = table_body(pa.Table.from_pandas(codes), request, header=list(whole))

    for name, at in request.resolve(list(codes)).items():
        column, role = codes.iloc[:, at], request.role(name)
        occurring = set(column.dropna().unique()) - {""}
        labels = value_labels.get(column.name, {})
        labels = {code: labels[code] for code in sorted(occurring.intersection(labels))}
        if not labels:
            continue
        if len(labels) < len(occurring) and role != "label":
            _warn_of_labelled_number(name, labels, options)
        elif {label.lower() for label in labels.values()} <= {"yes", "no", "true", "false"}:
            body.columns[name] = _as_labels(column, labels).cast(pa.string())
        elif role != "numeric":
            body.columns[name] = _as_labels(column, _told_apart(name, labels))
    return body


def _codes_and_labels(path: Path, encoding: str) -> tuple[pd.DataFrame, dict[str, dict[Any, str]]]:
    """The values as they are stored, and for each column that has labels, each code's label."""
    import pyreadstat

    suffix = format_suffix(path)
    read = getattr(pyreadstat, READSTAT[suffix])
    if suffix == ".dta":  # only pandas reads Stata's weeks, months and quarters as dates
        with open_bytes(path) as file:
            frame = pd.read_stata(file, convert_categoricals=False)
        with open_bytes(path) as file:
            _, metadata = read(file, metadataonly=True)
        return frame, metadata.variable_value_labels
    if suffix == ".xpt" and path.stat().st_size % _XPORT_RECORD:  # it would be read up to the cut
        raise OSError("It ends in the middle of a record")
    # Each file names its own encoding, which the flag overrides.
    override = {} if encoding == "utf-8" or suffix == ".por" else {"encoding": encoding}
    frame, metadata = read(path, **override)
    return frame, metadata.variable_value_labels


def _code_text(code: Any) -> str:
    return code if isinstance(code, str) else f"{code:.15g}"


def _as_labels(codes: pd.Series, labels: Mapping[Any, str]) -> pa.ChunkedArray:
    """The column as categories: each code's label, or the code itself if it has none."""
    texts = {code: labels.get(code, _code_text(code)) for code in codes.dropna().unique()}
    return pa.chunked_array([pa.array(codes.map(texts), pa.string()).dictionary_encode()])


def _told_apart(name: str, labels: Mapping[Any, str]) -> dict[Any, str]:
    """The labels, where each that several codes share is followed by its code: `drug (2)`."""
    counts = Counter(labels.values())
    if max(counts.values()) > 1:
        warnings.warn(
            f"Column {quote(name)} has several codes under one label. They stay different levels, "
            "each named by the label and its code.",
            stacklevel=5,
        )
    return {
        code: f"{label} ({_code_text(code)})" if counts[label] > 1 else label
        for code, label in labels.items()
    }


def _warn_of_labelled_number(name: str, labels: Mapping[Any, str], options: ReadOptions) -> None:
    """Among plain numbers, a labelled one such as `99 "refused"` is often a code for a gap."""
    numbers = [code for code in labels if not isinstance(code, str)]
    suspects = [code for code in numbers if _code_text(code) not in options.missing]
    if suspects:
        code, label = _code_text(suspects[-1]), labels[suspects[-1]]
        warnings.warn(
            f"Column {quote(name)} is read as numbers, though {code} is labelled {quote(label)}. "
            f"If that is a gap, pass --missing {code}.",
            stacklevel=5,
        )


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
        cells = {
            key: _json_cells(
                block, key, unit, may_nest=request.is_preview or key in request.ordered
            )
            for key in filter(request.wants, keys)
        }
        tables.append(pa.table(cells | {"": pa.nulls(len(block))}))  # its length, with no key
        positions += block
    if not positions:
        raise ValueError(f"{quote(path.name)} has no rows of data.")
    body = table_body(pa.concat_tables(tables, promote_options="default"), request, list(keys))
    return replace(body, positions=np.array(positions), unit=unit)


def _json_cells(block: dict[int, Any], key: str, unit: str, *, may_nest: bool) -> pa.Array:
    """One key's values as text. A list or an object is refused or, if it `may_nest`, a gap."""
    cells = [record.get(key) for record in block.values()]
    if may_nest:
        cells = [None if isinstance(cell, list | dict) else cell for cell in cells]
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
