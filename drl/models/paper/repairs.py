"""The changes that make the published model work, and the parts that they swap in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from drl.models.paper.layers import Architecture, DiagonalGaussian, Head
from drl.networks import Draws, mlp

REWARD_BINS = 24  # finer bins show more of the state's effect, and each holds fewer steps
_SAMPLE = 40_000  # rewards enough to place the bins
_EXAMPLES = 256  # logged values kept for each bin, to draw from
_EMPTY = -30.0  # the log-share of a bin that holds nothing
_TABLE_GAIN = 3.0  # an entry sees few steps a batch, so it must move faster than a weight
_FIRST_STEP = 0.1  # a residual conditional starts close to a copy of its input
SHARP = -2.0  # a first variance, before the softplus; one as wide as the prior hides the state


@dataclass(frozen=True)
class Repairs:
    """`PaperModel`'s switches. With none on, the model is as published."""

    binned: bool = False
    categorical: bool = False
    tables: bool = False
    warm_start: bool = False
    filtered: bool = False
    residual: bool = False
    blind_decoder: bool = False
    components: int | None = None
    memory: bool = False
    bilinear: bool = False


class Bins(nn.Module):
    """Cuts values into bins by the nearest centre, and keeps logged values from each."""

    def __init__(self, n_bins: int, size: int) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.zeros(n_bins, size))
        self.means = nn.Buffer(torch.zeros(n_bins, size))
        self.log_shares = nn.Buffer(torch.zeros(n_bins))
        self.examples = nn.Buffer(torch.zeros(n_bins, _EXAMPLES, size))

    def fit(self, values: Tensor, draws: Draws, centres: Tensor | None = None) -> None:
        """Measure the bins of `values`, (rows, size). By default k-means places them, so that
        none spans a gap such as that between the usual rewards and a rare penalty."""
        if centres is None:
            sample = values[draws.integers(len(values), _SAMPLE)].cpu().numpy()
            distinct, counts = np.unique(sample, axis=0, return_counts=True)
            means = KMeans(min(len(self.centres), len(distinct)), random_state=draws.seed())
            centres = values.new_tensor(means.fit(distinct, sample_weight=counts).cluster_centers_)
        self.centres[:] = centres[0]  # spare bins repeat the first, which wins the tie
        self.centres[: len(centres)] = centres
        self.log_shares.fill_(_EMPTY)
        found = torch.cat([self(rows) for rows in values.split(_SAMPLE)])
        for index in found.unique():
            pool = values[found == index]
            self.means[index], self.log_shares[index] = pool.mean(0), np.log(len(pool) / len(found))
            self.examples[index] = pool[draws.integers(len(pool), _EXAMPLES)]

    def forward(self, values: Tensor) -> Tensor:
        """(..., size) to (...): each value's bin."""
        if values.shape[-1] == 1:  # exact, where an outlier crowds the other centres together
            return (values - self.centres[:, 0]).abs().argmin(-1)
        return (values @ self.centres.T - self.centres.square().sum(1) / 2).argmax(-1)


class Binned(NamedTuple):
    """A histogram, with the methods of a `DiagonalGaussian`."""

    logits: Tensor
    bins: Bins

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        return self.logits.softmax(-1) @ self.bins.means

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-chance of the value's bin."""
        return self.logits.log_softmax(-1).take_along_dim(self.bins(value)[..., None], -1)[..., 0]

    def draw(self, draws: Draws) -> Tensor:
        """A logged value from a drawn bin."""
        chosen = draws.categorical(self.logits)
        return self.bins.examples[chosen, draws.integers(_EXAMPLES, *chosen.shape)]


class BinnedHead(nn.Module):
    """p(a | z, u); or p(r | z, a, u), given the bins of the action in `by`.

    With `tables`, u skips the network: it picks a row of logits, which is added to the network's.
    """

    def __init__(
        self, blocks: Architecture, inputs: list[int], bins: Bins, by: Bins | None, tables: bool
    ) -> None:
        super().__init__()
        self.bins, self.by, n_bins = bins, by, len(bins.centres)
        self.network = blocks.joined(inputs[:-1] if tables else inputs, [100, 100])
        self.last = mlp([blocks.width, n_bins], blocks.draws, 0.0)
        rows = 1 if by is None else len(by.centres)
        self.table = nn.Parameter(torch.zeros(rows, max(1, inputs[-1]), n_bins)) if tables else None

    def start_from(self, log_chances: Tensor) -> None:
        """Make each stratum's bins this likely, (strata, bins), whatever the state."""
        assert self.table is not None
        self.table.data[:] = (log_chances - self.bins.log_shares.clamp(min=-20)) / _TABLE_GAIN

    def forward(self, *inputs: Tensor) -> Binned:
        """From z, then a if it counts, then u."""
        *others, u = inputs
        if self.table is None:
            return Binned(self.last(self.network(*inputs)) + self.bins.log_shares, self.bins)
        rows = self.table[0]
        if self.by is not None:
            cells = self.by(others[1])
            rows = self.table.index_select(0, cells.flatten()).view(*cells.shape, *rows.shape)
        # The twin has no u, and one row for all.
        own = (u[..., None] * rows).sum(-2) if u.shape[-1] else rows[..., 0, :] + u.sum(-1, True)
        shared = self.last(self.network(*others)) + self.bins.log_shares
        return Binned(shared + _TABLE_GAIN * own, self.bins)


class Residual(nn.Module):
    """A Gaussian conditional whose mean is its first input, cut or padded to size, plus a step."""

    def __init__(self, conditional: nn.Module, variance: float = 0.0) -> None:
        super().__init__()
        self.step = conditional
        (head,) = (part for part in conditional.modules() if isinstance(part, Head))
        head.linear.weight.data *= _FIRST_STEP
        means, variances = head.linear.bias.data.chunk(2)
        means.zero_()
        variances.fill_(variance)

    def forward(self, start: Tensor, *others: Tensor) -> DiagonalGaussian:
        step, scale = self.step(start, *others)
        padding = 0, step.shape[-1] - start.shape[-1]
        return DiagonalGaussian(nn.functional.pad(start, padding) + step, scale)
