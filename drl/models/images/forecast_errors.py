"""The noise in an image model's transition, resampled from the errors of its logged forecasts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from drl.draws import Draws

FORECAST_SEQUENCES = 50_000
"""Enough that a cluster's mean error is known far better than a check of rollouts could tell."""
_KMEANS_ROWS = 16_384  # of each age: enough to place the clusters
_FEWEST_ROWS = 128  # in a cluster; with fewer, its slopes are noise
_ROWS_AN_AXIS = 16  # in a cluster; with fewer, its extent is too short for a new forecast
_MOST_CLUSTERS = 256  # of each age; finer ones fit the codes better, and cost an agent time
_EXAMPLES = 32_768  # residuals kept for each age; with fewer, a check sees them repeat
_RIDGE = 1e-4  # of a cluster's variance, for directions in which its forecasts never differ
_MOST_VARIANCE_RATIO = 2.0  # the most that a straight line may scale a variance by
_MAJOR_AXES = 8  # of the residuals: those that bend with the surface, or jump
_TINY = 1e-12


class LoggedForecasts(NamedTuple):
    """One-step forecasts of the codes of logged images.

    Attributes:
        forecasts: (rows, width).
        ages: (rows, 1) how many frames the filter had seen, as far as it counts them.
        errors: (rows, width) the real code less its forecast.
    """

    forecasts: Tensor
    ages: Tensor
    errors: Tensor


