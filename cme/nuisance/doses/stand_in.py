"""A rule that imitates an array of doses, so that it can be applied to the logged rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cme.features.levels import Categories
from cme.features.search.rounds import find_terms
from cme.features.terms import Values
from cme.nuisance.terms import ROWS_A_FEATURE


class StandInRule(NamedTuple):
    """`doses` takes (n, d) encoded contexts to (n, 1) encoded doses. `miss` is its mean absolute
    error on held-out rows, which is what blurs a corner.

    It only says where in the log to look for a corner or a jump. The user's doses are evaluated.
    """

    doses: Callable[[np.ndarray], np.ndarray]
    miss: float

    @classmethod
    def fit(cls, x: np.ndarray, doses: np.ndarray) -> StandInRule:
        """By the learned kernel's search, with the (n,) `doses` as its outcome. The rows are in
        random order, and the first quarter is held out."""
        held_x, x = np.split(x, [len(x) // 4])
        held_doses, doses = np.split(doses, [len(held_x)])
        centre, scale = doses.mean(), doses.std() or 1.0
        found = find_terms(
            x,
            action=x[:, :0],
            y=(doses - centre) / scale,
            other_outcomes=x[:, :0],
            categories=Categories(declared=[], possible=[], indicators=[], keys=[]),
            groups=None,
            most_features=len(x) // ROWS_A_FEATURE,
        )
        terms, link = found.outcome, found.link

        def rule(x: np.ndarray) -> np.ndarray:
            return np.asarray(centre + scale * link(terms(Values(x))).T)

        return cls(rule, miss=float(np.abs(held_doses - rule(held_x)[:, 0]).mean()))
