"""Features of a context and an action vector, for the kernel constant + linear + Gaussian."""

from __future__ import annotations

import numpy as np

from cme.estimation.ridge import groups_of
from cme.kernels import Gaussian
from cme.linalg.backend import Array, Backend, Cholesky, like, namespace
from cme.linalg.nystrom import Nystrom, choose_landmarks

CONSTANT, LINEAR, SMOOTH, ACTION, BILINEAR = range(5)
MAX_BILINEAR = 400


class _Smooth:
    """Centred Nyström features of a Gaussian kernel on columns of the given relevance."""

    def __init__(
        self, z: np.ndarray, relevance: np.ndarray, rank: int, rng: np.random.Generator
    ) -> None:
        shares = relevance * z.var(axis=0)
        shares = shares if shares.any() else np.ones(1)
        # With few dimensions in play the data are dense, and a narrower kernel pays.
        dimensions = shares.sum() ** 2 / np.sum(shares**2)
        width = 0.9 * np.sqrt(shares.sum() * min(1.0, dimensions / 6))
        self.bandwidth = width / np.sqrt(relevance)
        self.basis = Nystrom(Gaussian(self.bandwidth), choose_landmarks(z, rank, rng), 1e-6)
        self.centre = self.basis.columns(z[:2000]).mean(axis=0) @ self.basis.whitener

    def __call__(self, z: Array) -> Array:
        features = self.basis(z)
        features -= like(self.centre, z)
        return features


class Features:
    """Blocks: a constant; the columns; a Gaussian kernel on them. With an action vector also: a
    Gaussian kernel on it alone, and its products with the context's columns.

    `relevance` weighs each column of the context and the action in the distances. `rank` bounds
    the Gaussian block, and `most` the first three together.
    """

    def __init__(
        self,
        x: np.ndarray,
        v: np.ndarray,
        relevance: np.ndarray,
        rank: int,
        most: int,
        rng: np.random.Generator,
        products: bool = True,
    ) -> None:
        z, d = np.hstack([x, v]), x.shape[1]
        self.relevance = relevance
        self.linear = _linear_map(z, relevance, max(2 * most // 3, 1))
        self.smooth = _Smooth(z, relevance, max(min(rank, most - self.linear.shape[1]), 1), rng)
        widths = [1, self.linear.shape[1], self.smooth.basis.rank]
        self.action = None
        if v.shape[1] and products:
            self.action = _Smooth(v, relevance[d:], min(16 * v.shape[1], 96), rng)
            kept = min(v.shape[1], max(int(MAX_BILINEAR**0.5), MAX_BILINEAR // d))
            self.right = _linear_map(v, relevance[d:], kept)
            self.left = _linear_map(x, relevance[:d], MAX_BILINEAR // kept, weigh=True)
            widths += [self.action.basis.rank, self.left.shape[1] * self.right.shape[1]]
        self.blocks = np.repeat(np.arange(len(widths)), widths)

    @property
    def width(self) -> int:
        return len(self.blocks)

    def __call__(self, x: Array, v: Array) -> Array:
        xp = namespace(x)
        z = xp.concat([x, v], axis=1) if v.shape[1] else x
        parts = [xp.full_like(x[:, :1], 3.0), z @ like(self.linear, z), self.smooth(z)]
        if self.action is not None:
            pairs = (x @ like(self.left, x))[:, :, None] * (v @ like(self.right, v))[:, None, :]
            parts += [self.action(v), xp.reshape(pairs, (x.shape[0], -1))]
        return xp.concat(parts, axis=1)

    def on_host(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self(Backend().put(x), Backend().put(v))


def _linear_map(z: np.ndarray, relevance: np.ndarray, most: int, weigh: bool = False) -> np.ndarray:
    """A matrix that takes z to at most `most` features of total variance 1. Where columns must
    go, it keeps the leading principal directions of the relevance-weighted ones."""
    matrix = np.diag(np.sqrt(relevance)) if weigh or z.shape[1] > most else np.eye(z.shape[1])
    z = z[:5000]
    if z.shape[1] > most:
        matrix = matrix @ np.linalg.svd(z[:2000] @ matrix, full_matrices=False)[2][:most].T
    return matrix / (np.sqrt(np.sum((z @ matrix).var(axis=0))) or 1.0)


def relevance_of(
    x: np.ndarray, v: np.ndarray, cells: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """How much each column matters: the mean squared slope of a pilot fit along it.

    The pilot fits the outcomes and their spread. Every column keeps a floor, since one that moves
    the outcome a little may move the logger a lot.
    """
    z, d = np.hstack([x, v]), x.shape[1]
    pilot = Features(x, v, np.ones(z.shape[1]), 128, 512, rng, products=False)
    spread = np.abs(y - np.median(y, axis=0))
    Y = np.hstack([y, 0.5 * (spread - spread.mean(axis=0))])
    phi, ridge = pilot.on_host(x, v), np.array([1e-3, 1.0, 0.3])[pilot.blocks]
    shared = Cholesky(phi.T @ phi, ridge).solve(phi.T @ Y)
    basis, slopes = pilot.smooth.basis, np.zeros(z.shape[1])
    for _, rows in groups_of(cells):
        fitted, own = shared, phi[rows]
        if 30 <= len(rows) < len(z):
            fitted = shared + Cholesky(own.T @ own, 3 * ridge).solve(
                own.T @ (Y[rows] - own @ shared)
            )
        columns = basis.columns(z[rows])
        for beta in fitted.T:
            pull = columns * (basis.whitener @ beta[pilot.blocks == SMOOTH])
            slope = pull @ basis.landmarks - pull.sum(axis=1, keepdims=True) * z[rows]
            slope = slope / pilot.smooth.bandwidth**2 + pilot.linear @ beta[pilot.blocks == LINEAR]
            slopes += np.sum(slope**2, axis=0)
    varies = np.ptp(z, axis=0) > 0
    relevance = 0.05 + (0.95 * slopes / slopes[varies].mean() if slopes[varies].any() else slopes)
    if v.shape[1]:  # the action is what the question is about
        relevance[d:] *= max(1.0, 0.25 * relevance[:d].sum() / relevance[d:].sum())
    return relevance
