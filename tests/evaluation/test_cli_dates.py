"""A file's dates: the check of those that nothing adjusts for, and the report with --time."""

import base64
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

from cme import PolicyEvaluator, TreatmentEffect
from evaluation.cli import result_of
from evaluation.report.sections.periods import Stretches
from evaluation.simulated.bandits import Bandit

pytestmark = pytest.mark.usefixtures("quick_charts")
N = 1500
EFFECT = "--treatment arm --outcome y --randomized --quantiles="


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
    elif name.endswith("jsonl"):
        log.to_json(name, orient="records", lines=True, date_format="iso")
    else:
        Path(name).parent.mkdir(exist_ok=True)
        log.to_parquet(name)
    return result_of(f"effect {name.split('/')[0]} {EFFECT} {flags}".split())["effects"][0]


@pytest.mark.parametrize("form", ["iso", "parquet", "folder", "untidy", "numbered", "nested"])
def test_a_date_that_moves_both_spoils_the_answer(form):
    log = ramp()
    if form == "untidy":
        log["sent"] = log.sent.dt.strftime("%d/%m/%y").mask(log.index < 5, "soon")
    elif form == "numbered":
        log["Day"] = log.pop("sent").dt.day
    elif form == "nested":
        log["device"] = [{"system": "mobile"}] * N
    names = {"parquet": "log.parquet", "folder": "log/0.parquet", "nested": "log.jsonl"}
    found = effect(log, name=names.get(form, "log.csv"))
    assert found["interval"][0] > 0  # the trend passes for an effect
    assert not found["reliable"] and found["codes"] == ["unused_date"]


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "coded.csv"])
def test_a_time_of_day_that_moves_both_spoils_the_answer_until_it_is_named(name):
    rng = np.random.default_rng(0)
    sent = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300 * 24, size=N), "h")
    is_new = rng.random(N) < np.where(sent.hour < 8, 0.8, 0.3)
    log = pd.DataFrame({"arm": np.where(is_new, "new", "control"), "sent": sent})
    log["y"] = rng.normal(size=N) + 2 * (sent.hour < 8)
    if name == "coded.csv":
        log["sent"] = sent.strftime("%Y%m%d%H")
    assert "unused_date" in effect(log, name=name)["codes"]
    for flag in "--randomized --time", "--context":
        flags = f"--treatment arm --outcome y {flag} sent --quantiles="
        found = result_of(f"effect {name} {flags}".split())["effects"][0]
        assert found["reliable"] and found["interval"][0] < 0 < found["interval"][1]


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_a_rule_follows_the_local_clock_through_summer_time(name):
    rng = np.random.default_rng(0)
    days = pd.to_timedelta(rng.integers(365, size=N), "D")
    hours = rng.integers(8, 11, size=N)  # in UTC, 9:00 in summer is 8:00 in winter
    clocks = pd.Series(pd.Timestamp("2024-01-01") + days + pd.to_timedelta(hours, "h"))
    is_new = rng.random(N) < 0.5
    log = pd.DataFrame({"arm": np.where(is_new, "new", "control")})
    log["sent"] = clocks.dt.tz_localize("America/New_York")
    log["y"] = is_new * np.where(hours > 8, 1, -1) + rng.normal(size=N) / 2
    log.to_csv(name, index=False) if name.endswith("csv") else log.to_parquet(name)
    flags = "--action arm --outcome y --context sent --randomized --save rule.cme"
    result_of(f"learn {name} {flags}".split())
    clocks.to_frame("sent").to_csv("clocks.csv", index=False)
    for rows in name, "clocks.csv":
        result_of(f"apply rule.cme {rows} --out {rows}.parquet".split())
        is_treated = pd.read_parquet(f"{rows}.parquet").recommended == "new"
        assert np.mean(is_treated == (hours > 8)) > 0.99


def test_an_unused_date_is_checked_on_the_clock_of_each_row():
    rng = np.random.default_rng(0)
    sent = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300 * 24, size=N), "h")
    offsets = rng.choice(["-08:00", "+00:00", "+08:00"], N)  # in UTC, every hour is alike
    is_new = rng.random(N) < np.where(sent.hour < 8, 0.8, 0.3)
    log = pd.DataFrame({"arm": np.where(is_new, "new", "control")})
    log["sent"] = sent.strftime("%Y-%m-%dT%H:%M") + offsets
    log["y"] = rng.normal(size=N) + 2 * (sent.hour < 8)
    assert "unused_date" in effect(log)["codes"]
    found = effect(log, "--time sent")
    assert found["reliable"] and found["interval"][0] < 0 < found["interval"][1]


def test_a_date_that_moves_one_or_is_ignored_does_not():
    assert effect(ramp(share_rises=False))["reliable"]
    assert effect(ramp(level_rises=False))["reliable"]
    assert effect(ramp(), "--ignore-date sent")["reliable"]


@pytest.mark.parametrize("flag", ["--by", "--groups"])
def test_a_date_is_not_adjusted_for_by_subgroups_or_clusters(flag):
    assert "unused_date" in effect(ramp(), f"{flag} Sent")["codes"]
    assert effect(ramp(share_rises=False), f"{flag} Sent")["reliable"]


