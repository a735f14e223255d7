"""Context columns of any type become standardised numbers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api import types

from cme.data.columns import Label, label_text, suggest
from cme.data.suspects import odd_numbers
from cme.errors import Advice, Argument, InputError, Message, Row
from cme.kernels import HEAVY_TAILS
from cme.linalg.backend import Array, like, namespace

MAX_FEATURES = 5_000  # the encoded sample then takes 2 GB
MAX_LEVELS = 1_000  # each level is a column
FEW_LEVELS = 20  # so few are never an id, however short the log
NUMERALS, NUMERAL_SHARE = 10, 0.75  # text with more numerals than both of these is a number column
PROBE_ROWS = 100  # enough to tell a column of lists from one of labels
CONSTANT, SAME = 1e-14, 1e-9  # relative differences that are rounding: in a column, between tables
_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


def _kind(column: pd.Series) -> str:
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


def _floats(column: pd.Series, kind: str) -> np.ndarray:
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
class _Number:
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
    def fit(cls, column: pd.Series, kind: str) -> _Number:
        values = _floats(column, kind)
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
        values = _floats(column, self.kind)
        missing = np.isnan(values)
        for j, form in enumerate(self._forms(values)[: len(self.scales)]):
            out[:, j] = (form - self.centres[j]) / self.scales[j]
        out[missing] = 0
        if self.gaps:
            out[:, -1] = 2 * (missing - self.gaps)

    def novel(self, column: pd.Series) -> np.ndarray:
        values = _floats(column, self.kind)
        changed = ~np.isclose(values, self.median, rtol=SAME, atol=0) & (not self.scales)
        return np.where(np.isnan(values), not self.gaps and not np.isnan(self.median), changed)


@dataclass(frozen=True)
class _PlainNumbers:
    """The columns that are only shifted and scaled, encoded together: one by one, pandas' overhead
    outweighs the arithmetic. `features` are their places in the result."""

    positions: list[int]
    others: Sequence[int]
    features: list[int]
    centres: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(
        cls, columns: list[_Number | _Category], starts: list[int], withheld: tuple[Label, ...]
    ) -> _PlainNumbers:
        numbers = {j: c for j, c in enumerate(columns) if isinstance(c, _Number) and c.scales}
        plain = {
            j: c
            for j, c in numbers.items()
            if c.kind == "number" and len(c.labels) == 1 and c.name not in withheld
        }
        others = [j for j in range(len(columns)) if j not in plain]
        forms = np.array([(*c.centres, *c.scales) for c in plain.values()]).reshape(-1, 2)
        return cls(list(plain), others, [starts[j] for j in plain], *forms.T)

    def fill(self, frame: pd.DataFrame, out: np.ndarray) -> bool:
        """Whether it could: gaps, text and infinities are left to each column."""
        frame = frame.iloc[:, self.positions] if self.others else frame
        if not all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(frame.dtypes)):
            return False
        values = frame.to_numpy(float) - self.centres
        values /= self.scales
        out[:, self.features] = values
        return bool(np.isfinite(values).all())


def _level_texts(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    codes, levels = pd.factorize(column)
    return codes, np.array([*map(label_text, levels), "(missing)"], dtype=object)


@dataclass(frozen=True)
class _Category:
    """One column a level, a gap included. Of two levels, the second alone says it all."""

    name: Label
    levels: pd.Index
    shares: np.ndarray

    @classmethod
    def fit(cls, column: pd.Series) -> _Category:
        codes, texts = _level_texts(column)
        counts = pd.Series(texts[codes]).value_counts().sort_index()
        if not isinstance(column.dtype, pd.CategoricalDtype):
            _refuse_numbers_as_text(column.name, counts.drop("(missing)", errors="ignore"))
        if len(counts) > max(FEW_LEVELS, len(column) / 2):
            raise InputError(
                _named(column.name),
                f" has {len(counts):,} different values in {len(column):,} rows, like an id. Leave "
                "it out, and pass it as ",
                *(Argument("groups"), " if it names a user; if it holds dates, "),
                *(Advice.PARSE_DATES, "."),
            )
        if len(counts) > MAX_LEVELS:
            raise InputError(
                _named(column.name),
                f" has over {MAX_LEVELS:,} levels. Merge the rare ones or, if it is an id, leave "
                "it out and pass it as ",
                *(Argument("groups"), "."),
            )
        return cls(column.name, counts.index, counts.to_numpy() / len(column))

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


def _refuse_numbers_as_text(name: Label, counts: pd.Series) -> None:
    parsed = pd.to_numeric(counts.index.str.replace(",", ""), errors="coerce").notna()
    if parsed.sum() > NUMERALS and parsed.mean() > NUMERAL_SHARE:
        odd = "" if parsed.all() else f", and also {counts.index[~parsed][0]!r}"
        problem = f" holds numbers as text{odd}. "
        raise InputError(_named(name), problem, Advice.PARSE_NUMBERS, " if these are labels.")


@dataclass(frozen=True)
class Decoder:
    """From encoded rows, on any device, back to `Encoder.codes`. `whole` marks the categories."""

    slopes: np.ndarray
    offsets: np.ndarray
    whole: np.ndarray

    def __call__(self, x: Array) -> Array:
        xp, codes = namespace(x), x @ like(self.slopes, x) + like(self.offsets, x)
        return xp.where(like(self.whole, x) > 0, xp.round(codes), codes)


def _check_width(width: int) -> None:
    if width > MAX_FEATURES:
        raise InputError(
            Argument("X"),
            f" has {width:,} columns, counting one for each level of a category; the limit is "
            f"{MAX_FEATURES:,}. Keep those that bear on both the action and the outcome.",
        )


@dataclass(frozen=True, eq=False)
class Encoder:
    """Each column's type and scale. Constant columns drop out, and `withheld` ones read as 0.

    `warnings` names the columns that look like ids, or hold a code for a gap.
    """

    columns: list[_Number | _Category]
    warnings: tuple[Message, ...] = ()
    withheld: tuple[Label, ...] = ()

    @classmethod
    def fit(cls, frame: pd.DataFrame) -> Encoder:
        _check_width(frame.shape[1])
        columns: list[_Number | _Category] = []
        suspects: list[Message] = []
        for name, column in frame.items():
            kind = _kind(column)
            columns.append(
                _Category.fit(column) if kind == "category" else _Number.fit(column, kind)
            )
            if kind == "number":
                suspects += odd_numbers(name, _floats(column, kind))
        encoder = cls(columns, tuple(suspects))
        _check_width(len(encoder.labels))
        return encoder

    @cached_property
    def labels(self) -> list[str]:
        """Each feature's name."""
        return [label for column in self.columns for label in column.labels]

    @cached_property
    def owners(self) -> list[Label]:
        """The column that each feature came from."""
        return [column.name for column in self.columns for _ in column.labels]

    def align(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The fitted columns of another frame: by name, or by position if either has none."""
        names = [column.name for column in self.columns]
        if not names:
            return frame.iloc[:, :0]
        if list(frame.columns) == names:
            return frame
        numbered = list(range(len(names)))
        if numbered in (names, list(frame.columns)) and frame.shape[1] == len(names):
            return frame.set_axis(names, axis=1)
        if names == numbered or isinstance(frame.columns, pd.RangeIndex):
            raise InputError(
                f"X has {frame.shape[1]} columns, but the log had {len(names)}.", argument="X"
            )
        for name in names:
            if name not in frame.columns:
                problem = f" lacks the log's column {name!r}. {suggest(name, frame)}"
                raise InputError(Argument("X"), problem, column=name)
        return frame[names]

    def __call__(self, frame: pd.DataFrame, dtype: str = "float64") -> np.ndarray:
        """(n, max(1, len(labels))): with no varying column, one column of zeros."""
        out = np.zeros((len(frame), max(1, len(self.labels))), dtype, order="F")
        frame, plain = self.align(frame), self._plain
        rest: Sequence[int] = range(len(self.columns))
        if plain.positions and plain.fill(frame, out):
            rest = plain.others
        for j in rest:
            column, own = self.columns[j], slice(*self._starts[j : j + 2])
            if own.stop > own.start and column.name not in self.withheld:
                column.fill(frame.iloc[:, j], out[:, own])
        return out

    @cached_property
    def _starts(self) -> list[int]:
        """Where each column's features begin, and then their number."""
        return np.cumsum([0, *(len(column.labels) for column in self.columns)]).tolist()

    @cached_property
    def _plain(self) -> _PlainNumbers:
        return _PlainNumbers.of(self.columns, self._starts, self.withheld)

    def novel(self, frame: pd.DataFrame) -> dict[Label, np.ndarray]:
        """For each column, the rows that hold a level or a gap which the log never showed."""
        frame = self.align(frame)
        return {column.name: column.novel(frame[column.name]) for column in self.columns}

    def warn_of_new_levels(self, frame: pd.DataFrame) -> None:
        """For predictions, which have no diagnostics to carry the news."""
        frame = self.align(frame)
        for column in self.columns:
            if isinstance(column, _Category) and (new := column.novel(frame[column.name])).any():
                level = frame[column.name].iloc[new.argmax()]
                warnings.warn(
                    f"Column {column.name!r} holds {level!r}, which the fitted data never showed, "
                    f"so those rows are guesses. {suggest(level, column.levels)}",
                    stacklevel=4,
                )

    def decoder(self) -> Decoder:
        slopes, offsets = np.zeros((max(1, len(self.labels)), len(self.columns))), []
        for j, column in enumerate(self.columns):
            own, offset = column.inverse()
            slopes[self._starts[j] : self._starts[j] + len(own), j] = own
            offsets.append(offset)
        whole = [isinstance(column, _Category) for column in self.columns]
        return Decoder(slopes, np.array(offsets), np.array(whole))

    def codes(self, frame: pd.DataFrame) -> np.ndarray:
        """The columns on their own scales, with a category as its level's number."""
        frame = self.align(frame)
        return np.column_stack(
            [
                c.codes(frame[c.name])
                if isinstance(c, _Category)
                else _floats(frame[c.name], c.kind)
                for c in self.columns
            ]
        ).astype(float)
