"""The tree whose leaves' actions collect the greatest sum from an (n, K) table of scores.

Two levels at a time are searched exhaustively on coarse bins, so a rule that pays only through a
pair of columns is found. Each cut is then moved to its best place among the fine bins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cme.data.disclosure import FEWEST_ROWS
from cme.learning.discrete.orderings import Ordering
from cme.learning.limits import Limits, search_prices
from cme.learning.rules.tree import Branch, Decision, Node

COARSE_BINS = 20  # the search of pairs takes time and memory as the square of this
PAIRED = 24  # the orderings, those along which the scores vary most, that enter the search of pairs
MIN_LEAF = FEWEST_ROWS  # a smaller leaf would describe single people
WORTH_A_LEAF = 0.03
"""A cut stays if it earns this share of the whole tree's gain over one action for everyone."""
PRICED_TREES = 5  # grown for each limit, in the search for prices. Moving cuts then uses the rest
POLISHED = 4  # of the trees that were grown last, whose cuts are then moved
LEAST_GAIN = 1e-12  # of the values' spread: a move that gains less gains only by rounding


@dataclass(frozen=True, eq=False)
class Cut:
    """A tree under construction. A side is another cut, or the position of an action."""

    ordering: Ordering
    at: int
    lower: Cut | int
    upper: Cut | int

    def sides(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        below = self.ordering.codes.take(rows) < self.at
        return rows.compress(below), rows.compress(~below)  # several times as fast as a mask


Draft = Cut | int


def _leaves(tree: Draft, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each leaf's action, and those of the `rows` that reach it."""
    if isinstance(tree, Cut):
        lower, upper = tree.sides(rows)
        yield from _leaves(tree.lower, lower)
        yield from _leaves(tree.upper, upper)
    else:
        yield tree, rows


def actions_of(tree: Draft, rows: np.ndarray) -> np.ndarray:
    """The position of the tree's action for each of these rows."""
    actions = np.empty(rows.max(initial=0) + 1, dtype=int)
    for action, reached in _leaves(tree, rows):
        actions[reached] = action
    return actions.take(rows)


def _histogram(codes: np.ndarray, size: int, table: np.ndarray) -> np.ndarray:
    """(1 + K, size): each bin's count, and its sum of each column."""
    codes = codes.astype(np.intp, copy=False)
    return np.array([np.bincount(codes, column, size) for column in (None, *table.T)])


def _best_leaf(sums: np.ndarray) -> np.ndarray:
    """From (1 + K, ...) counts and sums: what the best action collects, or −∞ on too few rows."""
    return np.where(sums[0] >= MIN_LEAF, sums[1:].max(axis=0), -np.inf)


def _best_stump(below: np.ndarray) -> np.ndarray:
    """From sums cumulated along the last axis: the most that one cut on it, or none, collects."""
    whole = below[..., -1:]
    cut = (_best_leaf(below) + _best_leaf(whole - below)).max(axis=-1)
    return np.maximum(cut, _best_leaf(whole)[..., 0])


class Merit(NamedTuple):
    """Of a tree, greater when better: first its `slack`, which is 0 within the limits and negative
    beyond them, and then the mean value that it collects."""

    slack: float
    value: float


class TreeSearch:
    """The search for one tree, on (n, K) `values` that are net of cost."""

    def __init__(self, orderings: list[Ordering], values: np.ndarray, limits: Limits) -> None:
        self.orderings = orderings
        self.limits = limits
        self.rows = np.arange(len(values))
        self.values = values - values.mean(axis=1, keepdims=True)
        self.least_gain = LEAST_GAIN * float(self.values.std())
        usages = [np.broadcast_to(limit.usage, values.shape) for limit in limits.each]
        # (1 + J, K, n): each row's part in the mean value, and in the mean usage of each limit.
        tables = np.array([self.values, *usages])
        self.parts = np.ascontiguousarray(tables.mT * limits.weights)

    def best(self, depth: int) -> Draft:
        """The best tree of at most this depth, pruned of cuts that earn little.

        Each limit gets a price. The trees that are best at prices near the right ones then have
        their cuts moved, to meet the limits exactly.
        """
        singles: list[Draft] = list(range(self.values.shape[1]))
        single = max(singles, key=self._merit)
        trees: list[Draft] = []
        weights = self.limits.weights / self.limits.weights.max()

        def best_at(prices: np.ndarray) -> np.ndarray:
            priced = (self.values - self.limits.charge(prices)) * weights[:, None]
            trees.append(_trimmed(self._grow(self.rows, priced, depth), self.rows, priced))
            return actions_of(trees[-1], self.rows)

        known = [actions_of(action, self.rows) for action in singles]
        rounds = 1 + PRICED_TREES * len(self.limits.each)
        search_prices(best_at, self.values, self.limits, known=known, rounds=rounds)
        starts = [*trees[:-POLISHED][:1], *trees[-POLISHED:]]
        if len(trees) > 1 and depth and self.orderings:  # where all gain alike, no price cuts
            greediest = int(np.argmax(self.limits.weights @ self.values))
            starts.append(Cut(self.orderings[0], 0, lower=greediest, upper=single))
        best = max([single, *map(self._locally_best, starts)], key=self._merit)
        if self._merit(best).slack < 0:
            raise self.limits.refusal()

        least = WORTH_A_LEAF * abs(self._merit(best).value - self._merit(single).value)
        while isinstance(best, Cut):
            simpler = self._locally_best(max(_pruned(best), key=self._merit))
            if self._merit(simpler) < Merit(0.0, self._merit(best).value - least):
                break
            best = simpler
        return best

    def _means(self, leaves: Iterable[tuple[int, np.ndarray]]) -> np.ndarray:
        """(1 + J,): the mean value that a tree's `_leaves` collect, and their mean usage of each
        limit."""
        return np.sum([[each[a].take(rows).sum() for each in self.parts] for a, rows in leaves], 0)

    def _parts_under(self, tree: Draft, rows: np.ndarray) -> np.ndarray:
        """(1 + J, rows): the `parts` of these rows, under the tree's actions."""
        places = actions_of(tree, rows) * len(self.rows) + rows
        return self.parts.reshape(len(self.parts), -1).take(places, axis=1)

    def _merit(self, tree: Draft) -> Merit:
        leaves = list(_leaves(tree, self.rows))
        if any(0 < len(rows) < MIN_LEAF for _, rows in leaves):
            return Merit(-np.inf, -np.inf)
        means = self._means(leaves)
        return Merit(-float(self.limits.excess(means[1:])), float(means[0]))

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
        merit = self._merit(tree)
        while True:
            moves = self._moves(tree, self.rows, self._means(_leaves(tree, self.rows)))
            to_beat = Merit(merit.slack, merit.value + self.least_gain)
            # A move may leave too few rows in a leaf further down, so each is checked in turn.
            promising = sorted((m for m in moves if m[0] > to_beat), key=lambda m: m[0])
            checked = ((self._merit(moved), moved) for _, moved in reversed(promising))
            found = next((move for move in checked if move[0] > to_beat), None)
            if found is None:
                return tree
            merit, tree = found

    def _moves(
        self, tree: Draft, rows: np.ndarray, means: np.ndarray
    ) -> Iterator[tuple[Merit, Draft]]:
        """For each cut, the tree with that cut in its best place, and the merit that it then has.

        `tree` is the part that these `rows` reach of a whole tree, which has these `means`.
        """
        if not isinstance(tree, Cut) or not len(rows):
            return
        change = (self._parts_under(tree.lower, rows) - self._parts_under(tree.upper, rows)).T
        if_all_upper = means - (tree.ordering.codes.take(rows) < tree.at) @ change

        # (orderings, 2, bins, 2 + J): the rows that follow `tree.lower`, below a cut or above it.
        n_bins = max(len(ordering.marks) for ordering in self.orderings)
        histograms = [_histogram(o.codes.take(rows), n_bins, change).T for o in self.orderings]
        below = np.cumsum(histograms, axis=1)
        sums = np.stack([below, below[:, -1:] - below], axis=1)
        moved = if_all_upper + sums[..., 1:]
        is_possible = sums[..., 0].min(axis=1, keepdims=True) >= MIN_LEAF
        slack = np.where(is_possible, -self.limits.excess(moved[..., 1:]), -np.inf)
        value = np.where(slack == slack.max(), moved[..., 0], -np.inf)
        place, is_swapped, last_bin = np.unravel_index(value.argmax(), value.shape)
        first, second = (tree.upper, tree.lower) if is_swapped else (tree.lower, tree.upper)
        cut = Cut(self.orderings[place], int(last_bin) + 1, lower=first, upper=second)
        yield Merit(slack.max(), value.max()), cut

        rows_below, rows_above = tree.sides(rows)
        for merit, side in self._moves(tree.lower, rows_below, means):
            yield merit, replace(tree, lower=side)
        for merit, side in self._moves(tree.upper, rows_above, means):
            yield merit, replace(tree, upper=side)


def _trimmed(tree: Draft, rows: np.ndarray, scores: np.ndarray) -> Draft:
    """The tree without the branches that are too slight to outlast pruning, by cost-complexity:
    a cut must earn a quarter of `WORTH_A_LEAF`. Moving and pruning cuts costs their number squared.
    """
    gain = scores[rows, actions_of(tree, rows)].sum() - scores.sum(axis=0).max()
    price_of_cut = WORTH_A_LEAF / 4 * gain

    def best_part(node: Draft, rows: np.ndarray) -> tuple[Draft, float, np.ndarray]:
        """The part that is kept, what it collects net of its cuts, and each action's sum."""
        if not isinstance(node, Cut):
            sums = scores[rows].sum(axis=0)
            return node, sums[node], sums
        rows_below, rows_above = node.sides(rows)
        lower, lower_net, lower_sums = best_part(node.lower, rows_below)
        upper, upper_net, upper_sums = best_part(node.upper, rows_above)
        net, sums = lower_net + upper_net - price_of_cut, lower_sums + upper_sums
        if net > sums.max():
            return replace(node, lower=lower, upper=upper), net, sums
        return int(sums.argmax()), sums.max(), sums

    return best_part(tree, rows)[0]


def _pruned(tree: Draft) -> Iterator[Draft]:
    """Every tree that has one cut replaced by one of its sides."""
    if isinstance(tree, Cut):
        yield from (tree.lower, tree.upper)
        yield from (replace(tree, lower=side) for side in _pruned(tree.lower))
        yield from (replace(tree, upper=side) for side in _pruned(tree.upper))


def finished(tree: Draft, rows: np.ndarray, leaf: Callable[[int, np.ndarray], Decision]) -> Node:
    """The tree in the user's terms. `leaf(action, rows)` has the last word on each leaf."""
    if not isinstance(tree, Cut):
        return leaf(tree, rows)
    pairs = zip((tree.lower, tree.upper), tree.sides(rows), strict=True)
    nodes = [finished(side, side_rows, leaf) for side, side_rows in pairs if len(side_rows)]
    if len(nodes) == 1:
        return nodes[0]
    lower, upper = nodes
    if isinstance(lower, Decision) and isinstance(upper, Decision) and lower.action == upper.action:
        return replace(leaf(lower.action, rows), action=lower.action)
    below = tree.ordering.names_lower_side(tree.at, rows)
    then, otherwise = (lower, upper) if below else (upper, lower)
    return Branch(tree.ordering.condition(tree.at, below), then=then, otherwise=otherwise)
