"""Everything personal about one pair of arms. Each part is fitted on first use."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from cme.compute.blocks import Columns, groups_of, one_blas_thread
from cme.compute.design import PerRow
from cme.data.encoder import Encoder
from cme.data.log import Log
from cme.data.numeric import CONSTANT
from cme.data.table import TableLike, as_table
from cme.data.units import Units
from cme.errors import Argument, InputError
from cme.findings import Finding
from cme.inference.scores import Scores
from cme.learning.personal.contrast import FOLDS, PairRows
from cme.learning.personal.function import EffectFunction
from cme.learning.personal.model import EffectModel, forward_ridges
from cme.learning.personal.outcomes import BLOCK_ROWS, ArmOutcomes
from cme.learning.personal.overlap import PairSupport
from cme.learning.personal.qini import Qini
from cme.learning.personal.ridge import EffectRidge
from cme.learning.personal.trends import by_column, least_of, trend
from cme.nuisance.nuisances import Nuisances
from cme.results.estimate import Estimate
from cme.results.heterogeneity import Heterogeneity

CALIBRATION_GROUPS = 5  # few enough that each one's effect can be measured
SHUFFLED_ROWS, SHUFFLED_COLUMNS = 1_000, 60  # for importances, which need only two digits

RowQuestion = Callable[[np.ndarray], np.ndarray]
"""From encoded contexts to one or more columns."""


class Predicted(NamedTuple):
    """A block's answers to some questions, and which of its rows the log supports."""

    answers: PerRow
    supported: PerRow


def _predict(
    encoder: Encoder,
    support: PairSupport,
    questions: Sequence[RowQuestion],
    first_row: int,
    frame: pd.DataFrame,
    columns: Columns,
) -> Predicted:
    frame = frame if encoder.columns else frame.iloc[:, :0]  # an A/B test: any rows will do
    x = encoder(frame)
    novel = np.any([np.zeros(len(x), bool), *encoder.novel(frame).values()], axis=0)
    answers = np.column_stack([x[:, :0], *(question(x) for question in questions)])
    return Predicted(PerRow([answers]), PerRow([support.covers(x) & ~novel]))


def _held_out(
    encoder: Encoder,
    ridges: dict[int, EffectRidge | None],
    first_row: int,
    frame: pd.DataFrame,
    columns: Columns,
) -> PerRow:
    """On one block: each row's effect by its own fold's ridge, and NaN where there is none."""
    x = encoder(frame)
    values = np.full(len(frame), np.nan)
    for fold, rows in groups_of(columns["fold"]):
        if fold in ridges:
            ridge = ridges[fold]
            values[rows] = ridge.predict(x[rows])[:, -1] if ridge else 0.0
    return PerRow([values])


