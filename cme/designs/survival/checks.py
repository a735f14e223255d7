"""Whether the follow-up can speak for an answer."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from cme.checks.size import MIN_EVENTS
from cme.data.columns import Label
from cme.data.leaks import ADVICE, EXPECTED, correlations
from cme.data.log import Log
from cme.designs.survival.arm import ArmHazards, Loss
from cme.designs.survival.follow_up import CENSORED, CODING, FollowUp
from cme.errors import Argument, InputError, Message
from cme.findings import Finding
from cme.inference.scores import effective_size

FEWEST_AT_RISK = 10  # with fewer, each event moves the curve by a tenth of its height
MOSTLY_FOLLOWED = 0.5  # above this share, few are at risk only because the rest had their events
SELDOM = 0.1  # of the arm's own chance of being uncensored
MOST_UNFOLLOWED = 0.05  # of the population: a guess on less seldom moves an answer past its error
TIED_AT_END = 10  # so many exits at the very last time are the end of the study
ACCRUES = 0.85  # a rank correlation with the time, which takes a hazard ratio over 10 an SD
FIRST_EXITS, IMMORTAL_LEVEL = 10, 1e-6  # of an arm, which show its early rate; and the test's level
RANKED_ROWS = 2_000  # enough to measure it


def refuse_unanswerable(follow_up: FollowUp, rows: np.ndarray, level: Label) -> None:
    """An arm, given as a mask, needs an event, and follow-up as far as the horizon."""
    time, is_event = follow_up.time[rows], follow_up.exit[rows] != CENSORED
    if not np.any(is_event & (time <= follow_up.horizon)):
        raise InputError(
            f"The arm {level!r} has no event up to time {follow_up.horizon:g}, in {len(time):,} "
            "rows, so its curve has no error to measure. Check the coding of ",
            Argument("event"),
            ", take a later horizon, or merge the arm with another.",
        )
    if time.max() < follow_up.horizon and not is_event[time == time.max()].all():
        raise InputError(
            Argument("horizon"),
            f" is {follow_up.horizon:g}, past all follow-up in the arm {level!r}, which ends at "
            f"{time.max():g}. Take an earlier one.",
        )


def miscoded(follow_up: FollowUp) -> list[Finding]:
    """A finding, if censoring seems to be coded as 1, and the event as 0 or 2."""
    is_event = follow_up.exit != CENSORED
    is_last = follow_up.time == follow_up.time.max()
    if is_event.all() and len(follow_up.causes) > 1:
        sign = f" has no 0, so no row is read as censored, and {follow_up.causes[0]} as an event."
    elif is_last.sum() >= TIED_AT_END and is_event[is_last].all():
        sign = (
            f" marks an event in all {is_last.sum():,} rows at the very last time. That looks like "
            "the end of the study, which is censoring."
        )
    else:
        return []
    return [Finding("event_coding", Message(Argument("event"), f"{sign} {CODING}"))]


def immortal_time(follow_up: FollowUp, rows: np.ndarray, level: Label) -> list[Finding]:
    """A finding, if an arm, given as a mask, loses no one at first while the others lose many.

    Say that m of the others exit before the arm's first exit, and k during its first j. If the
    arm's rate were any steady multiple of theirs, that would have the chance (k / (k + m))ʲ.
    The wait must be as unlikely by the clock, or else the others may just come to early harm.
    Censoring counts too, since a treatment that protects for a while does not prevent that.
    """
    own, others = np.sort(follow_up.time[rows]), follow_up.time[~rows]
    first, last = own[:FIRST_EXITS][[0, -1]]
    before = np.sum(others < first)
    during = np.sum(others <= last) - before + 1  # one more, so that none is no certainty
    share = max(during / (during + before), 1 - first / last if last else 1.0)
    if share ** np.sum(own <= last) > IMMORTAL_LEVEL:
        return []
    problem = (
        f"No row of the arm {level!r} exits before time {first:g}, while {before:,} others do. If "
        "a row had to last that long to be counted in the arm, its wait passes for an effect. Keep "
        "the rows that lasted so long, in every arm, and count the time from then."
    )
    return [Finding("immortal_time", problem)]


def accrued_column(log: Log, follow_up: FollowUp) -> list[Finding]:
    """A finding, if a column grew with the follow-up, as a customer's total charges do.

    A risk factor may foretell the events' times, and a date of entry those of censoring. Only a
    column that was recorded at the exit follows both closely.
    """
    some = slice(None, None, 1 + len(log.sample) // RANKED_ROWS)
    rows = log.sample[some]
    x = log.encoder(log.sample_frame.iloc[some])
    time, is_censored = follow_up.time[rows], follow_up.exit[rows] == CENSORED
    if min(is_censored.sum(), (~is_censored).sum()) < EXPECTED:
        return []
    sizes = [
        correlations(rankdata(x[side], axis=0), rankdata(time[side]))
        for side in (is_censored, ~is_censored)
    ]
    weaker = np.min(sizes, axis=0)
    if weaker.max() < ACCRUES:
        return []
    problem = (
        f"Column {log.encoder.owners[weaker.argmax()]!r} of the context follows the time closely, "
        "in censored rows and others alike, as a total over the follow-up would. That would hide "
        f"an effect. {ADVICE}: leave it out."
    )
    return [Finding("outcome_in_context", problem)]


def few_events(follow_up: FollowUp, loss: Loss, weights: np.ndarray) -> list[Finding]:
    """A finding, if the arm with these (n,) `weights` has few events that the `loss` counts. Few in
    many rows are an answer, if the whole study's rate would have given it enough."""
    counts = loss.counts(follow_up)
    events = effective_size(np.abs(weights) * counts)
    if max(events, effective_size(weights) * counts.mean()) >= MIN_EVENTS:
        return []
    problem = (
        f"The answer rests on the equivalent of under {MIN_EVENTS} events by time {loss.at:g}, too "
        "few for its interval to be trusted. Ask about a later time, or more rows."
    )
    return [Finding("few_events", problem)]


