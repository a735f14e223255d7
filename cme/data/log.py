"""A checked log, with its folds and the sample on which choices are made."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from cme.data import columns
from cme.data.columns import ColumnLike, Label
from cme.data.encoder import Encoder
from cme.data.leaks import action_in_context, outcome_in_context
from cme.data.repeats import repeated_rows
from cme.data.stable import ADVICE, settled, shuffles
from cme.data.suspects import odd_outcomes
from cme.data.table import Contexts, MemoryTable, TableLike, as_frame, as_table, is_dask
from cme.errors import Argument, InputError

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

        for role in filter(lambda role: shuffles(narrow[role]), narrow):
            raise InputError(Argument(role), ADVICE)
        narrow = dask.compute(narrow)[0]
    table.check_aligned(**narrow)
    return narrow


def table_with(
    X: TableLike, narrow: dict[str, ColumnLike]
) -> tuple[Contexts, dict[str, ColumnLike]]:
    """X as a table, and the columns that go with its rows, for `gather`. X may be None."""
    if X is not None:
        X, narrow = settled(X, narrow) if shuffles(X) else (X, narrow)
        return as_table(X), narrow
    if narrow["y"] is None or np.isscalar(narrow["y"]):
        raise InputError(Argument("y"), " is missing: give the outcome of each row.")
    y = narrow["y"]
    if shuffles(y):
        narrow = settled(y.to_frame() if y.ndim == 1 else y, narrow)[1]
    narrow = narrow | {"y": narrow["y"].compute()} if is_dask(y) else narrow
    return MemoryTable.empty(narrow["y"]), narrow


def group_codes(groups: ColumnLike) -> np.ndarray | None:
    return None if groups is None else columns.labels(groups, "groups")[0]


class Measured(NamedTuple):
    """A log's numbers, checked. `y` is (n, q), with NaN for a gap."""

    y: ColumnLike
    names: list[Label]
    weights: np.ndarray
    propensity: np.ndarray | None
    groups: np.ndarray | None


@dataclass(frozen=True)
class Given:
    """The narrow arguments of a `fit`, as the user gave them. `role` is the action's name there.
    `measured` holds their numbers, if those have been checked on Dask workers."""

    y: ColumnLike
    action: ColumnLike
    propensity: ColumnLike = None
    groups: ColumnLike = None
    source: ColumnLike = None
    randomized: Label = None
    role: str = "action"
    sample_weight: ColumnLike = None
    missing_outcome: str = "refuse"
    measured: Measured | None = None

    @property
    def _narrow(self) -> dict[str, ColumnLike]:
        names = "y", "action", "propensity", "groups", "source", "sample_weight"
        return {self.role if name == "action" else name: getattr(self, name) for name in names}

    def _with(self, narrow: dict[str, ColumnLike]) -> Given:
        return replace(self, **{"action" if k == self.role else k: v for k, v in narrow.items()})

    def with_table(self, X: TableLike) -> tuple[Contexts, Given]:
        """The table of contexts, which has no columns if X is None, and these to go with it."""
        table, narrow = table_with(X, self._narrow)
        return table, self._with(narrow)

    def beside(self, X: TableLike) -> tuple[Contexts, Given]:
        """The same, with these `gathered`."""
        table, given = self.with_table(X)
        return table, given.gathered(table)

    def numbers(self, n_rows: int, density: bool) -> Measured:
        """`density` is true for doses."""
        if self.missing_outcome not in ("refuse", "adjust"):
            problem = f" must be 'refuse' or 'adjust', not {self.missing_outcome!r}."
            raise InputError(Argument("missing_outcome"), problem)
        if self.measured:
            return self.measured
        y, names = columns.outcomes(self.y, gaps=self.missing_outcome == "adjust")
        weights, given = columns.sample_weights(self.sample_weight, n_rows), self.propensity
        propensity = None if given is None else columns.propensities(given, density)
        return Measured(y, names, weights, propensity, group_codes(self.groups))

    def gathered(self, table: Contexts) -> Given:
        """The same in memory, checked against the table's rows."""
        narrow = self._narrow
        if isinstance(self.propensity, float):  # as in an even A/B test
            narrow["propensity"] = np.full(table.n_rows, self.propensity)
        return self._with(gather(table, **narrow))


@dataclass(frozen=True)
class Sources:
    """Which log each row came from, and which of those logs were experiments."""

    codes: np.ndarray
    names: np.ndarray
    randomized: np.ndarray

    @classmethod
    def check(cls, source: ColumnLike, randomized: Label) -> Sources | None:
        if source is None:
            if randomized is not None and not isinstance(randomized, bool | np.bool_):
                problem = " names sources, so pass "
                raise InputError(Argument("randomized"), problem, Argument("source"), " as well.")
            return None
        codes, names = columns.labels(source, "source")
        if isinstance(randomized, bool) and columns.find_labels([randomized], names)[0] < 0:
            return cls(codes, names, np.full(len(names), randomized))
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

    def places(self, count: int) -> np.ndarray:
        """Deals the rows at random into `count` piles."""
        return ((self.uniforms * self.n_rows).astype(np.int64) % count).astype(np.int16)

    def within(self, rows: np.ndarray) -> Population:
        """The part that a boolean mask selects."""
        return replace(self, weights=rows * self.weights / np.mean(rows * self.weights))

    def folds(self, count: int) -> np.ndarray:
        """A fold for each row, the same for all rows of a group."""
        if self.groups is None:
            return self.places(count).astype(np.int8)
        if not isinstance(self.groups, np.ndarray):  # on Dask workers, and numbered by a hash
            return (self.groups % count).astype(np.int8)
        least = np.ones(self.groups.max() + 1)
        np.minimum.at(least, self.groups, self.uniforms)
        return (np.argsort(np.argsort(least)) % count).astype(np.int8)[self.groups]


