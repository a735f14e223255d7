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
        return 2 * (_agree(frame[self.first], frame[self.second]) - self.share)


def find_agreements(columns: Iterable[object], frame: pd.DataFrame) -> tuple[Agreement, ...]:
    """One for each pair of categories that share most levels, of which one has many. It must both
    hold and fail in `FEWEST_ROWS` rows of the `frame`."""
    found = []
    for first, second in combinations([c for c in columns if isinstance(c, CategoryColumn)], 2):
        fewer, more = sorted([len(first.levels), len(second.levels)])
        if more > INDICATED_LEVELS and first.levels.isin(second.levels).sum() > fewer / 2:
            count = int(_agree(frame[first.name], frame[second.name]).sum())
            if FEWEST_ROWS <= count <= len(frame) - FEWEST_ROWS:
                found.append(Agreement(first.name, second.name, share=count / len(frame)))
    return tuple(found)


def _agree(first: pd.Series, second: pd.Series) -> np.ndarray:
    """The rows whose two levels have the same text. Two gaps agree."""
    (first_codes, first_texts), (second_codes, second_texts) = map(level_texts, (first, second))
    numbers, _ = pd.factorize(np.append(first_texts, second_texts))
    of_first, of_second = np.split(numbers, [len(first_texts)])
    return np.asarray(of_first[first_codes] == of_second[second_codes])
