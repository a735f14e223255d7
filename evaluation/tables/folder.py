"""A folder of Parquet files, whose context stays on disk."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from evaluation.tables.layout import Body
from evaluation.tables.names import Request, match_columns, quote
from evaluation.tables.options import ReadOptions
from evaluation.tables.read import checked_frame


def require_dask(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ValueError(
            "A Parquet folder is read with Dask. Install it: pip install 'cme-drl[dask]'"
        )


def read_folder(
    path: Path,
    options: ReadOptions,
    *,
    context: Sequence[str],
    extra: Sequence[str],
    numeric: Sequence[str],
    labels: Sequence[str],
    prefixes: Sequence[str],
) -> tuple[Any, pd.DataFrame]:
    """A Dask table of the context, and the other columns in memory, checked as a file's are."""
    if replace(options, categorical=()) != ReadOptions():
        raise ValueError(
            "Of the flags for reading files, a Parquet folder takes --categorical alone."
        )
    require_dask("dask")
    import dask.dataframe

    schemas = _schemas(path)
    whole = dask.dataframe.read_parquet(path.resolve(), index=False)
    header = list(whole.columns)
    own = match_columns(context, header)
    request = Request([*numeric, *labels, *extra], prefixes)
    others = {name: header[at] for name, at in request.resolve(header).items()}
    _refuse_disagreement(schemas, [*own.values(), *others.values()])

    as_text = match_columns(options.categorical, header).values()
    table = whole[list(dict.fromkeys(own.values()))]
    if categories := [name for name in table.columns if name in as_text]:
        table = table.categorize(categories)
    narrow = whole[list(dict.fromkeys(others.values()))].compute()
    if narrow.empty:
        raise ValueError(f"The folder {str(path)!r} has no rows of data.")
    cells = pa.Table.from_pandas(narrow, preserve_index=False)
    columns = {name: cells[found] for name, found in others.items()}
    body = Body(columns, 1 + np.arange(len(narrow)), "row")
    return table, checked_frame(body, extra, numeric, labels, options)


def _schemas(path: Path) -> dict[str, pa.Schema]:
    """By each file's path within the folder. Names that start with _ or . are not data."""
    schemas = {}
    for file in sorted(path.rglob("*")):
        name = file.relative_to(path)
        hidden = any(part.startswith(("_", ".")) for part in name.parts)
        if file.suffix in (".parquet", ".parq", ".pq") and file.is_file() and not hidden:
            try:
                schemas[str(name)] = pq.read_schema(file)
            except (OSError, pa.ArrowException) as error:
                raise ValueError(
                    f"Cannot read {str(name)!r} in the folder: {str(error)[:200]!r}. Check that "
                    "the file is whole."
                ) from error
    if not schemas:
        raise ValueError(f"The folder {str(path)!r} holds no .parquet files.")
    return schemas


def _kind(schema: pa.Schema, name: str) -> str:
    if name not in schema.names:
        return "is absent"
    kind = schema.field(name).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_null(kind):
        return ""
    if pa.types.is_temporal(kind):
        return "holds dates"
    numeric = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
    return "holds numbers" if numeric else "holds text"


def _refuse_disagreement(schemas: dict[str, pa.Schema], names: Iterable[str]) -> None:
    """A column that comes from the subfolders' names is absent from every file, and so agrees."""
    for name in names:
        files = {_kind(schema, name): file for file, schema in reversed(schemas.items())}
        found = [f"{kind} in {file!r}" for kind, file in files.items() if kind]
        if len(found) > 1:
            raise ValueError(
                f"Column {quote(name)} {' but '.join(found[:2])}. Give every file of the folder "
                "the same names and types."
            )
