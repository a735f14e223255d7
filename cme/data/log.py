"""A checked log, with its folds and the sample on which choices are made."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from cme.data import columns
from cme.data.circumstances import Periods
from cme.data.columns import ColumnLike, Label
from cme.data.counts import People, weights_like_counts
from cme.data.encoder import Encoder
from cme.data.given import Given, Sources, gather, group_codes, table_with
from cme.data.leaks import action_in_context, outcome_in_context
from cme.data.nesting import adjusts_for_groups
from cme.data.repeats import repeated_rows
from cme.data.suspects import odd_outcomes
from cme.data.table import Contexts, MemoryTable, TableLike, as_frame, is_dask
from cme.data.units import Units
from cme.errors import Argument, InputError
from cme.findings import Finding, announce

Seed = int | np.random.Generator | np.random.RandomState | None

MIN_ROWS = 10  # with fewer, the folds cannot be filled and no spread measured
MIN_GROUPS = 3  # likewise
SAMPLE_ROWS = 50_000  # scales and the overlap checks gain little from more
SAMPLE_LIMITS = 250_000, 10_000_000  # of a longer log's sample: rows, and rows × columns
DIGEST_ROWS = 200  # evenly spaced, by which two tables are told apart
SIGNATURE_DIGITS = 7  # rows that agree to these digits are alike, whatever the columns' units


def seed_from(random_state: Seed) -> int:
    """One integer that fixes every draw. None gives a fresh one, and leaves global state alone."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


@dataclass(frozen=True, eq=False)
class Population:
    """Rows over which outcomes are averaged. Only `table` is wide; the rest are in memory.

    `weights` have a mean of 1. `uniforms` gives each row a random number in (0, 1), from which its
    fold and its draws follow. `sample` lists the rows in random order, or a part of a long table's,
    and `sample_frame` holds their contexts. Two with the same `digest` hold the same rows. If the
    context `names_groups`, each group is adjusted for as well as clustered on.
    """

    table: Contexts
    groups: np.ndarray | None
    weights: np.ndarray
    uniforms: np.ndarray
    sample: np.ndarray
    sample_frame: pd.DataFrame
    digest: str
    names_groups: bool = field(default=False, kw_only=True)

    @cached_property
    def units(self) -> Units:
        return Units.of_rows(
            self.n_rows, table=self.digest, weights=self.weights, clusters=self.groups
        )

    @property
    def n_rows(self) -> int:
        return self.table.n_rows

    def places(self, count: int) -> np.ndarray:
        """Deals the rows at random into `count` piles."""
        return ((self.uniforms * self.n_rows).astype(np.int64) % count).astype(np.int16)

    def within(self, rows: np.ndarray) -> Population:
        """The part that a boolean mask selects, or the rows weighted anew."""
        return replace(self, weights=rows * self.weights / np.mean(rows * self.weights))

    def folds(self, count: int) -> np.ndarray:
        """A fold for each row. A group's rows share one, unless the context names the groups."""
        if self.groups is None or self.names_groups:
            return self.places(count).astype(np.int8)
        if not isinstance(self.groups, np.ndarray):  # on Dask workers, and numbered by a hash
            return (self.groups % count).astype(np.int8)
        least = np.ones(self.groups.max() + 1)
        np.minimum.at(least, self.groups, self.uniforms)
        return (np.argsort(np.argsort(least)) % count).astype(np.int8)[self.groups]


