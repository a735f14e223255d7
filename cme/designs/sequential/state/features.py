"""Features of a state, and of a dose: a constant, the columns, and a Gaussian kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil, floor
from typing import Any

import numpy as np

from cme.compute.nystrom import Nystrom, choose_landmarks, pivot_landmarks
from cme.data.disclosure import neighbourhood_means
from cme.features.adaptive import DENSE_DIMENSIONS, INTERCEPT, Geometry
from cme.features.learned import LearnedFeatures
from cme.features.terms import Bumps, Covariate, Direction, Factor, Line, Step, Term, Variable
from cme.kernels import Gaussian
from cme.storage import storable

CONSTANT, LINEAR, SMOOTH = range(3)
BANDWIDTHS = (0.9, 0.55, 0.33)  # in units of the states' scale; held-out error picks one
JITTER = 0.1  # in bandwidths: keeps landmarks apart, and off the logged rows
TOLERANCE = 1e-5  # features of smaller eigenvalue are lost in float32
KERNEL = Gaussian(1.0)
STORED_DIGITS = 2  # of a standardised cut or knot, so that it gives no row's value away

storable("learned features")(LearnedFeatures)
storable("geometry")(Geometry)
for part in Term, Line, Step, Bumps, Covariate, Direction:
    storable(f"term's {part.__name__.lower()}")(part)


@storable("episode features")
@dataclass(frozen=True, eq=False)
class StateFeatures:
    """φ = [a constant | z | a Gaussian kernel on z], for some columns z of [state, dose].

    Attributes:
        columns: (c,), the numbers of those columns.
        projection: (c, k). The kernel has a bandwidth of 1 on z @ projection.
        landmarks: (m, k), in that projection.
        whitener: (m, r). The kernel's features are k(z, landmarks) @ whitener − `centre`.
    """

    columns: np.ndarray
    projection: np.ndarray
    landmarks: np.ndarray
    whitener: np.ndarray
    centre: np.ndarray

    @classmethod
    def fit(
        cls,
        z: np.ndarray,
        columns: np.ndarray,
        directions: np.ndarray,
        *,
        bandwidth: float,
        rank: int,
        rng: np.random.Generator,
        pivot: bool = True,
        episodes: np.ndarray | None = None,
    ) -> StateFeatures:
        """Up to `rank` kernel features, from some rows `z` of [state, dose].

        `bandwidth` is in units of the rows' root total variance along `directions`. Pivoting costs
        more, and puts landmarks in the thin parts of the log, where a new policy tends to go. If
        each row's episode is given, a landmark is a mean over ten episodes, and can be stored.
        """
        points = z[:, columns] @ directions
        shares = np.linalg.eigvalsh(np.atleast_2d(np.cov(points.T)))
        dimensions = shares.sum() ** 2 / (np.sum(shares**2) or 1.0)
        scale = bandwidth * np.sqrt(shares.sum() * min(1, dimensions / DENSE_DIMENSIONS)) or 1.0
        points = points / scale
        landmarks = (
            pivot_landmarks(KERNEL, points, rank, rng)
            if pivot
            else choose_landmarks(points, rank, rng)
        )
        if episodes is not None:
            landmarks = neighbourhood_means(landmarks, points, owners=episodes)
        jitter = JITTER * rng.standard_normal(landmarks.shape) / np.sqrt(landmarks.shape[1])
        landmarks = landmarks + jitter
        whitener = Nystrom(KERNEL, landmarks, TOLERANCE).whitener
        raw = cls(
            columns,
            projection=directions / scale,
            landmarks=landmarks,
            whitener=whitener,
            centre=np.zeros(whitener.shape[1]),
        )
        return replace(raw, centre=raw.kernel(z[:, columns]).mean(axis=0) @ whitener)

    @property
    def blocks(self) -> np.ndarray:
        return np.repeat([CONSTANT, LINEAR, SMOOTH], [1, len(self.columns), len(self.centre)])

    @property
    def width(self) -> int:
        return len(self.blocks)

    def kernel(self, z: np.ndarray) -> np.ndarray:
        return KERNEL.matrix(z @ self.projection.astype(z.dtype), self.landmarks.astype(z.dtype))

    def __call__(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        z = np.hstack([x, v])[:, self.columns]
        smooth = self.kernel(z) @ self.whitener.astype(z.dtype) - self.centre.astype(z.dtype)
        return np.hstack([np.full_like(z[:, :1], INTERCEPT), z / z.shape[1] ** 0.5, smooth])

    def slopes(self, z: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """(m, n, columns) gradients of the functions that (r, m) coefficients describe."""
        z = z[:, self.columns]
        weighted = self.kernel(z) * (self.whitener @ coefficients[self.blocks == SMOOTH]).T[:, None]
        toward = weighted @ self.landmarks - weighted.sum(axis=2, keepdims=True) * (
            z @ self.projection
        )
        linear = coefficients[self.blocks == LINEAR].T[:, None] / z.shape[1] ** 0.5
        return toward @ self.projection.T + linear


def shareable_terms(terms: list[Term]) -> list[Term]:
    """The terms with their cuts, knots and anchors rounded, so that none is a logged value."""
    return list(dict.fromkeys(Term(tuple(map(_rounded_factor, term.factors))) for term in terms))


def _rounded_factor(factor: Factor) -> Factor:
    changes: dict[str, Any] = {"variable": _rounded_variable(factor.variable)}
    if isinstance(factor, Step):
        changes["cut"] = round(factor.cut, STORED_DIGITS)
    if isinstance(factor, Bumps):
        changes |= {"low": floor(4 * factor.low) / 4, "high": ceil(4 * factor.high) / 4}
    return replace(factor, **changes)


def _rounded_variable(variable: Variable) -> Variable:
    if isinstance(variable, Direction):
        return replace(variable, parts=tuple(map(_rounded_variable, variable.parts)))  # type: ignore[arg-type]
    if isinstance(variable, Covariate):
        return replace(variable, anchor=round(variable.anchor, STORED_DIGITS))
    return variable
