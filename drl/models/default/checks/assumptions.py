"""The tests of a fitted model's assumptions. If it is right, nothing foretells its errors."""

from __future__ import annotations

from dataclasses import asdict

import torch
from scipy.stats import norm
from torch import Tensor, nn

from drl.models.default.checks.dependence import dependence
from drl.models.default.checks.diagnostics import Check, ModelDiagnostics
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.selection import Choice
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.inputs.steps import CodedLog, Ragged, in_blocks

Test = tuple[float, float]
"""The size of a departure, and its p-value."""

_STEPS = 150_000  # enough to show any departure that matters


def sample(log: CodedLog, sequences: Tensor) -> CodedLog:
    """The first of these sequences, as many as the checks need."""
    enough = int((log.index.lengths[sequences].cumsum(0) <= _STEPS).sum())
    return log[sequences[: max(50, enough)]]


def diagnose_stages(
    network: StagedDynamics, log: CodedLog, choice: Choice, marked: bool
) -> tuple[ModelDiagnostics, Tensor | None]:
    """`marked` says whether the log tells endings from cuts.

    If comparisons within sequences contradict the model, this also gives what they add to each
    action cell's standardised reward.
    """
    prior, index, actions = network.prior, log.index, log.actions
    if len(prior) == 1:
        return _summary(prior, None, choice, {} if marked else _endings(log)), None
    states, cells = network.infer(log), network.actions.cell(actions)
    scaled = in_blocks(network.filter.scaler, states)
    behaviour = in_blocks(network.behaviour, states).exp_()
    evidence = in_blocks(network.strata.evidence, scaled, cells)
    before = prior.log() + index.earlier(evidence)
    belief = (prior.log() + index.total(evidence)).softmax(1)
    habits = _Habits(network.actions.centres, behaviour, before.softmax(1), prior, cells, index)

    expected = in_blocks(network.do_reward, states, actions, belief[index.owner])
    reward_error = ((log.rewards - expected) / network.reward.scaler.scale).float()
    state = network.filter
    codes, forecasts = (
        in_blocks(state.encoder, log.features),
        in_blocks(state.predict, states, actions),
    )
    code_error = (codes.roll(-1, 0) - forecasts[:, : state.width]) / state.change
    after, going = (before + evidence).softmax(1), index.followed
    everyone, lengths = index.owner[index.first], index.lengths[:, None].float()
    opening = torch.cat([habits.error[index.first], belief], -1)
    within, slopes = _within(
        reward_error, habits.pointer[cells, 1:], (belief - prior)[:, 1:], index
    )
    tests = {
        "action_carry_over": habits.carry_over(),
        "reward_feedback": habits.feedback(reward_error),
        "within_sequences": within,
        "first_state": dependence(
            belief / (prior * (1 - prior)).sqrt(), scaled[index.first], everyone
        ),
        "transitions": dependence(code_error[going], after[going], index.owner[going]),
        "length": dependence(lengths / lengths.std().clamp(min=1e-6), opening, everyone),
    }
    gaps = None if Check("within_sequences", *within).passed else habits.pointer[:, 1:] @ slopes
    return _summary(prior, belief, choice, tests | ({} if marked else _endings(log))), gaps


def diagnose_ensemble(
    network: Ensemble, log: CodedLog, choice: Choice, marked: bool
) -> ModelDiagnostics:
    """The same for mixtures. Every error is of a forecast from the episode so far."""
    lead, index, prior = next(network.each()), log.index, network.prior
    states, cells = lead.infer(log), lead.actions.cell(log.actions)
    before = lead.beliefs(log) if len(prior) > 1 else prior.expand(len(cells), -1)
    behaviour = lead.behaviour(states).exp()
    habits = _Habits(lead.actions.centres, behaviour, before, prior, cells, index)
    acted = before * behaviour.take_along_dim(cells[:, None, None], -1)[..., 0] + 1e-30
    acted = acted / acted.sum(1, keepdim=True)
    reward, survival = network.means(states, log.actions, acted)
    outcomes = torch.stack([(log.rewards - reward).float(), log.ended.float() + survival - 1], 1)
    outcomes = outcomes / outcomes.std(0).clamp(min=1e-12)
    tests = {"left_over": habits.left_over(outcomes)} | ({} if marked else _endings(log))
    if len(prior) > 1:
        tests["action_carry_over"] = habits.carry_over()
        tests["reward_feedback"] = habits.feedback(outcomes[:, 0])
    moves = tuple(part for part, reached in asdict(network.reach).items() if reached)
    return _summary(prior, lead.posterior(log), choice, tests, moves)


