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
    stderr: float
    """Infinite where the log lacks one of the actions in some stratum, or in many states."""
    warnings: tuple[str, ...] = ()
    """That, and the model's own: where there are any, the interval may miss the truth."""

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """A normal confidence interval."""
        check_scalar(level, "level", Real, min_val=0, max_val=1, include_boundaries="neither")
        half = float(norm.ppf((1 + level) / 2)) * self.stderr
        return self.value - half, self.value + half

    def __str__(self) -> str:
        head = "{:+.3g} (95% interval {:+.3g} to {:+.3g})".format(self.value, *self.interval())
        if np.isinf(self.stderr):
            head = f"{self.value:+.3g} is a guess, with no interval"
        return "\n".join([head, *self.warnings])