def thin_follow_up(
    arm: ArmHazards, at: float, *, weights: np.ndarray, population: np.ndarray
) -> list[Finding]:
    """Whether too few are still followed at time `at`: in all, or of some kind. The arm's balancing
    `weights` and the `population`'s are (n,)."""
    at_risk = arm.follow_up.time[arm.rows] >= at
    n_at_risk = effective_size(weights[arm.rows] * arm.censoring_weights(at)[-1] * at_risk)
    chances = arm.chances(at)
    followed = chances[CENSORED]
    event_free = population * chances[1:].prod(axis=0)
    usual = float(np.average(followed, weights=population))
    if usual < MOSTLY_FOLLOWED and n_at_risk < FEWEST_AT_RISK:
        problem = (
            f"The equivalent of under {FEWEST_AT_RISK} rows are still followed at time {at:g}, so "
            "the end of the curve is a guess. Ask about an earlier time."
        )
        return [Finding("few_at_risk", problem)]
    share = event_free @ (followed < SELDOM * usual) / population.sum()
    if share > MOST_UNFOLLOWED:
        problem = (
            f"{share:.0%} of the rows would be event-free at time {at:g}, and are of a kind that "
            "is almost never followed so long, such as the last to enter. Their later events are a "
            "guess. Ask about an earlier time."
        )
        return [Finding("not_followed", problem)]
    return []


def made_from_events(follow_up: FollowUp, codes: np.ndarray) -> list[Finding]:
    """For subgroups, numbered by (n,) `codes`, that split the rows by how or when they ended."""
    by_label = pd.DataFrame({"time": follow_up.time, "exit": follow_up.exit}).groupby(codes)
    spans = by_label.time.agg(["min", "max"]).sort_values("min").to_numpy()
    follow_times = np.all(spans[1:, 0] > spans[:-1, 1])
    follow_exits = by_label.exit.unique().explode().is_unique
    if len(spans) < 2 or not (follow_times or follow_exits):
        return []
    problem = (
        "These labels are made from the rows' own times or events, so they will show differences "
        "that are not there. Use only what was known before the treatment."
    )
    return [Finding("labels_from_outcome", problem)]
