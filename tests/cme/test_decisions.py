"""Costs, budgets, caution, catalogues, and what a learner's file holds."""

import io
from pathlib import Path

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import cme
from cme import PolicyEvaluator, PolicyLearner
from cme.learning import training
from cme.learning.gradients import ascent
from cme.learning.limits import Limits, Lottery
from evaluation.simulated.decisions import Customers, Marketplace

rng, n = np.random.default_rng(1), 600
X = pd.DataFrame({"age": rng.uniform(20, 80, n), "pay": rng.normal(size=n)})
X["town"] = rng.choice(["a", "b", "c"], n)
action, noise = rng.choice(["call", "wait"], n, p=[0.6, 0.4]), 0.2 * rng.normal(size=n)
effect = ((X.age - 20) / 60).to_numpy()
y = X.pay + (action == "call") * effect + noise
items, dose = rng.normal(size=(30, 2)), rng.normal(size=n)
slates = rng.random((n, 30)).argsort()[:, :2]
FILES = Path(__file__).parent / "stored"


def learner(**parameters):
    return PolicyLearner(random_state=0, outcome_model="kernel", **parameters)


@pytest.fixture(scope="module")
def fitted():
    """One learner of each kind. Fewer steps of ascent make no other kind of rule."""
    found = {p: learner(policy=p, cost={"call": 0.5}) for p in ("kernel", "linear", "tree")}
    found = {name: each.fit(X, y, action) for name, each in found.items()}
    with pytest.MonkeyPatch.context() as patch:
        for module in ascent, training:
            patch.setattr(module, "STEPS", 40)
            patch.setattr(module, "SINGLE_STEPS", 20)
        found["dose"] = learner().fit(X, noise - (dose - effect) ** 2, dose)
        liked = X.pay * items[slates[:, 0], 0] + items[slates[:, 0], 1] + noise
        found["slate"] = learner(slate_kernel="mean").fit(X, liked, slates, item_features=items)
        dear = dict.fromkeys(np.flatnonzero(items[:, 1] > 0).tolist(), 0.2)
        found["item"] = learner(cost=dear, budget=0.05)
        found["item"].fit(X, liked, slates[:, 0], item_features=items)
    return found


@pytest.mark.parametrize("policy", ["kernel", "linear", "tree"])
def test_people_are_called_when_that_repays_the_cost(fitted, policy):
    found = fitted[policy]
    called = found.predict(X) == "call"
    assert np.mean(called == (effect > 0.5)) > 0.9
    assert found.cost_.value == pytest.approx(0.5 * called.mean())
    assert found.shares_["call"] == pytest.approx(called.mean())
    for gain, rival in (found.gain_, action), (found.gain_over_single_, found.best_single_):
        truth = np.mean((effect - 0.5) * (1.0 * called - (rival == "call")))
        assert abs(gain.value - truth) < 3 * gain.stderr and gain.verdict == "better"
    assert (found.predict_proba(X).argmax(axis=1) == ~called).all()


@pytest.mark.parametrize("policy", ["kernel", "tree"])
def test_a_budget_goes_to_those_who_gain_most(policy):
    found = learner(policy=policy, cost={"call": 0.1}, budget=0.02, greater_is_better=False)
    called = found.fit(X, -y, action).predict(X) == "call"
    assert 0.19 <= called.mean() <= 0.2 and effect[called].mean() > 0.8
    truth, gain = -np.mean((effect - 0.1) * (called - 0.2)), found.gain_over_single_
    assert found.best_single_ == "wait" and not found.cost_.diagnostics.notes
    assert (
        found.random_shares_ == pytest.approx({"wait": 0.8, "call": 0.2}) and "random" in gain.name
    )
    assert abs(gain.value - truth) < 2.5 * gain.stderr < 0.2 * np.mean(effect - 0.1)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_random_shares_solve_its_linear_programme(seed):
    averages, costs = np.random.default_rng(seed).random((2, 6))
    averages, budget = averages + costs, np.median(costs)
    best = linprog(-averages, [costs], [budget], np.ones((1, 6)), [1]).x
    limits = Limits.of_budget(costs, budget, np.ones(1))
    assert Lottery.best(averages, costs[:, None], limits).shares == pytest.approx(best)


