"""Level effects on the whole log, for categories of any size.

They enter the estimate twice.

*In the outcome model*, each row gets the mean residual of its level's rows in the other
folds, shrunk toward what the level's size and actions lead one to expect. That takes out noise.
It cannot take out all the confounding, since a small level's mean is shrunk most of the way.

*In the features*, each row gets its level's mean residual of the action, over all of the level's
rows, and its level's means of the columns that differ between levels (Mundlak, 1978). Among levels
that agree in those means, which rows got the action is chance, whatever the levels' own effects.
So weights that balance them compare rows as a fixed effect for each level would, with a few
features in place of thousands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

import numpy as np

from cme.compute.backend import all_to_host
from cme.compute.blocks import by_row
from cme.compute.crossfit import without_each_fold
from cme.compute.design import Design, PerRow, together
from cme.compute.products import Block, Split
from cme.compute.ridge import Ridge
from cme.features.levels import LEAST_PENALTY, LevelSums, LevelTerm
from cme.features.search.found import FoundTerms
from cme.features.terms import LevelTable, Line, Term, Values, level_numbers

WITHIN_PENALTY = 10.0  # in rows; the indicators of several actions are collinear
LEVEL_SIZES = (1.0, 8.0)  # in rows: means also enter times size / (size + the level's rows)
SMALL_LEVEL = 30  # in rows
SMALL_SHARE = 0.05  # `LEVEL_SIZES` are used if small levels hold more of the log than this
SWEEPS = 4  # of backfitting, where there are several level terms
MOST_ACTIONS = 12  # with more, the levels' effects are the same under all actions
ACTION_ERRORS = 3.0  # standard errors that effects of their own for each action must show


@dataclass(frozen=True, eq=False)
class HeldOutLevels:
    """One level term's effects, each fold's from the other folds' rows.

    `table` is (levels + 1, folds, cells). It has one cell if the effects are the same under all
    actions. Its last row serves a level not among `levels`.
    """

    term: LevelTerm
    levels: np.ndarray
    table: np.ndarray


@dataclass(frozen=True, eq=False)
class LevelEffects:
    """The outcome's level effects, in its standard units."""

    parts: tuple[HeldOutLevels, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __call__(self, x: np.ndarray, cells: np.ndarray, fold: np.ndarray | None) -> np.ndarray:
        """The summed effects (n, k) at contexts x, under (n, k) or (1, k) `cells`.

        They are those without each row's `fold`, or else the mean of all folds'.
        """
        values = Values(x)
        total = np.zeros((len(x), cells.shape[1]))
        for part in self.parts:
            codes = level_numbers(part.levels, values[part.term.level])[:, None]
            part_cells = cells if part.table.shape[2] > 1 else 0
            if fold is None:
                effects = part.table[codes, :, part_cells].mean(axis=-1)
            else:
                effects = part.table[codes, fold[:, None], part_cells]
            total += effects * part.term.carried(values)[:, None]
        return total


class LevelFit(NamedTuple):
    """The outcome's `effects`, and their held-out value on each logged row. `terms` are the
    features that hold the levels' means: of the action's residuals and the clustered columns."""

    effects: LevelEffects = LevelEffects()
    held_out: np.ndarray | None = None
    terms: Sequence[Term] = ()


class _Residuals(NamedTuple):
    """For each row: the outcome's residual, (n,); the `regressors`, (n, m), which are the action's
    residuals and the clustered columns; and each level term's key and carrier, (n, terms)."""

    outcome: PerRow
    regressors: PerRow
    keys: PerRow
    carriers: PerRow


def _residuals(
    found: FoundTerms,
    as_numbers: Callable[[np.ndarray], np.ndarray],
    block: Block,
    y: np.ndarray,
    action: np.ndarray,
) -> _Residuals:
    """On one block: what the search's fits leave of the outcome and of the action."""
    xp = block.featurizer.backend.xp
    put = block.featurizer.put
    numbers = put(as_numbers(action))
    values = Values(xp.concat([put(block.x), numbers], axis=1))
    outcome = put(y) - found.link(found.outcome(values)[0, :])
    regressors = numbers[:, : len(found.action.intercept)] - found.action(values).T
    regressors = xp.concat(
        [regressors, *(values[each][:, None] for each in found.clustered)], axis=1
    )
    keys = xp.stack([put(values[term.level]) for term in found.level_terms], axis=1)
    carriers = xp.stack([term.carried(values) for term in found.level_terms], axis=1)
    return _Residuals(
        *(PerRow([each]) for each in all_to_host(outcome, regressors, keys, carriers))
    )


@dataclass(frozen=True, eq=False)
class _TermRows:
    """One level term on the logged rows. `codes` number each row's place among the `levels`."""

    term: LevelTerm
    levels: np.ndarray
    codes: np.ndarray
    carrier: np.ndarray

    @classmethod
    def of(cls, term: LevelTerm, keys: np.ndarray, carrier: np.ndarray) -> _TermRows:
        """From each row's (n,) level `keys` and `carrier`."""
        levels = np.unique(keys).astype(np.float32)
        codes = by_row(levels.searchsorted, keys.astype(np.float32)).astype(np.int32)
        return cls(term, levels, codes, carrier)

    @cached_property
    def sizes(self) -> np.ndarray:
        """(levels,): Σ carrier² in each level, which for a shift is its number of rows."""
        return np.bincount(self.codes, self.carrier**2)

    @cached_property
    def shares(self) -> list[np.ndarray]:
        """Functions of the levels' sizes, each (levels,). There are none unless many are small."""
        is_small = self.sizes @ (self.sizes < SMALL_LEVEL) > SMALL_SHARE * self.sizes.sum()
        return [size / (size + self.sizes) for size in LEVEL_SIZES] if is_small else []

    def expected_effects(
        self, means: list[np.ndarray], *, within: list[np.ndarray], residuals: np.ndarray
    ) -> np.ndarray:
        """(levels,): the effect to expect of a small level, from its size and its `means`.

        It is a cubic in each mean, which all actions share. Features alone would take it as a line
        for each action, and carry that line's error into the levels that lack the action. `within`
        holds what the means leave of each regressor, (n,).
        """
        if not self.shares or not means or self.term.carrier:
            return np.zeros(len(self.levels))
        sums = np.bincount(self.codes, self.carrier * residuals)
        curves = [np.ones(len(sums))]
        for mean, left in zip(means, within, strict=True):
            # A regressor's slope may change with its mean. That part is no effect of the level.
            line = np.array([np.ones(len(mean)), mean * (1 - self.shares[0])])
            squares, products = (
                np.bincount(self.codes, self.carrier * left * each) for each in (left, residuals)
            )
            slopes = _fitted(line, sums=products, sizes=squares)
            sums = sums - slopes * mean * self.sizes
            curves += [np.tanh(mean / (2 * mean.std() or 1.0)) ** power for power in (1, 2, 3)]
        basis = np.array([*curves, *(curve * share for curve in curves for share in self.shares)])
        return _fitted(basis, sums=sums, sizes=self.sizes)

    def terms(self, means: list[np.ndarray]) -> list[Term]:
        """Features of the regressors' level means, each (levels,). What such a mean says of the
        outcome depends on the level's size, so where levels are small it enters for several."""
        if not means:
            return []
        table = np.array([mean * each for mean in means for each in (1, *self.shares)], np.float32)
        carrier = [Line(self.term.carrier)] if self.term.carrier else []
        rows = np.pad(table, [(0, 0), (0, 1)])[:, None]
        return [Term.of(LevelTable(self.term.level, self.levels, row), *carrier) for row in rows]

    @property
    def least_size(self) -> float:
        """A penalty, in rows. A slope through a row or two near 0 would be wild."""
        return 1.0 if self.term.carrier else LEAST_PENALTY


def _fitted(basis: np.ndarray, *, sums: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(levels,): the ridge fit of `sums` / `sizes` to the (k, levels) `basis`, weighted by size."""
    return np.asarray(Ridge.factor(basis * sizes @ basis.T, 1.0).solve(basis @ sums) @ basis)


def _looked_up(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """(n,): the entry of the flattened `table` at each row's code."""
    return by_row(partial(np.take, table.astype(np.float32)), codes)


def fit_levels(
    found: FoundTerms,
    design: Design,
    *,
    y: np.ndarray,
    action: np.ndarray,
    as_numbers: Callable[[np.ndarray], np.ndarray],
    is_counted: np.ndarray,
    folds: Split,
    cells: Split,
) -> LevelFit:
    """The level effects of the `found` level terms, and the features of the levels' means.

    `y` (n,) is the standardised outcome, which counts where `is_counted`. `as_numbers` turns the
    encoded `action` into columns. It takes one pass over the `design`.
    """
    if not found.level_terms:
        return LevelFit()
    query = design.sum(partial(_residuals, found, as_numbers), y=y, action=action)
    together("Fitting level effects", query)
    residuals, regressors, keys, carriers = (each.joined() for each in query.value)
    rows = [
        _TermRows.of(term, keys[:, i], carriers[:, i] * is_counted)
        for i, term in enumerate(found.level_terms)
    ]

    # The regressors' level means, and what is left of them within the levels.
    least = [term_rows.least_size for term_rows in rows]
    means = [_backfit(rows, regressors[:, j], least) for j in range(regressors.shape[1])]
    terms = [
        term
        for i, term_rows in enumerate(rows)
        for term in term_rows.terms([each.tables[i] for each in means])
    ]

    # The search saw too few of each level's rows to keep their effects out of its slopes. What is
    # left of that error would pass from one row's action to its neighbours' held-out effects.
    if means:
        within = np.column_stack([each.left for each in means])
        both = np.column_stack([within, residuals])
        sums = np.array([(each.left * is_counted) @ both for each in means], dtype=float)
        slopes = Ridge.factor(sums[:, :-1], WITHIN_PENALTY).solve(sums[:, -1])
        residuals = residuals - regressors @ slopes
    residuals = residuals - float((residuals * is_counted).sum() / is_counted.sum())

    # Each level's effect is shrunk toward what its means lead one to expect.
    expected, unexpected = [], residuals
    for i, term_rows in enumerate(rows):
        own = term_rows.expected_effects(
            [each.tables[i] for each in means],
            within=[each.left for each in means],
            residuals=unexpected,
        )
        expected.append(own)
        unexpected = unexpected - _looked_up(own, term_rows.codes) * term_rows.carrier
    tables, remaining = _outcome_effects(rows, unexpected, folds, cells)
    parts = (
        HeldOutLevels(
            term_rows.term,
            term_rows.levels,
            np.pad(table + own[:, None, None], [(0, 1), (0, 0), (0, 0)]).astype("f"),
        )
        for term_rows, table, own in zip(rows, tables, expected, strict=True)
    )
    return LevelFit(LevelEffects(tuple(parts)), residuals - remaining, terms)


class _Backfit(NamedTuple):
    """Each term's effects, (levels,), and its penalty; and what they all leave, (n,)."""

    tables: list[np.ndarray]
    penalties: list[float]
    left: np.ndarray


def _backfit(
    rows: list[_TermRows], values: np.ndarray, penalties: list[float] | None = None
) -> _Backfit:
    """The terms' effects on the (n,) values, by ridge regression on one term after another.
    Without `penalties`, each is estimated from what the other terms leave."""
    tables = [np.zeros(len(term_rows.levels)) for term_rows in rows]
    found = list(penalties or [np.inf] * len(rows))
    for sweep in range(SWEEPS if len(rows) > 1 else 1):
        for i, term_rows in enumerate(rows):
            codes, carrier = term_rows.codes, term_rows.carrier
            if sweep:
                values = values + _looked_up(tables[i], codes) * carrier
            if penalties is None:
                found[i] = LevelSums.of(codes, carrier, values).penalty
            tables[i] = np.bincount(codes, carrier * values) / (term_rows.sizes + found[i])
            values = values - _looked_up(tables[i], codes) * carrier
    return _Backfit(tables, found, values)


def _sums(
    term_rows: _TermRows, residuals: np.ndarray, classes: Split
) -> tuple[LevelSums, np.ndarray]:
    """The residuals' sums by level, fold and cell, and each row's flat index among those.

    `classes` splits the rows by fold and cell.
    """
    shape = len(term_rows.levels), *classes.shape
    places = term_rows.codes * prod(classes.shape) + classes.codes
    sums = LevelSums.of(places, term_rows.carrier, residuals, n_levels=prod(shape))
    return LevelSums(*(each.reshape(shape) for each in sums)), places


def _all_folds(sums: LevelSums) -> LevelSums:
    """Sums by level, fold and cell, added over the folds. Each level and cell is then a level."""
    return LevelSums(*(each.sum(axis=1).ravel() for each in sums))


def _held_out(sums: LevelSums, penalty: float, prior: np.ndarray) -> np.ndarray:
    """(levels, folds, cells): the effects that the other folds show, shrunk toward `prior`."""
    total, size = (without_each_fold(each, axis=1) for each in (sums.sums, sums.sizes))
    return prior + (total - size * prior) / (size + penalty)


def _outcome_effects(
    rows: list[_TermRows], residuals: np.ndarray, folds: Split, cells: Split
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each term's held-out effects, (levels, folds, cells); and what they leave of each row, (n,).

    Each fold has a backfit of its own. One shared backfit of held-out effects need not converge.
    """
    penalties = _backfit(rows, residuals).penalties
    by_fold = []
    for fold in range(folds.shape[0]):
        others = [replace(each, carrier=each.carrier * (folds.codes != fold)) for each in rows]
        by_fold.append(_backfit(others, residuals, penalties).tables)
    tables = [np.column_stack(each)[:, :, None] for each in zip(*by_fold, strict=True)]
    fitted = [
        _looked_up(table, each.codes * folds.shape[0] + folds.codes) * each.carrier
        for each, table in zip(rows, tables, strict=True)
    ]
    remaining = residuals - sum(fitted)

    # Where a level's effect differs by action, each action's is shrunk toward the shared one.
    for i, term_rows in enumerate(rows if 1 < cells.shape[0] <= MOST_ACTIONS else []):
        apart = _all_folds(_sums(term_rows, remaining, folds * cells)[0])
        if term_rows.term.carrier is None and apart.errors > ACTION_ERRORS:
            remaining = remaining + fitted[i]
            sums, places = _sums(term_rows, remaining, folds * cells)
            tables[i] = _held_out(sums, apart.penalty, prior=tables[i])
            remaining = remaining - _looked_up(tables[i], places) * term_rows.carrier
    return tables, remaining
