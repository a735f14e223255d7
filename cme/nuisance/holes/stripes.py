"""First guesses at a thin hole along a line or a curve in two columns, by a Hough transform.

The rows are counted on a grid. A *stripe* is the set of cells between two neighbouring level curves
of a line, a circle or a parabola, and there are some thousands. One sparse product gives, for each,

    z = Σ (expected − observed rows with the action) / √(Σ variance + 1)

over its cells. The stripe with the largest z is the guess.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from cme.nuisance.holes.screen import Screen
from cme.nuisance.holes.views import CELL, N_CELLS, Guess, View, cells_of, quadratic_terms, sphere

BLUR = 0.65  # in standard deviations, over which the action's usual rate is averaged
N_ANGLES = 40  # of the straight stripes
CENTRE_REACH = 1.4  # in standard deviations, within which circles and parabolas are centred
MOST_PAIRS = 10  # of columns; that is all of them among five
FEWEST_GAPS = 10  # between a column's first values; with fewer, a band is a few boxes
START_ERRORS = 4.2  # standard errors; the emptiest stripe seldom gets there by chance
STRETCH = 1.12  # of one column against the other, up to three times over
BENDS = (-0.9, -0.4, 0.4, 0.9)  # of the parabolas: k in b = −k (a − top)² + constant


class _Stripe(NamedTuple):
    """A stripe's `errors` z, the place of its `pair` of columns, and its `curve` as in `Guess`."""

    errors: float
    pair: int
    curve: np.ndarray


def stripe_guesses(
    x: np.ndarray, taken: np.ndarray, *, screen: Screen, clustering: float
) -> Iterator[Guess]:
    """The stripes of x (n, d) that most lack the action, if any does so beyond chance."""
    pairs = _pairs_to_search(x, screen)
    if not len(pairs):
        return
    least_errors = START_ERRORS * clustering**0.5
    stripe = _emptiest(x.T[pairs], taken, parabolas=False)
    if stripe.errors < least_errors:  # most logs end here
        return
    pair = pairs[stripe.pair].tolist()
    yield _guess(stripe, columns=pair, scales=np.ones(2))

    # A circle follows an oval or a parabola for a while, and so has shown the pair. It is stretched
    # in two sizes, in one of which a thin curve should fall within a single stripe.
    scales = STRETCH ** np.array([(size + k, size - k) for k in range(-3, 4) for size in (0, 0.75)])
    for columns, parabolas in (pair, False), (pair, True), (pair[::-1], True):
        stretched = scales[:, :, None] * x.T[columns]
        stripe = _emptiest(stretched, taken, parabolas=parabolas)
        if stripe.errors > least_errors:
            yield _guess(stripe, columns=columns, scales=scales[stripe.pair])


def _pairs_to_search(x: np.ndarray, screen: Screen) -> np.ndarray:
    """(m, 2): the pairs of amounts with the largest errors in the `screen`."""
    first_rows = np.sort(x[: 20 * FEWEST_GAPS], axis=0)
    is_amount = np.count_nonzero(np.diff(first_rows, axis=0), axis=0) >= FEWEST_GAPS
    pairs = np.argwhere(np.triu(np.outer(is_amount, is_amount), 1))
    errors = screen.pair_errors[pairs[:, 0], pairs[:, 1]]
    return pairs[np.argsort(-errors, kind="stable")[:MOST_PAIRS]]


def _guess(stripe: _Stripe, *, columns: list[int], scales: np.ndarray) -> Guess:
    """For a stripe that was found in two `columns` times their `scales`."""
    basis = np.diag(quadratic_terms(scales[:, None])[:, 0])[: len(stripe.curve)]
    view = View(columns, basis, quantiles={}, is_curved=True)
    return Guess(view, stripe.curve, width=CELL)


def _emptiest(pairs: np.ndarray, taken: np.ndarray, *, parabolas: bool) -> _Stripe:
    """The stripe that most lacks the action, among some (m, 2, n) `pairs` of columns."""
    rows, shown = _counts_on_grids(pairs, taken)
    rate = _usual_rate(rows, shown, overall=taken.mean())
    lacking, variance = rows * rate - shown, rows * rate * (1 - rate)

    holds, curves = _stripes(parabolas)
    by_cell = np.concatenate([lacking, variance]).reshape(-1, N_CELLS**2).T.astype(np.float32)
    lacking, variance = np.hsplit(holds @ by_cell, 2)  # now (stripes, m)
    errors = lacking / np.sqrt(variance + 1)
    best, pair = divmod(int(errors.argmax()), len(pairs))
    n_terms = 3 + len(np.trim_zeros(curves[best, 3:], "b"))  # a line has no products
    return _Stripe(float(errors[best, pair]), pair, curve=curves[best, :n_terms])


