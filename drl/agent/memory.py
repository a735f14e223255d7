"""What an agent remembers of each episode that it plays, from one step to the next."""

from __future__ import annotations

import warnings
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from drl.models.dynamics import Dynamics
from drl.trajectories import Array

Memory: TypeAlias = Array | pd.DataFrame | None
"""A row for each episode, by position or else in a table by its label. A row holds the last step's
`AgentState`, and then its encoded action."""


class AgentState(NamedTuple):
    """Where each of n episodes stands.

    Attributes:
        state: (n, state size) the model's filtered state.
        belief: (n, belief size) the probability of each stratum.
        features: (n, ·) the encoded observation, which fills the next one's gaps. An image has no
            gaps, and so no columns here.
    """

    state: Tensor
    belief: Tensor
    features: Tensor

    def as_memory(self, action: Tensor, episode: ArrayLike | None) -> Array | pd.DataFrame:
        """The memory for the user to pass back, once the encoded `action` is chosen."""
        rows = torch.cat([self.state, self.belief, self.features, action], 1).cpu().numpy()
        return rows if episode is None else pd.DataFrame(rows, pd.Index(np.asarray(episode)))


def observe(
    world: Dynamics,
    observations: Array,
    *,
    memory: Memory,
    episode: ArrayLike | None = None,
    taken: ArrayLike | None = None,
) -> AgentState:
    """Update each episode's `memory` with its next observation. One with no memory starts afresh.

    `episode` labels the observations. `taken` holds the last actions, if they were not those in
    the memory.
    """
    coder, n = world.observations, len(observations)
    features = coder(observations)
    _warn_of_range(world, observations)
    n_kept = 0 if coder.images else coder.size
    first_state = world.filter_step(features, previous=None)
    if_new = AgentState(first_state, world.first_belief(first_state), features[:, :n_kept])

    sizes = [first_state.shape[1], world.belief_size, n_kept, world.actions.size]
    rows = first_state.new_tensor(_aligned(memory, episode, shape=(n, sum(sizes))))
    continues = ~rows[:, 0].isnan()
    if not continues.any():
        return if_new
    last_state, last_belief, last_features, last_action = rows.nan_to_num().split(sizes, 1)
    if taken is not None:
        given = np.asarray(taken, object)
        if given.shape != (n, *world.actions.shape):
            raise ValueError(f"taken must hold one action for each of the {n} episodes.")
        # An episode that is new has taken none, so its entry is ignored.
        last_action[continues] = world.actions(given[continues.cpu().numpy()].tolist())
    if n_kept and np.isnan(observations).any():
        features = coder(observations, last_seen=coder.filled_values(last_features))

    state = world.filter_step(features, previous=(last_state, last_action))
    belief = world.update_belief(last_belief, last_state, last_action, state)
    if_continued = AgentState(state, belief, features[:, :n_kept])
    return AgentState._make(
        torch.where(continues[:, None], continued, new)
        for continued, new in zip(if_continued, if_new, strict=True)
    )


def _aligned(memory: Memory, episode: ArrayLike | None, *, shape: tuple[int, int]) -> Array:
    """The memory as an array of `shape` in the batch's order, with NaN for new episodes."""
    if episode is not None:
        labels = pd.Index(np.asarray(episode))
        if len(labels) != shape[0] or not labels.is_unique:
            raise ValueError(f"episode must hold {shape[0]} different labels, one an observation.")
        if isinstance(memory, pd.DataFrame):
            memory = memory.reindex(labels)
        elif memory is not None:
            raise ValueError("Pass episode= at every step, from the first on.")
    if memory is not None and np.shape(memory) != shape:
        raise ValueError(
            "state must be what the last call returned for this same batch, or None to start new "
            "episodes. As episodes end, pass state[running], or label them with episode=."
        )
    return np.full(shape, np.nan) if memory is None else np.array(memory)


def _warn_of_range(world: Dynamics, observations: Array) -> None:
    """Warn of the first column of (n, d) vectors that lies well outside its logged range."""
    if world.layout.images:
        return
    scaler = world.observations.scaler
    beyond = scaler.beyond(torch.tensor(observations, dtype=torch.float64, device=world.device))
    if not beyond.any():
        return
    j = int(beyond.any(0).nonzero()[0])
    name = repr(world.layout.columns[j]) if world.layout.columns else f"Coordinate {j}"
    warnings.warn(
        f"{name} lies well outside its logged range, {scaler.low[j]:.4g} to {scaler.high[j]:.4g}, "
        f"in {int(beyond[:, j].sum()):,} of {len(observations):,} rows, where the agent is "
        "guessing. Check its units.",
        stacklevel=5,
    )
