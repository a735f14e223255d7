"""A dose's curve as the ordinary regression of y on all the features shows it.

An instrument sees the curve through a blur, in which a jump looks like a gentle bend. The ordinary
regression sees it sharply, but with the hidden cause's part added. So its shapes are only offered
to the second stage, and the instrument measures how much of each is real.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from cme.compute.ridge import Ridge
from cme.designs.two_stage.evidence import (
    ENTRY_EVIDENCE,
    VARIANCES,
    Moments,
    best_and_plausible,
    evidence_apart,
)
from cme.designs.two_stage.first_stage import LEAST_NOISE, FirstStage
from cme.features.two_stage.curves import Corners
from cme.features.two_stage.stages import Part

MOST_BREAKS = 4  # the smooth part can follow any more
BREAK_VARIANCES = 10.0 ** np.arange(-3, 3)  # of a break's size, in the outcome's variance
JUMP_GAPS = 2  # between knots: a ramp that spans no more may be a jump


class Outline(NamedTuple):
    """What the ordinary regression adds to a line in the dose, as Φ's r coefficients.

    Attributes:
        shapes: (r, m). The first two are the curve's smooth part and its breaks. The others are
            a root of its covariance.
        jumps: (j, 2), the encoded doses between which each of its jumps lies.
    """

    shapes: np.ndarray
    jumps: np.ndarray

    @classmethod
    def fit(cls, first: FirstStage, corners: Corners | None) -> Outline:
        """A smooth curve, with each break that has clear evidence. Levels have no outline."""
        sums = first.sums
        if corners is None:
            return cls(np.empty((sums.model.sum(), 0)), jumps=np.empty((0, 2)))
        is_smooth = sums.blocks.of(Part.TREATMENT, "curves")
        of_dose = is_smooth | sums.blocks.of(Part.TREATMENT, "corners")
        moments = _ordinary(first).marginal(of_dose, np.ones(len(of_dose)))
        smooth, of_corners = np.hsplit(np.eye(of_dose.sum()), [is_smooth.sum()])
        breaks = Breaks.among(corners)
        shapes = of_corners @ breaks.shapes

        chosen: list[int] = []
        while True:
            free = shapes[:, chosen] * np.sqrt(BREAK_VARIANCES[-1])
            alone, with_each = _evidence(moments.beside(free), smooth=smooth, candidates=shapes)
            with_each += breaks.log_prior
            is_clear = logsumexp(with_each) > logsumexp(alone) + ENTRY_EVIDENCE
            if len(chosen) == MOST_BREAKS or not is_clear:
                break
            chosen.append(int(with_each.argmax()))

        best, _ = best_and_plausible(alone)
        curve, root = moments.posterior(np.hstack([smooth * np.sqrt(VARIANCES[best]), free]))
        parts = [smooth @ smooth.T @ curve, of_corners @ of_corners.T @ curve]
        to_model = np.eye(sums.model.sum())[:, of_dose[sums.model]]
        return cls(to_model @ np.column_stack([*parts, root]), breaks.jumps(chosen))


class Breaks(NamedTuple):
    """The c ways in which a curve may break: a corner at a knot, or a ramp from one to another.

    `shapes` (knots, c) holds their coefficients on the corners' features, and `first` and `last`
    their places among the `knots`.
    """

    shapes: np.ndarray
    first: np.ndarray
    last: np.ndarray
    knots: np.ndarray

    @classmethod
    def among(cls, corners: Corners) -> Breaks:
        """A ramp from a to b is (|v − a| − |v − b|) / 2(b − a), and so rises by 1."""
        knots, distances = corners.knots, corners.to_distances
        first, last = np.triu_indices(len(knots))
        is_ramp = first < last
        shapes = distances[:, first] - is_ramp * distances[:, last]
        return cls(
            shapes / np.where(is_ramp, 2 * (knots[last] - knots[first]), 1), first, last, knots
        )

    @property
    def log_prior(self) -> np.ndarray:
        """(c,). A corner, a ramp between neighbours and a longer ramp are equally likely."""
        kinds = np.minimum(self.last - self.first, 2)
        return np.asarray(-np.log(3 * np.bincount(kinds)[kinds]))

    def jumps(self, chosen: list[int]) -> np.ndarray:
        """(j, 2): where each short ramp of those `chosen` lies, with half a gap to either side."""
        first, last = self.first[chosen], self.last[chosen]
        places = np.column_stack([first - 0.5, last + 0.5])
        is_short = (first < last) & (last - first <= JUMP_GAPS)
        return np.asarray(np.interp(places[is_short], np.arange(len(self.knots)), self.knots))


def _ordinary(first: FirstStage) -> Moments:
    """The likelihood of y's regression on Φ and Ψ together. Given the instrument, the hidden cause
    is often linear in the dose, and then leaves the curve's shape alone."""
    sums = first.sums
    gram, cross, n = sums.total, sums.cross.sum(axis=0)[:, 0], sums.total[0, 0]
    ridge = Ridge.factor(gram, 1.0)
    degrees = max(n - np.trace(ridge.solve(gram)), 1)
    fitted = ridge.solve(cross)
    h = fitted[sums.model]
    design_effect = first.noise(h) / max(sums.mean_square(h), LEAST_NOISE)
    noise = design_effect * max((n * sums.square - cross @ fitted) / degrees, LEAST_NOISE)
    return Moments(gram / noise, cross / noise)


def _evidence(
    moments: Moments, *, smooth: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log marginal likelihood of the `smooth` shapes, at each of `VARIANCES`. And, summed over
    those, the same with each of the `candidates` added, at any of `BREAK_VARIANCES`."""
    information, axes = np.linalg.eigh(moments.along(smooth).information)
    signal = (smooth @ axes).T @ moments.signal
    alone = evidence_apart(information, signal).sum(axis=1)

    # What the smooth part leaves of each candidate's information and signal.
    moved = moments.information @ candidates
    across = (smooth @ axes).T @ moved
    posterior = 1 / (1 / VARIANCES[:, None] + np.maximum(information, 0))
    added = evidence_apart(
        np.sum(candidates * moved, axis=0) - posterior @ across**2,
        moments.signal @ candidates - (posterior * signal) @ across,
        BREAK_VARIANCES,
    )
    return alone, logsumexp(alone[:, None] + added, axis=(0, 1)) - np.log(len(BREAK_VARIANCES))
