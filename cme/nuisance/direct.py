"""The outcome model under a policy: the direct part of the scores, and what the weights match."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.actions.targets import Choices, Target, thin
from cme.linalg.blocks import groups_of
from cme.linalg.design import Block, PerRow, Split
from cme.nuisance.predictor import Predictor

REGRESSOR_CALLS = 500_000  # that one policy may cost; past it, its actions are sampled
SHARED_CELLS = 20  # a table of predictions for so many actions is small beside the features
SCRAMBLE = 997  # a prime, which makes of a row's uniform number one that is free of its fold


class UnderTarget(NamedTuple):
    """The model under a policy. `direct` is E_π m(x, a) for each row of the population, in
    standard units; the rest are means over it. `outside` is the mass beyond the log's range, and
    `columns` holds the encoded context and the action's vector."""

    direct: PerRow
    features: np.ndarray
    summaries: np.ndarray
    columns: np.ndarray
    cell_mass: np.ndarray
    outside: float


def under_target(
    predictor: Predictor,
    calls: int,
    n_rows: int,
    block: Block,
    target: Target,
    folds: Split,
    uniforms: np.ndarray,
    weights: np.ndarray,
    across: np.ndarray | None,
) -> UnderTarget:
    mass, (_, n_cells, width, _) = target.probabilities, predictor.coefficients.shape
    coefficients = predictor.coefficients[..., 0][:, target.cells].swapaxes(1, 2)
    weights = weights / n_rows
    features, cell_mass, layers = np.zeros((n_cells, width)), np.zeros(n_cells), []
    for layer, own in block.under(target):
        features[target.cells] += layer.cross(mass[:, own] * weights[:, None]).T
        cell_mass[target.cells] += weights @ mass[:, own]
        layers.append(layer.apply(coefficients, folds))
    kernel = predictor.link(np.hstack(layers))
    first = second = np.sum(mass * kernel, axis=1, dtype=float)
    if predictor.regressor:
        # Where actions are sampled, the kernel's predictions serve as a control variate.
        drawn = thin(mass, calls, uniforms * SCRAMBLE % 1)
        rows, columns = np.nonzero(drawn)
        other = _regressed(predictor, block, rows, target.actions[rows, columns], folds.codes)
        gaps = other - kernel[rows, columns]
        second = first + np.bincount(rows, drawn[rows, columns] * gaps, len(mass))
    squares = mass**2 if isinstance(target, Choices) else mass
    shared = [first, np.sum(squares, axis=1), np.sum(squares * kernel, axis=1)]
    shared += [] if across is None else list(shared[1] * across.T)
    vectors = sum((weights * mass[:, own].sum(axis=1)) @ v for v, own in target.layers())
    return UnderTarget(
        PerRow([np.column_stack([first, second]) @ predictor.blend]),
        features,
        np.array([np.ones(len(mass)), *shared]) @ weights,
        np.append(weights @ block.x, vectors),
        cell_mass,
        weights @ target.outside,
    )


def _regressed(
    predictor: Predictor, block: Block, rows: np.ndarray, action: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """The regressor's predictions. For a few discrete actions, policies share them."""
    assert predictor.regressor
    if not 1 < (n_cells := predictor.space.n_cells) <= SHARED_CELLS:
        return predictor.regressor.predict(block.x[rows], action, fold[rows])
    table = block.kept.setdefault("regressed", np.full((len(fold), n_cells), np.nan))
    for cell, own in groups_of(action):
        if len(new := rows[own][np.isnan(table[rows[own], cell])]):
            taken = np.full(len(new), cell, action.dtype)
            table[new, cell] = predictor.regressor.predict(block.x[new], taken, fold[new])
    return table[rows, action]
