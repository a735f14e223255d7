"""The features that a category becomes: an indicator for each level, or a rank for many."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.columns import Label, label_text
from cme.data.kinds import context_column
from cme.errors import Advice, Argument, InputError

MAX_LEVELS = 1_000  # where each level is a column
INDICATED_LEVELS = 32  # a category with more is a `LargeCategoryColumn`
COMMONEST_LEVELS = 12  # of a large category, which keep a column of their own
FEW_LEVELS = 20  # so few are never an id, however short the log
NUMERALS, NUMERAL_SHARE = 10, 0.75  # text with more numerals than both of these is a number column
GAP_LEVEL = "(missing)"


def level_texts(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code, which is −1 for a gap, and each code's text."""
    codes, levels = pd.factorize(column)
    return codes, np.array([*map(label_text, levels.tolist()), GAP_LEVEL], dtype=object)


def level_counts(column: pd.Series) -> pd.Series:
    """The rows of each level that occurs, by its text. A gap is a level."""
    codes, texts = level_texts(column)
    places = codes % len(texts)  # a gap's text is the last
    counts = pd.Series(np.bincount(places, minlength=len(texts)), pd.Index(texts))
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
                context_column(column.name),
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
        codes, texts = level_texts(column)
        return self.levels.get_indexer(texts)[codes]

    def fill(self, column: pd.Series, out: np.ndarray) -> None:
        """Write the features into `out`: scale × (whether it is the level − the level's share)."""
        codes = self.codes(column)
        has_indicator = codes >= self._skipped
        out[:] = -self._scale * self.shares[self._skipped :]
        out[has_indicator, codes[has_indicator] - self._skipped] += self._scale
        out[codes < 0] = 0  # a level never seen stands at the mean

    def novel(self, column: pd.Series) -> np.ndarray:
        """The rows that hold a level which the log never showed."""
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
        _refuse_numbers_as_text(column.name, counts.drop(GAP_LEVEL, errors="ignore"))
    if len(counts) > max(FEW_LEVELS, counts.sum() / 2):
        raise InputError(
            context_column(column.name),
            f" has {len(counts):,} different values in {counts.sum():,} rows, like an id. Leave "
            "it out, and pass it as ",
            Argument("groups"),
            " if it names a user; if it holds dates, ",
            Advice.PARSE_DATES,
            ".",
        )


def _refuse_numbers_as_text(name: Label, counts: pd.Series) -> None:
    """Refuses a column most of whose many levels are numerals, such as "1,200"."""
    parsed = pd.to_numeric(counts.index.str.replace(",", ""), errors="coerce").notna()
    if parsed.sum() > NUMERALS and parsed.mean() > NUMERAL_SHARE:
        odd = "" if parsed.all() else f", and also {counts.index[~parsed][0]!r}"
        problem = f" holds numbers as text{odd}. "
        raise InputError(
            context_column(name), problem, Advice.PARSE_NUMBERS, " if these are labels."
        )
