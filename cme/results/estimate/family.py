"""Several estimates, as a table and with intervals that hold for all at once."""

from __future__ import annotations

import html
from collections.abc import Mapping
from math import inf

import pandas as pd

from cme.data.columns import Label
from cme.inference.bootstrap import draw_peaks, pointwise_level
from cme.results.display import Json, check_level, printable
from cme.results.estimate.equality import EqualityTest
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
        each = float(check_level(level)) ** (1 / max(len(self), 1))
        scores = [estimate.by_row for estimate in self.values() if estimate.by_row]
        if any(estimate.is_anytime for estimate in self.values()):
            each = 1 - (1 - level) / len(self)
        elif len(scores) == len(self) > 0 and all(s.units.matches(scores[0].units) for s in scores):
            each = min(each, pointwise_level(draw_peaks(scores, seed=0), level))
        rows = [(e.value, *e.interval(each), e.diagnostics.reliable) for e in self.values()]
        return pd.DataFrame(rows, list(self), ["value", "lower", "upper", "reliable"])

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
