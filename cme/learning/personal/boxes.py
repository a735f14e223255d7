"""Thresholds in the effect, as terms: the nodes of a tree that cuts only beyond chance."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cme.features.screening import coarsened
from cme.features.terms import Covariate, Step, Term
from cme.learning.personal.contrast import PairRows
from cme.learning.rules.forest import RegressionTree

DEPTH, SMALLEST_LEAF = 3, 20
LEAST_CHI2 = 7.0  # a cut's z² must pass this, plus 2 log(columns) for the search among them
TRIMMED = 0.002  # of the rows at each end, so that one huge outcome buys no cut
TREE_ROWS = 20_000


def find_boxes(pair: PairRows, used: np.ndarray) -> list[Term]:
    """The boxes of a shallow tree on the columns `used`, as terms.

    The tree is fitted to weight × (pseudo-outcome − its mean). That has mean 0 everywhere if the
    effect is the same for all.
    """
    target = (pair.weights * pair.centred(pair.pseudo_outcome))[:TREE_ROWS]
    target = np.clip(target, *np.quantile(target, [TRIMMED, 1 - TRIMMED]))
    if not np.ptp(target):
        return []
    least_chi2 = (LEAST_CHI2 + 2 * np.log(len(used))) * pair.design_effect
    tree = RegressionTree.fit(
        x=coarsened(pair.x[:TREE_ROWS, used]),  # fewer cuts fit less noise
        y=target / target.std(),
        depth=DEPTH,
        leaf=SMALLEST_LEAF,
        seed=0,
        min_impurity_decrease=least_chi2 / len(target),
    )

    def below(node: int, sides: tuple[Step, ...]) -> Iterator[Term]:
        if node in tree.children[node]:  # a leaf
            return
        column, cut = Covariate(int(used[tree.columns[node]])), float(tree.thresholds[node])
        for child, above in zip(tree.children[node], (False, True), strict=True):
            box = (*sides, Step(column, cut, is_above=above))
            if sides or above:  # the first cut's two sides say the same
                yield Term.of(*box)
            yield from below(child, box)

    return list(below(0, ()))
