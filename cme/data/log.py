"""A checked log, with its folds and the sample on which choices are made."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from cme.data import columns
from cme.data.columns import ColumnLike, Label
from cme.data.encoder import Encoder
from cme.data.suspects import odd_outcomes, outcome_in_context
from cme.data.table import Contexts, MemoryTable, TableLike, as_frame, as_table, is_dask
from cme.errors import Argument, InputError, Message

Seed = int | np.random.Generator | np.random.RandomState | None

MIN_ROWS, MIN_GROUPS = 10, 3  # with fewer, the folds cannot be filled and no spread measured
SAMPLE_ROWS = 50_000  # scales, boosting and the overlap checks gain little from more
SIGNATURE_DIGITS = 7  # rows that agree to these digits are alike, whatever the columns' units


def seed_from(random_state: Seed) -> int:
    """One integer that fixes every draw. None gives a fresh one, and leaves global state alone."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


def gather(table: Contexts, **narrow: ColumnLike) -> dict[str, ColumnLike]:
    """The narrow columns in memory, checked against the table's rows."""
    if any(map(is_dask, narrow.values())):
        import dask

        narrow = dask.compute(narrow)[0]
    table.check_aligned(**narrow)
    return narrow


def group_codes(groups: ColumnLike) -> np.ndarray | None:
    return None if groups is None else columns.labels(groups, "groups")[0]


@dataclass(frozen=True)
class Given:
    """The narrow arguments of a `fit`, as the user gave them. `role` is the action's name there."""

    y: ColumnLike
    action: ColumnLike
    propensity: ColumnLike = None
    groups: ColumnLike = None
    source: ColumnLike = None
    randomized: Label = None
    role: str = "action"

    def gathered(self, table: Contexts) -> Given:
        """The same in memory, checked against the table's rows."""
        narrow = {f.name: getattr(self, f.name) for f in fields(self)[:-2]}
        if isinstance(self.propensity, float):  # as in an even A/B test
            narrow["propensity"] = np.full(table.n_rows, self.propensity)
        named = {self.role if name == "action" else name: v for name, v in narrow.items()}
        return replace(self, **dict(zip(narrow, gather(table, **named).values(), strict=True)))


@dataclass(frozen=True)
class Sources:
    """Which log each row came from, and which of those logs were experiments."""

    codes: np.ndarray
    names: np.ndarray
    randomized: np.ndarray

    @classmethod
    def check(cls, source: ColumnLike, randomized: Label) -> Sources | None:
        if source is None:
            if randomized is not None:
                problem = " names sources, so pass "
                raise InputError(Argument("randomized"), problem, Argument("source"), " as well.")
            return None
        codes, names = columns.labels(source, "source")
        wanted = [] if randomized is None else randomized
        wanted = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
        found = columns.find_labels(wanted, names)
        if (found < 0).any():
            unknown = wanted[found.argmin()]
            problem = f"No row has the source {unknown!r}. {columns.suggest(unknown, names)}"
            raise InputError(problem, argument="randomized")
        return cls(codes, names, np.isin(np.arange(len(names)), found))


@dataclass(frozen=True, eq=False)
class Population:
    """Rows over which outcomes are averaged. Only `table` is wide; the rest are in memory.

    `weights` have a mean of 1. `uniforms` gives each row a random number in (0, 1), from which its
    fold and its draws follow. `sample` lists up to `SAMPLE_ROWS` rows in random order, and
    `sample_frame` holds their contexts.
    """

    table: Contexts
    groups: np.ndarray | None
    weights: np.ndarray
    uniforms: np.ndarray
    sample: np.ndarray
    sample_frame: pd.DataFrame

    @property
    def n_rows(self) -> int:
        return self.table.n_rows

    @property
    def ranks(self) -> np.ndarray:
        """A random permutation of the rows' numbers."""
        return (self.uniforms * self.n_rows).astype(np.int64)

    def within(self, rows: np.ndarray) -> Population:
        """The part that a boolean mask selects."""
        return replace(self, weights=rows * self.weights / np.mean(rows * self.weights))

    def folds(self, count: int) -> np.ndarray:
        """A fold for each row, the same for all rows of a group."""
        if self.groups is None:
            return (self.ranks % count).astype(np.int8)
        least = np.ones(self.groups.max() + 1)
        np.minimum.at(least, self.groups, self.uniforms)
        return (np.argsort(np.argsort(least)) % count).astype(np.int8)[self.groups]


