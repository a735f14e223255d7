"""The outcome model under a policy: the direct part of the scores, and what the weights match."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.actions.targets import Choices, Target, thin
from cme.compute.backend import Array, all_to_host, double, to_host
from cme.compute.blocks import groups_of
from cme.compute.design import PerRow
from cme.compute.products import Block, Split
from cme.nuisance.doses.offsets import anchor_doses
from cme.nuisance.predictor import Predictor

REGRESSOR_CALLS = 500_000  # that one policy may cost; past it, its actions are sampled
SHARED_CELLS = 20  # a table of predictions for so many actions is small beside the features
SCRAMBLE = 997  # a prime: a row's uniform number times it, modulo 1, is free of the row's fold


class UnderTarget(NamedTuple):
    """The outcome model m under a policy π, in standard units. E_π averages over the policy's
    actions on one row. All but `direct` and `anchors` are then averaged over the population.

    Attributes:
        direct: E_π m(x, a) for each row.
        anchors: Each row's `anchor_doses`, if the space `has_dose_curve`. Otherwise it is empty.
        features: (C, r): the target's mean embedding μ, with a part for each discrete action.
        kernel_mean: E_π k(x, a), where k is the kernel's prediction without the second model.
        summaries: 1, E_π π, E_π π k, and E_π π times each of the summaries across actions. For
            doses and slates, π counts as 1 inside E_π.
        columns: (d,): the encoded context, and the action's vector.
        cell_mass: (C,): the probability of each discrete action.
        outside: The probability of a dose or an item beyond anything in the log.
    """

    direct: PerRow
    anchors: PerRow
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
    """One block's part of `UnderTarget`, for b rows on each of which the target has S actions.

    Args:
        calls: The most actions a row that the second outcome model is asked about.
        n_rows: Of the whole population.
        folds: For each row, the fold whose held-out fit predicts it.
        uniforms: (b,): a random number for each row.
        weights: (b,): the rows' weights in the population, of mean 1.
        across: (b, 2): `OutcomeRegression.across_actions`, if it is known.
    """
    xp = block.featurizer.backend.xp
    put = block.featurizer.backend.put
    _, n_cells, width, _ = predictor.coefficients.shape
    outside = weights @ target.outside / n_rows
    probabilities = put(target.probabilities, None)  # (b, S)
    row_mass = put(weights) / n_rows
    mass = probabilities * row_mass[:, None]

    # μ, and the kernel's prediction for each row and action. Actions in one layer share features.
    features = np.zeros((n_cells, width))
    linear = []
    for layer, actions in block.under(target):
        features[target.cells] += layer.cross(mass[:, actions]).T
        linear.append(_linear_predictions(predictor, layer, cells=target.cells, folds=folds))
    kernel = predictor.linked(xp.concat(linear, axis=1), block, target.cells[None], folds)
    by_kernel = double(xp.vecdot(probabilities, kernel))

    # The summaries and the columns, whose means the weights are to match.
    squares = probabilities**2 if isinstance(target, Choices) else probabilities
    mean_share = xp.sum(squares, axis=1)
    summaries = [xp.ones_like(by_kernel), mean_share, xp.vecdot(squares, kernel)]
    if across is not None:
        summaries += [mean_share * put(each) for each in across.T]
    mean_vector = sum(
        xp.sum(mass[:, actions], axis=1) @ put(vectors) for vectors, actions in target.layers()
    )
    direct, means, columns, action_mass = all_to_host(
        by_kernel,
        xp.stack([double(each) for each in (by_kernel, *summaries)]) @ row_mass,
        xp.concat([row_mass @ double(block.x), mean_vector]),
        row_mass @ double(probabilities),
    )

    if predictor.regressor:
        # Where actions are sampled, the kernel's predictions serve as a control variate.
        drawn = thin(target.probabilities, calls, uniforms * SCRAMBLE % 1)
        rows, taken = np.nonzero(drawn)
        predicted = _regressor_predictions(
            predictor, block, rows=rows, action=target.actions[rows, taken], fold=folds.codes
        )
        gaps = predicted - to_host(kernel)[rows, taken]
        by_regressor = direct + np.bincount(rows, drawn[rows, taken] * gaps, len(direct))
        direct = np.column_stack([direct, by_regressor]) @ predictor.blend

    cells = np.broadcast_to(target.cells, action_mass.shape)
    has_curve = predictor.space.has_dose_curve
    return UnderTarget(
        direct=PerRow([direct]),
        anchors=PerRow([anchor_doses(target, to_host(kernel))] if has_curve else []),
        features=features,
        kernel_mean=means[0],
        summaries=means[1:],
        columns=columns,
        cell_mass=np.bincount(cells, action_mass, n_cells),
        outside=outside,
    )


def _linear_predictions(
    predictor: Predictor, block: Block, *, cells: np.ndarray, folds: Split
) -> Array:
    """Φβ, held out, under each of k discrete actions: (b, k). With few actions in all, the block
    keeps a table of them, which policies share."""
    coefficients = predictor.coefficients[..., 0].swapaxes(1, 2)  # (folds, r, C)
    if not 1 < predictor.space.n_cells <= SHARED_CELLS:
        return block.predict(coefficients[:, :, cells], folds)
    if "predicted" not in block.kept:
        block.kept["predicted"] = block.predict(coefficients, folds)
    table = block.kept["predicted"]
    if len(cells) == table.shape[1]:
        return table
    backend = block.featurizer.backend
    return backend.xp.take(table, backend.put(cells, "int64"), axis=1)


def _regressor_predictions(
    predictor: Predictor, block: Block, *, rows: np.ndarray, action: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """The second model's held-out prediction for each of some `rows` of the block, under its
    `action`. With few actions in all, the block keeps a table of them, which policies share."""
    assert predictor.regressor
    n_cells = predictor.space.n_cells
    if not 1 < n_cells <= SHARED_CELLS:
        return predictor.regressor.predict(block.host_x[rows], action, fold[rows])
    table = block.kept.setdefault("regressed", np.full((len(fold), n_cells), np.nan))
    for cell, places in groups_of(action):
        asked = rows[places]
        new = asked[np.isnan(table[asked, cell])]
        if len(new):
            taken = np.full(len(new), cell, action.dtype)
            table[new, cell] = predictor.regressor.predict(block.host_x[new], taken, fold[new])
    return table[rows, action]
