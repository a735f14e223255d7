"""The rows on which terms are sought, with what every screen needs of their columns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from cme.compute.blocks import Item, Total, map_blocks
from cme.features.levels import LevelSums, LevelTerm, group_batches
from cme.features.terms import Bumps, Covariate, Direction, Level, Values, Variable

SHAPE_ROWS = 4_000  # enough to fix a column's quantiles
NORMAL_SHARES = np.linspace(0.01, 0.99, 33)  # the quantiles that are compared with a normal's
ASINH_WIDTHS = (0.02, 0.06, 0.2, 0.6)  # in standard deviations: from a logarithm to nearly a line
NEARLY_NORMAL = 0.015  # one less the correlation of a column's quantiles with a normal's
FEW_VALUES = 8  # a column with no more has no skew to undo
END_SHARE = 0.002  # of the rows, beyond each end of a curve's knots
BINS = 32  # of a histogram
BIN_RANGE = 2.8  # in standard deviations, on either side of 0
WAVES = 3  # smooth functions of each column, on which interactions are screened
THREAD_ROWS = 20_000  # with fewer, threads cost more than they save
TIE = 1e-5  # values that are closer are one, so that float32 and float64 agree on a row's side
FAINT = 1e-4  # a wave with less variance of its own repeats the others


def straightened(index: int, column: np.ndarray) -> Covariate:
    """Column number `index`, whose (n,) values are given, with its skew undone by an asinh if that
    halves its distance from a normal."""
    some = column[:SHAPE_ROWS].astype(float)
    quantiles = np.sort(some)[(NORMAL_SHARES * len(some)).astype(int)]
    if len(np.unique(quantiles)) <= FEW_VALUES or _misfit(quantiles) < NEARLY_NORMAL:
        return Covariate(index)
    anchors = column.min(), np.median(quantiles), column.max()
    trials = np.array([(a, width * some.std()) for a in anchors for width in ASINH_WIDTHS])
    misfits = _misfit(np.arcsinh((quantiles - trials[:, :1]) / trials[:, 1:]))
    if misfits.min() > _misfit(quantiles) / 2:
        return Covariate(index)
    anchor, width = trials[misfits.argmin()].tolist()
    bent = np.arcsinh((some - anchor) / width)
    return Covariate(index, anchor, width, centre=float(bent.mean()), scale=float(bent.std()))


def _misfit(quantiles: np.ndarray) -> np.ndarray:
    """1 less the correlation of some quantiles with a normal's, along the last axis."""
    normal = ndtri(NORMAL_SHARES)
    centred = quantiles - quantiles.mean(axis=-1, keepdims=True)
    return 1 - centred @ normal / np.linalg.norm(centred, axis=-1) / np.linalg.norm(normal)


def binned(value: np.ndarray) -> np.ndarray:
    """Each standardised value's place among `BINS` even bins; the outer two hold the tails."""
    return np.clip((value / BIN_RANGE + 1) * (BINS / 2), 0, BINS - 1).astype(np.uint8)


def indicator_matrix(codes: np.ndarray) -> csr_array:
    """The sparse (classes, n) indicators of codes. Its product with columns sums them by class."""
    return csr_array((np.ones(len(codes), np.float32), (codes, np.arange(len(codes)))))


