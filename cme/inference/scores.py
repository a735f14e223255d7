"""One score a unit, whose mean is the estimate. Every error in the library comes from here."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.units import Pairing, Units, by_cluster
from cme.errors import Argument, InputError
from cme.inference.bias import Allowance

BEYOND_CHANCE = 3.0  # standard errors: a check takes a larger difference to be real
FEWEST_DEGREES = 8  # Satterthwaite's count is itself noisy, and below this widens far too much
ROUNDING = 1e-6  # of their spread: scores that differ by less are the same, as float32 sees them


def effective_size(weights: np.ndarray) -> float:
    """(Σw)² / Σw²: the number of equally weighted rows that would be as precise."""
    return float(weights.sum() ** 2 / (weights @ weights or 1.0))


class Variance(NamedTuple):
    """The variance of an estimate whose error is a sum of independent terms t, one a cluster.

    Attributes:
        total: Σt².
        concentration: Σt⁴ / (Σt²)². It is 1 / k if k terms make the variance in equal parts.
        n_terms: Their number.
        n_clusters: The number of clusters with any weight.
    """

    total: float
    concentration: float
    n_terms: int
    n_clusters: int


@dataclass(frozen=True, eq=False)
class Scores:
    """A score for each unit. Their plain mean is an estimate, and their spread gives its error.

    Scores take `+`, `-`, `*` and `/`, with numbers or with other scores. Two sets are paired by
    their units' ids, and a unit that only one has adds noise to that one alone. Products and ratios
    follow the delta method. `Estimate.of(scores)` gives an interval and a test.

    Attributes:
        values: (n,), or (n, m) for m estimates at once. The units' weights are already in them.
        units: Whose they are.
        most_degrees: A limit on the degrees of freedom, for a design in which few units count.

    Examples:
        >>> before = Scores.of([1.0, 2.0, 6.0], Units(["ann", "bo", "cy"]))
        >>> after = Scores.of([7.0, 2.0, 3.0], Units(["cy", "ann", "bo"]))
        >>> change = after - before
        >>> float(change.mean), change.sampling_error
        (1.0, 0.0)
    """

    values: np.ndarray
    units: Units
    allowance: Allowance = field(default_factory=Allowance)
    most_degrees: float = np.inf

    __array_ufunc__ = None  # so that NumPy's numbers leave arithmetic with scores to this class

    @classmethod
    def of(cls, values: ColumnLike, units: Units | None = None) -> Scores:
        """The scores of the weighted mean of (n,) or (n, m) values. Without `units`, each is known
        by its position, and all weigh alike."""
        values = _per_unit(values, "values", units)
        if units is None:
            return cls(values, Units.of_rows(len(values)))
        if units.weights is None:
            return cls(values, units)
        return cls.of_totals((values.T * units.weights).T, units)

    @classmethod
    def of_totals(cls, totals: np.ndarray, units: Units) -> Scores:
        """The scores of μ = Σ totals / Σ w, for the units' weights w. By the delta method, each is
        μ + (total − w μ) / mean(w)."""
        weights = units.weights
        if weights is None:
            return cls(totals, units)
        mean = totals.sum(axis=0) / weights.sum()
        return cls(mean + (totals - np.multiply.outer(weights, mean)) / weights.mean(), units)

    def __getitem__(self, column: int) -> Scores:
        """One of m estimates."""
        return replace(self, values=self.values[:, column])

    @cached_property
    def mean(self) -> np.ndarray:
        """The estimate: a number, or (m,)."""
        return self.values.mean(axis=0)

    @property
    def terms(self) -> np.ndarray:
        """Independent terms, one a cluster: termsᵀterms is the estimate's covariance."""
        return by_cluster(self.values - self.mean, self.units.clusters) / len(self.values)

    @cached_property
    def variance(self) -> Variance:
        """Of one estimate, from its `terms`."""
        if self.values.ndim > 1:
            raise ValueError("These are the scores of several estimates. Take one, as scores[0].")
        squares = self.terms**2
        total = float(squares.sum())
        shares = squares / (total or 1.0)
        units = self.units
        count = len(squares)
        if units.weights is not None:
            count = int(np.count_nonzero(by_cluster(units.weights, units.clusters)))
        elif units.clusters is not None:
            count = int(np.count_nonzero(np.bincount(units.clusters)))
        return Variance(total, float(shares @ shares), n_terms=len(squares), n_clusters=count)

    @cached_property
    def sampling_error(self) -> float:
        """The standard error of one estimate, robust to its clusters."""
        count = self.variance.n_clusters
        if count < 2:
            return np.inf
        event = self.allowance.for_one_more_event(self.units.clusters)
        return float(np.sqrt(self.variance.total * count / (count - 1) + event**2))

    @property
    def bias_allowance(self) -> float:
        """For the bias that is left when both the model and the weights are imperfect."""
        return self.allowance.for_bias(self.variance.total**0.5, n_units=len(self.units))

    @property
    def degrees_of_freedom(self) -> float:
        """Satterthwaite's: when a few terms make most of the variance, it is itself uncertain."""
        excess = self.variance.concentration - 1 / self.variance.n_terms
        found = max(2 / excess if excess > 0 else np.inf, FEWEST_DEGREES)
        return float(min(found, max(self.variance.n_clusters - 1, 1), self.most_degrees))

    def within(self, mask: np.ndarray) -> Scores:
        """The scores of the mean over some units, given as a mask or as a weight for each."""
        weights = np.ones(len(mask)) if self.units.weights is None else self.units.weights
        totals = (self.values - self.mean) * weights.mean() + np.multiply.outer(weights, self.mean)
        return Scores.of_totals((totals.T * mask).T, self.units.weighted(weights * mask))

    def plus_independent(self, other: Scores) -> Scores:
        """The sum of two estimates from separate samples: these units, and then the other's."""
        return self._plus(other, self.units.followed_by(other.units))

    def _plus(self, other: Scores, pairing: Pairing) -> Scores:
        """The sum of two estimates, on the joint list of units that a `pairing` gives."""
        first = self._placed(pairing.first, pairing.units)
        return first + other._placed(pairing.second, pairing.units)

    def _placed(self, places: np.ndarray, units: Units) -> Scores:
        """The same estimate and error on a longer list of `units`, with these at `places`."""
        values = np.zeros((len(units), *self.values.shape[1:]))
        values[places] = (self.values - self.mean) * len(units) / len(places)
        allowance = self.allowance.placed(places, len(units))
        return replace(self, values=values + self.mean, units=units, allowance=allowance)

    def __add__(self, other: Scores | float | np.ndarray) -> Scores:
        if not isinstance(other, Scores):
            return replace(self, values=self.values + other)
        if not self.units.matches(other.units):
            return self._plus(other, self.units.paired(other.units))
        left = self.values
        right = other.values
        if left.ndim != right.ndim:  # one estimate goes with each of several
            left = left.reshape(len(left), -1)
            right = right.reshape(len(right), -1)
        most_degrees = min(self.most_degrees, other.most_degrees)
        return Scores(left + right, self.units, self.allowance + other.allowance, most_degrees)

    def __mul__(self, other: Scores | float | np.ndarray) -> Scores:
        if isinstance(other, Scores):
            return self * other.mean + other * self.mean - self.mean * other.mean
        if np.ndim(other):
            return Scores(self.values.reshape(len(self.values), -1) * other, self.units)
        return replace(self, values=self.values * other, allowance=self.allowance * float(other))

    def __sub__(self, other: Scores | float | np.ndarray) -> Scores:
        difference = self + other * -1
        if not isinstance(other, Scores):
            return difference
        if np.mean(difference.values**2) < ROUNDING**2 * np.mean((self.values - self.mean) ** 2):
            # They differ by rounding alone. Adding 0 turns −0 into 0.
            allowance = self.allowance.unseen_from(other.allowance, tolerance=ROUNDING)
            return Scores(0 * difference.values + 0, difference.units, allowance)
        return difference

    def __truediv__(self, other: Scores | float | np.ndarray) -> Scores:
        if not isinstance(other, Scores):
            return self * (1 / other)
        ratio = self.mean / other.mean
        return (self - other * ratio) / other.mean + ratio

    def __neg__(self) -> Scores:
        return self * -1

    def __rsub__(self, other: float | np.ndarray) -> Scores:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def doubly_robust(
    units: Units, direct: ColumnLike | Scores, weights: ColumnLike, residuals: ColumnLike
) -> Scores:
    """The scores of a mean outcome under some target:

        score = the model's prediction under the target + weight × (outcome − its prediction)

    Their mean is unbiased if either the model or the weights are right. Both should be fitted
    without the unit that they are used on.

    Args:
        units: The n logged units.
        direct: (n,) or (n, m) predictions under the target. To average them over some of the units
            or over another population, give their `Scores` there.
        weights: (n,), such as the target's probability of the logged action over its propensity.
        residuals: Shaped like the predictions: each outcome less its prediction as logged.

    Examples:
        >>> y, treated, predicted = np.array([[3, 1, 5, 2], [1, 0, 1, 0], [2, 3, 4, 4]])
        >>> scores = doubly_robust(Units(range(4)), predicted, treated / 0.5, y - predicted)
        >>> float(scores.mean)
        4.25
    """
    if not isinstance(units, Units):
        raise InputError(Argument("units"), " must be a cme.Units, such as Units(table.index).")
    if not isinstance(direct, Scores):
        direct = Scores.of(_per_unit(direct, "direct", units), units)
    weights = _per_unit(weights, "weights", units)
    residuals = _per_unit(residuals, "residuals", units)
    correction = Scores.of((residuals.T * weights).T, units)
    if direct.units.table == units.table:
        return direct + correction
    return correction.plus_independent(direct)


def _per_unit(values: ColumnLike, argument: str, units: Units | None) -> np.ndarray:
    """A user's numbers, checked. Those of a log's own rows are the library's, and may be lazy."""
    if units is not None and units.table is not None:
        return values
    array = columns.numbers(values, argument)
    if array.ndim not in (1, 2) or (units is not None and len(array) != len(units)):
        wanted = "one row for each unit" if units is None else f"{len(units):,} rows, one a unit"
        raise InputError(Argument(argument), f" must have {wanted}, not shape {array.shape}.")
    return array
