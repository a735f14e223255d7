"""What a model must know of its log, to rebuild its networks and to read another."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from drl import context
from drl.trajectories import Array, Trajectories

_MOST_LEVELS = 100  # beyond that, labels are too rare to compare
_MOST_CELLS = 40  # finer cells blur less, and each holds fewer steps


@dataclass(frozen=True)
class Layout:
    """The shapes of a log. Files of version 1 hold only the first five fields."""

    observation_shape: list[int]
    columns: list[str] | None
    action_shape: list[int]
    levels: list[Any] | None
    """The discrete actions, sorted; None for continuous ones."""
    n_cells: int
    table: list[context.ContextColumn] | None = field(default=None, compare=False)
    """The user's own columns."""
    gaps: list[list[int]] = field(default_factory=list)
    """The coordinates of each column that has gaps. Each such column gets a flag."""
    typical: list[float] | None = field(default=None, compare=False)
    """What stands in for a gap that no value came before."""

    @classmethod
    def of(cls, data: Trajectories) -> Layout:
        """Measure a log."""
        _require_trajectories(data)
        seen, actions, _ = data.rows
        distinct = np.unique(actions, axis=0 if actions.ndim > 1 else None)
        if len(distinct) < 2:
            raise ValueError("Every logged action is the same, so the log says nothing of others.")
        if data.discrete and len(distinct) > _MOST_LEVELS:
            raise ValueError(
                f"There are {len(distinct)} different discrete actions, and at most "
                f"{_MOST_LEVELS} can be told apart. Pass amounts as floats, or merge rare labels."
            )
        cells = min(len(distinct), _MOST_CELLS, max(8, round(len(actions) ** 0.5 / 12)))
        spans = _spans(data.context, seen.shape[1]) if seen.ndim == 2 else []
        return cls(
            list(seen.shape[1:]),
            data.columns,
            list(actions.shape[1:]),
            distinct.tolist() if data.discrete else None,
            len(distinct) if data.discrete else cells,
            data.context,
            [span for span in spans if np.isnan(seen[:, span]).any()],
            [value for span in spans for value in _typical(seen[:, span], span[0])] or None,
        )

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> Layout:
        """From a file's header."""
        table = [context.ContextColumn(**column) for column in fields.get("table") or ()]
        return replace(cls(**fields), table=table or context.named(fields["columns"] or ()) or None)

    def check(self, data: Trajectories) -> None:
        """Refuse a log of another shape."""
        _require_trajectories(data)
        shapes = list(self.observations(data[:1]).shape[1:]), list(data.rows.actions.shape[1:])
        if shapes != (self.observation_shape, self.action_shape):
            raise ValueError(
                f"The model was fitted on observations of shape {self.observation_shape} and "
                f"actions of shape {self.action_shape}, but these have {shapes[0]} and {shapes[1]}."
            )

    def observations(self, data: Trajectories) -> Array:
        """A log's rows, in the fitted columns. A table may lack some levels of a category, as a
        subgroup does."""
        values, fitted, given = data.rows.observations, self.columns, data.columns
        if not self.table or not data.context or not fitted or not given or fitted == given:
            return values
        present = {column.name for column in data.context}
        odd = [name for name in given if name not in fitted]
        odd += [column.name for column in self.table if column.name not in present]
        if odd:
            raise ValueError(
                f"The model was fitted on the columns {fitted}, but these are {given}: only one "
                f"has {odd[0]!r}. Give both tables the same context, and no new levels."
            )
        return context.encode(self.table, context.decode(data.context, values))

    def as_table(self, observations: Array) -> pd.DataFrame | Array:
        """Observations in the user's columns, if they have names."""
        return context.decode(self.table, observations) if self.table else observations

    @property
    def spans(self) -> list[list[int]]:
        """The coordinates of each of the user's columns."""
        return _spans(self.table, math.prod(self.observation_shape))

    @property
    def images(self) -> bool:
        """Whether the observations are images."""
        return len(self.observation_shape) > 1


def _spans(table: list[context.ContextColumn] | None, width: int) -> list[list[int]]:
    return context.spans(table) if table else [[j] for j in range(width)]


def _typical(values: Array, coordinate: int) -> list[float]:
    """A logged value: a number's median, or a category's commonest level."""
    seen = values[~np.isnan(values).any(1)]
    if not len(seen):
        raise ValueError(f"Coordinate {coordinate} of the observations is all gaps. Leave it out.")
    if seen.shape[1] == 1:
        return [float(np.quantile(seen, 0.5, method="nearest"))]
    return seen[seen[:, seen.mean(0).argmax()].argmax()].tolist()


def _require_trajectories(data: object) -> None:
    if not isinstance(data, Trajectories):
        raise TypeError(
            f"Expected Trajectories, not {type(data).__name__}. Build them from arrays or with "
            "Trajectories.from_frame; a simulated log keeps its own in .data."
        )
