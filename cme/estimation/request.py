"""A question put to the estimator: a policy, on a population."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cme.actions.targets import Deferred, Target, bound
from cme.estimation.model import OutcomeModel
from cme.estimation.scan import Scan
from cme.inputs.log import SAMPLE_ROWS, gather, group_codes
from cme.inputs.table import Table, as_table, is_dask

_MOST_MATCHES = 1.1
_FIRMNESS = 10.0
"""Weights that start from guessed propensities have less left to balance, and bear more ridge."""


@dataclass(frozen=True, eq=False)
class Population:
    """The rows over which outcomes are averaged: the log's own, or another table's.

    `focus` weighs them, with a mean of 1. The other fields mean what they do in `Log`.
    """

    table: Table
    is_log: bool
    groups: np.ndarray | None
    lottery: np.ndarray
    focus: np.ndarray
    sample: np.ndarray
    sample_frame: pd.DataFrame

    @classmethod
    def of(cls, model: OutcomeModel, X: Any = None, groups: Any = None) -> Population:
        log = model.log
        if X is None:
            if groups is not None:
                raise ValueError("Here groups labels the rows of X; the log's go to fit.")
            everyone = np.broadcast_to(1.0, log.n_rows)
            return cls(
                log.table, True, log.groups, log.lottery, everyone, log.sample, log.sample_frame
            )
        names, own = (
            list(log.sample_frame.columns),
            list(getattr(X, "column_names", getattr(X, "columns", ()))),
        )
        if own != names and set(own) == set(names):  # a policy may read the columns by position
            X = X[names] if isinstance(X, pd.DataFrame) or is_dask(X) else X.select(names)
        table = as_table(X)
        n, codes = table.n_rows, group_codes(gather(table, groups=groups)["groups"])
        lottery = (np.random.default_rng(model.settings.seed).permutation(n) + 0.5) / n
        sample = np.argsort(lottery)[:SAMPLE_ROWS]
        frame = log.encoder.align(table.take(sample))
        return cls(table, False, codes, lottery, np.broadcast_to(1.0, n), sample, frame)

    def within(self, rows: np.ndarray) -> Population:
        """The part that a boolean mask selects."""
        return replace(self, focus=rows / rows.mean())

    def scan(self, model: OutcomeModel) -> Scan:
        if self.is_log:
            return model.scan
        folds = (self.lottery * len(self.lottery)).astype(int) % model.n_folds
        return Scan(model.reader, self.table, {"fold": folds}, model.settings.budget)


@dataclass(frozen=True, eq=False)
class Request:
    """`target` is the policy on the population, and `on_log` the policy on the logged rows, where
    it is known there.

    The weights start from π(logged action) × `tilt`, and are then balanced. `tilt` selects rows,
    and carries the inverse propensities. `plain_tilt` is the same without propensities, where they
    were given. `may_guess` is false where the whole log's propensities would be the wrong start.
    `firmness` multiplies the ridge that holds the weights to their start.
    """

    population: Population
    target: Target | Deferred
    on_log: Target | Deferred | None
    tilt: np.ndarray
    plain_tilt: np.ndarray | None = None
    may_guess: bool = True
    firmness: float = 1.0

    @classmethod
    def of(cls, model: OutcomeModel, population: Population, policy: Any) -> Request:
        log, space, seed = model.log, model.space, model.settings.seed
        target = space.target(policy, population.table, seed)
        on_log: Target | Deferred | None = target
        if not population.is_log:
            on_log = space.target(policy, log.table, seed) if space.is_portable(policy) else None
        return cls.for_target(model, population, target, on_log)

    @classmethod
    def for_target(
        cls,
        model: OutcomeModel,
        population: Population,
        target: Target | Deferred,
        on_log: Target | Deferred | None,
    ) -> Request:
        log, space = model.log, model.space
        tilt = population.focus if population.is_log else np.broadcast_to(1.0, log.n_rows)
        if log.propensity is None:
            return cls(population, target, on_log, tilt)
        inverse = space.reference(log.action) / log.propensity
        return cls(population, target, on_log, tilt * inverse, tilt)

    def unaided(self, model: OutcomeModel) -> Request:
        """The same question, with the model's guess in place of any given propensities."""
        tilt, guess = self.tilt if self.plain_tilt is None else self.plain_tilt, model.guess
        plain = replace(self, tilt=tilt, plain_tilt=None)
        if guess is None or self.on_log is None or not self.may_guess:
            return plain
        # A policy that copies logged actions matches the log more often than chance allows.
        log, rows = model.log, model.support.rows
        policy = bound(self.on_log[rows], log.sample_frame.iloc[: len(rows)])
        ratios = policy.share(log.action[rows]) / guess[rows]
        if ratios.mean() > _MOST_MATCHES + 3 * ratios.std() / len(rows) ** 0.5:
            return plain
        return replace(plain, tilt=tilt / guess, firmness=_FIRMNESS)

    def using(self, rows: np.ndarray) -> Request:
        """The same question, answered from some of the logged rows."""
        return replace(self, tilt=self.tilt * rows, plain_tilt=None, may_guess=False)
