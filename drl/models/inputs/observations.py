"""Users' observations as the features that the networks take, and back."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.extmath import randomized_svd
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.images.pixel_decoder import PixelDecoder
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import SAMPLED_ROWS
from drl.networks import Scaler
from drl.trajectories import Array, Trajectories

_FRAMES_AT_ONCE = 512  # few enough for the processor's cache
_OTHER_UNITS = 4  # logged ranges; noise takes no pixel so far, and a factor of 255 does


class ObservationCoder(nn.Module):
    """Turns observations, (..., *shape), into features, (..., size).

    A vector is standardised. A gap in it takes the last value seen, and each column that has gaps
    in the log adds a feature that is 1 at a gap.

    An image is flattened, and its pixels are scaled from 0 to 1. Given `components`, it is then
    projected on that many principal components. Pixel noise spreads over all directions and the
    picture over few, so this drops little but noise.

    Attributes:
        projects: Whether the features are principal components.
        scaler: The moments of a vector's coordinates, or the range of all the pixels.
        mean: (pixels,) the mean image, if `projects`.
        basis: (pixels, size) the principal directions, if `projects`.
        pixel_decoder: Sharpens the image that the components give, if one was fitted.
    """

    def __init__(self, layout: Layout, components: int | None = None) -> None:
        super().__init__()
        self.shape = tuple(layout.observation_shape)
        self.images = layout.images
        self.gaps = layout.gaps
        self.typical = layout.typical
        self.projects = self.images and components is not None
        width = math.prod(self.shape)
        self.size = min(width, components or width) if self.projects else width + len(self.gaps)
        self.scaler = Scaler(1 if self.images else width)
        self.mean: Tensor = nn.Buffer(torch.zeros(width))
        self.basis: Tensor = nn.Buffer(torch.zeros(width, self.size if self.projects else 0))
        self.pixel_decoder: PixelDecoder | None = None

    def new_pixel_decoder(self, draws: Draws) -> PixelDecoder:
        """An untrained decoder from these features to these pixels."""
        return PixelDecoder(n_components=self.size, n_pixels=len(self.mean), draws=draws)

    def fit(self, data: Trajectories, draws: Draws) -> None:
        """Take the scales, and any principal components, from a log."""
        observations = data.rows.observations
        if not self.images:
            self.scaler.fit(self._fill_with_typical(self._flat(observations)))
            return
        sample = draws.numpy.permutation(len(observations))[:SAMPLED_ROWS]
        pixels = self._flat(observations[sample])
        self.scaler.fit(torch.stack([pixels.min(), pixels.max()])[:, None])
        if self.projects:
            pixels = self._to_unit_range(pixels)
            self.mean = pixels.mean(0)
            centred = pixels.sub_(self.mean).cpu().numpy()
            _, _, directions = randomized_svd(centred, self.size, random_state=draws.seed())
            self.basis[:, : len(directions)] = torch.as_tensor(directions.T)

    def forward(self, observations: Array, last_seen: Array | None = None) -> Tensor:
        """(..., *shape) to (..., size). A vector's gaps are filled from `last_seen`, which has the
        same shape, and otherwise with the column's typical value."""
        if self.projects:
            return self._components(observations)
        if self.images:
            return self.pixels(observations)
        values = self._flat(observations)
        gap_flags = [values[..., span[:1]].isnan().float() for span in self.gaps]
        if last_seen is not None:
            values = torch.where(values.isnan(), self._flat(last_seen), values)
        return torch.cat([self.scaler(self._fill_with_typical(values)), *gap_flags], -1)

    def by_step(self, observations: Array) -> list[Tensor]:
        """The (n, size) features of each step of (n, steps, *shape), or of the one step of
        (n, *shape). A gap is filled from the step before."""
        steps = observations.reshape((len(observations), -1, *self.shape)).swapaxes(0, 1)
        features: list[Tensor] = []
        for step in steps:
            last_seen = self.filled_values(features[-1]) if features and not self.images else None
            features.append(self(step, last_seen))
        return features

    def pixels(self, images: Array) -> Tensor:
        """(..., *shape) to (..., pixels), where the log's pixels run from 0 to 1."""
        return self._to_unit_range(self._flat(images))

    def linear_pixels(self, features: Tensor) -> Tensor:
        """(..., size) to (..., pixels): the mean image plus the sum of the components."""
        return features @ self.basis.T + self.mean if self.projects else features

    def filled_values(self, features: Tensor) -> Array:
        """(..., size) to (..., *shape): a vector in the user's units, with its gaps left filled."""
        values = self.scaler.restore(features[..., : self.shape[0]])
        return _round_off_error(values, self.scaler.mean).cpu().numpy()

    def restore(self, features: Tensor) -> Array:
        """(..., size) to (..., *shape): observations in the user's units, with NaN at a gap.

        Images that were logged as booleans or bytes come back from 0 to 1.
        """
        if self.images:
            return self.mean_image([features])
        values = self.filled_values(features)
        for flag, span in enumerate(self.gaps, start=self.shape[0]):
            missing = features[..., flag, None].cpu().numpy() > 0.5
            values[..., span] = np.where(missing, np.nan, values[..., span])
        return values

    def mean_image(self, samples: Iterable[Tensor]) -> Array:
        """(..., *shape): the mean of the images that several (..., size) features stand for."""
        total, count = self.mean.new_zeros(()), 0
        for features in samples:
            total = total + (features if self.pixel_decoder is None else self._decoded(features))
            count += 1
        # Without a decoder the image is linear in the features, so those are averaged first.
        pixels = self.linear_pixels(total / count) if self.pixel_decoder is None else total / count
        low, high = self._pixel_range
        return (low + pixels.clamp(0, 1) * (high - low)).unflatten(-1, self.shape).cpu().numpy()

    def check(self, observations: ArrayLike, *, allow_steps: bool = False) -> Array:
        """A user's (n, *shape) batch as an array, or an error that says what is wrong with it.

        With `allow_steps` it may also be (n, steps, *shape).
        """
        if isinstance(observations, Trajectories):
            raise TypeError("Pass one step of each sequence, such as data.observations[:, 0].")
        batch = np.asarray(observations)
        leading_axes = 2 if allow_steps and batch.ndim == len(self.shape) + 2 else 1
        if batch.shape[leading_axes:] != self.shape or not batch.size:
            raise ValueError(
                f"Expected a batch of observations, of shape (n, {str(list(self.shape))[1:-1]}); "
                f"got {batch.shape}. For a single one, pass observation[None]."
            )
        if batch.dtype.kind not in "biuf" or np.isinf(batch).any():
            raise ValueError("The observations must be finite numbers.")
        if self.images and np.isnan(batch).any():
            raise ValueError("An image must be finite numbers; only vectors may have gaps.")
        self.warn_of_units(batch.reshape((-1, *self.shape)))
        return batch

    def warn_of_units(self, observations: Array) -> None:
        """Warn if (n, *shape) images have their pixels on another scale than the log's."""
        if not self.images:
            return
        low, high = self._pixel_range
        too_large = self.pixels(observations[:_FRAMES_AT_ONCE]).abs().max() > _OTHER_UNITS
        too_small = observations.dtype == np.uint8 and high > _OTHER_UNITS
        if too_large or too_small:
            warnings.warn(
                f"These frames are not on the scale of the logged pixels, {low:.4g} to {high:.4g}, "
                "so the model is guessing. Give them the log's type and units: only uint8 is "
                "divided by 255.",
                stacklevel=5,
            )

    @property
    def _pixel_range(self) -> tuple[float, float]:
        """The least and the greatest logged pixel."""
        return self.scaler.low.item(), self.scaler.high.item()

    def _components(self, images: Array) -> Tensor:
        """(..., *shape) to (..., size), in pieces: all the pixels as floats may fill the memory."""
        frames = images.reshape((-1, *self.shape))
        features = self.mean.new_empty(len(frames), self.size)
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            rows = slice(first, first + _FRAMES_AT_ONCE)
            features[rows] = self.pixels(frames[rows]).sub_(self.mean) @ self.basis
        return features.view((*images.shape[: -len(self.shape)], self.size))

    def _decoded(self, features: Tensor) -> Tensor:
        """(..., size) to (..., pixels), by the pixel decoder."""
        assert self.pixel_decoder is not None
        parts = features.reshape(-1, self.size).split(_FRAMES_AT_ONCE)
        pixels = torch.cat([self.pixel_decoder(part, self.linear_pixels(part)) for part in parts])
        return pixels.view((*features.shape[:-1], -1))

    def _fill_with_typical(self, values: Tensor) -> Tensor:
        """(..., coordinates) `values`, with each NaN replaced by its coordinate's typical value."""
        return torch.where(values.isnan(), values.new_tensor(self.typical), values)

    def _flat(self, observations: Array) -> Tensor:
        """(..., *shape) to a (..., coordinates) tensor of floats. Bytes are divided by 255."""
        values = observations.astype(np.float32 if self.images else np.float64)
        if self.images and observations.dtype == np.uint8:
            np.divide(values, 255, out=values)
        return torch.as_tensor(values, device=self.mean.device).flatten(-len(self.shape))

    def _to_unit_range(self, pixels: Tensor) -> Tensor:
        """Pixels rescaled so that the log's range is 0 to 1."""
        low, high = self._pixel_range
        if (low, high) == (0, 1):
            return pixels
        return (pixels - low) / ((high - low) or 1)


def _round_off_error(values: Tensor, mean: Tensor) -> Tensor:
    """Round restored `values` to the decimals that survived being standardised about `mean` in
    single precision. A flag or a count then comes back exactly, and a rule may test it with ==."""
    error = 4e-7 * (values - mean).abs() + 1e-14 * mean.abs()
    decimals = (-error.log10()).floor().clamp(0, 22)
    return (values * 10**decimals).round() / 10**decimals
