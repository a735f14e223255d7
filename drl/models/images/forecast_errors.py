"""What an image's next code adds to its forecast, drawn from the log."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from drl.networks import Draws

SURPRISE_SEQUENCES = 50_000
"""Enough that a cell's mean error is known far better than a check of rollouts could tell."""
_PLACING_ROWS = 16_384  # of each age: enough to place the cells
_FEWEST_ROWS = 128  # in a cell; with fewer, its slopes are noise
_ROWS_AN_AXIS = 16  # in a cell; with fewer, its reach is too short for a new forecast
_MOST_CELLS = 256  # of each age; finer ones fit the codes better, and cost an agent time
_EXAMPLES = 32_768  # logged surprises kept for each age; with fewer, a check sees them repeat
_RIDGE = 1e-4  # of a cell's spread, for directions in which its forecasts never differ
_SWELL = 2.0  # the most that a straight line may scale a variance by
_MAJOR_AXES = 8  # of the errors: those that bend with the surface, or jump
_TINY = 1e-12


class Surprises(nn.Module):
    """Logged errors of the forecast, by the filter's age and a k-means cell of the forecast.

    Codes lie on a thin curved surface, and jump when something appears. Gaussian noise would leave
    that surface; what followed a similar forecast in the log stays on it. An error has two parts:
    what the network's forecast steadily misses, which is linear within a cell, and the rest, whose
    size follows the forecast's length.
    """

    ages: Tensor
    centres: Tensor
    axes: Tensor
    """The principal axes of each cell's forecasts."""
    reach: Tensor
    """How far they go along each."""
    biases: Tensor
    """The mean error at the centre."""
    slopes: Tensor
    """Its change along each axis."""
    swells: Tensor
    """See `_swell`."""
    examples: Tensor
    minors: Tensor
    """The examples' principal axes, but for the major ones."""

    def __init__(self) -> None:
        super().__init__()
        for name in Surprises.__annotations__:
            self.register_buffer(name, torch.zeros(0))

    def fit(self, parts: Iterable[tuple[Tensor, ...]], draws: Draws) -> Self:
        """From blocks of (rows, width) forecasts, their (rows, 1) ages, and their errors."""
        forecasts, ages, errors = map(torch.cat, zip(*parts, strict=True))
        found, usual = [], int(ages.unique(return_counts=True)[1].max())
        cell_rows = max(_FEWEST_ROWS, _ROWS_AN_AXIS * errors.shape[1], usual // _MOST_CELLS)
        kept = max(1, min(usual, _EXAMPLES) // max(1, usual // cell_rows))
        for age in ages.unique():
            rows = (ages[:, 0] == age).nonzero()[:, 0]
            rows = rows[draws.numpy.permutation(len(rows))]
            points = forecasts[rows[:_PLACING_ROWS]]
            count = min(max(1, len(rows) // cell_rows), len(points.unique(dim=0)))
            means = KMeans(count, n_init=1, max_iter=20, random_state=draws.seed())
            nearest = means.fit(points.cpu().numpy()).predict(forecasts[rows].cpu().numpy())
            cells = torch.as_tensor(nearest, device=rows.device)
            for members in (rows[cells == cell] for cell in cells.unique()):
                found.append((age, *_cell(forecasts[members], errors[members], kept)))
        for name, values in zip(list(self._buffers), zip(*found, strict=True), strict=True):
            setattr(self, name, torch.stack(values))
        return self

    def follow(self, forecast: Tensor, age: Tensor, draws: Draws, share: float = 1.0) -> Tensor:
        """(..., width): a code that may follow each forecast, whose age is (..., 1). It has
        this `share` of a logged error."""
        cells = self._nearest(forecast, age)
        centres, axes, reach = self.centres[cells], self.axes[cells], self.reach[cells]
        # A real frame pulls a stray forecast back to the surface, so an imagined one must too.
        offsets = ((forecast - centres)[..., None] * axes).sum(-2).clamp(-reach, reach)
        errors = self._draw(cells, draws) * _size(forecast, self.swells[cells])
        errors = errors + self.biases[cells] + (offsets[..., None] * self.slopes[cells]).sum(-2)
        return centres + (axes * offsets[..., None, :]).sum(-1) + share * errors

    def _nearest(self, forecast: Tensor, age: Tensor) -> Tensor:
        """(...): the cells. A log of short sequences has no old age, so its oldest stands in."""
        age, first = age[..., 0].clamp(max=self.ages[-1]), 0
        cells = torch.zeros_like(age, dtype=torch.long)
        for value, count in zip(*self.ages.unique_consecutive(return_counts=True), strict=True):
            centres, rows = self.centres[first : first + count], age == value
            closeness = torch.addmm(-centres.square().sum(1) / 2, forecast[rows], centres.T)
            cells[rows] = first + closeness.max(1).indices
            first += int(count)
        return cells

    def _draw(self, cells: Tensor, draws: Draws) -> Tensor:
        """An example from each cell. In many dimensions no two real errors are close, so a repeat
        would stand out: there, the minor axes come from a second example."""
        count = self.examples.shape[1]
        first = self.examples[cells, draws.integers(count, *cells.shape)]
        if not self.minors.shape[-1]:
            return first
        change = self.examples[cells, draws.integers(count, *cells.shape)] - first
        minors = self.minors[cells]
        return first + (minors @ (minors.mT @ change[..., None]))[..., 0]


def _cell(forecasts: Tensor, errors: Tensor, kept: int) -> tuple[Tensor, ...]:
    """One row of each of the buffers after `ages`."""
    offsets = forecasts - (centre := forecasts.mean(0))
    axes = torch.linalg.eigh(offsets.T @ offsets).eigenvectors
    offsets, errors = offsets @ axes, errors - (bias := errors.mean(0))
    steady = offsets @ (slopes := _slopes(offsets, errors))
    left = errors.square() - steady.square()
    swell = _swell(forecasts, left.sum(1))
    examples = ((errors - steady) / _size(forecasts, swell))[torch.arange(kept) % len(errors)]
    # The examples' own mean would be a false push, and a check sees a spread that is 1% off.
    examples = examples - examples.mean(0)
    examples = examples * (left.mean(0).clamp(min=0) / (examples.square().mean(0) + _TINY)).sqrt()
    minors = torch.linalg.eigh(examples.T @ examples).eigenvectors[:, :-_MAJOR_AXES]
    return centre, axes, offsets.abs().amax(0), bias, slopes, swell, examples, minors


def _slopes(inputs: Tensor, targets: Tensor) -> Tensor:
    """Least squares on centred, uncorrelated inputs. As James and Stein would, it keeps only the
    share of each input's slopes that chance does not explain."""
    spreads = inputs.square().sum(0)[:, None]
    slopes = inputs.T @ targets / (spreads + _RIDGE * spreads.mean() + _TINY)
    explained = (spreads * slopes.square()).sum(1, keepdim=True)
    return slopes * (1 - targets.square().sum(1).mean() / (explained + _TINY)).clamp(min=0)


def _swell(forecasts: Tensor, squares: Tensor) -> Tensor:
    """The level and slope of the relative squared error, in the forecast's squared length."""
    lengths, relative = forecasts.square().sum(1), squares / squares.mean().clamp(min=_TINY)
    centred = lengths - lengths.mean()
    slope = centred @ relative / (centred @ centred + _RIDGE * lengths @ lengths + _TINY)
    return torch.stack([1 - slope * lengths.mean(), slope])


def _size(forecast: Tensor, swell: Tensor) -> Tensor:
    """(..., 1): the error's size, over its cell's usual one."""
    level, slope = swell.chunk(2, -1)
    return (
        (level + slope * forecast.square().sum(-1, keepdim=True)).clamp(1 / _SWELL, _SWELL).sqrt()
    )
