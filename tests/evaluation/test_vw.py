import gzip
import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cme
from evaluation import read_vw
from evaluation.cli import main, result_of

pytestmark = pytest.mark.usefixtures("quick_charts")
DRINKS = {"tea": 0.0, "cola": 0.5, "milk": 1.5}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(text, **options):
        path = tmp_path_factory.getbasetemp() / "log.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_vw(path, **options)

    return read


def event(**changes):
    context = {"who": {"age": 30}, "_multi": [{"_tag": "tea"}, {"_tag": "cola"}]}
    record = {"_label_cost": -1, "_label_probability": 0.5, "_labelIndex": 1, "c": context}
    return json.dumps(record | changes) + "\n"


def test_cb_lines(read):
    log = read(
        "2:1.5:0.25 first|user:2 age:3 new |place town:Elm\n"
        "\n"
        "1:-2:0.5 3 'second | word word | other:-1e-1 |place town:Oak\n"
    )
    assert log.action.tolist() == [2, 1] and log.outcome.tolist() == [-1.5, 2]
    assert log.propensity.tolist() == [0.25, 0.5]
    assert log.allowed.to_dict("list") == {1: [True, True], 2: [True, False], 3: [True, True]}
    assert log.context.to_dict("list") == {
        "user.age": [6, 0],
        "user.new": [2, 0],
        "place.town": ["Elm", "Oak"],
        "word": [0, 2],
        "other": [0, -0.1],
    }
    assert log.weight is log.time is log.policy is None


def test_a_file_for_eval_brings_its_policy(read):
    log = read("2 1:1:0.5 | a\n2 2:0:0.5 | b\n")
    assert log.policy.tolist() == [2, 2] and log.action.tolist() == [1, 2]
    assert log.allowed.all(axis=None)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_blocks_know_an_action_wherever_it_stands(read, ending):
    text = (
        "\ufeffshared |u name=Al\n0:-1:0.5 |a tea price:1\n|a cola price:2\n\n\n"
        "shared |u name=Bo\n|a milk price:5\n|a cola price:2\n0:2:0.25 |a tea price:3\n \n"
        "|a cola price:2\n|a milk price:5\n"
    )
    with pytest.warns(UserWarning, match="1 of the 3 events have no outcome"):
        log = read(text.replace("\n", ending))
    assert log.action.tolist() == ["tea", "tea"] and log.outcome.tolist() == [1, -2]
    assert log.allowed.milk.tolist() == [False, True] and list(log.allowed) == sorted(DRINKS)
    assert log.context.to_dict("list") == {"u.name": ["Al", "Bo"], "action tea.a.price": [1, 3]}


def test_actions_that_never_recur_are_known_by_their_place(read):
    with pytest.warns(UserWarning, match="by its place"):
        log = read("| x:2\n1:0:0.5 | x:3\n\n0:1:0.5 | x:4\n| x:5\n")
    assert log.action.tolist() == [2, 1] and log.context["action 2.x"].tolist() == [3, 5]


def test_dsjson(read):
    context = {
        "who": [{"town": "Elm", "new": True, "_note": 3}],
        "scores": [1, 2.5],
        "_text": "good day",
        "_multi": [{"i": {"id": "cola"}, "_tag": "cola"}, {"_tag": "tea"}],
    }
    first = event(Timestamp="2024-01-02T03:04:05.1230000Z", _label_Action=1, a=[2, 1])
    second = event(c=context, pdrop=0.75, Timestamp="2024-01-03T00:00:00Z")
    with pytest.warns(UserWarning, match="1 of the 3 events"):
        log = read(first + second.replace("_cost", "_Cost") + event(_skipLearn=True))
    assert log.action.tolist() == ["cola", "tea"] and log.outcome.tolist() == [1, 1]
    assert log.weight.tolist() == [1, 4] and log.time.dt.day.tolist() == [2, 3]
    assert log.context.iloc[1].drop("action cola.i.id").to_dict() == {
        **{"who.age": 0, "who.town": "Elm", "who.new": 1},
        **{"scores.0": 1, "scores.1": 2.5, "good": 1, "day": 1},
    }


def test_near_twins_among_the_actions_are_noted(read):
    with pytest.warns(UserWarning, match="'Tea' and 'tea' are spelled almost alike"):
        log = read(event(_labelIndex=0.0) + event().replace("tea", "Tea"))
    assert log.action.tolist() == ["tea", "cola"]


def test_the_commonest_features_are_kept(read):
    with pytest.warns(UserWarning, match="Of 3 features, the 1 commonest"):
        assert list(read("1:0:1 | a b\n2:0:1 | b c\n", max_columns=1).context) == ["b"]
    with pytest.warns(UserWarning, match="Line 2: 'price' holds text here and numbers"):
        read("1:0:1 | price:2\n2:0:1 | price:1,5\n")


