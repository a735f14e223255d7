"""What the user asks of a rule, and whether the log's kind of action allows it."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import pandas as pd

from cme.actions import ActionSpace, Catalogue, Continuous, Discrete, Slate
from cme.data.columns import ColumnLike, Label, find_labels, is_dask, label_text, suggest, to_pandas
from cme.data.table import TableLike
from cme.errors import Argument, InputError
from cme.learning.guardrails import Guardrail
from cme.learning.rules.costs import CostLike, Costs

POLICIES = ("kernel", "linear", "tree")
MAX_DEPTH = 6  # a deeper tree can no longer be read, which is what a tree is for


@dataclass(frozen=True, eq=False)
class Goal:
    """The learner's parameters that shape its rule, checked."""

    policy: str
    max_depth: int
    caution: float
    safe_action: Label
    cost: CostLike
    budget: float | None
    guardrails: tuple[Guardrail, ...]

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            problem = f" must be 'kernel', 'linear' or 'tree', not {self.policy!r}."
            raise InputError(Argument("policy"), problem)
        if not (isinstance(self.caution, Real) and 0 <= self.caution < np.inf):
            problem = f" must be at least 0 standard errors, and finite, not {self.caution!r}."
            raise InputError(Argument("caution"), problem)
        if not (isinstance(self.max_depth, Integral) and 0 <= self.max_depth <= MAX_DEPTH):
            problem = f" must be a whole number from 0 to {MAX_DEPTH}, not {self.max_depth!r}."
            raise InputError(Argument("max_depth"), problem)
        if not (self.budget is None or (isinstance(self.budget, Real) and self.budget >= 0)):
            problem = f" must be a mean cost a row of at least 0, not {self.budget!r}."
            raise InputError(Argument("budget"), problem)

    @property
    def guarded(self) -> list[Label]:
        """The outcomes that have a guardrail."""
        return list(dict.fromkeys(guardrail.column for guardrail in self.guardrails))

    def outcomes(self, y: ColumnLike, outcome: Label) -> tuple[ColumnLike, list[int]]:
        """The columns of y that are read, with the `outcome` first; and the position among them of
        each that is `guarded`."""
        if outcome is None and not self.guardrails:
            return y, []
        y = y if is_dask(y) and hasattr(y, "columns") else _as_frame(y)
        names = np.array(list(y.columns), dtype=object)
        guarded = [_position(name, names, "guardrails") for name in self.guarded]
        free = [place for place in range(len(names)) if place not in guarded]
        if outcome is None and len(free) != 1 and len(names) > 1:
            problem = f" is missing. Say which of the columns {names.tolist()} is to be improved."
            raise InputError(Argument("outcome"), problem)
        first = (free or guarded)[0] if outcome is None else _position(outcome, names, "outcome")
        read = list(dict.fromkeys([first, *guarded]))
        return y[names[read].tolist()], [read.index(place) for place in guarded]

    def needs_grid(self, space: ActionSpace, costs: Costs) -> bool:
        """Whether the actions are doses, and the rule must choose among a few amounts. It must
        if one dose has a point mass, since a gradient cannot cross a jump there."""
        if not isinstance(space, Continuous):
            return False
        has_point_mass = len(space.low) == 1 and bool(space.gaps.any())
        is_plain = self.policy != "tree" and self.budget is None and not self.guardrails
        return has_point_mass or costs.any or not is_plain

    def costs(self, space: ActionSpace, by_row: TableLike) -> Costs:
        """The actions' costs, once it is sure that this kind of action allows what is asked.
        `by_row` is any table of each row's costs."""
        labels = labels_of(space)
        is_one_dose = isinstance(space, Continuous) and len(space.low) == 1
        has_costs = self.cost is not None or by_row is not None
        if isinstance(space, Discrete) and space.n_cells < 2:
            only = label_text(space.levels[0])
            problem = f" is {only!r} in every row, so there is no choice to learn."
            raise InputError(Argument("action"), problem, " Log at least two actions.")
        if not isinstance(space, Discrete):
            self._refuse_for(space, is_one_dose=is_one_dose, has_row_costs=by_row is not None)
        is_one_list = is_one_dose or (labels is not None and own_items(space) is None)
        if not is_one_list and (has_costs or self.budget is not None):
            raise InputError(
                Argument("cost"),
                " and ",
                Argument("budget"),
                " need actions from one list, or one dose. Subtract each logged action's cost from "
                "the outcome.",
            )
        costs = Costs.check(self.cost, by_row, labels)
        if self.budget is not None and by_row is None and not np.size(pd.Series(self.cost)):
            problem = " bounds the mean cost a row, so pass "
            raise InputError(Argument("budget"), problem, Argument("cost"), " as well.")
        return costs

    def _refuse_for(self, space: ActionSpace, *, is_one_dose: bool, has_row_costs: bool) -> None:
        """Refuses what actions that are not discrete do not allow."""
        these = f", but these are of the kind {space.kind!r}."
        if self.safe_action is not None:
            raise InputError(Argument("safe_action"), " needs a few discrete actions", these)
        if is_one_dose:
            return
        only = f" needs a few discrete actions or one dose{these}"
        if self.policy == "tree":
            raise InputError(Argument("policy", "tree"), only, " Group them into a few.")
        if self.guardrails:
            raise InputError(Argument("guardrails"), only)
        if has_row_costs:
            raise InputError("A table of each row's ", Argument("cost"), only)

    def check_budget(self, actions: np.ndarray, costs: np.ndarray, weights: np.ndarray) -> None:
        """Refuses a budget that even each row's cheapest action passes. `costs` is (n, K)."""
        least = float(np.average(costs.min(axis=1), weights=weights))
        if self.budget is not None and least > self.budget and not np.isclose(least, self.budget):
            cheapest = np.unique(costs.argmin(axis=1))
            name = f", {label_text(actions[cheapest[0]])!r}," if len(cheapest) == 1 else ""
            raise InputError(
                f"No policy meets a budget of {float(self.budget):g} a row: the cheapest action"
                f"{name} costs {least:g}. Raise the budget.",
                argument="budget",
            )


def labels_of(space: ActionSpace) -> np.ndarray | None:
    """The actions that a row gets one of; None for doses and slates."""
    if isinstance(space, Catalogue):
        return space.ids
    return space.levels if isinstance(space, Discrete) else None


def own_items(space: ActionSpace) -> np.ndarray | None:
    """(n, n_items, m), if each row has its own candidates."""
    items = space.items if isinstance(space, Slate) else None
    return items if items is not None and items.ndim == 3 else None


def _as_frame(y: ColumnLike) -> pd.DataFrame:
    return pd.DataFrame(to_pandas(y.compute() if is_dask(y) else y))


def _position(name: Label, names: np.ndarray, argument: str) -> int:
    position = int(find_labels([name], names)[0])
    if position < 0:
        problem = f" names {name!r}, which is no column of "
        raise InputError(Argument(argument), problem, Argument("y"), f". {suggest(name, names)}")
    return position
