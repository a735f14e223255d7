"""A learned rule gives new rows the action that it gave their like in the log."""

import datetime

import numpy as np
import pandas as pd
import pytest

import cme

N = 300
rng = np.random.default_rng(0)
called, noise = rng.random(N) < 0.5, 0.05 * rng.normal(size=N)


def learned(X, pays, called=called, policy="tree"):
    learner = cme.PolicyLearner(policy=policy, max_depth=1, outcome_model="kernel", random_state=0)
    return learner.fit(X, called * (pays - 0.5) + noise, called)


@pytest.mark.parametrize("logged", ["float32", "float64"])
@pytest.mark.parametrize("least", [7, 8])
def test_a_threshold_parts_float32_and_float64_alike(logged, least):
    tenths = np.resize(np.arange(11), N)
    X = pd.DataFrame({"score": tenths / 10})
    learner = learned(X.astype(logged), tenths >= least)
    for dtype in "float32", "float64":
        assert learner.predict(X.astype(dtype)).tolist() == (tenths >= least).tolist()
    assert str(learner.rule_).startswith(f"if score >= 0.{least}:")


@pytest.mark.parametrize("policy", ["tree", "linear"])
def test_durations_are_read_in_any_unit_and_never_as_bare_numbers(policy):
    hours = np.resize([1, 2, 8, 9], N)
    X = pd.DataFrame({"wait": pd.to_timedelta(hours, "h").as_unit("ns")})
    learner = learned(X, hours > 5, policy=policy)
    for unit in "us", "s":
        assert learner.predict(X.astype(f"timedelta64[{unit}]")).tolist() == (hours > 5).tolist()
    with pytest.raises(ValueError, match="holds plain numbers"):
        learner.predict(X.astype("int64"))
    with pytest.raises(ValueError, match="holds dates, but in the log it held durations"):
        learner.predict(X + pd.Timestamp("2024-01-01"))
    with pytest.raises(ValueError, match="holds durations"):
        learned(X.astype("int64"), hours > 5, policy=policy).predict(X)


def test_clock_times_are_times_of_day(tmp_path):
    minutes = np.random.default_rng(1).choice(np.r_[0:500, 540:1440], N)
    texts = pd.DataFrame({"at": [f"{m // 60}:{m % 60:02}" for m in minutes]})
    times = pd.DataFrame({"at": [datetime.time(m // 60, m % 60) for m in minutes]})
    learned(texts, minutes >= 540).save(tmp_path / "rule.cme")
    learner = cme.load(tmp_path / "rule.cme")
    assert str(learner.rule_).startswith("if at < 09:00:")
    for X in texts, times:
        assert learner.predict(X).tolist() == (minutes >= 540).tolist()
    effect = cme.TreatmentEffect(random_state=0).fit(times, called + minutes / 600 + noise, called)
    assert effect.effect_.value == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("policy", ["tree", "linear"])
def test_padding_and_empty_text_do_not_make_levels(policy):
    towns = np.resize(["York", " York ", "Bath", "", None], N)
    learner = learned(pd.DataFrame({"town": towns}), np.arange(N) % 5 < 2, policy=policy)
    new = pd.DataFrame({"town": ["York\t", " Bath", "  ", None]})
    assert learner.predict(new).tolist() == [True, False, False, False]
    assert learner.supported(new).all()


@pytest.mark.parametrize("depth", [0, 1])
def test_a_shallow_tree_does_not_vouch_for_people_who_were_never_called(depth, tmp_path):
    rng, n = np.random.default_rng(2), 1500
    X = pd.DataFrame({"age": rng.integers(20, 80, n), "town": rng.choice(["a", "b"], n)})
    X["noise"] = rng.normal(size=n)
    never = X.age >= 76
    action = (rng.random(n) < 0.6) & ~never
    y = action * np.where(X.town == "a", 3, -1 if depth else 3) + 0.1 * rng.normal(size=n)
    learner = cme.PolicyLearner(policy="tree", max_depth=depth, random_state=0)
    learner.set_params(outcome_model="kernel").fit(X, y, action).save(tmp_path / "rule.cme")
    learner = cme.load(tmp_path / "rule.cme")

    assert learner.columns_ == ["town"] * depth
    guessed = learner.predict(X) & never
    assert guessed.sum() > 30
    assert learner.supported(X[["age", "town"]]).tolist() == (~guessed).tolist()
    assert learner.supported(X[["town"]]).tolist() == (~learner.predict(X)).tolist()


def test_another_population_may_have_gaps_in_durations_but_no_wild_number():
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=300), rng.integers(2, size=300)
    waits = pd.to_timedelta(np.where(x > 1, np.nan, rng.random(300)), unit="D")
    table = pd.DataFrame({"x": x, "wait": waits})
    y = action + 0.1 * rng.normal(size=300)
    fitted = cme.PolicyEvaluator(random_state=0).fit(table, y, action)
    assert fitted.evaluate(1, X=table[:100]).value == pytest.approx(1, abs=0.05)
    with pytest.raises(ValueError, match="standard deviations from the log's"):
        fitted.evaluate(1, X=table.assign(x=np.append(1e30, x[1:]).astype(object)))
