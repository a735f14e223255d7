"""The kinds of context column, and the features that each becomes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api import types

from cme.compute.backend import Array, Backend
from cme.data.columns import Label, label_text
from cme.errors import Advice, Argument, InputError, Row
from cme.kernels import HEAVY_TAILS

MAX_LEVELS = 1_000  # where each level is a column
INDICATED_LEVELS, COMMONEST_LEVELS = 32, 12  # see `LargeCategoryColumn`
CODE_PRIME, REPEATING = 4_194_301, 0.95  # what float32 tells apart; different values, of the rows
FEW_LEVELS = 20  # so few are never an id, however short the log
NUMERALS, NUMERAL_SHARE = 10, 0.75  # text with more numerals than both of these is a number column
PROBE_ROWS = 100  # enough to tell a column of lists from one of labels
CONSTANT, SAME = 1e-14, 1e-9  # relative differences that are rounding: in a column, between tables
_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


def column_kind(column: pd.Series) -> str:
    """ "number", "time" or "category"."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    inferred = types.infer_dtype(column, skipna=True)
    if inferred in _NUMERIC:
        return "number"
    if inferred.startswith(("date", "timedelta")):
        return "time"
    if inferred == "complex" or not column.head(PROBE_ROWS).map(types.is_hashable).all():
        raise InputError(_named(column.name), " must hold real numbers, dates or labels.")
    return "category"


def _named(name: Label) -> Argument:
    return Argument("X", column=name)


def infinite_error(name: Label, row: Label) -> InputError:
    place = Row(int(row)) if types.is_integer(row) else f"row {row}"
    advice = ". Use a finite number, or NaN for a gap."
    return InputError(_named(name), " is infinite in ", place, advice)


def as_floats(column: pd.Series, kind: str) -> np.ndarray:
    if kind == "time":
        if not types.infer_dtype(column, skipna=True).startswith("timedelta"):
            column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
        column = pd.to_timedelta(column).dt.total_seconds()
    try:
        values = column.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(_named(column.name), " must hold numbers throughout.") from None
    if np.isinf(values).any():
        raise infinite_error(column.name, column.index[np.isinf(values)][0])
    return values


@dataclass(frozen=True)
class NumberColumn:
    """A number or a time. A gap becomes the mean, and gets a column that marks it.

    Divided by a spread that a few far values set, the other rows would all look alike. Such a
    column gets a second feature, asinh((x − median) / bulk), with its own `centres` and `scales`.
    """

    name: Label
    kind: str
    gaps: float
    median: float
    bulk: float = 0.0
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()

    @classmethod
    def fit(cls, column: pd.Series, kind: str) -> NumberColumn:
        values = as_floats(column, kind)
        seen = values[~np.isnan(values)]
        if not len(seen):
            return cls(column.name, kind, 0.0, np.nan)
        low, first, median, third, high = np.quantile(seen, [0, 0.25, 0.5, 0.75, 1])
        number = cls(column.name, kind, 1 - len(seen) / len(values), median)
        if high - low <= CONSTANT * abs(high):
            return number
        if np.all((seen == low) | (seen == high)):
            # A rare flag keeps its scale: divided by its spread, it would dominate every distance.
            return replace(number, centres=(seen.mean(),), scales=((high - low) / 2,))
        number = replace(
            number, bulk=(third - first) * (seen.std() > HEAVY_TAILS * (third - first))
        )
        forms = number._forms(seen)
        return replace(
            number, centres=tuple(f.mean() for f in forms), scales=tuple(f.std() for f in forms)
        )

    def _forms(self, values: np.ndarray) -> list[np.ndarray]:
        return [values, np.arcsinh((values - self.median) / self.bulk)] if self.bulk else [values]

    @property
    def labels(self) -> list[str]:
        forms = [str(self.name), f"{self.name} (tails drawn in)"][: len(self.scales)]
        return forms + [f"{self.name} is missing"] * bool(self.gaps)

    def inverse(self) -> tuple[np.ndarray, float]:
        """The slopes and the offset that take the features back to the number."""
        return np.array(self.scales[:1]), (*self.centres, self.median)[0]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        values = as_floats(column, self.kind)
        missing = np.isnan(values)
        for j, form in enumerate(self._forms(values)[: len(self.scales)]):
            out[:, j] = (form - self.centres[j]) / self.scales[j]
        out[missing] = 0
        if self.gaps:
            out[:, -1] = 2 * (missing - self.gaps)

    def novel(self, column: pd.Series) -> np.ndarray:
        values = as_floats(column, self.kind)
        changed = ~np.isclose(values, self.median, rtol=SAME, atol=0) & (not self.scales)
        return np.where(np.isnan(values), not self.gaps and not np.isnan(self.median), changed)


