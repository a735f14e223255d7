"""The outcome model under a policy: the direct part of the scores, and what the weights match."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.actions.targets import Choices, Target, thin
from cme.compute.backend import Array, all_to_host, double, to_host
from cme.compute.blocks import groups_of
from cme.compute.design import PerRow
from cme.compute.products import Block, Split
from cme.nuisance.predictor import Predictor

REGRESSOR_CALLS = 500_000  # that one policy may cost; past it, its actions are sampled
SHARED_CELLS = 20  # a table of predictions for so many actions is small beside the features
SCRAMBLE = 997  # a prime, which makes of a row's uniform number one that is free of its fold


class UnderTarget(NamedTuple):
    """The model under a policy, in standard units. All but `direct` are means over the population.

    Attributes:
        direct: E_π m(x, a) for each row.
        features: (cells, r): the target's mean embedding μ.
        kernel_mean: Of the kernel's own predictions.
        summaries: 1, E_π π, E_π π m, and E_π π times each of the summaries across actions.
        columns: The encoded context, and the action's vector.
        cell_mass: The target's on each discrete action.
        outside: Its mass beyond the log's range.
    """

    direct: PerRow
    features: np.ndarray
    kernel_mean: float
    summaries: np.ndarray
    columns: np.ndarray
    cell_mass: np.ndarray
    outside: float


def under_target(
    block: Block,
    *,
    predictor: Predictor,
    calls: int,
    n_rows: int,
    target: Target,
    folds: Split,
    uniforms: np.ndarray,
    weights: np.ndarray,
    across: np.ndarray | None,
) -> UnderTarget:
    backend, (_, n_cells, width, _) = block.featurizer.backend, predictor.coefficients.shape
    xp, put, outside = backend.xp, backend.put, weights @ target.outside / n_rows
    mass, weights = put(target.probabilities, None), put(weights) / n_rows
    weighted, features, layers = mass * weights[:, None], np.zeros((n_cells, width)), []
    for layer, own in block.under(target):
        features[target.cells] += layer.cross(weighted[:, own]).T
        layers.append(_predicted(predictor, layer, target.cells, folds))
    kernel = predictor.linked(xp.concat(layers, axis=1), block, target.cells[None], folds)
    first = double(xp.vecdot(mass, kernel))
    squares = mass**2 if isinstance(target, Choices) else mass
    shared = [first, xp.ones_like(first), xp.sum(squares, axis=1), xp.vecdot(squares, kernel)]
    shared += [] if across is None else [shared[2] * put(each) for each in across.T]
    vectors = sum(xp.sum(weighted[:, own], axis=1) @ put(v) for v, own in target.layers())
    direct, summaries, columns, totals = all_to_host(
        first,
        xp.stack(list(map(double, shared))) @ weights,
        xp.concat([weights @ double(block.x), vectors]),
        weights @ double(mass),
    )
    if predictor.regressor:
        # Where actions are sampled, the kernel's predictions serve as a control variate.
        drawn = thin(target.probabilities, calls, uniforms * SCRAMBLE % 1)
        rows, taken = np.nonzero(drawn)
        other = _regressed(predictor, block, rows, target.actions[rows, taken], folds.codes)
        gaps = other - to_host(kernel)[rows, taken]
        second = direct + np.bincount(rows, drawn[rows, taken] * gaps, len(direct))
        direct = np.column_stack([direct, second]) @ predictor.blend
    cell_mass = np.bincount(np.broadcast_to(target.cells, totals.shape), totals, n_cells)
    return UnderTarget(
        direct=PerRow([direct]),
        features=features,
        kernel_mean=summaries[0],
        summaries=summaries[1:],
        columns=columns,
        cell_mass=cell_mass,
        outside=outside,
    )


def _predicted(predictor: Predictor, block: Block, cells: np.ndarray, folds: Split) -> Array:
    """The kernel's predictions for some cells. For a few discrete actions, policies share them."""
    coefficients, backend = predictor.coefficients[..., 0].swapaxes(1, 2), block.featurizer.backend
    if not 1 < predictor.space.n_cells <= SHARED_CELLS:
        return block.predict(coefficients[:, :, cells], folds)
    if "predicted" not in block.kept:
        block.kept["predicted"] = block.predict(coefficients, folds)
    table = block.kept["predicted"]
    if len(cells) == table.shape[1]:
        return table
    return backend.xp.take(table, backend.put(cells, "int64"), axis=1)


def _regressed(
    predictor: Predictor, block: Block, rows: np.ndarray, action: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """The regressor's predictions. For a few discrete actions, policies share them."""
    assert predictor.regressor
    if not 1 < (n_cells := predictor.space.n_cells) <= SHARED_CELLS:
        return predictor.regressor.predict(block.host_x[rows], action, fold[rows])
    table = block.kept.setdefault("regressed", np.full((len(fold), n_cells), np.nan))
    for cell, own in groups_of(action):
        if len(new := rows[own][np.isnan(table[rows[own], cell])]):
            taken = np.full(len(new), cell, action.dtype)
            table[new, cell] = predictor.regressor.predict(block.host_x[new], taken, fold[new])
    return table[rows, action]