def test_a_budget_that_is_left_is_explained():
    dear = learner(policy="tree", cost={"call": 2}, budget=0.5).fit(X[:200], y[:200], action[:200])
    assert (
        "None of the budget is spent: no more spending" in str(dear) and dear.random_shares_ is None
    )
    dear.set_params(budget=500).fit(X[:200], y[:200], action[:200], randomized=True)
    assert "If it is a total" in str(dear) and "assigned at random" in str(dear.gain_)
    coarse = learner(cost={"call": 0.1}, budget=0.01).fit(X[["town"]], y - X.pay, action)
    assert "None of the budget is spent: spending pays on average" in str(coarse)
    assert coarse.gain_over_single_.verdict == "worse"


def test_the_kernel_policy_finds_an_effect_that_is_a_tree():
    world, cost = Customers(), {"call": 0.2, "email": 0.05}
    log = world.draw(1500, 0)
    means = world.means(log.X)
    noise = log.y - means[np.arange(1500), world.actions.searchsorted(log.action)]
    found = learner(cost=cost).fit(log.X, log.y - 0.5 * noise, log.action)
    net = means - means[:, [2]] - [0.2, 0.05, 0]
    earned = net[np.arange(1500), world.actions.searchsorted(found.predict(log.X))]
    assert earned.mean() > 0.8 * net.max(axis=1).mean()


def test_a_tree_needs_and_stores_only_the_columns_that_it_asks_about(tmp_path):
    own = X.assign(town=X.town.mask(X.index == 5, "Hamlet"))
    with pytest.warns(UserWarning, match="98765.4 in row 7"):
        odd = learner().fit(own[:120], y.mask(X.index == 7, 98765.4)[:120], action[:120])
    odd.save(path := tmp_path / "policy.cme")
    assert "98765" in str(odd) and "98765" not in str(cme.load(path))
    found = learner(policy="tree", max_depth=1, cost={"call": 0.5}).fit(own, y, action)
    found.save(path)
    loaded, document = cme.load(path), np.load(io.BytesIO(path.read_bytes().partition(b"\n")[2]))
    assert loaded.columns_ == list(loaded.policy_.contexts.ranges) == ["age"]
    assert b"Hamlet" not in document["document"].tobytes() and loaded.n_features_in_ == 3
    assert all(end % 4 == 0 for end in loaded.policy_.contexts.ranges["age"])
    for table in X[["age"]], own.to_numpy(), dask.dataframe.from_pandas(X[["pay", "age"]], 2):
        np.testing.assert_array_equal(loaded.predict(table), found.predict(own))
    for table, words in (
        (X[["pay"]], "lacks the log's column 'age'"),
        (X.to_numpy()[:, :1], "had 3"),
    ):
        with pytest.raises(ValueError, match=words):
            loaded.predict(table)


def test_a_tree_on_an_array_reads_it_by_position_and_flags_guesses():
    x, called = X[["pay", "age"]].to_numpy(), (action == "call") & (X.age < 60)
    found = learner(policy="tree", max_depth=1).fit(x, called * (effect - 0.2) * 5 + noise, called)
    assert found.columns_ == [1]
    np.testing.assert_array_equal(found.predict(X[["pay", "age"]]), found.predict(x))
    guessed = found.predict(x) & (X.age > 61)
    assert not found.supported(x)[guessed].any() and found.supported(x)[X.age < 55].all()


