"""A hidden Markov model of a log, with linear heads."""

from __future__ import annotations

import copy
from typing import Literal

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.default.mixture.next_code import NOISE_FLOOR
from drl.models.default.paths import StratumPaths, sum_over_paths
from drl.models.default.switching.heads import LinearHead, RewardShape, halved_squares
from drl.models.default.switching.steps import ChainSteps
from drl.models.inputs.steps import Ragged

Scored = Literal["steps", "actions", "outcomes"]

GRADES = 7
"""From this many strata on, they are the ordered grades of one trait that drifts."""
_WIDEST_GRADE = 2.3  # standard deviations of the trait
_TOKEN_RIDGE = 0.05  # keeps every parameter finite
_TOLERANCE = 0.15  # nats over all steps: a smaller gain ends a fit
_LEAST_LOGIT = -25  # so that no switch is ruled out
_FIRST_SPLIT = 0.3  # the noise that first tells two strata apart


class Chain(nn.Module):
    """p(u₁ | z₁) Πₜ p(a | z, u, last a and r) p(end, r | z, a, u) p(m | z, a, r, u) P(u′|u, a),

    where m holds the markers in the next observation, if the steps have any.

    With fewer than `GRADES` strata, each has its own parameters and P is free. Otherwise stratum u
    is the value vᵤ of a standard normal trait. Its parameters are then quadratic in vᵤ, and P is an
    autoregression: P(u′ | u, a) ∝ exp(−(vᵤ′ − ρ vᵤ − bᵀa)² / 2σ²).

    Attributes:
        is_fixed: Whether P is the identity.
        actions: (cells, k) what each cell of the action is to P. Until `let_actions_switch`, it is
            (1, 0), and P is the same after all.
        action_effects: (k, ·) what they add to the logits of P, or b.
    """

    def __init__(self, steps: ChainSteps, n_strata: int) -> None:
        super().__init__()
        device = steps.cells.device
        self.n_strata = n_strata
        self.is_graded = n_strata >= GRADES
        self.is_fixed = False
        self.ends = bool(steps.ended.any())
        self.grades = v = torch.linspace(-_WIDEST_GRADE, _WIDEST_GRADE, n_strata, device=device)

        if self.is_graded:
            basis = torch.stack([torch.ones_like(v), v, (v**2 - 1) / 3], 1)
            self.switching = nn.Parameter(v.new_tensor([0.85, -0.6]))  # ρ and log σ
        else:
            basis = torch.eye(n_strata, device=device)
            self.switching = nn.Parameter(basis.clone())  # a third of P's logits
        self.let_actions_switch(v.new_zeros(1, 0))
        self.reward_shape = RewardShape(steps)
        self.first = LinearHead(steps.first, basis=basis)
        self.action = LinearHead(steps.action, basis=basis)
        self.ending = LinearHead(steps.ending, basis=basis)
        self.reward = LinearHead(steps.reward, basis=basis, n_outputs=self.reward_shape.n_outputs)
        self.read_markers(steps)

    def let_actions_switch(self, actions: Tensor) -> None:
        """Let P depend on the action, of which `actions` has a centred row for each cell."""
        width = 1 if self.is_graded else self.n_strata**2
        self.actions = actions
        self.action_effects = nn.Parameter(actions.new_zeros(actions.shape[1], width))

    def read_markers(self, steps: ChainSteps) -> None:
        """Attach an untrained head for the markers of `steps`: their means, and their scales."""
        basis, n_markers = self.action.basis, len(steps.markers)
        self.marker = LinearHead(steps.marker, basis=basis, n_outputs=n_markers)
        self.marker_log_scales = nn.Parameter(basis.new_zeros(n_markers, 1))

    @property
    def heads(self) -> list[LinearHead]:
        return [self.first, self.action, self.ending, self.reward, self.marker]

    @property
    def switches(self) -> Tensor:
        """(cells or 1, strata, strata): P, whose row u is the distribution of the next stratum."""
        if self.is_fixed:
            return torch.eye(self.n_strata).to(self.grades)[None]
        effects = self.actions @ self.action_effects
        if self.is_graded:
            correlation, log_scale = self.switching
            means = correlation * self.grades + effects
            distances = (self.grades - means[..., None]) / log_scale.exp()
            return (-distances.square() / 2).clamp(min=_LEAST_LOGIT).softmax(-1)
        return (3 * (self.switching + effects.view(-1, *self.switching.shape))).softmax(-1)

    @property
    def persistence(self) -> float:
        """The correlation from one step to the next of the distinction between strata that fades
        fastest: the least eigenvalue of P."""
        return torch.linalg.eigvals(self.switches.detach().mean(0)).real.min().item()

    @property
    def n_parameters(self) -> int:
        """The free parameters of the actions, the endings, the rewards and P, as far as two chains
        differ in them. Ridged slopes count as a half."""
        heads = [self.first, self.action, self.reward, *[self.ending] * self.ends]
        of_heads = sum(head.biases.numel() + head.own_weights.numel() // 2 for head in heads)
        k = self.actions.shape[1]
        of_switches = 2 + k if self.is_graded else (1 + k) * self.n_strata * (self.n_strata - 1)
        return of_heads + (0 if self.is_fixed else of_switches)

    @torch.no_grad()
    def grown(self, steps: ChainSteps, n_strata: int, draws: Draws) -> Chain:
        """A start for a chain of more strata, which lie along the line through this one's."""
        other = Chain(steps, n_strata)
        other.reward_shape = copy.deepcopy(self.reward_shape)
        other.marker_log_scales.copy_(self.marker_log_scales)
        if self.n_strata == 1:
            blend = self.grades.new_ones(n_strata, 1)
        else:
            reach = 2.0 if other.is_graded and not self.is_graded else 1.2
            blend = _interpolation(n_strata, self.n_strata, reach=reach).to(self.grades)
            blend = blend[:, self._places().argsort().argsort()]
        for head, source in zip(other.heads, self.heads, strict=True):
            head.start_from(source, blend)
        if self.n_strata == 1:
            for head in (other.action, other.ending, other.reward):
                head.biases.add_(_FIRST_SPLIT * draws.normal(head.biases.shape))
        return other

    def fit(self, steps: ChainSteps, index: Ragged, *, iterations: int) -> Chain:
        """Maximise the penalised likelihood by L-BFGS, and return this chain.

        Its gradient is that of EM's expected log-likelihood, so no gradient has to pass through the
        forward algorithm.
        """
        n_rows = len(index.owner)
        optimiser = torch.optim.LBFGS(
            self.parameters(),
            max_iter=iterations,
            history_size=20,
            tolerance_change=_TOLERANCE / n_rows,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            optimiser.zero_grad()
            log_first, switches = self._log_first(steps, index), self.switches
            log_steps = self._log_outcomes(steps) + self._log_markers(steps)
            paths = sum_over_paths(
                first=log_first.exp(),
                switches=switches,
                log_steps=log_steps,
                cells=steps.cells,
                index=index,
            )
            expected = (paths.posterior * log_steps).sum()
            expected = expected + (paths.posterior[index.first] * log_first).sum()
            expected = expected + (paths.switch_counts * (switches + 1e-30).log()).sum()
            penalty = _TOKEN_RIDGE * sum(each.square().sum() for each in self.parameters()) / 2
            penalty = penalty + torch.stack([head.penalty() for head in self.heads]).sum()
            ((penalty - expected) / n_rows).backward()
            return (penalty.detach() - paths.log_evidence.double().sum()) / n_rows

        optimiser.step(loss)
        return self

    @torch.no_grad()
    def paths(self, steps: ChainSteps, index: Ragged) -> StratumPaths:
        """What the episodes say of each step's stratum."""
        return sum_over_paths(
            first=self._log_first(steps, index).exp(),
            switches=self.switches,
            log_steps=self._log_outcomes(steps) + self._log_markers(steps),
            cells=steps.cells,
            index=index,
        )

    @torch.no_grad()
    def scores(self, steps: ChainSteps, index: Ragged, *, of: Scored = "steps") -> Tensor:
        """(episodes,): Σₜ log p(aₜ, endₜ, rₜ | all before), less the episode's share of
        `n_parameters`. By Akaike's argument, that estimates the score of a held-out episode.

        The markers are left out: a stratum that explains only those confounds nothing. A score
        `of` the "actions" has log p(aₜ | all before) alone, and one of the "outcomes" the rest.
        """
        log_beliefs = self.paths(steps, index).beliefs.log()
        both = (log_beliefs + self._log_outcomes(steps)).logsumexp(1)
        actions = (log_beliefs + self._log_actions(steps).T).logsumexp(1)
        by_step = {"steps": both, "actions": actions, "outcomes": both - actions}[of]
        return index.total(by_step).double() - self.n_parameters / len(index)

    def _log_first(self, steps: ChainSteps, index: Ragged) -> Tensor:
        """(episodes, strata): log p(u₁ | z₁)."""
        logits = self.first(steps.first.pick(index.first))[:, 0].T
        return (logits - self.is_graded * self.grades**2 / 2).log_softmax(1)

    def _log_actions(self, steps: ChainSteps) -> Tensor:
        """(strata, rows): the log-likelihood of each step's action."""
        cells = steps.cells.expand(self.n_strata, 1, -1)
        return self.action(steps.action).log_softmax(1).gather(1, cells)[:, 0]

    def _log_outcomes(self, steps: ChainSteps) -> Tensor:
        """(rows, strata): the log-likelihood of each step's action, ending and reward."""
        total = self._log_actions(steps)
        total = total + self.reward_shape.log_likelihood(self.reward(steps.reward), steps)
        if self.ends:
            signs = 2 * steps.ended - 1
            total = total + nn.functional.logsigmoid(signs * self.ending(steps.ending)[:, 0])
        return total.T

    def _log_markers(self, steps: ChainSteps) -> Tensor | float:
        """(rows, strata): the log-likelihood of each step's markers, which are Gaussian."""
        if not len(steps.markers):
            return 0.0
        scales = self.marker_log_scales.exp() + NOISE_FLOOR
        distances = (steps.markers - self.marker(steps.marker)) / scales
        return -((halved_squares(distances) + scales.log()).sum(1) * steps.followed).T

    def _places(self) -> Tensor:
        """(strata,): where each lies along the first principal component of their biases."""
        if self.is_graded:
            return self.grades
        biases = torch.cat([head.biases[..., 0] for head in (self.action, self.reward)], 1)
        return torch.linalg.svd(biases - biases.mean(0))[0][:, 0]


def _interpolation(n_new: int, n_old: int, *, reach: float) -> Tensor:
    """(n_new, n_old): the weights of a linear interpolation between evenly spaced old points, at
    evenly spaced new ones that span `reach` times as much."""
    places = (reach * torch.linspace(-1, 1, n_new) + 1) / 2 * (n_old - 1)
    below = places.floor().clamp(0, n_old - 2).long()
    points = torch.eye(n_old)
    return points[below].lerp(points[below + 1], (places - below)[:, None])
