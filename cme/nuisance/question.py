"""Step 5 of the method: what is asked of the estimator, which is a policy on a population."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.actions import Continuous, Slate
from cme.actions.targets import Target
from cme.compute.design import Deferred, bound
from cme.data.circumstances import refuse_closed
from cme.data.columns import is_dask
from cme.data.log import Log
from cme.data.population import Population
from cme.data.stable import ADVICE, shuffles
from cme.data.table import COPIED_BYTES, as_frame
from cme.errors import Argument, InputError
from cme.inference.scores import BEYOND_CHANCE
from cme.nuisance.doses.stand_in import StandInRule
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.regressor import LARGE_ROWS
from cme.policies import PolicyLike

PENALTY = 1.0  # in rows, whatever n: weights that shrink as a regression would leave bias
ESTIMATED_PENALTY = 10.0  # from estimated propensities less is left to balance, so more is borne
FEWEST_ROWS = 40  # of another population: fewer show no rule, and average no error away
MOST_MATCHES = 1.1  # a mean of π / p above this, and beyond chance, marks a copy of the log


@dataclass(frozen=True, eq=False)
class Question:
    """What would the mean outcome be, if a `population` were treated as the `target` says?

    It also says where the weights that answer it start: sᵢ = π(aᵢ | xᵢ) × rowsᵢ × inverseᵢ.

    Attributes:
        population: The rows to average over: the log's, a part of them, or another table's.
        target: What the policy does on each of those rows.
        on_log: What it does on each logged row, or None if that is not known.
        rows: (n,): how much each logged row may count in the answer: its sample weight, or 0.
        inverse: (n,) inverse propensities, or 1 for all rows.
        given: Whether those come from the user's propensities.
        estimated: Whether the weights are also divided by the propensity model's estimates.
        may_estimate: False where that model, which is of the whole log, would be a wrong start, as
            for an effect on the treated.
        penalty: λ, in rows. It holds the balanced weights near their start.
        period_weights: (n,): the weight of each row's period, if any. It is already in `rows`.
        stand_in_misses: Where a `StandInRule` gives `on_log` for an array of doses, its miss for
            each amount. That is infinite if the array is too short for one.
    """

    population: Population
    target: Target | Deferred[Target]
    on_log: Target | Deferred[Target] | None
    rows: np.ndarray
    inverse: np.ndarray | float = 1.0
    given: bool = False
    estimated: bool = False
    may_estimate: bool = True
    penalty: float = PENALTY
    period_weights: np.ndarray | None = None
    stand_in_misses: tuple[float, ...] = ()

    @classmethod
    def of(cls, nuisances: Nuisances, population: Population, policy: PolicyLike) -> Question:
        """The question about a user's `policy`, in any of its forms."""
        space = nuisances.space
        seed = nuisances.settings.seed
        # What is computed later, such as a distribution, must not follow the caller's array.
        if isinstance(policy, np.ndarray | pd.DataFrame) and 8 * policy.size <= COPIED_BYTES:
            policy = policy.copy()
        if shuffles(policy):
            raise InputError(Argument("policy"), ADVICE)
        has_candidates_by_row = isinstance(space, Slate) and space.is_by_row
        if has_candidates_by_row and not _has_logged_rows(nuisances, population):
            raise InputError(
                Argument("item_features"),
                " describes the log's own rows, so it cannot serve another population. Fit again "
                "without it, and give the log's and the policy's slates as (n, length, d) arrays "
                "of item features.",
            )
        target = space.target(policy, population.table, seed)
        question = cls.for_target(nuisances, population, target)
        if nuisances.data.is_log(population):
            return question
        if not is_dask(policy) and space.is_portable(policy):
            return replace(question, on_log=space.target(policy, nuisances.log.table, seed))
        return question._with_stand_in(nuisances) if space.has_dose_curve else question

    def _with_stand_in(self, nuisances: Nuisances) -> Question:
        """For an array of doses on another population: a rule like it acts on the logged rows."""
        if self.population.n_rows < FEWEST_ROWS:
            return replace(self, stand_in_misses=(np.inf,))
        space, encoder = nuisances.space, nuisances.log.encoder
        assert isinstance(space, Continuous)
        x = encoder(self.population.sample_frame.iloc[:LARGE_ROWS])
        rules = [StandInRule.fit(x, each) for each in self.sampled(LARGE_ROWS)[0].actions[:, 0].T]
        on_log = space.target(
            lambda X: space.decode(np.hstack([rule.doses(encoder(as_frame(X))) for rule in rules])),
            nuisances.log.table,
            nuisances.settings.seed,
        )
        return replace(self, on_log=on_log, stand_in_misses=tuple(rule.miss for rule in rules))

    @classmethod
    def for_target(
        cls, nuisances: Nuisances, population: Population, target: Target | Deferred[Target]
    ) -> Question:
        """The question about an encoded `target`. It starts from any propensities of the user's."""
        log = nuisances.log
        if nuisances.data.is_log(population):
            _refuse_closed_actions(log, population, target)
            question = cls(population, target, on_log=target, rows=population.weights)
        else:
            question = cls(population, target, on_log=None, rows=log.weights)
        if log.propensity is None:
            return question
        inverse = nuisances.space.reference(log.action) / log.propensity
        return replace(question, inverse=inverse, given=True)

    def with_estimated_propensities(self, nuisances: Nuisances) -> Question:
        """The same question, with the model's propensities in place of any given ones. Where the
        model's would be a wrong start, it has neither."""
        if not (self.given or self.may_estimate):
            return self
        plain = replace(self, inverse=1.0, given=False)
        if nuisances.propensities is None or self.on_log is None or not self.may_estimate:
            return plain
        # π / p averages 1, unless the policy copies the logged actions.
        log = nuisances.log
        size = nuisances.support.size
        share = on_sample(self.on_log, log, size=size).share(log.action[log.sample[:size]])
        ratios = share / nuisances.propensities.on_sample[:size]
        if ratios.mean() > MOST_MATCHES + BEYOND_CHANCE * ratios.std() / len(ratios) ** 0.5:
            return plain
        return replace(plain, estimated=True, penalty=ESTIMATED_PENALTY)

    def using(self, rows: np.ndarray) -> Question:
        """The same question, answered from the logged rows that an (n,) mask selects."""
        return replace(self, rows=self.rows * rows, given=False, may_estimate=False)

    def sampled(self, size: int | None = None) -> tuple[Target, np.ndarray]:
        """The target and the rows' weights, on the population's sample or its first `size`."""
        population = self.population
        target = on_sample(self.target, population, size=size)
        return target, population.weights[population.sample[:size]]


def on_sample(
    target: Target | Deferred[Target], population: Population, *, size: int | None = None
) -> Target:
    """What a target does on its population's sample, or on the first `size` rows of that."""
    return bound(target[population.sample[:size]], population.sample_frame.iloc[:size])


def _refuse_closed_actions(
    log: Log, population: Population, target: Target | Deferred[Target]
) -> None:
    """Refuses a target that gives a logged row an action that was not open to it. A row outside
    the population may get any."""
    if log.allowed is None:
        return
    whole = bound(target, as_frame(log.table.raw)) if isinstance(target, Deferred) else target
    is_closed = np.any((whole.probabilities > 0) & ~log.allowed[:, whole.cells], axis=1)
    is_closed &= population.weights > 0
    refuse_closed(is_closed, "The policy", "Give those rows an action that was open.")


def _has_logged_rows(nuisances: Nuisances, population: Population) -> bool:
    """Whether a population's contexts are the log's, in the log's order, to judge by a sample."""
    log = nuisances.log
    if nuisances.data.is_log(population):
        return True
    if population.n_rows != log.n_rows:
        return False
    return np.allclose(log.encoder(population.table.take(log.sample)), nuisances.data.sample_x)
