"""What a model must know of its log, to rebuild its networks and to read another log."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from drl import context
from drl.trajectories import Array, Trajectories

_MOST_DISCRETE_ACTIONS = 100  # beyond that, labels are too rare to compare
_FEWEST_CELLS, _MOST_CELLS = 8, 40  # finer cells blur less, and each holds fewer steps


@dataclass(frozen=True)
class Layout:
    """The shapes, names and labels of a log.

    Attributes:
        observation_shape: The shape of one observation: one axis for a vector, more for an image.
        columns: The name of each coordinate of a vector, if the log names them.
        action_shape: The shape of one action; empty for a label or a single amount.
        levels: The discrete actions, sorted; None if the actions are continuous.
        n_cells: The number of discrete actions, or of the cells that continuous ones are cut into.
        table: The user's own columns, if the log names them. A category spans several coordinates.
        gaps: The coordinates of each column that has gaps in the log.
        typical: For each coordinate of a vector, what fills a gap that no value came before.
        horizon: The log's `Trajectories.horizon`. Files of the versions 1 and 3 have None.
    """

    observation_shape: list[int]
    columns: list[str] | None
    action_shape: list[int]
    levels: list[Any] | None
    n_cells: int
    table: list[context.ContextColumn] | None = field(compare=False)
    gaps: list[list[int]]
    typical: list[float] = field(compare=False)
    horizon: int | None = field(default=None, compare=False)

    @classmethod
    def of(cls, data: Trajectories) -> Layout:
        """Measure a log. Continuous actions get about √rows / 12 cells."""
        _require_trajectories(data)
        observations, actions = data.rows.observations, data.rows.actions
        distinct = np.unique(actions, axis=0 if actions.ndim > 1 else None)
        if len(distinct) < 2:
            raise ValueError("Every logged action is the same, so the log says nothing of others.")
        if data.discrete and len(distinct) > _MOST_DISCRETE_ACTIONS:
            raise ValueError(
                f"There are {len(distinct)} different discrete actions, and at most "
                f"{_MOST_DISCRETE_ACTIONS} can be told apart. Pass amounts as floats, or merge "
                "rare labels."
            )
        n_cells = len(distinct)
        if not data.discrete:
            n_cells = min(n_cells, _MOST_CELLS, max(_FEWEST_CELLS, round(len(actions) ** 0.5 / 12)))
        spans = _spans(data.context, observations.shape[1]) if observations.ndim == 2 else []
        return cls(
            observation_shape=list(observations.shape[1:]),
            columns=data.columns,
            action_shape=list(actions.shape[1:]),
            levels=distinct.tolist() if data.discrete else None,
            n_cells=n_cells,
            table=data.context,
            gaps=[span for span in spans if np.isnan(observations[:, span]).any()],
            typical=[value for span in spans for value in _typical(observations, span)],
            horizon=data.horizon,
        )

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> Layout:
        """The layout of which `fields` is `dataclasses.asdict`."""
        table = [context.ContextColumn(**column) for column in fields["table"] or ()]
        return replace(cls(**fields), table=table or None)

    @property
    def images(self) -> bool:
        """Whether the observations are images."""
        return len(self.observation_shape) > 1

    @property
    def spans(self) -> list[list[int]]:
        """For each of the user's columns, its coordinates in an observation."""
        return _spans(self.table, math.prod(self.observation_shape))

    def check(self, data: Trajectories) -> None:
        """Refuse a log whose observations or actions have other shapes."""
        _require_trajectories(data)
        observation_shape = list(self.observations(data[:1]).shape[1:])
        action_shape = list(data.rows.actions.shape[1:])
        if (observation_shape, action_shape) != (self.observation_shape, self.action_shape):
            raise ValueError(
                f"The model was fitted on observations of shape {self.observation_shape} and "
                f"actions of shape {self.action_shape}, but these have {observation_shape} and "
                f"{action_shape}."
            )

    def observations(self, data: Trajectories) -> Array:
        """(rows, *observation_shape): a log's observations, in this layout's coordinates.

        Its table may lack some levels of a category, as a subgroup does, but may bring no new one.
        """
        values = data.rows.observations
        fitted, given = self.columns or [], data.columns or []
        if not self.table or not data.context or fitted == given:
            return values
        present = {column.name for column in data.context}
        unmatched = [name for name in given if name not in fitted]
        unmatched += [column.name for column in self.table if column.name not in present]
        if unmatched:
            raise ValueError(
                f"The model was fitted on the columns {fitted}, but these are {given}: only one "
                f"has {unmatched[0]!r}. Give both tables the same context, and no new levels."
            )
        return context.encode(self.table, context.decode(data.context, values))

    def as_table(self, observations: Array) -> pd.DataFrame | Array:
        """(n, coordinates) observations as a table of the user's columns, if they have names."""
        return context.decode(self.table, observations) if self.table else observations


def _spans(table: list[context.ContextColumn] | None, width: int) -> list[list[int]]:
    """Each column's coordinates. Without a table, each of `width` coordinates is a column."""
    return context.spans(table) if table else [[j] for j in range(width)]


def _typical(observations: Array, span: list[int]) -> list[float]:
    """A typical logged value of the column at the coordinates `span`: a number's median, or the
    indicators of a category's commonest level."""
    values = observations[:, span]
    values = values[~np.isnan(values).any(1)]
    if not len(values):
        raise ValueError(f"Coordinate {span[0]} of the observations is all gaps. Leave it out.")
    if len(span) == 1:
        return [float(np.quantile(values, 0.5, method="nearest"))]
    commonest = values.mean(0).argmax()
    return values[values[:, commonest].argmax()].tolist()


def _require_trajectories(data: object) -> None:
    """Refuse a log that is not `Trajectories`."""
    if not isinstance(data, Trajectories):
        raise TypeError(
            f"Expected Trajectories, not {type(data).__name__}. Build them from arrays or with "
            "Trajectories.from_frame; a simulated log keeps its own in .data. To fit a long table, "
            "pass y, action, episode and step too; the model then keeps the log in .data_."
        )
