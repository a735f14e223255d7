"""Stage 3: the reward's distribution, and its mean in each stratum."""

from __future__ import annotations

from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.inputs.steps import Ragged, blocks
from drl.networks import Scaler, mlp, normal

_START_QUANTILES = (0.01, 0.1, 0.35, 0.65, 0.9, 0.99)  # one for each component, tails included
_COMPONENTS = len(_START_QUANTILES)
_SMALLEST_SCALE = 0.01
_TOKEN_RIDGE = 1e-2  # on the coefficients that are not to be shrunk
_RIDGES = 10.0 ** np.arange(-1, 10)


class RewardInputs(NamedTuple):
    """Steps as the reward's networks take them.

    Attributes:
        values: (n, ·) the standardised state, then the encoded action.
        cells: (n,) the action's cell.
    """

    values: Tensor
    cells: Tensor

    def pick(self, rows: Tensor) -> RewardInputs:
        """Some of the steps."""
        return RewardInputs(self.values[rows], self.cells[rows])


class RewardDensity(nn.Module):
    """A Gaussian mixture for the standardised reward, which slides with the state and the action:

        p(r | z, a, u) = Σⱼ πⱼ(z, a, u) · N(r; shift(z, a) + level[cell, u] + offsetⱼ, scaleⱼ²).

    Rare large losses drown the state's effect on the mean. They do not hide where the mixture
    sits, so `shift` finds that effect far more precisely than least squares could.

    Attributes:
        trunk: Gives the `hidden_size` features of (z, a) that `shift` and `state_effect` take.
        table: For each cell and stratum, the level and then a logit for each component.
        state_effect: What (z, a) adds to those logits.
    """

    def __init__(
        self, *, n_strata: int, input_size: int, n_cells: int, hidden: int, draws: Draws
    ) -> None:
        super().__init__()
        self.hidden_size = hidden // 2
        self.trunk = nn.Sequential(mlp([input_size, hidden, self.hidden_size], draws), nn.SiLU())
        self.shift = mlp([self.hidden_size, 1], draws, last_scale=0.1)
        self.state_effect = mlp([self.hidden_size, n_strata * _COMPONENTS], draws, last_scale=0.0)
        self.table = nn.Parameter(torch.zeros(n_cells, n_strata * (_COMPONENTS + 1)))
        self.offsets = nn.Parameter(torch.zeros(_COMPONENTS))
        self.log_scales = nn.Parameter(torch.full((_COMPONENTS,), -1.0))

    def start_from(self, rewards: Tensor) -> None:
        """Start the components' offsets at quantiles of the standardised `rewards`."""
        self.offsets.data = rewards.new_tensor(np.quantile(rewards.cpu().numpy(), _START_QUANTILES))

    def forward(self, inputs: RewardInputs) -> tuple[Tensor, Tensor, Tensor]:
        """The components' log-weights and means, both (n, strata, components), and their scales,
        (components,)."""
        hidden = self.trunk(inputs.values)
        table = nn.functional.embedding(inputs.cells, self.table)
        table = table.unflatten(-1, (-1, _COMPONENTS + 1))
        logits = table[..., 1:] + self.state_effect(hidden).unflatten(-1, (-1, _COMPONENTS))
        means = self.shift(hidden)[..., None] + table[..., :1] + self.offsets
        return logits.log_softmax(-1), means, self.log_scales.exp() + _SMALLEST_SCALE

    def log_likelihood(self, inputs: RewardInputs, *, posterior: Tensor, rewards: Tensor) -> Tensor:
        """(n,): log Σᵤ q(u) p(r | z, a, u), with q the (n, strata) `posterior`."""
        log_weights, means, scales = self(inputs)
        terms = log_weights + normal(means, scales).log_prob(rewards[..., None, None])
        terms = (terms + (posterior[..., None] + 1e-12).log()).flatten(-2)
        # Far components would underflow into denormal numbers, which processors handle slowly.
        return terms.clamp(min=terms.detach().amax(-1, keepdim=True) - 30).logsumexp(-1)