@dataclass(eq=False)
class PersonalEffects:
    """Personal effects of the first arm of `pair` against the second, whose mean is `average`."""

    nuisances: Nuisances
    pair: tuple[int, int]
    average: Estimate
    has_predicted: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """Pickled alone an estimate drops its scores, and rankings need the average's."""
        parts = {field.name: getattr(self.average, field.name) for field in fields(Estimate)}
        return vars(self) | {"average": parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, average=Estimate(**state["average"]))

    @property
    def log(self) -> Log:
        return self.nuisances.log

    @cached_property
    def contrast(self) -> PairRows:
        return PairRows.of(self.nuisances, self.pair, self.average.weights)

    @cached_property
    @one_blas_thread()
    def function(self) -> EffectFunction:
        """τ(x), centred on the average effect.

        Where the arms overlap too little for that to be reliable, it is centred on the average over
        the rows where they do.
        """
        nuisances, contrast, average = self.nuisances, self.contrast, self.average
        model = EffectModel.fit([contrast])
        assert average.by_row is not None and average.by_row.units.weights is not None
        rows, x = nuisances.log.sample, nuisances.data.sample_x
        weights = average.by_row.units.weights[rows]
        if not (average.diagnostics.reliable and weights.any()) and len(contrast.rows) > 1:
            rows, x, weights = contrast.rows, contrast.x, contrast.weights
            units = Units.of_rows(len(x), weights=weights, clusters=contrast.groups)
            scores = Scores.of(contrast.pseudo_outcome, units)
            average = Estimate.of(scores, average.diagnostics)
        outcomes = ArmOutcomes.of(nuisances, self.pair).with_shared_levels()
        return EffectFunction.around(
            average,
            x=x,
            weights=weights,
            predicted=outcomes.on_log(nuisances.data, rows, x, held_out=False),
            model=model,
            outcomes=outcomes,
            bounds=nuisances.outcome.bounds,
        )

    @cached_property
    def support(self) -> PairSupport:
        is_known, levels = self.contrast.categories, self.function.model.pairs[0].levels
        codes = {part.category: part.keys for part in levels if not is_known[part.category]}
        return PairSupport.of(self.nuisances, self.pair, codes)

    @cached_property
    def fold(self) -> np.ndarray:
        return self.log.folds(FOLDS)

    @cached_property
    @one_blas_thread()
    def held_out(self) -> np.ndarray:
        """Each logged row's predicted effect by the folds before its own, so NaN in the first.
        Each fold has a level of its own."""
        log = self.log
        if not log.encoder.owners:
            raise InputError(
                Argument("X"), " has no column that varies, so nothing tells people apart."
            )
        step = partial(_held_out, log.encoder, forward_ridges(self.contrast))
        return log.table.source.run(step, {"fold": self.fold}, BLOCK_ROWS, None).joined()

    @cached_property
    def column_pvalues(self) -> pd.Series:
        return by_column(self.contrast, self.log.encoder.owners)

    def ask(self, X: TableLike, *questions: RowQuestion) -> tuple[np.ndarray, np.ndarray]:
        """The answers for the rows of X, side by side, and which rows are supported."""
        log = self.log
        table = log.table if X is None else as_table(X)
        step = partial(_predict, log.encoder, self.support, questions)
        found = table.source.run(step, {}, BLOCK_ROWS, None)
        supported = found.supported.joined()
        if questions:
            if not supported.all():
                log.encoder.warn_of_new_levels(table.take(np.flatnonzero(~supported)[:BLOCK_ROWS]))
            self._warn(supported)
        return found.answers.joined(), supported

    def _warn(self, supported: np.ndarray) -> None:
        if not supported.all():
            warnings.warn(
                f"For {np.sum(~supported):,} of {len(supported):,} rows the log does not show both "
                "arms on rows like them, so their effects are guesses. See supported(X).",
                stacklevel=5,
            )
        elif not (checks := self.average.diagnostics).reliable:
            reason = max(checks.warnings, key=lambda each: each.unreliable)
            warnings.warn(f"These effects are not reliable. {reason}", stacklevel=5)

    def supported(self, X: TableLike) -> np.ndarray:
        return self.ask(X)[1]

    def predict(self, X: TableLike) -> np.ndarray:
        self.has_predicted = True
        return self.ask(X, self.function.predict)[0][:, 0]

    def quantile(self, level: float) -> float:
        """An interval's half-width in standard errors: Student's t quantile."""
        return float(stdtrit(self.average.degrees_of_freedom, (1 + level) / 2))

    def interval(self, X: TableLike, level: float) -> np.ndarray:
        """Each row's interval, (n, 2). An unsupported row's error also holds a single outcome's."""
        self.has_predicted = True
        answers, supported = self.ask(X, self.function.predict_with_error)
        values, errors = answers.T
        outcome = self.nuisances.outcome
        noise = outcome.residuals[outcome.seen].std()
        half_width = self.quantile(level) * np.hypot(errors, noise * ~supported)
        ends = np.column_stack([values - half_width, values + half_width])
        return np.clip(ends, *self.function.bounds)

    def qini(self, priority: np.ndarray | None = None, findings: Sequence[Finding] = ()) -> Qini:
        """The Qini curve of a user's `priority` on all rows, or else of the held-out
        predictions."""
        average = self.average
        if priority is None:
            sign = 1 if average.greater_is_better else -1
            return Qini.of(self.nuisances, average, sign * self.held_out, self.fold)
        assert average.by_row is not None and average.by_row.units.weights is not None
        counted = priority[average.by_row.units.weights > 0]
        if np.ptp(counted) <= CONSTANT * np.abs(counted).max():
            raise InputError(
                Argument("by"),
                " is the same for everyone, so it ranks no one. Give a score that varies, or "
                "leave it out to rank by predicted effect.",
            )
        checks = average.diagnostics.with_findings(findings)
        return Qini.of(
            self.nuisances, replace(average, diagnostics=checks), priority, 0 * self.fold
        )

    def heterogeneity(self) -> Heterogeneity:
        """Tests one effect for all against a trend in the held-out predictions, or in any
        column."""
        rising = Qini.of(self.nuisances, self.average, -self.held_out, self.fold)
        judged = self.contrast[rising.judged[self.contrast.rows]]
        learned = trend(judged, (rising.start + rising.end)[judged.rows], rising=True)
        pvalue = least_of(min(learned, self.column_pvalues.min()), 2)
        columns = pd.DataFrame({"importance": self._importances(), "pvalue": self.column_pvalues})
        columns = columns.sort_values(["importance", "pvalue"], ascending=[False, True])
        checks = rising.area().diagnostics
        return Heterogeneity(
            pvalue,
            calibration=self._calibration(rising),
            columns=columns,
            name=self.average.name,
            diagnostics=checks,
        )

    def _calibration(self, rising: Qini) -> pd.DataFrame:
        """The predicted and the found effect in each fifth of the rows, by held-out prediction."""
        predicted, table = np.zeros(len(self.fold)), []
        for _, rows in groups_of(self.fold):
            if rising.mass[rows].any():
                of_fold = self.held_out[rows]
                predicted[rows] = of_fold - np.average(of_fold, weights=rising.mass[rows])
        for low, high in pairwise(np.linspace(0, 1, CALIBRATION_GROUPS + 1)):
            found = rising.between(low, high)
            mass = rising.top(high) - rising.top(low)
            expected = self.average.value + np.average(predicted, weights=mass * rising.mass)
            table.append((expected, found.value, *found.interval(), found.diagnostics.reliable))
        groups = pd.RangeIndex(1, CALIBRATION_GROUPS + 1, name="group")
        return pd.DataFrame(table, groups, ["predicted", "found", "lower", "upper", "reliable"])

    def _importances(self) -> pd.Series:
        """Each column's share of the change in the predictions when it is shuffled."""
        x = self.nuisances.data.sample_x[:SHUFFLED_ROWS]
        owners = self.log.encoder.owners
        before = self.function.predict(x)
        change = self.column_pvalues * np.nan
        by_pvalue = np.argsort(self.column_pvalues.to_numpy(), kind="stable")
        for position in by_pvalue[:SHUFFLED_COLUMNS]:
            is_shuffled = [owner == change.index[position] for owner in owners]
            after = self.function.predict(np.where(is_shuffled, np.roll(x, 1, axis=0), x))
            change.iloc[position] = np.mean((after - before) ** 2)
        return change / (change.sum() or 1.0)
