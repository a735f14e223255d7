"""Asks whatever a user passes as a policy for its actions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from drl.draws import Draws
from drl.envs import Agent
from drl.models.dynamics import Dynamics
from drl.trajectories import Array

AgentLike = Agent | Callable[[Any], ArrayLike] | ArrayLike | Mapping[Any, float] | None


def takes_memory(agent: Any) -> bool:
    """Whether `agent` has a method `predict(observations, state)`."""
    return hasattr(agent, "predict") and len(inspect.signature(agent.predict).parameters) > 1


class PolicyRunner:
    """Runs a user's policy through one batch of episodes, a step at a time.

    Args:
        agent: One action; the probabilities of the actions; a function of the observations; a
            fitted learner with `predict(table)`; or an agent with `predict(observations, state)`.
        network: The model whose states the policy is run on.
        draws: Seeds the draws from the policy's probabilities.
        as_table: A function is given the user's columns as a table, and not an array.

    Attributes:
        memory: The `state` that an agent returned last.
    """

    def __init__(self, agent: Any, network: Dynamics, draws: Draws, *, as_table: bool) -> None:
        self.agent = agent
        self.network = network
        self.as_table = as_table
        self.memory = None
        # A stream of its own keeps the model's noise the same for every agent.
        self.draws = Draws(draws.seed(), draws.device)

    def act(self, state: Tensor, confounder: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's encoded actions in n states, and the (n,) probability that it gave each."""
        coder = self.network.actions
        observations = self.network.observations.restore(self.network.decode(state, confounder))
        answer = self.ask(observations)
        if answer.shape[1:] == coder.shape:
            return coder(answer), state.new_ones(len(state))
        probabilities = state.new_tensor(answer)
        cells = self.draws.categorical(probabilities.log())
        return coder.centres[cells], probabilities.gather(1, cells[:, None])[:, 0]

    def ask(self, observations: Array) -> Array:
        """The policy's checked answer for n observations: (n, *action shape) actions, or
        (n, labels) probabilities in the labels' sorted order."""
        layout, n = self.network.layout, len(observations)
        shape, levels = tuple(layout.action_shape), layout.levels or []
        answer = self._call(observations)
        if levels:
            answer = self._in_order_of(levels, answer, n)
        values = np.asarray(answer)
        if values.dtype == object:
            values = np.array(values.tolist())
        if values.dtype == object:
            raise ValueError(
                f"The policy gave {str(answer)[:60]}, which is neither actions nor probabilities. "
                "Pass an agent, one action, or a function that answers for every row."
            )

        if values.shape == shape:  # one action for all
            return np.broadcast_to(values, (n, *shape)).copy()
        if values.size == n * np.prod(shape):
            return values.reshape((n, *shape))
        if not levels or values.shape not in ((n, len(levels)), (len(levels),)):
            either = f", or probabilities of shape {(n, len(levels))}" if levels else ""
            raise ValueError(
                f"The agent must give actions of shape {(n, *shape)}{either}, not {values.shape}."
            )
        nonnegative = values.dtype.kind in "biuf" and (values >= 0).all()
        if not nonnegative or not np.allclose(values.sum(-1), 1, atol=1e-3):
            raise ValueError(f"The probabilities of {levels} must be at least 0, and sum to 1.")
        return np.broadcast_to(values, (n, len(levels))).astype(float)

    def _in_order_of(self, levels: list[Any], answer: Any, n: int) -> Any:
        """Probabilities that come with their labels, as a table of n rows with a column for each
        of `levels`. Any other answer stays as it is."""
        # A short series is a mix of actions, as `value_counts` gives; a long one holds actions.
        is_mix = isinstance(self.agent, pd.Series) and len(self.agent) <= len(levels)
        if isinstance(answer, Mapping) or is_mix:
            answer = pd.DataFrame(dict(answer), index=range(n))
        elif not (isinstance(answer, pd.DataFrame) and answer.shape[1] > 1):
            return answer
        if unknown := [label for label in answer.columns if label not in levels]:
            raise ValueError(f"The action {unknown[0]!r} is not among the logged ones, {levels}.")
        return answer.reindex(columns=levels, fill_value=0)

    def _call(self, observations: Array) -> Any:
        """The policy's own answer, unchecked."""
        agent, layout = self.agent, self.network.layout
        if takes_memory(agent):
            answer, self.memory = agent.predict(observations, self.memory)
            return answer
        if hasattr(agent, "predict"):
            return agent.predict(layout.as_table(observations))
        if not callable(agent):
            return agent
        try:
            return agent(layout.as_table(observations) if self.as_table else observations)
        except (LookupError, AttributeError, ValueError, pd.errors.InvalidIndexError) as error:
            given = f"a NumPy array of shape {observations.shape}"
            if self.as_table and layout.table:
                given = f"a table with the columns {[column.name for column in layout.table]}"
            elif layout.columns:
                given += f", with the columns {layout.columns}"
            error.add_note(f"An agent is given {given}, and answers for all rows at once.")
            raise
