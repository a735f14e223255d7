"""The counterfactual mean embedding's weights, for several questions in shared passes.

They start from sᵢ = π(aᵢ|xᵢ) / pᵢ and are wᵢ = sᵢ (1 + φᵢᵀθ), where for each cell
θ = (Φᵀ diag(s) Φ + λI)⁻¹ (μ − Φᵀs), and μ is the target's summed features. A last, small solve
makes them balance a few summaries exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cme.actions.targets import Choices, Target, thin
from cme.features.adaptive import INTERCEPT
from cme.inference.scores import effective_size
from cme.linalg.blocks import one_blas_thread
from cme.linalg.design import Block, PerRow, Query, Split, together
from cme.linalg.ridge import Ridge
from cme.nuisance.outcome import OutcomeModel, Predictor
from cme.nuisance.question import Question

REGRESSOR_CALLS = 500_000  # that one policy may cost; past it, its actions are sampled
SCRAMBLE = 997  # a prime, which makes of a row's uniform number one that is free of its fold
FEW_ROWS = 50  # fewer effective rows can carry no summary but the constant
SUMMARY_PENALTY, RCOND = 1e-3, 1e-10  # the summaries are often collinear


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


@dataclass(frozen=True, eq=False)
class Weighting:
    """`weights`, of mean 1, and `share`, which is π(logged action), are on the logged rows."""

    weights: np.ndarray
    share: np.ndarray
    under: UnderTarget


def weigh(model: OutcomeModel, questions: Sequence[Question]) -> list[Weighting]:
    """Answers questions that share a population."""
    design, cells, population = model.design, model.cells, questions[0].population
    matches = [design.sum(_share, policy=q.on_log, action=model.log.action) for q in questions]
    together("Reading the policies", *matches)
    shares = [match.value.joined() for match in matches]
    starts = [s * q.rows * q.inverse * model.seen for s, q in zip(shares, questions, strict=True)]

    theirs, folds = model.on(population)
    step = partial(_under_target, model.predictor, max(1, REGRESSOR_CALLS // population.n_rows))
    columns = {"folds": folds, "uniforms": population.uniforms}
    columns["weights"] = population.weights / population.n_rows
    targets = [theirs.sum(step, target=question.target, **columns) for question in questions]
    grams = [design.gram(start, cells) for start in starts]
    together("Balancing", *targets, *grams)

    unders = [target.value for target in targets]
    lifts = list(map(partial(_lift, model), questions, unders, starts, grams))
    together("Weighting", *lifts)
    return list(map(partial(_calibrate, model), questions, unders, shares, starts, lifts))


def cell_ridge(gram: np.ndarray, cells: Split, start: np.ndarray, penalty: float) -> Ridge:
    """Φᵀ diag(s) Φ + λI for each cell, where λ is `penalty` rows of the typical starting weight."""
    total, square = (np.bincount(cells.codes, s, *cells.shape) for s in (start, start**2))
    with one_blas_thread():
        return Ridge.factor(gram, (penalty * square / np.where(total > 0, total, 1))[:, None])


def _share(block: Block, policy: Target | None, action: np.ndarray) -> PerRow:
    return PerRow([np.ones(len(action)) if policy is None else policy.share(action)])


def _under_target(
    predictor: Predictor,
    calls: int,
    block: Block,
    target: Target,
    folds: Split,
    uniforms: np.ndarray,
    weights: np.ndarray,
) -> UnderTarget:
    mass, (_, n_cells, width, _) = target.probabilities, predictor.coefficients.shape
    coefficients = predictor.coefficients[..., 0][:, target.cells].swapaxes(1, 2)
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
        action, fold = target.actions[rows, columns], folds.codes[rows]
        gaps = predictor.regressor.predict(block.x[rows], action, fold) - kernel[rows, columns]
        second = first + np.bincount(rows, drawn[rows, columns] * gaps, len(mass))
    squares = mass**2 if isinstance(target, Choices) else mass
    shared = np.sum(squares, axis=1), np.sum(squares * kernel, axis=1), first
    vectors = sum((weights * mass[:, own].sum(axis=1)) @ v for v, own in target.layers())
    return UnderTarget(
        PerRow([np.column_stack([first, second]) @ predictor.blend]),
        features,
        np.array([np.ones(len(mass)), *shared]) @ weights,
        np.append(weights @ block.x, vectors),
        cell_mass,
        weights @ target.outside,
    )


def _lift(
    model: OutcomeModel,
    question: Question,
    under: UnderTarget,
    start: np.ndarray,
    gram: Query[np.ndarray],
) -> Query[PerRow]:
    """Φθ. It first scales `start`, in place, to the target's mass."""
    n, cells = len(start), model.cells
    totals = np.bincount(cells.codes, start, *cells.shape)
    level = np.full(len(totals), n / (start.sum() or 1.0))
    if question.on_log is None:  # only the cells' totals are known
        level = n * under.cell_mass / np.where(totals > 0, totals, 1)
    start *= level[cells.codes]
    scaled = gram.value * level[:, None, None]
    imbalance = n * under.features - scaled[:, 0] / INTERCEPT
    theta = cell_ridge(scaled, cells, start, question.penalty).solve(imbalance)
    return model.design.apply(theta[:, :, None], cells)


def _calibrate(
    model: OutcomeModel,
    question: Question,
    under: UnderTarget,
    share: np.ndarray,
    start: np.ndarray,
    lift: Query[PerRow],
) -> Weighting:
    """Balances the constant, π, and π times the kernel's prediction: a good policy's own
    probabilities say much about the outcome. For doses and slates, π counts as 1 here."""
    weights, kernel = start * (1 + lift.value.joined()[:, 0]), model.predictions[:, 0]
    summaries = np.array([np.ones(len(start)), share, share * kernel])
    wanted = under.summaries[[0, 0, 3] if question.on_log is None else [0, 1, 2]]
    if effective_size(start) < FEW_ROWS:
        summaries, wanted = summaries[:1], wanted[:1]
    square = (summaries * start) @ summaries.T
    square[1:, 1:] += SUMMARY_PENALTY * np.diag(np.diag(square)[1:])
    imbalance = len(start) * wanted - summaries @ weights
    shift = np.linalg.lstsq(square, imbalance, rcond=RCOND)[0]
    return Weighting(weights + start * (shift @ summaries), share, under)
