"""Keeping a log's rare levels and extreme values out of the library's messages and tables."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from cme.data.columns import label_text
from cme.data.times import DATES, time_form
from cme.errors import Advice, Message, Row
from evaluation.report.privacy.disclosure import FEWEST_ROWS, WITHHELD, is_few
from evaluation.tables.names import quote

_QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_NUMERAL = re.compile(r"(?<![\w.'])-?\d+(\.\d+)?(e[-+]\d+)?(?!\w)")
_RANGE = re.compile(r"(?<= )-?\d[-+.e\d]* to -?\d[-+.e\d]*?(?=[.,]( |$))")
_CELL_ADDRESS = re.compile(r", (line|row|record) \d+(?=: )")
"""How the file readers say where a cell is: `Column 'town', line 7: ...`."""


@dataclass(frozen=True)
class _ColumnSummary:
    """What tells the rare values of a column, or of a part of one.

    Attributes:
        gaps: The number of missing values.
        counts: For a column of text, the rows of each level.
        tails: For a column of numbers, its ten lowest and ten highest, in order.
    """

    gaps: int
    counts: pd.Series | None = None
    tails: np.ndarray | None = None

    @classmethod
    def of(cls, column: pd.Series) -> _ColumnSummary:
        gaps = int(column.isna().sum())
        if column.dtype.kind == "m" or time_form(column) == DATES:
            return cls(gaps)
        if column.dtype.kind in "biuf":
            return cls(gaps, tails=_tails(column.dropna().to_numpy(float)))
        counts = column.value_counts()
        return cls(gaps, counts=counts[counts > 0].rename(index=label_text))

    @classmethod
    def merged(cls, parts: Sequence[_ColumnSummary]) -> _ColumnSummary:
        counts = [part.counts for part in parts if part.counts is not None]
        tails = [part.tails for part in parts if part.tails is not None]
        return cls(
            gaps=sum(part.gaps for part in parts),
            counts=pd.concat(counts).groupby(level=0, observed=True).sum() if counts else None,
            tails=_tails(np.concatenate(tails)) if tails else None,
        )


def _tails(values: np.ndarray) -> np.ndarray:
    if len(values) > 2 * FEWEST_ROWS:
        values = np.partition(values, [FEWEST_ROWS, -FEWEST_ROWS])
        values = np.append(values[:FEWEST_ROWS], values[-FEWEST_ROWS:])
    return np.sort(values)


def _summarise_part(frame: pd.DataFrame) -> dict[Hashable, _ColumnSummary]:
    return {name: _ColumnSummary.of(column) for name, column in frame.items()}


def _summarise(table: Any) -> dict[Hashable, _ColumnSummary]:
    """Each column's summary. A Dask frame is read once, a partition at a time."""
    if isinstance(table, pd.DataFrame):
        return _summarise_part(table)
    import dask

    (parts,) = dask.compute([dask.delayed(_summarise_part)(part) for part in table.to_delayed()])
    return {name: _ColumnSummary.merged([part[name] for part in parts]) for name in table.columns}


