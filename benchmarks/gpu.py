"""The GPU against the CPU on the same data: time, and the difference in the answer."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
from _common import parser, show
from speed import measure

from cme import CounterfactualMeanEmbedding, PolicyEvaluator, mmd_test
from cme.compute.backend import Backend
from cme.policies import SoftmaxPolicy
from evaluation.simulated.discrete import Smooth


def main() -> None:
    options, world = parser(__doc__, []).parse_args(), Smooth(20, 10)
    n = 400 if options.quick else 1_000_000
    log, devices = world.draw(n, 0), ["cpu", "cuda"]
    try:
        Backend.of(None, "cuda")
    except ValueError as error:
        print(error)
        if not options.quick:
            raise SystemExit(1) from None
        devices.remove("cuda")

    def solve(device: str) -> float:
        core = CounterfactualMeanEmbedding(ridge=1e-5, random_state=0, device=device)
        return float(core.fit(log.X, log.y).embed(log.X[: n // 10] + 0.1).expectation())

    def fitted(device: str) -> PolicyEvaluator:
        return PolicyEvaluator("kernel", random_state=0, device=device).fit(
            log.X, log.y, log.action
        )

    def test(device: str) -> float:
        return mmd_test(*np.split(log.X[: n // 10], 2), 0, device=device).statistic

    jobs = {
        "low-rank solve": solve,
        "evaluation": lambda device: fitted(device).evaluate(world.target).value,
        "gradient": lambda device: fitted(device).gradient(SoftmaxPolicy(np.zeros((20, 10))))[0, 0],
        "mmd_test": test,
    }
    if "cuda" in devices:
        solve("cuda")  # CuPy compiles its kernels on first use
    rows = []
    for name, job in jobs.items():
        for device in devices:
            cost, answer = measure(partial(job, device))
            rows.append(
                {
                    "job": name,
                    "device": device,
                    "seconds": cost["seconds"],
                    "answer": f"{answer:.6g}",
                }
            )
    show(f"{n:,} rows of 20 columns", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
