"""One ridge system for all actions: coefficients are a shared part plus a part for each cell."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.crossfit import OWN, SHARED
from cme.compute.ridge import Ridge


@dataclass(frozen=True, eq=False)
class Pooled:
    """The own parts are eliminated, which leaves a Schur complement for the shared one.

    That is exact at any penalties, as backfitting is not, and a recursion through twenty steps
    compounds what one solve leaves over.
    """

    own: Ridge
    shared: Ridge
    pull: np.ndarray  # (C, r, r): how far each cell's coefficients follow the shared part

    @classmethod
    def factor(cls, gram: np.ndarray, penalties: np.ndarray) -> Pooled:
        """`gram` is (C, r, r). `penalties` is (2, r): the shared part's, and each cell's own."""
        own = Ridge.factor(gram, penalties[OWN])
        pull = own.solve(np.broadcast_to(np.diag(penalties[OWN]), gram.shape))
        schur = np.diag(len(gram) * penalties[OWN]) - penalties[OWN][:, None] * pull.sum(axis=0)
        return cls(own, Ridge.factor(schur, penalties[SHARED]), pull)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Each cell's coefficients, shaped like `right`, which is (C, r) or (C, r, m)."""
        stacked = right.reshape(*right.shape[:2], -1)
        shared = self.shared.solve(np.sum(self.pull.swapaxes(1, 2) @ stacked, axis=0))
        return self.own.solve(right) + (self.pull @ shared).reshape(right.shape)

    def covariance(self) -> np.ndarray:
        """(C, r, r): that of each cell's coefficients, for noise of variance 1."""
        own = self.own.solve(np.broadcast_to(np.eye(self.pull.shape[1]), self.pull.shape))
        return own + np.stack([pull @ self.shared.solve(pull.T) for pull in self.pull])
