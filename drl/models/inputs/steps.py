"""Sequences of unequal length as tensors with one row a step, so that no padding is stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from drl.trajectories import Array

STEPS_AT_ONCE = 2048
"""The rows of a block: few enough for the processor's cache."""
SAMPLED_ROWS = 40_000
"""Logged rows enough to place principal components, or the clusters of actions or of rewards."""


def blocks(lengths: Array | Tensor) -> Iterator[slice]:
    """Cut sequences of these `lengths` into runs of neighbours.

    Padded to its longest sequence, a run holds at most `STEPS_AT_ONCE` steps, or else one sequence.
    """
    start, longest = 0, 0
    for end, length in enumerate(lengths.tolist()):
        longest = max(longest, length)
        if end > start and (end + 1 - start) * longest > STEPS_AT_ONCE:
            yield slice(start, end)
            start, longest = end, length
    yield slice(start, len(lengths))


def in_blocks(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """`function(*arguments)` for a function of each row, computed a block of rows at a time.

    It takes little more memory than the result does.
    """
    n_rows = len(arguments[0])
    first_row = function(*(argument[:1] for argument in arguments))
    result = first_row.new_empty((n_rows, *first_row.shape[1:]))
    for start in range(0, n_rows, STEPS_AT_ONCE):
        rows = slice(start, start + STEPS_AT_ONCE)
        result[rows] = function(*(argument[rows] for argument in arguments))
    return result


@dataclass(frozen=True)
class Ragged:
    """Says which rows belong to which of n sequences that are stored one after another.

    Attributes:
        lengths: (n,) the number of rows of each sequence.
    """

    lengths: Tensor

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def longest(self) -> int:
        """The length of the longest sequence."""
        return int(self.lengths.max())

    @property
    def mean_length(self) -> float:
        """The rows for each sequence."""
        return len(self.owner) / len(self)

    @cached_property
    def first(self) -> Tensor:
        """(n,): each sequence's first row."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def owner(self) -> Tensor:
        """(rows,): the index of the sequence that each row belongs to."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def position(self) -> Tensor:
        """(rows,): each row's step within its sequence, from 0."""
        return torch.arange(len(self.owner), device=self.owner.device) - self.first[self.owner]

    @cached_property
    def followed(self) -> Tensor:
        """(rows,): whether the next row is of the same sequence."""
        return self.position.roll(-1) > 0

    @cached_property
    def by_position(self) -> tuple[Tensor, list[int]]:
        """All first rows, then all second rows and so on; and how many there are of each.

        Longer sequences come first, so those that go on always lead the position before.
        """
        longest_first = self.lengths[self.owner].argsort(descending=True, stable=True)
        order = longest_first[self.position[longest_first].argsort(stable=True)]
        return order, self.position.bincount().tolist()

    @cached_property
    def place_by_position(self) -> Array:
        """(rows,): each row's place in the order of `by_position`, as a NumPy array."""
        return self.by_position[0].argsort().cpu().numpy()

    @property
    def mask(self) -> Tensor:
        """(n, longest): which entries of a result of `pad` are real steps."""
        return torch.arange(self.longest, device=self.lengths.device) < self.lengths[:, None]

    def pick(self, sequences: Tensor | slice) -> tuple[Tensor, Ragged]:
        """The indices of these sequences' rows, and the `Ragged` that describes those rows."""
        part = Ragged(self.lengths[sequences])
        return self.first[sequences][part.owner] + part.position, part

    def total(self, values: Tensor) -> Tensor:
        """(rows, ...) to (n, ...): each sequence's sum."""
        return values.new_zeros((len(self), *values.shape[1:])).index_add(0, self.owner, values)

    def total_before(self, values: Tensor) -> Tensor:
        """(rows, ...) to (rows, ...): the sum over the earlier rows of each row's sequence."""
        sums = values.double().cumsum(0) - values
        return (sums - sums[self.first][self.owner]).to(values.dtype)

    def pad(self, values: Tensor) -> Tensor:
        """(rows, ...) to (n, longest, ...), with zeros after each sequence's end."""
        padded = values.new_zeros((len(self), self.longest, *values.shape[1:]))
        return padded.index_put((self.owner, self.position), values)


@dataclass(frozen=True)
class EncodedLog:
    """A log as the networks take it. `log[sequences]` is a log of some of its sequences.

    Attributes:
        features: (rows, features) the observations, from `ObservationCoder`.
        actions: (rows, action size) the actions, from `ActionCoder`.
        rewards: (rows,) in the log's units.
        ended: (rows,) whether the episode ended with that row.
        index: Which rows belong to which sequence.
    """

    features: Tensor
    actions: Tensor
    rewards: Tensor
    ended: Tensor
    index: Ragged

    def __getitem__(self, sequences: Tensor | slice) -> EncodedLog:
        rows, index = self.index.pick(sequences)
        return EncodedLog(
            features=self.features[rows],
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            ended=self.ended[rows],
            index=index,
        )

    def sample(self, sequences: Tensor, *, most_rows: int) -> EncodedLog:
        """The first of these `sequences`: as many as hold `most_rows`, and at least 50."""
        enough = int((self.index.lengths[sequences].cumsum(0) <= most_rows).sum())
        return self[sequences[: max(50, enough)]]

    def blocks(self) -> Iterator[EncodedLog]:
        """The log in parts of whole sequences, each small enough to pad."""
        return (self[block] for block in blocks(self.index.lengths))
