"""Parquet and Feather files. Their libraries are slow to import, so a text file does without."""

from pathlib import Path

import pyarrow as pa

from evaluation.tables.layout import Body, table_body
from evaluation.tables.names import Request, match_columns
from evaluation.tables.options import ReadOptions
from evaluation.tables.pandas_index import index_ranges, table_with


def categorical_names(schema: pa.Schema) -> set[str]:
    """Parquet itself keeps only categories of text. pandas notes the others beside them."""
    notes = (schema.pandas_metadata or {}).get("columns", [])
    noted = {note["name"] for note in notes if note["pandas_type"] == "categorical"}
    return {f.name for f in schema if f.name in noted or pa.types.is_dictionary(f.type)}


def read_parquet(path: Path, request: Request, options: ReadOptions) -> Body:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        stored = file.schema_arrow.names
        ranges = index_ranges(file.schema_arrow, file.metadata.num_rows)
        table = file.read(list(filter(request.wants, stored)), use_threads=False)
    header = [*stored, *ranges]
    wanted = {name: values for name, values in ranges.items() if request.wants(name)}
    body = table_body(table_with(table, wanted), request, header)
    categorical = categorical_names(table.schema)
    for name, own in match_columns(request.context, header).items():
        if own in categorical and request.role(name) == "context":
            body.columns[name] = body.columns[name].dictionary_encode()
    return body


def read_feather(path: Path, request: Request, options: ReadOptions) -> Body:
    from pyarrow import feather

    table = feather.read_table(path)
    return table_body(table_with(table, index_ranges(table.schema, len(table))), request)
