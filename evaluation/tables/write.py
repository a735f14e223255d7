"""Writing a table a block at a time, as CSV or as Parquet."""

import csv
import gzip
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evaluation.tables.column import matches

CSV_SUFFIXES = (".csv", ".csv.gz")
PARQUET_SUFFIXES = (".parquet", ".pq")

GZIP_LEVEL = 6  # gzip's own default. Python's 9 takes several times as long

_FORMULA = r"^(?:[\t\r]|[\s\pZ]*[-+=@＝＋－＠](?s:.))"
_SIGNED_NUMBER = r"\s*[-+][\d.,]+([eE][-+]?\d+)?%?\s*"


class TableWriter(ExitStack):
    """Writes to `path`, in the format that `name` ends in. Use it in a `with` statement.

    Attributes:
        escaped: How many cells of a CSV got an apostrophe, so that no spreadsheet runs them.
    """

    def __init__(self, path: Path, name: str) -> None:
        super().__init__()
        self.path = path
        self.name = name.lower()
        self.escaped = 0
        self._writer: Any = None

    def write(self, table: pa.Table) -> None:
        """Add some rows. Every block has the first one's names and types."""
        if self.name.endswith(PARQUET_SUFFIXES):
            import pyarrow.parquet as pq

            if self._writer is None:
                self._writer = self.enter_context(pq.ParquetWriter(self.path, table.schema))
            self._writer.write_table(table)
            return
        if self._writer is None:
            self._writer = self.enter_context(self.path.open("wb"))
            if self.name.endswith(".gz"):
                packed = gzip.GzipFile("", "wb", GZIP_LEVEL, self._writer)
                self._writer = self.enter_context(packed)
            self._write_lines([pa.chunked_array([[name]]) for name in table.column_names])
        self._write_lines(table.columns)

    def _write_lines(self, columns: list[pa.ChunkedArray]) -> None:
        """Add rows to a CSV, as RFC 4180 has them."""
        cells = [self._as_cells(column) for column in columns]
        if len(cells) == 1:  # a lone empty cell would be a blank line
            cells = [pc.if_else(pc.equal(cells[0], ""), '""', cells[0])]
        lines = pc.binary_join_element_wise(*cells, ",")
        self._writer.write(_bytes_of(pc.binary_join_element_wise(lines, "", "\r\n")))

    def _as_cells(self, column: pa.ChunkedArray) -> pa.Array:
        """Each cell as text, with an apostrophe before any that would start a formula, and in
        quotes if it needs them."""
        texts = _texts(column)
        is_formula = pc.match_substring_regex(texts, _FORMULA)
        if is_formula.true_count:
            is_formula = pc.and_not(is_formula, pa.array(matches(texts, _SIGNED_NUMBER)))
        if is_formula.true_count:
            self.escaped += is_formula.true_count
            texts = pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
        content = _bytes_of(texts).to_pybytes()
        if not any(mark in content for mark in b',"\r\n'):
            return texts
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(texts, r'[,"\r\n]'), quoted, texts)


def written_names(path: Path) -> list[str]:
    """The columns of a file that a `TableWriter` may have written; none, if it cannot have."""
    name = path.name.lower()
    try:
        if name.endswith(PARQUET_SUFFIXES):
            import pyarrow.parquet as pq

            return list(pq.read_schema(path).names)
        opener: Any = gzip.open if name.endswith(".gz") else open
        with opener(path, "rt", encoding="utf-8", newline="") as file:
            return next(csv.reader(file), [])
    except (ValueError, OSError, EOFError, csv.Error):
        return []


def _bytes_of(texts: pa.Array) -> pa.Buffer:
    """All the texts, one after another, in UTF-8."""
    whole = pa.ListArray.from_arrays([0, len(texts)], texts)
    return pc.binary_join(whole, "")[0].as_buffer()


def _texts(cells: pa.ChunkedArray) -> pa.Array:
    """Any column as text, with a gap as the empty text."""
    if pa.types.is_duration(cells.type):  # a cast would give a count without its unit
        durations = cells.to_pandas()
        return pa.array(durations.map(str).where(durations.notna(), ""), pa.string())
    try:
        return cells.cast(pa.string()).fill_null("").combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, records and bytes
        return pa.array(["" if value is None else str(value) for value in cells.to_pylist()])
