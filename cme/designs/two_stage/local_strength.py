"""Contexts in which an instrument or a proxy says almost nothing, though it is strong overall.

An answer about everyone can then only assume that those rows are like the others.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from cme.compute.crossfit import without_each_fold
from cme.data.leaks import correlations
from cme.data.log import Log
from cme.data.units import Units
from cme.designs.two_stage.model import Partialled, TwoStageModel
from cme.designs.two_stage.strength import CLEAR_ERRORS, MIN_STRENGTH, f_statistic
from cme.features.screening import coarsened, telling_columns
from cme.findings import Finding
from cme.inference.scores import Scores

LEAST_SHARE = 0.05  # of the rows, in a leaf
WEAKER = 0.25  # of the mean product: the instrument then moves a row half as far as on average
FIT_ERROR = 0.05  # of the mean product: a blurred edge, or the context's fit, can leave this much
SEARCHED_ROWS = 20_000  # of the sample


class WeakRegion(NamedTuple):
    """A `share` of the rows in which the first stage is weak, and `where` they are, in words."""

    share: float
    where: str


def instrument_weak_in_places(model: TwoStageModel, first_stage: Partialled) -> list[Finding]:
    if (region := weak_region(model, first_stage)) is None:
        return []
    problem = (
        f"The instrument barely moves the treatment in {region.share:.0%} of the rows, above all "
        f"where {region.where}, so the effect there is a guess. Leave those rows out, or add an "
        "instrument that moves them."
    )
    return [Finding("weak_instrument", problem)]


def proxies_weak_in_places(model: TwoStageModel, first_stage: Partialled) -> list[Finding]:
    if (region := weak_region(model, first_stage)) is None:
        return []
    problem = (
        f"The treatment proxy says little about the outcome proxy in {region.share:.0%} of the "
        f"rows, above all where {region.where}, so the hidden cause may remain there. Leave those "
        "rows out, or add proxies that were measured for them."
    )
    return [Finding("weak_proxies", problem)]


def weak_region(model: TwoStageModel, first_stage: Partialled) -> WeakRegion | None:
    """The contexts whose first stage is weak, if there are any.

    The mean of the first stage's `products` in a region is the variance that the instrument
    explains there. A regression tree parts the contexts wherever that clearly differs. With m the
    mean in the whole log, a leaf is weak if its own mean is clearly below m and under
    `WEAKER` · m, and the F statistic of its excess over `FIT_ERROR` · m is under `MIN_STRENGTH`.
    """
    log = model.log
    if not log.encoder.labels:
        return None
    rows = log.sample[:SEARCHED_ROWS]
    x = log.encoder(log.sample_frame.iloc[:SEARCHED_ROWS])
    weights = log.weights[rows] / log.weights[rows].sum()
    groups = None if log.groups is None else log.groups[rows]
    units = Units.of_rows(len(rows), weights=weights, clusters=groups)
    products = Scores.of(first_stage.products[rows], units)
    mean = float(products.mean)

    # In these units, a split's fall in the squared error is its squared t statistic.
    target = (first_stage.products[rows] - mean) / (products.sampling_error or np.inf)
    tree = DecisionTreeRegressor(
        min_weight_fraction_leaf=LEAST_SHARE, min_impurity_decrease=CLEAR_ERRORS**2, random_state=0
    )
    inputs = _tree_inputs(x, weights * target, folds=model.folds.codes[rows])
    leaves = tree.fit(inputs, target, sample_weight=weights).apply(inputs)

    is_weak = np.zeros(len(rows), bool)
    for leaf in np.unique(leaves):
        local = products.within(leaves == leaf)
        if local.mean < min(WEAKER * mean, mean - CLEAR_ERRORS * local.sampling_error):
            is_weak[leaves == leaf] = f_statistic(local - FIT_ERROR * mean) < MIN_STRENGTH
    if not is_weak.any():
        return None
    return WeakRegion(share=float(weights @ is_weak), where=_described(log, x, is_weak))


def _tree_inputs(x: np.ndarray, target: np.ndarray, *, folds: np.ndarray) -> np.ndarray:
    """The columns of x (n, d) that tell most about a centred (n,) `target`, and a linear index.

    The index sums each column's own regression, fitted on the other folds. With it, one split can
    follow a slanted edge, or gather many small levels of a category.
    """
    centred = x - x.mean(axis=0)
    variances = np.where(np.ptp(x, axis=0) > 0, centred.var(axis=0), np.inf)
    in_fold = folds == np.arange(folds.max() + 1)[:, None]
    slopes = without_each_fold((in_fold * target) @ centred) / variances
    index = (centred @ slopes.T)[np.arange(len(x)), folds]
    return coarsened(np.column_stack([x[:, telling_columns(x, target[:, None])], index]))


def _described(log: Log, x: np.ndarray, is_weak: np.ndarray) -> str:
    """The weak rows in words, by the column of the encoded contexts x that tells them best."""
    by_bend = correlations((x - x.mean(axis=0)) ** 2, is_weak)
    by_line = correlations(x, is_weak)
    best = int(np.maximum(by_line, by_bend).argmax())
    label, column = log.encoder.labels[best], x[:, best]
    is_higher = column[is_weak].mean() > column.mean()
    if label != str(log.encoder.owners[best]) and len(np.unique(column)) == 2:  # a level or a gap
        return label if is_higher else f"it is not so that {label}"
    if by_bend[best] > 2 * by_line[best]:
        is_inner = column[is_weak].var() < column.var()
        return f"{label} is {'near' if is_inner else 'far from'} its mean"
    return f"{label} is {'high' if is_higher else 'low'}"
