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
class Agreement:
    """A centred flag for the rows in which two columns agree. They are a `share` of the log's."""

    first: Label
    second: Label
    share: float

    @property
    def columns(self) -> set[Label]:
        return {self.first, self.second}

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        first, second = _shared_codes([frame[self.first], frame[self.second]])
        return np.asarray(2 * ((first == second) - self.share))


def find_agreements(columns: Iterable[object], frame: pd.DataFrame) -> tuple[Agreement, ...]:
    """For pairs of categories of which one has many levels. They must agree in `FEWEST_ROWS` rows
    of the `frame`, and far more than by chance, and differ in as many. The commonest come first."""
    categories = [column for column in columns if isinstance(column, CategoryColumn)]
    is_large = [len(column.levels) > INDICATED_LEVELS for column in categories]
    if len(categories) < 2 or not any(is_large):
        return ()
    codes, n = _shared_codes([frame[column.name] for column in categories]), len(frame)
    sizes = [np.bincount(each, minlength=codes.max() + 1) for each in codes]
    found = []
    for i, j in combinations(range(len(categories)), 2):
        count, by_chance = int(np.sum(codes[i] == codes[j])), sizes[i] @ sizes[j] / n
        is_tied = count > by_chance + CHANCE_ERRORS * np.sqrt(by_chance * (1 - by_chance / n))
        if (is_large[i] or is_large[j]) and is_tied and FEWEST_ROWS <= count <= n - FEWEST_ROWS:
            found.append(Agreement(categories[i].name, categories[j].name, share=count / n))
    return tuple(sorted(found, key=lambda each: -each.share)[:MOST_AGREEMENTS])


def _shared_codes(columns: list[pd.Series]) -> np.ndarray:
    """(columns, n): numbers that are equal where the levels have the same text. Two gaps agree."""
    codes, texts = zip(*map(level_texts, columns), strict=True)
    numbers, _ = pd.factorize(np.concatenate(texts))
    by_column = np.split(numbers, np.cumsum([len(own) for own in texts])[:-1])
    return np.array([own[rows] for own, rows in zip(by_column, codes, strict=True)])
