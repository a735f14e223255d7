"""The chance of a row's action given its circumstances, from a model that ignores those.

Each period t and action a get a factor of their own:

    p(a | x, t) ∝ p(a | x) · open(a) · exp(zᵀθₜₐ)

z holds 1, so that each period expects its own counts. It also holds any column that the logger
followed differently from one period to the next, as when a campaign's targeting changed.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.sparse import csr_array, diags_array

from cme.compute.design import PerRow
from cme.compute.products import Block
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
    rake = partial(_rake, periods=period_codes(log), weights=log.weights)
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
    by_period = indicator_matrix(periods) @ diags_array(np.asarray(weights))
    tilt = partial(_tilt, columns=columns, periods=periods, by_period=by_period)
    counts = by_period @ is_taken
    table = table / table.sum(axis=1, keepdims=True)
    for _ in range(ROUNDS):
        before = table[is_taken]
        if columns.shape[1]:
            table *= np.column_stack(list(map(tilt, table.T, is_taken.T)))
        table *= ((counts + TINY) / (by_period @ table + TINY))[periods]
        table /= table.sum(axis=1, keepdims=True)
        if np.mean(np.abs(table[is_taken] / before - 1)) < SETTLED:
            break
    return table


def _tilt(
    chances: np.ndarray,
    is_taken: np.ndarray,
    *,
    columns: np.ndarray,
    periods: np.ndarray,
    by_period: csr_array,
) -> np.ndarray:
    """(n,): the factor exp(zᵀθ) on one choice's `chances` p, by a Newton step in each period:

        θ = (Σ p z zᵀ + λI)⁻¹ Σ (taken − p) z

    z is the `columns` less their mean under p. `by_period` gives each period's weighted sums.
    """
    means = by_period @ (chances[:, None] * columns) / (by_period @ chances + TINY)[:, None]
    z = columns - means[periods]
    gram = np.stack([by_period @ (z * (chances * each)[:, None]) for each in z.T], axis=1)
    gaps = by_period @ (z * (is_taken - chances)[:, None])
    slopes = np.linalg.solve(gram + SLOPE_PENALTY * np.eye(z.shape[1]), gaps[..., None])[..., 0]
    return np.exp(np.tanh(np.vecdot(z, slopes[periods])))  # tanh bounds one step


def _changing_columns(data: FeaturedLog, *, surprises: np.ndarray) -> np.ndarray:
    """(n, k): the columns, of the context and of the open actions, along which the (n, K)
    `surprises` slope within periods beyond chance."""
    log = data.log
    open_actions = np.empty((log.n_rows, 0)) if log.allowed is None else log.allowed
    rows = log.sample[:SLOPE_ROWS]
    z = np.column_stack([data.sample_x[:SLOPE_ROWS], open_actions[rows]])
    periods = period_codes(log)[rows]
    by_period = indicator_matrix(periods)
    z -= (by_period @ z / np.maximum(np.bincount(periods), 1)[:, None])[periods]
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
