"""Rewards that an action never earns.

A smooth fit lends one action's rewards to another where the other is seldom taken: a discharge,
say, to a drug that rules it out. A policy that lingers there collects the loan at every step.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.pooled import Pooled
from cme.designs.sequential.steps import Steps
from cme.nuisance.regions import EXPECTED


@dataclass(frozen=True, eq=False)
class RewardLimits:
    """The (C, r) `coefficients` of the reward's fit, and each cell's `low` and `high` limit."""

    coefficients: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, steps: Steps, system: Pooled) -> RewardLimits:
        """An action's extreme reward is a limit only if, at the rate of the whole log, it would
        often have been passed."""
        limits = np.full((2, len(steps.cells)), np.inf)
        for row, signed in zip(limits, (-steps.reward, steps.reward), strict=True):
            for cell, rows in enumerate(steps.cells):
                most = signed[rows].max(initial=-np.inf)
                if len(signed[rows]) * np.mean(signed > most) >= EXPECTED:
                    row[cell] = most
        return cls(system.solve(steps.cross(steps.reward)), -limits[0], limits[1])

    def excess(self, phi: np.ndarray) -> np.ndarray:
        """(n, C): how far each cell's fitted reward passes its limits. Q is lowered by this."""
        fitted = phi @ self.coefficients.T.astype(phi.dtype)
        return fitted - np.clip(fitted, self.low, self.high).astype(phi.dtype)