@dataclass(frozen=True, eq=False)
class Log(Population):
    """The logged rows. `y` is (n, q), with its mean where it is not `seen`.

    `findings` name what looks like a mistake, and go with every estimate. `randomized` is true if
    all its rows are from an experiment. `allowed` is (n, K), and marks the actions that were open.
    Where the user gave cell counts, `people` ties these rows to those of the user's table.
    """

    encoder: Encoder
    action: np.ndarray
    y: np.ndarray
    outcome_names: list[Label]
    propensity: np.ndarray | None
    sources: Sources | None
    findings: tuple[Finding, ...]
    seen: np.ndarray
    randomized: bool
    periods: Periods | None = None
    allowed: np.ndarray | None = None
    people: People | None = None

    @classmethod
    def check(
        cls,
        table: Contexts,
        action: np.ndarray,
        given: Given,
        seed: int,
        *,
        density: bool = False,
        compact: bool = False,
        is_one_step: bool = True,
        preferred: np.ndarray | None = None,
    ) -> Log:
        """Checks a log, and deals its rows their random numbers.

        `action` is already encoded, and `given` holds the other columns, gathered from Dask.

        Args:
            density: The propensities are densities, as those of doses are.
            compact: A large category takes a few columns, and not one for each level.
            is_one_step: Each row is a decision of its own. Where rows are steps or periods, a
                column may rightly give the outcome away, and a row may repeat another.
            preferred: The rows in the order in which a long log's sample takes them.
        """
        n = table.n_rows
        rng = np.random.default_rng(seed)
        y, names, weights, propensity, groups, source = given.numbers(n, density)
        seen = ~np.isnan(y)
        y, filled = _usable_outcomes(y, counted=seen & (weights > 0)[:, None])
        if groups is not None and groups.max() + 1 < MIN_GROUPS:
            problem = f" has fewer than {MIN_GROUPS} groups, too few to measure any error."
            raise InputError(Argument("groups"), problem)

        # A sample, on which the encoder is fitted and mistakes are sought.
        size = _sample_rows(n, n_columns=table.n_columns)
        if n <= size:
            sample = np.arange(n)
        else:
            sample = rng.choice(n, size, replace=False) if preferred is None else preferred[:size]
        frame, digest_frame = _take_with_digest_rows(table, sample)
        encoder = Encoder.fit(frame, table.source if compact else None)
        x = encoder(frame)
        found = _odd_columns(encoder) + action_in_context(x, action[sample], encoder.owners)
        names_groups = False
        if is_one_step:
            names_groups = groups is not None and adjusts_for_groups(frame, groups[sample], encoder)
            found += _outcomes_in_context(x, y[sample], encoder)
            if groups is None and given.counts is None:
                found += repeated_rows(x, action[sample], y[sample], n)
            found += weights_like_counts(given.sample_weight, y)
        findings = tuple(dict.fromkeys([*found, *odd_outcomes(y)]))
        announce(findings, stacklevel=4)

        # Each row's random number.
        if n <= SAMPLE_ROWS:
            uniforms = ((rng.permutation(n) + 0.5) / n)[_content_rank(x, action, filled)]
        else:
            uniforms = _scrambled(
                given.measured.y.row_numbers if given.measured else np.arange(n), seed
            )
        order = np.argsort(uniforms[sample])
        sources = Sources.check(source, given.randomized)
        digested = action if encoder.columns else filled  # with no context, y tells logs apart
        return cls(
            table=table,
            groups=groups,
            weights=weights,
            uniforms=uniforms,
            sample=sample[order],
            sample_frame=frame.iloc[order],
            digest=_digest(n, digest_frame, digested[_digest_rows(n)]),
            names_groups=names_groups,
            encoder=encoder,
            action=action,
            y=filled,
            outcome_names=names,
            propensity=propensity,
            sources=sources,
            findings=findings,
            seen=seen,
            randomized=bool(sources.randomized.all() if sources else given.randomized),
        )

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
        n = table.n_rows
        codes = group_codes(gather(table, **narrow)["groups"])
        uniforms = (np.random.default_rng(seed).permutation(n) + 0.5) / n
        sample = np.argsort(uniforms)[:SAMPLE_ROWS]
        frame, digest_frame = _take_with_digest_rows(table, sample)
        return Population(
            table=table,
            groups=codes,
            weights=np.broadcast_to(1.0, n),
            uniforms=uniforms,
            sample=sample,
            sample_frame=self.encoder.align(frame),
            digest=_digest(n, digest_frame),
        )

    def check_index(self, **inputs: ColumnLike) -> None:
        """Refuses a pandas input whose index is not that of the user's table."""
        index = self.people.index if self.people else columns.index_of(self.table.raw)
        columns.check_index(index, inputs)

    def aligned(self, values: ColumnLike, role: str) -> ColumnLike:
        """An argument that may go with the rows of the user's table, made to go with these."""
        if self.people is None:
            return values
        self.check_index(**{role: values})
        return self.people.repeated(values)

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
            digest=_digest(self.digest, rows),
            action=self.action[rows],
            y=self.y[rows],
            seen=self.seen[rows],
            propensity=None if self.propensity is None else self.propensity[rows],
            sources=None,
            people=None,
            periods=None if self.periods is None else self.periods[rows],
            allowed=None if self.allowed is None else self.allowed[rows],
        )


