"""A stored policy's decisions for the rows of a file, a block at a time."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cme import storage
from cme.data.notation import BOOLEANS, NUMBERS, Notation
from cme.learning.rules.base import Cases, Rule
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.costs import Costs
from cme.learning.rules.discrete import DiscreteRule
from cme.learning.rules.policy import Offers, Policy
from cme.learning.rules.saved import SavedLearner
from cme.learning.rules.tree import column_title
from evaluation.cli.limits import allowed_columns, named_by_action
from evaluation.cli.messages import FILE_ROWS
from evaluation.tables import ReadOptions
from evaluation.tables.like_the_log import ColumnReader, read_columns
from evaluation.tables.names import Request, fold
from evaluation.tables.stream import TablePart, read_blocks


@dataclass(frozen=True)
class Decided:
    """Some rows of the `table`, with the policy's answers.

    Attributes:
        strays: By column, how many rows hold a value that the log lacks.
    """

    table: pa.Table
    actions: np.ndarray
    is_supported: np.ndarray
    offers: Offers | None
    strays: Counter[str]


@dataclass(frozen=True, eq=False)
class _EpisodeRule(Rule):
    """A `SequentialLearner`, as a rule."""

    learner: Any

    def predict(self, cases: Cases) -> np.ndarray:
        return np.asarray(self.learner.predict(cases.frame))

    def predict_proba(self, cases: Cases, action: Any) -> np.ndarray:
        return np.asarray(self.learner.predict_proba(cases.frame))


@dataclass(frozen=True)
class Decider:
    """Applies a `policy` to the table at `path`. `allowed` is the prefix that --allowed gave."""

    policy: Policy
    path: Path
    reading: ReadOptions
    allowed: str | None

    @classmethod
    def load(cls, file: Path, path: Path, reading: ReadOptions, allowed: str | None) -> "Decider":
        """With the policy that a `file` holds."""
        saved = storage.read(file)
        if isinstance(saved, SavedLearner):
            policy = saved.policy
        else:
            learner = saved.restore()
            policy = Policy(
                contexts=learner.contexts_,
                rule=_EpisodeRule(learner),
                coverage=None,
                actions=learner.actions_,
                safe=None,
                costs=Costs.check(None, None, learner.actions_),
            )
        if allowed is not None and not isinstance(policy.rule, DiscreteRule):
            raise ValueError("--allowed needs a rule for single decisions among a few actions.")
        if policy.reads_costs and not policy.cost_columns:
            raise ValueError(
                "This rule weighs each row's own costs, but was learned in Python, and knows no "
                "columns for them. Call its predict(X, cost=), or learn it with cme learn."
            )
        return cls(policy, path, reading, allowed)

    def blocks(self, *, with_offers: bool) -> Iterator[Decided]:
        """Every row of the table, decided."""
        request = Request([column_title(name) for name in self.policy.contexts.kinds])
        done = 0
        for block in read_blocks(self.path, request, self.reading):
            if not done:
                policy = self._for_columns(block.table.column_names)
                readers = self._readers(policy)
            FILE_ROWS.set(range(done, done := done + len(block.table)))
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # they are counted
                decided = self._decide(policy, block, readers, with_offers=with_offers)
            yield decided
        if not done:
            raise ValueError(f"{self.path.name!r} has no rows of data.")

    def _for_columns(self, names: list[str]) -> Policy:
        """The policy, as it reads a table with these columns."""
        policy, present = self.policy, {fold(name) for name in names}
        if policy.coverage:
            needed = {fold(column_title(name)) for name in policy.coverage.contexts.kinds}
            policy = policy if needed <= present else replace(policy, coverage=None)
        if self.allowed is not None:
            found = allowed_columns(self.allowed, names, policy.actions)
            policy = replace(policy, allowed_columns=found)
        if not policy.reads_costs:
            policy = replace(policy, cost_columns={})
        roles = {"--allowed": policy.allowed_columns, "--cost": policy.cost_columns}
        for flag, columns in roles.items():
            if lacking := [name for name in columns.values() if fold(name) not in present]:
                raise ValueError(
                    f"The rule was learned with {flag}, so the table needs its column "
                    f"{lacking[0]!r}."
                )
        return policy

    def _readers(self, policy: Policy) -> dict[str, ColumnReader]:
        readers = {}
        for holds, columns in (NUMBERS, policy.cost_columns), (BOOLEANS, policy.allowed_columns):
            for name in columns.values():
                readers[name] = ColumnReader("number", Notation(holds=holds), self.reading)
        contexts = _widest(policy)
        for name, kind in contexts.kinds.items():
            readers[column_title(name)] = ColumnReader(kind, contexts.notations[name], self.reading)
        return readers

    def _decide(
        self,
        policy: Policy,
        block: TablePart,
        readers: dict[str, ColumnReader],
        *,
        with_offers: bool,
    ) -> Decided:
        contexts, read = _widest(policy), read_columns(block, readers, self.reading)
        names = list(contexts.kinds)
        frame: pd.DataFrame = read[list(map(column_title, names))].set_axis(names, axis=1)
        cases = policy.cases(
            frame,
            allowed=named_by_action(read, policy.allowed_columns),
            cost=named_by_action(read, policy.cost_columns),
        )
        is_supported = policy.supported(frame, cases)
        strays = contexts.strays(contexts.read(frame[~is_supported]))
        return Decided(
            table=block.table,
            actions=policy.rule.predict(cases),
            is_supported=is_supported,
            offers=policy.offers(cases) if with_offers else None,
            strays=Counter({str(name): int(rows.sum()) for name, rows in strays.items()}),
        )


def _widest(policy: Policy) -> ContextColumns:
    """The columns that are read: the rule's, and any more that tell where the log supports it."""
    return policy.coverage.contexts if policy.coverage else policy.contexts
