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
from cme.compute.backend import Array, namespace, to_host
from cme.compute.blocks import one_blas_thread
from cme.compute.design import Design, PerRow, together
from cme.compute.products import Block, Featurizer, Split
from cme.compute.ridge import Ridge
from cme.data.log import Log
from cme.designs.two_stage.first_stage import FirstStage, FoldSums, zero_padded
from cme.designs.two_stage.outline import Outline
from cme.designs.two_stage.second_stage import SecondStage
from cme.estimation.allowance import faintness
from cme.features.choice import PILOT_OUTCOMES, choose_features, most_features
from cme.features.two_stage.context import ContextFeatures
from cme.features.two_stage.stages import Part, TwoStageFeatures
from cme.inference.bias import Allowance, BiasSigns, WeightedResiduals
from cme.inference.scores import Scores, doubly_robust, effective_size
from cme.nuisance.settings import Settings
from cme.nuisance.terms import TermProblem

FOLDS = 5  # more cost a solve each, and gain little
CURVE_GROWTH = 1.6  # × √rows curves of the context; they are unpenalised, so few
MOST_CURVES = 150
TERM_GROWTH = 2.0  # × √rows features of the learned kernel's terms
MOST_TERMS = 300
AXIS_ROWS = 5_000  # of the sample, on which the features are centred and scaled


class Intervention(NamedTuple):
    """Gives everyone the encoded `treatment` or, as a `shift`, adds it to their own."""

    treatment: np.ndarray
    shift: bool = False


class WeightedScores(NamedTuple):
    """The mean outcome under an intervention, and each row's weight in it."""

    scores: Scores
    weights: np.ndarray


class Partialled(NamedTuple):
    """The first stage of some (n, m) columns, out of fold.

    `residuals` is what the exogenous features leave of them, and `predicted` is the part of that
    which the instrument predicts.
    """

    residuals: np.ndarray
    predicted: np.ndarray

    def of(self, columns: slice) -> Partialled:
        return Partialled(self.residuals[:, columns], self.predicted[:, columns])

    def along(self, mix: np.ndarray) -> Partialled:
        """The first stage of one mix of the columns, with (m,) coefficients."""
        return Partialled(self.residuals @ mix[:, None], self.predicted @ mix[:, None])

    @property
    def products(self) -> np.ndarray:
        """(n,): residuals · predicted. Their mean is the variance that the instrument explains."""
        return np.asarray(np.vecdot(self.residuals, self.predicted))


def _effective_rows(log: Log) -> float:
    """The rows' effective sample size; with groups, its geometric mean with their number."""
    rows = effective_size(log.weights)
    return rows if log.groups is None else float(np.sqrt(rows * min(rows, log.groups.max() + 1)))


def _less_proxy(log: Log, y: np.ndarray, *, x: np.ndarray, proxy: np.ndarray) -> np.ndarray:
    """The (n,) outcome less the (n, k) outcome proxy's part in a linear fit, standardised. `x`
    holds the sample's contexts.

    The model subtracts the proxy from y, so the proxy's own patterns confound too. And without the
    hidden cause's noise, fainter ones show.
    """
    rows = log.sample[:AXIS_ROWS]
    inputs = np.column_stack([proxy[rows], x[:AXIS_ROWS], np.ones(len(rows))])
    weighted = inputs.T * log.weights[rows]
    slopes = Ridge.factor(weighted @ inputs, 1.0).solve(weighted @ y[rows])
    left = y - proxy @ slopes[: proxy.shape[1]]
    return left / (left.std() or 1.0)


