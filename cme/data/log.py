"""A checked log, with its folds and the sample on which choices are made."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from cme.data import columns, uniforms
from cme.data.columns import ColumnLike, Label
from cme.data.contents import SlateContents
from cme.data.counts import People
from cme.data.encoder import Encoder
from cme.data.given import Given, Sources, gather, group_codes, table_with
from cme.data.heaps import confounding_heaps
from cme.data.mistakes import find_mistakes
from cme.data.nesting import adjusts_for_groups
from cme.data.periods import Periods
from cme.data.population import Population, digest_of, digest_rows, take_with_digest_rows
from cme.data.table import Contexts, MemoryTable, TableLike, as_frame, is_dask
from cme.errors import Argument, InputError
from cme.findings import Finding, announce

Seed = int | np.random.Generator | np.random.RandomState | None

MIN_ROWS = 10  # with fewer, the folds cannot be filled and no spread measured
MIN_GROUPS = 3  # likewise
SAMPLE_ROWS = 50_000  # scales and the overlap checks gain little from more
SAMPLE_LIMITS = 250_000, 10_000_000  # of a longer log's sample: rows, and rows × columns


def seed_from(random_state: Seed) -> int:
    """One integer that fixes every draw. None gives a fresh one, and leaves global state alone."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


@dataclass(frozen=True, eq=False)
class Log(Population):
    """The n logged rows.

    Attributes:
        encoder: Takes contexts to standardised numbers.
        action: Each row's encoded action.
        y: (n, q) outcomes, with their mean where they are not `seen`.
        outcome_names: Those of y's columns.
        propensity: (n,): the logger's probability or density of each action, if it was given.
        sources: Which log each row came from, if there are several.
        findings: What looks like a mistake. They go with every estimate.
        seen: (n, q): where the outcome is known.
        randomized: Whether all the rows are from an experiment.
        periods: Each row's period, if times were given.
        allowed: (n, K): the actions that were open to each row, if that was given.
        people: Where the user gave cell counts, it ties these rows to those of the user's table.
        contents: What the logged slates or items are, if those are the actions.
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
    contents: SlateContents | None = None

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
        numbers = given.numbers(n, density)
        groups = numbers.groups
        seen = ~np.isnan(numbers.y)
        y, filled = _usable_outcomes(numbers.y, counted=seen & (numbers.weights > 0)[:, None])
        if groups is not None and groups.max() + 1 < MIN_GROUPS:
            problem = f" has fewer than {MIN_GROUPS} groups, too few to measure any error."
            raise InputError(Argument("groups"), problem)

        # A sample, on which the encoder is fitted and mistakes are sought.
        size = _sample_rows(n, n_columns=table.n_columns)
        if n <= size:
            sample = np.arange(n)
        elif preferred is None:
            sample = rng.choice(n, size, replace=False)
        else:
            sample = preferred[:size]
        frame, digest_frame = take_with_digest_rows(table, sample)
        encoder = Encoder.fit(frame, table.source if compact else None, derive=True)
        heaps = confounding_heaps(encoder.columns, frame, action=action[sample], y=filled[sample])
        encoder = encoder.with_flags(heaps)
        x = encoder(frame)
        names_groups = (
            is_one_step
            and groups is not None
            and adjusts_for_groups(frame, groups[sample], encoder)
        )
        findings = find_mistakes(
            given, encoder, sample=sample, x=x, action=action, y=y, is_one_step=is_one_step
        )
        announce(findings, stacklevel=4)

        # Each row's random number.
        if n <= SAMPLE_ROWS:
            row_uniforms = uniforms.by_content(x, action, filled, rng)
        else:
            positions = numbers.y.row_numbers if given.on_workers else np.arange(n)
            row_uniforms = uniforms.by_position(positions, seed)
        order = np.argsort(row_uniforms[sample])

        sources = Sources.check(numbers.sources, given.randomized)
        digested = action if encoder.columns else filled  # with no context, y tells logs apart
        return cls(
            table=table,
            groups=groups,
            weights=numbers.weights,
            uniforms=row_uniforms,
            sample=sample[order],
            sample_frame=frame.iloc[order],
            digest=digest_of(n, digest_frame, digested[digest_rows(n)]),
            names_groups=names_groups,
            encoder=encoder,
            action=action,
            y=filled,
            outcome_names=numbers.names,
            propensity=numbers.propensity,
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
        ranks = np.random.default_rng(seed).permutation(n)
        sample = np.argsort(ranks)[:SAMPLE_ROWS]
        frame, digest_frame = take_with_digest_rows(table, sample)
        frame = self.encoder.align(frame)
        self.encoder.check_near(frame)
        return Population(
            table=table,
            groups=codes,
            weights=np.broadcast_to(1.0, n),
            uniforms=uniforms.from_ranks(ranks),
            sample=sample,
            sample_frame=frame,
            digest=digest_of(n, digest_frame),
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
            uniforms=uniforms.from_ranks(rank),
            sample=sample,
            sample_frame=table.take(sample),
            digest=digest_of(self.digest, rows),
            action=self.action[rows],
            y=self.y[rows],
            seen=self.seen[rows],
            propensity=None if self.propensity is None else self.propensity[rows],
            sources=None,
            people=None,
            periods=None if self.periods is None else self.periods[rows],
            allowed=None if self.allowed is None else self.allowed[rows],
            contents=None if self.contents is None else self.contents[rows],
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
