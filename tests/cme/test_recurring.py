"""Contexts that recur, such as search queries, get fits of their own."""

import numpy as np
import pytest

from cme import PolicyEvaluator
from cme.nuisance.recurring import RecurringContexts


def queries(n=900, count=60, seed=0):
    """Each query has a taste for items that its features do not tell."""
    rng = np.random.default_rng(seed)
    features, tastes = rng.normal(size=(count, 4)), rng.normal(size=(count, 3))
    query, slates = rng.integers(count, size=n), rng.normal(size=(n, 2, 3))
    y = np.vecdot(tastes[query], slates.mean(axis=1)) + 0.1 * rng.normal(size=n)
    return query, features[query], tastes[query], slates, y


def fitted(x, v, y, fold):
    columns = x, v, y, np.ones(len(y)), fold
    return RecurringContexts.fit(*columns).with_trust(np.zeros(len(y)), *columns)


def test_a_policy_that_knows_each_query_is_valued_by_that_querys_rows():
    _, X, tastes, slates, y = queries()
    evaluator = PolicyEvaluator(action_type="slate", slate_kernel="mean", random_state=0)
    wanted = np.stack([0.5 * tastes] * 2, axis=1)
    value = evaluator.fit(X, y, slates).evaluate(wanted).value
    assert value == pytest.approx(0.5 * np.mean(np.sum(tastes**2, axis=1)), rel=0.05)


def test_a_row_is_not_predicted_from_its_own_fold():
    _, x, _, slates, y = queries()
    v, fold = slates.mean(axis=1), np.arange(len(y)) % 5
    before, after = (fitted(x, v, each, fold) for each in (y, y + 0.01 * (fold == 2)))
    assert np.array_equal(before.coefficients[:, 2], after.coefficients[:, 2])
    assert not np.allclose(before.coefficients[:, 1], after.coefficients[:, 1])


def test_contexts_are_known_in_float32_and_strange_ones_are_left_alone():
    _, x, _, slates, y = queries()
    v, zero = slates.mean(axis=1), np.zeros(len(y))
    model = fitted(x, v, y, np.arange(len(y)) % 5)
    assert np.std(model.blend(zero, x.astype(np.float32), v, None) - y) < 0.15
    assert not model.blend(zero, x + 0.01 * np.eye(4)[3], v, None).any()


def test_nothing_is_fitted_where_contexts_do_not_recur_across_folds():
    query, x, _, slates, y = queries()
    v, ones = slates.mean(axis=1), np.ones(len(y))
    assert RecurringContexts.fit(x, v, y, ones, query % 5) is None
    assert RecurringContexts.fit(v, v, y, ones, np.arange(len(y)) % 5) is None


def test_a_context_of_few_rows_starts_from_the_slope_that_all_share():
    rng = np.random.default_rng(0)
    x, v = np.repeat(rng.normal(size=(400, 2)), 5, axis=0), rng.normal(size=(2000, 12))
    y, zero = v.sum(axis=1) / 12**0.5, np.zeros(2000)
    model = fitted(x, v, y, np.arange(2000) % 5)
    assert model.blend(zero, x, np.full(v.shape, 12**-0.5), None).mean() == pytest.approx(
        1, abs=0.1
    )


def test_a_fit_stops_at_a_bound_but_not_at_the_best_outcome_so_far():
    _, x, tastes, slates, y = queries()
    y, zero = np.maximum(y, -1), np.zeros(len(y))
    model = fitted(x, slates.mean(axis=1), y, np.arange(len(y)) % 5)
    assert model.blend(zero, x, -9 * tastes, None).min() >= -1
    assert model.blend(zero, x, 9 * tastes, None).max() > 2 * y.max()


@pytest.mark.parametrize(("discount", "pooling"), [(1.0, "mean"), (0.63, "position"), (0.3, "top")])
def test_the_queries_own_fits_tell_whether_order_matters(discount, pooling):
    _, X, tastes, slates, _ = queries(400, 40, seed=1)
    y = np.vecdot(tastes, slates[:, 0] + discount * slates[:, 1])
    evaluator = PolicyEvaluator(action_type="slate", random_state=0).fit(X, y, slates)
    assert evaluator.slate_kernel_ == pooling
