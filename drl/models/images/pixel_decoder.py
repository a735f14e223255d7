"""From an image's principal components to its pixels, with the edges that they lack."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from drl.networks import Draws, mlp

_HIDDEN = 128
_STEEPNESS = 5.0  # a little over 4, at which the curve's middle follows the components' sum
_EXTREMES = (0.02, 0.998)  # quantiles of the pixels; most pictures are mostly background


class Painter(nn.Module):
    """A sum of components is blurred, and ripples beyond the picture's darkest and lightest. This
    passes it through an S-curve between those two, and lets a network add detail."""

    def __init__(self, n_features: int, n_pixels: int, draws: Draws) -> None:
        super().__init__()
        self.detail = mlp([n_features, _HIDDEN, n_pixels], draws, 0.0)
        self.levels = nn.Parameter(torch.tensor([0.0, 1.0]))
        self.curve = nn.Parameter(torch.tensor([0.5, _STEEPNESS]))

    def start_from(self, blurred: Tensor) -> None:
        """Span these pixels."""
        low, high = self.levels.data = blurred.quantile(blurred.new_tensor(_EXTREMES))
        self.curve.data = torch.stack([(low + high) / 2, _STEEPNESS / (high - low + 1e-3)])

    def forward(self, features: Tensor, blurred: Tensor) -> Tensor:
        """(..., pixels), from the components and their sum."""
        (low, high), (middle, slope) = self.levels, self.curve
        logits = torch.addcmul(self.detail(features), blurred - middle, slope)
        return torch.addcmul(low, logits.sigmoid(), high - low)
