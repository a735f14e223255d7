"""Actions that are amounts, of one or more dimensions."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from cme.actions.base import VectorSpace
from cme.actions.targets import Draws
from cme.inputs import columns
from cme.policies import ActionDraws


class Continuous(VectorSpace):
    kind = "continuous"

    def __init__(self, doses: np.ndarray, names: list[Any] | None) -> None:
        self.centre, self.scale = doses.mean(axis=0), doses.std(axis=0)
        self.low, self.high, self.names = doses.min(axis=0), doses.max(axis=0), names

    @classmethod
    def fit(cls, action: Any) -> tuple[Continuous, np.ndarray]:
        doses, frame = columns.numbers(action, "action"), columns.to_pandas(action)
        if doses.ndim > 2:
            raise ValueError(f"Doses must have shape (n,) or (n, d), not {doses.shape}.")
        doses = doses.reshape(len(doses), -1)
        if not np.ptp(doses, axis=0).all():
            raise ValueError("The logged dose never varies, so the log cannot compare doses.")
        space = cls(doses, list(frame.columns) if isinstance(frame, pd.DataFrame) else None)
        return space, space.encode(doses[:, None])[:, 0]

    def _doses(self, actions: np.ndarray) -> np.ndarray:
        doses = columns.numbers(actions, "policy", "The log's actions are continuous doses.")
        doses = doses.reshape(*doses.shape[:2], -1)
        if doses.shape[2] != len(self.centre):
            raise ValueError(
                f"The policy gives {doses.shape[2]} numbers a row, but the log's actions are "
                f"continuous doses of {len(self.centre)}. Give doses, or a Sampler for a "
                "stochastic rule; if the actions are labels, set action_type to 'discrete'."
            )
        return doses

    def encode(self, actions: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        return (self._doses(actions) - self.centre) / self.scale

    def beyond(self, actions: np.ndarray) -> np.ndarray:
        doses = self._doses(actions)
        return np.any((doses < self.low) | (doses > self.high), axis=-1)

    def reference(self, action: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * np.sum(action**2, axis=1))

    def is_portable(self, policy: Any) -> bool:
        return super().is_portable(policy) or np.shape(policy) == self.centre.shape

    def from_values(self, values: Any, n_rows: int) -> Draws:
        if isinstance(values, pd.DataFrame) and set(values.columns) == set(self.names or ()):
            values = values[self.names]
        doses = columns.numbers(values, "policy", "The log's actions are continuous doses.")
        if doses.ndim == 0 or doses.shape == self.centre.shape:
            doses = np.broadcast_to(doses, (n_rows, doses.size))
        columns.check_aligned(n_rows, policy=doses)
        return self.from_draws(ActionDraws(doses[:, None]))
