"""Which features a log gets, and how many."""

from __future__ import annotations

import numpy as np

from cme.actions import ActionSpace
from cme.data.log import Log
from cme.features.adaptive import Features
from cme.features.given import KernelFeatures
from cme.features.pilot import find_geometry
from cme.kernels import Kernel

PILOT_ROWS_A_CELL = 2_000  # for each discrete action: slopes settle by then
PILOT_ROWS = (6_000, 20_000)  # the least and the most in all
PILOT_OUTCOMES = 8  # columns of y that the pilot looks at; each costs a fit
RANK_GROWTH = 3.5  # the rank is this times √rows, the rate at which Nyström keeps the full fit's
RANKS = (150, 300)  # the range to which the next bound is clipped
PASS_PRODUCTS = 3e10  # bounds rows × rank², the work of a pass
ROWS_A_GROUP = 50  # a group's further rows say little that is new
SUMS_BYTES = 64 * 2**20  # for the Gram sums by fold and cell
MAX_WIDTH = 1_000  # features: a solve takes time as their cube


def most_features(n_folds: int, n_cells: int) -> int:
    """The most features r for which (folds, cells, r, r) Gram sums fit in `SUMS_BYTES`."""
    return int(min((SUMS_BYTES / 8 / n_folds / n_cells) ** 0.5, MAX_WIDTH))


def gaussian_rank(log: Log) -> int:
    """The number of landmarks for the Gaussian kernel on all the columns. It grows as √rows, up to
    a bound that falls for a very long log."""
    n = log.n_rows
    distinct = n if log.groups is None else min(n, ROWS_A_GROUP * (log.groups.max() + 1))
    return int(min(RANK_GROWTH * distinct**0.5, np.clip((PASS_PRODUCTS / n) ** 0.5, *RANKS)))


def choose_features(
    log: Log, space: ActionSpace, *, column: int, room: int, kernel: Kernel | None, seed: int
) -> Features | KernelFeatures:
    """At most `room` features of the user's `kernel`, or else the default ones.

    A pilot fit shapes the default to one `column` of the outcome. The other columns also count
    toward each context column's relevance.
    """
    rng = np.random.default_rng(seed)
    rank = gaussian_rank(log)
    usable = np.flatnonzero(log.seen[log.sample, column] * log.weights[log.sample])
    usable = usable[: np.clip(PILOT_ROWS_A_CELL * space.n_cells, *PILOT_ROWS)]
    rows = log.sample[usable]
    frame = log.sample_frame.iloc[usable]
    v = space.vectors(log.action[rows])
    if kernel is not None and log.encoder.columns:
        return KernelFeatures.fit(
            kernel, log.encoder, frame=frame, v=v, rank=min(rank, room), rng=rng
        )
    outcomes = np.roll(np.arange(log.y.shape[1]), -column)[:PILOT_OUTCOMES]  # `column` first
    y = log.y[rows][:, outcomes]
    y = (y - y.mean(axis=0)) / np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)
    x = log.encoder(frame)
    geometry = find_geometry(x, v, cells=space.cells(log.action[rows]), y=y, rng=rng)
    return Features.fit(x, v, geometry=geometry, rank=rank, most=room, rng=rng)
