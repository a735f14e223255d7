"""Overlap within each of several pooled logs, where their outcomes differ."""

from __future__ import annotations

import numpy as np

from cme.checks.overlap import MAX_UNSUPPORTED, Gap
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.weights import Weighting


def gaps(nuisances: Nuisances, weighting: Weighting) -> list[Gap]:
    """The share of the population in sources that have no row which matches the target."""
    sources, shares = nuisances.log.sources, weighting.source_shares
    if sources is None or shares is None:
        return []
    is_lacking = np.bincount(sources.codes, weighting.weights) <= 0
    what = "are for a source that never takes that action, and whose outcomes differ"
    advice = "Leave that source out."
    return [Gap(float(shares @ is_lacking), MAX_UNSUPPORTED, what, advice=advice)]
