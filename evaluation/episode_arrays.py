"""Episodes as Minari and d3rlpy hold them, as the long table that the sequential estimators take.

Neither library is needed: anything with the same attributes, or a dict with those keys, will do.
The table has a column for each part of the observation and of the action, and `episode`, `step`,
`reward` and `terminal`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd


def from_minari(episodes: Iterable[Any]) -> pd.DataFrame:
    """A Minari dataset, or its episodes: `observations`, `actions`, `rewards`, `terminations`.

    An episode holds one more observation than actions. The last has no action, and gets no row.

    Examples:
        >>> steps = {"actions": [0, 1], "rewards": [0.0, 1.0], "terminations": [False, True]}
        >>> from_minari([steps | {"observations": [5.0, 6.0, 7.0]}])
           observation  action  reward  terminal  episode  step
        0          5.0       0     0.0     False        0     0
        1          6.0       1     1.0      True        0     1
    """
    parts = []
    for number, episode in enumerate(episodes):
        observations = _columns("observation", _field(episode, "observations"))
        steps = _steps(
            f"Episode {number}",
            observations={name: values[:-1] for name, values in observations.items()},
            actions=_field(episode, "actions"),
            rewards=_field(episode, "rewards"),
            terminal=_field(episode, "terminations"),
        )
        parts.append(steps)
    return _numbered(parts)


def from_d3rlpy(episodes: Any) -> pd.DataFrame:
    """A d3rlpy dataset, or its episodes: `observations`, `actions`, `rewards`, `terminated`.

    Or a dict of the flat arrays that its `MDPDataset` takes: `observations`, `actions`, `rewards`,
    `terminals` and, where episodes are cut off, `timeouts`.
    """
    if isinstance(episodes, Mapping):
        return _from_flat(episodes)
    parts = []
    for number, episode in enumerate(getattr(episodes, "episodes", episodes)):
        rewards = _field(episode, "rewards")
        is_last = np.arange(len(rewards)) == len(rewards) - 1
        steps = _steps(
            f"Episode {number}",
            terminal=is_last & _field(episode, "terminated"),
            observations=_d3rlpy_observations(episode),
            actions=_field(episode, "actions"),
            rewards=rewards,
        )
        parts.append(steps)
    return _numbered(parts)


def _d3rlpy_observations(episode: Any) -> dict[str, np.ndarray]:
    return _columns("observation", _field(episode, "observations"), parts_in_list=True)


def _from_flat(arrays: Mapping[str, Any]) -> pd.DataFrame:
    """The table for flat arrays, in which an episode runs up to a terminal or a timeout."""
    table = _steps(
        "The dataset",
        observations=_d3rlpy_observations(arrays),
        actions=_field(arrays, "actions"),
        rewards=_field(arrays, "rewards"),
        terminal=_field(arrays, "terminals"),
    )
    last = table["terminal"].to_numpy()
    timeouts = arrays.get("timeouts")
    if timeouts is not None:
        if np.size(timeouts) != len(last):
            raise ValueError(f"timeouts has {np.size(timeouts)} rows, but rewards {len(last)}.")
        last = last | np.ravel(timeouts).astype(bool)
    table["episode"] = np.cumsum(last) - last
    return table.assign(step=table.groupby("episode").cumcount())


def _field(episode: Any, name: str) -> Any:
    """An episode's attribute or, for a dict, its entry."""
    value = episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)
    if value is None:
        raise ValueError(f"A {type(episode).__name__} without {name!r} does not hold episodes.")
    return value


def _columns(name: str, values: Any, parts_in_list: bool = False) -> dict[str, np.ndarray]:
    """Flat columns. A dict or a tuple holds parts; so does a list of 2-d arrays, in d3rlpy."""
    listed = parts_in_list and isinstance(values, list) and np.ndim(values[0]) > 1
    if listed or isinstance(values, Mapping | tuple):
        parts = values.items() if isinstance(values, Mapping) else enumerate(values)
        return {k: v for key, part in parts for k, v in _columns(f"{name}_{key}", part).items()}
    flat = np.reshape(values, (len(values), -1)).T
    return {name: flat[0]} if len(flat) == 1 else {f"{name}_{j}": c for j, c in enumerate(flat)}


def _steps(
    title: str, *, observations: dict[str, np.ndarray], actions: Any, rewards: Any, terminal: Any
) -> pd.DataFrame:
    """A row for each step. `title` is what an error calls these steps."""
    columns = observations | _columns("action", actions)
    columns |= {"reward": np.ravel(rewards), "terminal": np.ravel(terminal).astype(bool)}
    for name, values in columns.items():
        if len(values) != len(rewards):
            raise ValueError(
                f"{title} has {len(rewards)} rewards, but {name} for {len(values)} steps. Minari "
                "holds one more observation than rewards, and d3rlpy as many."
            )
    return pd.DataFrame(columns)


def _numbered(parts: list[pd.DataFrame]) -> pd.DataFrame:
    """The episodes' tables as one, with the columns `episode` and `step` counted from 0."""
    if not parts:
        raise ValueError("There are no episodes to convert.")
    table = pd.concat(parts, keys=range(len(parts)), names=["episode", "step"]).reset_index()
    return table[[*table.columns[2:], "episode", "step"]]
