"""Coded sequences with one row a step, so that cost follows the rows and not the longest one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from drl.trajectories import Array

STEPS_AT_ONCE = 2048
"""Few enough for the processor's cache."""


def blocks(lengths: Array | Tensor) -> Iterator[slice]:
    """Runs of sequences that hold `STEPS_AT_ONCE` steps at most when padded, or a single one."""
    start, longest = 0, 0
    for end, length in enumerate(lengths.tolist()):
        longest = max(longest, length)
        if end > start and (end + 1 - start) * longest > STEPS_AT_ONCE:
            yield slice(start, end)
            start, longest = end, length
    yield slice(start, len(lengths))


def in_blocks(function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """`function` of each row, with little more memory than the result takes."""
    probe = function(*(part[:1] for part in rows))
    result = probe.new_empty(len(rows[0]), *probe.shape[1:])
    for block, *parts in zip(*(t.split(STEPS_AT_ONCE) for t in (result, *rows)), strict=True):
        block[:] = function(*parts)
    return result


@dataclass(frozen=True)
class Ragged:
    """Which rows belong to which sequence."""

    lengths: Tensor

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def first(self) -> Tensor:
        """(n,): each sequence's first row."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def owner(self) -> Tensor:
        """(rows,): each row's sequence."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def position(self) -> Tensor:
        """(rows,): each row's step, from 0."""
        return torch.arange(len(self.owner), device=self.owner.device) - self.first[self.owner]

    @cached_property
    def followed(self) -> Tensor:
        """(rows,): whether the next row is of the same sequence."""
        return self.position.roll(-1) > 0

    @property
    def mask(self) -> Tensor:
        """(n, longest): the real steps of `pad`."""
        longest = int(self.lengths.max())
        return torch.arange(longest, device=self.lengths.device) < self.lengths[:, None]

    def pick(self, sequences: Tensor | slice) -> tuple[Tensor, Ragged]:
        """The rows of these sequences, and their own layout."""
        part = Ragged(self.lengths[sequences])
        return self.first[sequences][part.owner] + part.position, part

    def total(self, values: Tensor) -> Tensor:
        """(rows, ...) to (n, ...): each sequence's sum."""
        return values.new_zeros(len(self), *values.shape[1:]).index_add(0, self.owner, values)

    def earlier(self, values: Tensor) -> Tensor:
        """(rows, ...): the sum over the rows before each, in its sequence."""
        sums = values.double().cumsum(0) - values
        return (sums - sums[self.first][self.owner]).to(values.dtype)

    def pad(self, values: Tensor) -> Tensor:
        """(rows, ...) to (n, longest, ...), with zeros."""
        padded = values.new_zeros(len(self), int(self.lengths.max()), *values.shape[1:])
        return padded.index_put((self.owner, self.position), values)


@dataclass(frozen=True)
class CodedLog:
    """A log as the networks see it. Every tensor is (rows, ...)."""

    features: Tensor
    actions: Tensor
    rewards: Tensor
    ended: Tensor
    index: Ragged

    def __getitem__(self, sequences: Tensor | slice) -> CodedLog:
        rows, index = self.index.pick(sequences)
        parts = self.features, self.actions, self.rewards, self.ended
        features, actions, rewards, ended = (part[rows] for part in parts)
        return CodedLog(features, actions, rewards, ended, index)
