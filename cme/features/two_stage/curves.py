"""What a kernel adds to a line: the curves of a few columns, and a dose's corners."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from cme.compute.backend import Array, like, namespace
from cme.compute.nystrom import KernelColumns, Nystrom, pivot_landmarks
from cme.kernels import Matern

BANDWIDTH = 2.0  # of a variable's Matérn kernel, in standard deviations
SMOOTHNESS = 2.5  # its ν: a rougher one adds noise, and a smoother one misses bends
CURVES_A_COLUMN, MAX_CURVES = 20, 60  # the further curves are too faint to fit
KNOTS = 32  # at which a dose's curve may have a corner; an instrument cannot tell closer ones apart
BULK = 2.0  # interquartile ranges, beyond which tails are drawn in so as not to set the scale
FAINT = 1e-8  # a curve with less variance, from a kernel of size 1, is rounding


def curve_axes(features: np.ndarray, line: np.ndarray, most: int) -> np.ndarray:
    """The matrix that takes [line, features] to up to `most` curves of total variance 1.

    The curves are the leading principal components of the residuals of `features` (n, r) on `line`
    (n, k).
    """
    to_residuals = np.vstack([-np.linalg.lstsq(line, features)[0], np.eye(features.shape[1])])
    residuals = np.hstack([line, features]) @ to_residuals
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    kept = np.flatnonzero(variances > FAINT)[::-1][:most]
    return to_residuals @ axes[:, kept] / np.sqrt(variances[kept].sum())


@dataclass(frozen=True)
class Curves:
    """What a Matérn kernel adds to a line, along the columns of more than two values.

    `pick` selects those columns. Their tails are drawn in by asinh((v − median) / bulk), and `axes`
    takes [1, the columns, k(v, landmarks)] to the curves.
    """

    pick: np.ndarray
    median: np.ndarray
    bulk: np.ndarray
    kernel: KernelColumns
    axes: np.ndarray

    @classmethod
    def fit(cls, v: np.ndarray, rng: np.random.Generator) -> Curves | None:
        """The curves for (n, k) values, or None if every column has two values at most."""
        pick = np.eye(v.shape[1])[:, [len(np.unique(column)) > 2 for column in v.T]]
        if not (k := pick.shape[1]):
            return None
        amounts = v @ pick
        first, median, third = np.quantile(amounts, [0.25, 0.5, 0.75], axis=0)
        bulk = BULK * np.where(third > first, third - first, 1.0)
        drawn_in = np.arcsinh((amounts - median) / bulk)
        kernel = Matern(BANDWIDTH * k**0.5 * drawn_in.std(axis=0), SMOOTHNESS)
        n_curves = min(CURVES_A_COLUMN * k, MAX_CURVES)
        basis = Nystrom(kernel, pivot_landmarks(kernel, drawn_in, 2 * n_curves, rng), FAINT)
        line = np.column_stack([np.ones(len(v)), amounts])
        axes = curve_axes(basis(drawn_in), line, n_curves)
        axes = block_diag(np.eye(1 + k), basis.whitener) @ axes
        return cls(pick, median, bulk, basis.columns, axes)

    def __call__(self, v: Array) -> Array:
        xp = namespace(v)
        amounts = v @ like(self.pick, v)
        drawn_in = xp.asinh((amounts - like(self.median, v)) / like(self.bulk, v))
        parts = [xp.ones_like(v[:, :1]), amounts, self.kernel(drawn_in)]
        return xp.concat(parts, axis=1) @ like(self.axes, v)


@dataclass(frozen=True)
class Corners:
    """What |dose − knot| adds to a line, for each of some `knots` at the dose's quantiles.

    `axes` takes [1, the dose, those distances] to features of equal variance, 1 in all. They are
    flat outside the doses' `span`: a knot near a common least dose makes them very steep there.
    """

    knots: np.ndarray
    span: tuple[float, float]
    axes: np.ndarray

    @classmethod
    def fit(cls, v: np.ndarray) -> Corners | None:
        """The corners of (n, k) values, or None unless they are one dose with inner values."""
        shares = (np.arange(KNOTS) + 0.5) / KNOTS
        knots = np.unique(np.quantile(v[:, 0], shares, method="nearest"))
        knots = knots[(knots > v.min()) & (knots < v.max())]
        if v.shape[1] > 1 or not len(knots):
            return None
        line, distances = np.column_stack([np.ones(len(v)), v]), np.abs(v - knots)
        axes = np.vstack([-np.linalg.lstsq(line, distances)[0], np.eye(len(knots))])
        variances = (np.hstack([line, distances]) @ axes).var(axis=0)
        axes /= np.sqrt(len(knots) * np.maximum(variances, FAINT))
        return cls(knots, span=(float(v.min()), float(v.max())), axes=axes)

    @property
    def to_distances(self) -> np.ndarray:
        """The matrix that takes these features to |dose − knot|, apart from a line."""
        return np.diag(1 / self.axes[2:].diagonal())

    def __call__(self, v: Array) -> Array:
        xp = namespace(v)
        v = xp.clip(v, *self.span)
        parts = [xp.ones_like(v), v, xp.abs(v - like(self.knots, v))]
        return xp.concat(parts, axis=1) @ like(self.axes, v)
