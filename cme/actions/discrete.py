"""Actions that are labels."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from cme.actions.base import ActionSpace
from cme.actions.targets import Choices, Rows
from cme.data import columns
from cme.data.columns import MAX_ACTIONS, ColumnLike, Label
from cme.errors import Advice, Argument, InputError, Message
from cme.policies import ActionDraws, PolicyLike, SoftmaxPolicy, check_probabilities

FEW_ACTIONS = 5  # so few are taken however short the log


class Discrete(ActionSpace):
    """K labels. An encoded action is its position among the sorted `levels`.

    `counts` holds each one's rows, and `role` is the argument that messages name.
    """

    kind = "discrete"

    def __init__(self, levels: np.ndarray, counts: np.ndarray, role: str) -> None:
        self.levels = levels
        self.counts = counts
        self.role = role
        self.n_cells = len(levels)

    @classmethod
    def fit(cls, action: ColumnLike, role: str = "action") -> tuple[Discrete, np.ndarray]:
        """The space of the logged labels, and their (n,) codes."""
        codes, levels = columns.labels(action, role)
        return cls.of(codes, levels, columns.title(action, role), role), codes.astype(np.int16)

    @classmethod
    def of(cls, codes: np.ndarray, levels: np.ndarray, name: Argument, role: str) -> Discrete:
        """The space of the sorted `levels`, from each row's code. Too many levels are refused."""
        if len(levels) > min(MAX_ACTIONS, max(len(codes) // 2, FEW_ACTIONS)):
            raise InputError(
                name,
                f" has {len(levels):,} different values in "
                f"{len(codes):,} rows. Labels need two rows each on average, and the limit is "
                f"{MAX_ACTIONS:,}. Merge rare ones; for amounts, ",
                Advice.EVALUATE,
                " and ",
                Advice.AS_DOSES,
                ".",
            )
        return cls(levels, np.bincount(codes), role)

    def cells(self, action: np.ndarray) -> np.ndarray:
        return action

    def vectors(self, action: np.ndarray) -> np.ndarray:
        return np.empty((len(action), 0))

    def indicators(self, action: np.ndarray) -> np.ndarray:
        return (action[:, None] == np.arange(self.n_cells)).astype(np.float32)

    def plausibility(self, expected: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.take_along_axis(expected, actions, axis=1)

    def repeat(self, action: np.ndarray) -> Choices:
        return Choices(np.arange(self.n_cells), action)

    def checked(self, policy: PolicyLike) -> PolicyLike:
        """A softmax policy that names no actions gets the log's."""
        if isinstance(policy, SoftmaxPolicy) and policy.actions is None:
            return replace(policy, actions=self.levels)
        return super().checked(policy)

    def codes(self, labels: Iterable[Label]) -> np.ndarray:
        """The codes of a few labels; one that the log never shows is refused."""
        labels = labels.tolist() if isinstance(labels, np.ndarray) else list(labels)
        found = columns.find_labels(labels, self.levels)
        if (found < 0).any():
            unknown = labels[found.argmin()]
            hint = Message(columns.suggest(unknown, self.levels))
            if isinstance(unknown, float) and not unknown.is_integer():
                advice = "For probabilities, give a column for each action; for amounts, "
                hint = Message(advice, Advice.AS_DOSES, ".")
            raise InputError(
                f"The log never shows the {self.role} {unknown!r}, so it cannot say what that "
                "would earn. ",
                hint,
                argument="policy" if self.role == "action" else self.role,
            )
        return found

    def encode(self, actions: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        codes, levels = columns.labels(np.ravel(actions), "policy")
        return self.codes(levels)[codes].reshape(np.shape(actions))

    def from_values(self, values: ColumnLike, n_rows: int) -> Choices:
        """The target of one label, a label a row, or probabilities: a dict, a frame or (n, K)."""
        # The same for every row.
        if isinstance(values, Mapping) and not any(map(np.ndim, values.values())):
            one = self._named(pd.DataFrame([values]))
            return Choices(one.cells, np.broadcast_to(one.values, (n_rows, len(one.cells))))
        if isinstance(values, Mapping):
            values = pd.DataFrame(values)
        if np.ndim(values) == 0:
            only = values.item() if isinstance(values, np.ndarray) else values
            return Choices(self.codes([only]), np.broadcast_to(np.int8(0), n_rows))
        if np.ndim(values) == 1 and len(values) == self.n_cells and len(values) != n_rows:
            raise InputError(
                "The ",
                Argument("policy"),
                f" has {len(values)} entries, but X has {n_rows:,} rows. For the same "
                "probabilities on every row, pass a dict from action to probability.",
            )
        columns.check_aligned(n_rows, policy=values)
        return self._by_row(values)

    def _by_row(self, values: ColumnLike) -> Choices:
        """The target of a label for each row, or of a table of probabilities."""
        if isinstance(values, pd.DataFrame) and self._combines(values.columns):
            values = columns.combined(values, "policy")
        if isinstance(values, pd.DataFrame):
            names_action = np.any(columns.find_labels(values.columns, self.levels) >= 0)
            if values.shape[1] > 1 or names_action:
                return self._named(values)
        is_one_column = np.shape(values)[1:] == (1,) and self.n_cells > 1
        if np.ndim(values) == 1 or is_one_column:
            codes, levels = columns.labels(values, "policy")
            cells, position = np.unique(self.codes(levels), return_inverse=True)
            return Choices(cells, position.astype(np.int16)[codes])
        if np.shape(values)[1:] != (self.n_cells,):
            raise InputError(
                "The ",
                Argument("policy"),
                f" has shape {np.shape(values)}, but the log has {self.n_cells} discrete "
                "actions. Give one column of probabilities for each, in the order of actions_.",
            )
        return Choices(np.arange(self.n_cells), check_probabilities(values))

    def _combines(self, names: pd.Index) -> bool:
        """Whether the actions are combinations of columns with these names."""
        pattern = columns.combination((re.escape(str(name)) for name in names), [".*"] * len(names))
        return len(names) > 1 and bool(re.fullmatch(pattern, str(self.levels[0])))

    def _named(self, frame: pd.DataFrame) -> Choices:
        """The target of a frame of probabilities whose columns are named by action."""
        probabilities = check_probabilities(frame)
        used = np.flatnonzero(probabilities.any(axis=0))
        codes = self.codes(frame.columns[used])
        if len(set(codes)) < len(codes):
            raise InputError(
                "Two columns of the ", Argument("policy"), " name the same action. Add them up."
            )
        return Choices(np.sort(codes), probabilities[:, used[np.argsort(codes)]])

    def from_draws(self, draws: ActionDraws, rows: Rows = slice(None)) -> Choices:
        codes = self.encode(draws.actions)
        probabilities = np.zeros((len(codes), self.n_cells))
        np.add.at(probabilities, (np.arange(len(codes))[:, None], codes), draws.probabilities)
        return Choices(np.arange(self.n_cells), probabilities)
