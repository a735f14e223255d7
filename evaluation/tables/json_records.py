"""JSON files: an array of objects, or one object a line."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evaluation.tables.delimited import read_lines
from evaluation.tables.layout import BLOCK_ROWS, Body, cell_text, table_body
from evaluation.tables.names import Request, quote
from evaluation.tables.options import ReadOptions


def read_json(path: Path, request: Request, options: ReadOptions) -> Body:
    """The requested keys as columns. Numbers stay text, so ids keep every digit."""
    records, unit = _records(path, options)
    tables, positions = [], list[int]()
    keys: dict[str, None] = {}
    while block := dict(islice(records, BLOCK_ROWS)):
        for number, record in block.items():
            if not isinstance(record, dict):
                raise ValueError(
                    f"{unit.capitalize()} {number} is not a JSON object: {quote(str(record))}. "
                    "Give one array of objects, or one whole object on each line."
                )
        keys |= dict.fromkeys(chain.from_iterable(block.values()))
        cells = {
            key: _cells(block, key, unit, may_nest=request.is_preview or key in request.ordered)
            for key in filter(request.wants, keys)
        }
        tables.append(pa.table(cells | {"": pa.nulls(len(block))}))  # its length, with no key
        positions += block
    if not positions:
        raise ValueError(f"{quote(path.name)} has no rows of data.")
    body = table_body(pa.concat_tables(tables, promote_options="default"), request, list(keys))
    return replace(body, positions=np.array(positions), unit=unit)


def _records(path: Path, options: ReadOptions) -> tuple[Iterator[tuple[int, Any]], str]:
    """The numbered records, and what their numbers count. A line that is no JSON stays text."""
    point = options.decimal_mark or "."
    decoder = json.JSONDecoder(
        parse_int=str, parse_constant=str, parse_float=lambda text: text.replace(".", point)
    )

    def decoded(line: str) -> Any:
        try:
            return decoder.decode(line)
        except json.JSONDecodeError:
            return line

    numbered = islice(enumerate(read_lines(path, options.encoding), 1), options.skip_rows, None)
    filled = ((number, line) for number, line in numbered if not line.isspace())
    first = list(islice(filled, 1))
    lines = chain(first, filled)
    if any(line.lstrip().startswith("[") for _, line in first):
        return enumerate(decoder.decode("".join(line for _, line in lines)), 1), "record"
    return ((number, decoded(line)) for number, line in lines), "line"


def _cells(block: dict[int, Any], key: str, unit: str, *, may_nest: bool) -> pa.Array:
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
    return pa.array([cell_text(c) if isinstance(c, bool) else c for c in cells], pa.string())
