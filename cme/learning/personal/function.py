"""The effect as a function of the context, with its error."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.compute.blocks import row_slices
from cme.learning.personal.contrast import BLOCK_ROWS, outcome_effect
from cme.learning.personal.model import EffectModel
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.predictor import Predictor
from cme.results.estimate import Estimate


@dataclass(frozen=True)
class EffectFunction:
    """τ(x) = average + risk(x) + Σ share · member(x) for a `pair` of arms, all centred.

    The two members are the ridge and the outcome regression, whose `outcomes` are in units of
    `scale`. `means` holds the three parts' means, and `centres` each ridge's mean features, over
    the rows whose mean effect is `average`. It is small, and travels to Dask workers.
    """

    model: EffectModel
    outcomes: Predictor
    scale: float
    pair: tuple[int, int]
    average: float
    stderr: float
    bounds: tuple[float, float]
    means: np.ndarray | float = 0.0
    centres: tuple[np.ndarray, ...] = ()

    @classmethod
    def around(
        cls,
        average: Estimate,
        *,
        x: np.ndarray,
        weights: np.ndarray,
        model: EffectModel,
        outcome: OutcomeRegression,
        pair: tuple[int, int],
    ) -> EffectFunction:
        """The function whose weighted mean over the rows of `x` is the `average`."""
        low, high = outcome.bounds
        function = cls(
            model=model,
            outcomes=outcome.predictor,
            scale=outcome.scale,
            pair=pair,
            average=average.value,
            stderr=average.stderr,
            bounds=(low - high, high - low),
        )
        centres = tuple(ridge.mean_features(x, weights) for ridge in model.ridges[0])
        means = np.average(function._parts(x), axis=0, weights=weights)
        return replace(function, means=means, centres=centres)

    def _parts(self, x: np.ndarray) -> np.ndarray:
        """(n, 3): the departures from the average of the two members and of the risk score."""
        [risk] = self.model.risks
        is_used = self.model.shares[1] > 0
        second = outcome_effect(self.outcomes, self.pair, x) if is_used else np.zeros(len(x))
        second = (1 - risk.share) * self.scale * second
        return np.column_stack([self.model.by_ridges(x), second, risk.predict(x)]) - self.means

    def predict(self, x: np.ndarray) -> np.ndarray:
        """τ(x), (n,), clipped to the effects that the outcome's range allows."""
        return self._sum(self._parts(x))

    def _sum(self, parts: np.ndarray) -> np.ndarray:
        return np.clip(self.average + parts @ [*self.model.shares, 1], *self.bounds)

    def predict_with_error(self, x: np.ndarray) -> np.ndarray:
        """τ(x) and its standard error, (n, 2).

        The error's square adds the average's variance, the risk score's, the ridge's posterior
        variance, and the variance between the two members. The posterior alone is too sure where
        the effect has a shape that the ridge lacks.
        """
        parts = self._parts(x)
        members = parts[:, :2]
        shares = self.model.shares
        ridges = self.model.ridges[0]
        variance = self.stderr**2 + (members - (members @ shares)[:, None]) ** 2 @ shares
        variance += self.model.risks[0].variance(x)
        for ridge, centre in zip(ridges, self.centres, strict=True):
            for rows in row_slices(len(x), BLOCK_ROWS):
                variance[rows] += ridge.variance(x[rows], centre) / len(ridges)
        return np.column_stack([self._sum(parts), np.sqrt(variance)])
