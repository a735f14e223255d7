"""What a stored policy remembers of the log's columns: their notation, scales and ranges."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from cme.data.agreements import AgreementFlag, find_agreements
from cme.data.categories import CategoryColumn
from cme.data.columns import Label
from cme.data.disclosure import FEWEST_ROWS
from cme.data.encoder import Encoder
from cme.data.heaps import HeapFlag
from cme.data.kinds import as_floats
from cme.data.notation import Notation
from cme.data.numeric import NumberColumn
from cme.data.table import TableLike, as_frame, is_dask
from cme.errors import InputError
from cme.learning.rules.summaries import (
    ClippedColumn,
    ClippedDates,
    category_summary,
    number_summary,
)
from cme.storage import storable

storable("encoder")(Encoder)
storable("number column")(NumberColumn)
storable("clipped column")(ClippedColumn)
storable("clipped dates")(ClippedDates)
storable("agreement")(AgreementFlag)
storable("heap")(HeapFlag)
storable("category column")(CategoryColumn)
storable("notation")(Notation)


@storable("context columns")
@dataclass(frozen=True, eq=False)
class ContextColumns:
    """The columns that a rule reads. Nothing here singles out fewer than 10 logged rows.

    Attributes:
        encoder: Turns the columns into features.
        ranges: For each number that varies, the least and the greatest value that the log supports.
        notations: How the log wrote each column.
        logged: If only some of the log's columns are read, all their names, to place an array's.
        codes: For each number whose values act as codes, those that 10 rows or more hold.
    """

    encoder: Encoder
    ranges: dict[Label, tuple[float, float]]
    notations: dict[Label, Notation]
    logged: tuple[Label, ...]
    codes: dict[Label, np.ndarray] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, encoder: Encoder, frame: pd.DataFrame, episodes: np.ndarray | None = None
    ) -> ContextColumns:
        """The shareable summaries of the logged rows. Their `encoder` gives the kinds and heaps.

        `episodes` gives each row's episode, if the log has them.
        """
        columns: list[NumberColumn | CategoryColumn] = []
        notations = {name: Notation.of(frame[name], kind) for name, kind in encoder.kinds.items()}
        read = {name: notation.read(frame[name]) for name, notation in notations.items()}
        for name, kind in encoder.kinds.items():
            cells = read[name]
            if kind == "category":
                columns.append(category_summary(cells, episodes))
            else:
                columns.append(number_summary(cells, kind, episodes))
        ranges = {c.name: c.limits for c in columns if isinstance(c, ClippedColumn)}
        # The encoder's own agreements are those of a sample, and count levels too rare to store.
        agreements = find_agreements(columns, pd.DataFrame(read, copy=False))
        heaps = [flag for flag in encoder.flags if isinstance(flag, HeapFlag)]
        return cls(Encoder(columns, flags=(*agreements, *heaps)), ranges, notations, logged=())

    def with_codes(self, names: Iterable[Label], frame: pd.DataFrame) -> ContextColumns:
        """The same columns, of which these numbers are codes. `frame` holds the logged rows."""
        codes = {}
        for name in names:
            values = as_floats(self.notations[name].read(frame[name]), self.kinds[name])
            values, counts = np.unique_counts(values[~np.isnan(values)])
            codes[name] = values[counts >= FEWEST_ROWS]
        return replace(self, codes=codes)

    def only(self, names: Set[Label]) -> ContextColumns:
        """These columns alone. Of the others, only the names are kept."""
        return ContextColumns(
            encoder=self.encoder.only(names),
            ranges={name: ends for name, ends in self.ranges.items() if name in names},
            notations={
                name: notation for name, notation in self.notations.items() if name in names
            },
            logged=tuple(self.kinds),
            codes={name: values for name, values in self.codes.items() if name in names},
        )

    def written_as(self, notations: Mapping[Label, Notation]) -> ContextColumns:
        """The same columns, with the notations of the file that the log was read from."""
        return replace(self, notations={name: notations[name] for name in self.notations})

    @property
    def kinds(self) -> dict[Label, str]:
        """Each column's kind: "number", "time" or "category"."""
        return self.encoder.kinds

    @property
    def names(self) -> tuple[Label, ...]:
        """Those of all the log's columns."""
        return self.logged or tuple(self.kinds)

    @property
    def feature_names(self) -> np.ndarray:
        """The names as scikit-learn's `feature_names_in_`, which exists only if they are text."""
        if not self.names or not all(isinstance(name, str) for name in self.names):
            raise AttributeError("The log's columns had no names.")
        return np.array(self.names, dtype=object)

    def frame(self, X: TableLike) -> pd.DataFrame:
        """The columns that are read, from any table: by name, or an array's by position."""
        if self._is_one_row(X):
            X = pd.DataFrame([dict(X)])
        if is_dask(X) and set(self.kinds) <= set(getattr(X, "columns", ())):
            frame = as_frame(X[list(self.kinds)])
        else:
            frame = self.encoder.align(self._placed(self._renamed(as_frame(X))))
        frame = self.read(frame)
        self.encoder.warn_of_new_levels(frame, rare_too=True)
        return frame

    def read(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The columns that are read, each by its notation."""
        columns = {name: notation.read(frame[name]) for name, notation in self.notations.items()}
        for name, kind in self.kinds.items():
            # A policy file of version 1 took a file's durations as counts of its own unit.
            is_unknown = kind == "number" and self.notations[name].holds is None
            if is_unknown and (cells := columns[name]).dtype.kind == "m":
                columns[name] = cells / pd.Timedelta(1, cells.dt.unit)
        return pd.DataFrame(columns, index=frame.index, copy=False)

    def _is_one_row(self, X: TableLike) -> bool:
        """Whether X is a dict of single values, or a row of a frame."""
        if isinstance(X, pd.Series):
            names = list(self.kinds)
            return all(isinstance(n, str) and n in X.index for n in names) and bool(names)
        return isinstance(X, Mapping) and not any(map(pd.api.types.is_list_like, X.values()))

    def _renamed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A column may also have the name that it had in the log's file."""
        absent = {
            name: notation for name, notation in self.notations.items() if name not in frame.columns
        }
        names = {notation.header: name for name, notation in absent.items() if notation.header}
        return frame.rename(columns=names) if names else frame

    def _placed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The columns that are read, if they are only some of the log's.

        They are found by position if the frame or the log has numbers for names.
        """
        if not (self.logged and self.kinds):
            return frame
        names = list(self.kinds)
        width = len(self.logged)
        present = set(names) <= set(frame.columns)
        numbered = tuple(range(width))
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
        """By column, the rows with a level, a gap or a size of number that the log lacks."""
        found, kinds = self.encoder.novel(frame), self.kinds
        for name, (low, high) in self.ranges.items():
            values = as_floats(frame[name], kinds[name])
            found[name] = found[name] | (values < low) | (values > high)
        for name, codes in self.codes.items():
            values = as_floats(frame[name], kinds[name])
            found[name] = found[name] | ~(np.isin(values, codes) | np.isnan(values))
        return found

    def outside(self, frame: pd.DataFrame) -> np.ndarray:
        """The rows that stray in any column."""
        return np.any([np.zeros(len(frame), bool), *self.strays(frame).values()], axis=0)
