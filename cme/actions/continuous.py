"""Actions that are amounts, of one or more dimensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import pandas as pd

from cme.actions.base import VectorSpace
from cme.actions.targets import Rows, Vectors
from cme.compute.blocks import by_row
from cme.data import columns
from cme.data.columns import ColumnLike, Label
from cme.errors import Advice, Argument, InputError
from cme.policies import ActionDraws, PolicyLike

BELOW_LOW = 10  # on a log scale, a dose of 0 stands this many times below the least logged one
MOST_AMOUNTS = 4  # of a dose with a curve along each, whose cost grows with their square
ARE_DOSES = "The log's actions are continuous doses."


@dataclass(frozen=True, eq=False)
class Continuous(VectorSpace):
    """Doses of d dimensions. The encoded vector is (dose − centre) / scale.

    A dimension is `on_log_scale` if it is positive and the logarithm undoes its skew. `low` and
    `high` are the logged extremes, and `names` those of a data frame's columns.
    """

    kind = "continuous"

    names: list[Label] | None
    low: np.ndarray
    high: np.ndarray
    on_log_scale: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @property
    def has_dose_curve(self) -> bool:
        return len(self.centre) <= MOST_AMOUNTS

    def _scaled(self, doses: np.ndarray) -> np.ndarray:
        """The doses, with the logarithm taken of each dimension that is `on_log_scale`."""
        positive = np.maximum(doses, np.where(self.on_log_scale, self.low / BELOW_LOW, 1))
        return np.where(self.on_log_scale, np.log(positive), doses)

    def decode(self, vectors: np.ndarray) -> np.ndarray:
        """The doses of (n, d) vectors, kept within the logged range."""
        scaled = self.centre + self.scale * vectors
        scaled = np.clip(scaled, self._scaled(self.low), self._scaled(self.high))
        logarithms = scaled * self.on_log_scale  # 0 elsewhere, so that nothing overflows
        doses = np.where(self.on_log_scale, np.exp(logarithms), scaled)
        return np.clip(doses, self.low, self.high)

    def jacobian(self, vectors: np.ndarray) -> np.ndarray:
        """|∂vector / ∂dose| at (n, d) vectors. It turns their density into one of doses."""
        slopes = self.scale * np.where(
            self.on_log_scale, self.decode(vectors), 1
        )  # ∂dose / ∂vector
        return 1 / np.prod(slopes, axis=1)

    @staticmethod
    def doses(action: ColumnLike) -> np.ndarray:
        """The logged doses, as (n, d) numbers."""
        doses = columns.numbers(action, "action")
        if doses.ndim > 2:
            raise InputError(
                Argument("action"), f" must be (n,) or (n, d) doses, not {doses.shape}."
            )
        return doses.reshape(len(doses), -1)

    @classmethod
    def fit(cls, action: ColumnLike) -> tuple[Continuous, np.ndarray]:
        """The space of the logged doses, and their (n, d) vectors."""
        frame = columns.to_pandas(action)
        names = list(frame) if isinstance(frame, pd.DataFrame) else None
        return cls.of(cls.doses(action), names)

    @classmethod
    def of(cls, doses: np.ndarray, names: list[Label] | None) -> tuple[Continuous, np.ndarray]:
        """As `fit`, for doses that are already (n, d) numbers."""
        low = doses.min(0)
        high = doses.max(0)
        if np.any(low == high):
            problem = "The logged dose never varies, so the log cannot compare doses."
            raise InputError(problem, argument="action")
        skewed = np.array([_is_lognormal(doses[:, j]) for j in range(len(low))])
        space = cls(names, low, high, on_log_scale=skewed, centre=low, scale=high)
        scaled = by_row(space._scaled, doses)  # which reads neither the centre nor the scale
        space = replace(space, centre=scaled.mean(axis=0), scale=scaled.std(axis=0))
        return space, (scaled - space.centre) / space.scale

    def _doses(self, actions: np.ndarray) -> np.ndarray:
        """A policy's actions as (n, S, p) numbers, for a log whose doses have p dimensions."""
        doses = columns.numbers(actions, "policy", ARE_DOSES)
        doses = doses.reshape(*doses.shape[:2], -1)
        if doses.shape[2] != len(self.centre):
            raise InputError(
                f"The policy gives {doses.shape[2]} numbers a row, but the log's actions are "
                f"continuous doses of {len(self.centre)}. Give doses. If these are probabilities, "
                "give a dict of {dose: probability} for all rows, or a Sampler that draws each "
                "row's dose. If the actions are labels, ",
                Advice.AS_LABELS,
                ".",
                argument="policy",
            )
        return doses

    def encode(self, actions: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        return (self._scaled(self._doses(actions)) - self.centre) / self.scale

    def beyond(self, actions: np.ndarray) -> np.ndarray:
        doses = self._doses(actions)
        return np.any((doses < self.low) | (doses > self.high), axis=-1)

    def reference(self, action: np.ndarray) -> np.ndarray:
        """A standard normal density of the vectors, as a density of doses and up to a constant."""
        return np.exp(-0.5 * np.sum(action**2, axis=1)) * by_row(self.jacobian, action)

    def is_portable(self, policy: PolicyLike) -> bool:
        return super().is_portable(policy) or np.shape(policy) == self.centre.shape

    def in_order(self, values: ColumnLike) -> ColumnLike:
        """A frame of doses with its columns in the log's order."""
        if not isinstance(values, pd.DataFrame):
            return values
        return values.iloc[:, self._order(values.columns)]

    def _order(self, names: Sequence[Label] | None) -> slice | list[int]:
        """The positions among `names` of the log's dose columns. Unnamed ones keep their order."""
        if names is None or self.names is None:
            return slice(None)
        if len(names) == 1 or len(names) != len(self.names) or isinstance(names, pd.RangeIndex):
            return slice(None)
        if set(names) != set(self.names):
            problem = f"The doses' columns are {list(names)}, but the log's are {self.names}."
            raise InputError(problem, argument="policy")
        return [list(names).index(name) for name in self.names]

    def from_draws(self, draws: ActionDraws, rows: Rows = slice(None)) -> Vectors:
        ordered = draws.actions[..., self._order(draws.names)]
        return super().from_draws(ActionDraws(ordered, draws.probabilities), rows)

    def from_values(self, values: ColumnLike, n_rows: int) -> Vectors:
        """The target of one dose for everyone, of a dose for each row, or of a dict that gives
        each of some doses its probability."""
        if isinstance(values, Mapping) and all(isinstance(dose, Real) for dose in values):
            doses, chances = (np.tile([*each], (n_rows, 1)) for each in (values, values.values()))
            return self.from_draws(ActionDraws(doses, chances))
        doses = columns.numbers(self.in_order(values), "policy", ARE_DOSES)
        if doses.ndim == 0 or doses.size == doses.shape[-1] == len(self.centre):
            doses = np.broadcast_to(doses, (n_rows, doses.size))
        columns.check_aligned(n_rows, policy=doses)
        return self.from_draws(ActionDraws(doses[:, None]))


def _skew(values: np.ndarray) -> float:
    return float(np.mean((values - values.mean()) ** 3) / values.std() ** 3)


def _is_lognormal(doses: np.ndarray) -> bool:
    """Whether positive doses have a skew over 1, of which the logarithm undoes over half."""
    return bool(doses.min() > 0 and _skew(doses) > max(1, 2 * abs(_skew(np.log(doses)))))
