"""Features of a context and an action vector, for the kernel constant + linear + Gaussian."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.kernels import Gaussian
from cme.linalg.backend import Array, Backend, exp_in_place, like, namespace
from cme.linalg.nystrom import Nystrom, choose_landmarks

CONSTANT, LINEAR, SMOOTH, CURVES, ACTION, BILINEAR = range(6)
MAX_BILINEAR = 400
KNOTS = np.linspace(-2.8, 2.8, 9)


@dataclass(frozen=True)
class Geometry:
    """For the columns of the context and the action: each one's weight in distances, and (as
    columns) the directions along which the outcome gets a curve of its own."""

    relevance: np.ndarray
    directions: np.ndarray


def bumps(indices: Array) -> Array:
    """(n, k) standardised numbers as (n, k · knots) Gaussian bumps."""
    gaps = indices[:, :, None] - like(KNOTS, indices)
    return namespace(gaps).reshape(
        exp_in_place(-gaps * gaps), (gaps.shape[0], gaps.shape[1] * len(KNOTS))
    )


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
    """Blocks: a constant; the columns; a Gaussian kernel on them; curves along single directions.
    With an action vector also: a Gaussian kernel on it alone, and its products with the context.

    `rank` bounds the Gaussian block, and `most` the first four together.
    """

    def __init__(
        self,
        x: np.ndarray,
        v: np.ndarray,
        geometry: Geometry,
        rank: int,
        most: int,
        rng: np.random.Generator,
        products: bool = True,
    ) -> None:
        z, d = np.hstack([x, v]), x.shape[1]
        self.relevance = relevance = geometry.relevance
        self.linear = _linear_map(z, relevance, max(2 * most // 3, 1))
        room = most - self.linear.shape[1]
        self.directions = geometry.directions[:, : room // 2 // len(KNOTS)]
        self.curve_centre = bumps(z @ self.directions).mean(axis=0)
        curves = len(self.curve_centre)
        self.smooth = _Smooth(z, relevance, max(min(rank, room - curves), 1), rng)
        widths = [1, self.linear.shape[1], self.smooth.basis.rank, curves]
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
        parts.append(0.5 * (bumps(z @ like(self.directions, z)) - like(self.curve_centre, z)))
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
