"""All that it takes to decide for new rows: a rule, and how it reads their columns.

Importing this module loads neither SciPy's parts nor scikit-learn, so `cme apply` starts quickly.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from cme.data.circumstances import allowed_table
from cme.data.columns import (
    ColumnLike,
    Label,
    check_aligned,
    check_index,
    index_of,
    is_dask,
    label_text,
    to_pandas,
)
from cme.data.notation import BOOLEANS, Notation
from cme.data.table import TableLike
from cme.errors import Argument, InputError
from cme.learning.rules.base import Cases, Rule
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.costs import Costs
from cme.learning.rules.coverage import Coverage
from cme.learning.rules.dialects import dialect_named
from cme.learning.rules.discrete import DiscreteRule, TreeRule, ValueRule
from cme.learning.rules.sql import as_sql
from cme.learning.rules.tree import Among, Branch, Decision, Node, cases_of, with_leaves
from cme.storage import storable


@dataclass(frozen=True, eq=False)
class Offers:
    """For n rows, the action that each would get if it were not left at the safe one.

    Attributes:
        actions: The rule's own action or, where that is the safe one, the best of the others.
        gains: What that action is expected to gain over the safe one, net of cost.
        is_taken: Whether the rule gives it.
    """

    actions: np.ndarray
    gains: np.ndarray
    is_taken: np.ndarray


def ranks(gains: np.ndarray, is_taken: np.ndarray) -> np.ndarray:
    """Each row's place, from 1, in a list of `Offers`: first those that are taken, and then the
    rest, each by falling gain. Tied rows keep their order."""
    places = np.empty(len(gains), dtype=np.int64)
    places[np.lexsort([-gains, ~is_taken])] = np.arange(1, len(gains) + 1)
    return places


@storable("policy")
@dataclass(frozen=True, eq=False)
class Policy:
    """A learned `rule`, with the `contexts` that it reads.

    Attributes:
        coverage: What `supported` needs beyond a tree's own columns, if anything.
        actions: Those that a row gets one of. None for slates, and for doses without a grid.
        safe: The position of the safe action, for a `DiscreteRule`.
        outcome: The column of y that the rule improves, if y had several.
        cost_columns: For `cme apply`: by action, the file's column with each row's cost.
        allowed_columns: Likewise, the columns that say whether each action is open.
    """

    contexts: ContextColumns
    rule: Rule
    coverage: Coverage | None
    actions: np.ndarray | None
    safe: int | None
    costs: Costs
    outcome: Label = None
    cost_columns: dict[str, str] = field(default_factory=dict)
    allowed_columns: dict[str, str] = field(default_factory=dict)

    @property
    def reads_costs(self) -> bool:
        """Whether a row's action depends on its own costs. A tree's never does."""
        return bool(self.costs.by_row) and isinstance(self.rule, ValueRule)

    def written_as(self, notations: Mapping[Label, Notation]) -> Policy:
        """The same policy, with the notations of the file that the log was read from."""
        coverage = self.coverage
        if coverage:
            coverage = replace(coverage, contexts=coverage.contexts.written_as(notations))
        return replace(self, contexts=self.contexts.written_as(notations), coverage=coverage)

    def cases(
        self,
        X: TableLike,
        *,
        item_features: TableLike = None,
        allowed: TableLike = None,
        cost: TableLike = None,
    ) -> Cases:
        """The user's tables, checked and encoded."""
        check_index(index_of(X), {"allowed": allowed, "cost": cost})
        frame = self.contexts.frame(X)
        cases = Cases(frame, self.contexts.encode(frame))
        if item_features is not None:
            from cme.actions.slate import item_table

            cases = replace(cases, items=item_table(item_features, len(frame))[0])
        if allowed is not None:
            actions = self._discrete("allowed").actions
            allowed = allowed.compute() if is_dask(allowed) else allowed
            cases = replace(cases, allowed=allowed_table(allowed, actions, len(frame)))
        if cost is not None or self.reads_costs:
            table = self.costs.table(cost, len(frame))
            actions = self._discrete("cost").actions
            cases = replace(cases, costs=self.costs.of_each(table, actions))
        return cases

    def _discrete(self, argument: str) -> DiscreteRule:
        if not isinstance(self.rule, DiscreteRule):
            problem = (
                " needs a few discrete actions, or doses learned with a cost, a limit or a tree."
            )
            raise InputError(Argument(argument), problem)
        return self.rule

    def predict_proba(self, cases: Cases, action: ColumnLike) -> np.ndarray:
        check_aligned(len(cases), action=action)
        return self.rule.predict_proba(cases, to_pandas(action))

    def supported(self, X: TableLike, cases: Cases) -> np.ndarray:
        """False where the action is a guess. X is the table that the `cases` were read from."""
        if self.coverage and (found := self.coverage.supported(X, cases.allowed)) is not None:
            return found
        return ~(self.contexts.outside(cases.frame) | self.rule.unsupported(cases))

    def offers(self, cases: Cases) -> Offers:
        """A row that can have no other action is offered the safe one. A gain that the log cannot
        show counts as 0."""
        rule = self._discrete("scores")
        chosen, gains = rule.choose(cases), rule.gains(cases)
        is_taken = chosen != self.safe
        gains[:, self.safe] = -np.inf
        best_other = np.where(np.isfinite(gains).any(axis=1), gains.argmax(axis=1), chosen)
        offered = np.where(is_taken, chosen, best_other)
        gain = gains[np.arange(len(gains)), offered]
        return Offers(rule.actions[offered], np.where(np.isfinite(gain), gain, 0.0), is_taken)

    def to_sql(self, dialect: str) -> str:
        """A tree as one expression, which keeps to any `allowed_columns`: NULL if none is open."""
        if not isinstance(self.rule, TreeRule):
            raise InputError("Only a tree can be SQL. Fit with ", Argument("policy", "tree"), ".")
        rule, notations = self.rule, self.contexts.notations
        root, actions = rule.root, rule.actions
        if self.allowed_columns:
            choices = ([leaf.action, *rule.fallbacks] for _, leaf in cases_of(root))
            root = with_leaves(root, map(self._first_open, choices))
            actions = np.append(actions.astype(object), np.array([None]))
            flags = dict.fromkeys(self.allowed_columns.values(), Notation(holds=BOOLEANS))
            notations = flags | notations
        return as_sql(root, actions, dialect_named(dialect), notations)

    def _first_open(self, choices: list[int]) -> Node:
        """The questions that give the first of some actions that is open. If none is, the leaf
        is one past the last action."""
        assert self.actions is not None
        if not choices:
            return Decision(len(self.actions))
        first, *others = dict.fromkeys(choices)
        column = self.allowed_columns[label_text(self.actions[first])]
        is_open = Among(column, levels=(True,), or_missing=False)
        return Branch(is_open, then=Decision(first), otherwise=self._first_open(others))
