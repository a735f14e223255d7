"""What would hold a GPU back, counted without one: the host's share of an evaluation's time, and
how often it waits for the device. The device is array-api-strict's second, which is NumPy."""

from __future__ import annotations

import cProfile
import pstats
import time

import array_api_strict
import pandas as pd
from _common import parser, show

from cme import PolicyEvaluator
from cme.compute.backend import Backend
from evaluation.simulated.discrete import Smooth


def count(n: int, outcome_model: str) -> dict[str, object]:
    world = Smooth(20, 10)
    log, device = world.draw(n, 0), array_api_strict.Device("device1")
    X, policy = Backend(array_api_strict.empty(0, device=device)).put(log.X), world.target(log.X)
    with cProfile.Profile(time.process_time) as profile:
        PolicyEvaluator(outcome_model, random_state=0).fit(X, log.y, log.action).evaluate(policy)
    stats, on_device, waits = pstats.Stats(profile), 0.0, 0
    for (file, _, name), (_, calls, _, _, callers) in stats.stats.items():
        waits += calls * ("from_dlpack" in name)  # every copy to the host
        if "array_api_strict" in file:
            on_device += sum(c[3] for at, c in callers.items() if "array_api_strict" not in at[0])
    host = stats.total_tt - on_device
    shares = {"the host's": host, "host's share": host / stats.total_tt, "waits": waits}
    return {"rows": n, "outcome model": outcome_model, "CPU seconds": stats.total_tt} | shares


if __name__ == "__main__":
    quick = parser(__doc__, []).parse_args().quick
    cases = [(1_000_000, "auto"), (1_000_000, "kernel"), (5_000_000, "auto")]
    cases = [(300, "kernel")] if quick else cases
    show("An evaluation with 20 columns and 10 actions", pd.DataFrame([count(*c) for c in cases]))
