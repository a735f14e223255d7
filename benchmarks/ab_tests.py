"""A/B tests: false alarms under peeking, and the power of tests of the planned size."""

from __future__ import annotations

import argparse
import warnings
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from _common import run_parts, seeds, show
from scipy.special import expit

from cme import Estimate, Scores, TreatmentEffect

LOOKS = 100
PILOT_ROWS = 4_000
TESTS_A_PILOT = 10
EFFECTS = {"normal": 0.08, "conversion": 0.03, "revenue": 0.1}  # that the tests of power plan for


def experiment(outcome: str, n: int, effect: float, rng: np.random.Generator) -> pd.DataFrame:
    """An even split. `before` is known beforehand, and predicts the outcome."""
    before, treated = rng.normal(size=n), rng.random(n) < 0.5
    if outcome == "normal":
        y = 0.8 * before + 0.6 * rng.normal(size=n) + effect * treated
    elif outcome == "conversion":  # about 7% convert
        y = rng.random(n) < expit(before - 3) + effect * treated
    else:  # a fifth buy, for a log-normal amount
        buys = rng.random(n) < 0.2
        y = buys * (np.exp(0.5 * before + 0.8 * rng.normal(size=n)) + effect * treated / 0.2)
    return pd.DataFrame({"before": before, "treated": treated, "y": 1.0 * y})


def analyse(log: pd.DataFrame, adjusted: bool) -> Estimate:
    context = log[["before"]] if adjusted else None
    model = TreatmentEffect(random_state=0)
    with warnings.catch_warnings(action="ignore"):  # the estimate carries them
        return model.fit(context, log.y, treatment=log.treated, randomized=True).effect_


def finds_effect(estimate: Estimate) -> bool:
    """At the 5% level, even where the estimate is marked as not reliable."""
    return estimate.pvalue <= 0.05


def difference_of_means(log: pd.DataFrame) -> Estimate:
    """From the scores alone, with no fit: fast enough for thousands of tests."""
    scores, treated = Scores.of(log.y.to_numpy()), log.treated.to_numpy()
    return Estimate.of(scores.within(treated)) - Estimate.of(scores.within(~treated))


def peeking(options: argparse.Namespace) -> None:
    """A/A tests, analysed anew at evenly spaced looks."""
    planned, looks = (400, 2) if options.quick else (10_000, LOOKS)
    rows: list[dict[str, Any]] = []
    for outcome, seed in product(EFFECTS, seeds(options, 1_000)):
        log = experiment(outcome, planned, effect=0, rng=np.random.default_rng(seed))
        found = [difference_of_means(log[: k * planned // looks]) for k in range(1, looks + 1)]
        last = found[-1]
        rows.append(
            {
                "outcome": outcome,
                "one look": finds_effect(last),
                "every look": any(map(finds_effect, found)),
                "every look, anytime": any(finds_effect(each.anytime()) for each in found),
                "width": np.ptp(last.interval(anytime=True)) / np.ptp(last.interval()),
            }
        )
    runs = pd.DataFrame(rows).groupby("outcome", sort=False)
    table = runs.mean().assign(widest=runs.width.max())
    show("The share of A/A tests that find an effect", table)


def power(options: argparse.Namespace) -> None:
    """A pilot with no effect plans for a power of 80%, and fresh tests of that size are run."""
    pilot_rows, tests = (600, 1) if options.quick else (PILOT_ROWS, TESTS_A_PILOT)
    rows = []
    for outcome, effect in EFFECTS.items():
        effect *= 3 if options.quick else 1
        for adjusted in (False, True):
            for seed in seeds(options, 30):
                rng = np.random.default_rng(seed)
                pilot = analyse(experiment(outcome, pilot_rows, 0, rng), adjusted)
                if not pilot.diagnostics.reliable:
                    continue
                size = pilot.sample_size(detect=effect, power=0.8)
                for _ in range(tests):
                    found = finds_effect(analyse(experiment(outcome, size, effect, rng), adjusted))
                    name = outcome + ", adjusted" * adjusted
                    rows.append({"outcome": name, "planned rows": size, "power": found})
    runs = pd.DataFrame(rows).groupby("outcome", sort=False)
    show("Tests of the size planned for a power of 0.8", runs.mean().assign(tests=runs.size()))


if __name__ == "__main__":
    run_parts(__doc__, {"peeking": peeking, "power": power})
