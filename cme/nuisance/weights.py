"""The counterfactual mean embedding's weights, for several questions in shared passes.

They start from sᵢ = π(aᵢ|xᵢ) / pᵢ and are wᵢ = sᵢ (1 + φᵢᵀθ), where for each cell
θ = (Φᵀ diag(s) Φ + λI)⁻¹ (μ − Φᵀs), and μ is the target's summed features. A last, small solve
makes them balance a few summaries exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cme.actions.targets import Target
from cme.compute.backend import all_to_host, double
from cme.compute.blocks import one_blas_thread
from cme.compute.design import PerRow, Query, bound, together
from cme.compute.products import Block, Split
from cme.compute.ridge import Ridge
from cme.features.adaptive import INTERCEPT
from cme.nuisance import sketch
from cme.nuisance.direct import (
    REGRESSOR_CALLS,
    UnderTarget,
    under_target,
)
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.propensity import PropensityModel
from cme.nuisance.question import Question

FEW_ROWS = 50  # fewer effective rows can carry no summary but the constant
SUMMARY_PENALTY, RCOND = 1e-3, 1e-10  # the summaries are often collinear


class _Start(NamedTuple):
    """The starting weights s, before they are scaled to the target's mass. For each cell, `sums`
    holds Σs, Σs², and the number of rows that match and have an outcome; `features` is Φᵀs."""

    share: PerRow
    weights: PerRow
    gram: np.ndarray
    features: np.ndarray
    sums: np.ndarray


class _Lift(NamedTuple):
    """The scaled s, and the weights s (1 + φᵀθ). These parts are summed: s times each summary, the
    weights, and the matching rows; against the summaries in `moments`, and against the context
    and the action's vector in `columns`."""

    start: PerRow
    weights: PerRow
    moments: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True, eq=False)
class Weighting:
    """`weights`, of mean 1, and `share`, which is π(logged action), are on the logged rows.

    `columns` has the means of `under.columns` over the matching rows, and after weighting.
    `matches` counts, for each cell, the matching rows that have an outcome. `leftover` is the bias
    that the model's `Leftover` leaves under these weights, in standard units.
    """

    weights: np.ndarray
    share: np.ndarray
    under: UnderTarget
    columns: np.ndarray
    matches: np.ndarray
    leftover: float = 0.0


