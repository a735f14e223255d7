"""A quick fit on a sample, which finds the columns and the directions that matter."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.compute.backend import Backend
from cme.compute.blocks import groups_of, map_blocks, one_blas_thread
from cme.compute.ridge import Ridge
from cme.features.adaptive import KNOTS, LINEAR, SMOOTH, Features, Geometry, bumps

RANK = 128  # the pilot's landmarks: it must rank the columns, not predict
WIDTH = 512  # and its features in all
PENALTIES = np.array([1e-3, 1.0, 0.3])  # constant, linear, Gaussian: what searches mostly end at
OWN_ROWS = 30  # a cell with so many rows gets a fit of its own
OWN_PENALTY = 3  # times the shared fit's penalty, for such a fit
DISPERSION_WEIGHT = 0.5  # the outcome's dispersion counts for less than its mean
AXES = 4  # the most relevant columns, which each get a curve
PROBE_ROWS = 500  # on which a column must show more values than a curve has knots
MAX_CELLS = 12  # with more discrete actions, none gets directions of its own
ROWS_A_COLUMN = 30  # a direction gets few columns for its rows, so that it learns no noise
MAX_COLUMNS = 24  # in a direction
CURVE_PENALTY = 0.3  # in rows
STEPS = 10  # of Gauss–Newton
DAMPING = 1e-3  # Marquardt's, for each row
CHANCE_MULTIPLE = 3  # a curve must explain this many times what as many free numbers would


def _ridge(design: np.ndarray, y: np.ndarray, penalty: float | np.ndarray) -> np.ndarray:
    """The coefficients (XᵀX + λI)⁻¹ Xᵀy, for the (n, p) `design` X."""
    return Ridge.factor(design.T @ design, penalty).solve(design.T @ y)


def find_geometry(
    x: np.ndarray, v: np.ndarray, cells: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> Geometry:
    """The columns' relevance and the directions for curves, from a quick ridge fit.

    `x` is (n, d), `v` (n, p) and `cells` (n,). `y` is (n, q) and standardised. A column's relevance
    follows the mean squared slope along it, of the fits to y and to |y − median|. The directions
    are the most relevant columns and, in each cell, those that projection pursuit finds for y's
    first column.
    """
    z = np.hstack([x, v])
    with one_blas_thread():
        squares, slopes = _slopes(x, v, cells=cells, y=y, rng=rng)
    relevance = Geometry.of(squares, z, n_context=x.shape[1], directions=np.empty(0)).relevance

    ranked = [j for j in np.argsort(-relevance) if len(np.unique(z[:PROBE_ROWS, j])) > len(KNOTS)]
    axes = np.eye(z.shape[1])[:, ranked[:AXES]] / z[:, ranked[:AXES]].std(axis=0)
    groups = [rows for _, rows in groups_of(cells)]

    def own_directions(rows: np.ndarray) -> np.ndarray:
        used = [j for j in np.argsort(-relevance) if np.ptp(z[rows, j])]
        used = used[: min(len(rows) // ROWS_A_COLUMN, MAX_COLUMNS)]
        if len(used) < 2 or not ranked:
            return axes[:, :0]
        part = np.ix_(rows, used)
        return np.eye(z.shape[1])[:, used] @ _pursue(z[part], y[rows, 0], slopes=slopes[part])

    found = map_blocks(own_directions, groups if len(groups) <= MAX_CELLS else [], Backend())
    return Geometry(relevance, np.hstack([axes, *found]))


def _slopes(
    x: np.ndarray, v: np.ndarray, cells: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The pilot fits' gradients in z = [x, v].

    It gives their squares summed over rows and fits, (d + p,), and each row's gradient of the fit
    to y's first column, (n, d + p).
    """
    z = np.hstack([x, v])
    dispersion = np.abs(y - np.median(y, axis=0))
    pilot = Features.fit(
        x,
        v,
        geometry=Geometry.plain(np.ones(z.shape[1])),
        rank=RANK,
        most=WIDTH,
        rng=rng,
        products=False,
    )
    Y = np.hstack([y, DISPERSION_WEIGHT * (dispersion - dispersion.mean(axis=0))])
    phi = pilot(x, v)
    penalty = PENALTIES[pilot.blocks]
    shared = _ridge(phi, Y, penalty)
    basis = pilot.smooth.basis
    squares = np.zeros(z.shape[1])
    slopes = np.empty_like(z)
    for _, rows in groups_of(cells):
        columns = basis.columns(z[rows])
        fitted = shared
        if OWN_ROWS <= len(rows) < len(z):
            fitted = shared + _ridge(phi[rows], Y[rows] - phi[rows] @ shared, OWN_PENALTY * penalty)
        for beta in fitted.T[::-1]:  # the first column last, so that its slopes are the ones kept
            # The gradient of Σ αⱼ k(z, lⱼ), over landmarks l, is Σ αⱼ k(z, lⱼ) (lⱼ − z) / h².
            weighted = columns * (basis.whitener @ beta[pilot.blocks == SMOOTH])
            slope = weighted @ basis.landmarks - weighted.sum(axis=1, keepdims=True) * z[rows]
            slopes[rows] = (
                slope / pilot.smooth.bandwidth**2 + pilot.linear @ beta[pilot.blocks == LINEAR]
            )
            squares += np.sum(slopes[rows] ** 2, axis=0)
    return squares, slopes


