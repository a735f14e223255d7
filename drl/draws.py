"""Seeded random draws that never touch NumPy's or torch's global generator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from drl.arguments import require_device

Layer = TypeVar("Layer", bound=nn.Module)
Shape = int | Sequence[int]


class Draws:
    """The source of every random number in one fit or rollout.

    Tensors are drawn on the host and then moved to `device`, so a seed means the same everywhere.

    Attributes:
        numpy: The generator for draws of NumPy arrays.
        generator: The generator for draws of tensors, seeded from `numpy`.
    """

    def __init__(self, random_state: Any = None, device: str | torch.device = "cpu") -> None:
        require_device(device)
        self.device = device
        self.numpy = np.random.default_rng(random_state)
        self.generator = torch.Generator().manual_seed(self.seed())

    def seed(self) -> int:
        """Draw a seed, for another library or another `Draws`."""
        return int(self.numpy.integers(2**31))

    def normal(self, shape: Shape) -> Tensor:
        """Draws from N(0, 1)."""
        return torch.randn(shape, generator=self.generator).to(self.device)

    def uniform(self, shape: Shape) -> Tensor:
        """Uniform draws from [0, 1)."""
        return torch.rand(shape, generator=self.generator).to(self.device)

    def integers(self, high: int, shape: Shape) -> Tensor:
        """Uniform draws from 0, 1, …, `high` − 1."""
        size = (shape,) if isinstance(shape, int) else shape
        return torch.randint(high, size, generator=self.generator).to(self.device)

    def categorical(self, logits: Tensor) -> Tensor:
        """(..., k) to (...): an index drawn with the probabilities softmax(logits)."""
        quantile = self.uniform((*logits.shape[:-1], 1))
        cumulative = logits.softmax(-1).cumsum(-1)
        return (cumulative[..., :-1] <= quantile).sum(-1)

    def layer(self, kind: type[Layer], inputs: int, outputs: int, **options: Any) -> Layer:
        """A linear, convolutional or recurrent layer with torch's usual random start.

        Every parameter is uniform within ±1/√fan_in.
        """
        build: Any = kind
        # On the "meta" device torch draws no weights of its own.
        layer = build(inputs, outputs, device="meta", **options).to_empty(device="cpu")
        if isinstance(layer, nn.LSTM):
            fan_in = layer.hidden_size
        else:
            fan_in = math.prod(layer.weight.shape[1:])
        bound = fan_in**-0.5
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -bound, bound, generator=self.generator)
        return layer
