"""Where the log has no examples of an action: a failure of overlap, or positivity.

There are two kinds. A *tail* is where the action grows ever rarer: `Rankers` rank each context and
action by how plausible it is, and a region is unsupported if it ranks below all but a few of the
rows that were really logged. A *hole* has a sharp edge, which a ranking would blur: see `Holes`
and `DoseHoles`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cme.actions import ActionSpace, Discrete
from cme.actions.targets import Target
from cme.compute.backend import Backend
from cme.compute.blocks import groups_of, map_blocks
from cme.compute.products import Split
from cme.data.columns import Label
from cme.data.log import Log
from cme.data.units import design_effect
from cme.nuisance.holes import DoseHoles, Holes
from cme.nuisance.rankers import Rankers

STRAY_ROWS = 3  # so many logged rows may lie in a region that is still unsupported
MAX_SCORES = 4_000_000  # rows × discrete actions that are held
DETERMINED = 0.1  # of the actions' variance: a logger that leaves less is close to a fixed rule
HOLE_MASS = 0.02  # holes are sought for the actions with more of a target's mass than this
HOLE_ACTIONS = 20  # and for so many at most
COMPARED_ROWS = 20_000  # of the log, against another population


@dataclass(frozen=True, eq=False)
class Support:
    """Judges where a log has each action, from a sample of its rows.

    Attributes:
        space: Encodes the actions.
        x: (size, d): the sample's encoded contexts.
        action: Its encoded actions.
        owners: The user's column that each of the d came from.
        seed: Fixes the trees.
        rankers: Predict the action, as m columns of `space.indicators`, from the context.
        expected: (2, size, m): their held-out predictions for the sample.
        clustering: Kish's design effect, or how many rows one choice of action is worth. It is 1
            for independent rows, and a group's size if whole groups get one action.
    """

    space: ActionSpace
    x: np.ndarray
    action: np.ndarray
    owners: list[Label]
    seed: int
    rankers: Rankers
    expected: np.ndarray
    clustering: float = 1.0
    _holes: dict[int, Holes] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        space: ActionSpace,
        x: np.ndarray,
        action: np.ndarray,
        *,
        folds: np.ndarray,
        owners: list[Label],
        seed: int,
        groups: np.ndarray | None = None,
        lender: Support | None = None,
    ) -> Support:
        """From rows in random order, or as many of the first as `MAX_SCORES` allows. The odd and
        the even `folds` make the two halves that are cross-fitted.

        A `lender`, fitted to more rows of the same kind, supplies the rankers and the holes that it
        has found. The tails are still judged by these rows.
        """
        size = MAX_SCORES // space.n_cells
        x = x[:size]
        action = action[:size]
        halves = folds[:size] % 2
        labels = space.indicators(action)
        rankers = lender.rankers if lender else Rankers.fit(x, labels, halves=halves, seed=seed)
        centred = labels - labels.mean(axis=0)
        return cls(
            space=space,
            x=x,
            action=action,
            owners=owners,
            seed=seed,
            rankers=rankers,
            expected=rankers(x, halves),
            clustering=1.0 if groups is None else design_effect(centred, groups[:size]),
            _holes=dict(lender._holes) if lender else {},
        )

    @property
    def size(self) -> int:
        """The number of rows held."""
        return len(self.x)

    def expect(self, x: np.ndarray) -> np.ndarray:
        """(2, n, m): the rankers' predictions of the action on new contexts x (n, d)."""
        return self.rankers(x, np.zeros(len(x), dtype=int))

    def scores(self, expected: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(2, n, S): how plausible each ranker finds each of S `actions` a row, given what it
        `expected` there. Only their order means anything."""
        return np.stack([self.space.plausibility(each, actions) for each in expected])

    @cached_property
    def logged(self) -> np.ndarray:
        """(2, size): the scores of the logged actions."""
        return self.scores(self.expected, self.action[:, None])[:, :, 0]

    @cached_property
    def is_determined(self) -> bool:
        """Whether the context all but fixes the action."""
        labels = self.space.indicators(self.action)
        errors = np.mean((self.expected - labels) ** 2, axis=(1, 2))
        return bool(errors.min() < DETERMINED * labels.var(axis=0).mean())

    def leading_column(self) -> Label:
        """The context column that the logger follows most, if any."""
        importance = self.rankers.importances
        return self.owners[np.argmax(importance)] if self.owners and np.any(importance) else None

    def floors(self, margin: float) -> np.ndarray:
        """(2, C): for each ranker and discrete action, the score below which lies the share
        `margin` of that action's logged rows. It is infinite for an action with too few."""
        floors = np.full((2, self.space.n_cells), np.inf)
        for cell, rows in groups_of(self.space.cells(self.action)):
            if len(rows) >= 2 * STRAY_ROWS:
                floors[:, cell] = np.quantile(self.logged[:, rows], margin, axis=1)
        return floors

    def in_tail(
        self, target: Target, *, expected: np.ndarray, mass: np.ndarray, counts: np.ndarray
    ) -> float:
        """The part of a target's (n, S) `mass` that either ranker puts below the logged rows.

        `expected` holds the rankers' predictions on the target's rows. `counts` (size,) says how
        far each logged row stands for the target.
        """
        by_ranker = zip(self.logged, self.scores(expected, target.actions), strict=True)
        return max(float(mass[asked < _floor(logged, counts)].sum()) for logged, asked in by_ranker)

    def holes(self, cell: int, among: np.ndarray | None = None) -> Holes:
        """The holes of one discrete action. They are sought on first use. With the (size,) mask
        `among`, only those rows count as examples of it."""
        taken = self.space.cells(self.action) == cell
        if among is not None and not among.all():
            return Holes.fit(self.x, taken & among, seed=self.seed, clustering=self.clustering)
        if cell not in self._holes:
            self._holes[cell] = Holes.fit(
                self.x,
                taken=taken,
                seed=self.seed,
                clustering=self.clustering,
                opposite=self._holes.get(1 - cell) if self.space.n_cells == 2 else None,
            )
        return self._holes[cell]

    @cached_property
    def dose_holes(self) -> DoseHoles:
        """The holes of doses. None are sought for other actions, or for doses of many amounts."""
        if not self.space.has_dose_curve:
            return DoseHoles([], inside=np.zeros((self.size, 0), dtype=bool))
        return DoseHoles.fit(
            self.x, self.action, expected=self.expected, seed=self.seed, clustering=self.clustering
        )

    def in_holes(self, target: Target, *, x: np.ndarray, mass: np.ndarray) -> tuple[float, Label]:
        """The part of a target's (n, S) `mass` on contexts x that lies in its actions' holes, and
        the column that bounds the hole with the most. Slates have no holes."""
        if self.space.n_cells == 1:
            return self._in_dose_holes(target, x=x, mass=mass)
        main = np.flatnonzero(mass.sum(axis=0) > HOLE_MASS)[:HOLE_ACTIONS]
        holes = list(map_blocks(self.holes, target.cells[main].tolist(), Backend()))
        shares = [mass[hole.contain(x), i].sum() for i, hole in zip(main, holes, strict=True)]
        column = self.owners[holes[np.argmax(shares)].column] if any(shares) else None
        return float(sum(shares)), column

    def _in_dose_holes(
        self, target: Target, *, x: np.ndarray, mass: np.ndarray
    ) -> tuple[float, Label]:
        holes = self.dose_holes
        if not holes.each:
            return 0.0, None
        inside = holes.contain(x)
        by_row = np.sum(mass * holes.lack(target.actions, inside), axis=1)
        fullest = holes.each[np.argmax(by_row @ inside)]
        return float(by_row.sum()), self.owners[fullest.contexts.column]

    def unseen(self, x: np.ndarray) -> float:
        """The share of another population's contexts x that are unlike the log's. Rankers learn to
        tell the two apart, and these rank as less like the log than all but a few of its own."""
        n_logged = min(self.size, COMPARED_ROWS)
        order = np.random.default_rng(self.seed).permutation(n_logged + len(x))
        both = np.vstack([self.x[:n_logged], x])[order]
        is_logged = order < n_logged
        halves = np.arange(len(both)) % 2
        rankers = Rankers.fit(both, 1.0 * is_logged[:, None], halves=halves, seed=self.seed)
        return max(
            float(np.mean(scores[~is_logged] < _floor(scores[is_logged], np.ones(n_logged))))
            for scores in rankers(both, halves)[..., 0]
        )


def _floor(scores: np.ndarray, counts: np.ndarray) -> float:
    """The score at which rows, counted by `counts` from the lowest score up, reach `STRAY_ROWS`.
    It is infinite if they never do."""
    order = np.flatnonzero(counts)
    order = order[np.argsort(scores[order])]
    reached = np.searchsorted(np.cumsum(counts[order]), STRAY_ROWS - 1e-9)  # fractions round
    return float(scores[order[reached]]) if reached < len(order) else np.inf


@dataclass(frozen=True, eq=False)
class LogSupports:
    """A log's supports, each fitted on first use to its sample, whose encoded contexts are `x`.
    That of the actions may have a `lender`: see `Support.fit`."""

    log: Log
    space: ActionSpace
    x: np.ndarray
    folds: Split
    seed: int
    lender: Support | None = None

    @cached_property
    def of_actions(self) -> Support:
        """Where the log has each action."""
        action, owners = self.log.action[self.log.sample], self.log.encoder.owners
        return self._fit(self.space, x=self.x, action=action, owners=owners, lender=self.lender)

    def of_recording(self, column: int) -> Support:
        """Where the log has this column of the outcome. Being recorded takes the action's place,
        and the action joins the context."""
        sample = self.log.sample
        x = np.column_stack([self.x, self.log.action[sample]])
        is_recorded = self.log.seen[:, column][sample].astype(int)
        owners = self.log.encoder.owners or [None]
        owners = owners + ["the action"] * (x.shape[1] - len(owners))
        space = Discrete(np.arange(2), counts=np.bincount(is_recorded, minlength=2), role="y")
        return self._fit(space, x=x, action=is_recorded, owners=owners)

    def prepare(self) -> None:
        """Fits now what nearly every question about discrete actions will need."""
        if not isinstance(self.space, Discrete):
            return
        support = self.of_actions
        if self.space.n_cells == 2:
            support.holes(0)
            support.holes(1)

    def _fit(
        self,
        space: ActionSpace,
        *,
        x: np.ndarray,
        action: np.ndarray,
        owners: list[Label],
        lender: Support | None = None,
    ) -> Support:
        """The support of an `action` on the sample's rows, with the log's folds and groups."""
        log = self.log
        groups = None if log.unnamed_groups is None else log.unnamed_groups[log.sample]
        folds = self.folds.codes[log.sample]
        return Support.fit(
            space,
            x,
            action,
            folds=folds,
            owners=owners,
            seed=self.seed,
            groups=groups,
            lender=lender,
        )
