"""What slates hold, whichever way their items' features are pooled for the model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SlateContents:
    """The items and the order of S slates for each of n rows. A log has one slate a row.

    Attributes:
        items: (n, S, length): each slot's row in the table of items. Where the rows share no such
            table, it is (n, S, 0).
        pooled: (n, 2 × features): the items' features pooled evenly, and then by position. They are
            averaged over a row's slates. Single items have no order, and no columns here.
    """

    items: np.ndarray
    pooled: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> SlateContents:
        return SlateContents(self.items[rows], self.pooled[rows])
