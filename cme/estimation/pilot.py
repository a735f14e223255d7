"""A quick fit on a sample, which finds the columns and the directions that matter."""

from __future__ import annotations

import numpy as np

from cme.estimation.features import KNOTS, LINEAR, SMOOTH, Features, Geometry, bumps
from cme.estimation.ridge import groups_of
from cme.linalg.backend import Cholesky

MAX_CELLS = 12
"""With more discrete actions than this, none gets directions of its own."""


def _ridge(design: np.ndarray, y: np.ndarray, penalty: float | np.ndarray) -> np.ndarray:
    return np.asarray(Cholesky(design.T @ design, penalty).solve(design.T @ y))


def find_geometry(
    x: np.ndarray, v: np.ndarray, cells: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> Geometry:
    """`y` is (n, q) and standardised; directions are sought for its first column.

    A column's relevance is the mean squared slope along it of a fit to the outcomes and their
    spread. Every column keeps a floor, since one that moves the outcome a little may move the
    logger a lot.
    """
    z, d = np.hstack([x, v]), x.shape[1]
    squares, slopes = _slopes(x, v, cells, y, rng)
    varies = np.ptp(z, axis=0) > 0
    relevance = 0.05 + (
        0.95 * squares / squares[varies].mean() if squares[varies].any() else 0 * squares
    )
    if v.shape[1]:  # the action is what the question is about
        relevance[d:] *= max(1.0, 0.25 * relevance[:d].sum() / relevance[d:].sum())

    ranked = [j for j in np.argsort(-relevance) if len(np.unique(z[:500, j])) > len(KNOTS)]
    axes = np.eye(z.shape[1])[:, ranked[:4]] / z[:, ranked[:4]].std(axis=0)
    found, groups = [axes], list(groups_of(cells))
    for _, rows in groups if len(groups) <= MAX_CELLS else []:
        # Few columns for the rows, so that the directions cannot learn the noise.
        used = [j for j in np.argsort(-relevance) if np.ptp(z[rows, j])][: min(len(rows) // 30, 24)]
        if len(used) > 1 and ranked:
            own = _pursue(z[rows][:, used], y[rows, 0], slopes[rows][:, used])
            found.append(np.eye(z.shape[1])[:, used] @ own)
    return Geometry(relevance, np.hstack(found))


def _slopes(
    x: np.ndarray, v: np.ndarray, cells: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The summed squared slopes of all the fits, and each row's slopes of the first."""
    z, spread = np.hstack([x, v]), np.abs(y - np.median(y, axis=0))
    flat = Geometry(np.ones(z.shape[1]), np.empty((z.shape[1], 0)))
    pilot = Features(x, v, flat, 128, 512, rng, products=False)
    Y = np.hstack([y, 0.5 * (spread - spread.mean(axis=0))])
    phi, penalty = pilot.on_host(x, v), np.array([1e-3, 1.0, 0.3])[pilot.blocks]
    shared, basis = _ridge(phi, Y, penalty), pilot.smooth.basis
    squares, slopes = np.zeros(z.shape[1]), np.empty_like(z)
    for _, rows in groups_of(cells):
        fitted, columns = shared, basis.columns(z[rows])
        if 30 <= len(rows) < len(z):
            fitted = shared + _ridge(phi[rows], Y[rows] - phi[rows] @ shared, 3 * penalty)
        for beta in fitted.T[::-1]:
            pull = columns * (basis.whitener @ beta[pilot.blocks == SMOOTH])
            slope = pull @ basis.landmarks - pull.sum(axis=1, keepdims=True) * z[rows]
            slopes[rows] = (
                slope / pilot.smooth.bandwidth**2 + pilot.linear @ beta[pilot.blocks == LINEAR]
            )
            squares += np.sum(slopes[rows] ** 2, axis=0)
    return squares, slopes


def _pursue(z: np.ndarray, y: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Projection pursuit: up to two directions u for which y ≈ linear + Σ g(uᵀz), as columns.

    They start where the pilot's slopes vary most, and move by Gauss–Newton steps. One is kept only
    if its curve explains several times what as many free numbers would by chance.
    """
    z, (n, d) = z - z.mean(axis=0), z.shape
    line = np.column_stack([np.full(n, 10.0), z])

    def fit(directions: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        design = np.hstack([line, bumps(z @ directions)])
        beta = _ridge(design, y, 0.3)
        return float(np.sum((y - design @ beta) ** 2)), design, beta[d + 1 :]

    def scaled(directions: np.ndarray) -> np.ndarray:
        return directions / np.maximum((z @ directions).std(axis=0), 1e-3)

    best = scaled(np.linalg.eigh(np.cov(slopes.T))[1][:, -2:])
    error, design, beta = fit(best)
    damping = 1e-3 * n
    for _ in range(10):
        index, beta = z @ best, beta.reshape(2, -1)
        change = (bumps(index + 1e-4) - design[:, d + 1 :]).reshape(n, 2, -1) / 1e-4
        jacobian = (np.sum(change * beta, axis=2)[:, :, None] * z[:, None, :]).reshape(n, -1)
        penalty = np.append(np.full(design.shape[1], 0.3), np.full(2 * d, damping))
        step = _ridge(np.hstack([design, jacobian]), y, penalty)[-2 * d :]
        trial = scaled(best + step.reshape(2, d).T)
        if (found := fit(trial))[0] < error:
            best, (error, design, beta) = trial, found
        else:
            damping *= 10
    chance = 3 * (d + len(KNOTS)) * error / n
    return best[:, [fit(best[:, [1 - j]])[0] - error > chance for j in (0, 1)]]
