"""The levels' effects on the outcome, each fold's from the other folds' rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from cme.compute.crossfit import without_each_fold
from cme.compute.products import Split
from cme.features.levels import LevelSums, LevelTerm
from cme.features.terms import Values, level_numbers
from cme.nuisance.levels.rows import LevelRows, backfit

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

    @classmethod
    def of(cls, rows: LevelRows, effects: np.ndarray) -> HeldOutLevels:
        """From the (levels, folds, cells) effects. A level that the log lacks gets 0."""
        table = np.pad(effects, [(0, 1), (0, 0), (0, 0)])
        return cls(rows.term, rows.levels, table.astype(np.float32))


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


def held_out_effects(
    terms: list[LevelRows], residuals: np.ndarray, *, folds: Split, cells: Split
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each term's held-out effects, (levels, folds, cells); and what they leave of each row, (n,).

    Where a level's shift differs by action, each action's is shrunk toward the one that they share.
    """
    effects = _shared_by_all_actions(terms, residuals, folds)
    fitted = [
        rows.fitted(table, places=_places(rows, folds))
        for rows, table in zip(terms, effects, strict=True)
    ]
    remaining = residuals - sum(fitted)
    if not 1 < cells.shape[0] <= MOST_ACTIONS:
        return effects, remaining

    classes = folds * cells
    for i, rows in enumerate(terms):
        if rows.term.carrier is not None:
            continue
        by_action = LevelSums.of(
            _places(rows, cells), rows.carrier, remaining, batches=rows.batches
        )
        if by_action.errors > ACTION_ERRORS:
            remaining = remaining + fitted[i]
            sums = _sums(rows, remaining, classes)
            effects[i] = _shrunk_toward(effects[i], sums, penalty=by_action.penalty)
            remaining = remaining - rows.fitted(effects[i], places=_places(rows, classes))
    return effects, remaining


def _shared_by_all_actions(
    terms: list[LevelRows], residuals: np.ndarray, folds: Split
) -> list[np.ndarray]:
    """Each term's held-out effects, (levels, folds, 1).

    Each fold has a backfit of its own. One shared backfit of held-out effects need not converge.
    """
    penalties = backfit(terms, residuals).penalties
    by_fold = []
    for fold in range(folds.shape[0]):
        others = [replace(rows, carrier=rows.carrier * (folds.codes != fold)) for rows in terms]
        by_fold.append(backfit(others, residuals, penalties=penalties).effects)
    return [np.column_stack(of_term)[:, :, None] for of_term in zip(*by_fold, strict=True)]


def _places(rows: LevelRows, classes: Split) -> np.ndarray:
    """(n,): each row's flat index in a table by level and then by the `classes`."""
    return rows.codes * prod(classes.shape) + classes.codes


def _sums(rows: LevelRows, residuals: np.ndarray, classes: Split) -> LevelSums:
    """The residuals' sums, (levels, folds, cells). `classes` splits the rows by fold and cell."""
    shape = len(rows.levels), *classes.shape
    sums = LevelSums.of(_places(rows, classes), rows.carrier, residuals, n_levels=prod(shape))
    return LevelSums(*(each.reshape(shape) for each in sums))


def _shrunk_toward(prior: np.ndarray, sums: LevelSums, *, penalty: float) -> np.ndarray:
    """(levels, folds, cells): prior + (S − N · prior) / (N + penalty), where S is the sum of the
    residuals in the other folds, and N is their number."""
    total = without_each_fold(sums.sums, axis=1)
    size = without_each_fold(sums.sizes, axis=1)
    return prior + (total - size * prior) / (size + penalty)
