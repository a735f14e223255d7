"""From a table's rows to their features, on a device and in a floating type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import pandas as pd

from cme.compute.backend import Array, Backend
from cme.compute.products.mixing import Mixing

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
    def factors(self) -> tuple[FeatureMap, Mixing]:
        """A cheaper feature map Ψ and a mixing M with Φ = ΨM; or Φ itself and the identity.

        On a log long enough for float32, M is applied to the sums and the coefficients, and not to
        every row.
        """
        if self.dtype == "float32" and hasattr(self.features, "factored"):
            return self.features.factored()
        return self.features, Mixing()

    @property
    def mixing(self) -> Mixing:
        """M of `factors`."""
        return self.factors[1]
