"""Actions that are amounts, of one or more dimensions."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import skew

from cme.actions.base import VectorSpace
from cme.actions.targets import Draws
from cme.inputs import columns
from cme.policies import ActionDraws


class Continuous(VectorSpace):
    """Doses are standardised: on a log scale, if they are positive and that undoes their skew."""

    kind = "continuous"

    def __init__(self, doses: np.ndarray, names: list[Any] | None) -> None:
        self.low, self.high, self.names = doses.min(axis=0), doses.max(axis=0), names
        self.on_log_scale = np.array([_is_lognormal(column) for column in doses.T])
        self.centre, self.scale = self._scaled(doses).mean(axis=0), self._scaled(doses).std(axis=0)

    def _scaled(self, doses: np.ndarray) -> np.ndarray:
        positive = np.maximum(doses, np.where(self.on_log_scale, self.low / 10, 1))
        return np.where(self.on_log_scale, np.log(positive), doses)

    def decode(self, vectors: np.ndarray) -> np.ndarray:
        """The doses of (n, d) vectors, kept within the logged range."""
        scaled = np.clip(
            self.centre + self.scale * vectors, self._scaled(self.low), self._scaled(self.high)
        )
        doses = np.where(self.on_log_scale, np.exp(scaled * self.on_log_scale), scaled)
        return np.clip(doses, self.low, self.high)

    def stretch(self, vectors: np.ndarray) -> np.ndarray:
        """What turns a density of vectors into a density of doses."""
        return 1 / np.prod(
            self.scale * np.where(self.on_log_scale, self.decode(vectors), 1), axis=1
        )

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
        return (self._scaled(self._doses(actions)) - self.centre) / self.scale

    def beyond(self, actions: np.ndarray) -> np.ndarray:
        doses = self._doses(actions)
        return np.any((doses < self.low) | (doses > self.high), axis=-1)

    def reference(self, action: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * np.sum(action**2, axis=1)) * self.stretch(action)

    def is_portable(self, policy: Any) -> bool:
        return super().is_portable(policy) or np.shape(policy) == self.centre.shape

    def in_order(self, values: Any) -> Any:
        """A frame of doses with its columns in the log's order."""
        return (
            values.iloc[:, self._order(values.columns)]
            if isinstance(values, pd.DataFrame)
            else values
        )

    def _order(self, names: Any) -> Any:
        if (
            names is None
            or self.names is None
            or len(names) == 1
            or isinstance(names, pd.RangeIndex)
        ):
            return slice(None)
        if set(names) != set(self.names):
            raise ValueError(
                f"The doses' columns are {list(names)}, but the log's are {self.names}."
            )
        return [list(names).index(name) for name in self.names]

    def from_draws(self, draws: ActionDraws, rows: Any = slice(None)) -> Draws:
        ordered = draws.actions[..., self._order(draws.names)]
        return super().from_draws(ActionDraws(ordered, draws.probabilities), rows)

    def from_values(self, values: Any, n_rows: int) -> Draws:
        doses = columns.numbers(
            self.in_order(values), "policy", "The log's actions are continuous doses."
        )
        if doses.ndim == 0 or (doses.size == len(self.centre) and doses.shape[-1] == doses.size):
            doses = np.broadcast_to(doses, (n_rows, doses.size))
        columns.check_aligned(n_rows, policy=doses)
        return self.from_draws(ActionDraws(doses[:, None]))


def _is_lognormal(doses: np.ndarray) -> bool:
    return bool(doses.min() > 0 and skew(doses) > max(1, 2 * abs(skew(np.log(doses)))))
