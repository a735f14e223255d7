"""The second stage's penalties, as a normal prior on h that the marginal likelihood chooses.

The moments b = BᵀΨᵀy are taken to be normal, with mean Sh and covariance σ²S. The coefficients of
each block of features share one prior variance. Each shape of a dose's `Outline` is added to them,
times a standard normal.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.compute.ridge import Ridge
from cme.designs.two_stage.evidence import VARIANCES, Moments, best_and_plausible
from cme.designs.two_stage.first_stage import FirstStage
from cme.designs.two_stage.outline import Outline
from cme.features.two_stage.stages import Part

SWEEPS = 3  # over the blocks; the variances have settled by then


class Prior(NamedTuple):
    """A normal prior on Φ's r coefficients.

    `variances` (r,) are the likeliest ones, and `plausible` (r,) the largest that the evidence
    allows. `noise` is the variance of a row's residual.
    """

    variances: np.ndarray
    plausible: np.ndarray
    outline: Outline
    noise: float

    def factor(self, S: np.ndarray, stiffer: np.ndarray | float = 1.0) -> Ridge:
        """S + σ² (V + CCᵀ)⁻¹ by Woodbury's identity, where C holds the outline's shapes, and the
        diagonal V holds `variances` / `stiffer`."""
        precisions, shapes = stiffer / self.variances, self.outline.shapes
        scaled = shapes.T * precisions
        freed = scaled.T @ np.linalg.solve(np.eye(len(scaled)) + scaled @ shapes, scaled)
        return Ridge.factor(S - self.noise * freed, self.noise * precisions)

    def error_root(self, first: FirstStage) -> np.ndarray:
        """A root (m, r) of h's mean squared error under the largest plausible prior.

        The last row is how far that prior would move h. The others give its posterior covariance.
        """
        S, b = first.projected[:, :-1], first.projected[:, -1]
        shapes = [np.diag(np.sqrt(self.plausible)), self.outline.shapes]
        h, root = Moments(S / self.noise, b / self.noise).posterior(np.hstack(shapes))
        return np.vstack([root.T, h - self.factor(S).solve(b)])


def choose_prior(first: FirstStage, outline: Outline) -> Prior:
    """The prior that starts from the linear model, and lets in each block with clear evidence."""
    sums, S, b = first.sums, first.projected[:, :-1], first.projected[:, -1]
    penalised, numbers = sums.penalised[sums.model], sums.blocks.number[sums.model]
    corners = sums.blocks.of(Part.TREATMENT, "corners")[sums.model]  # enter by the outline alone
    variances = np.where(penalised, VARIANCES[0], VARIANCES[-1])
    plausible = variances.copy()

    def refitted(noise: float) -> float:
        return first.noise(Prior(variances, plausible, outline, noise).factor(S).solve(b))

    noise = 1.0
    for _ in range(SWEEPS):
        for number in np.unique(numbers[penalised & ~corners]):
            noise = refitted(noise)
            moments = Moments(S / noise, b / noise).beside(outline.shapes)
            block = numbers == number
            evidence = moments.marginal(block, variances).evidence()
            variances[block], plausible[block] = VARIANCES[list(best_and_plausible(evidence))]
    return Prior(variances, plausible, outline, noise=refitted(noise))
