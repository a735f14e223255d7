"""A folder of Parquet files, whose context stays on disk."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from evaluation.tables.formats import categorical_names, table_body
from evaluation.tables.names import Request, match_columns, quote
from evaluation.tables.options import ReadOptions
from evaluation.tables.read import checked_frame, readable

_JOURNALS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def require_dask(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ValueError("A Parquet folder needs Dask. Install it: pip install 'cme-drl[dask]'")


def read_folder(
    path: Path, context: Sequence[str], request: Request, options: ReadOptions
) -> tuple[Any, pd.DataFrame]:
    """A Dask table of `context`, and the requested columns in memory, checked as a file's are."""
    if replace(options, categorical=()) != ReadOptions():
        raise ValueError("Of the flags for reading files, a folder takes --categorical alone.")
    require_dask("dask")
    import dask.dataframe

    root, schemas = path.resolve(), _schemas(path)
    first = next(iter(schemas.values()))
    named = [dict(_key(p) for p in Path(f).parent.parts if "=" in p) for f in schemas]
    keys = pd.DataFrame(named).drop(columns=first.names, errors="ignore")
    header = [*first.names, *keys]
    wide = list(dict.fromkeys(match_columns(context, header).values()))
    narrow = list(dict.fromkeys(header[at] for at in request.resolve(header).values()))
    coded = categorical_names(first) | set(match_columns(options.categorical, header).values())

    types = {name: _common_type(schemas, name) for name in wide + narrow if name not in keys}
    for key, texts in keys.replace("__HIVE_DEFAULT_PARTITION__", None).items():
        numeric = key in wide and pd.to_numeric(texts.dropna(), errors="coerce").notna().all()
        types[key] = pa.float64() if numeric else pa.string()
    types |= dict.fromkeys(coded.intersection(wide), pa.string())
    hive = ds.partitioning(pa.schema({key: types[key] for key in keys}), flavor="hive")
    layout = {"schema": pa.schema(types), "partitioning": hive, "partition_base_dir": str(root)}
    files = [str(root / name) for name in schemas]
    whole = dask.dataframe.read_parquet(files, index=False, dataset=layout)
    body = table_body(pa.Table.from_pandas(whole[narrow].compute()), request, header)
    if not len(body.positions):
        raise ValueError(f"The folder {str(path)!r} has no rows of data.")
    texts = [n for n, own in match_columns(request.context, header).items() if own in coded]
    frame = checked_frame(body, request, ReadOptions(categorical=[*options.categorical, *texts]))
    levels = {n: sorted(whole[n].dropna().unique().compute()) for n in wide if n in coded}
    known = {name: pd.CategoricalDtype(values) for name, values in levels.items()}
    return whole[wide].astype(known) if wide else None, frame


def _key(folder: str) -> tuple[str, str]:
    """A partition's column and value, which Hive writes as in a URL."""
    name, value = map(unquote, folder.split("=", 1))
    return name, value


def _schemas(path: Path) -> dict[str, pa.Schema]:
    """By each file's path within the folder. Names that start with _ or . are not data."""
    from dask.utils import natural_sort_key

    if kinds := [kind for pattern, kind in _JOURNALS.items() if any(path.glob(pattern))]:
        raise ValueError(
            f"{str(path)!r} is a table in the {kinds[0]} format, whose files also hold deleted and "
            "replaced rows. Export its current rows as plain Parquet, and give that."
        )
    schemas = {}
    for file in sorted(path.rglob("*"), key=lambda file: natural_sort_key(str(file))):
        name = file.relative_to(path)
        hidden = any(part.startswith(("_", ".")) and "=" not in part for part in name.parts)
        if file.suffix in (".parquet", ".parq", ".pq") and file.is_file() and not hidden:
            with readable(file, str(name)):
                schemas[str(name)] = ds.dataset(file).schema
    if not schemas:
        raise ValueError(f"The folder {str(path)!r} holds no .parquet files, and so no rows.")
    return schemas


def _common_type(schemas: dict[str, pa.Schema], name: str) -> pa.DataType:
    """A type that holds the column's values from every file."""
    files, types = {}, []
    for file, schema in reversed(schemas.items()):
        if name not in schema.names:
            files["is absent"] = file
        elif (kind := schema.field(name).type) != pa.null():
            types.append(kind := kind.value_type if pa.types.is_dictionary(kind) else kind)
            numeric = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
            held = "dates" if pa.types.is_temporal(kind) else "numbers" if numeric else "text"
            files[f"holds {held}"] = file
    if len(files) > 1:
        found = " but ".join(f"{kind} in {file!r}" for kind, file in list(files.items())[:2])
        raise ValueError(f"Column {quote(name)} {found}. Give all files the same names and types.")
    mixed = "holds numbers" in files and len(set(types)) > 1
    return pa.float64() if mixed or not types else types[-1]
