"""Whether the strata were found, and whether the log contradicts the model's assumptions."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from scipy.stats import norm
from torch import Tensor, nn

from drl.models.dependence import dependence
from drl.models.dynamics import Batch
from drl.models.stages import StagedDynamics

_STEPS = 150_000
_LEVEL = 1e-3

# Each check's smallest effect worth a warning, and the warning.
_CHECKS = {
    "action_carry_over": (
        0.03,
        "An action depends on the one just before it more than on earlier ones. Sequences that "
        "simply stay on an action look like strata, so the adjustment may be spurious. Add the "
        "previous action to the observations.",
    ),
    "reward_feedback": (
        0.002,
        "A reward predicts the next action, which biases the strata's rewards. If actions respond "
        "to rewards, add the previous reward to the observations. If not, the confounder has more "
        "grades than there are strata: fit more.",
    ),
    "within_sequences": (
        0.0003,
        "A change of action within a sequence moves the reward otherwise than the strata imply, as "
        "when the confounder has more grades than there are strata. The do-reward is moved by that "
        "gap and a contrast's interval widened by it, but scores of rollouts keep the bias. Try "
        "more strata.",
    ),
    "first_state": (
        0.01,
        "The strata differ in their first state. The do-reward averages over the same strata in "
        "every state, so it may be off; consider fitting such groups apart.",
    ),
    "transitions": (
        0.01,
        "The strata differ in how their states move. Transitions are not adjusted for them, so "
        "rollouts and agents may be misled.",
    ),
    "length": (
        0.02,
        "Short sequences take other actions than long ones, as when one stratum drops out early. "
        "The strata and their rewards may be far off. Cut all sequences to their first few steps.",
    ),
}


class AssumptionWarning(UserWarning):
    """The log does not support the model's adjustment for the confounder."""


@dataclass(frozen=True)
class Check:
    """One assumption: the size of the departure from it, and whether that is beyond chance."""

    name: str
    effect: float
    pvalue: float

    @property
    def tolerance(self) -> float:
        """The smallest departure that matters."""
        return _CHECKS[self.name][0]

    @property
    def passed(self) -> bool:
        """False if the departure is both significant and large enough to matter."""
        return self.pvalue >= _LEVEL or abs(self.effect) < self.tolerance


@dataclass(frozen=True)
class ModelDiagnostics:
    """What the log says of a `DeconfoundingModel`. Passing does not prove the assumptions."""

    n_strata: int
    gain: float
    """The held-out log-likelihood of a sequence's actions, over that of a single stratum."""
    gain_stderr: float
    separation: float
    """The share of the stratum's variance that a sequence's actions reveal, from 0 to 1. With more
    than two strata, it is that of the distinction which they reveal least."""
    checks: tuple[Check, ...]

    @property
    def distinct(self) -> bool:
        """Whether the actions tell every stratum from the others."""
        return self.n_strata == 1 or self.separation > 0.05

    @property
    def identified(self) -> bool:
        """Whether distinct strata predict held-out actions clearly better than the state alone."""
        return self.gain > 3 * self.gain_stderr and self.distinct

    @property
    def warnings(self) -> list[str]:
        """What is wrong, in words. One stratum adjusts for nothing, and has none."""
        failed = [_CHECKS[check.name][1] for check in self.checks if not check.passed]
        if self.n_strata == 1 or self.identified:
            return failed
        if self.gain > 3 * self.gain_stderr:
            return [
                "Some strata take all but the same actions, so their rewards cannot be told apart. "
                "Fit fewer strata.",
                *failed,
            ]
        return [
            "No strata were identified: they do not predict held-out actions clearly better than "
            "the state alone. Either nothing hidden drives the actions, or the log is too small to "
            "show it. The do-reward still adjusts for them; compare it with that of one stratum.",
            *failed,
        ]

    def __str__(self) -> str:
        found = "identified" if self.identified else "not identified"
        head = (
            f"{self.n_strata} strata, {found}: held-out gain {self.gain:.3f} ± "
            f"{self.gain_stderr:.3f} nats a sequence, separation {self.separation:.2f}"
        )
        return "\n".join([head if self.n_strata > 1 else "1 stratum: unadjusted", *self.warnings])


