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

from cme.data.columns import ColumnLike
from cme.data.table import TableLike
from drl import context
from drl.arguments import require_choice, require_counts
from drl.draws import Draws
from drl.models.dynamics import Dynamics
from drl.models.forecast import expected_observations
from drl.models.inputs.steps import EncodedLog
from drl.models.latent_env import LatentEnv
from drl.models.policy_runner import AgentLike, PolicyRunner, takes_memory
from drl.storage import Stored
from drl.trajectories import Array, Trajectories


@dataclass(frozen=True)
class Rollouts:
    """Sequences imagined by a model."""

    states: Array
    """(n, horizon, size): the state before each action."""
    confounder: Array
    """(n, ·): each sequence's first u, drawn from the prior; one-hot for strata."""
    step_confounders: Array
    """(n, horizon, ·): u at each step."""
    actions: Array
    """(n, horizon[, d]): the actions, in the log's labels or units."""
    rewards: Array
    """(n, horizon): rewards drawn given the state, the action and u."""
    expected_rewards: Array
    """(n, horizon): the do-reward of each state and action."""
    running: Array
    """(n, horizon): whether the episode had not yet ended. After that, its rewards are 0."""


@runtime_checkable
class LatentAgent(Protocol):
    """An agent that may be able to act on a model's states without going through observations."""

    def latent_policy(self, model: SequenceModel) -> Callable[[Tensor], Tensor] | None:
        """A function from `model`'s states to encoded actions; None if the agent has none."""


