"""The levels of a treatment: their names, the control, and the pair that a question compares."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cme.actions import Discrete
from cme.checks.control import default_control
from cme.checks.size import MIN_ACTION_ROWS
from cme.data.columns import ColumnLike, Label, combination, title
from cme.data.log import Log
from cme.errors import InputError
from cme.findings import Finding


class Pair(NamedTuple):
    """Two levels to compare, each as its code: its position among the sorted levels."""

    treated: int
    control: int


@dataclass(frozen=True, eq=False)
class TreatmentLevels:
    """Turns the levels that a user names into codes.

    Attributes:
        space: Holds the sorted levels.
        column_names: Of a treatment that was given as several columns. A tuple with a value for
            each then names a level.
        sizes: (K,): each level's number of rows that have an outcome and a weight.
        control: The code of the level to compare against, unless a question names another.
        control_findings: A warning, if the control was guessed from names that leave a doubt.
    """

    space: Discrete
    column_names: list[Label]
    sizes: np.ndarray
    control: int
    control_findings: list[Finding]

    @classmethod
    def of(
        cls, log: Log, space: Discrete, *, treatment: ColumnLike, control: Label
    ) -> TreatmentLevels:
        """The levels of a log. `treatment` and `control` are as the user gave them."""
        if space.n_cells < 2:
            name = title(treatment, "treatment")
            raise InputError(name, " has one level only, so there is nothing to compare.")
        is_usable = log.seen.all(axis=1) & (log.weights > 0)
        guess, findings = default_control(space.levels.tolist())
        levels = cls(
            space=space,
            column_names=_column_names(treatment),
            sizes=np.bincount(log.action, is_usable, space.n_cells).astype(int),
            control=guess,
            control_findings=findings,
        )
        if control is None:
            return levels
        return replace(levels, control=levels.code(control), control_findings=[])

    def name(self, code: int) -> Label:
        """The level that has this code."""
        return self.space.levels.tolist()[code]

    def code(self, level: Label) -> int:
        """The code of a level. An unknown level is refused."""
        if isinstance(level, tuple) and len(level) == len(self.column_names) > 1:
            level = combination(self.column_names, level)
        return int(self.space.codes([level])[0])

    def pair(self, treatment: Label = None, control: Label = None) -> Pair:
        """The two levels to compare. With only two, the treatment too may be left out."""
        control_code = self.control if control is None else self.code(control)
        if treatment is None and self.space.n_cells > 2:
            raise ValueError(
                f"There are {self.space.n_cells} levels. Name one as treatment=, or read effects_ "
                "for each against the control."
            )
        treated_code = 1 - control_code if treatment is None else self.code(treatment)
        if treated_code == control_code:
            raise ValueError(
                f"{treatment!r} is the control. Name another level, or another control."
            )
        self._check_size(treated_code)
        self._check_size(control_code)
        return Pair(treated=treated_code, control=control_code)

    def pair_with(self, level: Label, control: Label = None) -> tuple[Pair, int]:
        """A pair that holds a level, which may be the control itself, and the level's code."""
        control_code = self.control if control is None else self.code(control)
        if level is None or self.code(level) != control_code:
            pair = self.pair(level, control)
            return pair, pair.treated
        any_other = self.name(1 if control_code == 0 else 0)
        return self.pair(any_other, control), control_code

    def _check_size(self, code: int) -> None:
        size = self.sizes[code]
        if size < MIN_ACTION_ROWS:
            all_usable = size == self.space.counts[code]
            rows = "rows" if all_usable else "rows with an outcome and a weight"
            raise InputError(
                f"The arm {self.name(code)!r} has {size} {rows}, too few to estimate (the least "
                f"is {MIN_ACTION_ROWS}). Merge it, or leave it out.",
                argument="treatment",
            )


def _column_names(treatment: ColumnLike) -> list[Label]:
    """The names of a table's columns, or the numbers of an array's."""
    names = getattr(treatment, "column_names", getattr(treatment, "columns", None))
    if names is None:
        names = range(np.prod(np.shape(treatment)[1:], dtype=int))
    return list(names)
