"""Where the log has no examples.

Two cross-fitted models of the logger, a linear one and a forest, rank each (context, action) by
how plausible it is. Their probabilities are never used, only that ranking: a region counts as
unsupported if it ranks below all but a few of the rows that were really logged. Rankings
blur a sharp edge, so a tree for each action also looks for boxes in which it was never taken.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from sklearn.ensemble import RandomForestRegressor

from cme.actions import ActionSpace, Discrete
from cme.actions.targets import Target
from cme.compute.backend import Backend
from cme.compute.blocks import groups_of, map_blocks
from cme.compute.products import Split
from cme.compute.ridge import Ridge
from cme.data.columns import Label
from cme.data.log import Log
from cme.data.units import by_cluster
from cme.features.screening import telling_columns
from cme.nuisance.holes import Holes

FEW_ROWS = 3 - 1e-9  # logged rows that may be strays; just under, since counts are fractions
MAX_SCORES = 4_000_000  # rows × cells that are held
TRAINING_ROWS, TRAINING_LABELS = (500, 3_000), 100_000  # a ranking settles early; rows × labels
# Few and shallow trees: the forest must only tell the thinnest regions from the rest.
FOREST = {"n_estimators": 8, "max_depth": 8, "min_samples_leaf": 10, "max_features": 0.5}
PENALTY = 1.0  # in rows: it only keeps the linear ranker solvable
TIE_BREAK = 1e-3  # of the linear ranker, added to the forest's
DETERMINED = 0.1  # of the actions' variance: a logger that leaves less is close to a fixed rule
HOLE_MASS, HOLE_CELLS = 0.02, 20  # holes are sought for actions of this much mass, and so many
COMPARED_ROWS = 20_000  # of the log, against another population


@dataclass(frozen=True)
class _Half:
    """Two regressions of labels on x. The forest reads the `searched` columns."""

    slopes: np.ndarray
    intercepts: np.ndarray
    forest: RandomForestRegressor
    searched: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, labels: np.ndarray, seed: int) -> _Half:
        centred, searched = x - (centre := x.mean(axis=0)), telling_columns(x, labels)
        slopes = Ridge.factor(centred.T @ centred, PENALTY).solve(centred.T @ labels)
        forest = RandomForestRegressor(**FOREST, random_state=seed)
        forest.fit(x[:, searched], labels if labels.shape[1] > 1 else labels[:, 0])
        return cls(slopes, labels.mean(axis=0) - centre @ slopes, forest, searched)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        narrow = np.ascontiguousarray(x[:, self.searched], np.float32)
        votes = sum(tree.predict(narrow, check_input=False) for tree in self.forest)
        linear = x @ self.slopes + self.intercepts
        return np.array([linear, np.reshape(votes, linear.shape) / len(self.forest)])


@dataclass(frozen=True)
class _Rankers:
    """Regressions of labels on x, each fitted on one half of the rows for use on the other."""

    halves: list[_Half]

    @classmethod
    def fit(cls, x: np.ndarray, labels: np.ndarray, halves: np.ndarray, seed: int) -> _Rankers:
        size = np.clip(TRAINING_LABELS // labels.shape[1], *TRAINING_ROWS)

        def fit(half: int) -> _Half:
            rows = np.flatnonzero(halves != half)[:size]
            rows = rows if len(rows) else np.arange(len(x))
            return _Half.fit(x[rows], labels[rows], seed)

        return cls(list(map_blocks(fit, (0, 1), Backend())))

    def __call__(self, x: np.ndarray, halves: np.ndarray) -> np.ndarray:
        """(2, n, labels): each ranker's expected labels."""
        expected = np.empty((2, len(x), len(self.halves[0].intercepts)), np.float32)
        for half, rows in groups_of(halves):
            expected[:, rows] = self.halves[half](x[rows])
        expected[1] += TIE_BREAK * expected[0]
        return expected

    @cached_property
    def importances(self) -> np.ndarray:
        """Of each column, to the forests."""
        width = len(self.halves[0].slopes)
        found = (np.bincount(h.searched, h.forest.feature_importances_, width) for h in self.halves)
        return np.add(*found)


def _floor(scores: np.ndarray, counts: np.ndarray) -> float:
    """The score at which the logged rows, counted from the lowest, reach `FEW_ROWS`."""
    order = np.flatnonzero(counts)
    order = order[np.argsort(scores[order])]
    reached = np.searchsorted(np.cumsum(counts[order]), FEW_ROWS)
    return float(scores[order[reached]]) if reached < len(order) else np.inf


