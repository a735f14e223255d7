"""What a learned policy gains, measured on rows that took no part in choosing it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.data.columns import ColumnLike, Label, find_labels, labels
from cme.estimation.analysis import estimate
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual, logged
from cme.inference.scores import Scores, effective_size
from cme.learning.training import Learned, Lesson, labels_of
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.question import Question
from cme.policies import ActionDraws
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import Estimate
from cme.storage import storable

LIKE_THE_LOG = "New rows are taken to be like the log's."


@storable("report card")
@dataclass(frozen=True, eq=False)
class Card:
    """What a policy does on the log. `actions` and their `shares` are None for doses and slates."""

    actions: np.ndarray | None
    shares: np.ndarray | None
    best_single: Label
    safe_action: Label


@dataclass(frozen=True, eq=False)
class Verdict:
    card: Card
    gain: Estimate
    gain_over_single: Estimate
    cost: Estimate

    @classmethod
    def of(cls, lesson: Lesson, learned: Learned, costs: np.ndarray, action: ColumnLike) -> Verdict:
        """`action` is the whole log's, as the user gave it."""
        rows, space = np.flatnonzero(lesson.held), lesson.model.space
        judge = OutcomeModel.fit(lesson.log.part(rows), space, lesson.model.settings)
        actions, cases = labels_of(space), lesson.cases_at(rows)

        def places(chosen: ColumnLike) -> np.ndarray:
            assert actions is not None
            codes, levels = labels(chosen, "action")
            return find_labels(levels, actions)[codes]

        def spent(chosen: ColumnLike) -> np.ndarray:
            return costs[places(chosen)] if costs.any() else np.zeros(len(chosen))

        chosen = [rule.predict(cases) for rule in (learned.rule, learned.single)]
        targets = (space.from_draws(ActionDraws(each[:, None]), rows) for each in chosen)
        found = answer(judge, [Question.for_target(judge, judge.log, t) for t in targets])
        if not np.array_equal(chosen[0], chosen[1]):
            found[1] = found[1].about("The best single action")
        value = _net(found[0], spent(chosen[0]), "learned")
        single = _net(found[1], spent(chosen[1]), "best single action")
        before = _net(logged(judge), spent(action)[rows], "logged")

        log, pool, shares = lesson.log, lesson.pool, None
        everyone, weights = learned.rule.predict(lesson.cases), log.weights[pool]
        if actions is not None:
            shares = np.bincount(places(everyone), weights, len(actions)) / weights.sum()
        scores = Scores.of(
            spent(everyone), None if log.groups is None else log.groups[pool], weights
        )
        sound = Diagnostics(True, (), effective_size(weights), 0.0, assumption=LIKE_THE_LOG)
        one = chosen[1][0].copy() if np.ndim(chosen[1]) > 1 else chosen[1][0]
        card = Card(actions, shares, one if cases.items is None else None, learned.safe_action)
        return cls(card, value - before, value - single, Estimate.of(scores, sound, "cost a row"))


def _net(outcome: Counterfactual, spent: np.ndarray, name: str) -> Estimate:
    """The mean outcome, made worse by what was spent on each row."""
    gross, log = estimate(outcome, name), outcome.model.log
    if not spent.any():
        return gross
    cost = Scores.of(spent, log.groups, log.weights, outcome.scores.rows)
    scores = outcome.scores + cost * (-1 if gross.greater_is_better else 1)
    return Estimate.of(scores, gross.diagnostics, name, gross.greater_is_better)
