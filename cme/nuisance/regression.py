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
    """ΦᵀWΦ, if it was asked for; ΦᵀW f(y); and the weighted sums of the squares of f(y)."""

    gram: np.ndarray
    cross: np.ndarray
    squares: np.ndarray


@dataclass(frozen=True, eq=False)
class Regression:
    """`by` is folds × cells. On a long log the sums are those of a sketch with these `floors`."""

    design: Design
    by: Split
    weights: np.ndarray
    uniforms: np.ndarray
    floors: np.ndarray

    @classmethod
    def of(cls, log: Log, design: Design, by: Split, weights: np.ndarray) -> Regression:
        n_cells, rows, floors = by.shape[1], log.sample, np.zeros(by.shape[1])
        if log.n_rows > sketch.FEWEST_ROWS:
            cells, width = (
                Split(by.codes[rows] % n_cells, (n_cells,)),
                design.featurizer.features.width,
            )
            floors = sketch.OF_MODEL.floors(weights[rows], cells, n_rows=log.n_rows, width=width)
        return cls(design, by, weights, log.uniforms, floors)

    def sums(self, f: Functions, y: np.ndarray, with_gram: bool = False) -> RegressionSums:
        step = partial(_sums, f, self.floors, with_gram)
        query = self.design.sum(step, y=y, weights=self.weights, by=self.by, uniforms=self.uniforms)
        query.grams = with_gram * prod(self.by.shape)
        together("Fitting the kernel model", query)
        gram, *rest = query.value
        return RegressionSums(self.design.featurizer.mixed_gram(gram) if with_gram else gram, *rest)


def held_out_fit(
    design: Design, y: np.ndarray, *, weights: np.ndarray, folds: Split, blocks: np.ndarray
) -> np.ndarray:
    """Each row's prediction of y, (n,) or (n, m), by the ridge fit to the other folds' rows. Each
    of the features' `blocks` gets the penalty of least held-out error."""
    columns = y.reshape(len(y), -1)
    centre = weights @ columns / weights.sum()
    columns, by = columns - centre, Split(folds.codes, (*folds.shape, 1))
    gram, cross = design.gram(weights, by), design.cross(weights[:, None] * columns, by)
    together("Fitting a regression", gram, cross)
    sums, square = CrossFit(gram.value, blocks), float(np.sum(weights @ columns**2))
    penalties = sums.tune(cross.value, square=square, n_rows=int(np.count_nonzero(weights)))
    fitted = design.apply(sums.coefficients(cross.value, penalties), by).value.joined()
    return (centre + fitted).reshape(y.shape)


def _sums(
    f: Functions,
    floors: np.ndarray,
    with_gram: bool,
    block: Block,
    y: np.ndarray,
    weights: np.ndarray,
    by: Split,
    uniforms: np.ndarray,
) -> RegressionSums:
    if floors.any():
        weights = sketch.OF_MODEL(weights, floors[by.codes % len(floors)], uniforms)
        rows = np.flatnonzero(np.append(1, weights[1:]))  # never empty
        block, y, weights, by = block.part(rows), y[rows], weights[rows], by[rows]
    values, gram = f(y), block.gram(weights, by) if with_gram else np.zeros(0)
    return RegressionSums(gram, block.cross(weights[:, None] * values, by), weights @ values**2)
