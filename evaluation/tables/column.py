"""One column's cells, its distinct spellings, and errors that name a cell."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evaluation.tables.names import MissingValue, quote

_GAPS = ("", "NA", "N/A", "#N/A", "<NA>", "NaN", "NaT", "null", "None", r"\N")
GAPS = sorted({case(gap) for gap in _GAPS for case in (str, str.lower, str.upper)})
_FOOTER_ROWS = 3


Values: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Which texts match the pattern from end to end."""
    return np.asarray(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


@dataclass
class Column:
    """A column of a file. Checks run once for each distinct spelling (level), not for each row."""

    name: str
    cells: pa.ChunkedArray
    positions: np.ndarray
    unit: str
    skipped_footer: int

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        """The cells as codes into their distinct texts. A null or a NaN is the empty text."""
        try:
            text = self.cells.cast(pa.large_string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise ValueError(
                f"Column {quote(self.name)} holds {quote(str(self.cells.type))}. "
                "Store it as numbers, text, booleans or dates."
            ) from None
        if pa.types.is_floating(self.cells.type):
            text = pc.if_else(pc.is_nan(self.cells), "", text)
        return text.fill_null("").combine_chunks().dictionary_encode()

    @cached_property
    def levels(self) -> pa.Array:
        """The spellings, without padding."""
        text = self._encoded.dictionary
        if not pc.all(pc.string_is_ascii(text)).as_py():  # pyarrow 17's own NFC decomposes accents
            text = pa.array([normalize("NFC", level) for level in text.to_pylist()], text.type)
        return pc.utf8_trim_whitespace(text)

    @property
    def is_text(self) -> bool:
        """Whether the file holds the cells as text, and not in a type of their own."""
        kind = self.cells.type
        return not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind))

    @property
    def codes(self) -> np.ndarray:
        """Each row's level."""
        return np.asarray(self._encoded.indices)

    def among(self, spellings: list[str]) -> np.ndarray:
        """Which levels are one of these spellings."""
        return np.asarray(pc.is_in(self.levels, pa.array(spellings, self.levels.type)))

    def mostly(self, marked: np.ndarray, among: np.ndarray) -> bool:
        """Whether the `marked` levels are half of those in `among`, or have half their rows."""
        rows = np.bincount(self.codes)
        hits = marked & among
        return bool(hits.any()) and bool(
            2 * hits.sum() >= among.sum() or 2 * rows[hits].sum() >= rows[among].sum()
        )

    def categories(self, gaps: np.ndarray | None = None) -> pd.Categorical:
        """The cells as text, with no value at the levels marked as gaps."""
        text = self.levels.to_pandas()
        return pd.Categorical(text if gaps is None else text.mask(gaps)).take(self.codes)

    @property
    def or_text(self) -> str:
        """The end of a message whose other fix is to read the column as text."""
        return f", or pass --categorical {quote(self.name)} to keep the text."

    def _first(self, rows: np.ndarray) -> str:
        """The place and the text of the first marked row, to start a message."""
        row = rows.argmax()
        text = self.levels[self.codes[row]].as_py()
        place = f"Column {quote(self.name)}, {self.unit} {self.positions[row]}"
        return f"{place}: {quote(text) if text else 'the cell'}"

    def warn(self, levels: np.ndarray, problem: str) -> None:
        if levels.any():
            warnings.warn(f"{self._first(levels[self.codes])} {problem}", stacklevel=6)

    def refuse(self, levels: np.ndarray, problem: str) -> None:
        """Raise for the first cell at any of the marked levels."""
        if levels.any():
            self.refuse_rows(levels[self.codes], problem)

    def refuse_rows(self, rows: np.ndarray, problem: str, gap: bool = False) -> None:
        """Raise for the first marked row. `gap` says that the problem is a missing value."""
        if rows.any():
            n_above = int(rows.argmax())
            n_from_here = len(rows) - n_above
            if n_from_here <= min(_FOOTER_ROWS, n_above):
                footer = n_from_here + self.skipped_footer
                problem += f" If this row starts a footer, pass --skip-footer {footer}."
            message = f"{self._first(rows)} {problem}"
            raise MissingValue(message, self.name) if gap else ValueError(message)
