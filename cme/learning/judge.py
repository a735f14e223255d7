"""What a learned policy gains, measured on rows that took no part in choosing it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cme.actions import Continuous, Discrete
from cme.data.columns import Label, find_labels, labels
from cme.data.log import Log
from cme.data.units import Units
from cme.estimation.analysis import difference
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual, logged
from cme.findings import Finding
from cme.inference.scores import Scores, effective_size
from cme.learning.goal import Goal
from cme.learning.rules.base import Cases, Rule
from cme.learning.rules.costs import Costs
from cme.learning.rules.saved import Card
from cme.learning.training import Learned, Training, as_the_rule_reads
from cme.nuisance.borrowed import borrowed
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.policies import ActionDraws
from cme.results.diagnostics import Diagnostics
from cme.results.display import shown
from cme.results.estimate import Estimate

LIKE_THE_LOG = "New rows are taken to be like the log's."
SPENT = 0.9  # of a budget: with less spent, the user is told why
AMPLE_ROWS = 200  # held out, of each action: their weights then undo a borrowed model's errors


@dataclass(frozen=True, eq=False)
class Consequences:
    """What a policy leads to on n rows: the mean `outcome`, and what it has `spent` on each."""

    outcome: Counterfactual
    spent: np.ndarray

    def gain_over(self, other: Consequences, name: str) -> Estimate:
        """The difference in the mean outcome, made worse by what more is spent. Its `baseline` is
        the other's mean outcome."""
        gross, extra = difference(self.outcome, other.outcome, name), self.spent - other.spent
        if not extra.any():
            return gross
        assert gross.by_row is not None
        aim, cost = gross.greater_is_better, Scores.of(extra, self.outcome.nuisances.log.units)
        scores = gross.by_row + cost * (-1 if aim else 1)
        return Estimate.of(scores, gross.diagnostics, name, aim).measured_from(other.outcome.scores)


@dataclass(frozen=True, eq=False)
class Judge:
    """Evaluates policies on some logged rows, by the `nuisances` of those rows.

    Attributes:
        rows: Their positions in the user's log.
        cost_table: Their costs, as `Costs.table` gives them.
        items: Their logged items, if the actions are items that have costs.
    """

    nuisances: Nuisances
    rows: np.ndarray
    costs: Costs
    cost_table: np.ndarray
    items: np.ndarray | None = None
    _judged: list[tuple[ActionDraws, Consequences]] = field(default_factory=list, init=False)

    @classmethod
    def of_held_out(cls, training: Training, items: np.ndarray | None) -> Judge:
        """`items` is for all the log's rows."""
        rows, trained = np.flatnonzero(training.held), training.nuisances
        log = training.log.part(rows)
        if _may_borrow(trained, log):
            fit = borrowed(trained, as_the_rule_reads(log, training.contexts))
        else:
            fit = Nuisances.fit(log, trained.space, trained.settings)
        own_items = None if items is None else items[rows]
        return cls(fit, rows, training.costs, training.cost_table(rows), own_items)

    def results(self, policies: Sequence[ActionDraws]) -> list[Consequences]:
        """Of each policy. Policies that decide alike share one, which is found only once."""
        fit = self.nuisances
        judged = self._judged if fit.log.periods is None else []  # periods weigh by who is asked
        new: list[ActionDraws] = []
        for policy in policies:
            if not any(_are_alike(policy, other) for other in [*new, *(p for p, _ in judged)]):
                new.append(policy)
        targets = (fit.space.from_draws(policy, self.rows) for policy in new)
        questions = [Question.for_target(fit, fit.log, target) for target in targets]
        for policy, outcome in zip(new, answer(fit, questions), strict=True):
            judged.append((policy, Consequences(outcome, self._spent(policy))))
        return [next(found for p, found in judged if _are_alike(p, policy)) for policy in policies]

    def logged(self) -> Consequences:
        """Of the logging policy."""
        space, taken = self.nuisances.space, self.nuisances.log.action
        if isinstance(space, Discrete):
            taken = space.levels[taken]
        elif isinstance(space, Continuous):
            taken = space.decode(taken)
        elif self.items is not None:
            taken = self.items
        return Consequences(logged(self.nuisances), self.costs.spent(self.cost_table, taken))

    def _spent(self, draws: ActionDraws) -> np.ndarray:
        each = [self.costs.spent(self.cost_table, one) for one in draws.actions.swapaxes(0, 1)]
        return np.asarray(np.vecdot(np.column_stack(each), draws.probabilities))


