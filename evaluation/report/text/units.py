"""How an outcome's means and changes are written: as they are or, for yes/no, in percent."""

from __future__ import annotations

from typing import NamedTuple

from cme.results.display import rounded


class Unit(NamedTuple):
    """Numbers are multiplied by `factor`. `sign` follows each number, `short` the last of a table's
    cell, and `long` the value in a sentence."""

    factor: float = 1
    sign: str = ""
    short: str = ""
    long: str = ""

    def rounded(self, value: float, stderr: float) -> str:
        """A number in this unit, to the second digit of its standard error."""
        return rounded(self.factor * value, self.factor * stderr) + self.sign


PLAIN = Unit()
PERCENT = Unit(100, sign="%")
POINTS = Unit(100, short=" pp", long=" percentage points")


class OutcomeUnits(NamedTuple):
    """The units of an outcome's mean, and of a difference between two means."""

    mean: Unit
    change: Unit

    def measure(self, outcome: str) -> str:
        """What the mean is called: "mean spend", or "click rate"."""
        return f"{outcome} rate" if self == RATE else f"mean {outcome}"


AMOUNT = OutcomeUnits(mean=PLAIN, change=PLAIN)
RATE = OutcomeUnits(mean=PERCENT, change=POINTS)
