"""Ridge regression on a design, out of fold: the sums behind it, and a whole fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from cme.compute.crossfit import CrossFit
from cme.compute.design import Design, together
from cme.compute.products import Block, Split
from cme.data.log import Log
from cme.nuisance import sketch

Functions = Callable[[np.ndarray], np.ndarray]
"""From some rows' outcomes to (n, m) values, to be regressed on the features."""


class RegressionSums(NamedTuple):
    """What a ridge regression of m values f(y) needs, with W the diagonal of the rows' weights.

    Attributes:
        gram: (F, C, r, r): ΦᵀWΦ by fold and discrete action. It is empty unless it was asked for.
        cross: (F, C, r, m): ΦᵀW f(y), likewise.
        squares: (m,): Σ W f(y)², over all the rows.
    """

    gram: np.ndarray
    cross: np.ndarray
    squares: np.ndarray


@dataclass(frozen=True, eq=False)
class Regression:
    """Takes the sums for regressing any function of the outcome on a log's features.

    Attributes:
        design: The features Φ.
        by: Splits the rows by fold and discrete action.
        weights: (n,): how much each row counts.
        uniforms: (n,): each row's random number, by which a long log is sampled.
        floors: For each discrete action, the weight below which rows are sampled: see `sketch`.
    """

    design: Design
    by: Split
    weights: np.ndarray
    uniforms: np.ndarray
    floors: np.ndarray

    @classmethod
    def of(cls, log: Log, design: Design, *, by: Split, weights: np.ndarray) -> Regression:
        """The regression on all of a log's rows or, if it is long, on a sketch of them."""
        n_cells = by.shape[1]
        floors = np.zeros(n_cells)
        if log.n_rows > sketch.FEWEST_ROWS:
            floors = sketch.OF_MODEL.floors(
                weights[log.sample],
                Split(by.codes[log.sample] % n_cells, (n_cells,)),
                n_rows=log.n_rows,
                width=design.featurizer.features.width,
            )
        return cls(design, by, weights=weights, uniforms=log.uniforms, floors=floors)

    def sums(self, f: Functions, y: np.ndarray, with_gram: bool = False) -> RegressionSums:
        """The sums for f(y), from one pass. `f` is applied to one block's rows at a time."""
        step = partial(_sums, f=f, floors=self.floors, with_gram=with_gram)
        query = self.design.sum(step, y=y, weights=self.weights, by=self.by, uniforms=self.uniforms)
        query.grams = prod(self.by.shape) if with_gram else 0
        together("Fitting the kernel model", query)
        sums = query.value
        if with_gram:
            return sums._replace(gram=self.design.featurizer.mixing.of_gram(sums.gram))
        return sums


def held_out_fit(
    design: Design, y: np.ndarray, *, weights: np.ndarray, folds: Split, blocks: np.ndarray
) -> np.ndarray:
    """Each row's prediction of y, (n,) or (n, m), by the ridge fit to the other folds' rows.

    `blocks` (r,) numbers each feature's block, and each block gets the penalty of least held-out
    error. The rows count by their (n,) `weights`.
    """
    columns = y.reshape(len(y), -1)
    centre = weights @ columns / weights.sum()
    columns = columns - centre
    by_fold = Split(folds.codes, (*folds.shape, 1))  # all rows count as one action
    gram = design.gram(weights, by_fold)
    cross = design.cross(weights[:, None] * columns, by_fold)
    together("Fitting a regression", gram, cross)

    cross_fit = CrossFit(gram.value, blocks)
    penalties = cross_fit.tune(
        cross.value,
        square=float(np.sum(weights @ columns**2)),
        n_rows=int(np.count_nonzero(weights)),
    )
    coefficients = cross_fit.coefficients(cross.value, penalties)
    return (centre + design.apply(coefficients, by_fold).value.joined()).reshape(y.shape)


def _sums(
    block: Block,
    *,
    f: Functions,
    floors: np.ndarray,
    with_gram: bool,
    y: np.ndarray,
    weights: np.ndarray,
    by: Split,
    uniforms: np.ndarray,
) -> RegressionSums:
    """One block's part of `Regression.sums`. Features are computed only for the rows kept."""
    if floors.any():
        cells = by.codes % len(floors)
        weights = sketch.OF_MODEL(weights, floors[cells], uniforms)
        rows = np.flatnonzero(np.append(1, weights[1:]))  # with the first, so it is never empty
        block = block.part(rows)
        y = y[rows]
        weights = weights[rows]
        by = by[rows]
    values = f(y)
    return RegressionSums(
        gram=block.gram(weights, by) if with_gram else np.zeros(0),
        cross=block.cross(weights[:, None] * values, by),
        squares=weights @ values**2,
    )
