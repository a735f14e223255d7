"""A hole past a cut on a sum or a ratio of columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtr

from cme.nuisance.holes.evidence import COMMONEST, LEAST_SURPRISE

EDGE_COLUMNS = 12  # in a half-space, since a rule reads few
EDGE_STEPS = 12  # of Fisher scoring; a sharp edge soon shows as one
FIRST_EDGE = 1.5  # in standard deviations: the search starts from an edge around the outer 7%
FIRST_SLOPE = 3.0  # in log odds a standard deviation, which makes that edge a soft one
DAMPING = 0.01  # in rows, since a sharp edge's slope has no limit
CERTAIN = 15  # log odds; past it, float32 products grow so small that they are slow
STRIDE = 0.3  # of the coefficients' length: a longer step overshoots the edge of a large hole
SKEWED = 1.0  # past this skewness, a column is more likely in a ratio than in a sum
NORMAL_SCORES = np.linspace(-3.5, 3.5, 29)  # at which a skewed column's quantiles are kept
COLUMN_COST = 3.5
"""In nats. For each column, a free direction can leave out about a row, and it can also crowd the
edge with rows that show the action."""


def _edge_normals(x: np.ndarray, taken: np.ndarray) -> Iterator[np.ndarray]:
    """Directions in which the action looks to be cut off.

    One search starts where a linear trend's residuals bend down most, which finds a hole that
    lies against the trend. The other climbs toward the cap that most lacks the action.
    """
    std = x.std(axis=0)
    rate = taken.mean()
    shift = np.abs((taken - rate) @ x) / np.where(std > 0, std, np.inf)
    used = np.argsort(-shift, kind="stable")[:EDGE_COLUMNS]
    z = x[:, used] - x[:, used].mean(axis=0)
    values, axes = np.linalg.eigh(z.T @ z / len(z))
    kept = values > 1e-8 * max(values[-1], 1)  # a fainter direction is collinear
    if kept.sum() < 2 or not 0 < rate < 1:  # a box will do
        return
    whitener = axes[:, kept] / np.sqrt(values[kept])
    z = z @ whitener

    residuals = taken - rate - z @ (taken @ z / len(z))
    bend = np.linalg.eigh((z.T * residuals) @ z)[1][:, 0]
    bend *= -np.sign(residuals @ (z @ bend) ** 3)
    cap = np.zeros(len(bend))
    for _ in range(7):
        cap = ((rate - taken) * expit(FIRST_SLOPE * (z @ cap - FIRST_EDGE))) @ z
        cap /= np.linalg.norm(cap) or 1.0
    for start in bend, cap:
        yield np.bincount(used, whitener @ _edge(z, taken, start), x.shape[1])


def _edge(z: np.ndarray, taken: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The outward normal of the edge in P(taken) = expit(trend · [1, z]) × expit(edge · [1, z]).

    Both factors are fitted by Fisher scoring, on whitened rows z (n, d). The steeper one is the
    edge.
    """
    z = np.array([np.ones(len(z)), *z.T], np.float32)  # a column a row, so that loops are long
    trend = np.append(logit(taken.mean()), 0 * start)
    both = np.array([trend, FIRST_SLOPE * np.append(FIRST_EDGE, -start)])
    for _ in range(EDGE_STEPS):
        parts = expit(np.clip(both.astype(np.float32) @ z, -CERTAIN, CERTAIN))
        chance = np.minimum(parts[0] * parts[1], COMMONEST)
        slopes = ((1 - parts)[:, None] * z).reshape(both.size, -1)  # of the log of the chance
        information = (slopes * (chance / (1 - chance))) @ slopes.T + DAMPING * np.eye(both.size)
        score = slopes @ ((taken - chance) / (1 - chance))
        step = np.linalg.solve(information, score).reshape(both.shape)
        both += step / max(1.0, np.linalg.norm(step) / (STRIDE * np.linalg.norm(both)))
    return -max(both[:, 1:], key=np.linalg.norm)


def _surprise(along: np.ndarray, taken: np.ndarray) -> float:
    """How unlikely it is, in nats, that no row past the last one with the action shows it.

    The action's chance there is the lesser of two: its rate in as many rows just short of the
    edge, and what the other rows' logistic trend leads to. A fitted direction is a little off, so
    the few nearest rows are partly in the hole, and cannot judge the edge alone.
    """
    past = along > along[taken].max()
    if not past.any():
        return 0.0
    line = np.array([np.ones(len(along)), (along - along.mean()) / along.std()])
    short = line[:, ~past]
    seen = taken[~past]
    beta = np.zeros(2)
    for _ in range(5):  # Newton's steps for the logistic trend
        chance = expit(beta @ short)
        information = (short * chance * (1 - chance)) @ short.T + DAMPING * np.eye(2)
        beta += np.linalg.solve(information, short @ (seen - chance))
    near = seen[np.argsort(-short[1], kind="stable")[1 : 1 + past.sum()]].sum() / past.sum()
    return float(-np.log1p(-np.minimum(expit(beta @ line[:, past]), min(near, COMMONEST))).sum())


def straightened(x: np.ndarray, quantiles: dict[int, np.ndarray]) -> np.ndarray:
    """x with normal scores in place of some columns. Like logarithms, they make a ratio a sum."""
    x = x.copy() if quantiles else x
    for column, knots in quantiles.items():
        x[:, column] = np.interp(x[:, column], knots, NORMAL_SCORES)
    return x


def skewed_columns(x: np.ndarray) -> dict[int, np.ndarray]:
    """The quantiles of each skewed column that is an amount."""
    centred = x - x.mean(axis=0)
    squares = centred * centred
    lean = np.abs(np.mean(squares * centred, axis=0)) > SKEWED * squares.mean(axis=0) ** 1.5
    found = {int(j): np.quantile(x[:, j], ndtr(NORMAL_SCORES)) for j in np.flatnonzero(lean)}
    return {j: knots for j, knots in found.items() if 2 * len(np.unique(knots)) > len(knots)}


@dataclass(frozen=True)
class HalfSpace:
    """The contexts with x · `normal` > `bound`.

    The columns that have `quantiles` are first replaced by their normal scores. `column` is the one
    that counts most.
    """

    quantiles: dict[int, np.ndarray]
    normal: np.ndarray
    bound: float
    column: int

    @classmethod
    def fit(cls, x: np.ndarray, taken: np.ndarray, clustering: float) -> HalfSpace | None:
        """The half-space whose lack of the action is least likely, if any is beyond chance."""
        best = None
        most = -np.inf
        skewed = skewed_columns(x)
        for quantiles in [{}, skewed] if skewed else [{}]:
            z = straightened(x, quantiles)
            for normal in _edge_normals(z, taken):
                along = z @ normal
                surprise = _surprise(along, taken) / clustering
                if surprise > max(most, LEAST_SURPRISE + COLUMN_COST * np.count_nonzero(normal)):
                    last = along[taken].max()
                    column = np.argmax(np.abs(normal) * z.std(axis=0))
                    bound = float(last + along[along > last].min()) / 2
                    best = cls(quantiles, normal, bound, int(column))
                    most = surprise
        return best

    def contains(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the contexts x (n, d) lie in it."""
        return straightened(x, self.quantiles) @ self.normal > self.bound
