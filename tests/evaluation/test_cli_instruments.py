import json
import shlex

import numpy as np
import pandas as pd
import pytest

from cme import InstrumentalEffect
from evaluation.cli import main
from evaluation.simulated.hidden_causes import cost_shock, encouragement, two_proxies

pytestmark = pytest.mark.usefixtures("quick_charts")
EFFECT = "effect log.csv --treatment t --outcome y"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(log, flags):
        frame = pd.DataFrame(log.X[:, :3], columns=["a", "b", "<i>c"]).assign(
            y=log.y, t=log.treatment
        )
        if hasattr(log, "instrument"):
            frame["z"] = log.instrument
        else:
            frame["z"], frame["w"] = log.treatment_proxy, log.outcome_proxy
        frame.to_csv("log.csv", index=False)
        return main(shlex.split(f"{EFFECT} {flags}")), *capsys.readouterr()

    return run


def test_doses_are_the_librarys(run):
    log = cost_shock(400, 0)
    status, out, _ = run(log, "--instrument z --doses 0,50 --shift 0.2 --json")
    data, model = (
        json.loads(out),
        InstrumentalEffect(0).fit(None, log.y, log.treatment, log.instrument),
    )
    assert status == 0 and data["dose_response"]["reliable"] == [True, False]
    assert data["effects"][0]["value"] == pytest.approx(model.effect_.value)
    assert data["shift"]["value"] == pytest.approx(model.shift(0.2).value)
    assert list(data["comparison"]) == ["plain", "linear_two_stage", "instrument"]


def test_the_report_sets_the_estimates_side_by_side(run, tmp_path):
    flags = "--context a,b,<i>c --instrument z --outcome-model kernel --report r.html"
    status, out, _ = run(encouragement(500, 0), flags)
    page = (tmp_path / "r.html").read_text()
    for text in ("Plain", "Adjusted", "By the instrument", "Compliers are", "as good as random"):
        assert text in out and text in page
    assert "<li>It pushes no one the opposite way.</li>" in page
    assert out.index("By the instrument") < out.index("Two-stage") < out.index("Plain")
    assert status == 0 and "&lt;i&gt;c" in page and "<i>c" not in page


def test_a_weak_offer_gives_no_answer(run):
    out = run(encouragement(300, 0, strength=0), "--instrument z --outcome-model kernel")[1]
    assert out.startswith("This log cannot give") and "unbounded" in out and "weak" in out
    assert "unreliable" in next(line for line in out.splitlines() if "Two-stage" in line)


def test_proxies(run):
    flags = "--treatment-proxy z --outcome-proxy w --outcome-model kernel --json"
    data = json.loads(run(two_proxies(600, 0, curved=False), flags)[1])
    low, high = data["effects"][0]["interval"]
    assert low < 1 < high < data["comparison"]["plain"][0]["value"]
    assert "adjusted" in data["comparison"]
    assert data["effects"][0]["total"] == pytest.approx(600 * data["effects"][0]["value"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--outcome-proxy w", "go together"),
        ("--instrument z --outcome-proxy w", "not both"),
        ("--instrument z --context a,z", "in both --context and --instrument"),
        ("--treatment-proxy z --outcome-proxy z", "in both --treatment-proxy and --outcome-proxy"),
        ("--context a --shift 1", "go with --instrument"),
        ("--instrument z --doses high", "--doses takes numbers"),
        ("--instrument z --doses 1,nan", "--doses takes numbers"),
    ],
)
def test_bad_flags(run, flags, message):
    status, out, error = run(two_proxies(50, 0, continuous=True), flags)
    assert status == 1 and not out and message in error


def test_subgroups_and_missing_outcomes_with_an_instrument(run):
    log = encouragement(1500, 0)
    log.X[:, 0], log.y[::10] = log.X[:, 0] > 0, float("nan")
    flags = (
        "--instrument z --context a,b --by a --missing-outcome adjust --outcome-model kernel --json"
    )
    status, out, _ = run(log, flags)
    model = InstrumentalEffect(0, missing_outcome="adjust", outcome_model="kernel")
    model.fit(pd.DataFrame(log.X[:, :2], columns=["a", "b"]), log.y, log.treatment, log.instrument)
    expected = [each.value for each in model.subgroups("a").values()]
    assert status == 0
    assert [each["value"] for each in json.loads(out)["subgroups"]["a"].values()] == pytest.approx(
        expected
    )


def test_a_subgroup_with_few_rows_in_an_arm_is_pooled(run):
    log = encouragement(1000, 0)
    log.X[:, 0] = 0
    log.X[:3, 0] = 1
    log.X[100:400, 0] = 3
    log.X[np.flatnonzero(log.treatment == 0)[-80:], 0] = 2
    log.X[np.flatnonzero(log.treatment == 1)[-2:], 0] = 2
    data = json.loads(run(log, "--instrument z --by a --json")[1])
    assert list(data["subgroups"]["a"]) == ["0", "2 + 3 + (others)"]
    assert "are pooled" in data["notes"][0]


def test_the_opening_gives_the_shift_that_the_key_figures_are_of(run):
    opening, figures = run(cost_shock(1000, 0), "--instrument z --shift 0.2")[1].split("\n\n")[:2]
    change = next(line for line in figures.splitlines() if line.startswith("Change")).split()[1]
    assert f"shift of +0.2 for everyone changes it by {change}" in opening
