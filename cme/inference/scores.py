"""One score a row, whose mean is the estimate. Every error in the library comes from here."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from functools import cached_property
from math import hypot
from typing import NamedTuple

import numpy as np

CORRECTION_SHARE = 0.15
"""The weights are estimates too, so the correction that they make to the outcome model is taken to
be uncertain by this share of itself."""
ADJUSTMENT_SHARE = 0.3
"""The most of the whole move from the plain average that faint confounders are taken to add."""
FEWEST_DEGREES = 8  # Satterthwaite's count is itself noisy, and below this widens far too much
ROUNDING = 1e-6  # of their spread: scores that differ by less are the same, as float32 sees them


def by_group(values: np.ndarray, groups: np.ndarray | None, count: int = 0) -> np.ndarray:
    """Sums of the rows of (n,) or (n, m) values within each of at least `count` groups."""
    if groups is None:
        return values
    if values.ndim == 1:
        return np.bincount(groups, values, count)
    return np.apply_along_axis(lambda column: np.bincount(groups, column, count), 0, values)


def effective_size(weights: np.ndarray) -> float:
    """The number of equally weighted rows that would be as precise."""
    return float(weights.sum() ** 2 / (weights @ weights or 1.0))


@dataclass(frozen=True)
class Doubts:
    """Signs of the bias that is left in an estimate. Each is in its units, and has a sign, so that
    what two estimates share cancels in their difference.

    Attributes:
        correction: The part of the mean of weight × residual that is in doubt.
        leftover: The bias from the pattern that held-out residuals still show.
        boosting: How far the estimate moved when boosting was added to the kernel. It is taken to
            have found half of what the kernel missed.
        adjustment: The estimate less the plain average of the matching rows.
        extrapolation: The part of that move which rests on how a slate's items are pooled.
        kink: The bias that a corner in a dose response would leave.
    """

    correction: float = 0.0
    leftover: float = 0.0
    boosting: float = 0.0
    adjustment: float = 0.0
    extrapolation: float = 0.0
    kink: float = 0.0

    def __mul__(self, factor: float) -> Doubts:
        return Doubts(*(factor * each for each in astuple(self)))

    def __add__(self, other: Doubts) -> Doubts:
        return Doubts(*np.add(astuple(self), astuple(other)).tolist())

    @property
    def missed(self) -> float:
        """The measured bias from patterns that the kernel has missed."""
        return hypot(self.leftover, self.boosting)

    def allowance(self, faint: float) -> float:
        """Their root sum of squares. `faint` is the most that confounders too faint to be found can
        add, and bounds the adjustment's part alone."""
        unseen = min(ADJUSTMENT_SHARE * abs(self.adjustment), faint)
        return hypot(unseen, self.correction, self.missed, self.extrapolation, self.kink)


@dataclass(frozen=True, eq=False)
class Correction:
    """The term weight × residual, as far as the allowances in an error need it.

    `weights` are summed by group, and times `event` give what one more large residual in each group
    would add to the estimate. `noise` is the term's own standard error. Confounders too faint for
    the search to find can add a bias of `faintness` times that.
    """

    weights: np.ndarray
    event: float
    noise: float
    faintness: float = 0.0
    doubts: Doubts = Doubts()

    @classmethod
    def of(
        cls, weights: np.ndarray, residuals: np.ndarray, groups: np.ndarray | None
    ) -> Correction:
        n, means, products = len(weights), residuals, weights * residuals
        if groups is not None:
            means = by_group(residuals, groups) / np.maximum(np.bincount(groups), 1)
        large = np.linalg.norm(means * (means / (np.linalg.norm(means) or 1.0)))
        return cls(
            weights=by_group(weights, groups),
            event=float(large / n),
            noise=float(np.linalg.norm(by_group(products, groups)) / n),
            doubts=Doubts(correction=CORRECTION_SHARE * float(products.sum() / n)),
        )

    def __mul__(self, factor: float) -> Correction:
        return replace(
            self,
            event=self.event * factor,
            noise=self.noise * abs(factor),
            doubts=self.doubts * factor,
        )

    def __add__(self, other: Correction) -> Correction:
        return Correction(
            weights=self.event * self.weights + other.event * other.weights,
            event=1.0,
            noise=hypot(self.noise, other.noise),
            faintness=max(self.faintness, other.faintness),
            doubts=self.doubts + other.doubts,
        )

    @cached_property
    def one_more_event(self) -> float:
        """On a typically weighted group. With rare outcomes the heavy rows often hold no event,
        and the spread seen is too small; with ordinary ones this adds next to nothing."""
        weights = self.weights
        return float(abs(self.event) * (weights @ weights) / (np.abs(weights).sum() or 1.0))


class Spread(NamedTuple):
    """Of an estimate's independent terms: the sum of their squares, the sum of the squared shares
    that they have in that, their number, and how many are of groups with any weight."""

    variance: float
    concentration: float
    terms: int
    groups: int


