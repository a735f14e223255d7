"""Stage 3: the reward's distribution, and its mean in each stratum."""

from __future__ import annotations

from functools import reduce
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from drl.models.inputs.steps import Ragged, blocks
from drl.networks import Draws, Scaler, mlp, normal

_COMPONENTS = 6
_SMALLEST_SCALE = 0.01
_FREE = 1e-2
_RIDGES = 10.0 ** np.arange(-1, 10)


class RewardDensity(nn.Module):
    """p(r | z, a, u), for standardised rewards: a Gaussian mixture that slides with (z, a).

    Rare large losses drown the state's effect on the mean. They do not hide where the mixture
    sits, so `shift` finds that effect far more precisely than least squares could.
    """

    def __init__(self, n_strata: int, inputs: int, n_cells: int, hidden: int, draws: Draws) -> None:
        super().__init__()
        self.size = hidden // 2
        self.trunk = nn.Sequential(mlp([inputs, hidden, self.size], draws), nn.SiLU())
        self.shift = mlp([self.size, 1], draws, 0.1)
        self.tilt = mlp([self.size, n_strata * _COMPONENTS], draws, 0.0)
        self.table = nn.Parameter(torch.zeros(n_cells, n_strata * (_COMPONENTS + 1)))
        self.offsets = nn.Parameter(torch.zeros(_COMPONENTS))
        self.log_scales = nn.Parameter(torch.full((_COMPONENTS,), -1.0))

    def spread_over(self, rewards: Tensor) -> None:
        """Start the components along the rewards' range, tails included."""
        levels = [0.01, 0.1, 0.35, 0.65, 0.9, 0.99]
        self.offsets.data = rewards.new_tensor(np.quantile(rewards.cpu().numpy(), levels))

    def forward(self, inputs: Tensor, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log-weights and means, (..., strata, components), and scales, (components,)."""
        hidden = self.trunk(inputs)
        table = nn.functional.embedding(cells, self.table).unflatten(-1, (-1, _COMPONENTS + 1))
        logits = table[..., 1:] + self.tilt(hidden).unflatten(-1, (-1, _COMPONENTS))
        means = self.shift(hidden)[..., None] + table[..., :1] + self.offsets
        return logits.log_softmax(-1), means, self.log_scales.exp() + _SMALLEST_SCALE

    def log_likelihood(self, inputs: Tensor, cells: Tensor, belief: Tensor, r: Tensor) -> Tensor:
        """log Σₖ qₖ p(r | z, a, k), with `belief` the q of the actions."""
        weights, means, scales = self(inputs, cells)
        terms = weights + normal(means, scales).log_prob(r[..., None, None])
        terms = (terms + (belief[..., None] + 1e-12).log()).flatten(-2)
        # Far components would underflow into denormal numbers, which processors handle slowly.
        return terms.clamp(min=terms.detach().amax(-1, keepdim=True) - 30).logsumexp(-1)


class Reward(nn.Module):
    """E[r | z, a, all actions] = Σₖ qₖ mₖ(z, a), as a regression that is linear in q − p(u).

    Setting q to the prior gives the do-reward. Each action cell has a free level and free
    slopes in q, so shrinkage cannot bring the confounding back. The density's features enter
    under ridges chosen by marginal likelihood.
    """

    coefficients: Tensor
    covariance: Tensor

    def __init__(self, n_strata: int, inputs: int, n_cells: int, hidden: int, draws: Draws) -> None:
        super().__init__()
        self.scaler, self.n_cells = Scaler(1), n_cells
        self.density = RewardDensity(n_strata, inputs, n_cells, hidden, draws)
        # The columns of the design that are free, shared by the strata, and particular to one.
        smooth, slopes = self.density.size + inputs, n_strata - 1
        self.blocks = [1 + n_cells * (1 + slopes), smooth, smooth * slopes]
        self.register_buffer("coefficients", torch.zeros(sum(self.blocks)))
        self.register_buffer("covariance", torch.zeros(0, dtype=torch.float64))

    def standardise(self, rewards: Tensor) -> Tensor:
        """Rewards on the scale that the density and the regression use."""
        return self.scaler(rewards[..., None])[..., 0]

    def design(self, inputs: Tensor, cells: Tensor, excess: Tensor) -> Tensor:
        """(..., columns): the regressors, where `excess` is q − p(u)."""
        hidden = self.density.trunk(inputs)
        level = nn.functional.one_hot(cells, self.n_cells).float()
        smooth = torch.cat([hidden, inputs], -1)
        excess = excess[..., 1:, None]
        slopes = [(excess * part[..., None, :]).flatten(-2) for part in (level, smooth)]
        return torch.cat([self.density.shift(hidden), level, slopes[0], smooth, slopes[1]], -1)

    def forward(self, inputs: Tensor, cells: Tensor, excess: Tensor) -> Tensor:
        """The mean reward, in the log's units."""
        return self.scaler.restore(self.design(inputs, cells, excess) @ self.coefficients)

    def draw(self, inputs: Tensor, cells: Tensor, u: Tensor, draws: Draws) -> Tensor:
        """(n,): rewards from the density, given one-hot strata."""
        weights, means, scales = self.density(inputs, cells)
        rows, strata = torch.arange(len(u), device=u.device), u.argmax(1)
        component = draws.categorical(weights[rows, strata])
        noise = scales[component] * draws.normal(len(u))
        return self.scaler.restore(means[rows, strata, component] + noise)

    def regress(
        self, inputs: Tensor, cells: Tensor, excess: Tensor, rewards: Tensor, index: Ragged
    ) -> None:
        """Solve for the coefficients, and their covariance clustered by sequence."""
        parts = [index.pick(block) for block in blocks(index.lengths)]

        def table(rows: Tensor) -> Tensor:
            design = self.design(inputs[rows], cells[rows], excess[index.owner[rows]])
            return torch.cat([design, rewards[rows, None]], -1)

        moments = reduce(torch.add, (_gram(table(rows)) for rows, _ in parts))
        penalty = self._choose_ridges(moments, len(rewards))
        inverse = torch.linalg.inv(moments[:-1, :-1] + penalty.diag())
        self.coefficients = (inverse @ moments[:-1, -1]).float()
        spread = torch.zeros_like(inverse)
        for rows, part in parts:
            design, target = table(rows).tensor_split([-1], -1)
            spread += _gram(part.total(design * (target - design @ self.coefficients[:, None])))
        # The prior's share keeps a direction that the log never saw from looking certain.
        variance = (moments[-1, -1] - moments[:-1, -1] @ self.coefficients.double()) / len(rewards)
        self.covariance = inverse @ (spread + variance * penalty.diag()) @ inverse

    def move_levels(self, gaps: Tensor) -> None:
        """Add to each action cell's level, with half of that as error: intervals reach back."""
        move = nn.functional.pad(gaps, (1, len(self.coefficients) - 1 - self.n_cells))
        self.coefficients = self.coefficients + move
        self.covariance = self.covariance + move.double().outer(move.double()) / 4

    def _choose_ridges(self, moments: Tensor, n: int) -> Tensor:
        """The ridge of each column, by the marginal likelihood of a Gaussian linear model."""
        sizes = torch.tensor(self.blocks, device=moments.device)

        def cost(penalty: Tensor) -> float:
            # The last pivot of this factor is the root of the penalised sum of squares.
            padded = nn.functional.pad(penalty, (0, 1), value=1e-6 * n)
            pivots = torch.linalg.cholesky(moments + padded.diag()).diagonal().log()
            return (n * pivots[-1] + pivots[:-1].sum() - penalty.log().sum() / 2).item()

        grid = product([_FREE], _RIDGES, _RIDGES if self.blocks[2] else _RIDGES[:1])
        return min((moments.new_tensor(row).repeat_interleave(sizes) for row in grid), key=cost)


def _gram(rows: Tensor) -> Tensor:
    """In double precision, because columns may be collinear, with only a small ridge between."""
    rows = rows.double()
    return rows.T @ rows