def _counts_on_grids(pairs: np.ndarray, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows in each cell of each pair's grid, (m, side, side); and those with the action."""
    shape = len(pairs), N_CELLS, N_CELLS
    places = cells_of(pairs)
    cells = (np.arange(len(pairs))[:, None] * N_CELLS + places[:, 0]) * N_CELLS + places[:, 1]
    counts = np.bincount((2 * cells + taken).ravel(), minlength=2 * np.prod(shape))
    without, shown = counts[::2].reshape(shape), counts[1::2].reshape(shape)
    return without + shown, shown


def _usual_rate(rows: np.ndarray, shown: np.ndarray, *, overall: float) -> np.ndarray:
    """The action's rate about each cell, by a Gaussian smoother that is too wide to see a stripe.

    The smoother is applied again to its own residuals, since one pass lags behind a steep logger.
    """
    gaps = CELL * np.subtract.outer(np.arange(N_CELLS), np.arange(N_CELLS))
    blur = np.exp(-((gaps / BLUR) ** 2) / 2)
    nearby_rows = blur @ rows @ blur + 1
    rate = np.full(rows.shape, overall)
    for _ in range(2):
        rate = np.clip(rate + blur @ (shown - rows * rate) @ blur / nearby_rows, 0, 1)
    return rate


@cache
def _stripes(parabolas: bool) -> tuple[csc_array, np.ndarray]:
    """The (s, cells) indicators of the cells in each stripe, and the stripes' (s, 6) curves. They
    lie side by side along parabolas, or else along lines and around centres."""
    side = CELL * (np.arange(N_CELLS) - (N_CELLS - 1) / 2)
    terms = quadratic_terms(np.array([side.repeat(N_CELLS), np.tile(side, N_CELLS)]))
    families = _parabolas(side) if parabolas else _lines_and_circles(points=terms[1:3])

    # A family's stripes are numbered by their distance from its first, in steps of one cell.
    is_circle = (families[:, 3] * families[:, 5] > 0)[:, None]
    scores = families @ terms  # (families, cells); a circle's is a squared distance
    distances = np.where(is_circle, np.sqrt(np.abs(scores)), scores)
    nearest = distances.min(axis=1, keepdims=True)
    steps = np.rint((distances - nearest) / CELL).astype(np.int32)
    n_steps = steps.max() + 1

    # Each cell lies in one stripe of every family.
    stripes = (steps.T + n_steps * np.arange(len(families), dtype=np.int32)).ravel()
    first_of_cell = len(families) * np.arange(N_CELLS**2 + 1, dtype=np.int32)
    holds = csc_array((np.ones(len(stripes), np.float32), stripes, first_of_cell))

    # A stripe's curve is 0 at its outer edge. For a circle, r − edge ≈ (r² − edge²) / (2 edge).
    edges = nearest + CELL * (np.arange(n_steps) + 0.5)
    curves = families.repeat(n_steps, axis=0)
    curves[:, 0] -= np.where(is_circle, edges**2, edges).ravel()
    return holds, curves / np.where(is_circle, 2 * edges, 1).reshape(-1, 1)


def _lines_and_circles(points: np.ndarray) -> np.ndarray:
    """On the `quadratic_terms` of (a, b): a cos θ + b sin θ for each angle θ, and the squared
    distance from each of the central ones among the grid's (2, cells) `points`."""
    angles = np.pi * np.arange(N_ANGLES) / N_ANGLES
    lines = [[0, np.cos(angle), np.sin(angle), 0, 0, 0] for angle in angles]
    centres = points[:, np.hypot(points[0], points[1]) < CENTRE_REACH].T
    return np.vstack([lines, sphere(centres)])


def _parabolas(side: np.ndarray) -> np.ndarray:
    """On the `quadratic_terms` of (a, b): (b + k a² − 2 k top · a) / √(1 + k²), for each of the
    `BENDS` k and each central top along the grid's `side`."""
    tops = side[np.abs(side) < CENTRE_REACH]
    curves = np.array([[0, -2 * k * top, 1, k, 0, 0] for k in BENDS for top in tops])
    return np.asarray(curves / np.hypot(1, curves[:, 3:4]))
