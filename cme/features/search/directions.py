"""Curves along a weighted sum of a few columns, such as a risk score: projection pursuit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import comb, log

import numpy as np

from cme.data.units import design_effect
from cme.features.search.cuts import new_cut
from cme.features.search.sample import SearchSample
from cme.features.search.screens import (
    CURVE_KNOTS,
    CUT_COST,
    Candidates,
    Interactions,
    curve_knots,
    tests_along,
)
from cme.features.terms import Covariate, Direction, Step, Term, Variable

GRID = 48  # bins in which a curve is fitted
GRID_RANGE = 3.0  # their range on either side of 0, in standard deviations
SMOOTHING = 300.0  # in rows, on the second differences of a curve's heights
STEPS = 8  # of Gauss–Newton, at most
SETTLED = 0.02  # a move, in standard deviations, that ends those steps
ENTER = 3.0  # the t statistic at which a column enters a direction
STAY = 2.0  # and at which it stays
ENTERING = 3  # columns that may enter a direction in one step
MOST_PARTS = 24  # columns in a direction
FIRST_PARTS = 6  # the largest entries of a dense start that are kept
ANGLES = np.pi * np.array([1, 2, 3, 5, 6, 7]) / 8  # tried between two columns that interact
PAIR_STARTS = 3  # such pairs, at most
MOVED = 5.0  # rows × the squared move: a direction's own noise is about so large
PROMISING = -6.0  # the log p-value that a start needs, to be worth refining
PART_COST = 1.0  # beyond the choice of the column, for its slope
LARGEST = 4.0  # in standard deviations: the start is sought on values cut off there
DAMPING = 1e-3  # keeps the small systems solvable where columns repeat each other


@dataclass(eq=False)
class Pursuit:
    """The search for directions among `parts`, whose centred values `z` holds, (parts, n).

    Residuals are standardised, and a direction is given by a slope for each part.
    """

    sample: SearchSample
    parts: list[Covariate]
    z: np.ndarray

    @classmethod
    def of(cls, sample: SearchSample) -> Pursuit:
        """The search among the columns, as logged and as straightened, without action
        indicators."""
        parts = [form for form in sample.forms if form not in sample.action_flags]
        z = np.reshape([sample.values[part] for part in parts], (len(parts), sample.n_rows))
        return cls(sample, parts, z - z.mean(axis=1, keepdims=True))

    @cached_property
    def covariance(self) -> np.ndarray:
        """Of the parts, with `DAMPING` added to each variance."""
        covariance = (self.z @ self.z.T).astype(float) / self.z.shape[1]
        return covariance + DAMPING * np.eye(len(covariance))

    def candidates(
        self, residuals: np.ndarray, slopes: dict[Variable, float], pairs: Interactions
    ) -> Candidates:
        """Terms along new directions.

        The search has three kinds of start: the `slopes` of the fit's lines, the directions in
        which the residuals bend most, and mixtures of each of the strongest `pairs`.
        """
        if len(self.parts) < 2:
            return {}
        line = np.array([slopes.get(part, 0.0) for part in self.parts])
        starts = [np.array([line, _largest(line)]), *map(_largest, self._bends(residuals))]
        linked = [[self.sample.columns[i] for i in pair] for pair in pairs]
        places = [
            list(map(self.parts.index, pair)) for pair in linked if set(pair) <= set(self.parts)
        ]
        starts += map(self._mixtures, places[:PAIR_STARTS])

        def from_start(trials: np.ndarray) -> Candidates:
            start = self._promising(trials, residuals)
            refined = None if start is None else self._refined(start, residuals)
            return {} if refined is None else self._terms_along(refined, residuals)

        return self.sample.gather(from_start, starts)

    def moved(self, residuals: np.ndarray, parts: dict[Term, np.ndarray]) -> Candidates:
        """The fit's own curves, along directions that are fitted again. `parts` holds each term's
        part of the fit, in the residuals' units."""

        def of_term(term: Term) -> Candidates:
            direction = term.factors[0].variable
            if len(term.factors) > 1 or not isinstance(direction, Direction):
                return {}
            start = np.zeros(len(self.parts))
            start[[self.parts.index(each) for each in direction.parts]] = direction.slopes
            target = residuals + parts[term]
            slopes = self._refined(start, target)
            if slopes is None or self._variance(slopes - start) * self.sample.n_rows <= MOVED:
                return {}
            return self._terms_along(slopes, target, knots=max(term.width, min(CURVE_KNOTS)))

        return self.sample.gather(of_term, parts)

    def _terms_along(
        self, slopes: np.ndarray, residuals: np.ndarray, knots: int | None = None
    ) -> Candidates:
        """A step along a direction, and a curve of so many `knots` or else of each usual number.

        Their cost is the log of the ways to pick its columns.
        """
        used = np.flatnonzero(slopes)
        direction = Direction(tuple(self.parts[i] for i in used), tuple(slopes[used].tolist()))
        cost = log(comb(len(self.parts), len(used))) + PART_COST * len(used)
        _, (chi2,) = tests_along(self._index(slopes)[None], residuals)
        if chi2 < cost:
            return {}
        counts = [knots] if knots else curve_knots(chi2)
        found = {Term.of(self.sample.bumps(direction, count)): cost for count in counts}
        cut = new_cut(self.sample, direction, residuals)
        if cut is not None:
            found[Term.of(Step(direction, cut))] = cost + CUT_COST
        return found

    def _bends(self, residuals: np.ndarray) -> list[np.ndarray]:
        """The two directions in which the residuals r curve most, down and up: the first and last
        eigenvectors of Zᵀ diag(r) Z, with each column's own square left out."""
        clipped = np.clip(self.z, -LARGEST, LARGEST)
        bends = ((clipped * residuals) @ clipped.T).astype(float)
        indices = np.array([part.index for part in self.parts])
        bends[indices[:, None] == indices] = 0
        return list(np.linalg.eigh(bends)[1][:, [0, -1]].T)

    def _mixtures(self, pair: list[int]) -> np.ndarray:
        """Directions at each of `ANGLES` between two parts, (angles, parts)."""
        trials = np.zeros((len(ANGLES), len(self.parts)))
        trials[:, pair] = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])
        return trials

    def _promising(self, trials: np.ndarray, residuals: np.ndarray) -> np.ndarray | None:
        """The trial along which the residuals vary most, if they vary beyond chance."""
        trials = np.array([trial for trial in np.atleast_2d(trials) if trial.any()])
        if not len(trials):
            return None
        tests, _ = tests_along(np.array(list(map(self._index, trials))), residuals)
        return trials[tests.argmin()] if tests.min() < PROMISING else None

    def _index(self, slopes: np.ndarray) -> np.ndarray:
        """The standardised value of each row along a direction, (n,)."""
        used = np.flatnonzero(slopes)
        return self._unit(slopes)[used].astype(self.z.dtype) @ self.z[used]

    def _unit(self, slopes: np.ndarray) -> np.ndarray:
        """The same direction, scaled so that the variance along it is 1."""
        return slopes / np.sqrt(self._variance(slopes))

    def _variance(self, slopes: np.ndarray) -> float:
        """The variance along a direction."""
        return float(slopes @ self.covariance @ slopes)

    def _refined(self, slopes: np.ndarray, target: np.ndarray) -> np.ndarray | None:
        """A direction u near `slopes` for which target ≈ line + g(uᵀz), or None if it has under two
        columns. Each step fits g, and regresses what is left on g′ z (Gauss–Newton)."""
        for _ in range(STEPS):
            if not slopes.any():
                return None
            slopes = self._unit(slopes)
            fitted, derivative = _curve(self._index(slopes), target)
            residuals = target - fitted
            size = float(derivative @ derivative)
            if not size:
                return None
            # As if g′² were free of z, so that the step's Gram matrix is the covariance.
            goal = self.covariance @ slopes + self.z @ (derivative * residuals) / size
            variance = float(residuals.var()) / size
            if self.sample.groups is not None:
                variance *= design_effect(derivative * residuals, self.sample.groups)
            moved = self._sparse_fit(goal, used=np.flatnonzero(slopes), variance=variance)
            step = moved - slopes
            slopes = moved
            if self._variance(step) < SETTLED**2:
                break
        used = np.flatnonzero(slopes)
        if len({self.parts[i].index for i in used}) < 2:
            return None
        return self._unit(slopes)

    def _sparse_fit(self, goal: np.ndarray, *, used: np.ndarray, variance: float) -> np.ndarray:
        """Slopes that solve covariance × slopes = goal on a few columns, by stepwise selection.

        Starting from the `used` columns, one enters at a t statistic of `ENTER` and stays at one of
        `STAY`. `variance` is that of the error in `goal`.
        """
        covariance = self.covariance
        for _ in range(ENTERING):
            along = np.linalg.solve(covariance[np.ix_(used, used)], covariance[used])
            unexplained = covariance.diagonal() - np.sum(along * covariance[used], axis=0)
            gains = (goal - goal[used] @ along) ** 2 / np.maximum(unexplained, DAMPING)
            if gains.max() <= ENTER**2 * variance:
                break
            used = np.append(used, gains.argmax())
        slopes = np.zeros(len(goal))
        while len(used):
            inverse = np.linalg.inv(covariance[np.ix_(used, used)])
            fitted = inverse @ goal[used]
            gains = fitted**2 / inverse.diagonal()
            if gains.min() > STAY**2 * variance and len(used) <= MOST_PARTS:
                slopes[used] = fitted
                break
            used = np.delete(used, gains.argmin())
        return slopes


