"""The narrow arguments of a `fit`, and their match to the table's rows.

An argument is *narrow* if it has a value or a few for each row, as the outcome and the action do.
Only the context X is wide.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import ColumnLike, Label
from cme.data.counts import People
from cme.data.stable import ADVICE, persisted_together, shuffles
from cme.data.table import Contexts, MemoryTable, TableLike, as_table, is_dask
from cme.errors import Argument, InputError


def gather(table: Contexts, **narrow: ColumnLike) -> dict[str, ColumnLike]:
    """The narrow columns in memory, checked against the table's rows."""
    if any(map(is_dask, narrow.values())):
        import dask

        for role, values in narrow.items():
            if shuffles(values):
                raise InputError(Argument(role), ADVICE)
        narrow = dask.compute(narrow)[0]
    table.check_aligned(**narrow)
    return narrow


def table_with(
    X: TableLike, narrow: dict[str, ColumnLike]
) -> tuple[Contexts, dict[str, ColumnLike]]:
    """X as a table, and the columns that go with its rows, for `gather`. X may be None."""
    if X is not None:
        if shuffles(X):
            X, narrow = persisted_together(X, narrow)
        return as_table(X), narrow

    # With no context, the table has the rows of y and no columns.
    y = narrow["y"]
    if y is None or np.isscalar(y):
        raise InputError(Argument("y"), " is missing: give the outcome of each row.")
    if shuffles(y):
        _, narrow = persisted_together(y.to_frame() if y.ndim == 1 else y, narrow)
    if is_dask(y):
        narrow = narrow | {"y": narrow["y"].compute()}
    return MemoryTable.empty(narrow["y"]), narrow


def group_codes(groups: ColumnLike) -> np.ndarray | None:
    """Each row's group, numbered from 0."""
    return None if groups is None else columns.labels(groups, "groups")[0]


class CheckedNumbers(NamedTuple):
    """A log's numbers, checked. `y` is (n, q), with NaN for a gap. `sources` has each row's code,
    and the sources' names."""

    y: ColumnLike
    names: list[Label]
    weights: np.ndarray
    propensity: np.ndarray | None
    groups: np.ndarray | None
    sources: tuple[np.ndarray, np.ndarray] | None


@dataclass(frozen=True)
class Given:
    """A `fit`'s arguments other than X, as the user gave them. `role` is the action's name there.
    `on_workers` holds their numbers, if those have been checked on Dask workers and left there."""

    y: ColumnLike
    action: ColumnLike
    propensity: ColumnLike = None
    groups: ColumnLike = None
    source: ColumnLike = None
    randomized: Label = None
    role: str = "action"
    sample_weight: ColumnLike = None
    missing_outcome: str = "refuse"
    time: ColumnLike = None
    allowed: ColumnLike = None
    counts: ColumnLike = None
    on_workers: CheckedNumbers | None = None

    @property
    def _narrow(self) -> dict[str, ColumnLike]:
        """Each argument that has a value a row, under the name by which the user knows it."""
        names = ["y", "action", "propensity", "groups", "source", "sample_weight"]
        names += ["time", "allowed", "counts"]
        return {self.role if name == "action" else name: getattr(self, name) for name in names}

    def _with(self, narrow: dict[str, ColumnLike]) -> Given:
        """The same, with new values for the arguments in `_narrow`."""
        by_field = {"action" if name == self.role else name: new for name, new in narrow.items()}
        return replace(self, **by_field)

    def with_table(self, X: TableLike) -> tuple[Contexts, Given]:
        """The table of contexts, which has no columns if X is None, and these to go with it."""
        table, narrow = table_with(X, self._narrow)
        return table, self._with(narrow)

    def beside(self, X: TableLike) -> tuple[Contexts, Given]:
        """The table of contexts, and these arguments in memory, checked against its rows."""
        table, given = self.with_table(X)
        return table, given.gathered(table)

    def numbers(self, n_rows: int, density: bool) -> CheckedNumbers:
        """The outcomes, weights and labels, checked. The propensities of doses are a `density`."""
        if self.missing_outcome not in ("refuse", "adjust"):
            problem = f" must be 'refuse' or 'adjust', not {self.missing_outcome!r}."
            raise InputError(Argument("missing_outcome"), problem)
        if self.on_workers:
            return self.on_workers
        y, names = columns.outcomes(self.y, gaps=self.missing_outcome == "adjust")
        weights = columns.sample_weights(self.sample_weight, n_rows)
        propensity = None
        if self.propensity is not None:
            propensity = columns.propensities(self.propensity, density)
        sources = None if self.source is None else columns.labels(self.source, "source")
        return CheckedNumbers(
            y=y,
            names=names,
            weights=weights,
            propensity=propensity,
            groups=group_codes(self.groups),
            sources=sources,
        )

    def by_person(self, table: Contexts) -> tuple[Contexts, Given, People]:
        """For a table of cell `counts`: the same with a row for each person."""
        if not table.in_memory:
            raise InputError(Argument("counts"), " needs a table in memory. Call its compute().")
        given = self.gathered(table)
        people = People.of(given.counts, index=columns.index_of(table.raw))
        narrow = {name: people.repeated(values) for name, values in given._narrow.items()}
        return as_table(people.repeated(table.raw)), given._with(narrow), people

    def gathered(self, table: Contexts) -> Given:
        """The same in memory, checked against the table's rows."""
        narrow = self._narrow
        if isinstance(self.propensity, float):  # as in an even A/B test
            narrow["propensity"] = np.full(table.n_rows, self.propensity)
        return self._with(gather(table, **narrow))


@dataclass(frozen=True)
class Sources:
    """Which log each row came from: `codes` gives its place among the `names`. For each name,
    `randomized` says whether that log was an experiment."""

    codes: np.ndarray
    names: np.ndarray
    randomized: np.ndarray

    @classmethod
    def check(
        cls, source: tuple[np.ndarray, np.ndarray] | None, randomized: Label
    ) -> Sources | None:
        """From the rows' codes and the names. `randomized` is as the user gave it: a name, a list
        of names, or true or false for all."""
        if source is None:
            if randomized is not None and not isinstance(randomized, bool | np.bool_):
                problem = " names sources, so pass "
                raise InputError(Argument("randomized"), problem, Argument("source"), " as well.")
            return None
        codes, names = source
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
