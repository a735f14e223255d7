"""A learned rule for slates, or for one item of a catalogue."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from cme.actions import Slate
from cme.actions.slate import slate_array
from cme.compute.blocks import row_slices
from cme.data.columns import ColumnLike
from cme.errors import Argument, InputError
from cme.learning.rules.base import HELD_SCORES, Cases, Rule
from cme.learning.rules.basis import Basis
from cme.policies import slate_probability
from cme.storage import storable


@storable("ranking rule")
@dataclass(frozen=True, eq=False)
class RankingRule(Rule):
    """Plackett–Luce on basis(x) · parameters · item + offset; one item, if `length` is None.

    An item is its features over `item_scales`, and their Gaussian features under `item_basis`.
    `items` is None where each row brings its own. An item that may not be shown has offset −∞.
    """

    basis: Basis
    parameters: np.ndarray
    ids: np.ndarray
    items: np.ndarray | None
    item_scales: np.ndarray
    item_basis: Basis | None
    offsets: np.ndarray
    length: int | None

    @cached_property
    def _catalogue(self) -> np.ndarray:
        """The shared items as the parameters read them, (n_items, m)."""
        assert self.items is not None
        items = self.items / self.item_scales
        if self.item_basis is None:
            return items
        return np.hstack([items, self.item_basis(self.items)[:, 1 + items.shape[1] :]])

    def described(self, items: np.ndarray | None) -> np.ndarray:
        """The catalogue, (n_items, m), or each row's own `items`, (n, n_items, m), as the
        parameters read them."""
        if (self.items is None) != (items is not None):
            problem = " here if, and only if, each row has its own items."
            raise InputError("Pass ", Argument("item_features"), problem)
        if items is None:
            return self._catalogue
        shape = (len(self.ids), len(self.item_scales))
        if items.shape[1:] != shape:
            raise InputError(
                Argument("item_features"), " must have shape (n, {}, {}).".format(*shape)
            )
        return items / self.item_scales

    def scores(self, cases: Cases) -> np.ndarray:
        """Each item's score on each row, (n, n_items)."""
        tastes = self.basis.times(cases.x, self.parameters)
        return item_scores(tastes, self.described(cases.items)) + self.offsets

    def positions(self, cases: Cases) -> np.ndarray:
        """(n, length): the best items' places in `ids`."""

        def best(scores: np.ndarray) -> np.ndarray:
            if self.length is None:
                return scores.argmax(axis=1)[:, None]
            return np.argsort(-scores, kind="stable")[:, : self.length].copy()

        blocks = row_slices(len(cases.x), max(HELD_SCORES // len(self.ids), 1))
        return np.vstack([best(self.scores(cases[rows])) for rows in blocks])

    def predict(self, cases: Cases) -> np.ndarray:
        ids = self.ids[self.positions(cases)]
        return ids[:, 0] if self.length is None else ids

    def predict_proba(self, cases: Cases, action: ColumnLike) -> np.ndarray:
        """The probability of each row's given item or slate, (n,); with none, of each first
        item."""
        if action is None:
            return softmax(self.scores(cases), axis=1)
        slates = (
            np.reshape(action, (-1, 1)) if self.length is None else slate_array(action, "action")
        )
        space = Slate(length=slates.shape[1], width=0, items=None, ids=self.ids, shown=np.empty(0))
        positions = space.positions(slates)
        return slate_probability(self.scores(cases), positions)[0]

    def __str__(self) -> str:
        count = "item" if self.length is None else f"{self.length} items"
        return f"For each row, the best-scoring {count} of {len(self.ids):,}."


def item_scores(tastes: np.ndarray, items: np.ndarray) -> np.ndarray:
    """tastes · item, (n, n_items), for (n, m) tastes. Items are shared, or each row's own."""
    return tastes @ items.T if items.ndim == 2 else np.vecdot(items, tastes[:, None])
