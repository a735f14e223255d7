"""Whether an episode that skips a step may be counted as cut off there.

That takes the gap to say nothing, beyond the state, about what follows. The rows after the gaps are
left out of the estimate, but they can test this.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import chdtri

from cme.actions import Continuous, Discrete
from cme.compute.ridge import Ridge
from cme.data.log import Log
from cme.data.timeline import Chronology
from cme.designs.sequential.endings import CHANCE
from cme.findings import Finding

TESTED_ROWS = 20_000
LEAST_SHARE = 0.005  # of an outcome's variance: a linear adjustment may leave less by its misfit


def informative_gaps(
    rows: Log,
    space: Discrete | Continuous,
    time: Chronology,
    *,
    horizon: int,
    rng: np.random.Generator,
) -> list[Finding]:
    """A finding, if rows after a gap end their episodes, or earn, unlike other rows at their step.

    These are score tests of Σ g r, for g the mark of being after a gap and r the ending or the
    reward. Both are residuals, given the step, the context and the action. The
    variance is the larger of the robust one and the plain one.
    """
    later = time.after_gaps
    if not len(later.rows):
        return []
    step = np.append(time.step, later.step)
    tested = rng.permutation(np.flatnonzero(step <= horizon))[:TESTED_ROWS]
    is_later = tested >= len(time.order)
    table_rows = np.append(time.order, later.rows)[tested]
    is_first = np.append(np.zeros(len(time.order), bool), later.is_first)[tested]
    terminal = np.append(time.terminal, later.terminal)[tested]

    def within_steps(*columns: np.ndarray) -> np.ndarray:
        frame = pd.DataFrame(np.column_stack(columns).astype(float))
        return np.asarray(frame - frame.groupby(step[tested]).transform("mean"))

    actions = space.indicators(rows.action[table_rows])
    x = within_steps(rows.encoder(rows.table.take(table_rows)), actions)
    values = within_steps(is_first, is_later, terminal, rows.y[table_rows, 0])
    residuals = values - x @ Ridge.factor(x.T @ x, 1.0).solve(x.T @ values)
    gaps, outcomes = np.hsplit(residuals, 2)
    squared_scores = (gaps.T @ outcomes) ** 2
    sizes = np.outer(np.sum(gaps**2, axis=0), np.sum(values[:, 2:] ** 2, axis=0))
    variances = np.maximum((gaps**2).T @ outcomes**2, sizes / len(tested))
    limits = np.maximum(chdtri(1, CHANCE) * variances, LEAST_SHARE * sizes)
    endings_differ, rewards_differ = np.any(squared_scores > limits, axis=0)
    if not (endings_differ or rewards_differ):
        return []
    problem = (
        f"A skipped step foretells {'whether an episode ends' if endings_differ else 'the rewards'}"
        ", beyond what the context says, so leaving out the rows after it biases the answer. Add a "
        "row for each missed step, with a column that marks it as missed."
    )
    return [Finding("informative_gaps", problem)]