def _may_borrow(trained: Nuisances, held: Log) -> bool:
    """Whether the training rows' models may serve the `held` rows.

    The rule favours an action wherever those models overrate it. So the held-out rows must be
    enough for their weights to take that out. They must also be like the training rows, which the
    latest rows need not be. And they must need no numeric code, nor any column that the rule has
    lost by pooling rare levels: only their own fit can adjust for those.
    """
    if not isinstance(trained.space, Discrete) or has_circumstances(held):
        return False
    if trained.outcome.codes or trained.log.encoder.labels != held.encoder.labels:
        return False
    weights = held.weights * held.seen[:, 0]
    actions = range(trained.space.n_cells)
    return all(effective_size(weights[held.action == a]) >= AMPLE_ROWS for a in actions)


def _are_alike(first: ActionDraws, second: ActionDraws) -> bool:
    same_chances = np.array_equal(first.probabilities, second.probabilities)
    return same_chances and np.array_equal(first.actions, second.actions)


def decisions(rule: Rule, cases: Cases) -> ActionDraws:
    """A rule's action for each row, as a policy."""
    return ActionDraws(rule.predict(cases)[:, None])


@dataclass(frozen=True, eq=False)
class Assessment:
    """All that is measured of a learned rule. The fields are `PolicyLearner`'s attributes."""

    card: Card
    gain: Estimate
    gain_over_single: Estimate
    gain_over_safe: Estimate | None
    cost: Estimate
    guardrails: dict[Label, Estimate]

    @classmethod
    def of(cls, training: Training, learned: Learned, judge: Judge, cases: Cases) -> Assessment:
        """`cases` are the judge's rows."""
        # The gains.
        policy, single = decisions(learned.rule, cases), decisions(learned.single, cases)
        random_shares, mixture = _mixture(training, learned, cases)
        rival = "best single action"
        if mixture:
            rival = "best random mixture" if training.goal.guardrails else "budget spent at random"
        others = {rival: mixture or single}
        if learned.safe is not None:
            others["safe action"] = decisions(learned.singles[learned.safe], cases)
        own, *results = judge.results([policy, *others.values()])
        gains = [own.gain_over(judge.logged(), "learned − logged")]
        for name, result in zip(others, results, strict=True):
            if result is not own:
                result = replace(result, outcome=result.outcome.about(f"The {name}"))
            gains.append(own.gain_over(result, f"learned − {name}"))

        # The guardrails. A rule that breaks one must not look fit to ship.
        guardrails = _guarded_means(training, judge, policy)
        if broken := _broken(training.goal, guardrails):
            gains = [replace(g, diagnostics=g.diagnostics.with_findings(broken)) for g in gains]

        everyone = learned.on_pool
        if everyone is None:
            everyone = learned.rule.predict(training.cases)
        best_single = None if cases.items is not None else _one_action(learned, single)
        return cls(
            card=Card(_shares(training, learned, everyone), best_single, random_shares),
            gain=gains[0],
            gain_over_single=gains[1],
            gain_over_safe=None if learned.safe is None else gains[2],
            cost=_mean_cost(training, everyone, pays_at_random=random_shares is not None),
            guardrails=guardrails,
        )

    def noted(self, note: str) -> Assessment:
        """With a note on the gain over the log."""
        checks = self.gain.diagnostics.with_notes(note)
        return replace(self, gain=replace(self.gain, diagnostics=checks))


def _one_action(learned: Learned, single: ActionDraws) -> Label:
    """The action of the rule that gives everyone the same, wherever it is open."""
    if learned.singles and learned.actions is not None:
        return learned.actions[learned.singles.index(learned.single)]
    first = single.actions[0, 0]
    return first.copy() if np.ndim(first) else first


