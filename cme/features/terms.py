"""The terms of the learned kernel. Each is a small product kernel on a few variables.

A *variable* gives each row one number: a column, a weighted sum of columns, or a category's level.
A *factor* turns one variable into a few features: itself, a step, some bumps, or a row of a table.
A *term* holds every product of one feature from each of its factors. So a curve is one set of
bumps, a surface is two, and a box is several steps.

Features have a row each and the log's rows as columns, (width, n), so that every loop is long.
They are computed on whichever device holds the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from cme.compute.backend import Array, exp_in_place, like, namespace, side_by_side

BUMP_WIDTH = 0.8  # a standard deviation, over the knots' spacing: their sum then shows no ripple
IRRATIONAL = (5**0.5 - 1) / 2  # the golden ratio, which lies furthest from all fractions
FAINTEST = 15.0  # a bump levels off at e⁻¹⁵: float32 products of smaller numbers are slow


class Values:
    """The variables' values on some rows. `z` is (n, d): the encoded context, then the action."""

    def __init__(self, z: Array) -> None:
        self.z = z
        self.known: dict[Variable, Array] = {}

    def __getitem__(self, variable: Variable) -> Array:
        if variable not in self.known:
            self.known[variable] = variable.compute(self)
        return self.known[variable]


@dataclass(frozen=True)
class Covariate:
    """One column of z. If `width` is not 0, its skew is undone much as a logarithm would:

    (asinh((z − anchor) / width) − centre) / scale
    """

    index: int
    anchor: float = 0.0
    width: float = 0.0
    centre: float = 0.0
    scale: float = 1.0

    @property
    def columns(self) -> tuple[int, ...]:
        return (self.index,)

    def compute(self, values: Values) -> Array:
        xp = namespace(values.z)
        column = values.z[:, self.index]
        if not self.width:
            return xp.asarray(column, copy=True)
        return (xp.asinh((column - self.anchor) / self.width) - self.centre) / self.scale


@dataclass(frozen=True)
class Direction:
    """A weighted sum of columns: Σ slope × part."""

    parts: tuple[Covariate, ...]
    slopes: tuple[float, ...]

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(part.index for part in self.parts)

    def compute(self, values: Values) -> Array:
        pairs = zip(self.slopes, self.parts, strict=True)
        return sum(slope * values[part] for slope, part in pairs)


@dataclass(frozen=True)
class Level:
    """A float32 key that is the same for all rows of a level. It is the value of one column, or
    the number of the positive one among several indicators."""

    columns: tuple[int, ...]

    def compute(self, values: Values) -> Array:
        xp = namespace(values.z)
        first = self.columns[0]
        if len(self.columns) == 1:
            return xp.astype(values.z[:, first], xp.float32)
        is_on = xp.astype(values.z[:, first : first + len(self.columns)] > 0, xp.float32)
        return is_on @ like(np.arange(1, 1 + len(self.columns)), is_on)


@dataclass(frozen=True)
class Crossing(Level):
    """A key for each cell of two categories, such as a segment within a store. The first category
    has the first `n_first` of the `columns`.

    Each one's keys are evenly spaced, so an irrational factor on the second keeps the cells apart.
    """

    n_first: int

    @classmethod
    def of(cls, first: Level, second: Level) -> Crossing:
        return cls(first.columns + second.columns, n_first=len(first.columns))

    def compute(self, values: Values) -> Array:
        first, second = self.columns[: self.n_first], self.columns[self.n_first :]
        return values[Level(first)] + IRRATIONAL * values[Level(second)]


Variable = Covariate | Direction | Level


@dataclass(frozen=True)
class Line:
    """The variable itself."""

    variable: Covariate
    width = 1

    def __call__(self, values: Values) -> Array:
        return values[self.variable][None, :]


