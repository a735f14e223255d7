"""The actor-critic of sec. 3.5, trained inside a fitted model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from drl.models import DeconfoundingModel, PaperModel, SequenceModel
from drl.networks import Draws
from drl.policies import CellPolicy, GaussianPolicy, Policy
from drl.storage import Stored
from drl.training import counted, require_choice, require_counts, require_finite
from drl.trajectories import Array

_MODELS = {kind.__name__: kind for kind in (DeconfoundingModel, PaperModel)}
_REPLAY_BATCH = 128


class Experience(NamedTuple):
    """Imagined steps, each (horizon, n, ...)."""

    states: Tensor
    choices: Tensor
    rewards: Tensor
    successors: Tensor


def lambda_returns(rewards: Tensor, values: Tensor, discount: float, decay: float) -> Tensor:
    """(horizon, n): λ-returns, where `values[t]` is V of the state that step t led to."""
    returns, later = [], values[-1]
    for reward, value in zip(rewards.flip(0), values.flip(0), strict=True):
        later = reward + discount * ((1 - decay) * value + decay * later)
        returns.append(later)
    return torch.stack(returns[::-1])


class ActorCritic(Stored):
    """Follows the gradient of eq. 21 on a model's rollouts, paid by its do-reward.

    On a model with a confounder this is the deconfounding agent; on one without, the vanilla.

    Parameters
    ----------
    n_iterations, n_rollouts, horizon : int
        Each iteration imagines `n_rollouts` rollouts of `horizon` steps from logged states.
    continuation : float
        The chance that a rollout carries on from where one of the last iteration ended. This
        lets the agent practise in the states it reaches, which may be rare in the log.
    discount, trace_decay : float
        γ and λ of the returns. λ = 0 gives the paper's one-step return.
    entropy : float
        The first weight of an entropy bonus, which falls to zero over the training.
    rewards : "expected" or "sampled"
        Pay the do-reward's mean, or draws of it.
    replay : int
        The capacity of a replay memory, from which each imagined step takes one batch of 128
        one-step returns. 0 takes one update an iteration, on the fresh rollouts.
    architecture : "lean" or "paper"
        "lean" chooses among the action cells. "paper" has Table 2's softplus and batch
        normalisation, a constant learning rate, and a Gaussian for continuous actions.
    hidden : int
        The networks' width.
    greater_is_better : bool
        False takes the rewards as costs.

    Attributes
    ----------
    model_ : the model it was trained in, whose filter it sees through, and whose device it uses.
    history_ : DataFrame, the learning curve: each iteration's mean imagined reward a step, the
        critic's loss and the policy's entropy.
    """

    network_: Policy

    def __init__(
        self,
        *,
        n_iterations: int = 800,
        n_rollouts: int = 256,
        horizon: int = 10,
        continuation: float = 0.7,
        discount: float = 0.98,
        trace_decay: float = 0.8,
        entropy: float = 0.2,
        rewards: Literal["expected", "sampled"] = "expected",
        replay: int = 0,
        architecture: Literal["lean", "paper"] = "lean",
        hidden: int = 64,
        learning_rate: float = 0.01,
        greater_is_better: bool = True,
        progress: bool = False,
        random_state: int | None = None,
    ) -> None:
        self.n_iterations = n_iterations
        self.n_rollouts = n_rollouts
        self.horizon = horizon
        self.continuation = continuation
        self.discount = discount
        self.trace_decay = trace_decay
        self.entropy = entropy
        self.rewards = rewards
        self.replay = replay
        self.architecture = architecture
        self.hidden = hidden
        self.learning_rate = learning_rate
        self.greater_is_better = greater_is_better
        self.progress = progress
        self.random_state = random_state

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The agent of sec. 4.4 and Tables 1–2. The paper gives no discount or learning rate."""
        schedule = {"n_iterations": 1500, "n_rollouts": 1, "horizon": 200, "continuation": 0.0}
        update = {"trace_decay": 0.0, "entropy": 0.0, "rewards": "sampled", "learning_rate": 1e-4}
        preset: dict[str, Any] = schedule | update | {"architecture": "paper", "hidden": 300}
        preset["replay"] = 100_000
        return cls(**preset | changes)

    def fit(self, model: SequenceModel) -> Self:
        """Train inside `model`, which stays as it is."""
        self._check(model)
        self.model_ = copy.copy(model)
        world, draws = model.network_, Draws(self.random_state, model.network_.starts.device)
        self.network_ = policy = self._blank(draws).to(draws.device)
        policy.scaler.fit(world.starts)
        optimiser = torch.optim.Adam(policy.parameters(), self.learning_rate, fused=True)
        memory: Experience | None = None
        history, ends = [], world.draw_starts(self.n_rollouts, draws)

        # Rewards are standardised as a random policy finds them, so one setting suits any units.
        states = world.draw_starts(4096, draws)
        allowed = world.actions.centres[~self._barred()]
        typical = self._reward(states, allowed[draws.integers(len(allowed), len(states))], draws)
        centre, scale = typical.mean(), typical.std().clamp(min=1e-12)
        scale = scale if self.greater_is_better else -scale

        for iteration in counted(self.n_iterations, "Training the agent", self.progress):
            remaining = 1 - iteration / self.n_iterations
            if self.architecture == "lean":
                optimiser.param_groups[0]["lr"] = self.learning_rate * min(1, 2 * remaining)
            carried = draws.uniform(self.n_rollouts, 1) < self.continuation
            starts = torch.where(carried, ends, world.draw_starts(self.n_rollouts, draws))
            fresh = self._imagine(starts, draws)
            ends = fresh.successors[-1]
            earned = fresh.rewards.mean().item()
            fresh = fresh._replace(rewards=((fresh.rewards - centre) / scale).float())
            batches = [fresh]
            if self.replay:
                memory = _remember(memory, fresh, self.replay)
                picks = draws.integers(len(memory.rewards), self.horizon, 1, _REPLAY_BATCH)
                batches = [Experience(*(part[rows] for part in memory)) for rows in picks]
            for batch in batches:
                losses = self._update(batch, optimiser, self.entropy * remaining)
            history.append({"iteration": iteration + 1, "reward": earned} | losses)
        policy.eval().requires_grad_(False)
        self.history_ = pd.DataFrame(history)
        return self

    def predict(self, observations: ArrayLike, state: Array | None = None) -> tuple[Array, Array]:
        """The best action for each of a batch of raw observations, and the agent's memory.

        They are an array, or a table with the context's columns. Pass the memory back as `state`
        at the next step, and None at the first. It assumes that the actions were carried out.
        """
        check_is_fitted(self, "history_")
        world, features = self.model_.network_, self.model_._features(observations)
        sizes, previous = [world.starts.shape[1], world.actions.size], None
        if state is not None:
            if np.shape(state) != (len(features), sum(sizes)):
                raise ValueError(
                    "state must be what the last call returned for this same batch, or None to "
                    "start new episodes."
                )
            last_state, last_action = features.new_tensor(state).split(sizes, 1)
            previous = last_state, last_action
        latent = world.track(features, previous)
        action = self._act(latent)
        return world.actions.restore(action), torch.cat([latent, action], 1).cpu().numpy()

    def latent_policy(self, model: SequenceModel) -> Callable[[Tensor], Tensor] | None:
        """The policy on `model`'s states, if they are the states this agent was trained on."""
        check_is_fitted(self, "history_")
        return self._act if self.model_.network_.shares_states(model.network_) else None

    def _act(self, states: Tensor) -> Tensor:
        return self.network_.action(
            self.network_.choose(states, None), self.model_.network_.actions
        )

    @torch.no_grad()
    def _imagine(self, starts: Tensor, draws: Draws) -> Experience:
        world, policy = self.model_.network_, self.network_.eval()
        path, choices = [starts], []
        for _ in range(self.horizon):
            choices.append(policy.choose(path[-1], draws))
            path.append(world.imagine(path[-1], policy.action(choices[-1], world.actions), draws))
        states, chosen = torch.stack(path), torch.stack(choices)
        actions = policy.action(chosen, world.actions)
        rewards = self._reward(states[:-1].flatten(0, 1), actions.flatten(0, 1), draws)
        return Experience(states[:-1], chosen, rewards.view(self.horizon, -1), states[1:])

    def _reward(self, states: Tensor, actions: Tensor, draws: Draws) -> Tensor:
        world = self.model_.network_
        if self.rewards == "expected":
            return world.do_reward(states, actions)
        return world.draw_reward(states, actions, world.draw_confounder(len(states), draws), draws)

    def _update(
        self, batch: Experience, optimiser: torch.optim.Optimizer, bonus: float
    ) -> dict[str, float]:
        policy = self.network_.train()
        unit = max(1.0, 0.25 / (1 - self.discount))  # keeps the critic's output near 1
        with torch.no_grad():
            later = unit * policy.value(batch.successors)
            returns = lambda_returns(batch.rewards, later, self.discount, self.trace_decay)
            if self.architecture == "lean":
                # Only differences of value matter, and their common level is slow and unstable.
                returns -= returns.mean()
        advantage = returns - unit * policy.value(batch.states)
        log_pi, entropy = policy.assess(batch.states, batch.choices)
        actor_loss = -(
            (advantage - advantage.mean()).detach() * log_pi + bonus * entropy
        ).mean()  # eq. 21
        critic_loss = advantage.square().mean()
        loss = actor_loss + critic_loss
        require_finite(loss, "the agent")
        optimiser.zero_grad()
        loss.backward()
        for network in (policy.actor, policy.critic):
            nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimiser.step()
        return {"critic_loss": critic_loss.item(), "entropy": entropy.mean().item()}

    def _blank(self, draws: Draws) -> Policy:
        world, paper = self.model_.network_, self.architecture == "paper"
        size = world.starts.shape[1]
        if paper and world.actions.levels is None:
            return GaussianPolicy(size, 2 * world.actions.size, self.hidden, paper, draws)
        return CellPolicy(size, self._barred(), self.hidden, paper, draws)

    def _barred(self) -> Tensor:
        """The action cells whose do-reward is a guess, unless that would leave none."""
        unsupported = self.model_.network_.unsupported()
        return unsupported & ~unsupported.all()

    def _check(self, model: SequenceModel) -> None:
        if not isinstance(model, SequenceModel):
            raise TypeError(
                "An agent trains in a fitted model: pass DeconfoundingModel().fit(data)."
            )
        check_is_fitted(model)
        counts = ("n_iterations", "n_rollouts", "horizon", "hidden")
        require_counts(**{name: getattr(self, name) for name in counts})
        require_counts(0, replay=self.replay)
        check_scalar(
            self.discount, "discount", Real, min_val=0, max_val=1, include_boundaries="left"
        )
        for name in ("trace_decay", "continuation"):
            check_scalar(getattr(self, name), name, Real, min_val=0, max_val=1)
        check_scalar(self.entropy, "entropy", Real, min_val=0)
        require_choice("rewards", self.rewards, "expected", "sampled")
        require_choice("architecture", self.architecture, "lean", "paper")

    def _describe(self) -> dict[str, Any]:
        return {"model": self.model_._header()}

    def _tensors(self) -> dict[str, Tensor]:
        return super()._tensors() | {f"model.{k}": t for k, t in self.model_._tensors().items()}

    def _restore(self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str) -> Policy:
        own = {k.removeprefix("model."): t for k, t in tensors.items() if k.startswith("model.")}
        self.model_ = _MODELS[fitted["model"]["kind"]]._rebuild(fitted["model"], own, device)
        return self._blank(Draws(0))


def _remember(memory: Experience | None, fresh: Experience, capacity: int) -> Experience:
    """The latest `capacity` steps, one a row."""
    rows = [part.flatten(0, 1) for part in fresh]
    if memory is not None:
        rows = [torch.cat(pair) for pair in zip(memory, rows, strict=True)]
    return Experience(*(part[-capacity:] for part in rows))
