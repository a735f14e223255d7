"""Actions that are amounts, of one or more dimensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import pandas as pd

from cme.actions.base import VectorSpace
from cme.actions.dose_scale import DoseScale
from cme.actions.targets import Rows, Vectors
from cme.compute.blocks import by_row
from cme.data import columns
from cme.data.columns import ColumnLike, Label
from cme.errors import Advice, Argument, InputError
from cme.policies import ActionDraws, PolicyLike

BELOW_LOW = 10  # on a log scale, a dose of 0 stands this many times below the least logged one
ROUNDING = 1e-6  # a dose within this share of a point mass is at it, as in single precision
SCALE_ROWS = 100_000  # from which, with the extremes, a long log's scale is chosen
MOST_AMOUNTS = 4  # of a dose with a curve along each, whose cost grows with their square
ARE_DOSES = "The log's actions are continuous doses."


@dataclass(frozen=True, eq=False)
class Continuous(VectorSpace):
    """Doses of d dimensions. The encoded vector is (t − centre) / scale.

    t is the dose, or log(dose − origin) for a skewed dimension, which is `on_log_scale`. An end of
    the range that holds a point mass, such as no dose or a cap, is moved outwards by one of the
    (2, d) `gaps`. The outcome may jump there, and a smooth curve in t can then follow it.
    `low` and `high` are the logged extremes, and `names` those of a data frame's columns.
    """

    kind = "continuous"

    names: list[Label] | None
    low: np.ndarray
    high: np.ndarray
    on_log_scale: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    origin: np.ndarray
    gaps: np.ndarray

    @property
    def has_dose_curve(self) -> bool:
        return len(self.centre) <= MOST_AMOUNTS

    def _unskewed(self, doses: np.ndarray) -> np.ndarray:
        """The doses, with the logarithm taken of each dimension that is `on_log_scale`."""
        least = np.where(self.on_log_scale, (self.low - self.origin) / BELOW_LOW, 1)
        return np.where(self.on_log_scale, np.log(np.maximum(doses - self.origin, least)), doses)

    def _moves(self, doses: np.ndarray) -> np.ndarray:
        """How far the `gaps` move each dose, which is 0 between the ends."""
        slack = ROUNDING * np.minimum(np.abs([self.low, self.high]), self.high - self.low)
        at_low = doses <= self.low + slack[0]
        at_high = doses >= self.high - slack[1]
        return np.asarray(at_high * self.gaps[1] - at_low * self.gaps[0])

    def _scaled(self, doses: np.ndarray) -> np.ndarray:
        """t, for (..., d) doses."""
        return np.asarray(self._unskewed(doses) + self._moves(doses))

    def decode(self, vectors: np.ndarray) -> np.ndarray:
        """The doses of (n, d) vectors, kept within the logged range. A vector in a gap gives the
        dose of its point mass."""
        first, last = self._unskewed(self.low), self._unskewed(self.high)
        scaled = np.clip(self.centre + self.scale * vectors, first, last)
        logarithms = scaled * self.on_log_scale  # 0 elsewhere, so that nothing overflows
        doses = np.where(self.on_log_scale, self.origin + np.exp(logarithms), scaled)
        doses = np.clip(doses, self.low, self.high)
        return np.select([scaled == first, scaled == last], [self.low, self.high], doses)

    def jacobian(self, vectors: np.ndarray) -> np.ndarray:
        """|∂vector / ∂dose| at (n, d) vectors. It turns their density into one of doses. A point
        mass has a probability instead, and counts as one unit of the vector wide."""
        doses = self.decode(vectors)
        slopes = self.scale * np.where(self.on_log_scale, doses - self.origin, 1)  # ∂dose / ∂vector
        return 1 / np.prod(np.where(self._moves(doses), 1, slopes), axis=1)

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
        rows = np.random.default_rng(0).choice(
            len(doses), min(len(doses), SCALE_ROWS), replace=False
        )
        sample = doses[np.sort(rows)]
        if len(sample) < len(doses):
            sample = np.vstack([low, sample, high])
        skewed, origin, gaps = map(np.array, zip(*map(DoseScale.fit, sample.T), strict=True))
        space = cls(names, low, high, skewed, centre=low, scale=high, origin=origin, gaps=gaps.T)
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