@dataclass(frozen=True)
class Step:
    """1 on one side of `cut`, and 0 on the other."""

    variable: Covariate | Direction
    cut: float
    is_above: bool = True
    width = 1

    def __call__(self, values: Values) -> Array:
        value = values[self.variable][None, :]
        inside = value > self.cut if self.is_above else value <= self.cut
        return namespace(value).astype(inside, value.dtype)


@dataclass(frozen=True)
class Bumps:
    """`width` Gaussian bumps, evenly spaced from `low` to `high`. Beyond those they stay level."""

    variable: Covariate | Direction
    low: float
    high: float
    width: int

    def __call__(self, values: Values) -> Array:
        value = values[self.variable]
        xp = namespace(value)
        spacing = (self.high - self.low) / (self.width - 1)
        place = xp.clip((value - self.low) / spacing, -0.5, self.width - 0.5)
        unit = 2**0.5 * BUMP_WIDTH
        gaps = (place / unit)[None, :] - like(np.arange(self.width)[:, None] / unit, value)
        gaps *= -gaps
        return exp_in_place(xp.maximum(gaps, xp.full_like(value, -FAINTEST)))  # quicker than clip


def level_numbers(levels: np.ndarray, keys: Array) -> Array:
    """Each key's place among the sorted float32 `levels`, or len(levels) if it is not there."""
    xp = namespace(keys)
    known = like(np.append(levels, np.inf), keys)
    places = xp.searchsorted(known, keys)
    return xp.where(xp.take(known, places) == keys, places, xp.full_like(places, len(levels)))


@dataclass(frozen=True, eq=False)
class LevelTable:
    """Each level's column of `table`, (width, levels + 1). The last serves a level not known."""

    variable: Level
    levels: np.ndarray
    table: np.ndarray

    @property
    def width(self) -> int:
        return len(self.table)

    def __call__(self, values: Values) -> Array:
        places = level_numbers(self.levels, values[self.variable])
        return namespace(places).take(like(self.table, values.z), places, axis=1)


Factor = Line | Step | Bumps | LevelTable


@dataclass(frozen=True)
class Term:
    """Every product of one feature from each of the `factors`."""

    factors: tuple[Factor, ...]

    @classmethod
    def of(cls, *factors: Factor) -> Term:
        """The term of these factors, sorted by column so that equal terms compare equal."""
        return cls(tuple(sorted(factors, key=lambda factor: factor.variable.columns)))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.factors)

    @cached_property
    def width(self) -> int:
        return prod(factor.width for factor in self.factors)

    @cached_property
    def columns(self) -> frozenset[int]:
        return frozenset(column for factor in self.factors for column in factor.variable.columns)

    def within(self, n_columns: int) -> Term:
        """The term without its factors that read beyond the first `n_columns` of z."""
        return Term(tuple(f for f in self.factors if max(f.variable.columns) < n_columns))

    def __call__(self, values: Values) -> Array:
        """The term's features on some rows, (width, n)."""
        return tensor_product([factor(values) for factor in self.factors])


def column_products(left: Array, right: Array) -> Array:
    """Each column of (n, j) `left` times each column of (n, k) `right`, (n, j · k)."""
    return tensor_product([side_by_side([left]).T, side_by_side([right]).T]).T


def tensor_product(parts: Sequence[Array]) -> Array:
    """Every product of one row from each (width, n) part."""
    features, *others = parts
    for other in others:
        shape = features.shape[0] * other.shape[0], other.shape[1]
        features = namespace(other).reshape(features[:, None, :] * other[None, :, :], shape)
    return features


@dataclass(frozen=True)
class TermFeatures:
    """A constant and some terms of the context, as a feature map."""

    terms: list[Term]

    @property
    def width(self) -> int:
        return 1 + sum(term.width for term in self.terms)

    def __call__(self, x: Array, v: Array) -> Array:
        values = Values(x)
        constant = namespace(x).ones_like(x[:, :1])
        return side_by_side([constant, *(term(values).T for term in self.terms)])
