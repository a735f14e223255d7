"""`--outcome a,b,c`: several outcomes in one answer."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evaluation.cli import main, result_of

pytestmark = pytest.mark.usefixtures("quick_charts")
N = 1200
EFFECT = "effect log.csv --treatment arm --randomized"


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """An experiment. The mail adds orders of the usual size, and makes some customers leave."""
    rng, mailed = np.random.default_rng(0), np.arange(N) % 2
    orders = rng.poisson(1 + 0.5 * mailed)
    frame = pd.DataFrame({"arm": np.where(mailed, "mail", "none"), "orders": orders}).assign(
        revenue=orders * rng.gamma(9, 2, N),
        left=1 * (rng.random(N) < 0.1 + 0.15 * mailed),
        **{f"use_{hour}": rng.normal(size=N) + mailed * (hour == 2) for hour in range(4)},
    )
    monkeypatch.chdir(tmp_path)
    frame.to_csv("log.csv", index=False)
    return frame


def outcomes(command):
    (card,) = result_of(shlex.split(command))["scorecards"]
    return pd.DataFrame(card["outcomes"]).set_index("name")


@pytest.mark.parametrize(
    "command", [EFFECT, "evaluate log.csv --action arm --randomized --baseline none"]
)
def test_changes_ratios_and_directions(command, log):
    flags = (
        "--outcome orders,revenue,left --ratio 'per order=revenue/orders' --lower-is-better left"
    )
    table = outcomes(f"{command} {flags}")
    means = log.groupby("arm")[["orders", "revenue", "left"]].mean()
    means["per order"] = means.revenue / means.orders
    expected = means.loc["mail"] - means.loc["none"]
    assert table.value.to_dict() == pytest.approx(expected.to_dict(), rel=0.02)
    assert list(table.verdict) == ["better", "better", "worse", "no clear difference"]
    assert table.total["orders"] == pytest.approx(N * table.value["orders"])
    assert pd.isna(table.total["per order"])
    assert all(table.simultaneous_interval.map(np.ptp) > 1.1 * table.interval.map(np.ptp))


def test_a_pattern_of_numbered_columns_is_a_curve(capsys):
    assert main(shlex.split(f"{EFFECT} --outcome use_* --minimize --report r.html")) == 0
    assert "“mail” is worse on use_2." in capsys.readouterr().out
    page = Path("r.html").read_text(encoding="utf-8")
    assert "along the whole curve" in page and "joint distributions" in page


def test_an_outcome_that_few_rows_have_is_left_out(log):
    log.assign(left=log.left.where(log.index < 12)).to_csv("log.csv", index=False)
    table = outcomes(f"{EFFECT} --outcome orders,left --missing-outcome adjust")
    assert list(table.index) == ["orders"]


def test_a_name_with_a_comma_or_a_star_is_one_column(log):
    log.rename(columns={"orders": "orders, all*"}).to_csv("log.csv", index=False)
    assert "effects" in result_of(shlex.split(f"{EFFECT} --outcome 'orders, all*'"))


def test_copies_of_a_row_that_share_a_prefix_add_no_evidence(log):
    (once,) = result_of(f"{EFFECT} --outcome orders".split())["effects"]
    copies = pd.concat(log.assign(id=[f"m{row}_{copy}" for row in log.index]) for copy in range(4))
    copies.to_csv("log.csv", index=False)
    flags = "--outcome orders --groups id --groups-before _"
    (effect,) = result_of(f"{EFFECT} {flags}".split())["effects"]
    assert effect["stderr"] == pytest.approx(once["stderr"], rel=0.05)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--outcome orders,revenu", "Did you mean 'revenue'"),
        ("--outcome pain_*", "matches no column"),
        ("--outcome orders,arm", "in both --treatment and --outcome"),
        ("--outcome orders --ratio revenue/orders", "needs several outcomes"),
        ("--outcome orders,left --ratio revenue/orders", "must name columns of --outcome"),
        ("--outcome orders,left --ratio left", "takes the form"),
        ("--outcome orders,left --ratio left=left/orders", "needs a name"),
        ("--outcome orders,left --lower-is-better left --minimize", "for all the outcomes"),
        ("--outcome orders,left --by revenue", "does not go with several outcomes"),
        ("--outcome orders --groups-before _", "goes with --groups"),
    ],
)
def test_bad_flags_are_named(flags, words, capsys):
    assert main(shlex.split(f"{EFFECT} {flags}")) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", [EFFECT, "evaluate log.csv --action arm --randomized --baseline none"]
)
def test_an_outcome_that_hardly_a_row_has_is_left_out(command, log):
    log.assign(rare=log.revenue[:3]).to_csv("log.csv", index=False)
    flags = "--outcome rare,left --ratio rare/left --lower-is-better rare,left"
    table = outcomes(f"{command} {flags} --missing-outcome adjust")
    assert table.verdict.to_dict() == {"left": "worse"}
    assert table.value["left"] == pytest.approx(log.groupby("arm").left.mean() @ [1, -1], abs=0.005)
