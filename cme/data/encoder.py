"""Context columns of any type become standardised numbers."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pandas as pd

from cme.compute.backend import HOST, Array, Backend, like, namespace
from cme.compute.blocks import Columns, Source, row_slices
from cme.data.agreements import AgreementFlag, find_agreements
from cme.data.calendar import DateColumn, DatesOrCodeColumn
from cme.data.categories import INDICATED_LEVELS, CategoryColumn, LargeCategoryColumn, level_counts
from cme.data.columns import Label, suggest
from cme.data.disclosure import FEWEST_ROWS
from cme.data.heaps import HeapFlag
from cme.data.kinds import as_floats, column_kind
from cme.data.numeric import LongCodeColumn, NumberColumn, PlainNumbers
from cme.data.suspects import odd_numbers
from cme.errors import Argument, InputError, Message

MAX_FEATURES = 5_000  # the encoded sample then takes 2 GB
FARTHEST = 1e12  # in standard deviations; sums of the squares of more can overflow float32
CHECKED_NUMBERS = 5_000_000  # that are encoded at once, to be checked against that
COUNTED_ROWS = 1_000_000  # whose levels are counted at once


@dataclass(frozen=True)
class Decoder:
    """Takes encoded rows x, on any device, back to `Encoder.codes`: x @ slopes + offsets.

    `whole` marks the categories, whose codes are rounded.
    """

    slopes: np.ndarray
    offsets: np.ndarray
    whole: np.ndarray

    def __call__(self, x: Array) -> Array:
        xp = namespace(x)
        codes = x @ like(self.slopes, x) + like(self.offsets, x)
        return xp.where(like(self.whole, x) > 0, xp.round(codes), codes)


def _check_width(width: int) -> None:
    """Refuses a context that would be encoded as too many columns."""
    if width > MAX_FEATURES:
        raise InputError(
            Argument("X"),
            f" has {width:,} columns, counting one for each level of a category; the limit is "
            f"{MAX_FEATURES:,}. Keep those that bear on both the action and the outcome.",
        )


def _block_counts(name: Label, first_row: int, frame: pd.DataFrame, _: Columns) -> list[pd.Series]:
    """One block's `level_counts`, in a list, so that the blocks' lists add up."""
    return [level_counts(frame[name])]


def _category(column: pd.Series, whole: Source | None) -> CategoryColumn:
    """The encoding of a sampled column. A large category's levels are counted in `whole`."""
    counts = level_counts(column)
    if whole is None or len(counts) <= INDICATED_LEVELS:
        return CategoryColumn.fit(column, counts)
    if whole.n_rows > len(column):
        parts = whole.run(partial(_block_counts, column.name), {}, COUNTED_ROWS, None)
        counts = pd.concat(parts).groupby(level=0).sum()
    return LargeCategoryColumn.fit(column, counts)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Each column's type and scale. Constant columns drop out, and `withheld` ones read as 0.

    `warnings` names the columns that look like ids, or hold a code for a gap. The `flags` follow
    the features of all the columns.
    """

    columns: list[NumberColumn | CategoryColumn]
    warnings: tuple[Message, ...] = ()
    withheld: tuple[Label, ...] = ()
    flags: tuple[AgreementFlag | HeapFlag, ...] = ()

    @classmethod
    def fit(
        cls, frame: pd.DataFrame, whole: Source | None = None, *, derive: bool = False
    ) -> Encoder:
        """The encoder for a sample of a table's rows.

        If the `whole` table is given, a category of many levels is counted there and becomes a
        `LargeCategoryColumn`. Otherwise each level is a column. `derive` adds the cycles of dates
        and the agreements of categories, which may confound.
        """
        _check_width(frame.shape[1])
        columns: list[NumberColumn | CategoryColumn] = []
        suspects: list[Message] = []
        for name, column in frame.items():
            kind = column_kind(column)
            if kind == "category":
                columns.append(_category(column, whole))
                continue
            values = as_floats(column, kind)
            number = NumberColumn.of(values, name=name, kind=kind)
            number = DateColumn.in_place_of(number, column, values) if derive else number
            if kind == "number":
                suspects += odd_numbers(name, values)
                if whole is not None and LongCodeColumn.suits(number, values):
                    as_code = (
                        DatesOrCodeColumn if isinstance(number, DateColumn) else LongCodeColumn
                    )
                    number = as_code(**vars(number))
            columns.append(number)
        agreements = find_agreements(columns, frame) if derive else ()
        encoder = cls(columns, tuple(suspects), flags=agreements)
        _check_width(len(encoder.labels))
        return encoder

    @cached_property
    def kinds(self) -> dict[Label, str]:
        """Each column's kind: "number", "time" or "category"."""
        return {c.name: c.kind if isinstance(c, NumberColumn) else "category" for c in self.columns}

    @cached_property
    def labels(self) -> list[str]:
        """Each feature's name."""
        own = [label for column in self.columns for label in column.labels]
        return own + [flag.label for flag in self.flags]

    @cached_property
    def owners(self) -> list[Label]:
        """The column that each feature came from."""
        own = [column.name for column in self.columns for _ in column.labels]
        return own + [flag.owner for flag in self.flags]

    @property
    def reads(self) -> list[set[Label]]:
        """All the columns that each feature depends on."""
        own = [{owner} for owner in self.owners[: self._starts[-1]]]
        return own + [flag.columns for flag in self.flags]

    def only(self, names: Set[Label]) -> Encoder:
        """The encoder of those features that read no other columns than these."""
        return Encoder(
            [column for column in self.columns if column.name in names],
            flags=tuple(flag for flag in self.flags if flag.columns <= names),
        )

    def with_flags(self, flags: Iterable[HeapFlag]) -> Encoder:
        """The encoder with these flags after its own."""
        return replace(self, flags=(*self.flags, *flags))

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

    def __call__(
        self, frame: pd.DataFrame, dtype: str = "float64", backend: Backend = HOST
    ) -> Array:
        """The (n, len(labels)) features. If no column varies, one column of zeros."""
        frame = self.align(frame)

        # The plain numbers go together, unless these rows hold a gap or text among them.
        plain = self._plain
        only_plain = len(plain.features) == len(self.labels)
        values = plain(frame, backend if only_plain else HOST) if plain.positions else None
        if values is not None and only_plain:
            return backend.put(values, dtype)

        out = np.zeros((len(frame), max(1, len(self.labels))), dtype, order="F")
        if values is not None:
            out[:, plain.features] = values
        remaining = range(len(self.columns)) if values is None else plain.others
        for j in remaining:
            column = self.columns[j]
            span = slice(self._starts[j], self._starts[j + 1])
            if span.stop > span.start and column.name not in self.withheld:
                column.fill(frame.iloc[:, j], out[:, span])
        for j, flag in enumerate(self.flags, start=self._starts[-1]):
            if flag.columns.isdisjoint(self.withheld):
                out[:, j] = flag(frame)
        return backend.put(out, dtype)

    def check_near(self, frame: pd.DataFrame) -> None:
        """Refuses rows with a number so far from the log's that its features would overflow."""
        blocks = row_slices(len(frame), 1 + CHECKED_NUMBERS // max(len(self.labels), 1))
        sizes = np.max([np.abs(self(frame.iloc[rows])).max(axis=0) for rows in blocks], axis=0)
        if sizes.max(initial=0) > FARTHEST:
            name = self.owners[sizes.argmax()]
            problem = (
                f" has a number in column {name!r} that is {sizes.max():.0e} standard deviations "
                "from the log's. Give it in the log's units, or as missing."
            )
            raise InputError(Argument("X"), problem, column=name)

    @cached_property
    def _starts(self) -> list[int]:
        """Where each column's features begin, and then where the last one's end."""
        return np.cumsum([0, *(len(column.labels) for column in self.columns)]).tolist()

    @property
    def places(self) -> list[range]:
        """Where each column's features lie."""
        return [range(start, end) for start, end in pairwise(self._starts)]

    @cached_property
    def keys(self) -> dict[Label, int]:
        """For each large category and long code, the feature that only tells its levels apart."""
        keys = {}
        for column, span in zip(self.columns, self.places, strict=True):
            if isinstance(column, LargeCategoryColumn):
                keys[column.name] = span[0]
            elif isinstance(column, LongCodeColumn):
                keys[column.name] = span[-1]
        return keys

    @cached_property
    def _plain(self) -> PlainNumbers:
        return PlainNumbers.of(self.columns, self._starts, self.withheld)

    def novel(self, frame: pd.DataFrame) -> dict[Label, np.ndarray]:
        """For each column, the rows that hold a level or a gap which the log never showed."""
        frame = self.align(frame)
        return {column.name: column.novel(frame[column.name]) for column in self.columns}

    def warn_of_new_levels(self, frame: pd.DataFrame, rare_too: bool = False) -> None:
        """Warn of each category that holds a level which this encoder lacks.

        It serves predictions, which have no diagnostics. `rare_too` says that the encoder also
        lacks the rare levels of the fitted data.
        """
        frame = self.align(frame)
        seldom = f", or showed in under {FEWEST_ROWS} rows" if rare_too else ""
        for column in self.columns:
            if not isinstance(column, CategoryColumn):
                continue
            if (new := column.novel(frame[column.name])).any():
                level = frame[column.name].iloc[new.argmax()]
                hint = suggest(level, column.levels) if len(column.levels) else ""
                warnings.warn(
                    f"Column {column.name!r} holds {level!r}, which the fitted data never showed"
                    f"{seldom}, so those rows are guesses. {hint}",
                    stacklevel=4,
                )

    def decoder(self) -> Decoder:
        """The inverse of this encoder, from features to `codes`."""
        slopes = np.zeros((max(1, len(self.labels)), len(self.columns)))
        offsets = []
        for j, column in enumerate(self.columns):
            column_slopes, offset = column.inverse()
            slopes[self._starts[j] : self._starts[j] + len(column_slopes), j] = column_slopes
            offsets.append(offset)
        whole = [isinstance(column, CategoryColumn) for column in self.columns]
        return Decoder(slopes, np.array(offsets), np.array(whole))

    def codes(self, frame: pd.DataFrame) -> np.ndarray:
        """The columns on their own scales, with a category as its level's number."""
        frame = self.align(frame)
        return np.column_stack(
            [
                c.codes(frame[c.name])
                if isinstance(c, CategoryColumn)
                else as_floats(frame[c.name], c.kind)
                for c in self.columns
            ]
        ).astype(float)
