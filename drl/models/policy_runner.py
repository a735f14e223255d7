"""Whatever a user passes as a policy, as a source of coded actions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from drl.envs import Agent
from drl.models.dynamics import Dynamics
from drl.networks import Draws
from drl.trajectories import Array

AgentLike = Agent | Callable[[Any], ArrayLike] | ArrayLike | Mapping[Any, float] | None


def remembers(agent: Any) -> bool:
    """Whether it has `predict(observations, state)`."""
    return hasattr(agent, "predict") and len(inspect.signature(agent.predict).parameters) > 1


class Player:
    """Plays one batch of episodes, and holds the agent's memory.

    With `tables`, a function gets the user's columns as a table, and otherwise an array. A fitted
    learner, whose `predict` takes no memory, always gets a table.
    """

    def __init__(self, agent: Any, network: Dynamics, draws: Draws, tables: bool) -> None:
        self.agent, self.network, self.tables, self.memory = agent, network, tables, None
        # A stream of its own keeps the world's noise the same for every agent.
        self.draws = Draws(draws.seed(), draws.device)

    def act(self, state: Tensor, confounder: Tensor) -> tuple[Tensor, Tensor]:
        """The coded actions in these states, and the chance that the agent gave each."""
        coder = self.network.actions
        answer = self.ask(self.network.observations.restore(self.network.decode(state, confounder)))
        if answer.shape[1:] == coder.shape:
            return coder(answer), state.new_ones(len(state))
        chances = state.new_tensor(answer)
        cells = self.draws.categorical(chances.log())
        return coder.centres[cells], chances.gather(1, cells[:, None])[:, 0]

    def ask(self, seen: Array) -> Array:
        """An action for each observation, or a row of probabilities in the labels' sorted order."""
        layout, answer = self.network.layout, self._call(seen)
        shape, levels, n = tuple(layout.action_shape), layout.levels or [], len(seen)
        labelled = isinstance(answer, pd.DataFrame) and answer.shape[1] > 1
        if levels and (isinstance(answer, Mapping) or self._is_mix(levels)):
            answer, labelled = pd.DataFrame(dict(answer), index=range(n)), True
        if levels and labelled:
            if unknown := [label for label in answer.columns if label not in levels]:
                raise ValueError(
                    f"The action {unknown[0]!r} is not among the logged ones, {levels}."
                )
            answer = answer.reindex(columns=levels, fill_value=0)
        chosen = np.asarray(answer)
        chosen = np.array(chosen.tolist()) if chosen.dtype == object else chosen
        if chosen.dtype == object:
            raise ValueError(
                f"The policy gave {str(answer)[:60]}, which is neither actions nor probabilities. "
                "Pass an agent, one action, or a function that answers for every row."
            )
        if chosen.shape == shape:
            return np.broadcast_to(chosen, (n, *shape)).copy()
        if chosen.size == n * np.prod(shape):
            return chosen.reshape(n, *shape)
        if not levels or chosen.shape not in ((n, len(levels)), (len(levels),)):
            either = f", or probabilities of shape {(n, len(levels))}" if levels else ""
            raise ValueError(
                f"The agent must give actions of shape {(n, *shape)}{either}, not {chosen.shape}."
            )
        numbers = chosen.dtype.kind in "biuf" and (chosen >= 0).all()
        if not numbers or not np.allclose(chosen.sum(-1), 1, atol=1e-3):
            raise ValueError(f"The probabilities of {levels} must be at least 0, and sum to 1.")
        return np.broadcast_to(chosen, (n, len(levels))).astype(float)

    def _is_mix(self, levels: list[Any]) -> bool:
        """Whether the policy is a series of chances by label, as `value_counts` gives."""
        return isinstance(self.agent, pd.Series) and len(self.agent) <= len(levels)

    def _call(self, seen: Array) -> Any:
        agent, layout = self.agent, self.network.layout
        if remembers(agent):
            answer, self.memory = agent.predict(seen, self.memory)
            return answer
        if hasattr(agent, "predict"):
            return agent.predict(layout.as_table(seen))
        if not callable(agent):
            return agent
        try:
            return agent(layout.as_table(seen) if self.tables else seen)
        except (LookupError, AttributeError, ValueError, pd.errors.InvalidIndexError) as error:
            given = f"a NumPy array of shape {seen.shape}"
            if self.tables and layout.table:
                given = f"a table with the columns {[column.name for column in layout.table]}"
            elif layout.columns:
                given += f", with the columns {layout.columns}"
            error.add_note(f"An agent is given {given}, and answers for all rows at once.")
            raise
