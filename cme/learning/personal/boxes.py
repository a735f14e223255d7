"""Thresholds in the effect, as terms: the nodes of a tree that cuts only beyond chance."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from cme.features.screening import coarsened
from cme.features.terms import Covariate, Step, Term
from cme.learning.personal.contrast import PairRows

TREE = {"max_depth": 3, "min_samples_leaf": 20, "random_state": 0}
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
    least_gain = (LEAST_CHI2 + 2 * np.log(len(used))) * pair.design_effect / len(target)
    tree = DecisionTreeRegressor(**TREE, min_impurity_decrease=least_gain)
    nodes = tree.fit(coarsened(pair.x[:TREE_ROWS, used]), target / target.std()).tree_

    def below(node: int, sides: tuple[Step, ...]) -> Iterator[Term]:
        if nodes.children_left[node] < 0:
            return
        column = Covariate(int(used[nodes.feature[node]]))
        cut = float(nodes.threshold[node])
        for child, above in (nodes.children_left[node], False), (nodes.children_right[node], True):
            box = (*sides, Step(column, cut, is_above=above))
            if sides or above:  # the first cut's two sides say the same
                yield Term.of(*box)
            yield from below(child, box)

    return list(below(0, ()))
