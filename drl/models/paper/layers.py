"""The building blocks of Table 2, and their lean counterparts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import kl_divergence

from drl.networks import Draws, Normalised, mlp, normal, paper_layers

_SMALLEST_VARIANCE = 1e-4
FRAME = (28, 28)


class DiagonalGaussian(NamedTuple):
    """A diagonal Gaussian over the last axis."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def stack(cls, steps: Sequence[DiagonalGaussian]) -> DiagonalGaussian:
        """One for each step, joined along axis 1."""
        return cls(*(torch.stack(part, 1) for part in zip(*steps, strict=True)))

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density."""
        return normal(*self).log_prob(value).sum(-1)

    def draw(self, draws: Draws | None) -> Tensor:
        """A reparameterised draw, or the mean without `draws`."""
        if draws is None:
            return self.mean
        return self.mean + self.scale * draws.normal(*self.mean.shape)

    def divergence(self, other: DiagonalGaussian) -> Tensor:
        """KL(self ‖ other)."""
        return kl_divergence(normal(*self), normal(*other)).sum(-1)

    def times(self, other: DiagonalGaussian) -> DiagonalGaussian:
        """The normalised product of the two densities."""
        gain = self.scale.square() / (self.scale.square() + other.scale.square())
        return DiagonalGaussian(self.mean.lerp(other.mean, gain), other.scale * gain.sqrt())

    def standard(self) -> DiagonalGaussian:
        """N(0, I) of the same shape."""
        return DiagonalGaussian(torch.zeros_like(self.mean), torch.ones_like(self.scale))


class Head(nn.Module):
    """The last layers of a pair such as f₁ and f₂: a mean, and a softplus variance."""

    def __init__(
        self, inputs: int, outputs: int, draws: Draws, squash: Callable[[Tensor], Tensor] | None
    ) -> None:
        super().__init__()
        self.linear, self.squash = draws.layer(nn.Linear, inputs, 2 * outputs), squash

    def forward(self, hidden: Tensor) -> DiagonalGaussian:
        mean, variance = self.linear(hidden).chunk(2, -1)
        scale = (nn.functional.softplus(variance) + _SMALLEST_VARIANCE).sqrt()
        return DiagonalGaussian(mean if self.squash is None else self.squash(mean), scale)


class Joined(nn.Module):
    """Table 2's {·, ·} → ·: a branch for each input, side by side, then a trunk."""

    def __init__(self, branches: Sequence[nn.Module], trunk: nn.Module) -> None:
        super().__init__()
        self.branches, self.trunk = nn.ModuleList(branches), trunk

    def forward(self, *inputs: Tensor) -> Tensor | DiagonalGaussian:
        parts = [branch(value) for branch, value in zip(self.branches, inputs, strict=True)]
        leading = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return self.trunk(torch.cat([part.expand(*leading, -1) for part in parts], -1))