def test_a_dask_table_gives_the_same_rule_or_one_from_a_part(fitted, monkeypatch):
    table = dask.dataframe.from_pandas(X.assign(y=y, action=action, item=slates[:, 0]), 3)
    found = learner(policy="tree", cost={"call": 0.5}).fit(table[list(X)], table.y, table.action)
    assert str(found) == str(fitted["tree"])
    monkeypatch.setattr("cme.learning.log.GATHERED_ROWS", 300)
    found.fit(table[list(X)], table.y, table.action)
    assert "a random 300 of the table's 600 rows" in str(found.gain_)
    assert len(found.holdout_) == 75 and found.holdout_.max() > 500
    assert np.mean((found.predict(X) == "call") == (effect > 0.5)) > 0.85
    for module, name in (training, "STEPS"), (training, "SINGLE_STEPS"):
        monkeypatch.setattr(module, name, 2)
    found = learner(cost={0: 1}).fit(table[list(X)], table.y, table.item, item_features=items)
    assert found.action_type_ == "item" and len(found.holdout_) == 75


def test_one_effect_for_all_gives_one_action_from_a_hundred_rows():
    found = learner().fit(X[:100], (X.pay + (action == "call") + noise)[:100], action[:100])
    assert found.to_sql() == "'call'" and str(found).startswith("call for everyone")
    assert found.gain_over_single_.value == 0
    assert found.gain_.interval()[0] < 0.4 < found.gain_.interval()[1]


@pytest.mark.parametrize("policy", ["kernel", "tree"])
def test_caution_only_ever_takes_people_back_to_the_safe_action(fitted, policy):
    called = [fitted[policy].predict(X) == "call"]
    for caution in 4, 100:
        cautious = learner(policy=policy, cost={"call": 0.5}, caution=caution).fit(X, y, action)
        called.append(cautious.predict(X) == "call")
    assert (called[0] >= called[1]).all() and called[1].any() and not called[2].any()


def test_sample_weights_say_whose_gain_counts():
    young = (effect < 0.5) * 1.0
    found = learner(policy="tree", max_depth=0, cost={"call": 0.5})
    for weights, best in (young, "wait"), (7 * (1 - young), "call"):
        assert found.fit(X, y, action, sample_weight=weights).best_single_ == best


def test_the_action_among_the_columns_is_not_reliable():
    with pytest.warns(UserWarning, match="copy"):
        found = learner().fit(X.assign(copy=action)[:200], y[:200], action[:200])
    assert found.gain_.verdict == found.gain_over_single_.verdict == "unreliable"


def test_columns_are_matched_by_name(fitted):
    other = X[["town", "pay", "age"]].assign(extra=1)
    for table in other, dask.dataframe.from_pandas(other, 2):
        np.testing.assert_array_equal(fitted["kernel"].predict(table), fitted["kernel"].predict(X))
    for row in X.iloc[3], dict(X.iloc[3]):
        assert fitted["kernel"].predict(row) == fitted["kernel"].predict(X)[3]
    with pytest.raises(ValueError, match="lacks the log's column 'pay'"):
        fitted["kernel"].predict(dask.dataframe.from_pandas(other.drop(columns="pay"), 2))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"cost": {"call": -1}}, "at least 0"),
        ({"cost": {"call": np.nan}}, "finite"),
        ({"cost": {"cal": 1}}, "Did you mean 'call'"),
        ({"cost": 0.5}, "must map actions"),
        ({"cost": X.age}, "vary by row"),
        ({"cost": {"call": X.age}}, "vary by row"),
        ({"safe_action": ["call"]}, "unknown action"),
        ({"budget": 0.1}, "pass cost"),
        ({"cost": {"call": 1}, "budget": -1}, "at least 0"),
        ({"cost": {"call": 1, "wait": 0.5}, "budget": 0.1}, "No policy meets"),
        ({"safe_action": "stop"}, "unknown action 'stop'"),
        ({"cost": {"call": 1}, "budget": 0.1, "safe_action": "call"}, "cheapest"),
        ({"max_depth": 1.5}, "whole number"),
        ({"caution": -1}, "at least 0"),
    ],
)
def test_bad_parameters_are_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        learner(**parameters).fit(X, y, action)


