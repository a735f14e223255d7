"""A file's dates: the check of those that nothing adjusts for, and the report with --time."""

import base64
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cme import PolicyEvaluator, TreatmentEffect
from evaluation.cli import result_of
from evaluation.simulated.bandits import Bandit

N = 1500
EFFECT = "--treatment arm --outcome y --randomized"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ramp(*, share_rises=True, level_rises=True, seed=1):
    """An arm that does nothing, over 30 days."""
    rng, day = np.random.default_rng(seed), np.arange(N) % 30
    is_new = rng.random(N) < (0.2 + 0.02 * day if share_rises else 0.5)
    return pd.DataFrame({"arm": np.where(is_new, "new", "control")}).assign(
        y=rng.normal(size=N) + level_rises * day / 15,
        sent=pd.Timestamp("2024-03-01") + pd.to_timedelta(day, "D"),
    )


def effect(log, flags="", name="log.csv"):
    if name.endswith("csv"):
        log.to_csv(name, index=False)
    else:
        Path(name).parent.mkdir(exist_ok=True)
        log.to_parquet(name)
    return result_of(f"effect {name.split('/')[0]} {EFFECT} {flags}".split())["effects"][0]


@pytest.mark.parametrize("form", ["iso", "parquet", "folder", "untidy", "numbered"])
def test_a_date_that_moves_both_spoils_the_answer(form):
    log = ramp()
    if form == "untidy":
        log["sent"] = log.sent.dt.strftime("%d/%m/%y").mask(log.index < 5, "soon")
    elif form == "numbered":
        log["Day"] = log.pop("sent").dt.day
    name = {"parquet": "log.parquet", "folder": "log/0.parquet"}.get(form, "log.csv")
    found = effect(log, name=name)
    assert found["interval"][0] > 0  # the trend passes for an effect
    assert not found["reliable"] and found["codes"] == ["unused_date"]


def test_a_date_that_moves_one_or_is_ignored_does_not():
    assert effect(ramp(share_rises=False))["reliable"]
    assert effect(ramp(level_rises=False))["reliable"]
    assert effect(ramp(), "--ignore-date sent")["reliable"]


def test_policies_and_scorecards_are_checked_too():
    ramp().assign(noise=np.sin(np.arange(N) ** 2)).to_csv("log.csv", index=False)
    command = "evaluate log.csv --action arm --randomized --outcome"
    data = result_of(f"{command} y".split())
    assert data["leader"] is None and data["checked"]["Dates"] == "failed"
    assert result_of(f"{command} noise,y".split())["checked"]["Dates"] == "failed"


def test_the_time_mends_it_and_the_report_follows_an_effect_that_grows():
    log = ramp().assign(copy=lambda log: log.sent)
    found = effect(log, "--time sent")
    assert found["reliable"] and found["interval"][0] < 0 < found["interval"][1]

    log["y"] += (log.arm == "new") * log.sent.dt.day / 20
    effect(log.drop(columns="copy"), "--time sent --report r.html")
    page = Path("r.html").read_text(encoding="utf-8")
    drawn = "".join(base64.b64decode(d).decode() for d in re.findall(r"base64,([^\"]+)", page))
    assert "changes over time" in page and "The share of rows that got each arm" in drawn


def test_a_distribution_of_a_bandit_s_early_days_alone_is_not_reliable():
    log = Bandit().draw(6000, seed=0)
    model = PolicyEvaluator(random_state=0).fit(None, log.y, log.action, time=log.day)
    best = model.evaluate_many({"worst": 0, "best": 2})["best"]
    assert best.reliable and best.distribution.quantile(0.5) < best.value - 0.2
    assert best.distribution.diagnostics.codes == {"uneven_periods"}
    assert not model.test(0).diagnostics.reliable

    even = ramp(share_rises=False)
    model = TreatmentEffect(random_state=0).fit(None, even.y, even.arm, time=even.sent)
    assert model.quantile_effects([0.5]).reliable.all()


def test_an_effect_is_for_the_rows_to_which_both_levels_were_open():
    rng = np.random.default_rng(0)
    is_open = np.arange(N) % 3 > 0
    is_new = is_open & (rng.random(N) < 0.5)
    log = pd.DataFrame({"arm": np.where(is_new, "new", "control"), "can_new": is_open})
    log = log.assign(can_control=True, y=is_new + 3 * ~is_open + rng.normal(size=N))
    found = effect(log, "--allowed can_")
    assert found["reliable"] and found["value"] == pytest.approx(1, abs=0.2)
    assert found["arms"][1]["value"] == pytest.approx(0, abs=0.15)
    assert found["total"] == pytest.approx(is_open.sum() * found["value"])