@dataclass(frozen=True, eq=False)
class Log(Population):
    """The logged rows. `y` is (n, q), with its mean where it is not `seen`.

    `warnings` names what looks like a mistake. Unless the log is `sound`, one of them spoils every
    estimate. `randomized` is true if all its rows are from an experiment.
    """

    encoder: Encoder
    action: np.ndarray
    y: np.ndarray
    outcome_names: list[Label]
    propensity: np.ndarray | None
    sources: Sources | None
    warnings: tuple[str, ...]
    seen: np.ndarray
    sound: bool
    randomized: bool

    @classmethod
    def check(
        cls, table: Contexts, action: np.ndarray, given: Given, seed: int, density: bool = False
    ) -> Log:
        """`action` is already encoded, and `given` gathered. `density` is true for doses."""
        n, rng = table.n_rows, np.random.default_rng(seed)
        y, names, weights, propensity, groups = given.numbers(n, density)
        seen = ~np.isnan(y)
        counted = seen & (weights > 0)[:, None]  # a row of no weight says nothing, however wild
        if (usable := counted.sum(axis=0).min()) < MIN_ROWS:
            rows = "rows" if usable == n else "rows with an outcome and a weight"
            raise InputError(f"The log has {usable} {rows}; an estimate needs at least {MIN_ROWS}.")
        if groups is not None and groups.max() + 1 < MIN_GROUPS:
            problem = f" has fewer than {MIN_GROUPS} groups, too few to measure any error."
            raise InputError(Argument("groups"), problem)
        if usable < n:
            centre = np.where(counted, y, 0).sum(axis=0) / counted.sum(axis=0)
            y, filled = np.where(counted, y, np.nan), np.where(counted, y, centre)
        else:
            filled = y
        sample = np.arange(n) if n <= SAMPLE_ROWS else rng.choice(n, SAMPLE_ROWS, replace=False)
        frame = table.take(sample)
        encoder = Encoder.fit(frame)
        x = encoder(frame)
        faults, doubts = _suspects(x, action[sample], y[sample], encoder)
        faults += [] if groups is not None else repeated_rows(x, action[sample], y[sample], n)
        suspects = tuple(dict.fromkeys([*faults, *doubts, *odd_outcomes(y)]))
        for message in suspects:
            warnings.warn(message, stacklevel=4)
        if n <= SAMPLE_ROWS:
            uniforms = ((rng.permutation(n) + 0.5) / n)[_content_rank(x, action, filled)]
        else:
            uniforms = _scrambled(y.row_numbers if given.measured else np.arange(n), seed)
        order, sources = np.argsort(uniforms[sample]), Sources.check(given.source, given.randomized)
        randomized = bool(sources.randomized.all() if sources else given.randomized)
        return cls(
            table, groups, weights, uniforms, sample[order], frame.iloc[order], encoder, action,
            filled, names, propensity, sources, suspects, seen, not faults, randomized,
        )  # fmt: skip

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
        table, narrow = table_with(X, {"groups": groups})
        n, codes = table.n_rows, group_codes(gather(table, **narrow)["groups"])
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
            seen=self.seen[rows],
            propensity=None if self.propensity is None else self.propensity[rows],
            sources=None,
        )


def _suspects(
    x: np.ndarray, action: np.ndarray, y: np.ndarray, encoder: Encoder
) -> tuple[list[str], list[str]]:
    """For a sample of the log: what spoils every estimate, and what only may."""
    leaks = action_in_context(x, action, encoder.owners)
    for values in y.T:
        seen = slice(None) if np.isfinite(values).all() else np.isfinite(values)
        leaks += outcome_in_context(x[seen], values[seen], encoder.owners)
    doubts = [*encoder.warnings, *(leak.message for leak in leaks if not leak.certain)]
    if encoder.columns and not encoder.labels:
        doubts.append(
            "No column of the context varies, so nothing is adjusted for. That is right only if "
            "the actions were randomised; then leave the context out."
        )
    return [leak.message for leak in leaks if leak.certain], doubts


def _scrambled(rows: np.ndarray, seed: int) -> np.ndarray:
    """A uniform number for each row, from its place alone: SplitMix64 (Steele et al., 2014)."""
    state = rows.astype(np.uint64) * 0x9E3779B97F4A7C15 + seed
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state = (state ^ (state >> shift)) * factor
    return ((state >> 12).astype(float) + 0.5) / 2**52


def _content_rank(x: np.ndarray, action: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's place in an order that follows from its content alone, so that sorting the
    rows, reordering the columns or changing their units leaves the folds as they were."""
    # Any function of a column's values will do, so long as it tells the columns apart.
    marks = 1 + np.mean(np.sin(3 * x), axis=0) + np.mean(np.cos(5 * x), axis=0) ** 2
    keys = [*action.reshape(len(x), -1).T, np.round(x @ np.sqrt(marks), SIGNATURE_DIGITS), *y.T]
    return np.argsort(np.lexsort(keys))