@dataclass(frozen=True, eq=False)
class Scores:
    """`values` is (n,), or (n, m) for m estimates at once. Their plain mean is the estimate, and
    their spread, summed within `groups`, its error: the sample `weights` are already in them.

    Scores are added row by row, which pairs them. Two are of the same rows if they hold the same
    object as `rows`.

    Examples:
        >>> Scores.of(np.array([1.0, 2.0, 4.0]), weights=np.array([2.0, 1.0, 1.0])).mean
        np.float64(2.0)
    """

    values: np.ndarray
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    rows: object = None
    correction: Correction | None = None

    @classmethod
    def of(
        cls,
        psi: np.ndarray,
        groups: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        rows: object = None,
    ) -> Scores:
        """The scores of the weighted mean of ψ."""
        if weights is None:
            return cls(psi, groups, None, rows)
        return cls.of_totals((psi.T * weights).T, groups, weights, rows)

    @classmethod
    def of_totals(
        cls, totals: np.ndarray, groups: np.ndarray | None, weights: np.ndarray, rows: object = None
    ) -> Scores:
        """The scores of Σ totals / Σ weights, by the delta method."""
        mean = totals.sum(axis=0) / weights.sum()
        values = mean + (totals - np.multiply.outer(weights, mean)) / weights.mean()
        return cls(values, groups, weights, rows)

    @cached_property
    def mean(self) -> np.ndarray:
        return self.values.mean(axis=0)

    @property
    def terms(self) -> np.ndarray:
        """Independent terms, one a group: termsᵀterms is the estimate's covariance."""
        return by_group(self.values - self.mean, self.groups) / len(self.values)

    @cached_property
    def spread(self) -> Spread:
        squares = self.terms**2
        variance, count = float(squares.sum()), len(squares)
        shares = squares / (variance or 1.0)
        if self.weights is not None:
            count = int(np.count_nonzero(by_group(self.weights, self.groups)))
        elif self.groups is not None:
            count = int(np.count_nonzero(np.bincount(self.groups)))
        return Spread(variance, float(shares @ shares), len(squares), count)

    @property
    def sampling_error(self) -> float:
        spread, event = self.spread, self.correction.one_more_event if self.correction else 0.0
        if spread.groups < 2:
            return np.inf
        return float(np.sqrt(spread.variance * spread.groups / (spread.groups - 1) + event**2))

    @property
    def bias_allowance(self) -> float:
        """For the bias that is left when both the model and the weights are imperfect."""
        if not self.correction:
            return 0.0
        noise = min(self.correction.noise, self.spread.variance**0.5)  # a difference's may cancel
        return self.correction.doubts.allowance(faint=self.correction.faintness * noise)

    @property
    def degrees_of_freedom(self) -> float:
        """Satterthwaite's: when a few terms make most of the variance, it is itself uncertain."""
        spread = self.spread
        excess = spread.concentration - 1 / spread.terms
        found = max(2 / excess if excess > 0 else np.inf, FEWEST_DEGREES)
        return float(min(found, max(spread.groups - 1, 1)))

    def within(self, mask: np.ndarray) -> Scores:
        """The scores of the mean over some rows, given as a mask or as a weight for each."""
        weights = np.ones(len(mask)) if self.weights is None else self.weights
        totals = (self.values - self.mean) * weights.mean() + np.multiply.outer(weights, self.mean)
        return Scores.of_totals((totals.T * mask).T, self.groups, weights * mask, self.rows)

    def plus_independent(self, other: Scores) -> Scores:
        """The sum of two estimates from separate samples: these rows, and then the other's."""
        parts, n = (self, other), len(self.values) + len(other.values)
        centred = [(part.values - part.mean) * n / len(part.values) for part in parts]
        first, second = (np.arange(len(p.values)) if p.groups is None else p.groups for p in parts)
        groups = np.append(first, first.max() + 1 + second)
        values = np.concatenate(centred) + self.mean + other.mean
        return Scores(values, groups, None, other.rows, self.correction)

    def __add__(self, other: Scores | float | np.ndarray) -> Scores:
        if not isinstance(other, Scores):
            return replace(self, values=self.values + other)
        if self.rows is not other.rows or len(self.values) != len(other.values):
            raise ValueError(
                "Only estimates from one fit, on one population, can be paired. For another "
                "population, use compare(policy, baseline, X=...) or evaluate_many."
            )
        first, second = self.correction, other.correction
        correction = first + second if first and second else first or second
        return replace(self, values=self.values + other.values, correction=correction)

    def __mul__(self, factor: float) -> Scores:
        correction = self.correction * factor if self.correction else None
        return replace(self, values=self.values * factor, correction=correction)

    def __sub__(self, other: Scores) -> Scores:
        difference = self + other * -1
        if np.mean(difference.values**2) < ROUNDING**2 * np.mean((self.values - self.mean) ** 2):
            return replace(difference, values=0 * self.values + 0, correction=None)
        return difference

    def __truediv__(self, other: Scores) -> Scores:
        """By the delta method."""
        ratio = float(self.mean / other.mean)
        return (self - other * ratio) * (1 / float(other.mean)) + ratio
