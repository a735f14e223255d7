"""What an error allows for beyond the scores' spread: bias, and events too rare to be seen."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from math import hypot
from typing import Any

import numpy as np

from cme.data.units import by_cluster

CORRECTION_SHARE = 0.15
"""The weights are estimates too, so the correction that they make to the outcome model is taken to
be uncertain by this share of itself."""
ADJUSTMENT_SHARE = 0.3
"""The most of the whole move from the plain average that faint confounders are taken to add."""
SURE_ERRORS = 2.0  # of its own standard errors, by which a measured bias is beyond chance
SUSPECT_UNITS = 8_000
"""With n units, √(n / this) errors make it suspect. A bias of the same number of sampling errors
shows more plainly in a longer log, so less need be taken on suspicion there."""
CANCELLED = 1e-12  # of two parts' size: a sum that is less is rounding


def beyond_chance(estimate: float, *, variance: float) -> float:
    """The part of an `estimate` δ that its `variance` s² does not explain: ±√(δ² − s²), or 0.

    δ² − s² is unbiased for the true value's square.
    """
    return float(np.copysign(np.sqrt(max(estimate**2 - variance, 0)), estimate))


def _scaled(parts: Mapping[Any, Any], factor: float) -> dict[Any, Any]:
    """The `parts` of a linear combination, by their source, times a number."""
    return {source: factor * part for source, part in parts.items() if factor}


def _summed(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> dict[Any, Any]:
    """The parts of two linear combinations. Those of one source add up, and may cancel."""
    parts = {**first, **second}
    for source in first.keys() & second.keys():
        parts[source] = first[source] + second[source]
        if np.linalg.norm(parts[source]) <= CANCELLED * np.linalg.norm(first[source]):
            del parts[source]
    return parts


@dataclass(frozen=True, eq=False)
class BiasSigns:
    """Signs of the bias that is left in an estimate. Each is in its units, and is signed, so that
    what two estimates share cancels in their difference.

    Attributes:
        correction: The part of the mean of weight × residual that is in doubt.
        leftover: The bias from the pattern that held-out residuals still show.
        boosting: How far the estimate moved when boosting was added to the kernel. It is taken to
            have found half of what the kernel missed.
        adjustment: The estimate less the plain average of the matching rows; NaN in a design that
            has no such average.
        extrapolation: The part of the predicted change that rests on how a slate is pooled.
        kink: What is left of the bias from a sharp bend or a jump about the policy's dose.
        drift: The bias that a panel's drift from its controls would leave, if it went on.
        imbalance: For each feature or action that the weights leave unmatched, the bias that
            a plausible error of the model there would give. It is kept by fit, under any key that
            tells fits apart, since two models' errors do not cancel.
        diffuse: The bias from a pattern that is spread over many columns, in independent
            parts. It is kept by fit too.
    """

    correction: float = 0.0
    leftover: float = 0.0
    boosting: float = 0.0
    adjustment: float = 0.0
    extrapolation: float = 0.0
    kink: float = 0.0
    drift: float = 0.0
    imbalance: Mapping[Hashable, np.ndarray] = field(default_factory=dict)
    diffuse: Mapping[Hashable, np.ndarray] = field(default_factory=dict)

    def __mul__(self, factor: float) -> BiasSigns:
        products = {name: factor * sign if factor else 0.0 for name, sign in self._numbers.items()}
        return BiasSigns(
            **products,
            imbalance=_scaled(self.imbalance, factor),
            diffuse=_scaled(self.diffuse, factor),
        )

    def __add__(self, other: BiasSigns) -> BiasSigns:
        sums = {name: sign + getattr(other, name) for name, sign in self._numbers.items()}
        return BiasSigns(
            **sums,
            imbalance=_summed(self.imbalance, other.imbalance),
            diffuse=_summed(self.diffuse, other.diffuse),
        )

    @property
    def _numbers(self) -> dict[str, float]:
        return {name: sign for name, sign in vars(self).items() if not isinstance(sign, Mapping)}

    def missed(self, n_units: int) -> float:
        """The bias that is measured on so many units, from patterns that the kernel has missed.

        A `diffuse` bias counts as far as it is beyond chance. Confounders that were missed tend to
        lean as those that were found, so less evidence is asked of a bias that points toward the
        plain average, and is no larger than the `adjustment`.
        """
        parts = np.concatenate([[], *self.diffuse.values()])
        bias, error = parts.sum(), np.linalg.norm(parts)
        diffuse = max(abs(bias) - SURE_ERRORS * error, 0)
        if bias * self.adjustment < 0:
            suspected = abs(bias) - (n_units / SUSPECT_UNITS) ** 0.5 * error
            diffuse = max(diffuse, min(suspected, abs(self.adjustment)))
        return hypot(self.leftover, self.boosting, diffuse)


@dataclass(frozen=True, eq=False)
class WeightedResiduals:
    """One answer's term mean(weight × residual).

    Attributes:
        noise: Its standard error.
        faintness: The bias from confounders too faint for the search to find, in units of `noise`.
    """

    noise: float
    faintness: float


@dataclass(frozen=True, eq=False)
class Allowance:
    """What an estimate's error needs to know of its terms weight × residual.

    Attributes:
        signs: Of the bias that is left.
        terms: The factor by which each term enters the estimate.
        weights: (n,), or None where they are not known.
        event: Times a unit's weight, what one more large residual there would add to the estimate.
    """

    signs: BiasSigns = field(default_factory=BiasSigns)
    terms: Mapping[WeightedResiduals, float] = field(default_factory=dict)
    weights: np.ndarray | None = None
    event: float = 0.0

    @classmethod
    def of(
        cls,
        weights: np.ndarray,
        residuals: np.ndarray,
        clusters: np.ndarray | None,
        faintness: float = 0.0,
    ) -> Allowance:
        """The allowance for the term mean(w r), from its (n,) `weights` w and `residuals` r.

        A large residual is taken to be √(Σr⁴ / Σr²), over the clusters' mean residuals. For a rare
        event, that is the size of one.
        """
        n = len(weights)
        products = weights * residuals
        means = residuals
        if clusters is not None:
            means = by_cluster(residuals, clusters) / np.maximum(np.bincount(clusters), 1)
        large = np.linalg.norm(means * (means / (np.linalg.norm(means) or 1.0)))  # r⁴ may overflow
        noise = float(np.linalg.norm(by_cluster(products, clusters)) / n)
        return cls(
            signs=BiasSigns(correction=CORRECTION_SHARE * float(products.sum() / n)),
            terms={WeightedResiduals(noise, faintness): 1.0},
            weights=weights,
            event=float(large / n),
        )

    @property
    def noise(self) -> float:
        """The terms' standard error, with different ones taken to be independent."""
        return hypot(*(factor * term.noise for term, factor in self.terms.items()))

    @property
    def faintness(self) -> float:
        """The worst of the terms'."""
        return max((term.faintness for term in self.terms), default=0.0)

    def __mul__(self, factor: float) -> Allowance:
        return replace(
            self,
            signs=self.signs * factor,
            terms=_scaled(self.terms, factor),
            event=self.event * factor,
        )

    def __add__(self, other: Allowance) -> Allowance:
        if self.weights is None:
            weights, event = other.weights, other.event
        elif other.weights is None:
            weights, event = self.weights, self.event
        else:  # only the product of the two counts, so the weights take it all
            weights, event = self.event * self.weights + other.event * other.weights, 1.0
        return Allowance(
            signs=self.signs + other.signs,
            terms=_summed(self.terms, other.terms),
            weights=weights,
            event=event,
        )

    def unseen_from(self, other: Allowance, *, tolerance: float) -> Allowance:
        """The allowance for a difference from an `other` estimate with the same scores: what one
        fit leaves unmatched of two targets that it cannot tell apart, such as two orders of a
        slate. A part that is under `tolerance` of its size is rounding."""
        own, others = self.signs.imbalance, other.signs.imbalance
        gaps = {fit: own[fit] - others[fit] for fit in own if fit in others}
        norm = np.linalg.norm
        left = {fit: gap for fit, gap in gaps.items() if norm(gap) > tolerance * norm(own[fit])}
        return Allowance(BiasSigns(imbalance=left))

    def placed(self, places: np.ndarray, n_units: int) -> Allowance:
        """For a longer list of units, among which these have the given `places`."""
        if self.weights is None:
            return self
        return replace(self, weights=np.bincount(places, np.asarray(self.weights), n_units))

    def for_bias(self, sampling_error: float, n_units: int) -> float:
        """The bias to allow for in an estimate with this `sampling_error`: the signs' root sum of
        squares."""
        signs = self.signs
        noise = min(self.noise, sampling_error)  # in a difference, the two sides' may cancel
        faint = np.fmin(ADJUSTMENT_SHARE * abs(signs.adjustment), self.faintness * noise)
        imbalances = (float(np.linalg.norm(each)) for each in signs.imbalance.values())
        others = [signs.correction, signs.extrapolation, signs.kink, signs.drift, *imbalances]
        return hypot(faint, signs.missed(n_units), *others)

    def for_one_more_event(self, clusters: np.ndarray | None) -> float:
        """What one more large residual adds to the estimate, on a cluster of weight Σw² / Σ|w|.

        With rare outcomes the heavy rows often hold no event, and the spread seen is too small.
        With ordinary ones this adds next to nothing.
        """
        if self.weights is None:
            return 0.0
        weights = by_cluster(self.weights, clusters)
        return float(abs(self.event) * (weights @ weights) / (np.abs(weights).sum() or 1.0))