@dataclass(frozen=True, eq=False)
class Support:
    """Fitted on the first `size` rows of a sample. `owners` names the columns of `x`, and
    `expected` holds the rankers' held-out expectations of the actions. `clustering` is how many
    rows one choice of action is worth: 1, or as many as a group has if it is treated as a whole."""

    space: ActionSpace
    x: np.ndarray
    action: np.ndarray
    owners: list[Label]
    seed: int
    rankers: _Rankers
    expected: np.ndarray
    clustering: float = 1.0
    _holes: dict[int, Holes] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        space: ActionSpace,
        x: np.ndarray,
        action: np.ndarray,
        folds: np.ndarray,
        owners: list[Label],
        seed: int,
        groups: np.ndarray | None = None,
    ) -> Support:
        x, action, halves = (a[: MAX_SCORES // space.n_cells] for a in (x, action, folds % 2))
        labels, clustering = space.indicators(action), 1.0
        rankers, centred = _Rankers.fit(x, labels, halves, seed), labels - labels.mean(axis=0)
        if groups is not None and centred.any():  # Kish's design effect
            sums = by_cluster(centred, groups[: len(x)])
            clustering = max(float(np.sum(sums**2) / np.sum(centred**2)), 1.0)
        return cls(space, x, action, owners, seed, rankers, rankers(x, halves), clustering)

    @property
    def size(self) -> int:
        return len(self.x)

    @cached_property
    def logged(self) -> np.ndarray:
        """(2, size): the scores of the logged actions."""
        return self.scores(self.expected, self.action[:, None])[:, :, 0]

    @cached_property
    def determined(self) -> bool:
        labels = self.space.indicators(self.action)
        errors = np.mean((self.expected - labels) ** 2, axis=(1, 2))
        return bool(errors.min() < DETERMINED * labels.var(axis=0).mean())

    def scores(self, expected: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.stack([self.space.plausibility(each, actions) for each in expected])

    def expect(self, x: np.ndarray) -> np.ndarray:
        """The rankers' expected actions on new rows."""
        return self.rankers(x, np.zeros(len(x), dtype=int))

    def leading_column(self) -> Label:
        """The context column that the logger follows most, if any."""
        importance = self.rankers.importances
        return self.owners[np.argmax(importance)] if self.owners and np.any(importance) else None

    def below_log(
        self, expected: np.ndarray, target: Target, mass: np.ndarray, counts: np.ndarray
    ) -> float:
        """The part of the target's (n, S) `mass` that ranks below the log.

        `counts` is how far each logged row stands for the target.
        """
        pairs = zip(self.logged, self.scores(expected, target.actions), strict=True)
        return max(float(mass[s < _floor(logged, counts)].sum()) for logged, s in pairs)

    def holes(self, cell: int) -> Holes:
        if cell not in self._holes:
            taken = self.space.cells(self.action) == cell
            opposite = self._holes.get(1 - cell) if self.space.n_cells == 2 else None
            self._holes[cell] = Holes.fit(self.x, taken, self.seed, self.clustering, opposite)
        return self._holes[cell]

    def in_holes(self, x: np.ndarray, target: Target, mass: np.ndarray) -> tuple[float, Label]:
        """The part of the target's mass in holes, and the column that bounds the largest."""
        if self.space.n_cells == 1:
            return 0.0, None
        main = np.flatnonzero(mass.sum(axis=0) > HOLE_MASS)[:HOLE_CELLS]
        holes = list(map_blocks(self.holes, target.cells[main].tolist(), Backend()))
        shares = [mass[hole.contain(x), i].sum() for i, hole in zip(main, holes, strict=True)]
        column = self.owners[holes[np.argmax(shares)].column] if any(shares) else None
        return float(sum(shares)), column

    def unseen(self, x: np.ndarray) -> float:
        """The share of another population's rows that rank below the log's own contexts."""
        n = min(self.size, COMPARED_ROWS)
        order = np.random.default_rng(self.seed).permutation(n + len(x))
        both, logged, halves = (
            np.vstack([self.x[:n], x])[order],
            order < n,
            np.arange(n + len(x)) % 2,
        )
        scores = _Rankers.fit(both, logged[:, None] * 1.0, halves, self.seed)(both, halves)[..., 0]
        return max(float(np.mean(s[~logged] < _floor(s[logged], np.ones(n)))) for s in scores)

    def floors(self, margin: float) -> np.ndarray:
        """(2, cells): the scores below which lies the share `margin` of each cell's rows."""
        cells, floors = self.space.cells(self.action), np.full((2, self.space.n_cells), np.inf)
        for cell, rows in groups_of(cells):
            if len(rows) >= 2 * FEW_ROWS:
                floors[:, cell] = np.quantile(self.logged[:, rows], margin, axis=1)
        return floors


@dataclass(frozen=True, eq=False)
class LogSupports:
    """A log's supports, each fitted on first use to its sample, which `x` holds encoded."""

    log: Log
    space: ActionSpace
    x: np.ndarray
    folds: Split
    seed: int

    @cached_property
    def of_actions(self) -> Support:
        """Where the log has each action."""
        action = self.log.action[self.log.sample]
        return self._fit(self.space, self.x, action, self.log.encoder.owners)

    def of_recording(self, column: int) -> Support:
        """Where the log has this column of the outcome. The action is among the columns read."""
        x = np.column_stack([self.x, self.log.action[self.log.sample]])
        seen, owners = (
            self.log.seen[:, column][self.log.sample].astype(int),
            self.log.encoder.owners or [None],
        )
        space = Discrete(np.arange(2), np.bincount(seen, minlength=2), "y")
        return self._fit(space, x, seen, owners + ["the action"] * (x.shape[1] - len(owners)))

    def _fit(
        self, space: ActionSpace, x: np.ndarray, action: np.ndarray, owners: list[Label]
    ) -> Support:
        sample, groups = self.log.sample, None if self.log.names_groups else self.log.groups
        fold, groups = self.folds.codes[sample], None if groups is None else groups[sample]
        return Support.fit(space, x, action, fold, owners, self.seed, groups)

    def prepare(self) -> None:
        """Fits now what nearly every question about discrete actions will need."""
        if isinstance(self.space, Discrete):
            support = self.of_actions
            for cell in range(2 if self.space.n_cells == 2 else 0):
                support.holes(cell)
