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
SLOW, SLOW_ERRORS = 0.5, 2.0  # a start is slow under this share, and so many errors under 1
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
    """A finding, if an arm, given as a mask, loses few rows at first, and then as others do.

    A treatment that protects for a while does not prevent censoring, but a wait does. So the arm
    must lack early events and early censoring alike, or else have almost no early exit.
    """
    time, is_censored = follow_up.time, follow_up.exit == CENSORED
    waits = np.unique(np.quantile(time[~rows], WAITS, method="higher"))
    lacks_both = _slow_starts(time, rows, is_censored, waits)
    lacks_both &= _slow_starts(time, rows, ~is_censored, waits)
    wait = _quiet_span(time, rows, is_censored, waits)
    if wait is None and lacks_both.any():
        wait = waits[lacks_both][-1]
    if wait is None:
        return []
    problem = (
        f"Far fewer rows of the arm {level!r} exit by time {wait:g} than its later ones suggest. "
        "If a row had to last a while to be counted in the arm, its wait passes for an effect. "
        "Keep the rows that outlasted the wait, in every arm, and count the time from its end."
    )
    return [Finding("immortal_time", problem)]


def _slow_starts(
    time: np.ndarray, rows: np.ndarray, exits: np.ndarray, waits: np.ndarray
) -> np.ndarray:
    """For each of the `waits` t, whether the arm's rate of these `exits` before t is `SLOW` beside
    that from t to 3t, both as it stands and as a multiple of the others' rate."""
    own, own_variance = _log_rate_ratios(time[rows], exits[rows], waits)
    others, variance = _log_rate_ratios(time[~rows], exits[~rows], waits)
    ratios = np.array([own, own - others])
    errors = np.sqrt([own_variance, own_variance + variance])
    return np.all((ratios < np.log(SLOW)) & (ratios < -SLOW_ERRORS * errors), axis=0)


def _log_rate_ratios(
    time: np.ndarray, exits: np.ndarray, waits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each t, the log of the `exits` per time at risk before t over that from t to 3t, and its
    variance."""
    ends = np.stack([waits, 3 * waits])
    ordered = np.sort(time)
    n_gone = np.searchsorted(ordered, ends, side="right")
    at_risk = np.append(0, ordered.cumsum())[n_gone] + ends * (len(time) - n_gone)
    counts = np.searchsorted(np.sort(time[exits]), ends, side="right")
    counts, at_risk = (np.diff(each, axis=0, prepend=0) for each in (counts, at_risk))
    with np.errstate(divide="ignore", invalid="ignore"):  # no one may be at risk
        early, later = np.log((counts + 0.5) / at_risk)
        ratios = early - later
    return np.where(np.isfinite(ratios), ratios, np.nan), np.sum(1 / (counts + 0.5), axis=0)


def _quiet_span(
    time: np.ndarray, rows: np.ndarray, is_censored: np.ndarray, waits: np.ndarray
) -> float | None:
    """The first of the `waits` t by which the arm has almost no exit, if any.

    Its exits before t are set beside those from t to 3t. A steady rate would put the odds at 1 : 2,
    and a steady multiple of the others' rate at theirs. The lesser counts, since the others may
    just come to early harm. An arm that is censored early as the others are is passed.
    """
    for wait in waits:
        early, later = time <= wait, (time > wait) & (time <= 3 * wait)
        odds = QUIET * min(np.sum(early & ~rows) / max(np.sum(later & ~rows), 1), 1 / 2)
        n_early, n_later = np.sum(early & rows), np.sum(later & rows)
        if binom.cdf(n_early, n_early + n_later, odds / (1 + odds)) > QUIET_LEVEL:
            continue
        own, others = (np.mean((early & is_censored)[side]) for side in (rows, ~rows))
        return None if own > others / 2 else float(wait)
    return None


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
