"""Does a date that nothing adjusts for move both the action and the outcome?"""

from __future__ import annotations

import numpy as np
from scipy.special import chdtrc

from cme.data.periods import OUTCOME_LEVEL, TESTED_ACTIONS, mundlak_pvalue, stretches
from cme.data.units import by_cluster
from cme.nuisance.nuisances import Nuisances

ACTION_LEVEL = 1e-3  # of the first test; both must reject
LONG_PERIODS = 8  # a slow drift is plainest in a few long periods, and a weekly cycle in short ones
MOST_CELLS = 20_000_000  # rows × columns that are read


def moves_both(nuisances: Nuisances, times: np.ndarray, residuals: np.ndarray) -> bool:
    """Whether the actions change with the (n,) `times` beyond what the context explains, and the
    outcomes' (n, q) `residuals` change with them. NaN is a gap in either.

    The second is Mundlak's test, which finds just the drift that would bias an answer. Its errors
    are clustered by the log's groups.
    """
    rows = _tested_rows(nuisances, ~np.isnan(times), n_outcomes=residuals.shape[1])
    if len(np.unique(times[rows])) < 2:
        return False
    actions = nuisances.space.indicators(np.asarray(nuisances.log.action)[rows]).astype(float)
    surprises = actions
    if nuisances.propensities is not None:
        surprises = actions - np.asarray(nuisances.propensities.table)[rows]
    commonest = np.argsort(-actions.var(axis=0), kind="stable")[:TESTED_ACTIONS]
    actions, surprises = actions[:, commonest], surprises[:, commonest]
    surprises = surprises - surprises.mean(axis=0)

    short = stretches(times[rows], n_actions=nuisances.space.n_cells)
    sizes = np.bincount(short)
    long = ((np.cumsum(sizes) - sizes) * LONG_PERIODS // len(rows))[short]
    scales = [short, np.unique(long, return_inverse=True)[1]]
    groups = None if nuisances.log.groups is None else np.asarray(nuisances.log.groups)[rows]
    for periods in scales:
        means = by_cluster(surprises, periods) / np.bincount(periods)[:, None]
        if _action_pvalue(surprises, means, periods) * len(scales) > ACTION_LEVEL:
            continue
        pvalue = mundlak_pvalue(residuals[rows], actions, shares=means[periods], groups=groups)
        if pvalue * len(scales) < OUTCOME_LEVEL:
            return True
    return False


def _tested_rows(nuisances: Nuisances, is_dated: np.ndarray, *, n_outcomes: int) -> np.ndarray:
    """The positions of the dated rows that count. Of too many, they are a random part."""
    log = nuisances.log
    rows = np.flatnonzero(is_dated & (np.asarray(log.weights) > 0))
    rows = np.random.default_rng(nuisances.settings.seed).permutation(rows)
    return rows[: MOST_CELLS // (nuisances.space.n_cells + n_outcomes + TESTED_ACTIONS)]


def _action_pvalue(surprises: np.ndarray, means: np.ndarray, periods: np.ndarray) -> float:
    """A χ² test of each of K columns' (periods, K) `means`, with Bonferroni's correction."""
    if len(means) < 2:
        return 1.0
    variances = surprises.var(axis=0)
    statistics = np.bincount(periods) @ means**2 / np.where(variances > 0, variances, np.inf)
    return float(chdtrc(len(means) - 1, statistics.max()) * len(statistics))
