"""Layers and random draws that never touch torch's global generator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

Layer = TypeVar("Layer", bound=nn.Module)
_MAPS = 6  # enough to turn a picture's finer components by an eighth of a circle either way
_ROWS_AT_ONCE = 2**15  # a whole log in double precision would set a fit's peak of memory
_MARGIN = 0.5  # standard deviations: a new sample often passes the logged range by a little


def usable(device: str | torch.device) -> str | torch.device:
    """`device`, if torch can put a tensor there."""
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError, ImportError) as error:
        raise ValueError(
            f"torch cannot use the device {device!r}: {str(error).splitlines()[0]}. Pass "
            "device='cpu', or install a build of torch for that device."
        ) from error
    return device


class Draws:
    """Every random draw of one fit or rollout, from one seed. Draws are made on the host."""

    def __init__(self, random_state: Any = None, device: str | torch.device = "cpu") -> None:
        self.numpy = np.random.default_rng(random_state)
        self.generator = torch.Generator().manual_seed(self.seed())
        self.device = usable(device)

    def seed(self) -> int:
        """A seed for another library."""
        return int(self.numpy.integers(2**31))

    def normal(self, *shape: int) -> Tensor:
        """Standard normal draws."""
        return torch.randn(shape, generator=self.generator).to(self.device)

    def uniform(self, *shape: int) -> Tensor:
        """Even draws from 0 to 1."""
        return torch.rand(shape, generator=self.generator).to(self.device)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Even draws from 0 to `high` − 1."""
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def categorical(self, logits: Tensor) -> Tensor:
        """One draw along the last axis."""
        level = self.uniform(*logits.shape[:-1], 1)
        return (logits.softmax(-1).cumsum(-1)[..., :-1] <= level).sum(-1)

    def layer(self, kind: type[Layer], *args: Any, **options: Any) -> Layer:
        """A linear, convolutional or recurrent layer, initialised as torch would."""
        layer = kind(*args, **options, device="meta").to_empty(device="cpu")
        fan_in = getattr(layer, "hidden_size", None) or math.prod(
            next(layer.parameters()).shape[1:]
        )
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5, self.generator)
        return layer


def mlp(sizes: Sequence[int], draws: Draws, last_scale: float = 1.0) -> nn.Sequential:
    """Linear layers with SiLU between them. A small `last_scale` starts the output near zero."""
    layers = [draws.layer(nn.Linear, *pair) for pair in pairwise(sizes)]
    for layer in layers[:-1]:
        layer.weight.data *= 2  # torch's default shrinks the signal at each layer
    for parameter in layers[-1].parameters():
        parameter.data *= last_scale
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.SiLU())][:-1])


class Shortcut(nn.Module):
    """An `mlp` beside a linear map. Together they start as a copy of the leading inputs."""

    def __init__(self, sizes: Sequence[int], draws: Draws) -> None:
        super().__init__()
        self.curved = mlp(sizes, draws, 0.1)
        self.straight = nn.Parameter(torch.eye(sizes[0], sizes[-1]))

    def forward(self, values: Tensor) -> Tensor:
        return self.curved(values) + values @ self.straight


class Bilinear(nn.Module):
    """A linear map of the state, which the action mixes from a few. It starts at zero.

    Turning or shifting a picture is such a map of its components. Plain layers learn it slowly.
    """

    def __init__(self, inputs: int, n_actions: int, outputs: int, draws: Draws) -> None:
        super().__init__()
        self.shares = mlp([n_actions, 16, _MAPS], draws)
        self.maps = nn.Parameter(torch.zeros(_MAPS * inputs, outputs))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return (self.shares(action)[..., None] * state[..., None, :]).flatten(-2) @ self.maps


def normal(mean: Tensor | float, scale: Tensor) -> Normal:
    """A Gaussian that skips torch's checks, so that a diverging fit reaches our own error."""
    return Normal(mean, scale, validate_args=False)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` holds, or weighted by it; zero if it holds nowhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


class Scaler(nn.Module):
    """Centres and scales the last axis, and remembers the range it was fitted on."""

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in (("mean", 0.0), ("scale", 1.0), ("low", -math.inf), ("high", math.inf)):
            self.register_buffer(name, torch.full((size,), value, dtype=torch.float64))

    def fit(self, rows: Tensor) -> None:
        """Take the moments and the range of `rows`, (n, size)."""
        parts = rows.split(_ROWS_AT_ONCE)
        self.low, self.high = rows.amin(0).double(), rows.amax(0).double()
        self.mean = torch.stack([part.double().sum(0) for part in parts]).sum(0) / len(rows)
        squares = torch.stack([(part - self.mean).square().sum(0) for part in parts]).sum(0)
        self.scale = torch.where(self.high > self.low, (squares / len(rows)).sqrt(), 1.0)

    def forward(self, values: Tensor) -> Tensor:
        """Standardise in double precision, so that a large offset costs no digits."""
        return ((values - self.mean) / self.scale).float()

    def restore(self, standard: Tensor) -> Tensor:
        """Back to the original units."""
        return standard * self.scale + self.mean

    def beyond(self, values: Tensor) -> Tensor:
        """Which values, in the original units, lie well outside the fitted range."""
        return (values - self.clamp(values)).abs() > _MARGIN * self.scale

    def clamp(self, values: Tensor) -> Tensor:
        """Keep values in the original units within the fitted range."""
        return values.clamp(self.low.to(values.dtype), self.high.to(values.dtype))


class Normalised(nn.BatchNorm1d):
    """Batch normalisation of the last axis, whatever the leading ones."""

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.reshape(-1, values.shape[-1])).view(values.shape)


def paper_layers(sizes: Sequence[int], draws: Draws) -> nn.Sequential:
    """Table 2's FC layers: each is followed by a softplus and a batch normalisation."""
    blocks = [
        (draws.layer(nn.Linear, inputs, outputs), nn.Softplus(), Normalised(outputs))
        for inputs, outputs in pairwise(sizes)
    ]
    return nn.Sequential(*[layer for block in blocks for layer in block])
