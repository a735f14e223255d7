"""Level terms on the logged rows, and the ridge regression of a column on them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from cme.compute.blocks import by_row
from cme.features.levels import LevelSums, LevelTerm, group_batches

SWEEPS = 4  # of backfitting, where there are several level terms


@dataclass(frozen=True, eq=False)
class LevelRows:
    """One level term on the n logged rows. It adds b[level] · g to a row, for effects b.

    Attributes:
        levels: The sorted keys of the levels that the log holds.
        codes: (n,): each row's place among them.
        carrier: (n,): g, which is 1 for a shift, a column for a slope, and 0 on a row that does not
            count.
        batches: (n,), as `group_batches` gives them.
    """

    term: LevelTerm
    levels: np.ndarray
    codes: np.ndarray
    carrier: np.ndarray
    batches: np.ndarray | None

    @classmethod
    def of(
        cls, term: LevelTerm, *, keys: np.ndarray, carrier: np.ndarray, groups: np.ndarray | None
    ) -> LevelRows:
        """From each row's (n,) level `keys`, `carrier` and group."""
        levels = np.unique(keys).astype(np.float32)
        codes = by_row(levels.searchsorted, keys.astype(np.float32)).astype(np.int32)
        return cls(
            term, levels, codes, carrier, batches=group_batches(groups, n_levels=len(levels))
        )

    @cached_property
    def sizes(self) -> np.ndarray:
        """(levels,): Σ g² in each level, which for a shift is its number of rows."""
        return np.bincount(self.codes, self.carrier**2)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """(levels,): Σ g · value in each level, for (n,) values."""
        return np.bincount(self.codes, self.carrier * values)

    def fitted(self, effects: np.ndarray, places: np.ndarray | None = None) -> np.ndarray:
        """(n,): b[level] · g, for the (levels,) `effects` b.

        If the effects have further axes, `places` (n,) gives each row's flat index among them.
        """
        places = self.codes if places is None else places
        return by_row(partial(np.take, effects.astype(np.float32)), places) * self.carrier


class LevelBackfit(NamedTuple):
    """Each term's `effects`, (levels,), and its penalty; and the (n,) `residuals` of them all."""

    effects: list[np.ndarray]
    penalties: list[float]
    residuals: np.ndarray


def backfit(
    terms: list[LevelRows], values: np.ndarray, *, penalties: list[float] | None = None
) -> LevelBackfit:
    """The terms' effects on the (n,) values, by ridge regression on one term after another:

        b = Σ g r / (Σ g² + penalty)  in each level,

    where r is what the other terms leave. Without `penalties`, each is estimated from r.
    """
    effects = [np.zeros(len(rows.levels)) for rows in terms]
    used = list(penalties or [np.inf] * len(terms))
    residuals = values
    for sweep in range(SWEEPS if len(terms) > 1 else 1):
        for i, rows in enumerate(terms):
            if sweep:
                residuals = residuals + rows.fitted(effects[i])
            if penalties is None:
                sums = LevelSums.of(rows.codes, rows.carrier, residuals, batches=rows.batches)
                used[i] = sums.penalty
            effects[i] = rows.sums(residuals) / (rows.sizes + used[i])
            residuals = residuals - rows.fitted(effects[i])
    return LevelBackfit(effects, used, residuals)
