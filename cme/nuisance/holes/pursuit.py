"""First guesses at a hole in a range of a sum or a ratio of columns, by projection pursuit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cme.nuisance.holes.evidence import PROMISE, least_surprise, row_surprise
from cme.nuisance.holes.screen import Screen, linear_residuals
from cme.nuisance.holes.views import CELL, N_CELLS, Guess, View, cells_of

MOST_COLUMNS = 12  # in a sum, since a rule reads few
REACHES = (1.9, 1.4, 1.0, 0.7, 0.5)  # in standard deviations, of a climb's ever narrower window
CENTRES = (-2.0, -0.7, 0.7, 2.0)  # in standard deviations, at which the windows start


def straight_guesses(
    x: np.ndarray, taken: np.ndarray, *, screen: Screen, clustering: float
) -> Iterator[Guess]:
    """The band and the two half-spaces of x (n, d) that most lack the action, if beyond chance."""
    for quantiles in [{}, screen.skewed] if screen.skewed else [{}]:  # sums, and then ratios
        view, z = _whitened(x, taken, quantiles)
        if len(z) < 2:  # a box will do
            continue
        lack = -linear_residuals(z.T, taken)
        normals = _climbed(z, lack.astype(np.float32), trend=z @ taken)
        # Each row's part in a range's surprise. Those with the action count again, against a dip.
        parts = (lack - taken / 2) * row_surprise(taken.mean(), clustering) / taken.mean()
        by_cell = np.array([np.bincount(each, parts, N_CELLS) for each in cells_of(normals @ z)])
        normals = np.vstack([normals, -normals])
        below = np.vstack([by_cell, by_cell[:, ::-1]]).cumsum(axis=1)[:, :-1]
        cuts = CELL * (np.arange(1, N_CELLS) - N_CELLS / 2)

        between = np.triu(below[:, None] - below[:, :, None])
        best, low, high = np.unravel_index(between.argmax(), between.shape)
        if between.max() > PROMISE * least_surprise(len(z) + 1):
            yield Guess(view, np.append(-cuts[high], normals[best]), CELL * int(high - low))
        for _ in range(2):
            best, high = np.unravel_index(below.argmax(), below.shape)
            if below.max() > PROMISE * least_surprise(len(z)):
                yield Guess(view, np.append(-cuts[high], normals[best]), np.inf)
                below[normals @ normals[best] > 0.9] = 0  # the next must face another way


def _whitened(
    x: np.ndarray, taken: np.ndarray, quantiles: dict[int, np.ndarray]
) -> tuple[View, np.ndarray]:
    """A view of the columns that the action follows most, and its (k, n) uncorrelated axes."""
    d = x.shape[1]
    z = View(list(range(d)), np.eye(1 + d)[1:], quantiles, is_curved=False)(x)
    centre = z.mean(axis=1)
    z -= centre[:, None]
    covariance = z @ z.T / len(x)
    shift = (z @ taken) ** 2 / np.maximum(covariance.diagonal(), 1e-12)
    used = np.argsort(-shift, kind="stable")[:MOST_COLUMNS]
    values, vectors = np.linalg.eigh(covariance[np.ix_(used, used)])
    kept = values > 1e-8 * max(values[-1], 1)  # a fainter direction is collinear
    axes = (vectors[:, kept] / np.sqrt(values[kept])).T
    basis = np.vstack([np.eye(1, 1 + len(used)), np.column_stack([-axes @ centre[used], axes])])
    view = View(used.tolist(), basis, quantiles, is_curved=False)
    return view, (axes @ z[used]).astype(np.float32)


def _climbed(z: np.ndarray, lack: np.ndarray, *, trend: np.ndarray) -> np.ndarray:
    """(m, k): unit directions u that climb Σ lack · (1 − t²)₊³, for t = (u · z − centre) / reach.

    They start along the action's `trend`, and the axes on which the lack bends most, up and down.
    """
    bends = np.linalg.eigh((z * lack) @ z.T)[1].T
    starts = [*bends[:2], *bends[2:][-2:], trend / (np.linalg.norm(trend) or 1.0)]
    curves = np.array([[-centre, *u] for u in starts for centre in CENTRES], np.float32)
    terms = np.vstack([np.ones_like(lack), z])
    pulls = -(terms * lack).T
    for reach in REACHES:
        t = (curves / reach) @ terms
        window = np.square(t)  # becomes (1 − t²)₊², in place, which halves the time
        np.minimum(window, 1, out=window)
        window -= 1
        window *= window
        t *= window
        moves, u = t @ pulls, curves[:, 1:]
        moves[:, 1:] -= u * np.sum(moves[:, 1:] * u, axis=1, keepdims=True)  # u only turns
        curves += reach / 4 * moves / (np.linalg.norm(moves, axis=1, keepdims=True) + 1e-9)
        u /= np.linalg.norm(u, axis=1, keepdims=True) + 1e-9
    return curves[:, 1:]
