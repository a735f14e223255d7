"""`cme effect` on times to an event, on panels, and with a clock or another estimand."""

import base64
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cme import PanelEffect, SurvivalEffect, TreatmentEffect
from evaluation.cli import main
from evaluation.simulated.censored import CensoredWorld
from evaluation.simulated.rollouts import rollout

pytestmark = pytest.mark.usefixtures("quick_charts")
CENSORED, ROLLOUT = CensoredWorld(0).draw(600), rollout(120, 0, confounding=0)
PATIENTS = CENSORED.X.assign(
    y=CENSORED.time,
    died=CENSORED.event,
    t=np.where(CENSORED.treatment, "<i>drug", "placebo"),
    day=np.arange(600) % 4,
)
STORES = pd.DataFrame(
    {
        "y": ROLLOUT.y,
        "t": np.where(ROLLOUT.treatment, "yes", "no"),
        "store": [f"s{unit}" for unit in ROLLOUT.unit],
        "week": pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * ROLLOUT.time, "D"),
        "size": np.sin(ROLLOUT.unit),
    }
)
SURVIVAL, PANEL = "--event died --horizon 5 --context x0,x1", "--unit store --time week"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(frame, flags):
        frame.to_csv("log.csv", index=False)
        status = main(shlex.split(f"effect log.csv --treatment t --outcome y {flags}"))
        return status, *capsys.readouterr()

    return run


def drawings():
    found = re.findall(r"svg\+xml;base64,([\w+/=]+)", Path("report.html").read_text())
    return [base64.b64decode(each).decode() for each in found]


def test_times_to_an_event_are_the_librarys_and_get_a_report(run):
    status, out, _ = run(PATIENTS, f"{SURVIVAL} --by day --json --report report.html")
    model = SurvivalEffect(5, random_state=0)
    model.fit(PATIENTS[["x0", "x1"]], PATIENTS.y, event=PATIENTS.died, treatment=PATIENTS.t)
    data, page = json.loads(out), Path("report.html").read_text()
    [effect] = data["effects"]
    assert status == 0 and effect["value"] == pytest.approx(model.effect_.value)
    of_cause = effect["risks"][2]["difference"]
    assert of_cause["value"] == pytest.approx(model.risk_difference(cause=2).value)
    assert len(effect["curves"]) == 3 and len(effect["subgroups"]) == 4
    assert sum(arm["rows"] for arm in data["counts"]) == 600
    at_risk = np.sum((PATIENTS.y >= 3) & (PATIENTS.t == "placebo"))
    assert (
        re.search(rf"At risk.*placebo.*>{round(at_risk, -1)}<", page, re.DOTALL)
        and "<i>" not in page
    )
    assert "free of any event" in drawings()[0] and "risk of cause 2" in drawings()[2]
    ratio = model.risk_ratio().value
    ratio = max(ratio, 1 / ratio)
    assert effect["sensitivity"]["e_value"] == pytest.approx(ratio + (ratio * (ratio - 1)) ** 0.5)
    means = PATIENTS.groupby("t").x0.mean()
    assert effect["arm_balance"][0]["mean_control"] == pytest.approx(means["placebo"])
    assert "Propensity scores, by arm" in "".join(drawings())


def trial(*arms):
    """For each arm, its rows with causes 1, 2 and 3, censored, and still followed at time 5."""
    rng, parts = np.random.default_rng(0), []
    for name, counts in zip(["drug", "placebo"], arms, strict=True):
        times = np.append(rng.uniform(0, 5, sum(counts[:-1])), np.full(counts[-1], 6))
        parts.append(
            pd.DataFrame({"t": name, "y": times, "died": np.repeat([1, 2, 3, 0, 0], counts)})
        )
    return pd.concat(parts)


@pytest.mark.parametrize(
    ("drug", "given", "causes"),
    [
        ([60, 50, 40, 15, 70], [60, 50, 40, 15, 70], [None, 1, 2, 3]),
        ([60, 50, 4, 15, 70], [60, None, None, 15, 70], [None, 1]),
        ([60, 50, 40, 3, 70], [60, 50, 40, None, None], [None, 1, 2, 3]),
    ],
    ids=["none rare", "a rare cause", "few censored"],
)
def test_no_small_count_is_left_by_subtraction(run, drug, given, causes):
    log = trial(drug, [70, 50, 45, 15, 60])
    data = json.loads(run(log, "--event died --horizon 5 --randomized --json")[1])
    (effect,) = data["effects"]
    assert list(data["counts"][0].values()) == ["drug", sum(drug), *given]
    assert [risk["cause"] for risk in effect["risks"]] == causes
    assert [curve["cause"] for curve in effect["curves"]] == causes
    for curve in effect["curves"]:
        events = log[log.died > 0 if curve["cause"] is None else log.died == curve["cause"]]
        for arm, points in pd.DataFrame(curve["points"]).groupby("arm"):
            between, _ = np.histogram(events.y[events.t == arm], [0, *points.time])
            assert between.min() >= 10 and points.time.max() == 5
            followed = [np.sum((log.t == arm) & (log.y >= time)) for time in points.time]
            assert points.at_risk.tolist() == np.round(followed, -1).tolist()
    assert len(effect["curves"][0]["points"]) >= 2 * 5


