"""The interface that the estimators see, and the forms of policy common to all actions."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd

from cme.actions.targets import Rows, Target, Vectors
from cme.compute.design import Deferred
from cme.data.columns import ColumnLike, check_aligned, to_pandas
from cme.data.partitions import DaskTable
from cme.data.table import Contexts, MemoryTable, is_dask
from cme.errors import Argument, InputError
from cme.policies import ActionDraws, PolicyLike, applied, returned

SALT_ROWS = 8  # enough of a block to tell it from the others
RTOL, ATOL = 1e-4, 1e-6  # what a float32 model's answers may differ by, from batch to batch


class ActionSpace(ABC):
    """Encodes actions. An action is a *cell*, which has a ridge system of its own, and a
    *vector*, which enters the features. Discrete actions are all cell; the others all vector."""

    kind: ClassVar[str]
    n_cells: int

    @abstractmethod
    def cells(self, action: np.ndarray) -> np.ndarray:
        """(n,) cell numbers of encoded actions."""

    @abstractmethod
    def vectors(self, action: np.ndarray) -> np.ndarray:
        """(n, d) vectors of encoded actions; d may be 0."""

    @abstractmethod
    def indicators(self, action: np.ndarray) -> np.ndarray:
        """Encoded actions as plain numeric columns."""

    @abstractmethod
    def plausibility(self, expected: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """How likely the logging policy is to take each of (n, S, ...) actions, as (n, S) scores.

        `expected` holds each row's predicted `indicators`. Only the order of the scores matters.
        """

    @abstractmethod
    def from_values(self, values: ColumnLike, n_rows: int) -> Target:
        """The target that a constant or an array describes."""

    @abstractmethod
    def from_draws(self, draws: ActionDraws, rows: Rows = slice(None)) -> Target:
        """The target that a stochastic policy's draws on these rows of the log describe."""

    @abstractmethod
    def encode(self, actions: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        """Users' actions (n, S, ...) on these rows of the log, encoded."""

    @abstractmethod
    def repeat(self, action: np.ndarray) -> Target:
        """The target that takes the given encoded action on each row."""

    def reference(self, action: np.ndarray) -> np.ndarray | float:
        """g(a) in the stabilised inverse propensity weight g(a) / p(a | x), for each row."""
        return 1.0

    def is_worth_trying(self, best: ActionSpace) -> bool:
        """Whether this encoding of a log's actions may beat the `best` one so far."""
        return True

    def is_portable(self, policy: PolicyLike) -> bool:
        """Whether a policy says what it would do on any table, not only on given rows."""
        return _function_of(policy) is not None or np.ndim(policy) == 0

    def checked(self, policy: PolicyLike) -> PolicyLike:
        """The stochastic policy, once it is seen to choose actions of this kind."""
        kind = getattr(policy, "action_type", self.kind)
        if kind != self.kind:
            raise InputError(
                f"{type(policy).__name__} chooses {kind} actions, but the log's are {self.kind}. "
                "Use a policy of that kind, or set ",
                Argument("action_type"),
                ".",
                argument="policy",
            )
        return policy

    def target(self, policy: PolicyLike, table: Contexts, seed: int) -> Target | Deferred:
        """What a policy, in any of its forms, does on the rows of `table`."""
        if policy is None:
            problem = " is None. Give an action, an array or a function of X."
            raise InputError("The ", Argument("policy"), problem)
        function = _function_of(policy)
        if isinstance(table, DaskTable) and (column := self._on_workers(policy, table)):
            return column
        if function is None:
            values = policy.compute() if is_dask(policy) else policy
            if isinstance(values, pd.Series | pd.DataFrame) and len(values) == table.n_rows:
                table.check_aligned(policy=values)
            target = self.from_values(to_pandas(values), table.n_rows)
            if isinstance(table, DaskTable) and _is_constant(values):  # nothing to send for a row
                return Deferred(partial(self._on_frame, values, seed))
            return target
        if isinstance(table, DaskTable):
            if not hasattr(policy, "draw"):
                _check_row_by_row(function, table.glimpse)
            return Deferred(partial(self._on_frame, policy, seed))
        if hasattr(policy, "draw"):
            draws = self.checked(policy).draw(table.raw, np.random.default_rng(seed))
            check_aligned(table.n_rows, policy=draws.actions)
            return self.from_draws(draws)
        values = returned(applied(function, table.raw), table.raw)
        classes = getattr(getattr(function, "__self__", None), "classes_", None)
        if getattr(function, "__name__", "") == "predict_proba" and classes is not None:
            values = pd.DataFrame(np.asarray(values), columns=classes)
        return self.from_values(values, table.n_rows)

    def _on_workers(self, policy: PolicyLike, table: DaskTable) -> Deferred | None:
        """A policy that is a valid Dask column of a long table, left on the workers; else None."""
        from cme.data.sharding import shard_column

        if (values := shard_column(table, policy, self._checked_part)) is None:
            return None
        return Deferred(
            partial(self._target_of_part, policy.columns if policy.ndim > 1 else None), values
        )

    def _checked_part(self, part: pd.Series | pd.DataFrame) -> np.ndarray:
        self.from_values(part, len(part))
        return part.to_numpy()

    def _target_of_part(self, names: pd.Index | None, values: np.ndarray) -> Target:
        part = pd.Series(values) if values.ndim == 1 else pd.DataFrame(values, columns=names)
        return self.from_values(part, len(part))

    def _on_frame(self, policy: PolicyLike, seed: int, frame: pd.DataFrame) -> Target | Deferred:
        """The policy's target on one block of a Dask table."""
        # Seeded by content, so that each pass sees the same draws and blocks see different ones.
        salt = int(pd.util.hash_pandas_object(frame.head(SALT_ROWS)).sum()) % 2**31
        return self.target(policy, MemoryTable.of(frame), seed + salt)


def _check_row_by_row(function: Callable, frame: pd.DataFrame) -> None:
    """Warn if a policy that will run on blocks lets other rows change a row's answer."""
    halves = frame.iloc[: (len(frame) + 1) // 2], frame.iloc[len(frame) // 2 :]
    whole, *parts = (to_pandas(returned(function(rows), rows)) for rows in (frame, *halves))
    if isinstance(whole, pd.DataFrame):  # a block may lack the columns of unchosen actions
        parts = [part.reindex(columns=whole.columns, fill_value=0) for part in parts]
    whole, first, last = map(np.asarray, (whole, *parts))
    if not whole.ndim:
        pairs = [(whole, first), (whole, last)]
    else:
        pairs = [(whole[: len(first)], first), (whole[-len(last) :], last)]
    same = partial(np.allclose, rtol=RTOL, atol=ATOL) if whole.dtype.kind == "f" else np.array_equal
    if not all(a.shape == b.shape and same(a, b) for a, b in pairs):
        warnings.warn(
            "The policy gave the same rows different answers. On a Dask table it is called on "
            "blocks, several times, so the estimate is not of the policy that you meant. Compute "
            "medians and ranks beforehand, and make random draws with a Sampler.",
            stacklevel=2,
        )


def _is_constant(policy: PolicyLike) -> bool:
    parts = policy.values() if isinstance(policy, Mapping) else [policy]
    return all(map(np.isscalar, parts))


def _function_of(policy: PolicyLike) -> Callable | None:
    """The policy's `draw` or `predict` method, or itself if it is callable; else None."""
    if isinstance(policy, pd.DataFrame | pd.Series) or is_dask(policy):
        return None  # their columns read as attributes
    method = getattr(policy, "draw", None) or getattr(policy, "predict", None)
    return method or (policy if callable(policy) else None)


class VectorSpace(ActionSpace):
    """Actions that are points of a standardised vector space."""

    n_cells = 1

    def cells(self, action: np.ndarray) -> np.ndarray:
        return np.zeros_like(action[:, 0]).astype(np.int16)

    def vectors(self, action: np.ndarray) -> np.ndarray:
        return action

    indicators = vectors

    def plausibility(self, expected: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return -np.sum((actions - expected[:, None]) ** 2, axis=-1)

    def repeat(self, action: np.ndarray) -> Vectors:
        return Vectors(action[:, None], np.ones_like(action[:, :1]), np.zeros_like(action[:, 0]))

    def from_draws(self, draws: ActionDraws, rows: Rows = slice(None)) -> Vectors:
        vectors = self.encode(draws.actions, rows)
        mass = draws.probabilities
        return Vectors(vectors, mass, np.sum(mass * self.beyond(draws.actions), axis=1))

    @abstractmethod
    def beyond(self, actions: np.ndarray) -> np.ndarray:
        """(n, S): which of the users' actions lie beyond anything in the log."""