def test_what_a_kind_of_rule_cannot_do_is_refused(fitted):
    with pytest.raises(ValueError, match="few discrete actions"):
        learner(policy="tree").fit(X, y, slates, item_features=items)
    with pytest.raises(ValueError, match="Subtract"):
        learner(cost={1: 1}).fit(X, y, slates, item_features=items)
    with pytest.raises(ValueError, match="one number for doses"):
        learner(cost={1: 1}).fit(X, y, dose)
    with pytest.raises(ValueError, match="'call' in every row"):
        learner().fit(X, y, np.full(n, "call"))
    with pytest.raises(ValueError, match="Only a tree"):
        fitted["kernel"].to_sql()


def test_items_keep_to_a_budget(fitted):
    chosen = fitted["item"].predict(X)
    assert 0.23 < np.mean(items[chosen, 1] > 0) <= 0.25
    assert np.mean(X.pay * items[chosen, 0] + items[chosen, 1]) > 0.6
    (cheap, _), (dear, share) = fitted["item"].random_shares_.items()
    assert items[cheap, 1] <= 0 < items[dear, 1] and share == pytest.approx(0.25)


def test_a_catalogue_may_have_more_items_than_rows():
    world = Marketplace(1_000)
    log = world.draw(800, 0)
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(log.X, log.y, log.action, item_features=world.items)
    means, chances = world.means(log.X), world.chances(log.X, lean=0.6)
    policies = {"many": chances, "two": {3: 0.5, 4: 0.5}, "one": 3, "each": np.full(800, 4)}
    found = evaluator.evaluate_many(policies)
    assert abs(found["many"].value - np.vecdot(chances, means).mean()) < 3 * found["many"].stderr
    assert found["many"].diagnostics.reliable and evaluator.action_type_ == "item"
    assert abs(found["two"].value - (found["one"].value + found["each"].value) / 2) < 0.05
    with pytest.raises(ValueError, match="item 1000, which item_features lacks"):
        evaluator.evaluate(1_000)


def test_items_own_effects_spoil_a_policy_that_leans_on_one():
    world = Marketplace(250, quirks=1.0)
    log = world.draw(800, 0)
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(log.X, log.y, log.action, item_features=world.items)
    one, spread = evaluator.evaluate_many({1: log.action[0], 2: log.action[::-1]}).values()
    assert "item_effects" in one.diagnostics.codes - spread.diagnostics.codes


@pytest.mark.parametrize("kind", ["kernel", "linear", "tree", "dose", "slate", "item"])
def test_a_loaded_learner_answers_alike_and_holds_no_row(fitted, kind, tmp_path):
    own, path = fitted[kind], tmp_path / "policy.cme"
    own.save(path)
    loaded, chosen = cme.load(path), own.predict(X)
    np.testing.assert_array_equal(loaded.predict(X), chosen, strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(X, chosen), own.predict_proba(X, chosen))
    assert str(loaded) == str(own) and loaded.get_params() == own.get_params()
    content = path.read_bytes()
    assert len(content) < 500_000
    arrays = np.load(io.BytesIO(content.partition(b"\n")[2]))
    numbers = np.concatenate([a.ravel() for a in arrays.values() if a.dtype.kind == "f"] or [[]])
    for column in X.age, X.pay, y, *own.policy_.contexts.encode(X).T[:2]:
        assert np.isin(np.float32(column), np.float32(numbers)).mean() < 0.02
    loaded.save(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("kind", ["kernel", "tree", "dose", "slate", "item"])
def test_files_of_format_version_1_answer_as_they_did(kind):
    table, loaded = pd.read_csv(FILES / "version-1.csv"), cme.load(FILES / f"version-1-{kind}.cme")
    expected = table.filter(regex=f"^{kind}").squeeze().to_numpy()
    found = loaded.predict(table)
    assert found == pytest.approx(expected) if kind == "dose" else (found == expected).all()
    assert loaded.gain_.stderr > 0