@dataclass(frozen=True, eq=False)
class Log(Population):
    """The logged rows. `y` is (n, q), and `warnings` names the values that look like mistakes."""

    encoder: Encoder
    action: np.ndarray
    y: np.ndarray
    outcome_names: list[Label]
    propensity: np.ndarray | None
    sources: Sources | None
    warnings: tuple[Message, ...]

    @classmethod
    def check(
        cls, table: Contexts, action: np.ndarray, given: Given, seed: int, density: bool = False
    ) -> Log:
        """`action` is already encoded, and `given` gathered. `density` is true for doses."""
        n, rng = table.n_rows, np.random.default_rng(seed)
        y, names = columns.outcomes(given.y)
        groups, propensity = group_codes(given.groups), given.propensity
        if propensity is not None:
            propensity = columns.propensities(propensity, density)
        if n < MIN_ROWS:
            raise InputError(f"The log has {n} rows; an estimate needs at least {MIN_ROWS}.")
        if groups is not None and groups.max() + 1 < MIN_GROUPS:
            problem = f" has fewer than {MIN_GROUPS} groups, too few to measure any error."
            raise InputError(Argument("groups"), problem)
        sample = np.arange(n) if n <= SAMPLE_ROWS else rng.choice(n, SAMPLE_ROWS, replace=False)
        frame = table.take(sample)
        encoder = Encoder.fit(frame)
        x = encoder(frame)
        copies = outcome_in_context(x, y[sample], encoder.owners)
        suspects = (*encoder.warnings, *odd_outcomes(y), *copies)
        for message in suspects:
            warnings.warn(message, stacklevel=4)
        uniforms = (rng.permutation(n) + 0.5) / n
        if n <= SAMPLE_ROWS:
            uniforms = uniforms[_content_rank(x, action, y)]
        order, sources = np.argsort(uniforms[sample]), Sources.check(given.source, given.randomized)
        rows = table, groups, np.broadcast_to(1.0, n), uniforms, sample[order], frame.iloc[order]
        return cls(*rows, encoder, action, y, names, propensity, sources, suspects)

    def population(self, X: TableLike, groups: ColumnLike, seed: int) -> Population:
        """Another table's rows or, without X, the log's own."""
        if X is None:
            if groups is not None:
                problem = " labels the rows of X here; the log's go to fit."
                raise InputError(Argument("groups"), problem)
            return self
        names = list(self.sample_frame.columns)
        own = list(getattr(X, "column_names", getattr(X, "columns", ())))
        if own != names and set(own) == set(names):  # a policy may read the columns by position
            X = X[names] if isinstance(X, pd.DataFrame) or is_dask(X) else X.select(names)
        table = as_table(X)
        n, codes = table.n_rows, group_codes(gather(table, groups=groups)["groups"])
        uniforms = (np.random.default_rng(seed).permutation(n) + 0.5) / n
        sample = np.argsort(uniforms)[:SAMPLE_ROWS]
        frame = self.encoder.align(table.take(sample))
        return Population(table, codes, np.broadcast_to(1.0, n), uniforms, sample, frame)

    def column(self, name: Label) -> ColumnLike:
        """One whole context column."""
        if name not in self.sample_frame.columns:
            problem = f" has no column {name!r}. {columns.suggest(name, self.sample_frame)}"
            raise InputError(Argument("X"), problem, column=name)
        return as_frame(self.table.raw)[name] if self.table.in_memory else self.table.raw[name]

    def part(self, rows: np.ndarray) -> Log:
        """Some rows of an in-memory log, as a log of their own with the same encoder."""
        table = MemoryTable.of(self.table.take(rows))
        rank = np.argsort(np.argsort(self.uniforms[rows]))
        sample = np.argsort(rank)[:SAMPLE_ROWS]
        return replace(
            self,
            table=table,
            groups=None if self.groups is None else group_codes(self.groups[rows]),
            weights=self.weights[rows] / self.weights[rows].mean(),
            uniforms=(rank + 0.5) / len(rows),
            sample=sample,
            sample_frame=table.take(sample),
            action=self.action[rows],
            y=self.y[rows],
            propensity=None if self.propensity is None else self.propensity[rows],
            sources=None,
        )


def _content_rank(x: np.ndarray, action: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's place in an order that follows from its content alone, so that sorting the
    rows, reordering the columns or changing their units leaves the folds as they were."""
    # Any function of a column's values will do, so long as it tells the columns apart.
    marks = 1 + np.mean(np.sin(3 * x), axis=0) + np.mean(np.cos(5 * x), axis=0) ** 2
    keys = [*action.reshape(len(x), -1).T, np.round(x @ np.sqrt(marks), SIGNATURE_DIGITS), *y.T]
    return np.argsort(np.lexsort(keys))
