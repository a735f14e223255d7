"""What pooled item features can miss: the order of a slate, and the items' own effects."""

import numpy as np
import pandas as pd
import pytest

from cme import PolicyEvaluator

N = 1500
PRICE = np.linspace(-1, 1, 12)
DEAR_FIRST, CHEAP_FIRST = [10, 5, 1], [1, 5, 10]


def random_log(n_items, length, seed=0, n=N):
    """Contexts, slates drawn uniformly, and noise."""
    rng = np.random.default_rng(seed)
    slates = np.argsort(rng.random((n, n_items)), axis=1)[:, :length]
    return rng.normal(size=(n, 1)), slates, rng.normal(size=n)


def fitted(X, y, action, items, groups=None, **options):
    evaluator = PolicyEvaluator("kernel", random_state=0, **options)
    return evaluator.fit(X, y, action, item_features=items, groups=groups)


def holds(estimate, truth):
    low, high = estimate.interval()
    return low < truth < high


@pytest.fixture(scope="module")
def shop():
    """Dwell ignores the order. In revenue it matters for the price, and not for the rating."""
    X, slates, noise = random_log(12, 3)
    rating = np.cos(2.0 * np.arange(12))
    dwell = rating[slates].sum(axis=1)
    revenue = dwell + PRICE[slates] @ [1, 0.4, 0.2]
    Y = pd.DataFrame({"dwell": dwell + noise[::-1], "revenue": revenue + 0.5 * noise})
    return fitted(X, Y, slates, np.column_stack([PRICE, rating])), slates


def test_each_outcome_gets_the_pooling_that_it_needs(shop):
    evaluator, _ = shop
    change = evaluator.scorecard(DEAR_FIRST, CHEAP_FIRST)["revenue"]
    assert evaluator.slate_kernel_ == "mean"
    assert change.reliable and change.stderr < 0.15
    assert holds(change, 0.8 * (PRICE[10] - PRICE[1]))


def test_a_change_of_order_that_the_model_ignores_is_flagged(shop):
    evaluator, slates = shop

    def codes(policy, baseline=None):
        return evaluator.compare(policy, baseline, outcome="dwell").diagnostics.codes

    assert "unseen_change" in codes(DEAR_FIRST, CHEAP_FIRST) & codes(slates[:, ::-1])
    assert not codes(DEAR_FIRST, [1, 5, 9]) | codes(DEAR_FIRST, DEAR_FIRST) | codes(slates)


@pytest.mark.parametrize("kernel", ["mean", "position"])
def test_the_interval_allows_for_a_wrong_pooling(kernel):
    X, slates, noise = random_log(12, 3)
    y = PRICE[slates] @ [1, 0.4, 0.2] + noise
    evaluator = fitted(X, y, slates, PRICE[:, None], slate_kernel=kernel)
    change = evaluator.evaluate(DEAR_FIRST) - evaluator.evaluate(CHEAP_FIRST)
    truth = 0.8 * (PRICE[10] - PRICE[1])
    assert change.bias_allowance == pytest.approx(truth - change.value, rel=0.35)


def test_items_with_the_same_features_are_told_apart_in_every_outcome():
    X, items, noise = random_log(250, 1)
    own = np.random.default_rng(1).normal(size=250)
    Y = pd.DataFrame({"a": noise, "b": noise + X[:, 0], "c": own[items[:, 0]] + noise[::-1]})
    evaluator = fitted(X, Y, items[:, 0], pd.DataFrame({"tier": np.arange(250) % 3}))
    card = evaluator.scorecard(0)
    assert [name for name in Y if "item_effects" in card[name].diagnostics.codes] == ["c"]
    assert "unseen_change" in evaluator.compare(0, 3, outcome="a").diagnostics.codes


@pytest.mark.parametrize(
    ("n_special", "effect"), [(1, 1.5), (40, 0.2)], ids=["one hit", "many small gains"]
)
def test_a_policy_of_special_items_is_flagged_and_another_is_not(n_special, effect):
    X, slates, noise = random_log(250, 3)
    features = np.random.default_rng(1).normal(size=(250, 1))
    y = effect * (slates < n_special).sum(axis=1) + noise
    evaluator = fitted(X, y, slates, features, slate_kernel="mean")
    special = evaluator.evaluate(random_log(max(n_special, 3), 3, seed=2)[1])
    assert "item_effects" in special.diagnostics.codes
    assert evaluator.evaluate(slates[::-1]).reliable


@pytest.mark.parametrize("is_own_effect", [True, False])
def test_own_effects_are_told_from_what_a_group_shares(is_own_effect):
    X, slates, noise = random_log(250, 3)
    rng = np.random.default_rng(1)
    user = np.arange(N) // 3
    slates = slates[user]  # each user is shown one slate, three times
    shared = rng.normal(size=250)[slates].sum(axis=1) if is_own_effect else rng.normal(size=N)[user]
    features = rng.normal(size=(250, 1))
    evaluator = fitted(X, shared + noise, slates, features, groups=user, slate_kernel="mean")
    assert ("item_effects" in evaluator.evaluate(slates[0]).diagnostics.codes) == is_own_effect
