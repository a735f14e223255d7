"""A dose as a choice among a few round amounts, which gives it costs, limits and trees.

Only the choice is discrete. The outcome model stays smooth in the dose, so each amount's value is
learned from all the doses near it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.actions import Continuous
from cme.compute.blocks import row_slices
from cme.data.disclosure import common_range
from cme.learning.discrete.evidence import Evidence, units_of
from cme.learning.gradients.objective import Objective
from cme.learning.personal.outcomes import BLOCK_ROWS
from cme.learning.rules.barred import Region, barred_table
from cme.learning.rules.basis import Basis
from cme.nuisance.question import Question
from cme.nuisance.weights import weigh

GRID_SIZE = 13
TAIL = 0.005  # the share of the logged doses that lies beyond each end of the grid
LEEWAY = 0.3  # of a step: how far an amount may move, to be round


def dose_grid(space: Continuous, vectors: np.ndarray) -> np.ndarray:
    """Up to `GRID_SIZE` round amounts, about evenly spaced over the logged (n, 1) `vectors`.

    An end that many rows share, such as no discount, is kept as it is.
    """
    logged = space.decode(vectors)[:, 0]
    least, greatest = common_range(logged, space.low[0], space.high[0])
    ends = np.clip(np.quantile(logged, [TAIL, 1 - TAIL]), least, greatest)
    first, last = space.encode(ends[:, None]).ravel().tolist()
    centres, step = np.linspace(first, last, GRID_SIZE, retstep=True)
    lows, highs = (
        np.clip(space.decode(centres[:, None] + side * step)[:, 0], least, greatest).tolist()
        for side in (-LEEWAY, LEEWAY)
    )
    grid = [_roundest(low, high) for low, high in zip(lows, highs, strict=True)]
    for place, end in (0, space.low[0]), (-1, space.high[0]):
        if np.isclose(ends[place], end):
            grid[place] = end
    return np.unique(grid)


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to `high`."""
    first = -int(np.ceil(np.log10(max(abs(low), abs(high)) or 1.0)))
    candidates = (round((low + high) / 2, places) + 0.0 for places in range(first, first + 17))
    return next((number for number in candidates if low <= number <= high), high)


def dose_regions(objective: Objective, grid: np.ndarray) -> dict[int, Region]:
    """Where each amount is barred, since the log has almost no dose within half a step of it, or
    it lies in a hole. The amount nearest to a row's usual dose never is."""
    support = objective.support
    vectors = support.space.encode(grid[None])
    half_step = np.ptp(vectors) / (2 * GRID_SIZE)
    vectors = np.broadcast_to(vectors, (support.size, *vectors.shape[1:]))
    sides = [objective.is_unsupported(slice(None), vectors + h) for h in (-half_step, half_step)]
    holes = support.dose_holes
    barred = np.all(sides, axis=0) | holes.lack(vectors, holes.inside)
    nearest = support.scores(support.expected, vectors)[1].argmax(axis=1)
    barred[np.arange(len(barred)), nearest] = False
    direction = Basis.linear().regress(support.x, support.action)[1:, 0].copy()
    return {
        int(place): Region.fit(support.x, barred[:, place], direction, support.seed)
        for place in np.flatnonzero(barred.any(axis=0))
    }


def dose_evidence(
    objective: Objective,
    grid: np.ndarray,
    rows: np.ndarray,
    x: np.ndarray,
    regions: dict[int, Region],
) -> Evidence:
    """The evidence on each amount, for these `rows` of the log, whose contexts are `x`."""
    nuisances = objective.nuisances
    log, space, outcome = nuisances.log, nuisances.space, nuisances.outcome
    folds, weights = nuisances.data.folds.codes[rows], log.weights[rows]

    def table_by(model: Objective) -> np.ndarray:
        table = np.empty((len(x), len(grid)))
        for block in row_slices(len(x), BLOCK_ROWS):
            for place, vector in enumerate(space.encode(grid[None])[0]):
                vectors = np.tile(vector, (len(x[block]), 1))
                table[block, place] = model.predicted(x[block], vectors, folds[block])
        table = outcome.centre + outcome.scale * objective.sign * table
        shared = table.mean(axis=1, keepdims=True)
        return table - shared + np.average(shared[:, 0], weights=weights)

    values = table_by(objective)
    plain = replace(objective, gamma=np.zeros_like(objective.gamma), covariance=None)
    held_out = table_by(plain)

    targets = (space.from_values(dose, log.n_rows) for dose in grid)
    questions = [Question.for_target(nuisances, log, target) for target in targets]
    balancing = np.column_stack([each.weights[rows] for each in weigh(nuisances, questions)])
    corrections = balancing * (outcome.residuals[rows] / np.where(weights, weights, 1))[:, None]
    return Evidence(
        x=x,
        units=units_of(log, rows),
        weights=weights,
        regions=regions,
        barred=barred_table(regions, x, len(grid)),
        scores=held_out + corrections,
        values=values,
        held_out=held_out,
        z=np.inf,
    )
