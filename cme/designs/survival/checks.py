"""Whether the follow-up can speak for an answer."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.stats import binom, rankdata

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
QUIET, QUIET_LEVEL = 0.2, 1e-5  # a span is quiet if its rate is surely under this share of the next
WAITS = np.geomspace(0.001, 0.4, 25)  # that are tried: the times by which these shares have exited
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
    """A finding, if an arm, given as a mask, loses almost no one at first, and then as others do.

    The arm's exits before a time t are set beside those from t to 3t. A steady rate would put the
    odds at 1 : 2, and a steady multiple of the others' rate at theirs. The lesser counts, since the
    others may just come to early harm. A treatment that protects for a while does not prevent
    censoring, so an arm that is censored early as the others are is passed.
    """
    time, is_censored = follow_up.time, follow_up.exit == CENSORED
    for wait in np.unique(np.quantile(time[~rows], WAITS, method="higher")):
        early, later = time <= wait, (time > wait) & (time <= 3 * wait)
        odds = QUIET * min(np.sum(early & ~rows) / max(np.sum(later & ~rows), 1), 1 / 2)
        n_early, n_later = np.sum(early & rows), np.sum(later & rows)
        if binom.cdf(n_early, n_early + n_later, odds / (1 + odds)) > QUIET_LEVEL:
            continue
        own, others = (np.mean((early & is_censored)[side]) for side in (rows, ~rows))
        if own > others / 2:
            return []
        problem = (
            f"Almost no row of the arm {level!r} exits by time {wait:g}, though later ones do. If "
            "a row had to last a while to be counted in the arm, its wait passes for an effect. "
            "Keep the rows that outlasted the wait, in every arm, and count the time from its end."
        )
        return [Finding("immortal_time", problem)]
    return []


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
