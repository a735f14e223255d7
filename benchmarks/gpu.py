"""The GPU against the CPU on the same data: time, and the difference in the answer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from _common import parser, show
from speed import measure

from cme import CounterfactualMeanEmbedding, PolicyEvaluator, TreatmentEffect, mmd_test
from cme.compute.backend import Backend
from cme.policies import GaussianPolicy, SoftmaxPolicy
from evaluation.simulated.discrete import Smooth

WORLD = Smooth(20, 10)
QUICK_ROWS, WARM_ROWS = 300, 200_000


@cache
def log_of(n: int) -> Any:
    return WORLD.draw(n, 0)


def evaluator(n: int, device: str) -> PolicyEvaluator:
    log = log_of(n)
    return PolicyEvaluator(random_state=0, device=device).fit(log.X, log.y, log.action)


def policy_value(n: int, device: str) -> float:
    return evaluator(n, device).evaluate(WORLD.target).value


def gradient(n: int, device: str) -> float:
    return evaluator(n, device).gradient(SoftmaxPolicy(np.zeros((20, 10))))[0, 0]


def average_effect(n: int, device: str) -> float:
    log = log_of(n)
    return (
        TreatmentEffect(random_state=0, device=device)
        .fit(log.X, log.y, log.action % 2)
        .effect_.value
    )


def dose_policy(n: int, device: str) -> float:
    log = log_of(n)
    dose = log.X[:, 0] / 3 + np.random.default_rng(1).standard_normal(n)
    fitted = PolicyEvaluator(random_state=0, device=device).fit(log.X, log.y + np.sin(dose), dose)
    return fitted.evaluate(GaussianPolicy(np.full(20, 0.05), 0.5)).value


def embedding(n: int, device: str, rank: int | None) -> float:
    log = log_of(n)
    core = CounterfactualMeanEmbedding(ridge=1e-5, rank=rank, random_state=0, device=device)
    return float(core.fit(log.X, log.y).embed(log.X[: n // 10] + 0.1).expectation())


def two_samples(n: int, device: str) -> float:
    return mmd_test(*np.split(log_of(n).X, 2), random_state=0, device=device).statistic


JOBS: dict[str, tuple[Callable[[int, str], float], int]] = {
    "embedding, exact": (partial(embedding, rank=None), 15_000),
    "embedding, rank 2,000": (partial(embedding, rank=2000), 1_000_000),
    "mmd_test": (two_samples, 1_000_000),
    "average effect": (average_effect, 1_000_000),
    "dose policy": (dose_policy, 1_000_000),
    "gradient": (gradient, 1_000_000),
    "policy value": (policy_value, 1_000_000),
    "policy value, longer": (policy_value, 5_000_000),
}


def race(job: Callable[[int, str], float], n: int, devices: list[str]) -> dict[str, Any]:
    """Wall seconds on each device. The data start on the host, so the transfers count."""
    log_of(n)
    if "cuda" in devices:
        job(min(n, WARM_ROWS), "cuda")  # CuPy compiles its kernels on first use
    runs = [measure(partial(job, n, device)) for device in devices]
    (on_cpu, cpu_answer), (on_gpu, gpu_answer) = runs[0], runs[-1]
    return {
        "rows": n,
        "CPU": on_cpu["seconds"],
        "GPU": on_gpu["seconds"],
        "ratio": on_cpu["seconds"] / on_gpu["seconds"],
        "the CPU's answer": f"{cpu_answer:.5g}",
        "the GPU's": f"{gpu_answer:.5g}",
    }


def main() -> None:
    options = parser(__doc__, JOBS).parse_args()
    try:
        Backend.of(None, "cuda")
        devices = ["cpu", "cuda"]
    except ValueError as error:
        if not options.quick:
            raise SystemExit(error) from None
        devices = ["cpu"]  # shows that the jobs run
    rows = []
    for name in options.only or JOBS:
        job, n = JOBS[name]
        rows.append({"job": name} | race(job, QUICK_ROWS if options.quick else n, devices))
        print(rows[-1], file=sys.stderr)
    show("Seconds on each device, with 20 columns", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
