"""Step 3 of the method: the outcome regression m(x, a), cross-fitted."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cme.compute.crossfit import CrossFit
from cme.compute.design import PerRow, Query
from cme.data.columns import Label
from cme.data.log import Log
from cme.data.numeric import NumberColumn
from cme.data.population import Population
from cme.features.given import KernelFeatures
from cme.features.learned import LearnedFeatures
from cme.features.link import Link
from cme.features.search.rounds import EXACT
from cme.nuisance.circumstances import has_circumstances, offsets
from cme.nuisance.diffuse import DiffusePattern
from cme.nuisance.featured import FeaturedLog, SampleDesign
from cme.nuisance.leftover import Leftover
from cme.nuisance.levels import HeldOutLevels, LevelFit
from cme.nuisance.predictor import HeldOut, Predictor
from cme.nuisance.regression import Regression
from cme.nuisance.regressor import WORTHWHILE, RegressorRows
from cme.nuisance.stacking import stack

SHORT_ROWS = 50_000  # past this, each action's own fit knows what the others' could tell it
SCALE_POINTS = 11  # an outcome with no more values is a scale, such as yes/no or 0 to 10


@dataclass(frozen=True, eq=False)
class StandardOutcome:
    """One `column` of the outcome in standard units, less any offset for the row's period:

        values = (y − centre) / scale − offset

    `weights` is (n,), of mean 1: each row's sample weight, or 0 where the outcome is missing.
    """

    column: int
    centre: float
    scale: float
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, log: Log, column: int) -> StandardOutcome:
        """The centre and the scale are the weighted mean and standard deviation."""
        y = log.y[:, column]
        weights = log.weights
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
        regression: Gives the sums for regressing any other function of the outcome.
        cross_fit: The Gram matrices, by fold and action.
        penalties: The ridge's, as `CrossFit` takes them.
        predictor: The fitted function.
        on_sample: The kernel's held-out predictions of the log's sample.
        leftover: The pattern that the sample's residuals still show.
        key: Tells this fit from any other, and holds nothing of it.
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
    key: object = field(default_factory=object)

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
        """The kernel's fit, link(Φβ + level effects), with β by ridge regression out of fold."""
        # For each fold, β from the other folds' sums, fitted to what the level effects leave.
        by = data.folds * data.cells
        regression = Regression.of(data.log, data.design, by=by, weights=y.weights)
        remaining = y.values if levels.held_out is None else y.values - levels.held_out
        sums = regression.sums(np.asarray, remaining[:, None], with_gram=True)
        cross_fit = CrossFit(sums.gram, features.blocks)
        penalties = cross_fit.tune(sums.cross, square=sums.squares.sum(), n_rows=len(remaining))
        if data.is_plain:
            coefficients = cross_fit.means(sums.cross)
        else:
            coefficients = cross_fit.coefficients(sums.cross, penalties)

        # The link, from the sample's held-out predictions.
        sample = data.log.sample
        linear = sampled.design.apply(coefficients, by[sampled.rows]).value.joined()
        linear = linear[sampled.order, 0].astype(float)
        if levels.held_out is not None:
            linear += levels.held_out[sample]
        link = Link()
        if not data.is_plain:
            is_usable = y.weights[sample] > 0
            rows = sample[is_usable]
            link = Link.fit(linear[is_usable], y.values[rows], y.weights[rows])
        return cls(
            data=data,
            column=y.column,
            centre=y.centre,
            scale=y.scale,
            regression=regression,
            cross_fit=cross_fit,
            penalties=penalties,
            predictor=Predictor(
                features, data.space, coefficients, level_effects=levels.effects, link=link
            ),
            on_sample=link(linear),
        )

    def with_regressor(self) -> OutcomeRegression:
        """The kernel's fit, blended with a second model if the settings and the log call for one.
        Either way, it measures the pattern that is left."""
        data = self.data
        log = data.log
        settings = data.settings
        choice = "kernel" if data.is_plain else settings.outcome_model

        # The second model is trained on the sample's rows that have an outcome and a weight.
        is_usable = self.regression.weights[log.sample] > 0
        rows = log.sample[is_usable]
        y = self.y
        if has_circumstances(log) and isinstance(choice, str):  # the user's gets y as logged
            y = y - offsets(log, y, self.regression.weights)
        training = RegressorRows(
            space=data.space,
            x=data.sample_x[is_usable],
            action=log.action[rows],
            y=y[rows],
            weights=self.regression.weights[rows],
            folds=data.folds.codes[rows],
            seed=settings.seed,
        )
        standard_y = (training.y - self.centre) / self.scale
        by_kernel = self.on_sample[is_usable]
        leftover = self._leftover(training.x, rows=rows, residuals=standard_y - by_kernel)
        regressor = training.fit(
            choice,
            by_kernel,
            centre=self.centre,
            scale=self.scale,
            is_missing_some=settings.kernel is not None or leftover.variance > WORTHWHILE,
        )
        if not regressor:
            return replace(self, leftover=leftover)

        # Under "auto" the two models are stacked. Otherwise the second one stands alone.
        regressor = replace(regressor, share_cores=settings.backend.is_host)
        by_regressor = regressor.predict(training.x, training.action, training.folds)
        both = np.column_stack([by_kernel, by_regressor])
        blend = np.array([0.0, 1.0])
        if choice == "auto":
            blend, _ = stack(both, standard_y, training.weights)
        return replace(
            self,
            predictor=replace(self.predictor, regressor=regressor, blend=blend),
            leftover=self._leftover(training.x, rows=rows, residuals=standard_y - both @ blend),
        )

    def _leftover(self, x: np.ndarray, *, rows: np.ndarray, residuals: np.ndarray) -> Leftover:
        """The pattern in the held-out `residuals` of some logged `rows`, whose contexts are x."""
        features = self.predictor.features
        if not isinstance(features, LearnedFeatures):
            return Leftover()
        groups = self.data.log.groups
        if groups is not None:  # a group's rows share their noise, so one row stands for each
            _, first_of_each = np.unique(groups[rows], return_index=True)
            x, rows, residuals = x[first_of_each], rows[first_of_each], residuals[first_of_each]
        weights = self.regression.weights[rows]
        return Leftover.fit(features.terms, features.geometry.relevance, x, residuals, weights)

    @cached_property
    def held_out(self) -> Query[HeldOut]:
        """Each logged row's prediction under its own action. The query waits for a pass."""
        data = self.data
        return data.design.sum(self.predictor.held_out, action=data.log.action, folds=data.folds)

    @cached_property
    def leftover_by_row(self) -> Query[PerRow]:
        """The `leftover` pattern's value on each logged row. The query waits for a pass."""
        return self.data.design.sum(self.leftover)

    @cached_property
    def diffuse(self) -> DiffusePattern | None:
        """What measures a pattern that is spread over many columns. A user's kernel has none, and
        nor does a fit that leaves nothing to speak of."""
        features = self.predictor.features
        is_exact = np.mean(self.residuals**2) < (EXACT * self.scale) ** 2
        if is_exact or not isinstance(features, LearnedFeatures):
            return None
        return DiffusePattern.of(
            self.data.log,
            features,
            self.predictor.coefficients.mean(axis=(0, 1))[:, 0],
            sample_x=self.data.sample_x,
            residuals=self.residuals * self.data.log.weights,
        )

    @property
    def kernel_predictions(self) -> np.ndarray:
        """(n,): held out, in standard units, and without the second model."""
        return self.held_out.value.kernel.joined()

    @cached_property
    def residuals(self) -> np.ndarray:
        """(n,): y − m(x, a) − offset, held out and in the outcome's units; 0 where y is missing."""
        if not has_circumstances(self.data.log):
            return self._unexplained
        return (self._unexplained - self.offsets) * self.seen

    @cached_property
    def _unexplained(self) -> np.ndarray:
        """(n,): y − m(x, a), before any offset."""
        predicted = self.held_out.value.blended or self.held_out.value.kernel
        return (self.y - self.centre - self.scale * predicted.joined()) * self.seen

    @cached_property
    def offsets(self) -> np.ndarray | float:
        """What each row's period and open actions add to the prediction, in the outcome's units."""
        if not has_circumstances(self.data.log):
            return 0.0
        return offsets(self.data.log, self._unexplained, self.regression.weights)

    def on_rows_of(self, population: Population) -> np.ndarray:
        """The kernel's prediction for each row of a population under the first discrete action, in
        the outcome's units."""
        design, folds = self.data.on(population)
        first = np.zeros(population.n_rows, np.int8)
        query = design.sum(self.predictor.held_out, action=first, folds=folds)
        return self.in_own_units(query.value.kernel.joined())

    @cached_property
    def y(self) -> np.ndarray:
        """(n,): the outcome in its own units, with its mean where it is missing."""
        return self.data.log.y[:, self.column]

    @cached_property
    def seen(self) -> np.ndarray:
        """(n,): whether each row has an outcome."""
        return self.data.log.seen[:, self.column]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that a mean of the outcome can be, to judge by its values."""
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
        encoder = self.data.log.encoder
        parts = [p for p in self.predictor.level_effects.parts if len(p.term.level.columns) == 1]
        numbers = {column.name for column in encoder.columns if isinstance(column, NumberColumn)}
        named = {encoder.owners[part.term.level.columns[0]]: part for part in parts}
        return {name: part for name, part in named.items() if name in numbers}

    def held_out_under(self, code: int) -> np.ndarray:
        """(n,): each row's held-out prediction of the standardised outcome under one action."""
        data = self.data
        action = np.full(data.log.n_rows, code)
        found = data.design.sum(self.predictor.held_out, action=action, folds=data.folds).value
        return (found.blended or found.kernel).joined()

    def in_own_units(self, standard: np.ndarray) -> np.ndarray:
        """Predictions in standard units, turned back into the outcome's."""
        return self.centre + self.scale * standard

    def predict(self, frame: pd.DataFrame, action: np.ndarray) -> np.ndarray:
        """m(x, a) for new rows, each with one encoded action, in the outcome's units."""
        return self.in_own_units(self.predictor(self.data.log.encoder(frame), action))


def mean_bounds(y: np.ndarray, seen: np.ndarray) -> tuple[float, float]:
    """The least and the most that a mean of the (n,) outcomes y can be, from those `seen`.

    They are the ends of a scale of a few values, such as yes/no; 0 and 1 for shares; or 0 and
    infinity, if the values keep to one side of 0.
    """
    low = float(np.where(seen, y, np.inf).min())
    y = np.where(seen, y, low)
    high = float(y.max())
    some = y[:: 1 + len(y) // 10_000]  # these show most outcomes to be no scale, and quickly
    if low < high and all(len(np.unique(part)) <= SCALE_POINTS for part in (some, y)):
        return low, high
    if low >= 0:
        return 0, 1 if high <= 1 else np.inf
    return -np.inf, 0 if high <= 0 else np.inf
