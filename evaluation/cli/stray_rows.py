"""Leaving out the rows of rare actions, where they are too few to hide one another.

The log's totals less those of the common actions are the totals of the rare ones. So an answer that
counted one such row would give away its outcome and its context.
"""

import warnings
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from cme.checks.control import control_rank
from cme.data.columns import find_labels, label_text
from evaluation.cli.logs import LoadedLog
from evaluation.cli.messages import FILE_ROWS
from evaluation.report.answers.policies import NamedPolicy
from evaluation.report.logs import LogColumns
from evaluation.report.privacy.disclosure import common_levels, is_few, left_out, too_few_rows


def treated_without_strays(log: LoadedLog, *, control: str | None) -> LoadedLog:
    """The log of `cme effect` without its stray rows. They must not be the control's."""
    action, is_stray = log.columns.action, _stray_rows(log.columns)
    for level, rows in _counts(action[is_stray]).items():
        if control is None:
            is_control = all(control_rank(level) > control_rank(a) for a in set(action[~is_stray]))
        else:
            is_control = _is_among(level, [control])
        if is_control:
            advice = "Name another with --control, or merge levels."
            raise too_few_rows(f"The control {level!r}", rows, advice=advice)
    return _without(log, is_stray)


def evaluated_without_strays(
    log: LoadedLog, policies: dict[str, Any], baseline: NamedPolicy | None
) -> tuple[LoadedLog, dict[str, Any], NamedPolicy | None]:
    """The log, the policies and the baseline of `cme evaluate`, each without the stray rows."""
    columns, is_stray = log.columns, _stray_rows(log.columns)
    if not is_stray.any():
        # Rare actions may have many rows, and only a few outcomes. Those are in the log's mean.
        recorded = columns.action[_rare_action_rows(columns) & columns.informative]
        if is_few(len(recorded)):
            raise _rare_action_error(recorded)
        return log, policies, baseline
    policies = {name: _policy(name, each, columns, is_stray) for name, each in policies.items()}
    if baseline:
        policy = _policy(baseline.name, baseline.policy, columns, is_stray)
        baseline = NamedPolicy(baseline.name, policy)
    return _without(log, is_stray), policies, baseline


def _rare_action_rows(log: LogColumns) -> np.ndarray:
    """Marks the rows of the actions that under 10 informative rows took."""
    return np.asarray(~log.action.isin(common_levels(log.action[log.informative])))


def _stray_rows(log: LogColumns) -> np.ndarray:
    """Marks the rows of the rare actions, if 1 to 9 of them have any weight. Otherwise none."""
    is_rare = _rare_action_rows(log)
    has_weight = is_rare if log.weight is None else is_rare & (log.weight > 0)
    return is_rare & bool(is_few(has_weight.sum()))


def _without(log: LoadedLog, is_stray: np.ndarray) -> LoadedLog:
    """The log as if its file did not have those rows. A note says so, without their number."""
    if not is_stray.any():
        return log
    columns = log.columns
    if columns.action[~is_stray].nunique() < 2:
        raise _rare_action_error(columns.action[is_stray])
    warnings.warn(left_out(f"the few rows with a rare {columns.action_name}"), stacklevel=3)

    in_file = FILE_ROWS.get()
    FILE_ROWS.set(np.flatnonzero(~is_stray) if in_file is None else in_file[~is_stray])
    kept = {
        each.name: _other_rows(getattr(columns, each.name), is_stray) for each in fields(columns)
    }
    return replace(
        log,
        covariates=kept["context"],  # only proxies add to the context, and they refuse rare levels
        frame=_other_rows(log.frame, is_stray),
        columns=LogColumns(**kept),
    )


def _policy(name: str, policy: Any, log: LogColumns, is_stray: np.ndarray) -> Any:
    """The policy on the other rows. It is refused if it gives them an action of the strays."""
    policy = _other_rows(policy, is_stray)
    if isinstance(policy, pd.DataFrame):
        given = policy.columns[(policy > 0).any()]
    else:
        given = pd.Series(policy).unique()
    for action, rows in _counts(log.action[is_stray]).items():
        if _is_among(action, given):
            subject = f"The policy {name!r}, where it gives {label_text(action)!r},"
            raise too_few_rows(subject, rows, advice="Merge that action with another.")
    return policy


def _other_rows(table: Any, is_stray: np.ndarray) -> Any:
    """A pandas or Dask table without the marked rows. Anything else is returned as it is."""
    if isinstance(table, pd.Series | pd.DataFrame):
        return table[~is_stray].reset_index(drop=True)
    if not hasattr(table, "map_partitions"):
        return table
    lengths = table.map_partitions(len).compute().to_numpy()
    starts = np.cumsum(lengths) - lengths
    strays = np.flatnonzero(is_stray)

    def kept(part: pd.DataFrame, partition_info: dict[str, Any]) -> pd.DataFrame:
        positions = starts[partition_info["number"]] + np.arange(len(part))
        return part[~np.isin(positions, strays)]

    return table.map_partitions(kept, meta=table._meta)


def _counts(actions: pd.Series) -> pd.Series:
    return actions.astype(object).value_counts()


def _is_among(action: Any, names: Any) -> bool:
    return bool((find_labels(names, np.array([action], object)) >= 0).any())


def _rare_action_error(actions: pd.Series) -> ValueError:
    """The refusal of a question that cannot do without the rows that took these actions."""
    counts = _counts(actions)
    return too_few_rows(f"The {actions.name} {label_text(counts.index[0])!r}", counts.iloc[0])
