"""Where pooling over the steps would hide what the log lacks.

Every row serves every step. That is sound if the log could have shown a difference between the
steps, and a guess if some kind of state lacks an action at some steps, or is never followed so far.
Both are sought with trees on the state and the step.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cme.data.timeline import STILL_GOING
from cme.designs.sequential.steps import Steps
from cme.errors import Argument, Message
from cme.findings import Finding
from cme.nuisance.regions import EXPECTED, TRAINING_ROWS, Regions

WINDOWS = 6  # runs of steps with a tree each; one tree would miss a kind of state at a single step
SELDOM = 0.05  # of the usual chance of an action, or of being followed: less is almost never


@dataclass(frozen=True, eq=False)
class StepHoles:
    """Where the log lacks, at some steps, a discrete action that it shows at others.

    Attributes:
        columns: Those of the state that are read.
        edges: Window w holds the steps from `edges[w]` up to `edges[w + 1]`.
        trees: For each window, a tree of the actions on the state and the step.
        missed: For each tree, (nodes, K): the actions that a leaf lacks.
    """

    columns: np.ndarray
    edges: np.ndarray
    trees: list[Regions]
    missed: list[np.ndarray]

    @classmethod
    def fit(cls, steps: Steps, pooled: Regions, *, order: np.ndarray, horizon: int) -> StepHoles:
        """From the rows in a random `order`. A leaf lacks an action if it has almost none of the
        rows that the `pooled` tree, of all steps, would have it show."""
        n_steps = min(horizon, int(steps.step.max()) + 1)
        edges = np.unique(np.arange(WINDOWS + 1) * n_steps // WINDOWS)
        trees, missed = [], []
        for first, end in pairwise(edges):
            rows = order[(steps.step[order] >= first) & (steps.step[order] < end)]
            x, action = _with_step(steps, rows, pooled.columns), steps.cell[rows]
            some = slice(TRAINING_ROWS // WINDOWS)
            tree = Regions.fit(
                x[some],
                action[some],
                len(steps.cells),
                columns=np.arange(x.shape[1]),
            )
            leaves = tree.leaves(x)
            counts, expected = np.zeros((2, *tree.counts.shape))
            np.add.at(counts, (leaves, action), 1)
            np.add.at(expected, leaves, pooled.shares(steps.x[rows]))
            trees.append(tree)
            missed.append((expected >= EXPECTED) & (counts <= SELDOM * expected))
        return cls(pooled.columns, edges, trees=trees, missed=missed)

    def at(self, steps: Steps) -> np.ndarray:
        """(n, K): the actions that the log lacks at each row's state and step."""
        found = np.zeros((len(steps), len(steps.cells)), bool)
        for (first, end), tree, missed in zip(
            pairwise(self.edges), self.trees, self.missed, strict=True
        ):
            if missed.any():
                rows = np.flatnonzero((steps.step >= first) & (steps.step < end))
                found[rows] = missed[tree.leaves(_with_step(steps, rows, self.columns))]
        return found


def thin_follow_up(
    steps: Steps, columns: np.ndarray, *, horizon: int, discount: float, rng: np.random.Generator
) -> list[Finding]:
    """A finding, if many episodes are of a kind that is almost never followed to the horizon.

    An episode's chance Gₜ of being seen after step t is Kaplan–Meier's, within the regions that it
    passes through. It is lost at the first t at which Gₜ falls below `SELDOM` of the whole log's,
    and there it stands for 1 / Gₜ₋₁ episodes.
    """
    is_cut = steps.cut & (steps.step < horizon - 1)
    if is_cut.sum() < EXPECTED:
        return []
    at_risk = steps.sample(len(steps), rng)
    at_risk = at_risk[~steps.terminal[at_risk] & np.isin(steps.step[at_risk], steps.step[is_cut])]
    # Cut rows may be rare, so they get up to half the places among those that grow the tree.
    is_early_cut = is_cut[at_risk] & (np.cumsum(is_cut[at_risk]) <= TRAINING_ROWS // 2)
    at_risk = at_risk[np.argsort(~is_early_cut, kind="stable")]
    x, step, is_cut = _with_step(steps, at_risk, columns), steps.step[at_risk], is_cut[at_risk]
    leaves = Regions.fit(x, 1 * is_cut, 2, columns=np.arange(x.shape[1])).leaves(x)

    # Each row's chance of being followed for one more step, over that of all rows at its step.
    n_at_step = np.bincount(step)
    usual = 1 - np.bincount(step, is_cut) / np.maximum(n_at_step, 1)
    _, stratum, sizes = np.unique(leaves * horizon + step, return_inverse=True, return_counts=True)
    own = 1 - (np.bincount(stratum, is_cut) / sizes)[stratum]
    is_measured = (sizes[stratum] >= EXPECTED) & (usual[step] > 0)
    ratio = np.ones(len(steps))
    ratio[at_risk[is_measured]] = own[is_measured] / usual[step[is_measured]]

    rows = np.flatnonzero(steps.step == 0)
    weight = steps.weight[rows] / steps.weight[rows].sum()
    relative_chance = np.ones(len(rows))
    lost, n_lost = np.zeros(len(usual)), 0
    for t in range(len(usual)):
        relative_chance = relative_chance * ratio[rows]
        is_lost = relative_chance < SELDOM
        lost[t] = weight[is_lost].sum()
        n_lost += int(is_lost.sum())
        goes_on = steps.linked[rows] & ~is_lost
        weight = weight[goes_on] / (ratio[rows[goes_on]] * usual[t])
        rows, relative_chance = steps.following[rows[goes_on]], relative_chance[goes_on]
    discounted = np.cumsum(lost * discount ** np.arange(1, len(lost) + 1))
    if discounted[-1] < STILL_GOING or n_lost < EXPECTED:
        return []
    longest = int(np.argmax(discounted >= STILL_GOING)) + 1
    problem = Message(
        f"{min(lost.sum(), 1):.0%} of the episodes are of a kind that is almost never followed for "
        f"{horizon:,} steps, such as the last to enter. Their later steps are extrapolated. Set ",
        Argument("horizon"),
        f" to {longest} or less.",
    )
    return [Finding("not_followed", problem)]


def _with_step(steps: Steps, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For some rows, the state's part of these `columns` of [state, dose], and then the step."""
    state = steps.x[np.ix_(rows, columns[columns < steps.x.shape[1]])]
    return np.column_stack([state, steps.step[rows].astype(state.dtype)])
