"""The interface that both models share, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from drl.envs import Agent
from drl.frames import context_like
from drl.models.coding import Layout
from drl.models.dynamics import Batch, Dynamics, row_blocks
from drl.models.latent_env import LatentEnv
from drl.networks import Draws
from drl.storage import Stored
from drl.training import require_choice, require_counts
from drl.trajectories import Array, Trajectories

AgentLike = Agent | Callable[[Array], ArrayLike] | ArrayLike | None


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
        return _blank(self._map(data, lambda batch, _: self.network_.infer(batch)), data)

    def confounder_posterior(self, data: Trajectories) -> Array:
        """(n, n_strata) probabilities; for `PaperModel`, (n, confounder_dim) means of u."""
        return self._summarise(self._map(data, lambda batch, _: self.network_.posterior(batch)))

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
        over each sequence's own posterior: the reward for that individual.
        """
        require_choice("confounder", confounder, "prior", "posterior")
        if confounder == "posterior" and not intervene:
            raise ValueError(
                'confounder="posterior" is a kind of intervention: set intervene=True.'
            )
        network, actions = self._fitted(data), self._broadcast(action, data)

        def reward(batch: Batch, rows: slice) -> Tensor:
            states, coded = network.infer(batch), network.actions(actions[rows])
            if not intervene:
                return network.seen_reward(states, coded)
            belief = network.posterior(batch)[:, None] if confounder == "posterior" else None
            return network.do_reward(states, coded, belief)

        return _blank(self._map(data, reward), data)

    def reconstruct(self, data: Trajectories, random_state: int | None = None) -> Array:
        """The observations as the model sees them, without their noise."""
        network, draws = self._fitted(data), self._draws(random_state)

        def decode(batch: Batch, _: slice) -> Tensor:
            u = network.draw_confounder(len(batch.mask), draws, network.posterior(batch))
            features = network.decode(network.infer(batch), u[:, None])
            return torch.as_tensor(network.observations.restore(features))

        return _blank(self._map(data, decode), data)

    def predict_sequence(
        self,
        observations: ArrayLike,
        horizon: int = 5,
        actions: ArrayLike | None = None,
        random_state: int | None = None,
    ) -> Array:
        """(n, horizon, ...): each observation, and the expected path from it (sec. 4.1).

        `actions` is one for every step, or (n, horizon − 1) or longer. By default they are draws
        of the logging behaviour.
        """
        require_counts(horizon=horizon)
        network, draws = self._fitted(), self._draws(random_state)
        features = self._features(observations)
        given = None if actions is None else network.actions(actions)
        if given is not None and given.ndim == 1:
            given = given.expand(len(features), horizon, -1)
        if given is not None and (
            given.ndim != 3 or len(given) != len(features) or given.shape[1] < horizon - 1
        ):
            raise ValueError(f"Give {horizon - 1} actions for each of {len(features)} sequences.")
        u = network.draw_confounder(len(features), draws, network.glance(features))
        path = [network.track(features, None)]
        for step in range(horizon - 1):
            action = network.behave(path[-1], u, draws) if given is None else given[:, step]
            path.append(network.imagine(path[-1], action, None))
        return network.observations.restore(network.decode(torch.stack(path, 1), u[:, None]))

    def rollout(
        self,
        data: Trajectories,
        agent: AgentLike = None,
        horizon: int = 5,
        random_state: int | None = None,
    ) -> Rollouts:
        """Imagine `horizon` steps from the first state of each sequence.

        `agent` is anything with `predict(observations, state)`, a function of a batch of
        observations, or one action; None is the logging behaviour.
        One `random_state` gives every agent the same confounders and the same noise.
        """
        require_counts(horizon=horizon)
        network, draws = self._fitted(data), self._draws(random_state)
        state = torch.as_tensor(self.states(data)[:, 0], device=draws.device)
        u, memory, record = network.draw_confounder(len(data), draws), None, []
        policy = agent.latent_policy(self) if isinstance(agent, LatentAgent) else None
        for _ in range(horizon):
            action = network.behave(state, u, draws)
            if policy is not None:
                action = policy(state)
            elif agent is not None:
                seen = network.observations.restore(network.decode(state, u))
                chosen, memory = _ask(agent, seen, memory, network.layout)
                action = network.actions(chosen)
            reward = network.draw_reward(state, action, u, draws)
            record.append((state, action, reward, network.do_reward(state, action)))
            state = network.imagine(state, action, draws)
        states, actions, drawn, expected = (torch.stack(p, 1) for p in zip(*record, strict=True))
        return Rollouts(
            states.cpu().numpy(),
            u.cpu().numpy(),
            network.actions.restore(actions),
            drawn.cpu().numpy(),
            expected.cpu().numpy(),
        )

    def as_env(self, horizon: int = 200, expected: bool = False) -> LatentEnv:
        """A Gymnasium environment over z that pays draws of the do-reward, or its mean."""
        require_counts(horizon=horizon)
        return LatentEnv(self._fitted(), horizon, expected)

    def _summarise(self, posterior: Array) -> Array:
        return posterior

    def _fitted(self, data: Trajectories | None = None) -> Dynamics:
        check_is_fitted(self)
        if data is not None:
            self.network_.layout.check(data)
        return self.network_

    def _draws(self, random_state: int | None) -> Draws:
        return Draws(random_state, self._fitted().starts.device)

    def _features(self, observations: ArrayLike) -> Tensor:
        coder, columns = self._fitted().observations, self.network_.layout.columns
        if isinstance(observations, pd.DataFrame) and columns:
            observations = context_like(observations, columns)
        return coder(coder.check(observations))

    def _broadcast(self, action: ArrayLike, data: Trajectories) -> Array:
        given, shape = np.asarray(action), data.actions.shape
        if given.shape not in (shape, shape[2:], ()):
            raise ValueError(
                f"Give one action, or one a step in the shape {shape}; got shape {given.shape}."
            )
        actions = np.broadcast_to(given, shape).copy()
        actions[~data.mask] = actions[0, 0]
        return actions

    def _map(self, data: Trajectories, function: Callable[[Batch, slice], Tensor]) -> Array:
        network = self._fitted(data)
        blocks = row_blocks(*data.mask.shape)
        return torch.cat(
            [function(network.code(data, rows), rows).cpu() for rows in blocks]
        ).numpy()


def _ask(agent: Any, seen: Array, memory: Any, layout: Layout) -> tuple[Array, Any]:
    """An agent's actions for a batch of observations, and its memory."""
    shape = tuple(layout.action_shape)
    if hasattr(agent, "predict"):
        chosen, memory = agent.predict(seen, memory)
    else:
        try:
            chosen = agent(seen) if callable(agent) else agent
        except (IndexError, AttributeError) as error:
            named = f", with the columns {layout.columns}" if layout.columns else ""
            error.add_note(f"An agent is given a NumPy array of shape {seen.shape}{named}.")
            raise
    chosen, wanted = np.asarray(chosen), (len(seen), *shape)
    if chosen.shape == shape:
        return np.broadcast_to(chosen, wanted).copy(), memory
    if chosen.size != np.prod(wanted):
        raise ValueError(f"The agent must give actions of shape {wanted}, not {chosen.shape}.")
    return chosen.reshape(wanted), memory


def _blank(values: Array, data: Trajectories) -> Array:
    values[~data.mask] = np.nan
    return values