def searched_rows(n_rows: int) -> int:
    """The most rows on which the kernel's terms are sought: 80 √n, or an eighth of a long log.
    What the search misses must fall as fast as the sampling error does."""
    return int(max(80 * n_rows**0.5, n_rows / 8))


def _sample_rows(n_rows: int, *, n_columns: int) -> int:
    """The size of a log's sample: `SAMPLE_ROWS`, or more where the search needs them."""
    most_rows, most_numbers = SAMPLE_LIMITS
    grown = min(searched_rows(n_rows), most_rows, most_numbers // max(n_columns, 1))
    return max(SAMPLE_ROWS, grown)


def _usable_outcomes(y: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes with NaN, and with their mean, where they are not `counted`. A row of no weight
    says nothing, however wild."""
    if (usable := counted.sum(axis=0).min()) < MIN_ROWS:
        rows = "rows" if usable == len(y) else "rows with an outcome and a weight"
        raise InputError(f"The log has {usable} {rows}; an estimate needs at least {MIN_ROWS}.")
    if usable == len(y):
        return y, y
    centre = np.where(counted, y, 0).sum(axis=0) / counted.sum(axis=0)
    return np.where(counted, y, np.nan), np.where(counted, y, centre)


def _digest_rows(n_rows: int) -> np.ndarray:
    """The evenly spaced rows that go into a table's digest."""
    return np.arange(0, n_rows, 1 + n_rows // DIGEST_ROWS)


def _take_with_digest_rows(table: Contexts, rows: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Some rows, and those that go into the table's digest, in one reading."""
    both = table.take(np.append(rows, _digest_rows(table.n_rows)))
    return both.iloc[: len(rows)], both.iloc[len(rows) :]


def _digest(*parts: int | str | np.ndarray | pd.DataFrame) -> str:
    """A hash of some numbers, texts, arrays and frames."""
    digest = hashlib.sha256()
    for part in parts:
        frame = pd.DataFrame(part if np.ndim(part) else [part])
        if frame.size:
            digest.update(pd.util.hash_pandas_object(frame, index=False).to_numpy().tobytes())
    return digest.hexdigest()


def _outcomes_in_context(x: np.ndarray, y: np.ndarray, encoder: Encoder) -> list[Finding]:
    """For each column of the (n, q) outcomes, on the rows where it is known."""
    found = []
    for values in y.T:
        seen = slice(None) if np.isfinite(values).all() else np.isfinite(values)
        found += outcome_in_context(x[seen], values[seen], encoder.owners)
    return found


def _odd_columns(encoder: Encoder) -> list[Finding]:
    """The encoder's warnings, and one if no column of the context varies."""
    found = [Finding("odd_column", text, unreliable=False) for text in encoder.warnings]
    if encoder.columns and not encoder.labels:
        problem = (
            "No column of the context varies, so nothing is adjusted for. That is right only if "
            "the actions were randomised; then leave the context out."
        )
        found.append(Finding("constant_context", problem, unreliable=False))
    return found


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
