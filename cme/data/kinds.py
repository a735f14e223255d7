"""The kinds of context column, and the features that each becomes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api import types

from cme.compute.backend import Array, Backend
from cme.compute.tails import HEAVY_TAILS
from cme.data.columns import Label, check_size, label_text
from cme.data.times import PROBE_ROWS, as_seconds, time_form
from cme.errors import Advice, Argument, InputError, Row

MAX_LEVELS = 1_000  # where each level is a column
INDICATED_LEVELS = 32  # a category with more is a `LargeCategoryColumn`
COMMONEST_LEVELS = 12  # of a large category, which keep a column of their own
CODE_PRIME = 4_194_301  # float32 tells all the remainders modulo this prime apart
REPEATING = 0.95  # a column repeats if it has fewer distinct values than this share of its rows
FEW_LEVELS = 20  # so few are never an id, however short the log
NUMERALS, NUMERAL_SHARE = 10, 0.75  # text with more numerals than both of these is a number column
CONSTANT = 1e-14  # a relative difference within a column that is only rounding
SAME = 1e-9  # the same between two tables
_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


def column_kind(column: pd.Series) -> str:
    """One of "number", "time" and "category". A time is a date, a duration or a clock time."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    inferred = types.infer_dtype(column, skipna=True)
    if inferred in _NUMERIC:
        return "number"
    if time_form(column):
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
    """A column of the kind "number" or "time" as floats, with NaN for gaps. Times are in seconds.

    Neither kind is taken for the other, since a bare number does not say what unit it counts.
    """
    name = column.name
    is_numeric = types.is_numeric_dtype(column)
    if kind == "time" and is_numeric and column.notna().any():
        raise InputError(_named(name), " holds plain numbers, but in the log it held times.")
    if kind == "number" and not is_numeric and (form := time_form(column)):
        raise InputError(_named(name), f" holds {form}, but in the log it held plain numbers.")
    try:
        column = as_seconds(column) if kind == "time" else column
        values = column.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(_named(name), f" must hold {kind}s throughout.") from None
    if np.isinf(values).any():
        raise infinite_error(name, column.index[np.isinf(values)][0])
    return values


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
        check_size(seen, _named(name))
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

    def numbers(self, column: pd.Series) -> np.ndarray:
        """The values that the features are computed from."""
        return as_floats(column, self.kind)

    def _forms(self, values: np.ndarray) -> list[np.ndarray]:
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
        values = self.numbers(column)
        missing = np.isnan(values)
        for j, form in enumerate(self._forms(values)[: len(self.scales)]):
            out[:, j] = (form - self.centres[j]) / self.scales[j]
        out[missing] = 0
        if self.gaps:
            out[:, -1] = 2 * (missing - self.gaps)

    def novel(self, column: pd.Series) -> np.ndarray:
        """The rows with a gap where the log had none, or another value where it was constant."""
        values = self.numbers(column)
        missing = np.isnan(values)
        found = missing & (not self.gaps and not np.isnan(self.median))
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

    @classmethod
    def in_place_of(cls, number: NumberColumn, values: np.ndarray) -> NumberColumn:
        """A long code if the column's `values` are such numbers, and otherwise `number` itself."""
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
        numbers = {j: c for j, c in enumerate(columns) if type(c) is NumberColumn and c.scales}
        plain = {
            j: c
            for j, c in numbers.items()
            if c.kind == "number" and len(c.labels) == 1 and c.name not in withheld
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


def _level_texts(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code, which is −1 for a gap, and each code's text."""
    codes, levels = pd.factorize(column)
    return codes, np.array([*map(label_text, levels.tolist()), "(missing)"], dtype=object)


def level_counts(column: pd.Series) -> pd.Series:
    """The rows of each level that occurs, by its text. A gap is a level."""
    codes, texts = _level_texts(column)
    counts = pd.Series(np.bincount(codes % len(texts), minlength=len(texts)), pd.Index(texts))
    return counts[counts > 0].groupby(level=0).sum()


@dataclass(frozen=True)
class CategoryColumn:
    """One centred indicator for each level, a gap included. Two levels need only the second's.

    `levels` holds each level's `label_text`, and `shares` its share of the rows.
    """

    name: Label
    levels: pd.Index
    shares: np.ndarray

    @classmethod
    def fit(cls, column: pd.Series, counts: pd.Series) -> CategoryColumn:
        """The encoding of a column whose `level_counts` are `counts`."""
        _check_labels(column, counts)
        if len(counts) > MAX_LEVELS:
            raise InputError(
                _named(column.name),
                f" has over {MAX_LEVELS:,} levels, which only average effects and policy values "
                "take, with the default models. Merge the rare ones or, if it is an id, leave it "
                "out and pass it as ",
                Argument("groups"),
                ".",
            )
        return cls(column.name, counts.index, counts.to_numpy() / counts.sum())

    @property
    def _skipped(self) -> int:
        """How many levels, from the first, have no indicator."""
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
        """Each row's position among the `levels`, or −1."""
        codes, texts = _level_texts(column)
        return self.levels.get_indexer(texts)[codes]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        scale = self._scale
        codes = self.codes(column) - self._skipped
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
        codes = self.codes(column) % (len(self.levels) + 1)
        (step,), middle = self.inverse()
        out[:, 0] = (codes - middle) / step
        for j, share in enumerate(self.shares[:COMMONEST_LEVELS]):
            out[:, 1 + j] = self._scale * ((codes == j) - share)


def _check_labels(column: pd.Series, counts: pd.Series) -> None:
    """Refuse text that is really numbers, or ids."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        _refuse_numbers_as_text(column.name, counts.drop("(missing)", errors="ignore"))
    if len(counts) > max(FEW_LEVELS, counts.sum() / 2):
        raise InputError(
            _named(column.name),
            f" has {len(counts):,} different values in {counts.sum():,} rows, like an id. Leave "
            "it out, and pass it as ",
            Argument("groups"),
            " if it names a user; if it holds dates, ",
            Advice.PARSE_DATES,
            ".",
        )


def _refuse_numbers_as_text(name: Label, counts: pd.Series) -> None:
    parsed = pd.to_numeric(counts.index.str.replace(",", ""), errors="coerce").notna()
    if parsed.sum() > NUMERALS and parsed.mean() > NUMERAL_SHARE:
        odd = "" if parsed.all() else f", and also {counts.index[~parsed][0]!r}"
        problem = f" holds numbers as text{odd}. "
        raise InputError(_named(name), problem, Advice.PARSE_NUMBERS, " if these are labels.")
