"""What one amount's logged doses say about the scale on which the outcome is likely to be smooth.

A point mass at an end of the range, such as no discount or a cap, is a choice of another kind than
the doses beside it. So it is set apart from them, and their skew is judged without it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

MASS_ROWS = 20  # the fewest in a point mass
MASS_SHARE = 0.01  # and its least share of the log
MASS_RATIO = 3  # it has so many times the rows of each of the doses next to it
NEIGHBOURS = 3  # the number of those doses
SHIFT_QUANTILES = 0.01, 0.75  # of the doses above the least, between which a shift is sought


class DoseScale(NamedTuple):
    """The scale is log(dose − `origin`) if it `is_log`, and else the dose itself. On it, the least
    and the greatest dose are moved outwards by the two `gaps`."""

    is_log: bool
    origin: float
    gaps: np.ndarray

    @classmethod
    def fit(cls, doses: np.ndarray) -> DoseScale:
        """From (n,) doses. A point mass gets a gap of one standard deviation of the other doses."""
        ends = np.array([doses.min(), doses.max()])
        is_mass = _point_masses(doses)
        others = doses[~np.isin(doses, ends[is_mass])]
        origin = _log_origin(others, low=ends[0])
        if origin is None:
            return cls(is_log=False, origin=0.0, gaps=is_mass * others.std())
        return cls(is_log=True, origin=origin, gaps=is_mass * np.log(others - origin).std())


def _point_masses(doses: np.ndarray) -> np.ndarray:
    """Whether the least and the greatest dose are point masses. The ends of a grid of amounts that
    are about equally common are not."""
    at_ends = np.array([np.sum(doses == doses.min()), np.sum(doses == doses.max())])
    is_common = at_ends >= max(MASS_ROWS, MASS_SHARE * len(doses))
    if not is_common.any():
        return np.zeros(2, bool)
    between = np.unique_counts(doses).counts[1:-1]
    if len(between) < NEIGHBOURS:
        return np.zeros(2, bool)
    beside = np.array([between[:NEIGHBOURS].max(), between[-NEIGHBOURS:].max()])
    return np.asarray(is_common & (at_ends >= MASS_RATIO * beside))


def _log_origin(doses: np.ndarray, *, low: float) -> float | None:
    """The origin c of a scale log(dose − c), if the doses have a skew over 1.

    It is 0 if the log's least dose `low` is positive, and that undoes over half of the skew.
    Otherwise it is the one below `low` that leaves the least skew, as for a three-parameter
    lognormal. Only round numbers are tried, since a stored policy must give away no row's dose.
    """
    skew = _skew(doses)
    if skew <= 1:
        return None
    if low > 0 and skew > 2 * abs(_skew(np.log(doses))):
        return 0.0
    least, greatest = np.log2(np.quantile(doses[doses > low] - low, SHIFT_QUANTILES)).round()
    shifts = 2.0 ** np.arange(least, greatest + 1)
    origins = shifts * (np.floor(low / shifts) - 1)
    return float(min(origins, key=lambda origin: abs(_skew(np.log(doses - origin)))))


def _skew(values: np.ndarray) -> float:
    return float(np.mean((values - values.mean()) ** 3) / values.std() ** 3)
