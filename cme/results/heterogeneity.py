"""Whether an effect differs between people."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from cme.data.columns import Label
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, Result, plain, pvalue_text, shown
from cme.results.estimate import LEVEL

IMPORTANT = 0.25  # a column that acts only with another shows in its importance alone
CLEAR = 0.001  # a p-value below which importances are more than noise
NAMED = 5  # columns in the printed summary; `columns` has them all


@dataclass(frozen=True, eq=False, repr=False)
class Heterogeneity(Result):
    """The evidence against one effect for all.

    Attributes:
        pvalue: Of the test that everyone has the same effect.
        calibration: For fifths of the rows by held-out prediction, the effect that was `predicted`
            and the one `found`, with its 95% interval.
        columns: Each column's `importance`, its share of what moves the predictions, and the
            `pvalue` for an effect that varies along it, adjusted for the number of columns.

    Examples:
        >>> from cme import TreatmentEffect
        >>> from evaluation.simulated.personal import WORLDS
        >>> log = WORLDS["Nie-Wager B"].draw(500, seed=0)
        >>> TreatmentEffect(random_state=0).fit(log.X, log.y, log.action).heterogeneity().differs
        True
    """

    pvalue: float
    calibration: pd.DataFrame
    columns: pd.DataFrame
    name: str
    diagnostics: Diagnostics

    @property
    def carriers(self) -> list[Label]:
        """The columns along which the effect clearly varies, the most important first."""
        clear = self.columns.pvalue <= LEVEL
        clear |= (self.columns.importance >= IMPORTANT) & (self.pvalue <= CLEAR)
        return list(self.columns.index[clear]) if self.differs else []

    @property
    def differs(self) -> bool:
        """Whether the test rejects at 5%, on a log that supports it."""
        return self.pvalue <= LEVEL and self.diagnostics.reliable

    def lines(self) -> list[str]:
        verdict = "differs" if self.differs else "shows no clear difference"
        if not self.diagnostics.reliable:
            verdict = "cannot be reliably compared"
        lines = [f"{self.name}: the effect {verdict} between people ({pvalue_text(self.pvalue)})"]
        if self.carriers:
            named = ", ".join(map(repr, self.carriers[:NAMED]))
            lines.append(f"It varies along {named}{' and more' * (len(self.carriers) > NAMED)}.")
        lines += [
            f"Fifth {row.Index}: predicted {shown(row.predicted, 3)}, found {shown(row.found, 3)}"
            f" (95% interval {shown(row.lower, 3)} to {shown(row.upper, 3)})"
            for row in self.calibration.itertuples()
        ]
        return lines + self.diagnostics.lines()

    def to_dict(self) -> Json:
        fields = {"name": self.name, "pvalue": self.pvalue, "differs": self.differs}
        tables = {"calibration": self.calibration, "columns": self.columns}
        return plain(fields | {"carriers": self.carriers} | tables) | self.diagnostics.to_dict()


@dataclass(frozen=True, eq=False, repr=False)
class AnyoneTest(Result):
    """The evidence that a treatment changes the outcome's distribution for some kind of person.

    Attributes:
        pvalue: Of the test that it changes no one's.
        columns: For each context column, the p-value for a change that varies along it, adjusted
            for the number of columns. The least comes first.
    """

    pvalue: float
    columns: pd.Series
    diagnostics: Diagnostics

    def lines(self) -> list[str]:
        verdict = "changes" if self.pvalue <= LEVEL else "is not shown to change"
        if not self.diagnostics.reliable:
            verdict = "cannot reliably be said to change"
        lines = [
            f"The treatment {verdict} the distribution for someone ({pvalue_text(self.pvalue)})"
        ]
        if named := list(self.columns.index[self.columns <= LEVEL][:NAMED]):
            lines.append(f"The change varies along {', '.join(map(repr, named))}.")
        return lines + self.diagnostics.lines()

    def to_dict(self) -> Json:
        found = {"pvalue": self.pvalue, "columns": self.columns.to_dict()}
        return plain(found) | self.diagnostics.to_dict()
