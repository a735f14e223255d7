"""The levels' means of some regressors, as features (Mundlak, 1978).

The regressors are the action's residuals, and the columns that differ between levels. Among levels
that agree in those means, which rows got the action is chance, whatever the levels' own effects.
So weights that balance them compare rows as a fixed effect for each level would, with a few
features in place of thousands.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cme.features.levels import LEAST_PENALTY
from cme.features.terms import LevelTable, Line, Term
from cme.nuisance.levels.rows import LevelRows, backfit

LEVEL_SIZES = (1.0, 8.0)  # in rows: each is a k of `LevelMeans.shrinkages`
SMALL_LEVEL = 30  # in rows
SMALL_SHARE = 0.05  # `LEVEL_SIZES` are used if small levels hold more of the log than this
SLOPE_PENALTY = 1.0  # in rows; a slope through a row or two near 0 would be wild


@dataclass(frozen=True, eq=False)
class LevelMeans:
    """For one level term, each regressor's `means` (levels,), over all of a level's rows."""

    rows: LevelRows
    means: list[np.ndarray]

    @cached_property
    def shrinkages(self) -> list[np.ndarray]:
        """k / (k + the level's size), (levels,), for each k of `LEVEL_SIZES`. These tell small
        levels from large ones. There are none unless many levels are small."""
        sizes = self.rows.sizes
        many_are_small = sizes @ (sizes < SMALL_LEVEL) > SMALL_SHARE * sizes.sum()
        return [k / (k + sizes) for k in LEVEL_SIZES] if many_are_small else []

    def features(self) -> list[Term]:
        """Each mean, alone and times each of the `shrinkages`, since what it says of the outcome
        depends on the level's size. A level that the log lacks gets 0."""
        term, features = self.rows.term, []
        for mean in self.means:
            for factor in (1, *self.shrinkages):
                values = np.append(mean * factor, 0).astype(np.float32)
                table = LevelTable(term.level, self.rows.levels, values[None])
                factors = [table, Line(term.carrier)] if term.carrier else [table]
                features.append(Term.of(*factors))
        return features


def level_means(
    terms: list[LevelRows], regressors: np.ndarray
) -> tuple[list[LevelMeans], list[np.ndarray]]:
    """Each term's means of the (n, m) `regressors`; and what all the terms' means leave of each
    regressor, (n,), which is its part within the levels."""
    penalties = [SLOPE_PENALTY if rows.term.carrier else LEAST_PENALTY for rows in terms]
    fits = [
        backfit(terms, regressors[:, j], penalties=penalties) for j in range(regressors.shape[1])
    ]
    means = [LevelMeans(rows, [fit.effects[i] for fit in fits]) for i, rows in enumerate(terms)]
    return means, [fit.residuals for fit in fits]
