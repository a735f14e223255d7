"""From a path to a checked data frame."""

import csv
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError

from evaluation.tables.column import Column
from evaluation.tables.delimited import read_delimited
from evaluation.tables.formats import read_json_lines, read_parquet, read_workbook
from evaluation.tables.layout import Body
from evaluation.tables.names import Request, fold, quote
from evaluation.tables.numbers import Marks, find_marks
from evaluation.tables.options import ReadOptions
from evaluation.tables.roles import Values, read_context, read_labels, read_numeric
from evaluation.tables.totals import refuse_sums, refuse_totals_label

_READERS: dict[str, Callable[[Path, Request, ReadOptions], Body]] = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_workbook),
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
}
_DAMAGED = (
    OSError,
    EOFError,
    UnicodeError,
    zlib.error,
    csv.Error,
    pa.ArrowException,
    CalamineError,
)


def read_table(
    path: str | Path,
    *,
    context: Sequence[str] = (),
    numeric: Sequence[str] = (),
    labels: Sequence[str] = (),
    prefixes: Sequence[str] = (),
    options: ReadOptions | None = None,
) -> pd.DataFrame:
    """Read the requested columns of a CSV, TSV, Parquet, JSON Lines or .xlsx file.

    Args:
        path: The file. Its suffix gives the format, and text files may end in ``.gz``.
        context: Columns of numbers, booleans, dates or categories, with gaps allowed.
        numeric: Columns of finite numbers, such as the outcome.
        labels: Columns of ids with no gaps, such as the action: numbers, or else categories.
        prefixes: Every column that starts with one of these is read as numeric, and is named by
            the prefix as given and the rest as the file spells it.
        options: What settles an ambiguous file.

    Returns:
        The columns under their requested names. A name given in several roles is read once:
        as numeric before label, and as label before context.

    Raises:
        ValueError: One line that names the cause, the cell, and the flag that settles it.
    """
    options = options or ReadOptions()
    for name in options.categorical:
        if fold(name) not in map(fold, [*context, *labels]):
            raise ValueError(f"--categorical {quote(name)} is not a context or label column.")
    body = _read_body(Path(path), Request([*context, *labels, *numeric], prefixes), options)
    return checked_frame(body, context, numeric, labels, options)


def checked_frame(
    body: Body,
    context: Sequence[str],
    numeric: Sequence[str],
    labels: Sequence[str],
    options: ReadOptions,
) -> pd.DataFrame:
    """Convert each column by its role. One that has none was matched by a prefix: it is numeric."""
    as_text = {fold(name) for name in options.categorical}
    if options.skip_footer is None:
        refuse_totals_label(body)
    measured = (c for n, c in body.columns.items() if n not in labels and fold(n) not in as_text)
    file_marks = find_marks(measured, options, body.semicolons)

    values: dict[str, Values] = {}
    label_columns = []
    for name in list(body.columns):
        cells = body.columns.pop(name)  # so that its text is freed once it is converted
        column = Column(name, cells, body.positions, body.unit, options.skip_footer or 0)
        typed = pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type)
        marks = Marks(decimal=".") if typed else file_marks
        if name in labels and name not in numeric:
            values[name] = read_labels(column, marks, fold(name) in as_text)
            label_columns.append(column)
            continue
        if name in context and name not in numeric:
            values[name] = read_context(column, marks, options, fold(name) in as_text)
        else:
            values[name] = read_numeric(column, marks, options)
        if options.skip_footer != 0:
            refuse_sums(column, values[name])
        pa.default_memory_pool().release_unused()
    _align_labels(label_columns, values)
    return pd.DataFrame(values, copy=False)


def _read_body(path: Path, request: Request, options: ReadOptions) -> Body:
    if not request.names and not request.prefixes:
        raise ValueError("Name at least one column to read.")
    if not all(map(fold, [*request.names, *request.prefixes])):
        raise ValueError("A requested column name or prefix is empty.")
    reader = _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix, read_delimited)
    try:
        if not path.is_file():  # a pipe would lose the lines read in the search for the header
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise ValueError(f"{str(path)!r} {problem}.")
        body = reader(path, request, options)
    except _DAMAGED as error:
        fix = "--encoding" if isinstance(error, UnicodeError) else "suffix"
        raise ValueError(
            f"Cannot read {quote(path.name)}: {str(error)[:200]!r}. "
            f"Check that the file is whole and that its {fix} is right."
        ) from error
    if not len(body.positions):
        raise ValueError(f"{quote(path.name)} has no rows of data.")
    return body


def _align_labels(columns: list[Column], values: dict[str, Values]) -> None:
    """Keep a policy that takes only 10 and 20 as text when the actions are 10, 20 and none."""
    texts = [column for column in columns if isinstance(values[column.name], pd.Categorical)]
    for column in columns:
        if isinstance(values[column.name], np.ndarray) and any(
            pc.all(pc.is_in(column.levels, text.levels)).as_py() for text in texts
        ):
            values[column.name] = column.categories()
