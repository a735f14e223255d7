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

CURVED, MOST_DIRECTIONS = 4, 12  # a factor of so many bumps is a curve; the strongest are named


@dataclass(frozen=True, eq=False)
class FoundTerms:
    """The `terms` and the `level_terms` that either the outcome or the action showed, and the
    `clustered` columns, which differ between those levels.

    `outcome` with its `link`, and `action`, are the search's own fits, without the level effects.
    `importances` holds the variance that each term adds to the outcome's fit. On the search's
    rows, `unshared` is what that fit leaves once its terms that differ by discrete action are out.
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
        width, curves = z.shape[1], Counter[Variable]()
        shares = np.zeros(width)
        for term, size in self.importances.items():
            own = term.within(width)
            shares[list(own.columns)] += size / max(len(own.columns), 1)
            is_curve = (f for f in own.factors if isinstance(f, Bumps) and f.width >= CURVED)
            curves.update({factor.variable: size for factor in is_curve})
        directions = np.zeros((width, min(len(curves), MOST_DIRECTIONS)))
        for slopes, (variable, _) in zip(directions.T, curves.most_common(), strict=False):
            own_slopes = variable.slopes if isinstance(variable, Direction) else 1.0
            np.add.at(slopes, list(variable.columns), own_slopes)
        spreads = (z @ directions).std(axis=0)
        return Geometry.of(shares, z, n_context, directions[:, spreads > 0] / spreads[spreads > 0])
