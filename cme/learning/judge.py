"""What a learned policy gains, measured on rows that took no part in choosing it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.actions import Discrete
from cme.data.columns import ColumnLike, Label, find_labels, labels
from cme.estimation.analysis import difference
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
        before = costs[lesson.log.action] if isinstance(space, Discrete) else spent(action)
        own, spared = spent(chosen[0]), (before[rows], spent(chosen[1]))
        gain = _net_gain(found[0], logged(judge), own - spared[0], "learned − logged")
        over_single = _net_gain(found[0], found[1], own - spared[1], "learned − best single action")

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
        return cls(
            card, gain, over_single, Estimate.of(scores, sound, "cost a row", bounds=(0.0, np.inf))
        )


def _net_gain(
    policy: Counterfactual, rival: Counterfactual, extra: np.ndarray, name: str
) -> Estimate:
    """The difference in the mean outcome, made worse by the `extra` that is spent on each row."""
    gross, log = difference(policy, rival, name), policy.model.log
    if not extra.any():
        return gross
    assert gross.by_row is not None
    aim, cost = (
        gross.greater_is_better,
        Scores.of(extra, log.groups, log.weights, gross.by_row.rows),
    )
    scores = gross.by_row + cost * (-1 if aim else 1)
    return Estimate.of(scores, gross.diagnostics, name, aim, baseline=gross.baseline)
