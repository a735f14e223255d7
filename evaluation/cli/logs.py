"""From a file or a Parquet folder, and the flags that name its columns, to frames."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from evaluation.cli.running import progress
from evaluation.tables import ReadOptions, match_columns, read_table
from evaluation.tables.names import Request, fold, quote

CONNECT_SECONDS = 10


def refuse_shared_columns(roles: Mapping[str, Sequence[str | None]]) -> None:
    """No column may stand under two of these flags. The first is the context."""
    first: dict[str, str] = {}
    for flag, names in roles.items():
        for name in filter(None, names):
            earlier = first.setdefault(fold(name), flag)
            if earlier != flag:
                advice = (
                    f"Take it out of {earlier}, which must be known before the action."
                    if earlier in ("--context", "--by")
                    else "They must be different columns."
                )
                raise ValueError(f"Column {quote(name)} is in both {earlier} and {flag}. {advice}")


def _require_dask(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ValueError(
            "A Parquet folder is read with Dask. Install it: pip install 'cme-drl[dask]'"
        )


@contextmanager
def _connected(address: str) -> Iterator[None]:
    _require_dask("dask", "distributed")
    from distributed import Client

    try:
        client = Client(address, timeout=CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise ValueError(f"No Dask scheduler answers at --scheduler {address!r}: {error}") from None
    with client:
        yield


def cluster(path: Path, scheduler: str | None) -> AbstractContextManager[None]:
    """While this is open, Dask works on the scheduler, if one is named."""
    if scheduler is None:
        return nullcontext()
    if not path.is_dir():
        raise ValueError(f"--scheduler needs a folder of Parquet files; {str(path)!r} is not one.")
    return _connected(scheduler)


def load(
    path: Path,
    options: ReadOptions,
    context: Sequence[str],
    *,
    numeric: Sequence[str | None] = (),
    labels: Sequence[str | None] = (),
    prefixes: Sequence[str] = (),
    extra: Sequence[str | None] = (),
) -> tuple[Any, pd.DataFrame]:
    """The context, which for a folder stays on disk, and a frame that holds the other columns.

    `extra` columns are read as context is, but are no part of it. A name of None is skipped.
    """
    if not context:
        raise ValueError("--context is empty. Name the columns that were known before the action.")
    measured, named, loose = ([n for n in ns if n is not None] for ns in (numeric, labels, extra))
    progress("Reading the log")
    if path.is_dir():
        return _load_folder(path, options, context, [*measured, *named, *loose], prefixes)
    frame = read_table(
        path,
        context=[*context, *loose],
        numeric=measured,
        labels=named,
        prefixes=prefixes,
        options=options,
    )
    return frame[list(context)], frame


def _load_folder(
    path: Path,
    options: ReadOptions,
    context: Sequence[str],
    narrow: Sequence[str],
    prefixes: Sequence[str],
) -> tuple[Any, pd.DataFrame]:
    if replace(options, categorical=()) != ReadOptions():
        raise ValueError(
            "Of the flags for reading files, a Parquet folder takes --categorical alone."
        )
    _require_dask("dask")
    import dask.dataframe

    if not any(any(path.rglob(f"*.{suffix}")) for suffix in ("parquet", "parq", "pq")):
        raise ValueError(f"The folder {str(path)!r} holds no .parquet files.")
    whole = dask.dataframe.read_parquet(path.resolve(), index=False)
    header = list(whole.columns)
    own = match_columns(context, header)
    others = {n: header[i] for n, i in Request(narrow, prefixes).resolve(header).items()}
    as_text = match_columns(options.categorical, header).values()
    table = whole[list(dict.fromkeys(own.values()))]
    if categories := [name for name in table.columns if name in as_text]:
        table = table.categorize(categories)
    frame = whole[list(dict.fromkeys(others.values()))].compute().reset_index(drop=True)
    if frame.empty:
        raise ValueError(f"The folder {str(path)!r} has no rows of data.")
    return table, pd.DataFrame({name: frame[found] for name, found in others.items()}, copy=False)
