"""What the benchmark scripts share: their arguments, their summaries and their tables."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cme import Estimate

USUAL = ["RMSE", "bias", "stderr", "coverage", "reliable"]  # of the columns of `summarise`


def parser(description: str | None, parts: Iterable[str]) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--quick", action="store_true", help="a tiny size, to see that it runs")
    arguments.add_argument("--data", type=Path, help="the folder of public data sets")
    arguments.add_argument("--seeds", type=int, help="runs a world, in place of the default")
    arguments.add_argument("--first-seed", type=int, default=0, help="moves worlds and draws")
    arguments.add_argument("--only", nargs="+", choices=list(parts), help="run just these parts")
    return arguments


def run_parts(description: str | None, parts: dict[str, Callable[[Any], None]]) -> None:
    options = parser(description, parts).parse_args()
    for name in options.only or parts:
        parts[name](options)


def seeds(options: argparse.Namespace, default: int) -> range:
    count = 1 if options.quick else options.seeds or default
    return range(options.first_seed, options.first_seed + count)


def record(estimate: Estimate, truth: float, /, **labels: Any) -> dict[str, Any]:
    low, high = estimate.interval()
    return labels | {
        "error": estimate.value - truth,
        "stderr": estimate.stderr,
        "covers": low <= truth <= high,
        "reliable": estimate.diagnostics.reliable,
    }


def rmse(errors: Any) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def geometric_mean(values: Any) -> float:
    return float(np.exp(np.mean(np.log(values))))


def summarise(runs: pd.DataFrame) -> pd.Series:
    reliable = runs[runs.reliable.astype(bool)]
    return pd.Series(
        {
            "runs": len(runs),
            "RMSE": rmse(runs.error),
            "bias": runs.error.mean(),
            "stderr": runs.stderr.mean(),
            "coverage": runs.covers.mean(),
            "reliable": runs.reliable.mean(),
            "coverage if reliable": reliable.covers.mean() if len(reliable) else np.nan,
        }
    )


def show(title: str, table: pd.DataFrame) -> None:
    """Prints a Markdown table."""

    def cell(value: Any) -> str:
        if isinstance(value, int) and not isinstance(value, bool):
            return f"{value:,}"
        if not isinstance(value, float):
            return str(value)
        return "" if np.isnan(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    table = table.reset_index() if any(table.index.names) else table
    rows = [list(table.columns), *table.astype(object).to_numpy()]
    header, *lines = ("| " + " | ".join(map(cell, row)) + " |" for row in rows)
    print(f"\n{title}\n", header, "|---" * table.shape[1] + "|", *lines, sep="\n", flush=True)
