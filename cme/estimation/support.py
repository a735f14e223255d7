"""Where the log has no examples.

Two cross-fitted models of the logger, a linear one and a forest, rank each (context, action) by
how plausible it is. Their probabilities are never used, only that ranking: a region counts as
unsupported if it ranks below all but a few of the rows that were really logged. Rankings
blur a sharp edge, so a tree for each action also looks for boxes in which it was never taken.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

from cme.actions import ActionSpace
from cme.actions.targets import Target
from cme.estimation.holes import Holes
from cme.estimation.ridge import groups_of
from cme.inputs.log import Log

FEW_ROWS = 3
TRAINING_ROWS = 3_000


class _Rankers:
    """Regressions of `labels` on `x`, each fitted on one half of the rows for use on the other."""

    def __init__(self, x: np.ndarray, labels: np.ndarray, halves: np.ndarray, seed: int) -> None:
        self.models = []
        size = min(TRAINING_ROWS, max(500, 100_000 // labels.shape[1]))
        for half in (0, 1):
            rows = np.flatnonzero(halves != half)[:size]
            rows = rows if len(rows) else np.arange(len(x))
            forest = RandomForestRegressor(
                8, max_depth=8, min_samples_leaf=10, max_features=0.5, random_state=seed
            )
            y = labels[rows] if labels.shape[1] > 1 else labels[rows, 0]
            self.models.append((Ridge(1.0).fit(x[rows], y), forest.fit(x[rows], y)))
        self.width = labels.shape[1]

    def __call__(self, x: np.ndarray, halves: np.ndarray) -> np.ndarray:
        """(2, n, width): each ranker's expected labels."""
        expected = np.empty((2, len(x), self.width), np.float32)
        for half, rows in groups_of(halves):
            for index, model in enumerate(self.models[half]):
                expected[index, rows] = model.predict(x[rows]).reshape(len(rows), -1)
        expected[1] += 1e-3 * expected[0]  # breaks the forest's ties
        return expected


def _floor(scores: np.ndarray, counts: np.ndarray) -> float:
    """The score at which the logged rows, counted from the lowest, reach `FEW_ROWS`."""
    order = np.argsort(scores)
    reached = np.searchsorted(np.cumsum(counts[order]), FEW_ROWS - 1e-9)
    return float(scores[order[reached]]) if reached < len(order) else np.inf


class Support:
    """Fitted on the first `size` rows of the log's sample."""

    def __init__(
        self, log: Log, space: ActionSpace, x: np.ndarray, folds: np.ndarray, seed: int
    ) -> None:
        self.size = min(len(x), 4_000_000 // space.n_cells)
        self.rows, self.space, self.seed = log.sample[: self.size], space, seed
        self.x, self.action, self.owners = x[: self.size], log.action[self.rows], log.encoder.owners
        labels, halves = space.indicators(self.action), folds[self.rows] % 2
        self.rankers = _Rankers(self.x, labels, halves, seed)
        self.expected = self.rankers(self.x, halves)
        self.logged = self.scores(self.expected, self.action[:, None])[:, :, 0]
        errors = np.mean((self.expected - labels) ** 2, axis=(1, 2))
        self._holes: dict[int, Holes] = {}
        self.determined = bool(errors.min() < 0.1 * labels.var(axis=0).mean())

    def scores(self, expected: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.stack([self.space.plausibility(each, actions) for each in expected])

    def expect(self, x: np.ndarray) -> np.ndarray:
        """The rankers' expected actions on new rows."""
        return self.rankers(x, np.zeros(len(x), dtype=int))

    def leading_column(self) -> Any:
        """The context column that the logger follows most, if any."""
        importance = sum(forest.feature_importances_ for _, forest in self.rankers.models)
        return self.owners[np.argmax(importance)] if self.owners and np.any(importance) else None

    def below_log(
        self, expected: np.ndarray, target: Target, mass: np.ndarray, counts: np.ndarray
    ) -> float:
        """The part of the target's (n, S) `mass` that ranks below the log.

        `counts` is how far each logged row stands for the target.
        """
        scores = self.scores(expected, target.actions)
        return max(
            float(mass[s < _floor(logged, counts)].sum())
            for logged, s in zip(self.logged, scores, strict=True)
        )

    def holes(self, cell: int) -> Holes:
        if cell not in self._holes:
            self._holes[cell] = Holes(self.x, self.space.cells(self.action) == cell, self.seed)
        return self._holes[cell]

    def in_holes(self, x: np.ndarray, target: Target, mass: np.ndarray) -> tuple[float, Any]:
        """The part of the target's mass in holes, and the column that bounds the largest."""
        if self.space.n_cells == 1:
            return 0.0, None
        main = np.flatnonzero(mass.sum(axis=0) > 0.02)[:20]
        holes = [self.holes(cell) for cell in target.cells[main].tolist()]
        shares = [
            mass[hole.contain(x), index].sum() for index, hole in zip(main, holes, strict=True)
        ]
        return float(sum(shares)), self.owners[holes[np.argmax(shares)].column] if any(
            shares
        ) else None

    def unseen(self, x: np.ndarray) -> float:
        """The share of another population's rows that rank below the log's own contexts."""
        n = min(self.size, 20_000)
        both, logged = np.vstack([self.x[:n], x]), np.arange(n + len(x)) < n
        order = np.random.default_rng(self.seed).permutation(len(both))
        both, logged, halves = both[order], logged[order], np.arange(len(both)) % 2
        scores = _Rankers(both, logged[:, None].astype(float), halves, self.seed)(both, halves)
        return max(
            float(np.mean(s[~logged] < _floor(s[logged], np.ones(n)))) for s in scores[..., 0]
        )

    def floors(self, margin: float) -> np.ndarray:
        """(2, cells): the scores below which lies the share `margin` of each cell's rows."""
        cells, floors = self.space.cells(self.action), np.full((2, self.space.n_cells), np.inf)
        for cell, rows in groups_of(cells):
            if len(rows) >= 2 * FEW_ROWS:
                floors[:, cell] = np.quantile(self.logged[:, rows], margin, axis=1)
        return floors
