"""The outcome regression m(x, a), with a prediction for each row that never saw the row's fold."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cme.compute.crossfit import CrossFit
from cme.compute.design import PerRow, Query
from cme.data.columns import Label
from cme.data.kinds import NumberColumn
from cme.data.log import Log
from cme.features.given import KernelFeatures
from cme.features.learned import LearnedFeatures
from cme.features.link import Link
from cme.nuisance.circumstances import has_circumstances, offsets
from cme.nuisance.featured import FeaturedLog, SampleDesign
from cme.nuisance.leftover import Leftover
from cme.nuisance.levels import HeldOutLevels, LevelFit
from cme.nuisance.predictor import HeldOut, Predictor
from cme.nuisance.regression import Regression
from cme.nuisance.regressor import WORTHWHILE, Training
from cme.nuisance.stacking import stack

SHORT_ROWS = 50_000  # past this, each action's own fit knows what the others' could tell it
SCALE_POINTS = 11  # an outcome with no more values is a scale, such as yes/no or 0 to 10
PROBED_ROWS = 10_000  # on which most outcomes already show more values than that


@dataclass(frozen=True, eq=False)
class StandardOutcome:
    """One `column` of the outcome as `values` = (y − centre) / scale. Its rows count by `weights`:
    their sample weights, or 0 where it is missing. Any period's offset is taken out."""

    column: int
    centre: float
    scale: float
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, log: Log, column: int) -> StandardOutcome:
        y, weights = log.y[:, column], log.weights
        if not log.seen.all():
            weights = weights * log.seen[:, column]
            weights = weights / np.mean(weights)
        centre = float(np.mean(weights * y))
        scale = float(np.sqrt(np.mean(weights * (y - centre) ** 2))) or 1.0
        values = (y - centre) / scale
        if has_circumstances(log):
            values = values - offsets(log, values, weights)
        return cls(column, centre, scale, values=values, weights=weights)


