"""Whether the log supports a tree's action for a row, where the tree's own columns cannot say.

A tree may call everyone in a town, though the log called no one over 60. It needs only the town to
decide, but `supported` needs the age too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.data.table import TableLike
from cme.errors import InputError
from cme.learning.rules.barred import Region
from cme.learning.rules.base import Cases
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.discrete import TreeRule
from cme.learning.rules.tree import questions
from cme.storage import storable

DOUBTFUL_SHARE = 0.01  # of rows that look alike: if more lack support, none of them is vouched for


@storable("coverage")
@dataclass(frozen=True, eq=False)
class Coverage:
    """The same tree, with its barred regions drawn on all the columns that decide them."""

    contexts: ContextColumns
    rule: TreeRule

    def supported(self, X: TableLike, allowed: np.ndarray | None) -> np.ndarray | None:
        """Whether each row is supported; or None, if these columns cannot be read from X."""
        try:
            frame = self.contexts.frame(X)
        except InputError:
            return None
        cases = Cases(frame, self.contexts.encode(frame), allowed=allowed)
        return ~(self.contexts.outside(frame) | self.rule.unsupported(cases))


def narrowed(
    contexts: ContextColumns, rule: TreeRule, cases: Cases
) -> tuple[ContextColumns, TreeRule, Coverage | None]:
    """A tree that reads only the columns that it asks about, and its coverage if that needs more.

    `contexts` and `rule` are on all the log's columns, and `cases` are logged rows.
    """
    asked = {question.column for question in questions(rule.root)}
    chosen = rule.choose(cases)
    unsupported = rule.unsupported(cases)
    regions = {
        action: _along_columns(rule.barred[action], cases.x[chosen == action])
        for action in np.unique(chosen[unsupported]).tolist()
    }

    asked_columns = contexts.only(asked)
    x = asked_columns.encode(cases.frame[list(asked_columns.kinds)])
    coarse_regions = {}
    for action in regions:
        region = Region.fit(x[chosen == action], unsupported[chosen == action])
        verdicts = (region.tree.values > DOUBTFUL_SHARE).astype(np.float32)
        coarse_regions[action] = replace(region, tree=replace(region.tree, values=verdicts))
    narrow = replace(rule, barred=coarse_regions)
    if np.array_equal(narrow.unsupported(replace(cases, x=x)), unsupported):
        return asked_columns, narrow, None

    reads = contexts.encoder.reads
    needed = asked.union(*(reads[j] for region in regions.values() for j in region.features))
    kept = np.flatnonzero([columns <= needed for columns in reads])
    barred = {action: region.on(kept) for action, region in regions.items()}
    return asked_columns, narrow, Coverage(contexts.only(needed), replace(rule, barred=barred))


def _along_columns(region: Region, x: np.ndarray) -> Region:
    """The region without its direction, which reads every column, if that is the same on `x`."""
    inside = region.contains(x)
    plain = Region.fit(x, inside)
    return plain if np.array_equal(plain.contains(x), inside) else region
