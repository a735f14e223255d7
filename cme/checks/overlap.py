"""The share of a policy's decisions that the log has no example for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.actions.targets import Choices, Target
from cme.checks.size import MIN_ACTION_ROWS
from cme.data.columns import Label
from cme.errors import Advice, Message
from cme.findings import Finding
from cme.inference.scores import effective_size
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question, on_sample
from cme.nuisance.support import STRAY_ROWS, Support
from cme.nuisance.weights import Weighting

MAX_UNSUPPORTED = 0.02  # a guess on less than this can seldom move an answer past its error
TAIL_ERRORS = 1.8  # over √(effective rows): a tail that could move the answer as far as noise does
MAX_TAIL = 0.16  # a larger tail matters however noisy the answer is
CHANCE_ROWS = 12  # so many rows' worth of a target can rank below the logged rows by chance
MAX_CHANCE = 0.5  # but no larger a share of it
JUDGED_ROWS = 100  # matching rows that a sample needs, to speak for the whole log
DOSE_REACH = 0.2  # in standard deviations: further from every logged dose, the curve is a guess
MAX_UNSEEN = 0.05  # of another population's rows, that may be unlike the log's
MOST_DIFFERING = 0.5  # where two policies differ on more, each one's own check speaks for both
OUTSIDE = "use a dose outside the logged range, or an item never shown"


class Gap(NamedTuple):
    """A `share` of a policy's decisions whose outcome is a guess. Past the `limit` it is a finding.

    `what` says which decisions, as the rest of "12% of the decisions asked about …".
    """

    share: float
    limit: float
    what: str
    cause: str = ""
    advice: str = "Keep to what the log has tried, or log with more exploration."
    code: str = "no_overlap"

    @classmethod
    def of_new_values(cls, share: float, column: Label) -> Gap:
        """The gap on rows whose value of a `column` is not in the log."""
        what = f"are for rows with a value of {column!r} that the log never shows"
        return cls(share, MAX_UNSUPPORTED, what)

    @classmethod
    def of_missing_outcomes(cls, share: float, limit: float, what: str, cause: str = "") -> Gap:
        """The gap where the log has rows, but almost no outcome."""
        advice = "Record the outcome there, or leave those rows out of the question."
        return cls(share, limit, what, cause=cause, advice=advice, code="outcome_not_recorded")

    def findings(self) -> list[Finding]:
        """One finding if the share is past the limit, and else none."""
        problem = (
            f"{self.share:.0%} of the decisions asked about {self.what}, so that part is a guess."
        )
        text = Message(problem, f"{self.cause} ", self.advice)
        return [Finding(self.code, text)] if self.share > self.limit else []


class ThinRegion(NamedTuple):
    """The `share` of a target's mass where a log has almost no rows, the `limit` up to which that
    is harmless or chance, and the context `column` that most decides where."""

    share: float
    limit: float
    column: Label


def gaps(nuisances: Nuisances, question: Question, weighting: Weighting) -> list[Gap]:
    """Each way in which the target may leave the log's support, whether or not it is a finding."""
    is_rare = weighting.matches < MIN_ACTION_ROWS
    beyond_the_log = [
        Gap(
            share=weighting.under.outside,
            limit=MAX_UNSUPPORTED,
            what=OUTSIDE,
        ),
        Gap(
            share=weighting.under.cell_mass @ is_rare,
            limit=MAX_UNSUPPORTED,
            what=f"use an action that has under {MIN_ACTION_ROWS} matching rows",
        ),
        *_between_doses(nuisances, question),
    ]
    support = nuisances.support
    if nuisances.data.is_log(question.population):
        thin = _lacking_action(
            nuisances, question, weighting, x=support.x, expected=support.expected
        )
        return [thin, *beyond_the_log]

    # Another population may also have contexts that the log lacks.
    encoder = nuisances.log.encoder
    frame = question.population.sample_frame.iloc[: support.size]
    x = encoder(frame)
    thin = _lacking_action(nuisances, question, weighting, x=x, expected=support.expect(x))
    found = [thin, *beyond_the_log]
    new_shares = {name: is_new.mean() for name, is_new in encoder.novel(frame).items()}
    if new_shares:
        worst = max(new_shares, key=new_shares.__getitem__)
        found.append(Gap.of_new_values(new_shares[worst], worst))
    limit = max(MAX_UNSEEN, CHANCE_ROWS / support.size, STRAY_ROWS / len(x))
    return [*found, Gap(support.unseen(x), limit, "are for rows unlike any in the log")]


def rows_near(logged: np.ndarray, asked: np.ndarray, reach: float) -> np.ndarray:
    """How many of the sorted `logged` doses lie within `reach` of each one that is `asked`."""
    return logged.searchsorted(asked + reach, "right") - logged.searchsorted(asked - reach)


def _between_doses(nuisances: Nuisances, question: Question) -> list[Gap]:
    """For doses, the gap within the logged range, as where the log has only a few amounts."""
    if nuisances.space.kind != "continuous":
        return []
    target, weights = question.sampled(nuisances.support.size)
    is_far = np.zeros(target.probabilities.shape, bool)
    for dimension, logged in enumerate(np.sort(nuisances.support.action, axis=0).T):
        asked = target.actions[:, :, dimension]
        is_inside = (logged[0] < asked) & (asked < logged[-1])
        is_far |= is_inside & (rows_near(logged, asked, DOSE_REACH) == 0)
    share = float(target_mass(target, weights)[is_far].sum())
    return [Gap(share, MAX_UNSUPPORTED, "use a dose that lies far between the logged ones")]


