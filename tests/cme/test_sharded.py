"""A long Dask log keeps every column on the workers, and answers as the same log in memory."""

import os
import pickle
import traceback

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from cme import PolicyEvaluator, PolicyLearner, TreatmentEffect
from cme.compute.program import Store, as_list
from cme.compute.sharded import Sharded
from cme.policies import SoftmaxPolicy
from evaluation.simulated.discrete import Smooth

world = Smooth(2, 2)
log = world.draw(900, 0)
frame = pd.DataFrame(log.X, columns=["a", "b"]).assign(
    y=log.y,
    click=log.y > 3,
    action=np.array(["call", "wait"])[log.action],
    p=log.propensity,
    w=np.arange(900) % 4,
)
frame = frame.sort_values("action", ignore_index=True)  # so that partitions lack levels


def rule(X):
    return np.where(X.a > 0, "call", "wait")


@pytest.fixture(autouse=True)
def every_log_is_long(monkeypatch):
    monkeypatch.setattr("cme.data.sharding.LONG_ROWS", 0)
    monkeypatch.setattr("cme.data.log.SAMPLE_ROWS", 600)
    monkeypatch.setattr("cme.checks.tails.MANY_TERMS", 0)  # a long log has many


@pytest.fixture
def gathers(monkeypatch):
    """Where columns were gathered."""
    found, gather = [], Sharded.__array__
    monkeypatch.setattr(
        Sharded,
        "__array__",
        lambda *a, **k: found.append(traceback.format_stack()) or gather(*a, **k),
    )
    return found


def both(table=frame):
    return dd.from_pandas(table, npartitions=3), table


def numbers(*estimates):
    return [
        (e.value, e.stderr, e.degrees_of_freedom, e.diagnostics.effective_sample_size)
        for e in estimates
    ]


@pytest.mark.parametrize(
    ("outcome", "model", "more"),
    [("y", "boosting", {}), ("click", "kernel", {"propensity": "p", "sample_weight": "w"})],
)
def test_values_need_no_column_in_the_caller(gathers, outcome, model, more):
    def results(t):
        evaluator = PolicyEvaluator(model, random_state=0)
        y = t[outcome] if t is frame else t[outcome].repartition(npartitions=2)
        evaluator.fit(t[["a", "b"]], y, t.action, **{k: t[c] for k, c in more.items()})
        assert isinstance(evaluator.outcomes_.first.outcome.residuals, Sharded) == (t is not frame)
        a, b = evaluator.evaluate_many({"rule": rule, "even": {"call": 0.5, "wait": 0.5}}).values()
        slope = evaluator.gradient(SoftmaxPolicy(np.eye(2))).ravel()
        return [*numbers(a, b, a / b, a - evaluator.logged()), slope]

    np.testing.assert_allclose(*map(results, both()), rtol=1e-6)
    assert not gathers, "".join(gathers[0][-8:])


