"""What one action is worth over another."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy.stats import norm
from sklearn.utils import check_scalar


@dataclass(frozen=True)
class Contrast:
    """The mean do-reward of one action minus another's. It takes states and strata as given."""

    value: float
    """The mean over the log's steps of E[r | z, do(action)] − E[r | z, do(baseline)]."""
    stderr: float
    """The standard error. It is infinite where the log lacks one of the actions in some stratum,
    or in many states."""
    warnings: tuple[str, ...] = ()
    """Of a lacking action, or of the model's assumptions. If any, the interval may be wrong."""

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The normal confidence interval at `level`."""
        check_scalar(level, "level", Real, min_val=0, max_val=1, include_boundaries="neither")
        half = float(norm.ppf((1 + level) / 2)) * self.stderr
        return self.value - half, self.value + half

    def __str__(self) -> str:
        low, high = self.interval()
        head = f"{self.value:+.3g} (95% interval {low:+.3g} to {high:+.3g})"
        if np.isinf(self.stderr):
            head = f"{self.value:+.3g} is a guess, with no interval"
        return "\n".join([head, *self.warnings])
