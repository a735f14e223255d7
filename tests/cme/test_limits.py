"""Guardrails, costs by row, doses within a budget, ranks, and scikit-learn's searches."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy.optimize import linprog
from sklearn.model_selection import GridSearchCV

import cme
from cme import PolicyLearner
from cme.learning.limits import Limit, Limits, prices_for

rng, n = np.random.default_rng(2), 700
X = pd.DataFrame({"keen": rng.random(n), "touchy": rng.random(n)})
action = rng.choice(["call", "wait"], n)
called, noise = action == "call", rng.normal(size=(2, n))
Y = pd.DataFrame({"sales": called * X.keen, "anger": 1 + called * X.touchy}) + 0.1 * noise.T


def learner(**parameters):
    return PolicyLearner(random_state=0, outcome_model="kernel", **parameters)


def best_within(gains, usage, bound):
    """The most that calling any share of each row earns, with mean usage within the bound."""
    return -linprog(-gains / n, [usage / n], [bound], bounds=(0, 1)).fun


def test_the_prices_of_two_limits_solve_their_linear_programme():
    values, *usages = np.random.default_rng(0).random((3, 300, 3))
    limits = Limits(tuple(Limit(usage, 0.4) for usage in usages), np.full(300, 1 / 300))
    choices = np.argmax(values - limits.charge(prices_for(values, limits)), axis=1)
    one_each = np.kron(np.eye(300), np.ones(3))
    best = linprog(-values.ravel(), np.reshape(usages, (2, -1)), [120, 120], one_each, np.ones(300))
    assert limits.allows(choices) and limits.mean(values, choices) > -0.99 * best.fun / 300


@pytest.mark.parametrize("policy", ["kernel", "linear", "tree"])
def test_a_guardrail_holds_and_leaves_most_of_the_gain(policy, tmp_path):
    sign, bound = (-1, (-1.15, None)) if policy == "linear" else (1, 1.15)
    found = learner(policy=policy, guardrails={"anger": bound})
    calls = found.fit(X, Y * [1, sign], action, outcome="sales").predict(X) == "call"
    anger = 1 + np.mean(calls * X.touchy)
    assert anger < 1.16 and np.mean(calls * X.keen) > 0.85 * best_within(X.keen, X.touchy, 0.15)
    mean = found.guardrails_["anger"]
    assert abs(sign * mean.value - anger) < 3 * mean.stderr
    assert 0.23 < found.random_shares_["call"] < 0.15 / X.touchy.mean()
    found.save(path := tmp_path / "rule.cme")
    assert str(cme.load(path)) == str(found) and cme.load(path).guardrails == found.guardrails
    np.testing.assert_array_equal(cme.load(path).predict(X), found.predict(X))


def test_a_guardrail_that_the_latest_rows_break_makes_the_gain_unreliable():
    day = np.arange(n) // 50
    later = Y.assign(anger=Y.anger + (day >= 11))
    found = learner(policy="tree", guardrails={"anger": 1.15}).fit(X, later, action, time=day)
    assert "guardrail_broken" in found.gain_.diagnostics.codes and not found.gain_.reliable


@pytest.mark.parametrize(
    ("guardrails", "message"),
    [
        ({"anger": 0.9}, r"keeps the mean of 'anger' at most 0.9: the nearest is about (1|0\.9)"),
        ({"angre": 2}, "Did you mean 'anger'"),
        ({"anger": (2, 1)}, "finite bounds"),
        ({"anger": 2, "sales": 2}, "outcome is missing"),
        (0.5, "must map columns"),
    ],
)
def test_bad_guardrails_are_named(guardrails, message):
    with pytest.raises(ValueError, match=message):
        learner(guardrails=guardrails).fit(X[:200], Y[:200], action[:200])


def test_each_rows_own_cost_steers_a_budget_and_closed_actions_stay_closed():
    price = pd.DataFrame({"call": 0.05 + 0.5 * X.touchy})
    found = learner(budget=0.05).fit(X[["keen"]], Y.sales, action, cost=price)
    calls, net = found.predict(X, cost=price) == "call", X.keen - price.call
    assert found.cost_.value == pytest.approx(np.mean(calls * price.call))
    assert 0.048 < found.cost_.value <= 0.05
    assert np.mean(calls * net) > 0.95 * best_within(net, price.call, 0.05)
    gain = found.gain_over_safe_
    assert abs(gain.value - np.mean(calls * net)) < 3 * gain.stderr
    curve = found.ranking().gain(calls.mean())
    assert abs(curve.value - np.mean(calls * net)) < 3 * curve.stderr

    ranked = found.rank(X, cost=price)
    assert np.abs(ranked.expected_gain - net).mean() < 0.03 and (ranked.best_offer == "call").all()
    assert sorted(ranked["rank"][calls]) == list(range(1, calls.sum() + 1))

    is_open = pd.DataFrame({"call": X.index % 2 == 0, "wait": True})
    kept = found.predict(X, cost=price, allowed=is_open) == "call"
    np.testing.assert_array_equal(kept, calls & is_open.call)
    with pytest.raises(ValueError, match="no action open in row 1"):
        found.predict(X, cost=price, allowed=is_open.assign(wait=False))
    for reordered in {"cost": price[::-1]}, {"cost": price, "allowed": is_open[::-1]}:
        with pytest.raises(ValueError, match="indexes of X"):
            found.predict(X, **reordered)
    with pytest.raises(ValueError, match="indexes of X and cost"):
        learner().fit(X[:200], Y.sales[:200], action[:200], cost=price[:200][::-1])
    with pytest.raises(ValueError, match="each row's own costs"):
        found.predict(X)
    with pytest.raises(ValueError, match="keeps no logged row"):
        pickle.loads(pickle.dumps(found)).ranking()


@pytest.mark.parametrize("policy", ["kernel", "tree"])
def test_a_budget_for_doses_goes_to_those_who_respond(policy):
    dose = np.clip(np.random.default_rng(0).uniform(-2, 10, n), 0, None)
    y = (X.keen > 0.5) * 0.3 * dose + 0.1 * noise[0]
    found = learner(policy=policy, cost=0.1, budget=0.2).fit(X, y, dose)
    given = found.predict(X)
    assert 1.8 < given.mean() <= 2 and given[X.keen < 0.45].mean() < 0.2
    truth = np.mean((((X.keen > 0.5) * 0.3 - 0.1) * given)[found.holdout_])
    assert found.safe_action_ == 0
    assert abs(found.gain_over_safe_.value - truth) < 3 * found.gain_over_safe_.stderr < truth


def test_counts_give_what_a_row_for_each_person_gives():
    people = pd.DataFrame({"keen": X.keen > 0.5, "action": action, "y": Y.sales > 0.5})
    people["y"] |= ~called & (X.touchy > 0.7)
    cells = people.value_counts().reset_index()
    found = learner(policy="tree").fit(
        cells[["keen"]], cells.y, cells.action, counts=cells["count"]
    )
    assert found.predict(pd.DataFrame({"keen": [False, True]})).tolist() == ["wait", "call"]
    assert len(found.holdout_) == n // 4 and found.gain_.stderr < 0.06
    with pytest.raises(ValueError, match=r"counts is 0\.5"):
        found.fit(cells[["keen"]], cells.y, cells.action, counts=np.full(len(cells), 0.5))


@pytest.mark.parametrize("policy", ["kernel", "tree"])
def test_an_action_of_a_few_rows_is_never_given(policy):
    rare = X.index[:300] % 34 == 0
    y = Y.sales[:300] + 5 * rare - 30 * (X.index[:300] == 7)
    taken = np.where(rare, "gift", action[:300])
    with pytest.warns(UserWarning):  # of the outlier
        found = learner(policy=policy).fit(X[:300], y, taken)
    assert found.shares_["gift"] == 0 and found.best_single_ != "gift"
    with pytest.raises(ValueError, match="No policy that the log supports"):
        found.set_params(cost={"call": 1, "wait": 1}, budget=0.5).fit(X[:300], Y.sales[:300], taken)


def test_a_search_scores_each_rule_on_the_other_rows():
    search = GridSearchCV(learner(policy="tree", cost={"call": 0.5}), {"max_depth": [0, 1]}, cv=2)
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(X, Y.sales, action=action)
    assert search.cv_results_["mean_test_score"] == pytest.approx([0, 0.125], abs=0.03)
    assert search.feature_names_in_.tolist() == ["keen", "touchy"]
    with pytest.warns(UserWarning, match="no action="):
        assert search.best_estimator_.score(X, Y.sales) == search.best_estimator_.gain_.value
