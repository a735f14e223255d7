"""What each policy does: its share of each action, or its mean dose."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cme.data.columns import find_labels, label_text, labels
from cme.results.display import rounded
from evaluation.report.blocks import Table
from evaluation.report.logs import LogColumns
from evaluation.report.privacy.disclosure import OTHERS, LoggedValues, parts_to_withhold

SHOWN = 6
"""As many actions as fit across a terminal. The rest share one column."""
DOSE_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)


def followers(log: LogColumns, policy: Any) -> np.ndarray:
    """Marks the rows whose logged action the policy might give them."""
    codes, levels = labels(log.action, "action")
    if isinstance(policy, pd.DataFrame):
        is_logged = find_labels(policy.columns, levels) == codes[:, None]
        return np.asarray((is_logged & (policy.to_numpy() > 0)).any(axis=1))
    own, names = pd.factorize(pd.Series(policy))  # one entry, if it is for everyone
    return np.asarray(find_labels(names, levels)[own] == codes)


def action_shares(log: LogColumns, policies: Mapping[str, Any]) -> pd.DataFrame:
    """The weighted share of rows that get each action: (policies, logged actions).

    The actions that few rows took share one column, with the next rarest if that is still few.
    """
    codes, levels = labels(log.action, "action")
    rows = []
    for policy in policies.values():
        if isinstance(policy, pd.DataFrame):
            names, mass = policy.columns, np.average(policy, axis=0, weights=log.weight)
        elif isinstance(policy, pd.Series):
            chosen, names = pd.factorize(policy)
            mass = np.bincount(chosen, weights=log.weight)
        else:
            names, mass = [policy], np.ones(1)
        found = find_labels(names, levels)  # a column of zeros may name an action never logged
        logged = found >= 0
        by_action = np.bincount(found[logged], weights=mass[logged], minlength=len(levels))
        rows.append(by_action / mass.sum())
    shares = pd.DataFrame(rows, index=list(policies), columns=[label_text(a) for a in levels])
    counts = pd.DataFrame([np.bincount(codes, minlength=len(levels))])
    is_rare = counts.columns.isin(parts_to_withhold(counts))
    if is_rare.any():
        return shares.loc[:, ~is_rare].assign(**{OTHERS: shares.loc[:, is_rare].sum(axis=1)})
    return shares


def share_table(shares: pd.DataFrame, action: str) -> Table:
    """`action_shares` as a table. `action` is the name of the log's column."""
    if shares.shape[1] > SHOWN + 1:
        main = shares[shares.max().nlargest(SHOWN).index]
        rest = (1 - main.sum(axis=1)).rename(f"{shares.shape[1] - SHOWN} others")
        shares = pd.concat([main, rest], axis=1)
    rows = [[name, *(f"{share:z.1%}" for share in row)] for name, *row in shares.itertuples()]
    header = [f"Share of each {action}", *shares.columns]
    return Table(header, rows, f"The share of rows to which each policy gives each {action}.")


def dose_table(log: LogColumns, policies: Mapping[str, Any]) -> Table:
    """Each policy's weighted mean dose, with a column for each of the dose's dimensions."""
    logged = pd.DataFrame(log.action)
    rows = []
    for name, policy in policies.items():
        means = np.average(pd.DataFrame(policy), axis=0, weights=log.weight)
        rows.append([name, *map(rounded, means, logged.std() / 10)])
    return Table(["Policy", *(f"Mean {name}" for name in logged.columns)], rows)


def dose_spread_table(log: LogColumns, doses: pd.DataFrame, *, rows: np.ndarray) -> Table:
    """The weighted mean and quantiles of a rule's `doses` for some `rows`, given by position, and
    of those that they got. `doses` has a column for each of the dose's dimensions."""
    weights = None if log.weight is None else log.weight.to_numpy()[rows]
    lines = []
    for (name, logged), (_, own) in zip(
        pd.DataFrame(log.action).items(), doses.items(), strict=True
    ):
        values, precision = LoggedValues(logged), logged.std() / 10
        for side, dose in {"with the rule": own, "in the log": logged.iloc[rows]}.items():
            quantiles = np.quantile(dose, DOSE_QUANTILES, weights=weights, method="inverted_cdf")
            numbers = [np.average(dose, weights=weights), *values.blurred(quantiles)]
            cells = ["too few rows" if np.isnan(x) else rounded(x, precision) for x in numbers]
            lines.append([f"{name} {side}", *cells])
    header = ["Doses", "Mean", *(f"{level:.0%}" for level in DOSE_QUANTILES)]
    return Table(header, lines, "Each share of the rows gets no more than its figure.")
