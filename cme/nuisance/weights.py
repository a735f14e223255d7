"""Step 6 of the method: the counterfactual mean embedding's weights on the logged rows.

1. They start from sᵢ = π(aᵢ | xᵢ) / pᵢ, where pᵢ is the propensity, scaled to a mean of 1.
2. They are balanced: wᵢ = sᵢ (1 + φᵢᵀθ), where for each discrete action

       θ = (Φᵀ diag(s) Φ + λI)⁻¹ (nμ − Φᵀs),    and μ is the target's mean of the features.

3. They are calibrated: wᵢ gains sᵢ gᵢᵀδ, where δ gives a few summaries g their target means.

The summaries are 1, π and π times the kernel's prediction, all at the logged action. A good
policy's own probabilities say much about the outcome. Steps 1 and 2 take a pass over the log each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from cme.actions.targets import Target
from cme.compute.blocks import one_blas_thread
from cme.compute.design import Deferred, Design, Query, together
from cme.compute.products import Split
from cme.compute.ridge import Ridge
from cme.data.population import Population
from cme.inference.bias import beyond_chance
from cme.nuisance import sketch
from cme.nuisance.direct import REGRESSOR_CALLS, UnderTarget, under_target
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import PENALTY, Question, on_sample
from cme.nuisance.weight_sums import BalancedSums, StartSums, balanced_sums, start_sums

FEW_ROWS = 50  # fewer effective rows can carry no summary but the constant
SUMMARY_PENALTY = 1e-3  # of each summary's sum of squares, since they are often collinear


@dataclass(frozen=True, eq=False)
class Weighting:
    """The balancing weights for one question, and what the passes that made them also summed.

    Attributes:
        weights: (n,), of mean 1, on the logged rows.
        share: (n,): π(aᵢ | xᵢ), the target's probability of each logged action. A row *matches*
            the target as far as this is above 0.
        under: The outcome model under the target.
        under_on_log: The same on the logged rows. For another population, only doses have it.
        columns: (2, d): the means of the encoded context and action, over the matching rows and
            after weighting. The target's are `under.columns`.
        matches: For each discrete action, the number of matching rows that have an outcome.
        leftover: The bias that the model's `Leftover` leaves under the weights, in standard units.
        source_shares: Each pooled source's share of the population, if the weights were evened.
    """

    weights: np.ndarray
    share: np.ndarray
    under: UnderTarget
    under_on_log: UnderTarget | None
    columns: np.ndarray
    matches: np.ndarray
    leftover: float = 0.0
    source_shares: np.ndarray | None = None


def weigh(nuisances: Nuisances, questions: Sequence[Question]) -> list[Weighting]:
    """The weights for each of some questions on one population. They share two passes."""
    outcome = nuisances.outcome
    population = questions[0].population
    design, folds = nuisances.data.on(population)
    problems = [_Balancing(nuisances, question, design, folds) for question in questions]

    first_pass: list[Query] = [outcome.held_out]
    first_pass += [each.under for each in problems]
    first_pass += [each.start for each in problems]
    if not nuisances.data.is_log(population):
        first_pass += [each.under_on_log for each in problems if each.under_on_log]
    if outcome.leftover.grids:
        pattern_on_log = pattern_on_population = outcome.leftover_by_row
        first_pass.append(pattern_on_log)
        if not nuisances.data.is_log(population):
            pattern_on_population = design.sum(outcome.leftover)
            first_pass.append(pattern_on_population)
    together("Balancing", *first_pass)
    together("Weighting", *(each.balanced for each in problems))
    weightings = [each.calibrated() for each in problems]
    if not outcome.leftover.grids:
        return weightings

    # Weights that balanced the pattern which the model missed would give it the population's mean.
    pattern = pattern_on_log.value.joined()
    target_mean = np.mean(population.weights * pattern_on_population.value.joined())
    gaps = (_imbalance(each.weights * pattern - target_mean) for each in weightings)
    return [replace(each, leftover=gap) for each, gap in zip(weightings, gaps, strict=True)]


def _imbalance(terms: np.ndarray) -> float:
    """The mean of (n,) terms, beyond chance. The sampling error already holds an imbalance that
    comes by chance, as in an experiment."""
    return beyond_chance(float(np.mean(terms)), variance=np.var(terms) / len(terms))


def balance(design: Design, start: np.ndarray, *, target_means: np.ndarray) -> np.ndarray:
    """Step 2 alone, for m targets that share their starting weights s and so one Gram matrix:

        θ = (Φᵀ diag(s) Φ + λI)⁻¹ (nμ − Φᵀs),    wᵢ = sᵢ (1 + φᵢᵀθ)

    `start` is s, (n,) and of mean 1. `target_means` is μ, (r, m). The weights are (n, m).
    """
    gram = design.gram(start)
    sums = design.cross(start[:, None])
    together("Balancing", gram, sums)
    ridge = cell_ridge(
        gram.value[None],
        total=np.array([start.sum()]),
        square=np.array([start @ start]),
        penalty=PENALTY,
    )
    theta = ridge.solve(len(start) * target_means - sums.value)
    return start[:, None] * (1 + design.apply(theta).value.joined())


def cell_ridge(gram: np.ndarray, *, total: np.ndarray, square: np.ndarray, penalty: float) -> Ridge:
    """Factors Φᵀ diag(s) Φ + λI for each of C discrete actions, with λ = `penalty` × Σs² / Σs.

    So the penalty is counted in rows of the typical starting weight s. `gram` is (C, r, r), and
    `total` and `square` are (C,): each action's Σs and Σs².
    """
    with one_blas_thread():
        return Ridge.factor(gram, (penalty * square / np.where(total > 0, total, 1))[:, None])


@dataclass(frozen=True, eq=False)
class _Balancing:
    """One question's weights, step by step. Each `Query` waits for a pass, which `weigh` shares
    between questions. `design` and `folds` are those of the question's population."""

    nuisances: Nuisances
    question: Question
    design: Design
    folds: Split

    @property
    def across_actions(self) -> np.ndarray | None:
        """(n, 2): two more summaries, which are known on the log's own population alone."""
        is_log = self.nuisances.data.is_log(self.question.population)
        return self.nuisances.outcome.across_actions if is_log else None

    @cached_property
    def under(self) -> Query[UnderTarget]:
        """The target's mean features μ, with the model's predictions under the target."""
        question = self.question
        return self._under(question.target, question.population, self.design, self.folds)

    @cached_property
    def under_on_log(self) -> Query[UnderTarget] | None:
        """The same on the logged rows, where a bend about the policy's dose can be measured."""
        data = self.nuisances.data
        if data.is_log(self.question.population):
            return self.under
        if data.space.kind != "continuous" or self.question.on_log is None:
            return None
        return self._under(self.question.on_log, data.log, data.design, data.folds)

    def _under(
        self,
        target: Target | Deferred[Target],
        population: Population,
        design: Design,
        folds: Split,
    ) -> Query[UnderTarget]:
        step = partial(
            under_target,
            predictor=self.nuisances.outcome.predictor,
            calls=max(1, REGRESSOR_CALLS // population.n_rows),
            n_rows=population.n_rows,
        )
        return design.sum(
            step,
            target=target,
            across=self.across_actions,
            folds=folds,
            uniforms=population.uniforms,
            weights=population.weights,
        )

    @cached_property
    def floors(self) -> np.ndarray:
        """For each discrete action, the starting weight below which a long log's rows are sampled
        for the Gram matrix. At 0 every row is kept."""
        data = self.nuisances.data
        log = data.log
        question = self.question
        if log.n_rows <= sketch.FEWEST_ROWS:
            return np.zeros(data.space.n_cells)
        rows = log.sample
        start = question.rows[rows] * self.nuisances.outcome.seen[rows]
        start *= question.inverse if isinstance(question.inverse, float) else question.inverse[rows]
        if question.estimated and self.nuisances.propensities:
            start /= self.nuisances.propensities.on_sample
        if question.on_log is not None:
            start *= on_sample(question.on_log, log).share(log.action[rows])
        width = data.design.featurizer.features.width
        return sketch.OF_WEIGHTS.floors(start, data.cells[rows], n_rows=log.n_rows, width=width)

    @cached_property
    def start(self) -> Query[StartSums]:
        """Step 1: the starting weights, and their sums."""
        data = self.nuisances.data
        question = self.question
        estimated = self.nuisances.propensities if question.estimated else None
        query = data.design.sum(
            partial(start_sums, floors=self.floors, model=estimated.model if estimated else None),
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
        """For each discrete action, the factor that brings the starting weights to a mean of 1."""
        n_rows = self.nuisances.log.n_rows
        totals = self.start.value.total
        if self.question.on_log is None:  # π is not in the weights, so each action gets its mass
            return n_rows * self.under.value.cell_mass / np.where(totals > 0, totals, 1)
        return np.full(len(totals), n_rows / (totals.sum() or 1.0))

    def _theta(self) -> np.ndarray:
        """θ = (Φᵀ diag(s) Φ + λI)⁻¹ (nμ − Φᵀs), (C, r). It is 0 for an action with no weight."""
        data = self.nuisances.data
        start = self.start.value
        penalty = self.question.penalty
        target_sums = data.log.n_rows * self.under.value.features
        theta = np.zeros_like(target_sums)
        used = np.flatnonzero(start.total)
        if not len(used):
            return theta
        scale = self.scale[used]
        gram = data.design.featurizer.mixing.of_gram(start.gram[used]) * scale[:, None, None]
        total = start.total[used] * scale
        square = start.square[used] * scale**2
        # With λ at least the floor, the step stays short along whatever the sketch has missed.
        square = np.maximum(square, total * self.floors[used] * scale / penalty)
        imbalance = target_sums[used] - scale[:, None] * start.features[used]
        theta[used] = cell_ridge(gram, total=total, square=square, penalty=penalty).solve(imbalance)
        return theta

    @cached_property
    def balanced(self) -> Query[BalancedSums]:
        """Step 2: the balanced weights, and the sums that step 3 needs."""
        data = self.nuisances.data
        return data.design.sum(
            partial(balanced_sums, theta=self._theta()[:, :, None], scale=self.scale),
            cells=data.cells,
            share=self.start.value.share.joined(),
            start=self.start.value.weights.joined(),
            kernel=self.nuisances.outcome.kernel_predictions,
            across=self.across_actions,
            rows=self.question.rows,
        )

    def _shift(self) -> np.ndarray:
        """δ = (Σ s g gᵀ)⁻¹ (n × the target's mean of g − Σ w g), (k,), for the summaries g."""
        under = self.under.value
        start = self.start.value
        balanced = self.balanced.value
        target_means = under.summaries
        if self.question.on_log is None:  # π is not known on the logged rows, and counts as 1
            target_means = np.array([target_means[0], target_means[0], under.kernel_mean])
        imbalance = self.nuisances.log.n_rows * target_means - balanced.summary_sums
        gram = balanced.summary_gram.copy()
        gram[1:, 1:] += SUMMARY_PENALTY * np.diag(np.diag(gram)[1:])

        effective_rows = (start.total @ self.scale) ** 2 / (start.square @ self.scale**2 or 1.0)
        used = slice(1) if effective_rows < FEW_ROWS else slice(None)
        shift = np.zeros(len(target_means))
        shift[used] = np.linalg.lstsq(gram[used, used], imbalance[used], rcond=1e-10)[0]
        return shift

    def calibrated(self) -> Weighting:
        """Step 3: the weights wᵢ + sᵢ gᵢᵀδ. It takes no pass."""
        balanced = self.balanced.value
        shift = self._shift()
        share = self.start.value.share.joined()
        kernel = self.nuisances.outcome.kernel_predictions
        across = 0.0 if self.across_actions is None else self.across_actions @ shift[3:]
        change = shift[0] + share * (shift[1] + shift[2] * kernel + across)  # gᵀδ

        by_final_weights = balanced.columns_by_weights + shift @ balanced.columns_by_summary
        sums = np.array([balanced.columns_by_share, by_final_weights])
        totals = sums[:, :1]
        return Weighting(
            weights=balanced.weights.joined() + balanced.start.joined() * change,
            share=share,
            under=self.under.value,
            under_on_log=self.under_on_log.value if self.under_on_log else None,
            columns=sums[:, 1:] / np.where(totals, totals, 1),
            matches=self.start.value.matches,
        )