def answer(log, flags):
    log.to_csv("log.csv", index=False)
    return result_of(f"effect log.csv --treatment arm --outcome y {flags}".split())


def test_a_date_of_entry_is_checked_and_one_of_exit_is_not():
    flags, log = "--event died --horizon 20 --randomized", ramp().assign(died=1)
    found = answer(log.assign(y=10 * np.exp(log.y / 2)), flags)["effects"][0]
    assert found["interval"][0] > 0 and found["codes"] == ["unused_date"]
    assert not found["risks"][0]["difference"]["reliable"]

    log = ramp(share_rises=False, level_rises=False).assign(died=1)
    log["y"] = np.round(10 * np.exp(log.y / 2 + (log.arm == "new")))
    log["left"] = log.sent + pd.to_timedelta(log.y, "D")
    assert answer(log, flags)["checked"]["Dates"] == "passed"


def test_a_survival_experiment_whose_split_changes_by_wave_is_not_reliable():
    log = ramp().assign(died=1, y=lambda log: np.exp(log.y))
    log["wave"] = np.where(log.pop("sent").dt.day > 15, "late", "early")
    found = answer(log, "--event died --horizon 3 --randomized --by wave")["effects"][0]
    assert found["codes"] == ["assignment_changes"]


def test_a_date_may_move_the_treatment_but_not_the_instrument():
    rng = np.random.default_rng(0)
    for offers_rise in (True, False):
        log = ramp(share_rises=offers_rise).rename(columns={"arm": "offer"})
        log["arm"] = 3 * (log.offer == "new") + log.y + rng.normal(size=N) > 2.5
        found = answer(log, "--instrument offer")["effects"][0]
        assert (found["interval"][0] > 0) == offers_rise  # the arm does nothing
        assert found["codes"] == ["unused_date"] * offers_rise


def test_a_date_may_move_only_what_the_proxies_reflect():
    rng, log = np.random.default_rng(0), ramp(level_rises=False)
    trend = log.sent.dt.day / 10
    for is_reflected in (True, False):
        hidden = rng.normal(size=N) + is_reflected * trend
        causes = hidden + (not is_reflected) * trend
        z, w, choice = rng.normal(size=(3, N))
        own = log.assign(arm=causes + 2 * choice > 1.5, y=log.y + causes)
        own = own.assign(z=hidden + z / 2, w=hidden + w / 2)
        found = answer(own, "--treatment-proxy z --outcome-proxy w")["effects"][0]
        assert (found["interval"][0] < 0) == found["reliable"] == is_reflected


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


def bandit_quantiles(bandit, action, levels):
    """The outcome is the day's base rate, the action's effect, and noise of variance 1.25."""
    day = np.arange(bandit.n_days)
    means = bandit.drift * (day / bandit.n_days + 0.2 * np.sin(day)) + bandit.effects[action]
    grid = np.linspace(-5, 15, 2001)
    return np.interp(levels, ndtr((grid[:, None] - means) / 1.25**0.5).mean(axis=1), grid)


def test_a_bandit_s_distributions_are_those_of_all_its_days():
    bandit, levels = Bandit(drift=3, exploration=0.06), [0.1, 0.5, 0.9]
    log = bandit.draw(12_000, seed=0)
    model = TreatmentEffect(random_state=0).fit(None, log.y, log.action, time=log.day)
    table = model.quantile_effects(levels, treatment=2)
    assert table.reliable.all() and model.test(2).diagnostics.reliable
    assert table.treated.tolist() == pytest.approx(bandit_quantiles(bandit, 2, levels), abs=0.1)
    assert table.control.tolist() == pytest.approx(bandit_quantiles(bandit, 0, levels), abs=0.25)


def test_a_distribution_that_only_the_first_days_show_is_not_reliable():
    log = Bandit(effects=(0, 2), drift=6, exploration=0).draw(6000, seed=0)
    model = PolicyEvaluator(random_state=0).fit(None, log.y, log.action, time=log.day)
    worst = model.evaluate(0)
    assert worst.reliable and worst.distribution.diagnostics.codes == {"uneven_periods"}


def test_an_irrelevant_column_is_a_weak_benchmark_in_a_bandit_s_log():
    log = Bandit(exploration=0.06).draw(3000, seed=0)
    model = TreatmentEffect(random_state=0).fit(log[["x0", "x1"]], log.y, log.action, time=log.day)
    strengths = model.effect(2).sensitivity(benchmark=["x0", "x1"]).observed
    assert strengths.outcome["x0"] == pytest.approx(0.25, abs=0.06)  # 0.5² over the noise's 1
    assert strengths.outcome["x1"] < 0.01 and strengths.action.max() < 0.03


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


def test_a_report_s_time_axis_has_dates_where_the_log_has_codes():
    months = np.repeat([202212, 202301], 1000)
    stretches = Stretches.of(SimpleNamespace(time=pd.Series(months)))
    assert stretches.middles.tolist() == [pd.Timestamp("2022-12-01"), pd.Timestamp("2023-01-01")]
