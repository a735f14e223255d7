"""The chance of a row's action given its circumstances, from a model that ignores those.

Each period t and action a get a factor of their own:

    p(a | x, t) ∝ p(a | x) · open(a) · exp(zᵀθₜₐ)

z holds 1, so that each period expects its own counts. It also holds any column that the logger
followed differently from one period to the next, as when a campaign's targeting changed.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.sparse import diags_array

from cme.compute.design import PerRow
from cme.compute.products import Block
from cme.data.units import means_within
from cme.features.levels import LevelSums
from cme.features.search.levels import SLOPE_ERRORS, SLOPE_ROWS
from cme.features.search.sample import indicator_matrix
from cme.nuisance.circumstances import TINY, period_codes
from cme.nuisance.featured import FeaturedLog

ROUNDS = 20  # at most
SETTLED = 1e-3  # the mean relative change in the chances that ends them
MOST_COLUMNS = 8  # of z, beside the constant
SLOPE_PENALTY = 1.0  # in rows


def raked(data: FeaturedLog, table: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(n,): the chance of the choice that each row has `taken`, given the circumstances.

    The (n, K) `table` holds the chances that ignore them, with 0 for a choice that was not open.
    """
    log = data.log
    rake = partial(_rake, periods=period_codes(log), weights=np.asarray(log.weights))
    is_taken = np.asarray(taken)[:, None] == np.arange(table.shape[1])
    table = rake(table, is_taken, columns=np.empty((log.n_rows, 0)))
    columns = _changing_columns(data, surprises=is_taken - table)
    if columns.shape[1]:
        table = rake(table, is_taken, columns=columns)
    return table[is_taken]


def _rake(
    table: np.ndarray,
    is_taken: np.ndarray,
    *,
    periods: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """The (n, K) `table`, scaled in turn so that each row sums to 1, and so that in each period the
    rows of each choice have the count and the sums of the (n, k) `columns` that it expects."""
    by_period = indicator_matrix(periods) @ diags_array(weights)
    rows_by_period = np.split(np.argsort(periods), np.cumsum(np.bincount(periods))[:-1])
    counts = by_period @ is_taken
    table = table / table.sum(axis=1, keepdims=True)
    for _ in range(ROUNDS):
        before = table[is_taken]
        if columns.shape[1]:
            for rows in rows_by_period:
                table[rows] *= _tilt(table[rows], is_taken[rows], columns[rows], weights[rows])
        table *= ((counts + TINY) / (by_period @ table + TINY))[periods]
        table /= table.sum(axis=1, keepdims=True)
        if np.mean(np.abs(table[is_taken] / before - 1)) < SETTLED:
            break
    return table


def _tilt(
    chances: np.ndarray, is_taken: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The factors exp(zᵀθ) on one period's (m, K) `chances` p, by a Newton step for each choice:

        θ = (Σ p z zᵀ + λI)⁻¹ Σ (taken − p) z

    z is the (m, k) `columns` less their mean under p, and the sums take the rows' `weights`.
    """
    m, k = columns.shape
    expected = chances.T * weights
    surprises = is_taken.T * weights - expected
    totals = expected.sum(axis=1, keepdims=True) + TINY
    means = expected @ columns / totals

    # Σ p z zᵀ = Σ p x xᵀ − (Σ p) x̄ x̄ᵀ, so one product serves all the choices.
    products = (columns[:, :, None] * columns[:, None, :]).reshape(m, k * k)
    gram = (expected @ products).reshape(-1, k, k)
    gram -= (totals * means)[:, :, None] * means[:, None, :]
    gaps = surprises @ columns - surprises.sum(axis=1, keepdims=True) * means
    slopes = np.linalg.solve(gram + SLOPE_PENALTY * np.eye(k), gaps[..., None])[..., 0]
    return np.exp(np.tanh(columns @ slopes.T - np.vecdot(means, slopes)))  # tanh bounds one step


def _changing_columns(data: FeaturedLog, *, surprises: np.ndarray) -> np.ndarray:
    """(n, k): the columns, of the context and of the open actions, along which the (n, K)
    `surprises` slope within periods beyond chance."""
    log = data.log
    open_actions = np.empty((log.n_rows, 0)) if log.allowed is None else log.allowed
    rows = log.sample[:SLOPE_ROWS]
    z = np.column_stack([data.sample_x[:SLOPE_ROWS], open_actions[rows]])
    periods = period_codes(log)[rows]
    by_period = indicator_matrix(periods)
    z -= means_within(periods, z)
    errors = np.zeros(z.shape[1])
    for surprise in surprises[rows].T:
        parts = LevelSums.parts(z * surprise[:, None], z * z)
        errors = np.maximum(errors, LevelSums(*(by_period @ part for part in parts)).errors)
    leading = np.argsort(-errors)[:MOST_COLUMNS]
    chosen = leading[errors[leading] > SLOPE_ERRORS]

    d = data.sample_x.shape[1]
    found = open_actions[:, chosen[chosen >= d] - d].astype(float)
    if np.any(chosen < d):
        query = data.design.sum(partial(_of_context, columns=chosen[chosen < d]))
        found = np.column_stack([found, np.asarray(query.value.joined())])
    return found


def _of_context(block: Block, *, columns: np.ndarray) -> PerRow:
    return PerRow([block.host_x[:, columns]])
