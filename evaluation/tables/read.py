"""From a path to a checked data frame."""

import csv
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError

from evaluation.tables.arrow import read_feather, read_parquet
from evaluation.tables.column import Column, Values, matches
from evaluation.tables.compression import format_suffix, is_compressed
from evaluation.tables.dates import time_order
from evaluation.tables.delimited import open_delimited
from evaluation.tables.json_records import read_json
from evaluation.tables.labelled import READSTAT, read_labelled
from evaluation.tables.layout import Body, Grid
from evaluation.tables.names import Request, fold, quote
from evaluation.tables.numbers import Marks
from evaluation.tables.options import ReadOptions
from evaluation.tables.plain import plain_body
from evaluation.tables.roles import read_amounts, read_context, read_labels, read_numeric
from evaluation.tables.totals import refuse_sums, refuse_totals_label
from evaluation.tables.workbook import open_workbook

Reader = Callable[[Path, Request, ReadOptions], Body | Grid]
_READERS: dict[str, Reader] = {
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".feather", ".arrow"), read_feather),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), open_workbook),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys(READSTAT, read_labelled),
}
_DAMAGED = (
    OSError,
    EOFError,
    UnicodeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    csv.Error,
    json.JSONDecodeError,
)


def read_table(
    path: str | Path,
    *,
    context: Sequence[str] = (),
    numeric: Sequence[str] = (),
    labels: Sequence[str] = (),
    prefixes: Sequence[str] = (),
    options: ReadOptions | None = None,
    gaps: Sequence[str] = (),
) -> pd.DataFrame:
    """Read the requested columns of a text, Parquet, Feather, JSON, Excel, Stata, SPSS or SAS file.

    The header is the row with the most requested names, among the first 100 lines. Empty rows and
    repeats of it are skipped. A row is refused as totals if it is the last and starts with a word
    such as `Total`, or if it holds the sum of all the cells above or below it.

    **Numbers.** A decimal comma or grouped digits are read where some cell has only one reading:
    `0,5` and `2.641,91` do, and `1,234` does not. One currency sign is dropped, `12.5%` is 0.125,
    `$ -` is 0, `($5)` is −5, and yes and no are 1 and 0.

    **Labels.** Ids with a leading zero, or too long for 64 bits, stay text. Over 20 different
    fractions are doses, and may have a currency or a percent sign. Among text, `None` and `NA` are
    labels. Unless the column is `categorical`, these are refused: `NA` among numbers, near twins
    (`mail`, `Mail`), one number in two spellings (`1.1`, `1.10`), and ids that a spreadsheet
    rounded (`1.23457E+15`).

    **Context.** `NA`, `n/a`, `#N/A`, `NaN`, `null` and `None` are gaps, except among categories. If
    half of a column looks like numbers or dates, a cell that cannot be read is an error, so one
    stray word never turns it into categories. A column of bands alone, such as `<20`, `20-50` and
    `50+`, is categories. `08:24` is a clock time, and a column with a cell such as `26:30` holds
    durations; both are hours and minutes.

    **Dates** keep a time zone or an offset other than UTC. A column of several offsets holds
    `datetime` objects.

    **Value labels** of Stata and SPSS are read in a label column, and in a context column whose
    every value has one. Other columns keep their numbers, so `99 "refused"` needs `missing=["99"]`,
    unless the file declares it missing. Labels of yes and no are 1 and 0, whatever their codes.
    SAS catalogues of formats are not read.

    Args:
        path: The file. Its suffix gives the format, and text files may be compressed.
        context: Columns of numbers, booleans, dates or categories, with gaps allowed.
        numeric: Columns of finite numbers, such as the outcome.
        labels: Columns of ids with no gaps, such as the action: numbers, or else categories.
        prefixes: Every column that starts with one of these is read as numeric, and is named by
            the prefix as given and the rest as the file spells it.
        options: What settles an ambiguous file.
        gaps: The numeric columns in which a gap is NaN, and no error.

    Returns:
        The columns under their requested names. A name given in several roles is read once:
        as numeric before label, and as label before context.

    Raises:
        ValueError: One line that names the cause, the cell, and the flag that settles it.
    """
    request = Request(context=context, numeric=numeric, labels=labels, prefixes=prefixes, gaps=gaps)
    return read_requested(Path(path), request, options or ReadOptions())


def read_requested(path: Path, request: Request, options: ReadOptions) -> pd.DataFrame:
    """`read_table`, with the columns' roles as one value."""
    for name in options.categorical:
        if fold(name) not in map(fold, [*request.context, *request.labels]):
            raise ValueError(f"--categorical {quote(name)} is not a context or label column.")
    names = [*request.names, *request.prefixes]
    if not (names and all(map(fold, names))):
        raise ValueError("Name at least one column to read, and leave no name or prefix empty.")
    return checked_frame(read_body(path, request, options), request, options)


