"""A checked log, with its folds and the sample on which choices are made."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from cme.inputs import columns
from cme.inputs.encoder import Encoder
from cme.inputs.suspects import odd_outcomes, outcome_in_context
from cme.inputs.table import MemoryTable, Table, as_frame, is_dask

MIN_ROWS = 10
SAMPLE_ROWS = 50_000


def seed_from(random_state: Any) -> int:
    """One integer that fixes every draw. None gives a fresh one, and leaves global state alone."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


def gather(table: Table, **narrow: Any) -> dict[str, Any]:
    """The narrow columns in memory, checked against the table's rows."""
    if any(map(is_dask, narrow.values())):
        import dask

        narrow = dask.compute(narrow)[0]
    table.check_aligned(**narrow)
    return narrow


def group_codes(groups: Any) -> np.ndarray | None:
    return None if groups is None else columns.labels(groups, "groups")[0]


@dataclass(frozen=True)
class Sources:
    """Which log each row came from, and which of those logs were experiments."""

    codes: np.ndarray
    names: np.ndarray
    randomized: np.ndarray

    @classmethod
    def check(cls, source: Any, randomized: Any) -> Sources | None:
        if source is None:
            if randomized is not None:
                raise ValueError("randomized names sources, so pass source= as well.")
            return None
        codes, names = columns.labels(source, "source")
        wanted = [] if randomized is None else randomized
        wanted = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
        found = columns.find_labels(wanted, names)
        if (found < 0).any():
            unknown = wanted[found.argmin()]
            raise ValueError(
                f"No row has the source {unknown!r}. {columns.suggest(unknown, names)}"
            )
        return cls(codes, names, np.isin(np.arange(len(names)), found))


@dataclass(frozen=True)
class Log:
    """Everything about the logged rows. Only `table` is wide; the rest are in memory.

    `lottery` gives each row a random number in (0, 1), from which its fold and its draws follow.
    `sample` lists up to `SAMPLE_ROWS` rows in lottery order, and `sample_frame` their contexts.
    """

    table: Table
    encoder: Encoder
    action: np.ndarray
    y: np.ndarray
    outcome_names: list[Any]
    propensity: np.ndarray | None
    groups: np.ndarray | None
    sources: Sources | None
    lottery: np.ndarray
    sample: np.ndarray
    sample_frame: pd.DataFrame
    notes: tuple[str, ...]

    @classmethod
    def build(
        cls, table: Table, action: np.ndarray, given: dict[str, Any], density: bool, seed: int
    ) -> Log:
        """`action` is already encoded; `given` holds the user's other narrow columns."""
        n, rng = table.n_rows, np.random.default_rng(seed)
        y, names = columns.outcomes(given["y"])
        groups, propensity = group_codes(given["groups"]), given["propensity"]
        if propensity is not None:
            propensity = columns.propensities(propensity, density)
        if n < MIN_ROWS:
            raise ValueError(f"The log has {n} rows; an estimate needs at least {MIN_ROWS}.")
        if groups is not None and groups.max() < 2:
            raise ValueError("groups has fewer than 3 groups, too few to measure any error.")
        sample = np.arange(n) if n <= SAMPLE_ROWS else rng.choice(n, SAMPLE_ROWS, replace=False)
        frame = table.take(sample)
        encoder = Encoder(frame)
        x = encoder(frame)
        copies = outcome_in_context(x, y[sample], encoder.owners)
        notes = (*encoder.warnings, *odd_outcomes(y), *copies)
        for message in notes:
            warnings.warn(message, stacklevel=3)
        lottery = (rng.permutation(n) + 0.5) / n
        if n <= SAMPLE_ROWS:
            lottery = lottery[_content_rank(x, action, y)]
        order = np.argsort(lottery[sample])
        sources = Sources.check(given.get("source"), given.get("randomized"))
        return cls(
            table, encoder, action, y, names, propensity, groups, sources,
            lottery, sample[order], frame.iloc[order], notes,
        )  # fmt: skip

    @property
    def n_rows(self) -> int:
        return self.table.n_rows

    def column(self, name: Any) -> Any:
        """One whole context column."""
        if name not in self.sample_frame.columns:
            raise ValueError(
                f"X has no column {name!r}. {columns.suggest(name, self.sample_frame)}"
            )
        return as_frame(self.table.raw)[name] if self.table.in_memory else self.table.raw[name]

    def part(self, rows: np.ndarray) -> Log:
        """Some rows of an in-memory log, as a log of their own with the same encoder."""
        table, rank = MemoryTable(self.table.take(rows)), np.argsort(np.argsort(self.lottery[rows]))
        sample = np.argsort(rank)[:SAMPLE_ROWS]
        return replace(
            self,
            table=table,
            action=self.action[rows],
            y=self.y[rows],
            propensity=None if self.propensity is None else self.propensity[rows],
            groups=None if self.groups is None else group_codes(self.groups[rows]),
            sources=None,
            lottery=(rank + 0.5) / len(rows),
            sample=sample,
            sample_frame=table.take(sample),
        )

    def folds(self, count: int) -> np.ndarray:
        """A fold for each row, the same for all rows of a group."""
        if self.groups is None:
            return ((self.lottery * self.n_rows).astype(np.int64) % count).astype(np.int8)
        ticket = np.ones(self.groups.max() + 1)
        np.minimum.at(ticket, self.groups, self.lottery)
        return (np.argsort(np.argsort(ticket)) % count).astype(np.int8)[self.groups]


def _content_rank(x: np.ndarray, action: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's place in an order that follows from its content alone, so that sorting the
    rows, reordering the columns or changing their units leaves the folds as they were."""
    signature = x @ np.sqrt(
        1 + np.mean(np.sin(3 * x), axis=0) + np.mean(np.cos(5 * x), axis=0) ** 2
    )
    keys = [*action.reshape(len(x), -1).T, np.round(signature, 7), *y.T]
    return np.argsort(np.lexsort(keys))