@dataclass(frozen=True)
class LongCodeColumn(NumberColumn):
    """Whole numbers that repeat, and are so long that float32 would run neighbours together, as it
    would census tracts. A last feature is the number modulo a prime, spread over ±√3. Neighbours
    differ in it, and other codes share it by a chance of one in four million a pair."""

    @classmethod
    def in_place_of(cls, number: NumberColumn, values: np.ndarray) -> NumberColumn:
        """`number` itself, unless its `values` are such."""
        seen = values[~np.isnan(values)]
        if not number.scales or np.ptp(seen) < CODE_PRIME or np.any(seen % 1):
            return number
        distinct = np.unique(seen)
        kept = np.unique(((distinct - number.centres[0]) / number.scales[0]).astype(np.float32))
        is_code = len(kept) < len(distinct) < REPEATING * len(seen)
        return cls(**vars(number)) if is_code else number

    @property
    def labels(self) -> list[str]:
        return [*super().labels, f"{self.name} (as a code)"]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        super().fill(column, out[:, :-1])
        remainders = np.nan_to_num(as_floats(column, self.kind)) % CODE_PRIME
        out[:, -1] = 12**0.5 * (remainders / CODE_PRIME - 0.5)


@dataclass(frozen=True)
class PlainNumbers:
    """The columns that are only shifted and scaled, encoded together: one by one, pandas' overhead
    outweighs the arithmetic. `features` are their places in the result."""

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
        numbers = {j: c for j, c in enumerate(columns) if isinstance(c, NumberColumn) and c.scales}
        plain = {
            j: c
            for j, c in numbers.items()
            if c.kind == "number" and len(c.labels) == 1 and c.name not in withheld
        }
        others = [j for j in range(len(columns)) if j not in plain]
        forms = np.array([(*c.centres, *c.scales) for c in plain.values()]).reshape(-1, 2)
        return cls(list(plain), others, [starts[j] for j in plain], *forms.T)

    def __call__(self, frame: pd.DataFrame, backend: Backend) -> Array | None:
        """Their features; or None, since gaps, text and infinities are left to each column."""
        frame = frame.iloc[:, self.positions] if self.others else frame
        if not all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(frame.dtypes)):
            return None
        if not np.isfinite(values := frame.to_numpy(float)).all():
            return None
        values = backend.put(values) - backend.put(self.centres)
        values /= backend.put(self.scales)
        return values


