"""A folder of Parquet files, whose context stays on disk."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from evaluation.tables.arrow import categorical_names
from evaluation.tables.layout import table_body
from evaluation.tables.names import Request, match_columns, quote
from evaluation.tables.options import ReadOptions
from evaluation.tables.pandas_index import as_column, batches_with, index_ranges, schema_with
from evaluation.tables.read import checked_frame, readable

_JOURNALS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json*": "Iceberg"}
"""For each table format, the pattern of what it keeps beside its Parquet files."""
_SUFFIXES = (".parquet", ".parq", ".pq")
_MAGIC = b"PAR1"
"""The first bytes of every Parquet file."""
_SPARE_COPY = re.compile(r".*(\.(bak|backup|old|orig|tmp|temp|part|partial)|~)", re.IGNORECASE)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def require_dask(*modules: str) -> None:
    """Refuse to go on unless these modules, which the `dask` extra holds, are installed."""
    if not all(map(find_spec, modules)):
        raise ValueError("A Parquet folder needs Dask. Install it: pip install 'cme-drl[dask]'")


def read_folder(
    path: Path, context: Sequence[str], request: Request, options: ReadOptions
) -> tuple[Any, pd.DataFrame]:
    """A Dask frame of `context`, or None, and the requested columns in memory.

    The columns in memory are checked as a file's are. Links are followed, and a file that two paths
    lead to is read once. A `_metadata` file is ignored, since it may be stale: the rows that were
    read must add up to the counts in the files' own footers.
    """
    if replace(options, categorical=()) != ReadOptions():
        raise ValueError("Of the flags for reading files, a folder takes --categorical alone.")
    require_dask("dask")
    import dask.dataframe

    root = path.resolve()
    schemas, ranges = _with_indexes(path, file_schemas(path))
    first = next(iter(schemas.values()))
    keys = pd.DataFrame([partition_keys(name) for name in schemas])
    keys = keys.drop(columns=first.names, errors="ignore")
    header = [*first.names, *keys]

    # These three hold the names as the files spell them.
    on_disk = list(dict.fromkeys(match_columns(context, header).values()))
    in_memory = list(dict.fromkeys(header[at] for at in request.resolve(header).values()))
    as_text = categorical_names(first) | set(match_columns(options.categorical, header).values())
    indexes = {name for own in ranges.values() for name in own}
    if unread := sorted(indexes.intersection(on_disk)):
        raise ValueError(
            f"{quote(unread[0])} is a pandas index, which a folder cannot give as context. Call "
            "reset_index() before saving the files."
        )

    types = {name: _common_type(schemas, name) for name in on_disk + in_memory if name not in keys}
    for key, texts in keys.replace(_NULL_PARTITION, None).items():
        are_numbers = pd.to_numeric(texts.dropna(), errors="coerce").notna().all()
        types[key] = pa.float64() if key in on_disk and are_numbers else pa.string()
    types |= dict.fromkeys(as_text.intersection(on_disk), pa.string())
    hive = ds.partitioning(pa.schema({key: types[key] for key in keys}), flavor="hive")
    whole = dask.dataframe.read_parquet(
        [glob.escape(str(root / name)) for name in schemas],  # Dask takes each as a pattern
        index=False,
        parquet_file_extension=None,
        dataset={"schema": pa.schema(types), "partitioning": hive, "partition_base_dir": str(root)},
    )

    loaded = whole[in_memory].compute()
    _check_row_count(path, files=list(schemas), rows_read=len(loaded))
    table = pa.Table.from_pandas(loaded)
    for name in indexes.intersection(in_memory):
        column = _index_column(path, name, ranges)
        table = table.set_column(table.column_names.index(name), name, column)
    body = table_body(table, request, header)
    texts = [name for name, own in match_columns(request.context, header).items() if own in as_text]
    frame = checked_frame(body, request, ReadOptions(categorical=[*options.categorical, *texts]))
    categories = {
        name: pd.CategoricalDtype(sorted(whole[name].dropna().unique().compute()))
        for name in on_disk
        if name in as_text
    }
    return whole[on_disk].astype(categories) if on_disk else None, frame


def folder_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """All of a folder's rows and columns. A subfolder such as zip=02134 is a column of text."""
    require_dask("dask")
    root = path.resolve()
    schemas, ranges = _with_indexes(path, file_schemas(path))
    stored = pa.unify_schemas(list(schemas.values()), promote_options="permissive")
    named = [key for name in schemas for key in partition_keys(name) if key not in stored.names]
    keys = pa.schema(dict.fromkeys(named, pa.string()))
    whole = ds.dataset(
        [str(root / name) for name in schemas],
        schema=pa.unify_schemas([stored, keys]),
        partitioning=ds.partitioning(keys, flavor="hive"),
        partition_base_dir=str(root),
    )
    for file, own in zip(whole.get_fragments(), ranges.values(), strict=True):
        yield from batches_with(file.to_batches(schema=whole.schema, use_threads=False), own)


def _with_indexes(
    folder: Path, schemas: dict[str, pa.Schema]
) -> tuple[dict[str, pa.Schema], dict[str, dict[str, range]]]:
    """By file: its schema with a column for each of its `index_ranges`, and those ranges."""
    ranges = {
        file: index_ranges(schema, pq.read_metadata(folder / file).num_rows)
        for file, schema in schemas.items()
    }
    return {file: schema_with(schemas[file], own) for file, own in ranges.items()}, ranges


