"""The mean outcome under each of two levels of a treatment, over an estimand's population."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from cme.data.columns import Label
from cme.data.log import Log
from cme.data.subgroups import Subgroups
from cme.errors import Argument, InputError, Message
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual
from cme.estimation.levels import Pair, TreatmentLevels
from cme.findings import Finding
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.results.diagnostics import Diagnostics

ESTIMANDS = ("ate", "att", "atc", "overlap")


def check_estimand(name: str) -> None:
    if name not in ESTIMANDS:
        problem = f" must be 'ate', 'att', 'atc' or 'overlap', not {name!r}."
        raise InputError(Argument("estimand"), problem)


class Arms(NamedTuple):
    """The mean outcome if a whole population were treated, and if it were given the control."""

    treated: Counterfactual
    control: Counterfactual


@dataclass(frozen=True, eq=False)
class Estimand:
    """Says whom an effect is averaged over, and estimates both arms' means for them.

    With e(x) the propensity score and t = 1 for the treated:

        name       a row's weight in the population    the balancing weights start from
        ate        1                                   1 / e if treated, else 1 / (1 − e)
        att        t                                   1 if treated, else e / (1 − e)
        atc        1 − t                               (1 − e) / e if treated, else 1
        overlap    (t − e)²                            1 − e if treated, else e

    The mean of (t − e)² given x is e (1 − e), the overlap weight of Li, Morgan and Zaslavsky
    (2018), even if e errs a little. For "att" and "atc" the odds are used only where they are given
    or follow from the periods. Otherwise those weights start from 1.
    """

    name: str
    levels: TreatmentLevels
    _answered: dict[tuple[int, int, Pair | None], Counterfactual] = field(default_factory=dict)

    def arms(self, nuisances: Nuisances, pair: Pair) -> Arms:
        """Both arms' means over the estimand's whole population. They are kept for later calls."""
        is_shared = self.name == "ate" and nuisances.log.allowed is None  # by every pair
        population = None if is_shared else pair
        keys = [(nuisances.outcome.column, code, population) for code in pair]
        if any(key not in self._answered for key in keys):
            everyone = np.ones_like(nuisances.outcome.seen)
            arms = self.arms_within(nuisances, pair=pair, rows=everyone)
            self._answered.update(zip(keys, arms, strict=True))
        return Arms._make(self._answered[key] for key in keys)

    def arms_within(self, nuisances: Nuisances, *, pair: Pair, rows: np.ndarray) -> Arms:
        """Both arms' means over the part of the population that the (n,) mask `rows` selects."""
        rows = rows & _both_open(nuisances.log, pair)
        if nuisances.log.allowed is not None and not np.any(nuisances.log.weights[rows]):
            names = " and ".join(repr(self.levels.name(code)) for code in pair)
            problem = f" leaves {names} open together in no row, so they cannot be compared."
            raise InputError(Argument("allowed"), problem)
        treated, control = answer(nuisances, self._questions(nuisances, pair, rows))
        return Arms(
            treated=treated.about(f"Under {self.levels.name(pair.treated)!r}"),
            control=control.about(f"Under {self.levels.name(pair.control)!r}"),
        )

    def arms_by_subgroup(
        self, nuisances: Nuisances, pair: Pair, subgroups: Subgroups
    ) -> Iterator[tuple[Label, Arms]]:
        """Both arms' means within each subgroup that holds some of the population."""
        log = nuisances.log
        in_population = self.covers(log, pair)
        for code, name in enumerate(subgroups.names):
            rows = subgroups.codes == code
            if np.any(log.weights[rows & in_population]):
                yield name, self.arms_within(nuisances, pair=pair, rows=rows)

    def covers(self, log: Log, pair: Pair) -> np.ndarray | bool:
        """Whether each of the log's rows belongs to the population."""
        if self.name == "ate":
            return _both_open(log, pair)
        codes = {"att": [pair.treated], "atc": [pair.control], "overlap": list(pair)}
        return np.isin(log.action, codes[self.name]) & _both_open(log, pair)

    def alternatives(self, diagnostics: Diagnostics) -> list[Finding]:
        """Where overlap fails, the advice to try an estimand that needs less of it."""
        if "no_overlap" not in diagnostics.codes or self.name == "overlap":
            return []
        advice = Message(
            "To ask only about those who could have had either level, pass ",
            Argument("estimand", "overlap"),
            ". For one arm's own rows, pass 'att' or 'atc'.",
        )
        return [Finding("other_estimand", advice, unreliable=False)]

    def propensity_table(self, nuisances: Nuisances, pair: Pair) -> pd.DataFrame:
        """For the rows that got either level, by position: the `arm`, and the `propensity`."""
        action = np.asarray(nuisances.log.action)
        scores = np.asarray(propensity_scores(nuisances, pair))
        table = pd.DataFrame({"arm": self.levels.space.levels[action], "propensity": scores})
        return table[np.isin(action, pair)]

    def _questions(self, nuisances: Nuisances, pair: Pair, rows: np.ndarray) -> list[Question]:
        """A question for each arm: what if the population, within `rows`, all got that level?"""
        log = nuisances.log
        levels = self.levels.space.levels[list(pair)]
        if self.name == "ate":
            return [Question.of(nuisances, log.within(rows), level) for level in levels]
        start: np.ndarray | float
        if self.name == "overlap":
            start = _overlap_weights(nuisances, pair)
            population = log.within(rows * start**2)
        else:
            is_member = log.action == (pair.treated if self.name == "att" else pair.control)
            start = _odds_weights(nuisances, is_member)
            population = log.within(rows & is_member)
        return [
            replace(
                Question.of(nuisances, population, level),
                rows=rows * log.weights,
                inverse=start,
                may_estimate=False,
            )
            for level in levels
        ]


def _both_open(log: Log, pair: Pair) -> np.ndarray | bool:
    """Whether each row could have had either level."""
    return log.allowed is None or log.allowed[:, pair.treated] & log.allowed[:, pair.control]


def propensity_scores(nuisances: Nuisances, pair: Pair) -> np.ndarray:
    """e(x), (n,): each row's chance of the treatment, given that it gets one of the pair."""
    log = nuisances.log
    is_treated = log.action == pair.treated
    if nuisances.space.n_cells == 2:
        of_received = nuisances.logged_propensities
        return np.where(is_treated, of_received, 1 - of_received)
    if nuisances.propensities is None:  # there is no context
        return np.full(log.n_rows, is_treated.sum() / np.isin(log.action, pair).sum())
    table = nuisances.propensities.table
    return table[:, pair.treated] / (table[:, pair.treated] + table[:, pair.control])


def _overlap_weights(nuisances: Nuisances, pair: Pair) -> np.ndarray:
    """|t − e|, (n,): each row's chance of the level that it did not get. Other levels get 0."""
    is_treated = nuisances.log.action == pair.treated
    is_control = nuisances.log.action == pair.control
    e = propensity_scores(nuisances, pair)
    return (is_treated | is_control) * np.where(is_treated, 1 - e, e)


def _odds_weights(nuisances: Nuisances, is_member: np.ndarray) -> np.ndarray | float:
    """Weights, (n,), by which the other arm stands in for the arm that `is_member` marks: the odds
    of being a member. They are all 1 if those odds are not known."""
    of_received = nuisances.log.propensity
    if nuisances.log.periods is not None and nuisances.space.n_cells == 2:
        of_received = nuisances.logged_propensities
    if of_received is None:
        return 1.0
    return np.where(is_member, 1, (1 - of_received) / of_received)
