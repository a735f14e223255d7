"""The share of a policy's decisions that the log has no example for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.actions.targets import Target
from cme.compute.design import bound
from cme.data.columns import Label
from cme.errors import Advice, Message
from cme.findings import Finding
from cme.inference.scores import effective_size
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.support import Support
from cme.nuisance.weights import Weighting

MAX_UNSUPPORTED = 0.02  # a guess on less than this can seldom move an answer past its error
# A thin tail matters once it could move the answer as far as the noise does: at this many over
# √(effective rows), and always past the second share.
TAIL_ERRORS, MAX_TAIL = 1.8, 0.16
CHANCE_ROWS, MAX_CHANCE = 12, 0.5  # rows' worth that can rank below the lowest three by chance
JUDGED_ROWS = 100  # matching rows that a sample needs, to speak for the whole log
RARE_ROWS = 5  # an action with fewer has no spread to measure
MAX_UNSEEN, UNSEEN_ROWS = 0.05, 3  # of another population, as a share and in rows: chance


class Gap(NamedTuple):
    """A `share` of the decisions that is a guess, if it passes `limit`."""

    share: float
    limit: float
    what: str
    cause: str = ""
    advice: str = "Keep to what the log has tried, or log with more exploration."
    code: str = "no_overlap"

    def findings(self) -> list[Finding]:
        problem = (
            f"{self.share:.0%} of the decisions asked about {self.what}, so that part is a guess."
        )
        text = Message(problem, f"{self.cause} ", self.advice)
        return [Finding(self.code, text)] if self.share > self.limit else []


def thin_region(
    support: Support,
    x: np.ndarray,
    expected: np.ndarray,
    target: Target,
    weights: np.ndarray,
    matching: np.ndarray,
    sample: np.ndarray,
    effective_rows: float,
) -> tuple[float, float, Label]:
    """The target's mass where `support` has almost no rows, its limit, and the column to blame.

    `x` holds the target's rows, `expected` the rankers' answers there, and `weights` weighs them.
    `matching` is how far each logged row stands for the target, and `sample` picks the support's.
    """
    counts = (matching * matching.sum() / (matching @ matching or 1.0))[sample]
    mass = target.probabilities * (weights / (weights.sum() or 1.0))[:, None]
    matched = max(counts.sum() / support.clustering, 1)
    judged = len(sample) == len(matching) or matched > JUDGED_ROWS
    tail = support.below_log(expected, target, mass, counts) if judged else 0.0
    hole, column = support.in_holes(x, target, mass)
    if hole > MAX_UNSUPPORTED:
        return max(tail, hole), 0.0, column
    noise = min(MAX_TAIL, TAIL_ERRORS / max(effective_rows / support.clustering, 1) ** 0.5)
    limit = max(MAX_UNSUPPORTED, noise, min(CHANCE_ROWS / matched, MAX_CHANCE))
    return tail, limit, support.leading_column()


def gaps(nuisances: Nuisances, question: Question, weighting: Weighting) -> list[Gap]:
    support, population, log = nuisances.support, question.population, nuisances.log
    rows, frame = population.sample[: support.size], population.sample_frame.iloc[: support.size]
    x = support.x if nuisances.data.is_log(population) else log.encoder(frame)
    expected = support.expected if nuisances.data.is_log(population) else support.expect(x)
    target, weights = bound(question.target[rows], frame), population.weights[rows]
    matching, size = weighting.share * (question.rows > 0), effective_size(weighting.weights)
    sample = log.sample[: support.size]
    tail, limit, column = thin_region(support, x, expected, target, weights, matching, sample, size)
    cause = "" if column is None else f" The logged action depends most on column {column!r}."
    if column is not None and tail > limit and support.determined:
        cause += " The logger is close to deterministic: the context all but fixes the action."
    rare = weighting.matches < RARE_ROWS
    shares = {
        "use a dose outside the logged range, or an item never shown": weighting.under.outside,
        f"use an action that has under {RARE_ROWS} matching rows": weighting.under.cell_mass @ rare,
    }
    found = [Gap(tail, limit, "fall where the log has almost no example of that action", cause)]
    if log.names_groups:
        found[0] = found[0]._replace(
            advice=Message("If groups started at different times, ", Advice.PANEL, ".")
        )
    found += [Gap(share, MAX_UNSUPPORTED, what) for what, share in shares.items()]
    if not nuisances.data.is_log(population):
        novel = {name: rows.mean() for name, rows in log.encoder.novel(frame).items()}
        for name in sorted(novel, key=novel.__getitem__, reverse=True)[:1]:
            what = f"are for rows with a value of {name!r} that the log never shows"
            found.append(Gap(novel[name], MAX_UNSUPPORTED, what))
        chance = max(MAX_UNSEEN, CHANCE_ROWS / support.size, UNSEEN_ROWS / len(x))
        found.append(Gap(support.unseen(x), chance, "are for rows unlike any in the log"))
    return found
