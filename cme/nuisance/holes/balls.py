"""First guesses at a round hole in two or three columns, such as a disc on a map."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cme.nuisance.holes.evidence import PROMISE, least_surprise, row_surprise
from cme.nuisance.holes.views import Guess, View, skewed_columns, sphere

PAIR_ERRORS = 3.0  # standard errors by which a pair's cells must differ, for it to be searched
MOST_CENTRES = 200  # a hole of 2% holds 4 of them or more


def ball_guesses(
    x: np.ndarray, taken: np.ndarray, *, pair_errors: np.ndarray, clustering: float
) -> Iterator[Guess]:
    """The fullest balls about a row of x (n, d) that hold no row with the action, if beyond chance.
    The columns with the largest (d, d) `pair_errors` are searched."""
    for columns in _likely_columns(pair_errors):
        k = len(columns)
        basis = np.eye((k + 1) * (k + 2) // 2)
        view = View(columns, basis, skewed_columns(x[:, columns]), is_curved=True)
        terms = view(x).astype(np.float32)
        curves = sphere(terms[1 : 1 + k, ~taken].T[:MOST_CENTRES]).astype(np.float32)
        squares = (curves @ terms[:, taken]).min(axis=1)  # of the radii
        inside = curves @ terms[:, ~taken] < 0.99 * squares[:, None]
        surprise = inside.sum(axis=1) * row_surprise(taken.mean(), clustering) * (squares > 1e-4)
        for _ in range(2):
            best = surprise.argmax()
            if surprise[best] > PROMISE * least_surprise(len(terms) - 1):
                curve = curves[best] - squares[best] * basis[0]
                yield Guess(view, curve / (2 * squares[best] ** 0.5), np.inf)
                surprise[inside[:, inside[best]].any(axis=1)] = 0  # the next must lie apart


def _likely_columns(pair_errors: np.ndarray) -> list[list[int]]:
    """Up to two pairs of columns whose errors are beyond chance. Each is given alone, and with the
    best third column."""
    errors, d = pair_errors.copy(), len(pair_errors)
    spans = []
    for _ in range(min(2, d // 2)):
        if not errors.max() > PAIR_ERRORS:
            break
        pair = list(divmod(int(errors.argmax()), d))
        with_both = errors[pair].sum(axis=0)
        spans.append(pair)
        if np.isfinite(with_both.max()):
            spans.append([*pair, int(with_both.argmax())])
        errors[pair] = errors[:, pair] = -np.inf
    return spans