class _CurveFit(NamedTuple):
    """The fit of y to a line and to bumps along k directions: its squared `error`, its (n, p)
    `design`, and the bumps' `coefficients`, (k, knots)."""

    error: float
    design: np.ndarray
    coefficients: np.ndarray


def _pursue(z: np.ndarray, y: np.ndarray, *, slopes: np.ndarray) -> np.ndarray:
    """Projection pursuit: up to two directions u for which y ≈ linear + Σ g(uᵀz), as columns.

    They start where the pilot's (n, d) `slopes` vary most, and move by Gauss–Newton steps.
    """
    n, d = z.shape
    z = z - z.mean(axis=0)
    line = np.column_stack([np.full(n, 10.0), z])  # a large constant, which the penalty spares

    def fit(directions: np.ndarray) -> _CurveFit:
        design = np.hstack([line, bumps(z @ directions)])
        beta = _ridge(design, y, CURVE_PENALTY)
        error = float(np.sum((y - design @ beta) ** 2))
        return _CurveFit(error, design, coefficients=beta[d + 1 :].reshape(-1, len(KNOTS)))

    def scaled(directions: np.ndarray) -> np.ndarray:
        """The (d, 2) directions u, rescaled so that each uᵀz has a standard deviation of 1."""
        return directions / np.maximum((z @ directions).std(axis=0), 1e-3)

    directions = scaled(np.linalg.eigh(np.cov(slopes.T))[1][:, -2:])
    best = fit(directions)
    damping = DAMPING * n
    for _ in range(STEPS):
        # The derivative of g(uᵀz) in u is g′ z, with g′ from a finite difference.
        nudge = 1e-4
        change = bumps(z @ directions + nudge) - best.design[:, d + 1 :]
        derivatives = np.sum(change.reshape(n, 2, -1) / nudge * best.coefficients, axis=2)
        jacobian = (derivatives[:, :, None] * z[:, None, :]).reshape(n, -1)
        penalty = np.append(np.full(best.design.shape[1], CURVE_PENALTY), np.full(2 * d, damping))
        step = _ridge(np.hstack([best.design, jacobian]), y, penalty)[-2 * d :]
        moved = scaled(directions + step.reshape(2, d).T)
        trial = fit(moved)
        if trial.error < best.error:
            directions = moved
            best = trial
        else:
            damping *= 10

    # A direction stays if the fit along the other alone is worse beyond chance.
    chance = CHANCE_MULTIPLE * (d + len(KNOTS)) * best.error / n
    is_kept = [fit(directions[:, [other]]).error - best.error > chance for other in (1, 0)]
    return directions[:, is_kept]
