"""The outcome model and the weights when the confounder is hidden: instruments and proxies.

For an instrument, Φ holds features of (context, treatment) and Ψ of (context, instrument). For
proxies, Φ holds (context, treatment, outcome proxy) and Ψ (context, treatment, treatment proxy).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cme.actions import Discrete
from cme.compute.backend import to_host
from cme.compute.design import Design, PerRow, together
from cme.compute.products import Block, Featurizer, Split
from cme.data.log import Log
from cme.designs.two_stage.stages import FirstStage, SecondStage, Sums, others, widened
from cme.features.choice import choose_features, most_features
from cme.features.two_stage import ContextFeatures, TwoStageFeatures
from cme.inference.scores import Scores, effective_size
from cme.nuisance.settings import Settings

FOLDS = 5  # more cost a solve each, and gain little
AXIS_ROWS = 5_000  # of the sample, on which the features are centred and scaled


@dataclass(frozen=True, eq=False)
class TwoStageScores(Scores):
    """Scores whose allowance is for what the penalties hide. It is the norm of `bias`, which is
    linear in the target, so that what two estimates share cancels in their difference."""

    bias: np.ndarray = field(default_factory=lambda: np.zeros(1))

    @property
    def bias_allowance(self) -> float:
        return float(np.linalg.norm(self.bias))

    def __add__(self, other: Scores | float | np.ndarray) -> TwoStageScores:
        total, extra = super().__add__(other), getattr(other, "bias", 0.0)
        return replace(self, values=total.values, bias=self.bias + extra)

    def __mul__(self, factor: float) -> TwoStageScores:
        return replace(self, values=self.values * factor, bias=self.bias * factor)


class Intervention(NamedTuple):
    """Gives everyone the encoded `treatment` or, as a `shift`, adds it to their own."""

    treatment: np.ndarray
    shift: bool = False


class Weighted(NamedTuple):
    """The mean outcome under an intervention, and each row's weight in it."""

    scores: Scores
    weights: np.ndarray


class Partialled(NamedTuple):
    """Out of fold, for some columns: what the exogenous features leave of them, and the part of
    that which the instrument predicts."""

    left: np.ndarray
    predicted: np.ndarray


def _worth(log: Log) -> float:
    """The independent rows that the log is worth: between its groups and its rows, if grouped."""
    rows = effective_size(log.weights)
    return rows if log.groups is None else float(np.sqrt(rows * min(rows, log.groups.max() + 1)))


def _intervene(
    features: TwoStageFeatures,
    h: np.ndarray,
    interventions: Sequence[Intervention],
    block: Block,
    folds: Split,
    weights: np.ndarray,
) -> tuple[np.ndarray, PerRow]:
    """Under each intervention: the sum of Φ, and each row's prediction by its fold's model."""
    assert block.vectors is not None
    put, own = block.featurizer.put, features.treatment.columns
    context, sums, predictions = features.context(put(block.x)), [], []
    for treatment, shift in interventions:
        v = block.vectors.copy()
        v[:, own] = treatment + shift * v[:, own]
        phi = features.joined(context, put(v), instrument=False)
        sums.append(to_host(put(weights) @ phi))
        predictions.append(to_host(phi @ put(h.T))[np.arange(len(v)), folds.codes])
    return np.column_stack(sums), PerRow([np.column_stack(predictions)])


@dataclass(frozen=True, eq=False)
class TwoStageModel:
    """The fit to the outcome, standardised by `centre` and `scale`, as its `residuals` are."""

    log: Log
    features: TwoStageFeatures
    design: Design
    folds: Split
    solve: SecondStage
    centre: float
    scale: float
    residuals: np.ndarray

    @classmethod
    def fit(cls, log: Log, variables: Sequence[np.ndarray], settings: Settings) -> TwoStageModel:
        """`variables` are the encoded treatment, instrument and, if any, outcome proxy."""
        y, rows = log.y[:, 0], log.sample[:AXIS_ROWS]
        centre, scale = float(y.mean()), float(y.std()) or 1.0
        y, fold = (y - centre) / scale, log.folds(FOLDS)
        folds = Split(fold, (int(fold.max()) + 1,))

        # Features. A context column is relevant if it moves the outcome or the treatment.
        space, codes = Discrete.fit(np.zeros(log.n_rows, np.int8))
        pilot = replace(log, action=codes, y=np.column_stack([y, variables[0]]))
        base = choose_features(
            pilot,
            space,
            column=0,
            room=most_features(FOLDS, 1),
            kernel=settings.kernel,
            seed=settings.seed,
        )
        x, rng = (
            log.encoder(log.sample_frame.iloc[:AXIS_ROWS]),
            np.random.default_rng(settings.seed),
        )
        context = ContextFeatures.fit(base, x, _worth(log))
        features = TwoStageFeatures.fit(context, x, [v[rows] for v in variables], rng)
        featurizer = Featurizer(features, log.encoder, settings.backend)
        vectors, scratch = np.hstack(variables), 2 * max(base.width, x.shape[1])
        design = Design(log.table.source, featurizer, vectors, settings.budget, scratch)

        # Both stages, for each fold from the other folds' sums.
        gram = design.gram(log.weights, folds)
        cross = design.cross((log.weights * y)[:, None], folds)
        together("Fitting the two stages", gram, cross)
        sums = Sums(gram.value, cross.value, float(np.mean(log.weights * y**2)), features.blocks)
        solve = SecondStage.fit(FirstStage.fit(sums.steadied()))
        fitted = design.apply(widened(solve.h, sums.model), folds).value.joined()[:, 0]
        return cls(log, features, design, folds, solve, centre, scale, y - fitted)

    @property
    def sums(self) -> Sums:
        return self.solve.first.sums

    def apply(self, coefficients: np.ndarray) -> np.ndarray:
        return self.design.apply(coefficients, self.folds).value.joined()

    def scores(self, psi: np.ndarray) -> Scores:
        return Scores.of(psi, self.log.groups, self.log.weights, self.log.uniforms)

    def under(self, interventions: Sequence[Intervention]) -> list[Weighted]:
        """score = the model's prediction under the intervention + weight × residual."""
        log = self.log
        step = partial(_intervene, self.features, self.solve.h[:, :, 0], interventions)
        sums, predictions = self.design.sum(step, folds=self.folds, weights=log.weights).value
        coefficients, biases = self.solve.balance(sums / log.n_rows)
        each = zip(predictions.joined().T, self.apply(coefficients).T, biases.T, strict=True)
        found = []
        for predicted, weights, bias in each:
            scores = TwoStageScores(**vars(self.scores(predicted + weights * self.residuals)))
            scores = replace(scores, bias=bias) * self.scale + self.centre
            found.append(Weighted(scores, weights * log.weights))
        return found

    def left_by(self, on: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """What the masked features leave of some (n, m) columns, out of fold."""
        cross = others(self.design.cross(columns * self.log.weights[:, None], self.folds).value)
        fit = self.sums.factor(on, self.solve.first.penalty).solve(cross[:, on])
        return np.asarray(columns - self.apply(widened(fit, on)))

    def partial_out(self, columns: np.ndarray) -> Partialled:
        """The first stage of any (n, m) columns."""
        sums, penalty = self.sums, self.solve.first.penalty
        cross = others(self.design.cross(columns * self.log.weights[:, None], self.folds).value)
        without, with_it = (
            widened(sums.factor(on, penalty).solve(cross[:, on]), on)
            for on in (sums.exogenous, sums.instruments)
        )
        known, predicted = np.hsplit(self.apply(np.dstack([without, with_it - without])), 2)
        return Partialled(columns - known, predicted)
