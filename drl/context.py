"""A table's context columns as numbers, and back."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

_MOST_LEVELS = 100  # a column with more is likelier an id than a category
_INDICATOR = re.compile(r"(.*?[^<>!=])=(?!=)(.*)", re.DOTALL)


@dataclass(frozen=True)
class ContextColumn:
    """One column of the user's table. A category becomes an indicator for each of its levels."""

    name: str
    kind: Literal["float", "int", "bool", "category"] = "float"
    levels: list[Any] | None = None

    @property
    def features(self) -> list[str]:
        """The names of the numbers that it becomes."""
        if self.levels is None:
            return [self.name]
        return [f"{self.name}={level}" for level in self.levels]

    @classmethod
    def of(cls, values: pd.Series) -> ContextColumn:
        """Describe a logged column, or refuse it."""
        name, kind = str(values.name), values.dtype.kind
        if kind in "mM":
            raise ValueError(f"Turn the context column {name!r} into a number, such as days.")
        if kind == "b":
            return cls(name, "bool")
        if kind in "iuf":
            return cls(name, "float" if kind == "f" else "int")
        levels = pd.Categorical(values).categories.to_series()
        words = levels[pd.to_numeric(levels.astype(object), errors="coerce").isna()]
        if values.dtype != "category" and len(levels) - len(words) > max(len(words), 2):
            raise ValueError(
                f"The context column {name!r} holds numbers as text"
                + (f", beside {words.iloc[0]!r}" if len(words) else "")
                + ". Store it as numbers, or mark it as categorical."
            )
        if len(levels) > _MOST_LEVELS:
            raise ValueError(
                f"The context column {name!r} has {len(levels)} different texts. Leave it out if "
                "it is an id, or make it numeric."
            )
        plain = [v if isinstance(v, str | int | float) else str(v) for v in levels.tolist()]
        return cls(name, "category", plain)

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """(n, features), with NaN for a gap."""
        if set(self.features) <= set(table.columns):
            try:
                return table[self.features].astype("Float64").to_numpy(float, na_value=np.nan)
            except (TypeError, ValueError) as error:
                message = f"The column {self.name!r} must hold numbers, as it does in the log."
                raise ValueError(message) from error
        if self.name not in table.columns:
            raise ValueError(f"The table lacks the context column {self.name!r}. Add it.")
        known = [str(level) for level in self.levels or ()]
        codes, given = pd.factorize(table[self.name])
        texts = [str(level) for level in given]
        if new := set(texts) - set(known):
            raise ValueError(
                f"The column {self.name!r} holds {min(new)!r}, but the log shows only {known}."
            )
        rows = np.eye(len(known))[[known.index(text) for text in texts]]
        return np.vstack([rows, np.full(len(known), np.nan)])[codes]

    def decode(self, numbers: np.ndarray) -> pd.Series:
        """The inverse of `encode`. Whole numbers with gaps stay floats, as in pandas."""
        seen = ~np.isnan(numbers[:, 0])
        if self.levels is not None:
            return pd.Series(self.levels).iloc[numbers.argmax(1)].reset_index(drop=True).where(seen)
        values = pd.Series(numbers[:, 0] if self.kind == "float" else numbers[:, 0].round())
        return values.astype(self.kind) if seen.all() else values


def columns_behind(features: Sequence[str]) -> list[ContextColumn]:
    """The columns behind these features, where neighbours named column=level make a category."""
    columns: list[ContextColumn] = []
    for feature in features:
        match = _INDICATOR.fullmatch(feature)
        if match is None:
            columns.append(ContextColumn(feature))
        elif columns and columns[-1].name == match[1] and columns[-1].levels:
            columns[-1].levels.append(match[2])
        else:
            columns.append(ContextColumn(match[1], "category", [match[2]]))
    return columns


def encode(columns: Sequence[ContextColumn], table: pd.DataFrame) -> np.ndarray:
    """A table's rows as these columns' features. Its other columns are ignored."""
    table = table.rename(columns=str)
    return np.hstack([column.encode(table) for column in columns])


def decode(columns: Sequence[ContextColumn], numbers: np.ndarray) -> pd.DataFrame:
    """Features as a table like the log's."""
    parts = zip(columns, spans(columns), strict=True)
    return pd.DataFrame({column.name: column.decode(numbers[:, span]) for column, span in parts})


def spans(columns: Sequence[ContextColumn]) -> list[list[int]]:
    """Where each column's features lie."""
    ends = np.cumsum([len(column.features) for column in columns]).tolist()
    return [list(range(start, end)) for start, end in zip([0, *ends], ends, strict=False)]
