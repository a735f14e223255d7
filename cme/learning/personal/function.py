"""The effect as a function of the context, with its error."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.compute.blocks import row_slices
from cme.learning.personal.contrast import BLOCK_ROWS, outcome_effect
from cme.learning.personal.stack import Stack
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.predictor import Predictor
from cme.results.estimate import Estimate


@dataclass(frozen=True)
class EffectFunction:
    """τ(x) = average + Σ share · (member(x) − its mean). It travels to Dask workers.

    `means` and `centre` are the members' and the ridge features' means over the rows whose mean
    effect is `average`. `smoothness` is the part of the differences that is not the trees'.
    """

    stack: Stack
    outcomes: Predictor
    scale: float
    pair: tuple[int, int]
    average: float
    stderr: float
    means: np.ndarray
    centre: np.ndarray
    smoothness: float = 1.0

    @classmethod
    def around(
        cls,
        average: Estimate,
        x: np.ndarray,
        weights: np.ndarray,
        stack: Stack,
        nuisances: Nuisances,
        pair: tuple[int, int],
    ) -> EffectFunction:
        """The function whose weighted mean over the rows of `x` is the `average`."""
        level, zero = (average.value, average.stderr), np.zeros(1)
        draft = cls(
            stack, nuisances.outcome.predictor, nuisances.outcome.scale, pair, *level, zero, zero
        )
        weights, blocks = weights / weights.sum(), row_slices(len(x), BLOCK_ROWS)
        if ridge := stack.learners.ridge:
            centre = np.sum([weights[rows] @ ridge.terms(x[rows]) for rows in blocks], axis=0)
            draft = replace(draft, centre=centre)
        members = draft._members(x)
        parts = stack.shares * members.std(axis=0)
        return replace(draft, means=weights @ members, smoothness=1 - parts[1] / (parts.sum() or 1))

    def _members(self, x: np.ndarray) -> np.ndarray:
        """(n, 3): each member's departure from the average."""
        used = self.stack.shares[2] > 0
        third = outcome_effect(self.outcomes, self.pair, x) if used else np.zeros(len(x))
        return np.column_stack([self.stack.learners.predict(x), self.scale * third]) - self.means

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.average + self._members(x) @ self.stack.shares

    def error(self, x: np.ndarray) -> np.ndarray:
        """From the average's error, the ridge's posterior, and the members' disagreement. The
        posterior alone is too sure where the effect has a shape that the ridge lacks, and too
        unsure where the trees have found that shape."""
        members, shares, ridge = self._members(x), self.stack.shares, self.stack.learners.ridge
        variance = self.stderr**2 + (members - (members @ shares)[:, None]) ** 2 @ shares
        if ridge:
            for rows in row_slices(len(x), BLOCK_ROWS):
                variance[rows] += self.smoothness * ridge.variance(x[rows], self.centre)
        return np.sqrt(variance)