def test_a_curve_of_a_few_events_is_withheld(run):
    first = PATIENTS.t.ne("placebo") & PATIENTS.died.gt(0) & PATIENTS.y.lt(5)
    few = PATIENTS.assign(died=PATIENTS.t.eq("placebo") & PATIENTS.died.gt(0))
    few.loc[first[first].index[:4], "died"] = True
    flags = "--event died --horizon 5 --randomized --json --report report.html"
    status, out, _ = run(few, flags)
    assert status == 0 and json.loads(out)["effects"][0]["curves"] == []
    assert "too few events" in Path("report.html").read_text()


def test_a_panel_is_the_librarys_and_gets_an_event_study(run):
    gaps = STORES.assign(y=STORES.y.where(np.arange(960) % 50 > 0))
    flags = f"{PANEL} --context size --controls never --json --report report.html"
    status, out, _ = run(gaps, flags)
    model = PanelEffect(random_state=0, controls="never")
    model.fit(gaps[["size"]], gaps.y, ROLLOUT.treatment, unit=gaps.store, time=gaps.week)
    data = json.loads(out)
    assert status == 0 and data["effects"][0]["value"] == pytest.approx(model.effect_.value)
    assert data["pretrend"]["pvalue"] == pytest.approx(model.pretrend().pvalue)
    for point in data["event_study"]:
        assert point["value"] == pytest.approx(model.event_study()[point["lag"]].value)
    assert "periods since the start" in drawings()[0]
    assert "Test of parallel trends" in run(STORES, PANEL)[1]


def test_a_lone_early_starter_is_not_found_by_subtraction(run):
    store, week = np.indices((101, 6)).reshape(2, -1)
    start = np.repeat([1, 2, 4, 9], [1, 23, 36, 41])[store]
    y = np.random.default_rng(0).normal(size=len(store))
    log = pd.DataFrame({"store": store, "week": week, "t": week >= start, "y": y})
    data = json.loads(run(log, f"{PANEL} --json --report report.html")[1])
    # Lag 4 is that unit's alone, and the overall effect less lags 0 to 3 would be lag 4.
    later = [point["lag"] for point in data["event_study"] if point["lag"] >= 0]
    assert later in ([0, 1, 2], [0, 1, 3])
    page = Path("report.html").read_text()
    cells = re.findall(r'<th scope="row">([^<]*)</th><td>([^<]*)</td></tr>', page)
    assert dict(cells) == {"4": "36", "never": "41", "(others)": "24"}
    assert "about 60 treated units" in page and "about 20<" in page


@pytest.mark.parametrize(
    ("flags", "estimand", "time"),
    [("--estimand overlap", "overlap", None), ("--estimand atc --time day", "atc", PATIENTS.day)],
)
def test_estimands_and_periods_reach_the_library(run, flags, estimand, time):
    data = json.loads(run(PATIENTS, f"--context x0 {flags} --json")[1])
    model = TreatmentEffect(estimand, random_state=0)
    model.fit(PATIENTS[["x0"]], PATIENTS.y, PATIENTS.t, time=time)
    assert data["effects"][0]["value"] == pytest.approx(model.effect_.value)
    assert ", among th" in data["answer"]


@pytest.mark.parametrize(
    ("frame", "flags", "message"),
    [
        (PATIENTS, "--event died --randomized", "--event needs --horizon"),
        (PATIENTS, "--horizon 5 --randomized", "--horizon goes with --event"),
        (PATIENTS, "--event died --horizon 90 --randomized", "--horizon is 90, past all"),
        (PATIENTS, f"{SURVIVAL},died", "in both --context and --event"),
        (PATIENTS, f"{SURVIVAL} --propensity x2", "--propensity does not go with --event"),
        (PATIENTS, f"{SURVIVAL} --instrument x2", "--event does not go with --instrument"),
        (PATIENTS.assign(y=PATIENTS.y - 1), SURVIVAL, "'y' of --outcome is negative in data row"),
        (STORES, "--unit store", "--unit needs --time"),
        (STORES, f"{PANEL} --estimand ate", "the treated alone"),
        (STORES, f"{PANEL} --by size", "--by does not go with --unit"),
        (STORES.assign(t=STORES.t.where(ROLLOUT.time < 7, "no")), PANEL, "must stay treated"),
        (STORES.assign(week=np.resize(["May", "June"], 960)), PANEL, "a number or a date"),
    ],
)
def test_bad_flags_and_files_get_one_line(run, frame, flags, message):
    status, out, err = run(frame, flags)
    assert status == 1 and not out and message in err
