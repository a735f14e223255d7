"""From a table's rows to their features, on a device and in a floating type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd

from cme.compute.backend import Array, Backend

Encode = Callable[[pd.DataFrame, str, Backend], Array]
"""From a table's rows to numbers of a floating type, on a device."""


class FeatureMap(Protocol):
    """From encoded contexts (n, d) and vectors (n, p), on any device, to (n, width)."""

    @property
    def width(self) -> int: ...

    def __call__(self, x: Array, v: Array) -> Array: ...


@dataclass(frozen=True)
class Featurizer:
    """Φ = features(encode(rows), action vectors). With no `encode`, the rows are numbers already.

    It is small, and travels to Dask workers.
    """

    features: FeatureMap
    encode: Encode | None = None
    backend: Backend = field(default_factory=Backend)
    dtype: str = "float64"

    def put(self, array: Array) -> Array:
        """`array` on the features' device, in their floating type."""
        return self.backend.put(array, self.dtype)

    @cached_property
    def factors(self) -> tuple[FeatureMap, np.ndarray | None]:
        """A cheaper feature map Ψ and a mixing matrix M with Φ = ΨM; or Φ itself and None.

        On a log long enough for float32, M is applied to the sums and the coefficients, and not to
        every row.
        """
        if self.dtype == "float32" and hasattr(self.features, "factored"):
            return self.features.factored()
        return self.features, None

    @property
    def mixing(self) -> np.ndarray | None:
        """M of `factors`."""
        return self.factors[1]

    def mixed(self, sums: np.ndarray) -> np.ndarray:
        """ΦᵀY = MᵀΨᵀY, from the (..., r, m) sums ΨᵀY of the cheaper map in `factors`."""
        if self.mixing is None:
            return sums
        return np.tensordot(sums, self.mixing, axes=(-2, 0)).mT

    def mixed_gram(self, sums: np.ndarray) -> np.ndarray:
        """ΦᵀΦ = MᵀΨᵀΨM, from the (..., r, r) sums ΨᵀΨ of the cheaper map in `factors`.

        It may overwrite `sums`. Only the span of columns where M is not the identity is multiplied.
        """
        sums = np.require(sums, float, ["C", "W"])
        mixing = self.mixing
        if mixing is None:
            return sums
        is_changed = mixing != np.eye(len(mixing))
        changed = np.flatnonzero(is_changed.any(axis=0) | is_changed.any(axis=1))
        span = slice(changed.min(initial=len(mixing)), changed.max(initial=0) + 1)
        for gram in sums.reshape(-1, *mixing.shape):
            gram[span] = mixing[span, span].T @ gram[span]
            gram[:, span] = gram[:, span] @ mixing[span, span]
        return sums
