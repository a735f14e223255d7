"""The tree whose leaves' actions collect the greatest sum from an (n, K) table of scores.

Two levels at a time are searched exhaustively on coarse bins, so a rule that pays only through a
pair of columns is found. Each cut is then moved to its best place among the fine bins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from cme.data.disclosure import FEWEST_ROWS
from cme.learning.budget import ROUNDING, Spending, least_price
from cme.learning.discrete.orderings import Ordering
from cme.learning.rules.tree import Branch, Decision, Node

COARSE_BINS = 20  # the search of pairs takes time and memory as the square of this
PAIRED = 24  # the orderings, those along which the scores vary most, that enter the search of pairs
MIN_LEAF = FEWEST_ROWS  # a smaller leaf would describe single people
WORTH_A_LEAF = 0.03
"""A cut stays if it earns this share of the whole tree's gain over one action for everyone."""
BUDGET_STEPS = 7  # halvings of the price of cost. Moving the cuts then spends what is left


@dataclass(frozen=True, eq=False)
class Cut:
    """A tree under construction. A side is another cut, or the position of an action."""

    ordering: Ordering
    at: int
    lower: Cut | int
    upper: Cut | int

    def sides(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        below = self.ordering.codes[rows] < self.at
        return rows[below], rows[~below]


Draft = Cut | int


def actions_of(tree: Draft, rows: np.ndarray) -> np.ndarray:
    """The position of the tree's action for each of these rows."""
    if not isinstance(tree, Cut):
        return np.full(len(rows), tree)
    below = tree.ordering.codes[rows] < tree.at
    return np.where(below, actions_of(tree.lower, rows), actions_of(tree.upper, rows))


def _has_small_leaf(tree: Draft, rows: np.ndarray) -> bool:
    """Whether some leaf holds under `MIN_LEAF` of these rows, and not none."""
    if not isinstance(tree, Cut):
        return 0 < len(rows) < MIN_LEAF
    lower, upper = tree.sides(rows)
    return _has_small_leaf(tree.lower, lower) or _has_small_leaf(tree.upper, upper)


def _histogram(codes: np.ndarray, size: int, table: np.ndarray) -> np.ndarray:
    """(1 + K, size): each bin's count, and its sum of each column."""
    return np.array([np.bincount(codes, column, size) for column in (None, *table.T)])


def _best_leaf(sums: np.ndarray) -> np.ndarray:
    """From (1 + K, ...) counts and sums: what the best action collects, or −∞ on too few rows."""
    return np.where(sums[0] >= MIN_LEAF, sums[1:].max(axis=0), -np.inf)


def _best_stump(below: np.ndarray) -> np.ndarray:
    """From sums cumulated along the last axis: the most that one cut on it, or none, collects."""
    whole = below[..., -1:]
    cut = (_best_leaf(below) + _best_leaf(whole - below)).max(axis=-1)
    return np.maximum(cut, _best_leaf(whole)[..., 0])


class TreeSearch:
    """The search for one tree. The (n, K) `scores` are net of cost, and times the rows' weights."""

    def __init__(self, orderings: list[Ordering], scores: np.ndarray, spending: Spending) -> None:
        self.orderings, self.costs, self.weights = orderings, spending.costs, spending.weights
        self.scores = scores - scores.mean(axis=1, keepdims=True)
        self.rows = np.arange(len(scores))
        self.allowance = spending.budget * self.weights.sum() * (1 + ROUNDING)

    def best(self, depth: int) -> Draft:
        """The best tree of at most this depth, pruned of cuts that earn little.

        Under a budget, cost gets a price. The trees on both sides of the price that meets the
        budget then have their cuts moved to meet it exactly.
        """
        single: Draft = max(range(len(self.costs)), key=self._total_score)
        trees: list[Draft] = []
        priced = np.outer(self.weights, self.costs)

        def within_budget(price: float) -> bool:
            trees.append(self._grow(self.rows, self.scores - price * priced, depth))
            return self._spent(trees[-1]) <= self.allowance

        least_price(within_budget, np.abs(self.scores).mean(), self.costs, BUDGET_STEPS)
        if len(trees) > 1 and depth and self.orderings:  # where all gain alike, no price cuts
            best_action = int(self.scores.sum(axis=0).argmax())
            trees.append(Cut(self.orderings[0], 0, best_action, int(self.costs.argmin())))
        best = max([single, *map(self._locally_best, trees[-BUDGET_STEPS:])], key=self._total_score)
        least = WORTH_A_LEAF * (self._total_score(best) - self._total_score(single))
        while isinstance(best, Cut):
            simpler = self._locally_best(max(_pruned(best), key=self._total_score))
            if self._total_score(simpler) < self._total_score(best) - least:
                break
            best = simpler
        return best

    def _spent(self, tree: Draft) -> float:
        return float(self.weights @ self.costs[actions_of(tree, self.rows)])

    def _total_score(self, tree: Draft) -> float:
        """The sum of the scores that the tree collects; −∞ if it overspends, or has a small
        leaf."""
        if self._spent(tree) > self.allowance or _has_small_leaf(tree, self.rows):
            return -np.inf
        return float(self.scores[self.rows, actions_of(tree, self.rows)].sum())

    def _grow(self, rows: np.ndarray, scores: np.ndarray, depth: int) -> Draft:
        """The tree on these rows, grown from the top with two levels of lookahead."""
        table = np.asfortranarray(scores[rows])
        leaf = int(table.sum(axis=0).argmax())
        if not depth or not self.orderings or len(rows) < 2 * MIN_LEAF:
            return leaf
        cut = self._first_of_two(rows, table) if depth > 1 else self._only_cut(rows, table)
        if cut is None:
            return leaf
        lower, upper = (self._grow(side, scores, depth - 1) for side in cut.sides(rows))
        return lower if lower == upper else replace(cut, lower=lower, upper=upper)

    def _only_cut(self, rows: np.ndarray, table: np.ndarray) -> Cut | None:
        """The single cut that collects most from the rows' (n, K) `table`. Its sides are left at
        0."""
        best, most = None, -np.inf
        for ordering in self.orderings:
            below = _histogram(ordering.codes[rows], 0, table).cumsum(axis=1)
            sums = _best_leaf(below) + _best_leaf(below[:, -1:] - below)
            if sums.max() > most:
                best = Cut(ordering, int(sums.argmax()) + 1, 0, 0)
                most = sums.max()
        return best

    def _first_of_two(self, rows: np.ndarray, table: np.ndarray) -> Cut | None:
        """The cut after which one more on each side collects most."""
        centred = table - table.mean(axis=0)

        def coarse(ordering: Ordering) -> np.ndarray:
            return ordering.codes[rows] * COARSE_BINS // max(len(ordering.marks), COARSE_BINS)

        def variation(ordering: Ordering) -> float:
            sums = _histogram(coarse(ordering), 0, centred)
            return float(np.sum(sums[1:] ** 2 / np.maximum(sums[0], 1)))

        leading = sorted(self.orderings, key=variation, reverse=True)[:PAIRED]
        codes = [coarse(ordering) for ordering in leading]
        best = np.full((len(leading), 2, COARSE_BINS), -np.inf)
        for j, k in zip(*np.triu_indices(len(leading)), strict=True):
            sums = _histogram(codes[j] * COARSE_BINS + codes[k], COARSE_BINS**2, table)
            below = sums.reshape(-1, COARSE_BINS, COARSE_BINS).cumsum(axis=1).cumsum(axis=2)
            for first, lower in (j, below), (k, below.swapaxes(1, 2)):
                sides = np.stack([lower, lower[:, -1:] - lower], axis=1)
                best[first] = np.maximum(best[first], _best_stump(sides))
        totals = best.sum(axis=1)
        if np.isinf(totals.max()):
            return None
        first, last_bin = np.unravel_index(totals.argmax(), totals.shape)
        at = leading[first].codes[rows][codes[first] <= last_bin].max() + 1
        return Cut(leading[first], int(at), 0, 0)

    def _locally_best(self, tree: Draft) -> Draft:
        """Moves one cut at a time, to any column, for as long as that pays."""
        while True:
            spare = self.allowance - self._spent(tree)
            moved = max(self._moves(tree, self.rows, spare), key=self._total_score, default=tree)
            if self._total_score(moved) <= self._total_score(tree):
                return tree
            tree = moved

    def _moves(self, tree: Draft, rows: np.ndarray, spare: float) -> Iterator[Draft]:
        """For each cut, the tree with that cut in its best place within the budget."""
        if not isinstance(tree, Cut):
            return
        lower = actions_of(tree.lower, rows)
        upper = actions_of(tree.upper, rows)
        gain = self.scores[rows, lower] - self.scores[rows, upper]
        weights, costs = self.weights[rows], self.costs
        change = np.array([gain, weights * (costs[lower] - costs[upper])]).T
        room = spare + weights @ (costs[actions_of(tree, rows)] - costs[upper])
        best, most = tree, -np.inf
        for ordering in self.orderings if len(rows) else ():
            below = _histogram(ordering.codes[rows], 0, change).cumsum(axis=1)
            above = below[:, -1:] - below
            either_way = (below, tree.lower, tree.upper), (above, tree.upper, tree.lower)
            for sums, first, second in either_way:
                allowed = (np.minimum(below[0], above[0]) >= MIN_LEAF) & (sums[2] <= room)
                gains = np.where(allowed, sums[1], -np.inf)
                if gains.max() > most:
                    best = Cut(ordering, int(gains.argmax()) + 1, lower=first, upper=second)
                    most = gains.max()
        yield best
        below_rows, above_rows = tree.sides(rows)
        yield from (replace(tree, lower=t) for t in self._moves(tree.lower, below_rows, spare))
        yield from (replace(tree, upper=t) for t in self._moves(tree.upper, above_rows, spare))


def _pruned(tree: Draft) -> Iterator[Draft]:
    """Every tree that has one cut replaced by one of its sides."""
    if isinstance(tree, Cut):
        yield from (tree.lower, tree.upper)
        yield from (replace(tree, lower=side) for side in _pruned(tree.lower))
        yield from (replace(tree, upper=side) for side in _pruned(tree.upper))


def finished(
    tree: Draft, rows: np.ndarray, n_rows: int, final: Callable[[int, np.ndarray], int]
) -> Node:
    """The tree in the user's terms. `final(action, rows)` has the last word on each leaf."""
    if not isinstance(tree, Cut):
        return Decision(final(tree, rows), len(rows) / n_rows)
    pairs = zip((tree.lower, tree.upper), tree.sides(rows), strict=True)
    nodes = [
        finished(side, side_rows, n_rows, final) for side, side_rows in pairs if len(side_rows)
    ]
    if len(nodes) == 1:
        return nodes[0]
    lower, upper = nodes
    if isinstance(lower, Decision) and isinstance(upper, Decision) and lower.action == upper.action:
        return Decision(lower.action, len(rows) / n_rows)
    below = tree.ordering.names_lower_side(tree.at, rows)
    then, otherwise = (lower, upper) if below else (upper, lower)
    return Branch(tree.ordering.condition(tree.at, below), then=then, otherwise=otherwise)
