"""What is asked of the estimator: a policy, on a population."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.actions import Slate
from cme.actions.targets import Target
from cme.compute.design import Deferred, bound
from cme.data.circumstances import refuse_closed
from cme.data.columns import is_dask
from cme.data.log import Population
from cme.data.stable import ADVICE, shuffles
from cme.data.table import COPIED_BYTES, as_frame
from cme.errors import Argument, InputError
from cme.nuisance.nuisances import Nuisances
from cme.policies import PolicyLike

PENALTY = 1.0  # in rows, whatever n: weights that shrink as a regression would leave bias
ESTIMATED_PENALTY = 10.0  # from estimated propensities less is left to balance, so more is borne
MOST_MATCHES, CHANCE = 1.1, 3.0  # the mean of π/p, and its standard errors, that marks a copy


def _has_logged_rows(nuisances: Nuisances, population: Population) -> bool:
    """Whether the contexts are the log's in the log's order, to judge by a sample."""
    log = nuisances.log
    if nuisances.data.is_log(population) or population.n_rows != log.n_rows:
        return nuisances.data.is_log(population)
    return np.allclose(log.encoder(population.table.take(log.sample)), nuisances.data.sample_x)


@dataclass(frozen=True, eq=False)
class Question:
    """`target` is the policy on the population, and `on_log` the policy on the logged rows, where
    it is known there.

    The weights start from π(logged action) × `rows` × `inverse`, and `penalty` holds them near
    that. `rows` weighs the logged rows that may answer. `inverse` holds inverse propensities,
    which are the user's if `given`; if `estimated`, the model's take their place. Without
    `may_estimate`, the whole log's would be a wrong start. Any `period_weights` are already in
    `rows`.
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

    @classmethod
    def of(cls, nuisances: Nuisances, population: Population, policy: PolicyLike) -> Question:
        log, space, seed = nuisances.log, nuisances.space, nuisances.settings.seed
        # What is computed later, such as a distribution, must not follow the caller's array.
        if isinstance(policy, np.ndarray | pd.DataFrame) and 8 * policy.size <= COPIED_BYTES:
            policy = policy.copy()
        if shuffles(policy):
            raise InputError(Argument("policy"), ADVICE)
        if (
            isinstance(space, Slate)
            and space.is_by_row
            and not _has_logged_rows(nuisances, population)
        ):
            raise InputError(
                Argument("item_features"),
                " describes the log's own rows, so it cannot serve another population. Fit again "
                "without it, and give the log's and the policy's slates as (n, length, d) arrays "
                "of item features.",
            )
        question = cls.for_target(
            nuisances, population, space.target(policy, population.table, seed)
        )
        if nuisances.data.is_log(population) or is_dask(policy) or not space.is_portable(policy):
            return question
        return replace(question, on_log=space.target(policy, log.table, seed))

    @classmethod
    def for_target(
        cls, nuisances: Nuisances, population: Population, target: Target | Deferred[Target]
    ) -> Question:
        log, own = nuisances.log, nuisances.data.is_log(population)
        if own and log.allowed is not None:
            whole = (
                bound(target, as_frame(log.table.raw)) if isinstance(target, Deferred) else target
            )
            is_closed = np.any((whole.probabilities > 0) & ~log.allowed[:, whole.cells], axis=1)
            is_closed &= population.weights > 0
            refuse_closed(is_closed, "The policy", "Give those rows an action that was open.")
        plain = cls(
            population, target, target if own else None, (population if own else log).weights
        )
        if log.propensity is None:
            return plain
        return replace(
            plain, inverse=nuisances.space.reference(log.action) / log.propensity, given=True
        )

    def with_estimated_propensities(self, nuisances: Nuisances) -> Question:
        """The same question, with the model's propensities in place of any given ones."""
        if not (self.given or self.may_estimate):
            return self
        plain, estimated = replace(self, inverse=1.0, given=False), nuisances.propensities
        if estimated is None or self.on_log is None or not self.may_estimate:
            return plain
        # A policy that copies logged actions matches the log more often than chance allows.
        log, rows = nuisances.log, nuisances.log.sample[: nuisances.support.size]
        policy = bound(self.on_log[rows], log.sample_frame.iloc[: len(rows)])
        ratios = policy.share(log.action[rows]) / estimated.on_sample[: len(rows)]
        if ratios.mean() > MOST_MATCHES + CHANCE * ratios.std() / len(rows) ** 0.5:
            return plain
        return replace(plain, estimated=True, penalty=ESTIMATED_PENALTY)

    def using(self, rows: np.ndarray) -> Question:
        """The same question, answered from some of the logged rows."""
        return replace(self, rows=self.rows * rows, given=False, may_estimate=False)
