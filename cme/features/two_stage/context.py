"""A context's features, as lines, curves and the learned kernel's terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from cme.compute.backend import Array, like, namespace
from cme.compute.nystrom import Nystrom
from cme.features.adaptive import CURVE_SCALE, INTERCEPT, LINEAR, SMOOTH, Features, Geometry, bumps
from cme.features.given import KernelFeatures
from cme.features.learned import LearnedFeatures
from cme.features.terms import Term
from cme.features.two_stage.curves import FAINT, curve_axes
from cme.kernels import Matern

CONTEXT_BANDWIDTH = 2.5  # × the Gaussian's, for about the same range
CONTEXT_SMOOTHNESS = 1.5  # ν of the context's Matérn kernel


@dataclass(frozen=True)
class MaternFeatures:
    """[1 | lines | k(x, landmarks) | bumps]: the default features, with a Matérn kernel k.

    That follows sharp bends better than the Gaussian, and a two-stage fit has no boosting to catch
    them. The kernel's columns are left unwhitened, since only a few mixes of them are needed.
    """

    default: Features
    basis: Nystrom

    @classmethod
    def of(cls, default: Features) -> MaternFeatures:
        kernel = Matern(CONTEXT_BANDWIDTH * default.smooth.bandwidth, CONTEXT_SMOOTHNESS)
        return cls(default, Nystrom(kernel, default.smooth.basis.landmarks, FAINT))

    @property
    def blocks(self) -> np.ndarray:
        others = self.default.blocks[self.default.blocks != SMOOTH]
        return np.sort(np.append(others, np.full(self.basis.columns.width, SMOOTH)))

    @property
    def width(self) -> int:
        return len(self.blocks)

    @property
    def whitener(self) -> np.ndarray:
        """The matrix that takes these features to the same with the kernel's Nyström features."""
        before, after = int(np.sum(self.blocks < SMOOTH)), int(np.sum(self.blocks > SMOOTH))
        return np.asarray(block_diag(np.eye(before), self.basis.whitener, np.eye(after)))

    def __call__(self, x: Array, v: Array) -> Array:
        xp = namespace(x)
        parts = [
            xp.full_like(x[:, :1], INTERCEPT),
            x @ like(self.default.linear, x),
            self.basis.columns(x),
            CURVE_SCALE * bumps(x @ like(self.default.directions, x)),
        ]
        return xp.concat(parts, axis=1)


class Context(NamedTuple):
    """A context's features. The `linear` ones and the `curves` have their weightiest first, and
    `found` holds the learned kernel's terms."""

    constant: Array
    linear: Array
    curves: Array
    found: Array


@dataclass(frozen=True)
class ContextFeatures:
    """The library's features of a context, regrouped as a `Context`."""

    features: LearnedFeatures | KernelFeatures
    linear: np.ndarray
    curves: np.ndarray

    @classmethod
    def fit(
        cls, base: Features | KernelFeatures, terms: Sequence[Term], x: np.ndarray, *, n_curves: int
    ) -> ContextFeatures:
        """Splits `base` into its lines and `n_curves` curves, and adds the learned `terms`.

        `x` holds some encoded contexts. `linear` and `curves` are matrices on the base features.
        """
        if isinstance(base, KernelFeatures):
            phi, pick = base(x, x[:, :0]), np.eye(base.width)
            axes = curve_axes(phi, phi[:, :1], n_curves)
            return cls(base, linear=pick[:, :0], curves=np.hstack([pick[:, :1], pick]) @ axes)
        matern = MaternFeatures.of(base)
        phi, pick = matern(x, x[:, :0]), np.eye(matern.width)
        linear = pick[:, matern.blocks == LINEAR]
        if linear.shape[1] == x.shape[1]:  # else they are already principal directions
            linear = (linear * np.sqrt(base.relevance))[:, np.argsort(-base.relevance)]
        linear = linear[:, (phi @ linear).var(axis=0) > FAINT]
        line = np.hstack([pick[:, :1], linear])
        axes = curve_axes(phi @ matern.whitener, phi @ line, n_curves)
        features = LearnedFeatures.fit(
            matern, Geometry.plain(base.relevance), found=list(terms), further_terms=[], z=x
        )
        return cls(features, linear=linear, curves=np.hstack([line, matern.whitener]) @ axes)

    def __call__(self, x: Array) -> Context:
        phi = self.features(x, x[:, :0])
        base = phi[:, : len(self.curves)]
        is_extended = phi.shape[1] > base.shape[1]
        return Context(
            constant=namespace(x).ones_like(phi[:, :1]),
            linear=base @ like(self.linear, x),
            curves=base @ like(self.curves, x),
            found=phi[:, base.shape[1] :] if is_extended else phi[:, :0],
        )
