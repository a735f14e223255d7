"""What a stored policy remembers of the log's columns: their types, scales and ranges."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.columns import Label
from cme.data.encoder import Encoder, _Category, _floats, _Number
from cme.data.table import TableLike, as_frame, is_dask
from cme.storage import storable

MARGIN = 0.05  # of a column's range: so little beyond it is no surprise, and hides the extreme rows

storable("encoder")(Encoder)
storable("number column")(_Number)
storable("category column")(_Category)


@storable("context columns")
@dataclass(frozen=True, eq=False)
class Contexts:
    """`ranges` holds the least and the greatest value that the log supports, for each number."""

    encoder: Encoder
    ranges: dict[Label, tuple[float, float]]

    @classmethod
    def fit(cls, encoder: Encoder, frame: pd.DataFrame) -> Contexts:
        ranges = {}
        for column in encoder.columns:
            if isinstance(column, _Number) and column.scales:
                values = _floats(frame[column.name], column.kind)
                low, high = float(np.nanmin(values)), float(np.nanmax(values))
                ranges[column.name] = low - MARGIN * (high - low), high + MARGIN * (high - low)
        return cls(Encoder(encoder.columns), ranges)

    @property
    def kinds(self) -> dict[Label, str]:
        """Each column's kind: "number", "time" or "category"."""
        columns = self.encoder.columns
        return {c.name: c.kind if isinstance(c, _Number) else "category" for c in columns}

    def frame(self, X: TableLike) -> pd.DataFrame:
        """The log's columns of any table, by name."""
        if is_dask(X):
            named = set(self.kinds) <= set(getattr(X, "columns", ()))
            X = (X[list(self.kinds)] if named else X).compute()
        frame = self.encoder.align(as_frame(X))
        self.encoder.warn_of_new_levels(frame)
        return frame

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        return self.encoder(frame)

    def strays(self, frame: pd.DataFrame) -> dict[Label, np.ndarray]:
        """By column, the rows with a level, a gap or a size of number that the log never showed."""
        found, kinds = self.encoder.novel(frame), self.kinds
        for name, (low, high) in self.ranges.items():
            values = _floats(frame[name], kinds[name])
            found[name] = found[name] | (values < low) | (values > high)
        return found

    def outside(self, frame: pd.DataFrame) -> np.ndarray:
        """The rows that stray in any column."""
        return np.any([np.zeros(len(frame), bool), *self.strays(frame).values()], axis=0)
