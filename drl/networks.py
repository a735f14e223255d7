"""The layers that the models and the agent are built from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from drl.draws import Draws

_BILINEAR_MAPS = 6  # enough to turn a picture's finer components by an eighth of a circle
_ROWS_AT_ONCE = 2**15  # a whole log in double precision would set a fit's peak of memory
_RANGE_MARGIN = 0.5  # standard deviations: a new sample often passes the logged range by a little


def mlp(sizes: Sequence[int], draws: Draws, *, last_scale: float = 1.0) -> nn.Sequential:
    """A multilayer perceptron from `sizes[0]` inputs to `sizes[-1]` outputs, with SiLU activations.

    The last layer's random start is multiplied by `last_scale`: with 0, the first outputs are 0.
    """
    *hidden, last = (draws.layer(nn.Linear, inputs, outputs) for inputs, outputs in pairwise(sizes))
    network = nn.Sequential()
    for layer in hidden:
        layer.weight.data *= 2  # torch's default shrinks the signal at each layer
        network.extend([layer, nn.SiLU()])
    for parameter in last.parameters():
        parameter.data *= last_scale
    return network.append(last)


def paper_layers(sizes: Sequence[int], draws: Draws) -> nn.Sequential:
    """Fully connected layers as in the paper's Table 2: linear, softplus, batch normalisation."""
    network = nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        network.append(draws.layer(nn.Linear, inputs, outputs))
        network.extend([nn.Softplus(), LastAxisBatchNorm(outputs)])
    return network


class LastAxisBatchNorm(nn.BatchNorm1d):
    """Batch normalisation of (..., size) tensors, with all the leading axes as the batch."""

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.reshape(-1, values.shape[-1])).view(values.shape)


class SkipMLP(nn.Module):
    """y = mlp(x) + x W. At the start W copies the leading inputs, and the perceptron is near 0."""

    def __init__(self, sizes: Sequence[int], draws: Draws) -> None:
        super().__init__()
        self.nonlinear = mlp(sizes, draws, last_scale=0.1)
        self.skip = nn.Parameter(torch.eye(sizes[0], sizes[-1]))

    def forward(self, values: Tensor) -> Tensor:
        return self.nonlinear(values) + values @ self.skip


class Bilinear(nn.Module):
    """y = Σₖ sₖ(action) · state Mₖ: a linear map of the state, which the action mixes from a few.

    Turning or shifting a picture is such a map of its principal components, and plain layers learn
    it slowly. The maps Mₖ start at zero.
    """

    def __init__(self, *, inputs: int, action_size: int, outputs: int, draws: Draws) -> None:
        super().__init__()
        self.shares = mlp([action_size, 16, _BILINEAR_MAPS], draws)
        self.maps = nn.Parameter(torch.zeros(_BILINEAR_MAPS * inputs, outputs))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """From (..., inputs) and (..., action_size) to (..., outputs)."""
        products = self.shares(action)[..., None] * state[..., None, :]
        return products.flatten(-2) @ self.maps


class Scaler(nn.Module):
    """Standardises the last axis, and remembers the range that it was fitted on.

    Attributes:
        mean, scale: (size,) each column's mean and standard deviation; 1 for a constant column.
        low, high: (size,) each column's least and greatest value.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.scale: Tensor = nn.Buffer(torch.ones(size, dtype=torch.float64))
        self.low: Tensor = nn.Buffer(torch.full((size,), -math.inf, dtype=torch.float64))
        self.high: Tensor = nn.Buffer(torch.full((size,), math.inf, dtype=torch.float64))

    def fit(self, rows: Tensor) -> None:
        """Take the moments and the range of `rows`, (n, size)."""
        parts = rows.split(_ROWS_AT_ONCE)
        self.low = rows.amin(0).double()
        self.high = rows.amax(0).double()
        self.mean = torch.stack([part.double().sum(0) for part in parts]).sum(0) / len(rows)
        squares = torch.stack([(part - self.mean).square().sum(0) for part in parts]).sum(0)
        self.scale = torch.where(self.high > self.low, (squares / len(rows)).sqrt(), 1.0)

    def forward(self, values: Tensor) -> Tensor:
        """(values − mean) / scale, in double precision so that a large offset costs no digits."""
        return ((values - self.mean) / self.scale).float()

    def restore(self, standardised: Tensor) -> Tensor:
        """Standardised values back in the original units."""
        return standardised * self.scale + self.mean

    def clamp(self, values: Tensor) -> Tensor:
        """Values in the original units, moved into the fitted range."""
        return values.clamp(self.low.to(values.dtype), self.high.to(values.dtype))

    def beyond(self, values: Tensor) -> Tensor:
        """Whether each value, in the original units, lies well outside the fitted range."""
        return (values - self.clamp(values)).abs() > _RANGE_MARGIN * self.scale


def normal(mean: Tensor | float, scale: Tensor) -> Normal:
    """N(mean, scale²) without torch's checks, so that a diverging fit reaches our own error."""
    return Normal(mean, scale, validate_args=False)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Σ wᵢ vᵢ / max(1, Σ wᵢ). With a boolean mask as the weights, the mean of the values in it."""
    return (values * weights).sum() / weights.sum().clamp(min=1)


def nearest_centre(points: Tensor, centres: Tensor) -> Tensor:
    """The index of the nearest of the (k, size) `centres` to each of the (..., size) `points`.

    It maximises x·c − ‖c‖²/2, which is −‖x − c‖²/2 but for a term that is the same for all c.
    """
    return (points @ centres.T - centres.square().sum(1) / 2).argmax(-1)


def of_cell(values: Tensor, cells: Tensor) -> Tensor:
    """(..., strata): from (..., strata, cells) `values`, those at each row's entry in `cells`."""
    return values.take_along_dim(cells[..., None, None], -1)[..., 0]
