"""What a policy does on each row: S possible actions, each with its probability."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cme.data.contents import SlateContents

Rows = slice | np.ndarray
Layers = Iterator[tuple[np.ndarray, slice]]
"""Action vectors (n, d), each with the columns of `probabilities` that share them."""


@dataclass(frozen=True)
class Choices:
    """Discrete actions. `cells` are the sorted codes that the policy may take. `values` holds
    either one position in `cells` for each row, or an (n, len(cells)) array of probabilities."""

    cells: np.ndarray
    values: np.ndarray

    def __getitem__(self, rows: Rows) -> Choices:
        return Choices(self.cells, self.values[rows])

    @property
    def actions(self) -> np.ndarray:
        """(n, S): the `cells`, for each row."""
        return np.broadcast_to(self.cells, (len(self.values), len(self.cells)))

    @property
    def probabilities(self) -> np.ndarray:
        """(n, S): each row's probability of each of the `cells`."""
        if self.values.ndim == 2:
            return self.values
        return (self.values[:, None] == np.arange(len(self.cells))).astype(np.float32)

    @property
    def outside(self) -> np.ndarray:
        """Each row's probability of an action beyond the log: 0, since those are refused."""
        return np.zeros(len(self.values))

    def layers(self) -> Layers:
        """One layer: labels have no vector, so all the actions share the empty one."""
        yield np.empty((len(self.values), 0)), slice(0, len(self.cells))

    def share(self, action: np.ndarray) -> np.ndarray:
        """The probability of each row's given action."""
        position = np.minimum(np.searchsorted(self.cells, action), len(self.cells) - 1)
        if self.values.ndim == 2:
            taken = self.values[np.arange(len(action)), position]
        else:
            taken = self.values == position
        return taken * (self.cells[position] == action).astype(float)


@dataclass(frozen=True)
class Vectors:
    """Doses or slates: (n, S, d) standardised action vectors with their (n, S) probabilities.

    `outside` is each row's probability of an action beyond anything in the log. A policy's
    slates also have their `contents`.
    """

    actions: np.ndarray
    probabilities: np.ndarray
    outside: np.ndarray
    contents: SlateContents | None = None

    def __getitem__(self, rows: Rows) -> Vectors:
        contents = None if self.contents is None else self.contents[rows]
        return Vectors(self.actions[rows], self.probabilities[rows], self.outside[rows], contents)

    def average(self, values: np.ndarray) -> np.ndarray:
        """(n, d): each row's mean of (n, S, d) `values`, over its possible actions."""
        return np.einsum("ns,nsd->nd", self.probabilities, values)

    @property
    def cells(self) -> np.ndarray:
        return np.zeros(1, dtype=int)

    def layers(self) -> Layers:
        """A layer for each of the S actions."""
        for s in range(self.actions.shape[1]):
            yield self.actions[:, s], slice(s, s + 1)

    def share(self, action: np.ndarray) -> np.ndarray:
        """(n,) ones, in place of the probability of each row's given action. A dose or a slate
        seldom equals the target's, so every row counts as matching, and the weights balance it."""
        return np.ones(len(action))


Target = Choices | Vectors


def thin(probabilities: np.ndarray, most: int, uniforms: np.ndarray) -> np.ndarray:
    """(n, K) probabilities with the same expectation, and at most `most` non-zero entries a row.

    It is systematic sampling, from one of the (n,) `uniforms` for each row.
    """
    if np.count_nonzero(probabilities) <= most * len(probabilities):
        return probabilities
    n_drawn = np.floor(most * np.minimum(probabilities.cumsum(axis=1), 1) + uniforms[:, None])
    return np.diff(n_drawn, axis=1, prepend=0) / most
