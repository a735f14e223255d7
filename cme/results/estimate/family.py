"""Several estimates, as a table and with intervals that hold for all at once."""

from __future__ import annotations

import html
from collections.abc import Mapping
from math import inf

import pandas as pd

from cme.data.columns import Label
from cme.inference.bootstrap import draw_peaks, pointwise_level
from cme.results.display import Json, check_level, printable
from cme.results.estimate.equality import EqualityTest, paired_scores
from cme.results.estimate.single import Estimate


class Estimates(dict[Label, Estimate]):
    """Estimates by name: a dict that prints as a table."""

    def __init__(self, estimates: Mapping[Label, Estimate] = {}) -> None:
        super().__init__(estimates)

    def to_dict(self) -> Json:
        return {str(name): estimate.to_dict() for name, estimate in self.items()}

    def to_frame(self) -> pd.DataFrame:
        frames = [estimate.to_frame() for estimate in self.values()]
        return pd.concat(frames).set_axis(list(self)) if frames else pd.DataFrame()

    def anytime(self) -> Estimates:
        """Each one's `Estimate.anytime`: for a log that is looked at again as it grows."""
        return Estimates({name: estimate.anytime() for name, estimate in self.items()})

    def simultaneous(self, level: float = 0.95) -> pd.DataFrame:
        """Intervals that all hold at once, so that the best of them may be picked.

        They allow for the correlation of estimates from one fit, and are otherwise Šidák's.
        Those of `anytime` estimates are Bonferroni's, and hold at every look too.
        """
        each = self._level_of_each(float(check_level(level)))
        rows = [(one.value, *one.interval(each), one.reliable) for one in self.values()]
        return pd.DataFrame(rows, index=list(self), columns=["value", "lower", "upper", "reliable"])

    def _level_of_each(self, level: float) -> float:
        """The level to give each interval, so that all hold at once at `level`."""
        if any(estimate.is_anytime for estimate in self.values()):
            return 1 - (1 - level) / len(self)
        sidak = float(level ** (1 / max(len(self), 1)))
        if scores := paired_scores(list(self.values())):
            return min(sidak, pointwise_level(draw_peaks(scores, seed=0), level))
        return sidak

    def equality(self) -> EqualityTest:
        """A test that the reliable ones are all equal. That one subgroup's effect is clear and
        another's is not does not show that they differ: this does."""
        if any(estimate.is_anytime for estimate in self.values()):
            raise ValueError("This test holds for one look. Subtract two anytime estimates.")
        usable = [each for each in self.values() if each.reliable and 0 < each.stderr < inf]
        if len(usable) < 2:
            raise ValueError("The test needs two or more reliable estimates, each with an error.")
        return EqualityTest.of(usable)

    def _shown(self) -> pd.DataFrame:
        shown = ["value", "lower", "upper", "reliable", "effective_sample_size"]
        return self.to_frame().filter(shown).rename(index=printable)

    def _assumptions(self) -> str:
        return " ".join(dict.fromkeys(e.diagnostics.assumption for e in self.values()))

    def __repr__(self) -> str:
        return f"{self._shown().to_string()}\n{printable(self._assumptions())}"

    def _repr_html_(self) -> str:
        table = self._shown().to_html(classes="tex2jax_ignore mathjax_ignore")
        return f"{table}<p>{html.escape(self._assumptions())}</p>"
