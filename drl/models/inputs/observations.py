"""Users' observations and actions to the tensors that the networks take, and back."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from sklearn.cluster import KMeans
from sklearn.utils.extmath import randomized_svd
from torch import Tensor, nn

from drl.models.images.pixel_decoder import Painter
from drl.models.inputs.layout import Layout
from drl.networks import Draws, Scaler
from drl.trajectories import Array, Trajectories

_SAMPLE = 40_000  # steps enough to place the components and the cells
_FRAMES_AT_ONCE = 512  # few enough for the processor's cache
_OTHER_UNITS = 4  # logged ranges; noise takes no pixel so far, and a factor of 255 does
_MARGIN = 0.05  # standard deviations, so that a range's round ends count as inside it


class ObservationCoder(nn.Module):
    """Standardises vectors; puts images on a scale of 0 to 1 and flattens them.

    A gap in a vector takes the last value seen, and a column with logged gaps gets a flag.

    Given `components`, images are also projected on that many principal components. Pixel noise
    spreads over all directions and the picture over few, so this drops little but noise.
    """

    basis: Tensor
    mean: Tensor

    def __init__(self, layout: Layout, components: int | None = None) -> None:
        super().__init__()
        self.shape, self.images = tuple(layout.observation_shape), layout.images
        width = math.prod(self.shape)
        self.projects = self.images and components is not None
        self.gaps, self.typical = layout.gaps, layout.typical
        self.size = min(width, components or width) if self.projects else width + len(self.gaps)
        self.scaler = Scaler(1 if self.images else width)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("basis", torch.zeros(width, self.size if self.projects else 0))
        self.painter: Painter | None = None

    def expect_painter(self, tensors: dict[str, Tensor]) -> None:
        """Make room for a painter, if a model's stored `tensors` hold one."""
        if "observations.painter.levels" in tensors:
            self.painter = Painter(self.size, len(self.mean), Draws(0))

    def fit(self, data: Trajectories, draws: Draws) -> None:
        """Learn the scales, and the components."""
        seen = data.rows.observations
        if not self.images:
            self.scaler.fit(self._filled(self._flat(seen)))
            return
        pixels = self._flat(seen[draws.numpy.permutation(len(seen))[:_SAMPLE]])
        self.scaler.fit(torch.stack([pixels.min(), pixels.max()])[:, None])
        if self.projects:
            pixels = self._unit(pixels)
            self.mean = pixels.mean(0)
            centred = pixels.sub_(self.mean).cpu().numpy()
            directions = randomized_svd(centred, self.size, random_state=draws.seed())[2]
            self.basis[:, : len(directions)] = torch.as_tensor(directions.T)

    def forward(self, observations: Array, earlier: Array | None = None) -> Tensor:
        """(..., *shape) to (..., size). `earlier` holds the last values seen, to fill gaps."""
        if self.projects:
            return self._projected(observations)
        if self.images:
            return self.pixels(observations)
        flat = self._flat(observations)
        flags = [flat[..., span[:1]].isnan().float() for span in self.gaps]
        if earlier is not None:
            flat = torch.where(flat.isnan(), self._flat(earlier), flat)
        return torch.cat([self.scaler(self._filled(flat)), *flags], -1)

    def pixels(self, images: Array) -> Tensor:
        """(..., *shape) to (..., pixels), from 0 to 1."""
        return self._unit(self._flat(images))

    def blurred(self, features: Tensor) -> Tensor:
        """(..., size) to (..., pixels): the sum of the components."""
        return features @ self.basis.T + self.mean if self.projects else features

    def opening(self, batch: Array) -> list[Tensor]:
        """The features of each step of (n, [steps,] *shape)."""
        found: list[Tensor] = []
        for seen in batch.reshape(len(batch), -1, *self.shape).swapaxes(0, 1):
            found.append(self(seen, self.carried(found[-1]) if found and not self.images else None))
        return found

    def carried(self, features: Tensor) -> Array:
        """The values that a vector's features hold, with the gaps filled."""
        values = self.scaler.restore(features[..., : self.shape[0]])
        return _tidy(values, self.scaler.mean).cpu().numpy()

    def restore(self, features: Tensor) -> Array:
        """(..., size) to (..., *shape). Images of booleans or bytes come back from 0 to 1."""
        if not self.images:
            values = self.carried(features)
            for flag, span in enumerate(self.gaps, self.shape[0]):
                missing = features[..., flag, None].cpu().numpy() > 0.5
                values[..., span] = np.where(missing, np.nan, values[..., span])
            return values
        return self.mean_image([features])

    def mean_image(self, draws: Iterable[Tensor]) -> Array:
        """The mean of the pictures that several draws of the features stand for."""
        total, count = self.mean.new_zeros(()), 0
        for features in draws:
            drawn = features if self.painter is None else self._painted(features)
            total, count = total + drawn, count + 1
        pixels = self.blurred(total / count) if self.painter is None else total / count
        low, high = self.scaler.low.item(), self.scaler.high.item()
        return (low + pixels.clamp(0, 1) * (high - low)).unflatten(-1, self.shape).cpu().numpy()

    def check(self, observations: ArrayLike, steps: bool = False) -> Array:
        """One observation for each member of a batch; with `steps`, perhaps a few."""
        if isinstance(observations, Trajectories):
            raise TypeError("Pass one step of each sequence, such as data.observations[:, 0].")
        batch = np.asarray(observations)
        first = 2 if steps and batch.ndim == len(self.shape) + 2 else 1
        if batch.shape[first:] != self.shape or not batch.size:
            raise ValueError(
                f"Expected a batch of observations, of shape (n, {str(list(self.shape))[1:-1]}); "
                f"got {batch.shape}. For a single one, pass observation[None]."
            )
        if batch.dtype.kind not in "biuf" or np.isinf(batch).any():
            raise ValueError("The observations must be finite numbers.")
        if self.images and np.isnan(batch).any():
            raise ValueError("An image must be finite numbers; only vectors may have gaps.")
        self.warn_of_units(batch.reshape(-1, *self.shape))
        return batch

    def warn_of_units(self, frames: Array) -> None:
        """Warn of images whose pixels are on another scale than the log's."""
        if not self.images:
            return
        low, high = self.scaler.low.item(), self.scaler.high.item()
        far = self.pixels(frames[:_FRAMES_AT_ONCE]).abs().max() > _OTHER_UNITS
        if far or (frames.dtype == np.uint8 and high > _OTHER_UNITS):
            warnings.warn(
                f"These frames are not on the scale of the logged pixels, {low:.4g} to {high:.4g}, "
                "so the model is guessing. Give them the log's type and units: only uint8 is "
                "divided by 255.",
                stacklevel=5,
            )

    def _projected(self, images: Array) -> Tensor:
        """In pieces, since all the pixels as floats may not fit in memory."""
        frames = images.reshape(-1, *self.shape)
        features = self.mean.new_empty(len(frames), self.size)
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            rows = slice(first, first + _FRAMES_AT_ONCE)
            features[rows] = self.pixels(frames[rows]).sub_(self.mean) @ self.basis
        return features.view(*images.shape[: -len(self.shape)], self.size)

    def _painted(self, features: Tensor) -> Tensor:
        assert self.painter is not None
        parts = features.reshape(-1, self.size).split(_FRAMES_AT_ONCE)
        pixels = torch.cat([self.painter(part, self.blurred(part)) for part in parts])
        return pixels.view(*features.shape[:-1], -1)

    def _filled(self, flat: Tensor) -> Tensor:
        typical = self.scaler.mean if self.typical is None else flat.new_tensor(self.typical)
        return torch.where(flat.isnan(), typical, flat)

    def _flat(self, observations: Array) -> Tensor:
        values = observations.astype(np.float32 if self.images else np.float64)
        if self.images and observations.dtype == np.uint8:
            np.divide(values, 255, out=values)
        return torch.as_tensor(values, device=self.mean.device).flatten(-len(self.shape))

    def _unit(self, pixels: Tensor) -> Tensor:
        low, high = self.scaler.low.item(), self.scaler.high.item()
        return pixels if (low, high) == (0, 1) else (pixels - low) / ((high - low) or 1)


