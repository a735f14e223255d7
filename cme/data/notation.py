"""How a log wrote each column, so that a rule reads new rows as it read the log's."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api import types

from cme.data.columns import Label, label_text
from cme.data.times import DATES, in_utc, time_form
from cme.data.zones import in_stated_zones
from cme.errors import Argument, InputError

NUMBERS, BOOLEANS, TEXT = "numbers", "booleans", "text"
TRUTHS = {True: ("true", "yes", "1", "1.0"), False: ("false", "no", "0", "0.0")}
"""The spellings of each boolean, in lower case."""


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How the log wrote one column.

    Attributes:
        holds: `NUMBERS`, `BOOLEANS`, `TEXT`, or a `time_form`. If None, cells count as they are.
        header: The file's own spelling of the column's name.
        missing: Further spellings of a gap, such as "99" or "?".
        decimal: The decimal mark, if the file showed one.
        thousands: The mark between groups of digits, if it was a point or a comma.
        date_format: The `strptime` format, for dates that were not ISO 8601.
        zoned: Whether the file's dates stated a time zone.
    """

    holds: str | None = None
    header: str | None = None
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    zoned: bool = False

    @classmethod
    def of(cls, column: pd.Series, kind: str) -> Notation:
        """What a column in memory shows of itself. `kind` is its `column_kind`."""
        if kind == "time":
            return cls(holds=time_form(column))
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = column.cat.categories
        inferred = types.infer_dtype(column, skipna=True)
        if inferred == "boolean":
            return cls(holds=BOOLEANS)
        is_numeric = kind == "number" or inferred in ("integer", "floating")
        return cls(holds=NUMBERS if is_numeric else TEXT)

    @property
    def missing_numbers(self) -> list[float]:
        """The spellings of a gap that are numbers."""
        numbers = pd.to_numeric(list(self.missing), errors="coerce").astype(float)
        return [number for number in numbers.tolist() if np.isfinite(number)]

    @property
    def missing_dates(self) -> list[str]:
        """The spellings of a gap that are ISO 8601 dates."""
        return [text for text in self.missing if re.fullmatch(r"\d{4}-\d\d-\d\d([T ].+)?", text)]

    def read(self, column: pd.Series) -> pd.Series:
        """The column with its gaps marked, and each level in one spelling."""
        if self.holds is None:
            return column
        if self.holds == TEXT:
            return _map_levels(column, self._level)
        if self.holds == BOOLEANS:
            return _map_levels(column, self._truth)
        if column.dtype.kind in "OU":
            column = _map_levels(column, self._cell)
        if self.holds == NUMBERS:
            return column.mask(column.isin(self.missing_numbers)) if self.missing else column
        if column.isna().all():
            return column
        return self._read_times(column)

    def _is_gap(self, value: Label) -> bool:
        """Whether a cell is blank, or is one of the log's spellings of a gap."""
        return label_text(value).strip() in ("", *self.missing)

    def _cell(self, value: Label) -> Label:
        return None if self._is_gap(value) else value

    def _level(self, value: Label) -> Label:
        if self._is_gap(value):
            return None
        return level_spelling(value) if isinstance(value, str) else value

    def _truth(self, value: Label) -> Label:
        """True or False for one of their spellings, None for a gap, and else the cell itself."""
        word = label_text(value).strip().lower()
        found = [truth for truth, words in TRUTHS.items() if word in words]
        return found[0] if found else self._cell(value)

    def _read_times(self, column: pd.Series) -> pd.Series:
        """A column of dates or times, read in the log's format and with its codes for a gap."""
        form = time_form(column)
        if form is not None and (form == DATES) != (self.holds == DATES):
            problem = f" holds {form}, but in the log it held {self.holds}."
            raise InputError(Argument("X", column=column.name), problem)
        if self.date_format and types.infer_dtype(column, skipna=True) == "string":
            dates = pd.to_datetime(column, format=self.date_format, errors="coerce", utc=True)
            if dates.count() == column.count():
                stated = in_stated_zones(dates.dt.tz_localize(None).to_numpy(), column)
                column = pd.Series(stated, column.index, name=column.name)
        if form == DATES and self.missing_dates:
            codes = pd.to_datetime(self.missing_dates, format="ISO8601", errors="coerce", utc=True)
            column = column.mask(in_utc(column).isin(codes))
        return column


def level_spelling(text: str) -> str:
    """The text without padding, with composed accents, and with 1.0 written as 1."""
    text = unicodedata.normalize("NFC", text).strip()
    return text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text


def level_spellings(level: str) -> list[str]:
    """The unpadded texts whose `level_spelling` is this level."""
    if re.fullmatch(r"-?\d+", level):
        return [level, f"{level}.0"]
    return list(dict.fromkeys([level, unicodedata.normalize("NFD", level)]))


def _map_levels(column: pd.Series, function: Callable[[Label], Label]) -> pd.Series:
    """`function` of each cell, called once for each distinct value. None stands for a gap."""
    codes, found = pd.factorize(column)
    levels = found.tolist()
    mapped = [function(level) for level in levels]
    if all(type(new) is type(old) and new == old for new, old in zip(mapped, levels, strict=True)):
        return column
    cells = np.fromiter([*mapped, None], dtype=object)[codes]
    return pd.Series(cells, column.index, dtype=object, name=column.name)
