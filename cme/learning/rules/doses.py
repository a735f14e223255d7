"""A learned rule for doses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm

from cme.actions import Continuous
from cme.data.columns import ColumnLike
from cme.errors import InputError
from cme.learning.rules.barred import Region, barred_table
from cme.learning.rules.base import Cases, Rule
from cme.learning.rules.basis import Basis
from cme.storage import storable

storable("doses")(Continuous)


@storable("barred doses")
@dataclass(frozen=True, eq=False)
class BarredDoses:
    """In a `region`, the log has no standardised dose strictly between `low` and `high`, along one
    `dimension`. Either end may be infinite."""

    region: Region
    dimension: int
    low: float
    high: float


def regions_of(barred: Sequence[BarredDoses], x: np.ndarray) -> np.ndarray:
    """(n, H): which of the contexts x (n, d) lie in the region of each of the H `barred`."""
    return barred_table(dict(enumerate(each.region for each in barred)), x, len(barred))


def nearest_allowed(
    doses: np.ndarray, barred: Sequence[BarredDoses], inside: np.ndarray
) -> np.ndarray:
    """The (n, p) standardised doses, for rows that are `inside` (n, H) the regions of the `barred`.

    A barred dose moves to the nearest end of a range that is not barred itself. If all are, it
    moves to the one that lies least deep.
    """
    doses = doses.copy()
    for j in {each.dimension for each in barred}:
        own = [h for h, each in enumerate(barred) if each.dimension == j]
        ends = np.array([[barred[h].low, barred[h].high] for h in own])
        choices = np.column_stack([doses[:, j], np.tile(ends[np.isfinite(ends)], (len(doses), 1))])
        depths = np.zeros(choices.shape)
        for rows, (low, high) in zip(inside.T[own], ends, strict=True):
            depth = np.minimum(choices[rows] - low, high - choices[rows])
            depths[rows] = np.maximum(depths[rows], depth)
        distances = np.abs(choices - doses[:, [j]])
        distances[depths > depths.min(axis=1, keepdims=True)] = np.inf
        doses[:, j] = choices[np.arange(len(doses)), distances.argmin(axis=1)]
    return doses


@storable("dose rule")
@dataclass(frozen=True, eq=False)
class DoseRule(Rule):
    """Standardised dose ~ N(basis(x) @ parameters, scale²). `predict` gives the mean, as a dose.

    A mean that is `barred` moves to the nearest dose that is not. In the `doubtful` region, if
    there is one, the log still has almost no example of the rule's dose.
    """

    space: Continuous
    basis: Basis
    parameters: np.ndarray
    scale: np.ndarray
    barred: tuple[BarredDoses, ...] = ()
    doubtful: Region | None = None

    def means(self, x: np.ndarray) -> np.ndarray:
        """(n, p): the standardised dose for each of the contexts x (n, d)."""
        vectors = self.basis.times(x, self.parameters)
        return nearest_allowed(vectors, self.barred, regions_of(self.barred, x))

    def predict(self, cases: Cases) -> np.ndarray:
        doses = self.space.decode(self.means(cases.x))
        return doses[:, 0] if doses.shape[1] == 1 else doses

    def predict_proba(self, cases: Cases, action: ColumnLike) -> np.ndarray:
        """The density of each row's given dose, (n,)."""
        if action is None:
            problem = "A dose has a density, not a probability: pass action=, a dose a row."
            raise InputError(problem, argument="action")
        vectors = self.space.encode(np.asarray(self.space.in_order(action))[:, None])[:, 0]
        density = norm.pdf(vectors, self.means(cases.x), self.scale)
        return np.prod(density, axis=1) * self.space.jacobian(vectors)

    def unsupported(self, cases: Cases) -> np.ndarray:
        return self.doubtful.contains(cases.x) if self.doubtful else super().unsupported(cases)

    def __str__(self) -> str:
        return "A dose for each row, as a function of its columns."
