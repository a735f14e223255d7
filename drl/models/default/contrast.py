"""What one action is worth over another."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from cme.findings import Finding
from cme.results.display import shown
from cme.results.estimate.single import Estimate


class Contrast(Estimate):
    """The mean over a log's steps of E[r | z, do(action)] − E[r | z, do(baseline)].

    It is a `cme.Estimate`, with `reliable`, `interval`, `verdict` and `to_frame`, and it takes
    arithmetic with numbers. `stderr` is infinite where the log lacks one of the actions in some
    stratum, or in many states. `bias_allowance` is its part for what more strata, or finer cells of
    a continuous action, would change.
    """

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """Of a lacking action, or of the model's assumptions."""
        return self.diagnostics.warnings

    def lines(self) -> list[str]:
        if np.isfinite(self.stderr):
            return super().lines()
        headline = f"{self.name}: {shown(self.value, 3)} is a guess, with no interval"
        return [headline, *self.diagnostics.lines()]

    @property
    def _scores(self) -> NoReturn:
        raise ValueError(
            "A contrast comes from a model, and has no score or weight for each row. To compare "
            "two actions, contrast them directly; for a distribution, use score_rollouts."
        )

    _details = _scores
