"""Risk and odds ratios, for an outcome of yes or no."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cme import Estimate
from evaluation.report.blocks import Table
from evaluation.report.text import wording
from evaluation.report.text.units import PERCENT
from evaluation.report.text.verdicts import Comparison, compared

_JSON_KEYS = ("value", "stderr", "interval", "simultaneous_interval", "reliable", "warnings")


@dataclass(frozen=True)
class Ratios:
    """For pairs of a rate p and its reference q, by the name of the rate.

    Attributes:
        rates: The pairs (p, q).
        risk: p / q. It is absent where either rate is 0.
        odds: (p / (1 − p)) / (q / (1 − q)). It is absent where either rate is 0 or 1.
    """

    rates: Mapping[str, tuple[Estimate, Estimate]]
    risk: dict[str, Comparison]
    odds: dict[str, Comparison]

    @classmethod
    def of(cls, rates: Mapping[str, tuple[Estimate, Estimate]]) -> Ratios:
        risk, odds = {}, {}
        for name, (rate, reference) in rates.items():
            with suppress(ValueError):  # a rate of 0 or 1
                risk[name] = rate / reference
                odds[name] = rate.odds() / reference.odds()
        return cls(rates, risk=compared(risk), odds=compared(odds))

    def to_dict(self, name: str) -> dict[str, Any]:
        """Both ratios of one pair. They have no verdict, since the difference gives that."""
        return {"risk_ratio": _data(self.risk.get(name)), "odds_ratio": _data(self.odds.get(name))}

    def tables(self, heading: str, against: str) -> list[Table]:
        """A table, if any ratio is reliable.

        `heading` stands over the rates' names, and `against` names the reference.
        """
        if not any(ratio.estimate.reliable for ratio in self.risk.values()):
            return []
        rows = [
            [
                name,
                wording.number(rate, unit=PERCENT),
                wording.number(reference, unit=PERCENT),
                _cell(self.risk.get(name)),
                _cell(self.odds.get(name)),
            ]
            for name, (rate, reference) in self.rates.items()
        ]
        caption = f"Ratios to {against}, with 95% intervals"
        if len(rows) > 1:
            caption += f", which hold for all {len(rows)} at once"
        caption += ". The odds are those of the whole population, not those within a context."
        if any(wording.UNRELIABLE in row for row in rows):
            caption += " A ratio is also unreliable if the interval of either rate reaches 0."
        return [Table([heading, "Rate", "Baseline", "Risk ratio", "Odds ratio"], rows, caption)]


def _data(ratio: Comparison | None) -> dict[str, Any] | None:
    if ratio is None:
        return None
    data = ratio.to_dict()
    return {key: data[key] for key in _JSON_KEYS}


def _cell(ratio: Comparison | None) -> str:
    if ratio is None:
        return "none"
    if not ratio.estimate.reliable:
        return wording.UNRELIABLE
    return wording.plus_minus(ratio.estimate, ratio.interval)
