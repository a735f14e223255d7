"""What a learned policy gains, measured on rows that took no part in choosing it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.data.columns import ColumnLike, Label, find_labels, labels
from cme.data.units import Units
from cme.estimation.analysis import difference
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual, logged
from cme.inference.scores import Scores, effective_size
from cme.learning.training import Learned, Lesson, Wanted, labels_of
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.policies import ActionDraws
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import Estimate
from cme.storage import storable

LIKE_THE_LOG = "New rows are taken to be like the log's."
SPENT = 0.9  # of a budget: with less spent, the user is told why


@storable("report card")
@dataclass(frozen=True, eq=False)
class Card:
    """What a policy does on the log. `actions` and their `shares` are None for doses and slates.
    `random_shares` are those of the rival that ignores the context, if it mixes two actions."""

    actions: np.ndarray | None
    shares: np.ndarray | None
    best_single: Label
    safe_action: Label
    random_shares: dict[Label, float] | None = None


@dataclass(frozen=True, eq=False)
class Verdict:
    card: Card
    gain: Estimate
    gain_over_single: Estimate
    cost: Estimate

    @classmethod
    def of(
        cls, lesson: Lesson, learned: Learned, wanted: Wanted, costs: np.ndarray, items: ColumnLike
    ) -> Verdict:
        """`items` holds each row's logged item, if the actions are items that have costs."""
        rows, space = np.flatnonzero(lesson.held), lesson.nuisances.space
        judge = Nuisances.fit(lesson.log.part(rows), space, lesson.nuisances.settings)
        actions, cases = labels_of(space), lesson.cases_at(rows)

        def places(chosen: ColumnLike) -> np.ndarray:
            assert actions is not None
            codes, levels = labels(chosen, "action")
            return find_labels(levels, actions)[codes]

        def spent(chosen: ColumnLike) -> np.ndarray:
            return costs[places(chosen)] if costs.any() else np.zeros(len(chosen))

        chosen = [rule.predict(cases) for rule in (learned.rule, learned.single)]
        draws, spared = [ActionDraws(each[:, None]) for each in chosen], spent(chosen[1])
        rival, random_shares = "best single action", None
        if (
            learned.random_shares is not None
            and len(used := np.flatnonzero(learned.random_shares)) > 1
        ):
            assert actions is not None
            used = used[costs[used].argsort()]
            mixed, chances, each = actions[used], learned.random_shares[used], (len(rows), 1)
            draws[1] = ActionDraws(np.tile(mixed, each), np.tile(chances, each))
            spared = np.full(len(rows), costs @ learned.random_shares)
            random_shares = dict(zip(mixed.tolist(), chances.tolist(), strict=True))
            rival = "budget spent at random"
        targets = (space.from_draws(each, rows) for each in draws)
        found = answer(judge, [Question.for_target(judge, judge.log, t) for t in targets])
        if not np.array_equal(draws[0].actions, draws[1].actions):
            found[1] = found[1].about(f"The {rival}")
        own, before = spent(chosen[0]), np.zeros(len(rows))
        if costs.any():
            before = costs[judge.log.action] if items is None else spent(items[rows])
        gain = _net_gain(found[0], logged(judge), own - before, "learned − logged")
        over_single = _net_gain(found[0], found[1], own - spared, f"learned − {rival}")

        log, pool, shares = lesson.log, lesson.pool, None
        everyone, weights = learned.rule.predict(lesson.cases), log.weights[pool]
        if actions is not None:
            shares = np.bincount(places(everyone), weights, len(actions)) / weights.sum()
        groups = None if log.groups is None else log.groups[pool]
        units = Units.of_rows(
            len(pool), table=("pool", log.digest), weights=weights, clusters=groups
        )
        scores = Scores.of(spent(everyone), units)
        notes = _unspent(float(scores.mean), wanted, costs, random_shares is not None)
        sound = Diagnostics(
            True, (), effective_size(weights), 0.0, notes=notes, assumption=LIKE_THE_LOG
        )
        one = chosen[1][0].copy() if np.ndim(chosen[1]) > 1 else chosen[1][0]
        card = Card(
            actions,
            shares,
            one if cases.items is None else None,
            learned.safe_action,
            random_shares,
        )
        return cls(
            card, gain, over_single, Estimate.of(scores, sound, "cost a row", bounds=(0.0, np.inf))
        )

    def noted(self, note: str) -> Verdict:
        """With a note on the gain over the log."""
        checks = replace(self.gain.diagnostics, notes=(*self.gain.diagnostics.notes, note))
        return replace(self, gain=replace(self.gain, diagnostics=checks))


def _unspent(
    cost: float, wanted: Wanted, costs: np.ndarray, pays_at_random: bool
) -> tuple[str, ...]:
    """A note, if much of the budget is left."""
    if wanted.budget is None or np.isinf(wanted.budget) or cost >= SPENT * wanted.budget:
        return ()
    if wanted.budget > costs.max():
        return (
            f"The budget limits nothing: it is a mean cost a row, and no action costs over "
            f"{costs.max():g}. If it is a total, divide it by the number of rows.",
        )
    share = cost / wanted.budget
    spent = f"Only {share:.0%}" if share >= 0.01 else "Under 1%" if share else "None"
    if wanted.caution:
        why = f"no more spending was shown to pay by {wanted.caution:g} standard errors"
    elif pays_at_random:
        why = (
            "spending pays on average, but rows that look alike get the same action, and no "
            "further group of them both gains and fits. Add finer columns, or spend it at random"
        )
    else:
        why = "no more spending was shown to repay its cost"
    return (f"{spent} of the budget is spent: {why}.",)


def _net_gain(
    policy: Counterfactual, rival: Counterfactual, extra: np.ndarray, name: str
) -> Estimate:
    """The difference in the mean outcome, made worse by the `extra` that is spent on each row."""
    gross, log = difference(policy, rival, name), policy.nuisances.log
    if not extra.any():
        return gross
    assert gross.by_row is not None
    aim, cost = gross.greater_is_better, Scores.of(extra, log.units)
    scores = gross.by_row + cost * (-1 if aim else 1)
    return Estimate.of(scores, gross.diagnostics, name, aim, baseline=gross.baseline)