def _context_features(
    problem: TermProblem, treatment: np.ndarray, folds: Split, settings: Settings
) -> ContextFeatures:
    """The user's kernel, or else a Gaussian one with the terms and level effects that the log
    shows. A column is relevant to the Gaussian if it moves the outcome or the treatment."""
    log = problem.log
    terms = []
    root = _effective_rows(problem.log) ** 0.5
    space, codes = Discrete.fit(np.zeros(log.n_rows, np.int8))
    base = choose_features(
        replace(log, action=codes, y=np.column_stack([problem.y, treatment])),
        space,
        column=0,
        room=most_features(FOLDS, 1),
        kernel=settings.kernel,
        seed=settings.seed,
    )
    if settings.kernel is None:
        rows, _ = problem.searched()
        found = problem.terms(
            other_outcomes=treatment[rows, :PILOT_OUTCOMES],
            groups=None if log.groups is None else log.groups[rows],
            most_features=int(min(TERM_GROWTH * root, MOST_TERMS)),
        )
        encoding = Featurizer(base, log.encoder, settings.backend)
        cells = Split.of(codes)
        levels = problem.levels(found, encoding, folds=folds, cells=cells, budget=settings.budget)
        terms = [*found.terms, *levels.terms]
    n_curves = int(min(CURVE_GROWTH * root, MOST_CURVES))
    return ContextFeatures.fit(base, terms, problem.sample_x[:AXIS_ROWS], n_curves=n_curves)