class SequenceModel(Stored):
    """A fitted model of a confounded log of n sequences with up to T steps.

    z is a step's state, and u the sequence's hidden confounder. In results of shape (n, T, ...),
    the steps after a sequence's end are NaN.
    """

    network_: Dynamics

    @property
    def ends_(self) -> bool:
        """Whether the model has learned that episodes end."""
        return self._fitted().ends

    @property
    def columns_(self) -> list[str] | None:
        """The name of each coordinate of an observation, if the log named them."""
        return self._fitted().layout.columns

    @property
    def action_labels_(self) -> list[Any] | None:
        """The discrete actions, sorted; None if the actions are continuous."""
        return self._fitted().layout.levels

    @property
    def n_action_cells_(self) -> int:
        """The number of discrete actions, or of the cells that continuous ones are cut into."""
        return self._fitted().layout.n_cells

    def check_log(self, data: Trajectories) -> None:
        """Raise `ValueError` unless the model is fitted, and to a log of the same columns."""
        self._fitted(data)

    def action_cells(self, actions: ArrayLike) -> Array:
        """The index of each action's cell: its label's position, or its cluster of amounts."""
        coder = self._fitted().actions
        return coder.cell(coder(actions)).cpu().numpy()

    def encode_actions(self, actions: ArrayLike) -> Array:
        """(..., size): actions as the networks take them, one-hot or standardised."""
        return self._fitted().actions(actions).cpu().numpy()

    def predict_states(self, first_states: Array, actions: ArrayLike) -> Array:
        """(n, T, size): the mean path from (n, size) `first_states` under (n, T, ...) `actions`."""
        network = self._fitted()
        encoded = network.actions(actions)
        path = [encoded.new_tensor(first_states)]
        for action in encoded.unbind(1)[:-1]:
            path.append(network.next_state(path[-1], action, draws=None))
        return torch.stack(path, 1).cpu().numpy()

    def policy_on_log(self, policy: AgentLike, data: Trajectories) -> Array | pd.DataFrame | None:
        """What `policy` would do on each logged row: its actions, or a table of its probabilities.

        It is None for an agent with a memory, which cannot be told the logged actions.
        """
        network = self._fitted(data)
        runner = PolicyRunner(policy, network, Draws(0), as_table=True)
        if takes_memory(policy):
            runner.ask(network.layout.observations(data.head(1)))
            if runner.memory is not None:
                return None
        answer = runner.ask(network.layout.observations(data))
        if answer.shape == data.rows.actions.shape:
            return answer
        probabilities = pd.DataFrame(answer, columns=network.layout.levels)
        return probabilities.loc[:, probabilities.any()]

    def states(self, data: Trajectories) -> Array:
        """(n, T, size): the mean of each step's state z."""
        return data.pad(self.row_states(data))

    def row_states(self, data: Trajectories) -> Array:
        """(rows, size): the mean of each step's state z, in the order of `data.rows`."""
        return self._by_block(data, lambda log, _: self.network_.infer_states(log))

    def confounder_posterior(self, data: Trajectories) -> Array:
        """What each whole sequence says of u: (n, n_strata) probabilities, or for a `PaperModel`
        with a Gaussian u its (n, confounder_dim) means. Of strata that switch, it gives the
        expected share of the sequence's steps in each."""
        posterior = self._by_block(data, lambda log, _: self.network_.posterior(log))
        return self._summarise(posterior)

    def predict_confounder(self, observations: ArrayLike) -> Array:
        """What one observation of each sequence says of u (sec. 4.1), in the form that
        `confounder_posterior` gives."""
        network = self._fitted()
        features = network.observations(self._checked_observations(observations))
        return self._summarise(network.first_posterior(features).cpu().numpy())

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
        require_choice("confounder", confounder, ["prior", "posterior"])
        if confounder == "posterior" and not intervene:
            raise ValueError(
                'confounder="posterior" is a kind of intervention: set intervene=True.'
            )
        network = self._fitted(data)
        actions = self._action_by_row(action, data)
        mean_reward = network.do_reward if intervene else network.observational_reward

        def rewards(log: EncodedLog, rows: slice) -> Tensor:
            belief = None
            if confounder == "posterior":
                belief = network.step_posterior(log)
            elif network.belief_size:
                belief = network.beliefs(log)
            return mean_reward(network.infer_states(log), network.actions(actions[rows]), belief)

        return data.pad(self._by_block(data, rewards))

    def reconstruct(self, data: Trajectories, random_state: int | None = None) -> Array:
        """(n, T, ...): the observations decoded from their states, and so without their noise."""
        network = self._fitted(data)
        draws = Draws(random_state, network.device)

        def decode(log: EncodedLog, _: slice) -> Tensor:
            confounder = network.draw_confounder(len(log.index), draws, network.posterior(log))
            features = network.decode(network.infer_states(log), confounder[log.index.owner])
            return torch.as_tensor(network.observations.restore(features))

        return data.pad(self._by_block(data, decode))

    def predict_sequence(
        self,
        observations: ArrayLike,
        horizon: int | None = None,
        actions: ArrayLike | None = None,
        random_state: int | None = None,
    ) -> Array:
        """(n, horizon, ...): the observations, and the expected path from them (sec. 4.1).

        `observations` is one for each sequence, or its first few, (n, steps, ...): one frame does
        not show how fast things move. `actions` is one for every step, or (n, horizon − 1) or
        longer, from the first step on. After a lone observation they default to draws of the
        logging behaviour. `horizon` is by default the fitted log's.
        """
        network = self._simulator()
        if horizon is None:
            horizon = network.layout.horizon or 5
        require_counts(horizon=horizon)
        checked = self._checked_observations(observations, allow_steps=True)
        observed = network.observations.by_step(checked)
        if len(observed) > horizon or (len(observed) > 1 and actions is None):
            raise ValueError(
                f"With {len(observed)} observations a sequence, give the actions from the first "
                "step on, and a horizon that counts those observations too."
            )
        planned = []
        if actions is not None:
            n, encoded = len(checked), network.actions(actions)
            if encoded.ndim == 1:
                encoded = encoded.expand(n, horizon, -1)
            if encoded.ndim != 3 or len(encoded) != n or encoded.shape[1] < horizon - 1:
                raise ValueError(f"Give {horizon - 1} actions for each of {n} sequences.")
            planned = list(encoded.unbind(1))
        draws = Draws(random_state, network.device)
        return expected_observations(
            network, observed=observed, actions=planned, horizon=horizon, draws=draws
        )

    def rollout(
        self,
        data: Trajectories,
        agent: AgentLike = None,
        horizon: int | None = None,
        random_state: int | None = None,
    ) -> Rollouts:
        """Imagine `horizon` steps, by default the log's, from the first state of each sequence.

        `agent` is anything with `predict(observations, state)`, a function of a batch of
        observations that gives actions or probabilities, or one action; None is the logger.
        One `random_state` gives every agent the same confounders and the same noise.
        """
        network = self._simulator(data)
        horizon = data.horizon if horizon is None else horizon
        require_counts(horizon=horizon)
        draws = Draws(random_state, network.device)
        state = torch.as_tensor(self.row_states(data)[data.first], device=network.device)
        confounder = network.draw_first_confounder(state, draws)
        latent_policy = agent.latent_policy(self) if isinstance(agent, LatentAgent) else None
        runner = PolicyRunner(agent, network, draws, as_table=False)
        running = state.new_ones(len(data))
        steps = []
        for _ in range(horizon):
            # Drawn for every agent, so that all get the same noise afterwards.
            action = network.draw_logged_action(state, confounder, draws)
            if latent_policy is not None:
                action = latent_policy(state)
            elif agent is not None:
                action, _ = runner.act(state, confounder)
            mean = network.do_reward(state, action, confounder if network.belief_size else None)
            reward, survival, next_state = network.draw_step(state, action, confounder, draws)
            steps.append((state, confounder, action, reward * running, mean * running, running > 0))
            running = running * survival.float()
            state = torch.where(running[:, None] > 0, next_state, state)
            confounder = network.next_confounder(confounder, action, draws)
        states, confounders, actions, rewards, means, was_running = (
            torch.stack(column, 1) for column in zip(*steps, strict=True)
        )
        return Rollouts(
            states=states.cpu().numpy(),
            confounder=confounders[:, 0].cpu().numpy(),
            step_confounders=confounders.cpu().numpy(),
            actions=network.actions.restore(actions),
            rewards=rewards.cpu().numpy(),
            expected_rewards=means.cpu().numpy(),
            running=was_running.cpu().numpy(),
        )

    def as_env(self, horizon: int | None = None, expected: bool = False) -> LatentEnv:
        """A Gymnasium environment over z that pays draws of the do-reward, or its mean. It
        terminates if the model has learned endings, and is truncated after `horizon` steps: by
        default, the fitted log's."""
        network = self._simulator()
        if horizon is None:
            horizon = network.layout.horizon or 200
        require_counts(horizon=horizon)
        return LatentEnv(network, horizon=horizon, expected=expected)

    def _read(
        self, data: Trajectories | TableLike, y: ColumnLike, **roles: ColumnLike
    ) -> Trajectories:
        """The log that `fit` was given. One that came as a table is kept in `data_`."""
        self.__dict__.pop("data_", None)
        if y is None and all(column is None for column in roles.values()):
            return data
        self.data_ = Trajectories.from_columns(data, y, **roles)
        return self.data_

    def _summarise(self, posterior: Array) -> Array:
        """What users are shown of the (n, ·) parameters of u's posterior."""
        return posterior

    def _fitted(self, data: Trajectories | None = None) -> Dynamics:
        """The fitted network, after a check that there is one and that it can read `data`."""
        check_is_fitted(self)
        if data is not None:
            self.network_.layout.check(data)
            self.network_.observations.warn_of_units(data.rows.observations)
        return self.network_

    def _simulator(self, data: Trajectories | None = None) -> Dynamics:
        """The `_fitted` network, after a check that it can imagine episodes."""
        network = self._fitted(data)
        if not network.holds_log:
            raise ValueError(
                "This model was stored without its logged rows, so it serves only its agent. "
                "Fit it again."
            )
        return network

    def _checked_observations(self, observations: ArrayLike, *, allow_steps: bool = False) -> Array:
        """A user's array, table or row of a table as an (n, *shape) array of observations."""
        network = self._fitted()
        table = network.layout.table
        if isinstance(observations, pd.Series) and table and table[0].name in observations:
            observations = pd.DataFrame([observations])
        if isinstance(observations, pd.DataFrame) and table:
            observations = context.encode(table, observations)
        return network.observations.check(observations, allow_steps=allow_steps)

    def _action_by_row(self, action: ArrayLike, data: Trajectories) -> Array:
        """(rows, ...): an action for each logged step, from one action or from (n, T, ...)."""
        given = np.asarray(action)
        action_shape = data.rows.actions.shape[1:]
        padded_shape = (len(data), data.width, *action_shape)
        if given.shape == padded_shape:
            return given[data.owner, data.position]
        if given.shape not in (action_shape, ()):
            raise ValueError(
                f"Give one action, or one a step in the shape {padded_shape}; got shape "
                f"{given.shape}."
            )
        return np.broadcast_to(given, data.rows.actions.shape).copy()

    def _by_block(
        self, data: Trajectories, function: Callable[[EncodedLog, slice], Tensor]
    ) -> Array:
        """The results of `function(log, rows)` on the blocks of `data`, joined."""
        blocks = self._fitted(data).encode_blocks(data)
        return torch.cat([function(log, rows).cpu() for log, rows in blocks]).numpy()