def _level_texts(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    codes, levels = pd.factorize(column)
    return codes, np.array([*map(label_text, levels.tolist()), "(missing)"], dtype=object)


def level_counts(column: pd.Series) -> pd.Series:
    """The rows of each level that occurs, by its text. A gap is a level."""
    codes, texts = _level_texts(column)
    counts = pd.Series(np.bincount(codes % len(texts), minlength=len(texts)), pd.Index(texts))
    return counts[counts > 0].groupby(level=0).sum()


@dataclass(frozen=True)
class CategoryColumn:
    """One column a level, a gap included. Of two levels, the second alone says it all."""

    name: Label
    levels: pd.Index
    shares: np.ndarray

    @classmethod
    def fit(cls, column: pd.Series, counts: pd.Series) -> CategoryColumn:
        """`counts` are the column's `level_counts`."""
        _check_labels(column, counts)
        if len(counts) > MAX_LEVELS:
            raise InputError(
                _named(column.name),
                f" has over {MAX_LEVELS:,} levels, which only average effects and policy values "
                "take, with the default models. Merge the rare ones or, if it is an id, leave it "
                "out and pass it as ",
                *(Argument("groups"), "."),
            )
        return cls(column.name, counts.index, counts.to_numpy() / counts.sum())

    @property
    def _skipped(self) -> int:
        return int(len(self.levels) <= 2)

    @property
    def _scale(self) -> float:
        return 2 if self._skipped else 2**0.5  # either way, two levels lie 2 apart

    def inverse(self) -> tuple[np.ndarray, float]:
        """The slopes and the offset that take the features back to the level's number."""
        numbers = np.arange(len(self.levels))
        return numbers[self._skipped :] / self._scale, float(numbers @ self.shares)

    @property
    def labels(self) -> list[str]:
        return [f"{self.name} = {level}" for level in self.levels[self._skipped :]]

    def codes(self, column: pd.Series) -> np.ndarray:
        codes, texts = _level_texts(column)
        return self.levels.get_indexer(texts)[codes]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        scale, codes = self._scale, self.codes(column) - self._skipped
        out[:] = -scale * self.shares[self._skipped :]
        out[codes >= 0, codes[codes >= 0]] += scale
        out[codes < -self._skipped] = 0  # a level never seen stands at the mean

    def novel(self, column: pd.Series) -> np.ndarray:
        return self.codes(column) < 0


@dataclass(frozen=True)
class LargeCategoryColumn(CategoryColumn):
    """A category of over `INDICATED_LEVELS` levels, which are sorted from the commonest down.

    Its first feature is the level's rank, spread evenly over ±√3, by which the learned kernel finds
    the level's effects. Only the `COMMONEST_LEVELS` have a column of their own.
    """

    @classmethod
    def fit(cls, column: pd.Series, counts: pd.Series) -> CategoryColumn:
        _check_labels(column, counts)
        counts = counts.sort_values(ascending=False, kind="stable")
        return cls(column.name, counts.index, counts.to_numpy() / counts.sum())

    def inverse(self) -> tuple[np.ndarray, float]:
        return np.array([len(self.levels) / 12**0.5]), len(self.levels) / 2

    @property
    def labels(self) -> list[str]:
        own = [f"{self.name} = {level}" for level in self.levels[:COMMONEST_LEVELS]]
        return [f"{self.name} (rank by size)", *own]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        """A level never seen is ranked after the last."""
        codes, ((step,), middle) = self.codes(column) % (len(self.levels) + 1), self.inverse()
        out[:, 0] = (codes - middle) / step
        for j, share in enumerate(self.shares[:COMMONEST_LEVELS]):
            out[:, 1 + j] = self._scale * ((codes == j) - share)


def _check_labels(column: pd.Series, counts: pd.Series) -> None:
    if not isinstance(column.dtype, pd.CategoricalDtype):
        _refuse_numbers_as_text(column.name, counts.drop("(missing)", errors="ignore"))
    if len(counts) > max(FEW_LEVELS, counts.sum() / 2):
        raise InputError(
            _named(column.name),
            f" has {len(counts):,} different values in {counts.sum():,} rows, like an id. Leave "
            "it out, and pass it as ",
            *(Argument("groups"), " if it names a user; if it holds dates, "),
            *(Advice.PARSE_DATES, "."),
        )


def _refuse_numbers_as_text(name: Label, counts: pd.Series) -> None:
    parsed = pd.to_numeric(counts.index.str.replace(",", ""), errors="coerce").notna()
    if parsed.sum() > NUMERALS and parsed.mean() > NUMERAL_SHARE:
        odd = "" if parsed.all() else f", and also {counts.index[~parsed][0]!r}"
        problem = f" holds numbers as text{odd}. "
        raise InputError(_named(name), problem, Advice.PARSE_NUMBERS, " if these are labels.")
