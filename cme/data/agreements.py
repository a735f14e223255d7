"""Whether two categories hold the same level, as a billing and a shipping country mostly do.

With many levels, no sum of effects by level can say so, and products of levels are too many to
search. So each such pair gets a flag.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from cme.data.categories import INDICATED_LEVELS, CategoryColumn, level_texts
from cme.data.columns import Label
from cme.data.disclosure import FEWEST_ROWS

CHANCE_ERRORS = 5.0  # standard errors, by which two columns must agree more than unrelated ones
MOST_AGREEMENTS = 20  # the pairs grow as the square of the columns


@dataclass(frozen=True)
class AgreementFlag:
    """A centred flag for the rows in which two columns agree. They are a `share` of the log's."""

    first: Label
    second: Label
    share: float

    @property
    def columns(self) -> set[Label]:
        return {self.first, self.second}

    @property
    def owner(self) -> Label:
        return self.first

    @property
    def label(self) -> str:
        return f"{self.first} agrees with {self.second}"

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        first, second = _shared_codes([frame[self.first], frame[self.second]])
        return np.asarray(2 * ((first == second) - self.share))


def find_agreements(columns: Iterable[object], frame: pd.DataFrame) -> tuple[AgreementFlag, ...]:
    """For pairs of categories of which one has many levels. They must agree in `FEWEST_ROWS` rows
    of the `frame`, and far more than by chance, and differ in as many. The commonest come first."""
    levels = {c.name: c.levels for c in columns if isinstance(c, CategoryColumn)}
    large = [name for name, own in levels.items() if len(own) > INDICATED_LEVELS]
    if not large:
        return ()
    # A column of numbers takes part if it holds the codes of such a category.
    numerals = pd.to_numeric(np.concatenate([levels[name] for name in large]), errors="coerce")
    numbers = frame.select_dtypes("number", exclude="timedelta").items()
    coded = [name for name, own in numbers if own.dropna().isin(numerals).sum() > own.count() / 2]
    names = list(dict.fromkeys([*levels, *coded]))
    codes, n = _shared_codes([frame[name] for name in names]), len(frame)
    sizes = [np.bincount(each, minlength=codes.max() + 1) for each in codes]
    found = []
    for i, j in combinations(range(len(names)), 2):
        count, by_chance = int(np.sum(codes[i] == codes[j])), sizes[i] @ sizes[j] / n
        is_tied = count > by_chance + CHANCE_ERRORS * np.sqrt(by_chance * (1 - by_chance / n))
        has_many_levels = names[i] in large or names[j] in large
        if has_many_levels and is_tied and FEWEST_ROWS <= count <= n - FEWEST_ROWS:
            found.append(AgreementFlag(names[i], names[j], share=count / n))
    return tuple(sorted(found, key=lambda each: -each.share)[:MOST_AGREEMENTS])


def _shared_codes(columns: list[pd.Series]) -> np.ndarray:
    """(columns, n): numbers that are equal where the levels have the same text, in either case. Two
    gaps agree."""
    codes, texts = zip(*map(level_texts, columns), strict=True)
    numbers, _ = pd.factorize(pd.Series(np.concatenate(texts)).str.casefold())
    by_column = np.split(numbers, np.cumsum([len(own) for own in texts])[:-1])
    return np.array([own[rows] for own, rows in zip(by_column, codes, strict=True)])
