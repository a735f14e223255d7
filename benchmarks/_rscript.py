"""Runs a peer that is written in R. It needs `Rscript` on the path, and the peer's package."""

from __future__ import annotations

import subprocess
from typing import NamedTuple

import pandas as pd

TEMPLATE = """
suppressMessages(library({package}))
data <- read.csv(file("stdin"))
start <- proc.time()
found <- tryCatch(suppressWarnings({{ {code} }}), error = function(e) c(NaN, NaN))
cat(sprintf("%.10g", c(found, sum((proc.time() - start)[1:2]))))
"""


class PeerAnswer(NamedTuple):
    """The `value` is NaN where the peer gave none. `seconds` are of the CPU, once R runs."""

    value: float
    stderr: float
    seconds: float

    def record(self, truth: float) -> dict[str, float]:
        """As `_common.record` has it, but that a peer is `reliable` whenever it answers."""
        error = self.value - truth
        return {
            "error": error,
            "stderr": self.stderr,
            "covers": abs(error) <= 1.96 * self.stderr,
            "reliable": error == error,
            "seconds": self.seconds,
        }


def run_r(package: str, code: str, data: pd.DataFrame) -> PeerAnswer:
    """The `code` reads the frame `data`, and ends with a value and its standard error."""
    printed = subprocess.run(
        ["Rscript", "-e", TEMPLATE.format(package=package, code=code)],
        input=data.to_csv(index=False),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    return PeerAnswer(*(float(word.replace("NA", "nan")) for word in printed.split()[-3:]))


def as_numbers(X: pd.DataFrame, most_levels: int) -> pd.DataFrame:
    """Columns x0, x1 and so on. A category gets an indicator for each of its commonest levels."""
    parts = [X.select_dtypes("number")]
    for _, column in X.select_dtypes(exclude="number").items():
        common = column.value_counts().index[1 : most_levels + 1]
        parts += [column == level for level in common]
    table = pd.concat(parts, axis=1).astype(float)
    return table.set_axis([f"x{j}" for j in range(table.shape[1])], axis=1)
