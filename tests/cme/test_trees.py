"""The tree search against brute force."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cme.learning.discrete import tree_search as search
from cme.learning.discrete.orderings import orderings, roundest
from cme.learning.limits import Limits, prices_for
from cme.learning.rules.tree import (
    Decision,
    as_text,
    cases_of,
    decide,
)

quick = settings(max_examples=12, deadline=None, derandomize=True)
seeds = st.integers(0, 10_000)


def grown(frame, kinds, scores, depth, costs=None, budget=np.inf):
    rows, costs = np.arange(len(frame)), np.zeros(scores.shape[1]) if costs is None else costs
    limits = Limits.of_budget(costs, budget, np.ones(len(rows)))
    draft = search.TreeSearch(orderings(frame, kinds, scores), scores, limits).best(depth)
    tree = search.finished(draft, rows, lambda action, own: Decision(action, len(own) / len(rows)))
    np.testing.assert_array_equal(decide(tree, frame), search.actions_of(draft, rows))
    return tree


def most(x, scores, depth):
    """What the best tree collects, by trying every one."""
    best = scores.sum(axis=0).max()
    for column, bound in product(x.T, range(5)) if depth else ():
        sides = column < bound, column >= bound
        if min(map(np.sum, sides)) >= search.MIN_LEAF:
            best = max(best, sum(most(x[s], scores[s], depth - 1) for s in sides))
    return best


@quick
@given(seeds)
def test_the_search_finds_the_best_tree_of_depth_two(seed):
    rng = np.random.default_rng(seed)
    x, scores = rng.integers(5, size=(60, 3)), rng.normal(size=(60, 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "WORTH_A_LEAF", 0)
        tree = grown(pd.DataFrame(x), dict.fromkeys(range(3), "number"), scores, 2)
    assert scores[np.arange(60), decide(tree, pd.DataFrame(x))].sum() >= most(x, scores, 2) - 1e-9


@quick
@given(seeds, st.floats(0, 1))
def test_a_budget_is_never_passed_and_is_nearly_spent(seed, budget):
    rng, costs = np.random.default_rng(seed), np.array([0.0, 1.0])
    frame = pd.DataFrame(rng.normal(size=(300, 2)))
    values = np.column_stack([np.zeros(300), 5 + frame[0]])
    tree = grown(frame, {0: "number", 1: "number"}, values, 2, costs, budget)
    assert budget - 0.03 <= decide(tree, frame).mean() <= budget + 1e-9
    [price] = prices_for(values, Limits.of_budget(costs, budget, np.ones(300)))
    assert (values - price * costs).argmax(axis=1).sum() == int(300 * budget + 1e-9)


def test_a_tree_reads_in_the_columns_own_units():
    frame = pd.DataFrame(
        product([18_000, 31_234.5, 47_000, np.nan], "abc"), columns=["pay", "town"]
    )
    frame = frame.loc[frame.index.repeat(10)]
    treat = ~(frame.pay < 40_000) & (frame.town != "b")
    scores = np.column_stack([np.zeros(120), treat - 0.5])
    tree = grown(frame, {"pay": "number", "town": "category"}, scores, 2)
    assert list(as_text(tree, np.array(["wait", "call"]))) == [
        "if pay < 40000:",
        "    wait (50.0% of rows)",
        "else:",
        "    if town is 'b':",
        "        wait (16.7% of rows)",
        "    else:",
        "        call (33.3% of rows)",
    ]
    assert [who for who, _ in cases_of(tree)] == ["pay < 40000", "town is 'b'", "everyone else"]


@settings(max_examples=60, derandomize=True)
@given(st.sets(st.floats(-1e30, 1e30, allow_subnormal=False), min_size=2, max_size=2).map(sorted))
def test_a_round_threshold_parts_its_neighbours(pair):
    assert pair[0] < roundest(*pair) <= pair[1]
