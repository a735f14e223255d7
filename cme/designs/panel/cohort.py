"""The units that start in one period, against the untreated (Callaway and Sant'Anna, 2021).

For each other period, with Δ the change in the outcome since just before the start:

    effect = the cohort's mean of Δ − m(x), less the controls' mean of Δ − m(x) under weights w

where m is the controls' regression of Δ on the context, and w balances them against the cohort.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.designs.panel.context import ContextModel
from cme.designs.panel.table import Panel

FEWEST_CONTROLS = 2  # one alone is its own fit, and shows no noise


@dataclass(frozen=True, eq=False)
class Comparisons:
    """Sums over the treated unit-periods, in m columns, such as one cohort's periods. A column's
    effect is Σ (`gains` − `noise`) / Σ `treated`, and columns add up to their weighted average.

    Attributes:
        treated: (N, m): each unit's weight as a treated one.
        controls: (N, m): how many comparisons it is a control in.
        gains: (N, m): its weight as a treated one, times its own effect.
        noise: (N, m): its weight as a control, times its residual. Each column sums to 0.
        correction: (m,): the part of the gains that the weights, and not the model, account for.
        plain: (m,): the total gain, were the context ignored.
        outcomes: (m,): the treated units' total outcome.
    """

    treated: np.ndarray
    controls: np.ndarray
    gains: np.ndarray
    noise: np.ndarray
    correction: np.ndarray
    plain: np.ndarray
    outcomes: np.ndarray

    @classmethod
    def empty(cls, n_units: int, n_columns: int) -> Comparisons:
        by_unit = [np.zeros((n_units, n_columns), order="F") for _ in range(4)]
        return cls(*by_unit, *np.zeros((3, n_columns)))

    def add(self, other: Comparisons, *, first_column: int) -> None:
        """Adds the other's columns to as many of these, in place."""
        for name, values in vars(other).items():
            getattr(self, name)[..., first_column : first_column + values.shape[-1]] += values

    def total(self, columns: slice) -> Comparisons:
        """Some columns' sums, with no axis for the column."""
        return Comparisons(**{k: v[..., columns].sum(axis=-1) for k, v in vars(self).items()})


def compare(panel: Panel, start: int, context: ContextModel | None) -> Comparisons:
    """A column for each period. It is empty in the base period, and where either side is."""
    base, periods = panel.base_period(start), np.arange(len(panel.periods))
    change = panel.y - panel.y[:, [base]]
    is_seen, rounds = ~np.isnan(change), panel.round_of(np.maximum(periods, start))
    is_treated = is_seen & (panel.start == start)[:, None]
    is_control = is_seen & (panel.start[:, None] > rounds)
    is_usable = is_treated.any(axis=0) & (is_control.sum(axis=0) >= FEWEST_CONTROLS)
    is_usable[base] = False
    treated, controls = (panel.weights[:, None] * (s & is_usable) for s in (is_treated, is_control))
    change, sizes, even = np.where(is_seen, change, 0), treated.sum(axis=0), _shares(controls)

    residuals, weights = change, even
    if context:
        residuals = change - (context.paths - context.paths[:, [base]])
        balanced = [context.weights.get((start, last), panel.weights) for last in rounds.tolist()]
        weights = np.transpose(balanced) * (controls > 0)
        weights = _calibrated(weights, even=even, target=_shares(treated), index=context.index)
    level = _column_sums(weights, residuals)
    return Comparisons(
        treated=treated,
        controls=controls > 0,
        gains=treated * (residuals - level),
        noise=sizes * weights * (residuals - level),
        correction=sizes * (_column_sums(even, residuals) - level),
        plain=_column_sums(treated, change) - sizes * _column_sums(even, change),
        outcomes=_column_sums(treated, np.where(is_seen, panel.y, 0)),
    )


def _calibrated(
    weights: np.ndarray, *, even: np.ndarray, target: np.ndarray, index: np.ndarray
) -> np.ndarray:
    """(N, T) weights that sum to 1 over each period's controls, and give the `index` its mean under
    the `target`. That makes up for gaps, and for the weights' penalty."""
    weights = weights / len(weights)
    weights = weights + even * (1 - weights.sum(axis=0))
    centred = index[:, None] - index @ even
    variance = _column_sums(even, centred**2) + _column_sums(
        even, even
    )  # with one unit's worth more
    return weights + even * centred * (index @ (target - weights)) / np.maximum(variance, 1e-12)


def _shares(weights: np.ndarray) -> np.ndarray:
    totals = weights.sum(axis=0)
    return weights / np.where(totals > 0, totals, 1)


def _column_sums(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.einsum("nt,nt->t", weights, values)
