"""A thin hole along a line or a curve in two columns, such as a slanted band or a ring."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array
from scipy.spatial.distance import cdist
from scipy.special import expit

from cme.nuisance.holes.evidence import COMMONEST, LEAST_SURPRISE, row_surprise
from cme.nuisance.holes.half_space import CERTAIN, COLUMN_COST, DAMPING

N_CELLS = 28  # along each column of the grid
CELL = 0.17  # its width in standard deviations, and a stripe's: a thinner band seldom shows
BLUR = 0.65  # in standard deviations, over which the action's usual rate is averaged
N_ANGLES = 40  # of the straight stripes
CENTRE_REACH = 1.4  # in standard deviations, within which the round stripes have their centres
FAR = 1_000  # in standard deviations: a circle about so distant a centre is a line
MOST_PAIRS = 10  # of columns; that is all of them among five
FEWEST_GAPS = 10  # between a column's first values; with fewer, a band is a few boxes
START_ERRORS = 3.9  # standard errors; the emptiest stripe seldom gets there by chance
STRETCHES = 1.12 ** np.array([-3, -2, -1, 1, 2, 3])  # so one axis may be twice the other
STEPS = 14  # of Fisher scoring
STRIDE = 0.2  # of the coefficients' length: a longer step loses the band


@dataclass(frozen=True)
class EmptyBand:
    """The contexts whose score lies between `low` and `high`. The score is a polynomial in two
    `columns`, with the coefficients `curve` on the first of 1, a, b, a², ab and b²."""

    columns: list[int]
    curve: np.ndarray
    low: float
    high: float

    @classmethod
    def fit(
        cls, x: np.ndarray, taken: np.ndarray, *, pair_errors: np.ndarray, clustering: float
    ) -> EmptyBand | None:
        """The emptiest band of the standardised x (n, d), if it is beyond chance. The pairs of
        columns with the largest (d, d) `pair_errors` are searched."""
        pairs = _likely_pairs(x, pair_errors)
        if not len(pairs):
            return None

        stripe = Stripe.emptiest(x.T[pairs], taken)
        if stripe.errors < START_ERRORS * clustering**0.5:  # most logs end here
            return None
        columns = pairs[stripe.view].tolist()
        for start in stripe, Stripe.oval(x.T[columns], taken):
            powers = _powers(x[:, columns])[: len(start.curve)]
            curve = _sharpened(powers, taken, start)
            low, high, surprise = _widest_gap(curve @ powers, taken, usual=start.usual)
            cost = LEAST_SURPRISE + np.log(len(pairs)) + COLUMN_COST * len(curve)
            if surprise / clustering > cost:
                return cls(columns, curve, low, high)
        return None

    def contains(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the contexts x (n, d) lie in it."""
        score = self.curve @ _powers(x[:, self.columns])[: len(self.curve)]
        return np.asarray((self.low < score) & (score < self.high))


class Stripe(NamedTuple):
    """The cells of a grid that lie along a line or a circle.

    Attributes:
        errors: By how many standard errors its rows lack the action.
        view: The place of its grid among those that were searched.
        curve: A polynomial, as in `EmptyBand`, that is about the distance from its middle.
        usual: (n,), the action's rate around each row on that grid.
    """

    errors: float
    view: int
    curve: np.ndarray
    usual: np.ndarray

    @classmethod
    def emptiest(cls, views: np.ndarray, taken: np.ndarray) -> Stripe:
        """Among some `views` (m, 2, n) of the rows, by a Hough transform."""
        shape = len(views), N_CELLS, N_CELLS
        places = np.clip(views / CELL + N_CELLS / 2, 0, N_CELLS - 1).astype(np.intp)
        cells = (np.arange(len(views))[:, None] * N_CELLS + places[:, 0]) * N_CELLS + places[:, 1]
        counts = np.bincount((2 * cells + taken).ravel(), minlength=2 * np.prod(shape))
        shown = counts[1::2].reshape(shape)
        rows = shown + counts[::2].reshape(shape)

        gaps = CELL * np.subtract.outer(np.arange(N_CELLS), np.arange(N_CELLS))
        blur = np.exp(-((gaps / BLUR) ** 2) / 2)
        usual, nearby = np.full(shape, taken.mean()), blur @ rows @ blur + 1
        for _ in range(2):  # a single blur lags behind a steep logger
            usual = np.clip(usual + blur @ (shown - rows * usual) @ blur / nearby, 0, 1)
        by_cell = np.concatenate([rows * usual - shown, rows * usual * (1 - usual)])
        holds, centres, radii = _stripes()
        sums = holds @ by_cell.reshape(-1, N_CELLS**2).T.astype(np.float32)
        lacking, variance = np.hsplit(sums, 2)
        errors = lacking / np.sqrt(variance + 1)

        best, view = divmod(int(errors.argmax()), len(views))
        centre, radius = centres[best], radii[best]
        curve = np.array([centre @ centre - radius**2, *(-2 * centre), 1, 0, 1]) / (2 * radius)
        curve = curve[:3] if radius > FAR / 2 else curve
        return cls(float(errors[best, view]), view, curve, usual.ravel()[cells[view]])

    @classmethod
    def oval(cls, pair: np.ndarray, taken: np.ndarray) -> Stripe:
        """The emptiest among stretched views of one `pair` (2, n) of columns. Standardising them
        makes an oval of a ring."""
        scales = np.column_stack([STRETCHES, 1 / STRETCHES])
        found = cls.emptiest(scales[:, :, None] * pair, taken)
        return found._replace(curve=found.curve * _powers(scales)[: len(found.curve), found.view])


