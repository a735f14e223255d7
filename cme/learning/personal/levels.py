"""Effects that differ between the levels of a category, or between numeric codes.

A level's departure b is a random effect. If its rows' residuals r have the precisions w, then

    E[b] = Σ w r / (Σ w + k),    Var[b] = s² k / (Σ w + k)

where s² is the departures' variance, and k the noise's over that. A new level has Σ w = 0.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import erfcx

from cme.data.categories import INDICATED_LEVELS
from cme.data.nesting import lies_within
from cme.features.levels import LevelSums
from cme.features.terms import Level, Values, level_numbers
from cme.learning.personal.contrast import FITS, PairRows

CATEGORY_ERRORS, CODE_ERRORS = 2.0, 4.0
"""The standard errors by which levels must differ: those of a category, and those of a whole number
that is not yet known to be a code."""


@dataclass(frozen=True, eq=False)
class LevelDepartures:
    """The posterior of each level's departure. `means` is (levels + 1, `FITS`), and `variances` is
    (levels + 1,). The last row of each serves a level that is not among the sorted `keys`."""

    category: Level
    keys: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def fit(cls, category: Level, pair: PairRows, residuals: np.ndarray) -> LevelDepartures | None:
        """The departures that the rows' centred `residuals` show, if any.

        Many small levels can hide differences that matter. So where a large category shows none,
        its departures are 0, with the variance that the rows cannot rule out.
        """
        keys, codes = np.unique(Values(pair.x)[category], return_inverse=True)

        # A group's rows share their noise, so those of one level count as one unit. Where the
        # levels are the groups, or lie within them, what their rows share is the departure itself.
        groups = np.arange(len(codes))
        if pair.groups is not None and not (pair.names_groups and lies_within(codes, pair.groups)):
            groups = pair.groups
        units = np.unique_all(groups * len(keys) + codes)
        sizes = np.bincount(units.inverse_indices, pair.weights)
        means = np.bincount(units.inverse_indices, pair.weights * residuals) / sizes
        codes, thirds = codes[units.indices], pair.third[units.indices]
        precisions = sizes * sizes.sum() / (sizes @ sizes)

        roots = np.sqrt(precisions)
        sums = LevelSums.of(codes, carrier=roots, residuals=roots * means, n_levels=len(keys) + 1)
        is_known, penalty = pair.categories[category], sums.penalty
        total_variance = sums.squares.sum() / sums.sizes.sum()
        variance = total_variance / (1 + penalty)
        if sums.errors <= (CATEGORY_ERRORS if is_known else CODE_ERRORS) or np.isinf(penalty):
            n_pairs = np.sum(sums.sizes**2 - sums.carrier_fourths) / 2
            if not is_known or len(keys) <= INDICATED_LEVELS or n_pairs < 1:
                return None
            # The posterior mean of s², under a flat prior on the positive numbers.
            error = total_variance / n_pairs**0.5
            variance += error * (2 / np.pi) ** 0.5 / erfcx(-variance / (2**0.5 * error or 1.0))
            return cls(category, keys[:0], np.zeros((1, FITS)), variances=np.array([variance]))

        def by_level(values: np.ndarray) -> np.ndarray:
            """(levels + 1, `FITS`): the units' values, summed over each fit's rows."""
            by_third = np.zeros((3, len(keys) + 1))
            np.add.at(by_third, (thirds, codes), values)
            total = by_third.sum(axis=0)
            return np.column_stack([*(total - by_third), total])

        return cls(
            category,
            keys,
            means=by_level(precisions * means) / (by_level(precisions) + penalty),
            variances=variance * penalty / (sums.sizes + penalty),
        )

    def _places(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(level_numbers(self.keys, Values(x)[self.category]))

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(n, `FITS`)."""
        return self.means[self._places(x)]

    def variance(self, x: np.ndarray) -> np.ndarray:
        return self.variances[self._places(x)]