@dataclass
class Redactor:
    """Knows what fewer than `FEWEST_ROWS` rows of a log have. By default that is nothing.

    Attributes:
        quotations: Rare levels, as messages quote them.
        features: The rows of a table of balance that are about few rows, such as `town = Elm`.
        columns: Numeric columns that few rows fill, or in which few rows differ from the rest.
        extremes: The least and greatest values that are rare, as messages spell them.
        ranges: Ranges that end in such a value, as messages spell them.
        sparse: The features and numeric columns that few rows of some arm have, or lack. Until
            `withhold_sparse_cells` has found them it is None, and any feature may be one.
    """

    quotations: set[str] = field(default_factory=set)
    features: set[str] = field(default_factory=set)
    columns: set[str] = field(default_factory=set)
    extremes: set[str] = field(default_factory=set)
    ranges: set[str] = field(default_factory=set)
    sparse: set[str] | None = None

    @classmethod
    def of(cls, tables: Iterable[Any]) -> Redactor:
        """From a log's columns, in pandas or Dask frames."""
        summaries = {name: each for table in tables for name, each in _summarise(table).items()}
        redactor = cls()
        harmless = {repr(name) for name in summaries}
        for name, summary in summaries.items():
            if is_few(summary.gaps):
                redactor.features |= {f"{name} is missing", f"{name} = (missing)"}
            if summary.tails is not None and len(summary.tails):
                redactor._add_numbers(str(name), summary.tails)
            if summary.counts is not None:
                is_rare = summary.counts < FEWEST_ROWS
                redactor._add_levels(str(name), summary.counts.index[is_rare].tolist())
                harmless |= {repr(level) for level in summary.counts.index[~is_rare]}
        redactor.quotations -= harmless
        return redactor

    def _add_levels(self, name: str, levels: Sequence[str]) -> None:
        for level in levels:
            feature = f"{name} = {level}"
            self.features |= {feature, f"{name}={level}"}
            self.quotations |= {repr(feature), repr(level), quote(level)}

    def _add_numbers(self, name: str, tails: np.ndarray) -> None:
        low, high = tails[0], tails[-1]
        rare_ends = [end for end in (low, high) if np.sum(tails == end) < FEWEST_ROWS]
        self.extremes |= {format(end, style) for end in rare_ends for style in ("g", ".0f")}
        if rare_ends:
            self.withhold_range(low, high)
        _, counts = np.unique(tails, return_counts=True)
        if len(tails) - counts.max() < FEWEST_ROWS:
            self.columns.add(name)

    def withhold_range(self, low: float, high: float) -> None:
        self.ranges.add(f"{low:.4g} to {high:.4g}")

    def hides(self, feature: str) -> bool:
        """Whether a row of this name, in a table of balance or of compliers, is to be left out."""
        derived = (f"{name}{mark}" for name in self.columns for mark in (" (", " = ", " is "))
        return (
            feature in self.features
            or feature in self.columns
            or feature.startswith(tuple(derived))
        )

    def is_sparse(self, feature: str) -> bool:
        """Whether a feature's mean in an arm could give away a count of 1 to 9, or a few values."""
        if self.sparse is None:
            return True
        return feature in self.sparse or feature.rpartition(" (")[0] in self.sparse

    def table(self, by_feature: pd.DataFrame) -> pd.DataFrame:
        """A table of balance or of compliers, without the rows that `hides` names."""
        return by_feature.loc[[not self.hides(str(name)) for name in by_feature.index]]

    def message(self, text: str) -> Message:
        """A warning or a note without its rare levels, its extreme values and its rows' numbers."""
        parts = getattr(text, "parts", (text,))
        is_about_a_cell = any(isinstance(p, Row) or p is Advice.MARK_GAPS for p in parts)
        redacted = []
        for part in parts:
            if isinstance(part, Row):
                part = "one row"
            elif isinstance(part, str):
                part = self._text(part, is_about_a_cell)
            redacted.append(part)
        return Message(*redacted)

    def _text(self, text: str, is_about_a_cell: bool) -> str:
        text = _CELL_ADDRESS.sub("", text)
        text = _QUOTED.sub(lambda found: _unless_in(found[0], self.quotations), text)
        text = _RANGE.sub(lambda found: _unless_in(found[0], self.ranges), text)
        if is_about_a_cell:
            text = _NUMERAL.sub(lambda found: _unless_in(found[0], self.extremes), text)
        return text

    def data(self, data: Any, key: str = "") -> Any:
        """JSON data, with its messages and its tables of balance or of compliers redacted."""
        if key == "subgroups" and self.sparse is not None:  # their arms are smaller than the log's
            return replace(self, sparse=None).data(data, key)
        if isinstance(data, dict):
            return {name: self.data(value, key=name) for name, value in data.items()}
        if isinstance(data, list):
            if key in ("balance", "profile"):
                data = [row for row in data if not self.hides(_feature(row))]
            if key == "balance":
                data = [row for row in data if not self.is_sparse(_feature(row))]
            return [self.data(item, key=key) for item in data]
        is_message = isinstance(data, str) and key in ("warnings", "notes", "message")
        return self.message(data) if is_message else data


def _feature(row: dict[str, Any]) -> str:
    """The name of a row in a table of balance or of compliers."""
    return str(next(iter(row.values())))


def _unless_in(text: str, secrets: set[str]) -> str:
    return WITHHELD if text in secrets else text