items = pd.DataFrame(np.random.default_rng(1).normal(size=(6, 2)), index=list("uvwxyz"))
shown = np.random.default_rng(2).choice(items.index, (900, 2))
more = frame.assign(
    dose=np.exp(frame.a + frame.w / 2 + frame.p),
    first=shown[:, 0],
    second=shown[:, 1],
    rule=rule(frame),
    source=np.where(frame.w < 2, "trial", "log"),
    holed=frame.y.mask(frame.w == 0),
    call=frame.w / 4,
    wait=1 - frame.w / 4,
).assign(y=lambda t: t.y + 2 * (t["first"] == "u") + (t.source == "log") * (t.action == "call"))
KINDS = {
    "doses": lambda t: ({"action": t.dose, "propensity": t.p}, [1.5, t.dose * 1.1]),
    "two doses": lambda t: ({"action": t[["dose", "p"]]}, [t[["p", "dose"]]]),
    "slates": lambda t: (
        {"action": t[["first", "second"]], "item_features": items},
        [["u", "v"], t[["second", "first"]]],
    ),
    "items": lambda t: ({"action": t["first"], "item_features": items}, ["u", t.second]),
    "sources": lambda t: (
        {"action": t.action, "source": t.source, "randomized": "trial"},
        [t.rule, t[["wait", "call"]]],
    ),
    "gaps": lambda t: ({"action": t.action, "y": t.holed}, [rule]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_log_and_of_policy_stays_on_the_workers(gathers, kind):
    def results(t):
        given, policies = KINDS[kind](t)
        evaluator = PolicyEvaluator("kernel", random_state=0, missing_outcome="adjust")
        evaluator.fit(t[["a", "b"]], **{"y": t.y} | given)
        assert isinstance(evaluator.outcomes_.first.outcome.residuals, Sharded) == (t is not more)
        found = [*evaluator.evaluate_many(dict(enumerate(policies))).values(), evaluator.logged()]
        values, warnings = numbers(*found), [each.diagnostics.warnings for each in found]
        assert not gathers, "".join(gathers[0][-8:])
        if kind in ("doses", "slates"):  # a policy's column serves another population too
            others = t[t.a > 0]
            values += numbers(evaluator.evaluate(KINDS[kind](others)[1][1], X=others[["a", "b"]]))
            gathers.clear()
        return values, warnings

    (found, warnings), (expected, same) = map(results, both(more))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert warnings == same


def test_a_fault_in_a_policy_or_a_slate_is_placed_in_the_whole_table():
    t, _ = both(more.assign(call=more.call.mask(more.index == 700, 2)))
    evaluator = PolicyEvaluator("kernel").fit(t[["a"]], t.y, t.action)
    with pytest.raises(ValueError, match="those in row 700 sum to"):
        evaluator.evaluate(t[["wait", "call"]])
    t, _ = both(more.assign(first=more["first"].mask(more.index == 700, "q")))
    with pytest.raises(ValueError, match="Row 700 holds the item q"):
        PolicyEvaluator().fit(t[["a"]], t.y, t[["first", "second"]], item_features=items)


def test_a_policy_with_other_ids_is_doubted_and_one_that_counts_is_not(gathers):
    t, table = both(more.set_axis(2 * more.index + 7))
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(t[["a", "b"]], t.y, t.action)
    value = evaluator.evaluate(t.rule).value
    assert evaluator.evaluate(t.rule.reset_index(drop=True)).value == value
    other = table.rule.rename(index={7: 0})
    for policy in (other, dd.from_pandas(other, npartitions=2)):
        with pytest.warns(UserWarning, match="indexes of X and policy differ"):
            assert evaluator.evaluate(policy).value == pytest.approx(value)


def test_what_gathers_a_column_still_agrees(gathers):
    def results(t):
        effect = TreatmentEffect(random_state=0, outcome_model="kernel")
        average = effect.fit(t[["a", "b"]], t.y, t.action).effect_
        assert t is frame or not gathers, "".join(gathers[0][-8:])
        assert type(average.scores) is type(average.weights) is np.ndarray
        embedding = effect.arms()["call"].embedding
        assert type(embedding.outcomes) is type(embedding.weights) is np.ndarray
        return [
            *effect.herd("call", 2),
            *np.ravel(numbers(average, *effect.subgroups(t.a > 0).values())),
            *average.scores,
            *effect.quantile_effects([0.5]).effect,
            effect.test().pvalue,
            average.sensitivity(benchmark=False).robustness_value,
            *effect.predict(frame[["a", "b"]].head()),
            effect.ranking().area.value,
            effect.heterogeneity().pvalue,
        ]

    np.testing.assert_allclose(*map(results, both()), rtol=1e-4, atol=1e-5)


def test_missing_outcomes_another_population_and_empty_partitions():
    holed = frame.assign(y=frame.y.mask(frame.w == 0), row=frame.index)

    def results(t):
        t = t[t.row // 300 != 1]
        evaluator = PolicyEvaluator("kernel", random_state=0, missing_outcome="adjust")
        evaluator.fit(t[["a", "b"]], t.y, t.action)
        return numbers(evaluator.compare(rule), evaluator.evaluate(rule, X=frame[["a", "b"]][:99]))

    np.testing.assert_allclose(*map(results, both(holed)), rtol=1e-6)


def test_the_learner_reads_sharded_columns_as_it_does_gathered_ones(monkeypatch):
    t, gains = both()[0], []
    for fewest in (0, np.inf):
        monkeypatch.setattr("cme.data.sharding.LONG_ROWS", fewest)
        learner = PolicyLearner(policy="tree", outcome_model="kernel", random_state=0)
        gains += numbers(learner.fit(t[["a", "b"]], t.y, t.action).gain_)
    np.testing.assert_allclose(*gains, rtol=1e-6)
    chances = learner.predict_proba(t[["a", "b"]], t.action)
    np.testing.assert_array_equal(chances, learner.predict(frame) == frame.action)


def test_groups_stay_on_the_workers_and_widen_the_interval(gathers):
    shared = np.random.default_rng(0).normal(0, 3, 45)[frame.index // 20]
    table = frame.assign(y=frame.y + shared, shop=[f"shop {i // 20}" for i in frame.index])

    def results(t):
        evaluator = PolicyEvaluator("kernel", random_state=0)
        evaluator.fit(t[["a", "b"]], t.y, t.action, groups=t.shop)
        return evaluator.logged(), evaluator.evaluate(rule)

    (logged, found), (whole, expected) = map(results, both(table))
    assert not gathers
    assert logged.stderr == pytest.approx(whole.stderr) and logged.stderr > 0.3
    assert abs(found.value - expected.value) < 0.3 * expected.stderr  # the folds differ
    assert found.stderr == pytest.approx(expected.stderr, rel=0.15)


def test_a_group_is_one_whatever_type_its_partitions_give_it():
    shop = frame.index % 45
    table = frame.assign(y=frame.y + np.random.default_rng(0).normal(0, 3, 45)[shop], shop=shop)
    parts = [
        table[300 * i : 300 * (i + 1)].astype({"shop": kind})
        for i, kind in enumerate([int, str, float])
    ]
    parts[2].loc[899, "shop"] = 0.5  # so that its whole numbers stay floats
    meta = table[:0].astype({"shop": object})
    mixed = dd.from_delayed(list(map(dask.delayed, parts)), meta=meta, verify_meta=False)

    def error(t):
        evaluator = PolicyEvaluator("kernel", random_state=0)
        return evaluator.fit(t[["a", "b"]], t.y, t.action, groups=t.shop).logged().stderr

    assert error(mixed) == pytest.approx(error(pd.concat(parts)))


def test_bincount_takes_named_arguments_and_gathers_nothing(gathers):
    def column(*parts):
        store = Store(lambda: [dask.delayed(as_list)(part) for part in parts])
        return Sharded.stored(store, edges=np.array([0, 2, 5]), likes=[parts[0][:0]])[0]

    codes = column(np.array([0, 2]), np.array([2, 1, 2]))
    weights = column(np.array([0.5, 1.0]), np.array([2.0, 4.0, 8.0]))
    assert np.bincount(codes, minlength=4).tolist() == [1, 1, 3, 0]
    assert np.bincount(codes, weights=weights, minlength=2).tolist() == [0.5, 4, 11]
    assert np.bincount(np.array([1, 1, 0, 0, 0]), weights=weights).tolist() == [14, 1.5]
    assert not gathers


def test_a_fault_is_placed_in_the_whole_table():
    table, _ = both(frame.assign(y=frame.y.mask(frame.index == 700)))
    with pytest.raises(ValueError, match="not a finite number in row 700"):
        PolicyEvaluator().fit(table[["a"]], table.y, table.action)


def test_answers_outlive_a_worker_and_then_the_cluster(tmp_path):
    caller, marker = os.getpid(), tmp_path / "lost"

    def fatal_once(X):
        if os.getpid() != caller and not marker.exists():
            marker.touch()
            os._exit(1)
        return np.where(X.a > 0, "call", "wait")

    def fitted(t, **more):
        return PolicyEvaluator("kernel", random_state=0).fit(t[["a", "b"]], t.y, t.action, **more)

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        evaluator = fitted(both()[0])
        found = evaluator.evaluate(fatal_once)
        grouped = [fitted(t, groups=frame.index // 3).evaluate("call") for t in both()]
    np.testing.assert_allclose(
        *numbers(*grouped), rtol=1e-6
    )  # an array makes the caller gather all
    expected = fitted(frame).evaluate(rule)
    assert marker.exists()
    np.testing.assert_allclose(*numbers(found, expected), rtol=1e-6)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)
    again = pickle.loads(pickle.dumps(evaluator)).evaluate(rule)
    assert again.value == pytest.approx(expected.value)
