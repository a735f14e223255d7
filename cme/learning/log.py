"""A user's log as the learner reads it: checked, and in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.actions import Slate
from cme.data.columns import to_pandas
from cme.data.given import Given
from cme.data.log import Log
from cme.data.table import TableLike, is_dask
from cme.estimation.encoding import Encoded, check_log
from cme.learning.goal import own_items
from cme.learning.rules.costs import Costs

GATHERED_ROWS, GATHERED_NUMBERS = 500_000, 25_000_000
"""Read into memory from a Dask table: enough to fill the pool and then measure the gain."""


def _gathered(logs: list[Encoded]) -> tuple[list[Encoded], np.ndarray]:
    """The log in memory, or a random part of a long Dask table; and the positions of its rows."""
    whole = logs[0].log
    if whole.table.in_memory:
        return logs, np.arange(whole.n_rows)
    most = min(GATHERED_ROWS, GATHERED_NUMBERS // max(len(whole.encoder.labels), 1))
    rows = np.flatnonzero(whole.uniforms < most / whole.n_rows)
    part, found = whole.part(rows), []
    for log, space in logs:
        if isinstance(space, Slate) and (items := own_items(space)) is not None:
            space = replace(space, items=items[rows])
        found.append(Encoded(replace(part, action=log.action[rows]), space))
    return found, rows


@dataclass(frozen=True, eq=False)
class DecisionLog:
    """The rows that a rule is learned from, or judged on.

    Attributes:
        whole: The user's log, and `given` its arguments.
        encodings: Its rows in memory, under each encoding of its actions.
        rows: Their positions in the whole. Of a long Dask table they are a random part.
    """

    whole: Log
    given: Given
    encodings: list[Encoded]
    rows: np.ndarray

    @classmethod
    def check(
        cls,
        X: TableLike,
        given: Given,
        *,
        item_features: TableLike,
        action_type: str,
        slate_kernel: str,
        seed: int,
    ) -> DecisionLog:
        if is_dask(given.action) and item_features is not None:  # their costs are looked up
            table, given = given.beside(X)
            X = None if X is None else table.raw
        logs = check_log(
            X,
            given,
            seed=seed,
            action_type=action_type,
            item_features=item_features,
            slate_kernel=slate_kernel,
        )
        encodings, rows = _gathered(logs)
        return cls(logs[0].log, given, encodings, rows)

    @property
    def positions(self) -> np.ndarray:
        """Each row's position in the user's tables. With counts, people share their cell's."""
        people = self.whole.people
        return people.rows[self.rows] if people else self.rows

    def cost_table(self, costs: Costs, given: TableLike) -> np.ndarray:
        """The rows' costs as `Costs.table` gives them, from any table of the user's own."""
        self.whole.check_index(cost=given)
        people = self.whole.people
        table = costs.table(given, people.n_cells if people else self.whole.n_rows)
        return table[self.positions] if costs.by_row else costs.table(None, len(self.rows))

    def items(self, costs: Costs) -> np.ndarray | None:
        """Each row's item, if the actions are items that have costs."""
        if not (isinstance(self.encodings[0].space, Slate) and costs.any):
            return None
        return np.asarray(to_pandas(self.whole.aligned(self.given.action, "action")))[self.rows]
