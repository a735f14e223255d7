"""The building blocks of the paper's Table 2, and their lean counterparts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import kl_divergence
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from drl.draws import Draws
from drl.models.inputs.steps import EncodedLog
from drl.networks import LastAxisBatchNorm, mlp, normal, paper_layers

_SMALLEST_VARIANCE = 1e-4
_FRAME = (28, 28)

Squash = Callable[[Tensor], Tensor] | None
"""A function that keeps a mean within its range, such as tanh; or None for no bounds."""


class Batch(NamedTuple):
    """n sequences, padded to T steps.

    Attributes:
        features, actions: (n, T, ·).
        rewards: (n, T, 1).
        mask: (n, T) which steps are real.
    """

    features: Tensor
    actions: Tensor
    rewards: Tensor
    mask: Tensor

    @classmethod
    def of(cls, log: EncodedLog) -> Batch:
        """Pad the sequences of `log` with zeros."""
        pad = log.index.pad
        return cls(pad(log.features), pad(log.actions), pad(log.rewards[:, None]), log.index.mask)


class DiagonalGaussian(NamedTuple):
    """N(mean, diag(scale²)) over the last axis."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def stack(cls, steps: Sequence[DiagonalGaussian]) -> DiagonalGaussian:
        """One (n, size) Gaussian for each of T steps, as one of (n, T, size)."""
        mean = torch.stack([step.mean for step in steps], 1)
        scale = torch.stack([step.scale for step in steps], 1)
        return cls(mean, scale)

    def at(self, steps: slice) -> DiagonalGaussian:
        """Some `steps` of an (n, T, size) Gaussian."""
        return DiagonalGaussian(self.mean[:, steps], self.scale[:, steps])

    def log_prob(self, value: Tensor) -> Tensor:
        """(..., size) to (...): the log-density."""
        return normal(self.mean, self.scale).log_prob(value).sum(-1)

    def draw(self, draws: Draws | None) -> Tensor:
        """mean + scale · ε, through which gradients pass; or the mean without `draws`."""
        if draws is None:
            return self.mean
        return self.mean + self.scale * draws.normal(self.mean.shape)

    def divergence(self, other: DiagonalGaussian) -> Tensor:
        """(...): KL(self ‖ other)."""
        return kl_divergence(normal(self.mean, self.scale), normal(other.mean, other.scale)).sum(-1)

    def times(self, other: DiagonalGaussian) -> DiagonalGaussian:
        """The normalised product of the two densities, as in a Kalman filter's update."""
        gain = self.scale.square() / (self.scale.square() + other.scale.square())
        return DiagonalGaussian(self.mean.lerp(other.mean, gain), other.scale * gain.sqrt())

    def standard(self) -> DiagonalGaussian:
        """N(0, I), in this one's shape."""
        return DiagonalGaussian(torch.zeros_like(self.mean), torch.ones_like(self.scale))


class GaussianHead(nn.Module):
    """A last layer that gives a Gaussian: mean = squash(W₁h), and variance = softplus(W₂h)."""

    def __init__(self, inputs: int, outputs: int, draws: Draws, squash: Squash = None) -> None:
        super().__init__()
        self.linear = draws.layer(nn.Linear, inputs, 2 * outputs)
        self.squash = squash

    def forward(self, hidden: Tensor) -> DiagonalGaussian:
        mean, variance = self.linear(hidden).chunk(2, -1)
        scale = (nn.functional.softplus(variance) + _SMALLEST_VARIANCE).sqrt()
        return DiagonalGaussian(mean if self.squash is None else self.squash(mean), scale)


