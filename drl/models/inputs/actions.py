"""Users' actions as the vectors that the networks take, and back."""

from __future__ import annotations

import math

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from sklearn.cluster import KMeans
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import SAMPLED_ROWS
from drl.networks import Scaler, nearest_centre
from drl.trajectories import Array, Trajectories

_RANGE_MARGIN = 0.05  # standard deviations, so that a range's round ends count as inside it


class ActionCoder(nn.Module):
    """Turns actions, (..., *shape), into vectors, (..., size), and puts each in a cell.

    A discrete action becomes a one-hot vector, and is a cell of its own. A continuous one is
    standardised, and falls in the nearest of `n_cells` k-means clusters. A distribution over cells
    can then take any shape. Unless a method says otherwise, it takes and gives encoded actions.

    Attributes:
        levels: The discrete actions, sorted; None if the actions are continuous.
        centres: (n_cells, size) the encoded action that stands for each cell.
        examples: (n_cells, examples, size) logged actions from each cell, to draw from.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.levels = None if layout.levels is None else np.array(layout.levels)
        self.shape = tuple(layout.action_shape)
        self.n_cells = layout.n_cells
        self.size = math.prod(self.shape) if self.levels is None else self.n_cells
        self.scaler = Scaler(self.size)
        self.centres: Tensor = nn.Buffer(torch.eye(self.n_cells, self.size))
        self.examples: Tensor = nn.Buffer(self.centres[:, None].clone())

    def fit(self, data: Trajectories, draws: Draws) -> None:
        """For continuous actions, take the scales, the cells and their examples from a log."""
        if self.levels is not None:
            return
        logged = data.rows.actions
        self.scaler.fit(torch.as_tensor(logged, device=self.centres.device).view(-1, self.size))
        distinct, counts = np.unique(self(logged).cpu().numpy(), axis=0, return_counts=True)
        sample = draws.numpy.permutation(len(distinct))[:SAMPLED_ROWS]
        if len(distinct) > SAMPLED_ROWS:
            commonest = np.argsort(counts)[-self.n_cells :]
            sample = np.union1d(sample, commonest)
        distinct, counts = distinct[sample], counts[sample]

        clusters = KMeans(self.n_cells, random_state=draws.seed())
        clusters.fit(distinct, sample_weight=counts)
        order = np.argsort(clusters.cluster_centers_[:, 0])
        examples = []
        for cluster in order:
            weights = counts * (clusters.labels_ == cluster)
            examples.append(draws.numpy.choice(distinct, size=256, p=weights / weights.sum()))
        self.centres = self.centres.new_tensor(clusters.cluster_centers_[order])
        self.examples = self.centres.new_tensor(np.stack(examples))

    def forward(self, actions: ArrayLike) -> Tensor:
        """Encode a user's actions: (..., *shape) to (..., size)."""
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
        """(..., size) to (..., *shape): the log's own labels, or amounts in its units and range."""
        if self.levels is not None:
            return self.levels[actions.argmax(-1).cpu().numpy()]
        values = self.scaler.clamp(self.scaler.restore(actions)).cpu().numpy()
        return values if self.shape else values[..., 0]

    def cell(self, actions: Tensor) -> Tensor:
        """(..., size) to (...): the index of each action's cell."""
        parts = actions.reshape(-1, self.size).split(8192)
        cells = torch.cat([nearest_centre(part, self.centres) for part in parts])
        return cells.view(actions.shape[:-1])

    def draw(self, cells: Tensor, draws: Draws) -> Tensor:
        """(...) to (..., size): a random logged action from each of these cells."""
        return self.examples[cells, draws.integers(self.examples.shape[1], cells.shape)]

    def clamp(self, actions: Tensor) -> Tensor:
        """The nearest actions in the logged range; if discrete, those of the largest coordinate."""
        if self.levels is not None:
            return self.centres[actions.argmax(-1)]
        low, high = self._encoded_range
        return actions.clamp(low, high)

    def beyond(self, actions: Tensor) -> Tensor:
        """(..., size) to (...): whether each action lies outside the logged range."""
        return ((actions - self.clamp(actions)).abs() > _RANGE_MARGIN).any(-1)

    def shifted_by_a_cell(self, actions: Tensor) -> list[Tensor]:
        """Continuous actions moved down by their cell's width, and moved up by it.

        The width is that of a uniform distribution with the cell's standard deviation, √12 σ.
        """
        widths = 12**0.5 * self.examples.std(1)[self.cell(actions)]
        return [self.clamp(actions - widths), self.clamp(actions + widths)]

    def from_unit(self, unit: Tensor) -> Tensor:
        """Encoded actions from values of −1 to 1, which span the logged range of a continuous
        action, or the 0 and 1 of a one-hot vector."""
        if self.levels is not None:
            return (unit + 1) / 2
        low, high = self._encoded_range
        return low + (unit + 1) / 2 * (high - low)

    def to_unit(self, actions: Tensor) -> Tensor:
        """Encoded actions rescaled so that their range is −1 to 1: the inverse of `from_unit`."""
        low = self.from_unit(actions.new_tensor(-1.0))
        high = self.from_unit(actions.new_tensor(1.0))
        return 2 * (actions - low) / (high - low).clamp(min=1e-12) - 1

    def space(self) -> spaces.Space:
        """The Gymnasium space: positions among the sorted labels, or the logged range."""
        if self.levels is not None:
            return spaces.Discrete(self.n_cells)
        low = self.scaler.low.float().cpu().numpy()
        high = self.scaler.high.float().cpu().numpy()
        return spaces.Box(low, high)

    @property
    def _encoded_range(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest logged value of each coordinate of a continuous action."""
        return self.scaler(self.scaler.low), self.scaler(self.scaler.high)