def _lacking_action(
    nuisances: Nuisances,
    question: Question,
    weighting: Weighting,
    *,
    x: np.ndarray,
    expected: np.ndarray,
) -> Gap:
    """The gap where the log almost never takes the target's action. `x` holds the encoded contexts
    of the population's sample, and `expected` the rankers' predictions there."""
    support = nuisances.support
    target, weights = question.sampled(support.size)
    region = thin_region(
        support,
        target,
        x=x,
        expected=expected,
        weights=weights,
        matching=weighting.share * (question.rows > 0),
        sample=nuisances.log.sample[: support.size],
        effective_rows=effective_size(weighting.weights),
    )
    cause = ""
    if region.column is not None:
        cause = f" The logged action depends most on column {region.column!r}."
        if region.share > region.limit and support.is_determined:
            cause += " The logger is close to deterministic: the context all but fixes the action."
    what = "fall where the log has almost no example of that action"
    gap = Gap(region.share, region.limit, what, cause=cause)
    if not nuisances.log.names_groups:
        return gap
    return gap._replace(advice=Message("If groups started at different times, ", Advice.PANEL, "."))


def where_they_differ(nuisances: Nuisances, question: Question, other: Question) -> list[Gap]:
    """The gaps of a `question` among the decisions in which its target differs from the `other`'s.

    Their difference rests on those alone, so a gap that is small in the whole may be all of it.
    """
    support, log = nuisances.support, nuisances.log
    target, weights = question.sampled(support.size)
    differing = weights * _distances(target, other.sampled(support.size)[0])
    part = float(differing.sum() / (weights.sum() or 1.0))
    if not 0 < part < MOST_DIFFERING or question.on_log is None:
        return []
    x, expected = support.x, support.expected
    if not nuisances.data.is_log(question.population):
        x = log.encoder(question.population.sample_frame.iloc[: support.size])
        expected = support.expect(x)
    rows = log.sample[: support.size]
    share = on_sample(question.on_log, log, size=support.size).share(log.action[rows])
    matching = share * (question.rows[rows] > 0)
    region = thin_region(
        support,
        target,
        x=x,
        expected=expected,
        weights=differing,
        matching=matching,
        sample=np.arange(len(rows)),
        effective_rows=effective_size(matching) * log.n_rows / len(rows),
        part=part,
    )
    cause = " These are the decisions in which the two policies differ."
    what = "fall where the log has almost no example of that action"
    outside = float(differing @ target.outside / differing.sum())
    return [
        Gap(region.share, region.limit, what, cause=cause),
        Gap(outside, MAX_UNSUPPORTED, OUTSIDE, cause=cause),
    ]


def _distances(first: Target, second: Target) -> np.ndarray:
    """(n,): the chance that two targets differ on each row, which is their total variation. For
    doses and slates it is 0 or 1."""
    if isinstance(first, Choices):
        gaps = np.zeros((len(first.values), 1 + max(first.cells.max(), second.cells.max())))
        gaps[:, first.cells] = first.probabilities
        gaps[:, second.cells] -= second.probabilities
        return np.abs(gaps).sum(axis=1) / 2
    if first.actions.shape != second.actions.shape:
        return np.ones(len(first.actions))
    is_alike = np.isclose(first.actions, second.actions).all(axis=2)
    return 1.0 * ~np.all(is_alike & (first.probabilities == second.probabilities), axis=1)


def thin_region(
    support: Support,
    target: Target,
    *,
    x: np.ndarray,
    expected: np.ndarray,
    weights: np.ndarray,
    matching: np.ndarray,
    sample: np.ndarray,
    effective_rows: float,
    part: float = 1.0,
) -> ThinRegion:
    """How much of a `target` lies in the `support`'s tails or holes.

    Args:
        x: (m, d): the encoded contexts of the m rows on which the target acts.
        expected: The support's rankers' predictions on those rows.
        weights: (m,): their weights in the population.
        matching: (n,): how far each logged row stands for the target.
        sample: The numbers of the logged rows that the support holds.
        effective_rows: The effective size of the estimate's weights.
        part: The share of the population that the `weights` select, where the `matching` rows and
            their effective size are those of all of it.
    """
    # Scaled to sum to their effective size, the matching rows can be counted.
    counts = (matching * matching.sum() / (matching @ matching or 1.0))[sample]
    matched = max(counts.sum() / support.clustering, 1)
    mass = target_mass(target, weights)
    tail = 0.0
    if len(sample) == len(matching) or matched > JUDGED_ROWS:
        tail = support.in_tail(target, expected=expected, mass=mass, counts=counts)

    hole, column = support.in_holes(target, x=x, mass=mass)
    if hole > MAX_UNSUPPORTED:
        return ThinRegion(max(tail, hole), limit=0.0, column=column)
    independent_rows = max(part * effective_rows / support.clustering, 1)
    within_noise = min(MAX_TAIL, TAIL_ERRORS / independent_rows**0.5)
    by_chance = min(CHANCE_ROWS / matched, MAX_CHANCE) / part
    limit = max(MAX_UNSUPPORTED, within_noise, by_chance)
    return ThinRegion(tail, limit=limit, column=support.leading_column())


def target_mass(target: Target, weights: np.ndarray) -> np.ndarray:
    """(n, S), summing to 1: the chance of each row and action, for rows with these (n,) weights."""
    return target.probabilities * (weights / (weights.sum() or 1.0))[:, None]