class Joined(nn.Module):
    """trunk([branch₁(input₁), branch₂(input₂), …]). The inputs' leading axes are broadcast."""

    def __init__(self, branches: Sequence[nn.Module], trunk: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.trunk = trunk

    def forward(self, *inputs: Tensor) -> Tensor | DiagonalGaussian:
        parts = [branch(value) for branch, value in zip(self.branches, inputs, strict=True)]
        return self.trunk(side_by_side(parts))


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors along their last axis, after broadcasting the others."""
    leading = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand((*leading, -1)) for part in parts], -1)


class _Convolutions(nn.Module):
    """Runs `layers` on (..., pixels) vectors, as images of `shape`: (channels, height, width)."""

    def __init__(self, shape: Sequence[int], layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.layers = nn.Sequential(*layers)

    def forward(self, flat: Tensor) -> Tensor:
        return self.layers(flat.reshape((-1, *self.shape))).reshape((*flat.shape[:-1], -1))


@dataclass(frozen=True)
class Architecture:
    """Builds Table 2's layers if `paper`; or else lean ones, which all have the width `hidden` and
    have no branches or convolutions.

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

    def dense(self, sizes: Sequence[int]) -> nn.Sequential:
        """Fully connected layers of these sizes, each with its activation."""
        if self.paper:
            return paper_layers(sizes, self.draws)
        return nn.Sequential(mlp(sizes, self.draws), nn.SiLU())

    def joined(
        self,
        inputs: Sequence[int | nn.Module],
        *,
        trunk: Sequence[int],
        outputs: int | None = None,
        squash: Squash = None,
    ) -> Joined:
        """A network of several `inputs`, each given as its size or as an `encoder`.

        `trunk` holds Table 2's sizes of the layers after the join. With `outputs`, the network ends
        in a `GaussianHead` of that size.
        """
        branches, widths = zip(*map(self._branch, inputs), strict=True)
        sizes = [size if self.paper else self.hidden for size in trunk]
        layers = self.dense([sum(widths), *sizes])
        if outputs is not None:
            layers.append(GaussianHead(sizes[-1], outputs, self.draws, squash))
        return Joined(branches, layers)

    def encoder(self, channels: Sequence[int]) -> nn.Sequential:
        """From an observation to `width` numbers. Table 2's convolutions have these `channels`."""
        if not self.paper and len(self.observation_shape) > 1:
            # Hundreds of uncentred pixels would swamp the first layer, and z would stay empty.
            centring = LastAxisBatchNorm(self.n_features, affine=False)
            return nn.Sequential(centring, self.dense([self.n_features, self.width]))
        if not self._convolves:
            return self.dense([self.n_features, self.width])
        layers, side = [], _FRAME[0]
        for inputs, outputs in pairwise((1, *channels)):
            layers += self._convolution(nn.Conv2d, inputs, outputs, kernel_size=5, padding=2)
            side = (side + 1) // 2
        convolutions = _Convolutions((1, *_FRAME), layers)
        return nn.Sequential(convolutions, self.dense([channels[-1] * side**2, self.width]))

    def decoder(self, inputs: int) -> nn.Module:
        """From `inputs` numbers to a Gaussian over the observation. Pixels' means lie in (0, 1)."""
        squash = torch.sigmoid if len(self.observation_shape) > 1 else None
        if not self._convolves:
            size = 512 if self.paper else self.hidden
            layers = self.dense([inputs, size, size])
            return layers.append(GaussianHead(size, self.n_features, self.draws, squash))
        doublings = [
            *self._convolution(nn.ConvTranspose2d, 32, 32, kernel_size=3, padding=1),
            *self._convolution(nn.ConvTranspose2d, 32, 16, kernel_size=4, padding=1),
            *self._convolution(nn.ConvTranspose2d, 16, 1, kernel_size=4, padding=1),
        ]
        head = GaussianHead(self.n_features, self.n_features, self.draws, squash)
        return nn.Sequential(self.dense([inputs, 512]), _Convolutions((32, 4, 4), doublings), head)

    @property
    def _convolves(self) -> bool:
        """Whether the observations are the paper's frames, and so get Table 2's convolutions."""
        return self.paper and self.observation_shape == _FRAME

    def _branch(self, source: int | nn.Module) -> tuple[nn.Module, int]:
        """The layers that one input passes before a join, and the size that they give."""
        if not isinstance(source, int):
            return source, self.width
        if self.paper and source:  # a confounder of size 0 gets no layer
            return self.dense([source, self.width]), self.width
        return nn.Identity(), source

    def _convolution(
        self, kind: type[nn.Module], inputs: int, outputs: int, *, kernel_size: int, padding: int
    ) -> list[nn.Module]:
        """A convolution of stride 2 between so many channels, a softplus, and a batch norm."""
        layer = self.draws.layer(
            kind, inputs, outputs, kernel_size=kernel_size, stride=2, padding=padding
        )
        return [layer, nn.Softplus(), nn.BatchNorm2d(outputs)]


class SequenceReader(nn.Module):
    """The bidirectional LSTM over (x, a, r), from which eq. 14 and 15 infer u and z."""

    def __init__(self, architecture: Architecture, action_size: int) -> None:
        super().__init__()
        inputs: list[int | nn.Module] = [architecture.encoder([16, 32]), action_size, 1]
        self.embed = architecture.joined(inputs, trunk=[100, 100])
        self.lstm = architecture.draws.layer(
            nn.LSTM, architecture.width, architecture.width, batch_first=True, bidirectional=True
        )

    def forward(self, batch: Batch) -> Tensor:
        """(n, T, width): the sum of both directions' hidden states. Padding reaches neither."""
        steps = self.embed(batch.features, batch.actions, batch.rewards)
        if batch.mask.all():
            hidden, _ = self.lstm(steps)
        else:
            lengths, longest = batch.mask.sum(1).cpu(), batch.mask.shape[1]
            packed = pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False)
            packed, _ = self.lstm(packed)
            hidden, _ = pad_packed_sequence(packed, batch_first=True, total_length=longest)
        return hidden.unflatten(-1, (2, -1)).sum(-2)


class Combiner(nn.Module):
    """q(zₜ | zₜ₋₁, aₜ₋₁, hₜ) of App. D: a Gaussian head on (tanh(W zₜ₋₁) + tanh(V aₜ₋₁) + hₜ) / 4.

    hₜ is a `SequenceReader`'s output, which sums two of the four terms.
    """

    def __init__(self, *, state_dim: int, action_size: int, width: int, draws: Draws) -> None:
        super().__init__()
        self.state = draws.layer(nn.Linear, state_dim, width)
        self.action = draws.layer(nn.Linear, action_size, width)
        self.head = GaussianHead(width, state_dim, draws)

    def forward(self, hidden: Tensor, previous: tuple[Tensor, Tensor] | None) -> DiagonalGaussian:
        """`previous` is the last state and action. At the first step it is None, and both are 0."""
        if previous is None:
            z, a = self.state.bias, self.action.bias
        else:
            z, a = self.state(previous[0]), self.action(previous[1])
        return self.head((torch.tanh(z) + torch.tanh(a) + hidden) / 4)
