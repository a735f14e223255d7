"""What the search hands on."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from cme.features.adaptive import Geometry
from cme.features.levels import LevelTerm
from cme.features.link import Link
from cme.features.search.fit import TermSum
from cme.features.terms import Bumps, Direction, Term, Variable

CURVED = 4  # a factor of so many bumps is a curve
MOST_DIRECTIONS = 12  # the strongest curves, whose directions are handed on


@dataclass(frozen=True, eq=False)
class FoundTerms:
    """The result of the search.

    Attributes:
        terms: The terms that either the outcome or the action showed; likewise the `level_terms`.
        clustered: The columns whose means differ between those levels.
        outcome: The search's own fit to the outcome, before its `link` and without level effects.
        action: Its fits to the action's columns, if there are level terms.
        importances: The variance that each term adds to the outcome's fit.
        unshared: On the search's rows, the outcome's residuals plus the terms that differ by
            discrete action.
    """

    terms: list[Term]
    level_terms: list[LevelTerm]
    clustered: list[Variable]
    outcome: TermSum
    link: Link
    action: TermSum
    importances: dict[Term, float]
    unshared: np.ndarray

    def geometry(self, z: np.ndarray, n_context: int) -> Geometry:
        """Each column's share in the outcome's fit, and the directions of its strongest curves.
        `z` holds some rows of the encoded context and the action's vector."""
        width = z.shape[1]
        curves = Counter[Variable]()
        shares = np.zeros(width)
        for term, size in self.importances.items():
            kept = term.within(width)
            shares[list(kept.columns)] += size / max(len(kept.columns), 1)
            curved = (f for f in kept.factors if isinstance(f, Bumps) and f.width >= CURVED)
            curves.update({factor.variable: size for factor in curved})
        directions = np.zeros((width, min(len(curves), MOST_DIRECTIONS)))
        for slopes, (variable, _) in zip(directions.T, curves.most_common(), strict=False):
            own_slopes = variable.slopes if isinstance(variable, Direction) else 1.0
            np.add.at(slopes, list(variable.columns), own_slopes)
        stds = (z @ directions).std(axis=0)
        return Geometry.of(shares, z, n_context, directions[:, stds > 0] / stds[stds > 0])
