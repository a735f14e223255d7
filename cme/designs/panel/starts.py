"""When each unit starts. Its rows give only a span, if some are absent just before its first
treated one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Starts(NamedTuple):
    """Each of N units' first treated `period`, and whether that `is_doubtful`."""

    period: np.ndarray
    is_doubtful: np.ndarray

    @classmethod
    def of(cls, first_treated: np.ndarray, has_row: np.ndarray) -> Starts:
        """From the (N,) period of each unit's first treated row, which is T if it has none, and
        (N, T) whether it has a row in each period.

        A unit starts after its last untreated row, and no later than its first treated one. Where
        those are neighbours the start is sure. Any other unit joins the latest cohort with a sure
        start in its span, and is doubtful unless there is just one. Rows that are absent by chance
        make each span rarer than the sure start in it, so the units of a commoner span join none.
        """
        n_periods = has_row.shape[1]
        periods = np.arange(n_periods)
        is_untreated = has_row & (periods < first_treated[:, None])
        earliest = np.max(is_untreated * (periods + 1), axis=1)
        is_sure = (earliest == first_treated) | (first_treated == n_periods)
        cohort_sizes = np.bincount(first_treated[is_sure], minlength=n_periods + 1)
        cohorts = np.flatnonzero(cohort_sizes)
        if not len(cohorts):
            return cls(first_treated, is_doubtful=~is_sure)

        n_by_end = np.searchsorted(cohorts, first_treated, side="right")
        n_in_span = n_by_end - np.searchsorted(cohorts, earliest)
        latest = cohorts[n_by_end - 1]
        spans = earliest * (n_periods + 1) + first_treated
        _, span, span_sizes = np.unique(spans, return_inverse=True, return_counts=True)
        joins = (n_in_span > 0) & (span_sizes[span] <= cohort_sizes[latest])
        is_dated = is_sure | (joins & (n_in_span == 1))
        return cls(np.where(joins, latest, first_treated), is_doubtful=~is_dated)
