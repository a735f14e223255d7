"""The sums behind the kernel model's ridge fits, by fold and cell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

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
            sizes = n_cells, log.n_rows, design.featurizer.features.width
            floors = sketch.OF_MODEL.floors(weights[rows], by.codes[rows] % n_cells, *sizes)
        return cls(design, by, weights, log.uniforms, floors)

    def sums(self, f: Functions, y: np.ndarray, with_gram: bool = False) -> RegressionSums:
        step = partial(_sums, f, self.floors, with_gram)
        query = self.design.sum(step, y=y, weights=self.weights, by=self.by, uniforms=self.uniforms)
        query.grams = with_gram * prod(self.by.shape)
        together("Fitting the kernel model", query)
        gram, *rest = query.value
        return RegressionSums(self.design.featurizer.mixed_gram(gram) if with_gram else gram, *rest)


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
