"""The interface that both models share, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from drl import context
from drl.models.dynamics import Dynamics
from drl.models.forecast import expected_path
from drl.models.inputs.steps import CodedLog, blocks
from drl.models.latent_env import LatentEnv
from drl.models.policy_runner import AgentLike, Player
from drl.networks import Draws
from drl.storage import Stored
from drl.training import require_choice, require_counts
from drl.trajectories import Array, Trajectories


@dataclass(frozen=True)
class Rollouts:
    """Sequences imagined by a model."""

    states: Array
    """(n, horizon, size): the state before each action."""
    confounder: Array
    """(n, ·): each sequence's u, from the prior; one-hot for strata."""
    actions: Array
    """(n, horizon[, d])."""
    rewards: Array
    """(n, horizon): drawn given the state, the action and u."""
    expected_rewards: Array
    """(n, horizon): the do-reward of each state and action."""
    running: Array
    """(n, horizon): whether the episode had not yet ended. After that, its rewards are 0."""


@runtime_checkable
class LatentAgent(Protocol):
    """An agent that may be able to act on a model's states without going through observations."""

    def latent_policy(self, model: SequenceModel) -> Callable[[Tensor], Tensor] | None:
        """From `model`'s states to coded actions, or None if its states are foreign."""


class SequenceModel(Stored):
    """A fitted model of a confounded log. In results shaped (n, T, ...), padding is NaN."""

    network_: Dynamics

    def states(self, data: Trajectories) -> Array:
        """(n, T, size): the mean of each step's state z."""
        return data.pad(self.row_states(data))

    def row_states(self, data: Trajectories) -> Array:
        """(rows, size): the same without padding."""
        return self._map(data, lambda steps, _: self.network_.infer(steps))

    def confounder_posterior(self, data: Trajectories) -> Array:
        """(n, n_strata) probabilities; for `PaperModel`, (n, confounder_dim) means of u."""
        return self._summarise(self._map(data, lambda steps, _: self.network_.posterior(steps)))

    def predict_confounder(self, observations: ArrayLike) -> Array:
        """As `confounder_posterior`, from one observation each (sec. 4.1)."""
        return self._summarise(self._fitted().glance(self._features(observations)).cpu().numpy())

    def expected_reward(
        self,
        data: Trajectories,
        action: ArrayLike,
        intervene: bool = True,
        confounder: Literal["prior", "posterior"] = "prior",
    ) -> Array:
        """(n, T): E[r | z_t, do(action)], or E[r | z_t, action] without `intervene`.

        `action` is one for every step, or one for each. `confounder="posterior"` averages u
        over each sequence's own posterior: the reward for that individual. Where the stratum moves
        the state or the endings, the prior is that given the sequence so far.
        """
        require_choice("confounder", confounder, "prior", "posterior")
        if confounder == "posterior" and not intervene:
            raise ValueError(
                'confounder="posterior" is a kind of intervention: set intervene=True.'
            )
        network, actions = self._fitted(data), self._broadcast(action, data)

        def reward(steps: CodedLog, rows: slice) -> Tensor:
            states, coded = network.infer(steps), network.actions(actions[rows])
            belief = network.beliefs(steps) if network.belief_size else None
            if confounder == "posterior":
                belief = network.posterior(steps)[steps.index.owner]
            return (network.do_reward if intervene else network.seen_reward)(states, coded, belief)

        return data.pad(self._map(data, reward))

    def reconstruct(self, data: Trajectories, random_state: int | None = None) -> Array:
        """The observations as the model sees them, without their noise."""
        network, draws = self._fitted(data), self._draws(random_state)

        def decode(steps: CodedLog, _: slice) -> Tensor:
            u = network.draw_confounder(len(steps.index), draws, network.posterior(steps))
            features = network.decode(network.infer(steps), u[steps.index.owner])
            return torch.as_tensor(network.observations.restore(features))

        return data.pad(self._map(data, decode))

    def predict_sequence(
        self,
        observations: ArrayLike,
        horizon: int = 5,
        actions: ArrayLike | None = None,
        random_state: int | None = None,
    ) -> Array:
        """(n, horizon, ...): the observations, and the expected path from them (sec. 4.1).

        `observations` is one for each sequence, or its first few, (n, steps, ...): one frame does
        not show how fast things move. `actions` is one for every step, or (n, horizon − 1) or
        longer, from the first step on. After a lone observation they default to draws of the
        logging behaviour.
        """
        require_counts(horizon=horizon)
        network, draws = self._fitted(), self._draws(random_state)
        seen = network.observations.opening(self._observations(observations, steps=True))
        if len(seen) > horizon or (len(seen) > 1 and actions is None):
            raise ValueError(
                f"With {len(seen)} observations a sequence, give the actions from the first step "
                "on, and a horizon that counts those observations too."
            )
        n, given = len(seen[0]), None if actions is None else network.actions(actions)
        if given is not None and given.ndim == 1:
            given = given.expand(n, horizon, -1)
        if given is not None and (
            given.ndim != 3 or len(given) != n or given.shape[1] < horizon - 1
        ):
            raise ValueError(f"Give {horizon - 1} actions for each of {n} sequences.")
        plan = [] if given is None else list(given.unbind(1))
        return expected_path(network, seen, plan, horizon, draws)

    def rollout(
        self,
        data: Trajectories,
        agent: AgentLike = None,
        horizon: int = 5,
        random_state: int | None = None,
    ) -> Rollouts:
        """Imagine `horizon` steps from the first state of each sequence.

        `agent` is anything with `predict(observations, state)`, a function of a batch of
        observations that gives actions or probabilities, or one action; None is the logger.
        One `random_state` gives every agent the same confounders and the same noise.
        """
        require_counts(horizon=horizon)
        network, draws = self._fitted(data), self._draws(random_state)
        state = torch.as_tensor(self.row_states(data)[data.first], device=draws.device)
        u = network.draw_given_first(state, draws)
        policy = agent.latent_policy(self) if isinstance(agent, LatentAgent) else None
        player, running = Player(agent, network, draws, tables=False), state.new_ones(len(data))
        record = []
        for _ in range(horizon):
            action = network.behave(state, u, draws)
            if agent is not None:
                action = player.act(state, u)[0] if policy is None else policy(state)
            mean = network.do_reward(state, action, u if network.belief_size else None)
            reward, survival, following = network.advance(state, action, u, draws)
            record.append((state, action, reward * running, mean * running, running > 0))
            running = running * survival.float()
            state = torch.where(running[:, None] > 0, following, state)
        states, actions, *rest = (torch.stack(part, 1) for part in zip(*record, strict=True))
        return Rollouts(
            states.cpu().numpy(),
            u.cpu().numpy(),
            network.actions.restore(actions),
            *(part.cpu().numpy() for part in rest),
        )

    def as_env(self, horizon: int = 200, expected: bool = False) -> LatentEnv:
        """A Gymnasium environment over z that pays draws of the do-reward, or its mean. It
        terminates if the model has learned endings."""
        require_counts(horizon=horizon)
        return LatentEnv(self._fitted(), horizon, expected)

    def _summarise(self, posterior: Array) -> Array:
        return posterior

    def _fitted(self, data: Trajectories | None = None) -> Dynamics:
        check_is_fitted(self)
        if data is not None:
            self.network_.layout.check(data)
            self.network_.observations.warn_of_units(data.rows.observations)
        return self.network_

    def _draws(self, random_state: int | None) -> Draws:
        return Draws(random_state, self._fitted().starts.device)

    def _observations(self, observations: ArrayLike, steps: bool = False) -> Array:
        coder, table = self._fitted().observations, self.network_.layout.table
        if isinstance(observations, pd.Series) and table and table[0].name in observations:
            observations = pd.DataFrame([observations])  # one row of a table
        if isinstance(observations, pd.DataFrame) and table:
            observations = context.encode(table, observations)
        return coder.check(observations, steps)

    def _features(self, observations: ArrayLike) -> Tensor:
        return self._fitted().observations(self._observations(observations))

    def _broadcast(self, action: ArrayLike, data: Trajectories) -> Array:
        """An action for each row."""
        given, flat = np.asarray(action), data.rows.actions.shape
        shape = (len(data), data.width, *flat[1:])
        if given.shape == shape:
            return given[data.owner, data.position]
        if given.shape not in (shape[2:], ()):
            raise ValueError(
                f"Give one action, or one a step in the shape {shape}; got shape {given.shape}."
            )
        return np.broadcast_to(given, flat).copy()

    def _map(self, data: Trajectories, function: Callable[[CodedLog, slice], Tensor]) -> Array:
        """`function` of each block of sequences and of its rows, joined."""
        network, parts = self._fitted(data), []
        for block in blocks(data.lengths):
            steps, first = network.code(data[block]), data.first[block.start]
            parts.append(function(steps, slice(first, first + len(steps.rewards))).cpu())
        return torch.cat(parts).numpy()
