"""Actions that are single items of a catalogue, seen through the items' features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.actions.discrete import Discrete
from cme.actions.slate import Slate
from cme.actions.targets import Rows, Vectors
from cme.compute.blocks import row_slices
from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.table import TableLike
from cme.errors import Argument, InputError
from cme.policies import ActionDraws, PolicyLike

DRAWS = 16  # items a row that stand for a stochastic policy; each costs a pass over the log
THIN = 0.01  # if this share of the rows shows an item once only, an item not shown is no surprise
HELD_CHANCES = 4_000_000  # rows × items that are summed at once


@dataclass(frozen=True, eq=False)
class Catalogue(Slate):
    """Slates of one item. Items share what the log says of their features, so there can be more of
    them than rows."""

    kind = "item"

    @staticmethod
    def slates(action: ColumnLike) -> np.ndarray:
        """The logged items, as (n, 1) ids."""
        codes, levels = columns.labels(action, "action")
        return levels[codes, None]

    @classmethod
    def fit(cls, slates: np.ndarray, item_features: TableLike) -> Slate:
        if item_features is None:
            problem = ", with a row of features for each item, indexed by its id."
            raise InputError("Actions that are items need ", Argument("item_features"), problem)
        space = super().fit(slates, item_features)
        once = np.sum(space.counts(slates) == 1)
        return replace(space, shown=space.shown | (once > THIN * len(slates)))

    def encode(self, actions: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        return super().encode(actions[..., None], rows)

    def beyond(self, actions: np.ndarray) -> np.ndarray:
        return super().beyond(actions[..., None])

    def is_portable(self, policy: PolicyLike) -> bool:
        return np.ndim(policy) == 0 or super(Slate, self).is_portable(policy)

    def from_values(self, values: ColumnLike, n_rows: int) -> Vectors:
        if np.ndim(values) == 0 and not isinstance(values, Mapping):
            values = np.full(n_rows, values)
        if not isinstance(values, Mapping) and np.shape(values)[1:] in ((), (1,)):
            columns.check_aligned(n_rows, policy=values)
            return self.from_draws(ActionDraws(np.asarray(values).reshape(-1, 1)))
        if isinstance(values, Mapping | pd.DataFrame):
            self.positions(np.array(list(values), dtype=object)[None])
        choices = Discrete(self.ids, np.empty(0), "item").from_values(values, n_rows)
        places, chances = _draws(choices.probabilities)
        return self.from_draws(ActionDraws(self.ids[choices.cells[places]], chances))


def _draws(chances: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Up to `DRAWS` columns a row: all the possible ones with their chances, or else a systematic
    sample, whose noise then shows in the scores' spread."""
    blocks = row_slices(len(chances), max(HELD_CHANCES // chances.shape[1], 1))
    most = max(np.count_nonzero(chances[rows], axis=1).max() for rows in blocks)
    if most <= DRAWS:
        places = np.vstack([np.argsort(-chances[rows])[:, :most].copy() for rows in blocks])
        kept = np.take_along_axis(chances, places, axis=1)
        return np.where(kept > 0, places, places[:, :1]), kept
    points = (np.random.default_rng(0).random((len(chances), 1)) + np.arange(DRAWS)) / DRAWS
    pairs = zip(chances, points, strict=True)
    return np.array([row[:-1].cumsum().searchsorted(at) for row, at in pairs]), None
