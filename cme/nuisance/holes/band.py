"""A hole in which a score of the context lies in some range: past a cut on a sum or a ratio of
columns, between two such cuts, or inside or along a curve. `pursuit`, `balls` and `stripes` guess
where one lies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from cme.nuisance.holes.evidence import (
    COMMONEST,
    DAMPING,
    least_surprise,
    logistic_trend,
    row_surprise,
)
from cme.nuisance.holes.views import Guess, View

STEPS = 15  # of Fisher scoring, at most; a sharp edge soon shows as one
TOLERANCE = 0.01  # in nats: a step that would add less to the log likelihood ends the scoring
FIRST_SLOPE = 3.5  # in log odds a standard deviation, which makes the first edge a soft one
STRIDE = 0.3  # of the coefficients' length: a longer step overshoots the edge
CERTAIN = 15  # log odds; past it, float32 products grow so small that they are slow


@dataclass(frozen=True)
class EmptyBand:
    """The contexts whose score, `curve` · `view`(x), lies between `low` and `high`. If `low` is −∞,
    it is a half-space, or the inside of a curve."""

    view: View
    curve: np.ndarray
    low: float
    high: float

    @classmethod
    def fit(
        cls, x: np.ndarray, taken: np.ndarray, guess: Guess, clustering: float
    ) -> EmptyBand | None:
        """The band of x (n, d) to which a `guess` leads, if it is empty beyond chance."""
        terms = guess.view(x)
        curve = _sharpened(terms, taken, guess)
        score = curve @ terms
        order = np.argsort(score)
        score, taken = score[order], taken[order]
        standard = (score - score.mean()) / (score.std() or 1.0)
        # A curve can wrap the thin end of a steep logger. So it pays for the choice of its columns,
        # and the trend reads them too.
        n_picked = guess.view.is_curved * len(guess.view.columns)
        line = np.vstack([terms[: 1 + n_picked, order], standard])
        shown = score[taken]
        starts = np.append(0, score.searchsorted(shown[:-1], "right"))
        ends = score.searchsorted(shown)
        widest = int(np.argmax((ends - starts) * (starts > 0)))
        for gap in sorted({0, widest}):  # below every row with the action, then between two
            start, end = starts[gap], ends[gap]
            cost = least_surprise(len(curve) - (gap == 0)) + n_picked * np.log(x.shape[1])
            if _is_surprising(line, taken, gap=slice(start, end), least=cost * clustering):
                low = score[start - 1 : start + 1].mean() if start else -np.inf
                return cls(guess.view, curve, float(low), float(score[end - 1 : end + 1].mean()))
        return None

    @property
    def column(self) -> int:
        """The column of x that counts most."""
        columns = self.view.columns
        return columns[np.abs(self.curve @ self.view.basis)[1 : 1 + len(columns)].argmax()]

    def contains(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the contexts x (n, d) lie in it."""
        score = self.curve @ self.view(x)
        return np.asarray((self.low < score) & (score < self.high))


def _sharpened(terms: np.ndarray, taken: np.ndarray, guess: Guess) -> np.ndarray:
    """The curve θ in P(taken) = expit(trend · t) × expit(max(θ · t, −θ · t − width)), for the
    (k, n) `terms` t, by Fisher scoring. An infinite width stays so."""
    terms = terms.astype(np.float32)
    both = np.array([logit(taken.mean()) * np.eye(len(terms))[0], FIRST_SLOPE * guess.curve])
    width = FIRST_SLOPE * guess.width
    for _ in range(STEPS):
        trend, score = both.astype(np.float32) @ terms
        is_far = 2 * score < -width
        odds = np.array([trend, np.where(is_far, -score - np.float32(width), score)])
        parts = 1 / (1 + np.exp(-np.clip(odds, -CERTAIN, CERTAIN)))
        chance = np.minimum(parts[0] * parts[1], COMMONEST)
        of_trend, of_edge = 1 - parts
        slopes = np.vstack(  # of the log of the chance
            [of_trend * terms, np.where(is_far, -of_edge, of_edge) * terms, -of_edge * is_far]
        )
        information = (slopes * (chance / (1 - chance))) @ slopes.T + DAMPING * np.eye(len(slopes))
        step = np.linalg.solve(information, slopes @ ((taken - chance) / (1 - chance)))
        if step @ information @ step / 2 < TOLERANCE:
            break
        step /= max(1.0, np.linalg.norm(step) / (STRIDE * np.linalg.norm(both)))
        both += step[:-1].reshape(both.shape)
        width += step[-1]
    return max(both, key=lambda each: np.linalg.norm(each[1:]))  # the steeper factor is the edge


def _is_surprising(line: np.ndarray, taken: np.ndarray, *, gap: slice, least: float) -> bool:
    """Whether it is more unlikely than `least` nats that all the rows of a `gap` lack the action.
    The rows are sorted by the score, which is among the (k, n) terms of the trend `line`.

    Its chance there is the least of its rates in as many rows on either side, and of what the other
    rows' logistic trend leads to. So a dip with a soft edge is no surprise. A fitted score is a
    little off, so the few nearest rows are partly in the hole, and cannot judge the edge alone.
    """
    size = gap.stop - gap.start
    if size <= 0:
        return False
    sides = taken[gap.stop :], taken[: gap.start][::-1]
    rate = min(side[1 : 1 + size].sum() / size for side in sides if len(side))
    if size * row_surprise(rate) <= least:  # the trend could only lower it
        return False
    slopes = logistic_trend(np.delete(line, gap, axis=1), np.delete(taken, gap))
    chances = np.minimum(expit(slopes @ line[:, gap]), rate)
    return bool(row_surprise(chances).sum() > least)
