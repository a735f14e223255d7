"""A named pandas index that a Parquet or Feather file holds as a range, and not as a column.

pandas saves evenly spaced ids, such as 1001, 1002 and 1003, as a start, a stop and a step in the
file's metadata. Any other index becomes a column. Here, both are columns.
"""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from evaluation.tables.names import quote


def index_ranges(schema: pa.Schema, n_rows: int) -> dict[str, range]:
    """The values of each such index of a file with `n_rows`, by name.

    A file that was cut from a larger table may still note that table's range. Its ids are lost.
    """
    ranges = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if (name := _range_name(index)) is None or name in schema.names:
            continue
        values = range(index["start"], index["stop"], index["step"])
        if len(values) == n_rows:
            ranges[name] = values
        else:
            warnings.warn(
                f"The pandas index {quote(name)} is left out: it was saved as a range that does "
                "not match the rows. To keep it, call reset_index() before saving the table.",
                stacklevel=2,
            )
    return ranges


def _range_name(index: str | dict) -> str | None:
    """For an entry of pandas' `index_columns`. None if it is a column, or has no name."""
    return None if isinstance(index, str) or index["name"] is None else str(index["name"])


def schema_with(schema: pa.Schema, ranges: Mapping[str, range]) -> pa.Schema:
    """The schema that the file would have if pandas had saved these `ranges` as columns."""
    if not ranges:
        return schema
    notes = schema.pandas_metadata
    notes["index_columns"] = [
        name if (name := _range_name(index)) in ranges else index
        for index in notes["index_columns"]
    ]
    for name in ranges:
        types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        notes["columns"].append({"name": name, "field_name": name, **types})
        schema = schema.append(pa.field(name, pa.int64()))
    return schema.with_metadata({**schema.metadata, b"pandas": json.dumps(notes)})


def as_column(values: range) -> pa.Array:
    return pa.array(values.start + values.step * np.arange(len(values), dtype=np.int64))


def table_with(table: pa.Table, ranges: Mapping[str, range]) -> pa.Table:
    """Some columns of a whole file, and its `ranges` after them."""
    for name, values in ranges.items():
        table = table.append_column(name, as_column(values))
    return table


def batches_with(
    batches: Iterable[pa.RecordBatch], ranges: Mapping[str, range]
) -> Iterator[pa.RecordBatch]:
    """A file's batches in order, with its `ranges` in the empty columns that bear their names."""
    done = 0
    for batch in batches:
        columns = [
            as_column(ranges[field.name][done : done + len(batch)]).cast(field.type)
            if field.name in ranges
            else column
            for field, column in zip(batch.schema, batch.columns, strict=True)
        ]
        yield pa.RecordBatch.from_arrays(columns, schema=batch.schema)
        done += len(batch)
