"""Rules for doses, slates and items, by ascending the embedding's gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import softmax

from cme.actions import Catalogue, Continuous, Slate
from cme.data.disclosure import common_range
from cme.errors import Argument, InputError
from cme.features.adaptive import Geometry
from cme.learning.gradients.dose_limits import barred_doses, with_doubts
from cme.learning.gradients.objective import Objective
from cme.learning.limits import Limits, Lottery, prices_for
from cme.learning.rules.base import Cases
from cme.learning.rules.basis import Basis
from cme.learning.rules.doses import DoseRule, nearest_allowed, regions_of
from cme.learning.rules.ranking import RankingRule, item_scores
from cme.policies import ActionDraws, GaussianPolicy, ParametricPolicy, PlackettLucePolicy

STEPS, SINGLE_STEPS = 300, 100  # one action for everyone has few parameters, and settles sooner
MEAN_DECAY, SQUARE_DECAY = 0.9, 0.99  # Adam's; the second is short, for so few steps
FLOOR = 0.1  # of the typical squared gradient, so that Adam does not magnify faint features
DOSE_BATCH, DOSE_DRAWS = 128, 4  # rows a step, and quadrature nodes a row
DOSE_SCALE = 0.25  # of the logged doses' residual deviation: it finds a peak, and feels a slope
DOSE_RATE = 0.12  # of that scale, a step
ITEM_BATCH, ITEM_DRAWS, ITEM_RATE = 64, 8, 0.03  # a row's draws are compared, so more of them pay
ITEM_LANDMARKS = 48  # without Gaussian features, only items at the catalogue's edge could be best
PRICED_ROWS, PRICED_ITEMS = 256, 64  # the table of Q from which cost gets its price in training


def _ascend(
    parameters: np.ndarray, gradient: Callable[[], np.ndarray], rate: float, steps: int
) -> None:
    """Adam, in place. The rate falls to 0 over the second half of the steps."""
    mean = square = np.zeros_like(parameters)
    for step in range(1, steps + 1):
        slope = gradient()
        mean = MEAN_DECAY * mean + (1 - MEAN_DECAY) * slope
        square = SQUARE_DECAY * square + (1 - SQUARE_DECAY) * slope**2
        size = np.sqrt((square + FLOOR * square.mean()) / (1 - SQUARE_DECAY**step))
        stride = rate * min(1, 2 * (1 - step / steps)) / (1 - MEAN_DECAY**step)
        parameters += stride * mean / np.where(size > 0, size, 1)


def _gradient(
    policy: ParametricPolicy,
    design: np.ndarray,
    q: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """Σ π(a|x) Q(x, a) ∇log π(a|x) over a batch, with each row's mean Q as the baseline."""
    draws = policy.draw(design, rng)
    weights = draws.probabilities * draws.advantages(q(draws.actions))
    return policy.score(design, draws.actions, weights)


