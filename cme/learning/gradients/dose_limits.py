"""Keeps a learned dose to what the log has tried, which a smooth rule cannot do at a sharp edge."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.checks.overlap import MAX_UNSUPPORTED
from cme.data.disclosure import FEWEST_ROWS, grid_step
from cme.learning.gradients.objective import Objective
from cme.learning.rules.barred import Region
from cme.learning.rules.basis import Basis
from cme.learning.rules.doses import BarredDoses, DoseRule
from cme.nuisance.holes.doses import DoseHole
from cme.nuisance.support import Support


def barred_doses(support: Support) -> tuple[BarredDoses, ...]:
    """The log's holes, in a form that holds no logged row."""
    holes = support.dose_holes
    barred = []
    for hole, inside in zip(holes.each, holes.inside.T, strict=True):
        low, high = _shareable_ends(hole)
        if np.isfinite([low, high]).any():
            barred.append(BarredDoses(_region(support, inside), hole.dimension, low=low, high=high))
    return tuple(barred)


def with_doubts(rule: DoseRule, objective: Objective) -> DoseRule:
    """The rule, marked where its dose is unsupported, if that is so for more than a few rows."""
    support = objective.support
    given = rule.space.encode(rule.space.decode(rule.means(support.x))[:, None])
    is_unsupported = objective.is_unsupported(slice(None), given)[:, 0]
    if is_unsupported.mean() <= MAX_UNSUPPORTED:
        return rule
    return replace(rule, doubtful=_region(support, is_unsupported))


def _region(support: Support, inside: np.ndarray) -> Region:
    """The region that copies a mask of the support's rows."""
    direction = Basis.linear().regress(support.x, 1.0 * inside[:, None])[1:, 0]
    return Region.fit(support.x, inside, direction, support.seed)


def _shareable_ends(hole: DoseHole) -> tuple[float, float]:
    """The ends of a hole's empty range, which give away no single row's dose. One that fewer than
    `FEWEST_ROWS` share is rounded so as to widen the range."""
    step = grid_step(1.0)  # the doses are standardised
    low, high = (
        end if np.sum(hole.logged == end) >= FEWEST_ROWS else float(outward(end / step) * step)
        for end, outward in zip(hole.ends(FEWEST_ROWS), (np.floor, np.ceil), strict=True)
    )
    return low, high
