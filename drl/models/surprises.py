"""What an image's next code adds to its forecast, drawn from the log."""

from __future__ import annotations

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from drl.networks import Draws

_ROWS = 16_384  # of each age: enough to fill the cells
_CELLS = 128  # of each age; finer ones follow the codes' surface better, and cost an agent time
_EXAMPLES = 96  # logged surprises kept for each cell


class Surprises(nn.Module):
    """Logged errors of the forecast, by the filter's age and a k-means cell of the forecast.

    Codes lie on a thin curved surface, and jump when something appears. Gaussian noise would leave
    that surface; what followed a similar forecast in the log stays on it.
    """

    ages: Tensor
    centres: Tensor
    axes: Tensor
    reach: Tensor
    examples: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.ages, self.centres, self.axes, self.reach, self.examples = (
            nn.Buffer(torch.zeros(0)) for _ in range(5)
        )

    def fit(self, forecasts: Tensor, ages: Tensor, errors: Tensor, draws: Draws) -> None:
        """From (rows, width) forecasts, their (rows, 1) ages, and their (rows, width) errors."""
        found = []
        for age in ages.unique():
            rows = (ages[:, 0] == age).nonzero()[:, 0]
            rows = rows[draws.numpy.permutation(len(rows))[:_ROWS]]
            points = forecasts[rows]
            count = min(1 + _CELLS * (len(rows) - 1) // _ROWS, len(points.unique(dim=0)))
            means = KMeans(count, n_init=1, max_iter=20, random_state=draws.seed())
            cells = torch.as_tensor(means.fit_predict(points.cpu().numpy()), device=rows.device)
            for members in (rows[cells == cell] for cell in cells.unique()):
                found.append((age, *_cell(forecasts[members], errors[members])))
        self.ages, self.centres, self.axes, self.reach, self.examples = (
            torch.stack(part) for part in zip(*found, strict=True)
        )

    def follow(self, forecast: Tensor, age: Tensor, draws: Draws, share: float = 1.0) -> Tensor:
        """(..., width): a code that may follow each forecast, whose age is (..., 1). It has
        this `share` of a logged error."""
        closeness = forecast @ self.centres.T - self.centres.square().sum(1) / 2
        cells = torch.where(age == self.ages, closeness, -torch.inf).argmax(-1)
        centres, axes, reach = self.centres[cells], self.axes[cells], self.reach[cells]
        # A real frame pulls a stray forecast back to the surface, so an imagined one must too.
        offsets = ((forecast - centres)[..., None] * axes).sum(-2).clamp(-reach, reach)
        errors = self.examples[cells, draws.integers(self.examples.shape[1], *cells.shape)]
        return centres + (axes * offsets[..., None, :]).sum(-1) + share * errors


def _cell(forecasts: Tensor, errors: Tensor) -> tuple[Tensor, ...]:
    """The forecasts' centre, principal axes and reach along each, and examples of the errors."""
    offsets = forecasts - (centre := forecasts.mean(0))
    axes = torch.linalg.eigh(offsets.T @ offsets).eigenvectors
    examples = errors[torch.arange(_EXAMPLES) % len(errors)]
    # The examples' own mean would be a steady false push.
    return centre, axes, (offsets @ axes).abs().amax(0), examples - examples.mean(0)
