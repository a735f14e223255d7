"""The counterfactual mean embedding's weights, for several questions in shared passes.

1. They start from sᵢ = π(aᵢ|xᵢ) / pᵢ, scaled to the target's mass.
2. They are balanced: wᵢ = sᵢ (1 + φᵢᵀθ), where for each discrete action

       θ = (Φᵀ diag(s) Φ + λI)⁻¹ (nμ − Φᵀs),    and μ is the target's mean of the features.

3. They are calibrated: a last, small solve makes them balance a few summaries exactly.

Steps 1 and 2 take a pass over the log each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from cme.actions.targets import Target
from cme.compute.backend import all_to_host, double
from cme.compute.blocks import one_blas_thread
from cme.compute.design import Design, PerRow, Query, bound, together
from cme.compute.products import Block, Split
from cme.compute.ridge import Ridge
from cme.features.adaptive import INTERCEPT
from cme.nuisance import sketch
from cme.nuisance.direct import REGRESSOR_CALLS, UnderTarget, under_target
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.propensity import PropensityModel
from cme.nuisance.question import PENALTY, Question

FEW_ROWS = 50  # fewer effective rows can carry no summary but the constant
SUMMARY_PENALTY, RCOND = 1e-3, 1e-10  # the summaries are often collinear


@dataclass(frozen=True, eq=False)
class Weighting:
    """The answer of `weigh` to one question.

    Attributes:
        weights: (n,), of mean 1, on the logged rows.
        share: (n,): π(logged action).
        under: The outcome model under the target.
        columns: (2, d): the means of `under.columns` over the matching rows, and after weighting.
        matches: For each cell, the number of matching rows that have an outcome.
        leftover: The bias that the model's `Leftover` leaves under the weights, in standard units.
    """

    weights: np.ndarray
    share: np.ndarray
    under: UnderTarget
    columns: np.ndarray
    matches: np.ndarray
    leftover: float


def weigh(nuisances: Nuisances, questions: Sequence[Question]) -> list[Weighting]:
    """Answers questions that share a population, in two passes."""
    outcome, population = nuisances.outcome, questions[0].population
    design, folds = nuisances.data.on(population)
    leftovers = []
    if outcome.leftover.grids:
        leftovers = [outcome.leftover_by_row] * 2
        if not nuisances.data.is_log(population):
            leftovers[1] = design.sum(outcome.leftover)

    problems = [_Balancing(nuisances, question, design, folds) for question in questions]
    first_pass = [each.under for each in problems] + [each.start for each in problems]
    together("Balancing", outcome.held_out, *first_pass, *dict.fromkeys(leftovers))
    together("Weighting", *(each.balanced for each in problems))
    weightings = [each.calibrated() for each in problems]
    if not leftovers:
        return weightings

    on_log, on_target = (query.value.joined() for query in leftovers)
    wanted = np.mean(population.weights * on_target)
    return [replace(w, leftover=float(np.mean(w.weights * on_log) - wanted)) for w in weightings]


def balance(
    design: Design, start: np.ndarray, *, target_mean: np.ndarray, penalty: float = PENALTY
) -> np.ndarray:
    """Step 2 alone, for a design of your own: (n,) weights of mean 1 near `start`, under which the
    features average to `target_mean`, (r,)."""
    start = start / start.mean()
    gram, sums = design.gram(start), design.cross(start[:, None])
    together("Balancing", gram, sums)
    total, square = np.array([[start.sum()], [start @ start]])
    ridge = cell_ridge(gram.value[None], total=total, square=square, penalty=penalty)
    theta = ridge.solve(len(start) * target_mean[:, None] - sums.value)
    return start * (1 + design.apply(theta).value.joined()[:, 0])


def cell_ridge(gram: np.ndarray, *, total: np.ndarray, square: np.ndarray, penalty: float) -> Ridge:
    """Φᵀ diag(s) Φ + λI for each cell, where λ is `penalty` rows of the typical starting weight.
    `total` and `square` are each cell's Σs and Σs²."""
    with one_blas_thread():
        return Ridge.factor(gram, (penalty * square / np.where(total > 0, total, 1))[:, None])


