"""Features of a context that hold no logged row, so that a policy on them can be handed out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cme.compute.blocks import row_slices
from cme.compute.ridge import Ridge
from cme.storage import storable

if TYPE_CHECKING:
    from cme.features.adaptive import Geometry

LANDMARKS = 200  # enough for a boundary; the file grows as their square
PENALTY = 0.1  # in rows: what is regressed here holds little noise
BLOCK_ROWS = 1_024  # whose features stay in a core's cache
# Stored rules depend on these three, so they are part of the file format.
INTERCEPT = 3.0  # the constant feature
KNOTS = np.linspace(-2.8, 2.8, 9)  # of the bumps that make a curve
CURVE_SCALE = 0.5  # the height of a bump


@storable("basis")
@dataclass(frozen=True, eq=False)
class Basis:
    """A constant, the encoded columns times `slope`, Gaussian features, and curves along
    `directions`. The landmarks are draws from a normal with the rows' mean and covariance."""

    slope: float
    landmarks: np.ndarray
    bandwidth: np.ndarray
    whitener: np.ndarray
    directions: np.ndarray
    centre: np.ndarray

    @classmethod
    def linear(cls, slope: float = 1.0) -> Basis:
        """The constant and the columns alone. With a slope of 0, all rows look alike."""
        none = np.empty(0)
        return cls(
            slope, landmarks=none, bandwidth=none, whitener=none, directions=none, centre=none
        )

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        rng: np.random.Generator,
        geometry: Geometry | None = None,
        landmarks: int = LANDMARKS,
    ) -> Basis:
        """The basis for contexts x (n, d), with this many landmarks; linear if no column varies."""
        from cme.features.adaptive import SCALE_ROWS, GaussianFeatures, Geometry

        x = x[:SCALE_ROWS]
        geometry = geometry or Geometry.plain(np.ones(x.shape[1]))
        if not np.ptp(x, axis=0).any():
            return cls.linear()
        # Normal points like x. The symmetric root does not depend on the eigenvectors' signs.
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(x.T)))
        root = axes * np.sqrt(np.maximum(variances, 0)) @ axes.T
        points = x.mean(axis=0) + rng.standard_normal((landmarks, x.shape[1])) @ root
        smooth = GaussianFeatures.fit(points, geometry.relevance, landmarks, rng)
        return cls(
            slope=float(x.var(axis=0).sum() ** -0.5),
            landmarks=smooth.basis.landmarks.astype(np.float32),
            bandwidth=smooth.bandwidth,
            whitener=smooth.basis.whitener.astype(np.float32),
            directions=geometry.directions.copy(),
            centre=np.append(smooth.centre, _curves(x @ geometry.directions).mean(axis=0)),
        )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if not len(self.landmarks):
            return np.hstack([np.ones((len(x), 1)), self.slope * x])
        smooth = self._similarities(x) @ self.whitener
        curved = np.hstack([smooth, _curves(x @ self.directions)]) - self.centre
        return np.hstack([np.full((len(x), 1), INTERCEPT), self.slope * x, curved])

    def _similarities(self, x: np.ndarray) -> np.ndarray:
        """exp(−‖x − landmark‖² / 2b²), (n, landmarks), for the bandwidths b."""
        x = x / self.bandwidth
        landmarks = self.landmarks.astype(float) / self.bandwidth
        # One product gives all three parts of the exponent.
        left = np.column_stack([x, -0.5 * np.vecdot(x, x), np.ones(len(x))])
        half_squares = 0.5 * np.vecdot(landmarks, landmarks)
        exponents = left @ np.vstack([landmarks.T, np.ones(len(landmarks)), -half_squares])
        return np.exp(exponents, out=exponents)

    def times(self, x: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """basis(x) @ coefficients, (n, K), computed in blocks."""
        if not len(self.landmarks):
            return coefficients[0] + self.slope * x @ coefficients[1:]
        # The whitener is applied to the few coefficients, and not to the many rows.
        n_columns, rank = x.shape[1], self.whitener.shape[1]
        constant, lines, smooth, curves = np.split(coefficients, np.cumsum([1, n_columns, rank]))
        of_landmarks = self.whitener @ smooth
        table = INTERCEPT * constant - self.centre @ coefficients[1 + n_columns :]
        table = table + self.slope * x @ lines
        for rows in row_slices(len(x), BLOCK_ROWS):
            table[rows] += self._similarities(x[rows]) @ of_landmarks
            table[rows] += _curves(x[rows] @ self.directions) @ curves
        return table

    def regress(self, x: np.ndarray, table: np.ndarray, penalty: float = PENALTY) -> np.ndarray:
        """The coefficients of a ridge fit to each column of an (n, K) table."""
        width = self(x[:1]).shape[1]
        mean = table.mean(axis=0)
        gram = np.zeros((width, width))
        cross = np.zeros((width, table.shape[1]))
        for rows in row_slices(len(x), BLOCK_ROWS):
            phi = self(x[rows])
            gram += phi.T @ phi
            cross += phi.T @ (table[rows] - mean)
        return self.shifted(Ridge.factor(gram, penalty).solve(cross), mean)

    def shifted(self, coefficients: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """The coefficients of the same functions plus a constant each."""
        constant = INTERCEPT if len(self.landmarks) else 1.0
        return np.vstack([coefficients[0] + amounts / constant, coefficients[1:]])


def _curves(indices: np.ndarray) -> np.ndarray:
    """(n, k) standardised numbers as (n, k · knots) Gaussian bumps."""
    gaps = np.ascontiguousarray(indices.T)[:, None, :] - KNOTS[:, None]  # so that loops are long
    gaps *= -gaps
    bumps = np.exp(gaps, out=gaps).reshape(indices.shape[1] * len(KNOTS), len(indices))
    bumps *= CURVE_SCALE
    return bumps.T