def diagnose(
    network: StagedDynamics, log: Batch, rows: Tensor, gains: Tensor
) -> tuple[ModelDiagnostics, Tensor | None]:
    """Check a fitted model on (the first of) these `rows`, given the held-out `gains`.

    If comparisons within sequences contradict it, this also gives what they add to each action
    cell's standardised reward.
    """
    prior = network.strata.prior
    if len(prior) == 1:
        return ModelDiagnostics(1, 0.0, 0.0, 0.0, ()), None
    features, actions, rewards, mask = (
        p[rows[: max(50, _STEPS // log.mask.shape[1])]] for p in log
    )
    codes = network.filter.encoder(features)
    states, predicted = network.filter(codes, actions)
    scaled, cells = network.filter.scaler(states), network.actions.cell(actions)
    behaviour = network.strata(scaled).exp()
    evidence = network.strata.evidence(scaled, cells) * mask[..., None]
    after = (prior.log() + evidence.cumsum(1)).softmax(-1)
    before = torch.cat([prior.expand(len(mask), 1, -1), after[:, :-1]], 1)
    belief = after[:, -1]

    # If the model is right, nothing that came earlier predicts these three.
    taken = nn.functional.one_hot(cells, behaviour.shape[-1]).float()
    action_error = taken - (before[..., None] * behaviour).sum(-2)
    expected = network.do_reward(states, actions, belief[:, None])
    reward_error = ((rewards - expected) / network.reward.scaler.scale).float()
    code_error = (codes[:, 1:] - predicted[..., : codes.shape[-1]]) / network.filter.change

    # Two actions are alike if they share a cell, or if they point to the same stratum.
    joint = behaviour[mask].mean(0).T * prior
    pointer = joint / joint.sum(1, keepdim=True) - prior
    views = [(taken, action_error), (taken @ pointer, action_error @ pointer)]
    carried = min((_carry_over(*view, mask) for view in views), key=lambda result: result[1])
    responses = [(seen[:, :-1] * error[:, 1:]).sum(-1, keepdim=True) for seen, error in views]
    responses += [action_error[:, 1:] @ along for along in (pointer, network.actions.centres)]
    lengths = mask.sum(1)[:, None, None].float()
    opening = torch.cat([action_error[:, :1], belief[:, None]], -1)
    within, slopes = _within(
        reward_error, (taken @ pointer)[..., 1:], (belief - prior)[:, 1:], mask
    )
    results = {
        "action_carry_over": (carried[0], min(1.0, 2 * carried[1])),
        "reward_feedback": dependence(
            reward_error[:, :-1, None], torch.cat(responses, -1), mask[:, 1:]
        ),
        "within_sequences": within,
        "first_state": dependence(
            (belief / (prior * (1 - prior)).sqrt())[:, None], scaled[:, :1], mask[:, :1]
        ),
        "transitions": dependence(code_error, after[:, :-1], mask[:, 1:]),
        "length": dependence(lengths / lengths.std().clamp(min=1e-6), opening, mask[:, :1]),
    }
    # The posterior's covariance, as a share of the strata's own. It is 0 along their sum.
    revealed = torch.linalg.eigvalsh((belief / prior.sqrt()).T.double().cov())
    diagnostics = ModelDiagnostics(
        len(prior),
        gains.mean().item(),
        gains.std().item() / len(gains) ** 0.5,
        revealed[1].clamp(0, 1).item(),
        tuple(Check(name, *result) for name, result in results.items()),
    )
    gaps = pointer[:, 1:] @ slopes
    return diagnostics, None if Check("within_sequences", *within).passed else gaps


def _within(
    error: Tensor, leaning: Tensor, excess: Tensor, mask: Tensor
) -> tuple[tuple[float, float], Tensor]:
    """A test that `error` is unrelated to the actions' `leaning` within sequences, and the slopes.

    Taking out each sequence's mean takes out any fixed confounder, however many grades it has. The
    slopes may vary with the posterior's `excess` over the prior; the do-reward needs those at zero.
    """
    real = mask[..., None]
    both = torch.cat([error[..., None], leaning], -1).double() * real
    both = (both - both.sum(1, keepdim=True) / real.sum(1, keepdim=True)) * real
    varying = (both[..., 1:, None] * excess[:, None, None]).flatten(-2)
    both = both - varying @ _least_squares(varying[mask], both[mask])
    y, x = both.tensor_split([1], -1)
    test = dependence(y / y[mask].std().clamp(min=0.05), x, mask)
    return test, _least_squares(x[mask], y[mask])[:, 0].float()


def _least_squares(x: Tensor, y: Tensor) -> Tensor:
    return torch.linalg.pinv(x.T @ x, rtol=1e-6, hermitian=True) @ (x.T @ y)


def _carry_over(taken: Tensor, error: Tensor, mask: Tensor) -> tuple[float, float]:
    """The extra chance of repeating the last action rather than the one before, and a p-value.

    A fixed confounder ties all of a sequence's actions together equally; habit fades with lag.
    """
    recency = (taken[:, 1:-1] - taken[:, :-2]) * mask[:, 2:, None]
    scores = (error[:, 2:] * recency).sum((1, 2))
    effect = scores.sum() / (recency.square().sum() / 2 + 1e-12)
    statistic = scores.sum().abs() / (scores.norm() + 1e-12)
    return effect.item(), float(2 * norm.sf(statistic.item()))
