"""Which recorded columns confound most, judged by two ridge regressions and without a refit.

A set of columns has two strengths: how much worse the outcome, and the action, are predicted
without it. Only what the other columns cannot stand in for counts.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from cme.data.columns import Label

ALIKE = 0.8  # columns that correlate by more stand in for each other, and are withheld together
LEAST_ACTION = 1e-4  # so that in a balanced log, the column that moves the outcome most leads
MOST_ACTIONS = 50  # of a long list, the commonest
MOST_SQUARED = 500  # a wider context is taken without its squares

Columns = tuple[Label, ...]


@dataclass(frozen=True)
class _RidgeFit:
    """β = V Xᵀy with V = (XᵀX + λI)⁻¹, for (n, p) standardised X and (n, q) y. λ is p, as if the
    columns explained half of y. `loss` is the least ‖y − Xβ‖² + λ‖β‖²."""

    inverse: np.ndarray
    coefficients: np.ndarray
    loss: float
    n_rows: int

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> _RidgeFit:
        n_rows, width = x.shape
        inverse = np.linalg.inv(x.T @ x + width * np.eye(width))
        cross = x.T @ y
        coefficients = inverse @ cross
        loss = float(np.sum(y**2) - np.sum(cross * coefficients))
        return cls(inverse, coefficients, loss, n_rows)

    def loss_without(self, features: np.ndarray) -> float:
        """The relative rise in the loss if some features g go: β_gᵀ V_gg⁻¹ β_g / loss, less the
        1 / n for each degree of freedom that chance gives."""
        block = self.inverse[np.ix_(features, features)]
        beta = self.coefficients[features]
        rise = np.sum(beta * np.linalg.solve(block, beta)) / (self.loss or np.inf)
        degrees = len(features) - len(self.inverse) * np.trace(block)
        return max(float(rise - degrees / self.n_rows), 0.0)


def _standardised(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Columns of weighted mean 0 and variance 1, with each row times the root of its weight."""
    centred = (values - np.average(values, axis=0, weights=weights)) * np.sqrt(weights)[:, None]
    deviations = np.sqrt(np.mean(centred**2, axis=0))
    return np.asarray(centred / np.where(deviations > 1e-9, deviations, np.inf))


class RecordedConfounders:
    """The strengths of a context's columns.

    Args:
        x: (n, p) encoded contexts. Their squares are added.
        owners: The column that each of the p features came from.
        actions: (n, k) actions as numbers, such as an indicator for each.
        y: (n,) outcomes.
        weights: (n,): how much each row counts.
    """

    def __init__(
        self,
        x: np.ndarray,
        owners: Sequence[Label],
        *,
        actions: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        weights = weights / weights.mean()
        self._columns = list(dict.fromkeys(owners))
        number = {column: j for j, column in enumerate(self._columns)}
        self._owners = np.array([number[owner] for owner in owners])
        features = _standardised(x, weights)
        self._alike = self._alike_columns(features)

        if x.shape[1] <= MOST_SQUARED:
            bends = np.any((x > x.min(axis=0)) & (x < x.max(axis=0)), axis=0)
            squares = (x[:, bends] - x[:, bends].mean(axis=0)) ** 2
            features = np.hstack([features, _standardised(squares, weights)])
            self._owners = np.append(self._owners, self._owners[bends])
        actions = actions[:, np.argsort(-actions.std(axis=0))[:MOST_ACTIONS]]
        actions = _standardised(actions, weights) * actions.std(axis=0)  # a rare one counts little
        self._action = _RidgeFit.of(features, actions)
        with_actions = np.hstack([features, _standardised(actions, np.ones(len(y)))])
        self._outcome = _RidgeFit.of(with_actions, _standardised(y[:, None], weights))

    def _alike_columns(self, features: np.ndarray) -> list[Columns]:
        """The columns, in sets that are linked by close correlations."""
        first, second = np.nonzero(np.abs(features.T @ features) > ALIKE * len(features))
        linked = np.zeros((len(self._columns),) * 2, dtype=bool)
        linked[self._owners[first], self._owners[second]] = True
        count, sets = connected_components(linked, directed=False)
        return [tuple(self._columns[j] for j in np.flatnonzero(sets == k)) for k in range(count)]

    def strengths(self, columns: Collection[Label]) -> tuple[float, float]:
        """The relative rise in the squared errors of the outcome and the action, without them."""
        numbers = [self._columns.index(column) for column in columns]
        features = np.flatnonzero(np.isin(self._owners, numbers))
        return self._outcome.loss_without(features), self._action.loss_without(features)

    def strongest(self, count: int) -> list[Columns]:
        """Up to `count` columns, each with those like it. Each in turn adds most to the product of
        the two strengths of all chosen so far, which the bound on the bias grows with."""
        chosen: list[Columns] = []

        def confounding(candidate: Columns) -> float:
            outcome, action = self.strengths(sum(chosen, candidate))
            return outcome * (action + LEAST_ACTION)

        while len(chosen) < min(count, len(self._alike)):
            chosen.append(max((c for c in self._alike if c not in chosen), key=confounding))
        return chosen