def _summary(
    prior: Tensor,
    belief: Tensor | None,
    choice: Choice,
    tests: dict[str, Test],
    moves: tuple[str, ...] = (),
) -> ModelDiagnostics:
    separation = 0.0
    if belief is not None and len(prior) > 1:
        # The posterior's covariance, as a share of the strata's own. It is 0 along their sum.
        revealed = torch.linalg.eigvalsh((belief / prior.sqrt()).T.double().cov())
        separation = revealed[1].clamp(0, 1).item()
    checks = tuple(Check(name, *test) for name, test in tests.items())
    gain = choice.gain
    return ModelDiagnostics(
        len(prior), gain.value, gain.stderr, separation, checks, choice.trials, moves
    )


def _endings(log: CodedLog) -> dict[str, Test]:
    """Whether a step's action and reward tell that it is the last, if lengths differ."""
    index = log.index
    if index.lengths.min() == index.lengths.max():
        return {}
    rows = index.position < index.lengths.max() - 1
    last = (~index.followed[rows, None]).float()
    rewards = (log.rewards - log.rewards.mean()) / log.rewards.std().clamp(min=1e-300)
    causes = torch.cat([log.actions, rewards[:, None], rewards[:, None].abs()], 1)
    return {"unmarked_endings": dependence(last / last.std(), causes[rows], index.owner[rows])}


class _Habits:
    """The errors of the forecast actions, and the tests that look for a pattern in them."""

    def __init__(
        self,
        centres: Tensor,
        behaviour: Tensor,
        before: Tensor,
        prior: Tensor,
        cells: Tensor,
        index: Ragged,
    ) -> None:
        taken, self.index = nn.functional.one_hot(cells, len(centres)).float(), index
        self.error = taken - (before[..., None] * behaviour).sum(-2)
        # Two actions are alike if they share a cell, or if they point to the same stratum.
        joint = behaviour.mean(0).T * prior
        self.pointer = joint / joint.sum(1, keepdim=True) - prior
        self.views = [(taken, self.error), (taken @ self.pointer, self.error @ self.pointer)]
        self.leanings = self.error @ torch.cat([self.pointer, centres], 1)

    def carry_over(self) -> Test:
        """The extra chance of repeating the last action rather than the one before.

        A fixed confounder ties all of a sequence's actions together equally; habit fades with lag.
        """
        tests = []
        for taken, error in self.views:
            recency = (taken.roll(1, 0) - taken.roll(2, 0)) * (self.index.position > 1)[:, None]
            scores = self.index.total((error * recency).sum(1))
            effect = scores.sum() / (recency.square().sum() / 2 + 1e-12)
            statistic = scores.sum().abs() / (scores.norm() + 1e-12)
            tests.append((effect.item(), float(2 * norm.sf(statistic.item()))))
        return _stronger(*tests)

    def feedback(self, reward_error: Tensor) -> Test:
        """Whether a reward predicts the next action, or whether it is repeated."""
        repeats = [(seen * error.roll(-1, 0)).sum(1, keepdim=True) for seen, error in self.views]
        responses, rows = torch.cat([*repeats, self.leanings.roll(-1, 0)], 1), self.index.followed
        return dependence(reward_error[rows, None], responses[rows], self.index.owner[rows])

    def left_over(self, outcomes: Tensor) -> Test:
        """Whether all earlier actions predict an outcome, or all earlier outcomes an action."""
        index, rows = self.index, self.index.position > 0
        leanings = self.leanings / self.leanings.std(0).clamp(min=1e-3)
        tests = [
            dependence(
                later[rows],
                index.earlier(earlier)[rows] / index.position[rows, None],
                index.owner[rows],
            )
            for later, earlier in ((outcomes, leanings), (leanings, outcomes))
        ]
        return _stronger(*tests)


def _stronger(*tests: Test) -> Test:
    """The most significant, under Bonferroni's rule."""
    effect, pvalue = min(tests, key=lambda test: test[1])
    return effect, min(1.0, len(tests) * pvalue)


def _within(error: Tensor, leaning: Tensor, excess: Tensor, index: Ragged) -> tuple[Test, Tensor]:
    """A test that `error` is unrelated to the actions' `leaning` within sequences, and the slopes.

    Taking out each sequence's mean takes out any fixed confounder, however many grades it has. The
    slopes may vary with the posterior's `excess` over the prior; the do-reward needs those at zero.
    """
    both = torch.cat([error[:, None], leaning], -1).double()
    both = both - (index.total(both) / index.lengths[:, None])[index.owner]
    varying = (both[:, 1:, None] * excess[index.owner, None]).flatten(-2)
    both = both - varying @ _least_squares(varying, both)
    y, x = both.tensor_split([1], -1)
    test = dependence(y / y.std().clamp(min=0.05), x, index.owner)
    return test, _least_squares(x, y)[:, 0].float()


def _least_squares(x: Tensor, y: Tensor) -> Tensor:
    return torch.linalg.pinv(x.T @ x, rtol=1e-6, hermitian=True) @ (x.T @ y)
