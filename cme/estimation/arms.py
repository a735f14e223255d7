"""Two arms of a study: whom their means are for, and how alike they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cme.data.columns import label_text
from cme.data.kinds import NumberColumn, as_floats
from cme.data.log import Log
from cme.data.table import as_frame
from cme.errors import Argument, InputError, Message
from cme.estimation.counterfactual import Counterfactual
from cme.findings import Finding
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.results.diagnostics import Diagnostics

ESTIMANDS = "ate", "att", "atc", "overlap"
LISTED_LEVELS = 50  # the commonest of a category


def check_estimand(estimand: str) -> None:
    if estimand not in ESTIMANDS:
        problem = f" must be 'ate', 'att', 'atc' or 'overlap', not {estimand!r}."
        raise InputError(Argument("estimand"), problem)


def other_estimands(checks: Diagnostics, estimand: str) -> list[Finding]:
    """Where overlap is poor, the offer of the estimands that need less of it."""
    if "no_overlap" not in checks.codes or estimand == "overlap":
        return []
    offer = Message(
        "To ask only about those who could have had either level, pass ",
        Argument("estimand", "overlap"),
        ". For one arm's own rows, pass 'att' or 'atc'.",
    )
    return [Finding("other_estimand", offer, unreliable=False)]


def pair_propensities(nuisances: Nuisances, pair: tuple[int, int]) -> np.ndarray:
    """(n,): each row's chance of the first arm, given that it gets one of the two."""
    log, is_first = nuisances.log, nuisances.log.action == pair[0]
    if nuisances.space.n_cells == 2:
        received = nuisances.logged_propensities
        return np.where(is_first, received, 1 - received)
    if nuisances.propensities is None:
        return np.full(log.n_rows, is_first.sum() / np.isin(log.action, pair).sum())
    table = nuisances.propensities.table
    return table[:, pair[0]] / (table[:, pair[0]] + table[:, pair[1]])


def propensity_table(
    nuisances: Nuisances, pair: tuple[int, int], levels: np.ndarray
) -> pd.DataFrame:
    """For the rows of the two arms, by their positions: the `arm`, and the `propensity`."""
    action, chances = np.asarray(nuisances.log.action), pair_propensities(nuisances, pair)
    table = pd.DataFrame({"arm": levels[action], "propensity": np.asarray(chances)})
    return table[np.isin(action, pair)]


def questions_for(
    nuisances: Nuisances,
    *,
    estimand: str,
    pair: tuple[int, int],
    levels: np.ndarray,
    rows: np.ndarray,
) -> list[Question]:
    """The mean outcome under each arm of a `pair`, over the estimand's part of some `rows`.

    "att" averages over the first arm, and "atc" over the second. "overlap" weighs each row by
    (t − e)², whose mean is e (1 − e) even if e errs a little (Li, Morgan and Zaslavsky, 2018).
    """
    log = nuisances.log
    if estimand == "ate":
        return [Question.of(nuisances, log.within(rows), levels[code]) for code in pair]
    if estimand == "overlap":
        is_first, first = log.action == pair[0], pair_propensities(nuisances, pair)
        start = (is_first | (log.action == pair[1])) * np.where(is_first, 1 - first, first)
        population = log.within(rows * start**2)
    else:
        # The other arm stands in for this one by the odds, where those are known.
        is_own, p = log.action == pair[estimand == "atc"], log.propensity
        if log.periods is not None and nuisances.space.n_cells == 2:
            p = nuisances.logged_propensities
        start = 1.0 if p is None else np.where(is_own, 1, (1 - p) / p)
        population = log.within(rows & is_own)
    questions = (Question.of(nuisances, population, levels[code]) for code in pair)
    return [
        replace(q, rows=rows * log.weights, inverse=start, may_estimate=False) for q in questions
    ]


def balance_between(arms: Sequence[Counterfactual], pair: tuple[int, int]) -> pd.DataFrame:
    """A standardised difference is the gap in the arms' means over √((s₁² + s₀²) / 2), with the
    standard deviations before weighting. A Dask table is read on its sample."""
    log = arms[0].nuisances.log
    rows = np.arange(log.n_rows) if log.table.in_memory else log.sample
    frame = log.encoder.align(as_frame(log.table.raw)) if log.table.in_memory else log.sample_frame
    before = [log.weights[rows] * (log.action[rows] == code) for code in pair]
    after, table = [arm.weights[rows] for arm in arms], {}
    for name, values in _as_numbers(log, frame):
        is_seen, values, row = ~np.isnan(values), np.nan_to_num(values), dict[str, float]()
        for arm, plain, weighted in zip(("treated", "control"), before, after, strict=True):
            mean = _mean(values, plain * is_seen)
            row[f"n_{arm}"], row[f"mean_{arm}"] = int(np.count_nonzero(plain * is_seen)), mean
            row[f"sd_{arm}"] = _mean((values - mean) ** 2, plain * is_seen) ** 0.5
            row[f"weighted_{arm}"] = _mean(values, weighted * is_seen)
        table[name] = row
    names = [
        f"{k}_{arm}" for k in ("n", "mean", "sd", "weighted") for arm in ("treated", "control")
    ]
    found = pd.DataFrame.from_dict(table, orient="index", columns=names).rename_axis("column")
    pooled = np.sqrt((found.sd_treated**2 + found.sd_control**2) / 2)
    return found.assign(
        smd_before=(found.mean_treated - found.mean_control) / pooled,
        smd_after=(found.weighted_treated - found.weighted_control) / pooled,
    )


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ values / (weights.sum() or np.nan))


def _as_numbers(log: Log, frame: pd.DataFrame) -> Iterator[tuple[object, np.ndarray]]:
    """Each number in its own units, and a flag for each level and for each column's gaps."""
    for kind in (kind for kind in log.encoder.columns if kind.labels):
        column = frame[kind.name]
        if isinstance(kind, NumberColumn):
            yield kind.name, as_floats(column, kind.kind)
        else:
            counts = column.value_counts()
            for level in sorted(counts[counts > 0].index[:LISTED_LEVELS], key=label_text):
                yield f"{kind.name}={label_text(level)}", column.isin([level]).to_numpy(float)
        if column.isna().any():
            yield f"{kind.name} is missing", column.isna().to_numpy(float)
