"""The changes that make the published model work, and the parts that they swap in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.inputs.steps import SAMPLED_ROWS
from drl.models.paper.layers import Architecture, DiagonalGaussian, GaussianHead
from drl.networks import mlp, nearest_centre

_EXAMPLES = 256  # logged values kept for each bin, to draw from
_LOG_SHARE_IF_EMPTY = -30.0
_TABLE_GAIN = 3.0  # an entry sees few steps a batch, so it must move faster than a weight
_FIRST_STEP_SCALE = 0.1  # a `Residual` starts close to a copy of its input


@dataclass(frozen=True)
class Repairs:
    """The switches that `PaperModel` describes. With none on, the model is as published."""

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
    """Cuts vectors of `size` numbers into bins, by the nearest centre.

    Attributes:
        centres: (bins, size).
        means: (bins, size) the mean of the logged values in each bin.
        log_shares: (bins,) the log of each bin's share of the logged values.
        examples: (bins, ·, size) logged values from each bin.
    """

    def __init__(self, n_bins: int, size: int) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.zeros(n_bins, size))
        self.means = nn.Buffer(torch.zeros(n_bins, size))
        self.log_shares = nn.Buffer(torch.zeros(n_bins))
        self.examples = nn.Buffer(torch.zeros(n_bins, _EXAMPLES, size))

    def fit(self, values: Tensor, draws: Draws, centres: Tensor | None = None) -> None:
        """Measure the bins of (rows, size) `values`.

        Without `centres`, k-means places them. Then no bin spans a gap, such as that between the
        usual rewards and a rare penalty.
        """
        if centres is None:
            sample = values[draws.integers(len(values), SAMPLED_ROWS)].cpu().numpy()
            distinct, counts = np.unique(sample, axis=0, return_counts=True)
            kmeans = KMeans(min(len(self.centres), len(distinct)), random_state=draws.seed())
            centres = values.new_tensor(kmeans.fit(distinct, sample_weight=counts).cluster_centers_)
        self.centres[:] = centres[0]  # spare bins repeat the first, which wins the tie
        self.centres[: len(centres)] = centres
        self.log_shares.fill_(_LOG_SHARE_IF_EMPTY)
        labels = torch.cat([self(part) for part in values.split(SAMPLED_ROWS)])
        for label in labels.unique():
            inside = values[labels == label]
            self.means[label] = inside.mean(0)
            self.log_shares[label] = np.log(len(inside) / len(values))
            self.examples[label] = inside[draws.integers(len(inside), _EXAMPLES)]

    def forward(self, values: Tensor) -> Tensor:
        """(..., size) to (...): each value's bin."""
        if values.shape[-1] == 1:  # exact, where an outlier crowds the other centres together
            return (values - self.centres[:, 0]).abs().argmin(-1)
        return nearest_centre(values, self.centres)


class Binned(NamedTuple):
    """A histogram with (..., bins) `logits`, which can stand in for a `DiagonalGaussian`."""

    logits: Tensor
    bins: Bins

    @property
    def mean(self) -> Tensor:
        """(..., size): the expected value."""
        return self.logits.softmax(-1) @ self.bins.means

    def log_prob(self, value: Tensor) -> Tensor:
        """(..., size) to (...): the log-probability of each value's bin."""
        return self.logits.log_softmax(-1).take_along_dim(self.bins(value)[..., None], -1)[..., 0]

    def draw(self, draws: Draws) -> Tensor:
        """(..., size): a logged value from a drawn bin."""
        drawn = draws.categorical(self.logits)
        return self.bins.examples[drawn, draws.integers(_EXAMPLES, drawn.shape)]


class BinnedHead(nn.Module):
    """A histogram for p(a | z, u); or, given the action's bins in `by`, for p(r | z, a, u).

    Its logits are the bins' logged log-shares, plus a network's outputs. With `tables`, u does not
    enter that network, and adds Σₖ uₖ · table[the action's bin, k] instead.

    Args:
        input_sizes: Those of z, then of a if it is an input, then of u.
    """

    def __init__(
        self,
        architecture: Architecture,
        *,
        input_sizes: list[int],
        bins: Bins,
        by: Bins | None,
        tables: bool,
    ) -> None:
        super().__init__()
        self.bins = bins
        self.by = by
        n_bins = len(bins.centres)
        network_sizes = input_sizes[:-1] if tables else input_sizes
        self.network = architecture.joined(network_sizes, trunk=[100, 100])
        self.last = mlp([architecture.width, n_bins], architecture.draws, last_scale=0.0)
        shape = (1 if by is None else len(by.centres), max(1, input_sizes[-1]), n_bins)
        self.table = nn.Parameter(torch.zeros(shape)) if tables else None

    def start_from(self, log_probabilities: Tensor) -> None:
        """Set the table so that the strata start with these (strata, bins) log-probabilities."""
        assert self.table is not None
        self.table.data[:] = (log_probabilities - self.bins.log_shares.clamp(min=-20)) / _TABLE_GAIN

    def forward(self, *inputs: Tensor) -> Binned:
        """The histogram given z, then a if it is an input, then u."""
        if self.table is None:
            return Binned(self.last(self.network(*inputs)) + self.bins.log_shares, self.bins)
        *others, u = inputs
        rows = self.table[0]
        if self.by is not None:
            action_bins = self.by(others[1])
            picked = self.table.index_select(0, action_bins.flatten())
            rows = picked.view(action_bins.shape + rows.shape)
        if u.shape[-1]:
            of_confounder = (u[..., None] * rows).sum(-2)
        else:  # one row serves all; the sum of nothing only broadcasts it to u's leading axes
            of_confounder = rows[..., 0, :] + u.sum(-1, keepdim=True)
        shared = self.last(self.network(*others)) + self.bins.log_shares
        return Binned(shared + _TABLE_GAIN * of_confounder, self.bins)


class Residual(nn.Module):
    """Adds its first input, cut or padded to size, to the mean of a Gaussian `conditional`.

    The conditional is reset to take small steps, with a variance of softplus(`variance_bias`).
    """

    def __init__(self, conditional: nn.Module, variance_bias: float = 0.0) -> None:
        super().__init__()
        self.step = conditional
        (head,) = (part for part in conditional.modules() if isinstance(part, GaussianHead))
        head.linear.weight.data *= _FIRST_STEP_SCALE
        mean_biases, variance_biases = head.linear.bias.data.chunk(2)
        mean_biases.zero_()
        variance_biases.fill_(variance_bias)

    def forward(self, *inputs: Tensor) -> DiagonalGaussian:
        step, scale = self.step(*inputs)
        start = nn.functional.pad(inputs[0], (0, step.shape[-1] - inputs[0].shape[-1]))
        return DiagonalGaussian(start + step, scale)
