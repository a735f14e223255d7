"""An agent's training: imagine rollouts in a model, and follow the gradient of eq. 21."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import pandas as pd
import torch
from torch import Tensor, nn

from drl.agent.policies import BARRED, Policy
from drl.models.dynamics import Dynamics
from drl.networks import Draws, masked_mean
from drl.training import counted, require_finite

_REPLAY_BATCH = 128  # Table 1
_PROBES = 4096  # random steps that set the rewards' scale


class AgentParameters(Protocol):
    """`ActorCritic`'s parameters."""

    n_iterations: int
    n_rollouts: int
    horizon: int
    continuation: float
    discount: float
    trace_decay: float
    entropy: float
    caution: float
    replay: int
    learning_rate: float
    greater_is_better: bool
    progress: bool

    @property
    def rewards(self) -> str: ...

    @property
    def architecture(self) -> str: ...


class Experience(NamedTuple):
    """Imagined steps, each (horizon, n, ...)."""

    views: Tensor
    anchors: Tensor
    choices: Tensor
    rewards: Tensor
    survivals: Tensor
    weights: Tensor
    """The chance that the rollout had not ended before the step."""
    successors: Tensor


class ValueScale(NamedTuple):
    """Turns the critic's output into the log's units."""

    slope: float
    level: float


def lambda_returns(
    rewards: Tensor, values: Tensor, discount: float | Tensor, decay: float
) -> Tensor:
    """(horizon, n): λ-returns, where `values[t]` is V of the state that step t led to."""
    returns, later, discounts = [], values[-1], discount * torch.ones_like(rewards)
    for reward, value, factor in zip(
        *(p.flip(0) for p in (rewards, values, discounts)), strict=True
    ):
        later = reward + factor * ((1 - decay) * value + decay * later)
        returns.append(later)
    return torch.stack(returns[::-1])


def anchors(world: Dynamics, state: Tensor, belief: Tensor) -> Tensor:
    """(n, cells): the logger's logits, less the unsupported cells unless that would leave none."""
    log_chances, unsupported = world.guidance(state, belief)
    return log_chances.masked_fill(unsupported & ~unsupported.all(1, keepdim=True), BARRED)


