"""From an image's principal components to its pixels, with the sharp edges that they lack."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.networks import mlp

_HIDDEN = 128
_STEEPNESS = 5.0  # a little over 4, at which the sigmoid's middle has a slope of 1
_EXTREME_QUANTILES = (0.02, 0.998)  # of the pixels; most pictures are mostly background


class PixelDecoder(nn.Module):
    """pixels = dark + (light − dark) · sigmoid(slope · (linear − middle) + detail(components)).

    `linear`, the sum of the principal components, is blurred, and ripples beyond the picture's
    darkest and lightest values. The sigmoid takes the ripples out, and a network adds detail.

    Attributes:
        extremes: The learned (dark, light).
        curve: The learned (middle, slope).
    """

    def __init__(self, *, n_components: int, n_pixels: int, draws: Draws) -> None:
        super().__init__()
        self.detail = mlp([n_components, _HIDDEN, n_pixels], draws, last_scale=0.0)
        self.extremes = nn.Parameter(torch.tensor([0.0, 1.0]))
        self.curve = nn.Parameter(torch.tensor([0.5, _STEEPNESS]))

    def start_from(self, linear: Tensor) -> None:
        """Start the sigmoid so that it spans the values of these (n, pixels) linear images."""
        self.extremes.data = linear.quantile(linear.new_tensor(_EXTREME_QUANTILES))
        dark, light = self.extremes.data
        self.curve.data = torch.stack([(dark + light) / 2, _STEEPNESS / (light - dark + 1e-3)])

    def forward(self, components: Tensor, linear: Tensor) -> Tensor:
        """(..., pixels), from the (..., components) and their (..., pixels) linear image."""
        dark, light = self.extremes
        middle, slope = self.curve
        logits = torch.addcmul(self.detail(components), linear - middle, slope)
        return torch.addcmul(dark, logits.sigmoid(), light - dark)
