"""Whether a panel can speak for an effect."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.checks.size import MIN_EVENTS, MIN_GROUPS, few_events
from cme.checks.tails import heavy_tail
from cme.data.leaks import copies
from cme.data.suspects import odd_outcomes
from cme.designs.panel.cohort import Comparisons
from cme.designs.panel.long import LongTable
from cme.designs.panel.table import FEWEST_CONTROLS, Panel
from cme.errors import Argument, InputError
from cme.findings import Finding
from cme.inference.scores import Scores
from cme.results.events import Pretrend

PRETREND_LEVEL = 0.02  # parallel trends are marked unreliable this often
MOST_DOUBTFUL = 0.1  # of the treated in one lag or cohort, whose start is not known
RANKED_ROWS = 20_000  # enough to see that a column is the outcome


def likely_mistakes(long: LongTable) -> list[Finding]:
    """What looks like a mistake in the user's table."""
    return [*odd_outcomes(long.y), *_outcome_in_context(long.frame, long.y[:, 0])]


def _outcome_in_context(frame: pd.DataFrame, y: np.ndarray) -> list[Finding]:
    """A finding, if a column is the (n,) outcome on any scale, such as its logarithm. It would
    match the units on their first outcomes, and the two sides then regress to different means."""
    some = slice(None, None, 1 + len(y) // RANKED_ROWS)
    for name, column in frame.iloc[some].select_dtypes(["number", "bool"]).items():
        values = column.to_numpy(float, na_value=np.nan)
        is_known = np.isfinite(values + y[some])
        if copies(values[is_known, None], y[some][is_known]).any():
            problem = (
                f"Column {name!r} of the context is the outcome itself. Units matched on its first "
                "value drift back to their own means, which passes for an effect. Leave it out. If "
                "that first value did decide who starts, repeat it on all of a unit's rows."
            )
            return [Finding("outcome_in_context", problem)]
    return []


def refuse_without_contrast(panel: Panel) -> None:
    """Some units must start after the first period, while others are still untreated."""
    if not panel.starts:
        raise no_contrast()
    if panel.against_never and np.sum(panel.start == len(panel.periods)) < FEWEST_CONTROLS:
        problem = f"Fewer than {FEWEST_CONTROLS} units are never treated. Pass "
        raise InputError(problem, Argument("controls", "not_yet"), ".")
    if np.sum(panel.start > panel.starts[0]) < FEWEST_CONTROLS:
        raise InputError(
            f"Fewer than {FEWEST_CONTROLS} units are still untreated when the first ones start, so "
            "the treatment cannot be told from the passing of time. Add units that start later, "
            "or never.",
            argument="treatment",
        )


def no_contrast() -> InputError:
    return InputError(
        "No unit starts its ",
        Argument("treatment"),
        " after a period in which it was seen, while two others are still untreated. "
        "Mark only the periods from each unit's start on, and not all of its rows.",
    )


def few_units(sizes: dict[str, float]) -> list[Finding]:
    """`sizes` holds the effective number of independent units on each side."""
    return [
        Finding(
            f"few_{side}_units",
            f"The answer rests on the equivalent of under {MIN_GROUPS} independent {side} units, "
            "too few to measure its error.",
        )
        for side, size in sizes.items()
        if size < MIN_GROUPS
    ]


def few_changes(panel: Panel, sums: Comparisons, scores: Scores) -> list[Finding]:
    """Whether an average hangs on a few units' changes, because the outcome seldom moves or has a
    very heavy tail. These are the one-step checks, with a unit's mean change as its outcome."""
    n_comparisons = sums.treated / panel.weights + sums.controls
    is_used = n_comparisons > 0
    changes = sums.changes[is_used] / n_comparisons[is_used]
    for side, weights in ("treated", sums.treated), ("control", sums.matching):
        if few_events(changes, weights[is_used]):
            problem = (
                f"The outcome changes in the equivalent of under {MIN_EVENTS} {side} units, too "
                "few for the interval to be trusted. Add units, or use a more frequent outcome."
            )
            return [Finding("few_events", problem)]
    return heavy_tail(np.abs(changes), scores)  # a large outcome is a rise, and then a fall


def doubtful_starts(panel: Panel, sums: Comparisons) -> list[Finding]:
    """A finding, if many of the treated in the `sums` may belong to another lag or cohort."""
    share = sums.treated[panel.is_start_doubtful].sum() / sums.treated.sum()
    if share <= MOST_DOUBTFUL:
        return []
    problem = (
        f"{share:.0%} of these treated units have no row just before their first treated one, so "
        "they may have started earlier. Add the absent rows, with their treatment and a missing "
        "outcome."
    )
    return [Finding("doubtful_starts", problem)]


def diverging(test: Pretrend) -> list[Finding]:
    """A finding, if the test of earlier trends rejects."""
    if not test.pvalue < PRETREND_LEVEL:
        return []
    problem = (
        f"The treated units were already moving apart from the others before they started (p = "
        f"{test.pvalue:.2g}), so some of this is that trend. Add the columns that set them apart."
    )
    return [Finding("pretrend", problem)]


def left_out(panel: Panel, after: Comparisons) -> list[str]:
    """A note of the treated unit-periods that have no part in the sums `after` the start."""
    is_on = np.arange(len(panel.periods)) >= panel.start[:, None]
    total = int(np.sum(is_on & ~np.isnan(panel.y)))
    unused = total - round(np.sum(after.treated / panel.weights))
    if not unused:
        return []
    return [
        f"{unused:,} of the {total:,} treated unit-periods are left out: the unit was not seen "
        "just before its start, or no others were still untreated."
    ]
