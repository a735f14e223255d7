"""The bias of smooth weights where the outcome bends sharply about a policy's dose.

Under the policy, the *offset* u of the dose from the policy's is 0. The weights spread over nearby
offsets, so a part g(u) of the outcome that the features lack biases the estimate by
mean(w g(u)) − g(0). A loss such as |dose − best dose| has its corner just there, for the best rule.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.blocks import by_row
from cme.compute.marginal import MarginalLikelihood
from cme.features.terms import Bumps, Covariate, Values

SIDE_ROWS = 30  # on each side of the dose; with fewer, a corner cannot be measured
FITTED_ROWS = 50_000
BUMPS = Bumps(Covariate(0), low=-2.5, high=2.5, width=11)  # in the dose's standard deviations


def _shapes(offset: np.ndarray) -> np.ndarray:
    """(3 + bumps, n): a line, a parabola, a corner at 0 and some smooth bumps."""
    return np.vstack([offset, offset**2, np.abs(offset), BUMPS(Values(offset[:, None]))])


@dataclass(frozen=True)
class OffsetCurve:
    """g(u) − g(0), for a curve g along the offset."""

    coefficients: np.ndarray

    @classmethod
    def fit(
        cls, offset: np.ndarray, y: np.ndarray, *, beside: np.ndarray, counts: np.ndarray
    ) -> OffsetCurve | None:
        """Regresses y on g and a line in `beside`, on n rows in random order that count by
        `counts`. Each shape has a prior variance of its own, so one that y lacks drops out.

        It is None if the rows lie to one side of the dose.
        """
        if min(np.count_nonzero(counts * side) for side in (offset < 0, offset > 0)) < SIDE_ROWS:
            return None
        rows = np.flatnonzero(counts)[:FITTED_ROWS]
        columns = np.vstack([_shapes(offset[rows]), beside[rows], y[rows]])
        sums = len(rows) * np.cov(columns, aweights=counts[rows], bias=True)
        if not sums[-1, -1]:
            return None
        sizes = np.array([1, 1, 1, BUMPS.width, 1])
        posterior = MarginalLikelihood(
            gram=sums[:-1, :-1],
            cross=sums[:-1, -1],
            square=sums[-1, -1],
            n_rows=len(rows),
            sizes=sizes,
            kinds=np.arange(len(sizes)),
            prior_sizes=np.full(len(sizes), len(rows)),
        ).maximise(first_logs=np.zeros(len(sizes)))
        return cls(posterior.coefficients[:-1])

    def __call__(self, offset: np.ndarray) -> np.ndarray:
        parts = np.array_split(offset, 1 + len(offset) // FITTED_ROWS)
        heights = np.concatenate([self.coefficients @ _shapes(part) for part in parts])
        return heights - self.coefficients @ _shapes(np.zeros(1))

    def bias(self, offset: np.ndarray, weights: np.ndarray) -> float:
        """mean(w g(u)) − g(0), for (n,) weights of mean 1."""
        return float(np.mean(weights * by_row(self, offset)))
