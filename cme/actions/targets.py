"""What a policy does on each row: S possible actions, each with its probability."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

Layers = Iterator[tuple[np.ndarray, slice]]
"""Action vectors (n, d), each with the columns of `probabilities` that share them."""


@dataclass(frozen=True)
class Choices:
    """Discrete actions. `cells` are the sorted codes that the policy may take. `values` holds
    either one position in `cells` for each row, or an (n, len(cells)) array of probabilities."""

    cells: np.ndarray
    values: np.ndarray

    def __getitem__(self, rows: Any) -> Choices:
        return Choices(self.cells, self.values[rows])

    @property
    def actions(self) -> np.ndarray:
        return np.broadcast_to(self.cells, (len(self.values), len(self.cells)))

    @property
    def probabilities(self) -> np.ndarray:
        if self.values.ndim == 2:
            return self.values
        return (self.values[:, None] == np.arange(len(self.cells))).astype(np.float32)

    @property
    def outside(self) -> np.ndarray:
        return np.zeros(len(self.values))

    def layers(self) -> Layers:
        yield np.empty((len(self.values), 0)), slice(0, len(self.cells))

    def share(self, action: np.ndarray) -> np.ndarray:
        """The probability of each row's given action."""
        position = np.minimum(np.searchsorted(self.cells, action), len(self.cells) - 1)
        if self.values.ndim == 2:
            taken = self.values[np.arange(len(action)), position]
        else:
            taken = self.values == position
        return taken * (self.cells[position] == action).astype(float)

    affinity = share

    def affinities(self) -> np.ndarray:
        """The affinity of the policy's own actions, (n, S)."""
        return self.probabilities


@dataclass(frozen=True)
class Draws:
    """Doses or slates: (n, S, d) standardised action vectors with their (n, S) probabilities.

    `outside` is each row's probability of an action beyond anything in the log.
    """

    actions: np.ndarray
    probabilities: np.ndarray
    outside: np.ndarray

    def __getitem__(self, rows: Any) -> Draws:
        return Draws(self.actions[rows], self.probabilities[rows], self.outside[rows])

    @property
    def cells(self) -> np.ndarray:
        return np.zeros(1, dtype=int)

    def layers(self) -> Layers:
        for s in range(self.actions.shape[1]):
            yield self.actions[:, s], slice(s, s + 1)

    def share(self, action: np.ndarray) -> np.ndarray:
        return np.ones(len(action))

    def affinity(self, action: np.ndarray) -> np.ndarray:
        """How near each row's given action is to the policy's mean action there, from 0 to 1."""
        centre = np.einsum("ns,nsd->nd", self.probabilities, self.actions)
        return np.exp(-0.5 * np.mean((action - centre) ** 2, axis=-1))

    def affinities(self) -> np.ndarray:
        return self.affinity(self.actions.swapaxes(0, 1)).T


Target = Choices | Draws


def thin(probabilities: np.ndarray, most: int, lottery: np.ndarray) -> np.ndarray:
    """Probabilities with the same expectation and at most `most` non-zero entries a row."""
    if np.count_nonzero(probabilities) <= most * len(probabilities):
        return probabilities
    reached = np.floor(most * np.minimum(probabilities.cumsum(axis=1), 1) + lottery[:, None])
    return np.diff(reached, axis=1, prepend=0) / most


@dataclass(frozen=True)
class Deferred:
    """A policy function on a table that is not in memory: it runs on each block as it is read."""

    bind: Callable[[pd.DataFrame], Target]

    def __getitem__(self, rows: Any) -> Deferred:
        return self


def bound(column: Any, frame: pd.DataFrame) -> Any:
    return column.bind(frame) if isinstance(column, Deferred) else column