@pytest.mark.parametrize(
    ("start", "line", "problem"),
    [
        ("1:0:0.5 | a\n" * 2, "1:0:1.5 | a", "above 0 and at most 1"),
        ("1:0:0.5 | a\n" * 2, "1:0:0 | a", "above 0"),
        ("1:0:0.5 | a\n" * 2, "1:nan:0.5 | a", "cost must be a finite number"),
        ("1:0:0.5 | a\n" * 2, "1:0:0,5 | a", "probability must be a finite number"),
        ("1:0:0.5 | a\n" * 2, "1:0 | a", "no probability"),
        ("1:0:0.5 | a\n" * 2, "1:0:0.5:1 | a", "is not action:cost:probability"),
        ("1:0:0.5 | a\n" * 2, "1:0:0.5 2:0:0.5 | a", "several actions"),
        ("1:0:0.5 | a\n" * 2, "1:0:0.5| a", "makes it a tag"),
        ("1:0:0.5 | a\n" * 2, "1:0:0.", "has no |"),
        ("1:0:0.5 | a\n" * 2, '"1:0:0.5 "|" a"', "is not action:cost:probability"),
        ("1:0:0.5 | a\n" * 2, "1:0:0.5 | a:inf", "finite"),
        ("1:0:0.5 | a\n" * 2, "1:0:0.5 |a:b c", "scale"),
        ("1 1:0:0.5 | a\n" * 2, "1:0:0.5 | a", "policy's action"),
        ("shared | a\n0:0:0.5 | b\n", "shared | a", "blank line"),
        ("0:0:0.5 | b\n| c\n", "0:0:0.5 | b", "second outcome"),
        (event() * 2, event()[:-9], "whole JSON"),
        (event() * 2, "[]", "no context"),
        (event() * 2, event(_labelIndex=2), "from 0 to 1"),
        (event() * 2, event(_label_probability=None), "probability"),
        (event() * 2, event(pdrop=1), "pdrop"),
        (event() * 2, event(c={"_slots": []}), "slots"),
        (event(Timestamp="2024-01-01") * 2, event(Timestamp="noon"), "ISO 8601"),
    ],
)
def test_a_bad_line_is_named(read, start, line, problem):
    with pytest.raises(ValueError, match=r"^Line 3: ") as caught:
        read(start + line)
    assert problem in str(caught.value)


@given(st.lists(st.sampled_from([*"|: \n'=0a", "shared", "1:0:0.5 ", "0.5"]), max_size=20))
def test_any_text_is_read_or_refused(read, pieces):
    with warnings.catch_warnings(action="ignore"):
        try:
            log = read("1:0:0.5 | a\n" + "".join(pieces))
        except ValueError as error:
            assert str(error).startswith("Line ")
        else:
            assert all(log.allowed.loc[row, action] for row, action in log.action.items())


@pytest.fixture
def cafe(tmp_path, monkeypatch):
    """Milk is on offer to half. Heat adds to every reward, and a drink adds its own."""
    rng, blocks, rows = np.random.default_rng(0), [], []
    for _ in range(900):
        heat, offered = rng.normal(), rng.permutation(list(DRINKS)[: rng.integers(2, 4)])
        taken = rng.integers(len(offered))
        reward = heat + DRINKS[offered[taken]] + 0.3 * rng.normal()
        lines = [f"|drink {name}" for name in offered]
        lines[taken] = f"0:{-reward}:{1 / len(offered)} {lines[taken]}"
        blocks.append("\n".join([f"shared | heat:{heat} reward:1 user=u{len(rows)}", *lines]))
        rows.append({"heat": heat, "has_milk": len(offered) == 3})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cafe.dat.gz").write_bytes(gzip.compress("\n\n".join(blocks).encode()))
    return pd.DataFrame(rows)


def test_evaluate_keeps_to_the_open_actions(cafe, capsys):
    command = ["evaluate", "cafe.dat.gz", "--outcome-model", "kernel"]
    found = result_of([*command, "--report", "page.html"])
    values = {policy["name"]: policy["value"] - cafe.heat.mean() for policy in found["policies"]}
    with_milk = np.where(cafe.has_milk, 1.5, 0.25).mean()
    expected = {"always tea": 0, "always cola": 0.5, "milk if open": with_milk}
    assert values == pytest.approx(expected, abs=0.06) and found["leader"] == "milk if open"
    assert main([*command, "--always", "milk"]) == 1 and "rules out" in capsys.readouterr().err
    assert main([*command, "--minimize"]) == 1 and "does not apply" in capsys.readouterr().err


def test_learn_keeps_to_the_open_actions(cafe):
    flags = "--context heat --save rule --outcome-model kernel --report page.html"
    found = result_of(["learn", "cafe.dat.gz", *flags.split()])
    assert found["gain"]["verdict"] == "better"
    assert found["shares"] == pytest.approx({"milk": 0.5, "cola": 0.5}, abs=0.08)
    allowed = pd.DataFrame({"cola": True, "milk": cafe.has_milk, "tea": True})
    chosen = cme.load("rule").predict(cafe[["heat"]], allowed=allowed)
    assert np.mean(chosen == np.where(cafe.has_milk, "milk", "cola")) > 0.95


def test_time_is_adjusted_for(tmp_path, monkeypatch, capsys):
    """The new action is ramped up while the outcome rises, and adds nothing."""
    rng = np.random.default_rng(0)
    day = rng.integers(10, size=1500)
    new = rng.random(1500) < 0.2 + 0.06 * day
    log = pd.DataFrame({"x": rng.normal(size=1500), "arm": np.where(new, "new", "old")}).assign(
        y=0.3 * day + 0.3 * rng.normal(size=1500), day=[f"2024-03-{d + 10}" for d in day]
    )
    monkeypatch.chdir(tmp_path)
    log.to_csv("log.csv", index=False)
    flags = "log.csv --context x --action arm --outcome y --outcome-model kernel"

    def gain(more):
        found = result_of(f"evaluate {flags} --always new --baseline old {more}".split())
        return found["policies"][0]["difference"]["value"]

    assert gain("") > 0.4 and abs(gain("--time day")) < 0.06
    learned = result_of(f"learn {flags} --time day --save rule --report page.html".split())
    assert abs(learned["gain"]["value"]) < 0.1
    assert main(["evaluate", "log.csv", "--context", "x"]) == 2
    assert "Missing option '--action'" in capsys.readouterr().err