def _mixture(
    training: Training, learned: Learned, cases: Cases
) -> tuple[dict[Label, float] | None, ActionDraws | None]:
    """If the best policy that ignores the context mixes actions: their shares, with the cheapest
    first, and that policy."""
    shares, actions = learned.random_shares, learned.actions
    if shares is None or actions is None or np.count_nonzero(shares) < 2:
        return None, None
    used = np.flatnonzero(shares)
    costs = training.costs.of_each(training.cost_table(training.pool[:1]), actions)[0]
    used = used[np.lexsort([costs[used], used != learned.safe])]
    if learned.singles:
        given = np.column_stack([learned.singles[action].predict(cases) for action in used])
    else:
        given = np.tile(actions[used], (len(cases), 1))
    by_action = dict(zip(actions[used].tolist(), shares[used].tolist(), strict=True))
    return by_action, ActionDraws(given, np.tile(shares[used], (len(cases), 1)))


def _guarded_means(training: Training, judge: Judge, policy: ActionDraws) -> dict[Label, Estimate]:
    """The mean under the policy of each outcome that has a guardrail."""
    means, first = {}, judge.nuisances
    for name, column in zip(training.goal.guarded, training.guarded, strict=True):
        fit = Nuisances.fit(first.log, first.space, first.settings, column) if column else first
        found = replace(judge, nuisances=fit).results([policy])[0].outcome
        is_floor = all(each.sign < 0 for each in training.goal.guardrails if each.column == name)
        means[name] = Estimate.of(
            found.scores, found.diagnostics, f"mean {name}", is_floor, bounds=fit.outcome.bounds
        )
    return means


def _broken(goal: Goal, means: dict[Label, Estimate]) -> list[Finding]:
    return [
        Finding(
            "guardrail_broken",
            f"On the held-out rows the rule's mean {each.column!r} is "
            f"{shown(means[each.column].value)}, though it was to be {each.words}. Chance does not "
            "explain that. Tighten the guardrail, or learn from more rows.",
        )
        for each in goal.guardrails
        if each.verdict(means[each.column]) == "broken"
    ]


def _shares(training: Training, learned: Learned, chosen: np.ndarray) -> np.ndarray | None:
    """Of the pool's rows, those for which each action is `chosen`."""
    if learned.actions is None:
        return None
    codes, levels = labels(chosen, "action")
    places, weights = (
        find_labels(levels, learned.actions)[codes],
        training.log.weights[training.pool],
    )
    return np.asarray(np.bincount(places, weights, len(learned.actions)) / weights.sum())


def _mean_cost(training: Training, chosen: np.ndarray, *, pays_at_random: bool) -> Estimate:
    """Of the actions that are `chosen` for the pool's rows."""
    log, pool = training.log, training.pool
    groups = None if log.groups is None else log.groups[pool]
    units = Units.of_rows(
        len(pool), table=("pool", log.digest), weights=log.weights[pool], clusters=groups
    )
    scores = Scores.of(training.costs.spent(training.cost_table(pool), chosen), units)
    diagnostics = Diagnostics(
        reliable=True,
        warnings=(),
        effective_sample_size=effective_size(log.weights[pool]),
        unsupported_share=0.0,
        notes=_unspent(training, float(scores.mean), pays_at_random=pays_at_random),
        assumption=LIKE_THE_LOG,
    )
    least = 0.0 if scores.values.min() >= 0 else -np.inf  # a dose may be negative
    return Estimate.of(scores, diagnostics, "cost a row", bounds=(least, np.inf))


def _unspent(training: Training, cost: float, *, pays_at_random: bool) -> tuple[str, ...]:
    """A note, if much of the budget is left."""
    goal, actions = training.goal, training.actions
    if goal.budget is None or np.isinf(goal.budget) or cost >= SPENT * goal.budget:
        return ()
    assert actions is not None
    if goal.budget > training.costs.of_each(training.cost_table(training.pool), actions).max():
        return (
            "The budget limits nothing: it is a mean cost a row, and no action costs as much. If "
            "it is a total, divide it by the number of rows.",
        )
    share = cost / goal.budget
    spent = f"Only {share:.0%}" if share >= 0.01 else "Under 1%" if share else "None"
    if goal.caution:
        why = f"no more spending was shown to pay by {goal.caution:g} standard errors"
    elif goal.guardrails:
        why = "no more spending was shown to repay its cost within the guardrails"
    elif pays_at_random:
        why = (
            "spending pays on average, but rows that look alike get the same action, and no "
            "further group of them both gains and fits. Add finer columns, or spend it at random"
        )
    else:
        why = "no more spending was shown to repay its cost"
    return (f"{spent} of the budget is spent: {why}.",)
