"""The interface that every learned rule has.

A rule is plain numbers. It holds no logged row, and so can be stored.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.data.columns import ColumnLike

HELD_SCORES = 2_000_000  # rows × actions that are scored at once


@dataclass(frozen=True, eq=False)
class Cases:
    """n rows to decide for.

    Attributes:
        frame: Their contexts as given, and `x` the same encoded.
        items: (n, n_items, m), where each row has its own candidates.
        allowed: (n, K): the discrete actions that are open to each row, unless all are.
        costs: (n, K): what each discrete action costs, if that differs by row.
    """

    frame: pd.DataFrame
    x: np.ndarray
    items: np.ndarray | None = None
    allowed: np.ndarray | None = None
    costs: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray | slice) -> Cases:
        arrays = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, frame=self.frame.iloc[rows], **arrays)


class Rule(ABC):
    """A learned policy: an action for each row, and the probabilities of its stochastic form."""

    @abstractmethod
    def predict(self, cases: Cases) -> np.ndarray: ...

    @abstractmethod
    def predict_proba(self, cases: Cases, action: ColumnLike) -> np.ndarray: ...

    def unsupported(self, cases: Cases) -> np.ndarray:
        """The rows whose action the log never took for rows like them, as far as the rule knows."""
        return np.zeros(len(cases.x), dtype=bool)
