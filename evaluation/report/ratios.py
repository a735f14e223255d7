"""Risk and odds ratios, for an outcome of yes or no."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cme import Estimate
from evaluation.report import wording
from evaluation.report.blocks import Table
from evaluation.report.verdicts import Comparison, compared


@dataclass(frozen=True)
class Ratios:
    """By the name of the numerator. A rate of 0 has no ratio, and one of 1 has no odds."""

    rates: Mapping[str, tuple[Estimate, Estimate]]
    risk: dict[str, Comparison]
    odds: dict[str, Comparison]

    @classmethod
    def of(cls, rates: Mapping[str, tuple[Estimate, Estimate]]) -> Ratios:
        risk, odds = {}, {}
        for name, (rate, reference) in rates.items():
            with suppress(ValueError):
                risk[name] = rate / reference
                odds[name] = rate.odds() / reference.odds()
        return cls(rates, compared(risk), compared(odds))

    def to_dict(self, name: str) -> dict[str, Any]:
        """With no verdict, which is the difference's to give."""
        ratios = {"risk_ratio": self.risk.get(name), "odds_ratio": self.odds.get(name)}
        kept = "value", "stderr", "interval", "simultaneous_interval", "reliable", "warnings"
        return {key: r and {k: r.to_dict()[k] for k in kept} for key, r in ratios.items()}

    def table(self, heading: str, against: str) -> Table:
        def cell(ratio: Comparison | None) -> str:
            if ratio is None:
                return "none"
            if not ratio.estimate.diagnostics.reliable:
                return "NOT RELIABLE"
            return wording.plus_minus(ratio.estimate, ratio.interval)

        rows = [
            [name, *map(wording.number, pair), cell(self.risk.get(name)), cell(self.odds.get(name))]
            for name, pair in self.rates.items()
        ]
        joint = f", which hold for all {len(rows)} at once" * (len(rows) > 1)
        doubt = " A ratio is also not reliable if the interval of either rate reaches 0."
        return Table(
            [heading, "Rate", "Reference", "Risk ratio", "Odds ratio"],
            rows,
            f"Ratios to {against}, with 95% intervals{joint}. The odds are those of the whole "
            "population, not those within a context."
            + doubt
            * any("NOT RELIABLE" in row for row in rows),
        )
