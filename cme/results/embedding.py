"""A distribution held as a weighted sum of kernel functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cme.compute.backend import Array, Backend, to_host
from cme.compute.nystrom import KernelColumns
from cme.kernels import Kernel, as_points

CANDIDATES = 2_000  # herding holds their kernel matrix


@dataclass(frozen=True, eq=False, repr=False)
class Embedding:
    """μ = Σᵢ weightsᵢ k(outcomesᵢ, ·). `outcomes` is (n,) or (n, q); weights may be negative."""

    outcomes: Array
    weights: Array
    kernel: Kernel

    def __call__(self, y: Array) -> Array:
        """μ at each of the outcomes `y`."""
        backend = Backend.of(self.weights)
        points = backend.put(as_points(self.outcomes))
        y = backend.put(as_points(y))
        if y.shape[1] != points.shape[1]:
            raise ValueError(f"Give outcomes as an array of shape (m, {points.shape[1]}).")
        design = KernelColumns(self.kernel, points).design(y, backend)
        return backend.put(design.apply(to_host(self.weights)[:, None]).value.joined()[:, 0])

    def expectation(self, function: Callable[[Array], Array] | None = None) -> Array:
        """E[function(Y)]; the mean, without one. `function` takes all outcomes at once."""
        values = self.outcomes if function is None else function(self.outcomes)
        return self.weights @ Backend.of(self.weights).put(values)

    def __sub__(self, other: Embedding) -> Embedding:
        """The witness function: positive where this distribution has more mass than `other`."""
        backend = Backend.of(self.weights)
        if other.outcomes is self.outcomes:
            return Embedding(self.outcomes, self.weights - other.weights, self.kernel)
        outcomes = [backend.put(as_points(side.outcomes)) for side in (self, other)]
        weights = backend.xp.concat([self.weights, -backend.put(other.weights)])
        return Embedding(backend.xp.concat(outcomes), weights, self.kernel)

    def mmd(self, other: Embedding) -> float:
        """The distance ‖μ − ν‖ to another embedding, under this one's kernel."""
        witness = self - other
        return max(float(witness.weights @ witness(witness.outcomes)), 0.0) ** 0.5

    def herd(self, n: int, candidates: Array = None) -> Array:
        """`n` outcomes whose plain average is close to this embedding, by kernel herding.

        They are picked from `candidates`: by default, up to 2,000 of the logged outcomes.
        """
        if n < 1:
            raise ValueError(f"n must be at least 1, not {n}.")
        backend = Backend.of(self.weights)
        xp = backend.xp
        if candidates is None:
            mass = np.cumsum(np.abs(to_host(self.weights)))
            rows = np.searchsorted(mass, (np.arange(CANDIDATES) + 0.5) / CANDIDATES * mass[-1])
            candidates = backend.take(self.outcomes, np.unique(rows))
        candidates = backend.put(candidates)
        points = as_points(candidates)
        K = self.kernel.matrix(points, points)
        # The t-th pick has the most μ(y) − (k(y, y) / 2 + Σ k(y, the earlier picks)) / t.
        attraction = self(points)
        repulsion = xp.linalg.diagonal(K) / 2
        picks = []
        for count in range(1, n + 1):
            picks.append(xp.reshape(xp.argmax(attraction - repulsion / count), (1,)))
            repulsion = repulsion + xp.take(K, picks[-1], axis=0)[0, :]
        return xp.take(candidates, xp.concat(picks), axis=0)

    def __repr__(self) -> str:
        return f"Embedding({self.weights.shape[0]:,} outcomes, {self.kernel!r})"
