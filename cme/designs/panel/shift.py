"""Does the mix of rows in the treated units shift at their start, so that it moves the outcome?

The test is the same difference in differences, of the part of the outcome that the mix explains.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.designs.panel.averages import Averager
from cme.designs.panel.checks import PRETREND_LEVEL
from cme.designs.panel.cohort import Comparisons, compare_by_lag
from cme.designs.panel.long import LongTable
from cme.findings import Finding
from cme.results.estimate import Estimate
from cme.results.joint import largest_gap

LEAST_SHIFT = 0.5  # in the effect's standard errors: a 95% interval survives a smaller bias


def shifting_mix(
    long: LongTable, averager: Averager, by_lag: Comparisons, *, seed: int
) -> list[Finding]:
    """A finding, if the shift is beyond chance, and is large enough to matter to the average effect
    or to that of one lag. `by_lag` holds the outcome's own sums."""
    if not long.mix.varying:
        return []
    assert averager.context is not None
    panel = replace(averager.panel, y=long.cells.means(long.mix.explained(long.y[:, 0])))
    weights_alone = replace(averager.context, paths=np.zeros(panel.y.shape))
    lags, mix_by_lag = compare_by_lag(panel, weights_alone)
    of_mix = replace(averager, panel=panel, context=None)

    later = lags[(lags >= 0) & by_lag.treated.any(axis=0)]
    shifts: list[Estimate] = []
    is_large = []
    for columns in lags >= 0, *(lags == lag for lag in later):
        effect = averager.estimate(by_lag.total(columns), "effect")
        if effect.reliable or not shifts:  # the average, and the lags with enough units
            shifts.append(of_mix.estimate(mix_by_lag.total(columns), "shift"))
            is_large.append(abs(shifts[-1].value) > LEAST_SHIFT * effect.stderr)
    if not any(is_large) or not largest_gap(shifts, seed=seed).pvalue < PRETREND_LEVEL:
        return []
    problem = (
        "After they start, the treated units' mix of rows shifts against the others', in "
        f"{', '.join(map(repr, long.mix.varying))}. That alone moves their mean outcome by about "
        f"{shifts[0].value:.2g}, which passes for an effect. Make each kind of row in a unit a "
        "unit of its own, with the original as its group. If the treatment caused the shift and it "
        "should count, leave out the columns that differ within a unit and period."
    )
    return [Finding("shifting_mix", problem)]
