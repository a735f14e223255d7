"""Do the treated drop out of the panel more or less often than the others, once they start?

If so, the treatment decides who is seen, and those who remain may have done better or worse anyway.
The test is a difference in differences of whether a unit is seen.
"""

from __future__ import annotations

import numpy as np

from cme.data.units import by_cluster
from cme.designs.panel.table import Panel
from cme.findings import Finding

ERRORS = 3.5  # standard errors, which the gap and its growth must both exceed
LEAST_GAP = 0.005  # in the share seen: a smaller one is passed over


def uneven_attrition(panel: Panel) -> list[Finding]:
    """A finding, if the two sides' shares seen differ after the start, and did not before it."""
    is_seen = ~np.isnan(panel.y)
    if is_seen.all():
        return []
    gap, scores = _gap(panel, is_seen, is_after=True)
    earlier_gap, earlier_scores = _gap(panel, is_seen, is_after=False)
    for value, terms in (gap, scores), (gap - earlier_gap, scores - earlier_scores):
        error = float(np.linalg.norm(by_cluster(terms, panel.units.clusters)))
        if np.sign(gap) * value <= max(ERRORS * error, LEAST_GAP):
            return []
    problem = (
        f"After they start, the treated units are seen {100 * abs(gap):.1f} points "
        f"{'more' if gap > 0 else 'less'} often than the others. Those who remain may have done "
        "better or worse anyway, which passes for an effect. If a missing row means an outcome "
        "of 0, add it."
    )
    return [Finding("attrition", problem)]


def _gap(panel: Panel, is_seen: np.ndarray, *, is_after: bool) -> tuple[float, np.ndarray]:
    """The treated's share seen less the others', from the start on or else before it; and each
    unit's (N,) part in its error.

    A unit is known to start only where it has a row. So a cohort is set beside all the untreated
    that have one in that period, whenever they start. Periods that show none of a side do not
    count.
    """
    total, size, scores = 0.0, 0, np.zeros(len(is_seen))
    for start in panel.starts:
        cohort = panel.has_row[:, start] & (panel.start == start)
        others = panel.has_row[:, start] & (panel.start > start)
        counts = is_seen[cohort].any(axis=0) & is_seen[others].any(axis=0)
        counts &= (np.arange(len(panel.periods)) >= start) == is_after
        if not counts.any():
            continue
        periods_seen = is_seen[:, counts].sum(axis=1)
        for units, sign in (cohort, 1), (others, -1):
            weight, mean = sign * cohort.sum() / units.sum(), periods_seen[units].mean()
            total += weight * units.sum() * mean
            scores[units] += weight * (periods_seen[units] - mean)
        size += cohort.sum() * counts.sum()
    return total / max(size, 1), scores / max(size, 1)