def read_body(path: Path, request: Request, options: ReadOptions) -> Body:
    """The requested columns, as the file holds them."""
    with readable(path):
        body = reader_of(path)(path, request, options)
        if isinstance(body, Grid):
            plain = None
            if not options.skip_footer:
                plain = plain_body(path, body, request, encoding=options.encoding)
            body = plain or body.body(request, body.data_rows(options))
        elif options.skip_footer:
            body.positions = body.positions[: -options.skip_footer]
            body.columns = {n: cells[: len(body.positions)] for n, cells in body.columns.items()}
    if not len(body.positions):
        raise ValueError(f"{quote(path.name)} has no rows of data.")
    return body


def reader_of(path: Path) -> Reader:
    """The reader for a file, by its suffix. Only text, JSON and Stata may be compressed."""
    suffix = format_suffix(path)
    reader = _READERS.get(suffix, open_delimited)
    is_streamed = reader in (open_delimited, read_json) or suffix == ".dta"
    if is_compressed(path) and (suffix == ".tar" or not is_streamed):
        raise ValueError(f"Cannot read {path.name!r}: it holds a {suffix} file. Unpack it first.")
    return reader


@contextmanager
def readable(path: Path, name: str = "") -> Iterator[None]:
    """While the file is read, a cell may have any length, and damage is one plain error."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{str(path)!r} {problem}.")
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    except (*_DAMAGED, pa.ArrowInvalid, pa.ArrowNotImplementedError, CalamineError) as error:
        fix = "--encoding" if isinstance(error, UnicodeError) else "suffix"
        raise ValueError(
            f"Cannot read {name or path.name!r}: {str(error)[:200]!r}. "
            f"Check that the file is whole and that its {fix} is right."
        ) from error
    finally:
        csv.field_size_limit(limit)


def checked_frame(body: Body, request: Request, options: ReadOptions) -> pd.DataFrame:
    """Convert each column by its role."""
    as_text = {fold(name) for name in options.categorical}
    if options.skip_footer is None:
        refuse_totals_label(body)
    unmeasured = {*request.labels, *request.ordered}
    measured = (n for n in body.columns if n not in unmeasured and fold(n) not in as_text)
    file_marks = Marks.of((body.columns[name] for name in measured), options, body.semicolons)

    values: dict[str, Values] = {}
    label_columns = []
    may_be_doses = []
    for name in list(body.columns):
        cells = body.columns.pop(name)  # so that its text is freed once it is converted
        column = Column(
            name, cells, body.positions, unit=body.unit, skipped_footer=options.skip_footer or 0
        )
        marks = file_marks if column.is_text else Marks(decimal=".")
        role = request.role(name)
        if role == "ordered":
            values[name] = time_order(column, options.date_format)
            continue
        if role == "label":
            values[name] = read_labels(column, marks, as_text=fold(name) in as_text)
            label_columns.append(column)
            if fold(name) not in as_text:
                may_be_doses.append((column, marks))
            continue
        if role == "context":
            values[name] = read_context(column, marks, options, as_text=fold(name) in as_text)
        else:
            values[name] = read_numeric(column, marks, options, gaps=name in request.gaps)
        if options.skip_footer != 0 and values[name].dtype == float:
            refuse_sums(column, values[name])
        pa.default_memory_pool().release_unused()
    _align_doses(may_be_doses, values)
    _align_labels(label_columns, values)
    return pd.DataFrame(values, copy=False)


def _align_doses(columns: list[tuple[Column, Marks]], values: dict[str, Values]) -> None:
    """Read a policy that takes only 10% and 20% as numbers when the actions are such doses."""
    signed = [each for each in columns if matches(each[0].levels, r".*[%\p{Sc}].*").any()]
    if any(isinstance(values[column.name], np.ndarray) for column, _ in signed):
        for column, marks in signed:
            if (amounts := read_amounts(column, marks)) is not None:
                values[column.name] = amounts


def _align_labels(columns: list[Column], values: dict[str, Values]) -> None:
    """Keep a policy that takes only 10 and 20 as text when the actions are 10, 20 and none."""
    texts = [column for column in columns if isinstance(values[column.name], pd.Categorical)]
    for column in columns:
        if isinstance(values[column.name], np.ndarray) and any(
            pc.all(pc.is_in(column.levels, text.levels)).as_py() for text in texts
        ):
            values[column.name] = column.categories()