@dataclass(frozen=True, eq=False)
class OutcomeRegression:
    """The fit to one `column` of the outcome, in standard units: (y − centre) / scale.

    Fitting predicts the log's sample alone. The other rows wait for the first question's pass.

    Attributes:
        regression: Gives the sums for any other function of the outcome.
        cross_fit: The Gram matrices, by fold and action.
        penalties: The ridge's, as `CrossFit` takes them.
        predictor: The fitted function.
        on_sample: The kernel's held-out predictions of the sample.
        leftover: The pattern that the sample's residuals still show.
    """

    data: FeaturedLog
    column: int
    centre: float
    scale: float
    regression: Regression
    cross_fit: CrossFit
    penalties: np.ndarray
    predictor: Predictor
    on_sample: np.ndarray
    leftover: Leftover = field(default_factory=Leftover)

    @classmethod
    def of_kernel(
        cls,
        data: FeaturedLog,
        y: StandardOutcome,
        *,
        features: LearnedFeatures | KernelFeatures,
        levels: LevelFit,
        sampled: SampleDesign,
    ) -> OutcomeRegression:
        """link(Φβ + level effects), with β by ridge regression."""
        # For each fold, β from the other folds' sums.
        by = data.folds * data.cells
        regression = Regression.of(data.log, data.design, by, y.weights)
        left = y.values if levels.held_out is None else y.values - levels.held_out
        sums = regression.sums(np.asarray, left[:, None], with_gram=True)
        cross_fit = CrossFit(sums.gram, features.blocks)
        penalties = cross_fit.tune(sums.cross, square=sums.squares.sum(), n_rows=len(left))
        if data.is_plain:
            coefficients = cross_fit.means(sums.cross)
        else:
            coefficients = cross_fit.coefficients(sums.cross, penalties)

        # The sigmoid, from the sample's held-out predictions.
        sample = data.log.sample
        index = sampled.design.apply(coefficients, by[sampled.rows]).value.joined()
        index = index[sampled.order, 0].astype(float)
        index += 0 if levels.held_out is None else levels.held_out[sample]
        rows = sample[usable := y.weights[sample] > 0]
        link = Link() if data.is_plain else Link.fit(index[usable], y.values[rows], y.weights[rows])
        return cls(
            data=data,
            column=y.column,
            centre=y.centre,
            scale=y.scale,
            regression=regression,
            cross_fit=cross_fit,
            penalties=penalties,
            predictor=Predictor(features, data.space, coefficients, levels.effects, link),
            on_sample=link(index),
        )

    def with_regressor(self) -> OutcomeRegression:
        """The kernel fit, blended with the second model if the settings and the log call for it."""
        data, log, settings = self.data, self.data.log, self.data.settings
        choice = "kernel" if data.is_plain else settings.outcome_model
        rows = log.sample[usable := self.regression.weights[log.sample] > 0]
        training = Training(
            space=data.space,
            x=data.sample_x[usable],
            action=log.action[rows],
            y=self.y[rows],
            weights=self.regression.weights[rows],
            folds=data.folds.codes[rows],
            seed=settings.seed,
        )
        if has_circumstances(log) and isinstance(choice, str):
            y = self.y - offsets(log, self.y, self.regression.weights)
            training = replace(training, y=y[rows])
        kernel, standard = self.on_sample[usable], (training.y - self.centre) / self.scale
        leftover = self._leftover(training.x, rows, standard - kernel)
        regressor = training.fit(
            choice,
            kernel,
            centre=self.centre,
            scale=self.scale,
            is_missing_some=settings.kernel is not None or leftover.variance > WORTHWHILE,
        )
        if not regressor:
            return replace(self, leftover=leftover)

        regressor = replace(regressor, share_cores=settings.backend.is_host)
        other = regressor.predict(training.x, training.action, training.folds)
        both, blend = np.column_stack([kernel, other]), np.array([0.0, 1.0])
        if choice == "auto":
            blend, _ = stack(both, standard, training.weights)
        return replace(
            self,
            predictor=replace(self.predictor, regressor=regressor, blend=blend),
            leftover=self._leftover(training.x, rows, standard - both @ blend),
        )

    def _leftover(self, x: np.ndarray, rows: np.ndarray, residuals: np.ndarray) -> Leftover:
        """A group's rows share their noise, so one row stands for each."""
        features, groups = self.predictor.features, self.data.log.groups
        if not isinstance(features, LearnedFeatures):
            return Leftover()
        own = slice(None) if groups is None else np.unique(groups[rows], return_index=True)[1]
        return Leftover.fit(features.terms, features.geometry.relevance, x[own], residuals[own])

    @cached_property
    def held_out(self) -> Query[HeldOut]:
        data = self.data
        return data.design.sum(self.predictor.held_out, action=data.log.action, folds=data.folds)

    @cached_property
    def leftover_by_row(self) -> Query[PerRow]:
        return self.data.design.sum(self.leftover)

    @property
    def kernel_predictions(self) -> np.ndarray:
        """(n,): held out, in standard units, and without the second model."""
        return self.held_out.value.kernel.joined()

    @cached_property
    def residuals(self) -> np.ndarray:
        """(n,): held out, in the outcome's units, and 0 where it is missing."""
        return (
            (self._unexplained - self.offsets) * self.seen
            if has_circumstances(self.data.log)
            else self._unexplained
        )

    @cached_property
    def _unexplained(self) -> np.ndarray:
        predicted = self.held_out.value.blended or self.held_out.value.kernel
        return (self.y - self.centre - self.scale * predicted.joined()) * self.seen

    @cached_property
    def offsets(self) -> np.ndarray | float:
        """What each row's period and open actions add to the prediction, in the outcome's units."""
        log = self.data.log
        return (
            offsets(log, self._unexplained, self.regression.weights)
            if has_circumstances(log)
            else 0.0
        )

    @cached_property
    def y(self) -> np.ndarray:
        return self.data.log.y[:, self.column]

    @cached_property
    def seen(self) -> np.ndarray:
        return self.data.log.seen[:, self.column]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """What a mean of the outcome can be, to judge by its values."""
        return mean_bounds(self.y, self.seen)

    @cached_property
    def across_actions(self) -> np.ndarray | None:
        """(n, 2): the range and the mean of each row's predictions under all the actions, which say
        how sure one action's is. None where that would not earn its pass."""
        data = self.data
        if data.is_plain or data.space.n_cells <= 2 or data.log.n_rows > SHORT_ROWS:
            return None
        return data.design.sum(self.predictor.across_actions, folds=data.folds).value.joined()

    @cached_property
    def codes(self) -> dict[Label, HeldOutLevels]:
        """The numeric columns that were found to be codes, with their level effects."""
        encoder, parts = self.data.log.encoder, self.predictor.level_effects.parts
        numbers = {column.name for column in encoder.columns if isinstance(column, NumberColumn)}
        named = {encoder.owners[part.term.level.columns[0]]: part for part in parts}
        return {name: part for name, part in named.items() if name in numbers}

    def in_own_units(self, standard: np.ndarray) -> np.ndarray:
        """Predictions in standard units, turned back into the outcome's."""
        return self.centre + self.scale * standard

    def predict(self, frame: pd.DataFrame, action: np.ndarray) -> np.ndarray:
        """m(x, a) for new rows, each with one encoded action, in the outcome's units."""
        return self.in_own_units(self.predictor(self.data.log.encoder(frame), action))


def mean_bounds(y: np.ndarray, seen: np.ndarray) -> tuple[float, float]:
    """A scale's ends; 0 and 1 for shares; or else 0, if the `seen` values keep to one side."""
    low = float(np.where(seen, y, np.inf).min())
    high = float((y := np.where(seen, y, low)).max())
    some = y[:: 1 + len(y) // PROBED_ROWS]
    if low < high and all(len(np.unique(part)) <= SCALE_POINTS for part in (some, y)):
        return low, high
    if low >= 0:
        return 0, 1 if high <= 1 else np.inf
    return -np.inf, 0 if high <= 0 else np.inf
