"""What an agent remembers of each episode that it plays."""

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
"""A row for each episode: by position, or in a table by its label."""


class Situation(NamedTuple):
    """Each (n, ·)."""

    state: Tensor
    belief: Tensor
    features: Tensor
    """A vector's, whose values fill the next observation's gaps."""

    def remembered(self, action: Tensor, episode: ArrayLike | None) -> Array | pd.DataFrame:
        """The memory to pass back, once `action` is chosen."""
        rows = torch.cat([*self, action], 1).cpu().numpy()
        return rows if episode is None else pd.DataFrame(rows, pd.Index(np.asarray(episode)))


def situation(
    world: Dynamics, seen: Array, memory: Memory, episode: ArrayLike | None, taken: ArrayLike | None
) -> Situation:
    """Where each episode stands, once `seen` is observed. `taken` overrules the last actions."""
    coder = world.observations
    features = coder(seen)
    _warn_of_range(world, seen, features)
    state, kept = world.track(features, None), 0 if coder.images else coder.size
    opening = Situation(state, world.first_belief(state), features[:, :kept])
    sizes = [state.shape[1], world.belief_size, kept, world.actions.size]
    rows = state.new_tensor(_aligned(memory, episode, (len(seen), sum(sizes))))
    known = ~rows[:, :1].isnan()
    if not known.any():
        return opening
    last, belief, last_features, action = rows.nan_to_num().split(sizes, 1)
    if taken is not None:
        given = np.asarray(taken, object)
        if given.shape != (len(seen), *world.actions.shape):
            raise ValueError(f"taken must hold one action for each of the {len(seen)} episodes.")
        # An episode that is new has taken none, so its entry is ignored.
        action[known[:, 0]] = world.actions(given[known[:, 0].cpu().numpy()].tolist())
    if kept and np.isnan(seen).any():
        features = coder(seen, coder.carried(last_features))
    state = world.track(features, (last, action))
    later = Situation(state, world.update(belief, last, action, state), features[:, :kept])
    return Situation(*(torch.where(known, *pair) for pair in zip(later, opening, strict=True)))


def _aligned(memory: Memory, episode: ArrayLike | None, shape: tuple[int, int]) -> Array:
    """The memory in the batch's order, with NaN for episodes that are new."""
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


def _warn_of_range(world: Dynamics, seen: Array, features: Tensor) -> None:
    if world.layout.images:
        return
    scaler = world.observations.scaler
    beyond = scaler.beyond(torch.tensor(seen, dtype=torch.float64, device=features.device))
    for j in beyond.any(0).nonzero()[:1, 0].tolist():
        name = repr(world.layout.columns[j]) if world.layout.columns else f"Coordinate {j}"
        warnings.warn(
            f"{name} lies well outside its logged range, {scaler.low[j]:.4g} to "
            f"{scaler.high[j]:.4g}, in {int(beyond[:, j].sum()):,} of {len(seen):,} rows, where "
            "the agent is guessing. Check its units.",
            stacklevel=5,
        )