def _index_column(folder: Path, name: str, ranges: dict[str, dict[str, range]]) -> pa.ChunkedArray:
    """An index that some files hold as a range, and the others as a column."""
    parts = [
        pa.table({name: as_column(own[name])})
        if name in own
        else pq.read_table(folder / file, columns=[name], partitioning=None)
        for file, own in ranges.items()
    ]
    return pa.concat_tables(parts, promote_options="permissive")[name]


def _check_row_count(folder: Path, files: Sequence[str], rows_read: int) -> None:
    """Refuse a folder of which not exactly the rows that the files' footers count were read."""
    rows_stored = sum(pq.read_metadata(folder / name).num_rows for name in files)
    if rows_read != rows_stored:
        raise ValueError(
            f"The files of {str(folder)!r} hold {rows_stored:,} rows, but {rows_read:,} were read. "
            "If the folder is being written to, run the command again when that is done."
        )
    if not rows_read:
        raise ValueError(f"The folder {str(folder)!r} has no rows of data.")


def partition_keys(file: str) -> dict[str, str]:
    """The columns and values in a path such as `year=2024/0.parquet`, escaped as in a URL."""
    pairs = [folder.split("=", 1) for folder in Path(file).parent.parts if "=" in folder]
    return {unquote(column): unquote(value) for column, value in pairs}


def file_schemas(path: Path) -> dict[str, pa.Schema]:
    """The schema of each of a folder's Parquet files, by its path within the folder, in order."""
    from dask.utils import natural_sort_key

    # A file that links lead to more than once is read once: by its own path, if it has one here.
    root = path.resolve()
    by_real_path: dict[Path, Path] = {}
    for file in sorted(_visible_files(root, shown=path), key=lambda file: file != file.resolve()):
        by_real_path.setdefault(file.resolve(), file)
    for folder in dict.fromkeys([root, *(file.parent for file in by_real_path)]):
        _refuse_table_formats(folder, shown=path)

    schemas = {}
    names = (str(file.relative_to(root)) for file in by_real_path.values())
    for name in sorted(names, key=natural_sort_key):
        with readable(path / name, name):
            if _is_parquet(path / name, name):
                schemas[name] = ds.dataset(path / name, format="parquet").schema
    if not schemas:
        raise ValueError(f"The folder {str(path)!r} holds no .parquet files, and so no rows.")
    return schemas


def _visible_files(folder: Path, shown: Path, above: Sequence[Path] = ()) -> Iterator[Path]:
    """The files at any depth, through links, but for names that start with `_` or `.`.

    `above` holds the real paths of the folders that led here, so that a link back ends the search.
    """
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in above):
        return
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(("_", ".")) and "=" not in entry.name:
            continue
        if entry.is_dir():
            yield from _visible_files(entry, shown / entry.name, above=[*above, real])
        elif entry.is_file():
            yield entry
        elif entry.is_symlink():
            raise ValueError(
                f"{str(shown / entry.name)!r} is a link to {os.readlink(entry)!r}, which cannot be "
                "found, so rows may be missing. Fix the link, or remove it."
            )


def _refuse_table_formats(folder: Path, shown: Path) -> None:
    """Refuse a folder that is a Delta, Hudi or Iceberg table, or lies in one."""
    for table in (folder, *folder.parents):
        for pattern, kind in _JOURNALS.items():
            if any(table.glob(pattern)):
                raise ValueError(
                    f"{str(shown)!r} has files of {str(table)!r}, a table in the {kind} format, "
                    "whose files also hold deleted and replaced rows. Export its current rows as "
                    "plain Parquet, and give that."
                )


def _is_parquet(file: Path, name: str) -> bool:
    """Whether a file holds rows of the log, by its suffix or its first bytes.

    It is refused if reading it might count rows twice, or if passing it over might lose some.
    """
    if file.suffix.lower() in _SUFFIXES:
        return True
    with file.open("rb") as opened:
        head = opened.read(len(_MAGIC))
    if head == _MAGIC and _SPARE_COPY.fullmatch(file.name):
        raise ValueError(
            f"{name!r} is a Parquet file, but is named as a spare copy. Move it out of the folder "
            "or, if its rows belong to the log, end its name in .parquet."
        )
    is_named_as_data = file.name.startswith("part-") or bool(partition_keys(name))
    if head not in (_MAGIC, b"") and (is_named_as_data or ".parquet." in file.name.lower()):
        raise ValueError(
            f"{name!r} seems to be a part of the log, but is no Parquet file. Convert it, or move "
            "it out of the folder."
        )
    return head == _MAGIC


def _common_type(schemas: dict[str, pa.Schema], name: str) -> pa.DataType:
    """A type that holds the column's values from every file. They must be of one kind."""
    types = []
    first_file = {}  # by what the column holds there
    for file, schema in reversed(schemas.items()):
        if name not in schema.names:
            first_file["is absent"] = file
            continue
        kind = schema.field(name).type
        if pa.types.is_dictionary(kind):
            kind = kind.value_type
        if kind != pa.null():
            types.append(kind)
            first_file[f"holds {_kind_of_values(kind)}"] = file
    if len(first_file) > 1:
        found = " but ".join(f"{kind} in {file!r}" for kind, file in list(first_file.items())[:2])
        raise ValueError(f"Column {quote(name)} {found}. Give all files the same names and types.")
    mixed_numbers = "holds numbers" in first_file and len(set(types)) > 1
    return pa.float64() if mixed_numbers or not types else types[-1]


def _kind_of_values(kind: pa.DataType) -> str:
    if pa.types.is_temporal(kind):
        return "dates"
    return "numbers" if pa.types.is_primitive(kind) or pa.types.is_decimal(kind) else "text"
