"""Patients seen at a few visits, with one outcome at the last. The past matters in each world."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

TRUTH_PATIENTS = 400_000


@dataclass(frozen=True)
class Visits:
    """The treatment lowers a marker, and a high marker brings more treatment.

    Attributes:
        harm: What each dose takes off the outcome, beside its help through the last marker.
        trait: If not 0, a hidden trait of this spread moves the marker and the outcome, and the
            marker itself does nothing. With no `harm`, neither does the treatment.
        dropout: The chance of leaving after a visit. It rises with the marker and the doses so far.
    """

    n_visits: int = 6
    harm: float = 0.2
    trait: float = 0.0
    dropout: float = 0.0

    def draw(self, n: int, seed: int, always: int | None = None) -> pd.DataFrame:
        """A long table: patient, visit, marker, age, treated, outcome, and `last` visit or not.
        `chance` is the true probability of the patient's treatments and stay so far."""
        rng = np.random.default_rng(seed)
        hidden, age = self.trait * rng.standard_normal(n), rng.standard_normal(n)
        marker, doses = hidden + rng.standard_normal(n), np.zeros(n)
        treated, is_present, rows = np.zeros(n, int), np.ones(n, bool), []
        chance = np.ones(n)
        for visit in range(self.n_visits):
            propensity = expit(0.8 * marker + 0.3 * age + 0.5 * treated)
            treated = 1 * (rng.random(n) < propensity)
            chance = chance * np.where(treated, propensity, 1 - propensity)
            treated = treated if always is None else np.full(n, always)
            doses = doses + treated
            following = 0.5 * marker - 0.5 * treated + 0.5 * hidden + 0.7 * rng.standard_normal(n)
            is_last = visit == self.n_visits - 1
            health = -2 * hidden if self.trait else -following
            outcome = health - self.harm * doses + 0.3 * np.abs(age) + rng.standard_normal(n)
            table = {"patient": np.arange(n), "visit": visit, "marker": marker, "age": age}
            table |= {"treated": treated, "outcome": is_last * outcome, "last": is_last}
            rows.append(pd.DataFrame(table).assign(chance=chance)[is_present])
            hazard = 2 * self.dropout * expit(marker + 0.3 * doses - 0.5)
            leaves, chance = rng.random(n) < hazard, chance * (1 - hazard)
            marker, is_present = following, is_present & ~(leaves & (always is None))
        return pd.concat(rows, ignore_index=True)

    def effect(self) -> float:
        """Of always treating, against never."""
        totals = [self.draw(TRUTH_PATIENTS, 0, always).outcome.sum() for always in (1, 0)]
        return float(totals[0] - totals[1]) / TRUTH_PATIENTS