class RewardRegression(nn.Module):
    """The mean reward, by a ridge regression that is linear in a sequence's posterior q.

    Given all of a sequence's actions, E[r | z, a] = Σᵤ q(u) E[r | z, a, u]. So with d = q − p(u),
    less its first entry, the regressors come in three groups:

        unpenalised:    the density's shift(z, a), the cell's indicators, and those times d;
        shared:         φ(z, a), which is the density's features and (z, a) itself;
        by stratum:     φ(z, a) times d.

    Setting d to 0 gives the do-reward. The first group is not shrunk, since that would bring the
    confounding back. The others each get a ridge, chosen by marginal likelihood.

    Attributes:
        scaler: Standardises the rewards, for the density and for the regression.
        density: Lends its features, and gives draws.
        group_sizes: The number of regressors in each group.
        coefficients, covariance: The estimate, and its covariance clustered by sequence.
    """

    def __init__(
        self, *, n_strata: int, input_size: int, n_cells: int, hidden: int, draws: Draws
    ) -> None:
        super().__init__()
        self.n_cells = n_cells
        self.scaler = Scaler(1)
        self.density = RewardDensity(
            n_strata=n_strata, input_size=input_size, n_cells=n_cells, hidden=hidden, draws=draws
        )
        n_features = self.density.hidden_size + input_size
        self.group_sizes = [1 + n_cells * n_strata, n_features, n_features * (n_strata - 1)]
        self.coefficients: Tensor = nn.Buffer(torch.zeros(sum(self.group_sizes)))
        self.covariance: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.float64))

    def design(self, inputs: RewardInputs, centred_posterior: Tensor) -> Tensor:
        """(n, regressors), where `centred_posterior` is q − p(u): (n, strata), or (strata,)."""
        hidden = self.density.trunk(inputs.values)
        indicators = nn.functional.one_hot(inputs.cells, self.n_cells).float()
        features = torch.cat([hidden, inputs.values], -1)

        def by_stratum(columns: Tensor) -> Tensor:
            return (centred_posterior[..., 1:, None] * columns[..., None, :]).flatten(-2)

        unpenalised = [self.density.shift(hidden), indicators, by_stratum(indicators)]
        return torch.cat([*unpenalised, features, by_stratum(features)], -1)

    def forward(self, inputs: RewardInputs, centred_posterior: Tensor) -> Tensor:
        """(n,): the mean reward in the log's units, where `centred_posterior` is q − p(u)."""
        return self.scaler.restore(self.design(inputs, centred_posterior) @ self.coefficients)

    def draw(self, inputs: RewardInputs, confounder: Tensor, draws: Draws) -> Tensor:
        """(n,): rewards in the log's units, drawn from the density given one-hot strata."""
        log_weights, means, scales = self.density(inputs)
        rows, strata = torch.arange(len(confounder), device=confounder.device), confounder.argmax(1)
        component = draws.categorical(log_weights[rows, strata])
        noise = scales[component] * draws.normal(len(confounder))
        return self.scaler.restore(means[rows, strata, component] + noise)

    def fit(
        self, inputs: RewardInputs, *, centred_posterior: Tensor, rewards: Tensor, index: Ragged
    ) -> None:
        """Solve β = A⁻¹ Xᵀr, with A = XᵀX + Λ for the design X and the diagonal of ridges Λ.

        The covariance is the sandwich A⁻¹ (Σᵢ sᵢ sᵢᵀ + σ²Λ) A⁻¹, where sᵢ sums x · residual over
        sequence i. The term σ²Λ keeps a direction that the log never saw from looking certain.

        Args:
            inputs: Those of every row of the log.
            centred_posterior: (sequences, strata) each posterior less the prior.
            rewards: (rows,) standardised.
        """
        parts = [index.pick(block) for block in blocks(index.lengths)]

        def design_and_rewards(rows: Tensor) -> Tensor:
            design = self.design(inputs.pick(rows), centred_posterior[index.owner[rows]])
            return torch.cat([design, rewards[rows, None]], -1)

        moments = reduce(torch.add, (_gram(design_and_rewards(rows)) for rows, _ in parts))
        gram, cross, sum_of_squares = moments[:-1, :-1], moments[:-1, -1], moments[-1, -1]
        ridges = self._choose_ridges(moments, n_rows=len(rewards)).diag()
        inverse = torch.linalg.inv(gram + ridges)
        self.coefficients = (inverse @ cross).float()

        score_products = torch.zeros_like(inverse)
        for rows, part in parts:
            design, target = design_and_rewards(rows).tensor_split([-1], -1)
            residuals = target - design @ self.coefficients[:, None]
            score_products += _gram(part.total(design * residuals))
        variance = (sum_of_squares - cross @ self.coefficients.double()) / len(rewards)
        self.covariance = inverse @ (score_products + variance * ridges) @ inverse

    def correct_cells(self, corrections: Tensor) -> None:
        """Add (cells,) `corrections` to each action cell's standardised reward.

        Half of each is added as a standard error, so that an interval reaches the old value.
        """
        change = nn.functional.pad(corrections, (1, len(self.coefficients) - 1 - self.n_cells))
        self.coefficients = self.coefficients + change
        self.covariance = self.covariance + change.double().outer(change.double()) / 4

    def _choose_ridges(self, moments: Tensor, *, n_rows: int) -> Tensor:
        """(regressors,): the ridges Λ, from a grid, that maximise the marginal likelihood.

        `moments` is [X r]ᵀ[X r]. But for a constant, the negative log marginal likelihood is

            n/2 · log(penalised sum of squares) + ½ log det(XᵀX + Λ) − ½ log det Λ.
        """

        def negative_log_evidence(ridges: Tensor) -> float:
            # The last pivot of this factor is the root of the penalised sum of squares.
            padded = nn.functional.pad(ridges, (0, 1), value=1e-6 * n_rows)
            log_pivots = torch.linalg.cholesky(moments + padded.diag()).diagonal().log()
            return (n_rows * log_pivots[-1] + log_pivots[:-1].sum() - ridges.log().sum() / 2).item()

        sizes = torch.tensor(self.group_sizes, device=moments.device)
        grid = product([_TOKEN_RIDGE], _RIDGES, _RIDGES if self.group_sizes[2] else _RIDGES[:1])
        candidates = (moments.new_tensor(by_group).repeat_interleave(sizes) for by_group in grid)
        return min(candidates, key=negative_log_evidence)


def _gram(rows: Tensor) -> Tensor:
    """rowsᵀ rows, in double precision: columns may be collinear, with only a small ridge."""
    rows = rows.double()
    return rows.T @ rows