class _AsPictures(nn.Module):
    """Runs convolutions over flat vectors with any leading axes."""

    def __init__(self, shape: Sequence[int], layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.shape, self.layers = tuple(shape), nn.Sequential(*layers)

    def forward(self, flat: Tensor) -> Tensor:
        return self.layers(flat.reshape(-1, *self.shape)).reshape(*flat.shape[:-1], -1)


@dataclass(frozen=True)
class Architecture:
    """Builds Table 2's layers, or lean ones: one width, no branches, no convolutions.

    Table 2 gives no strides. Encoders here halve the picture at each layer, and the decoder's
    7, 14 and 28 are read as the sizes of its pictures. Observations other than 28 × 28 images get
    dense layers in place of the convolutions.
    """

    paper: bool
    hidden: int
    observation_shape: tuple[int, ...]
    n_features: int
    draws: Draws

    @property
    def width(self) -> int:
        """The size of a branch, and of the LSTMs."""
        return 100 if self.paper else self.hidden

    def dense(self, *sizes: int) -> nn.Sequential:
        """Fully connected layers, each with its activation."""
        if self.paper:
            return paper_layers(sizes, self.draws)
        return nn.Sequential(mlp(sizes, self.draws), nn.SiLU())

    def joined(
        self,
        inputs: Sequence[int | nn.Module],
        trunk: Sequence[int],
        outputs: int | None = None,
        squash: Callable[[Tensor], Tensor] | None = None,
    ) -> Joined:
        """Join inputs, given as sizes or as frame encoders; end in a Gaussian if `outputs`."""
        branches, widths = zip(*map(self._branch, inputs), strict=True)
        sizes = [size if self.paper else self.hidden for size in trunk]
        layers = self.dense(sum(widths), *sizes)
        if outputs is not None:
            layers.append(Head(sizes[-1], outputs, self.draws, squash))
        return Joined(branches, layers)

    def encoder(self, *channels: int) -> nn.Sequential:
        """From an observation to `width` numbers."""
        if not self.paper and len(self.observation_shape) > 1:
            # Hundreds of uncentred pixels would swamp the first layer, and z would stay empty.
            centred = Normalised(self.n_features, affine=False)
            return nn.Sequential(centred, self.dense(self.n_features, self.width))
        if not (self.paper and self.observation_shape == FRAME):
            return self.dense(self.n_features, self.width)
        layers, side = [], FRAME[0]
        for pair in pairwise((1, *channels)):
            layers += self._convolution(nn.Conv2d, *pair, 5, 2, 2)
            side = (side + 1) // 2
        return nn.Sequential(
            _AsPictures((1, *FRAME), layers), self.dense(channels[-1] * side**2, self.width)
        )

    def decoder(self, inputs: int) -> nn.Module:
        """f₁ and f₂: from z and u to the observation."""
        squash = torch.sigmoid if len(self.observation_shape) > 1 else None
        if not (self.paper and self.observation_shape == FRAME):
            size = 512 if self.paper else self.hidden
            return self.dense(inputs, size, size).append(
                Head(size, self.n_features, self.draws, squash)
            )
        layers = [
            *self._convolution(nn.ConvTranspose2d, 32, 32, 3, 2, 1),
            *self._convolution(nn.ConvTranspose2d, 32, 16, 4, 2, 1),
            *self._convolution(nn.ConvTranspose2d, 16, 1, 4, 2, 1),
        ]
        head = Head(self.n_features, self.n_features, self.draws, squash)
        return nn.Sequential(self.dense(inputs, 512), _AsPictures((32, 4, 4), layers), head)

    def _branch(self, part: int | nn.Module) -> tuple[nn.Module, int]:
        if not isinstance(part, int):
            return part, self.width
        if self.paper and part:  # M_orin's confounder has size 0, and gets no layer
            return self.dense(part, self.width), self.width
        return nn.Identity(), part

    def _convolution(
        self, kind: type[nn.Module], inputs: int, outputs: int, *shape: int
    ) -> list[nn.Module]:
        return [
            self.draws.layer(kind, inputs, outputs, *shape),
            nn.Softplus(),
            nn.BatchNorm2d(outputs),
        ]


class Reader(nn.Module):
    """The bidirectional LSTM over (x, a, r) of eq. 14 and 15."""

    def __init__(self, blocks: Architecture, n_actions: int) -> None:
        super().__init__()
        self.embed = blocks.joined([blocks.encoder(16, 32), n_actions, 1], [100, 100])
        width = blocks.width
        self.lstm = blocks.draws.layer(nn.LSTM, width, width, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, a: Tensor, r: Tensor, mask: Tensor) -> Tensor:
        """(n, T, width): h_left + h_right. Padding reaches neither direction."""
        steps = self.embed(x, a, r)
        if mask.all():
            both = self.lstm(steps)[0]
        else:
            packed = nn.utils.rnn.pack_padded_sequence(steps, mask.sum(1).cpu(), True, False)
            both = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True, 0, mask.shape[1])[0]
        return both.unflatten(-1, (2, -1)).sum(-2)


class Combiner(nn.Module):
    """App. D: q(z_t | z_{t−1}, a_{t−1}, h_t)."""

    def __init__(self, state_dim: int, n_actions: int, width: int, draws: Draws) -> None:
        super().__init__()
        self.state = draws.layer(nn.Linear, state_dim, width)
        self.action = draws.layer(nn.Linear, n_actions, width)
        self.head = Head(width, state_dim, draws, None)

    def forward(self, hidden: Tensor, previous: tuple[Tensor, Tensor] | None) -> DiagonalGaussian:
        """At the first step, the previous state and action are zero."""
        if previous is None:
            z, a = self.state.bias, self.action.bias
        else:
            z, a = self.state(previous[0]), self.action(previous[1])
        return self.head((torch.tanh(z) + torch.tanh(a) + hidden) / 4)
