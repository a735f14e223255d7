"""The outcome model m(x, a), with a prediction for each logged row that never saw its fold."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cme.actions import ActionSpace, Discrete
from cme.compute.blocks import InMemory, beside, one_blas_thread
from cme.compute.crossfit import CrossFit
from cme.compute.design import Design, PerRow, Query, together
from cme.compute.products import Block, Split
from cme.data.columns import Label
from cme.data.kinds import NumberColumn
from cme.data.log import Log, Population
from cme.features.learned import LearnedFeatures
from cme.features.link import Link
from cme.nuisance.kernel import KernelProblem
from cme.nuisance.leftover import Leftover
from cme.nuisance.levels import HeldOutLevels
from cme.nuisance.predictor import HeldOut, Predictor
from cme.nuisance.propensity import PropensityModel
from cme.nuisance.regression import Regression
from cme.nuisance.regressor import WORTHWHILE, Training, stack
from cme.nuisance.settings import Settings
from cme.nuisance.support import LogSupports, Support

FOLDS = {3_000: 10, 400_000: 5, np.inf: 3}  # by rows × cells: small logs can spare fewer rows
CALIBRATION_ROWS, CALIBRATION_SCORES = 10_000, 1_000_000  # ample for the propensities' two numbers
SHORT_ROWS = 50_000  # past this, each action's own fit knows what the others' could tell it
SCALE_POINTS = 11  # an outcome with no more values is a scale, such as yes/no or 0 to 10


def _counts(log: Log, column: int) -> np.ndarray:
    """Rows count by their sample weights, and not at all where the outcome is missing."""
    if log.seen.all():
        return log.weights
    counts = log.weights * log.seen[:, column]
    return counts / np.mean(counts)


def _is_plain(log: Log, space: ActionSpace) -> bool:
    """Whether the fit is each action's mean."""
    return not log.encoder.labels and isinstance(space, Discrete)


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """The fit to one column of the outcome, which it standardises by `centre` and `scale`.

    A fit predicts the log's sample alone: `sample_predictions` are the kernel's, and
    `sample_propensities` the `logger`'s. The other rows wait for the first question's pass.
    `leftover` is the pattern that the sample's residuals still show.
    """

    log: Log
    space: ActionSpace
    settings: Settings
    column: int
    centre: float
    scale: float
    design: Design
    folds: Split
    cells: Split
    sample_x: np.ndarray
    supports: LogSupports
    regression: Regression
    sums: CrossFit
    penalties: np.ndarray
    predictor: Predictor
    sample_predictions: np.ndarray
    logger: PropensityModel | None
    sample_propensities: np.ndarray | None
    leftover: Leftover = field(default_factory=Leftover)

    @classmethod
    def fit(cls, log: Log, space: ActionSpace, settings: Settings, column: int = 0) -> OutcomeModel:
        return cls.of_kernel(log, space, settings, column).with_regressor()

    @classmethod
    @one_blas_thread()
    def of_kernel(
        cls, log: Log, space: ActionSpace, settings: Settings, column: int = 0
    ) -> OutcomeModel:
        """The kernel fit alone."""
        y, sample, x = log.y[:, column], log.sample, log.encoder(log.sample_frame)
        weights = _counts(log, column)
        centre = float(np.mean(weights * y))
        scale = float(np.sqrt(np.mean(weights * (y - centre) ** 2))) or 1.0
        y = (y - centre) / scale
        fold = log.folds(next(k for size, k in FOLDS.items() if len(y) * space.n_cells <= size))
        folds = Split(fold, (int(fold.max()) + 1,))
        cells = Split(space.cells(log.action), (space.n_cells,))

        # The kernel. Its search keeps one core busy, so the overlap checks take another.
        problem = KernelProblem(log, space, settings, column, y, weights, x, folds, cells)
        supports = LogSupports(log, space, x, folds, settings.seed)
        features, levels = beside(problem.solve, supports.prepare)
        featurizer = problem.featurizer(features)
        vectors, scratch = space.vectors(log.action), max(space.n_cells, x.shape[1])
        sizes = settings.budget, scratch
        design = Design(log.table.source, featurizer, vectors, *sizes, classes=cells * folds)

        # Ridge regression, for each fold from the other folds' sums.
        by, is_plain = folds * cells, _is_plain(log, space)
        regression = Regression.of(log, design, by, weights)
        left = y if levels.held_out is None else y - levels.held_out
        gram, cross, squares = regression.sums(np.asarray, left[:, None], with_gram=True)
        sums = CrossFit(gram, features.blocks)
        penalties = sums.tune(cross, squares.sum(), len(y))
        coefficients = sums.means(cross) if is_plain else sums.coefficients(cross, penalties)

        # The sample's predictions. A short log is its own sample, with its features at hand.
        sampled, read, order = design, np.arange(len(sample)), sample
        if len(sample) < log.n_rows:
            source, read, order = InMemory(log.sample_frame), sample, read
            classes = (cells * folds)[sample]
            sampled = Design(source, featurizer, vectors[read], *sizes, keep=False, classes=classes)
        held_out = sampled.apply(coefficients, by[read])

        # Propensities, from the same sums.
        logger = propensities = None
        if space.n_cells > 1 and not is_plain:
            few = sample[: min(CALIBRATION_ROWS, CALIBRATION_SCORES // space.n_cells)]
            block = Block(replace(featurizer, encode=None), x[: len(few)], classes=folds[few])
            logger = PropensityModel.fit(sums, block, log.action[few], folds[few], weights[few])
            estimated = sampled.sum(logger.held_out, action=log.action[read], folds=folds[read])
            together("Predicting a sample", held_out, estimated)
            propensities = estimated.value.joined()[order]

        # The sigmoid.
        kernel, usable = held_out.value.joined()[order, 0].astype(float), weights[sample] > 0
        kernel += 0 if levels.held_out is None else levels.held_out[sample]
        rows = sample[usable]
        link = Link() if is_plain else Link.fit(kernel[usable], y[rows], weights[rows])
        predictor = Predictor(
            features, space, coefficients, levels.effects, link, None, np.array([1.0, 0.0])
        )
        return cls(
            log, space, settings, column, centre, scale, design, folds, cells, x, supports,
            regression, sums, penalties, predictor, link(kernel), logger, propensities,
        )  # fmt: skip

    @one_blas_thread()
    def with_regressor(self) -> OutcomeModel:
        """The kernel fit, blended with the second model if the settings and the log call for it."""
        log, weights = self.log, self.regression.weights
        choice = "kernel" if _is_plain(log, self.space) else self.settings.outcome_model
        rows = log.sample[usable := weights[log.sample] > 0]
        x, action, kernel = self.sample_x[usable], log.action[rows], self.sample_predictions[usable]
        y, weights, fold = self.y[rows], weights[rows], self.folds.codes[rows]
        standard = (y - self.centre) / self.scale
        leftover = self._leftover(x, rows, standard - kernel)
        training = Training(self.space, x, action, y, weights, fold, self.settings.seed)
        is_missing_some = self.settings.kernel is not None or leftover.variance > WORTHWHILE
        regressor = training.fit(
            choice, kernel, self.centre, self.scale, is_missing_some=is_missing_some
        )
        if not regressor:
            return replace(self, leftover=leftover)
        regressor = replace(regressor, share_cores=self.settings.backend.is_host)
        both = np.column_stack([kernel, regressor.predict(x, action, fold)])
        blend = stack(both, standard, weights)[0] if choice == "auto" else np.array([0.0, 1.0])
        predictor = replace(self.predictor, regressor=regressor, blend=blend)
        leftover = self._leftover(x, rows, standard - both @ blend)
        return replace(self, predictor=predictor, leftover=leftover)

    def _leftover(self, x: np.ndarray, rows: np.ndarray, residuals: np.ndarray) -> Leftover:
        """A group's rows share their noise, so one row stands for each."""
        features, groups = self.predictor.features, self.log.groups
        if not isinstance(features, LearnedFeatures):
            return Leftover()
        own = slice(None) if groups is None else np.unique(groups[rows], return_index=True)[1]
        return Leftover.fit(features.terms, features.geometry.relevance, x[own], residuals[own])

    @cached_property
    def held_out(self) -> Query[HeldOut]:
        return self.design.sum(self.predictor.held_out, action=self.log.action, folds=self.folds)

    @cached_property
    def leftover_by_row(self) -> Query[PerRow]:
        return self.design.sum(self.leftover)

    @property
    def predictions(self) -> np.ndarray:
        """The kernel's, in standard units."""
        return self.held_out.value.kernel.joined()

    @cached_property
    def residuals(self) -> np.ndarray:
        """In the outcome's units, and 0 where it is missing."""
        predicted = self.held_out.value.blended or self.held_out.value.kernel
        return (self.y - self.centre - self.scale * predicted.joined()) * self.seen

    @cached_property
    def propensities(self) -> np.ndarray | None:
        """Each logged discrete action's, estimated."""
        if not self.logger:
            return None
        columns = {"action": self.log.action, "folds": self.folds}
        return self.design.sum(self.logger.held_out, **columns).value.joined()

    @cached_property
    def y(self) -> np.ndarray:
        return self.log.y[:, self.column]

    @cached_property
    def seen(self) -> np.ndarray:
        return self.log.seen[:, self.column]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """What a mean of the outcome can be, to judge by its values."""
        low = float(np.where(self.seen, self.y, np.inf).min())
        high = float((y := np.where(self.seen, self.y, low)).max())
        some = y[:: 1 + len(y) // CALIBRATION_ROWS]
        if low < high and all(len(np.unique(part)) <= SCALE_POINTS for part in (some, y)):
            return low, high
        is_share = low >= 0 and high <= 1
        return 0 if low >= 0 else -np.inf, 1 if is_share else 0 if high <= 0 else np.inf

    @cached_property
    def spreads(self) -> np.ndarray:
        """The encoded columns' standard deviations."""
        return self.sample_x.std(axis=0)

    @cached_property
    def across_actions(self) -> np.ndarray | None:
        """How each row would fare under all the actions, which says how sure one action's
        prediction is. None where that would not earn its pass: a long log, or two actions."""
        if not self.logger or self.space.n_cells <= 2 or self.log.n_rows > SHORT_ROWS:
            return None
        return self.design.sum(self.predictor.across_actions, folds=self.folds).value.joined()

    @property
    def support(self) -> Support:
        """Where the log has each action."""
        return self.supports.of_actions

    @cached_property
    def codes(self) -> dict[Label, HeldOutLevels]:
        """The numeric columns that were found to be codes, with their level effects."""
        encoder, parts = self.log.encoder, self.predictor.level_effects.parts
        numbers = {column.name for column in encoder.columns if isinstance(column, NumberColumn)}
        named = {encoder.owners[part.term.level.columns[0]]: part for part in parts}
        return {name: part for name, part in named.items() if name in numbers}

    @cached_property
    def recording(self) -> Support:
        """Where the log has an outcome."""
        return self.supports.of_recording(self.column)

    def is_log(self, population: Population) -> bool:
        return population.table is self.log.table

    def on(self, population: Population) -> tuple[Design, Split]:
        """A population's design, and the fold whose fit predicts each of its rows."""
        if self.is_log(population):
            return self.design, self.folds
        own, shape = self.design, self.folds.shape
        folds = Split(population.places(shape[0]), shape)
        return replace(own, source=population.table.source, vectors=None, classes=folds), folds

    def predict(self, frame: pd.DataFrame, action: np.ndarray) -> np.ndarray:
        """m(x, a) for new rows, each with one encoded action."""
        return self.centre + self.scale * self.predictor(self.log.encoder(frame), action)
