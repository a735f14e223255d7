"""Some of the log's rows with their features, held in memory and linked through time.

A recursion reads the features twice a step. So, unlike a `Design`, this holds them sorted by
action, and each sum is one product a cell, with nothing copied.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from cme.actions.targets import Choices, Target
from cme.compute.backend import Array, Backend, to_host
from cme.compute.blocks import groups_of
from cme.compute.products import FeatureMap
from cme.designs.sequential.log import EpisodeLog

BLOCK_ROWS = 4_096  # rows widened to float64 at once; float32 sums would swamp a small penalty


@dataclass(frozen=True, eq=False)
class Steps:
    """n rows, sorted by their discrete action, whose runs are the `cells`.

    Attributes:
        places: Their places in the timeline; `rows` are those in the user's table.
        drawn: Their places in the order in which they were given.
        x: Their encoded states; `vectors` holds their doses, and `phi` their features.
        linked: The rows whose next one is here too, at `following`.
        cut: The rows whose episode went on, unseen.
        donors: The rows that show what follows a cut one. These are the linked rows and, if a cut
            one may have ended its episode, the terminal rows too.
    """

    places: np.ndarray
    rows: np.ndarray
    drawn: np.ndarray
    x: np.ndarray
    vectors: np.ndarray
    cell: np.ndarray
    cells: list[slice]
    reward: np.ndarray
    weight: np.ndarray
    half: np.ndarray
    step: np.ndarray
    linked: np.ndarray
    cut: np.ndarray
    donors: np.ndarray
    following: np.ndarray
    phi: np.ndarray
    backend: Backend

    @classmethod
    def of(cls, log: EpisodeLog, places: np.ndarray) -> Steps:
        """The rows at these places, as yet with no features."""
        space, time = log.space, log.timeline
        linked = np.append((np.diff(places) == 1) & (np.diff(time.episode[places]) == 0), False)
        by_cell = np.argsort(space.cells(log.rows.action[time.order[places]]), kind="stable")
        following = np.argsort(by_cell)[by_cell + linked[by_cell]]
        places, linked = places[by_cell], linked[by_cell]
        rows, episode = time.order[places], time.episode[places]
        cell = space.cells(log.rows.action[rows])
        edges = np.searchsorted(cell, np.arange(space.n_cells + 1))
        return cls(
            places=places,
            rows=rows,
            drawn=by_cell,
            x=log.states(rows),
            vectors=space.vectors(log.rows.action[rows]).astype(log.dtype),
            cell=cell,
            cells=[slice(*pair) for pair in pairwise(edges)],
            reward=log.reward[rows],
            weight=log.weights[episode],
            half=log.halves[episode],
            step=time.step[places],
            linked=linked,
            cut=~linked & ~log.terminal[places],
            donors=linked | (log.terminal[places] & log.hides_last_endings),
            following=following,
            phi=np.empty((len(rows), 0)),
            backend=log.backend,
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def terminal(self) -> np.ndarray:
        return ~self.linked & ~self.cut

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Up to `count` rows at random. The draw does not depend on how the actions are named."""
        return np.argsort(self.drawn)[rng.permutation(len(self))[:count]]

    def with_features(self, features: FeatureMap) -> Steps:
        return replace(self, phi=_features(features, self.x, self.vectors))

    def states(self, features: FeatureMap) -> Steps:
        """The same rows with the actions left out: one cell, and every dose at the mean."""
        blind = replace(self, cells=[slice(0, len(self))], vectors=0 * self.vectors)
        return blind.with_features(features) if self.vectors.size else blind

    @cached_property
    def _phi_on_device(self) -> Array:
        return self.backend.put(self.phi, None)

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """Φᵀ diag(weights × sample weights) Φ within each cell, (C, r, r)."""
        weights = weights * self.weight
        width = self.phi.shape[1]
        sums = np.zeros((len(self.cells), width, width))
        for total, cell in zip(sums, self.cells, strict=True):
            rows = cell.start + np.flatnonzero(weights[cell])
            for part in np.array_split(rows, len(rows) // BLOCK_ROWS + 1):
                roots = self.backend.put(np.sqrt(weights[part])[:, None])
                scaled = self.backend.take(self._phi_on_device, part) * roots
                total += to_host(scaled.T @ scaled)
        return sums

    def cross(self, values: np.ndarray) -> np.ndarray:
        """Φᵀ(values × sample weights) within each cell, (C, r, ...), for (n, ...) values."""
        weighted = (values.T * self.weight).T.astype(self.phi.dtype)
        return np.array([self.phi[cell].T @ weighted[cell] for cell in self.cells], float)

    def apply(self, coefficients: np.ndarray) -> np.ndarray:
        """Each row's features times its own cell's coefficients."""
        parts = zip(self.cells, coefficients.astype(self.phi.dtype), strict=True)
        return np.concatenate([self.phi[cell] @ beta for cell, beta in parts])

    def ahead(self, values: np.ndarray) -> np.ndarray:
        """The values at each row's next one; 0 where it has none."""
        return (values[self.following].T * self.linked).T

    def carried(self, values: np.ndarray) -> np.ndarray:
        """The values at each row's previous one; 0 where it has none."""
        moved = np.zeros_like(values)
        moved[self.following[self.linked]] = values[self.linked]
        return moved

    def under(self, target: Target, features: FeatureMap) -> Decisions:
        """What a target, which covers the whole table, does at these rows' states."""
        on_rows, dtype = target[self.rows], self.phi.dtype
        if isinstance(on_rows, Choices):
            return Decisions(
                self.phi, on_rows.cells, on_rows.probabilities.astype(dtype), len(self.cells)
            )
        phi = np.zeros_like(self.phi)
        for vectors, column in on_rows.layers():
            phi += on_rows.probabilities[:, column] * _features(
                features, self.x, vectors.astype(dtype)
            )
        return Decisions(phi, on_rows.cells, np.ones((len(phi), 1), dtype), 1)


@dataclass(frozen=True, eq=False)
class Decisions:
    """A policy at n states.

    `probabilities` (n, k) are of the k `cells` that it may take, among `n_cells`. `phi` (n, r)
    holds the features, averaged over its doses. `excess` (n, C) is subtracted from Q.
    """

    phi: np.ndarray
    cells: np.ndarray
    probabilities: np.ndarray
    n_cells: int
    excess: np.ndarray | None = None

    def values(self, coefficients: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """V(x) = Σₐ π(a | x) clip(Q(x, a)), (n, m), for Q's (C, r, m) coefficients."""
        used = coefficients[self.cells].swapaxes(0, 1).astype(self.phi.dtype)
        q = (self.phi @ used.reshape(len(used), -1)).reshape(len(self.phi), len(self.cells), -1)
        if self.excess is not None:
            q -= self.excess[:, self.cells, None]
        np.clip(q, low.astype(q.dtype), high.astype(q.dtype), out=q)
        return np.einsum("nc,ncm->nm", self.probabilities, q)

    def embed(self, mass: np.ndarray) -> np.ndarray:
        """Σᵢ massᵢ π(a | xᵢ) φ(xᵢ) for each cell a, (C, r): the target that weights must match."""
        sums = np.zeros((self.n_cells, self.phi.shape[1]))
        sums[self.cells] = (self.probabilities * mass.astype(self.phi.dtype)[:, None]).T @ self.phi
        return sums

    def embed_drawn(self, mass: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`embed` for (n, m) masses, (C, r, m), with one action drawn for each state to save
        time."""
        sums = np.zeros((self.n_cells, self.phi.shape[1], mass.shape[1]))
        passed = self.probabilities[:, :-1].cumsum(axis=1) < rng.random((len(mass), 1))
        for drawn, rows in groups_of(passed.sum(axis=1)):
            sums[self.cells[drawn]] = self.phi[rows].T @ mass[rows].astype(self.phi.dtype)
        return sums

    def table(self) -> np.ndarray:
        """The probabilities of all the cells, (n, C)."""
        every = np.zeros((len(self.phi), self.n_cells), self.probabilities.dtype)
        every[:, self.cells] = self.probabilities
        return every


def _features(features: FeatureMap, x: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    phi = np.empty((len(x), features.width), x.dtype)
    for start in range(0, len(x), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        phi[rows] = features(x[rows], vectors[rows])
    return phi
