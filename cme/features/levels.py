"""Effects of a category's levels, by sums within each level. No level needs a column.

The effects b are random: r = b[level] · g + noise, where the *carrier* g is 1 for a shift, or a
column for slopes that differ by level. With S = Σ g r and N = Σ g² within a level, the best guess
of its effect is S / (N + k), where the penalty k is the noise's variance over that of the effects.

Categories enter one at a time, so those that repeat each other count once. Where rows come in
groups, such as one customer's visits, only what different groups share counts as a level's effect.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cme.compute.backend import Array, namespace
from cme.data.encoder import Encoder
from cme.data.numeric import NumberColumn
from cme.features.terms import Covariate, Level, Values

FIRST_PENALTY = 10.0  # in rows: it weighs the levels while the true penalty is not yet known
LEAST_PENALTY = 0.01  # in rows; it keeps a level with no row at 0
TINY = 1e-12  # a sum over pairs of rows that is less is rounding
BATCHES = 32  # into which groups are dealt; only pairs of rows within one batch go unused
CODE_VALUES = 8  # a number with no more values gets all its level effects from a curve
WHOLE = 1e-6  # of a column's scale: a number that is nearer a whole one is whole


@dataclass(frozen=True)
class LevelTerm:
    """A shift for each level or, with a `carrier`, a slope along that column."""

    level: Level
    carrier: Covariate | None = None

    def carried(self, values: Values) -> Array:
        """The carrier g on each row, (n,): the column of a slope, or 1 for a shift."""
        return (
            values[self.carrier] if self.carrier else namespace(values.z).ones_like(values.z[:, 0])
        )


class LevelSums(NamedTuple):
    """For each level: S = Σ g r, N = Σ g², Σ (g r)², Σ g⁴ and Σ (g r)⁴. Further axes may follow.

    Two rows of a level share its effect and not their noise. So S² − Σ (g r)², the sum over its
    pairs of rows, has a mean of (N² − Σ g⁴) times the effects' variance. Rows of one group do share
    their noise. So there g r and g² are first summed within each batch of whole groups, and the
    pairs are those of batches.
    """

    sums: np.ndarray
    sizes: np.ndarray
    squares: np.ndarray
    carrier_fourths: np.ndarray
    fourths: np.ndarray

    @staticmethod
    def parts(products: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """The five values that are summed, from each row's `products` g r and `sizes` g²."""
        squares = products * products
        return [products, sizes, squares, sizes * sizes, squares * squares]

    @classmethod
    def of(
        cls,
        codes: np.ndarray,
        carrier: np.ndarray,
        residuals: np.ndarray,
        n_levels: int = 0,
        batches: np.ndarray | None = None,
    ) -> LevelSums:
        """The sums for (n,) level numbers, carriers, residuals and any `group_batches`."""
        products, sizes = carrier * residuals, carrier * carrier
        if batches is not None:
            places = codes * BATCHES + batches
            products, sizes = np.bincount(places, products), np.bincount(places, sizes)
            codes = np.arange(len(sizes)) // BATCHES
        return cls(*(np.bincount(codes, part, n_levels) for part in cls.parts(products, sizes)))

    def _total(self, values: np.ndarray, power: int = 1) -> np.ndarray:
        """Σ values / (N + k₀)^(2·power) over the levels, so that no large level decides alone."""
        return np.sum(values / (self.sizes + FIRST_PENALTY) ** (2 * power), axis=0)

    @property
    def errors(self) -> np.ndarray:
        """The z statistic for the effects' variance being above 0. It allows for uneven noise."""
        variance = 2 * self._total(self.squares**2 - self.fourths, power=2)
        return self._total(self.sums**2 - self.squares) / np.sqrt(np.maximum(variance, TINY))

    @property
    def penalty(self) -> float:
        """k = noise variance / effects' variance, by moments. It is infinite with no effects.

        The noise's variance is that within the levels: with c = Σ g⁴ / N², Σ (g r)² − c S² has a
        mean of (1 − c) N times it.
        """
        excess = self._total(self.sums**2 - self.squares)
        pairs = self._total(self.sizes**2 - self.carrier_fourths)
        if min(excess, pairs) <= TINY:
            return np.inf
        c = self.carrier_fourths / np.maximum(self.sizes**2, TINY)
        noise = np.sum(self.squares - c * self.sums**2) / np.sum((1 - c) * self.sizes)
        return float(max(noise * pairs / excess, LEAST_PENALTY))


def group_batches(groups: np.ndarray | None, *, n_levels: int) -> np.ndarray | None:
    """(n,): the batch of each row's group, for a category of `n_levels`.

    It is None if there are fewer groups than levels. The levels may then lie within the groups, as
    classes do in schools, and what a level's rows share is its own effect.
    """
    if groups is None or np.count_nonzero(np.bincount(groups)) < n_levels:
        return None
    return groups % BATCHES


class Categories(NamedTuple):
    """The columns of a context that may have level effects.

    Attributes:
        declared: Its categories of three levels or more.
        possible: Its whole numbers, which may be codes.
        indicators: The encoded columns that only restate a declared category.
        keys: The encoded columns that only tell levels apart.
    """

    declared: list[Level]
    possible: list[Level]
    indicators: list[int]
    keys: list[int]

    @classmethod
    def of(cls, encoder: Encoder, x: np.ndarray) -> Categories:
        """The categories among an encoder's columns. `x` holds some encoded rows."""
        found = cls([], [], [], list(encoder.keys.values()))
        for column, places in zip(encoder.columns, encoder.places, strict=True):
            if column.name in encoder.withheld or not places:
                continue
            key = encoder.keys.get(column.name)
            if not isinstance(column, NumberColumn) and len(places) > 1:
                found.declared.append(Level(tuple(places) if key is None else (key,)))
                found.indicators.extend(places)
            elif key is not None:
                found.possible.append(Level((key,)))
            elif isinstance(column, NumberColumn) and _is_whole(x[:, places[0]], column):
                found.possible.append(Level((places[0],)))
        return found


def _is_whole(encoded: np.ndarray, column: NumberColumn) -> bool:
    """Whether a column holds whole numbers, many and recurring. Gaps, encoded as 0, are ignored."""
    if not column.scales:
        return False
    scale = column.scales[0]
    numbers = encoded[encoded != 0] * scale + column.centres[0]
    if np.abs(numbers - np.round(numbers)).max(initial=0) > min(WHOLE * scale, 0.01):
        return False
    return CODE_VALUES < len(np.unique(numbers)) < len(numbers)
