"""Holes of any shape in two or three columns, such as a disc on a map."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from cme.compute.blocks import row_slices
from cme.nuisance.holes.evidence import (
    LEAST_SURPRISE,
    NEAR,
    TRAINING_ROWS,
    row_surprise,
)
from cme.nuisance.holes.half_space import skewed_columns, straightened

PAIR_ERRORS = 3.0  # standard errors by which a pair's cells must differ, for it to be searched
CHOICE_COST = 3.0  # in nats, for picking the columns: a steep, smooth logger passes without it
MOST_CENTRES = 1_500  # a hole of 2% holds over 30 of them
MOST_BALLS = 60  # a hole keeps so many of the largest, and as many at random: they overlap


@dataclass(frozen=True)
class Balls:
    """The contexts that lie within one of the `radii` of its centre, in some `columns` of x.

    Each ball is centred on a logged row, and reaches to the nearest row with the action. The
    columns that have `quantiles` are first replaced by their normal scores.
    """

    columns: list[int]
    quantiles: dict[int, np.ndarray]
    centres: np.ndarray
    radii: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, taken: np.ndarray, *, pair_errors: np.ndarray, clustering: float
    ) -> Balls | None:
        """The largest hole of the standardised x (n, d), if any. The columns with the largest
        (d, d) `pair_errors` are searched."""
        spans = _likely_columns(pair_errors)
        found = (cls._in_columns(x, taken, columns, clustering) for columns in spans)
        return max(filter(None, found), key=lambda each: each.contains(x).sum(), default=None)

    @classmethod
    def _in_columns(
        cls, x: np.ndarray, taken: np.ndarray, columns: list[int], clustering: float
    ) -> Balls | None:
        """The balls that hold more rows than chance would leave without the action, if one of them
        has a sharp edge.

        A ball holds N rows, and M more lie nearer than the next k with the action. If the action
        were as rare inside as there, an N so large would have the chance (1 + N / M)⁻ᵏ.
        """
        quantiles = skewed_columns(x[:, columns])
        z = straightened(x[:, columns], quantiles)
        with_action = KDTree(z[taken])
        count_within = partial(KDTree(z).query_ball_point, return_length=True)
        least_surprise = LEAST_SURPRISE + np.log(len(x))

        centres = z[~taken][:MOST_CENTRES]
        radii = 0.999 * with_action.query(centres)[0]  # just short of that row
        sizes = count_within(centres, radii) * (radii > 0)
        empty = np.flatnonzero(sizes * row_surprise(taken.mean(), clustering) > least_surprise)
        largest = empty[np.argsort(-sizes[empty], kind="stable")[:MOST_BALLS]]
        k = int(NEAR * clustering)
        if not len(empty) or k >= with_action.n:
            return None

        further = 1.001 * with_action.query(centres[largest], [k])[0][:, 0]  # past any ties
        n_with_action = with_action.query_ball_point(centres[largest], further, return_length=True)
        around = (count_within(centres[largest], further) - sizes[largest]) * k / n_with_action
        if NEAR * np.log1p(np.max(sizes[largest] / around)) < least_surprise + CHOICE_COST:
            return None
        kept = np.union1d(largest, empty[:MOST_BALLS])
        return cls(columns, quantiles, centres=centres[kept], radii=radii[kept])

    def contains(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the contexts x (n, d) lie in it."""
        z = straightened(x[:, self.columns], self.quantiles)
        inside = np.zeros(len(z), bool)
        for rows in row_slices(len(z), TRAINING_ROWS):
            inside[rows] = np.any(cdist(z[rows], self.centres) <= self.radii, axis=1)
        return inside


def _likely_columns(pair_errors: np.ndarray) -> list[list[int]]:
    """Up to two pairs of columns whose errors are beyond chance. Each is given alone, and with the
    best third column."""
    errors, d = pair_errors.copy(), len(pair_errors)
    spans = []
    for _ in range(min(2, d // 2)):
        if not errors.max() > PAIR_ERRORS:
            break
        pair = list(divmod(int(errors.argmax()), d))
        with_both = errors[pair].sum(axis=0)
        spans.append(pair)
        if np.isfinite(with_both.max()):
            spans.append([*pair, int(with_both.argmax())])
        errors[pair] = errors[:, pair] = -np.inf
    return spans