class _Start(NamedTuple):
    """Each row's π(logged action) and unscaled starting weight s. For each cell: Φᵀ diag(s) Φ, Φᵀs,
    Σs, Σs², and the number of rows that match and have an outcome."""

    share: PerRow
    weights: PerRow
    gram: np.ndarray
    features: np.ndarray
    total: np.ndarray
    square: np.ndarray
    matches: np.ndarray


class _Balanced(NamedTuple):
    """Each row's scaled s, and its weight s (1 + φᵀθ). The sums have a row for s times each
    summary, one for the weights and one for the matching rows: against the summaries in `moments`,
    and against the context and the action's vector in `columns`."""

    start: PerRow
    weights: PerRow
    moments: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True, eq=False)
class _Balancing:
    """One question's weights, step by step. The queries wait for a pass. `design` and `folds` are
    those of the question's population."""

    nuisances: Nuisances
    question: Question
    design: Design
    folds: Split

    @property
    def across_actions(self) -> np.ndarray | None:
        is_log = self.nuisances.data.is_log(self.question.population)
        return self.nuisances.outcome.across_actions if is_log else None

    @cached_property
    def under(self) -> Query[UnderTarget]:
        """μ, with the model's predictions under the target."""
        population = self.question.population
        step = partial(
            under_target,
            predictor=self.nuisances.outcome.predictor,
            calls=max(1, REGRESSOR_CALLS // population.n_rows),
            n_rows=population.n_rows,
        )
        return self.design.sum(
            step,
            target=self.question.target,
            across=self.across_actions,
            folds=self.folds,
            uniforms=population.uniforms,
            weights=population.weights,
        )

    @cached_property
    def floors(self) -> np.ndarray:
        """For each cell, the starting weight below which a long log's rows are sampled for the
        Gram matrix. At 0 every row is kept."""
        data, question, log = self.nuisances.data, self.question, self.nuisances.log
        if log.n_rows <= sketch.FEWEST_ROWS:
            return np.zeros(data.space.n_cells)
        rows, inverse = log.sample, question.inverse
        start = question.rows[rows] * self.nuisances.outcome.seen[rows]
        start *= inverse if isinstance(inverse, float) else inverse[rows]
        if question.estimated and self.nuisances.propensities:
            start /= self.nuisances.propensities.on_sample
        if question.on_log is not None:
            start *= bound(question.on_log[rows], log.sample_frame).share(log.action[rows])
        width = data.design.featurizer.features.width
        return sketch.OF_WEIGHTS.floors(start, data.cells[rows], n_rows=log.n_rows, width=width)

    @cached_property
    def start(self) -> Query[_Start]:
        data, question = self.nuisances.data, self.question
        estimated = self.nuisances.propensities if question.estimated else None
        query = data.design.sum(
            partial(_start, floors=self.floors, model=estimated.model if estimated else None),
            policy=question.on_log,
            action=data.log.action,
            cells=data.cells,
            folds=data.folds,
            rows=question.rows,
            inverse=question.inverse,
            seen=self.nuisances.outcome.seen,
            uniforms=data.log.uniforms,
        )
        return replace(query, grams=data.space.n_cells)

    @cached_property
    def scale(self) -> np.ndarray:
        """For each cell, what takes the starting weights to the target's mass."""
        n, totals = self.nuisances.log.n_rows, self.start.value.total
        if self.question.on_log is None:  # only the cells' totals are known
            return n * self.under.value.cell_mass / np.where(totals > 0, totals, 1)
        return np.full(len(totals), n / (totals.sum() or 1.0))

    @cached_property
    def balanced(self) -> Query[_Balanced]:
        data, start, penalty = self.nuisances.data, self.start.value, self.question.penalty
        target_sums = data.log.n_rows * self.under.value.features
        theta = np.zeros_like(target_sums)
        if len(used := np.flatnonzero(start.total)):
            scale = self.scale[used]
            gram = data.design.featurizer.mixed_gram(start.gram[used]) * scale[:, None, None]
            total, square = start.total[used] * scale, start.square[used] * scale**2
            # A penalty of at least the floor keeps the step short along what the sketch has missed.
            square = np.maximum(square, total * self.floors[used] * scale / penalty)
            imbalance = target_sums[used] - scale[:, None] * start.features[used]
            ridge = cell_ridge(gram, total=total, square=square, penalty=penalty)
            theta[used] = ridge.solve(imbalance)
        return data.design.sum(
            partial(_balanced, theta=theta[:, :, None], scale=self.scale),
            cells=data.cells,
            share=start.share.joined(),
            start=start.weights.joined(),
            kernel=self.nuisances.outcome.kernel_predictions,
            across=self.across_actions,
            rows=self.question.rows,
        )

    def calibrated(self) -> Weighting:
        """wᵢ + sᵢ · summariesᵢᵀ shift, where the shift gives the summaries the target's means."""
        under, start, balanced = self.under.value, self.start.value, self.balanced.value
        wanted = under.summaries
        if self.question.on_log is None:  # π is not known on the logged rows, and counts as 1
            wanted = np.array([wanted[0], wanted[0], under.kernel_mean])
        square = balanced.moments[: len(wanted)].copy()
        square[1:, 1:] += SUMMARY_PENALTY * np.diag(np.diag(square)[1:])
        imbalance = self.nuisances.log.n_rows * wanted - balanced.moments[-2]
        effective_rows = (start.total @ self.scale) ** 2 / (start.square @ self.scale**2 or 1.0)
        used, shift = slice(1 if effective_rows < FEW_ROWS else len(wanted)), np.zeros(len(wanted))
        shift[used] = np.linalg.lstsq(square[used, used], imbalance[used], rcond=RCOND)[0]

        share, kernel = start.share.joined(), self.nuisances.outcome.kernel_predictions
        across = 0.0 if self.across_actions is None else self.across_actions @ shift[3:]
        factor = shift[0] + share * (shift[1] + shift[2] * kernel + across)
        weights = balanced.weights.joined() + balanced.start.joined() * factor

        sums = np.column_stack([balanced.moments[:, 0], balanced.columns])  # the totals first
        sums = np.array([sums[-1], sums[-2] + shift @ sums[:-2]])  # matching rows, and weights
        columns = sums[:, 1:] / np.where(sums[:, :1], sums[:, :1], 1)
        return Weighting(weights, share, under, columns, matches=start.matches, leftover=0.0)


def _start(
    block: Block,
    *,
    floors: np.ndarray,
    model: PropensityModel | None,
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
    if model:
        start /= model.held_out(block, action, folds).joined()
    gram = block.gram(sketch.OF_WEIGHTS(start, floors[cells.codes], uniforms), cells)
    if floors.any():
        features = block.cross(start[:, None], cells)
    else:  # the first feature is constant, so the Gram matrix of all the rows holds Φᵀs
        features = block.featurizer.mixed(gram[:, :, :1].astype(float)) / INTERCEPT
    return _Start(
        share=PerRow([share]),
        weights=PerRow([start]),
        gram=gram,
        features=features[..., 0],
        total=cells.sums(start),
        square=cells.sums(start**2),
        matches=cells.sums(start > 0),
    )


def _balanced(
    block: Block,
    *,
    theta: np.ndarray,
    scale: np.ndarray,
    cells: Split,
    share: np.ndarray,
    start: np.ndarray,
    kernel: np.ndarray,
    across: np.ndarray | None,
    rows: np.ndarray,
) -> _Balanced:
    xp, put = block.featurizer.backend.xp, block.featurizer.backend.put
    scaled = start * scale[cells.codes]
    start, share = put(scaled), put(share)
    weights = start * (1 + block.predict(theta, cells)[:, 0])
    # The constant, π, and π times the kernel's predictions: a good policy's own probabilities say
    # much about the outcome. For doses and slates, π counts as 1 here.
    more = [] if across is None else [share * put(each) for each in across.T]
    summaries = [xp.ones_like(share), share, share * put(kernel), *more]
    parts = xp.stack([*(each * start for each in summaries), weights, share * put(rows)])
    vectors = [] if block.vectors is None else [put(block.vectors)]
    columns = xp.concat([parts @ double(each) for each in (block.x, *vectors)], axis=1)
    weights, moments, columns = all_to_host(weights, parts @ xp.stack(summaries).T, columns)
    return _Balanced(PerRow([scaled]), PerRow([weights]), moments, columns)