def _tidy(values: Tensor, mean: Tensor) -> Tensor:
    """Round off what single precision added to the distance from `mean`, so that a flag or a
    count comes back exactly, and a rule may test it with ==."""
    noise = 4e-7 * (values - mean).abs() + 1e-14 * mean.abs()
    unit = 10 ** (-noise.log10()).floor().clamp(0, 22)
    return (values * unit).round() / unit


class ActionCoder(nn.Module):
    """Actions as vectors (one-hot, or standardised), and the cell that each falls in.

    A discrete action is its own cell. Continuous actions are cut into cells by k-means, so that
    their distribution can take any shape.
    """

    centres: Tensor
    examples: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.levels = None if layout.levels is None else np.array(layout.levels)
        self.shape, self.n_cells = tuple(layout.action_shape), layout.n_cells
        self.size = math.prod(self.shape) if self.levels is None else self.n_cells
        self.scaler = Scaler(self.size)
        self.register_buffer("centres", torch.eye(self.n_cells, self.size))
        self.register_buffer("examples", self.centres[:, None].clone())

    def fit(self, data: Trajectories, draws: Draws) -> None:
        """Find the cells, and keep some logged actions from each to draw from."""
        if self.levels is not None:
            return
        logged = data.rows.actions
        self.scaler.fit(torch.as_tensor(logged, device=self.centres.device).view(-1, self.size))
        values, counts = np.unique(self(logged).cpu().numpy(), axis=0, return_counts=True)
        chosen = draws.numpy.permutation(len(values))[:_SAMPLE]
        if len(values) > _SAMPLE:
            chosen = np.union1d(chosen, np.argsort(counts)[-self.n_cells :])
        values, counts = values[chosen], counts[chosen]
        means = KMeans(self.n_cells, random_state=draws.seed()).fit(values, sample_weight=counts)
        order = np.argsort(means.cluster_centers_[:, 0])
        weights = [counts * (means.labels_ == cell) for cell in order]
        examples = [draws.numpy.choice(values, 256, p=w / w.sum()) for w in weights]
        self.centres = self.centres.new_tensor(means.cluster_centers_[order])
        self.examples = self.centres.new_tensor(np.stack(examples))

    def forward(self, actions: ArrayLike) -> Tensor:
        """(..., *shape) to (..., size)."""
        given, device = np.asarray(actions), self.centres.device
        if self.levels is None:
            if given.dtype.kind not in "biuf" or not np.isfinite(given).all():
                raise ValueError("Continuous actions must be finite numbers.")
            values = torch.as_tensor(given.astype(float), device=device)
            return self.scaler(values if self.shape else values[..., None])
        known = np.isin(given, self.levels)
        if not known.all() or (given.dtype.kind == "U") != (self.levels.dtype.kind == "U"):
            raise ValueError(
                f"The action {given.ravel().tolist()[known.argmin()]!r} is not among the logged "
                f"ones, {self.levels.tolist()}."
            )
        return self.centres[torch.as_tensor(np.searchsorted(self.levels, given), device=device)]

    def restore(self, actions: Tensor) -> Array:
        """(..., size) to the log's own labels, or its units and range."""
        if self.levels is not None:
            return self.levels[actions.argmax(-1).cpu().numpy()]
        values = self.scaler.clamp(self.scaler.restore(actions)).cpu().numpy()
        return values if self.shape else values[..., 0]

    def clamp(self, actions: Tensor) -> Tensor:
        """The nearest action in the logged range; for discrete ones, the largest coordinate's."""
        if self.levels is not None:
            return self.centres[actions.argmax(-1)]
        return actions.clamp(self.scaler(self.scaler.low), self.scaler(self.scaler.high))

    def beyond(self, actions: Tensor) -> Tensor:
        """(..., size) to (...): whether each lies outside the logged range."""
        return ((actions - self.clamp(actions)).abs() > _MARGIN).any(-1)

    def to_unit(self, actions: Tensor) -> Tensor:
        """The inverse of `from_unit`."""
        low, high = (self.from_unit(actions.new_tensor(end)) for end in (-1.0, 1.0))
        return 2 * (actions - low) / (high - low).clamp(min=1e-12) - 1

    def from_unit(self, unit: Tensor) -> Tensor:
        """Stretch values from −1 to 1 over the logged range; for discrete actions, over 0 to 1."""
        if self.levels is not None:
            return (unit + 1) / 2
        low, high = self.scaler(self.scaler.low), self.scaler(self.scaler.high)
        return low + (unit + 1) / 2 * (high - low)

    def cell(self, actions: Tensor) -> Tensor:
        """(..., size) to (...): the nearest centre."""
        flat, half = actions.reshape(-1, self.size), self.centres.square().sum(1) / 2
        cells = [(rows @ self.centres.T - half).argmax(1) for rows in flat.split(8192)]
        return torch.cat(cells).view(actions.shape[:-1])

    def blurred(self, actions: Tensor) -> list[Tensor]:
        """The actions moved down and up by their cell's width.

        For a jump in the middle of a cell, the worst case, this doubles the loss.
        """
        widths = 12**0.5 * self.examples.std(1)[self.cell(actions)]
        return [self.clamp(actions - widths), self.clamp(actions + widths)]

    def draw(self, cells: Tensor, draws: Draws) -> Tensor:
        """A logged action from each of these cells."""
        return self.examples[cells, draws.integers(self.examples.shape[1], *cells.shape)]

    def space(self) -> spaces.Space:
        """The Gymnasium space: positions among the sorted labels, or the logged range."""
        if self.levels is not None:
            return spaces.Discrete(self.n_cells)
        low, high = (end.float().cpu().numpy() for end in (self.scaler.low, self.scaler.high))
        return spaces.Box(low, high)
