"""The default features of a context and an action vector: constant + linear + Gaussian."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cme.compute.backend import Array, exp_in_place, like, namespace, side_by_side
from cme.compute.blocks import row_slices
from cme.compute.nystrom import Nystrom, choose_landmarks
from cme.compute.products import FeatureMap, Mixing
from cme.features.terms import column_products
from cme.kernels import Gaussian

CONSTANT, LINEAR, SMOOTH, CURVES, ACTION, BILINEAR = range(6)
INTERCEPT = 3.0  # the constant feature; larger than the rest, so that a penalty holds it less
KNOTS = np.linspace(-2.8, 2.8, 9)  # unit-width bumps that overlap, over 99.5% of a normal
CURVE_SCALE = 0.5  # so that a few curves together weigh as one block
BANDWIDTH = 0.9  # of the points' root mean square distance from their centre
DENSE_DIMENSIONS = 6  # with fewer in play the data are dense, and a narrower kernel pays
TOLERANCE = 1e-6  # of the largest eigenvalue; fainter features are lost in float32
WELL_CONDITIONED = 3e-3  # a least eigenvalue at which float32 sums can be whitened afterwards
LINEAR_SHARE = 2 / 3  # of the room for features, at most
CURVE_SHARE = 1 / 2  # of the room that the linear block leaves, at most
MAX_BILINEAR = 400  # products of context and action; the sums grow as the square of the width
ACTION_RANK = 16  # landmarks for each dimension of the action
MAX_ACTION_RANK = 96  # and in all
FLOOR = 0.05  # of the mean relevance: a column may move the outcome little, and the action a lot
ACTION_SHARE = 0.25  # the action's least relevance, against the whole context's
SCALE_ROWS = 5_000  # enough to fix a scale
FUSED_AT_ONCE = 64  # features, so that they are still in the cache for their exponential
AXIS_ROWS = 2_000  # enough to fix a centre, or principal axes


@dataclass(frozen=True)
class Geometry:
    """How the d + p columns of [context, action vector] enter the features.

    `relevance` (d + p,) is each column's weight in the Gaussian kernel's distances. Each column of
    `directions` (d + p, k) is one along which the outcome gets a curve of its own.
    """

    relevance: np.ndarray
    directions: np.ndarray

    @classmethod
    def plain(cls, relevance: np.ndarray) -> Geometry:
        """The geometry with this relevance and no curves."""
        return cls(relevance, np.empty((len(relevance), 0)))

    @classmethod
    def of(
        cls, sizes: np.ndarray, z: np.ndarray, n_context: int, directions: np.ndarray
    ) -> Geometry:
        """Relevance in proportion to the `sizes` of the columns' effects, above a floor.

        `z` holds some rows of [context, action vector]. Its constant columns are ignored.
        """
        varying = sizes[np.ptp(z, axis=0) > 0]
        relevance = FLOOR + (1 - FLOOR) * sizes / (varying.mean() if varying.any() else np.inf)
        context = relevance[:n_context]
        action = relevance[n_context:]
        if len(action):  # the action is what the question is about
            action *= max(1.0, ACTION_SHARE * context.sum() / action.sum())
        return cls(relevance, directions)


def bumps(indices: Array) -> Array:
    """(n, k) standardised numbers as (n, k · knots) Gaussian bumps."""
    n, k = indices.shape
    gaps = side_by_side([indices]).T[:, None, :] - like(KNOTS[:, None], indices)
    gaps *= -gaps
    return namespace(gaps).reshape(exp_in_place(gaps), (k * len(KNOTS), n)).T


@dataclass(frozen=True)
class GaussianFeatures:
    """Centred Nyström features of a Gaussian kernel on columns of the given relevance."""

    bandwidth: np.ndarray
    basis: Nystrom
    centre: np.ndarray

    @classmethod
    def fit(
        cls, z: np.ndarray, relevance: np.ndarray, rank: int, rng: np.random.Generator
    ) -> GaussianFeatures:
        """Up to `rank` features for the (n, d) rows `z`.

        A column's bandwidth is in proportion to 1 / √relevance. The effective dimension is (Σs)² /
        Σs², for s = relevance × variance, and the kernel narrows where that is small.
        """
        shares = relevance * _from_first_row(z).var(axis=0)
        shares = shares if shares.any() else np.ones(1)
        dimensions = shares.sum() ** 2 / np.sum(shares**2)
        square = shares.sum() * min(1.0, dimensions / DENSE_DIMENSIONS)
        bandwidth = BANDWIDTH * np.sqrt(square / relevance)
        basis = Nystrom(Gaussian(bandwidth), choose_landmarks(z, rank, rng), TOLERANCE)
        return cls(bandwidth, basis, basis.columns(z[:AXIS_ROWS]).mean(axis=0) @ basis.whitener)

    def __call__(self, z: Array) -> Array:
        features = like(self.basis.whitener.T, z) @ self.basis.columns(z).T
        features -= like(self.centre[:, None], z)
        return features.T


@dataclass(frozen=True)
class ActionFeatures:
    """Features of the action vector v: a Gaussian kernel on it, and products with the context x.

    The products are those of each column of x @ `left` with each of v @ `right`.
    """

    smooth: GaussianFeatures
    left: np.ndarray
    right: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, v: np.ndarray, relevance: np.ndarray, rng: np.random.Generator
    ) -> ActionFeatures:
        """From some rows of x (n, d) and v (n, p), and the (d + p,) `relevance` of their columns.
        Where all the products would be too many, each side keeps its principal directions."""
        d = x.shape[1]
        p = v.shape[1]
        smooth = GaussianFeatures.fit(v, relevance[d:], min(ACTION_RANK * p, MAX_ACTION_RANK), rng)
        kept = min(p, max(int(MAX_BILINEAR**0.5), MAX_BILINEAR // d))
        left = _linear_map(x, relevance[:d], MAX_BILINEAR // kept, weigh=True)
        return cls(smooth, left, _linear_map(v, relevance[d:], kept))

    @property
    def widths(self) -> list[int]:
        """The numbers of Gaussian features, and of products."""
        return [self.smooth.basis.rank, self.left.shape[1] * self.right.shape[1]]

    def __call__(self, x: Array, v: Array) -> list[Array]:
        pairs = column_products(x @ like(self.left, x), v @ like(self.right, v))
        return [self.smooth(v), pairs]


@dataclass(frozen=True)
class Features:
    """φ(x, v) for a context x and an action vector v, with z = [x, v]. It has these blocks:

        CONSTANT: `INTERCEPT`
        LINEAR: z @ `linear`
        SMOOTH: a Gaussian kernel on z
        CURVES: bumps along each of z @ `directions`, less `curve_centre`
        ACTION and BILINEAR: `ActionFeatures`, if there is a vector

    `blocks` numbers each feature's block.
    """

    relevance: np.ndarray
    linear: np.ndarray
    smooth: GaussianFeatures
    directions: np.ndarray
    curve_centre: np.ndarray
    action: ActionFeatures | None
    blocks: np.ndarray

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        v: np.ndarray,
        geometry: Geometry,
        rank: int,
        most: int,
        rng: np.random.Generator,
        products: bool = True,
    ) -> Features:
        """Chooses the features on some rows of contexts x (n, d) and action vectors v (n, p).

        `rank` bounds the Gaussian block, and `most` the first four blocks together. Without
        `products`, the last two blocks are left out.
        """
        z = np.hstack([x, v])
        relevance = geometry.relevance
        linear = _linear_map(z, relevance, max(int(LINEAR_SHARE * most), 1))
        room = most - linear.shape[1]
        directions = geometry.directions[:, : int(CURVE_SHARE * room) // len(KNOTS)]
        centre = bumps(z @ directions).mean(axis=0)
        smooth = GaussianFeatures.fit(z, relevance, max(min(rank, room - len(centre)), 1), rng)
        action = ActionFeatures.fit(x, v, relevance, rng) if v.shape[1] and products else None
        widths = [1, linear.shape[1], smooth.basis.rank, len(centre)]
        widths += action.widths if action else []
        blocks = np.repeat(np.arange(len(widths)), widths)
        return cls(
            relevance,
            linear,
            smooth=smooth,
            directions=directions,
            curve_centre=centre,
            action=action,
            blocks=blocks,
        )

    @property
    def width(self) -> int:
        return len(self.blocks)

    def factored(self) -> tuple[FeatureMap, Mixing]:
        """A cheaper map Ψ and the M with Φ = ΨM, which is the identity if rounding forbids more."""
        whitener = self.smooth.basis.whitener
        if len(whitener) > whitener.shape[1] or np.sum(whitener[:, -1] ** 2) > 1 / WELL_CONDITIONED:
            return self, Mixing()
        return _Fused.of(self), Mixing(int(np.sum(self.blocks < SMOOTH)), whitener)

    def __call__(self, x: Array, v: Array) -> Array:
        return side_by_side(self.parts(x, v), self.width)

    def parts(self, x: Array, v: Array) -> Iterator[Array]:
        """The features, a few columns at a time."""
        z = side_by_side([x, v]) if v.shape[1] else x
        yield namespace(x).full_like(x[:, :1], INTERCEPT)
        yield (like(self.linear.T, z) @ z.T).T
        yield from self.curved(z)
        yield from self.action(x, v) if self.action else ()

    def curved(self, z: Array) -> Iterator[Array]:
        """The Gaussian block, and then the curves."""
        yield self.smooth(z)
        yield CURVE_SCALE * (bumps(z @ like(self.directions, z)) - like(self.curve_centre, z))


@dataclass(frozen=True)
class _Fused(Features):
    """`Features` before their whitening, by one product and one exponential.

    The logarithm of a Gaussian or of a bump is linear in the lifted row [z, 1, (z @ directions)²,
    z² @ scale]. So those two blocks are exp(lifted @ matrix) − centre.
    """

    scale: np.ndarray
    matrix: np.ndarray
    centre: np.ndarray

    @classmethod
    def of(cls, features: Features) -> _Fused:
        """Writes the logarithm of each Gaussian and each bump as a column of `matrix`."""
        smooth = features.smooth
        directions = features.directions
        d, k = directions.shape
        scale = 1 / smooth.bandwidth**2
        points = smooth.basis.landmarks
        knots = np.tile(KNOTS, k)
        of_direction = np.repeat(np.eye(k), len(KNOTS), axis=1)
        # The rows go with z, 1, the squares along the directions, and the scaled length of z.
        gaussians = np.zeros((d + k + 2, len(points)))
        gaussians[:d] = (points * scale).T
        gaussians[d] = -0.5 * points**2 @ scale
        gaussians[-1] = -0.5
        heights = np.log(CURVE_SCALE) - knots**2
        curves = np.vstack(
            [2 * directions @ of_direction * knots, heights, -of_direction, 0 * knots]
        )
        middle = np.linalg.solve(smooth.basis.whitener.T, smooth.centre)
        centre = np.append(middle, CURVE_SCALE * features.curve_centre)
        matrix = np.hstack([gaussians, curves])
        return cls(**vars(features), scale=scale[:, None], matrix=matrix, centre=centre)

    def curved(self, z: Array) -> Iterator[Array]:
        squares = (z @ like(self.directions, z)) ** 2, (z * z) @ like(self.scale, z)
        lifted = side_by_side([z, namespace(z).ones_like(z[:, :1]), *squares])
        matrix = like(self.matrix.T, z)
        centre = like(self.centre[:, None], z)
        for some in row_slices(len(self.centre), FUSED_AT_ONCE):
            values = exp_in_place(matrix[some, :] @ lifted.T)
            values -= centre[some, :]
            yield values.T


def _linear_map(z: np.ndarray, relevance: np.ndarray, most: int, weigh: bool = False) -> np.ndarray:
    """A matrix that takes z to at most `most` features of total variance 1. Where columns must
    go, it keeps the leading principal directions of the relevance-weighted ones."""
    scales = np.sqrt(relevance) if weigh or z.shape[1] > most else np.ones(z.shape[1])
    matrix = np.diag(scales)
    if z.shape[1] > most:
        scaled = z[:AXIS_ROWS] * scales
        axes = np.linalg.eigh(scaled.T @ scaled)[1][:, ::-1]
        matrix = scales[:, None] * axes[:, : min(most, len(scaled))]
    variances = (_from_first_row(z[:SCALE_ROWS]) @ matrix).var(axis=0)
    return matrix / (np.sqrt(variances.sum()) or 1.0)


def _from_first_row(z: np.ndarray) -> np.ndarray:
    """z less its first row. A constant column then has a variance of 0, with no rounding error."""
    return np.asarray(z - z[:1])
