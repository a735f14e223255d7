"""What a stored policy remembers of the log's columns: their types, scales and ranges."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.columns import Label
from cme.data.encoder import Encoder
from cme.data.kinds import CategoryColumn, NumberColumn, as_floats
from cme.data.table import TableLike, as_frame, is_dask
from cme.errors import InputError
from cme.storage import storable

MARGIN = 0.05  # of a column's range: so little beyond it is no surprise

storable("encoder")(Encoder)
storable("number column")(NumberColumn)
storable("category column")(CategoryColumn)


def _widened(low: float, high: float) -> tuple[float, float]:
    """By the margin, and then to a coarse grid, so that the extreme rows cannot be worked out."""
    margin = MARGIN * (high - low)
    step = 2 ** np.ceil(np.log2(margin))
    return float((low - margin) // step * step), float(((high + margin) // step + 1) * step)


@storable("context columns")
@dataclass(frozen=True, eq=False)
class Contexts:
    """`ranges` holds the least and the greatest value that the log supports, for each number.
    If only some of the log's columns are read, `logged` names them all, to place an array's."""

    encoder: Encoder
    ranges: dict[Label, tuple[float, float]]
    logged: tuple[Label, ...] = ()

    @classmethod
    def fit(cls, encoder: Encoder, frame: pd.DataFrame) -> Contexts:
        ranges = {}
        for column in encoder.columns:
            if isinstance(column, NumberColumn) and column.scales:
                values = as_floats(frame[column.name], column.kind)
                ranges[column.name] = _widened(np.nanmin(values), np.nanmax(values))
        return cls(Encoder(encoder.columns), ranges)

    def only(self, names: Container[Label]) -> Contexts:
        """With nothing of the other columns but their names."""
        columns = [column for column in self.encoder.columns if column.name in names]
        ranges = {name: ends for name, ends in self.ranges.items() if name in names}
        return Contexts(Encoder(columns), ranges, tuple(self.kinds))

    @property
    def kinds(self) -> dict[Label, str]:
        """Each column's kind: "number", "time" or "category"."""
        columns = self.encoder.columns
        return {c.name: c.kind if isinstance(c, NumberColumn) else "category" for c in columns}

    def frame(self, X: TableLike) -> pd.DataFrame:
        """The columns that are read, from any table: by name, or an array's by position."""
        if self._is_one_row(X):
            X = pd.DataFrame([dict(X)])
        if is_dask(X) and set(self.kinds) <= set(getattr(X, "columns", ())):
            frame = as_frame(X[list(self.kinds)])
        else:
            frame = self.encoder.align(self._placed(as_frame(X)))
        self.encoder.warn_of_new_levels(frame)
        return frame

    def _is_one_row(self, X: TableLike) -> bool:
        """A dict of single values, or a row of a frame."""
        if isinstance(X, pd.Series):
            names = list(self.kinds)
            return all(isinstance(n, str) and n in X.index for n in names) and bool(names)
        return isinstance(X, Mapping) and not any(map(pd.api.types.is_list_like, X.values()))

    def _placed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The encoder knows the places of its own columns only."""
        if not (self.logged and self.kinds):
            return frame
        names, width = list(self.kinds), len(self.logged)
        present, numbered = set(names) <= set(frame.columns), tuple(range(width))
        if (
            isinstance(frame.columns, pd.RangeIndex)
            or tuple(frame.columns) == numbered
            or (self.logged == numbered and not present)
        ):
            if frame.shape[1] != width:
                problem = f"X has {frame.shape[1]} columns, but the log had {width}."
                raise InputError(problem, argument="X")
            return frame.set_axis(list(self.logged), axis=1)[names]
        return frame[names] if present else frame

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        return self.encoder(frame)

    def strays(self, frame: pd.DataFrame) -> dict[Label, np.ndarray]:
        """By column, the rows with a level, a gap or a size of number that the log never showed."""
        found, kinds = self.encoder.novel(frame), self.kinds
        for name, (low, high) in self.ranges.items():
            values = as_floats(frame[name], kinds[name])
            found[name] = found[name] | (values < low) | (values > high)
        return found

    def outside(self, frame: pd.DataFrame) -> np.ndarray:
        """The rows that stray in any column."""
        return np.any([np.zeros(len(frame), bool), *self.strays(frame).values()], axis=0)
