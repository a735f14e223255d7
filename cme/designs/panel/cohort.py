"""The units that start in one period, against the untreated (Callaway and Sant'Anna, 2021).

For each other period, with Δ the change in the outcome since just before the start:

    effect = the cohort's mean of Δ − m(x), less the controls' mean of Δ − m(x) under weights w

where m is the controls' regression of Δ on the context, and w balances them against the cohort.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.designs.panel.context import ContextModel
from cme.designs.panel.table import FEWEST_CONTROLS, Panel

ROUNDING = 8 * np.finfo(float).eps  # of the largest outcome: a smaller residual is none


@dataclass(frozen=True, eq=False)
class Comparisons:
    """Sums over the treated unit-periods, in m columns, such as one cohort's periods. A column's
    effect is Σ (`gains` − `noise`) / Σ `treated`, and columns add up to their weighted average.

    Attributes:
        treated: (N, m): each unit's weight as a treated one.
        controls: (N, m): how many comparisons it is a control in.
        matching: (N, m): its weight as a control.
        gains: (N, m): its weight as a treated one, times its own effect.
        noise: (N, m): its weight as a control, times its residual. Each column sums to 0.
        correction: (m,): the part of the gains that the weights, and not the model, account for.
        plain: (m,): the total gain, were the context ignored.
        outcomes: (N, m): each unit's weight as a treated one, times its outcome.
        changes: (N, m): each unit's Δ, on whichever side it is.
        elapsed: (m,): the treated units' total time since the base period, negative before it.
    """

    treated: np.ndarray
    controls: np.ndarray
    matching: np.ndarray
    gains: np.ndarray
    noise: np.ndarray
    correction: np.ndarray
    plain: np.ndarray
    outcomes: np.ndarray
    changes: np.ndarray
    elapsed: np.ndarray

    @classmethod
    def empty(cls, n_units: int, n_columns: int) -> Comparisons:
        return cls(
            treated=np.zeros((n_units, n_columns), order="F"),
            controls=np.zeros((n_units, n_columns), order="F"),
            matching=np.zeros((n_units, n_columns), order="F"),
            gains=np.zeros((n_units, n_columns), order="F"),
            noise=np.zeros((n_units, n_columns), order="F"),
            correction=np.zeros(n_columns),
            plain=np.zeros(n_columns),
            outcomes=np.zeros((n_units, n_columns), order="F"),
            changes=np.zeros((n_units, n_columns), order="F"),
            elapsed=np.zeros(n_columns),
        )

    def add(self, other: Comparisons, *, first_column: int) -> None:
        """Adds the other's columns to as many of these, in place."""
        for name, values in vars(other).items():
            getattr(self, name)[..., first_column : first_column + values.shape[-1]] += values

    def total(self, columns: np.ndarray | list[int]) -> Comparisons:
        """The sums of some columns, given by a mask or by number, with no axis for the column."""
        return Comparisons(
            **{name: values[..., columns].sum(axis=-1) for name, values in vars(self).items()}
        )

    @property
    def mean_elapsed(self) -> float:
        """For a `total`: the bias that a drift of 1 a period from the controls would give it."""
        return float(self.elapsed / self.treated.sum())


def compare_by_lag(panel: Panel, context: ContextModel | None) -> tuple[np.ndarray, Comparisons]:
    """The lags, which count the periods since a start, and all the cohorts' sums for each."""
    lags = np.arange(-panel.starts[-1], len(panel.periods) - panel.starts[0])
    sums = Comparisons.empty(len(panel.units), len(lags))
    for start in panel.starts:
        sums.add(compare(panel, start, context), first_column=panel.starts[-1] - start)
    return lags, sums


def compare(panel: Panel, start: int, context: ContextModel | None) -> Comparisons:
    """One cohort's sums, with a column for each period. A column is empty in the base period, and
    where either side lacks units."""
    base = panel.base_period(start)
    cutoffs = panel.cohort_cutoffs(start)

    # The two sides' weights, (N, T), among the units that are seen in both periods.
    change = panel.y - panel.y[:, [base]]
    is_seen = ~np.isnan(change)
    change = np.where(is_seen, change, 0)
    is_treated = is_seen & (panel.start == start)[:, None]
    is_control = is_seen & (panel.start[:, None] > cutoffs)
    is_usable = is_treated.any(axis=0) & (is_control.sum(axis=0) >= FEWEST_CONTROLS)
    is_usable[base] = False
    is_control &= is_usable
    treated = panel.weights[:, None] * (is_treated & is_usable)
    even = _shares(panel.weights[:, None] * is_control)

    # Δ − m(x), and w. With no context they are Δ, and the controls' own shares.
    residuals = change
    weights = even
    if context:
        residuals = change - (context.paths - context.paths[:, [base]])
        weights = context.balanced(panel, start, is_treated=is_treated, is_control=is_control)
        weights = _calibrated(weights, even=even, target=_shares(treated), index=context.index)
    control_mean = _column_sums(weights, residuals)
    excess = residuals - control_mean
    excess[np.abs(excess) <= ROUNDING * panel.largest_outcome] = 0

    sizes = treated.sum(axis=0)
    return Comparisons(
        treated=treated,
        controls=is_control,
        matching=sizes * weights,
        gains=treated * excess,
        noise=sizes * weights * excess,
        correction=sizes * (_column_sums(even, residuals) - control_mean),
        plain=_column_sums(treated, change) - sizes * _column_sums(even, change),
        outcomes=treated * np.where(is_seen, panel.y, 0),
        changes=change * (is_control | (treated > 0)),
        elapsed=sizes * (panel.times - panel.times[base]),
    )


def _calibrated(
    weights: np.ndarray, *, even: np.ndarray, target: np.ndarray, index: np.ndarray
) -> np.ndarray:
    """The (N, T) balancing `weights`, made to sum to 1 over each period's controls, and to give the
    (N,) `index` the mean that the `target` shares give it. That makes up for the weights'
    penalty. Both moves are in proportion to the controls' `even` shares."""
    weights = weights / len(weights)
    weights = weights + even * (1 - weights.sum(axis=0))

    imbalance = index @ (target - weights)
    centred = index[:, None] - index @ even
    penalty = _column_sums(even, even)  # one unit's worth
    variance = _column_sums(even, centred**2) + penalty
    return weights + even * centred * imbalance / np.maximum(variance, 1e-12)


def _shares(weights: np.ndarray) -> np.ndarray:
    """Each column over its sum. An empty one stays 0."""
    totals = weights.sum(axis=0)
    return weights / np.where(totals > 0, totals, 1)


def _column_sums(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(T,): Σₙ weights × values, for two (N, T) arrays."""
    return np.einsum("nt,nt->t", weights, values)
