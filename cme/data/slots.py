"""Cuts the calendar into *slots*, such as weekend evenings, in which the rows are alike.

It is a regression tree on the calendar's cycles. Each split takes an arc out of one cycle, as in
circular binary segmentation (Olshen and others, 2004).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cme.data.units import by_cluster, means_within

BINS = 48  # of a cycle: in a day they are half hours
SPLIT_ERRORS = 4.0  # standard errors; the best of a cycle's arcs seldom passes it by chance
ROUNDING = 1e-6  # of a bin, or of one row's variance: less is an error of rounding


def calendar_slots(
    cycles: Sequence[np.ndarray], values: np.ndarray, *, weights: np.ndarray, stretches: np.ndarray
) -> np.ndarray:
    """(n,): each row's slot, numbered from 0. Within a slot and one of the `stretches` of time,
    no column of the (n, m) `values` changes with any cycle beyond chance.

    Each of the `cycles` says how far each row lies through it, from 0 to 1.
    """
    bins = [(BINS * place + ROUNDING).astype(int) % BINS for place in cycles]
    slots = np.zeros(len(values), int)
    waiting = [np.arange(len(values))] if bins else []
    n_slots = 0
    while waiting:
        rows = waiting.pop()
        deviations = values[rows] - means_within(stretches[rows], values[rows], weights[rows])
        arcs = [_best_arc(each[rows], deviations, weights[rows]) for each in bins]
        errors, is_inside = max(arcs, key=lambda arc: arc[0])
        if errors > SPLIT_ERRORS:
            waiting += [rows[is_inside], rows[~is_inside]]
        else:
            slots[rows] = n_slots
            n_slots += 1
    return slots


def _best_arc(
    bins: np.ndarray, deviations: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """The run of `bins` in which a column of the centred (n, m) `deviations` lies the most standard
    errors from 0: so many errors, and which rows are inside it.

    An arc with a share s of the weight has a sum of variance (1 − s)² Q + s² Q', where Q and Q' are
    the sums of squares inside and outside. Since a short arc may show none of a rare event, that
    is raised to at least s (1 − s) (Q + Q').
    """
    terms = deviations * weights[:, None]
    starts, ends = np.triu_indices(BINS, k=1)

    def over_arcs(columns: np.ndarray) -> np.ndarray:
        running = np.cumsum(by_cluster(columns, bins, count=BINS), axis=0)
        return running[ends] - running[starts]

    share = over_arcs(weights[:, None]) / (weights.sum() or 1.0)
    inside, total = over_arcs(terms**2), np.sum(terms**2, axis=0)
    variances = (1 - share) ** 2 * inside + share**2 * (total - inside)
    variances = np.maximum(variances, share * (1 - share) * total)
    errors = np.abs(over_arcs(terms)) / np.sqrt(np.where(variances > ROUNDING, variances, np.inf))
    best = errors.max(axis=1).argmax()
    return float(errors.max()), (starts[best] < bins) & (bins <= ends[best])
