"""Tests for a pattern in the errors with which a model predicts the logged actions."""

from __future__ import annotations

import torch
from scipy.stats import norm
from torch import Tensor, nn

from drl.models.default.checks.dependence import Departure, dependence, most_significant
from drl.models.inputs.steps import Ragged


class ActionResiduals:
    """The indicators of each logged action's cell, less their probabilities given all before.

    If the model is right, nothing earlier in a sequence predicts these residuals.

    Args:
        cells: (rows,) the cell of each logged action.
        behaviour: (rows, strata, cells) p(a | z, u).
        beliefs: (rows, strata) p(u | all that came before the action).
        prior: (strata,) p(u).
        centres: (cells, action size) the encoded action of each cell.
        index: Which rows belong to which sequence.

    Attributes:
        residuals: (rows, cells).
        stratum_signal: (cells, strata) p(u | a) − p(u): how far an action points to each stratum.
        projected: (rows, strata + action size) the residuals of that signal, and of the action.
    """

    def __init__(
        self,
        *,
        cells: Tensor,
        behaviour: Tensor,
        beliefs: Tensor,
        prior: Tensor,
        centres: Tensor,
        index: Ragged,
    ) -> None:
        self.index = index
        taken = nn.functional.one_hot(cells, len(centres)).float()
        self.residuals = taken - (beliefs[..., None] * behaviour).sum(-2)
        joint = behaviour.mean(0).T * prior
        self.stratum_signal = joint / joint.sum(1, keepdim=True) - prior
        self.projected = self.residuals @ torch.cat([self.stratum_signal, centres], 1)
        # Two actions are alike if they share a cell, or if they point to the same stratum. For
        # each sense of "alike", this holds the actions taken and their residuals.
        self._likenesses = [
            (taken, self.residuals),
            (taken @ self.stratum_signal, self.residuals @ self.stratum_signal),
        ]

    def carry_over(self) -> Departure:
        """Test whether an action repeats the last one more than the one before that.

        A fixed confounder ties all of a sequence's actions together equally, while a habit fades
        with the lag. The effect is the slope of the residuals on aₜ₋₁ − aₜ₋₂, doubled: the extra
        chance of a repeat.
        """
        departures = []
        for taken, residuals in self._likenesses:
            recency = (taken.roll(1, 0) - taken.roll(2, 0)) * (self.index.position > 1)[:, None]
            scores = self.index.total((residuals * recency).sum(1))
            effect = scores.sum() / (recency.square().sum() / 2 + 1e-12)
            statistic = scores.sum().abs() / (scores.norm() + 1e-12)
            departures.append(Departure(effect.item(), float(2 * norm.sf(statistic.item()))))
        return most_significant(departures)

    def reward_feedback(self, reward_residuals: Tensor) -> Departure:
        """Test whether the (rows,) residual of a reward goes with that of the next action, or with
        that action's being a repeat."""
        repeats = [
            (taken * residuals.roll(-1, 0)).sum(1, keepdim=True)
            for taken, residuals in self._likenesses
        ]
        responses = torch.cat([*repeats, self.projected.roll(-1, 0)], 1)
        rows = self.index.followed
        return dependence(
            reward_residuals[rows, None], responses[rows], clusters=self.index.owner[rows]
        )

    def delayed_effect(self, outcome_residuals: Tensor) -> Departure:
        """Test whether an action's residual predicts the next step's (rows, ·)
        `outcome_residuals`, as it does if it has a later effect that the model lacks."""
        rows = self.index.followed
        later = outcome_residuals.roll(-1, 0)
        return dependence(later[rows], self.projected[rows], clusters=self.index.owner[rows])

    def left_over(self, outcome_residuals: Tensor) -> Departure:
        """Test for confounding that the strata have left: whether the mean of a sequence's earlier
        action residuals predicts the (rows, ·) `outcome_residuals`, or the reverse."""
        index, rows = self.index, self.index.position > 0
        actions = self.projected / self.projected.std(0).clamp(min=1e-3)
        departures = []
        for later, earlier in ((outcome_residuals, actions), (actions, outcome_residuals)):
            earlier_means = index.total_before(earlier)[rows] / index.position[rows, None]
            departures.append(dependence(later[rows], earlier_means, clusters=index.owner[rows]))
        return most_significant(departures)
