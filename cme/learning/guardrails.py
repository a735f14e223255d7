"""Bounds on the means of other outcomes, which a rule must keep to on new rows.

A guardrail is a limit whose usage is estimated. Two things would make a rule break it on new rows:
the model's error for the very people whom the rule picks, and chance. So the bound that the rule is
given is tighter than the user's:

    working bound = bound − (doubly robust mean − the model's mean) − `MARGIN` × standard error

Those means are under a pilot rule, which decides each row by models that left it out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd

from cme.data.columns import Label
from cme.errors import Argument, InputError
from cme.inference.scores import Scores
from cme.learning.discrete.evidence import Evidence
from cme.learning.limits import Limit, Limits, prices_for
from cme.results.display import shown
from cme.results.estimate import Estimate

MARGIN = 1.0  # standard errors, by which a rule aims to stay inside a guardrail
PILOT_ROUNDS = 3  # the pilot rule depends on the working bounds, and they on it
LEAST_ROOM = 0.1  # of the room under a guardrail, that a working bound always leaves

GuardrailsLike: TypeAlias = Mapping[Label, float | tuple[float | None, float | None]] | None


@dataclass(frozen=True)
class Guardrail:
    """The mean of the outcome `column` is at most `bound` if `sign` is 1, and at least if −1."""

    column: Label
    bound: float
    sign: int

    @property
    def words(self) -> str:
        return f"at {'most' if self.sign > 0 else 'least'} {self.bound:g}"

    def limit(self, usage: np.ndarray) -> Limit:
        """As an upper bound on `usage`, which is `sign` times the outcome."""
        name = f"the guardrail on {self.column!r}"
        return Limit(usage, self.sign * self.bound, argument="guardrails", name=name)

    def verdict(self, mean: Estimate) -> str:
        """By the 95% interval of the mean: "broken" if it all lies beyond the bound, "kept" if it
        all lies within, and else "not broken". An unreliable mean is "unreliable"."""
        low, high = sorted(self.sign * (end - self.bound) for end in mean.interval())
        if low > 0:
            return "broken"
        if not mean.reliable:
            return "unreliable"
        return "kept" if high <= 0 else "not broken"


def checked_guardrails(given: GuardrailsLike) -> tuple[Guardrail, ...]:
    """From the learner's parameter: for each column, its greatest mean, or (least, greatest)."""
    if given is None:
        return ()
    example = "such as {'left': 0.06} for a greatest mean, or {'visits': (0.1, None)} for a least"
    if not isinstance(given, Mapping | pd.Series):
        raise InputError(Argument("guardrails"), f" must map columns of y to bounds, {example}.")
    found = []
    for column, bounds in given.items():
        ends = tuple(bounds) if isinstance(bounds, tuple | list) else (None, bounds)
        numbers = [end for end in ends if end is not None]
        is_finite = all(isinstance(end, Real) and np.isfinite(float(end)) for end in numbers)
        if len(ends) != 2 or not numbers or not is_finite or numbers[0] > numbers[-1]:
            problem = f" has {bounds!r} for {column!r}. Give finite bounds, {example}."
            raise InputError(Argument("guardrails"), problem)
        pairs = zip(ends, (-1, 1), strict=True)
        found += [Guardrail(column, float(end), sign) for end, sign in pairs if end is not None]
    return tuple(found)


def working_bounds(
    guardrails: Sequence[Guardrail], usages: Sequence[Evidence], *, aim: Evidence, budget: Limits
) -> np.ndarray:
    """The bound on the predicted usage of each guardrail, at which it holds on new rows.

    Args:
        guardrails: The user's.
        usages: The evidence on each one's outcome, times its sign.
        aim: The evidence on what the rule maximises.
        budget: Any budget, on the evidence's rows.
    """
    bounds = np.array([guardrail.sign * guardrail.bound for guardrail in guardrails])
    tightest = list(map(_tightest_bound, guardrails, usages))
    values = np.where(aim.barred, -np.inf, aim.held_out)
    rows = np.arange(len(values))
    working = feasible = bounds
    for number in range(PILOT_ROUNDS + 1):
        limits = budget.plus(
            replace(guardrail.limit(usage.held_out), bound=bound)
            for guardrail, usage, bound in zip(guardrails, usages, working, strict=True)
        )
        try:
            choices = np.argmax(values - limits.charge(prices_for(values, limits)), axis=1)
        except InputError:  # no rule meets them all at once
            break
        feasible = working
        if number < PILOT_ROUNDS:
            means = [Scores.of(usage.scores[rows, choices], usage.units) for usage in usages]
            cautious = [mean.mean + MARGIN * mean.sampling_error for mean in means]
            shortfalls = cautious - limits.used(choices)[len(budget.each) :]
            working = np.maximum(bounds - shortfalls, tightest)
    return feasible


def _tightest_bound(guardrail: Guardrail, usage: Evidence) -> float:
    """The least that a working bound may be. Refuses a guardrail that nothing meets.

    A margin must not rule out an action for everyone that meets the guardrail or, if there is no
    such action, every rule.
    """
    bound = guardrail.sign * guardrail.bound
    barred = usage.barred & ~usage.barred.all(axis=1, keepdims=True)
    lightest = np.where(barred, np.inf, usage.values).min(axis=1)
    least = float(np.average(lightest, weights=usage.weights))
    if least > bound:
        raise InputError(
            f"No policy that the log supports keeps the mean of {guardrail.column!r} "
            f"{guardrail.words}: the nearest is about {shown(guardrail.sign * least)}. Loosen ",
            Argument("guardrails"),
            ".",
        )
    order = np.where(barred, np.inf, np.average(usage.values, axis=0, weights=usage.weights))
    plain = usage.values[np.arange(len(order)), order.argmin(axis=1)]
    single = float(np.average(plain, weights=usage.weights))
    start = single if single <= bound else least
    return start + LEAST_ROOM * (bound - start)
