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
from cme.data.table import Contexts, MemoryTable, TableLike, is_dask
from cme.errors import Argument, InputError
from cme.policies import ActionDraws, PolicyLike, applied, returned

SALT_ROWS = 8  # enough of a block to tell it from the others
RTOL, ATOL = 1e-4, 1e-6  # what a float32 model's answers may differ by, from batch to batch


class ActionSpace(ABC):
    """Encodes the actions of one log, and says what a policy does among them.

    To the outcome model, an action is a *cell*, which has a ridge system of its own, and a
    *vector*, which enters the features. K labels are K cells with no vector. A dose or a slate is a
    vector, in the one cell that there is.
    """

    kind: ClassVar[str]
    n_cells: int

    @property
    def has_dose_curve(self) -> bool:
        """Whether an action is a dose of so few amounts that a curve is fitted along each."""
        return False

    @abstractmethod
    def cells(self, action: np.ndarray) -> np.ndarray:
        """(n,) cell numbers of encoded actions."""

    @abstractmethod
    def vectors(self, action: np.ndarray) -> np.ndarray:
        """(n, d) vectors of encoded actions; d may be 0."""

    @abstractmethod
    def indicators(self, action: np.ndarray) -> np.ndarray:
        """Encoded actions as plain numeric columns: (n, K) indicators, or the (n, d) vectors."""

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
            return self._of_values(policy, table, seed)
        if isinstance(table, DaskTable):
            if not hasattr(policy, "draw"):
                _check_row_by_row(function, table.glimpse)
            return Deferred(partial(self._on_frame, policy, seed))
        if hasattr(policy, "draw"):
            draws = self.checked(policy).draw(table.raw, np.random.default_rng(seed))
            check_aligned(table.n_rows, policy=draws.actions)
            return self.from_draws(draws)
        return self.from_values(_answers(function, table.raw), table.n_rows)

    def _of_values(self, policy: PolicyLike, table: Contexts, seed: int) -> Target | Deferred:
        """The target of a policy that is a constant, or has a value for each row."""
        values = policy.compute() if is_dask(policy) else policy
        if isinstance(values, pd.Series | pd.DataFrame) and len(values) == table.n_rows:
            table.check_aligned(policy=values)
        target = self.from_values(to_pandas(values), table.n_rows)
        if isinstance(table, DaskTable) and _is_constant(values):  # nothing to send for a row
            return Deferred(partial(self._on_frame, values, seed))
        return target

    def _on_workers(self, policy: PolicyLike, table: DaskTable) -> Deferred | None:
        """A policy that is a valid Dask column of a long table, left on the workers; else None."""
        from cme.data.sharding import shard_column

        values = shard_column(table, policy, self._checked_part)
        if values is None:
            return None
        names = policy.columns if policy.ndim > 1 else None
        return Deferred(partial(self._target_of_part, names), values)

    def _checked_part(self, part: pd.Series | pd.DataFrame) -> np.ndarray:
        """A partition of a policy's column as an array, once it is seen to give a target."""
        self.from_values(part, len(part))
        return part.to_numpy()

    def _target_of_part(self, names: pd.Index | None, values: np.ndarray) -> Target:
        """The target of a block of such an array, whose columns had these `names`."""
        part = pd.Series(values) if values.ndim == 1 else pd.DataFrame(values, columns=names)
        return self.from_values(part, len(part))

    def _on_frame(self, policy: PolicyLike, seed: int, frame: pd.DataFrame) -> Target | Deferred:
        """The policy's target on one block of a Dask table."""
        # Seeded by content, so that each pass sees the same draws and blocks see different ones.
        salt = int(pd.util.hash_pandas_object(frame.head(SALT_ROWS)).sum()) % 2**31
        return self.target(policy, MemoryTable.of(frame), seed + salt)


def _answers(function: Callable, X: TableLike) -> ColumnLike:
    """function(X). A classifier's probabilities get its classes as their columns' names."""
    values = returned(applied(function, X), X)
    classes = getattr(getattr(function, "__self__", None), "classes_", None)
    if getattr(function, "__name__", "") == "predict_proba" and classes is not None:
        return pd.DataFrame(np.asarray(values), columns=classes)
    return values


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two of a policy's answers agree, but for rounding."""
    if first.shape != second.shape:
        return False
    if first.dtype.kind == "f":
        return np.allclose(first, second, rtol=RTOL, atol=ATOL)
    return np.array_equal(first, second)


def _check_row_by_row(function: Callable, frame: pd.DataFrame) -> None:
    """Warn if a policy that will run on blocks lets other rows change a row's answer. It is tried
    on the whole `frame`, and on each half."""
    answers = returned(function(frame), frame)
    whole = np.asarray(answers)
    is_by_row = whole.shape[:1] == (len(frame),)
    agrees = True
    for half in slice((len(frame) + 1) // 2), slice(len(frame) // 2, None):
        part = returned(function(frame.iloc[half]), frame.iloc[half])
        if isinstance(answers, pd.DataFrame):  # a block may lack the columns of unchosen actions
            part = part.reindex(columns=answers.columns, fill_value=0)
        agrees &= _is_same(whole[half] if is_by_row else whole, np.asarray(part))
    if not agrees:
        warnings.warn(
            "The policy gave the same rows different answers. On a Dask table it is called on "
            "blocks, several times, so the estimate is not of the policy that you meant. Compute "
            "medians and ranks beforehand, and make random draws with a Sampler.",
            stacklevel=2,
        )


def _is_constant(policy: PolicyLike) -> bool:
    """Whether it is one action, or one probability for each action."""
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
        return Vectors(
            actions=action[:, None],
            probabilities=np.ones_like(action[:, :1]),
            outside=np.zeros_like(action[:, 0]),
        )

    def from_draws(self, draws: ActionDraws, rows: Rows = slice(None)) -> Vectors:
        return Vectors(
            actions=self.encode(draws.actions, rows),
            probabilities=draws.probabilities,
            outside=np.sum(draws.probabilities * self.beyond(draws.actions), axis=1),
        )

    @abstractmethod
    def beyond(self, actions: np.ndarray) -> np.ndarray:
        """(n, S): which of the users' actions lie beyond anything in the log."""
