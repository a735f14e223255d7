"""What an instrument shows: whom it moves, the effect on them, and whether several agree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import ndtr, stdtrit

from cme.results.display import Json, Result, plain, pvalue_text
from cme.results.estimate import Estimate

LEAST_CHANCE = 0.1  # of passing the check of strength; with less, an interval could have no end


class Quotient(NamedTuple):
    """The `means` of a numerator and a denominator, and their (2, 2) `covariance`."""

    means: np.ndarray
    covariance: np.ndarray


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ComplierEffect(Estimate):
    """The instrument's effect on the outcome, over its effect on the treatment.

    `stderr` is the delta method's, and is too small when the instrument is weak. The interval and
    the p-value are Anderson and Rubin's, and hold however weak it is.

    A weak one passes the check of its strength only by luck, and that luck biases the ratio. So the
    test is conditioned on passing. `margin` is by how many standard errors the check was passed,
    and is infinite if it was not.
    """

    quotient: Quotient
    margin: float = np.inf

    def _chance_of_passing(self, statistic: float) -> float:
        """By which the p-value of this t `statistic` is divided. At worst the first stage shares
        all of its luck, and then the chance is Φ(margin − |t|)."""
        return max(float(ndtr(self.margin - abs(statistic))), LEAST_CHANCE)

    def _critical(self, level: float) -> float:
        """The t statistic whose p-value, given that the check was passed, is 1 − `level`."""

        def at(chance: float) -> float:
            return float(-stdtrit(self.degrees_of_freedom, chance * (1 - level) / 2))

        return at(
            brentq(lambda chance: chance - self._chance_of_passing(at(chance)), LEAST_CHANCE, 1)
        )

    def _interval(self, level: float) -> tuple[float, float]:
        """Every effect β for which the instrument does not clearly move y − β · treatment. If it
        does not clearly move the treatment, no finite interval holds them all."""
        means, covariance = self.quotient
        # The squared t statistic is under the critical one where aβ² − 2bβ + c ≤ 0.
        form = np.outer(means, means) - self._critical(level) ** 2 * covariance
        a, b, c = form[1, 1], form[0, 1], form[0, 0]
        if not a > 0:
            return -np.inf, np.inf
        root = np.sqrt(max(b * b - a * c, 0))
        return float((b - root) / a), float((b + root) / a)

    @property
    def relative(self) -> None:
        """None: `baseline` is everyone's mean outcome without the instrument, and not theirs."""

    @property
    def _single_look_pvalue(self) -> float:
        """Two-sided, against no effect: from the instrument's own effect on the outcome."""
        means, covariance = self.quotient
        stderr = covariance[0, 0] ** 0.5
        chance = self._chance_of_passing(means[0] / stderr) if stderr else 1.0
        return min(self._pvalue(means[0], stderr) / chance, 1.0)


@dataclass(frozen=True, eq=False, repr=False)
class Compliers(Result):
    """Those who take the treatment if the instrument urges it, and only then.

    Attributes:
        share: Their share of everyone.
        always_takers: The share who take it either way.
        never_takers: The share who take it neither way.
        profile: For each context column, or level of one, its mean among the `compliers` and the
            `others`, with their `difference` and its `stderr`.
    """

    share: Estimate
    always_takers: float
    never_takers: float
    profile: pd.DataFrame

    def lines(self) -> list[str]:
        low, high = np.clip(self.share.interval(), 0, 1)
        kind = "anytime interval" if self.share.is_anytime else "interval"
        headline = (
            f"Compliers are {self.share.value:.1%} of everyone (95% {kind} {low:.1%} to "
            f"{high:.1%}); {self.always_takers:.1%} always take the treatment, and "
            f"{self.never_takers:.1%} never do."
        )
        table = self.profile.to_string(float_format="{:.4g}".format).splitlines()
        return [headline, *(table if len(self.profile) else []), *self.share.diagnostics.lines()]

    def to_frame(self) -> pd.DataFrame:
        return self.profile.copy()

    def to_dict(self) -> Json:
        return dict(plain(vars(self) | {"share": self.share.to_dict()}))


@dataclass(frozen=True, repr=False)
class Agreement(Result):
    """A test of spare instruments. A small `pvalue` says that they give different answers; a large
    one does not show that they are sound, since all may err alike."""

    statistic: float
    degrees_of_freedom: int
    pvalue: float

    def lines(self) -> list[str]:
        size = f"χ² = {self.statistic:.1f} on {self.degrees_of_freedom} d.f."
        return [f"Test that the instruments agree: {pvalue_text(self.pvalue)} ({size})."]

    def to_dict(self) -> Json:
        return dict(vars(self))