class ForecastErrors(nn.Module):
    """Draws the code that follows a forecast f, from the errors of similar logged forecasts.

    Images' codes lie on a thin curved surface, and jump when something appears. Gaussian noise
    would leave that surface. So the logged forecasts of each age are cut into k-means clusters,
    and within a cluster

        error = bias + slopesᵀ · axesᵀ (f − centre) + √(c₀ + c₁ ‖f‖²) · residual,

    where the residual is drawn from the cluster's logged ones.

    Attributes:
        ages: (clusters,) the age of each cluster's forecasts, in rising order.
        centres: (clusters, width) their mean.
        axes: (clusters, width, width) their principal axes, as columns.
        extents: (clusters, width) how far they go from the centre along each axis.
        biases: (clusters, width) the mean error.
        slopes: (clusters, width, width) the error's change along each axis.
        variance_lines: (clusters, 2) c₀ and c₁.
        examples: (clusters, examples, width) logged residuals.
        minor_axes: (clusters, width, ·) the residuals' principal axes, less the largest few.
    """

    ages: Tensor
    centres: Tensor
    axes: Tensor
    extents: Tensor
    biases: Tensor
    slopes: Tensor
    variance_lines: Tensor
    examples: Tensor
    minor_axes: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ForecastErrors.__annotations__:
            self.register_buffer(name, torch.zeros(0))

    def fit(self, blocks: Iterable[LoggedForecasts], draws: Draws) -> Self:
        """Cluster the forecasts of each age, and fit each cluster's errors."""
        forecasts, ages, errors = map(torch.cat, zip(*blocks, strict=True))
        most_rows = int(ages.unique(return_counts=True)[1].max())  # of any one age
        cluster_rows = max(
            _FEWEST_ROWS, _ROWS_AN_AXIS * errors.shape[1], most_rows // _MOST_CLUSTERS
        )
        n_examples = max(1, min(most_rows, _EXAMPLES) // max(1, most_rows // cluster_rows))
        clusters = []
        for age in ages.unique():
            rows = (ages[:, 0] == age).nonzero()[:, 0]
            rows = rows[draws.numpy.permutation(len(rows))]
            sample = forecasts[rows[:_KMEANS_ROWS]]
            count = min(max(1, len(rows) // cluster_rows), len(sample.unique(dim=0)))
            kmeans = KMeans(count, n_init=1, max_iter=20, random_state=draws.seed())
            kmeans.fit(sample.cpu().numpy())
            labels = rows.new_tensor(kmeans.predict(forecasts[rows].cpu().numpy()))
            for label in labels.unique():
                inside = rows[labels == label]
                fitted = _fit_cluster(forecasts[inside], errors[inside], n_examples)
                clusters.append({"ages": age} | fitted)
        for name in clusters[0]:
            setattr(self, name, torch.stack([cluster[name] for cluster in clusters]))
        return self

    def draw(
        self, forecast: Tensor, age: Tensor, draws: Draws, *, error_scale: float = 1.0
    ) -> Tensor:
        """(..., width): each forecast plus `error_scale` times a drawn error. `age` is (..., 1).

        A real frame pulls a stray forecast back to the surface, so an imagined one must too: the
        forecast is first moved within its cluster's extents.
        """
        cluster = self._nearest_cluster(forecast, age)
        centres, axes, extents = self.centres[cluster], self.axes[cluster], self.extents[cluster]
        offsets = ((forecast - centres)[..., None] * axes).sum(-2).clamp(-extents, extents)
        on_surface = centres + (axes * offsets[..., None, :]).sum(-1)
        residuals = self._draw_residuals(cluster, draws)
        noise = residuals * _residual_scale(forecast, self.variance_lines[cluster])
        errors = noise + self.biases[cluster] + (offsets[..., None] * self.slopes[cluster]).sum(-2)
        return on_surface + error_scale * errors

    def _nearest_cluster(self, forecast: Tensor, age: Tensor) -> Tensor:
        """(...): the nearest cluster of each forecast's age, or of the oldest age logged."""
        age = age[..., 0].clamp(max=self.ages[-1])
        nearest = torch.zeros_like(age, dtype=torch.long)
        logged_ages, counts = self.ages.unique_consecutive(return_counts=True)
        first = 0
        for logged_age, count in zip(logged_ages, counts.tolist(), strict=True):
            centres, rows = self.centres[first : first + count], age == logged_age
            closeness = torch.addmm(-centres.square().sum(1) / 2, forecast[rows], centres.T)
            nearest[rows] = first + closeness.max(1).indices
            first += count
        return nearest

    def _draw_residuals(self, cluster: Tensor, draws: Draws) -> Tensor:
        """(..., width): a logged residual from each cluster.

        In many dimensions no two real residuals are close, so a repeat would stand out. There, the
        part along the minor axes comes from a second logged residual.
        """
        n_examples = self.examples.shape[1]
        first = self.examples[cluster, draws.integers(n_examples, cluster.shape)]
        if not self.minor_axes.shape[-1]:
            return first
        second = self.examples[cluster, draws.integers(n_examples, cluster.shape)]
        minor_axes = self.minor_axes[cluster]
        return first + (minor_axes @ (minor_axes.mT @ (second - first)[..., None]))[..., 0]


def _fit_cluster(forecasts: Tensor, errors: Tensor, n_examples: int) -> dict[str, Tensor]:
    """One cluster's entry in each buffer of `ForecastErrors`, from its (rows, width) data."""
    centre = forecasts.mean(0)
    centred = forecasts - centre
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors
    offsets = centred @ axes

    bias = errors.mean(0)
    errors = errors - bias
    slopes = _shrunk_slopes(offsets, errors)
    explained = offsets @ slopes
    unexplained_squares = errors.square() - explained.square()
    variance_line = _variance_line(forecasts, unexplained_squares.sum(1))

    residuals = (errors - explained) / _residual_scale(forecasts, variance_line)
    examples = residuals[torch.arange(n_examples) % len(residuals)]
    # The examples' own mean would be a false push, and a check sees a variance that is 1% off.
    examples = examples - examples.mean(0)
    variances = unexplained_squares.mean(0).clamp(min=0)
    examples = examples * (variances / (examples.square().mean(0) + _TINY)).sqrt()
    return {
        "centres": centre,
        "axes": axes,
        "extents": offsets.abs().amax(0),
        "biases": bias,
        "slopes": slopes,
        "variance_lines": variance_line,
        "examples": examples,
        "minor_axes": torch.linalg.eigh(examples.T @ examples).eigenvectors[:, :-_MAJOR_AXES],
    }


def _shrunk_slopes(inputs: Tensor, targets: Tensor) -> Tensor:
    """(inputs, targets): least-squares slopes on centred, uncorrelated inputs, shrunk to zero.

    As in James and Stein's estimator, an input's slopes are scaled by (1 − σ² / S)₊, where S is
    the sum of squares that they explain, and σ² is the targets' total variance.
    """
    squares = inputs.square().sum(0)[:, None]
    slopes = inputs.T @ targets / (squares + _RIDGE * squares.mean() + _TINY)
    explained = (squares * slopes.square()).sum(1, keepdim=True)
    return slopes * (1 - targets.square().sum(1).mean() / (explained + _TINY)).clamp(min=0)


def _variance_line(forecasts: Tensor, squared_errors: Tensor) -> Tensor:
    """(c₀, c₁) of the regression: squared error / its mean = c₀ + c₁ ‖forecast‖²."""
    norms = forecasts.square().sum(1)
    relative = squared_errors / squared_errors.mean().clamp(min=_TINY)
    centred = norms - norms.mean()
    slope = centred @ relative / (centred @ centred + _RIDGE * norms @ norms + _TINY)
    return torch.stack([1 - slope * norms.mean(), slope])


def _residual_scale(forecast: Tensor, variance_line: Tensor) -> Tensor:
    """(..., 1): √(c₀ + c₁ ‖forecast‖²), a residual's size relative to its cluster's usual one."""
    intercept, slope = variance_line.chunk(2, -1)
    variance = intercept + slope * forecast.square().sum(-1, keepdim=True)
    return variance.clamp(1 / _MOST_VARIANCE_RATIO, _MOST_VARIANCE_RATIO).sqrt()