def _largest(slopes: np.ndarray) -> np.ndarray:
    """The slopes with all but the `FIRST_PARTS` largest set to 0."""
    return slopes * (np.abs(slopes) >= np.sort(np.abs(slopes))[-FIRST_PARTS:][0])


_SECOND_DIFFERENCES = np.diff(np.eye(GRID), 2, axis=0)
_ROUGHNESS = _SECOND_DIFFERENCES.T @ _SECOND_DIFFERENCES


def _curve(index: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A penalised curve g(index) ≈ target on a grid.

    It gives g, and g′ less its mean, at each row.
    """
    spacing = 2 * GRID_RANGE / GRID
    places = np.clip((index + GRID_RANGE) / spacing, 0, GRID - 0.01)
    bins = places.astype(np.intp)
    sums = np.bincount(bins, target, GRID)
    sizes = np.bincount(bins, None, GRID)
    heights = np.linalg.solve(np.diag(sizes + DAMPING) + SMOOTHING * _ROUGHNESS, sums)
    rises = np.gradient(heights)
    slopes = (rises - rises @ sizes / len(index)) / spacing
    intercepts = heights - rises * (np.arange(GRID) + 0.5)
    intercepts, rises, slopes = np.array([intercepts, rises, slopes], index.dtype)
    return intercepts[bins] + rises[bins] * places, slopes[bins]
