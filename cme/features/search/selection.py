"""Which terms earn their place: forward selection and backward pruning, on a Gram matrix.

Each term's coefficients have a normal prior, whose size is the likeliest one. A term's *evidence*
is the log of the ratio of marginal likelihoods with it and without. For the Gram matrix S and the
products b = Φᵀr that are left once the other terms are regressed out, and a ridge penalty λ:

    evidence = ½ bᵀ(S + λI)⁻¹b / σ² − ½ log det(I + S / λ)

A term stays if that exceeds its *cost*: the log of the number of like terms that were searched.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from math import log1p

import numpy as np

from cme.compute.cholesky import Cholesky

# The prior's share of the noise variance runs from next to none to several times the whole.
LEAST_PENALTY = 0.03
MOST_PENALTY = 3_000.0
PENALTIES = np.geomspace(LEAST_PENALTY, MOST_PENALTY, 11)
LINE_PENALTY = 3.0  # in rows, on the columns that every fit holds
ROUNDING = 1e-5  # of the target's variance: float32 sums cannot tell less from none


@dataclass(frozen=True)
class Entry:
    """A term's `rows` of the Gram matrix, and its `cost`. The noise that its features see is
    `inflation` times the average."""

    rows: slice
    cost: float
    inflation: float


def evidence(gram: np.ndarray, cross: np.ndarray, noise: float) -> tuple[float, float]:
    """A term's greatest evidence over the penalties, and the penalty λ that gives it.

        evidence = ½ bᵀ(S + λI)⁻¹b / σ² − ½ log det(I + S / λ)

    S is its `gram` (k, k), b its `cross` (k,) and σ² the `noise`.
    """
    if len(gram) == 1:  # the best λ has a closed form
        size = max(gram.item(), 0.0)
        square = cross.item() ** 2 / noise
        penalty = size**2 / (square - size) if square > size else np.inf
        penalty = min(max(penalty, LEAST_PENALTY), MOST_PENALTY)
        return 0.5 * (square / (size + penalty) - log1p(size / penalty)), penalty
    sizes, axes = np.linalg.eigh(gram)
    totals = np.maximum(sizes, 0) + PENALTIES[:, None]
    fits = (cross @ axes) ** 2 / totals / noise
    evidences = 0.5 * np.sum(fits - np.log(totals / PENALTIES[:, None]), axis=1)
    return float(evidences.max()), float(PENALTIES[evidences.argmax()])


def select(
    gram: np.ndarray,
    cross: np.ndarray,
    square: float,
    *,
    n_rows: int,
    n_fixed: int,
    entries: Sequence[Entry],
    most_features: int,
) -> dict[int, float]:
    """The numbers of the `entries` that earn their place, each with its penalty.

    `gram`, `cross` and `square` are ΦᵀΦ, Φᵀy and yᵀy. The first `n_fixed` features are always in
    the fit, and the chosen terms add at most `most_features`. The term whose evidence most exceeds
    its cost enters first, and those that are refused get a second look at the end.
    """
    fit = _Forward(gram, cross, square, n_rows)
    fit.add(slice(0, n_fixed), LINE_PENALTY)
    chosen: dict[int, float] = {}
    # A term's evidence seldom grows as others enter, so an old value is checked only when it leads.
    queue = [(-np.inf, number) for number in range(len(entries))]
    refused: list[tuple[float, int]] = []
    is_second_look = False
    while queue or not is_second_look:
        if not queue:
            queue = sorted(refused)
            is_second_look = True
            continue
        _, number = heapq.heappop(queue)
        rows = entries[number].rows
        if fit.width - n_fixed + rows.stop - rows.start > most_features:
            continue
        term_evidence, penalty = fit.evidence(entries[number])
        gain = term_evidence - entries[number].cost
        if gain <= 0:
            refused.append((-gain, number))
        elif queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, number))
        else:
            fit.add(rows, penalty)
            chosen[number] = penalty
    return _pruned(chosen, gram, cross=cross, noise=fit.noise, n_fixed=n_fixed, entries=entries)


class _Forward:
    """A ridge fit that grows a term at a time. `explained` holds the Cholesky factor's columns so
    far, one a row, so that gram − explainedᵀ explained is what the fit leaves of each feature."""

    def __init__(self, gram: np.ndarray, cross: np.ndarray, square: float, n_rows: int) -> None:
        self.gram = gram
        self.cross = cross.copy()
        self.square = square
        self.n_rows = n_rows
        self.explained = np.empty_like(gram)
        self.width = 0
        self.least_noise = ROUNDING * square / n_rows

    @property
    def noise(self) -> float:
        """σ², the mean square of the fit's residuals."""
        return max(self.square / self.n_rows, self.least_noise)

    def evidence(self, entry: Entry) -> tuple[float, float]:
        """A term's evidence and its best penalty, given the terms that are in the fit."""
        known = self.explained[: self.width, entry.rows]
        left = self.gram[entry.rows, entry.rows] - known.T @ known
        cross = self.cross[entry.rows]
        return evidence(left, cross, self.noise * entry.inflation)

    def add(self, rows: slice, penalty: float) -> None:
        """Adds the features at these `rows` of the Gram matrix, by one block step of Cholesky."""
        known = self.explained[: self.width]
        left = self.gram[rows] - known[:, rows].T @ known
        sizes, axes = np.linalg.eigh(left[:, rows])
        whitener = (axes / np.sqrt(np.maximum(sizes, 0) + penalty)).T
        new = whitener @ left
        fitted = whitener @ self.cross[rows]
        self.explained[self.width : self.width + len(new)] = new
        self.width += len(new)
        self.cross -= fitted @ new
        self.square -= float(fitted @ fitted)


def _pruned(
    chosen: dict[int, float],
    gram: np.ndarray,
    cross: np.ndarray,
    noise: float,
    n_fixed: int,
    entries: Sequence[Entry],
) -> dict[int, float]:
    """The chosen terms, less those that later ones made needless. The weakest go first.

    With C = (ΦᵀΦ + Λ)⁻¹ and coefficients β, a term's evidence given all the others is
    ½ βᵀC⁻¹β / σ² + ½ log det(λC), on its own part of each.
    """
    if not chosen:
        return {}
    is_used = np.arange(len(gram)) < n_fixed
    penalties = np.full(len(gram), LINE_PENALTY)
    for number, penalty in chosen.items():
        is_used[entries[number].rows] = True
        penalties[entries[number].rows] = penalty
    used = np.flatnonzero(is_used)
    covariance = Cholesky(gram[np.ix_(used, used)], penalties[used]).inverse()
    beta = covariance @ cross[used]
    kept = dict(chosen)
    places = {}  # of each term, among the used features
    for number in chosen:
        rows = entries[number].rows
        places[number] = slice(used.searchsorted(rows.start), used.searchsorted(rows.stop))

    def gain(number: int) -> float:
        """A term's evidence given all the others, less its cost."""
        span = places[number]
        entry = entries[number]
        fit = beta[span] @ np.linalg.solve(covariance[span, span], beta[span])
        size = np.linalg.slogdet(chosen[number] * covariance[span, span])[1]
        return 0.5 * (fit / (noise * entry.inflation) + size) - entry.cost

    for first_gain, number in sorted((gain(number), number) for number in chosen):
        if first_gain < 0 and gain(number) < 0:
            # Dropping a term is conditioning on its coefficients being 0.
            span = places[number]
            slopes = np.linalg.solve(covariance[span, span], covariance[span])
            beta = beta - beta[span] @ slopes
            covariance = covariance - covariance[:, span] @ slopes
            del kept[number]
    return kept
