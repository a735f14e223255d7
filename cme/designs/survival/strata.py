"""Strata of the context that need baseline hazards of their own for censoring.

Contracts of different lengths end at different times, which no smooth relative risk describes. The
censoring weights show it: in some part of the context and some step, the weight that the censored
rows lose is not what the others gain. Each stratum is cut in two where that imbalance is clearest.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array
from scipy.stats import chi2

from cme.data.log import Log
from cme.designs.survival.arm import LEAST_FOLLOWED
from cme.designs.survival.follow_up import CENSORED
from cme.designs.survival.hazard import Hazard

BINS = 10  # into which a stratum's numbers are put
LEVEL = 0.05  # the chance of cutting a stratum whose hazard is right
MOST_STRATA = 32  # an arm with so many is cut no further: a date of entry could be cut without end


@dataclass(frozen=True, eq=False)
class Stratifier:
    """Cuts strata along (n,) `columns`, judging by the `log`'s sample. A column holds a category's
    levels as integers from 0, or else floats, with −∞ for a gap."""

    log: Log
    columns: list[np.ndarray]

    @classmethod
    def of(cls, log: Log, prognosis: np.ndarray) -> Stratifier:
        """On the context's columns, and on the (n,) `prognosis`, which holds their interactions."""
        codes = log.encoder.codes(log.table.take(np.arange(log.n_rows)))
        columns = [
            np.unique(values, return_inverse=True)[1]
            if kind == "category"
            else np.where(np.isnan(values), -np.inf, values)
            for values, kind in zip(codes.T, log.encoder.kinds.values(), strict=True)
        ]
        return cls(log, [*columns, prognosis.astype(float)])

    def refined(self, censoring: Hazard, rows: np.ndarray) -> np.ndarray:
        """(n,): the strata of the arm with these `rows`, after at most one more cut of each."""
        strata = censoring.risk.strata.copy()
        sampled = rows[np.isin(rows, self.log.sample)]
        for stratum in range(len(censoring.baselines)):
            if strata.max() + 1 == MOST_STRATA:
                break
            is_own = strata == stratum
            is_cut_off = self._cut(censoring, rows=sampled[is_own[sampled]])
            strata[is_own & is_cut_off] = strata.max() + 1
        return strata

    def _cut(self, censoring: Hazard, rows: np.ndarray) -> np.ndarray:
        """(n,): one side of the best cut of these `rows`. It is empty unless some column's bins
        differ in their imbalance in some step, beyond chance by Bonferroni's rule."""
        imbalance, variance = _imbalance(censoring, rows=rows, weights=self.log.weights[rows])
        if not variance.any():
            return np.zeros(self.log.n_rows, bool)
        sums = []
        for values in self.columns:
            bins = _bins(values[rows], sample=values[rows])
            is_in_bin = csc_array((np.ones(len(rows)), bins, np.arange(len(rows) + 1)))
            sums.append((is_in_bin @ imbalance, is_in_bin @ variance))
        statistics, degrees = np.stack([_heterogeneity(*each) for each in sums], axis=1)
        pvalues = chi2.sf(statistics, degrees)  # (columns, K)
        if pvalues.min() > LEVEL / pvalues.size:
            return np.zeros(self.log.n_rows, bool)

        # The least p-values may all round to 0.
        excess = np.where(pvalues == pvalues.min(), statistics - degrees, -np.inf)
        column, step = divmod(int(excess.argmax()), excess.shape[1])
        by_bin, variance_by_bin = sums[column]
        side = _low_bins(by_bin[:, step], variance_by_bin[:, step])
        values = self.columns[column]
        return np.isin(_bins(values, sample=values[rows]), side)


def _bins(values: np.ndarray, *, sample: np.ndarray) -> np.ndarray:
    """A category's levels, or the places of numbers among the quantiles of a `sample` of them."""
    if values.dtype.kind == "i":
        return values
    cuts = np.sort(sample)[np.arange(BINS) * len(sample) // BINS]
    return np.searchsorted(cuts, values)


def _imbalance(
    censoring: Hazard, *, rows: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each (rows, K): the relative change in a censoring weight over a step, and its variance.

    A row that meets the hazard h changes by r = eʰ − 1, or by −1 if it is censored. If the hazard
    is right, r has mean 0, and both r² and eʰ − 1 estimate its variance. Their average keeps both a
    few censored rows and a chance lack of them from passing for evidence.
    """
    follow_up = censoring.follow_up
    met = censoring.by_step(follow_up.time[rows], rows)
    gain = np.expm1(np.minimum(met, -np.log(LEAST_FOLLOWED)))
    is_last_step = follow_up.step[rows] == np.arange(len(met))[:, None]
    is_censored = is_last_step & follow_up.exits_by(CENSORED, follow_up.horizon)[rows]
    change = np.where(is_censored, -1, gain)
    variance = (change**2 + gain) / 2
    return (weights * change).T.copy(), (weights**2 * variance).T.copy()


def _heterogeneity(imbalance: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """(2, K): each step's χ² and its degrees of freedom, from (bins, K) sums R and V:

    χ² = Σ R² / V − (Σ R)² / Σ V
    """
    tiny = np.finfo(float).tiny
    apart = np.sum(imbalance**2 / (variance + tiny), axis=0)
    together = imbalance.sum(axis=0) ** 2 / (variance.sum(axis=0) + tiny)
    degrees = np.maximum(np.count_nonzero(variance, axis=0) - 1, 1)
    return np.array([apart - together, degrees])


def _low_bins(imbalance: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The bins on one side of the cut in two with the largest χ², from (bins,) sums R and V. As in
    a regression tree, that cut lies along the order of R / V."""
    bins = np.flatnonzero(variance)
    bins = bins[np.argsort(imbalance[bins] / variance[bins])]
    sums = np.array([imbalance[bins], variance[bins]])
    below = sums.cumsum(axis=1)[:, :-1]
    above = sums[:, ::-1].cumsum(axis=1)[:, -2::-1]
    statistics = below[0] ** 2 / below[1] + above[0] ** 2 / above[1]
    return bins[: statistics.argmax() + 1]
