"""Does the treatment change the outcome's distribution for anyone?

If it does not, the arm and the outcome are independent given the context. Then

    Σ w(t, x) · (f(y) − E[f(y) | x]) · φ(x)

has a mean of 0 for every f and φ, where w is the arm less its chance. Its bias is the product of
the errors of w and of the regression. The f are waves of the residual's rank, which follow its
level, spread, skew and tails; for an outcome of a few values, they are waves of its own rank. The
φ are 1, waves of each column, and products of two columns.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np
import pandas as pd

from cme.compute.blocks import InMemory, one_blas_thread
from cme.compute.design import Design
from cme.compute.products import Featurizer, Split
from cme.data.units import by_cluster
from cme.errors import Argument, InputError
from cme.inference.bootstrap import draw_errors
from cme.learning.personal.contrast import PairRows
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.regression import held_out_fit
from cme.results.diagnostics import Diagnostics
from cme.results.heterogeneity import AnyoneTest
from cme.results.two_sample import combined_pvalue

OUTCOME_WAVES, COLUMN_WAVES = 4, 3
PAIRED_COLUMNS = 12
MOST_ROWS = 50_000


def _waves(values: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
    """(n, up to count): cosines of the weighted rank. A column of k values has k − 1."""
    codes = np.unique_inverse(values).inverse_indices
    shares = np.bincount(codes, weights) / weights.sum()
    ranks = (shares.cumsum() - shares / 2)[codes]
    waves = np.cos(np.pi * np.outer(ranks, np.arange(1, min(count + 1, len(shares)))))
    return waves - np.average(waves, axis=0, weights=weights)


@one_blas_thread()
def changes_anyone(nuisances: Nuisances, pair: PairRows, checks: Diagnostics) -> AnyoneTest:
    owners, pair = nuisances.log.encoder.owners, pair[np.arange(len(pair.rows)) < MOST_ROWS]
    used = np.sort(pair.leading_features()) if owners else np.zeros(0, int)
    if not len(used):
        raise InputError(Argument("X"), " has no column that varies. Use test().")

    # The outcome less its mean over both arms, as waves, less what the context says of those.
    counts = np.asarray(nuisances.log.weights[pair.rows])
    y = np.asarray(nuisances.outcome.y[pair.rows])
    # With few values, a residual's rank would mostly order the commonest one by its context.
    has_few_values = len(np.unique(y)) <= OUTCOME_WAVES + 1
    waves = _waves(y if has_few_values else pair.u * pair.pseudo_outcome, OUTCOME_WAVES, counts)
    features, weights = nuisances.outcome.predictor.features, pair.weights / pair.u
    design = Design(
        InMemory(pair.x), Featurizer(features), vectors=np.empty((len(pair.x), 0)), keep=False
    )
    folds, ones = Split.of(pair.fold), np.ones(len(waves))
    waves -= held_out_fit(design, waves, weights=counts, folds=folds, blocks=features.blocks)
    products = weights[:, None] * waves

    def statistic(shapes: np.ndarray) -> np.ndarray:
        """The χ² of these (n, k) functions φ less its degrees of freedom, and then its draws."""
        terms = (products[:, :, None] * shapes[:, None, :]).reshape(len(shapes), -1)
        terms = by_cluster(terms, pair.groups)
        total = terms.sum(axis=0)
        draws = np.vstack([total, draw_errors(terms, nuisances.settings.seed)])
        squares = draws**2 / np.maximum(np.sum(terms**2, axis=0), np.finfo(float).tiny)
        return (squares.sum(axis=1) - len(total)) / max(len(total), 1) ** 0.5

    columns = {j: _waves(pair.x[:, j], COLUMN_WAVES, counts) for j in used}
    by_column = np.column_stack([statistic(shapes) for shapes in columns.values()])
    paired = [shapes[:, :1] for shapes in columns.values()][:PAIRED_COLUMNS]
    families = [statistic(ones[:, None]), by_column.max(axis=1), by_column.sum(axis=1)]
    if len(paired) > 1:
        families.append(np.max([statistic(a * b) for a, b in combinations(paired, 2)], axis=0))
    pvalue, _ = combined_pvalue(np.column_stack(families))

    adjusted = np.mean(by_column.max(axis=1)[:, None] >= by_column[0], axis=0)
    least = dict.fromkeys(owners, 1.0)
    for j, own in zip(columns, adjusted, strict=False):
        least[owners[j]] = min(least[owners[j]], float(own))
    names = pd.Index(list(least), name="column", tupleize_cols=False)
    return AnyoneTest(pvalue, pd.Series(least.values(), names).sort_values(kind="stable"), checks)