def _intervene(
    features: TwoStageFeatures,
    h: np.ndarray,
    interventions: Sequence[Intervention],
    block: Block,
    folds: Split,
    weights: np.ndarray,
) -> tuple[np.ndarray, PerRow]:
    """On one block, for m interventions: Φᵀ weights (r, m), and the predictions (b, m).

    Each row is predicted by its own fold's coefficients in `h`, (F, r).
    """
    assert block.vectors is not None
    put, columns = block.featurizer.put, features.treatment.columns
    context = features.context(put(block.x))

    def products(phi: Array, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_fold = to_host(phi @ put(coefficients.T))
        return to_host(put(weights) @ phi), by_fold[np.arange(len(by_fold)), folds.codes]

    # The context's own features come first, and no intervention moves them.
    is_fixed = features.blocks.part[: h.shape[1]] == Part.CONTEXT
    fixed = namespace(context.constant).concat(list(context), axis=1)
    fixed_sum, fixed_prediction = products(fixed, h[:, is_fixed])
    sums = []
    predictions = []
    for treatment, shift in interventions:
        v = block.vectors.copy()
        v[:, columns] = treatment + shift * v[:, columns]
        moved_sum, moved_prediction = products(features.beyond(context, put(v)), h[:, ~is_fixed])
        sums.append(np.concatenate([fixed_sum, moved_sum]))
        predictions.append(fixed_prediction + moved_prediction)
    return np.column_stack(sums), PerRow([np.column_stack(predictions)])


@dataclass(frozen=True, eq=False)
class TwoStageModel:
    """The solution h of E[y − Φh | Ψ] = 0, with what is needed to ask about interventions.

    It is fitted to (y − centre) / scale, and the (n,) held-out `residuals` are in those units.
    `partialled` is the first stage of the columns that the fit was asked to probe. `key` tells
    this fit from any other.
    """

    log: Log
    features: TwoStageFeatures
    design: Design
    folds: Split
    outline: Outline
    second_stage: SecondStage
    centre: float
    scale: float
    residuals: np.ndarray
    partialled: Partialled
    key: object = field(default_factory=object)

    @classmethod
    @one_blas_thread()
    def fit(
        cls,
        log: Log,
        settings: Settings,
        *,
        treatment: np.ndarray,
        instrument: np.ndarray,
        probed: np.ndarray,
        outcome_proxy: np.ndarray | None = None,
    ) -> TwoStageModel:
        """Each variable is (n, k), encoded. With proxies, the treatment proxy is the instrument.

        The (n, m) `probed` columns are regressed on the exogenous features, without and with the
        instrument. That shares the fit's two passes, each of which computes a long log's features.
        """
        y = log.y[:, 0]
        centre = float(y.mean())
        scale = float(y.std()) or 1.0
        y = (y - centre) / scale
        folds = Split.of(log.folds(FOLDS))
        variables = [treatment, instrument]
        if outcome_proxy is not None:
            variables.append(outcome_proxy)

        # Step 1: features. The context's must hold whatever ties the exogenous variable to y.
        x = log.encoder(log.sample_frame)
        exogenous = instrument if outcome_proxy is None else treatment
        searched = y if outcome_proxy is None else _less_proxy(log, y, x=x, proxy=outcome_proxy)
        problem = TermProblem(log, x, searched, is_counted=log.weights > 0, exposure=exogenous)
        context = _context_features(problem, treatment, folds, settings)
        features = TwoStageFeatures.fit(
            context,
            x=x[:AXIS_ROWS],
            variables=[variable[log.sample[:AXIS_ROWS]] for variable in variables],
            rng=np.random.default_rng(settings.seed),
        )
        design = Design(
            source=log.table.source,
            featurizer=Featurizer(features, log.encoder, settings.backend),
            vectors=np.hstack(variables),
            budget=settings.budget,
            classes=folds,
            scratch=2 * max(context.features.width, x.shape[1]),
        )
        gram = design.gram(log.weights, folds)
        cross = design.cross((log.weights * y)[:, None], folds)
        probed_cross = design.cross(log.weights[:, None] * probed, folds)
        together("Fitting the two stages", gram, cross, probed_cross)
        square = float(np.mean(log.weights * y**2))
        sums = FoldSums(gram.value, cross.value, square=square, blocks=features.blocks)

        # Steps 2 and 3: the two stages, for each fold from the other folds' sums.
        first_stage = FirstStage.fit(sums.steadied())
        outline = Outline.fit(first_stage, features.treatment.corners)
        second_stage = SecondStage.fit(first_stage, outline)

        # Step 4: the held-out predictions of y, and of the probed columns.
        without = first_stage.regress(probed_cross.value, on=sums.exogenous)
        with_instrument = first_stage.regress(probed_cross.value, on=sums.instruments)
        fitted = design.apply(zero_padded(second_stage.h, sums.model), folds)
        known = design.apply(without, folds)
        added = design.apply(with_instrument - without, folds)
        together("Predicting out of fold", fitted, known, added)
        return cls(
            log=log,
            features=features,
            design=design,
            folds=folds,
            outline=outline,
            second_stage=second_stage,
            centre=centre,
            scale=scale,
            residuals=y - fitted.value.joined()[:, 0],
            partialled=Partialled(probed - known.value.joined(), added.value.joined()),
        )

    @property
    def sums(self) -> FoldSums:
        return self.second_stage.first.sums

    def apply(self, coefficients: np.ndarray) -> np.ndarray:
        """Each row's features times its own fold's (R, m) coefficients, (n, m)."""
        return self.design.apply(coefficients, self.folds).value.joined()

    def scores(self, psi: np.ndarray) -> Scores:
        return Scores.of(psi, self.log.units)

    def under(self, interventions: Sequence[Intervention]) -> list[WeightedScores]:
        """The mean outcome under each intervention.

        score = the model's prediction under the intervention + weight × residual
        """
        log = self.log
        step = partial(_intervene, self.features, self.second_stage.h[:, :, 0], interventions)
        sums, predictions = self.design.sum(step, folds=self.folds, weights=log.weights).value
        coefficients, biases = self.second_stage.balance(sums / log.n_rows)
        each = zip(predictions.joined().T, self.apply(coefficients).T, biases.T, strict=True)
        found = []
        for predicted, weights, bias in each:
            scores = doubly_robust(log.units, predicted, weights=weights, residuals=self.residuals)
            term = WeightedResiduals(
                noise=self.scores(weights * self.residuals).sampling_error,
                faintness=faintness(log, self.features.context.features, log.weights),
            )
            signs = BiasSigns(adjustment=np.nan, imbalance={self.key: bias})
            scores = replace(scores, allowance=Allowance(signs, terms={term: 1.0}))
            scores = self.centre + self.scale * scores
            found.append(WeightedScores(scores, weights * log.weights))
        return found

    def residualised(self, columns: np.ndarray, *, on: np.ndarray) -> np.ndarray:
        """The out-of-fold residuals of (n, m) columns on the masked features."""
        cross = self.design.cross(columns * self.log.weights[:, None], self.folds).value
        return np.asarray(columns - self.apply(self.second_stage.first.regress(cross, on=on)))