class Practice:
    """One run of training."""

    def __init__(
        self, settings: AgentParameters, world: Dynamics, policy: Policy, draws: Draws
    ) -> None:
        self.settings, self.world, self.policy, self.draws = settings, world, policy, draws
        self.optimiser = torch.optim.Adam(policy.parameters(), settings.learning_rate, fused=True)
        state, belief = world.draw_starts(_PROBES, draws)
        policy.scaler.fit(world.view(state, belief))

        # Rewards are standardised as a random policy finds them, so one setting suits any units.
        # Where episodes end, a reward's level is the worth of going on, and must stay.
        cells = draws.categorical(anchors(world, state, belief))
        rewards, survivals, _ = world.expect(state, world.actions.centres[cells], belief, draws)
        self.centre = 0.0 if world.ends else rewards.mean().item()
        spread = max((rewards - self.centre).square().mean().sqrt().item(), 1e-12)
        self.scale = spread if settings.greater_is_better else -spread
        # The critic's output stays near 1 in these units.
        self.unit = max(1.0, 0.25 / (1 - settings.discount * survivals.mean().item()))

    def run(self) -> tuple[pd.DataFrame, ValueScale]:
        """Train the policy, and give its learning curve."""
        settings, world, draws, history = self.settings, self.world, self.draws, []
        lean, memory = settings.architecture == "lean", None
        schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimiser, lambda done: min(1, 2 - 2 * done / settings.n_iterations) if lean else 1
        )
        # Leaving the logger's choice must gain more than the log's own noise.
        floor = settings.caution * world.uncertainty() / abs(self.scale)
        self.state, self.belief = world.draw_starts(settings.n_rollouts, draws)
        for iteration in counted(settings.n_iterations, "Training the agent", settings.progress):
            fresh = self._imagine()
            batches = [fresh]
            if settings.replay:
                memory = _remember(memory, fresh, settings.replay)
                picks = draws.integers(len(memory.rewards), settings.horizon, 1, _REPLAY_BATCH)
                batches = [Experience(*(part[rows] for part in memory)) for rows in picks]
            bonus = floor + settings.entropy * (1 - iteration / settings.n_iterations)
            for batch in batches:
                losses = self._update(batch, bonus)
            schedule.step()
            earned = self.centre + self.scale * masked_mean(fresh.rewards, fresh.weights).item()
            history.append({"iteration": iteration + 1, "reward": earned} | losses)
        self.policy.eval().requires_grad_(False)
        return pd.DataFrame(history), self._value_scale(self._imagine())

    @torch.no_grad()
    def _imagine(self) -> Experience:
        """Roll on from the present states, and choose where the next rollouts start."""
        settings, world, policy, draws = self.settings, self.world, self.policy.eval(), self.draws
        state, belief, steps = self.state, self.belief, []
        view, weight = world.view(state, belief), state.new_ones(len(state))
        for _ in range(settings.horizon):
            anchor = anchors(world, state, belief)
            choice = policy.choose(view, anchor, draws)
            action = policy.action(choice, world.actions)
            if settings.rewards == "expected":
                move = world.expect(state, action, belief, draws)
            else:
                u = world.draw_confounder(len(state), draws, belief if belief.shape[1] else None)
                move = world.advance(state, action, u, draws)
            state, belief = move.state, world.update(belief, state, action, move.state)
            reward, survival = (
                ((move.reward - self.centre) / self.scale).float(),
                move.survival.float(),
            )
            successor = world.view(state, belief)
            steps.append((view, anchor, choice, reward, survival, weight, successor))
            view, weight = successor, weight * survival
        carried = (draws.uniform(len(state)) < settings.continuation * weight)[:, None]
        other_state, other_belief = world.draw_starts(len(state), draws)
        self.state = torch.where(carried, state, other_state)
        self.belief = torch.where(carried, belief, other_belief)
        return Experience(*map(torch.stack, zip(*steps, strict=True)))

    def _returns(self, batch: Experience, rewards: Tensor, later: Tensor) -> Tensor:
        discounts = self.settings.discount * batch.survivals
        return lambda_returns(rewards, later, discounts, self.settings.trace_decay)

    def _update(self, batch: Experience, bonus: float) -> dict[str, float]:
        policy, weights = self.policy.train(), batch.weights
        with torch.no_grad():
            returns = self._returns(
                batch, batch.rewards, self.unit * policy.value(batch.successors)
            )
            if self.settings.architecture == "lean" and not self.world.ends:
                # Only differences of value matter, and their common level is slow and unstable.
                returns -= returns.mean()
        advantage = returns - self.unit * policy.value(batch.views)
        log_pi, entropy, departure = policy.assess(batch.views, batch.anchors, batch.choices)
        centred = (advantage - masked_mean(advantage, weights)).detach()
        actor_loss = masked_mean(bonus * departure - centred * log_pi, weights)  # eq. 21
        critic_loss = masked_mean(advantage.square(), weights)
        loss = actor_loss + critic_loss
        require_finite(loss, "the agent")
        self.optimiser.zero_grad()
        loss.backward()
        for network in (policy.actor, policy.critic):
            nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        self.optimiser.step()
        return {"critic_loss": critic_loss.item(), "entropy": masked_mean(entropy, weights).item()}

    def _value_scale(self, batch: Experience) -> ValueScale:
        """Find the constant that makes the critic agree with its own returns, on average."""
        later, now = (self.unit * self.policy.value(v) for v in (batch.successors, batch.views))
        shortfall = masked_mean(self._returns(batch, batch.rewards, later) - now, batch.weights)
        passed_on = masked_mean(
            self._returns(batch, 0 * later, torch.ones_like(later)), batch.weights
        )
        level = self.scale * (shortfall / (1 - passed_on)).item()
        return ValueScale(
            self.scale * self.unit, level + self.centre / (1 - self.settings.discount)
        )


def _remember(memory: Experience | None, fresh: Experience, capacity: int) -> Experience:
    """The latest `capacity` steps, one a row."""
    rows = [part.flatten(0, 1) for part in fresh]
    if memory is not None:
        rows = [torch.cat(pair) for pair in zip(memory, rows, strict=True)]
    return Experience(*(part[-capacity:] for part in rows))
