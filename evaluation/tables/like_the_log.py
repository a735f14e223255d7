"""The columns that a stored rule reads: how the log's file wrote them, and reading others alike."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from cme.data.notation import BOOLEANS, NUMBERS, Notation
from cme.data.times import DATES
from evaluation.tables import numbers
from evaluation.tables.clocks import read_clocks
from evaluation.tables.column import GAPS, Column, Values
from evaluation.tables.dates import ISO_8601, has_time_zone, read_dates
from evaluation.tables.names import Request, quote
from evaluation.tables.numbers import Marks
from evaluation.tables.options import ReadOptions
from evaluation.tables.read import read_body
from evaluation.tables.roles import read_numbers, read_typed_times
from evaluation.tables.stream import TablePart, read_blocks


@dataclass
class ColumnReader:
    """Reads one column, a block at a time, as the `kind` of column that the log held.

    The first block that shows a decimal mark or an order of day and month settles it for all the
    others, so that a spelling never has two readings. Where a cell such as 1,234 or 01/02/2024
    leaves that open, the log's notation decides.
    """

    kind: str
    logged: Notation
    options: ReadOptions
    marks: Marks | None = field(default=None, init=False)
    date_format: str | None = field(default=None, init=False)

    @property
    def missing(self) -> list[str]:
        return [*self.logged.missing, *self.options.missing]

    def read(self, column: Column, file_marks: Marks) -> Values:
        if self.kind == "time":
            return self._times(column)
        if self.kind == "number" or self.logged.holds in (NUMBERS, BOOLEANS):
            return self._numbers(column, file_marks)
        return column.categories(column.among(["", *self.missing]))

    def _numbers(self, column: Column, file_marks: Marks) -> np.ndarray:
        if pa.types.is_duration(column.cells.type) and self.logged.holds is None:
            # A policy file of version 1 took durations as counts of the file's own unit.
            return np.array(column.cells.cast(pa.int64()), dtype=float)
        if pa.types.is_temporal(column.cells.type):
            raise ValueError(
                f"Column {quote(column.name)} held plain numbers in the log, but here it holds "
                "times. Write it as the log did, or learn the rule again."
            )
        marks = None
        if column.is_text:
            usual = Marks(decimal=self.logged.decimal, thousands=self.logged.thousands)
            marks = self.marks = self.marks or numbers.settled_marks(column, file_marks, usual)
        values, unread = read_numbers(column, marks or Marks(decimal="."), self.missing)
        column.refuse(unread, self._unlike("numbers"))
        column.refuse_rows(np.isinf(values), "is infinite. Fix it, or pass it to --missing.")
        return values

    def _times(self, column: Column) -> Values:
        if (typed := read_typed_times(column, self.missing)) is not None:
            return typed
        filled = ~column.among([*GAPS, *self.missing])
        given = self.date_format or self.options.date_format
        if dates := read_dates(column, filled, given, usual=self.logged.date_format):
            self.date_format = dates.form
            return dates.rows(column)
        if (clocks := read_clocks(column, filled)) is not None:
            return np.asarray(clocks[column.codes])
        column.refuse(filled, self._unlike(self.logged.holds or "times"))
        return np.full(len(column.cells), np.nan)

    @staticmethod
    def _unlike(held: str) -> str:
        return (
            f"is not like the {held} that the column held in the log. Write it as the log did, "
            "or pass it to --missing if it is a gap."
        )


def read_columns(
    block: TablePart, readers: Mapping[str, ColumnReader], options: ReadOptions
) -> pd.DataFrame:
    """The block's columns of those names."""
    body = block.body(list(readers))
    marks = Marks.of(body.columns.values(), options, body.semicolons)
    values = {name: reader.read(body.column(name), marks) for name, reader in readers.items()}
    return pd.DataFrame(values, index=pd.RangeIndex(len(body.positions)))


def log_notations(
    path: Path, known: Mapping[str, Notation], others: Sequence[str], options: ReadOptions
) -> dict[str, Notation]:
    """`known`, with what only the log's file shows.

    `others` names the log's other columns of numbers, whose decimal marks count as evidence.
    """
    request = Request([*known, *others])
    if path.is_dir():  # it may be larger than memory, and its text is never parsed
        body = next(read_blocks(path, request, options)).body(request.names)
    else:
        with warnings.catch_warnings(action="ignore"):  # the first reading gave them
            body = read_body(path, request, options)
    file_marks = Marks.of(body.columns.values(), options, body.semicolons)

    found = {}
    for name, notation in known.items():
        column = body.column(name)
        notation = replace(notation, header=body.headers[name], missing=tuple(options.missing))
        if notation.holds == NUMBERS and column.is_text:
            if numbers.plain_floats(column.cells, file_marks, options.missing) is not None:
                column = replace(column, cells=column.cells[: numbers.SAMPLE_ROWS])  # they show all
            marks = numbers.settled_marks(column, file_marks, usual=Marks()) or Marks()
            notation = replace(notation, decimal=marks.decimal, thousands=marks.thousands)
        elif notation.holds == DATES:
            notation = replace(notation, zoned=has_time_zone(column))
            filled = ~column.among([*GAPS, *options.missing])
            dates = read_dates(column, filled, options.date_format) if column.is_text else None
            if dates and dates.form != ISO_8601:
                notation = replace(notation, date_format=dates.form)
        found[name] = notation
    return found
