"""The features that a column of numbers or times becomes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.compute.backend import Array, Backend
from cme.compute.tails import HEAVY_TAILS
from cme.data.categories import CategoryColumn
from cme.data.columns import Label, check_size
from cme.data.kinds import as_floats, context_column

CODE_PRIME = 4_194_301  # float32 tells all the remainders modulo this prime apart
REPEATING = 0.95  # a column repeats if it has fewer distinct values than this share of its rows
CONSTANT = 1e-14  # a relative difference within a column that is only rounding
SAME = 1e-9  # the same between two tables


@dataclass(frozen=True)
class NumberColumn:
    """A number or a time, as the feature (x − centre) / scale. A gap becomes the mean.

    Where a few far values set the standard deviation, the other rows would all look alike. Such a
    column gets a second feature, asinh((x − median) / bulk), standardised in its turn.

    Attributes:
        kind: "number" or "time".
        gaps: The share of rows with a gap. If it is not 0, a last feature marks them.
        median: NaN if the column has no values.
        bulk: The interquartile range if there is a second feature, and otherwise 0.
        centres: One for each of those features, like `scales`. A constant column has none.
    """

    name: Label
    kind: str
    gaps: float
    median: float
    bulk: float = 0.0
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()

    @classmethod
    def of(cls, values: np.ndarray, *, name: Label, kind: str) -> NumberColumn:
        """The encoding of a column's values, as `as_floats` gives them."""
        seen = values[~np.isnan(values)]
        if not len(seen):
            return cls(name, kind, gaps=0.0, median=np.nan)
        check_size(seen, context_column(name))
        low, first, median, third, high = np.quantile(seen, [0, 0.25, 0.5, 0.75, 1])
        number = cls(name, kind, gaps=1 - len(seen) / len(values), median=median)
        if high - low <= CONSTANT * abs(high):
            return number
        if np.all((seen == low) | (seen == high)):
            # A rare flag keeps its scale: standardised, it would dominate every distance.
            return replace(number, centres=(seen.mean(),), scales=((high - low) / 2,))
        if seen.std() > HEAVY_TAILS * (third - first):
            number = replace(number, bulk=third - first)
        forms = number._forms(seen)
        centres = tuple(form.mean() for form in forms)
        return replace(number, centres=centres, scales=tuple(form.std() for form in forms))

    def _forms(self, values: np.ndarray) -> list[np.ndarray]:
        """The features before they are standardised: x and, for heavy tails, its asinh."""
        return [values, np.arcsinh((values - self.median) / self.bulk)] if self.bulk else [values]

    @property
    def labels(self) -> list[str]:
        """The features' names."""
        names = [str(self.name), f"{self.name} (tails drawn in)"][: len(self.scales)]
        return [*names, f"{self.name} is missing"] if self.gaps else names

    def inverse(self) -> tuple[np.ndarray, float]:
        """The slopes and the offset that take the features back to the number."""
        return np.array(self.scales[:1]), self.centres[0] if self.centres else self.median

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        """Write the features into `out`, which is (n, len(labels))."""
        self.fill_sizes(as_floats(column, self.kind), out)

    def fill_sizes(self, values: np.ndarray, out: np.ndarray) -> None:
        """Write the features that tell the size of the `values`, and whether they are missing."""
        missing = np.isnan(values)
        for j, form in enumerate(self._forms(values)[: len(self.scales)]):
            out[:, j] = (form - self.centres[j]) / self.scales[j]
        out[missing] = 0
        if self.gaps:
            out[:, -1] = 2 * (missing - self.gaps)

    def novel(self, column: pd.Series) -> np.ndarray:
        """The rows with a gap where the log had none, or another value where it was constant."""
        values = as_floats(column, self.kind)
        missing = np.isnan(values)
        was_complete = not self.gaps and not np.isnan(self.median)
        found = missing & was_complete
        if not self.scales:
            same = np.isclose(values, self.median, rtol=SAME, atol=0)
            same |= values == np.float32(self.median)
            found |= ~missing & ~same
        return found


@dataclass(frozen=True)
class LongCodeColumn(NumberColumn):
    """Whole numbers that repeat, and are so long that float32 would run neighbours together, as it
    would census tracts. A last feature is the number modulo a prime, spread over ±√3. Neighbours
    differ in it, and other codes share it by a chance of one in four million a pair."""

    @staticmethod
    def suits(number: NumberColumn, values: np.ndarray) -> bool:
        """Whether a column's `values` are such numbers. `number` is their encoding so far."""
        seen = values[~np.isnan(values)]
        if not number.scales or np.ptp(seen) < CODE_PRIME or np.any(seen % 1):
            return False
        distinct = np.unique(seen)
        standardised = (distinct - number.centres[0]) / number.scales[0]
        n_told_apart = len(np.unique(standardised.astype(np.float32)))
        return n_told_apart < len(distinct) < REPEATING * len(seen)

    @property
    def labels(self) -> list[str]:
        return [*super().labels, f"{self.name} (as a code)"]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        super().fill(column, out[:, :-1])
        remainders = np.nan_to_num(as_floats(column, self.kind)) % CODE_PRIME
        out[:, -1] = 12**0.5 * (remainders / CODE_PRIME - 0.5)


@dataclass(frozen=True)
class PlainNumbers:
    """The columns that are only shifted and scaled. They are encoded together, since one by one
    pandas' overhead outweighs the arithmetic.

    Attributes:
        positions: Their places among the table's columns.
        others: The places of all the other columns.
        features: Their places among the features.
    """

    positions: list[int]
    others: Sequence[int]
    features: list[int]
    centres: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(
        cls,
        columns: list[NumberColumn | CategoryColumn],
        starts: list[int],
        withheld: tuple[Label, ...],
    ) -> PlainNumbers:
        """The plain numbers among the `columns`, whose first features lie at `starts`."""
        plain = {
            position: column
            for position, column in enumerate(columns)
            if type(column) is NumberColumn
            and column.kind == "number"
            and len(column.scales) == len(column.labels) == 1
            and column.name not in withheld
        }
        return cls(
            positions=list(plain),
            others=[j for j in range(len(columns)) if j not in plain],
            features=[starts[j] for j in plain],
            centres=np.array([column.centres[0] for column in plain.values()]),
            scales=np.array([column.scales[0] for column in plain.values()]),
        )

    def __call__(self, frame: pd.DataFrame, backend: Backend) -> Array | None:
        """These columns' features; or None if any holds a gap, text or an infinity."""
        frame = frame.iloc[:, self.positions] if self.others else frame
        if not all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(frame.dtypes)):
            return None
        if not np.isfinite(values := frame.to_numpy(float)).all():
            return None
        values = backend.put(values) - backend.put(self.centres)
        values /= backend.put(self.scales)
        return values
