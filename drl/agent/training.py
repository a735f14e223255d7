"""An agent's training: imagine rollouts in a model, and follow the policy gradient (eq. 21)."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from drl.agent.policies import PolicyNetwork, reference_logits
from drl.draws import Draws
from drl.models.dynamics import Dynamics, Transition
from drl.networks import weighted_mean
from drl.training import require_finite, steps_with_progress

if TYPE_CHECKING:
    from drl.agent.actor_critic import ActorCritic

_REPLAY_BATCH = 128  # the paper's Table 1
_SCALING_STEPS = 4096  # of the reference policy, which set the rewards' scale


class Experience(NamedTuple):
    """Imagined steps. Each tensor is (horizon, rollouts, ...).

    Attributes:
        inputs, next_inputs: What the agent's networks were given before the step, and after it.
        reference: The reference policy's logits.
        choices: What the actor drew.
        rewards: Standardised, and negated if they are costs.
        survivals: The chance that the episode went on after the step.
        weights: The chance that the rollout had not ended before the step.
    """

    inputs: Tensor
    next_inputs: Tensor
    reference: Tensor
    choices: Tensor
    rewards: Tensor
    survivals: Tensor
    weights: Tensor


class ValueScale(NamedTuple):
    """A value in the log's units is `level` + `slope` × the critic's output."""

    slope: float
    level: float


def lambda_returns(
    rewards: Tensor, next_values: Tensor, *, discount: float | Tensor, decay: float
) -> Tensor:
    """(horizon, n): the λ-returns Gₜ = rₜ + γₜ [(1 − λ) V(zₜ₊₁) + λ Gₜ₊₁], with λ = `decay`.

    `next_values[t]` is V(zₜ₊₁), and the last of them also stands for the return after the horizon.
    """
    discounts = discount * torch.ones_like(rewards)
    returns, later = [], next_values[-1]
    for t in reversed(range(len(rewards))):
        later = rewards[t] + discounts[t] * ((1 - decay) * next_values[t] + decay * later)
        returns.append(later)
    return torch.stack(returns[::-1])


class AgentTraining:
    """One run of training of `policy` inside the model `world`, by an agent's `settings`.

    Attributes:
        reward_centre, reward_scale: Standardise the rewards as the reference policy finds them, so
            that one setting suits any units. The scale is negative for costs.
        value_unit: The standardised return that an output of 1 from the critic stands for.
    """

    def __init__(
        self, settings: ActorCritic, *, world: Dynamics, policy: PolicyNetwork, draws: Draws
    ) -> None:
        self.settings = settings
        self.world = world
        self.policy = policy
        self.draws = draws
        self.optimiser = torch.optim.Adam(policy.parameters(), settings.learning_rate, fused=True)
        state, belief = world.draw_starts(_SCALING_STEPS, draws)
        policy.scaler.fit(world.agent_inputs(state, belief))

        actions = world.actions.centres[draws.categorical(reference_logits(world, state, belief))]
        rewards, survivals, _ = world.expected_step(state, actions, belief, draws)
        # Where episodes end, a reward's level is the worth of going on, and must stay.
        self.reward_centre = 0.0 if world.ends else rewards.mean().item()
        size = max((rewards - self.reward_centre).square().mean().sqrt().item(), 1e-12)
        self.reward_scale = size if settings.greater_is_better else -size
        self.value_unit = max(1.0, 0.25 / (1 - settings.discount * survivals.mean().item()))
        self._state, self._belief = world.draw_starts(settings.n_rollouts, draws)

    def run(self) -> tuple[pd.DataFrame, ValueScale]:
        """Train the policy, and give its learning curve and the scale of its critic."""
        settings, n_iterations = self.settings, self.settings.n_iterations

        def relative_rate(done: int) -> float:
            """The lean architecture's rate falls to 0 over the second half."""
            return min(1, 2 - 2 * done / n_iterations) if settings.architecture == "lean" else 1

        schedule = torch.optim.lr_scheduler.LambdaLR(self.optimiser, relative_rate)
        # To leave the logger's choice must gain more than the noise in the log's own mean return.
        least_penalty = settings.caution * self.world.return_stderr() / abs(self.reward_scale)
        history, replay_memory = [], None
        for iteration in steps_with_progress(n_iterations, "Training the agent", settings.progress):
            fresh = self._imagine()
            batches = [fresh]
            if settings.replay:
                replay_memory = _latest_steps(replay_memory, fresh, capacity=settings.replay)
                batches = self._replay_batches(replay_memory)
            penalty = least_penalty + settings.entropy * (1 - iteration / n_iterations)
            for batch in batches:
                losses = self._update(batch, penalty)
            schedule.step()
            mean_reward = weighted_mean(fresh.rewards, fresh.weights).item()
            reward = self.reward_centre + self.reward_scale * mean_reward
            history.append({"iteration": iteration + 1, "reward": reward} | losses)
        self.policy.eval().requires_grad_(False)
        return pd.DataFrame(history), self._value_scale(self._imagine())

    @torch.no_grad()
    def _imagine(self) -> Experience:
        """Roll the policy out from the present states, and choose where the next rollouts start."""
        world, policy, draws = self.world, self.policy.eval(), self.draws
        state, belief = self._state, self._belief
        inputs, weights = world.agent_inputs(state, belief), state.new_ones(len(state))
        steps = []
        for _ in range(self.settings.horizon):
            reference = reference_logits(world, state, belief)
            choices = policy.choose(inputs, reference, draws)
            action = policy.action(choices, world.actions)
            reward, survival, next_state = self._step(state, action, belief)
            belief = world.update_belief(belief, state, action, next_state)
            state = next_state
            step = Experience(
                inputs=inputs,
                next_inputs=world.agent_inputs(state, belief),
                reference=reference,
                choices=choices,
                rewards=((reward - self.reward_centre) / self.reward_scale).float(),
                survivals=survival.float(),
                weights=weights,
            )
            steps.append(step)
            inputs, weights = step.next_inputs, weights * step.survivals

        carries_on = (draws.uniform(len(state)) < self.settings.continuation * weights)[:, None]
        new_state, new_belief = world.draw_starts(len(state), draws)
        self._state = torch.where(carries_on, state, new_state)
        self._belief = torch.where(carries_on, belief, new_belief)
        return Experience._make(map(torch.stack, zip(*steps, strict=True)))

    def _step(self, state: Tensor, action: Tensor, belief: Tensor) -> Transition:
        """What follows an action in the model, with the reward's mean or with a draw of it."""
        world, draws = self.world, self.draws
        if self.settings.rewards == "expected":
            return world.expected_step(state, action, belief, draws)
        confounder = world.draw_confounder(len(state), draws, belief if belief.shape[1] else None)
        return world.draw_step(state, action, confounder, draws)

    def _replay_batches(self, memory: Experience) -> list[Experience]:
        """One batch for each step of the horizon: random single steps, (1, batch, ...), of a
        replay `memory`."""
        picks = self.draws.integers(len(memory.rewards), (self.settings.horizon, 1, _REPLAY_BATCH))
        return [Experience._make(part[rows] for part in memory) for rows in picks]

    def _update(self, batch: Experience, penalty: float) -> dict[str, float]:
        """Take one gradient step, and give the critic's loss and the policy's entropy.

        With the advantage A = λ-return − V(z), the critic minimises the mean of A², and the actor
        that of penalty · KL(π ‖ reference) − (A − mean A) · log π(a | z).
        """
        policy, weights = self.policy.train(), batch.weights
        with torch.no_grad():
            returns = self._returns(batch, batch.rewards, self._value(batch.next_inputs))
            if self.settings.architecture == "lean" and not self.world.ends:
                # Only differences of value matter, and their common level is slow and unstable.
                returns -= returns.mean()
        advantage = returns - self._value(batch.inputs)
        terms = policy.terms(batch.inputs, batch.reference, batch.choices)
        centred = (advantage - weighted_mean(advantage, weights)).detach()
        actor_losses = penalty * terms.divergence - centred * terms.log_probability
        actor_loss = weighted_mean(actor_losses, weights)
        critic_loss = weighted_mean(advantage.square(), weights)
        loss = actor_loss + critic_loss
        require_finite(loss, "the agent")
        self.optimiser.zero_grad()
        loss.backward()
        for network in (policy.actor, policy.critic):
            nn.utils.clip_grad_norm_(network.parameters(), max_norm=1.0, foreach=True)
        self.optimiser.step()
        entropy = weighted_mean(terms.entropy, weights)
        return {"critic_loss": critic_loss.item(), "entropy": entropy.item()}

    def _value(self, inputs: Tensor) -> Tensor:
        """V(z), as a return of standardised rewards."""
        return self.value_unit * self.policy.value(inputs)

    def _returns(self, batch: Experience, rewards: Tensor, next_values: Tensor) -> Tensor:
        """The λ-returns of these rewards and values, discounted by the batch's survivals too."""
        discounts = self.settings.discount * batch.survivals
        decay = self.settings.trace_decay
        return lambda_returns(rewards, next_values, discount=discounts, decay=decay)

    def _value_scale(self, batch: Experience) -> ValueScale:
        """The map from the critic's output to the log's units.

        Training may leave out the values' common level. Adding c to all values adds c·k to their
        λ-returns, where k is the λ-return of no rewards and of values of 1. So the critic agrees
        with its own returns on average at c = mean(return − V) / (1 − mean k).
        """
        next_values = self._value(batch.next_inputs)
        errors = self._returns(batch, batch.rewards, next_values) - self._value(batch.inputs)
        k = self._returns(batch, torch.zeros_like(next_values), torch.ones_like(next_values))
        c = weighted_mean(errors, batch.weights) / (1 - weighted_mean(k, batch.weights))
        return ValueScale(
            slope=self.reward_scale * self.value_unit,
            level=self.reward_scale * c.item() + self.reward_centre / (1 - self.settings.discount),
        )


def _latest_steps(memory: Experience | None, fresh: Experience, *, capacity: int) -> Experience:
    """A replay memory with a row for each step: the last `capacity` of `memory` and `fresh`."""
    parts = [part.flatten(0, 1) for part in fresh]
    if memory is not None:
        parts = [torch.cat(pair) for pair in zip(memory, parts, strict=True)]
    return Experience._make(part[-capacity:] for part in parts)
