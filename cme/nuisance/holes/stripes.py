"""First guesses at a thin hole along a line or a curve in two columns, by a Hough transform."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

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


def stripe_guesses(
    x: np.ndarray, taken: np.ndarray, *, screen: Screen, clustering: float
) -> Iterator[Guess]:
    """The stripes of x (n, d) that most lack the action, if any does so beyond chance. The pairs of
    amounts with the largest errors in the `screen` are searched."""
    first_rows = np.sort(x[: 20 * FEWEST_GAPS], axis=0)
    is_amount = np.count_nonzero(np.diff(first_rows, axis=0), axis=0) >= FEWEST_GAPS
    pairs = np.argwhere(np.triu(np.outer(is_amount, is_amount), 1))
    pairs = pairs[np.argsort(-screen.pair_errors[tuple(pairs.T)], kind="stable")[:MOST_PAIRS]]
    if not len(pairs):
        return
    errors, best, curve = _emptiest(x.T[pairs], taken, parabolas=False)
    if errors < START_ERRORS * clustering**0.5:  # most logs end here
        return
    pair = pairs[best].tolist()
    yield Guess(View(pair, np.eye(6)[: len(curve)], {}, is_curved=True), curve, CELL)

    # A circle follows an oval or a parabola for a while, and so has shown the pair. It is stretched
    # in two sizes, in one of which a thin curve should fall within a single stripe.
    scales = STRETCH ** np.array([(size + k, size - k) for k in range(-3, 4) for size in (0, 0.75)])
    for columns, parabolas in (pair, False), (pair, True), (pair[::-1], True):
        errors, best, curve = _emptiest(scales[:, :, None] * x.T[columns], taken, parabolas)
        if errors > START_ERRORS * clustering**0.5:
            basis = np.diag(quadratic_terms(scales.T)[:, best])[: len(curve)]
            yield Guess(View(columns, basis, {}, is_curved=True), curve, CELL)


def _emptiest(
    pairs: np.ndarray, taken: np.ndarray, parabolas: bool
) -> tuple[float, int, np.ndarray]:
    """Among some (m, 2, n) `pairs` of columns: the most standard errors by which a stripe lacks the
    action, the place of its pair, and its curve."""
    shape = len(pairs), N_CELLS, N_CELLS
    places = cells_of(pairs)
    cells = (np.arange(len(pairs))[:, None] * N_CELLS + places[:, 0]) * N_CELLS + places[:, 1]
    counts = np.bincount((2 * cells + taken).ravel(), minlength=2 * np.prod(shape))
    shown = counts[1::2].reshape(shape)
    rows = shown + counts[::2].reshape(shape)

    gaps = CELL * np.subtract.outer(np.arange(N_CELLS), np.arange(N_CELLS))
    blur = np.exp(-((gaps / BLUR) ** 2) / 2)
    usual, nearby = np.full(shape, taken.mean()), blur @ rows @ blur + 1
    for _ in range(2):  # a single blur lags behind a steep logger
        usual = np.clip(usual + blur @ (shown - rows * usual) @ blur / nearby, 0, 1)
    by_cell = np.concatenate([rows * usual - shown, rows * usual * (1 - usual)])
    holds, curves = _stripes(parabolas)
    lacking, variance = np.hsplit(holds @ by_cell.reshape(-1, N_CELLS**2).T.astype(np.float32), 2)
    errors = lacking / np.sqrt(variance + 1)
    best, pair = divmod(int(errors.argmax()), len(pairs))
    n_terms = 3 + len(np.trim_zeros(curves[best, 3:], "b"))  # a line has no products
    return float(errors[best, pair]), pair, curves[best, :n_terms]


@cache
def _stripes(parabolas: bool) -> tuple[csc_array, np.ndarray]:
    """The (s, cells) matrix of the cells in each stripe, and the stripes' (s, 6) curves. They lie
    side by side along parabolas, or else along lines and around centres."""
    side = CELL * (np.arange(N_CELLS) - (N_CELLS - 1) / 2)
    terms = quadratic_terms(np.array([side.repeat(N_CELLS), np.tile(side, N_CELLS)]))
    if parabolas:
        tops, bends = side[np.abs(side) < CENTRE_REACH], (-0.9, -0.4, 0.4, 0.9)
        curves = np.array([[0, -2 * k * a, 1, k, 0, 0] for k in bends for a in tops])
        curves /= np.hypot(1, curves[:, 3:4])
    else:
        centres = terms[1:3, np.hypot(*terms[1:3]) < CENTRE_REACH].T
        lines = [[0, np.cos(t), np.sin(t), 0, 0, 0] for t in np.pi * np.arange(N_ANGLES) / N_ANGLES]
        curves = np.vstack([lines, sphere(centres)])

    is_circle = (curves[:, 3] * curves[:, 5] > 0)[:, None]
    scores = curves @ terms
    distances = np.where(is_circle, np.sqrt(np.abs(scores)), scores)
    nearest = distances.min(axis=1, keepdims=True)
    steps = np.rint((distances - nearest) / CELL).astype(np.int32)
    n_steps = steps.max() + 1
    stripes = (steps.T + n_steps * np.arange(len(curves), dtype=np.int32)).ravel()
    starts = len(curves) * np.arange(N_CELLS**2 + 1, dtype=np.int32)
    holds = csc_array((np.ones(len(stripes), np.float32), stripes, starts))
    edges = nearest + CELL * (np.arange(n_steps) + 0.5)
    curves = curves.repeat(n_steps, axis=0)
    curves[:, 0] -= np.where(is_circle, edges**2, edges).ravel()
    return holds, curves / np.where(is_circle, 2 * edges, 1).reshape(-1, 1)
