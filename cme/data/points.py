"""A table as the points that a kernel reads, with types and levels learned from a sample."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from cme.compute.backend import HOST, Array, Backend
from cme.compute.blocks import Columns
from cme.data.columns import numbers
from cme.data.encoder import Encoder
from cme.data.table import Contexts
from cme.errors import Argument, InputError

BLOCK_ROWS = 100_000  # checked for new levels at once; pandas is slow on shorter blocks
GAP_ADVICE = "Fill the gaps, or use the default kernel."


@dataclass(frozen=True)
class PointReader:
    """Takes a frame to the (n, d) points that a kernel reads.

    If they are `scaled`, they are the `encoder`'s features. Otherwise each column keeps its scale,
    with a category as its level's number, and gaps are refused. With no encoder, all are numbers.
    """

    encoder: Encoder | None
    scaled: bool

    def _read(self, frame: pd.DataFrame) -> np.ndarray:
        if self.encoder is None:
            return numbers(frame, "X", gaps=True)
        return self.encoder(frame) if self.scaled else self.encoder.codes(frame)

    def whole(self, frame: pd.DataFrame) -> np.ndarray:
        """All of a table's rows, so that an error can name the row."""
        return numbers(self._read(frame), "X", GAP_ADVICE)

    def __call__(
        self, frame: pd.DataFrame, dtype: str = "float64", backend: Backend = HOST
    ) -> Array:
        """Some of a table's rows. Their numbers are not known, so an error names the column."""
        points = self._read(frame)
        if (gaps := np.isnan(points).any(axis=0)).any():
            names = (self.encoder.align(frame) if self.encoder else frame).columns
            raise InputError(Argument("X", column=names[gaps.argmax()]), " has gaps. ", GAP_ADVICE)
        return backend.put(points, dtype)


def _firsts(encoder: Encoder, frame: pd.DataFrame) -> pd.DataFrame:
    """The first row of each level that the encoder lacks. Numbers are all one level, and gaps
    another."""
    frame = encoder.align(frame)
    kept = np.zeros(len(frame), bool)
    for name, novel in encoder.novel(frame).items():
        column = frame[name][novel]
        levels = column.isna() if column.dtype.kind in "fiumM" else column
        kept[np.flatnonzero(novel)[~levels.duplicated().to_numpy()]] = True
    return frame[kept]


def _block_firsts(
    encoder: Encoder, first_row: int, frame: pd.DataFrame, columns: Columns
) -> list[pd.DataFrame]:
    """One block's `_firsts`, indexed by their positions in the whole table."""
    positions = pd.RangeIndex(first_row, first_row + len(frame))
    return [_firsts(encoder, frame.set_axis(positions))]


def novel_rows(table: Contexts, encoder: Encoder) -> pd.DataFrame:
    """A row for each level or gap that the encoder never saw, indexed by position. One pass."""
    found = table.source.run(partial(_block_firsts, encoder), {}, BLOCK_ROWS, Backend())
    return _firsts(encoder, pd.concat(found))


def sample_with_all_levels(
    table: Contexts, rows: np.ndarray
) -> tuple[np.ndarray, pd.DataFrame, Encoder]:
    """`rows` and a row for each level or gap that they miss, with their frame and its encoder."""
    frame = table.take(rows)
    encoder = Encoder.fit(frame)
    if len(rows) == table.n_rows or not len(more := novel_rows(table, encoder)):
        return rows, frame, encoder
    frame = pd.concat([frame, more])
    return np.append(rows, more.index), frame, Encoder.fit(frame)
