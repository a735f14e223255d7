"""Actions that are single items of a catalogue, seen through the items' features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.actions.base import ActionSpace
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
SINGLETON_SHARE = 0.01  # of the rows: if more show an item once only, unseen items are allowed
BLOCK_NUMBERS = 4_000_000  # rows × items that are summed at once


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
        """The space of the logged items, (n, 1).

        If many are shown once only, all count as shown.
        """
        if item_features is None:
            problem = ", with a row of features for each item, indexed by its id."
            raise InputError("Actions that are items need ", Argument("item_features"), problem)
        space = super().fit(slates, item_features)
        once = np.sum(space.counts(slates) == 1)
        return replace(space, shown=space.shown | (once > SINGLETON_SHARE * len(slates)))

    def encode(self, actions: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        return super().encode(actions[..., None], rows)

    def beyond(self, actions: np.ndarray) -> np.ndarray:
        return super().beyond(actions[..., None])

    def is_portable(self, policy: PolicyLike) -> bool:
        return ActionSpace.is_portable(self, policy)  # a list of one item is not one for all

    def from_values(self, values: ColumnLike, n_rows: int) -> Vectors:
        """The target of one item, an item a row, or probabilities by item."""
        if np.ndim(values) == 0 and not isinstance(values, Mapping):
            values = np.full(n_rows, values)
        if not isinstance(values, Mapping) and np.shape(values)[1:] in ((), (1,)):
            columns.check_aligned(n_rows, policy=values)
            return self.from_draws(ActionDraws(np.asarray(values).reshape(-1, 1)))
        if isinstance(values, Mapping | pd.DataFrame):
            self.positions(np.array(list(values), dtype=object)[None])  # refuses an unknown item
        as_labels = Discrete(levels=self.ids, counts=np.empty(0), role="item")
        choices = as_labels.from_values(values, n_rows)
        places, probabilities = _draws(choices.probabilities)
        return self.from_draws(ActionDraws(self.ids[choices.cells[places]], probabilities))


def _draws(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Up to `DRAWS` columns for each row of (n, items) probabilities, with their probabilities.

    If no row has more possible items than that, all are listed. Otherwise they are a systematic
    sample of equal weights (None), whose noise then shows in the standard error.
    """
    blocks = row_slices(len(probabilities), max(BLOCK_NUMBERS // probabilities.shape[1], 1))
    most = max(np.count_nonzero(probabilities[rows], axis=1).max() for rows in blocks)
    if most <= DRAWS:
        places = np.vstack([np.argsort(-probabilities[rows])[:, :most].copy() for rows in blocks])
        kept = np.take_along_axis(probabilities, places, axis=1)
        return np.where(kept > 0, places, places[:, :1]), kept
    offsets = np.random.default_rng(0).random((len(probabilities), 1))
    points = (offsets + np.arange(DRAWS)) / DRAWS  # evenly spaced on each row's CDF
    pairs = zip(probabilities, points, strict=True)
    return np.array([row[:-1].cumsum().searchsorted(at) for row, at in pairs]), None