def weigh(model: OutcomeModel, questions: Sequence[Question]) -> list[Weighting]:
    """Answers questions that share a population, in two passes."""
    population, (theirs, folds) = questions[0].population, model.on(questions[0].population)
    calls = max(1, REGRESSOR_CALLS // population.n_rows)
    step = partial(under_target, model.predictor, calls, population.n_rows)
    columns = {"folds": folds, "uniforms": population.uniforms, "weights": population.weights}
    across = model.across_actions if model.is_log(population) else None
    targets = [theirs.sum(step, target=q.target, across=across, **columns) for q in questions]
    floors = [_floors(model, question) for question in questions]
    starts = list(map(partial(_start_of, model), questions, floors))
    leftovers = []
    if model.leftover.grids:
        own = model.leftover_by_row
        leftovers = [own, own if model.is_log(population) else theirs.sum(model.leftover)]
    together("Balancing", model.held_out, *targets, *starts, *dict.fromkeys(leftovers))

    sides = questions, [target.value for target in targets], [start.value for start in starts]
    levels = list(map(_levels, *sides))
    lifts = list(map(partial(_lift, model, across), *sides, levels, floors))
    together("Weighting", *lifts)
    found = [lift.value for lift in lifts]
    weightings = list(map(partial(_calibrate, model, across), *sides, levels, found))
    if not leftovers:
        return weightings
    on_log, on_target = (query.value.joined() for query in leftovers)
    wanted = np.mean(population.weights * on_target)
    gaps = (float(np.mean(each.weights * on_log) - wanted) for each in weightings)
    return [replace(each, leftover=gap) for each, gap in zip(weightings, gaps, strict=True)]


def cell_ridge(gram: np.ndarray, total: np.ndarray, square: np.ndarray, penalty: float) -> Ridge:
    """Φᵀ diag(s) Φ + λI for each cell, where λ is `penalty` rows of the typical starting weight.
    `total` and `square` are each cell's Σs and Σs²."""
    with one_blas_thread():
        return Ridge.factor(gram, (penalty * square / np.where(total > 0, total, 1))[:, None])


def _floors(model: OutcomeModel, question: Question) -> np.ndarray:
    """Those of the sketch of the starting weights."""
    log, rows, n_cells = model.log, model.log.sample, model.space.n_cells
    if log.n_rows <= sketch.FEWEST_ROWS:
        return np.zeros(n_cells)
    start = question.rows[rows] * model.seen[rows]
    start *= question.inverse if isinstance(question.inverse, float) else question.inverse[rows]
    if question.estimated:
        start /= model.sample_propensities
    if question.on_log is not None:
        start *= bound(question.on_log[rows], log.sample_frame).share(log.action[rows])
    sizes = n_cells, log.n_rows, model.predictor.features.width
    return sketch.OF_WEIGHTS.floors(start, model.cells.codes[rows], *sizes)


def _start_of(model: OutcomeModel, question: Question, floors: np.ndarray) -> Query[_Start]:
    query = model.design.sum(
        partial(_start, floors, model.logger if question.estimated else None),
        policy=question.on_log,
        action=model.log.action,
        cells=model.cells,
        folds=model.folds,
        rows=question.rows,
        inverse=question.inverse,
        seen=model.seen,
        uniforms=model.log.uniforms,
    )
    return replace(query, grams=model.space.n_cells)


def _start(
    floors: np.ndarray,
    logger: PropensityModel | None,
    block: Block,
    policy: Target | None,
    action: np.ndarray,
    cells: Split,
    folds: Split,
    rows: np.ndarray,
    inverse: np.ndarray | float,
    seen: np.ndarray,
    uniforms: np.ndarray,
) -> _Start:
    share = np.ones(len(action)) if policy is None else policy.share(action)
    start = share * rows * inverse * seen
    if logger:
        start /= logger.held_out(block, action, folds).joined()
    sums = np.array(
        [np.bincount(cells.codes, s, *cells.shape) for s in (start, start**2, start > 0)]
    )
    gram = block.gram(sketch.OF_WEIGHTS(start, floors[cells.codes], uniforms), cells)
    if floors.any():
        features = block.cross(start[:, None], cells)
    else:  # the first feature is constant, so the Gram matrix of all the rows holds Φᵀs
        features = block.featurizer.mixed(gram[:, :, :1].astype(float)) / INTERCEPT
    return _Start(PerRow([share]), PerRow([start]), gram, features[..., 0], sums)


def _levels(question: Question, under: UnderTarget, start: _Start) -> np.ndarray:
    """For each cell, what scales the starting weights to the target's mass."""
    n, totals = len(question.rows), start.sums[0]
    if question.on_log is None:  # only the cells' totals are known
        return n * under.cell_mass / np.where(totals > 0, totals, 1)
    return np.full(len(totals), n / (totals.sum() or 1.0))


def _lift(
    model: OutcomeModel,
    across: np.ndarray | None,
    question: Question,
    under: UnderTarget,
    start: _Start,
    level: np.ndarray,
    floors: np.ndarray,
) -> Query[_Lift]:
    used = np.flatnonzero(start.sums[0])
    gram = model.design.featurizer.mixed_gram(start.gram[used]) * level[used, None, None]
    total, square = start.sums[0, used] * level[used], start.sums[1, used] * level[used] ** 2
    # A penalty of at least the floor keeps the step short along what the sketch has missed.
    square = np.maximum(square, total * (floors * level)[used] / question.penalty)
    imbalance = (model.log.n_rows * under.features - level[:, None] * start.features)[used]
    theta = np.zeros_like(under.features)
    if len(used):
        theta[used] = cell_ridge(gram, total, square, question.penalty).solve(imbalance)
    return model.design.sum(
        partial(_lifted, theta[:, :, None], level),
        cells=model.cells,
        share=start.share.joined(),
        start=start.weights.joined(),
        kernel=model.predictions,
        across=across,
        rows=question.rows,
    )


def _lifted(
    theta: np.ndarray,
    level: np.ndarray,
    block: Block,
    cells: Split,
    share: np.ndarray,
    start: np.ndarray,
    kernel: np.ndarray,
    across: np.ndarray | None,
    rows: np.ndarray,
) -> _Lift:
    xp, put = block.featurizer.backend.xp, block.featurizer.backend.put
    scaled = start * level[cells.codes]
    start, share = put(scaled), put(share)
    weights = start * (1 + block.predict(theta, cells)[:, 0])
    # The constant, π, and π times the kernel's predictions: a good policy's own probabilities say
    # much about the outcome. For doses and slates, π counts as 1 here.
    more = [] if across is None else [share * put(each) for each in across.T]
    summaries = [xp.ones_like(share), share, share * put(kernel), *more]
    parts = xp.stack([*(each * start for each in summaries), weights, share * put(rows)])
    vectors = [] if block.vectors is None else [put(block.vectors)]
    columns = xp.concat([parts @ double(each) for each in (block.x, *vectors)], axis=1)
    weights, *sums = all_to_host(weights, parts @ xp.stack(summaries).T, columns)
    return _Lift(PerRow([scaled]), PerRow([weights]), *sums)


def _calibrate(
    model: OutcomeModel,
    across: np.ndarray | None,
    question: Question,
    under: UnderTarget,
    start: _Start,
    level: np.ndarray,
    lift: _Lift,
) -> Weighting:
    """Balances the summaries."""
    wanted = (
        under.summaries[[0, 0, 1]] if question.on_log is None else np.delete(under.summaries, 1)
    )
    effective_rows = (start.sums[0] @ level) ** 2 / (start.sums[1] @ level**2 or 1.0)
    used, shift = slice(1 if effective_rows < FEW_ROWS else len(wanted)), np.zeros(len(wanted))
    square = lift.moments[: len(wanted)].copy()
    square[1:, 1:] += SUMMARY_PENALTY * np.diag(np.diag(square)[1:])
    imbalance = model.log.n_rows * wanted - lift.moments[-2]
    shift[used] = np.linalg.lstsq(square[used, used], imbalance[used], rcond=RCOND)[0]

    share, kernel = start.share.joined(), model.predictions
    more = 0.0 if across is None else across @ shift[3:]
    factor = shift[0] + share * (shift[1] + shift[2] * kernel + more)
    weights = lift.weights.joined() + lift.start.joined() * factor
    mix = np.array([[*0 * shift, 0, 1], [*shift, 1, 0]])  # of `_Lift`'s parts: before, and after
    totals = mix @ lift.moments[:, :1]
    columns = mix @ lift.columns / np.where(totals, totals, 1)
    return Weighting(weights, share, under, columns, start.sums[2])
