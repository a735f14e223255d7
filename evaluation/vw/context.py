"""From each event's sparse features to a table."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from evaluation.tables.names import quote
from evaluation.vw.events import Features

Cells = dict[int, float | str]
"""A column's filled cells, by row."""


def context_table(rows: Sequence[Features], lines: Sequence[int], most: int) -> pd.DataFrame:
    """A column for each of the `most` commonest features, with 0 where a row lacks it.

    Features such as `town=Elm` and `town=Oak` make one column of categories, if no row has two.
    """
    columns = _columns(rows)
    for name in [name for name in columns if "=" in name]:
        plain = name.partition("=")[0]
        if plain in columns:
            warnings.warn(
                f"Line {lines[min(columns[name])]}: {quote(plain)} holds text here and numbers "
                "elsewhere. Its text is read as other features, as Vowpal Wabbit does.",
                stacklevel=3,
            )
            break

    kept = set(sorted(columns, key=lambda name: -len(columns[name]))[:most])
    if len(kept) < len(columns):
        warnings.warn(
            f"Of {len(columns):,} features, the {most:,} commonest are kept. With the log's "
            "propensities, leaving out the others adds no bias.",
            stacklevel=3,
        )
    table = {name: _filled(cells, len(rows)) for name, cells in columns.items() if name in kept}
    return pd.DataFrame(table, index=pd.RangeIndex(len(rows)))


def _columns(rows: Sequence[Features]) -> dict[str, Cells]:
    not_categories: set[str] = set()
    for row in rows:
        counts = Counter(feature.partition("=")[0] for feature in row)
        for feature, value in row.items():
            name, equals, _ = feature.partition("=")
            if not equals or value != 1 or counts[name] > 1:
                not_categories.add(name)

    columns: dict[str, Cells] = defaultdict(dict)
    for position, row in enumerate(rows):
        for feature, value in row.items():
            name, _, level = feature.partition("=")
            if name in not_categories:
                columns[feature][position] = value
            else:
                columns[name][position] = level
    return dict(columns)


def _filled(cells: Cells, n_rows: int) -> np.ndarray | pd.Categorical:
    is_category = isinstance(next(iter(cells.values())), str)
    values = np.full(n_rows, None, dtype=object) if is_category else np.zeros(n_rows)
    values[list(cells)] = list(cells.values())
    return pd.Categorical(values) if is_category else values