def learn_doses(
    objective: Objective, basis: Basis, steps: int, rng: np.random.Generator
) -> DoseRule:
    """A Gaussian policy on the basis, by ascent from the regression of the logged dose on it.

    A dose that is drawn in a hole counts as the nearest that is allowed. But a rule that does not
    read the context must give everyone the same, so it pays for the holes as for any tail.
    """
    space, x, doses = objective.nuisances.space, objective.support.x, objective.support.action
    assert isinstance(space, Continuous)
    design = basis(x)
    start = basis.regress(x, doses, penalty=1.0)
    scale = DOSE_SCALE * np.maximum((doses - design @ start).std(axis=0), 1e-6)
    policy = GaussianPolicy(start, scale, n_draws=DOSE_DRAWS)
    barred = barred_doses(objective.support) if basis.slope else ()
    inside = regions_of(barred, x)

    def q(rows: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        of_draws = inside[rows].repeat(drawn.shape[1], axis=0)
        allowed = nearest_allowed(drawn.reshape(len(of_draws), -1), barred, of_draws)
        return objective.of_draws(rows, allowed.reshape(drawn.shape))

    def gradient() -> np.ndarray:
        rows = objective.batch(DOSE_BATCH, rng)
        return _gradient(policy, design[rows], partial(q, rows), rng)

    _ascend(start, gradient, DOSE_RATE * scale.mean(), steps)
    rule = DoseRule(_within_common_doses(space, space.decode(doses)), basis, start, scale, barred)
    return with_doubts(rule, objective)


def _within_common_doses(space: Continuous, doses: np.ndarray) -> Continuous:
    """The space with a range that gives away no single row's dose. `doses` is (n, d)."""
    ends = map(common_range, doses.T, space.low, space.high)
    low, high = np.transpose(list(ends))
    return replace(space, low=low, high=high)


@dataclass(eq=False)
class _OneItem:
    """A softmax over items. It draws without sorting them, which a large catalogue needs."""

    parameters: np.ndarray
    items: np.ndarray

    def draw(self, X: np.ndarray, rng: np.random.Generator) -> ActionDraws:
        below = softmax(item_scores(X @ self.parameters, self.items), axis=1).cumsum(axis=1)
        drawn = [row[:-1].searchsorted(rng.random(ITEM_DRAWS)) for row in below]
        return ActionDraws(np.array(drawn))

    def score(self, X: np.ndarray, actions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σ weights · ∇log π, for weights that sum to 0 in each row, as advantages do."""
        if self.items.ndim == 3:
            drawn = self.items[np.arange(len(X))[:, None], actions]
        else:
            drawn = self.items[actions]
        return X.T @ np.einsum("ns,nsm->nm", weights, drawn)


@dataclass(frozen=True, eq=False)
class RankingProblem:
    """The search for a rule that picks items or slates.

    `log_rows` places the objective's rows in the user's log, and `costs` holds each item's cost.
    """

    objective: Objective
    log_rows: np.ndarray
    costs: np.ndarray

    @property
    def space(self) -> Slate:
        space = self.objective.nuisances.space
        assert isinstance(space, Slate)
        return space

    def _q(self, rows: np.ndarray, positions: np.ndarray, price: float) -> np.ndarray:
        """Q − (1 + price) · cost in standard units, (n, S), for items at (n, S, ...)
        `positions`."""
        vectors = self.space.encode(self.space.ids[positions], self.log_rows[rows])
        q = self.objective.of_draws(rows, vectors)
        spent = self.costs[positions].reshape(*q.shape, -1).sum(axis=2)
        return q - (1 + price) * spent / self.objective.scale

    def _blank(self, basis: Basis, allowed: np.ndarray, rng: np.random.Generator) -> RankingRule:
        """A rule with its items' features set, and no parameters yet."""
        space, items, item_basis = self.space, self.space.items, None
        if items is None:
            problem = "Learning slates needs items to choose from: pass ids and "
            raise InputError(problem, Argument("item_features"), ".")
        single = isinstance(space, Catalogue)
        if np.ptp(self.costs):
            items = np.column_stack([items, (self.costs - self.costs.mean()) / self.costs.std()])
        stds = items.reshape(-1, items.shape[-1]).std(axis=0)
        if single and items.ndim == 2 and (len(basis.landmarks) or not basis.slope):
            relevance = np.ones(items.shape[1])
            relevance[: space.width] = self.objective.geometry.relevance[-space.width :]
            shuffled = items[rng.permutation(len(items))]
            item_basis = Basis.fit(shuffled, rng, Geometry.plain(relevance), ITEM_LANDMARKS)
        return RankingRule(
            basis,
            parameters=np.empty(0),
            ids=space.ids,
            items=items.astype(np.float32) if items.ndim == 2 else None,
            item_scales=np.where(stds > 0, stds, np.inf),
            item_basis=item_basis,
            offsets=np.where(allowed, 0.0, -np.inf),
            length=None if single else space.length,
        )

    def learn(
        self,
        basis: Basis,
        steps: int,
        rng: np.random.Generator,
        price: float = 0.0,
        most_cost: float = np.inf,
    ) -> RankingRule:
        """A rule by ascent from showing all items alike, with cost at 1 + `price`.

        Items that cost over `most_cost` are left out.
        """
        allowed = self.space.shown & (self.costs <= most_cost)
        if not allowed.any():
            raise InputError("No item that the log shows is within the ", Argument("budget"), ".")
        rule = self._blank(basis, allowed, rng)
        places = np.flatnonzero(allowed)
        items = rule.described(self.space.items if rule.items is None else None)[..., places, :]
        design = basis(self.objective.support.x)
        parameters = np.zeros((design.shape[1], items.shape[-1]))

        def gradient() -> np.ndarray:
            rows = self.objective.batch(ITEM_BATCH, rng)
            of_rows = items[self.log_rows[rows]] if items.ndim == 3 else items
            policy: ParametricPolicy = (
                _OneItem(parameters, of_rows)
                if rule.length is None
                else PlackettLucePolicy(parameters, of_rows, rule.length, n_draws=ITEM_DRAWS)
            )
            return _gradient(policy, design[rows], lambda a: self._q(rows, places[a], price), rng)

        _ascend(parameters, gradient, ITEM_RATE, steps)
        return replace(rule, parameters=parameters)

    def _table(
        self, rng: np.random.Generator, more: Sequence[int] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """Some items, the cheapest and `more` among them, and their net Q on some rows."""
        shown = np.flatnonzero(self.space.shown)
        rows = self.objective.batch(PRICED_ROWS, rng)
        some = np.append(
            rng.choice(shown, PRICED_ITEMS), [shown[self.costs[shown].argmin()], *more]
        )
        q = self._q(rows, np.tile(some, (len(rows), 1)), price=0.0)
        return some, q * self.objective.scale

    def random_shares(
        self, single: RankingRule, budget: float, case: Cases, rng: np.random.Generator
    ) -> np.ndarray:
        """Each item's share in the best way to spend the budget without reading the context.

        `single` is the best item within the budget, and `case` any one row.
        """
        at_any_cost = self.learn(single.basis, SINGLE_STEPS, rng)
        best = [rule.positions(case).item() for rule in (single, at_any_cost)]
        some, q = self._table(rng, more=best)
        limits = Limits.of_budget(self.costs[some], budget, np.ones(1))
        shares = Lottery.best(q.mean(axis=0), self.costs[some, None], limits).shares
        return np.bincount(some, shares, len(self.costs))

    def learn_within(
        self, limits: Limits, pool: Cases, basis: Basis, rng: np.random.Generator
    ) -> RankingRule:
        """Trains with cost at about its right price, and then shifts the scores to the budget."""
        shown = np.flatnonzero(self.space.shown)
        some, q = self._table(rng)
        [budget] = limits.each
        [price] = prices_for(q, Limits.of_budget(self.costs[some], budget.bound, np.ones(len(q))))
        rule = self.learn(basis, STEPS, rng, price)
        scores = rule.scores(pool)
        # Where the budget binds, the search starts from scores that overspend it.
        start = np.ptp(scores[:, shown]) / (np.ptp(self.costs) or 1.0) * (price > 0)
        shift = start - prices_for(scores + start * self.costs, limits)[0]
        return replace(rule, offsets=rule.offsets + shift * self.costs)
