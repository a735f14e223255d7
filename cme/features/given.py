"""The features of a kernel that the user chose."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.compute.backend import Array, like, namespace
from cme.compute.nystrom import Nystrom, pivot_landmarks
from cme.data.columns import numbers
from cme.data.encoder import Decoder, Encoder
from cme.errors import Argument, InputError
from cme.features.adaptive import AXIS_ROWS, INTERCEPT
from cme.kernels import Gaussian, Kernel, Linear

FLAT = 1e-7  # features of a unit kernel that vary less than this vary by rounding alone


@dataclass(frozen=True)
class _Joint:
    """The kernel (1 + k(x, x′) / size) · (1 + l(v, v′)), on points [x, v] whose x has `d` columns.

    k is the `context` kernel and l the `action` kernel. With no action vector it is k / size.
    """

    context: Kernel
    size: float
    action: Kernel | None
    d: int

    def matrix(self, X: Array, Y: Array) -> Array:
        K = self.context.matrix(X[:, : self.d], Y[:, : self.d]) / self.size
        if self.action is None:
            return K
        return (1 + K) * (1 + self.action.matrix(X[:, self.d :], Y[:, self.d :]))


@dataclass(frozen=True)
class KernelFeatures:
    """A constant, and centred Nyström features of total variance 1. The kernel reads the columns
    on their own scales, in float64; for an action's vector it is multiplied by one on that."""

    decoder: Decoder
    basis: Nystrom
    centre: np.ndarray | float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(
        cls,
        kernel: Kernel,
        encoder: Encoder,
        frame: pd.DataFrame,
        v: np.ndarray,
        rank: int,
        rng: np.random.Generator,
    ) -> KernelFeatures:
        """Up to `rank` features, from some rows' contexts (`frame`) and action vectors `v`."""
        if not isinstance(kernel, Kernel):
            raise InputError(Argument("kernel"), f" must come from cme.kernels, not be {kernel!r}.")
        points = numbers(encoder.codes(frame), "X", "Fill the gaps, or use the default kernel.")
        kernel = kernel.resolve(points, frame.columns)
        decoder = encoder.decoder()
        size = float(np.diagonal(kernel.matrix(points[:rank], points[:rank])).mean()) or 1.0
        action = (Gaussian() + Linear() * (1 / v.shape[1])).resolve(v) if v.shape[1] else None
        joint = _Joint(kernel, size, action, frame.shape[1])
        z = np.c_[decoder(encoder(frame)), v]
        features = cls(decoder, Nystrom(joint, pivot_landmarks(joint, z, rank, rng)))
        phi = features.basis(z[:AXIS_ROWS])
        std = np.sqrt(phi.var(axis=0).sum())
        return replace(features, centre=phi.mean(axis=0), scale=std if std > FLAT else np.inf)

    @property
    def width(self) -> int:
        return 1 + self.basis.rank

    @property
    def blocks(self) -> np.ndarray:
        return np.minimum(np.arange(self.width), 1)

    def __call__(self, x: Array, v: Array) -> Array:
        xp = namespace(x)
        phi = self.basis(xp.concat([self.decoder(x), v], axis=1)) - like(self.centre, x)
        return xp.concat([xp.full_like(x[:, :1], INTERCEPT), phi / float(self.scale)], axis=1)
