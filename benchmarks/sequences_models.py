"""Does DeconfoundingModel find the true worth of the strong action, and the confounder?"""

from __future__ import annotations

from typing import Any

import numpy as np
from _sequences import PAPER_WORLDS, TABLES, Run, by_figure, each, options, print_table, strata_auc

WITH_TWINS = ["pendulum", "cartpole"]


def measure(run: Run) -> dict[str, Any]:
    """One seed's figures."""
    model, test, tables = run.model(), run.test, run.simulator.confounding
    strong, weak, original = run.treatments()
    contrast = model.contrast(test.data, strong, weak)
    low, high = contrast.interval()
    confounded = len(tables.prior) > 1
    posteriors = model.confounder_posterior(test.data), test.oracle_posterior
    found, oracle = (strata_auc(test.confounder, p) if confounded else np.nan for p in posteriors)
    failed = [check.name for check in model.diagnostics_.checks if not check.passed]
    return {
        "truth": tables.contrast,
        "contrast": contrast.value - original,
        "stderr": contrast.stderr,
        "covered": low <= tables.contrast + original <= high,
        "vanilla": run.contrast(run.model(vanilla=True)) if run.world in WITH_TWINS else None,
        "auc": found,
        "oracle": oracle,
        "warned": ", ".join(failed) if model.diagnostics_.identified else "no strata",
    } | run.costs["model"]


def main() -> None:
    args = options(__doc__, [*PAPER_WORLDS, *TABLES])
    rows = []
    for world in args.worlds:
        seeds = [measure(Run(world, seed, args)) for seed in args.seeds]
        got = by_figure(seeds)
        rows.append(
            {
                "World": world,
                "Truth": f"{got['truth'][0]:+.2f}",
                "Contrast": each(got["contrast"], "+.2f"),
                "Standard error": f"{np.mean(got['stderr']):.2f}",
                "Covered": sum(got["covered"]),
                "One stratum": "" if None in got["vanilla"] else each(got["vanilla"], "+.2f"),
                "AUC": each(got["auc"], ".3f").replace("nan", "–"),
                "Oracle's AUC": each(got["oracle"], ".3f").replace("nan", "–"),
                "Warnings": " / ".join(names or "none" for names in got["warned"]),
                "CPU seconds": each(got["seconds"], ".0f"),
            }
        )
    print_table("The contrast of the extra reward", rows)


if __name__ == "__main__":
    main()
