"""The effect as a function of the context, with its error."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.learning.personal.contrast import ALL_ROWS
from cme.learning.personal.model import EffectModel
from cme.learning.personal.outcomes import ArmOutcomes, difference
from cme.results.estimate import Estimate


@dataclass(frozen=True)
class EffectFunction:
    """τ(x) = average + Σ share · member(x) + risk(x) + levels(x) for one pair of arms, all centred.

    The two members are the ridge and the difference in the `outcomes`. `centre` holds the ridge's
    mean features, and `means` the other parts' means, over the rows whose mean effect is `average`.
    It is small, and travels to Dask workers.
    """

    model: EffectModel
    outcomes: ArmOutcomes
    average: float
    stderr: float
    bounds: tuple[float, float]
    centre: np.ndarray
    means: np.ndarray | float = 0.0

    @classmethod
    def around(
        cls,
        average: Estimate,
        *,
        x: np.ndarray,
        weights: np.ndarray,
        predicted: np.ndarray,
        model: EffectModel,
        outcomes: ArmOutcomes,
        bounds: tuple[float, float],
    ) -> EffectFunction:
        """The function whose weighted mean over the rows of `x` is the `average`. `predicted`
        holds the `outcomes` there, and `bounds` are those of a mean outcome."""
        (low, high), ridge = bounds, model.pairs[0].ridge
        function = cls(
            model=model,
            outcomes=outcomes,
            average=average.value,
            stderr=average.stderr,
            bounds=(low - high, high - low),
            centre=ridge.mean_features(x, weights) if ridge else np.zeros(0),
        )
        others = function._others(x, predicted)
        return replace(function, means=np.average(others, axis=0, weights=weights))

    def _others(self, x: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """(n, 3): the departures from the average of the outcome regression, which `predicted`
        (n, 2); of as much of it as is trusted; and of the parts that have no share."""
        [pair] = self.model.pairs
        second = (1 - pair.risk.share) * (difference(predicted) - self.average)
        rest = pair.by_risk_and_levels(x)[:, ALL_ROWS]
        return np.column_stack([second, pair.discount.trust(x) * second, rest]) - self.means

    def predict(self, x: np.ndarray) -> np.ndarray:
        """τ(x), (n,), clipped to the effects that the outcome's range allows."""
        return self.predict_with_error(x)[:, 0]

    def predict_with_error(self, x: np.ndarray) -> np.ndarray:
        """τ(x) and its standard error, (n, 2).

        The error's square adds the average's variance, each part's, and the variance between the
        two members. The ridge's posterior alone is too sure where the effect has a shape that it
        lacks.
        """
        [pair], shares = self.model.pairs, self.model.shares
        of_ridge = pair.ridge.departures(x, self.centre) if pair.ridge else np.zeros((len(x), 2))
        predicted = self.outcomes(x) if shares[1] else np.zeros((len(x), 2))
        by_outcomes, damped, by_rest = self._others(x, predicted).T
        members = np.column_stack([of_ridge[:, 0], by_outcomes])
        mixed = shares[0] * of_ridge[:, 0] + shares[1] * damped
        variance = self.stderr**2 + of_ridge[:, 1] + (members - mixed[:, None]) ** 2 @ shares
        variance += pair.risk.variance(x) + sum(part.variance(x) for part in pair.levels)
        values = np.clip(self.average + mixed + by_rest, *self.bounds)
        return np.column_stack([values, np.sqrt(variance)])
