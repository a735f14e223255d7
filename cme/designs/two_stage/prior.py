"""The second stage's penalties, as a normal prior on h that the marginal likelihood chooses.

The moments b = BᵀΨᵀy are taken to be normal, with mean Sh and covariance σ²S. The coefficients of
each block of features share one prior variance.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from cme.compute.ridge import Ridge
from cme.designs.two_stage.first_stage import FirstStage
from cme.features.two_stage import Part

VARIANCES = 10 ** np.arange(-7, 2.1, 0.25)  # of a block's coefficients: from absent to unpenalised
ENTRY_EVIDENCE = 3.0  # in nats, for a block to enter; chance gives it about 1% of the time
PLAUSIBLE_EVIDENCE = 1.0  # below the best, within which a larger variance is allowed for
SWEEPS = 3  # over the blocks; the variances have settled by then


class Prior(NamedTuple):
    """A normal prior on Φ's r coefficients.

    `variances` (r,) are the likeliest ones, and `plausible` (r,) the largest that the evidence
    allows. `noise` is the variance of a row's residual.
    """

    variances: np.ndarray
    plausible: np.ndarray
    noise: float


class Moments(NamedTuple):
    """The log likelihood of k coefficients h, as hᵀ signal − ½ hᵀ information h."""

    information: np.ndarray
    signal: np.ndarray

    @classmethod
    def of(cls, first: FirstStage, noise: float) -> Moments:
        return cls(first.projected[:, :-1] / noise, first.projected[:, -1] / noise)

    def marginal(self, kept: np.ndarray, variances: np.ndarray) -> Moments:
        """That of the `kept` coefficients, with the others integrated out at their `variances`."""
        across = self.information[~kept][:, kept]
        shared = Ridge.factor(self.information[~kept][:, ~kept], 1 / variances[~kept]).solve(across)
        return Moments(
            information=self.information[kept][:, kept] - across.T @ shared,
            signal=self.signal[kept] - shared.T @ self.signal[~kept],
        )

    def evidence(self) -> np.ndarray:
        """The log marginal likelihood for each of `VARIANCES`, if all k coefficients share it."""
        information, axes = np.linalg.eigh(self.information)
        return np.sum(_evidence_apart(information, axes.T @ self.signal), axis=1)


def _evidence_apart(information: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """The log marginal likelihoods of k coefficients, each by itself, (`VARIANCES`, k).

    For information e and signal s, at a variance v it is ½ (v s² / (1 + v e) − log(1 + v e)).
    """
    ratio = 1 + VARIANCES[:, None] * np.maximum(information, 0)
    return (VARIANCES[:, None] * signal**2 / ratio - np.log(ratio)) / 2


def _best_and_plausible(evidence: np.ndarray) -> tuple[int, int]:
    """Two places in `VARIANCES`: the best if its evidence is clear, and else the least; and the
    largest that is nearly as likely as the best."""
    best = evidence.argmax() if evidence.max() > evidence[0] + ENTRY_EVIDENCE else 0
    return int(best), int(np.flatnonzero(evidence >= evidence.max() - PLAUSIBLE_EVIDENCE)[-1])


def choose_prior(first: FirstStage) -> Prior:
    """The prior that starts from the linear model, and lets in each block with clear evidence."""
    sums, S, b = first.sums, first.projected[:, :-1], first.projected[:, -1]
    penalised, numbers = sums.penalised[sums.model], sums.blocks.number[sums.model]
    curves = sums.blocks.of(Part.TREATMENT, "curves")[sums.model]
    corners = sums.blocks.of(Part.TREATMENT, "corners")[sums.model]
    variances = np.where(penalised, VARIANCES[0], VARIANCES[-1])
    plausible = variances.copy()

    def refitted(noise: float) -> float:
        return first.noise(Ridge.factor(S, noise / variances).solve(b))

    noise = 1.0
    for _ in range(SWEEPS):
        for number in np.unique(numbers[penalised & ~corners]):
            noise = refitted(noise)
            moments, block = Moments.of(first, noise), numbers == number
            if corners.any() and curves[block].any():
                block = curves | corners
                found = _curve_variances(moments.marginal(block, variances), corners[block])
                variances[block], plausible[block] = found
            else:
                evidence = moments.marginal(block, variances).evidence()
                variances[block], plausible[block] = VARIANCES[list(_best_and_plausible(evidence))]
    return Prior(variances, plausible, noise=refitted(noise))


def _curve_variances(moments: Moments, is_corner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest and the plausible variances of a dose's smooth curves and of its corners.

    An instrument sees the curve only through a blur, so a smooth fit would round a corner off, and
    be sure of it. Here the curve is smooth apart from one corner, at any knot and with any of
    `VARIANCES`, all equally likely. The smooth part's evidence is averaged over those, and each
    knot gets its posterior mean variance. That always counts in the interval, and enters the fit if
    the evidence for a corner is clear.
    """
    smooth = Moments(moments.information[~is_corner][:, ~is_corner], moments.signal[~is_corner])
    by_corner = []
    for variance in VARIANCES:
        rest = moments.marginal(is_corner, np.full(len(is_corner), variance))
        by_corner.append(_evidence_apart(rest.information.diagonal(), rest.signal))
    smooth_evidence = smooth.evidence()
    joint = smooth_evidence[:, None, None] + by_corner  # (smooth variance, corner's, knot)
    best, most = _best_and_plausible(logsumexp(joint, axis=(1, 2)))

    variances = np.where(is_corner, VARIANCES[0], VARIANCES[best])
    with_corner = logsumexp(joint[best]) - np.log(joint[best].size)
    if with_corner > smooth_evidence[best] + ENTRY_EVIDENCE:
        variances[is_corner] += VARIANCES @ softmax(joint[best])
    plausible = np.full(len(is_corner), VARIANCES[most])
    plausible[is_corner] = np.maximum(VARIANCES @ softmax(joint).sum(axis=0), variances[is_corner])
    return variances, plausible
