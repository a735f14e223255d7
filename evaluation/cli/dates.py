"""The check of a file's date columns that nothing adjusts for."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

from cme import Finding, InstrumentalEffect, PolicyEvaluator, ProximalEffect, SurvivalEffect
from cme.actions import Discrete
from cme.checks.drift import moves_both
from cme.data.calendar import recurring_cycles
from cme.estimation.fitting import Outcomes
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from evaluation.cli.logs import LoadedLog
from evaluation.report.logs import LogColumns
from evaluation.report.text.basis import UNUSED_DATE

FOLLOW_UP_EXPLAINED = 0.7
"""Two dates bound the follow-up if the time between them explains so much of its variance."""


def has_dates_to_check(log: LoadedLog) -> bool:
    """Whether `with_date_checks` could find anything, so that it is worth a fit."""
    return bool(_dates(log))


def with_date_checks(log: LoadedLog, fit: Outcomes) -> LogColumns:
    """The log's columns, with a doubt for each unused date that moves both action and outcome."""
    if not has_dates_to_check(log):
        return log.columns
    checked = fit.first.log
    has_time = checked.periods is not None
    takes_time = isinstance(fit.first.space, Discrete) and not (checked.sources or has_time)
    return _DateCheck(fit.first, _residuals(fit), takes_time=takes_time).of(log, _dates(log))


def with_survival_date_checks(log: LoadedLog, model: SurvivalEffect) -> LogColumns:
    """The same, for the time lost to any event. The date on which follow-up ended is no cause."""
    dates, time = _dates(log), log.columns.outcome.to_numpy(float)
    causes = {name: own for name, own in dates.items() if not _is_end(own, dates.values(), time)}
    fit = model.outcomes_.first
    return _DateCheck(fit, fit.outcome.residuals[:, None]).of(log, causes)


def with_two_stage_date_checks(
    log: LoadedLog, model: InstrumentalEffect | ProximalEffect, *, instrument: pd.DataFrame | None
) -> LogColumns:
    """The same, where a hidden cause is allowed for.

    A date may move the treatment and the outcome, but not the `instrument` and the outcome. With
    proxies it may move the treatment and the hidden cause, but not what they leave of the outcome.
    """
    if not (dates := _dates(log)):
        return log.columns
    if isinstance(model, ProximalEffect):
        fit = _one_step_fit(log.columns, pd.DataFrame(log.columns.action), seed=model.random_state)
        return _DateCheck(fit.first, model.residuals_[:, None]).of(log, dates)
    assert instrument is not None
    fit = _one_step_fit(log.columns, instrument, seed=model.random_state)
    return _DateCheck(fit.first, _residuals(fit), cause="instrument").of(log, dates)


def _dates(log: LoadedLog) -> dict[str, np.ndarray]:
    """Each row's rank in time, or NaN, for each unused date that has two values or more."""
    dates = {}
    for name in log.roles.unused_dates:
        ranks, values = pd.factorize(log.frame[name], sort=True)
        if len(values) > 1:
            dates[name] = np.where(ranks < 0, np.nan, ranks)
    return dates


@dataclass(frozen=True)
class _DateCheck:
    """Tests whether a date moves both the action of a `fit` and the outcome's (n, q) `residuals`.

    `cause` names that action. `takes_time` is whether --time could adjust for a date.
    """

    fit: Nuisances
    residuals: np.ndarray
    cause: str = "action"
    takes_time: bool = False

    def of(self, log: LoadedLog, dates: Mapping[str, np.ndarray]) -> LogColumns:
        """The log's columns, with at most one doubt for each of the unused `dates`, given as
        ranks."""
        doubts = []
        for name, ranks in dates.items():
            takes_time = self.takes_time and not np.isnan(ranks).any()
            remedy = f"Pass --time {name!r}" if takes_time else "Add it to --context"
            doubts += self._trend(name, ranks, remedy) or self._cycle(name, log.frame[name], remedy)
        return replace(log.columns, unused_dates=list(dates), doubts=doubts)

    def _trend(self, name: str, ranks: np.ndarray, remedy: str) -> list[Finding]:
        """A doubt, if both change along the rows' (n,) `ranks` in time."""
        if not moves_both(self.fit, ranks, self.residuals):
            return []
        return [self._doubt(name, what="the column", change="trend", remedy=remedy)]

    def _cycle(self, name: str, column: pd.Series, remedy: str) -> list[Finding]:
        """A doubt, if both change with a cycle in a column of dates, such as the time of day."""
        for cycle, places in recurring_cycles(column).items():
            if moves_both(self.fit, places, self.residuals):
                what = f"the {cycle} in the column"
                return [self._doubt(name, what=what, change="cycle", remedy=remedy)]
        return []

    def _doubt(self, name: str, *, what: str, change: str, remedy: str) -> Finding:
        return Finding(
            UNUSED_DATE,
            f"The {self.cause} and the outcome both change with {what} {name!r}, which nothing "
            f"adjusts for. So a {change} may pass for an effect. {remedy} or, if it was recorded "
            f"after the {self.cause}, pass --ignore-date {name!r}.",
        )


def _residuals(fit: Outcomes) -> np.ndarray:
    """(n, q), with NaN for a gap. An outcome with no fit of its own stands for its residual."""
    log, columns = fit.first.log, []
    for number, name in enumerate(log.outcome_names):
        is_fitted = number == 0 or has_circumstances(log)
        values = fit[name].outcome.residuals if is_fitted else log.y[:, number]
        columns.append(np.where(np.asarray(log.seen[:, number]), np.asarray(values), np.nan))
    return np.column_stack(columns)


def _is_end(date: np.ndarray, dates: Iterable[np.ndarray], time: np.ndarray) -> bool:
    """Whether the follow-up `time` is about this date less one of the others, or a fixed day."""
    for start in [np.zeros(len(date)), *dates]:
        rows = ~np.isnan(date + start)
        if start is date or rows.sum() <= 3:
            continue
        ends = np.column_stack([date, -start])[rows]
        fit = LinearRegression(positive=True).fit(ends, time[rows])
        if fit.coef_[0] > 0 and fit.score(ends, time[rows]) > FOLLOW_UP_EXPLAINED:
            return True
    return False


def _one_step_fit(log: LogColumns, cause: pd.DataFrame, *, seed: Any) -> Outcomes:
    """The models of the outcome and of a `cause`, as if that were the action.

    One column of labels or of two values is discrete. Anything else is a dose, with a dimension
    for each column of numbers and for each further level.
    """
    first = cause.iloc[:, 0]
    is_discrete = cause.shape[1] == 1 and (first.dtype.kind not in "iuf" or first.nunique() == 2)
    evaluator = PolicyEvaluator(
        action_type="discrete" if is_discrete else "continuous",
        outcome_model="kernel",
        missing_outcome="adjust",
        random_state=seed,
    )
    action = first if is_discrete else pd.get_dummies(cause, drop_first=True).astype(float)
    with warnings.catch_warnings(action="ignore"):  # the model's own fit has given them
        evaluator.fit(
            log.context, log.outcome, action=action, groups=log.groups, sample_weight=log.weight
        )
    return evaluator.outcomes_
