"""Empty balls in two to four columns. They are first guesses at a round hole, such as a disc on a
map, and they fill the corners that a fitted edge leaves out."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from cme.nuisance.holes.band import EmptyBand
from cme.nuisance.holes.evidence import (
    LEAST_SURPRISE,
    NEAR,
    PROMISE,
    TERM_COST,
    least_surprise,
    logistic_trend,
    row_surprise,
)
from cme.nuisance.holes.screen import Screen
from cme.nuisance.holes.views import Guess, View, sphere

PAIR_ERRORS = 3.0  # standard errors by which a pair's cells must differ, for it to be searched
MOST_CENTRES = 200  # a hole of 2% holds 4 of them or more
CORNER_CENTRES = 600  # a corner is smaller


def ball_guesses(
    x: np.ndarray, taken: np.ndarray, *, screen: Screen, clustering: float
) -> Iterator[Guess]:
    """The fullest balls about a row of x (n, d) that hold no row with the action, if beyond chance.
    The columns with the largest errors in the `screen` are searched."""
    for columns in _likely_columns(screen.pair_errors):
        balls = _EmptyBalls(x, taken, columns, skewed=screen.skewed, n_centres=MOST_CENTRES)
        surprise = balls.holds.sum(axis=1) * row_surprise(taken.mean(), clustering)
        for _ in range(2):
            best = surprise.argmax()
            if surprise[best] > PROMISE * least_surprise(len(balls.view.basis) - 1):
                yield Guess(balls.view, balls.curve(best), np.inf)
                surprise[balls.holds[:, balls.holds[best]].any(axis=1)] = 0  # the next lies apart


def corner_balls(
    x: np.ndarray,
    taken: np.ndarray,
    *,
    covered: np.ndarray,
    screen: Screen,
    clustering: float,
) -> list[EmptyBand]:
    """The balls that complete the holes which the (n,) mask `covered` marks. A box or an ellipse
    shows that a triangle is a hole, but fills only its middle."""
    fillings = (
        _EmptyBalls(x, taken, columns, skewed=screen.skewed, n_centres=CORNER_CENTRES).filling(
            covered, clustering
        )
        for columns in _likely_columns(screen.pair_errors)
    )
    return max(fillings, key=lambda each: each[0], default=(0, []))[1]


class _EmptyBalls:
    """In some `columns` of x, a ball about each of the first rows without the action, just short
    of the nearest with it. `holds` (balls, rows without the action) marks those inside. The
    `skewed` columns are measured in normal scores."""

    def __init__(
        self,
        x: np.ndarray,
        taken: np.ndarray,
        columns: list[int],
        *,
        skewed: dict[int, np.ndarray],
        n_centres: int,
    ) -> None:
        k = len(columns)
        basis = np.eye((k + 1) * (k + 2) // 2)
        self.view = View(columns, basis, skewed, is_curved=True)
        terms = self.view(x).astype(np.float32)
        self._line, self._taken = terms[: 1 + k], taken
        self._spheres = sphere(terms[1 : 1 + k, ~taken].T[:n_centres]).astype(np.float32)
        self._to_taken = self._spheres @ terms[:, taken]  # squared distances, like the next two
        self._to_others = self._spheres @ terms[:, ~taken]
        self._radii = 0.99 * self._to_taken.min(axis=1)
        self.holds = self._to_others < np.where(self._radii > 1e-4, self._radii, -np.inf)[:, None]

    def curve(self, ball: int) -> np.ndarray:
        """A score on the view's terms that is about the distance past that ball's edge."""
        square = self._radii[ball]
        return np.asarray((self._spheres[ball] - square * self.view.basis[0]) / (2 * square**0.5))

    def filling(self, covered: np.ndarray, clustering: float) -> tuple[float, list[EmptyBand]]:
        """The surprise, in nats, of the rows that some balls add to the `covered` ones, and those
        balls. They join one by one, if each is empty beyond chance and adds enough to pay its way.

        The action's chance in a ball is the lesser of its rate just outside and of its trend, both
        among rows that are not covered. So balls do not spread to where it is only rare.
        """
        least = LEAST_SURPRISE + np.log(CORNER_CENTRES)
        sizes = self.holds.sum(axis=1)
        balls = np.flatnonzero(sizes * row_surprise(self._taken.mean(), clustering) > least)
        holds, sizes, to_taken = self.holds[balls], sizes[balls], self._to_taken[balls]
        slopes = logistic_trend(self._line[:, ~covered], self._taken[~covered])
        trend = holds @ expit(slopes @ self._line[:, ~self._taken]) / sizes

        last = min(int(NEAR * clustering), to_taken.shape[1]) - 1
        reach = np.partition(to_taken, last, axis=1)[:, [last]] + 1e-4  # past any ties
        n_shown = np.sum(to_taken <= reach, axis=1)
        around = (self._to_others[balls] <= reach) & ~holds
        is_left, total, added = ~covered[~self._taken], 0.0, []
        n_new, n_around = holds[:, is_left].sum(axis=1), around[:, is_left].sum(axis=1)
        for _ in balls:
            a_row = row_surprise(np.minimum(n_shown / (n_shown + n_around), trend), clustering)
            gains = a_row * n_new * (a_row * sizes > least) - TERM_COST
            best = gains.argmax()
            if gains[best] <= 0:
                break
            added.append(EmptyBand(self.view, self.curve(balls[best]), low=-np.inf, high=0.0))
            total += gains[best]
            joined = holds[best] & is_left
            is_left &= ~joined
            n_new -= holds[:, joined].sum(axis=1)
            n_around -= around[:, joined].sum(axis=1)
        return total, added


def _likely_columns(pair_errors: np.ndarray) -> list[list[int]]:
    """Sets of columns in which the action bends beyond chance, by their (d, d) `pair_errors`.

    They are the two best pairs that share no column. Each is given alone, and with the third column
    that goes best with it. A fourth joins only if its errors are beyond chance too.
    """
    errors = pair_errors.copy()
    sets = []
    for _ in range(2):
        if not errors.max() > PAIR_ERRORS:
            break
        pair = list(divmod(int(errors.argmax()), len(errors)))
        sets.append(pair)
        for least in -np.inf, PAIR_ERRORS:
            with_them = errors[sets[-1]].sum(axis=0)  # −∞ for the columns that are already used
            if with_them.max() > least:
                sets.append([*sets[-1], int(with_them.argmax())])
        errors[pair] = errors[:, pair] = -np.inf
    return sets
