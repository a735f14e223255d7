"""From the evidence on discrete actions to a tree."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from cme.data.columns import Label
from cme.data.disclosure import FEWEST_ROWS
from cme.learning.discrete.orderings import orderings
from cme.learning.discrete.problem import DiscreteProblem, Found
from cme.learning.discrete.tree_search import Draft, TreeSearch, actions_of, finished
from cme.learning.rules.barred import barred_table
from cme.learning.rules.basis import Basis
from cme.learning.rules.discrete import TreeRule, kept_open
from cme.learning.rules.surrogate import Surrogate
from cme.learning.rules.tree import Decision

SCORE_SHARE, MAX_SCORE_SHARE = 2.5, 0.5
"""A tree is fitted to the values plus a share of the scores' departures from them, which place a
threshold more sharply but add noise. The share is the first number times the values' spread over
the departures', up to the second."""
BARRED_COST = 3.0  # times the greatest difference between values: no tree gains by a barred action


class TreeProblem(DiscreteProblem):
    """The search for a rule that asks a few questions about the user's own columns."""

    def rule(self, kinds: Mapping[Label, str], depth: int, rng: np.random.Generator) -> Found:
        evidence, rows = self.evidence, np.arange(len(self.pool))
        departures = evidence.scores - evidence.values
        spread = (evidence.values - evidence.values.mean(axis=0)).std() / (departures.std() or 1.0)
        table = evidence.values + min(SCORE_SHARE * spread, MAX_SCORE_SHARE) * departures
        tree = self._best_tree(self._on_pool(table, rng), kinds, depth)
        if not self._is_worth_personalising(table, self._taken(tree)[self.scored]):
            averages = np.tile(self._averages, (len(rows), 1))
            tree = self._best_tree(averages, kinds, depth if evidence.regions else 0)
        root = finished(tree, rows, self._leaf)
        rule = TreeRule(self.actions, evidence.regions, root, self._fallbacks)
        return self._checked(rule, rule.choose(self.pool))

    @cached_property
    def _barred(self) -> np.ndarray:
        """(n, K), for the pool."""
        return barred_table(self.evidence.regions, self.pool.x, len(self.actions))

    def _taken(self, tree: Draft) -> np.ndarray:
        """The action that each row of the pool gets."""
        named = actions_of(tree, np.arange(len(self.pool)))
        return kept_open(named, self.pool.allowed, self._fallbacks)

    def _on_pool(self, table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The scored rows' `table`, as (n, K) values with the same mean in any part of the pool.
        Every row gets a guess, and a scored one gains (table − guess) / the share that is scored.

        Limits count every row. If the unscored rows were guessed to be average, a tree would spend
        where few of them happen to lie, and they would then understate its gain.
        """
        if self.limits.each:
            guess = Surrogate.fit(self.evidence.x, self.evidence.values, Basis.linear(), rng)
            values = guess(self.pool.x)
        else:
            values = np.tile(self._averages, (len(self.pool), 1))
        values[self.scored] += (table - values[self.scored]) / self.scored.mean()
        return values

    def _best_tree(self, values: np.ndarray, kinds: Mapping[Label, str], depth: int) -> Draft:
        """The tree that collects most from the pool's (n, K) `values`, within the limits."""

        def as_named(table: np.ndarray) -> np.ndarray:
            """A closed action is worth, and uses, what its stand-in does."""
            return np.take_along_axis(table, self._stand_ins, axis=1)

        loss = BARRED_COST * np.ptp(self.evidence.values, axis=1).max()
        worst = np.minimum(values.min(axis=1, keepdims=True), self._averages.min()) - loss
        values = as_named(np.where(self._barred, worst, values))

        def unhelped(usage: np.ndarray) -> np.ndarray:
            """An action that is barred everywhere must not be a way to meet a limit."""
            return np.where(self._barred.all(axis=0), usage.max(axis=1, keepdims=True), usage)

        each = tuple(
            replace(limit, usage=as_named(unhelped(limit.usage))) for limit in self.limits.each
        )

        priced = values.copy()  # a category's levels are put in order of their gain after charges
        if each:
            charge = self._charge()
            priced[self.scored] -= (charge - charge.mean(axis=0)) / self.scored.mean()
        candidates = orderings(self.pool.frame, kinds, priced * self.limits.weights[:, None])
        return TreeSearch(candidates, values, replace(self.limits, each=each)).best(depth)

    def _leaf(self, action: int, rows: np.ndarray) -> Decision:
        """The leaf for these rows of the pool, with its expected gains, and after any caution."""
        evidence = self.evidence
        is_inside = np.zeros(len(self.pool), dtype=bool)
        is_inside[rows] = True
        is_inside = is_inside[self.scored]
        weights = evidence.weights * is_inside
        is_barred = self._barred[rows].mean(axis=0) > 0.5
        values = self._averages
        if np.count_nonzero(weights) >= FEWEST_ROWS:
            values = weights @ evidence.values / weights.sum()
        gains = self._gains(np.where(is_barred, -np.inf, values))
        if self.caution and not is_barred[self.safe] and not self._is_sure(action, is_inside):
            action = self.safe
        return Decision(action, share=len(rows) / len(self.pool), gains=gains)

    def _is_sure(self, action: int, is_inside: np.ndarray) -> bool:
        """Whether in these scored rows the action beats the safe one by `caution` errors."""
        evidence = self.evidence
        if not evidence.weights[is_inside].any():
            return False
        overall = evidence.advantage(evidence.scores, action, self.safe)
        found = overall.within(is_inside)
        # A small leaf may hold none of the rare large outcomes, and so look too certain.
        error = max(found.sampling_error, overall.sampling_error / is_inside.mean() ** 0.5)
        return bool(found.mean > self.caution * error)
