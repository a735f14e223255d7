"""The check of a file's date columns that nothing adjusts for."""

from dataclasses import replace

import numpy as np

from cme import Finding
from cme.actions import Discrete
from cme.checks.drift import moves_both
from cme.estimation.fitting import Outcomes
from cme.nuisance.circumstances import has_circumstances
from evaluation.cli.logs import LoadedLog
from evaluation.report.basis import UNUSED_DATE
from evaluation.report.logs import LogColumns


def with_date_checks(log: LoadedLog, fit: Outcomes) -> LogColumns:
    """The log's columns, with a doubt for each unused date that moves both action and outcome."""
    names, checked = log.roles.unused_dates, fit.first.log
    if not names:
        return log.columns
    residuals = _residuals(fit)
    has_time = checked.periods is not None
    takes_time = isinstance(fit.first.space, Discrete) and not (checked.sources or has_time)
    doubts = [
        _doubt(name, takes_time=takes_time and not log.frame[name].hasnans)
        for name in names
        if moves_both(fit.first, log.frame[name].to_numpy(), residuals)
    ]
    return replace(log.columns, unused_dates=names, doubts=doubts)


def _residuals(fit: Outcomes) -> np.ndarray:
    """(n, q), with NaN for a gap. An outcome with no fit of its own stands for its residual."""
    log, columns = fit.first.log, []
    for number, name in enumerate(log.outcome_names):
        is_fitted = number == 0 or has_circumstances(log)
        values = fit[name].outcome.residuals if is_fitted else log.y[:, number]
        columns.append(np.where(np.asarray(log.seen[:, number]), np.asarray(values), np.nan))
    return np.column_stack(columns)


def _doubt(name: str, *, takes_time: bool) -> Finding:
    remedy = f"Pass --time {name!r}" if takes_time else "Add it to --context"
    return Finding(
        UNUSED_DATE,
        f"The action and the outcome both change with the column {name!r}, which nothing adjusts "
        f"for. So a trend may pass for an effect. {remedy} or, if it was recorded after the "
        f"action, pass --ignore-date {name!r}.",
    )
