"""What scores are indexed by: rows, people, episodes or regions."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import ColumnLike
from cme.errors import Argument, InputError

UNRELATED = (
    "These two come from different rows, so they cannot be paired. Fit both to the same table, "
    "with the same groups. For another population, use compare(policy, baseline, X=...). For "
    "independent logs, the error of a difference is the root sum of squares of the two stderr."
)


def by_cluster(values: np.ndarray, clusters: np.ndarray | None, count: int = 0) -> np.ndarray:
    """Sums of the rows of (n,) or (n, m) values within each of at least `count` clusters."""
    if clusters is None:
        return values
    if values.ndim == 1:
        return np.bincount(clusters, values, count)
    return np.apply_along_axis(lambda column: np.bincount(clusters, column, count), 0, values)


def means_within(
    codes: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """For each row of (n,) or (n, m) values, the weighted mean of the rows with its code. It is 0
    where those have no weight."""
    totals = np.bincount(codes, weights)
    sums = by_cluster(values if weights is None else (values.T * weights).T, codes)
    return (sums.T / np.where(totals > 0, totals, 1)).T[codes]


def design_effect(terms: np.ndarray, clusters: np.ndarray | None) -> float:
    """Kish's design effect: how far the clusters raise the variance of a sum of centred (n,) or
    (n, m) terms, over that for independent rows. It is at least 1."""
    return max(float(np.sum(by_cluster(terms, clusters) ** 2) / (np.sum(terms**2) or 1.0)), 1.0)


class Units:
    """The units that scores belong to. Two sets of scores are paired by their units' ids.

    Args:
        ids: A different label for each of the n units.
        weights: (n,): how much of the population each unit stands for, on any scale.
        clusters: (n,) labels. Units with the same one are not independent.

    Examples:
        >>> len(Units(["ann", "bo", "cy"], clusters=["north", "north", "south"]))
        3
    """

    ids: pd.Index
    weights: np.ndarray | None
    clusters: np.ndarray | None
    cluster_names: np.ndarray | None
    table: Hashable

    def __init__(
        self, ids: ColumnLike, weights: ColumnLike = None, clusters: ColumnLike = None
    ) -> None:
        self.ids = pd.Index(columns.to_pandas(ids))
        self.table = None
        if self.ids.has_duplicates:
            repeated = self.ids[self.ids.duplicated()].tolist()[0]
            problem = f" holds {repeated!r} twice. Give each unit one score, or pass "
            raise InputError(Argument("ids"), problem, Argument("clusters"), ".")
        columns.check_aligned(len(self.ids), weights=weights, clusters=clusters)
        self.weights = None if weights is None else columns.sample_weights(weights, len(self.ids))
        self.clusters, self.cluster_names = (
            (None, None) if clusters is None else columns.labels(clusters, "clusters")
        )

    @classmethod
    def of_rows(
        cls,
        n_rows: int,
        *,
        table: Hashable = None,
        weights: np.ndarray | None = None,
        clusters: np.ndarray | None = None,
    ) -> Units:
        """Rows, known by their positions in the `table`, which is a digest of its content. The
        `weights` are already checked, and the `clusters` are numbered from 0."""
        units = cls(pd.RangeIndex(n_rows))
        units.table, units.weights, units.clusters = table, weights, clusters
        return units

    def __len__(self) -> int:
        return len(self.ids)

    def weighted(self, weights: np.ndarray | None) -> Units:
        """The same units with other weights."""
        units = object.__new__(Units)
        vars(units).update(vars(self), weights=weights)
        return units

    @property
    def _cluster_labels(self) -> np.ndarray | None:
        """Each unit's cluster, as the user named it."""
        return self.clusters if self.cluster_names is None else self.cluster_names[self.clusters]

    def matches(self, other: Units) -> bool:
        """Whether both list the same units in the same order and the same clusters."""
        if self.table != other.table or not self.ids.equals(other.ids):
            return False
        if self.clusters is None or other.clusters is None or self.clusters is other.clusters:
            return self.clusters is other.clusters
        return not np.any(self.clusters != other.clusters)

    def paired(self, other: Units) -> Pairing:
        """The units of both, matched by their ids."""
        if self.table is not None or other.table is not None:
            raise ValueError(UNRELATED)
        ids = self.ids.append(other.ids.difference(self.ids, sort=False))
        first = np.arange(len(self))
        second = ids.get_indexer(other.ids)
        if self.clusters is None and other.clusters is None:
            return Pairing(Units(ids), first, second)
        if self.clusters is None or other.clusters is None:
            raise ValueError("Only one of the two has clusters. Give both the same.")
        labels = np.empty(len(ids), object)
        labels[first] = own = self._cluster_labels
        labels[second] = other._cluster_labels
        if np.any(labels[first] != own):
            raise ValueError("The two put a unit in different clusters. Give both the same.")
        return Pairing(Units(ids, clusters=labels), first, second)

    def followed_by(self, other: Units) -> Pairing:
        """These units and then those of a separate sample."""
        own, others = (
            np.arange(len(u)) if u.clusters is None else u.clusters for u in (self, other)
        )
        size = len(self) + len(other)
        clusters = np.append(own, own.max() + 1 + others)
        both = Units.of_rows(size, table=(self.table, other.table), clusters=clusters)
        return Pairing(both, first=np.arange(len(self)), second=np.arange(len(self), size))


@dataclass(frozen=True, eq=False)
class Pairing:
    """The `units` of two sets together, and the places there of the `first` and `second` sets'."""

    units: Units
    first: np.ndarray
    second: np.ndarray
