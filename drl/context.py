"""A table's context columns as the coordinates of an observation, and back.

`cme` decides each column's kind, checks it, and matches its levels. But an observation stays in the
user's units, with NaN for a gap and an indicator for every level, since users' policies read it and
a model imagines whole rows. So `cme`'s `Encoder`, which standardises and fills in, is not used.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd

from cme.data.categories import CategoryColumn, level_counts
from cme.data.columns import find_labels, suggest
from cme.data.kinds import as_floats, column_kind
from cme.errors import InputError

_MOST_LEVELS = 100  # a model predicts each level, and more would each be too rare
_INDICATOR = re.compile(r"(.*?[^<>!=])=(?!=)(.*)", re.DOTALL)  # "ward=east", but not "age>=65"


@dataclass(frozen=True)
class ContextColumn:
    """One column of the user's table. A number becomes one coordinate, and a category becomes an
    indicator for each of its `levels`."""

    name: str
    kind: Literal["float", "int", "bool", "category"] = "float"
    levels: list[Any] | None = None

    @classmethod
    def of(cls, values: pd.Series) -> ContextColumn:
        """Describe a logged column, or refuse it."""
        name, kind = str(values.name), column_kind(values)
        if values.isna().all():
            raise InputError(f"The context column {name!r} is empty. Leave it out.")
        if kind == "time":
            raise InputError(f"Turn the context column {name!r} into a number, such as days.")
        if values.dtype.kind == "b":
            return cls(name, "bool")
        if values.dtype.kind in "iu":
            return cls(name, "int")
        # Python objects of two values, such as booleans with gaps, are a category.
        if values.dtype.kind == "f" or (kind == "number" and values.nunique() > 2):
            return cls(name, "float")

        CategoryColumn.fit(values, level_counts(values))  # refuses ids, and numbers as text
        levels = pd.Categorical(values).categories.tolist()
        if len(levels) > _MOST_LEVELS:
            raise InputError(
                f"The context column {name!r} has {len(levels)} levels, and the limit is "
                f"{_MOST_LEVELS}. Merge the rare ones, or leave it out if it is an id."
            )
        as_json = [
            level if isinstance(level, str | int | float) else str(level) for level in levels
        ]
        return cls(name, "category", as_json)

    @property
    def features(self) -> list[str]:
        """The names of the coordinates that it becomes: its own, or "name=level" for each level."""
        if self.levels is None:
            return [self.name]
        return [f"{self.name}={level}" for level in self.levels]

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """(n, features): this column of `table`, with NaN for a gap.

        A category may also come as its indicators, under the names in `features`.
        """
        if set(self.features) <= set(table.columns):
            return np.column_stack([as_floats(table[name], "number") for name in self.features])
        if self.name not in table.columns:
            advice = suggest(self.name, table.columns)
            raise InputError(f"The table lacks the context column {self.name!r}. {advice}")
        levels = np.array(self.levels, dtype=object)
        codes, given = pd.factorize(table[self.name])
        positions = find_labels(map(str, given), levels)
        if (positions < 0).any():
            new = given[positions.argmin()]
            raise InputError(
                f"The column {self.name!r} holds {str(new)!r}, which the log never showed. "
                + suggest(new, levels)
            )
        indicators = np.eye(len(levels))[positions]
        gap = np.full(len(levels), np.nan)
        return np.vstack([indicators, gap])[codes]  # a gap's code is −1

    def decode(self, coordinates: np.ndarray) -> pd.Series:
        """The column that (n, features) `coordinates` stand for. Whole numbers with gaps stay
        floats, as in pandas."""
        present = ~np.isnan(coordinates[:, 0])
        if self.levels is not None:
            labels = pd.Series(self.levels).iloc[coordinates.argmax(1)]
            return labels.reset_index(drop=True).where(present)
        values = pd.Series(coordinates[:, 0] if self.kind == "float" else coordinates[:, 0].round())
        return values.astype(self.kind) if present.all() else values


def columns_behind(features: Sequence[str]) -> list[ContextColumn]:
    """The columns that coordinates of these names come from. Neighbours that are named
    "column=level" make one category, and any other is a number."""
    columns: list[ContextColumn] = []
    for feature in features:
        match = _INDICATOR.fullmatch(feature)
        if match is None:
            columns.append(ContextColumn(feature))
            continue
        name, level = match.groups()
        if columns and columns[-1].name == name and columns[-1].levels:
            columns[-1].levels.append(level)
        else:
            columns.append(ContextColumn(name, "category", [level]))
    return columns


def encode(columns: Sequence[ContextColumn], table: pd.DataFrame) -> np.ndarray:
    """(n, coordinates): these columns of `table`, side by side. Its other columns are ignored."""
    table = table.rename(columns=str)
    return np.hstack([column.encode(table) for column in columns])


def decode(columns: Sequence[ContextColumn], observations: np.ndarray) -> pd.DataFrame:
    """(n, coordinates) observations as a table of these columns."""
    parts = zip(columns, spans(columns), strict=True)
    return pd.DataFrame({c.name: c.decode(observations[:, span]) for c, span in parts})


def spans(columns: Sequence[ContextColumn]) -> list[list[int]]:
    """For each column, its coordinates in an observation."""
    bounds = np.cumsum([0, *(len(column.features) for column in columns)]).tolist()
    return [list(range(start, end)) for start, end in pairwise(bounds)]
