"""From a file or a Parquet folder, and the flags that name its columns, to frames."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pandas as pd
import typer

from evaluation.cli.running import complain, progress
from evaluation.tables import ReadOptions, read_table
from evaluation.tables.folder import read_folder, require_dask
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


def require_context(columns: Sequence[str], randomized: bool = False) -> None:
    if not columns and not randomized:
        complain(
            "Missing option '--context'. Name the columns that were known before the action or, "
            "for an A/B test, pass --randomized."
        )
        raise typer.Exit(2)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    require_dask("dask", "distributed")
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
    gaps: Sequence[str] = (),
) -> tuple[Any, pd.DataFrame]:
    """The context, which for a folder stays on disk, and a frame that holds the other columns.

    `extra` columns are read as context is, but are no part of it. A name of None is skipped.
    With no `context` columns, the context is None. `gaps` are numeric columns that may have some.
    """
    measured, named, loose = ([n for n in ns if n is not None] for ns in (numeric, labels, extra))
    progress("Reading the log")
    if path.is_dir():
        return read_folder(path, context, Request(loose, measured, named, prefixes, gaps), options)
    roles = {"numeric": measured, "labels": named, "prefixes": prefixes, "gaps": gaps}
    frame = read_table(path, context=[*context, *loose], options=options, **roles)
    return frame[list(context)] if context else None, frame