@cache
def _stripes() -> tuple[csc_array, np.ndarray, np.ndarray]:
    """The (s, cells) matrix of the cells that each stripe holds, and their centres and radii."""
    axis = CELL * (np.arange(N_CELLS) - (N_CELLS - 1) / 2)
    cells = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)
    angles = np.pi * np.arange(N_ANGLES) / N_ANGLES
    far = FAR * np.column_stack([np.cos(angles), np.sin(angles)])
    centres = np.vstack([cells[np.hypot(*cells.T) < CENTRE_REACH], far])
    distances = cdist(cells, centres)
    nearest = distances.min(axis=0)
    steps = ((distances - nearest) / CELL).astype(np.int32)
    n_steps = steps.max() + 1
    stripes = (steps + n_steps * np.arange(len(centres), dtype=np.int32)).ravel()
    starts = len(centres) * np.arange(len(cells) + 1, dtype=np.int32)
    holds = csc_array((np.ones(len(stripes), np.float32), stripes, starts))
    radii = nearest[:, None] + CELL * (np.arange(n_steps) + 0.5)
    return holds, centres.repeat(n_steps, axis=0), radii.ravel()


def _likely_pairs(x: np.ndarray, pair_errors: np.ndarray) -> np.ndarray:
    """(m, 2): the pairs of amounts with the largest `pair_errors`."""
    first_rows = np.sort(x[: 20 * FEWEST_GAPS], axis=0)
    is_amount = np.count_nonzero(np.diff(first_rows, axis=0), axis=0) >= FEWEST_GAPS
    pairs = np.argwhere(np.triu(np.outer(is_amount, is_amount), 1))
    return pairs[np.argsort(-pair_errors[tuple(pairs.T)], kind="stable")[:MOST_PAIRS]]


def _powers(pair: np.ndarray) -> np.ndarray:
    """(6, n): 1, a, b, a², ab and b², for the (n, 2) columns a and b."""
    a, b = pair.T.astype(float)
    return np.array([np.ones(len(pair)), a, b, a * a, a * b, b * b])


def _sharpened(powers: np.ndarray, taken: np.ndarray, start: Stripe) -> np.ndarray:
    """The curve θ in P(taken) = usual × expit((θ · powers)² / 2 − depth), by Fisher scoring."""
    fitted = np.append(start.curve / CELL, 0.0)
    for _ in range(STEPS):
        score = fitted[:-1] @ powers
        odds = score**2 / 2 - fitted[-1]
        near = odds < CERTAIN / 2  # the other rows say next to nothing of the curve
        outside = expit(np.maximum(odds[near], -CERTAIN))
        chance = np.minimum(start.usual[near] * outside, COMMONEST)
        slopes = (1 - outside) * np.vstack([score[near] * powers[:, near], -np.ones(len(chance))])
        information = (slopes * (chance / (1 - chance))) @ slopes.T + DAMPING * np.eye(len(fitted))
        step = np.linalg.solve(information, slopes @ ((taken[near] - chance) / (1 - chance)))
        fitted += step / max(1.0, np.linalg.norm(step) / (STRIDE * np.linalg.norm(fitted)))
    return fitted[:-1]


def _widest_gap(
    score: np.ndarray, taken: np.ndarray, *, usual: np.ndarray
) -> tuple[float, float, float]:
    """The two scores with the action between which most rows lie, and how unlikely that is.

    The action's chance in the gap is the least of its `usual` rate there, and its rates in as many
    rows on either side. So a dip with a soft edge is no surprise.
    """
    order = np.argsort(score)
    score, taken, usual = score[order], taken[order], usual[order]
    shown = score[taken]
    starts, ends = score.searchsorted(shown, "right"), score.searchsorted(shown)
    sizes = np.append(ends[1:] - starts[:-1], 0)
    if not (size := sizes.max()):
        return 0.0, 0.0, 0.0
    start = starts[sizes.argmax()]
    end = start + size
    below, above = taken[max(start - size, 0) : start], taken[end : end + size]
    rate = min(usual[start:end].mean(), below.sum() / size, above.sum() / size)
    low, high = (score[start - 1] + score[start]) / 2, (score[end - 1] + score[end]) / 2
    return float(low), float(high), size * row_surprise(rate, clustering=1.0)