@dataclass(eq=False)
class SearchSample:
    """n rows in random order, and the d `columns` that are searched, straightened.

    Attributes:
        values: Of any variable, on these rows of z = [context, action].
        n_values: (d,): the number of different values in each column.
        waves: (d, WAVES, n): orthonormal smooth functions of each column, of mean 0. A column with
            few values has fewer, and zeros for the rest.
        groups: (n,): each row's group, numbered from 0, if the rows have any.
        names_groups: Whether a category may name the groups.
        n_context: The columns of z past so many are the action's.
    """

    values: Values
    columns: list[Covariate]
    n_values: np.ndarray
    waves: np.ndarray
    groups: np.ndarray | None
    names_groups: bool
    n_context: int
    _orders: dict[Covariate | Direction, np.ndarray] = field(default_factory=dict)
    _rises: dict[Covariate | Direction, np.ndarray] = field(default_factory=dict)
    _codes: dict[Level, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        z: np.ndarray,
        searched: np.ndarray,
        *,
        n_context: int,
        groups: np.ndarray | None,
        names_groups: bool = False,
    ) -> SearchSample:
        """The sample of the rows z, in which the columns numbered `searched` are searched."""
        values = Values(z)
        columns = [straightened(j, values.z[:, j]) for j in searched.tolist()]
        n_values = [max(len(np.unique(values[c][:SHAPE_ROWS])), 2) for c in columns]
        waves = np.empty((len(columns), WAVES, len(z)), z.dtype)
        for j, column in enumerate(columns):
            waves[j] = _waves(values[column])
        return cls(
            values,
            columns,
            n_values=np.array(n_values),
            waves=waves,
            groups=None if groups is None else np.unique_inverse(groups).inverse_indices,
            names_groups=names_groups,
            n_context=n_context,
        )

    def of_context(self) -> SearchSample:
        """The same sample, with the action's columns no longer searched."""
        d = sum(column.index < self.n_context for column in self.columns)  # these come first
        return replace(
            self, columns=self.columns[:d], n_values=self.n_values[:d], waves=self.waves[:d]
        )

    def map(self, function: Callable[[Item], Total], items: Sequence[Item]) -> list[Total]:
        """`map(function, items)`, on several threads if the sample is long."""
        return list((map_blocks if self.n_rows > THREAD_ROWS else map)(function, items))

    def gather(self, function: Callable[[Item], dict], items: Iterable[Item]) -> dict:
        """The union of the dictionaries that `map` gives."""
        return {key: value for each in self.map(function, [*items]) for key, value in each.items()}

    def forget_directions(self, but: Collection[Variable]) -> None:
        """Frees what is held for each direction that was tried, `but` for some variables."""
        for held in self.values.known, self._orders, self._rises:
            for variable in [v for v in held if isinstance(v, Direction) and v not in but]:
                del held[variable]

    def codes(self, level: Level) -> np.ndarray:
        """Each row's level, numbered from 0."""
        if level not in self._codes:
            self._codes[level] = np.unique_inverse(self.values[level]).inverse_indices
        return self._codes[level]

    def level_sums(self, term: LevelTerm, residuals: np.ndarray) -> LevelSums:
        """The sums of the (n,) residuals within each of the term's levels."""
        codes = self.codes(term.level)
        batches = group_batches(
            None if self.names_groups else self.groups, n_levels=codes.max() + 1
        )
        return LevelSums.of(codes, term.carried(self.values), residuals, batches=batches)

    @cached_property
    def by_group(self) -> csr_array | None:
        """(groups, n): the matrix that sums rows by group."""
        return None if self.groups is None else indicator_matrix(self.groups)

    @property
    def n_rows(self) -> int:
        return len(self.values.z)

    @cached_property
    def mean_weights(self) -> np.ndarray:
        """1 / n for each row. A product with it is several times as fast as NumPy's mean."""
        return np.full(self.n_rows, 1 / self.n_rows, self.values.z.dtype)

    @cached_property
    def n_waves(self) -> np.ndarray:
        """(d,): how many of each column's waves are not 0."""
        return np.count_nonzero(self.waves[:, :, :SHAPE_ROWS].any(axis=2), axis=1)

    @cached_property
    def forms(self) -> list[Covariate]:
        """Each column as it is logged, and then the straightened ones that differ from those."""
        return [Covariate(c.index) for c in self.columns] + [c for c in self.columns if c.width]

    @cached_property
    def action_flags(self) -> list[Covariate]:
        """The action's columns of two values: the indicators of discrete actions."""
        pairs = zip(self.columns, self.n_values, strict=True)
        return [column for column, count in pairs if column.index >= self.n_context and count == 2]

    @cached_property
    def histograms(self) -> dict[Covariate, tuple[np.ndarray, np.ndarray]]:
        """For each column of more than two values: each row's bin, and each bin's size."""
        pairs = zip(self.columns, self.n_values, strict=True)
        bins = {column: binned(self.values[column]) for column, count in pairs if count > 2}
        return {column: (each, np.bincount(each, None, BINS)) for column, each in bins.items()}

    def order(self, variable: Covariate | Direction) -> np.ndarray:
        """The rows, from the least value to the greatest."""
        if variable not in self._orders:
            self._orders[variable] = np.argsort(self.values[variable]).astype(np.int32)
        return self._orders[variable]

    def rises(self, variable: Covariate | Direction) -> np.ndarray:
        """The places in that `order` at which the value has just risen, so that a cut can lie."""
        if variable not in self._rises:
            steps = np.diff(self.values[variable][self.order(variable)])
            self._rises[variable] = np.flatnonzero(steps > TIE).astype(np.int32) + 1
        return self._rises[variable]

    def bumps(self, variable: Covariate | Direction, width: int) -> Bumps:
        """Up to `width` bumps over nearly all of the variable's values."""
        value = self.values[variable]
        some = np.sort(value[:SHAPE_ROWS])
        ends = int(END_SHARE * len(some))
        low = some[ends]
        high = some[-1 - ends]
        if low == high:
            low = value.min()
            high = value.max()
        n_values = max(int(np.count_nonzero(np.diff(some))) + 1, 2)
        return Bumps(variable, float(low), float(high), min(width, n_values))


def _waves(value: np.ndarray) -> np.ndarray:
    """(WAVES, n): polynomials of tanh(value / 2), made orthonormal. They bend as cosines of the
    value's rank do, and need no sort."""
    squashed = np.tanh(value / 2)
    powers = np.array(list(accumulate([squashed] * WAVES, np.multiply)))
    powers -= powers.mean(axis=1, keepdims=True)
    variances, axes = np.linalg.eigh((powers @ powers.T).astype(float) / len(value))
    is_kept = variances > FAINT * variances[-1]
    scales = is_kept / np.sqrt(np.where(is_kept, variances, 1))
    return (axes * scales).T[::-1].astype(value.dtype) @ powers
