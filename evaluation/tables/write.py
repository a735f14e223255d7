"""Writing a table a block at a time, as CSV or as Parquet."""

import csv
import gzip
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evaluation.tables.column import matches

CSV_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".csv.gz"), (".parquet", ".pq")

_FORMULA = r"^(?:[\t\r]|[\s\pZ]*[-+=@＝＋－＠](?s:.))"
_SIGNED_NUMBER = r"\s*[-+][\d.,]+([eE][-+]?\d+)?%?\s*"


class TableWriter(ExitStack):
    """Writes to `path`, in the format that `name` ends in. Use it in a `with` statement.

    Attributes:
        escaped: How many cells of a CSV got an apostrophe, so that no spreadsheet runs them.
    """

    def __init__(self, path: Path, name: str) -> None:
        super().__init__()
        self.path, self.name, self.escaped = path, name.lower(), 0
        self._writer: Any = None

    def write(self, table: pa.Table) -> None:
        """Add some rows. Every block has the first one's names and types."""
        if self.name.endswith(PARQUET_SUFFIXES):
            if self._writer is None:
                self._writer = self.enter_context(pq.ParquetWriter(self.path, table.schema))
            self._writer.write_table(table)
            return
        if self._writer is None:
            opener: Any = gzip.open if self.name.endswith(".gz") else open
            file = self.enter_context(opener(self.path, "wt", encoding="utf-8", newline=""))
            self._writer = csv.writer(file)
            self._writer.writerow(self._as_text(pa.chunked_array([table.column_names])))
        self._writer.writerows(zip(*map(self._as_text, table.columns), strict=True))

    def _as_text(self, cells: pa.ChunkedArray) -> np.ndarray:
        """Each cell as text, with an apostrophe before any that would start a formula."""
        texts = _texts(cells)
        written = np.array(texts, dtype=object)
        rows = np.flatnonzero(pc.match_substring_regex(texts, _FORMULA))
        rows = rows[~matches(texts.take(rows), _SIGNED_NUMBER)]
        written[rows] = "'" + written[rows]
        self.escaped += len(rows)
        return written


def _texts(cells: pa.ChunkedArray) -> pa.Array:
    """Any column as text, with a gap as the empty text."""
    if pa.types.is_duration(cells.type):  # a cast would give a count without its unit
        durations = cells.to_pandas()
        return pa.array(durations.map(str).where(durations.notna(), ""), pa.string())
    try:
        return cells.cast(pa.string()).fill_null("").combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, records and bytes
        return pa.array(["" if value is None else str(value) for value in cells.to_pylist()])
